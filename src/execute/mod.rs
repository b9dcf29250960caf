//! Carries a plan out, and takes it back. Every step reads where things stand before it acts,
//! so a run that starts after a kill takes the same path as one that was never stopped.

pub mod alone;
mod arrival;
mod confirm;
mod copy;
mod departure;
mod lifting;
mod mover;
mod namespaces;
mod pause;
mod release;
mod remove;
mod restorer;
mod retreat;
mod saver;
mod schedule;
mod session;
mod settle;
mod site;
pub mod snapshot;
mod undo;
mod unit;
mod verifier;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

pub use mover::Mover;
pub use restorer::Restorer;
pub use saver::{Harvest, Saver};
use serde_json::Value;
pub use session::{Session, Settings};
use site::Site;
pub use verifier::Verifier;

use crate::api::Api;
use crate::check::admission::Admission;
use crate::journal::{Header, Journal, UnitRecord};
use crate::model::Kind;
use crate::plan::Pins;

/// How long a controller's or a webhook's cache is given to catch up.
const CATCH_UP: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);
/// How often to look again at objects that keep changing.
const ROUNDS: usize = 20;

/// One side as the survey found it.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub api: &'a Arc<Api>,
    pub journal: &'a Journal,
    pub admission: &'a Admission,
    pub namespace_labels: &'a Value,
}

impl End<'_> {
    pub fn has_webhook_for(&self, kind: &Kind) -> bool {
        self.admission.has_webhook_for(kind, self.namespace_labels)
    }
}

/// What the journals say about a plan, whichever side still has them.
pub fn pins(header: Option<&Header>, records: &[UnitRecord]) -> Pins {
    let units =
        records.iter().flat_map(|unit| unit.clusters.keys().map(|name| (name.clone(), unit.name.clone())));
    let Header { shared, borrowed, chosen, .. } = header.cloned().unwrap_or_default();
    Pins { shared, borrowed, chosen, units: units.collect(), ..Pins::default() }
}

/// The source's records, and the mirrors of any that it no longer has.
pub fn records(source: Option<&Journal>, target: Option<&Journal>) -> Vec<UnitRecord> {
    let mut records = source.map(Journal::units).unwrap_or_default();
    let known: HashSet<_> = records.iter().map(|record| record.name.clone()).collect();
    let mirrors =
        target.map(Journal::units).into_iter().flatten().filter(|mirror| !known.contains(&mirror.name));
    // A mirror is written before the first delete, so it cannot say that there has been none.
    records.extend(mirrors.map(|mirror| UnitRecord { deleting: true, ..mirror }));
    records
}
