//! Ties between objects that are no reference, and that a copy breaks: a UID in a field, and a status that is dropped.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;

use super::provider_ids::UID_LENGTH;
use super::{Check, Finding};
use crate::model::capi::{self, CONVERSION_DATA};
use crate::model::content::{LAST_APPLIED, some_of};
use crate::model::guesses::{self, Names};
use crate::model::{Key, Object, hosts, marks, mentions, path, status};
use crate::plan::Plan;

/// These repeat the spec.
const ECHOES: [&str; 2] = [CONVERSION_DATA, LAST_APPLIED];

pub fn findings(plan: &Plan) -> Vec<Finding> {
    let mut findings = old_uids(plan);
    findings.extend(dropped_statuses(plan));
    findings.extend(unknown_hosts(plan));
    findings.extend(plan.objects().filter_map(managed_outside));
    findings
}

/// A status can only be written once its object exists, and a host's controller may not heed the Cluster's pause.
fn unknown_hosts(plan: &Plan) -> Option<Finding> {
    let has_state = |object: &&Object| {
        hosts::is_held(object)
            && !object.kind.status_is_data
            && !status::to_carry(&object.thawed()).is_empty()
    };
    let held: Vec<_> = plan.objects().filter(has_state).map(|host| &host.key).collect();
    if held.is_empty() {
        return None;
    }
    let message = format!(
        "each of these looks like a host in use, and gets its status a moment after its copy is made. A controller \
         that sees it before then may take it for a new host: {}",
        some_of(&held)
    );
    let remedy = "if the target has a controller that provisions such hosts, stop it until they have arrived";
    Some(Check::ProviderRule.warning(message, remedy).concerning(held))
}

fn managed_outside(object: &Object) -> Option<Finding> {
    if !status::is_managed_outside(object) {
        return None;
    }
    let message = format!(
        "has the annotation {}, so a system other than its provider runs it. Its status is copied, but nothing on \
         the target will keep that up to date",
        capi::MANAGED_BY
    );
    Some(Check::ProviderRule.warning(message, "point that system at the target").about(&object.key))
}

/// Every copy gets a new UID, and only owner references follow that.
fn old_uids(plan: &Plan) -> Vec<Finding> {
    let by_uid: HashMap<_, _> = plan.objects().map(|object| (object.uid(), &object.key)).collect();
    let named_in = |text: &str| {
        let mut parts = (0..text.len()).filter_map(|start| text.get(start..start + UID_LENGTH));
        parts.find_map(|part| by_uid.get(part).copied())
    };
    let (mut findings, mut in_fields) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for planned in plan.objects() {
        let object = planned.thawed();
        for finalizer in object.finalizers() {
            if let Some(named) = named_in(finalizer) {
                findings.push(stale_finalizer(&object.key, finalizer, named));
            }
        }
        for (at, text) in long_texts(&object) {
            if let Some(named) = named_in(text) {
                in_fields.entry((&planned.key.kind, at, &named.kind)).or_default().push(&planned.key);
            }
        }
    }
    for ((_, at, kind), mut holders) in in_fields {
        holders.dedup();
        let message = format!(
            "{} in {} holds the UID of a {kind}, which gets a new UID on the target. The field arrives as it is",
            at.escape_debug(),
            some_of(&holders)
        );
        // Outscale keeps the old one in a label on purpose, since its cloud resources are tagged with that.
        let remedy = "leave it as it is, unless its provider's documentation says to change it: real resources may be \
                      tagged with the old UID";
        findings.push(Check::Renamed.warning(message, remedy).concerning(holders));
    }
    findings
}

fn stale_finalizer(holder: &Key, finalizer: &str, named: &Key) -> Finding {
    let message = format!(
        "has the finalizer {}, with the UID of {named}. That gets a new UID on the target, so no controller there \
         will remove this finalizer, and a delete would hang",
        finalizer.escape_debug()
    );
    Check::Renamed.warning(message, "remove that finalizer on the target after the move").about(holder)
}

/// The strings of a copy that have room for a UID, each with its path. A Secret's values are not read.
fn long_texts(object: &Object) -> Vec<(String, &str)> {
    let mut open = Vec::new();
    for part in ["labels", "annotations"] {
        for (name, value) in object.metadata()[part].as_object().into_iter().flatten() {
            if !ECHOES.contains(&name.as_str()) && !marks::is_ours(name, value) {
                open.push((format!("/metadata/{part}/{}", path::escape(name)), value));
            }
        }
    }
    for (name, value) in object.json().as_object().into_iter().flatten() {
        if !path::is_envelope(name) && !object.key.is_secret() {
            open.push((format!("/{name}"), value));
        }
    }
    // Cluster API follows its references by name, and provider IDs have a check of their own.
    let is_followed_by_name = |at: &str| {
        let mut links = object.links().iter();
        links.any(|link| link.at.as_deref().is_some_and(|own| at.strip_prefix(own) == Some("/uid")))
    };
    let mut texts = Vec::new();
    while let Some((at, value)) = open.pop() {
        match value {
            _ if at.contains("/providerID") => {}
            Value::String(text) if text.len() >= UID_LENGTH && !is_followed_by_name(&at) => {
                texts.push((at, text.as_str()));
            }
            Value::Array(items) => {
                open.extend(items.iter().enumerate().map(|(index, item)| (format!("{at}/{index}"), item)));
            }
            Value::Object(fields) => {
                open.extend(
                    fields.iter().map(|(name, field)| (format!("{at}/{}", path::escape(name)), field)),
                );
            }
            _ => {}
        }
    }
    texts
}

