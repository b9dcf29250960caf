//! Moves Cluster API objects between management clusters. docs/architecture.md is the map.

mod api;
mod backup;
mod check;
mod cli;
mod commands;
mod discover;
mod execute;
mod images;
mod journal;
mod kubeconfig;
mod model;
mod plan;
mod report;
mod sync;

#[tokio::main(worker_threads = 2)]
async fn main() -> std::process::ExitCode {
    cli::run().await
}
