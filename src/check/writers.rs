//! Who else writes a plan's objects, beside Flux and Argo CD: owners from outside it, and field managers that apply.
//!
//! Nothing shows whether such a writer is live. So one that would make a Cluster or a part of it again stops a move,
//! until the operator says that it is stopped.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::syncers::Claim;
use super::{Check, Finding};
use crate::model::capi::CLUSTER;
use crate::model::content::{shown, some_of};
use crate::model::{Key, Object, Owner, text};
use crate::plan::Plan;

/// How the names begin of Cluster API's own managers, and of programs that apply only when someone runs them.
const HARMLESS: [&str; 10] = [
    "capi-",
    "kubectl",
    "helm",
    "clusterctl",
    "terraform",
    "opentofu",
    "pulumi",
    "ansible",
    "openapi-generator",
    "before-first-apply",
];
/// Whoever applies one of these has the Cluster's manifest. A controller that adds an endpoint or a label does not.
const DEFINING: [&str; 4] = ["f:infrastructureRef", "f:controlPlaneRef", "f:topology", "f:clusterNetwork"];
/// cert-manager owns the Secret of a Certificate only if it is told to, and always says this.
const ISSUED_FOR: &str = "cert-manager.io/certificate-name";
const CERTIFICATE: (&str, &str) = ("cert-manager.io", "Certificate");

pub fn of_move(plan: &Plan) -> Vec<Finding> {
    let finding = |(writer, keys): (String, Vec<&Key>)| {
        let message = format!(
            "{writer} writes {}, and may create that again on the source once it has moved",
            some_of(&keys)
        );
        let remedy = "stop it there, as by scaling its controller to 0, and then skip this check to say so. Do not delete \
                      an owner, since that deletes what it owns. Start it on the target only after the move";
        Check::OtherWriter.error(message, remedy).concerning(keys)
    };
    writers(plan).into_iter().map(finding).collect()
}

/// For whoever writes a backup, and whoever restores it.
pub fn not_in_backup(plan: &Plan) -> Vec<Finding> {
    let finding = |(writer, keys): (String, Vec<&Key>)| {
        let message = format!("the backup does not hold {writer}, which writes {}", some_of(&keys));
        let remedy =
            "save that by other means, and start it on a new management cluster only after the restore";
        Check::OtherWriter.warning(message, remedy)
    };
    writers(plan).into_iter().map(finding).collect()
}

/// Each in words, with what it writes. A shared object does no harm if it is made again.
fn writers(plan: &Plan) -> BTreeMap<String, Vec<&Key>> {
    let known: HashSet<_> = plan.known_uids().collect();
    let mut writers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for member in plan.units.iter().flat_map(|unit| &unit.members) {
        let mut found = Vec::new();
        if member.owners().any(|owner| !known.contains(owner.uid())) {
            found.extend(outside_makers(&member.thawed(), &known));
        }
        if member.is(CLUSTER) {
            found.extend(appliers(&member.thawed()));
        }
        if let Some(name) = member.annotation(ISSUED_FOR)
            && found.is_empty()
            && !plan.objects().any(|object| object.key == Key::new(CERTIFICATE, &member.key.namespace, name))
        {
            found.push(format!("Certificate {}/{}", member.key.namespace, shown(name)));
        }
        for writer in found {
            writers.entry(writer).or_default().push(&member.key);
        }
    }
    writers
}

/// An owner of the core group has no controller that would make a dependent.
fn outside_makers(member: &Object, known: &HashSet<&str>) -> Vec<String> {
    let mut makers = Vec::new();
    for reference in member.owner_references() {
        let owner = Owner::of(reference);
        let key = owner.key(&member.key.namespace);
        if !known.contains(owner.uid())
            && !key.group.is_empty()
            && (member.is(CLUSTER) || reference["controller"] == true)
        {
            makers.push(shown(&key.to_string()));
        }
    }
    makers
}

fn appliers(cluster: &Object) -> Vec<String> {
    let defines =
        |entry: &Value| DEFINING.iter().any(|field| entry["fieldsV1"]["f:spec"].get(field).is_some());
    let mut appliers = Vec::new();
    for entry in cluster.managed_fields().filter(|entry| entry["operation"] == "Apply" && defines(entry)) {
        let manager = text(&entry["manager"]);
        let is_claimed = Claim::all_on(cluster).any(|claim| claim.tool.field_manager() == manager);
        let is_harmless = HARMLESS.iter().any(|name| manager.to_lowercase().starts_with(name))
            && !manager.ends_with("-controller");
        if !is_claimed && !is_harmless {
            appliers.push(format!("the field manager {}", shown(manager)));
        }
    }
    appliers
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::object;
    use crate::plan::samples::plan;

    #[test]
    fn only_a_controller_that_has_the_clusters_manifest_counts() {
        let applied = |manager: &str, field: &str| {
            let entry =
                json!({"manager": manager, "operation": "Apply", "fieldsV1": {"f:spec": {field: {}}}});
            object("Cluster", "a").with("/metadata/managedFields", json!([entry]))
        };
        for manager in ["platform", "helm-controller"] {
            assert_findings(
                of_move(&plan(&[applied(manager, "f:topology")])),
                &[&format!("error other-writer: {manager} writes")],
            );
        }
        let by_flux =
            applied("helm-controller", "f:topology").labelled("helm.toolkit.fluxcd.io/name", "site");
        let one_off =
            ["kubectl", "helm", "Terraform", "capi-topology"].map(|manager| applied(manager, "f:topology"));
        for cluster in one_off.into_iter().chain([by_flux, applied("hosting", "f:controlPlaneEndpoint")]) {
            assert_findings(of_move(&plan(&[cluster])), &[]);
        }
    }

    #[test]
    fn an_outside_owner_counts_if_it_would_make_the_cluster_or_controls_a_part() {
        let owned = |object: &Object, version: &str, is_controller: bool| {
            let owner = json!({"apiVersion": version, "kind": "Maker", "name": "m", "uid": "far", "controller": is_controller});
            object.with("/metadata/ownerReferences", json!([owner]))
        };
        let (cluster, secret) = (object("Cluster", "a"), object("Secret", "a-ca"));
        let with = |secret: Object| of_move(&plan(&[cluster.clone(), secret]));
        assert_findings(
            of_move(&plan(&[owned(&cluster, "g/v1", false)])),
            &["error other-writer: Maker fleet/m writes"],
        );
        assert_findings(of_move(&plan(&[owned(&cluster, "v1", true)])), &[]);
        assert_findings(
            with(owned(&secret, "g/v1", true)),
            &["error other-writer: writes Secret fleet/a-ca"],
        );
        assert_findings(with(owned(&secret, "g/v1", false)), &[]);
        assert_findings(
            with(secret.annotated(ISSUED_FOR, "ca")),
            &["error other-writer: Certificate fleet/ca writes"],
        );
    }
}
