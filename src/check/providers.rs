//! What the provider table refuses, and what it warns of.

use std::collections::BTreeMap;

use super::{Check, Finding};
use crate::model::capi::{CLUSTER, CLUSTER_CLASS};
use crate::model::content::some_of;
use crate::model::rules::{Trait, applies};
use crate::model::{Object, Renaming};
use crate::plan::Plan;

pub fn refusals(object: &Object) -> Vec<Finding> {
    let hosted = object.has(Trait::Hosted).then(|| {
        Check::HostedControlPlane.error(
            "is a control plane hosted in the management cluster, and no copy of objects carries its data",
            "move that data by its provider's means",
        )
    });
    let ruled = (object.rule().refuse.iter())
        .filter(|refusal| applies(object, &refusal.when, &refusal.unless))
        .map(|refusal| Check::ProviderRule.error(&refusal.because, &refusal.remedy));
    hosted.into_iter().chain(ruled).map(|finding| finding.about(&object.key)).collect()
}

/// A kept object that stands for a real resource has a controller on each side afterwards.
pub fn managed_twice(plan: &Plan) -> Vec<Finding> {
    let kept = plan.shared.iter().filter(|shared| shared.kept.is_some()).map(|shared| &shared.object);
    let finding = |object: &Object| {
        let message = "will be managed on both sides, and deleting either may delete what it stands for";
        Check::ProviderRule.warning(message, "detach the source's before you delete it").about(&object.key)
    };
    kept.filter(|object| object.rule().guard.is_some()).map(finding).collect()
}

pub fn renamed(plan: &Plan, Renaming { from, to, native }: &Renaming) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut derived: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for object in plan.objects() {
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
        Check::Renamed.warning(message, format!("make sure that it does not create them anew for {to}"))
    }));
    findings
}
