//! The two sides together: whether their journals are one move's, what earlier runs have left, and their locks.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::{OptionFuture, join_all};
use tokio::time::timeout;

use super::Connections;
use super::fleet::Member;
use super::preflight::{Departure, Destination};
use super::recovery::Unfinished;
use crate::api::{Api, Error, Fault};
use crate::check::{Finding, compatibility};
use crate::discover::{self, Source, Survey};
use crate::execute::{Session, recollect};
use crate::journal::{Journal, lock};
use crate::model::Side;
use crate::plan::{Pins, Plan};
use crate::protocol::namespace::Traces;
use crate::protocol::{Header, Purpose, UnitRecord};
use crate::report::Event;

const LAST_REPLY: Duration = Duration::from_secs(1);

/// One reading of a namespace. A side is missing if the command has none, or has had to do without it.
#[derive(Default)]
pub struct Sides {
    pub source: Option<Departure>,
    pub target: Option<Destination>,
    /// The journals and the copies of other work.
    pub obstacles: Vec<Finding>,
    /// Only if the command has had to look for it already.
    pub unfinished: Option<Unfinished>,
}

impl Sides {
    /// Reads the journals of whatever work is unfinished. A side that cannot be reached, or has no part in that work,
    /// is dropped from `connections`.
    pub async fn of_unfinished(session: &Session, connections: &mut Connections) -> Result<Self> {
        let namespace = &connections.part.namespace;
        let read = async |api: &Arc<Api>| {
            Ok(Survey::read(api, namespace, &session.ledger, async { Ok(()) }).await?.0)
        };
        let (mut source, mut target) = those_that_answer(session, connections, read).await?;
        // With only --to given, kubectl's rules may find any cluster, the target included.
        if let (Some(found), Some(target)) = (&source, &target)
            && !connections.source_named
            && (found.identity == target.identity
                || target.foreign_journal(Some(&found.identity), None).is_some())
        {
            source = None;
            session.disconnect(Side::Source);
        }
        // A backup has no target, and a restore no source.
        if source.as_ref().is_some_and(|side| side.is_journal_of(Purpose::Backup)) {
            target = None;
        } else if target.as_ref().is_some_and(Survey::is_restoring) {
            source = None;
        }
        let sides = Self {
            source: source.map(|survey| Departure::of(survey, Source::default())),
            target: target.map(Destination::of),
            ..Self::default()
        };
        if let Some(finding) = sides.mismatches(session, namespace).pop() {
            bail!(finding);
        }
        if sides.source.is_none() {
            session.ledger.drop_journal(namespace, Side::Source);
            connections.source = None;
        }
        if sides.target.is_none() {
            session.ledger.drop_journal(namespace, Side::Target);
            connections.target = None;
        }
        Ok(sides)
    }

    pub fn source(&self) -> Option<&Survey> {
        self.source.as_ref().map(|source| &source.survey)
    }

    pub fn target(&self) -> Option<&Survey> {
        self.target.as_ref().map(|target| &target.survey)
    }

    /// The source first.
    pub fn surveys(&self) -> impl Iterator<Item = &Survey> {
        self.source().into_iter().chain(self.target())
    }

    /// The source's header decides; the target's stands in when the source no longer has one.
    pub fn header(&self) -> Option<Header> {
        self.surveys().find_map(|side| side.journal.header())
    }

    pub fn records(&self) -> Vec<UnitRecord> {
        recollect::records(self.surveys().map(|side| &side.journal))
    }

    pub fn traces(&self, namespace: &str) -> Traces {
        let mut originals = self.source.iter().flat_map(|source| source.found.snapshot.iter());
        Traces {
            any: self.unfinished.is_some()
                || self.surveys().any(Survey::has_traces)
                || originals.any(|object| recollect::is_marked_original(object, namespace)),
            header: self.header().map(|header| (header.purpose, header.phase)),
            has_header_on_source: self.source().is_some_and(|source| source.journal.header().is_some()),
            has_journal: self.surveys().any(|side| side.can_be_locked() && !side.journal.is_empty()),
        }
    }

    /// The reads that RBAC has refused.
    pub fn denied(&self) -> impl Iterator<Item = &Error> {
        self.source.iter().flat_map(Departure::denied).chain(self.target.iter().flat_map(Destination::denied))
    }

    pub fn ensure_readable(&self) -> Result<()> {
        match self.denied().next() {
            Some(denial) => bail!("{denial}"),
            None => Ok(()),
        }
    }

    /// Reads the source's objects, under the rules that its unfinished move was begun with.
    pub async fn read_source(&mut self, session: &Session, namespace: &str) -> Result<()> {
        let table = session.table.resumed(&self.header().unwrap_or_default().rules);
        if let Some(source) = &mut self.source {
            let found = Source::read(&source.survey.api, namespace, &table).await?;
            source.found = Source { is_for_move: source.found.is_for_move, ..found };
        }
        Ok(())
    }

    /// That of the source's objects. It is empty if there is no source.
    pub async fn plan(&mut self, namespace: &str, pins: &Pins) -> Result<Plan> {
        match &mut self.source {
            Some(source) => source.found.plan(&source.survey.api, namespace, pins).await,
            None => Ok(Plan::default()),
        }
    }

