//! A move that a released version left unfinished. The sample and the marks here never change.
//! And what this version leaves, for a later one to read.

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side};
use capi_move_e2e::{fleet, text};
use serde_json::{Value, json};

use crate::case::Case;

crate::tests![
    a_move_stopped_in_format_1_is_settled,
    format_2_is_written_in_the_order_that_recovery_relies_on
];

async fn a_move_stopped_in_format_1_is_settled() -> Result<()> {
    let case = Case::with([fleet::cluster("beta")?, fleet::cluster("gamma")?].concat()).await?;
    let (source, target, namespace) = (case.source(), case.target(), &case.namespace);
    case.patch_source("Cluster/beta?fieldManager=someone", json!({"spec": {"paused": false}})).await?;
    case.remember().await?;
    let [all, _] = case.before();

    let uid = |object: Value| text(&object["metadata"]["uid"]).to_owned();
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

/// A mirror that says `committed` vouches for every mark, and a mark for the finalizers that it took.
async fn format_2_is_written_in_the_order_that_recovery_relies_on() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(Call::is_mirror).await?;
    let calls = case.wire.calls();
    let place = |is_it: &dyn Fn(&Call) -> bool| calls.iter().position(is_it).unwrap();
    let started = place(&|call| {
        call.is(Side::Target, "POST", "/configmaps")
            && call.body["metadata"]["labels"]["capi-move/journal"] == "unit"
    });
    let mirror = place(&Call::is_mirror);
    for (index, state) in [(started, "started"), (mirror, "committed")] {
        let record: Value = serde_json::from_str(text(&calls[index].body["data"]["record"]))?;
        assert_eq!((text(&calls[index].body["data"]["format"]), text(&record["state"])), ("2", state));
        assert_ne!(text(&record["inventory"]), "");
    }
    assert!(started < place(&Call::is_commit));
    assert!(!calls.iter().any(|call| call.method == "DELETE" && call.write.is_some()));
    let is_mark = |call: &Call| call.write.is_some() && call.body.to_string().contains("delete-for-move\":");
    let marks = calls[place(&Call::is_commit)..mirror].iter().filter(|call| is_mark(call));
    assert_eq!(marks.map(|call| &call.path).collect::<std::collections::HashSet<_>>().len(), 8);

    let marked = case.on_source("LabMachine/alpha-cp").await?["metadata"].take();
    let kept: Value = serde_json::from_str(text(&marked["annotations"]["capi-move/finalizers"]))?;
    assert!(marked["finalizers"].is_null() && kept["managers"].is_array(), "{marked}");
    assert_eq!(kept["names"], case.before()[0].0["LabMachine/alpha-cp"]["metadata"]["finalizers"]);
    Ok(())
}
