//! Runs the real commands against two API servers in memory, on a clock that stands still while they wait.
//!
//! It covers what the model in `protocol` leaves out: finalizers, the fence on two API servers, the garbage
//! collector, other writers, and Clusters that move side by side. A seed decides every delay and what the others do, and
//! a run is stopped at each of its writes in turn. [`world`] checks the promises after every write.
//!
//! The servers keep no field managers, refuse watches, and read the fence's meaning and not its CEL. The cluster tests
//! have those.

mod server;
mod tests;
mod trial;
mod world;
