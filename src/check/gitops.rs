//! Whether Flux or Argo CD would make a Cluster again on either side, and what becomes of them after a move.
//!
//! A syncer may run only on the side that has all of its Clusters. Anywhere else it would create the missing ones, with
//! new certificate authorities and new servers.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::syncers::{Claim, Claims, Syncer, Tool};
use super::{Check, Finding};
use crate::model::capi::CLUSTER;
use crate::model::content::{quoted, some_of};
use crate::model::{Key, Kind, Object, Side};

const HIDDEN: &str = "this user may not list its kind there";

/// What a side has of Flux and Argo CD.
#[derive(Clone, Default)]
pub struct Installed {
    pub syncers: Vec<Syncer>,
    pub application_sets: Vec<Object>,
    /// The tools whose objects RBAC hides.
    pub hidden: Vec<Tool>,
}

/// What applies some of a plan's objects, on both sides.
pub struct Pair<'a> {
    pub claim: &'a Claim,
    objects: &'a [&'a Key],
    pub on_source: Vec<&'a Syncer>,
    pub on_target: Vec<&'a Syncer>,
}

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

pub fn pairs<'a>(claims: &'a Claims, source: &'a Installed, target: &'a Installed) -> Vec<Pair<'a>> {
    let mut pairs = Vec::new();
    for (claim, objects) in claims {
        let applies = |syncer: &&Syncer| {
            claim.means(syncer) || objects.iter().any(|key| key.is(CLUSTER) && syncer.lists(key))
        };
        let on_source: Vec<_> = source.syncers.iter().filter(applies).collect();
        let is_counterpart =
            |syncer: &&Syncer| applies(syncer) || on_source.iter().any(|own| own.has_folder_of(syncer));
        let on_target: Vec<_> = target.syncers.iter().filter(is_counterpart).collect();
        if claim.certain || !on_source.is_empty() || !on_target.is_empty() {
            pairs.push(Pair { claim, objects, on_source, on_target });
        }
    }
    pairs
}

impl<'a> Pair<'a> {
    /// One that applies only classes or credentials may well run on both sides.
    fn applies_clusters(&self) -> bool {
        self.objects.iter().any(|key| key.is(CLUSTER))
    }

    /// Those that must not be live during a move.
    pub fn in_the_way(&self) -> Vec<(Side, &'a Syncer)> {
        let mut all: Vec<_> = self.on_source.iter().map(|syncer| (Side::Source, *syncer)).collect();
        if self.applies_clusters() {
            all.extend(self.on_target.iter().map(|syncer| (Side::Target, *syncer)));
        }
        all
    }

    /// `None` if neither side has anything to suspend or to resume.
    pub fn record(&self) -> Option<PairRecord> {
        if self.in_the_way().is_empty() {
            return None;
        }
        let addresses = |syncers: &[&Syncer]| {
            let address = |it: &&Syncer| Address {
                tool: it.tool,
                kind: (*it.object.kind).clone(),
                key: it.object.key.clone(),
            };
            syncers.iter().map(address).collect()
        };
        Some(PairRecord {
            claim: self.claim.clone(),
            applies_clusters: self.applies_clusters(),
            on_source: addresses(&self.on_source),
            on_target: addresses(&self.on_target),
        })
    }

