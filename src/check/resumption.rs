//! Where a syncer may run once a move has ended, and the commands that are then left for the operator.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::syncers::{Claim, Syncer, Tool};
use crate::model::content::quoted;
use crate::model::{Key, Kind, Object, Side};

/// A pair as the journal has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PairRecord {
    pub claim: Claim,
    pub applies_clusters: bool,
    pub on_source: Vec<Address>,
    pub on_target: Vec<Address>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub tool: Tool,
    pub kind: Kind,
    pub key: Key,
}

/// A kubectl command for the operator.
#[derive(Clone)]
pub struct Advice {
    pub purpose: String,
    pub side: Side,
    pub arguments: String,
}

/// Which side has the Clusters that a syncer applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Whereabouts {
    Source,
    Target,
    /// Or a side could not be read.
    Both,
}

impl PairRecord {
    /// A rerun sees only what is left on the source, and so may find less.
    pub fn absorb(&mut self, other: Self) {
        self.applies_clusters |= other.applies_clusters;
        for (own, more) in [(&mut self.on_source, other.on_source), (&mut self.on_target, other.on_target)] {
            own.retain(|address| more.iter().all(|again| again.key != address.key));
            own.extend(more);
        }
    }

    /// `clusters` are all that each side has, if it is seen. `has_moved` decides for a scope with no Cluster.
    pub fn whereabouts(
        &self,
        clusters: [Option<&[Object]>; 2],
        syncers: &[(Side, Syncer)],
        namespace: &str,
        has_moved: bool,
    ) -> Whereabouts {
        let [Some(source), Some(target)] = clusters else { return Whereabouts::Both };
        let has_own = source.iter().chain(target).any(|cluster| self.claim.is_on(cluster));
        // One that applies only parts of Clusters goes with those of the namespace.
        let is_claimed = |cluster: &Object| {
            if has_own { self.claim.is_on(cluster) } else { cluster.key.namespace == namespace }
        };
        let on = |side| syncers.iter().filter(move |(its, _)| *its == side).map(|(_, syncer)| syncer);
        // The target's may apply more than the source's does.
        let is_missed =
            |cluster: &Object| is_claimed(cluster) || on(Side::Target).any(|it| it.lists(&cluster.key));
        // The target may have Clusters of its own, under a syncer that only has the same name.
        let is_foreign = |cluster: &Object| {
            has_own
                && on(Side::Source).next().is_some()
                && on(Side::Source).all(|it| it.has_list() && !it.lists(&cluster.key))
        };
        let has_arrived = |cluster: &Object| is_claimed(cluster) && !is_foreign(cluster);
        match (source.iter().any(is_missed), target.iter().any(has_arrived)) {
            (true, true) => Whereabouts::Both,
            (false, true) => Whereabouts::Target,
            (false, false) if has_moved => Whereabouts::Target,
            (true | false, false) => Whereabouts::Source,
        }
    }

    /// The side that a syncer applies to. One on the target that applies to another cluster may point at the source.
    pub fn served_by(&self, side: Side, syncer: &Syncer) -> Option<Side> {
        match side {
            Side::Target if syncer.is_remote() && self.on_source.is_empty() => Some(Side::Source),
            Side::Target if syncer.is_remote() => None,
            side => Some(side),
        }
    }

    /// What is left for the operator at the end of a run. `syncers` are as they are then, on the sides that are `seen`.
    /// `renamed` is the namespace on the target, if that is another.
    pub fn advice(
        &self,
        whereabouts: Whereabouts,
        syncers: &[(Side, Syncer)],
        seen: &[Side],
        renamed: Option<&str>,
    ) -> Vec<Advice> {
        let home = match whereabouts {
            Whereabouts::Source => Side::Source,
            Whereabouts::Target => Side::Target,
            Whereabouts::Both => return self.while_parted(syncers, seen),
        };
        let mut advice = Vec::new();
        for (side, syncer) in syncers {
            let (side, key, served) = (*side, &syncer.object.key, self.served_by(*side, syncer));
            let resuming = |purpose| syncer.resumption().map(|patch| patching(purpose, side, syncer, &patch));
            advice.extend(if home == Side::Source && served == Some(home) {
                resuming(format!("Only if you give up the move, to resume {key} on the {side}"))
            } else if home == Side::Target && side == home {
                resuming(match renamed {
                    Some(name) => format!("Only once Git names the namespace {name}, to resume {key} on the target"),
                    None if served != Some(home) => format!("Only once {key} applies to the target, to resume it"),
                    None => format!("To resume {key} on the target, and only there"),
                })
            } else if side == Side::Source && let Some(patch) = syncer.retirement() {
                let purpose = format!("To keep {key} on the source from ever creating its objects again");
                Some(patching(purpose, side, syncer, &patch))
            } else if syncer.is_suspended() {
                let purpose = format!(
                    "Never resume {key} on the {side} while it applies Clusters that are on the {home}, and do not delete it \
                     while Git would bring it back. To look at it"
                );
                Some(Advice { purpose, side, arguments: format!("get {} -o yaml", address(syncer)) })
            } else {
                None
            });
        }
        if home == Side::Target && self.on_target.is_empty() {
            let when =
                renamed.map_or("now".into(), |name| format!("only once Git names the namespace {name}"));
            let purpose = format!(
                "The target does not have {}. Set it up there {when}. To see what it would sync",
                self.claim
            );
            advice.push(Advice { purpose, side: home, arguments: "get clusters -A --show-labels".into() });
        }
        advice
    }

