//! Carries out what [`crate::protocol`] decides. The [`Driver`] reads both sides, asks what must
//! happen next and does that, so a run that starts after a kill takes the same path as any other.

mod context;
mod copy;
mod dependents;
mod driver;
mod ending;
mod events;
mod eviction;
mod evidence;
mod fence;
mod gitops;
mod job;
pub mod mend;
pub mod namespaces;
pub mod nodes;
mod opening;
mod ordered;
mod outcomes;
mod outlook;
mod probes;
mod reading;
pub mod recollect;
mod remove;
pub mod renewal;
mod saver;
mod scheduler;
mod session;
mod shared;
pub mod steady;
mod tasks;
mod turn;
mod unmark;
mod verifier;
mod writes;

use std::time::Duration;

pub use context::{Context, Ends};
pub use driver::{Driver, Fates};
pub use eviction::pause_for_good;
pub use fence::Fence;
pub use outlook::{Sight, report_outlook};
pub use saver::{Collected, Saver};
pub use scheduler::{Scheduler, Ticket};
pub use session::{Neighbours, Session, Settings};
pub use tasks::{Needs, Results, TaskId, Tasks};
pub use verifier::Verifier;

/// How long a controller's or a webhook's cache is given to catch up.
const CATCH_UP: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);
/// How many decisions a unit, or the shared objects, may take before we call it endless.
const DECISIONS: usize = 60;
