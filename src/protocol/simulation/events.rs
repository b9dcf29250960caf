//! What a history consists of, and how it is told.

use std::fmt;

use super::edits::Edit;
use super::remedies::Remedy;
use super::state::{Command, Exit};
use super::world::{Side, letter};
use super::writes::Write;
use crate::protocol::ending::Ending;
use crate::protocol::shared;
use crate::protocol::unit::Action;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Start(Command),
    Remedy(Remedy),

    PreflightPasses,
    PreflightRefuses,
    Decide(usize, Action),
    Close(Ending),
    DecideShared(shared::Action),
    Write(Write),
    /// The state of the world forbids it.
    Refused(Write),
    Exit(Exit),

    Kill,
    /// The next request never arrives, or a quota or a policy refuses it.
    Error,
    /// The same for a commit, where the run must know that it had no effect before it may undo.
    CommitDenied,
    LostReply(Write),
    /// Of two writes that are sent at once, the source's lands first.
    SourceFirst,
    Outage(Side),
    Edit(Side, Edit),
    /// An edit between a reading and a write that goes by it.
    LateEdit(Side, Edit),
}

/// Whose doing an event is.
#[derive(Clone, Copy, PartialEq)]
pub enum Actor {
    Operator,
    Run,
    Fault,
}

impl Event {
    pub fn actor(self) -> Actor {
        match self {
            Self::Start(_) | Self::Remedy(_) => Actor::Operator,
            Self::PreflightPasses
            | Self::PreflightRefuses
            | Self::Decide(..)
            | Self::Close(_)
            | Self::DecideShared(_)
            | Self::Write(_)
            | Self::Refused(_)
            | Self::Exit(_) => Actor::Run,
            Self::Kill
            | Self::Error
            | Self::CommitDenied
            | Self::LostReply(_)
            | Self::SourceFirst
            | Self::Outage(_)
            | Self::Edit(..)
            | Self::LateEdit(..) => Actor::Fault,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Start(command) => write!(f, "the operator runs {command:?}"),
            Self::Remedy(remedy) => write!(f, "the operator follows the advice: {remedy:?}"),
            Self::PreflightPasses => write!(f, "  preflight passes"),
            Self::PreflightRefuses => write!(f, "  preflight refuses"),
            Self::Decide(unit, action) => write!(f, "  {}: {action:?}", letter(*unit)),
            Self::Close(ending) => write!(f, "  ending: {ending:?}"),
            Self::DecideShared(action) => write!(f, "  shared object: {action:?}"),
            Self::Write(write) => write!(f, "    {write}"),
            Self::Refused(write) => write!(f, "    cannot {write}"),
            Self::Exit(exit) => write!(f, "  exit as {exit:?}"),
            Self::Kill => write!(f, "THE RUN IS KILLED"),
            Self::Error => write!(f, "THE NEXT REQUEST FAILS"),
            Self::CommitDenied => write!(f, "THE COMMIT IS DENIED"),
            Self::LostReply(write) => write!(f, "DONE, BUT THE REPLY IS LOST: {write}"),
            Self::SourceFirst => write!(f, "THE SOURCE'S WRITE LANDS FIRST"),
            Self::Outage(side) => write!(f, "THE {side:?} STOPS ANSWERING"),
            Self::Edit(side, edit) | Self::LateEdit(side, edit) => {
                write!(f, "ON THE {side:?}, SOMEONE {edit}")
            }
        }
    }
}