    /// The move itself will suspend those on the sides that are `handed_over`.
    pub fn of_move(&self, [source, target]: [&Installed; 2], handed_over: &[Side]) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.hidden_on(target));
        // A syncer on the target may be the one that applies to the source.
        if self.on_source.is_empty() && !self.on_target.iter().any(|syncer| syncer.is_remote()) {
            let why = if source.hidden.contains(&self.claim.tool) {
                HIDDEN
            } else {
                "that has no such object, so it may run on another cluster"
            };
            findings.push(self.out_of_sight(Side::Source, why));
        }
        for (side, syncer) in self.in_the_way().into_iter().filter(|(_, syncer)| syncer.is_live()) {
            let sets = if side == Side::Source { &source.application_sets } else { &target.application_sets };
            let mut finding = live(side, syncer, &some_of(self.objects));
            if let Some(set) = syncer.resuming_set(sets) {
                finding.remedy = format!(
                    "{set} would lift a suspension. Add argocd.argoproj.io/skip-reconcile to its \
                     spec.preservedFields.annotations, where that is kept, and run this again"
                );
            } else if syncer.tool == Tool::Application && syncer.is_busy() {
                finding.remedy = "wait until its sync has ended, and run this again".into();
            } else if handed_over.contains(&side) {
                continue;
            } else if !syncer.is_suspended() && handed_over.is_empty() {
                finding.remedy += ". Or add --hand-over-gitops, which suspends it on both sides and resumes it on the target";
            }
            findings.push(finding);
        }
        findings
    }

    pub fn of_target(&self, target: &Installed) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.hidden_on(target));
        for (side, syncer) in self.in_the_way() {
            if side == Side::Target && syncer.is_live() {
                findings.push(live(side, syncer, &some_of(self.objects)));
            }
        }
        findings
    }

    /// The source is gone, and a target is meant to get Flux or Argo CD only afterwards.
    pub fn of_restore(&self, target: &Installed) -> Vec<Finding> {
        let (claim, objects) = (self.claim, some_of(self.objects));
        let mut findings = self.of_target(target);
        if findings.is_empty() && self.applies_clusters() {
            findings.push(Check::Gitops.warning(
                format!("{claim} applied {objects}, and is not in the backup"),
                "let it sync to the target only once every Cluster that it applies has been restored and runs there, \
                 or it would create the others anew. If it runs on a third cluster, keep it suspended until then",
            ));
        }
        findings
    }

    /// The commands that suspend what is live.
    pub fn suspensions(&self) -> Vec<Advice> {
        let mut advice = Vec::new();
        for (side, syncer) in self.in_the_way() {
            if syncer.is_live() && !syncer.is_suspended() && !syncer.is_busy() {
                let purpose = format!("To suspend {} on the {side}", syncer.object.key);
                advice.push(patching(purpose, side, syncer, &syncer.plain_suspension()));
            }
        }
        advice
    }

    fn hidden_on(&self, target: &Installed) -> Option<Finding> {
        let is_hidden = self.applies_clusters() && target.hidden.contains(&self.claim.tool);
        if is_hidden { Some(self.out_of_sight(Side::Target, HIDDEN)) } else { None }
    }

    fn out_of_sight(&self, side: Side, why: &str) -> Finding {
        let (claim, objects) = (self.claim, some_of(self.objects));
        let message = format!("cannot tell whether {claim} applies {objects} to the {side}: {why}");
        if !self.applies_clusters() {
            return Check::Gitops.warning(message, "suspend it wherever it runs");
        }
        let remedy = "suspend it wherever it runs, or it creates the Cluster again; then skip this check to say so. \
                      Resume it only once it points at the target, and all of its Clusters are there";
        let clusters = self.objects.iter().copied().filter(|key| key.is(CLUSTER));
        Check::OtherWriter.error(message, remedy).concerning(clusters)
    }
}

/// `objects` are what it applies, in words.
pub fn live(side: Side, syncer: &Syncer, objects: &str) -> Finding {
    let Key { namespace, name, .. } = &syncer.object.key;
    let remedy = match syncer.tool {
        _ if syncer.is_suspended() => "wait until the sync that it has begun has ended".into(),
        Tool::Kustomization => {
            format!("run `flux suspend kustomization {name} -n {namespace}` on the {side}")
        }
        Tool::HelmRelease => format!("run `flux suspend helmrelease {name} -n {namespace}` on the {side}"),
        Tool::Application => format!("annotate it with argocd.argoproj.io/skip-reconcile=true on the {side}"),
    };
    let message = match side {
        Side::Target => format!(
            "is live on the target. By its name, its folder or its status it applies {objects}, and would create that there as new, with new keys and servers"
        ),
        _ => format!("syncs {objects} on the source, and would lift the pause or create them again"),
    };
    Check::Gitops.error(message, remedy).about(&syncer.object.key)
}

