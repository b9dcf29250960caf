//! What moves, what stays, and what the user is told.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use capi_move_e2e::stand_in::Manner;
use capi_move_e2e::wire::{Side, Verdict};
use capi_move_e2e::{fleet, items};
use serde_json::{Value, json};

use crate::case::{Case, object, with};
use crate::lab::{INFRASTRUCTURE, Lab};

crate::tests![
    a_cluster_arrives_whole_in_a_new_namespace_and_goes_back,
    the_comparison_notices_a_wrong_owner_uid,
    a_dry_run_prints_the_plan_and_writes_nothing,
    a_namespace_with_nothing_to_move_names_those_with_clusters,
    secrets_move_by_name_and_objects_by_label,
    an_outside_owner_is_repointed_or_dropped_with_a_warning,
    objects_that_own_each_other_keep_both_references,
    cluster_scoped_objects_and_provider_secrets_are_copied_and_kept,
    the_sources_binding_replaces_one_that_the_target_makes,
    lists_are_paged,
    a_fleet_too_large_for_one_selector_moves,
];

const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
const MOVE_HIERARCHY: &str = "clusterctl.cluster.x-k8s.io/move-hierarchy";

fn labelled(object: Value, label: &str) -> Value {
    with(object, &["metadata", "labels", label], "")
}

async fn a_cluster_arrives_whole_in_a_new_namespace_and_goes_back() -> Result<()> {
    let pool =
        with(object("MachinePool/alpha-pool", &["Cluster/alpha"]), &["spec", "big"], 9007199254740993_i64);
    let objects = [fleet::shared()?, fleet::cluster_with_workers("alpha")?, vec![pool]].concat();
    let case = Case::without_target_namespace(Lab::common().await?, objects).await?;
    case.manage(Manner { restores_finalizers: true, machines_sleep: false });
    let report = case.run("-o json").await?.exits(0).json();
    case.target().await_garbage_collector().await?;
    case.ensure_moved().await?;
    let cluster = &report["clusters"][0];
    assert_eq!(
        (&report["outcome"], &cluster["step"], &cluster["location"]),
        (&json!("done"), &json!("moved"), &json!("target"))
    );
    assert!(cluster["pausedSeconds"].as_f64() >= Some(2.0) && cluster["objects"] == 14, "{cluster}");
    assert!(case.on_target("Machine/alpha-cp").await?["status"]["nodeRef"].is_null());

    let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
    let back = case
        .bare_command(&format!("move --kubeconfig {to} --to-kubeconfig {from} --skip-check provisioning"))?;
    case.execute(back).await?.exits(0).says("Moved 1 Cluster and 4 shared objects");
    case.states().await?[0].ensure_same(&case.before()[0])
}

async fn the_comparison_notices_a_wrong_owner_uid() -> Result<()> {
    let case = Case::new().await?;
    case.run("").await?.exits(0);
    let stale = case.before()[0].0["Secret/alpha-kubeconfig"]["metadata"]["ownerReferences"].clone();
    case.target()
        .patch(&case.namespace, "Secret/alpha-kubeconfig", json!({"metadata": {"ownerReferences": stale}}))
        .await?;
    assert!(case.ensure_moved().await.is_err());
    capi_move_e2e::until("it is collected", || async {
        case.on_target("Secret/alpha-kubeconfig").await.is_err()
    })
    .await
}

async fn a_dry_run_prints_the_plan_and_writes_nothing() -> Result<()> {
    let case = Case::new().await?;
    let machine = format!("move  Machine {}/alpha-cp", case.namespace);
    assert!(case.run("--dry-run -v 1").await?.exits(0).says("nothing was written").stdout.contains(&machine));
    let alone =
        case.bare_command(&format!("--dry-run -o json --kubeconfig {}", case.kubeconfigs[0].display()))?;
    let plan =
        case.execute(alone).await?.exits(0).says("not checked: anything on the target").json()["plan"].take();
    assert_eq!((items(&plan["shared"]).len(), items(&plan["units"][0]["objects"]).len()), (4, 8));
    case.ensure_untouched().await?;
    assert_eq!(case.run("-o json").await?.exits(0).json()["plan"], plan);
    Ok(())
}

