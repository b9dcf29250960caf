//! What preflight could not see, because it came later.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side};
use capi_move_e2e::{fleet, items, until};
use serde_json::json;

use crate::case::{Case, is_copying};
use crate::take_over::is_unpause;

crate::tests![
    a_cluster_that_starts_to_scale_before_its_turn_stays,
    a_cluster_that_starts_to_scale_before_its_turn_is_waited_for,
    a_finalizer_added_at_the_commit_arrives,
    a_cluster_made_during_the_move_of_its_namespace_is_named,
];

async fn set_betas_replicas(case: &Case, replicas: u8) -> Result<()> {
    case.patch_source("LabControlPlane/beta/status", json!({"status": {"replicas": replicas}}))
        .await
        .map(drop)
}

fn scale_beta_while_alpha_moves(case: &Arc<Case>) {
    case.once(is_copying, async |case| set_betas_replicas(&case, 2).await);
}

async fn a_cluster_that_starts_to_scale_before_its_turn_stays() -> Result<()> {
    let case = Case::with([fleet::cluster("beta")?, fleet::cluster("gamma")?].concat()).await?;
    scale_beta_while_alpha_moves(&case);
    case.run("--max-paused 1").await?.exits(1).says("[in-flight]").says("replicas is 2 of 1");
    let [all, _] = case.before();
    let left = all.filtered(|id| !id.contains("alpha") && !id.contains("gamma"));
    case.ensure_holds(&left, &all.filtered(|id| !id.contains("beta"))).await
}

/// A paused Cluster cannot finish scaling, so the wait comes before the pause.
async fn a_cluster_that_starts_to_scale_before_its_turn_is_waited_for() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    scale_beta_while_alpha_moves(&case);
    let finish_scaling = async {
        until("alpha has moved", || async { case.wire.calls().iter().any(is_unpause) }).await?;
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert!(!case.wire.calls().iter().any(|call| call.is_pause() && call.path.ends_with("beta")));
        set_betas_replicas(&case, 1).await
    };
    tokio::try_join!(case.run("--max-paused 1 --wait-ready 2m"), finish_scaling)?.0.exits(0);
    case.ensure_moved().await
}

/// The mark that follows takes every finalizer off, this one too.
async fn a_finalizer_added_at_the_commit_arrives() -> Result<()> {
    const LATE: [(&str, &[&str]); 3] = [
        ("LabMachine/alpha-cp", &["infrastructure.cluster.x-k8s.io/server", "lab.test/late"]),
        ("Secret/alpha-ca", &["lab.test/late"]),
        ("Cluster/alpha", &["cluster.cluster.x-k8s.io", "lab.test/late"]),
    ];
    let case = Case::new().await?;
    case.once(Call::is_commit, async |case| {
        for (id, finalizers) in LATE {
            let patch = json!({"metadata": {"finalizers": finalizers}});
            case.patch_source(&format!("{id}?fieldManager=latecomer"), patch).await?;
        }
        Ok(())
    });
    case.run("").await?.exits(0);
    for (id, finalizers) in LATE {
        let copy = case.on_target(id).await?;
        assert_eq!(copy["metadata"]["finalizers"], json!(finalizers), "{id}");
        let owners = items(&copy["metadata"]["managedFields"]).iter();
        let owners = owners.filter(|entry| entry.to_string().contains("lab.test/late"));
        assert_eq!(Vec::from_iter(owners.map(|entry| &entry["manager"])), ["latecomer"], "{copy}");
        assert!(!copy.to_string().contains("capi-move"), "{copy}");
    }
    assert!(case.states().await?[0].0.is_empty());
    Ok(())
}

/// After exit 0 a script would destroy the source, and the new Cluster with it.
async fn a_cluster_made_during_the_move_of_its_namespace_is_named() -> Result<()> {
    let case = Case::new().await?;
    case.once(is_copying, async |case| {
        fleet::load(case.source(), &case.namespace, fleet::cluster("newcomer")?).await
    });
    case.run("").await?.exits(1).says("[left-behind]").says("newcomer");
    case.states().await?[1].ensure_same(&case.before()[0])?;
    assert!(!case.is_paused(Side::Source, "Cluster/newcomer").await?);
    case.run("").await?.exits(0);
    assert!(case.states().await?[0].0.is_empty() && !case.is_paused(Side::Target, "Cluster/newcomer").await?);
    Ok(())
}
