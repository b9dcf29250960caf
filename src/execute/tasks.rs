//! A run is a graph of tasks. An edge says what a task needs of an earlier one, and each task starts as soon as all
//! that it waits for have ended.
//!
//! A task that fails cancels no other: each may have Clusters paused, which it has to bring to rest itself.

use std::cell::{Cell, OnceCell};

use anyhow::{Result, ensure};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use petgraph::Direction;
use petgraph::algo::is_cyclic_directed;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use super::ordered::in_order;
use crate::check::Finding;
use crate::journal::Ledger;
use crate::plan::Order;
use crate::protocol::ending::Standing;
use crate::report::Outcome;

pub type TaskId = NodeIndex;

/// What a task needs of an earlier one. If that has not come about, it does not start, and fails with the finding.
#[derive(Clone)]
pub enum Needs {
    /// Only that it has ended, in whatever way.
    End,
    SuccessOr(Finding),
    /// That it has left nothing unfinished in this namespace.
    RestOr(String, Finding),
}

#[derive(Default)]
pub struct Tasks<'a>(DiGraph<Task<'a>, Needs>);

type Work<'a> = Box<dyn FnOnce() -> LocalBoxFuture<'a, Result<Outcome>> + 'a>;

struct Task<'a> {
    work: Cell<Option<Work<'a>>>,
    result: OnceCell<Result<Outcome>>,
}

/// What became of each task.
pub struct Results(Vec<Option<Result<Outcome>>>);

impl<'a> Tasks<'a> {
    pub fn add(&mut self, work: impl AsyncFnOnce() -> Result<Outcome> + 'a) -> TaskId {
        let work: Work = Box::new(move || async move { work().await }.boxed_local());
        self.0.add_node(Task { work: Cell::new(Some(work)), result: OnceCell::new() })
    }

    /// For work that has no outcome but its error.
    pub fn add_step(&mut self, work: impl AsyncFnOnce() -> Result<()> + 'a) -> TaskId {
        self.add(async move || work().await.map(|()| Outcome::NothingToDo))
    }

    pub fn order(&mut self, earlier: TaskId, later: TaskId, needs: Needs) {
        self.0.add_edge(earlier, later, needs);
    }

    /// `tell` learns at once why a task is not to start.
    pub async fn run(self, ledger: &Ledger, tell: impl Fn(Finding)) -> Result<Results> {
        let graph = &self.0;
        ensure!(!is_cyclic_directed(graph), "this is a bug: the run's tasks wait for each other");
        // Tasks that are let go at the same moment start in the order in which they were added.
        let waiters = |task| {
            let mut waiters: Vec<_> = graph.neighbors(task).map(NodeIndex::index).collect();
            waiters.sort_unstable();
            waiters
        };
        let order = Order(graph.node_indices().map(waiters).collect());
        let start = async |index| {
            let id = NodeIndex::new(index);
            let Some(work) = graph[id].work.take() else { return Ok(()) };
            let result = match self.obstacle(id, ledger) {
                None => work().await,
                Some(finding) => {
                    tell(finding.clone());
                    Err(finding.clone().into())
                }
            };
            graph[id].result.get_or_init(|| result);
            Ok(())
        };
        in_order(&order, start).await?;
        let (tasks, _) = self.0.into_nodes_edges();
        Ok(Results(tasks.into_iter().map(|task| task.weight.result.into_inner()).collect()))
    }

    fn obstacle(&self, task: TaskId, ledger: &Ledger) -> Option<&Finding> {
        let mut obstacle = None;
        for edge in self.0.edges_directed(task, Direction::Incoming) {
            let has_succeeded = is_success(self.0[edge.source()].result.get());
            match edge.weight() {
                Needs::SuccessOr(finding) if !has_succeeded => obstacle = Some(finding),
                Needs::RestOr(namespace, finding)
                    if ledger.standing_of(namespace) == Standing::Unfinished =>
                {
                    obstacle = Some(finding);
                }
                Needs::End | Needs::SuccessOr(_) | Needs::RestOr(..) => {}
            }
        }
        obstacle
    }
}

fn is_success(result: Option<&Result<Outcome>>) -> bool {
    matches!(result, Some(Ok(Outcome::NothingToDo | Outcome::Done)))
}

impl Results {
    pub fn has_succeeded(&self, task: TaskId) -> bool {
        is_success(self.0[task.index()].as_ref())
    }

    /// The first error, or else the worst outcome.
    pub fn worst(self) -> Result<Outcome> {
        let mut worst = Outcome::NothingToDo;
        for result in self.0.into_iter().flatten() {
            worst = worst.max(result?);
        }
        Ok(worst)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use anyhow::bail;

    use super::*;
    use crate::check::Check;

    #[tokio::test]
    async fn a_task_starts_only_once_it_has_what_it_needs() {
        let (ledger, started) = (Ledger::default(), RefCell::new(String::new()));
        ledger.conclude("stopped", Standing::Unfinished);
        let finding = |message: &str| Check::Reference.error(message, "");
        let mut tasks = Tasks::default();
        let [a, b, c, d, e, f, g] = ['a', 'b', 'c', 'd', 'e', 'f', 'g'].map(|name| {
            let started = &started;
            tasks.add(async move || {
                started.borrow_mut().push(name);
                if name == 'g' {
                    bail!("g has failed");
                }
                Ok(Outcome::Done)
            })
        });
        tasks.order(g, a, Needs::End);
        tasks.order(g, b, Needs::SuccessOr(finding("b needs g")));
        tasks.order(b, c, Needs::SuccessOr(finding("c needs b")));
        tasks.order(a, d, Needs::RestOr("stopped".into(), finding("d needs rest")));
        tasks.order(a, e, Needs::RestOr("other".into(), finding("e needs rest")));
        tasks.order(e, f, Needs::SuccessOr(finding("f needs e")));

        let results = tasks.run(&ledger, |_| started.borrow_mut().push('!')).await.unwrap();
        assert_eq!(started.borrow().replace('!', ""), "gaef");
        assert_eq!(started.borrow().matches('!').count(), 3);
        let errors: Vec<_> =
            results.0.iter().flatten().filter_map(|it| it.as_ref().err()).map(ToString::to_string).collect();
        assert_eq!(errors.len(), 4, "{errors:?}");
        for (error, expected) in errors.iter().zip(["b needs g", "c needs b", "d needs rest", "g has failed"])
        {
            assert!(error.contains(expected), "{error}");
        }
        assert!(results.has_succeeded(f) && !results.has_succeeded(b));
    }

    #[tokio::test]
    async fn tasks_that_wait_for_each_other_are_an_error_and_not_a_success() {
        let mut tasks = Tasks::default();
        let [one, other] = [(); 2].map(|()| tasks.add(async || Ok(Outcome::Done)));
        tasks.order(one, other, Needs::End);
        tasks.order(other, one, Needs::End);
        assert!(tasks.run(&Ledger::default(), drop).await.is_err());
    }
}
