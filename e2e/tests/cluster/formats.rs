//! A move that a released version left unfinished. The sample and the marks here never change.

use anyhow::Result;
use capi_move_e2e::{fleet, text};
use serde_json::json;

use crate::case::Case;

crate::tests![a_move_stopped_in_format_1_is_settled];

async fn a_move_stopped_in_format_1_is_settled() -> Result<()> {
    let case = Case::with([fleet::cluster("beta")?, fleet::cluster("gamma")?].concat()).await?;
    let (source, target, namespace) = (case.source(), case.target(), &case.namespace);
    case.patch_source("Cluster/beta?fieldManager=someone", json!({"spec": {"paused": false}})).await?;
    case.remember().await?;
    let [all, _] = case.before();

    let uid = |object: serde_json::Value| text(&object["metadata"]["uid"]).to_owned();
    let origin = uid(source.object("", "Namespace/kube-system").await?);
    fleet::load(target, namespace, all.0.values().cloned().collect()).await?;
    for id in all.ids() {
        let unit = ["alpha", "beta", "gamma"].into_iter().find(|unit| id.contains(unit));
        let brand =
            format!("{origin}/{namespace}{}", unit.map(|unit| format!("/{unit}")).unwrap_or_default());
        if unit.is_none() || id.starts_with("Cluster") || id.ends_with("-ca") {
            target
                .annotate(namespace, &format!("{id}?fieldManager=capi-move"), "capi-move/copy", Some(&brand))
                .await?;
        }
    }
    for plane in [source, target] {
        for (name, was) in [("alpha", "unset"), ("beta", "false"), ("gamma", "unset")] {
            let pause = json!({"metadata": {"annotations": {"capi-move/paused-from": was}}, "spec": {"paused": true}});
            plane.patch(namespace, &format!("Cluster/{name}?fieldManager=capi-move"), pause).await?;
        }
        plane
            .annotate(
                namespace,
                "ClusterResourceSet/network?fieldManager=capi-move",
                "cluster.x-k8s.io/paused",
                Some("capi-move"),
            )
            .await?;
    }
    target
        .annotate(namespace, "ConfigMap/network?fieldManager=capi-move", "capi-move/digest", Some("Q7Kv"))
        .await?;
    source
        .annotate(namespace, "Machine/beta-cp?fieldManager=capi-move", "capi-move/nudge", Some("1"))
        .await?;
    let doom = json!({"clusterctl.cluster.x-k8s.io/delete-for-move": "capi-move/alpha", "cluster.x-k8s.io/paused": "capi-move"});
    case.patch_source(
        "LabMachine/alpha-cp?fieldManager=capi-move",
        json!({"metadata": {"annotations": doom, "finalizers": null}}),
    )
    .await?;
    source.delete(namespace, "Secret/alpha-kubeconfig").await?;

    let mut journal =
        include_str!("../../../tests/formats/journal-1.json").replace("the-namespace", namespace);
    for (word, actual) in [
        ("source", origin),
        ("target", uid(target.object("", "Namespace/kube-system").await?)),
        ("copy", uid(case.on_target("Cluster/alpha").await?)),
        ("alpha", uid(all.0["Cluster/alpha"].clone())),
        ("beta", uid(all.0["Cluster/beta"].clone())),
        ("gamma", uid(all.0["Cluster/gamma"].clone())),
    ] {
        journal = journal.replace(&format!("uid-of-{word}"), &actual);
    }
    let records = fleet::documents(&journal, &[])?;
    fleet::load(target, namespace, records[..2].to_vec()).await?;
    fleet::load(source, namespace, records).await?;

    case.run("abort").await?.exits(0).says("2 Clusters undone, 1 finished");
    case.ensure_only_moved("alpha").await
}
