//! What the provider table refuses, and what it warns of.

use std::collections::{BTreeMap, HashSet};

use super::{Check, Finding};
use crate::model::capi::{self, CLUSTER, CLUSTER_CLASS};
use crate::model::content::some_of;
use crate::model::guesses::{self, Names};
use crate::model::mentions::{self, Mention};
use crate::model::rules::{Trait, applies};
use crate::model::{Key, Object, Renaming};
use crate::plan::Plan;

pub fn refusals(object: &Object) -> Vec<Finding> {
    let hosted = object.has(Trait::Hosted).then(|| {
        Check::HostedControlPlane.error(
            "is a control plane hosted in the management cluster, and no copy of objects carries its data",
            "move that data by its provider's means",
        )
    });
    let ruled = (object.rule().refuse.iter())
        .filter(|refusal| applies(&object.thawed(), &refusal.when, &refusal.unless))
        .map(|refusal| Check::ProviderRule.error(&refusal.because, &refusal.remedy));
    hosted.into_iter().chain(ruled).map(|finding| finding.about(&object.key)).collect()
}

const FIND_BY_UID: &str =
    "rename or retag them to the new UID, or the provider will not find them, and may make others";

/// Before a move, when the new UID is not known yet.
pub fn named_after_uid(plan: &Plan) -> Vec<Finding> {
    let finding = |object: &Object| {
        let what = object.rule().named_after_uid.as_ref()?;
        let message = format!("puts its Cluster's UID in {what}, and the Cluster will get a new UID");
        Some(Check::Renamed.warning(message, format!("once it has moved, {FIND_BY_UID}")).about(&object.key))
    };
    plan.objects().filter_map(finding).collect()
}

pub fn changed_uid(object: &Object, cluster: &Key, (old, new): (&str, &str)) -> Option<Finding> {
    if capi::cluster_name(object).is_some_and(|name| name != cluster.name) {
        return None;
    }
    let what = object.rule().named_after_uid.as_ref()?;
    let message = format!("has the UID of {cluster} in {what}: that was {old}, and is now {new}");
    Some(Check::Renamed.warning(message, FIND_BY_UID).about(&object.key))
}

/// A field's form decides whether its namespace is rewritten. These are the ones where what exists says otherwise.
fn doubtful_namespaces(object: &Object, planned: &Names, from: &str) -> Vec<Finding> {
    let finding = |mention: &Mention| {
        let is_found = planned.guesses(object).any(|guess| guess.at == mention.at);
        let at = mention.at.escape_debug();
        let message = match (guesses::is_reference(mention), is_found) {
            (true, false) => format!(
                "gets the new namespace in {at}, though nothing in the move has the name that is given there"
            ),
            (false, true) if !guesses::names_holder(mention) => {
                format!("keeps the old namespace in {at}, though that may name an object of the move")
            }
            _ => return None,
        };
        Some(Check::Renamed.warning(message, "look at that field on the target").about(&object.key))
    };
    let object = &object.thawed();
    let mentions = mentions::of(object, &|namespace, _| namespace == Some(from));
    mentions.iter().filter(|mention| mention.link().is_none()).filter_map(finding).collect()
}

/// Many providers name or tag real resources after the namespace, and nothing in their objects shows that.
fn untried_providers(plan: &Plan, to: &str) -> Option<Finding> {
    let parts = plan
        .clusters()
        .flat_map(|cluster| [capi::infrastructure_of(cluster), capi::control_plane_of(cluster)]);
    let parts: HashSet<_> = parts.flatten().collect();
    let is_untried = |object: &&Object| {
        parts.contains(&object.key)
            && !object.has(Trait::BearsRenaming)
            && object.rule().named_after_namespace.is_none()
    };
    let untried: Vec<_> = plan.objects().filter(is_untried).map(|object| &object.key).collect();
    if untried.is_empty() {
        return None;
    }
    let message = format!(
        "it is not known whether the provider of {} names or tags real resources after the namespace. If it does, \
         it will not find them from {to}, and may make new ones",
        some_of(untried)
    );
    Some(
        Check::Renamed
            .warning(message, "leave out --to-namespace, or try it first on a Cluster that you can lose"),
    )
}

