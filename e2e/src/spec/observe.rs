//! The spec's own verdict on a move, whoever makes it.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::witness::{Expect, Witness};
use super::{Census, Side, Trial, rest};
use crate::id;
use crate::remote::Remote;

/// The error of a move that the spec's own checks have caught, with all that they found.
#[derive(Debug)]
pub struct Disturbed(pub BTreeSet<String>);

impl std::fmt::Display for Disturbed {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the move disturbed the cluster:")?;
        self.0.iter().try_for_each(|finding| write!(f, "\n  {finding}"))
    }
}

impl std::error::Error for Disturbed {}

impl Trial<'_> {
    /// Watches a move, the take-over and the observation period. If the cluster is not left as
    /// it was `before`, the error is a [`Disturbed`], whatever the mover made of it.
    pub async fn observe(
        &self,
        before: &Census,
        from: Option<Side>,
        to: Side,
        mover: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (kinds, target) = (self.kinds()?, self.connect(to).await?);
        let mut witness = Witness::of_nodes(before, &self.connect(Side::Workload).await?).await?;
        witness.watch_machines(kinds, &target, &self.name, Expect::Stillness)?;
        if let Some(from) = from {
            witness.watch_machines(kinds, &self.connect(from).await?, &self.name, Expect::Departure)?;
        }

        let outcome = self.move_and_observe(&target, &witness, mover).await;
        let after = self.census(to).await;
        let mut findings = witness.findings();
        // After a mover's failure the objects need not have arrived.
        if let (Ok(()), Ok(after)) = (&outcome, &after) {
            findings.extend(before.differences(after));
            findings.extend(
                self.left_on(from).await?.into_iter().map(|own| format!("{own} is still on the source")),
            );
        }
        let failure = outcome.and(after).err();
        if !findings.is_empty() {
            findings.extend(failure.map(|error| format!("{error:#}")));
            bail!(Disturbed(findings));
        }
        failure.map_or(Ok(()), Err)
    }

    /// The period runs from the take-over, and so alongside any that the mover observes itself.
    async fn move_and_observe(
        &self,
        target: &Remote,
        witness: &Witness,
        mover: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (intervals, kinds) = (&self.config.intervals, self.kinds()?);
        let at_rest = async || rest::at_rest(kinds, target, &self.name).await;
        let mut mover = pin!(mover);
        let taken_over = tokio::select! {
            moved = &mut mover => moved.map(|()| None)?,
            _ = self.wait(Duration::MAX, &at_rest) => {
                let now = Instant::now();
                mover.await?;
                Some(now)
            }
        };
        let observe = async {
            self.wait(intervals.take_over, &at_rest).await?;
            sleep_until(taken_over.unwrap_or_else(Instant::now) + intervals.observe).await;
            Ok(())
        };
        tokio::select! {
            observed = observe => observed,
            () = witness.alarm() => Ok(()),
        }
    }

    async fn left_on(&self, source: Option<Side>) -> Result<Vec<String>> {
        let Some(side) = source else { return Ok(Vec::new()) };
        let left = self.kinds()?.list_all(&self.connect(side).await?, &self.name).await?;
        let must_go = |object: &&Value| object["kind"] == "Cluster" || object["kind"] == "Machine";
        Ok(left.iter().filter(must_go).map(id).collect())
    }
}
