//! The admission policy that keeps finalizers off the objects that are being removed.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, until};
use http::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::case::{Case, fence_of, is_deleting, object, with};
use crate::finalizers::{DRAIN_HOOK, SERVER, STUBBORN, race_every_delete, restore_finalizers, stubborn};
use crate::lab::Lab;
use crate::roles;
use crate::watcher::Watcher;

crate::tests![
    the_documented_role_fences_a_controller_that_would_win_every_race,
    a_kind_known_to_act_while_paused_moves,
    a_deletion_hook_never_sees_its_machine_terminate,
    it_is_as_narrow_as_the_move,
    one_that_a_kill_left_is_shown_and_removed,
    a_kill_while_it_is_raised_leaves_no_part_unseen,
    an_outdated_one_is_replaced_though_the_reply_is_lost,
    a_gateways_404_hides_no_fence,
    a_server_without_policies_is_not_waited_for,
    two_moves_at_once_keep_each_others,
];

/// In an undo on the target, and then in a move on the source.
async fn the_documented_role_fences_a_controller_that_would_win_every_race() -> Result<()> {
    let case = Case::with(vec![stubborn(STUBBORN)]).await?;
    roles::grant(&case, roles::FENCE).await?;
    roles::grant(&case, roles::LEAST).await?;
    until("RBAC has caught up", || async {
        let run = case.run("--dry-run").await.unwrap();
        run.code == Some(0) && !run.mentions("[fence]")
    })
    .await?;
    case.kill_before(Call::is_commit).await?;
    race_every_delete(&case, STUBBORN);
    for (side, command) in [(Side::Target, "abort"), (Side::Source, "move")] {
        let watcher = Watcher::start(&case, side, STUBBORN).await?;
        assert!(!case.run(command).await?.exits(0).mentions("[fence]"));
        assert!(!watcher.saw_it_terminate().await?, "it terminated on the {side:?}");
        case.ensure_no_fence(&case.namespace).await?;
    }
    case.ensure_moved().await
}

/// Its controller would uninstall the chart from the workload cluster.
async fn a_kind_known_to_act_while_paused_moves() -> Result<()> {
    const RELEASE: &str = "HelmReleaseProxy/alpha-stubborn";
    let objects = [fleet::shared()?, fleet::cluster("alpha")?, vec![stubborn(RELEASE)]].concat();
    let case = Case::on(Lab::of_providers().await?, objects).await?;
    let watcher = Watcher::start(&case, Side::Source, RELEASE).await?;
    race_every_delete(&case, RELEASE);
    case.run("").await?.exits(0);
    assert!(!watcher.saw_it_terminate().await?);
    // Nothing was removed there, so nothing had to be fenced.
    assert!(case.first(Side::Target, "POST", "/validatingadmissionpolic").is_err());
    case.ensure_moved().await
}

async fn a_deletion_hook_never_sees_its_machine_terminate() -> Result<()> {
    const MACHINE: &str = "Machine/alpha-cp";
    let case = Case::new().await?;
    case.source().annotate(&case.namespace, MACHINE, DRAIN_HOOK, Some("")).await?;
    case.remember().await?;
    let watcher = Watcher::start(&case, Side::Source, MACHINE).await?;
    race_every_delete(&case, MACHINE);
    assert!(!case.run("").await?.exits(0).mentions("[fence]"));
    assert!(!watcher.saw_it_terminate().await?);
    case.ensure_moved().await
}

async fn it_is_as_narrow_as_the_move() -> Result<()> {
    let (case, neighbour) = (Case::new().await?, Case::on(Lab::common().await?, Vec::new()).await?);
    case.kill_at(is_deleting).await?;
    assert!(!restore_finalizers(&case, Side::Source, "Machine/alpha-cp").await?);
    case.patch_source("Machine/alpha-cp", json!({"metadata": {"labels": {"seen": "yes"}}})).await?;

    let marked = |id, by| {
        with(object(id, &[]), &["metadata", "annotations", "clusterctl.cluster.x-k8s.io/delete-for-move"], by)
    };
    for (place, bystander) in [
        (&case, object("LabMachine/unmarked", &[])),
        (&case, marked("LabMachine/marked-by-clusterctl", "")),
        (&neighbour, marked("LabMachine/elsewhere", "capi-move/alpha")),
    ] {
        let id = capi_move_e2e::id(&place.source().create(&place.namespace, bystander).await?);
        place.patch_source(&id, json!({"metadata": {"finalizers": ["lab.test/mine"]}})).await?;
    }
    case.run("abort").await?.exits(0);
    case.ensure_no_fence(&case.namespace).await
}