pub fn renamed(plan: &Plan, Renaming { from, to, native }: &Renaming) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut derived: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let names: Names = plan.objects().collect();
    for object in plan.objects() {
        findings.extend(doubtful_namespaces(object, &names, from));
        let literals = match object {
            _ if object.is(CLUSTER_CLASS) => object.at("/spec/patches").to_string(),
            _ if object.is(CLUSTER) => object.at("/spec/topology/variables").to_string(),
            _ => String::new(),
        };
        let words: Vec<_> = literals.split(|c: char| !c.is_alphanumeric() && c != '-').collect();
        let reads_builtin = words.contains(&"builtin")
            && words.iter().any(|word| ["namespace", "classNamespace"].contains(word));
        if reads_builtin || words.contains(&from.as_str()) {
            let message = "has a patch or a variable that reads or names the namespace; if a template changes, Machines are replaced";
            findings.push(
                Check::Renamed.warning(message, "make it give the same result there").about(&object.key),
            );
        }
        if let Some(what) = &object.rule().named_after_namespace {
            derived.entry(what).or_default().push(&object.key);
        }
        let renamed = object.kind.key(to, &object.key.name);
        if &object.key.namespace == from && native.contains(&renamed) {
            let finding = Check::Conflict
                .error(format!("would take the name of {renamed}"), "choose another namespace");
            findings.push(finding.unskippable().about(&object.key));
        }
    }
    findings.extend(derived.into_iter().map(|(what, keys)| {
        let message = format!("the provider of {} derives {what} from the namespace", some_of(keys));
        Check::Renamed.warning(
            message,
            format!("leave out --to-namespace, unless the provider may make that anew for {to}"),
        )
    }));
    findings.extend(untried_providers(plan, to));
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::plan;

    const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

    #[test]
    fn a_refusal_of_the_table_holds_only_under_its_condition() {
        let machine = of_group(INFRASTRUCTURE, "VSphereVM", "vm");
        assert_findings(refusals(&machine), &["error provider-rule: has no biosUUID"]);
        assert_findings(refusals(&machine.with("/spec/biosUUID", "1")), &[]);
        assert_findings(
            refusals(&of_group(INFRASTRUCTURE, "VCluster", "v")),
            &["error hosted-control-plane: hosted"],
        );
    }

    #[test]
    fn a_new_namespace_warns_for_each_provider_that_is_not_known_to_bear_it() {
        let renaming = Renaming { from: "fleet".into(), to: "new".into(), native: [].into() };
        for (group, kind, expected) in [
            (
                INFRASTRUCTURE,
                "BoxCluster",
                &["warning renamed: whether the provider of BoxCluster fleet/x"][..],
            ),
            (INFRASTRUCTURE, "AWSCluster", &["warning renamed: derives any network"]),
            ("controlplane.cluster.x-k8s.io", "KubeadmControlPlane", &[]),
        ] {
            let naming = json!({"apiGroup": group, "kind": kind, "name": "x"});
            let objects =
                [object("Cluster", "a").with("/spec/controlPlaneRef", naming), of_group(group, kind, "x")];
            assert_findings(renamed(&plan(&objects), &renaming), expected);
        }
    }

    #[test]
    fn a_namespace_that_may_be_rewritten_wrongly_or_not_at_all_is_named() {
        let renaming = Renaming { from: "fleet".into(), to: "new".into(), native: [].into() };
        let cluster = object("Cluster", "a");
        let own = |kind, name| of_group(INFRASTRUCTURE, kind, name).owned_by(&cluster);
        let spec = json!({"blob": {"name": "c", "namespace": "fleet"}, "credentials": "fleet/path", "template": "fleet/image"});
        let objects = [own("BoxMachine", "m").with("/spec", spec), own("BoxBlob", "c"), cluster.clone()];
        assert_findings(
            renamed(&plan(&objects), &renaming),
            &[
                "warning renamed: keeps the old namespace in /spec/blob",
                "warning renamed: gets the new namespace in /spec/credentials",
            ],
        );
        assert_eq!(renaming.outward(&objects[0]).at("/spec/template"), "fleet/image");
    }

    #[test]
    fn whatever_depends_on_the_namespace_is_named_when_it_changes() {
        let class =
            |text: &str| object("ClusterClass", "c").with("/spec/patches", json!([{ "template": text }]));
        let taken = object("ClusterClass", "taken");
        let native = [taken.with("/metadata/namespace", "new").key.clone()].into();
        let renaming = Renaming { from: "fleet".into(), to: "new".into(), native };
        let reads = &["warning renamed: reads or names the namespace"][..];
        for (object, expected) in [
            (class("{{ .builtin.cluster.namespace }}"), reads),
            (class("{{ .builtin.cluster.name }} fleet-wide"), &[]),
            (class("namespace"), &[]),
            (
                object("Cluster", "a").with("/spec/topology/variables", json!([{"value": "a.fleet.svc"}])),
                reads,
            ),
            (
                object("ClusterResourceSet", "s")
                    .with("/spec/topology/variables", "fleet")
                    .with("/spec/patches", "fleet"),
                &[],
            ),
            (of_group("metal3.io", "BareMetalHost", "h"), &["warning renamed: derives its Ironic node"]),
            (taken.with("/metadata/namespace", "new"), &[]),
            (taken, &["final conflict: would take the name of ClusterClass new/taken"]),
        ] {
            assert_findings(renamed(&plan(&[object]), &renaming), expected);
        }
    }
}
