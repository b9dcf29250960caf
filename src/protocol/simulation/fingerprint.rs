//! The 64 bits by which the search tells states apart. Among ten million states, two collide
//! once in 400,000 searches. A derived `Hash` would take most of the time in an unoptimised build.

use std::hash::{Hash, Hasher};

use super::state::{Run, State, Task};
use super::world::{Both, Journal, Objects, Site, Truth, World};
use crate::protocol::Waivers;

/// Every struct is taken apart here, so that a new field cannot be forgotten.
pub fn of(state: &State) -> u64 {
    // A state that needs no disturbance is found first, and stands for the disturbed one too.
    let State { world: World { sites, truth: [a, b] }, run, waivers, is_undisturbed: _ } = state;
    let Waivers { whole_copy, last_copy, being_deleted, namesake, two_managers } = *waivers;
    let waivers = [whole_copy, last_copy, being_deleted, namesake, two_managers];
    let waivers = waivers.into_iter().fold(0, |bits, is_given| bits << 1 | is_given as u64);
    let mut mixer = Mixer::default();
    mixer.write_u64(site(&sites.source));
    mixer.write_u64(site(&sites.target));
    mixer.write_u64(truth(a) << 32 | truth(b) << 16 | waivers);
    if let Some(run) = run {
        mix_run(&mut mixer, run);
    }
    mixer.0
}

fn mix_run(mixer: &mut Mixer, run: &Run) {
    let Run {
        goal,
        links: Both { source, target },
        journals,
        task,
        waiting,
        is_stuck,
        outcome,
        progress,
        has_failed,
        ref pending,
        then,
        is_overtaken,
    } = *run;
    let task = match task {
        Task::Preflight => 0,
        Task::Open => 1,
        Task::Close => 2,
        Task::Unit(unit) => 3 | (unit as u64) << 4,
        Task::Shared(ending, exit) => 4 | (ending as u64) << 4 | (exit as u64) << 8,
        Task::Exit(exit) => 5 | (exit as u64) << 4,
    };
    let units =
        (waiting[0] as u64) << 3 | (waiting[1] as u64) << 2 | (is_stuck[0] as u64) << 1 | is_stuck[1] as u64;
    let turn = (progress as u64) << 8 | (then as u64) << 4 | (has_failed as u64) << 1 | is_overtaken as u64;
    let whole = (goal as u64) << 12 | (outcome as u64) << 8 | (source as u64) << 4 | target as u64;
    mixer.write_u64(whole << 48 | turn << 32 | units << 16 | task);
    mixer.write_u64(journal(&journals.source) << 32 | journal(&journals.target));
    if !pending.is_empty() {
        pending.hash(mixer);
    }
}

/// 56 bits.
fn site(site: &Site) -> u64 {
    let Site { namespace, journal: ref entries, units: [ref a, ref b], shared, has_other_user } = *site;
    let rest = (namespace as u64) << 4 | (shared as u64) << 1 | has_other_user as u64;
    rest << 50 | journal(entries) << 30 | objects(a) << 15 | objects(b)
}

/// 20 bits.
fn journal(journal: &Journal) -> u64 {
    let Journal { header, had_commit, records: [a, b] } = *journal;
    let header = if let Some(phase) = header { phase as u64 + 1 } else { 0 };
    let stages = (a.stage as u64) << 3 | b.stage as u64;
    header << 17
        | (had_commit as u64) << 16
        | stages << 10
        | (a.inventory.0 as u64) << 5
        | b.inventory.0 as u64
}

/// 15 bits.
fn objects(objects: &Objects) -> u64 {
    let Objects { cluster, members, marked, has_pause_mark, has_run } = *objects;
    let flags = (has_pause_mark as u64) << 1 | has_run as u64;
    (cluster as u64) << 12 | (members.0 as u64) << 7 | (marked.0 as u64) << 2 | flags
}

/// 11 bits.
fn truth(truth: &Truth) -> u64 {
    let Truth { wanted, changed, is_still } = *truth;
    (wanted.0 as u64) << 6 | (changed.0 as u64) << 1 | is_still as u64
}

#[derive(Default)]
pub struct Mixer(u64);

impl Hasher for Mixer {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.write_u8(byte);
        }
    }

    /// The finaliser of SplitMix64.
    fn write_u64(&mut self, word: u64) {
        let mixed = (self.0 ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        self.0 = mixed ^ mixed >> 31;
    }

    fn write_u8(&mut self, byte: u8) {
        self.write_u64(byte as u64);
    }

    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }
}
