//! Each rule for references, through the program: Cluster API's conventions, and every row of the
//! provider table. The objects are read from files, which are planned as a source would be.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

const CORE: &str = "cluster.x-k8s.io";
const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";
const REFERRER: &str = "referrer";
const REFERENT: &str = "referent";

fn object(group: &str, kind: &str, name: &str) -> Value {
    let version = if matches!(kind, "Secret" | "ConfigMap") { "v1".into() } else { format!("{group}/v1") };
    let metadata = json!({"name": name, "namespace": "fleet", "uid": format!("{kind}-{name}")});
    json!({"apiVersion": version, "kind": kind, "metadata": metadata})
}

fn cluster() -> Value {
    object(CORE, "Cluster", "alpha")
}

fn with(mut object: Value, pointer: &str, value: impl Into<Value>) -> Value {
    let names = pointer.split('/').skip(1).map(|name| name.replace("~1", "/"));
    *names.fold(&mut object, |place, name| &mut place[name]) = value.into();
    object
}

fn owned_by(object: Value, owner: &Value) -> Value {
    let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
    let reference =
        json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid});
    with(object, "/metadata/ownerReferences", [reference])
}

fn report(arguments: &[&str], objects: &[Value]) -> Value {
    let folder = TempDir::new().unwrap();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    std::fs::write(folder.path().join("objects.json"), list.to_string()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_capi-move"));
    let output =
        command.env_clear().args(arguments).arg(folder.path()).args(["-o", "json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["error"], Value::Null);
    report
}

/// The fate of the object called `lower`, if it is in the move by way of the one called `upper`.
fn fate_under(objects: &[Value], upper: &str, lower: &str) -> Option<String> {
    let report = report(&["graph"], objects);
    let entries = &report["graph"]["objects"];
    let entry = entries.as_array()?.iter().find(|entry| entry["name"] == lower)?;
    let parent = &entries[usize::try_from(entry["parent"].as_u64()?).ok()?];
    if parent["name"] != upper {
        return None;
    }
    entry["fate"].as_str().map(str::to_owned)
}

fn is_referent_missed(objects: &[Value]) -> bool {
    !kinds_missed(objects).is_empty()
}

fn kinds_missed(objects: &[Value]) -> Vec<Value> {
    let report = report(&["restore", "--dry-run"], objects);
    let is_it = |finding: &&Value| finding["check"] == "reference" && finding["object"]["name"] == REFERENT;
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(is_it)
        .map(|finding| finding["object"]["kind"].clone())
        .collect()
}

#[test]
fn each_convention_is_followed_and_only_some_are_required() {
    let (kept, moved) = (Some("copied-and-kept"), Some("moved"));
    let (named, typed) =
        (json!({ "name": REFERENT }), json!({"apiGroup": INFRASTRUCTURE, "kind": "Box", "name": REFERENT}));
    let template = with(typed.clone(), "/kind", "BoxTemplate");
    let files = json!([{"path": "/a"}, {"contentFrom": {"secret": named}}]);
    let mut rules = vec![
        ("/spec/files", files.clone(), "Secret", kept, true),
        ("/spec/kubeadmConfigSpec/files", files.clone(), "Secret", kept, true),
        ("/spec/template/spec/files", files.clone(), "Secret", kept, true),
        ("/spec/users", json!([{"passwdFrom": {"secret": named}}]), "Secret", kept, true),
        ("/spec/secretName", json!(REFERENT), "Secret", kept, false),
        ("/spec/bootstrap/dataSecretName", json!(REFERENT), "Secret", kept, false),
        ("/spec/secretRef", named.clone(), "Secret", kept, false),
        ("/spec/loginSecretRef", named.clone(), "Secret", kept, false),
        ("/spec/settingsConfigMapRef", named.clone(), "ConfigMap", kept, false),
        ("/spec/identityRef", typed.clone(), "Box", kept, true),
        ("/spec/gatewayRef", typed.clone(), "Box", kept, false),
        ("/spec/poolRef", typed.clone(), "Box", kept, false),
        ("/spec/addressesFromPools", json!([typed]), "Box", kept, false),
        ("/spec/infrastructureRef", template, "BoxTemplate", kept, true),
        ("/spec/patches", json!([{"value": {"files": files}}]), "Secret", kept, false),
        ("/spec/variables", json!([{"value": {"infrastructureRef": typed}}]), "Box", kept, false),
        // Guesses.
        ("/spec/content/secret", named.clone(), "Secret", kept, false),
        ("/spec/box", typed.clone(), "Box", kept, false),
        // These only look like references.
        ("/spec/contentFrom/other", named.clone(), "Secret", None, false),
        ("/spec/sshKeyRef", named, "Secret", None, false),
        ("/status/secretName", json!(REFERENT), "Secret", None, false),
    ];
    let contract = [
        "/spec/infrastructureRef",
        "/spec/controlPlaneRef",
        "/spec/bootstrap/configRef",
        "/spec/templateRef",
        "/spec/infrastructureTemplate",
        "/spec/ref",
    ];
    rules.extend(contract.map(|at| (at, typed.clone(), "Box", moved, true)));
    for (at, value, kind, fate, required) in rules {
        let referrer = with(owned_by(object(INFRASTRUCTURE, "Thing", REFERRER), &cluster()), at, value);
        let objects = [cluster(), referrer, object(INFRASTRUCTURE, kind, REFERENT)];
        assert_eq!(fate_under(&objects, REFERRER, REFERENT).as_deref(), fate, "{at}");
        assert_eq!(is_referent_missed(&objects[..2]), required, "{at}");
    }
}

#[test]
fn a_cluster_requires_its_class_in_either_contract() {
    for topology in [json!({"classRef": {"name": REFERENT}}), json!({ "class": REFERENT })] {
        let objects = [with(cluster(), "/spec/topology", topology), object(CORE, "ClusterClass", REFERENT)];
        assert_eq!(fate_under(&objects, "alpha", REFERENT).as_deref(), Some("moved"));
        assert!(is_referent_missed(&objects[..1]));
    }
}

#[test]
fn clusters_whose_claims_name_one_pool_move_as_one() {
    for (kind, units) in [("IPAddressClaim", 1), ("OtherClaim", 2)] {
        let clusters = [cluster(), object(CORE, "Cluster", "beta")];
        let claim = |owner: &Value| {
            let claim = object("ipam.cluster.x-k8s.io", kind, owner["metadata"]["name"].as_str().unwrap());
            with(
                owned_by(claim, owner),
                "/spec/poolRef",
                json!({"apiGroup": "g", "kind": "Pool", "name": "one"}),
            )
        };
        let report = report(&["restore", "--dry-run"], &[clusters.each_ref().map(claim), clusters].concat());
        assert_eq!(report["plan"]["units"].as_array().unwrap().len(), units, "{kind}");
    }
}

#[test]
fn a_machine_set_requires_its_template_only_while_it_has_replicas() {
    let template = json!({"apiGroup": INFRASTRUCTURE, "kind": "BoxTemplate", "name": REFERENT});
    let set = owned_by(object(CORE, "MachineSet", REFERRER), &cluster());
    let set = with(set, "/spec/template/spec/infrastructureRef", template);
    assert!(is_referent_missed(&[cluster(), with(set.clone(), "/spec/replicas", 1)]));
    assert!(!is_referent_missed(&[cluster(), with(set, "/spec/replicas", 0)]));
}

#[test]
fn a_class_requires_its_templates_but_nothing_inside_them() {
    let template = object(INFRASTRUCTURE, "BoxTemplate", REFERRER);
    let template =
        with(template, "/spec/template/spec/files", json!([{"contentFrom": {"secret": {"name": REFERENT}}}]));
    let bare = object(CORE, "ClusterClass", "class");
    let naming = |name| {
        let reference = json!({"apiVersion": template["apiVersion"], "kind": "BoxTemplate", "name": name});
        with(bare.clone(), "/spec/infrastructure/templateRef", reference)
    };
    assert!(is_referent_missed(&[naming(REFERENT)]));
    // The class has yet to adopt the one, and no longer names the other.
    for objects in [[naming(REFERRER), template.clone()], [bare.clone(), owned_by(template.clone(), &bare)]] {
        assert!(!is_referent_missed(&objects));
        let with_secret = [&objects[..], &[object("", "Secret", REFERENT)]].concat();
        assert_eq!(fate_under(&with_secret, REFERRER, REFERENT).as_deref(), Some("copied-and-kept"));
    }
    assert!(is_referent_missed(&[cluster(), bare.clone(), owned_by(template, &cluster())]));
}

#[test]
fn a_missing_secret_is_to_be_created_in_the_namespace_of_the_restore() {
    let reader = with(cluster(), "/spec/contentFrom/secret/name", REFERENT);
    let report = report(&["restore", "--dry-run", "--to-namespace", "new"], &[reader]);
    assert!(report["findings"].to_string().contains("create that Secret in namespace new on the target"));
}

/// Backups that hold these objects have no CRD to go by, so the fields' names alone must find them.
#[test]
fn the_references_that_need_no_row_are_followed() {
    let (named, plane) = (json!({ "name": REFERENT }), "controlplane.cluster.x-k8s.io");
    let identity = json!({"kind": "AWSClusterRoleIdentity", "name": REFERENT});
    for (group, kind, at, value, their_group, their_kind) in [
        ("metal3.io", "BareMetalHost", "/spec/image/ociAuthSecretName", &json!(REFERENT), "", "Secret"),
        (
            "metal3.io",
            "BareMetalHost",
            "/spec/networkInterfaces/hostNetworkAttachment",
            &named,
            "metal3.io",
            "HostNetworkAttachment",
        ),
        (
            INFRASTRUCTURE,
            "Metal3MachineTemplate",
            "/spec/template/spec/dataTemplate",
            &named,
            INFRASTRUCTURE,
            "Metal3DataTemplate",
        ),
        (INFRASTRUCTURE, "Metal3DataClaim", "/spec/template", &named, INFRASTRUCTURE, "Metal3DataTemplate"),
        (INFRASTRUCTURE, "AzureClusterIdentity", "/spec/clientSecret", &named, "", "Secret"),
        ("bmc.tinkerbell.org", "Machine", "/spec/connection/authSecretRef", &named, "", "Secret"),
        (plane, "ROSAControlPlane", "/spec/rosaNetworkRef", &named, INFRASTRUCTURE, "ROSANetwork"),
        (plane, "ROSAControlPlane", "/spec/rosaRoleConfigRef", &named, INFRASTRUCTURE, "ROSARoleConfig"),
        (
            plane,
            "AWSManagedControlPlane",
            "/spec/identityRef",
            &identity,
            INFRASTRUCTURE,
            "AWSClusterRoleIdentity",
        ),
    ] {
        let referrer = with(owned_by(object(group, kind, REFERRER), &cluster()), at, value.clone());
        let objects = [cluster(), referrer, object(their_group, their_kind, REFERENT)];
        assert_eq!(fate_under(&objects, REFERRER, REFERENT).as_deref(), Some("copied-and-kept"), "{at}");
        assert!(!is_referent_missed(&objects), "{at}");
    }
}

#[test]
fn a_sidero_server_is_planned_only_with_its_binding_and_each_machine_stays_in_its_unit() {
    let global = |group, kind, name| with(object(group, kind, name), "/metadata/namespace", "");
    let cluster_of = |name: &'static str| {
        let cluster = object(CORE, "Cluster", name);
        let machine = owned_by(object(INFRASTRUCTURE, "MetalMachine", name), &cluster);
        let naming = json!({"kind": "MetalMachine", "name": name, "namespace": "fleet"});
        [
            with(machine, "/spec/serverRef", json!({"kind": "Server", "name": name})),
            with(
                global("metal.sidero.dev", "Server", name),
                "/metadata/labels/clusterctl.cluster.x-k8s.io~1move",
                "",
            ),
            with(global(INFRASTRUCTURE, "ServerBinding", name), "/spec/metalMachineRef", naming),
            cluster,
        ]
    };
    let objects = [cluster_of("a"), cluster_of("b")].concat();
    for (scope, shared) in [
        (["--cluster", "a"], "ServerBinding/a Server/a"),
        (["-n", "fleet"], "ServerBinding/a ServerBinding/b Server/a Server/b"),
    ] {
        let report = report(&[&scope[..], &["restore", "--dry-run"]].concat(), &objects);
        let ids = report["plan"]["shared"]
            .as_array()
            .unwrap()
            .iter()
            .map(|key| format!("{}/{}", key["kind"], key["name"]));
        assert_eq!(Vec::from_iter(ids).join(" ").replace('"', ""), shared);
    }
}

/// Checks one reference of a row, on the row's first kind.
fn check_row(row: &Value, reference: &Value) {
    let text = |value: &Value| value.as_str().map(|text| text.replace('*', "any"));
    let (at, own_group) = (text(&reference["at"]).unwrap(), text(&row["group"]).unwrap());
    let kind = text(&reference["kind"]).unwrap_or("Box".into());
    let group = text(&reference["group"]).unwrap_or(own_group.clone());
    let mut referent = object(&group, &kind, REFERENT);
    if let Some(namespace) = text(&reference["namespace"]) {
        referent = with(referent, "/metadata/namespace", namespace);
    }
    let mut bare = object(&own_group, &text(&row["kinds"][0]).unwrap(), REFERRER);
    let belongs = reference["relation"] == "belongs-to";
    if !belongs {
        bare = owned_by(bare, &cluster());
    } else if kind != "Cluster" {
        referent = owned_by(referent, &cluster());
    }
    let mut value = if at.starts_with("/metadata/") { json!(REFERENT) } else { json!({ "name": REFERENT }) };
    if reference["kind"].is_null() {
        value["kind"] = kind.into();
    }
    let mut referrer = with(bare.clone(), &at, value);
    if let Some(condition) = text(&reference["when"]["at"]) {
        referrer = with(referrer, &condition, reference["when"]["is"].clone());
    }

    let (upper, lower) = if belongs { (REFERENT, REFERRER) } else { (REFERRER, REFERENT) };
    let fate = |referrer: &Value| fate_under(&[cluster(), referrer.clone(), referent.clone()], upper, lower);
    assert!(fate(&referrer).is_some() && fate(&bare).is_none(), "{} {reference}", row["kinds"]);
    assert_eq!(
        kinds_missed(&[cluster(), referrer]).contains(&referent["kind"]),
        reference["required"] == true,
        "{reference}"
    );
}

#[test]
fn each_reference_in_the_provider_table_is_followed() {
    let table: Value = serde_saphyr::from_str(include_str!("../src/model/providers.yaml")).unwrap();
    let rows = table["providers"].as_object().unwrap().values().flat_map(|rows| rows.as_array().unwrap());
    let mut checked = 0;
    for row in rows {
        // One that goes by the object's own name has a test of its own.
        let references = row["references"].as_array().into_iter().flatten();
        for reference in references.filter(|reference| reference["at"] != "/metadata/name") {
            check_row(row, reference);
            checked += 1;
        }
    }
    assert!(checked > 0);
}
