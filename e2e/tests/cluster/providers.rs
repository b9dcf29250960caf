//! One test for each provider in the table. Each runs twice, and must fail without the provider's rows.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::wire::{Call, Side, Verdict};
use http::Method;
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, object, with};
use crate::lab::{INFRASTRUCTURE, Lab};
use crate::restores::NO_NODES;
use crate::take_over::rebuild_status;

crate::tests![
    metal3_hosts,
    metal3_addresses,
    azure,
    helm,
    resource_sets,
    in_cluster_addresses,
    openstack,
    tinkerbell,
    aws,
    vsphere,
    hosted_control_planes,
    k0smotron,
    a_k0s_controller_needs_no_node,
    cloud_director,
    a_clusters_own_pool_waits_for_its_webhook,
    an_identitys_secret_is_told_from_its_namesakes,
    a_profile_adds_a_provider,
];

const PAUSED: &str = "cluster.x-k8s.io/paused";

struct Trial {
    case: Arc<Case>,
    flags: String,
}

impl Trial {
    async fn ends(&self, flags: &str, code: i32, words: &str) -> Result<()> {
        let run = self.case.run(&format!("{} {flags}", self.flags)).await?;
        ensure!(
            run.code == Some(code) && run.mentions(words),
            "it ended with {:?}\n{}",
            run.code,
            run.stderr
        );
        Ok(())
    }

    /// Some patch of the source's object has held `text` before its delete.
    fn ensure_deleted_with(&self, part: &str, text: &str) -> Result<()> {
        let before = &self.case.wire.calls()[..self.case.first(Side::Source, "DELETE", part)?];
        ensure!(
            before
                .iter()
                .any(|call| call.is(Side::Source, "PATCH", part) && call.body.to_string().contains(text)),
            "no {text}"
        );
        Ok(())
    }

    fn ensure_created_with(&self, id: &str, annotation: &str) -> Result<()> {
        ensure!(
            self.case.created(id)?["metadata"]["annotations"][annotation].is_string(),
            "{id} came without {annotation}"
        );
        Ok(())
    }
}

/// `test` must pass under the built-in table, and without `provider` fail with `harm` in its error.
async fn needs(
    (provider, harm): (&str, &str),
    more: Vec<Value>,
    test: impl AsyncFn(&Trial, &Arc<Case>) -> Result<()>,
) -> Result<()> {
    let run = async |profile: String, skip: &str| {
        let case = Case::on(
            Lab::of_providers().await?,
            [fleet::shared()?, fleet::cluster("alpha")?, more.clone()].concat(),
        )
        .await?;
        std::fs::write(case.path("profile"), profile)?;
        let flags = format!("--profile {} {skip}", case.path("profile"));
        anyhow::Ok(test(&Trial { flags, case: case.clone() }, &case).await)
    };
    // Without the rows, the general rules refuse some of these moves before the harm can show.
    let (ruled, unruled) = tokio::try_join!(
        run("format: 1".into(), ""),
        run(format!("format: 1\nwithout: [{provider}]"), "--skip-check shared-host")
    )?;
    let error = unruled.err().map_or("it passes".into(), |error| format!("{error:#}"));
    ensure!(error.contains(harm), "without the rows of {provider}, expected {harm:?}, but: {error}");
    ruled
}

fn spec(id: &str, owners: &[&str], spec: Value) -> Value {
    with(object(id, owners), &["spec"], spec)
}

