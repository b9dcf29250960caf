//! What is retried, what is not, and outages.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, until};
use serde_json::json;
use tokio::time::sleep;

use crate::case::{Case, with};
use crate::lab::Lab;
use crate::webhook;

crate::tests![
    retry_after_is_obeyed,
    a_quota_that_loses_a_race_is_not_taken_for_another_run,
    a_request_that_hangs_times_out_and_is_sent_again,
    a_permanent_error_is_not_retried,
    a_404_that_is_not_about_the_object_never_means_gone,
    expired_credentials_are_renewed,
    a_webhook_that_is_not_up_yet_is_waited_for,
    a_target_that_stays_down_leaves_the_source_running,
    each_api_server_may_restart_in_mid_move,
    a_journal_that_cannot_be_written_leaves_all_as_it_was,
    a_commit_that_landed_unseen_is_finished,
    a_brief_outage_between_two_clusters_does_not_end_the_move,
    a_connection_that_breaks_just_before_the_end_leaves_no_fence,
];

async fn a_quota_that_loses_a_race_is_not_taken_for_another_run() -> Result<()> {
    let (case, tried) = (Case::new().await?, Mutex::new(HashSet::new()));
    case.hook(move |_, call| {
        let object = format!("{:?} {} {}", call.side, call.path, call.body["metadata"]["name"]);
        let loses = call.method == "POST" && call.write.is_some() && tried.lock().unwrap().insert(object);
        let conflict =
            json!({"kind": "Status", "reason": "Conflict", "message": "the quota has been modified"});
        std::future::ready(Ok(if loses { Verdict::reply(409, conflict) } else { Verdict::Pass }))
    });
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn retry_after_is_obeyed() -> Result<()> {
    let case = Case::new().await?;
    let refused_at = Mutex::new(HashMap::new());
    case.hook(move |_, call| {
        let mut verdict = Verdict::Pass;
        if call.is(Side::Target, "POST", "/machines") {
            let first = *refused_at.lock().unwrap().entry(call.path).or_insert_with(Instant::now);
            if first.elapsed() < Duration::from_secs(1) {
                verdict = Verdict::reply(429, "");
            }
        }
        std::future::ready(Ok(verdict))
    });
    case.run("").await?.exits(0).says("retrying").says("429");
    assert_eq!(case.wire.calls().iter().filter(|call| call.is(Side::Target, "POST", "/machines")).count(), 2);
    case.ensure_moved().await
}

async fn a_request_that_hangs_times_out_and_is_sent_again() -> Result<()> {
    let case = Case::new().await?;
    case.once(|call| call.is(Side::Source, "GET", "/machines"), async |_| std::future::pending().await);
    case.run("--request-timeout 5s").await?.exits(0).says("no answer in 5s");
    case.ensure_moved().await
}

async fn a_permanent_error_is_not_retried() -> Result<()> {
    let case = Case::new().await?;
    let is_create = |call: &Call| call.is(Side::Target, "POST", "/machines");
    let quota = json!({"kind": "Status", "reason": "Forbidden", "message": "exceeded quota"});
    case.hook(move |_, call| {
        std::future::ready(Ok(if is_create(&call) { Verdict::reply(403, &quota) } else { Verdict::Pass }))
    });
    case.run("").await?.exits(1).says("exceeded quota");
    assert_eq!(case.wire.calls().iter().filter(|call| is_create(call)).count(), 1);
    case.ensure_as_before().await
}

async fn a_404_that_is_not_about_the_object_never_means_gone() -> Result<()> {
    let unserved = json!({"kind": "Status", "reason": "NotFound", "message": "the server could not find the requested resource"});
    for (method, body, code) in
        [("GET", "404 page not found".to_owned(), 1), ("DELETE", unserved.to_string(), 3)]
    {
        let case = Case::new().await?;
        case.hook(move |_, call| {
            std::future::ready(Ok(if call.is(Side::Source, method, "/labmachines") {
                Verdict::reply(404, &body)
            } else {
                Verdict::Pass
            }))
        });
        case.run("--retry-budget 1s").await?.exits(code).says("not served (404)");
        case.on_source("Machine/alpha-cp").await?;
        case.wire.set_hook(None);
        case.run("").await?.exits(0);
        case.ensure_moved().await?;
    }
    Ok(())
}

async fn expired_credentials_are_renewed() -> Result<()> {
    let case = Case::new().await?;
    let file = case.source().file(&format!("{}.token", case.namespace));
    fs::write(&file, "first")?;
    let script = format!(r#"echo "{{\"status\":{{\"token\":\"$(cat {})\"}}}}""#, file.display());
    let users = [json!({"exec": {"command": "sh", "args": ["-c", script]}}), json!({ "tokenFile": file })];
    for (path, user) in case.kubeconfigs.iter().zip(users) {
        let config = fleet::documents(&fs::read_to_string(path)?, &[])?.swap_remove(0);
        fs::write(path, with(config, &["users"], json!([{"name": "lab", "user": user}])).to_string())?;
    }
    case.hook(move |_, call| {
        let file = file.clone();
        async move {
            if call.is_commit() && call.token == "first" {
                fs::write(&file, "second")?;
            }
            Ok(if call.token == fs::read_to_string(&file)? { Verdict::Pass } else { Verdict::reply(401, "") })
        }
    });
    case.run("").await?.exits(0);
    assert!(case.wire.calls().iter().any(|call| call.is_mirror() && call.token == "second"));
    case.ensure_moved().await
}

async fn a_webhook_that_is_not_up_yet_is_waited_for() -> Result<()> {
    let case = Case::new().await?;
    let port = webhook::register(case.target(), &case.namespace, "Machine").await?;
    let come_up = async {
        let tries =
            || case.wire.calls().iter().filter(|call| call.is(Side::Target, "POST", "/machines")).count();
        until("it has tried twice", || async { tries() > 1 }).await?;
        webhook::serve(case.target(), port, |_| json!({"allowed": true})).await
    };
    tokio::try_join!(case.run(""), come_up)?.0.exits(0).says("failed calling webhook");
    case.ensure_moved().await
}

async fn a_target_that_stays_down_leaves_the_source_running() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    case.hook(async |case, call| {
        let down = call.side == Side::Target
            && case.wire.calls().iter().any(|call| call.is(Side::Target, "POST", "/machines"));
        Ok(if down { Verdict::Reset } else { Verdict::Pass })
    });
    case.run("--retry-budget 2s --max-paused 1 --lock-term 2s").await?.exits(3);
    assert!(!case.wire.calls().iter().any(|call| call.is_pause() && call.path.ends_with("beta")));
    case.states().await?[0].filtered(|id| !id.contains("capi-move")).ensure_same(&case.before()[0])?;
    case.wire.set_hook(None);
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

/// Straight to the servers, so that the program meets their real resets and their warm-up.
async fn each_api_server_may_restart_in_mid_move() -> Result<()> {
    let lab = Lab::private(Vec::new()).await?;
    for (plane, committed) in
        [(&lab.target, false), (&lab.source, false), (&lab.source, true), (&lab.target, true)]
    {
        let case =
            Case::on(lab.clone(), [fleet::shared()?, fleet::cluster_with_workers("alpha")?].concat()).await?;
        case.stop_audit("the program must meet the servers themselves, and not the wire").await?;
        let [from, to] = [&lab.source, &lab.target].map(|plane| plane.file("kubeconfig"));
        let flags = format!("--from {} --to {} --lock-term 2s --concurrency 1", from.display(), to.display());
        let restart = async {
            let (side, sign) =
                if committed { (&lab.source, "delete-for-move") } else { (&lab.target, "alpha") };
            while !side
                .get(&case.namespace, "Cluster/alpha")
                .await?
                .is_some_and(|cluster| cluster.to_string().contains(sign))
            {
                sleep(Duration::from_millis(5)).await;
            }
            plane.kill_api_server();
            sleep(Duration::from_secs(2)).await;
            plane.start_api_server().await
        };
        tokio::try_join!(case.run(&flags), restart)?.0.exits(0).says("retrying");
        case.ensure_moved().await?;
    }
    Ok(())
}

async fn a_journal_that_cannot_be_written_leaves_all_as_it_was() -> Result<()> {
    for (side, role) in [(Side::Source, "move"), (Side::Source, "unit"), (Side::Target, "move")] {
        let case = Case::new().await?;
        let quota = json!({"kind": "Status", "reason": "Forbidden", "message": "exceeded quota"});
        case.hook(move |_, call| {
            let refused = call.is(side, "POST", "/configmaps")
                && call.body["metadata"]["labels"]["capi-move/journal"] == role;
            std::future::ready(Ok(if refused { Verdict::reply(403, &quota) } else { Verdict::Pass }))
        });
        case.run("").await?.exits(1).says("exceeded quota");
        case.ensure_as_before().await?;
    }
    Ok(())
}

async fn a_commit_that_landed_unseen_is_finished() -> Result<()> {
    let case = Case::new().await?;
    let commits = AtomicUsize::new(0);
    case.hook(move |_, call| {
        let lost = call.is_commit() && commits.fetch_add(1, Ordering::SeqCst) == 0;
        std::future::ready(Ok(if lost { Verdict::LoseReply } else { Verdict::Pass }))
    });
    case.run("--retry-budget 0s").await?.exits(0);
    case.ensure_moved().await
}

async fn a_brief_outage_between_two_clusters_does_not_end_the_move() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    let back_at = Mutex::new(None);
    // The lock's renewal meets the outage while the first Cluster is being resumed.
    case.hook(move |_, call| {
        let resuming = call.is(Side::Target, "PATCH", "/clusters/alpha") && call.body["spec"].is_object();
        let mut back_at = back_at.lock().unwrap();
        if resuming {
            back_at.get_or_insert(Instant::now() + Duration::from_secs(5));
        }
        let down = call.side == Side::Source && back_at.is_some_and(|at| Instant::now() < at);
        async move {
            sleep(Duration::from_secs(if resuming { 3 } else { 0 })).await;
            Ok(if down { Verdict::Reset } else { Verdict::Pass })
        }
    });
    case.run("--max-paused 1 --lock-term 4s").await?.exits(0).says("retrying");
    case.ensure_moved().await
}

/// Only the lock's renewal meets the break, and it is the last that the source has said when the fence is due to go.
async fn a_connection_that_breaks_just_before_the_end_leaves_no_fence() -> Result<()> {
    let case = Case::new().await?;
    let (is_ending, breaks) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let counted = breaks.clone();
    case.hook(move |case, call| {
        let (is_ending, breaks) = (is_ending.clone(), counted.clone());
        async move {
            if call.is(Side::Target, "PATCH", "/clusterclasses/")
                && case.first(Side::Source, "DELETE", "/clusterclasses/").is_ok()
            {
                is_ending.store(true, Ordering::SeqCst);
                until("the source has broken off", || async { breaks.load(Ordering::SeqCst) > 1 }).await?;
            }
            let is_broken = is_ending.load(Ordering::SeqCst)
                && call.is(Side::Source, "PATCH", "/leases/")
                && breaks.fetch_add(1, Ordering::SeqCst) < 10;
            Ok(if is_broken { Verdict::Reset } else { Verdict::Pass })
        }
    });
    case.run("--lock-term 8s").await?.exits(0);
    assert!(breaks.load(Ordering::SeqCst) > 1);
    case.ensure_moved().await
}
