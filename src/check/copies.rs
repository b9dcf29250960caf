//! Is this copy as good as the one before? Every writer of backups asks [`judge`], and a prune asks [`loss`].
//! Both go by labels, so a writer that cannot decrypt gets the same answer.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::wholeness::{self, Lack};
use super::{Check, Skips};
use crate::model::capi::CLUSTER;
use crate::model::saved::{Cause, Flaw};
use crate::model::saved::{Gap, Holds, Label, Origin, Reach, disguise};
use crate::model::{Key, Object};

const BYSTANDER: &str = "it is saved together with a Cluster that is not whole, since they share a pool";

/// A unit, or the shared objects of one namespace, as the source has them now.
#[derive(Clone)]
pub struct Found {
    pub label: Label,
    namespace: String,
    /// Each of its Clusters, or else its shared objects.
    reaches: Vec<Reach>,
    /// Those of its Clusters that are not being deleted.
    staying: Vec<Reach>,
    flaw: Option<Flaw>,
    is_paused: bool,
}

#[derive(Default)]
pub struct Judgement<'a> {
    /// Those that are to have an earlier copy in their place say so.
    pub gaps: Vec<Gap>,
    /// The IDs of what was found and is to give way to its earlier copy.
    pub worse: HashSet<String>,
    /// The earlier copies that have to be kept for the gaps, with what they share.
    pub stand_ins: HashSet<&'a Label>,
    /// Some earlier Cluster is no longer on the source, which may or may not be meant.
    pub has_lost_clusters: bool,
    /// None is, and so this is not to become the backup that a restore takes.
    pub is_emptied: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Essential,
    Needed,
    WhilePaused,
}

impl Found {
    /// `members` are in the order of their keys. `lacks` may be those of other units too.
    pub fn unit(source: &str, members: &[Object], lacks: &[Lack], is_paused: bool) -> Self {
        let clusters: Vec<_> = members.iter().filter(|member| member.is(CLUSTER)).collect();
        let reach =
            |cluster: &&Object| Reach::Cluster { name: cluster.key.name.clone(), uid: cluster.uid().into() };
        let flaw = wholeness::in_transit(members, is_paused);
        let found = Self {
            label: Label { leaving: flaw.is_some(), ..Label::of_unit(source, members) },
            namespace: clusters.first().map(|first| first.key.namespace.clone()).unwrap_or_default(),
            reaches: clusters.iter().map(reach).collect(),
            staying: clusters.iter().filter(|cluster| !cluster.is_terminating()).map(reach).collect(),
            flaw,
            is_paused,
        };
        found.lacking(source, lacks.iter().filter(|lack| lack.bears_on(members)))
    }

    /// `objects` are the keys and UIDs of all that are shared in `namespace`, in the order of their keys.
    pub fn shared(source: &str, namespace: &str, objects: &[(&Key, &str)], lacks: &[Lack]) -> Self {
        let label = Label::of_shared(source, namespace, &Vec::from_iter(objects.iter().map(|&(_, uid)| uid)));
        let found = Self {
            label,
            namespace: namespace.into(),
            reaches: vec![Reach::SharedObjects],
            staying: Vec::new(),
            flaw: None,
            is_paused: false,
        };
        found.lacking(
            source,
            lacks.iter().filter(|lack| objects.iter().any(|(key, _)| lack.users.contains(key))),
        )
    }

