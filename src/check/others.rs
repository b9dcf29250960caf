//! Objects of kinds that do not move, which the garbage collector takes once their owner has.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::{Check, Finding};
use crate::model::content::some_of;
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot};
use crate::plan::Plan;

#[derive(Default)]
pub struct Others {
    /// With their names and owners, and the body of each custom resource.
    pub objects: Vec<Object>,
    pub kinds: Vec<Arc<Kind>>,
    /// Objects of other namespaces that a field may name, and that are not to be copied.
    pub namesakes: Vec<Object>,
    /// The providers' objects in other namespaces that name something in this one.
    pub neighbours: Vec<Object>,
    /// The kinds that could not be listed for those.
    pub unread_afar: Vec<String>,
    /// The fields whose guesses RBAC has kept from being looked up.
    pub unread: Vec<String>,
    /// Cluster-scoped kinds that could not be listed.
    pub unlisted: Vec<String>,
    /// Kinds that RBAC hides.
    pub hidden: Vec<String>,
    /// API versions whose server is down.
    pub unavailable: Vec<String>,
    /// Why a listing failed.
    pub failed: Vec<String>,
    /// What a flag names, and the source does not have.
    pub unknown_names: Vec<String>,
}

pub fn findings(plan: &Plan, source: &Snapshot, others: &Others) -> Vec<Finding> {
    let leaving: HashSet<_> = plan.leaving().map(Object::uid).collect();
    let planned: HashSet<_> = plan.objects().map(Object::uid).collect();
    let referred = plan.referred();
    let owned_by =
        |owners: &HashSet<&str>, object: &Object| object.owners().any(|owner| owners.contains(owner.uid()));
    let remedy = |kind: &str| {
        format!("move them with --include-kind {kind}, or keep them there with --leave-kind {kind}")
    };

    let is_doomed = |object: &&Object| object.kind.namespaced && owned_by(&leaving, object);
    let mut findings = Vec::new();
    for (kind, names) in by_kind(others.objects.iter().filter(is_doomed)) {
        let message =
            format!("the source would garbage-collect {names}, whose owner moves while the kind does not");
        findings.push(Check::OtherKind.error(message, remedy(&kind)).unskippable());
    }
    let afar = others
        .namesakes
        .iter()
        .filter(|object| referred.contains(&object.key) && others.kinds.contains(&object.kind));
    let is_tied = |object: &&Object| {
        !is_doomed(object) && (owned_by(&planned, object) || referred.contains(&object.key))
    };
    for (kind, names) in by_kind(others.objects.iter().filter(is_tied).chain(afar)) {
        let message = format!("the target will lack {names}, which an object in the move owns or refers to");
        findings.push(Check::OtherKind.warning(message, remedy(&kind)));
    }
    let is_left = |object: &&Object| object.has(Trait::Left) && owned_by(&planned, object);
    for (kind, names) in by_kind(source.iter().filter(is_left)) {
        let keys = source
            .iter()
            .filter(is_left)
            .filter(|object| object.kind.qualified_name() == kind)
            .map(|o| &o.key);
        let message = format!("leaving {names} on the source, with no reference to an owner that moves");
        findings.push(
            Check::LeftBehind
                .warning(message, format!("delete each {kind} there that you no longer need"))
                .concerning(keys),
        );
    }
    findings.extend(unseen(others));
    findings
}

/// What a backup of the plan lacks, though an object in it owns it or refers to it.
pub fn unsaved(plan: &Plan, others: &Others) -> BTreeSet<Key> {
    let planned: HashSet<_> = plan.objects().map(Object::uid).collect();
    let referred = plan.referred();
    let is_tied = |object: &&Object| {
        referred.contains(&object.key) || object.owners().any(|owner| planned.contains(owner.uid()))
    };
    others.objects.iter().filter(is_tied).map(|object| object.key.clone()).collect()
}

/// For whoever writes such a backup, and whoever reads it.
pub fn not_in_backup(unsaved: &BTreeSet<Key>) -> Vec<Finding> {
    let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for key in unsaved {
        kinds.entry(format!("{}.{}", key.kind, key.group)).or_default().push(key);
    }
    let finding = |(kind, keys): (String, _)| {
        Check::OtherKind.warning(
            format!("the backup lacks {}, which an object in it owns or refers to", some_of(keys)),
            format!(
                "take backups with --include-kind {}; after a restore of this one, create them by hand",
                kind.trim_end_matches('.')
            ),
        )
    };
    kinds.into_iter().map(finding).collect()
}

