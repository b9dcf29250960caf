//! Short ways to plan in unit tests.

use super::{Pins, Plan};
use crate::model::{Object, Snapshot};

pub fn snapshot(objects: &[Object]) -> Snapshot {
    objects.iter().cloned().collect()
}

pub fn choosing(cluster: &str) -> Pins {
    Pins { chosen: Some([cluster.into()].into()), ..Pins::default() }
}

/// Of the whole namespace `fleet`.
pub fn plan(objects: &[Object]) -> Plan {
    plan_with(objects, &Pins::default())
}

pub fn plan_with(objects: &[Object], pins: &Pins) -> Plan {
    Plan::new(&snapshot(objects), "fleet", &[], pins)
}

/// In the order of the alphabet.
pub fn names<'a>(objects: impl IntoIterator<Item = &'a Object>) -> String {
    let mut names: Vec<_> = objects.into_iter().map(|object| object.key.name.as_str()).collect();
    names.sort_unstable();
    names.join(" ")
}
