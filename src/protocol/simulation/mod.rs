//! An exhaustive search of what the decision tables can do to two management clusters.
//!
//! The tables and the steps are the real ones. Around them, [`driver`], [`evidence`] and [`actions`] do what
//! `execute` must do, to a [`world`] of two Clusters and a shared object. Between any two writes a
//! run can be killed, meet an error, lose a reply or lose a side, and someone can make one of the
//! [`edits`]. Any command can come next. No step of ours may break one of the [`promises`], and from
//! every state some commands and [`remedies`] must lead to an end. A failure prints its history.
//!
//! # Bounds
//!
//! A history has any number of kills, errors, outages and commands. Its hand edits are bounded,
//! since each one multiplies the states by 15 to 40:
//!
//! | Search | Edits |
//! |---|---|
//! | A move of two Clusters, both struck at every write | 0 |
//! | A move of two Clusters, the second struck only as its turn starts | 1 |
//! | A move of one Cluster, and a restore or a drill of two | 1 |
//! | A restore of one Cluster, a backup of two, and a move of one with chosen kinds of edit | 2 |
//!
//! `CAPI_MOVE_MODEL_EDITS=N` raises each lower bound to N, and strikes the second Cluster at every
//! write. Use one test thread. With 1 the largest search has 12 million states, and with 2 a move
//! of two Clusters needs more memory than most machines have, so pick the other tests by name.
//!
//! # Left out
//!
//! - Edits to the second Cluster's objects, other than with the whole namespace.
//! - Two runs at once, which the lock prevents. Units take turns, and do not interleave.
//! - Controllers, finalizers and the fence, and the content of an object beyond "changed".
//! - Faults and edits after a waiver, and Clusters that are created during the move.

mod actions;
mod driver;
mod edits;
mod events;
mod evidence;
mod fingerprint;
mod mutants;
mod names;
mod promises;
mod remedies;
mod scenario;
mod search;
mod state;
mod steps;
mod tests;
mod world;
mod writes;
