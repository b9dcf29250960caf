//! Whether the target can hold and run what the source has.

use std::collections::BTreeMap;
use std::sync::Arc;

use semver::Version;

use super::{Check, Finding};
use crate::model::{Catalog, Kind, Object, text};
use crate::plan::Plan;

pub fn same_cluster() -> Finding {
    Check::SameCluster.error(
        "the source and the target are the same cluster: their kube-system namespaces have one UID",
        "check --from, --to and the contexts; a move onto itself would delete every object",
    )
}

pub fn providers(source: Option<&[Object]>, target: Option<&[Object]>) -> Vec<Finding> {
    let (source, target) = match (source.unwrap_or_default(), target) {
        ([], _) => return Vec::new(),
        (source, Some(target)) => (source, target),
        (_, None) => {
            let message = "the target has no clusterctl inventory, so provider versions were not compared";
            return vec![Check::Provider.warning(message, "make sure that none is older than on the source")];
        }
    };
    let identity = |provider: &Object| {
        (text(provider.at("/type")).to_owned(), text(provider.at("/providerName")).to_owned())
    };
    let version =
        |provider: &Object| Version::parse(text(provider.at("/version")).trim_start_matches('v')).ok();
    let check = |wanted: &Object| {
        let (name, needed) = (&wanted.key.name, text(wanted.at("/version")));
        let candidates = target.iter().filter(|provider| identity(provider) == identity(wanted));
        let Some(newest) = candidates.max_by_key(|provider| version(provider)) else {
            let remedy = format!("install it there at {needed} or later, with `clusterctl init`");
            return Some(
                Check::Provider.error(format!("the provider {name} is missing on the target"), remedy),
            );
        };
        let has = text(newest.at("/version"));
        let message = |relation| {
            format!("the provider {name} is at {has} on the target, {relation} {needed} on the source")
        };
        match version(newest).zip(version(wanted)) {
            _ if has == needed => None,
            Some((has, needed)) if has.cmp_precedence(&needed).is_ge() => None,
            Some(_) => Some(
                Check::Provider.error(message("older than"), "upgrade it there, with `clusterctl upgrade`"),
            ),
            None => Some(
                Check::Provider
                    .warning(message("which cannot be compared with"), "make sure that it is not older"),
            ),
        }
    };
    source.iter().filter_map(check).collect()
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
    use crate::check::Severity;
    use crate::check::samples::assert_findings;
    use crate::model::capi;
    use crate::model::samples::object;
    use crate::plan::samples::plan;

    #[test]
    fn versions_compare_as_semver_and_the_type_is_part_of_a_providers_name() {
        let provider = |role: &str, version: &str| {
            object("Provider", "p")
                .with("/type", role)
                .with("/providerName", "kubeadm")
                .with("/version", version)
        };
        for (role, has, expected) in [
            ("Bootstrap", "v1.10.0", None),
            ("Bootstrap", "v1.9.11+build", None),
            ("Bootstrap", "v1.9.2", Some(Severity::Error)),
            ("Bootstrap", "v1.9.11-rc.1", Some(Severity::Error)),
            ("Bootstrap", "nightly", Some(Severity::Warning)),
            ("ControlPlane", "v1.10.0", Some(Severity::Error)),
        ] {
            let findings = providers(Some(&[provider("Bootstrap", "v1.9.11")]), Some(&[provider(role, has)]));
            assert_eq!(findings.first().map(|finding| finding.severity), expected, "{role} {has}");
        }
        assert!(providers(None, None).is_empty());
        assert!(!providers(Some(&[provider("Core", "v1.0.0")]), None)[0].blocks());
    }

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
