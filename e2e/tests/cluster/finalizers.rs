//! Controllers that put their finalizer back faster than an object can be deleted.

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side, Verdict};
use serde_json::{Value, json};

use crate::case::{Case, object, with};
use crate::lab::Lab;

crate::tests![
    one_that_must_honour_the_pause_sees_its_object_terminate_only_after_three_races,
    one_that_acts_while_paused_never_sees_its_object_terminate,
];

/// Of one of Cluster API's groups, with no `Paused` condition.
pub const STUBBORN: &str = "Widget/alpha-stubborn";
const FINALIZERS: [&str; 1] = ["lab.test/stubborn"];

pub fn stubborn(id: &str) -> Value {
    with(object(id, &["Cluster/alpha"]), &["metadata", "finalizers"], FINALIZERS.to_vec())
}

fn is_delete_of(call: &Call, id: &str) -> bool {
    let name = id.split_once('/').map_or(id, |(_, name)| name);
    call.method == "DELETE" && call.write.is_some() && call.path.ends_with(name)
}

/// Wins the race against `call`, if that is a delete of the object.
pub async fn put_finalizer_back(case: &Case, call: &Call, id: &str) -> Result<()> {
    let plane = if call.side == Side::Source { case.source() } else { case.target() };
    if is_delete_of(call, id) {
        plane.patch(&case.namespace, id, json!({"metadata": {"finalizers": FINALIZERS}})).await?;
    }
    Ok(())
}

async fn one_that_must_honour_the_pause_sees_its_object_terminate_only_after_three_races() -> Result<()> {
    let case = Case::with(vec![stubborn(STUBBORN)]).await?;
    case.hook(async |case, call| put_finalizer_back(&case, &call, STUBBORN).await.map(|()| Verdict::Pass));
    case.run("").await?.exits(0);
    // One delete after the mark has stripped it, three after a race each, and the one that lands.
    assert_eq!(case.wire.calls().iter().filter(|call| is_delete_of(call, STUBBORN)).count(), 5);
    case.ensure_moved().await
}

async fn one_that_acts_while_paused_never_sees_its_object_terminate() -> Result<()> {
    const RELEASE: &str = "HelmReleaseProxy/alpha-stubborn";
    let objects = [fleet::shared()?, fleet::cluster("alpha")?, vec![stubborn(RELEASE)]].concat();
    let case = Case::on(Lab::of_providers().await?, objects).await?;
    case.hook(async |case, call| put_finalizer_back(&case, &call, RELEASE).await.map(|()| Verdict::Pass));
    case.run("").await?.exits(3).says("its finalizer keeps coming back");
    assert!(case.on_source(RELEASE).await?["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(case.on_target("Cluster/alpha").await?["spec"]["paused"], true);
    // With the binding gone, a resource set that ran here would apply its resources again.
    let set = case.on_source("ClusterResourceSet/network").await?;
    assert!(set["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_string());
    case.wire.set_hook(None);
    case.run("").await?.exits(0);
    case.ensure_moved().await
}
