//! Objects as raw JSON, and what can be known from them alone. Nothing here talks to a server.

pub mod authorities;
pub mod capi;
mod catalog;
pub mod claims;
pub mod content;
mod conversion;
pub mod crd;
pub mod diff;
pub mod digest;
pub mod finalizers;
mod frozen;
pub mod guard;
pub mod guesses;
pub mod hints;
pub mod hosts;
mod kind;
pub mod managers;
pub mod marks;
pub mod mentions;
mod object;
pub mod packing;
pub mod path;
pub mod references;
mod renaming;
pub mod rules;
#[cfg(test)]
pub mod samples;
pub mod saved;
pub mod selector;
mod side;
mod snapshot;
pub mod status;
pub mod table;

pub use catalog::{Catalog, Definition};
pub use frozen::Freezer;
pub use kind::{Key, Kind, KindName, group_of};
pub use object::{Object, Owner, Presence, WeakObject, items, text};
pub use renaming::Renaming;
pub use side::Side;
pub use snapshot::Snapshot;
