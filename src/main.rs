//! Moves Cluster API objects between management clusters. docs/architecture.md is the map.

mod api;
mod backup;
mod check;
mod cli;
mod commands;
mod discover;
mod execute;
mod flags;
mod images;
mod journal;
mod kubeconfig;
mod miscompilation;
mod model;
mod plan;
mod protocol;
mod record_file;
mod report;
mod sync;

use std::io::{Write, stderr};
use std::process::ExitCode;

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    if miscompilation::is_present() {
        let _ = writeln!(stderr(), "error: {}", miscompilation::REFUSAL);
        return ExitCode::FAILURE;
    }
    cli::run().await
}