async fn a_namespace_with_nothing_to_move_names_those_with_clusters() -> Result<()> {
    let (full, empty) =
        (Case::new().await?, Case::on(Lab::common().await?, vec![object("Secret/lone-ca", &[])]).await?);
    // The text names only the first ten, and other tests leave Clusters too.
    let first = format!("a-{}", full.namespace);
    full.source().create_namespace(&first).await?;
    full.source().create(&first, object("Cluster/alpha", &[])).await?;
    empty.run("").await?.exits(1).says("neither side has anything to move").says(&first);
    let report = empty.run("-n no-such-namespace -o json").await?.exits(1).json();
    assert!(items(&report["otherNamespaces"]).contains(&full.namespace.as_str().into()));
    empty.ensure_untouched().await
}

async fn secrets_move_by_name_and_objects_by_label() -> Result<()> {
    let case = Case::with(vec![
        object("Secret/alpha-apiserver-etcd-client", &[]),
        object("Secret/alpha-notes", &[]),
        labelled(object("ConfigMap/one", &[]), MOVE),
        object("Secret/under-one", &["ConfigMap/one"]),
        labelled(object("Widget/all", &[]), MOVE_HIERARCHY),
        object("Secret/under-all", &["Widget/all"]),
        object("Widget/unrelated", &[]),
    ])
    .await?;
    case.run("").await?.exits(0).says("[left-behind] Secret").says("under-one");
    case.source().await_garbage_collector().await?;
    let ([left, arrived], staying) =
        (case.states().await?, ["Secret/alpha-notes", "Secret/under-one", "Widget/unrelated"]);
    assert_eq!(left.ids(), staying);
    arrived.ensure_same(&case.before()[0].filtered(|id| !staying.contains(&id)))
}

async fn an_outside_owner_is_repointed_or_dropped_with_a_warning() -> Result<()> {
    let case = Case::with(vec![object("ConfigMap/only-here", &[])]).await?;
    for plane in [case.source(), case.target()] {
        plane.create(&case.namespace, object("ServiceAccount/both", &[])).await?;
    }
    let owned = |id, owner| object(id, &["Cluster/alpha", owner]);
    fleet::load(
        case.source(),
        &case.namespace,
        vec![owned("Widget/x", "ServiceAccount/both"), owned("Widget/y", "ConfigMap/only-here")],
    )
    .await?;
    let run = case.run("").await?.exits(0).says("loses its reference to ConfigMap only-here");
    assert!(!run.mentions("ServiceAccount"));
    let uid = async |id| anyhow::Ok(case.on_target(id).await?["metadata"]["uid"].take());
    let owners = async |id| {
        anyhow::Ok(
            items(&case.on_target(id).await?["metadata"]["ownerReferences"])
                .iter()
                .map(|o| o["uid"].clone())
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(owners("Widget/x").await?, [uid("Cluster/alpha").await?, uid("ServiceAccount/both").await?]);
    assert_eq!(owners("Widget/y").await?, [uid("Cluster/alpha").await?]);
    assert_eq!(case.states().await?[0].ids(), ["ConfigMap/only-here"]);
    Ok(())
}

/// Makes `owner` one more owner of `id` on the source.
pub async fn link(case: &Case, id: &str, owner: &str) -> Result<()> {
    let (owner, mut owners) = (
        case.on_source(owner).await?,
        items(&case.on_source(id).await?["metadata"]["ownerReferences"]).to_vec(),
    );
    let metadata = &owner["metadata"];
    if owners.iter().all(|known| known["uid"] != metadata["uid"]) {
        owners.push(json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]}));
    }
    case.patch_source(id, json!({ "metadata": { "ownerReferences": owners } })).await.map(drop)
}

