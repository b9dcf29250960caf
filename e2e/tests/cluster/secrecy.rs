//! No Secret value or credential reaches any output, at the highest verbosity.

use std::fs;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::client::ADMIN_TOKEN;
use capi_move_e2e::wire::{Call, Verdict};
use serde_json::{Value, json};

use crate::case::{Case, is_copying, object, with};
use crate::run::Run;
use crate::webhook;

crate::tests![a_marker_in_a_secret_or_a_token_is_in_no_output];

const MARKER: &str = "marker-that-must-stay-secret";

async fn run(case: &Case, arguments: &str) -> Result<Run> {
    let run = case.run(&format!("-v 10 --hide-api-warnings none {arguments}")).await?.says("GET /api");
    for secret in [MARKER, &BASE64_STANDARD.encode(MARKER)] {
        assert!(!run.mentions(secret), "{arguments}:\n{}{}", run.stderr, run.stdout);
    }
    Ok(run)
}

async fn a_marker_in_a_secret_or_a_token_is_in_no_output() -> Result<()> {
    let secret = with(object("Secret/alpha-sa", &[]), &["stringData", "key"], MARKER);
    let applied = secret.to_string();
    let case = Case::with(vec![with(
        secret,
        &["metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration"],
        applied,
    )])
    .await?;
    for path in &case.kubeconfigs {
        fs::write(path, fs::read_to_string(path)?.replace(ADMIN_TOKEN, &format!("token-{MARKER}")))?;
    }

    let rival = with(object("Secret/alpha-sa", &[]), &["stringData", "key"], format!("{MARKER}-2"));
    case.target().create(&case.namespace, rival).await?;
    run(&case, "-o json").await?.exits(1).says("data.key");
    case.target().delete(&case.namespace, "Secret/alpha-sa").await?;

    let port = webhook::register(case.target(), &case.namespace, "Secret").await?;
    let telltale = |secret: &Value| {
        let allowed =
            secret["metadata"]["name"] != "alpha-sa" || secret["metadata"]["labels"]["allowed"].is_string();
        json!({"allowed": allowed, "status": {"message": format!("no: {secret}")}, "warnings": [secret["data"].to_string(), MARKER]})
    };
    let _server = webhook::serve(case.target(), port, telltale).await?;
    for flags in ["--dry-run", "", "-o json"] {
        run(&case, flags).await?.exits(1).says("guard.lab.test");
    }
    case.patch_source("Secret/alpha-sa", json!({"metadata": {"labels": {"allowed": ""}}})).await?;

    // A gateway that echoes each request, first as an error and then as a success.
    let seen = case.wire.calls().len();
    case.hook(move |case, call| {
        let same = |other: &&Call| {
            (other.side, &other.method, &other.body) == (call.side, &call.method, &call.body)
                && other.path == call.path
        };
        let echo = format!("{} {}", call.token, call.body);
        std::future::ready(Ok(match case.wire.calls()[seen..].iter().filter(same).count() {
            _ if !call.path.contains("secrets") => Verdict::Pass,
            1 => Verdict::reply(502, echo),
            2 => Verdict::reply(500, json!({"kind": "Status", "message": echo})),
            3 => Verdict::reply(200, echo),
            _ => Verdict::Pass,
        }))
    });
    run(&case, "--dry-run").await?.exits(0).says("retrying");
    case.kill_at(is_copying).await?;
    let journals = case.states().await?.map(|side| side.filtered(|id| id.contains("capi-move")));
    assert!(journals.iter().all(|journal| !journal.0.is_empty()
        && !json!(journal.0).to_string().contains(&BASE64_STANDARD.encode(MARKER))));
    for command in ["status", "abort", "-o json"] {
        run(&case, command).await?.exits(0);
    }
    let events = case.wire.calls().into_iter().filter(|call| call.path.ends_with("/events"));
    let events = String::from_iter(events.map(|call| call.body.to_string()));
    assert!(events.contains("MoveUndone") && events.contains("Moved here"), "{events}");
    assert!(!events.contains(MARKER) && !events.contains(&BASE64_STANDARD.encode(MARKER)), "{events}");
    assert_eq!(case.on_target("Secret/alpha-sa").await?["data"]["key"], BASE64_STANDARD.encode(MARKER));
    Ok(())
}
