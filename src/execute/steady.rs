//! Reads units in one consistent state each, for a backup.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::Session;
use crate::api::Api;
use crate::check::Check;
use crate::discover::{Focus, Viewer};
use crate::model::content::{compare, some_of};
use crate::model::{Catalog, Key, Object};
use crate::plan::{Pins, Plan};

/// Between two readings that have to agree, for a running controller to show itself.
const GAP: Duration = Duration::from_secs(1);

/// The objects in which two readings differ, status aside.
pub(super) fn changes(before: &[Object], now: &[Object]) -> Vec<Key> {
    let mut before: BTreeMap<_, _> = before.iter().map(|object| (&object.key, object)).collect();
    let is_same = |old: &Object, new: &Object| {
        old.uid() == new.uid()
            && (old.resource_version() == new.resource_version() || compare(old, new).is_none())
    };
    let changed: Vec<_> =
        now.iter().filter(|new| !before.remove(&new.key).is_some_and(|old| is_same(old, new))).collect();
    changed.into_iter().map(|object| &object.key).chain(before.into_keys()).cloned().collect()
}

/// Fails once the time for a steady reading is up, unless the check is skipped.
pub(super) fn is_steady_enough(session: &Session, changes: &[Key], since: Instant) -> Result<bool> {
    if changes.is_empty() || since.elapsed() < session.settings.pause_timeout {
        return Ok(changes.is_empty());
    }
    let message = format!("{} kept changing, so no two readings agreed", some_of(changes));
    session.recorder.finding(
        session.tolerate(
            Check::Steady.error(message, "stop whatever writes to them, or raise --pause-timeout"),
        )?,
    );
    Ok(true)
}

/// Writes nothing: it reads until each unit, and what they share, has been the same twice running.
pub async fn running(
    session: &Session,
    api: &Arc<Api>,
    namespace: &str,
    catalog: &Catalog,
    plan: &Plan,
    pins: &Pins,
) -> Result<Plan> {
    let outside = plan.shared_objects().map(|object| object.key.clone()).collect();
    let viewer = Viewer::new(api.clone(), namespace, [].into(), &outside);
    let everything = Focus::everything(catalog.kinds().cloned().collect());
    let (mut before, mut steady, since) = (plan.clone(), BTreeMap::new(), Instant::now());
    loop {
        sleep(GAP).await;
        let mut now = Plan::new(&*viewer.view(&everything).await?, namespace, &[], pins);
        let shared = |plan: &Plan| plan.shared_objects().cloned().collect::<Vec<_>>();
        let mut changed = changes(&shared(&before), &shared(&now));
        for unit in &now.units {
            if steady.contains_key(&unit.name) {
                continue;
            }
            let its_changes = changes(&before.unit(&unit.name).members, &unit.members);
            if its_changes.is_empty() {
                steady.insert(unit.name.clone(), unit.clone());
            }
            changed.extend(its_changes);
        }
        if is_steady_enough(session, &changed, since)? {
            for unit in &mut now.units {
                if let Some(earlier) = steady.remove(&unit.name) {
                    *unit = earlier;
                }
            }
            return Ok(now);
        }
        before = now;
    }
}
