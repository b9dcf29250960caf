//! Each command, as the order in which it calls the stages.

mod abort;
mod backup;
mod backups;
mod connections;
mod drill;
mod graph;
mod images;
mod login;
mod moving;
mod nodes;
mod parts;
mod pivot;
mod preflight;
mod recovery;
mod remainder;
mod restore;
mod sides;
mod snapshot;
mod stash;
mod status;
mod store;
mod verify;

pub use abort::abort;
pub use backup::backup;
pub use backups::backups;
use connections::{Connections, Need};
pub use drill::drill;
pub use graph::graph;
pub use images::load_images;
pub use moving::move_scope;
pub use pivot::pivot;
pub use restore::restore;
pub use status::status;
pub use verify::verify;
