//! Short ways to plan in unit tests.

use super::{Kept, Pins, Plan, Shared, Unit};
use crate::model::samples::object;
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

/// Each object's fate as `name:unit`, `name:shared` or `name:kept`; those that stay are left out.
pub fn fates_with(objects: &[Object], staying: &[Object], pins: &Pins) -> String {
    let plan = Plan::new(&snapshot(objects), "fleet", staying, pins);
    let members =
        plan.units.iter().flat_map(|unit| unit.members.iter().map(|member| (member, unit.name.as_str())));
    let shared = plan.shared.iter().map(|s| (&s.object, if s.kept.is_some() { "kept" } else { "shared" }));
    let left = plan.left.iter().map(|object| (object, "left"));
    let mut fates: Vec<_> =
        members.chain(shared).chain(left).map(|(o, fate)| format!("{}:{fate}", o.key.name)).collect();
    fates.sort();
    fates.join(" ")
}

pub fn fates(objects: &[Object]) -> String {
    fates_with(objects, &[], &Pins::default())
}

/// That of a namespace whose one unit is its Secret `login`, and which needs the one of `lender`.
pub fn borrowing(namespace: &str, lender: &str) -> Plan {
    let secret = |namespace: &str| object("Secret", "login").with("/metadata/namespace", namespace);
    Plan {
        units: vec![Unit { name: "a".into(), members: vec![secret(namespace)] }],
        shared: vec![Shared {
            object: secret(lender),
            kept: Some(Kept::Borrowed),
            is_guessed: false,
            is_host: false,
        }],
        ..Plan::default()
    }
}