    /// Why the journals are not those of a move from the one side to the other. Then this run has not stopped midway.
    pub fn mismatches(&self, session: &Session, namespace: &str) -> Vec<Finding> {
        let [from, to] = [self.source(), self.target()].map(|side| side.map(|side| side.identity.as_str()));
        let mut findings = Vec::new();
        if from == to {
            findings.push(compatibility::same_cluster());
        } else {
            // A backup's pauses are the source's own to put back, whatever the target.
            let source = self.source().filter(|source| !source.is_journal_of(Purpose::Backup));
            for side in source.into_iter().chain(self.target()) {
                let found =
                    side.foreign_journal(from, to).or_else(|| side.other_renaming(&self.target()?.renamed()));
                if let Some(finding) = found {
                    point_to_journal(session, side, namespace, [from, to]);
                    findings.push(finding);
                }
            }
        }
        if !findings.is_empty() {
            session.ledger.disown(namespace);
        }
        findings
    }

    pub fn are_locked(&self, session: &Session) -> bool {
        self.surveys().all(|side| !side.can_be_locked() || session.locks.holds(side.api.side))
    }

    /// Takes the locks that this run lacks. Returns whether another run may have acted since the reading.
    pub async fn lock(&self, session: &Session, namespace: &str) -> Result<bool> {
        ensure!(!session.stop.is_cancelled(), "interrupted");
        let acquire = async |side: &Survey| {
            let mut acquiring = pin!(session.locks.acquire(&side.api, namespace));
            let Some(acquired) = session.stop.run_until_cancelled(&mut acquiring).await else {
                // A Lease that lands after the signal has to be given up too, or the next run would wait out its term.
                let _ = timeout(LAST_REPLY, acquiring).await;
                bail!("interrupted");
            };
            if let Some(held) = acquired.as_ref().err().and_then(|error| error.downcast_ref::<lock::Held>()) {
                session.recorder.note(Event::Locked { side: held.side, holder: held.holder.clone() });
            }
            acquired
        };
        let mut is_contended = false;
        for result in join_all(self.surveys().filter(|side| side.can_be_locked()).map(acquire)).await {
            is_contended |= result?;
        }
        Ok(is_contended)
    }

    /// For a namespace that has nothing unfinished: names those that have, as far as RBAC lets on.
    pub async fn note_other_moves(&self, member: &Member<'_>) -> Result<()> {
        if member.is_one_of_several() {
            return Ok(());
        }
        let mut namespaces = BTreeSet::new();
        for side in self.surveys() {
            match Journal::namespaces(&side.api).await {
                Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {}
                found => namespaces.extend(found?.into_keys()),
            }
        }
        member.session.recorder.note(Event::OtherNamespaces(namespaces.into_iter().collect()));
        Ok(())
    }
}

/// Offers the `status` that shows the journal which is in this run's way. With this run's flags it would
/// be refused for the same reason. `identities` are those of its source and its target.
pub fn point_to_journal(session: &Session, holder: &Survey, namespace: &str, identities: [Option<&str>; 2]) {
    let Some(Header { source, target, renamed, purpose, .. }) = holder.journal.header() else { return };
    let own = [if purpose.restores() { None } else { Some(source.as_str()) }, Some(target.as_str())];
    let fits =
        |given: [Option<&str>; 2]| [0, 1].map(|side| given[side].is_some() && given[side] == own[side]);
    let mut line = session.command_line().as_command("status");
    let mut fitting = fits(identities);
    if fitting == [false; 2] {
        (line, fitting) = (line.with_sides_swapped(), fits([identities[1], identities[0]]));
    }
    for (side, _) in [Side::Source, Side::Target].into_iter().zip(fitting).filter(|(_, fits)| !fits) {
        line = line.without_side(side);
    }
    let line = match renamed {
        Some((from, to)) => line.in_namespace(&from).with("to-namespace", Some(&to)),
        None => line.in_namespace(&holder.api.real_namespace(namespace)).without(&["to-namespace"]),
    };
    if fitting != [false; 2] {
        session.recorder.note(Event::Obstructed(line));
    }
}

/// What `read` finds on each side. One that cannot be reached is left out if the other answers. So is a source
/// that kubectl's rules have led to, whatever is wrong with it: the work may have had no source.
pub async fn those_that_answer<T>(
    session: &Session,
    connections: &Connections,
    read: impl AsyncFn(&Arc<Api>) -> Result<T>,
) -> Result<(Option<T>, Option<T>)> {
    let [source, target] = [&connections.source, &connections.target]
        .map(|api| OptionFuture::from(api.as_ref().map(|api| read(api))));
    let is_away = |error: &anyhow::Error| error.is::<discover::Unreachable>();
    match tokio::join!(source, target) {
        (Some(Err(error)), Some(Ok(target))) if is_away(&error) || !connections.source_named => {
            connections.go_on_without(session, Side::Source, &error);
            Ok((None, Some(target)))
        }
        (Some(Ok(source)), Some(Err(error))) if is_away(&error) => {
            connections.go_on_without(session, Side::Target, &error);
            Ok((Some(source), None))
        }
        (source, target) => Ok((source.transpose()?, target.transpose()?)),
    }
}
