//! The other tests lean on these guards, so each is seen to fail a test.

use anyhow::{Result, bail};
use capi_move_e2e::wire::{Call, Side, Verdict};

use crate::backups::backup;
use crate::case::Case;
use crate::restores::NO_NODES;
use crate::run::Run;

crate::tests![
    a_hook_that_never_fires_fails_the_run,
    a_hook_that_fails_fails_the_run,
    the_audit_is_on_unasked
];

#[track_caller]
fn assert_fails<T>(result: Result<T>, cause: &str) {
    let error = result.err().map(|error| format!("{error:#}")).unwrap_or_default();
    assert!(error.contains(cause), "expected {cause:?}, and got {error:?}");
}

async fn a_hook_that_never_fires_fails_the_run() -> Result<()> {
    let case = Case::new().await?;
    case.once(Call::is_commit, async |_| Ok(()));
    assert_fails(case.run("status").await, "never fired");
    assert_fails(case.kill_with("status", Call::is_commit).await, "never fired");
    Ok(())
}

async fn a_hook_that_fails_fails_the_run() -> Result<()> {
    let case = Case::new().await?;
    case.once(|call| call.side == Side::Source, async |_| bail!("as meant"));
    assert_fails(case.run("status").await, "as meant");

    let case = Case::new().await?;
    case.hook(async |case, _| {
        assert!(case.wire.calls().len() > 1, "this panic is meant");
        Ok(Verdict::Pass)
    });
    assert_fails(case.run_alone("status", Side::Source).await, "panicked");
    Ok(())
}

/// A restore beside a source that still runs is a real second manager.
async fn the_audit_is_on_unasked() -> Result<()> {
    let case = Case::new().await?;
    backup(&case, &format!("{} --no-pause", case.path("backup"))).await?.exits(0);
    let restored: Result<Run> =
        case.run_alone(&format!("restore {} {NO_NODES}", case.path("backup")), Side::Target).await;
    assert_fails(restored, "Cluster/alpha has two managers");
    Ok(())
}