    fn lacking<'a>(mut self, source: &str, lacks: impl Iterator<Item = &'a Lack>) -> Self {
        for lack in lacks {
            self.label.lacks.insert(disguise(source, &lack.key.to_string()));
            self.flaw.get_or_insert_with(|| lack.flaw());
        }
        self.label.flawed = self.flaw.is_some();
        self
    }

    pub fn is_being_deleted(&self) -> bool {
        self.label.is_unit() && self.staying.is_empty()
    }

    fn is_accepted(&self, skips: &Skips) -> bool {
        self.reaches.iter().any(|reach| match reach {
            Reach::Cluster { name, .. } => {
                skips.has(Check::WholeCopy, &Key::new(CLUSTER, &self.namespace, name))
            }
            Reach::Namespace | Reach::SharedObjects => skips.has_whole(Check::WholeCopy),
        })
    }

    /// What is wrong with it, and whether its `earlier` copies are better.
    fn against(&self, earlier: &[&Label], skips: &Skips) -> (Option<Flaw>, bool) {
        let flaw = self.flaw.clone();
        if self.is_accepted(skips) && flaw.as_ref().is_none_or(|flaw| flaw.cause != Cause::Move) {
            return (flaw, false);
        }
        let loss = earlier.iter().find_map(|earlier| loss(earlier, &self.label, self.is_paused));
        if self.label.leaving {
            return (flaw, loss.is_some() || earlier.iter().any(|earlier| !earlier.leaving));
        }
        let reason = match loss {
            None => return (flaw, false),
            Some(Loss::Needed) => return (flaw, true),
            Some(Loss::Essential) => {
                "it has lost a certificate authority or has other keys in one, or it has lost all of its \
                 control-plane Machines"
            }
            Some(Loss::WhilePaused) => "it has lost objects while it is paused",
        };
        (Some(Cause::Other.since(reason)), true)
    }

    fn gaps(&self, flaw: &Flaw, holds: Holds) -> Vec<Gap> {
        let gap = |reach: &Reach| {
            let is_bystander = flaw.cause == Cause::Deletion && self.staying.contains(reach);
            let flaw = if is_bystander { Cause::Other.since(BYSTANDER) } else { flaw.clone() };
            Gap { holds, ..Gap::new(&self.namespace, reach.clone(), flaw) }
        };
        self.reaches.iter().map(gap).collect()
    }
}

/// What `now` has lost of `earlier`, which is an earlier copy of at least one of its Clusters.
pub fn loss(earlier: &Label, now: &Label, is_paused: bool) -> Option<Loss> {
    // A follower has each Cluster in a part of its own, and a backup has those that share a pool in one.
    let is_comparable = earlier.clusters == now.clusters;
    let has_shrunk = |(id, before): (&String, &BTreeSet<String>)| {
        now.essentials.get(id).is_some_and(|now| !before.is_subset(now))
    };
    // Up to 0.1.1 a label says that something was lacking, and not what.
    let is_known = !earlier.flawed || !earlier.has_only_counts();
    if earlier.essentials.iter().any(has_shrunk) || (is_comparable && now.vitals < earlier.vitals) {
        Some(Loss::Essential)
    } else if is_known && !now.lacks.is_subset(&earlier.lacks) {
        Some(Loss::Needed)
    } else if is_paused && is_comparable && now.objects < earlier.objects {
        Some(Loss::WhilePaused)
    } else {
        None
    }
}

