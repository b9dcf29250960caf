//! Shows that the spec can fail: one cluster goes back and forth under a mover with one flaw at a
//! time, and the checks that guard the real moves must catch each.

use anyhow::{Context, Result, bail};

use super::naive_mover::{Flaw, NaiveMover};
use crate::spec::Side::{Bootstrap, Workload};
use crate::spec::{Config, Disturbed, Options, Side, Suite, Trial};

pub const NAME: &str = "sabotage";
/// Only a topology rotates templates by itself.
const FLAVOUR: &str = "topology";
const FOUND_A_DIFFERENCE: i32 = 4;

pub async fn run(config: &Config, options: &Options) -> Result<Suite> {
    let flavour =
        config.flavours.iter().find(|flavour| flavour.name == FLAVOUR).context("no such flavour")?;
    let (trial, mut suite) = (Trial::new(config, flavour, NAME, options)?, Suite::new(NAME));
    suite.step("create the workload cluster", trial.create()).await;
    suite.step("pivot, and see no rollout", trial.pivot()).await;
    // Or the others might be caught for something else than their flaws.
    suite.step("pass the naive mover with no flaw", move_naively(&trial, None, Workload, Bootstrap)).await;

    let moved = move_naively(&trial, Some(Flaw::ChangesTemplate), Bootstrap, Workload);
    let evidence = [("LabMachineTemplate/", "changed its /spec"), ("MachineSet/", "appeared")];
    suite.step("catch a move that changes a template", caught(moved, &evidence)).await;
    let record = trial.record();
    let verify = trial.verify("verify", Workload, &record, FOUND_A_DIFFERENCE);
    suite.step("see `capi-move verify` catch it too", verify).await;

    let moved = move_naively(&trial, Some(Flaw::DropsOwner), Workload, Bootstrap);
    let evidence = [("Machine/", "lost its owner MachineSet/"), ("Machine/", "appeared")];
    suite.step("catch a move that drops an owner reference", caught(moved, &evidence)).await;

    // Last, as the source's controllers then destroy the cluster.
    let moved = move_naively(&trial, Some(Flaw::SkipsPause), Bootstrap, Workload);
    suite.step("catch a move that skips the pause", caught(moved, &[("Node/", "was deleted")])).await;

    if !suite.has_passed() {
        trial.dump_what_answers("failed").await;
    }
    Ok(suite)
}

async fn move_naively(trial: &Trial<'_>, flaw: Option<Flaw>, from: Side, to: Side) -> Result<()> {
    let before = trial.census_at_rest(from).await?;
    let (source, target) = (trial.connect(from).await?, trial.connect(to).await?);
    let mover = NaiveMover { source, target, kinds: trial.kinds()?, name: &trial.name, flaw };
    trial.observe(&before, Some(from), to, mover.run()).await
}

/// Each piece of evidence is a kind, and what must have been found about an object of it.
async fn caught(moved: impl Future<Output = Result<()>>, evidence: &[(&str, &str)]) -> Result<()> {
    let Err(error) = moved.await else { bail!("the spec let it pass") };
    let disturbed: Disturbed = error.downcast().context("it failed, but not by the spec's checks")?;
    for (kind, sign) in evidence {
        let found = disturbed.0.iter().find(|finding| finding.starts_with(kind) && finding.contains(sign));
        let found = found.with_context(|| format!("no finding says {kind}* {sign}, though {disturbed}"))?;
        println!("{:16}{NAME}: found that {found}", "");
    }
    Ok(())
}
