//! Loads images into node containers through the Docker engine.
//!
//! It finds the nodes, surveys them, gathers the images, plans and delivers.
//! No node is written to before every required image has a plan for every node.

mod archive;
mod deliver;
mod digest;
mod engine;
mod gather;
mod image;
mod node;
mod plan;
mod progress;
mod reference;
mod rows;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use deliver::Job;
use engine::Engine;
use futures::{StreamExt, TryStreamExt, stream};
use node::Node;
pub use reference::Reference;
use rows::Rows;
use tracing::warn;

use crate::report::Recorder;

const NODES_AT_A_TIME: usize = 8;

/// How long a stream may stand still. An engine is silent while it stages an export, and so is
/// `ctr` while it unpacks.
const PATIENCE: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Wanted {
    pub cluster: String,
    /// Empty for all.
    pub nodes: Vec<String>,
    pub images: Vec<String>,
    /// Images whose failure is only a warning.
    pub optional: Vec<String>,
    pub archives: Vec<PathBuf>,
    pub pull: bool,
    pub dry_run: bool,
}

/// Safe to drop at any point: a name is given only to an image that is whole on its node.
pub async fn load(wanted: &Wanted, recorder: &Recorder) -> Result<()> {
    let engine = Engine::connect().await?;
    let containers = node::find(&engine, &wanted.cluster, &wanted.nodes).await?;
    let surveys = stream::iter(containers).map(|container| Node::survey(&engine, container));
    let nodes: Vec<_> = surveys.buffered(NODES_AT_A_TIME).try_collect().await?;
    let images = gather::images(&engine, wanted, &nodes, recorder).await?;
    for image in images.iter().filter(|image| image.label.ends_with(":latest")) {
        warn!("a pod pulls {} anew, unless its imagePullPolicy is IfNotPresent or Never", image.label);
    }

    let rows = Rows::new(recorder);
    let jobs: Vec<Vec<_>> =
        nodes.iter().map(|node| images.iter().filter_map(|image| rows.plan(node, image)).collect()).collect();
    if !wanted.dry_run && rows.failures(|row| !row.optional).is_empty() {
        let deliver = async |(node, jobs): (&Node, &Vec<Job>)| {
            deliver::to_node(node, jobs, recorder, |job, result| rows.settle(job, result)).await;
        };
        stream::iter(nodes.iter().zip(&jobs)).for_each_concurrent(NODES_AT_A_TIME, deliver).await;
    }
    for failure in rows.failures(|row| row.optional) {
        warn!("left out the optional image {failure}");
    }
    let failures = rows.failures(|row| !row.optional);
    ensure!(failures.is_empty(), "cannot load {}", failures.join("\n  nor "));
    Ok(())
}