/// `earlier` are the labels of the backup before. The gaps of `origin` are the namespaces that could not be read.
pub fn judge<'a>(earlier: &[&'a Label], found: &[&Found], origin: &Origin, skips: &Skips) -> Judgement<'a> {
    let mut by_cluster: HashMap<&String, Vec<&Label>> = HashMap::new();
    for &label in earlier {
        for id in label.cluster_ids() {
            by_cluster.entry(id).or_default().push(label);
        }
    }
    let in_namespace =
        |digest: &str| Vec::from_iter(earlier.iter().copied().filter(|label| label.namespace == digest));

    let copies_of = |found: &Found| -> Vec<&Label> {
        found.label.cluster_ids().filter_map(|id| by_cluster.get(id)).flatten().copied().collect()
    };

    let mut judgement = Judgement::default();
    for gap in &origin.gaps {
        let before = in_namespace(&disguise(&origin.source, &gap.namespace));
        let holds = if before.is_empty() { Holds::Nothing } else { Holds::EarlierCopy };
        judgement.gaps.push(Gap { holds, ..gap.clone() });
        judgement.stand_ins.extend(before);
    }
    for found in found {
        let before: Vec<_> = if found.label.is_unit() {
            copies_of(found)
        } else if found.flaw.is_some() {
            in_namespace(&found.label.namespace)
                .into_iter()
                .filter(|label| !label.is_unit() && label.objects > 0)
                .collect()
        } else {
            continue;
        };
        let (Some(flaw), is_worse) = found.against(&before, skips) else { continue };
        let holds = if is_worse { Holds::EarlierCopy } else { Holds::WhatWasThere };
        judgement.gaps.extend(found.gaps(&flaw, holds));
        if is_worse {
            // Other Clusters may need a new shared object, so the earlier ones then go beside it.
            let is_replaced = found.label.is_unit() || before.iter().any(|label| label.id == found.label.id);
            if is_replaced {
                judgement.worse.insert(found.label.id.clone());
            }
            judgement.stand_ins.extend(before);
        }
    }
    // An earlier copy of several Clusters stands in for all of them, or a restore would mix two backups.
    while let Some(found) = found.iter().find(|found| {
        !judgement.worse.contains(&found.label.id)
            && copies_of(found).iter().any(|copy| judgement.stand_ins.contains(copy))
    }) {
        judgement.gaps.extend(found.gaps(&Cause::Other.since(BYSTANDER), Holds::EarlierCopy));
        judgement.worse.insert(found.label.id.clone());
        judgement.stand_ins.extend(copies_of(found));
    }
    add_shared(&mut judgement.stand_ins, earlier);

    let labels = found.iter().map(|found| &found.label).chain(judgement.stand_ins.iter().copied());
    let remaining: HashSet<_> = labels.flat_map(Label::cluster_ids).collect();
    judgement.has_lost_clusters = by_cluster.keys().any(|id| !remaining.contains(id));
    judgement.is_emptied = judgement.has_lost_clusters && remaining.is_empty();
    judgement
}

/// What they share may go before they do: in their namespace, in one that they use, or in one with no Cluster.
fn add_shared<'a>(stand_ins: &mut HashSet<&'a Label>, earlier: &[&'a Label]) {
    if stand_ins.is_empty() {
        return;
    }
    let inhabited: HashSet<_> =
        earlier.iter().filter(|label| label.is_unit()).map(|label| &label.namespace).collect();
    let used: HashSet<_> =
        stand_ins.iter().flat_map(|&label| label.uses.iter().chain([&label.namespace])).collect();
    let is_needed = |label: &&Label| used.contains(&label.namespace) || !inhabited.contains(&label.namespace);
    stand_ins.extend(earlier.iter().copied().filter(|label| !label.is_unit()).filter(is_needed));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::tests::{origin, unit};

    fn found(units: &[&[Object]]) -> Found {
        Found::unit(&origin().source, &units.concat(), &[], false)
    }

    #[test]
    fn a_copy_of_two_clusters_stands_in_for_both_or_neither() {
        let (a, b) = (unit("a"), unit("b"));
        let earlier = found(&[&a, &b]).label;
        for now in [[found(&[&a]), found(&[&b[1..]])], [found(&[&a[1..]]), found(&[&b])]] {
            let judgement = judge(&[&earlier], &Vec::from_iter(&now), &origin(), &Skips::default());
            assert_eq!((judgement.worse.len(), judgement.gaps.len()), (2, 2));
            assert_eq!(judgement.stand_ins, [&earlier].into());
        }
    }

    #[test]
    fn only_the_cluster_that_is_being_deleted_is_said_to_be() {
        let mut b = unit("b");
        b[2] = b[2].with("/metadata/deletionTimestamp", "2026-01-03T00:00:00Z");
        let judgement = judge(&[], &[&found(&[&unit("a"), &b])], &origin(), &Skips::default());
        let causes: Vec<_> = judgement.gaps.iter().map(|gap| gap.flaw.cause).collect();
        assert_eq!(causes, [Cause::Other, Cause::Deletion]);
    }
}
