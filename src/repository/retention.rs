//! Which generations a prune keeps.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::time::Duration;

use clap::Args;
use k8s_openapi::jiff::Timestamp;

use super::{Generation, Listed};
use crate::check::copies;
use crate::duration::duration;
use crate::model::saved::Label;

#[derive(Args, Clone, Default)]
pub struct Policy {
    /// Keep the last N good generations of each scope
    #[arg(long, value_name = "N")]
    pub keep_last: Option<NonZeroU32>,
    /// Keep the last one of each of the last N hours that have one
    #[arg(long, value_name = "N")]
    pub keep_hourly: Option<NonZeroU32>,
    /// The same for days, in UTC
    #[arg(long, value_name = "N")]
    pub keep_daily: Option<NonZeroU32>,
    /// The same for weeks, from Monday to Sunday
    #[arg(long, value_name = "N")]
    pub keep_weekly: Option<NonZeroU32>,
    /// Keep every generation of this long before the newest, and the last good one before those
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub keep_within: Option<Duration>,
    /// How long to keep the last generation with a Cluster, a certificate authority or a key that later ones lack [default: for ever]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub keep_deleted: Option<Duration>,
}

/// The reasons to keep each generation that has any, by its ID.
pub type Reasons = BTreeMap<String, Vec<&'static str>>;

impl Policy {
    /// Without a count or --keep-within, nothing is pruned.
    pub fn is_set(&self) -> bool {
        self.keep_within.is_some() || self.rules().iter().any(|(count, ..)| count.is_some())
    }

    /// Each with the seconds of its period. 1970 began on a Thursday, which `period` allows for.
    fn rules(&self) -> [(Option<NonZeroU32>, &'static str, Option<i64>); 4] {
        [
            (self.keep_last, "last", None),
            (self.keep_hourly, "hourly", Some(3600)),
            (self.keep_daily, "daily", Some(24 * 3600)),
            (self.keep_weekly, "weekly", Some(7 * 24 * 3600)),
        ]
    }

    /// `scope` are the finished generations of one scope, the oldest first.
    pub fn keep(&self, scope: &[&Listed], now: Timestamp) -> Reasons {
        let mut reasons = Reasons::new();
        let mut keep =
            |generation: &Generation, reason| reasons.entry(generation.id.clone()).or_default().push(reason);
        let newest_first = |is_wanted: fn(&Listed) -> bool| {
            Vec::from_iter(
                scope.iter().rev().filter(|listed| is_wanted(listed)).map(|listed| &*listed.generation),
            )
        };
        let (good, sound) = (
            newest_first(Listed::is_good),
            newest_first(|listed| listed.is_good() && listed.generation.gaps == 0),
        );
        // The others take no sound one's place, and stay for as long as they would have if they were sound.
        let is_other =
            |(other, _): &(&Generation, _)| sound.iter().all(|generation| generation.id != other.id);
        let others = self.by_count(&newest_first(|_| true)).into_iter().filter(is_other);
        for (generation, reason) in others.chain(self.by_count(&sound)) {
            keep(generation, reason);
        }
        for generation in self.by_time(scope, now) {
            keep(generation, "within");
        }
        if let Some(last) = good.first() {
            keep(last, "last good");
        }
        if !good.iter().any(|generation| generation.can_be_read_back()) {
            for generation in &good {
                keep(generation, "until this release has added one");
            }
        }
        for (generation, reason) in self.last_copies(scope, now) {
            keep(generation, reason);
        }
        reasons
    }

    /// The generations that have a better copy of some Cluster than any later good one. A wipe looks like Clusters
    /// that are deleted one after the other, and a lost CA like one that was rotated.
    fn last_copies<'a>(&self, scope: &[&'a Listed], now: Timestamp) -> Vec<(&'a Generation, &'static str)> {
        let mut places: Vec<_> = (0..scope.len()).rev().collect();
        places.sort_by_key(|&place| !scope[place].is_good());
        let (mut best, mut kept) = (HashMap::<&String, Vec<(&Generation, &Label)>>::new(), Vec::new());
        for (rank, place) in places.into_iter().enumerate() {
            let (generation, mut reason) = (&*scope[place].generation, None);
            for label in scope[place].intact_parts().map(|part| &part.label) {
                let is_as_good = |&(its, later): &(&Generation, &Label)| {
                    let is_known =
                        !label.has_only_counts() || later.has_only_counts() || later.content == label.content;
                    its.has_keys_of(generation) && is_known && copies::loss(label, later, false).is_none()
                };
                for id in label.cluster_ids() {
                    let copies = best.entry(id).or_default();
                    if copies.is_empty() {
                        reason = Some("last with a Cluster that has gone");
                    } else if copies.iter().any(is_as_good) {
                        continue;
                    }
                    reason.get_or_insert("last with an earlier authority, object or key");
                    copies.push((generation, label));
                }
            }
            let superseded = scope.get(place + 1).map_or(now, |next| next.generation.time);
            let is_recent = self
                .keep_deleted
                .is_none_or(|term| now.duration_since(superseded).as_secs_f64() < term.as_secs_f64());
            let is_last_good = rank == 0 && scope[place].is_good();
            if let Some(reason) = reason
                && is_recent
                && !is_last_good
            {
                kept.push((generation, reason));
            }
        }
        kept
    }

    /// All that `--at` may choose for a moment within the term. The term ends at the newest generation, so that a
    /// writer that has stopped does not cost the history, or now if that is earlier.
    fn by_time<'a>(&self, scope: &[&'a Listed], now: Timestamp) -> Vec<&'a Generation> {
        let Some((term, newest)) = self.keep_within.zip(scope.last()) else { return Vec::new() };
        let start = newest.generation.time.min(now).checked_sub(term).unwrap_or(Timestamp::MIN);
        let (within, before): (Vec<&Listed>, Vec<&Listed>) =
            scope.iter().copied().partition(|listed| listed.generation.time > start);
        let at_start = before.into_iter().rfind(|listed| listed.is_good());
        within.into_iter().chain(at_start).map(|listed| &*listed.generation).collect()
    }

    /// As restic does: the newest of each period, and the oldest of all while a rule has places to spare.
    fn by_count<'a>(&self, newest_first: &[&'a Generation]) -> Vec<(&'a Generation, &'static str)> {
        let mut kept = Vec::new();
        for (count, reason, seconds) in self.rules() {
            let period = |generation: &Generation| {
                Some((generation.time.as_second() + 3 * 24 * 3600).div_euclid(seconds?))
            };
            let mut firsts = newest_first.to_vec();
            firsts.dedup_by(|older, newer| seconds.is_some() && period(older) == period(newer));
            firsts.extend(newest_first.last());
            firsts.dedup_by_key(|generation| &generation.id);
            let count = count.map_or(0, |count| count.get() as usize);
            kept.extend(firsts.into_iter().take(count).map(|generation| (generation, reason)));
        }
        kept
    }
}
