//! A lab of real control planes on loopback, for the cluster tests, the demo and the benchmark.

pub mod audit;
pub mod certificates;
pub mod client;
pub mod fleet;
pub mod follower;
pub mod lab_run;
pub mod measure;
pub mod minio;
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

/// The release build of `capi-move`, whatever this program's own profile, or `$CAPI_MOVE_PROGRAM`.
pub fn program() -> Result<PathBuf> {
    if let Some(named) = std::env::var_os("CAPI_MOVE_PROGRAM") {
        return std::fs::canonicalize(named).context("cannot find $CAPI_MOVE_PROGRAM");
    }
    let own = std::env::current_exe()?;
    let mut builds = own.ancestors().skip(2).take(2).map(|folder| folder.join("release/capi-move"));
    builds.find(|path| path.is_file()).context("capi-move has no release build; use the scripts in scripts/")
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