async fn one_that_a_kill_left_is_shown_and_removed() -> Result<()> {
    let case = Case::new().await?;
    let name = format!("capi-move-fence-{}", case.namespace);
    case.kill_at(is_deleting).await?;
    let mut fence = Vec::new();
    for id in fence_of(&case.namespace) {
        let left = with(case.source().object("", &id).await?, &["metadata", "resourceVersion"], json!(null));
        fence.push(left);
    }
    // The first round has the journal too. The others find only the fence, as after a kill at the very end.
    for (round, command) in ["move", "abort", "move"].into_iter().enumerate() {
        if round > 0 {
            for part in &fence {
                case.source().create("", part.clone()).await?;
            }
        }
        case.run("status").await?.exits(0).says(&name);
        assert_eq!(case.run("status -o json").await?.exits(0).json()["fences"], json!({ "source": name }));
        case.run(command).await?.exits(0);
        case.ensure_moved().await?;
    }
    assert!(!case.run("status").await?.exits(0).mentions(&name));
    Ok(())
}

async fn a_kill_while_it_is_raised_leaves_no_part_unseen() -> Result<()> {
    let (case, tries) = (Case::new().await?, AtomicUsize::new(0));
    case.hook(move |case, call| {
        let creates = |resource| call.is(Side::Source, "POST", resource);
        let verdict = if creates("/validatingadmissionpolicybindings") {
            case.signal(Signal::KILL).map(|()| Verdict::Pass)
        } else if creates("/validatingadmissionpolicies") && tries.fetch_add(1, Ordering::SeqCst) < 2 {
            Ok(Verdict::Reset)
        } else {
            Ok(Verdict::Pass)
        };
        std::future::ready(verdict)
    });
    assert!(case.run("--lock-term 1s").await?.was_killed());
    case.wire.set_hook(None);
    case.run("abort").await?.exits(0);
    case.ensure_as_before().await
}

async fn an_outdated_one_is_replaced_though_the_reply_is_lost() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(Call::is_commit).await?;
    let [_, binding] = fence_of(&case.namespace);
    case.source().patch("", &binding, json!({"spec": {"validationActions": ["Audit"]}})).await?;
    let is_replacement = |call: &Call| call.is(Side::Source, "PUT", "/validatingadmissionpolicybindings/");
    let tries = AtomicUsize::new(0);
    case.hook(move |_, call| {
        let is_lost = is_replacement(&call) && tries.fetch_add(1, Ordering::SeqCst) == 0;
        std::future::ready(Ok(if is_lost { Verdict::LoseReply } else { Verdict::Pass }))
    });
    case.run("").await?.exits(0);
    assert_eq!(case.wire.calls().iter().filter(|call| is_replacement(call)).count(), 2);
    case.ensure_moved().await
}

fn lists_policies(call: &Call) -> bool {
    call.is(Side::Source, "GET", "") && call.path.ends_with("/validatingadmissionpolicies")
}

async fn a_gateways_404_hides_no_fence() -> Result<()> {
    let (case, listings) = (Case::new().await?, AtomicUsize::new(0));
    case.kill_at(is_deleting).await?;
    case.hook(move |_, call| {
        let is_lost = lists_policies(&call) && listings.fetch_add(1, Ordering::SeqCst) % 4 < 3;
        std::future::ready(Ok(if is_lost { Verdict::reply(404, "not found") } else { Verdict::Pass }))
    });
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

/// As before Kubernetes 1.30, which has no aggregated discovery either.
async fn a_server_without_policies_is_not_waited_for() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |case, call| {
        Ok(match (call.side, call.path.as_str()) {
            (Side::Source, "/api" | "/apis") => {
                let (code, groups) = case.source().raw(Method::GET, &call.path, "", &Value::Null).await?;
                Verdict::reply(code, String::from_utf8_lossy(&groups))
            }
            (Side::Source, "/apis/admissionregistration.k8s.io/v1") => {
                Verdict::reply(200, json!({"resources": []}))
            }
            _ if lists_policies(&call) => Verdict::reply(404, "not found"),
            _ => Verdict::Pass,
        })
    });
    assert!(!case.run("").await?.exits(0).says("cannot be fenced").mentions("retrying"));
    case.ensure_moved().await
}

async fn two_moves_at_once_keep_each_others() -> Result<()> {
    let (case, other) = (Case::new().await?, Case::new().await?);
    case.once(is_deleting, move |case| {
        let other = other.clone();
        async move {
            other.run("").await?.exits(0);
            other.ensure_moved().await?;
            assert!(!restore_finalizers(&case, Side::Source, SERVER).await?, "the fence is down");
            Ok(())
        }
    });
    case.run("--request-timeout 2m").await?.exits(0);
    case.ensure_moved().await
}
