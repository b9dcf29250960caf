//! A scope as it has been read for a backup, cut into units and shared objects.

use std::collections::{BTreeMap, HashSet};

use crate::check::copies::Found;
use crate::check::wholeness::{self, Lack};
use crate::model::saved::Origin;
use crate::model::{Object, Snapshot};
use crate::plan::Plan;

/// The objects are in the form in which they are stored.
pub struct Taken {
    /// Its gaps are the namespaces that could not be read.
    pub origin: Origin,
    pub objects: Snapshot,
    pub lacks: Vec<Lack>,
    units: Vec<Vec<Object>>,
}

impl Taken {
    pub fn new(origin: Origin) -> Self {
        Self { origin, objects: Snapshot::default(), lacks: Vec::new(), units: Vec::new() }
    }

    /// Adds a namespace's `objects`, of which `plan` was made, but for the remains of Machines.
    pub fn add(&mut self, plan: &Plan, objects: &Snapshot) {
        let mut lacks = wholeness::lacks(plan, objects);
        let remains: HashSet<_> =
            plan.units.iter().flat_map(|unit| wholeness::remains(&unit.members, &lacks)).collect();
        let stays = |object: &&Object| !remains.contains(&object.key);
        for unit in &plan.units {
            self.units.push(unit.members.iter().filter(stays).cloned().collect());
        }
        self.objects.extend(objects.iter().filter(stays).cloned());
        lacks.retain(|lack| lack.users.iter().any(|user| !remains.contains(user)));
        self.lacks.extend(lacks);
    }

    /// Each unit, and the shared objects of each namespace, so that an identity which all use is there once.
    pub fn pieces(&self) -> Vec<(Found, Vec<Object>)> {
        let Origin { source, paused_by_user, .. } = &self.origin;
        let mut pieces = Vec::new();
        for mut members in self.units.iter().cloned() {
            members.sort_by(|one, other| one.key.cmp(&other.key));
            let is_paused = members.iter().any(|member| paused_by_user.contains(&member.key));
            pieces.push((Found::unit(source, &members, &self.lacks, is_paused), members));
        }
        let members: HashSet<_> = self.units.iter().flatten().map(|member| &member.key).collect();
        let mut shared: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for object in self.objects.iter().filter(|object| !members.contains(&object.key)) {
            shared.entry(&object.key.namespace).or_default().push(object.clone());
        }
        for (namespace, objects) in shared {
            let named: Vec<_> = objects.iter().map(|object| (&object.key, object.uid())).collect();
            pieces.push((Found::shared(source, namespace, &named, &self.lacks), objects));
        }
        pieces
    }
}