async fn metal3_hosts() -> Result<()> {
    const PAUSE: &str = "baremetalhost.metal3.io/paused";
    const STATUS: &str = "baremetalhost.metal3.io/status";
    const SAVED: &str = r#"{"by":"provider","provisioning":{"state":"provisioned"}}"#;
    let consumer = json!({"apiVersion": format!("{INFRASTRUCTURE}/v1beta2"), "kind": "Metal3Machine", "name": "alpha-cp"});
    let claimed = spec(
        "BareMetalHost/claimed",
        &[],
        json!({"consumerRef": consumer, "bmc": {"credentialsName": "bmc"}}),
    );
    let objects = vec![
        object("Metal3Machine/alpha-cp", &["Machine/alpha-cp"]),
        with(claimed, &["status", "provisioning", "state"], "provisioned"),
        object("Secret/bmc", &["BareMetalHost/claimed"]),
        with(object("BareMetalHost/spare", &[]), &["status", "provisioning"], "available"),
    ];
    needs(("metal3", "BareMetalHost/spare has not moved"), objects, async |trial, case| {
        // The provider passes the pause on later than the wait for silent kinds would cover.
        case.once(Call::is_pause, async |case| {
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_secs(3)).await;
                let annotations = json!({ PAUSE: "metal3.io/capm3", STATUS: SAVED });
                case.patch_source("BareMetalHost/claimed", json!({"metadata": {"annotations": annotations}}))
                    .await
            });
            Ok(())
        });
        trial.ends("", 0, "Moved 1 Cluster").await?;
        let [left, arrived] = case.states().await?;
        ensure!(!left.0.contains_key("BareMetalHost/spare"), "BareMetalHost/spare has not moved");
        ensure!(left.0.is_empty() && arrived.ids() == case.before()[0].ids());
        let annotations = |id: &str| &arrived.0[id]["metadata"]["annotations"];
        ensure!(annotations("BareMetalHost/claimed") == &json!({ PAUSE: "metal3.io/capm3", STATUS: SAVED }));
        ensure!(annotations("BareMetalHost/spare") == &json!({ STATUS: "{\"provisioning\":\"available\"}" }));
        trial.ensure_created_with("BareMetalHost/spare", PAUSE)?;
        trial.ensure_deleted_with("/baremetalhosts/spare", PAUSE)
    })
    .await
}

async fn metal3_addresses() -> Result<()> {
    let objects = vec![
        object("IPPool/net", &[]),
        spec("IPClaim/one", &["LabMachine/alpha-cp"], json!({"pool": {"name": "net"}})),
        object("IPAddress/one", &["IPClaim/one", "IPPool/net"]),
    ];
    needs(("metal3", "the pool came first"), objects, async |trial, case| {
        trial.ends("--include-kind IPPool,IPClaim,IPAddress", 0, "").await?;
        ensure!(
            case.first(Side::Target, "POST", "/ipaddress")? < case.first(Side::Target, "POST", "/ippools")?,
            "the pool came first"
        );
        case.ensure_moved().await
    })
    .await
}

async fn azure() -> Result<()> {
    const POLICY: &str = "serviceoperator.azure.com/reconcile-policy";
    let annotations = json!({"serviceoperator.azure.com/credential-from": "login", POLICY: "manage"});
    let group =
        with(object("ResourceGroup/one", &["LabCluster/alpha"]), &["metadata", "annotations"], annotations);
    needs(
        ("azure", "ResourceGroup/one on Source: it lacks its guard"),
        vec![group, object("Secret/login", &[])],
        async |trial, case| {
            trial.ends("--include-kind ResourceGroup", 0, "").await?;
            ensure!(case.created("ResourceGroup/one")?["metadata"]["annotations"][POLICY] == "skip");
            trial.ensure_deleted_with("/resourcegroups/one", "policy\":\"skip")?;
            case.ensure_moved_and_kept(&["Secret/login"]).await
        },
    )
    .await
}

async fn helm() -> Result<()> {
    let release = |cluster| {
        spec(
            &format!("HelmReleaseProxy/cni-{cluster}"),
            &["HelmChartProxy/cni"],
            json!({"clusterRef": {"name": cluster}}),
        )
    };
    let objects =
        [fleet::cluster("beta")?, vec![object("HelmChartProxy/cni", &[]), release("alpha"), release("beta")]]
            .concat();
    needs(("helm", "HelmChartProxy/cni was never created"), objects, async |trial, case| {
        trial.ends("--cluster alpha", 0, "").await?;
        trial.ensure_created_with("HelmChartProxy/cni", PAUSED)?;
        trial.ensure_created_with("HelmReleaseProxy/cni-alpha", PAUSED)?;
        let deletes = ["/alpha-kubeconfig", "/cni-alpha", "/clusters/alpha"]
            .map(|part| case.first(Side::Source, "DELETE", part).ok());
        ensure!(deletes[0].is_some() && deletes.is_sorted());
        case.ensure_only_moved("alpha").await
    })
    .await
}

async fn resource_sets() -> Result<()> {
    needs(("resource-sets", "ClusterResourceSet/network came without"), Vec::new(), async |trial, case| {
        trial.ends("", 0, "").await?;
        trial.ensure_created_with("ClusterResourceSet/network", PAUSED)?;
        ensure!(case.created("ClusterResourceSetBinding/alpha")?["spec"]["bindings"].is_array());
        case.ensure_moved().await
    })
    .await
}

