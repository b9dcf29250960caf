//! `restore --only` and `restore --missing`: finds what running Clusters have lost, and in which backup it is.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, bail};
use tracing::info;

use super::{Connections, Need, connections, preflight, restore, store};
use crate::api::{Api, Fault};
use crate::backup::Saved;
use crate::check::mending::{self, Mending};
use crate::check::{Check, Finding, acceptance, conflicts, wholeness};
use crate::discover::{self, Source, workload};
use crate::execute::{Session, mend};
use crate::flags::{Options, Restore};
use crate::model::capi::{self, CLUSTER, MACHINE};
use crate::model::content::{self, some_of};
use crate::model::digest::short;
use crate::model::saved::Label;
use crate::model::{Key, Object, Snapshot};
use crate::plan::{Pins, Plan};
use crate::report::{Created, Event, Outcome};
use crate::repository::History;
use crate::sync::try_all;

pub async fn mend(flags: &Restore, options: &Options, session: &Session) -> Result<Outcome> {
    let connections = &Connections::open(options, session, Need::IfNamed).await?;
    let (api, line) = (connections.target()?, session.command_line());
    let (repository, reader, mut history);
    let backup = if flags.place.is_some() {
        history = None;
        store::read(options, session, flags.place.clone()).await?
    } else {
        repository = session.until_stopped(store::repository(options)).await?;
        reader = store::reader(options, &repository)?;
        let (chosen, backup) = store::read_generation(options, session, &repository, &[]).await?;
        // A printed command that named this generation would look no further back.
        session.edit_command_line(|_| line);
        history = None;
        if options.repository.generation.is_none() {
            history = Some(session.until_stopped(History::beside(&reader, &chosen.listed.generation)).await?);
        }
        backup
    };
    let saved = restore::open(session, connections, backup).await?;
    session.recorder.note(Event::Scope {
        namespace: options.scope.namespace().unwrap_or_default().into(),
        to_namespace: None,
    });
    let mut search = Search {
        options,
        session,
        api,
        saved,
        history,
        older: HashMap::new(),
        live: Snapshot::default(),
        lost: BTreeMap::new(),
        required: BTreeSet::new(),
        in_scope: BTreeSet::new(),
        findings: Vec::new(),
    };
    let find = async {
        let _busy = session.recorder.busy("looking for what is lost");
        if flags.missing {
            search.missing().await?
        } else {
            search.named(&flags.only).await?
        }
        search.judge(flags.missing).await?;
        search.unfinished().await
    };
    let unfinished = session.until_stopped(find).await?;

    let Search { saved, older, lost, findings, .. } = search;
    let findings = preflight::sorted(session, findings);
    let has_errors = findings.iter().any(Finding::blocks);
    session.recorder.findings(findings);
    // What --missing cannot bring back is no reason to go without the rest.
    if has_errors && (!flags.missing || lost.is_empty()) {
        return Ok(Outcome::Refused);
    }
    let note = |key: &Key| {
        let newest = saved.edition.clone().filter(|_| flags.place.is_none());
        session.recorder.note(Event::Created(Created {
            object: key.clone(),
            generation: older.get(key).cloned().or(newest),
        }));
    };
    if options.dry_run {
        for key in lost.keys() {
            note(key);
        }
    } else {
        mend::create(session, api, &Vec::from_iter(lost.values().cloned()), note).await?;
        try_all(unfinished.iter().map(|(saved, copy)| mend::restore_managers(api, saved, copy))).await?;
    }
    Ok(match (has_errors, lost.is_empty()) {
        (true, _) => Outcome::Failed,
        (false, true) => Outcome::NothingToDo,
        (false, false) => Outcome::Done,
    })
}

struct Search<'a> {
    options: &'a Options,
    session: &'a Session,
    api: &'a Arc<Api>,
    /// The chosen backup, and what the history has added to it so far.
    saved: Saved,
    history: Option<History<'a>>,
    /// The generation of each object that the history has added.
    older: HashMap<Key, String>,
    live: Snapshot,
    lost: BTreeMap<Key, Object>,
    /// The lost objects without which a Cluster is not whole.
    required: BTreeSet<Key>,
    /// What the flags ask about, whether it is lost or not.
    in_scope: BTreeSet<Key>,
    findings: Vec<Finding>,
}

