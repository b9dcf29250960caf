//! Takes each shared object where the decision table says, once the units are at rest.

mod evidence;

use anyhow::{Result, bail};
pub use evidence::Breadth;
use evidence::{Entry, Reading};
use tokio::time::{Instant, sleep};

use super::context::{Context, Site};
use super::copy::Batch;
use super::remove;
use super::writes::Reply;
use super::{CATCH_UP, DECISIONS, POLL, unmark};
use crate::check::pause::blocks_move;
use crate::check::{Check, Finding, admission, interference};
use crate::discover::probes::refused_deletes;
use crate::model::content::{conflicts, some_of};
use crate::model::marks::{self, Group};
use crate::model::rules::Trait;
use crate::model::{Object, capi};
use crate::protocol::ending::Ending;
use crate::protocol::shared::{self as table, Action, Counterpart, Original, SharedFacts};
use crate::protocol::{Phase, Reach, stops};
use crate::sync::try_all;

pub struct Settlement<'s, 'a> {
    cx: &'s Context<'a>,
    ending: Ending,
    breadth: Breadth,
    reading: Reading,
    /// Something keeps the originals from leaving, and a second copy of them does no harm.
    keeps_originals: bool,
}

/// Whether the facts still hold after an action, but for what it was meant to change.
enum Then {
    Update(fn(&mut SharedFacts)),
    LookAgain,
}

impl<'s, 'a> Settlement<'s, 'a> {
    pub async fn read(cx: &'s Context<'a>, ending: Ending, breadth: Breadth) -> Result<Self> {
        Ok(Self {
            cx,
            ending,
            breadth,
            reading: Reading::take(cx, ending, breadth).await?,
            keeps_originals: false,
        })
    }

    pub async fn carry_out(mut self) -> Result<()> {
        self.report_deleted_originals();
        for _ in 0..DECISIONS {
            let actions: Vec<_> = self.reading.entries.iter().map(|entry| self.action(entry)).collect();
            let Some(action) = actions.iter().copied().min().filter(|&first| first != Action::Rest) else {
                return Ok(());
            };
            let due = self.reading.entries.iter().zip(&actions).filter(|&(_, &its)| its == action);
            let due: Vec<_> = due.map(|(entry, _)| entry).collect();
            match self.act(action, &due).await {
                Ok(Then::Update(change)) => {
                    let due =
                        self.reading.entries.iter_mut().zip(&actions).filter(|&(_, &its)| its == action);
                    for (entry, _) in due {
                        change(&mut entry.facts);
                    }
                    continue;
                }
                Ok(Then::LookAgain) => {}
                Err(error) => self.keep_originals(error, action)?,
            }
            self.reading = Reading::take(self.cx, self.ending, self.breadth).await?;
        }
        let keys = some_of(
            self.reading
                .entries
                .iter()
                .filter(|entry| self.action(entry) != Action::Rest)
                .map(|entry| &entry.key),
        );
        bail!(
            "objects that the Clusters share keep changing ({keys}); stop whatever writes to them, on either side"
        )
    }

    fn action(&self, entry: &Entry) -> Action {
        let mut facts = entry.facts;
        facts.is_needed_on_source |= self.keeps_originals;
        facts.is_confirmed |= self.keeps_originals;
        table::next(&facts, self.ending)
    }

    async fn act(&self, action: Action, due: &[&Entry]) -> Result<Then> {
        let cx = self.cx;
        let originals: Vec<_> = due.iter().filter_map(|entry| entry.original.clone()).collect();
        let counterparts: Vec<_> = due.iter().filter_map(|entry| entry.counterpart.clone()).collect();
        let if_complete = |removal, change| match removal {
            Reply::Landed => Then::Update(change),
            Reply::Overtaken => Then::LookAgain,
        };
        let is_withdrawal =
            action == Action::DeleteCopy || (action == Action::HandOver && self.ending == Ending::Back);
        if is_withdrawal && counterparts.iter().any(|copy| cx.move_id.leave(copy).is_some()) {
            let api = cx.target()?.site.api;
            try_all(counterparts.iter().map(|copy| api.edit(copy, |now| cx.move_id.leave(now)))).await?;
            return Ok(Then::LookAgain);
        }
        Ok(match action {
            Action::Copy => self.copy(due, &originals).await?,
            Action::Unpause => {
                unmark::all(cx.source()?.api, &originals).await?;
                Then::Update(|facts| facts.source = Reach::Seen(Original::Running))
            }
            Action::DeleteCopy => {
                let removal =
                    remove::remove(&cx.target()?.site, Group::Shared, &counterparts, &self.reading.target);
                if_complete(removal.await?, |facts| facts.target = Reach::Seen(Counterpart::Absent))
            }
            Action::DeleteOriginal => {
                self.ensure_stood_in_for(due)?;
                await_unused(cx.source()?, &originals).await?;
                let removal = remove::remove(cx.source()?, Group::Shared, &originals, &self.reading.source);
                if_complete(removal.await?, |facts| facts.source = Reach::Seen(Original::Absent))
            }
            Action::HandOver => {
                unmark::all(cx.target()?.site.api, &counterparts).await?;
                Then::Update(|facts| facts.target = Reach::Seen(Counterpart::Found))
            }
            Action::Stop => {
                cx.session.recorder.findings(due.iter().map(|entry| stops::of_shared(&entry.key)));
                bail!(
                    "{} stays paused: it must run on one side only, and it is not yet decided which",
                    some_of(due.iter().map(|entry| &entry.key))
                )
            }
            Action::Rest => Then::Update(|_| {}),
        })
    }