async fn objects_that_own_each_other_keep_both_references() -> Result<()> {
    let case =
        Case::with(vec![object("Widget/x", &["Cluster/alpha"]), object("Widget/y", &["Widget/x"])]).await?;
    for (id, owner) in [
        ("Widget/x", "Widget/y"),
        ("Widget/y", "Widget/y"),
        ("Cluster/alpha", "LabCluster/alpha"),
        ("ClusterClass/small", "LabMachineTemplate/small"),
    ] {
        link(&case, id, owner).await?;
    }
    case.remember().await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn cluster_scoped_objects_and_provider_secrets_are_copied_and_kept() -> Result<()> {
    let identity = with(
        labelled(fleet::crd(INFRASTRUCTURE, "Passport")?, MOVE_HIERARCHY),
        &["spec", "scope"],
        "Cluster",
    );
    let lab = Lab::private(vec![
        identity,
        labelled(fleet::crd(INFRASTRUCTURE, "Host")?, MOVE),
        fleet::inventory_crd()?,
    ])
    .await?;
    let passport = with(object("Passport/main", &[]), &["spec", "account"], "a");
    fleet::add_provider(&lab.source, "cloud", "InfrastructureProvider", "v1.2.0").await?;
    fleet::add_provider(&lab.source, "core", "CoreProvider", "v1.10.0").await?;
    fleet::add_provider(&lab.target, "core", "CoreProvider", "v1.9.0").await?;
    fleet::load(
        &lab.source,
        "cloud",
        vec![passport, object("Secret/key", &["Passport/main"]), object("Secret/unrelated", &[])],
    )
    .await?;
    let objects = [fleet::shared()?, fleet::cluster("alpha")?, vec![object("Host/spare", &[])]].concat();
    let (first, second) =
        (Case::on(lab.clone(), objects.clone()).await?, Case::on(lab.clone(), objects).await?);

    let refused = first
        .run("-o json")
        .await?
        .exits(1)
        .says("cloud is missing on the target")
        .says("at v1.9.0 on the target, older than v1.10.0");
    assert_eq!(refused.errors(), ["provider"; 2]);
    first.ensure_untouched().await?;
    lab.target.patch("core", "Provider/core", json!({"version": "v1.11.0"})).await?;
    fleet::add_provider(&lab.target, "cloud", "InfrastructureProvider", "v1.2.0").await?;

    for case in [first, second] {
        case.run("").await?.exits(0);
        case.ensure_moved().await?;
        for plane in [&lab.source, &lab.target] {
            let (passport, key) =
                (plane.object("", "Passport/main").await?, plane.object("cloud", "Secret/key").await?);
            assert_eq!(key["metadata"]["ownerReferences"][0]["uid"], passport["metadata"]["uid"]);
            assert!(!format!("{passport}{key}").contains("capi-move"), "{passport}{key}");
        }
    }
    assert!(lab.target.get("cloud", "Secret/unrelated").await?.is_none());
    Ok(())
}

async fn the_sources_binding_replaces_one_that_the_target_makes() -> Result<()> {
    let case = Case::new().await?;
    case.once(
        |call| call.is(Side::Target, "POST", "/clusterresourcesetbindings"),
        async |case| {
            let set = case.on_target("ClusterResourceSet/network").await?;
            assert!(
                set["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_string(),
                "the set could apply: {set}"
            );
            assert!(case.on_target("Secret/alpha-kubeconfig").await.is_err(), "an older set could connect");
            let empty = with(
                object("ClusterResourceSetBinding/alpha", &["ClusterResourceSet/network"]),
                &["spec", "clusterName"],
                "alpha",
            );
            fleet::load(case.target(), &case.namespace, vec![empty]).await
        },
    );
    case.run("").await?.exits(0);
    assert!(case.wire.calls().iter().any(|call| call.is(Side::Target, "PUT", "/clusterresourcesetbindings")));
    case.ensure_moved().await
}

async fn lists_are_paged() -> Result<()> {
    let ahead: Vec<_> = (0..510).map(|index| format!("Secret/a-{index}")).collect();
    let case = Case::with(ahead.iter().map(|id| object(id, &[])).collect()).await?;
    let expired = json!({"kind": "Status", "reason": "Expired", "message": "too old"});
    let fired = AtomicBool::new(false);
    case.hook(move |_, call| {
        let expire = call.query.contains("continue=") && !fired.swap(true, Ordering::SeqCst);
        std::future::ready(Ok(if expire { Verdict::reply(410, &expired) } else { Verdict::Pass }))
    });
    case.run("").await?.exits(0).says("the listing expired");
    case.ensure_moved_except(&ahead.iter().map(String::as_str).collect::<Vec<_>>()).await
}

async fn a_fleet_too_large_for_one_selector_moves() -> Result<()> {
    let fleet: Result<Vec<_>> = (10..40).map(|index| fleet::cluster(&format!("c{index}"))).collect();
    let case = Case::with(fleet?.concat()).await?;
    case.run("--max-paused 6").await?.exits(0).says("Moved 31 Clusters");
    assert!(case.wire.calls().iter().any(|call| call.query.contains("labelSelector=%21")));
    case.ensure_moved().await
}
