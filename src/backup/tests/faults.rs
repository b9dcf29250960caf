//! A disk that fails at a chosen step, and what is left when it does.

use std::cell::Cell;
use std::io;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// One step fails, and cleaning up works.
    FullDisk,
    /// No later step happens either.
    Kill,
}

thread_local! {
    static PLANNED: Cell<Option<(usize, Fault)>> = const { Cell::new(None) };
}

pub fn step() -> io::Result<()> {
    match PLANNED.get() {
        None => return Ok(()),
        Some((0, Fault::Kill)) => {}
        Some((0, Fault::FullDisk)) => PLANNED.set(None),
        Some((left, fault)) => {
            PLANNED.set(Some((left - 1, fault)));
            return Ok(());
        }
    }
    Err(io::ErrorKind::StorageFull.into())
}
