//! Whether Flux or Argo CD would make a Cluster again on either side.
//!
//! A syncer may run only on the side that has all of its Clusters. Anywhere else it would create the missing ones, with
//! new certificate authorities and new servers.

use super::resumption::{Address, Advice, PairRecord, patching};
use super::syncers::{Claim, Claims, Syncer, Tool};
use super::{Check, Finding};
use crate::model::capi::CLUSTER;
use crate::model::content::some_of;
use crate::model::{Key, Object, Side};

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

#[cfg(test)]
pub(super) mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::check::syncers::claims;
    use crate::check::syncers::tests::syncer;
    use crate::model::samples::object;

    pub fn synced(kind: &str) -> Object {
        object(kind, "a").labelled("kustomize.toolkit.fluxcd.io/name", "site")
    }

    pub fn having(syncers: &[&Syncer]) -> Installed {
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
}
