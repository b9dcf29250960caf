//! What the report says of a repository's generations.

use std::fmt::{Display, Formatter, Result};

use indicatif::HumanBytes;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::rounded;
use super::text::columns;
use crate::backup::Saved;
use crate::check::installation;
use crate::model::capi::{self, CLUSTER, MACHINE};
use crate::model::content::count;
use crate::model::content::some_of;
use crate::model::diff::{Change, Changed};
use crate::model::saved::{Gap, Origin, Provider, Scope};
use crate::model::{Object, text};
use crate::repository::{Changes, Listed, Pruned, State};

#[derive(Clone, Default, JsonSchema, Serialize)]
pub struct GenerationsReport {
    /// The oldest first. After a prune, those that are kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generations: Option<Vec<GenerationRow>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pruned: Option<Vec<GenerationRow>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<Shown>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<Diff>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exported: Option<Exported>,
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct Exported {
    pub generation: String,
    pub time: Timestamp,
    pub place: String,
    pub objects: usize,
    pub gaps: Vec<Gap>,
}

#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GenerationRow {
    id: String,
    time: Timestamp,
    age_seconds: u64,
    state: State,
    encrypted: bool,
    clusters: u64,
    objects: u64,
    /// Of all its parts, most of which other generations have too.
    bytes: u64,
    gaps: usize,
    /// The same for all generations of one scope of one management cluster.
    scope_id: String,
    /// These two are known only with a key.
    scope: Option<Scope>,
    server: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kept_as: Vec<&'static str>,
    /// In a list: since the generation before it in its scope, if that is still there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Changes>,
}

#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shown {
    #[serde(flatten)]
    row: GenerationRow,
    providers: Vec<Provider>,
    /// The `clusterctl init` line that installs those, if they are known.
    init_command: Option<String>,
    saved_clusters: Vec<SavedCluster>,
    not_whole: Vec<Gap>,
}

#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
struct SavedCluster {
    namespace: String,
    name: String,
    /// Of Kubernetes, where its topology or its control plane gives one.
    version: String,
    machines: usize,
    paused_by_user: bool,
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct Diff {
    pub old: String,
    /// An ID, or `live`.
    pub new: String,
    pub changes: Vec<Changed>,
}

impl GenerationRow {
    pub fn new(Listed { generation, state, .. }: &Listed, origin: Option<&Origin>) -> Self {
        Self {
            id: generation.id.clone(),
            time: generation.time,
            age_seconds: super::age(generation.time),
            state: *state,
            encrypted: generation.encryption.is_some(),
            clusters: generation.clusters(),
            objects: generation.objects(),
            bytes: generation.bytes(),
            gaps: generation.gaps,
            scope_id: generation.scope.clone(),
            scope: origin.map(|origin| origin.scope.clone()),
            server: origin.map(|origin| origin.server.clone()),
            kept_as: Vec::new(),
            changes: None,
        }
    }

    fn scope(&self) -> String {
        match self.scope.as_ref().zip(self.server.as_ref()) {
            Some((scope, server)) => format!("{scope} of {server}"),
            None => self.scope_id.clone(),
        }
    }
}

impl Shown {
    pub fn new(listed: &Listed, saved: &Saved) -> Self {
        let origin = saved.origin.as_ref();
        let mut machines = std::collections::HashMap::<_, usize>::new();
        for machine in saved.objects.of(MACHINE) {
            *machines.entry((&machine.key.namespace, capi::cluster_name(machine))).or_default() += 1;
        }
        let cluster = |cluster: &Object| {
            let plane = capi::control_plane_of(cluster).and_then(|key| saved.objects.get(key));
            let version = cluster
                .at("/spec/topology/version")
                .as_str()
                .or(plane.map(|plane| text(plane.at("/spec/version"))));
            SavedCluster {
                namespace: cluster.key.namespace.clone(),
                name: cluster.key.name.clone(),
                version: version.unwrap_or_default().into(),
                machines: machines
                    .get(&(&cluster.key.namespace, Some(&cluster.key.name)))
                    .copied()
                    .unwrap_or(0),
                paused_by_user: origin.is_some_and(|origin| origin.paused_by_user.contains(&cluster.key)),
            }
        };
        Self {
            row: GenerationRow::new(listed, origin),
            providers: origin.map(|origin| origin.providers.clone()).unwrap_or_default(),
            init_command: origin
                .and_then(|origin| installation::init_line(&origin.providers, saved.objects.iter())),
            saved_clusters: saved.objects.of(CLUSTER).map(cluster).collect(),
            not_whole: origin.map(|origin| origin.gaps.clone()).unwrap_or_default(),
        }
    }
}

impl GenerationsReport {
    pub fn of_prune(Pruned { listed, reasons, .. }: &Pruned) -> Self {
        let row = |listed: &Listed| GenerationRow {
            kept_as: reasons.get(&listed.generation.id).cloned().unwrap_or_default(),
            ..GenerationRow::new(listed, None)
        };
        let (pruned, kept) = listed.iter().map(row).partition(|row| row.kept_as.is_empty());
        Self { generations: Some(kept), pruned: Some(pruned), ..Self::default() }
    }

