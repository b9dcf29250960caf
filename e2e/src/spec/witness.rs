//! Watches Machines, MachineSets and Nodes through a move, so that it also sees one that comes
//! and goes between two looks.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::BoxStream;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::watcher::Event;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{Census, Kinds};
use crate::id;
use crate::remote::{Remote, core, to_json};

const CONNECT_WITHIN: std::time::Duration = std::time::Duration::from_secs(60);

pub struct Witness {
    before: Arc<Census>,
    seen: watch::Sender<BTreeSet<String>>,
    watches: JoinSet<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    /// On the source: objects go, but none may come.
    Departure,
    Stillness,
}

impl Witness {
    /// Returns once it has listed the Nodes, so that it misses nothing that happens to them next.
    pub async fn of_nodes(before: &Census, workload: &Remote) -> Result<Self> {
        let mut witness = Self {
            before: Arc::new(before.clone()),
            seen: watch::Sender::default(),
            watches: JoinSet::new(),
        };
        let mut events = workload.watch(&core("Node"), "");
        let listed = events.by_ref().any(|event| async move { matches!(event, Event::InitDone) });
        tokio::time::timeout(CONNECT_WITHIN, listed)
            .await
            .context("cannot list the workload cluster's Nodes")?;
        witness.follow(core("Node"), events, Expect::Stillness);
        Ok(witness)
    }

    pub fn watch_machines(
        &mut self,
        kinds: &Kinds,
        on: &Remote,
        namespace: &str,
        expect: Expect,
    ) -> Result<()> {
        for kind in [kinds.named("Machine")?, kinds.named("MachineSet")?] {
            self.follow(kind.clone(), on.watch(kind, namespace), expect);
        }
        Ok(())
    }

    fn follow(
        &mut self,
        kind: ApiResource,
        mut events: BoxStream<'static, Event<DynamicObject>>,
        expect: Expect,
    ) {
        let (before, seen) = (self.before.clone(), self.seen.clone());
        self.watches.spawn(async move {
            while let Some(event) = events.next().await {
                let (Event::Apply(object) | Event::InitApply(object) | Event::Delete(object)) = &event else {
                    continue;
                };
                let object = to_json(&kind, object);
                if expect == Expect::Departure && before.has(&object) {
                    continue;
                }
                let deleted =
                    matches!(event, Event::Delete(_)).then(|| format!("{} was deleted", id(&object)));
                seen.send_modify(|seen| {
                    seen.extend(before.signs_of_rollout(&object).into_iter().chain(deleted))
                });
            }
        });
    }

    /// Returns once it has seen anything.
    pub async fn alarm(&self) {
        let _ = self.seen.subscribe().wait_for(|seen| !seen.is_empty()).await;
    }

    pub fn findings(self) -> BTreeSet<String> {
        self.seen.borrow().clone()
    }
}
