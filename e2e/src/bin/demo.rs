//! Starts two control planes, creates a cluster on one, moves it, and shows the result.

use anyhow::{Result, anyhow, ensure};
use capi_move_e2e::plane::Plane;
use capi_move_e2e::stand_in::{Manner, StandIn};
use capi_move_e2e::state::State;
use capi_move_e2e::{fleet, program};
use tokio::process::Command;

const NAMESPACE: &str = "fleet";

#[tokio::main]
async fn main() -> Result<()> {
    // Dropping the demo ends the control planes and removes their files.
    tokio::select! {
        result = demo() => result,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    }
}

async fn demo() -> Result<()> {
    println!("Starting two control planes on loopback.");
    let (source, target) = tokio::try_join!(Plane::start(fleet::crds()?), Plane::start(fleet::crds()?))?;
    source.create_namespace(NAMESPACE).await?;
    fleet::load(&source, NAMESPACE, [fleet::shared()?, fleet::cluster_with_workers("alpha")?].concat())
        .await?;
    let controllers = StandIn::start(&source);
    controllers.manage(NAMESPACE, Manner::default());
    let before = source.snapshot(NAMESPACE).await?;
    println!("Created the cluster alpha from templates/, under a stand-in for the controllers.");

    for flags in [&["--dry-run"][..], &[]] {
        println!(
            "\n$ capi-move --from boot.kubeconfig --to wl.kubeconfig -n {NAMESPACE} {}",
            flags.join(" ")
        );
        let mut command = Command::new(program()?);
        command.arg("--from").arg(source.file("kubeconfig")).arg("--to").arg(target.file("kubeconfig"));
        let status = command.args(["-n", NAMESPACE]).args(flags).kill_on_drop(true).status().await?;
        ensure!(status.success(), "capi-move ended with {status}");
    }

    target.await_garbage_collector().await?;
    let (left, arrived) = (source.snapshot(NAMESPACE).await?, target.snapshot(NAMESPACE).await?);
    println!("\nThe source has {} objects, and the target {}:", left.0.len(), arrived.0.len());
    for id in arrived.ids().iter() {
        println!("  {id}");
    }
    left.ensure_same(&State::default())?;
    arrived.ensure_same(&before)?;
    println!("Content, owners, finalizers and field managers are as they were. Cleaning up.");
    Ok(())
}