impl Search<'_> {
    /// Goes back through the history until some object `is_it`.
    async fn look_up(&mut self, is_it: impl Fn(&Object) -> bool) -> Result<Vec<Object>> {
        // An earlier Cluster of the same name had another CA, and other servers.
        let current: BTreeSet<_> =
            self.saved.objects.of(CLUSTER).map(|cluster| short(cluster.uid())).collect();
        let is_of_use =
            |label: &Label| !label.is_unit() || label.cluster_ids().any(|id| current.contains(id));
        while !self.saved.objects.iter().any(&is_it)
            && let Some(history) = &mut self.history
            && let Some(backup) = history.next(is_of_use).await
        {
            let older = Saved::new(backup, &self.saved.catalog, &self.session.table)?;
            for object in older.objects.iter() {
                if self.saved.objects.get(&object.key).is_none() {
                    self.older.extend(older.edition.clone().map(|id| (object.key.clone(), id)));
                    self.saved.objects.extend([object.clone()]);
                }
            }
        }
        Ok(self.saved.objects.iter().filter(|object| is_it(object)).cloned().collect())
    }

    /// Returns the plan of what the target has there.
    async fn read_namespace(&mut self, namespace: &str, chosen: Option<BTreeSet<String>>) -> Result<Plan> {
        if let Some(reason) = discover::work_under_way(self.api, namespace).await? {
            let message = format!("nothing is created in namespace {namespace}, since {reason}");
            bail!(Check::UnfinishedMove.error(message, "finish or abort that first"));
        }
        let mut found = Source::read(self.api, namespace, &self.session.table).await?;
        let plan = found.plan(self.api, namespace, &Pins { chosen, ..Pins::default() }).await?;
        if let Some(denial) = found.denied.0.first() {
            bail!(preflight::denial(denial));
        }
        self.saved.catalog.extend(found.catalog.kinds().cloned().map(Into::into));
        self.live.extend(found.snapshot.iter().map(Object::thawed));
        Ok(plan)
    }

    /// A listing leaves out the Secrets that nothing is seen to need, so only a read by name shows that one is absent.
    async fn absent(&mut self, objects: Vec<Object>) -> Result<Vec<Object>> {
        let unseen: Vec<_> =
            objects.into_iter().filter(|object| self.live.get(&object.key).is_none()).collect();
        let found = try_all(unseen.iter().map(|object| self.api.get(&object.kind, &object.key))).await?;
        self.live.extend(found.into_iter().flatten());
        Ok(unseen.into_iter().filter(|object| self.live.get(&object.key).is_none()).collect())
    }

    async fn named(&mut self, names: &[(String, String)]) -> Result<()> {
        let (asked, mut wanted) = (self.options.scope.namespace(), Vec::new());
        for (kind, name) in names {
            let is_it = |object: &Object| {
                let is_in_scope =
                    !object.kind.namespaced || asked.is_none_or(|asked| asked == object.key.namespace);
                &object.key.name == name && object.kind.is_called(kind) && is_in_scope
            };
            match &self.look_up(is_it).await?[..] {
                [only] => wanted.push(only.clone()),
                [] => {
                    let place =
                        if self.history.is_some() { "no good generation has" } else { "the backup has no" };
                    let remedy = "check the kind, the name and -n; `graph` shows what a backup holds. A Cluster that has \
                                  gone altogether needs a restore with --cluster and --at";
                    bail!(Check::Scope.error(format!("{place} {kind} {name}"), remedy));
                }
                several => {
                    let message =
                        format!("{kind}/{name} could be {}", some_of(several.iter().map(|it| &it.key)));
                    bail!(Check::Scope.error(message, "choose one with -n, or write the kind as Kind.group"));
                }
            }
        }
        for namespace in BTreeSet::from_iter(wanted.iter().map(|object| &object.key.namespace)) {
            if !namespace.is_empty() {
                self.read_namespace(namespace, None).await?;
            }
        }
        self.in_scope.extend(wanted.iter().map(|object| object.key.clone()));
        let absent = self.absent(wanted.clone()).await?;
        self.lost.extend(absent.into_iter().map(|object| (object.key.clone(), object)));
        for (saved, live) in wanted.iter().filter_map(|saved| Some((saved, self.live.get(&saved.key)?))) {
            let paths = if saved.is(CLUSTER) { Vec::new() } else { content::conflicts(saved, live) };
            let remedy = "nothing is ever overwritten. If a controller has made it anew, pause the Cluster, delete \
                          that one, run this again, and unpause";
            if live.is_terminating() {
                self.findings.push(conflicts::terminating(live));
            } else if paths.is_empty() {
                info!("{} is on the target already", saved.key);
            } else {
                let message =
                    format!("exists on the target, and differs from the backup's at {}", some_of(paths));
                self.findings.push(Check::Conflict.error(message, remedy).unskippable().about(&saved.key));
            }
        }
        Ok(())
    }

    /// What the backup has and the target lacks, and from the history what the target's own objects show to be lacking.
    async fn missing(&mut self) -> Result<()> {
        let (mut candidates, mut needed) = (Vec::new(), Vec::new());
        for part in store::parts(self.options, &self.saved)? {
            let live = self.read_namespace(&part.namespace, part.chosen.clone()).await?;
            let mut saved = self.saved.plan(&part.namespace, part.chosen).1;
            for unit in
                saved.units.extract_if(.., |unit| unit.clusters().any(|it| self.live.get(&it.key).is_none()))
            {
                let message = format!(
                    "the target has no Cluster {}/{}, so nothing of it is created",
                    part.namespace, unit.name
                );
                let remedy =
                    format!("if its servers still run, restore it whole, with --cluster {}", unit.name);
                self.findings.push(Check::Scope.warning(message, remedy));
            }
            // With none of its Clusters here, this may be the wrong management cluster for what they share.
            if !saved.units.is_empty() {
                candidates.extend(saved.objects().cloned());
            }
            self.in_scope.extend(live.objects().chain(saved.objects()).map(|object| object.key.clone()));
            for lack in wholeness::lacks(&live, &self.live) {
                if self.live.get(&lack.key).is_none() {
                    needed.push((lack.key.clone(), Some(lack)));
                }
            }
        }
        let absent = self.absent(candidates).await?;
        self.lost.extend(absent.into_iter().map(|object| (object.key.clone(), object)));

        while let Some((key, lack)) = needed.pop() {
            let is_it = |object: &Object| object.key == key || object.key == key.cluster_scoped();
            // An owner outside Cluster API is in no backup, so the history is searched only for what a Cluster lacks.
            let found = match &lack {
                Some(_) => self.look_up(is_it).await?,
                None => self.saved.objects.iter().filter(|object| is_it(object)).cloned().collect(),
            };
            if found.is_empty() {
                self.findings
                    .extend(lack.map(|lack| lack.finding("the target or any backup", "create it by hand")));
            }
            for object in self.absent(found).await? {
                if self.required.insert(object.key.clone()) {
                    needed.extend(mending::needs(&object).into_iter().map(|key| (key, None)));
                    self.lost.insert(object.key.clone(), object);
                }
            }
        }
        Ok(())
    }

    /// Leaves in `lost` what may be created. With `is_selective`, what no Cluster needs is passed over with a warning.
    async fn judge(&mut self, is_selective: bool) -> Result<()> {
        let needs = self.lost.values().flat_map(mending::needs);
        let needs = needs.filter_map(|key| self.saved.objects.referent(&key).cloned()).collect();
        self.absent(needs).await?;
        let clusters = self.clusters();
        let nodes = self.nodes(&clusters).await?;
        let mut is_first_pass = true;
        loop {
            let mending = Mending {
                saved: &self.saved.objects,
                live: &self.live,
                lost: &self.lost,
                clusters: &clusters,
                nodes: &nodes,
            };
            let is_optional = |key: &Key| is_selective && !self.required.contains(key);
            let weigh = |finding: Finding| finding.unless_skipped(&self.session.settings.skipped);
            let mut left_out: BTreeSet<_> = (self.lost.values())
                .filter(|object| is_optional(&object.key) && mending.is_obsolete(object))
                .map(|object| object.key.clone())
                .collect();
            let wanted = || self.lost.values().filter(|object| !left_out.contains(&object.key));
            let mut findings: Vec<_> =
                wanted().filter_map(|object| mending.objection(object)).map(weigh).collect();
            if !findings.iter().any(Finding::blocks) {
                findings.extend(wanted().filter_map(|object| mending.rollout(object)).map(weigh));
            }
            if left_out.is_empty() && !findings.iter().any(Finding::blocks) {
                findings.extend(self.rejections().await?);
            }
            for finding in findings {
                let Some(key) = finding.object.clone().filter(|_| finding.blocks()) else {
                    self.findings.push(finding);
                    continue;
                };
                // What depends on an object that was left out has no reason of its own.
                let is_echo =
                    !is_first_pass && finding.check == Check::Reference && !self.required.contains(&key);
                if !is_echo {
                    self.findings.push(if is_optional(&key) { finding.softened() } else { finding });
                }
                left_out.insert(key);
            }
            if left_out.is_empty() {
                return Ok(());
            }
            self.lost.retain(|key, _| !left_out.contains(key));
            is_first_pass = false;
        }
    }

    /// What a stopped run has left half made: each as it was saved, and as it is now.
    async fn unfinished(&mut self) -> Result<Vec<(Object, Object)>> {
        let copies = self.in_scope.iter().filter_map(|key| self.live.get(key));
        let copies: Vec<_> = copies.filter(|copy| mend::is_unfinished(copy)).cloned().collect();
        let mut pairs = Vec::new();
        for copy in copies {
            let saved = self.look_up(|object| object.key == copy.key).await?.pop();
            pairs.extend(saved.map(|saved| (saved, copy)));
        }
        Ok(pairs)
    }

    /// The Cluster of each lost object that has one.
    fn clusters(&self) -> HashMap<Key, Key> {
        let mut clusters = HashMap::new();
        for namespace in BTreeSet::from_iter(self.lost.keys().map(|key| &key.namespace)) {
            for unit in self.saved.plan(namespace, None).1.units {
                for member in &unit.members {
                    let name = capi::cluster_name(member).unwrap_or(&unit.name);
                    clusters.insert(member.key.clone(), Key::new(CLUSTER, namespace, name));
                }
            }
        }
        clusters.retain(|key, _| self.lost.contains_key(key));
        clusters
    }

    /// A lost Secret needs no Nodes, and its Cluster may be out of reach for the very lack of it.
    async fn nodes(&self, clusters: &HashMap<Key, Key>) -> Result<HashMap<Key, Result<Vec<Object>, String>>> {
        let holders = self.live.of(MACHINE).chain(self.live.of(CLUSTER));
        let held: BTreeSet<_> = holders
            .flat_map(|it| [capi::infrastructure_of(it), capi::control_plane_of(it)])
            .flatten()
            .collect();
        let asked = clusters.iter().filter(|(key, _)| key.is(MACHINE) || held.contains(key));
        let read = async |cluster: &Key| {
            let name = capi::kubeconfig_of(cluster);
            let secret = workload::secret_of(self.api, cluster).await?;
            let nodes = workload::nodes(
                secret.as_ref().or(self.saved.objects.get(&name)),
                connections::limits(self.options),
            );
            anyhow::Ok((cluster.clone(), nodes.await.map_err(|error| format!("{error:#}"))))
        };
        Ok(try_all(BTreeSet::from_iter(asked.map(|(_, cluster)| cluster)).into_iter().map(read))
            .await?
            .into_iter()
            .collect())
    }

    /// So that an object which the target rejects is found before the first is created.
    async fn rejections(&self) -> Result<Vec<Finding>> {
        let try_one =
            async |object: &Object| match self.api.probe_create_alone(&content::as_sent(object)).await {
                Err(error) => match &error.fault {
                    Fault::Rejected(reason) => Ok(Some(acceptance::rejected(object, reason).unskippable())),
                    Fault::AlreadyExists => Ok(None),
                    _ => Err(error),
                },
                Ok(_) => Ok(None),
            };
        Ok(try_all(self.lost.values().map(try_one)).await?.into_iter().flatten().collect())
    }
}
