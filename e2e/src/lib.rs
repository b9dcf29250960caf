//! A lab of real control planes on loopback, for the cluster tests, the demo and the benchmark.

pub mod audit;
pub mod certificates;
pub mod client;
pub mod fleet;
pub mod lab_run;
pub mod measure;
pub mod nodes;
pub mod plane;
pub mod provider;
pub mod relay;
pub mod remote;
pub mod server;
pub mod spec;
pub mod stand_in;
pub mod state;
pub mod wire;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;

/// The `capi-move` that cargo built in the same profile as this program.
pub fn program() -> Result<PathBuf> {
    let own = std::env::current_exe()?;
    let found =
        own.ancestors().skip(1).take(2).map(|folder| folder.join("capi-move")).find(|path| path.is_file());
    found.context("capi-move is not built; use scripts/test.sh, demo.sh or bench.sh")
}

/// Polls until `holds`. The limit is only there to end a test that would hang.
pub async fn until<F: Future<Output = bool>>(what: &str, holds: impl Fn() -> F) -> Result<()> {
    let started = Instant::now();
    while !holds().await {
        if started.elapsed() > Duration::from_secs(180) {
            bail!("gave up waiting until {what}");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// `Kind/name`, which is how the lab names an object or an owner.
pub fn id(object: &Value) -> String {
    format!(
        "{}/{}",
        text(&object["kind"]),
        object["name"].as_str().unwrap_or(text(&object["metadata"]["name"]))
    )
}
