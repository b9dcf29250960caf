//! `graph`: what would move, and why. It only reads.

use anyhow::{Result, bail};

use super::{Connections, Need, parts, store};
use crate::backup::Place;
use crate::check::{Check, Finding, others};
use crate::discover::{self, Source};
use crate::execute::Session;
use crate::flags::{Graph, Options};
use crate::model::{Catalog, Object, Snapshot};
use crate::plan::explain::{self, Entry, Fate};
use crate::plan::{Pins, Plan};
use crate::report::{Event, Outcome};

pub async fn graph(graph: &Graph, options: &Options, session: &Session) -> Result<Outcome> {
    let mut objects = Vec::new();
    let mut add = |snapshot: &Snapshot, others: &[Object], plan: &Plan, pins: &Pins| {
        let entries = entries(graph, snapshot, others, plan, pins);
        let offset = objects.len();
        objects.extend(
            entries
                .into_iter()
                .map(|entry| Entry { parent: entry.parent.map(|parent| parent + offset), ..entry }),
        );
    };
    if graph.backup.is_some() || options.repository.repo.is_some() {
        let saved = store::open(
            session,
            store::read(options, session, graph.backup.as_ref().map(Place::new)).await?,
            &Catalog::default(),
        )?;
        for part in store::parts(options, &saved)? {
            let (snapshot, plan, pins) = saved.plan(&part.namespace, part.chosen);
            add(&snapshot, &[], &plan, &pins);
        }
    } else {
        let connections = Connections::open(options, session, Need::Always).await?;
        let (api, _busy) = (connections.source()?, session.recorder.busy("reading the source"));
        session.until_stopped(discover::identity(api)).await?;
        for part in parts::on_source(options, session, &connections).await? {
            let mut source =
                session.until_stopped(Source::read(api, &part.namespace, &session.table)).await?;
            source.is_for_move = true;
            let pins = Pins { chosen: part.chosen, ..Pins::default() };
            let plan = source.plan(api, &part.namespace, &pins).await?;
            if let Some(denial) = source.denied.0.first() {
                bail!(super::preflight::denial(denial));
            }
            session.recorder.findings(others::unseen(&source.others).into_iter().map(Finding::softened));
            source.snapshot.extend(source.outlines);
            add(&source.snapshot, &source.others.objects, &plan, &pins);
        }
    }
    match &graph.explain {
        Some((kind, name)) if objects.is_empty() => {
            bail!(Check::Scope.error(
                format!("there is no {kind} called {name} in this scope"),
                "check the kind, the name and -n"
            ))
        }
        None if objects.is_empty() => return Ok(Outcome::NothingToDo),
        _ => session.recorder.note(Event::Graph { style: graph.format, objects }),
    }
    Ok(Outcome::Done)
}

/// The whole forest, or with --explain the chain down to each object of that name.
fn entries(graph: &Graph, snapshot: &Snapshot, others: &[Object], plan: &Plan, pins: &Pins) -> Vec<Entry> {
    let forest = explain::forest(snapshot, others, plan, pins);
    let Some((kind, name)) = &graph.explain else { return forest };
    let mut chains = Vec::new();
    for object in
        snapshot.iter().chain(others).filter(|object| object.kind.is_called(kind) && &object.key.name == name)
    {
        let last = forest.iter().find(|entry| entry.key == object.key);
        let mut chain: Vec<_> =
            std::iter::successors(last, |entry| Some(&forest[entry.parent?])).cloned().collect();
        if chain.is_empty() {
            let reason = Some(explain::reason_left(object, snapshot, plan).into());
            chain.push(Entry {
                key: object.key.clone(),
                fate: Fate::Left,
                parent: None,
                via: "not in the move",
                reason,
                cause: None,
            });
        }
        for entry in chain.into_iter().rev() {
            chains.push(Entry { parent: entry.parent.map(|_| chains.len() - 1), ..entry });
        }
    }
    chains
}