    fn while_parted(&self, syncers: &[(Side, Syncer)], seen: &[Side]) -> Vec<Advice> {
        let Some(&side) = seen.first() else { return Vec::new() };
        let purpose = format!(
            "Keep {} suspended on both sides until one side has all of its Clusters. To see those on the {side}",
            self.claim
        );
        let mut advice = vec![Advice { purpose, side, arguments: "get clusters -A".into() }];
        if seen.len() == 1 {
            for (_, syncer) in syncers {
                let purpose =
                    format!("Only once the {side} has them all, to resume {} there", syncer.object.key);
                advice.extend(syncer.resumption().map(|patch| patching(purpose, side, syncer, &patch)));
            }
        }
        advice
    }
}

fn address(syncer: &Syncer) -> String {
    let Key { namespace, name, .. } = &syncer.object.key;
    format!("{} {} -n {}", syncer.tool.resource(), quoted(name), quoted(namespace))
}

/// Flux undoes what kubectl's own field manager has written to an object that it applies.
pub(super) fn patching(purpose: String, side: Side, syncer: &Syncer, patch: &Value) -> Advice {
    let patch = quoted(&patch.to_string());
    let arguments = format!("patch {} --field-manager by-hand --type merge -p {patch}", address(syncer));
    Advice { purpose, side, arguments }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::gitops::pairs;
    use crate::check::gitops::tests::{having, synced};
    use crate::check::syncers::claims;
    use crate::check::syncers::tests::syncer;
    use crate::model::samples::object;

    #[test]
    fn a_command_that_resumes_says_what_has_to_be_true_first() {
        let live = syncer(Tool::Kustomization);
        let suspended = live.patched(live.plain_suspension());
        let hub = suspended.patched(json!({"spec": {"kubeConfig": {"secretRef": {}}}}));
        let first = |syncer: &Syncer, whereabouts, seen: &[Side], renamed| {
            let (cluster, installed) = (synced("Cluster"), having(&[syncer]));
            let record =
                pairs(&claims([&cluster].into_iter()), &having(&[]), &installed)[0].record().unwrap();
            let advice = record.advice(whereabouts, &[(Side::Target, syncer.clone())], seen, renamed);
            advice
                .into_iter()
                .find(|it| it.arguments.starts_with("patch"))
                .map(|it| it.purpose)
                .unwrap_or_default()
        };
        let both = [Side::Source, Side::Target];
        assert!(
            first(&suspended, Whereabouts::Target, &both, Some("new"))
                .starts_with("Only once Git names the namespace new")
        );
        assert!(first(&hub, Whereabouts::Target, &both, None).contains("applies to the target"));
        assert!(first(&hub, Whereabouts::Source, &both, None).starts_with("Only if you give up"));
        assert!(
            first(&suspended, Whereabouts::Both, &both[1..], None)
                .starts_with("Only once the target has them all")
        );
        assert_eq!(first(&suspended, Whereabouts::Both, &both, None), "");
        assert_eq!(first(&suspended, Whereabouts::Source, &both, None), "");
    }

    #[test]
    fn a_syncer_is_at_home_only_where_all_of_its_clusters_are() {
        let (own, other) = ([synced("Cluster")], [object("Cluster", "b")]);
        let claim = Claim::all_on(&own[0]).next().unwrap();
        let record =
            PairRecord { claim, applies_clusters: true, on_source: Vec::new(), on_target: Vec::new() };
        let found = |source, target| record.whereabouts([source, target], &[], "fleet", true);
        assert_eq!(found(Some(&other), Some(&own)), Whereabouts::Target);
        assert_eq!(found(Some(&own), Some(&other)), Whereabouts::Source);
        assert_eq!(found(Some(&own), Some(&own)), Whereabouts::Both);
        assert_eq!(found(Some(&other), Some(&other)), Whereabouts::Both);
        assert_eq!(found(None, Some(&own)), Whereabouts::Both);

        let listing = |side, name: &str| {
            let entries = json!([{"id": format!("fleet_{name}_cluster.x-k8s.io_Cluster")}]);
            [(
                side,
                syncer(Tool::Kustomization).patched(json!({"status": {"inventory": {"entries": entries}}})),
            )]
        };
        let wider =
            record.whereabouts([Some(&other), Some(&own)], &listing(Side::Target, "b"), "fleet", true);
        assert_eq!(wider, Whereabouts::Both);
        let targets_own = [own[0].with("/metadata/name", "theirs")];
        let undone =
            record.whereabouts([Some(&own), Some(&targets_own)], &listing(Side::Source, "a"), "fleet", false);
        assert_eq!(undone, Whereabouts::Source);
    }
}