    async fn copy(&self, due: &[&Entry], originals: &[Object]) -> Result<Then> {
        let (source, target) = (self.cx.source()?, self.cx.target()?);
        if target.site.survey.is_lost() {
            let message = format!(
                "the target's namespace {} is being deleted",
                target.site.api.real_namespace(self.cx.namespace)
            );
            bail!(Check::Namespace.error(message, "find out who did that, and what has gone with it"));
        }
        let running =
            due.iter().filter(|entry| entry.must_leave_source()).filter_map(|entry| entry.original.as_ref());
        let running: Vec<_> = running.filter(|original| marks::pause_or_guard(original).is_some()).collect();
        if !running.is_empty() || originals.iter().any(blocks_move) {
            try_all(running.into_iter().map(|original| source.api.edit(original, marks::pause_or_guard)))
                .await?;
            self.await_unblocked(source, originals).await?;
            return Ok(Then::LookAgain);
        }
        let others = self.reading.entries.iter().filter(|entry| due.iter().all(|due| due.key != entry.key));
        let bystanders: Vec<_> = others.filter_map(|entry| entry.original.clone()).collect();
        let batch = Batch { shared: originals, bystanders: &bystanders, ..Batch::default() };
        target.copier.note_commit();
        if target.copier.sync(&batch, &self.reading.target).await?.written.is_empty() {
            return Ok(Then::Update(|facts| facts.is_confirmed = true));
        }
        Ok(Then::LookAgain)
    }

    async fn await_unblocked(&self, source: &Site<'_>, originals: &[Object]) -> Result<()> {
        let started = Instant::now();
        for blocking in originals.iter().filter(|original| blocks_move(original)) {
            while source.api.refresh(blocking).await?.is_some_and(|now| blocks_move(&now)) {
                if started.elapsed() > self.cx.session.settings.block_timeout {
                    bail!(
                        Check::BlockMove
                            .error("still has the block-move annotation", "see in its provider's log what it waits for, or raise --block-move-timeout, and run this again")
                            .about(&blocking.key)
                    );
                }
                sleep(POLL * 5).await;
            }
        }
        Ok(())
    }

    /// `--skip-check conflict` lets a Cluster use an object that differs, and that is no copy.
    fn ensure_stood_in_for(&self, due: &[&Entry]) -> Result<()> {
        let stands_in = |entry: &&&Entry| {
            entry.original.as_ref().zip(entry.counterpart.as_ref()).is_some_and(|(original, counterpart)| {
                // What the target has made of a host since its restore is the newer state.
                self.cx.header.retires
                    || self.cx.move_id.is_on(counterpart)
                    || conflicts(original, counterpart).is_empty()
            })
        };
        if let Some(unlike) = due.iter().find(|entry| !stands_in(entry)) {
            let remedy = "compare the two. The moved Clusters use the target's, and the source's can stay until nothing there needs it";
            bail!(
                Check::Conflict
                    .error("differs on the target, so it was not deleted from the source", remedy)
                    .about(&unlike.key)
            );
        }
        Ok(())
    }

    /// The Clusters have moved, so a finding on objects that may run twice is only a warning.
    fn keep_originals(&mut self, error: anyhow::Error, action: Action) -> Result<()> {
        if !matches!(action, Action::Copy | Action::DeleteOriginal)
            || self.reading.entries.iter().any(Entry::must_leave_source)
        {
            return Err(error);
        }
        let finding: Finding = error.downcast()?;
        let message = format!("the shared objects stay on the source too, since {}", finding.message);
        self.cx.session.recorder.finding(Finding { message, ..finding.softened() });
        self.keeps_originals = true;
        Ok(())
    }

    /// The Clusters that have moved may need the copy, so it is the user's to delete.
    fn report_deleted_originals(&self) {
        let is_first_look = self.cx.header.phase == Phase::Open && self.ending == Ending::Forward;
        // The topology controller passes a class template's marks on to each Cluster's own, which was never shared.
        let is_orphan = |entry: &&Entry| {
            self.cx.pins.shared.contains(&entry.key)
                && entry.facts.source == Reach::Seen(Original::Absent)
                && entry.facts.target == Reach::Seen(Counterpart::Copy)
        };
        if !is_first_look {
            return;
        }
        let orphans = self.reading.entries.iter().filter(is_orphan);
        for copy in orphans.filter_map(|entry| entry.counterpart.as_ref()) {
            self.cx.session.recorder.finding(interference::outlived(copy));
        }
    }
}

/// A class is asked before its templates go, and its webhook may still see the old Clusters.
async fn await_unused(source: &Site<'_>, leaving: &[Object]) -> Result<()> {
    let is_guarded = |object: &&Object| {
        object.has(Trait::DeletableOnceUnused) && source.survey.admission.may_refuse_delete(object)
    };
    let (mut waiting, started) = (leaving.iter().filter(is_guarded).cloned().collect(), Instant::now());
    loop {
        let mut refused = refused_deletes(source.api, waiting).await?;
        refused.retain(|(_, reason)| !reason.contains(capi::DELETE_FOR_MOVE));
        match refused.first() {
            None => return Ok(()),
            Some((object, reason)) if started.elapsed() > CATCH_UP => {
                bail!(admission::refused_delete(object, reason))
            }
            Some(_) => sleep(POLL).await,
        }
        waiting = refused.into_iter().map(|(object, _)| object).collect();
    }
}
