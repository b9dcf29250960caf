//! The search: breadth first, and all histories with fewer edits before those with more. So the
//! first history that breaks a promise is a simple one, and no state is explored twice.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::hash::BuildHasherDefault;

use super::events::{Actor, Event};
use super::fingerprint::{self, Mixer};
use super::promises::Broken;
use super::state::{Model, State};
use super::steps::{self, Steps};

pub struct Violation {
    pub broken: Broken,
    history: Vec<Event>,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.history.iter().try_for_each(|event| writeln!(f, "{event}"))?;
        write!(f, "=> {:?}", self.broken)
    }
}

/// What is kept of a state once it has been explored. The start is node 0.
struct Node {
    /// The node from which it was first reached, and how.
    origin: Option<(usize, Event)>,
    /// Where the run's own next step leads.
    next: Option<usize>,
    is_end: bool,
}

struct Search<'a> {
    model: &'a Model,
    nodes: Vec<Node>,
    known: HashMap<u64, usize, BuildHasherDefault<Mixer>>,
    queue: VecDeque<(usize, State)>,
    /// The steps that need no fault, as (to, from).
    ways: Vec<(usize, usize)>,
}

/// Returns the number of states.
pub fn explore(model: &Model) -> Result<usize, Violation> {
    let mut search = Search::new(model);
    let mut steps = Steps::new();
    for edits_left in (0..=model.scenario.most_edits).rev() {
        let mut editable = Vec::new();
        while let Some((node, state)) = search.queue.pop_front() {
            if let Err((event, broken)) = steps::free(model, &state, &mut steps) {
                return Err(search.violation(node, Some(event), broken));
            }
            search.add(node, &mut steps);
            if edits_left > 0 {
                editable.push((node, state));
            }
        }
        for (node, state) in editable {
            steps::edits(model, &state, &mut steps);
            search.add(node, &mut steps);
        }
    }
    if let Some(node) = search.livelock() {
        return Err(search.violation(node, None, Broken::Livelock));
    }
    match search.dead_end() {
        Some(node) => Err(search.violation(node, None, Broken::NoWayOn)),
        None => Ok(search.nodes.len()),
    }
}

impl<'a> Search<'a> {
    fn new(model: &'a Model) -> Self {
        let start = State::new(&model.scenario);
        Self {
            model,
            nodes: vec![Node { origin: None, next: None, is_end: true }],
            known: HashMap::from_iter([(fingerprint::of(&start), 0)]),
            queue: VecDeque::from([(0, start)]),
            ways: Vec::new(),
        }
    }

    fn add(&mut self, from: usize, steps: &mut Steps) {
        while let Some((event, state)) = steps.pop() {
            let to = match self.known.entry(fingerprint::of(&state)) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => {
                    let to = *entry.insert(self.nodes.len());
                    self.nodes.push(Node { origin: Some((from, event)), next: None, is_end: state.is_end() });
                    self.queue.push_back((to, state));
                    to
                }
            };
            match event.actor() {
                Actor::Run => self.nodes[from].next = Some(to),
                Actor::Operator => {}
                Actor::Fault => continue,
            }
            self.ways.push((to, from));
        }
    }

    /// A node to which a run that is left alone comes back for ever.
    fn livelock(&self) -> Option<usize> {
        let mut first_walk = vec![None; self.nodes.len()];
        (0..self.nodes.len()).find_map(|start| {
            let mut node = start;
            while first_walk[node].is_none() {
                first_walk[node] = Some(start);
                node = self.nodes[node].next?;
            }
            (first_walk[node] == Some(start)).then_some(node)
        })
    }

    /// A node with no run at work, from which no commands and remedies lead to an end.
    fn dead_end(&self) -> Option<usize> {
        let mut sources = vec![Vec::new(); self.nodes.len()];
        for &(to, from) in &self.ways {
            sources[to].push(from);
        }
        let mut has_way: Vec<_> = self.nodes.iter().map(|node| node.is_end).collect();
        let mut open: Vec<_> = (0..self.nodes.len()).filter(|&node| has_way[node]).collect();
        while let Some(node) = open.pop() {
            for &from in &sources[node] {
                if !std::mem::replace(&mut has_way[from], true) {
                    open.push(from);
                }
            }
        }
        (0..self.nodes.len()).find(|&node| !has_way[node] && self.nodes[node].next.is_none())
    }

    fn path(&self, mut node: usize) -> Vec<Event> {
        let mut events = Vec::new();
        while let Some((from, event)) = self.nodes[node].origin {
            events.push(event);
            node = from;
        }
        events.reverse();
        events
    }

    /// Goes the path again, to tell of the decisions too.
    fn violation(&self, node: usize, last: Option<Event>, broken: Broken) -> Violation {
        let (mut state, mut history) = (State::new(&self.model.scenario), Vec::new());
        for event in self.path(node).into_iter().chain(last) {
            if state.run.is_some() && !matches!(event, Event::Kill | Event::Edit(..)) {
                let decisions = steps::decide(self.model, &mut state.clone());
                history.extend(decisions.into_iter().filter(|&decision| decision != event));
            }
            history.push(event);
            let mut steps = Steps::new();
            let _ = steps::free(self.model, &state, &mut steps);
            steps::edits(self.model, &state, &mut steps);
            state = steps.into_iter().find(|step| step.0 == event).map_or(state, |step| step.1);
        }
        Violation { broken, history }
    }
}
