//! Provider IDs that hold something which a move changes. A Node keeps its provider ID for life, so a provider
//! that derives the ID anew no longer finds the Node, and its machine never becomes ready.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Check, Finding};
use crate::model::capi::{MACHINE, MACHINE_POOL};
use crate::model::content::some_of;
use crate::model::{Key, Object, Renaming, items, text};
use crate::plan::Plan;

/// The length of a UID, as an API server makes them.
pub(super) const UID_LENGTH: usize = 36;

/// Each Machine and MachinePool, with each of its provider IDs.
fn provider_ids(plan: &Plan) -> Vec<(&Key, String)> {
    let mut found = Vec::new();
    for object in plan.objects().filter(|object| object.is(MACHINE) || object.is(MACHINE_POOL)) {
        let open = object.thawed();
        let ids = items(open.at("/spec/providerIDList")).iter().chain([open.at("/spec/providerID")]);
        found.extend(ids.map(text).filter(|id| !id.is_empty()).map(|id| (&object.key, id.to_owned())));
    }
    found
}

/// Every copy gets a new UID.
pub fn with_uids(plan: &Plan) -> Vec<Finding> {
    let by_uid: HashMap<_, _> = plan.objects().map(|object| (object.uid(), object)).collect();
    let mut by_kind: BTreeMap<&str, Vec<&Key>> = BTreeMap::new();
    for (machine, id) in provider_ids(plan) {
        let id = id.to_ascii_lowercase();
        let mut parts = (0..id.len()).filter_map(|start| id.get(start..start + UID_LENGTH));
        if let Some(named) = parts.find_map(|part| by_uid.get(part)) {
            by_kind.entry(&named.key.kind).or_default().push(machine);
        }
    }
    let mut findings = Vec::new();
    for (kind, mut machines) in by_kind {
        machines.dedup();
        let message = format!(
            "the provider ID of {} holds the UID of a {kind}, which gets a new UID on the target. The provider would \
             look for a Node with the new one, and the machine would never become ready",
            some_of(&machines)
        );
        let remedy = "if their management cluster still runs, replace these Machines there first, under a provider \
                      release whose IDs hold no UID. Otherwise skip this check and add --no-wait: their servers run \
                      on, and you replace them on the target";
        findings.push(Check::ProviderId.error(message, remedy).concerning(machines));
    }
    findings
}

/// `namespace/name` of one of its objects is certain. The namespace alone may be a cloud project of the same name.
pub fn with_namespace(plan: &Plan, Renaming { from, to, .. }: &Renaming) -> Vec<Finding> {
    let own = plan.objects().filter(|object| &object.key.namespace == from);
    let names: HashSet<_> = own.map(|object: &Object| object.key.name.as_str()).collect();
    let (mut certain, mut possible) = (Vec::new(), Vec::new());
    for (machine, id) in provider_ids(plan) {
        let path = id.split_once("://").map_or(id.as_str(), |(_, path)| path);
        let parts: Vec<_> = path.split(['/', ':']).collect();
        if parts.windows(2).any(|pair| pair[0] == from && names.contains(pair[1])) {
            certain.push(machine);
        } else if path.split(['/', ':', '.', '_']).any(|word| word == from) {
            possible.push(machine);
        }
    }
    let mut findings = Vec::new();
    certain.dedup();
    if !certain.is_empty() {
        let message = format!(
            "the provider ID of {} holds the namespace {from}. The provider would look for a Node with {to} in its \
             ID, and the machine would never become ready",
            some_of(&certain)
        );
        let remedy = "leave out --to-namespace. If you skip this check, the servers run on: add --no-wait, and \
                      replace these Machines on the target";
        findings.push(Check::ProviderId.error(message, remedy).concerning(certain));
    }
    possible.dedup();
    if !possible.is_empty() {
        let message = format!(
            "the provider ID of {} has the word {from}. If the provider takes that from the namespace, the machine \
             will never become ready in {to}",
            some_of(&possible)
        );
        findings.push(Check::ProviderId.warning(message, "leave out --to-namespace if it does"));
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::object;
    use crate::plan::samples::plan;

    const UID: &str = "0a1b2c3d-0000-4000-8000-00000000000f";

    fn with_id(id: &str) -> Plan {
        let cluster = object("Cluster", "a");
        let host = object("Host", "h").with("/metadata/uid", UID).owned_by(&cluster);
        plan(&[object("Machine", "m").with("/spec/providerID", id).owned_by(&cluster), host, cluster])
    }

    #[test]
    fn an_id_with_the_uid_of_a_moved_object_is_an_error() {
        let found = &["error provider-id: Machine fleet/m holds the UID of a Host"][..];
        for (id, expected) in [
            (format!("metal3://{UID}"), found),
            (format!("any://é/vm-{}/0", UID.to_uppercase()), found),
            (format!("vsphere://{}", UID.replace('f', "e")), &[]),
            (String::new(), &[]),
        ] {
            assert_findings(with_uids(&with_id(&id)), expected);
        }
        let cluster = object("Cluster", "a").with("/metadata/uid", UID);
        let ids = json!([format!("any://{UID}/0"), format!("any://{UID}/1")]);
        let pool = object("MachinePool", "p").with("/spec/providerIDList", ids).owned_by(&cluster);
        assert_findings(
            with_uids(&plan(&[pool, cluster])),
            &["error provider-id: of MachinePool fleet/p holds"],
        );
    }

    #[test]
    fn an_id_with_the_namespace_is_an_error_only_where_it_goes_on_to_name_an_object() {
        let renaming = Renaming { from: "fleet".into(), to: "new".into(), native: [].into() };
        for (id, expected) in [
            ("metal3://fleet/h/m", &["error provider-id: holds the namespace fleet"][..]),
            ("gce://fleet/zone/m", &["warning provider-id: has the word fleet"]),
            ("fleet://fleet-1/m", &[]),
        ] {
            assert_findings(with_namespace(&with_id(id), &renaming), expected);
        }
    }
}
