//! A fleet is listed from the API servers' caches, which may lag or fail.

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side, Verdict};
use http::Method;
use serde_json::{Value, json};

use crate::case::{Case, object};
use crate::restores::refusal;

crate::tests![
    the_laziest_cache_hides_nothing_from_a_delete,
    the_laziest_cache_hides_no_rollout_from_verify,
    a_watch_from_the_laziest_cache_brings_nothing_back,
    a_cache_that_fails_is_passed_over,
    a_watch_begins_from_etcd_if_the_cache_fails,
];

const FROM_CACHE: &str = "resourceVersionMatch=NotOlderThan";

/// Answers with the oldest state that the request allows.
async fn lazily(case: &Case, call: &Call) -> Result<Verdict> {
    let plane = if call.side == Side::Source { case.source() } else { case.target() };
    let path = format!("{}?{}", call.path, call.query.replace(FROM_CACHE, "resourceVersionMatch=Exact"));
    let (code, page) = plane.raw(Method::GET, &path, "", &Value::Null).await?;
    // The newest object of a kind may be another test's, and older than all that etcd still has.
    Ok(if code == 410 { Verdict::Pass } else { Verdict::reply(code, String::from_utf8_lossy(&page)) })
}

async fn the_laziest_cache_hides_nothing_from_a_delete() -> Result<()> {
    // Each alone, since one that is noticed makes the next look exact.
    for change in ["Secret/late", "Widget/late", "Secret/alpha-kubeconfig"] {
        let bystander = object("Widget/beta", &["Cluster/beta"]);
        let case = Case::with([fleet::cluster("beta")?, vec![bystander]].concat()).await?;
        case.hook(move |case, call| async move {
            let is_first_commit = || case.wire.calls().iter().filter(|call| call.is_commit()).count() == 1;
            if call.query.contains(FROM_CACHE) {
                return lazily(&case, &call).await;
            } else if call.is_commit() && is_first_commit() && change.ends_with("late") {
                fleet::load(case.source(), &case.namespace, vec![object(change, &["Machine/alpha-cp"])])
                    .await?;
            } else if call.is_commit() && is_first_commit() {
                case.target().delete(&case.namespace, change).await?;
            }
            Ok(Verdict::Pass)
        });
        case.run("--cluster alpha").await?.exits(0);
        assert!(case.wire.calls().iter().any(|call| call.query.contains(FROM_CACHE)));
        case.on_target(change).await?;
        assert!(case.on_source(change).await.is_err());
    }
    Ok(())
}

async fn the_laziest_cache_hides_no_rollout_from_verify() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    let record = case.path("record");
    case.run(&format!("--record {record} --skip-check workload")).await?.exits(0);
    case.stop_audit("a Machine is deleted by hand").await?;
    case.stop_controllers();
    // No Machine that is left has a version from after this delete.
    case.target().annotate(&case.namespace, "Machine/beta-cp", "touched", Some("before")).await?;
    case.force_delete(Side::Target, "Machine/alpha-cp").await?;
    case.hook(
        async |case, call| {
            if call.query.contains(FROM_CACHE) { lazily(&case, &call).await } else { Ok(Verdict::Pass) }
        },
    );
    let verify = format!("verify --against {record} --skip-check workload");
    case.run_alone(&verify, Side::Target).await?.exits(4).says("[rollout]");
    Ok(())
}

async fn a_watch_from_the_laziest_cache_brings_nothing_back() -> Result<()> {
    let others = ["beta", "gamma", "delta", "omega"].map(fleet::cluster);
    let case = Case::with(others.into_iter().collect::<Result<Vec<_>>>()?.concat()).await?;
    for id in ["Widget/gone", "Widget/stays"] {
        fleet::load(case.source(), &case.namespace, vec![object(id, &["Cluster/alpha"])]).await?;
    }
    // No Widget that is left has a version from after this delete.
    case.source().delete(&case.namespace, "Widget/gone").await?;
    case.remember().await?;
    case.hook(
        async |case, call| {
            if call.query.contains(FROM_CACHE) { lazily(&case, &call).await } else { Ok(Verdict::Pass) }
        },
    );
    case.run("").await?.exits(0).says("Moved 5 Clusters");
    let begins_watch = |call: &Call| {
        call.path.ends_with("/widgets") && call.metadata_only && call.query.contains(FROM_CACHE)
    };
    assert!(case.wire.calls().iter().any(begins_watch));
    case.ensure_moved().await
}

async fn a_cache_that_fails_is_passed_over() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    case.hook(async |_, call| {
        let refusal = json!({"kind": "Status", "reason": "BadRequest", "message": "no cache here"});
        Ok(if call.query.contains(FROM_CACHE) { Verdict::reply(400, refusal) } else { Verdict::Pass })
    });
    case.run("").await?.exits(0).says("reading past its cache");
    case.ensure_moved().await
}

fn outlines_machines(call: &Call) -> bool {
    call.path.ends_with("/machines") && call.metadata_only
}

async fn a_watch_begins_from_etcd_if_the_cache_fails() -> Result<()> {
    let others = ["beta", "gamma", "delta", "omega"].map(fleet::cluster);
    let case = Case::with(others.into_iter().collect::<Result<Vec<_>>>()?.concat()).await?;
    case.hook(async |_, call| {
        let is_refused = outlines_machines(&call) && call.query.contains(FROM_CACHE);
        Ok(if is_refused { refusal() } else { Verdict::Pass })
    });
    case.run("").await?.exits(0);
    let is_watch = |call: &Call| outlines_machines(call) && call.query.contains("watch=true");
    assert!(case.wire.calls().iter().any(|call| call.side == Side::Source && is_watch(call)));
    case.ensure_moved().await
}