async fn in_cluster_addresses() -> Result<()> {
    let pool = with(
        object("InClusterIPPool/alpha", &[]),
        &["metadata", "labels", "clusterctl.cluster.x-k8s.io/move-hierarchy"],
        "",
    );
    let reference =
        json!({"poolRef": {"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "alpha"}});
    let objects = [
        fleet::cluster("beta")?,
        vec![pool, spec("IPAddressClaim/alpha", &["LabMachine/alpha-cp"], reference)],
    ]
    .concat();
    needs(("in-cluster-ipam", "InClusterIPPool/alpha came without"), objects, async |trial, case| {
        trial.ends("--cluster alpha", 0, "").await?;
        trial.ensure_created_with("InClusterIPPool/alpha", PAUSED)?;
        // A second copy of the pool would hand out the same addresses.
        case.ensure_only_moved("alpha").await
    })
    .await
}

async fn openstack() -> Result<()> {
    let objects = vec![
        spec(
            "OpenStackMachine/one",
            &["Machine/alpha-cp"],
            json!({"identityRef": {"name": "cloud"}, "image": {"imageRef": {"name": "base"}}}),
        ),
        spec("Image/base", &[], json!({"managementPolicy": "managed"})),
        spec("Image/own", &["Cluster/alpha"], json!({"managedOptions": {"onDelete": "delete"}})),
        object("Secret/cloud", &[]),
    ];
    needs(("openstack", "Image/own on Source: it lacks its guard"), objects, async |trial, case| {
        case.expect_to_stay(&["Image/base"]).await;
        trial.ends("--include-kind Image", 1, "would be run by both management clusters").await?;
        let label = json!({"metadata": {"labels": {"clusterctl.cluster.x-k8s.io/move-hierarchy": ""}}});
        case.patch_source("Image/base", label).await?;
        case.remember().await?;
        case.expect_to_stay(&[]).await;
        trial.ends("", 0, "").await?;
        trial.ensure_deleted_with("/images/base", "detach")?;
        ensure!(case.created("Image/own")?["spec"]["managedOptions"]["onDelete"] == "detach");
        trial.ensure_deleted_with("/images/own", "detach")?;
        case.ensure_moved_and_kept(&["Secret/cloud"]).await
    })
    .await
}

async fn tinkerbell() -> Result<()> {
    let objects = vec![
        spec("TinkerbellMachine/one", &["Machine/alpha-cp"], json!({"hardwareName": "one"})),
        with(
            object("Hardware/one", &[]),
            &["metadata", "labels", "v1alpha1.tinkerbell.org/ownerName"],
            "one",
        ),
        object("Workflow/one", &["TinkerbellMachine/one"]),
    ];
    needs(("tinkerbell", "would garbage-collect Workflow"), objects, async |trial, case| {
        trial.ends("", 1, "would image it again").await?;
        case.source()
            .annotate(&case.namespace, "Hardware/one", "v1alpha1.tinkerbell.org/provisioned", Some("true"))
            .await?;
        case.remember().await?;
        case.expect_to_stay(&["Workflow/one"]).await;
        trial.ends("", 0, "[left-behind]").await?;
        case.source().await_garbage_collector().await?;
        let [left, arrived] = case.states().await?;
        ensure!(left.ids() == ["Workflow/one"]);
        arrived.ensure_same(&case.before()[0].filtered(|id| id != "Workflow/one"))
    })
    .await
}

/// A cluster-scoped identity names its Secret, which is in the controller's namespace.
async fn ensure_identity_is_copied(trial: &Trial, kind: &str, field: &str, namespace: &str) -> Result<()> {
    let (case, name) = (&trial.case, &trial.case.namespace);
    // The other run of this test may have made it.
    let _ = case.source().create_namespace(namespace).await;
    case.source().create(namespace, object(&format!("Secret/{name}"), &[])).await?;
    case.source().create("", spec(&format!("{kind}/{name}"), &[], json!({ field: name }))).await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"identityRef": {"kind": kind, "name": name}}}))
        .await?;
    trial.ends("", 0, "").await?;
    for side in [case.source(), case.target()] {
        side.object("", &format!("{kind}/{name}")).await?;
        side.object(namespace, &format!("Secret/{name}")).await?;
    }
    Ok(())
}

async fn aws() -> Result<()> {
    needs(("aws", "is missing from capa-system"), Vec::new(), async |trial, _| {
        ensure_identity_is_copied(trial, "AWSClusterStaticIdentity", "secretRef", "capa-system").await
    })
    .await
}

