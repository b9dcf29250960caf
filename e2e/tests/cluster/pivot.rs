//! `pivot`, with the lab's target standing for the workload cluster. scripts/e2e.sh does the rest.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::client::ADMIN_TOKEN;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{text, until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::case::{Case, is_copying};
use crate::run::Run;
use crate::take_over::make_target_the_workload;

crate::tests![
    it_waits_for_the_infrastructure_and_runs_the_init_command_against_the_cluster,
    it_finds_the_target_again_once_the_kubeconfig_secret_has_gone,
    a_kubeconfig_secret_may_not_run_a_program,
    it_outlives_each_token_that_the_provider_renews,
];

async fn pivotable() -> Result<Arc<Case>> {
    let case = Case::new().await?;
    make_target_the_workload(&case).await?;
    Ok(case)
}

async fn pivot(case: &Case, more: &[&str]) -> Result<Run> {
    let from = case.kubeconfigs[0].display();
    let mut command = case.bare_command(&format!(
        "pivot --from {from} --cluster alpha --stable-for 0s --observe 0s --lock-term 1s"
    ))?;
    command.args(more);
    case.execute(command).await
}

async fn it_waits_for_the_infrastructure_and_runs_the_init_command_against_the_cluster() -> Result<()> {
    let case = pivotable().await?;
    pivot(&case, &["--init-command", "exit 7"]).await?.exits(1).says("nothing has moved");
    pivot(&case, &["--dry-run", "--init-command", "exit 7"]).await?.exits(0);
    pivot(&case, &["--to", &case.source().file("kubeconfig").to_string_lossy(), "--init-command", "exit 7"])
        .await?
        .exits(1)
        .says("same cluster");
    case.ensure_untouched().await?;

    let reference = case.on_source("Cluster/alpha").await?["spec"]["infrastructureRef"].take();
    case.patch_source("Cluster/alpha", json!({"spec": {"infrastructureRef": null}})).await?;
    pivot(&case, &["--provider-timeout", "0s"]).await?.exits(1).says("no spec.infrastructureRef");
    let seen = case.wire.calls().len();
    let topology = async {
        let looks =
            || case.wire.calls()[seen..].iter().filter(|call| call.path.ends_with("/clusters")).count();
        until("it has looked again", || async { looks() > 2 }).await?;
        case.patch_source("Cluster/alpha", json!({"spec": {"infrastructureRef": reference}})).await?;
        case.remember().await
    };
    let copy = case.path("seen");
    let init = format!("cat \"$KUBECONFIG\" > {copy}; echo \"$KUBECONFIG\" > {copy}.path; echo noise");
    let flags = ["--init-command", &init, "--image", "manager:dev", "-o", "json"];
    let run = tokio::try_join!(pivot(&case, &flags), topology)?.0.exits(0).says("does not run on Docker");
    assert_eq!(run.json()["clusters"][0]["step"], "moved");
    assert!(std::fs::read_to_string(&copy)?.contains(ADMIN_TOKEN) && !run.mentions(ADMIN_TOKEN));
    assert!(!std::path::Path::new(std::fs::read_to_string(format!("{copy}.path"))?.trim()).exists());
    case.ensure_moved().await
}

async fn killed_at(moment: fn(&Call) -> bool) -> Result<Arc<Case>> {
    let case = pivotable().await?;
    case.once(moment, async |case| case.signal(Signal::KILL));
    assert_eq!(pivot(&case, &[]).await?.code, None);
    Ok(case)
}

async fn it_finds_the_target_again_once_the_kubeconfig_secret_has_gone() -> Result<()> {
    let case = killed_at(|call| call.is(Side::Source, "DELETE", "/labcontrolplanes/")).await?;
    assert!(case.on_source("Secret/alpha-kubeconfig").await.is_err());
    case.run_alone("status", Side::Source)
        .await?
        .exits(0)
        .shows("alpha paused paused")
        .says("capi-move pivot --from");
    // The stash is the only way in, so neither a run nor an abort that misses the target drops it.
    case.hook(async |_, call| Ok(if call.side == Side::Target { Verdict::Reset } else { Verdict::Pass }));
    let stopped = pivot(&case, &["--retry-budget", "0s", "--init-command", "exit 7"]).await?.exits(3);
    assert!(!stopped.mentions("nothing has moved"), "the init command has run again");
    case.run_alone("abort --retry-budget 0s", Side::Source).await?.exits(3);
    case.on_source("Secret/capi-move-pivot.alpha").await?;
    case.wire.set_hook(None);
    case.paste(&stopped.command("To finish the move")).await?.exits(0);
    case.ensure_moved().await?;

    let case = killed_at(is_copying).await?;
    case.run_alone("abort", Side::Source).await?.exits(0).says("1 Cluster undone");
    case.ensure_as_before().await
}

/// As on EKS. Each token expires as the next is written: during the init command, in the move, and between two runs.
async fn it_outlives_each_token_that_the_provider_renews() -> Result<()> {
    let (case, token) = (pivotable().await?, Arc::new(Mutex::new(ADMIN_TOKEN)));
    case.stop_audit("the test rewrites a Secret that has been copied").await?;
    let current = token.clone();
    case.hook(move |case, call| {
        let token = current.clone();
        async move {
            let next = match *token.lock().unwrap() {
                ADMIN_TOKEN if call.path.ends_with("/deployments") => Some("second"),
                "second" if call.is(Side::Target, "POST", "/clusters") => Some("third"),
                "third" if is_copying(&call) => return case.signal(Signal::KILL).map(|()| Verdict::Reset),
                _ => None,
            };
            if let Some(next) = next {
                renew(&case, &token, next).await?;
            }
            let is_refused = call.side == Side::Target && call.token != *token.lock().unwrap();
            Ok(if is_refused { Verdict::reply(401, json!({"kind": "Status"})) } else { Verdict::Pass })
        }
    });
    assert_eq!(pivot(&case, &[]).await?.code, None);
    renew(&case, &token, "fourth").await?;
    pivot(&case, &[]).await?.exits(0);
    assert!(
        !case.is_paused(Side::Target, "Cluster/alpha").await?
            && case.objects(Side::Source).await?.0.is_empty()
    );
    Ok(())
}

async fn renew(case: &Case, token: &Mutex<&'static str>, next: &'static str) -> Result<()> {
    let secret = case.on_source("Secret/alpha-kubeconfig").await?;
    let mut config: Value = serde_json::from_slice(&BASE64_STANDARD.decode(text(&secret["data"]["value"]))?)?;
    config["users"][0]["user"]["token"] = next.into();
    case.patch_source(
        "Secret/alpha-kubeconfig",
        json!({"data": {"value": BASE64_STANDARD.encode(config.to_string())}}),
    )
    .await?;
    *token.lock().unwrap() = next;
    Ok(())
}

async fn a_kubeconfig_secret_may_not_run_a_program() -> Result<()> {
    let case = Case::new().await?;
    let (mut config, trace) = (case.target().config(case.target().port, ""), case.path("ran"));
    config["users"][0]["user"] = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [trace]}});
    case.patch_source(
        "Secret/alpha-kubeconfig",
        json!({"data": {"value": BASE64_STANDARD.encode(config.to_string())}}),
    )
    .await?;
    pivot(&case, &[]).await?.exits(1).says("runs a program").says("give --to");
    case.run("--observe 1ms").await?.exits(0).says("cannot be checked");
    assert!(!std::path::Path::new(&trace).exists());
    Ok(())
}
