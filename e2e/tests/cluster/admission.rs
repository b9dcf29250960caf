//! Whatever could stop a write after the commit is found before it, on control planes as they really are.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, until};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::case::{Case, fence_of, is_copying, is_deleting, object, with};
use crate::finalizers::{SERVER, race_every_delete, restore_finalizers};
use crate::lab::Lab;
use crate::watcher::Watcher;

crate::tests![
    a_second_api_server_and_a_mutating_policy,
    behind_a_fence_that_leaks_no_object_is_seen_to_terminate,
    a_server_that_is_not_yet_ready_is_asked_again,
    annotations_that_leave_no_room_are_found_before_the_commit,
];

fn is_mark(call: &Call) -> bool {
    call.write.is_some() && call.body.to_string().contains("capi-move/finalizers")
}

/// Each changes the control plane for every move, so they have one to themselves.
async fn a_second_api_server_and_a_mutating_policy() -> Result<()> {
    let lab = Lab::private(Vec::new()).await?;
    the_fence_stands_on_a_second_api_server_before_the_first_mark(&lab).await?;
    a_mutating_policy_that_keeps_a_finalizer_costs_an_undo(lab).await
}

/// An undo has no wait for the controllers, in which the other server could catch up unnoticed.
async fn the_fence_stands_on_a_second_api_server_before_the_first_mark(lab: &Arc<Lab>) -> Result<()> {
    let second = lab.target.add_api_server().await?;
    let trial = async |_| {
        let case = Case::on(lab.clone(), [fleet::shared()?, fleet::cluster("alpha")?].concat()).await?;
        case.kill_before(Call::is_commit).await?;
        let second = second.clone();
        case.once(is_mark, move |case| {
            let second = second.clone();
            async move {
                let marks = json!({"clusterctl.cluster.x-k8s.io/delete-for-move": "capi-move/alpha"});
                let patch = json!({"metadata": {"annotations": marks, "finalizers": ["lab.test/back"]}});
                let asked = second.patch(&case.namespace, "Secret/alpha-ca?dryRun=All", patch).await;
                assert!(asked.is_err_and(|error| error.to_string().contains("capi-move-fence-")));
                Ok(())
            }
        });
        case.run("abort").await?.exits(0);
        case.ensure_as_before().await
    };
    // Each meets the two servers' timers at another point.
    try_join_all((0..5).map(trial)).await.map(drop)
}

async fn behind_a_fence_that_leaks_no_object_is_seen_to_terminate() -> Result<()> {
    let case = Case::new().await?;
    let watcher = Watcher::start(&case, Side::Source, SERVER).await?;
    case.once(Call::is_mirror, async |case| {
        let [_, binding] = fence_of(&case.namespace);
        case.source().delete("", &binding).await?;
        until("the fence leaks", || async { restore_finalizers(&case, Side::Source, SERVER).await.unwrap() })
            .await?;
        race_every_delete(&case, SERVER);
        Ok(())
    });
    case.run("").await?.exits(3).says("its finalizer keeps coming back").says("every API server");
    case.wire.set_hook(None);
    case.run("").await?.exits(0);
    assert!(!watcher.saw_it_terminate().await?);
    case.ensure_moved().await
}

/// The lab has no other policy that would have the dry runs made anyway.
async fn a_mutating_policy_that_keeps_a_finalizer_costs_an_undo(lab: Arc<Lab>) -> Result<()> {
    let case = Case::on(lab, [fleet::shared()?, fleet::cluster("alpha")?].concat()).await?;
    let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["labmachines"]});
    let keep = "[JSONPatch{op: 'add', path: '/metadata/finalizers', value: oldObject.metadata.finalizers}]";
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule]},
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": keep}}],
        "reinvocationPolicy": "Never",
    });
    for (id, spec) in [
        ("MutatingAdmissionPolicy/keep", policy),
        ("MutatingAdmissionPolicyBinding/keep", json!({"policyName": "keep"})),
    ] {
        case.source().create("", with(object(id, &[]), &["spec"], spec)).await?;
    }
    until("the policy is in force", || async {
        let stripped = case
            .patch_source(&format!("{SERVER}?dryRun=All"), json!({"metadata": {"finalizers": null}}))
            .await;
        stripped.is_ok_and(|stored| stored["metadata"]["finalizers"].is_array())
    })
    .await?;
    case.run("").await?.exits(1).says("[source-delete]").says("takes the change back");
    case.ensure_as_before().await
}

async fn a_server_that_is_not_yet_ready_is_asked_again() -> Result<()> {
    let (case, has_answered) = (Case::new().await?, AtomicBool::new(false));
    case.hook(move |_, call| {
        let message = "labmachines.infrastructure.cluster.x-k8s.io \"alpha-cp\" is forbidden: not yet ready to handle request";
        let status = json!({"kind": "Status", "reason": "Forbidden", "message": message});
        let is_first = is_deleting(&call) && !has_answered.swap(true, Ordering::Relaxed);
        std::future::ready(Ok(if is_first { Verdict::reply(403, status) } else { Verdict::Pass }))
    });
    case.run("").await?.exits(0);
    assert_eq!(case.wire.calls().iter().filter(|call| is_deleting(call)).count(), 2);
    case.ensure_moved().await
}

async fn annotations_that_leave_no_room_are_found_before_the_commit() -> Result<()> {
    const NOTES: &str = "ConfigMap/alpha-notes";
    let annotations =
        |room: usize| json!({"metadata": {"annotations": {"n": "x".repeat((256 << 10) - 1 - room)}}});
    let fill =
        async move |case: &Case, room| -> Result<Value> { case.patch_source(NOTES, annotations(room)).await };
    let case = Case::with(vec![object(NOTES, &["Cluster/alpha"])]).await?;
    fill(&case, 40).await?;
    case.remember().await?;
    case.run("").await?.exits(1).says("[annotation-room]").says("alpha-notes");
    case.ensure_untouched().await?;

    // The same, if they grow after the checks.
    fill(&case, 1000).await?;
    case.once(
        is_copying,
        move |case| async move { case.patch_source(NOTES, annotations(40)).await.map(drop) },
    );
    case.run("").await?.exits(1).says("[annotation-room]").shows("alpha running absent undone");
    fill(&case, 1000).await?;
    case.remember().await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}