/// For a backup, which holds what was applied and not what applied it.
pub fn not_in_backup(claims: &Claims) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (claim, objects) in claims.iter().filter(|(claim, _)| claim.certain) {
        let message = format!("the backup does not hold {claim}, which applies {}", some_of(objects));
        findings.push(
            Check::Gitops.warning(
                message,
                "keep it in Git, and set it up only after a restore, as docs/gitops.md says",
            ),
        );
    }
    findings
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
fn patching(purpose: String, side: Side, syncer: &Syncer, patch: &Value) -> Advice {
    let patch = quoted(&patch.to_string());
    let arguments = format!("patch {} --field-manager by-hand --type merge -p {patch}", address(syncer));
    Advice { purpose, side, arguments }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::check::syncers::claims;
    use crate::check::syncers::tests::syncer;
    use crate::model::samples::object;

    fn synced(kind: &str) -> Object {
        object(kind, "a").labelled("kustomize.toolkit.fluxcd.io/name", "site")
    }

    fn having(syncers: &[&Syncer]) -> Installed {
        Installed { syncers: syncers.iter().copied().cloned().collect(), ..Installed::default() }
    }

    fn of_move(object: &Object, source: &Installed, target: &Installed, hands_over: bool) -> Vec<Finding> {
        let claims = claims([object].into_iter());
        pairs(&claims, source, target)
            .iter()
            .flat_map(|pair| {
                pair.of_move([source, target], if hands_over { &[Side::Source, Side::Target] } else { &[] })
            })
            .collect()
    }

    #[test]
    fn a_live_syncer_on_either_side_refuses_unless_it_is_handed_over() {
        let live = syncer(Tool::Kustomization).patched(json!({"spec": {"path": "./fleet"}}));
        let suspended = having(&[&live.patched(live.plain_suspension())]);
        let renamed = live.patched(json!({"metadata": {"name": "other"}}));
        let unrelated = renamed.patched(json!({"spec": {"path": "./apps"}}));
        let id = "fleet_a_cluster.x-k8s.io_Cluster";
        let listing = unrelated.patched(json!({"status": {"inventory": {"entries": [{"id": id}]}}}));
        let (cluster, none) = (synced("Cluster"), having(&[]));
        assert_findings(of_move(&cluster, &having(&[&live]), &none, false), &["error gitops: on the source"]);
        for counterpart in [&live, &renamed, &listing] {
            let target = having(&[counterpart]);
            assert_findings(
                of_move(&cluster, &suspended, &target, false),
                &["error gitops: live on the target"],
            );
            assert_findings(of_move(&cluster, &having(&[&live]), &target, true), &[]);
            assert_findings(of_move(&synced("ClusterClass"), &suspended, &target, false), &[]);
        }
        assert_findings(of_move(&cluster, &suspended, &having(&[&unrelated]), false), &[]);
    }

    #[test]
    fn what_cannot_be_seen_takes_the_operators_word() {
        let (none, hidden) = (having(&[]), Installed { hidden: Tool::ALL.into(), ..Installed::default() });
        let live = syncer(Tool::Kustomization);
        let suspended = live.patched(live.plain_suspension());
        let hub = having(&[&suspended.patched(json!({"spec": {"kubeConfig": {"secretRef": {}}}}))]);
        assert_findings(
            of_move(&synced("Cluster"), &none, &none, true),
            &["error other-writer: to the source"],
        );
        assert_findings(
            of_move(&synced("Cluster"), &having(&[&suspended]), &hidden, true),
            &["error other-writer: to the target"],
        );
        assert_findings(of_move(&synced("Cluster"), &none, &hub, false), &[]);
        assert_findings(of_move(&synced("Secret"), &none, &none, false), &["warning gitops: cannot tell"]);
        let maybe_helm = object("Cluster", "a").labelled("app.kubernetes.io/instance", "site");
        assert_findings(of_move(&maybe_helm, &none, &none, false), &[]);
        let argo = having(&[&syncer(Tool::Application)]);
        assert_findings(of_move(&maybe_helm, &argo, &none, false), &["error gitops: on the source"]);
    }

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
