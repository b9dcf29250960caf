//! What a backup says of itself, whatever its form. The checks judge backups by this, and never read one.

mod gap;
mod label;
mod origin;

pub use gap::{Cause, Flaw, Gap, Holds, Reach};
pub use label::{Label, disguise};
pub use origin::{Origin, Provider, Scope, given_labels};