/// A machine may record its host in its status alone. Its provider would then pick another one.
fn dropped_statuses(plan: &Plan) -> Vec<Finding> {
    let is_loose = |object: &&Object| {
        hosts::may_be_managed(object)
            && object.owners().all(|owner| !capi::is_cluster_api_group(&owner.key("").group))
    };
    let loose: Vec<_> = plan.objects().filter(is_loose).collect();
    if loose.is_empty() {
        return Vec::new();
    }
    let names: Names = loose.into_iter().collect();
    let mut by_field = BTreeMap::<_, Vec<_>>::new();
    for planned in plan.objects().filter(|object| mentions::may_have_any(object)) {
        let object = planned.thawed();
        if object.kind.status_is_data || object.rule().is_known() || status::is_carried(&object) {
            continue;
        }
        let (in_status, in_spec): (Vec<_>, Vec<_>) =
            mentions::with_status(&object, &|_, name| names.has(name))
                .into_iter()
                .partition(|mention| mention.is_in_status());
        let kept: HashSet<_> = in_spec.iter().map(|mention| mention.name).collect();
        for mention in in_status.iter().filter(|mention| !kept.contains(mention.name)) {
            let is_lost = |other: &&Object| {
                other.key != object.key
                    && mention.may_reach(other)
                    && guesses::has_good_ground(mention, &other.kind)
                    && !is_tied_back(other, &object)
            };
            if let Some(other) = names.called(mention.name).find(is_lost) {
                let field = (planned.kind.qualified_name(), mention.at.clone(), &other.key.kind);
                by_field.entry(field).or_default().push(&planned.key);
            }
        }
    }
    let finding = |((kind, at, named), holders): ((String, String, &String), Vec<&Key>)| {
        let message = format!(
            "only {} says which {named} goes with {}, and a status is not copied. The provider may choose another",
            at.escape_debug(),
            some_of(&holders)
        );
        let remedy = format!(
            "give {kind} the trait carries-status in a --profile. Skip this check only if the provider works \
             that out anew"
        );
        Check::ProviderRule.error(message, remedy).concerning(holders)
    };
    by_field.into_iter().map(finding).collect()
}

/// Whether what arrives of `other` shows the tie from its side.
fn is_tied_back(other: &Object, object: &Object) -> bool {
    let other = other.thawed();
    let name = object.key.name.as_str();
    let mut labels = other.metadata()["labels"].as_object().into_iter().flatten();
    let mut mentions = mentions::with_status(&other, &|_, given| given == name);
    mentions.retain(|mention| !mention.is_in_status() || status::is_carried(&other));
    other.owners().any(|owner| owner.uid() == object.uid())
        || object.owners().any(|owner| owner.uid() == other.uid())
        || labels.any(|(_, value)| value == name)
        || !mentions.is_empty()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::plan;

    const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";
    const UID: &str = "0a1b2c3d-0000-4000-8000-00000000000f";

    #[test]
    fn a_moved_objects_uid_is_named_wherever_a_controller_may_go_by_it() {
        let cluster = object("Cluster", "a").with("/metadata/uid", UID);
        let secret = object("Secret", "s").owned_by(&cluster);
        let machine = of_group(INFRASTRUCTURE, "BoxMachine", "m").owned_by(&cluster);
        let reference = json!({"apiGroup": capi::CORE, "kind": "Cluster", "name": "a", "uid": UID});
        for (holder, expected) in [
            (
                secret.with("/metadata/finalizers", json!([format!("boxes.test/{UID}")])),
                &["warning renamed: Secret fleet/s has the finalizer boxes.test/0a1b"][..],
            ),
            (secret.labelled("owner", UID), &["warning renamed: /metadata/labels/owner in Secret fleet/s"]),
            (machine.with("/spec/tags", json!([format!("c-{UID}")])), &["warning renamed: /spec/tags/0 in"]),
            (machine.with("/spec/clusterRef", reference), &[]),
            (machine.with("/status/owner", UID), &[]),
            (machine.with("/spec/image", UID.replace('f', "e")), &[]),
        ] {
            assert_findings(findings(&plan(&[cluster.clone(), holder])), expected);
        }
    }

    #[test]
    fn a_host_that_only_its_machines_status_names_stops_the_move() {
        let cluster = object("Cluster", "a");
        let machine = of_group(INFRASTRUCTURE, "BoxMachine", "m").owned_by(&cluster);
        let machine = machine.with("/status/hostRef/name", "h");
        let host = of_group(INFRASTRUCTURE, "BoxHost", "h").labelled(capi::MOVE, "");
        for (machine, host, expected) in [
            (
                machine.clone(),
                host.clone(),
                &["error provider-rule: only /status/hostRef says which BoxHost"][..],
            ),
            (machine.with("/spec/hostRef/name", "h"), host.clone(), &[]),
            (
                machine.clone(),
                host.with("/status/machineRef/name", "m"),
                &["warning provider-rule: a host in use"],
            ),
            (machine.clone(), host.labelled("machine", "m"), &[]),
            (machine.clone(), host.owned_by(&machine), &[]),
        ] {
            assert_findings(findings(&plan(&[cluster.clone(), machine, host])), expected);
        }
    }
}
