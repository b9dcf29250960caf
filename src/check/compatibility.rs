//! Whether the target can hold what the source has.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Check, Finding};
use crate::model::{Catalog, Kind, Object};
use crate::plan::Plan;

pub fn same_cluster() -> Finding {
    Check::SameCluster.error(
        "the source and the target are the same cluster: their kube-system namespaces have one UID",
        "check --from, --to and the contexts; a move onto itself would delete every object",
    )
}

pub fn kinds(plan: &Plan, target: &Catalog) -> Vec<Finding> {
    let unserved = plan.kinds().into_iter().filter(|kind| !target.serves(kind));
    let finding = |kind: Arc<Kind>| {
        let detail = match target.definition(&kind) {
            None => "it has no such CRD".to_owned(),
            Some(own) if own.kind.namespaced != kind.namespaced => "its CRD has another scope".to_owned(),
            Some(own) => format!("it serves {}", own.served.join(", ")),
        };
        Check::KindServed.error(
            format!("the target does not serve {} at {}: {detail}", kind.name, kind.api_version()),
            format!("install or upgrade the provider of {} on the target", kind.resource()),
        )
    };
    unserved.map(finding).collect()
}

pub fn namespaces(target: &BTreeMap<String, Option<Object>>) -> Vec<Finding> {
    let finding = |namespace: &Object| {
        Check::Namespace
            .error("is being deleted on the target", "wait until it is gone")
            .about(&namespace.key)
    };
    target.values().flatten().filter(|namespace| namespace.is_terminating()).map(finding).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::capi;
    use crate::model::samples::object;
    use crate::plan::samples::plan;

    #[test]
    fn a_kind_is_served_only_at_its_version_and_in_its_scope() {
        let plan = plan(&[object("Cluster", "a"), object("Secret", "a-ca")]);
        let serving = |version: &str, namespaced| {
            let mut catalog = Catalog::default();
            let kind = Kind::new(&format!("{}/{version}", capi::CORE), "Cluster", "clusters");
            catalog.extend([if namespaced { kind } else { kind.cluster_scoped() }.into()]);
            kinds(&plan, &catalog)
        };
        assert_findings(serving("v1", true), &[]);
        assert_findings(serving("v2", true), &["final kind-served: it serves v2"]);
        assert_findings(serving("v1", false), &["final kind-served: another scope"]);
        assert_findings(kinds(&plan, &Catalog::default()), &["final kind-served: no such CRD"]);
    }

    #[test]
    fn a_namespace_that_is_going_is_named() {
        let going = object("Namespace", "going").with("/metadata/deletionTimestamp", "now");
        let target = [("a", Some(going)), ("b", Some(object("Namespace", "b"))), ("c", None)];
        assert_findings(
            namespaces(&target.map(|(name, found)| (name.into(), found)).into()),
            &["final namespace: going is being deleted"],
        );
    }
}
