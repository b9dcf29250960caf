//! One function for each action of a unit's decision table. Each leaves the job with a reading
//! that the next decision can go by.
//!
//! A write to a journal is never cancelled: the next compare-and-swap needs its result.

pub mod backup;
pub mod copy;
pub mod pause;
pub mod release;
pub mod restore;
pub mod undo;
