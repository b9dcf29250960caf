//! Nothing is deleted or unpaused on one side while the other may be running it.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side, Verdict};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::case::{Case, Moment, is_copying, is_last_delete, object, with};
use crate::lab::Lab;

crate::tests![
    a_copy_unpaused_by_hand_is_neither_deleted_nor_joined,
    a_spare_host_runs_on_one_side_after_an_abort_on_each,
    the_source_takes_back_only_a_whole_cluster_from_a_target_declared_gone,
    the_target_resumes_only_a_whole_copy_from_a_source_declared_gone,
    someone_elses_cluster_of_the_same_name_is_left_alone,
    a_side_that_is_named_and_silent_is_never_written_off,
];

const CLUSTER: &str = "Cluster/alpha";
const HOST: &str = "BareMetalHost/spare";
const DECLARE_GONE: &str = "abort --skip-check two-managers";

async fn pause_copy(case: &Case, paused: Value) -> Result<()> {
    case.target().patch(&case.namespace, CLUSTER, json!({"spec": {"paused": paused}})).await.map(drop)
}

async fn a_copy_unpaused_by_hand_is_neither_deleted_nor_joined() -> Result<()> {
    let case = Case::new().await?;
    case.kill_before(Call::is_commit).await?;
    pause_copy(&case, Value::Null).await?;
    for command in ["abort", "move"] {
        let before = [case.objects(Side::Source).await?, case.objects(Side::Target).await?];
        case.run(command).await?.exits(3).says("[two-managers]").says("runs on the target");
        for side in [Side::Source, Side::Target] {
            assert_eq!(case.objects(side).await?.uids(), before[side as usize].uids());
            assert_eq!(case.is_paused(side, CLUSTER).await?, side == Side::Source);
        }
    }
    pause_copy(&case, true.into()).await?;
    case.run("abort").await?.exits(0);
    case.ensure_as_before().await
}

/// Each side decides alone, and by the same rule: the host follows a committed Cluster.
async fn a_spare_host_runs_on_one_side_after_an_abort_on_each() -> Result<()> {
    let trial = async |(cluster, moment, home): (Vec<Value>, Moment, Side)| {
        let objects = [fleet::shared()?, cluster, vec![object(HOST, &[])]].concat();
        let case = Case::on(Lab::of_providers().await?, objects).await?;
        case.kill_at(moment).await?;
        for side in [Side::Source, Side::Target] {
            let run = case.run_alone("abort", side).await?;
            let host = case.plane(side).object(&case.namespace, HOST).await?;
            let runs = host["metadata"]["annotations"]["baremetalhost.metal3.io/paused"].is_null();
            assert_eq!(runs, side == home, "on the {side:?}\n{}", run.stderr);
            if runs {
                run.exits(0)
            } else {
                run.exits(3).says("--skip-check two-managers")
            };
        }
        case.run("abort").await?.exits(0);
        if home == Side::Source { case.ensure_as_before().await } else { case.ensure_moved().await }
    };
    let is_copying_host: Moment = |call| call.is(Side::Target, "POST", "/baremetalhosts");
    let trials: [(_, Moment, _); 3] = [
        (fleet::cluster("alpha")?, is_last_delete, Side::Target),
        (fleet::cluster("alpha")?, is_copying, Side::Source),
        (Vec::new(), is_copying_host, Side::Source),
    ];
    try_join_all(trials.map(trial)).await.map(drop)
}

async fn the_source_takes_back_only_a_whole_cluster_from_a_target_declared_gone() -> Result<()> {
    let whole = async {
        // By then its objects are marked, and have lost their finalizers.
        let case = Case::new().await?;
        case.kill_at(Call::is_mirror).await?;
        case.run_alone("abort", Side::Source).await?.exits(3);
        case.run_alone(DECLARE_GONE, Side::Source).await?.exits(0);
        case.states().await?[0].ensure_same(&case.before()[0])
    };
    let half_deleted = async {
        let case = Case::new().await?;
        case.kill_at(|call| call.is(Side::Source, "DELETE", "/machines/")).await?;
        case.run_alone(DECLARE_GONE, Side::Source).await?.exits(3);
        assert!(case.is_paused(Side::Source, CLUSTER).await?);
        case.run("abort").await?.exits(0);
        case.ensure_moved().await
    };
    tokio::try_join!(whole, half_deleted).map(drop)
}

async fn the_target_resumes_only_a_whole_copy_from_a_source_declared_gone() -> Result<()> {
    let copied = async || {
        let case = Case::new().await?;
        case.kill_before(Call::is_commit).await?;
        case.count_source_as_lost().await;
        anyhow::Ok(case)
    };
    let (whole, lacking) = tokio::try_join!(copied(), copied())?;
    whole.run_alone("abort", Side::Target).await?.exits(3);
    whole.run_alone(DECLARE_GONE, Side::Target).await?.exits(0);
    whole.states().await?[1].ensure_same(&whole.before()[0])?;

    lacking.target().delete(&lacking.namespace, "Secret/alpha-ca").await?;
    lacking.run_alone(DECLARE_GONE, Side::Target).await?.exits(3).says("alpha-ca");
    assert!(lacking.is_paused(Side::Target, CLUSTER).await?);
    Ok(())
}

/// It takes the place of the copy while the move is dead, before the commit or after it.
async fn someone_elses_cluster_of_the_same_name_is_left_alone() -> Result<()> {
    let trial = async |case: Arc<Case>| {
        case.lab.controllers[Side::Target as usize].leave(&case.namespace);
        case.force_delete(Side::Target, CLUSTER).await?;
        let theirs = with(object(CLUSTER, &[]), &["spec", "paused"], true);
        let theirs = case.target().create(&case.namespace, theirs).await?;
        let moved = case.run("").await?;
        assert!(matches!(moved.code, Some(1 | 3)), "{}", moved.stderr);
        let aborted = case.run("abort").await?;
        assert_eq!(case.on_target(CLUSTER).await?, theirs, "{}{}", moved.stderr, aborted.stderr);
        assert_eq!(case.objects(Side::Source).await?.uids(), case.before()[0].uids());
        anyhow::Ok(())
    };
    let (started, committed) = (Case::new().await?, Case::new().await?);
    tokio::try_join!(started.kill_before(Call::is_commit), committed.kill_at(Call::is_commit))?;
    try_join_all([started, committed].map(trial)).await.map(drop)
}

async fn a_side_that_is_named_and_silent_is_never_written_off() -> Result<()> {
    let case = Case::new().await?;
    case.kill_before(Call::is_commit).await?;
    case.hook(async |_, call| Ok(if call.side == Side::Source { Verdict::Reset } else { Verdict::Pass }));
    case.run(&format!("{DECLARE_GONE} --retry-budget 0s"))
        .await?
        .exits(3)
        .says("going on with the target alone");
    assert!(case.is_paused(Side::Target, CLUSTER).await?);
    case.wire.set_hook(None);
    case.run("abort").await?.exits(0);
    case.ensure_as_before().await
}
