//! Hosts and resources that no row knows, and ties that are no reference. Each remedy is followed to its end.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::text;
use serde_json::{Value, json};

use crate::case::{Case, object, with};
use crate::lab::{INFRASTRUCTURE, Lab};

crate::tests![each_host_ends_with_one_manager_and_its_status, each_tie_that_is_no_reference_is_seen];

const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
const MOVE_HIERARCHY: &str = "clusterctl.cluster.x-k8s.io/move-hierarchy";

fn label(name: &str) -> Value {
    json!({"metadata": {"labels": { name: "" }}})
}

async fn alpha_with(lab: &Arc<Lab>, more: Vec<Value>) -> Result<Arc<Case>> {
    Case::on(lab.clone(), [fleet::shared()?, fleet::cluster("alpha")?, more].concat()).await
}

/// Every move sees a cluster-scoped object, so this has a lab of its own, and that case comes last.
async fn each_host_ends_with_one_manager_and_its_status() -> Result<()> {
    let foreign = |kind| crd("metal.lab.test", kind).map(unlabelled);
    let mut kinds = vec![
        with(foreign("Server")?, &["spec", "scope"], "Cluster"),
        foreign("ServerClaim")?,
        foreign("Host")?,
    ];
    for kind in ["PooledBox", "PooledRemoteMachine", "RemoteMachine", "LabNetwork", "LabSlot"] {
        kinds.push(crd(INFRASTRUCTURE, kind)?);
    }
    kinds.push(with(crd("ipam.cluster.x-k8s.io", "LabInstance")?, &["spec", "scope"], "Cluster"));
    let lab = Lab::private(kinds).await?;
    tokio::try_join!(named_in_a_spec(&lab), reserved_in_a_status(&lab))?;
    secret_of_an_address_provider(&lab).await?;
    claimed_from_no_namespace(&lab).await
}

/// As under Infoblox: a cluster-scoped instance reads its Secret where a provider of any type runs.
async fn secret_of_an_address_provider(lab: &Arc<Lab>) -> Result<()> {
    let case = alpha_with(lab, Vec::new()).await?;
    for namespace in ["elsewhere", "addresses"] {
        case.source().create_namespace(namespace).await?;
        case.source().create(namespace, object("Secret/login", &[])).await?;
    }
    let labels = json!({"cluster.x-k8s.io/provider": "ipam-lab"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "m", "image": "m"}]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": pod});
    let manager = json!({"metadata": {"name": "m", "labels": labels}, "spec": spec});
    let path = "/apis/apps/v1/namespaces/addresses/deployments";
    case.source().call(http::Method::POST, path, "application/json", &manager).await?;
    let instance = with(object("LabInstance/dns", &[]), &["spec", "credentialsSecretRef", "name"], "login");
    case.source().create("", instance).await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"instance": {"name": "dns"}}})).await?;
    let run =
        case.run("").await?.exits(0).says("From outside the scope:").says("  Secret addresses/login  (");
    assert!(!run.mentions("elsewhere/login"));
    case.target().object("addresses", "Secret/login").await.map(drop)
}

/// A host names its machine, the Cluster names a network that a controller runs, and a machine's status a slot.
async fn named_in_a_spec(lab: &Arc<Lab>) -> Result<()> {
    let host = with(
        object("Host/used", &[]),
        &["spec", "consumerRef"],
        json!({"kind": "LabMachine", "name": "alpha-cp"}),
    );
    let host = with(host, &["status", "state"], "provisioned");
    let network =
        with(object("LabNetwork/net", &[]), &["metadata", "finalizers"], json!(["lab.test/network"]));
    let slot = with(object("LabSlot/one", &[]), &["metadata", "labels", MOVE], "");
    let case = alpha_with(lab, vec![host, network, slot]).await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"networkRef": {"name": "net"}}})).await?;
    case.patch_source("LabMachine/alpha-cp/status", json!({"status": {"slotRef": {"name": "one"}}})).await?;
    let run = (case.run("-o json").await?.exits(1))
        .says("give --include-kind Host.metal.lab.test, so that it moves too")
        .says(&format!("label it {MOVE_HIERARCHY}, so that it moves"))
        .says(&format!("give LabMachine.{INFRASTRUCTURE} the trait carries-status"));
    assert_eq!(run.errors(), ["provider-rule", "shared-host", "shared-host"]);

    case.patch_source("LabNetwork/net", label(MOVE_HIERARCHY)).await?;
    case.remember().await?;
    let (profile, row) = (
        case.path("profile"),
        json!({"group": INFRASTRUCTURE, "kinds": ["LabMachine"], "traits": ["carries-status"]}),
    );
    std::fs::write(&profile, json!({"format": 1, "providers": {"lab": [row]}}).to_string())?;
    case.run(&format!("--include-kind Host.metal.lab.test --profile {profile}")).await?.exits(0);
    assert_eq!(case.on_target("Host/used").await?["status"]["state"], "provisioned");
    assert_eq!(case.on_target("LabMachine/alpha-cp").await?["status"]["slotRef"]["name"], "one");
    case.ensure_moved().await
}