fn by_kind<'a>(objects: impl Iterator<Item = &'a Object>) -> impl Iterator<Item = (String, String)> {
    let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for object in objects {
        kinds.entry(object.kind.qualified_name()).or_default().push(&object.key);
    }
    kinds.into_iter().map(|(kind, keys)| (kind, some_of(keys)))
}

pub fn unseen(others: &Others) -> Vec<Finding> {
    const RISK: &str = "an object of theirs that a Cluster owns would go unnoticed, and a move would leave it to the garbage collector";
    let warning = |names: &[String], message: &dyn Fn(String) -> String, remedy| {
        (!names.is_empty()).then(|| Check::OtherKind.warning(message(some_of(names)), remedy))
    };
    let warnings = [
        warning(
            &others.hidden,
            &|names| format!("RBAC hides {names}; {RISK}"),
            "allow listing every kind in the namespace",
        ),
        warning(
            &others.unavailable,
            &|names| format!("the source does not serve {names} now; {RISK}"),
            "repair those APIs",
        ),
        warning(
            &others.unlisted,
            &|names| {
                format!(
                    "not checked: whether an object of {names} names one that moves, as those cannot be listed"
                )
            },
            "allow listing them, if a provider keeps its hosts there",
        ),
        warning(
            &others.unread_afar,
            &|names| {
                format!(
                    "not checked: whether a Cluster of another namespace needs something that this move deletes, as \
                     {names} cannot be listed there"
                )
            },
            "allow listing them in all namespaces, if Clusters use each other's Secrets or identities",
        ),
        warning(
            &others.unknown_names,
            &|names| format!("the source has no kind called {names} that a flag can include or leave"),
            "check the spelling",
        ),
    ];
    let failed = others
        .failed
        .iter()
        .map(|error| Check::OtherKind.error(format!("{error}; {RISK}"), "repair that API"));
    warnings.into_iter().flatten().chain(failed).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::{plan, snapshot};

    #[test]
    fn an_object_of_another_kind_refuses_only_if_the_garbage_collector_would_take_it() {
        let reference = json!({"apiGroup": "dns.test", "kind": "Record", "name": "named"});
        let cluster =
            object("Cluster", "a").with("/spec/recordRef", reference).with("/spec/secretName", "kept");
        let (kept, record) = (object("Secret", "kept"), |name| of_group("dns.test", "Record", name));
        let workflow = |name| of_group("tinkerbell.org", "Workflow", name);
        let objects =
            [cluster.clone(), kept.clone(), workflow("left").owned_by(&cluster), workflow("unrelated")];
        let unmoved = vec![
            record("owned").owned_by(&cluster),
            record("named"),
            record("tied").owned_by(&kept),
            record("unrelated"),
        ];
        let (plan, others) = (plan(&objects), Others { objects: unmoved, ..Others::default() });
        assert_findings(
            findings(&plan, &snapshot(&objects), &others),
            &[
                "final other-kind: garbage-collect Record fleet/owned, whose",
                "warning other-kind: lack Record fleet/named, Record fleet/tied, which",
                "warning left-behind: leaving Workflow fleet/left on",
            ],
        );
        assert_findings(
            not_in_backup(&unsaved(&plan, &others)),
            &["warning other-kind: Record fleet/named, Record fleet/owned, Record fleet/tied, which"],
        );
    }

    #[test]
    fn a_listing_that_failed_refuses_and_one_that_is_hidden_warns() {
        let [hidden, unavailable, failed, unknown_names] =
            ["pods", "metrics/v1", "timeout", "typo"].map(|word| vec![word.into()]);
        assert_findings(
            unseen(&Others { hidden, unavailable, failed, unknown_names, ..Others::default() }),
            &[
                "warning other-kind: pods",
                "warning other-kind: metrics/v1",
                "warning other-kind: typo",
                "error other-kind: timeout",
            ],
        );
    }

    #[test]
    fn a_move_says_what_it_could_not_see() {
        let (plan, others) =
            (Plan::default(), Others { failed: vec!["timeout".into()], ..Others::default() });
        assert_findings(findings(&plan, &Snapshot::default(), &others), &["error other-kind: timeout"]);
    }
}