async fn vsphere() -> Result<()> {
    needs(
        ("vsphere", "ended with Some(0)"),
        vec![object("VSphereVM/one", &["LabMachine/alpha-cp"])],
        async |trial, case| {
            trial.ends("--dry-run", 1, "has no biosUUID").await?;
            case.patch_source("VSphereVM/one", json!({"spec": {"biosUUID": "1"}})).await?;
            ensure_identity_is_copied(trial, "VSphereClusterIdentity", "secretName", "capv-system").await
        },
    )
    .await
}

async fn hosted_control_planes() -> Result<()> {
    needs(
        ("hosted-control-planes", "ended with Some(0)"),
        vec![object("KamajiControlPlane/one", &["Cluster/alpha"])],
        async |trial, case| {
            trial.ends("", 1, "[hosted-control-plane]").await?;
            case.ensure_untouched().await?;
            trial.ends("--skip-check hosted-control-plane --dry-run", 0, "").await
        },
    )
    .await
}

async fn k0smotron() -> Result<()> {
    let plane = with(
        object("K0sControlPlane/one", &["Cluster/alpha"]),
        &["metadata", "labels", "cluster.x-k8s.io/cluster-name"],
        "alpha",
    );
    needs(("k0smotron", "it was never woken"), vec![plane], async |trial, case| {
        trial.ends("--wait --take-over-timeout 6s", 3, "").await?;
        let is_nudge = |call: &Call| {
            call.is(Side::Target, "PATCH", "/k0scontrolplanes/") && call.body.to_string().contains("nudge")
        };
        ensure!(case.wire.calls().iter().any(is_nudge), "it was never woken");
        Ok(())
    })
    .await
}

async fn a_k0s_controller_needs_no_node() -> Result<()> {
    needs(("k0smotron", "it has no node"), vec![object("K0sControlPlane/one", &["Cluster/alpha"])], async |trial, case| {
        let plane = case.on_source("K0sControlPlane/one").await?;
        let owner = json!({"apiVersion": plane["apiVersion"], "kind": "K0sControlPlane", "name": "one", "uid": plane["metadata"]["uid"]});
        case.patch_source("Machine/alpha-cp", json!({"metadata": {"ownerReferences": [owner]}})).await?;
        case.patch_source("Machine/alpha-cp/status", json!({"status": {"nodeRef": null}})).await?;
        case.remember().await?;
        tokio::try_join!(trial.ends("--wait --take-over-timeout 60s", 0, ""), rebuild_status(case, &["Cluster/alpha"]))?;
        case.ensure_moved().await
    })
    .await
}

async fn cloud_director() -> Result<()> {
    let status =
        json!({"infraId": "urn:vcloud:entity:one", "conditions": [{"type": "Ready", "status": "True"}]});
    let cluster = with(object("VCDCluster/alpha", &["Cluster/alpha"]), &["status"], status);
    needs(("cloud-director", "its ID is lost"), vec![cluster], async |trial, case| {
        let (folder, new) = (case.path("backup"), format!("restored-{}", case.namespace));
        backup(case, &folder).await?.exits(0);
        case.run_alone(&format!("restore {folder} --to-namespace {new} {NO_NODES}"), Side::Target)
            .await?
            .exits(0);
        // The source still runs it.
        case.target().patch(&new, "Cluster/alpha", json!({"spec": {"paused": true}})).await?;
        // Between the create and the write of its status.
        case.kill_with(&trial.flags, |call| call.is(Side::Target, "POST", "/vcdclusters")).await?;
        trial.ends("", 0, "").await?;
        for namespace in [&new, &case.namespace] {
            let copy = case.target().object(namespace, "VCDCluster/alpha").await?;
            ensure!(copy["status"] == json!({"infraId": "urn:vcloud:entity:one"}), "its ID is lost");
        }
        case.ensure_moved().await
    })
    .await
}

