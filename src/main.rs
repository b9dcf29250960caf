//! Moves Cluster API objects between management clusters. docs/architecture.md is the map.

mod api;
mod backup;
mod check;
mod cli;
mod command_line;
mod commands;
mod discover;
mod duration;
mod execute;
mod files;
mod flags;
mod follow;
#[cfg(test)]
mod fuzz;
mod images;
mod journal;
mod kubeconfig;
mod model;
mod plan;
mod protocol;
mod record_file;
mod report;
mod repository;
#[cfg(test)]
mod simulation;
mod store;
mod sync;
mod throwaway;

use std::process::ExitCode;

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    // The storage client takes the process's provider.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, and builds anywhere")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    cli::run().await
}
