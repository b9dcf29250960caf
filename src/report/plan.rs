//! What a run is to take, and how a dry run shows that.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::{Formatter, Result};

use schemars::JsonSchema;
use serde::Serialize;

use super::escape;
use super::text::{Layout, columns};
use crate::model::content::{count, some_of};
use crate::model::{Key, capi};
use crate::plan::{Cause, Kept, Order, Plan, Rule};

#[derive(Clone, Default, JsonSchema, Serialize)]
pub struct PlanReport {
    pub shared: Vec<PlannedObject>,
    pub units: Vec<PlannedUnit>,
    /// The namespaces that were planned.
    #[serde(skip)]
    scope: BTreeSet<String>,
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct PlannedUnit {
    pub name: String,
    pub clusters: Vec<String>,
    /// In an order in which they can be created.
    pub objects: Vec<PlannedObject>,
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct PlannedObject {
    #[serde(flatten)]
    pub key: Key,
    /// Why it stays on the source as well.
    pub kept: Option<Kept>,
    #[serde(flatten)]
    pub cause: Cause,
}

impl PlanReport {
    /// Adds a later plan of the same namespace. What both have is listed once, with its last fate.
    pub(super) fn absorb(&mut self, later: Self) {
        let again: HashSet<_> = later.shared.iter().map(|object| &object.key).collect();
        self.shared.retain(|object| !again.contains(&object.key));
        self.units.retain(|unit| later.units.iter().all(|other| other.name != unit.name));
        self.shared.extend(later.shared);
        self.units.extend(later.units);
        self.scope.extend(later.scope);
    }

    /// The plans of several namespaces. An object that one keeps and another moves has left the source in the end.
    pub(super) fn join(plans: impl Iterator<Item = Self>) -> Option<Self> {
        let mut all = plans.reduce(|mut all, next| {
            all.shared.extend(next.shared);
            all.units.extend(next.units);
            all.scope.extend(next.scope);
            all
        })?;
        let moved = all.shared.iter().filter(|object| object.kept.is_none());
        let moved: HashSet<_> = moved.map(|object| object.key.clone()).collect();
        all.shared.retain(|object| object.kept.is_none() || !moved.contains(&object.key));
        let mut listed = HashSet::new();
        all.shared.retain(|object| listed.insert(object.key.clone()));
        Some(all)
    }
}

impl From<&Plan> for PlanReport {
    fn from(plan: &Plan) -> Self {
        let planned = |key: &Key, kept| PlannedObject { key: key.clone(), kept, cause: plan.cause(key) };
        let shared: Vec<_> = plan.shared_objects().cloned().collect();
        let shared = (Order::of_creation(&shared).sequence().into_iter())
            .map(|index| planned(&shared[index].key, plan.shared[index].kept));
        let units = plan.units.iter().map(|unit| PlannedUnit {
            name: unit.name.clone(),
            clusters: unit.clusters().map(|cluster| cluster.key.name.clone()).collect(),
            objects: (Order::of_creation(&unit.members).sequence().into_iter())
                .map(|index| planned(&unit.members[index].key, None))
                .collect(),
        });
        Self { shared: shared.collect(), units: units.collect(), scope: [plan.namespace.clone()].into() }
    }
}

impl PlanReport {
    pub(super) fn kept(&self) -> impl Iterator<Item = &PlannedObject> {
        self.shared.iter().filter(|object| object.kept.is_some())
    }

    /// Names all that is taken from outside the scope, however much: a tenant's field may have led to it.
    pub(super) fn show_outside(&self, f: &mut Formatter) -> Result {
        let outside: Vec<_> =
            self.shared.iter().filter(|object| !self.scope.contains(&object.key.namespace)).collect();
        if !outside.is_empty() {
            writeln!(f, "From outside the scope:")?;
        }
        for PlannedObject { key, cause, .. } in outside {
            writeln!(f, "  {}  ({cause})", escape::line(&key.to_string()))?;
        }
        Ok(())
    }

    /// A row for each Cluster. `command` is the one that has planned it.
    pub(super) fn show(&self, f: &mut Formatter, command: &str, layout: Layout) -> Result {
        let (verb, fate) = match command {
            "backup" => ("save", "saved"),
            "restore" | "drill" => ("restore", "restored"),
            _ => ("move", "moved"),
        };
        let row = |unit: &PlannedUnit| {
            let of_kind = |kind| unit.objects.iter().filter(move |object| object.key.is(kind));
            let names = of_kind(capi::CLUSTER)
                .map(|cluster| format!("{}/{}", cluster.key.namespace, cluster.key.name));
            let machines = of_kind(capi::MACHINE).count();
            [
                Vec::from_iter(names).join(" with "),
                machines.to_string(),
                unit.objects.len().to_string(),
                fate.into(),
            ]
        };
        let kept = if verb == "move" { self.kept().count() } else { 0 };
        let shared = [(self.shared.len() - kept, fate), (kept, "copied, and kept on the source")];
        let shared = shared.into_iter().filter(|&(objects, _)| objects > 0);
        let shared =
            shared.map(|(objects, fate)| ["(shared)".into(), "-".into(), objects.to_string(), fate.into()]);
        columns(f, ["CLUSTER", "MACHINES", "OBJECTS", "WOULD BE"], self.units.iter().map(row).chain(shared))?;
        if !layout.lists_objects {
            let mut by_reason = BTreeMap::<_, Vec<_>>::new();
            for (reason, key) in self.kept().take(kept).filter_map(|object| Some((object.kept?, &object.key)))
            {
                by_reason.entry(reason.to_string()).or_default().push(key);
            }
            for (reason, keys) in by_reason {
                writeln!(f, "Kept on the source, since {reason}: {}.", escape::line(&some_of(keys)))?;
            }
            self.show_outside(f)?;
            return writeln!(f, "Add -v 1 to list each object, and why it is taken.");
        }
        if !self.shared.is_empty() {
            writeln!(f, "Shared ({}):", count(self.shared.len(), "object"))?;
            self.shared.iter().try_for_each(|object| object.show(f, verb))?;
        }
        for unit in &self.units {
            writeln!(
                f,
                "Cluster {} ({}):",
                unit.clusters.join(" with "),
                count(unit.objects.len(), "object")
            )?;
            unit.objects.iter().try_for_each(|object| object.show(f, verb))?;
        }
        Ok(())
    }
}

impl PlannedObject {
    fn show(&self, f: &mut Formatter, verb: &str) -> Result {
        let (key, cause) = (escape::line(&self.key.to_string()), &self.cause);
        match self.kept {
            Some(reason) if verb == "move" => {
                writeln!(f, "  copy  {key}  (kept: {reason})\n          {cause}")
            }
            _ if matches!(cause.rule, Rule::Cluster | Rule::Owned) => writeln!(f, "  {verb}  {key}"),
            _ => writeln!(f, "  {verb}  {key}  ({cause})"),
        }
    }
}
