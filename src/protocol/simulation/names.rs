//! Sets of a unit's objects, by name.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Names(pub u8);

pub const NONE: Names = Names(0);
pub const CLUSTER: Names = Names(1);
/// Stands for all the members that the unit has from the start.
pub const SECRET: Names = Names(2);
pub const MADE_ON_SOURCE: Names = Names(4);
pub const MADE_ON_TARGET: Names = Names(8);
/// No member, but an inventory has it if the unit needs it.
pub const SHARED: Names = Names(16);

const WORDS: [(Names, &str); 5] = [
    (CLUSTER, "the Cluster"),
    (SECRET, "the Secret"),
    (MADE_ON_SOURCE, "the source's new Machine"),
    (MADE_ON_TARGET, "the target's new Machine"),
    (SHARED, "the shared object"),
];

impl Names {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, all: Self) -> bool {
        self.0 & all.0 == all.0
    }

    pub fn only_if(self, holds: bool) -> Self {
        if holds { self } else { NONE }
    }

    /// The Cluster comes first.
    pub fn each(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let lowest = Self(self.0 & self.0.wrapping_neg());
            self = self - lowest;
            (!lowest.is_empty()).then_some(lowest)
        })
    }
}

impl BitOr for Names {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Names {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Names {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words: Vec<_> = WORDS.iter().filter(|(name, _)| self.has(*name)).map(|(_, word)| *word).collect();
        f.write_str(&words.join(", "))
    }
}
