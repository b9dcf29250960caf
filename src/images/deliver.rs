//! Carries out one node's plan.
//!
//! `ctr` names an image before it unpacks it, and keeps the name if that fails. So an image is
//! imported under its ID alone, and gets its name only once it is seen to be usable. Whenever a
//! run ends, each name stands for its old image or for the whole new one.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use tokio::time::sleep;
use tracing::{debug, warn};

use super::archive::Layout;
use super::image::{Image, Variant};
use super::node::{Names, Node};
use super::progress::Progress;
use crate::report::Recorder;
use crate::report::images::Action;

/// How long containerd's CRI plugin has to hear of a new name.
const CRI_WAIT: Duration = Duration::from_secs(5);

pub struct Job<'a> {
    /// Its place in the report.
    pub row: usize,
    pub image: &'a Image,
    pub variant: &'a Variant,
    pub action: Action,
}

impl Job<'_> {
    fn id(&self) -> &str {
        &self.variant.id
    }

    fn name(&self) -> &str {
        self.image.name.as_deref().unwrap_or(self.id())
    }
}

/// Calls `settle` once for each job.
pub async fn to_node(
    node: &Node,
    jobs: &[Job<'_>],
    recorder: &Recorder,
    settle: impl Fn(&Job, Result<(), &Error>),
) {
    let (loads, mut usable): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| job.action == Action::Load);
    // The required images share one stream and their layers. An optional one must not break it.
    for batch in loads.chunk_by(|one, next| !one.image.optional && !next.image.optional) {
        let (arrived, lost, cause) = import(node, batch, recorder).await;
        for job in lost {
            settle(job, Err(&cause));
        }
        usable.extend(arrived);
    }
    let mut named = Vec::new();
    for job in usable {
        let tagged = if job.image.name.is_some() { node.tag(job.id(), job.name()).await } else { Ok(()) };
        match tagged {
            Ok(()) => named.push(job),
            Err(error) => settle(job, Err(&error)),
        }
    }
    if named.is_empty() {
        return;
    }
    let names = names_once_settled(node, &named).await;
    let unconfirmed = anyhow!("ctr reported no error, but the name does not stand for the image");
    for job in named {
        let confirm =
            |names: &Names| names.are_one_image(job.name(), job.id()).then_some(()).ok_or(&unconfirmed);
        settle(job, names.as_ref().and_then(confirm));
    }
}

/// The jobs whose images are usable now, the others, and why they are not.
async fn import<'j, 'i>(
    node: &Node,
    batch: &[&'j Job<'i>],
    recorder: &Recorder,
) -> (Vec<&'j Job<'i>>, Vec<&'j Job<'i>>, Error) {
    let sent = async {
        let layout = Layout::of(batch.iter().map(|job| job.variant))?;
        let progress = Progress::start(recorder, format!("sending to {}", node.name), Some(layout.size()));
        node.import(layout.stream(progress)).await
    };
    let sent = sent.await;
    let holdings = node.current_holdings().await;
    let is_usable = |job: &&Job| holdings.as_ref().is_ok_and(|holdings| holdings.usable(job.id()).is_some());
    let (arrived, lost): (Vec<_>, Vec<_>) = batch.iter().copied().partition(is_usable);
    // Lets containerd collect the pieces, and takes the ID off the kubelet's list.
    if holdings.is_ok()
        && !lost.is_empty()
        && let Err(error) = node.remove(lost.iter().map(|job| job.id())).await
    {
        debug!("{}: cannot clear away a failed import: {error:#}", node.name);
    }
    let cause = sent.err().or(holdings.err());
    (arrived, lost, cause.unwrap_or_else(|| anyhow!("ctr reported no error, but the image is not unpacked")))
}

/// The kubelet asks the CRI plugin, which learns of a name a moment after it is made.
async fn names_once_settled(node: &Node, jobs: &[&Job<'_>]) -> Result<Names> {
    let started = Instant::now();
    loop {
        let names = node.names().await?;
        let awaited =
            |job: &&&Job| names.are_one_image(job.name(), job.id()) && !names.is_known_to_cri(job.name());
        let Some(job) = jobs.iter().find(awaited) else { return Ok(names) };
        if started.elapsed() > CRI_WAIT {
            warn!(
                "containerd on {} has {}, but its CRI plugin has not noticed; is it running?",
                node.name,
                job.name()
            );
            return Ok(names);
        }
        sleep(Duration::from_millis(200)).await;
    }
}