/// As under Proxmox's provider. The webhook's cache still holds the addresses when the pool is deleted.
async fn a_clusters_own_pool_waits_for_its_webhook() -> Result<()> {
    let pool = object("InClusterIPPool/alpha", &["LabCluster/alpha"]);
    let case = Case::on(
        Lab::of_providers().await?,
        [fleet::shared()?, fleet::cluster("alpha")?, vec![pool]].concat(),
    )
    .await?;
    let is_its_delete = |call: &Call| call.is(Side::Source, "DELETE", "/inclusterippools/");
    case.hook(move |case, call| {
        let lags =
            is_its_delete(&call) && case.wire.calls().iter().filter(|call| is_its_delete(call)).count() < 4;
        let refusal =
            json!({"kind": "Status", "message": "admission webhook denied the request: it has addresses"});
        std::future::ready(Ok(if lags { Verdict::reply(400, refusal) } else { Verdict::Pass }))
    });
    case.run("").await?.exits(0);
    assert_eq!(case.wire.calls().iter().filter(|call| is_its_delete(call)).count(), 4);
    case.ensure_moved().await
}

async fn an_identitys_secret_is_told_from_its_namesakes() -> Result<()> {
    let mut identity = unlabelled(crd(INFRASTRUCTURE, "AWSClusterStaticIdentity")?);
    identity["spec"]["scope"] = "Cluster".into();
    let case =
        Case::on(Lab::private(vec![identity]).await?, [fleet::shared()?, fleet::cluster("alpha")?].concat())
            .await?;
    case.source().create("", spec("AWSClusterStaticIdentity/one", &[], json!({"secretRef": "keys"}))).await?;
    let reference = json!({"kind": "AWSClusterStaticIdentity", "name": "one"});
    case.patch_source("LabCluster/alpha", json!({"spec": {"identityRef": reference}})).await?;
    let add_secret = async |namespace: &str| {
        case.source().create_namespace(namespace).await?;
        case.source().create(namespace, object("Secret/keys", &[])).await
    };
    let takes = async |namespace: &str| {
        let run = case.run("--dry-run -v 1").await?.exits(0).says(&format!("copy  Secret {namespace}/keys"));
        ensure!(run.stdout.matches("/keys").count() == 1 && !run.stderr.contains("/keys"), "{}", run.stderr);
        Ok(())
    };
    add_secret("east").await?;
    add_secret("west").await?;
    case.run("")
        .await?
        .exits(1)
        .says("[reference]")
        .says("Secret east/keys stays")
        .says("Secret west/keys stays");
    add_secret("capa-system").await?;
    let label = json!({"metadata": {"labels": {"clusterctl.cluster.x-k8s.io/move": ""}}});
    case.source().patch("east", "Secret/keys", label).await?;
    takes("capa-system").await?;

    let labels = json!({"cluster.x-k8s.io/provider": "infrastructure-aws"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "m", "image": "m"}]}});
    let manager = json!({"metadata": {"name": "m", "labels": labels}, "spec": {"selector": {"matchLabels": labels}, "template": pod}});
    let another = manager.to_string().replace("infrastructure-aws", "infrastructure-docker");
    let path = "/apis/apps/v1/namespaces/west/deployments";
    case.source().call(Method::POST, path, "application/json", &serde_json::from_str(&another)?).await?;
    takes("capa-system").await?;
    case.source()
        .call(Method::POST, "/apis/apps/v1/namespaces/east/deployments", "application/json", &manager)
        .await?;
    takes("east").await?;

    let owner = case.source().object("", "AWSClusterStaticIdentity/one").await?;
    let owner = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": "one", "uid": owner["metadata"]["uid"]});
    case.source().patch("west", "Secret/keys", json!({"metadata": {"ownerReferences": [owner]}})).await?;
    takes("west").await
}

async fn a_profile_adds_a_provider() -> Result<()> {
    let record = spec("Record/api", &["Cluster/alpha"], json!({"login": "dns", "keep": false}));
    let objects =
        [fleet::shared()?, fleet::cluster("alpha")?, vec![record, object("Secret/dns", &[])]].concat();
    let case = Case::on(Lab::of_providers().await?, objects).await?;
    let row = json!({
        "group": "dns.lab.test", "kinds": ["Record"], "traits": ["included"],
        "references": [{"at": "/spec/login", "kind": "Secret"}], "guard": {"at": "/spec/keep", "value": true},
    });
    let profile = case.path("profile");
    std::fs::write(&profile, json!({"format": 1, "providers": {"dns": [row]}}).to_string())?;
    case.kill_with(&format!("--profile {profile}"), Call::is_commit).await?;
    assert_eq!(case.on_target("Record/api").await?["spec"]["keep"], true);
    // From another machine, which does not have the file.
    case.run("").await?.exits(0);
    case.ensure_moved_and_kept(&["Secret/dns"]).await
}