/// As under k0smotron, once by its row and once by the general rules.
async fn reserved_in_a_status(lab: &Arc<Lab>) -> Result<()> {
    let hosts = ["PooledBox/used", "PooledRemoteMachine/used"];
    let mut more = Vec::from(hosts.map(|id| object(id, &[])));
    more.push(object("RemoteMachine/alpha-cp", &["Machine/alpha-cp"]));
    let case = alpha_with(lab, more).await?;
    let reserved = |namespace: &str| json!({"reserved": true, "machineRef": {"name": "alpha-cp", "namespace": namespace}});
    for host in hosts {
        case.patch_source(&format!("{host}/status"), json!({"status": reserved(&case.namespace)})).await?;
    }
    case.run("--dry-run").await?.exits(0).says(&format!("to take it along, label it {MOVE_HIERARCHY}"));

    case.patch_source(hosts[0], label(MOVE_HIERARCHY)).await?;
    let new = format!("new-{}", case.namespace);
    case.run(&case.to_namespace(&new).await).await?.exits(0).says("it is not known whether the provider of");
    for host in hosts {
        assert_eq!(case.target().object(&new, host).await?["status"], reserved(&new));
    }
    assert!(case.states().await?[0].0.is_empty());
    Ok(())
}

/// As under IronCore, whose operator switches a Server off once its claim has gone.
async fn claimed_from_no_namespace(lab: &Arc<Lab>) -> Result<()> {
    let claim =
        with(object("ServerClaim/alpha-cp", &["LabMachine/alpha-cp"]), &["spec", "serverRef", "name"], "one");
    let case = alpha_with(lab, vec![claim]).await?;
    let naming = json!({"name": "alpha-cp", "namespace": case.namespace});
    case.source().create("", with(object("Server/one", &[]), &["spec", "serverClaimRef"], naming)).await?;
    case.source().patch("", "Server/one/status", json!({"status": {"state": "Reserved"}})).await?;
    let run = case
        .run("--include-kind ServerClaim -o json")
        .await?
        .exits(1)
        .says("give --include-kind Server.metal.lab.test");
    assert_eq!(run.errors(), ["shared-host"]);

    case.source().patch("", "Server/one", label(MOVE_HIERARCHY)).await?;
    let flags = "--include-kind ServerClaim,Server.metal.lab.test";
    let run = case
        .run(&format!("{flags} -o json"))
        .await?
        .exits(1)
        .says("stop its controller on the source for good");
    assert_eq!(run.errors(), ["shared-host"]);
    case.ensure_untouched().await?;
    case.run(&format!("{flags} --skip-check shared-host:Server")).await?.exits(0);
    assert_eq!(case.target().object("", "Server/one").await?["status"]["state"], "Reserved");
    case.ensure_moved().await
}

async fn each_tie_that_is_no_reference_is_seen() -> Result<()> {
    let more = vec![object("Secret/alpha-jointoken", &[]), object("Secret/login", &["LabCluster/alpha"])];
    let case = Case::with(more).await?;
    let owner = case.on_source("LabCluster/alpha").await?;
    let finalizer = format!("lab.test/{}", text(&owner["metadata"]["uid"]));
    case.patch_source("Secret/login", json!({"metadata": {"finalizers": [finalizer]}})).await?;
    case.source()
        .annotate(&case.namespace, "LabCluster/alpha", "cluster.x-k8s.io/managed-by", Some(""))
        .await?;
    case.patch_source("LabCluster/alpha/status", json!({"status": {"ready": true}})).await?;
    (case.run("--dry-run").await?.exits(0))
        .says(&format!("by that name: Secret {}/alpha-jointoken", case.namespace))
        .says(&format!("to take it along, label it {MOVE}"));

    case.patch_source("Secret/alpha-jointoken", label(MOVE)).await?;
    case.remember().await?;
    (case.run("").await?.exits(0))
        .says(&format!("has the finalizer {finalizer}, with the UID of LabCluster"))
        .says("point that system at the target");
    assert_eq!(case.on_target("LabCluster/alpha").await?["status"]["ready"], true);
    assert_eq!(case.states().await?.map(|side| side.0.len()), [0, case.before()[0].0.len()]);

    case.target().patch(&case.namespace, "Secret/login", json!({"metadata": {"finalizers": null}})).await?;
    case.target().delete(&case.namespace, "Secret/login").await?;
    assert!(case.target().get(&case.namespace, "Secret/login").await?.is_none());
    Ok(())
}