    pub(super) fn pruning(&self, f: &mut Formatter, dry_run: bool) -> Result {
        let Some((kept, pruned)) = self.generations.as_ref().zip(self.pruned.as_ref()) else { return Ok(()) };
        let verb = if dry_run { "Dry run: would prune" } else { "Pruned" };
        let ids = if pruned.is_empty() {
            String::new()
        } else {
            format!(": {}", some_of(pruned.iter().map(|row| &row.id)))
        };
        writeln!(f, "{verb} {}{ids}. Kept {}.", count(pruned.len(), "generation"), kept.len())
    }
}

impl Display for GenerationsReport {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self.generations.as_deref() {
            Some([]) => writeln!(f, "The repository has no generation.")?,
            Some(rows) => {
                let last = if self.pruned.is_some() { "KEPT AS" } else { "SCOPE" };
                let line = |row: &GenerationRow| {
                    let gaps =
                        if row.gaps == 0 { String::new() } else { format!(", {}", count(row.gaps, "gap")) };
                    [
                        row.id.clone(),
                        format!("{:.0}", row.time),
                        format!("{}{gaps}", row.state),
                        row.clusters.to_string(),
                        row.objects.to_string(),
                        if row.kept_as.is_empty() { row.scope() } else { row.kept_as.join(", ") },
                        row.changes.as_ref().map(Changes::to_string).unwrap_or_default(),
                    ]
                };
                columns(
                    f,
                    ["ID", "TIME", "STATE", "CLUSTERS", "OBJECTS", last, "CHANGES"],
                    rows.iter().map(line),
                )?;
            }
            None => {}
        }
        self.generation.iter().try_for_each(|shown| shown.fmt(f))?;
        self.exported.iter().try_for_each(|exported| exported.fmt(f))?;
        self.diff.iter().try_for_each(|diff| diff.fmt(f))
    }
}

impl Display for Exported {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let Self { generation, time, place, objects, gaps } = self;
        let objects = count(*objects, "object");
        writeln!(f, "Wrote generation {generation} of {time:.0}, with {objects}, to {place}.")?;
        gaps.iter().try_for_each(|gap| writeln!(f, "But {gap}."))
    }
}

impl Display for Shown {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let GenerationRow { id, time, age_seconds, state, objects, bytes, .. } = &self.row;
        writeln!(f, "Generation {id} of {time:.0} is {state}, and {} old.", rounded(*age_seconds))?;
        writeln!(
            f,
            "It holds {}: {objects} objects in {}.\n",
            self.row.scope().escape_debug(),
            HumanBytes(*bytes)
        )?;
        let provider =
            |provider: &Provider| [&provider.name, &provider.r#type, &provider.version].map(String::clone);
        match self.providers[..] {
            [] => writeln!(
                f,
                "The source had no clusterctl inventory and no Cluster API Operator, so its providers' versions are not known."
            )?,
            _ => columns(f, ["PROVIDER", "TYPE", "VERSION"], self.providers.iter().map(provider))?,
        }
        if let Some(line) = &self.init_command {
            writeln!(f, "\nTo install them on a new management cluster:\n  {line}")?;
        }
        writeln!(f)?;
        let cluster = |cluster: &SavedCluster| {
            let paused = if cluster.paused_by_user { "by its user" } else { "no" };
            [
                format!("{}/{}", cluster.namespace, cluster.name),
                cluster.version.clone(),
                cluster.machines.to_string(),
                paused.into(),
            ]
        };
        columns(f, ["CLUSTER", "KUBERNETES", "MACHINES", "PAUSED"], self.saved_clusters.iter().map(cluster))?;
        self.not_whole.iter().try_for_each(|gap| writeln!(f, "Gap: {gap}."))
    }
}

impl Display for Diff {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let line = |Changed { key, change, fields }: &Changed| {
            [change.to_string(), key.to_string(), some_of(fields)]
        };
        if !self.changes.is_empty() {
            columns(f, ["CHANGE", "OBJECT", "FIELDS"], self.changes.iter().map(line))?;
        }
        let new =
            if self.new == "live" { "the live cluster".into() } else { format!("generation {}", self.new) };
        let [added, removed, changed] = [Change::Added, Change::Removed, Change::Changed]
            .map(|change| self.changes.iter().filter(|found| found.change == change).count());
        writeln!(
            f,
            "From generation {} to {new}: {added} added, {removed} removed, {changed} changed.",
            self.old
        )
    }
}
