//! What every step of one namespace's run works with.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result};
use futures::future::join_all;
use k8s_openapi::jiff::Timestamp;
use tokio::sync::{SetOnce, watch};

use super::copy::Copier;
use super::dependents::{self, Removed};
use super::fence::Fence;
use super::{Collected, Saver, Session, Verifier, recollect};
use crate::api::Api;
use crate::check::Finding;
use crate::check::nodes::Allocations;
use crate::discover::{self, Focus, Survey, Viewer};
use crate::journal::Journal;
use crate::model::capi::CLUSTER;
use crate::model::marks::MoveId;
use crate::model::saved::Origin;
use crate::model::{Catalog, Key, Kind, Object, Side, Snapshot};
use crate::plan::{Pins, Plan};
use crate::protocol::ending::Standing;
use crate::protocol::{Header, Phase, Reach, State, UnitRecord, Waivers};
use crate::repository::Claimant;

/// The sides as the survey found them.
#[derive(Clone, Copy)]
pub struct Ends<'a> {
    /// With the kinds that it serves.
    pub source: Reach<(&'a Survey, &'a Catalog)>,
    pub target: Reach<&'a Survey>,
}

pub struct Context<'a> {
    pub session: &'a Session,
    pub namespace: &'a str,
    pub header: Header,
    pub move_id: MoveId,
    pub plan: &'a Plan,
    pub pins: Pins,
    pub source: Reach<Site<'a>>,
    pub target: Reach<Target<'a>>,
    /// A restore of several namespaces. One that fails keeps its journal, by which the next run knows
    /// that the Clusters in the others are its own.
    pub is_one_of_several: bool,
    /// For a restore: why some Clusters are not to be unpaused.
    pub doubts: Vec<(Key, Finding)>,
    pub allocations: Allocations,
    /// For a restore: what its backup says of itself.
    pub origin: Option<&'a Origin>,
    /// For a restore with `--from`.
    pub old_source: Option<Arc<Api>>,
    /// For a restore from a repository.
    pub claimant: Option<&'a Claimant<'a>>,
    /// The copies were a standby's when this run began, so one that is missing is made again.
    pub repairs: bool,
    /// For a restore: when its backup was taken.
    pub backup_time: Option<Timestamp>,
    /// For `--backup-to`.
    pub saver: Option<Arc<Saver>>,
    /// What a backup has read.
    pub collected: Mutex<Collected>,
    /// It is closed whenever no unit of a restore is making copies.
    pub copying: watch::Sender<()>,
    /// Whether the sides have been made ready for the units, once that is known.
    pub prepared: SetOnce<bool>,
}

/// One side, in the namespace of the move.
pub struct Site<'a> {
    pub session: &'a Session,
    pub api: &'a Arc<Api>,
    pub survey: &'a Survey,
    pub journal: &'a Journal,
    pub namespace: String,
    pub viewer: Viewer,
    pub everything: Focus,
    pub fence: Fence<'a>,
    pub removed: Removed,
}

pub struct Target<'a> {
    pub site: Site<'a>,
    pub copier: Copier<'a>,
    pub verifier: Verifier<'a>,
}

impl<'a> Context<'a> {
    /// `records` are those of earlier runs.
    pub fn new(
        session: &'a Session,
        ends: Ends<'a>,
        namespace: &'a str,
        header: Header,
        records: &[UnitRecord],
        plan: &'a Plan,
    ) -> Self {
        let mut pins = recollect::pins(Some(&header), records);
        pins.add(plan);
        let move_id = MoveId::new(&header.source, namespace);
        let source = ends.source.map(|(survey, catalog)| {
            let site = Site::new(session, survey, namespace, catalog.kinds().cloned().collect(), &pins);
            site.removed.note(members(records, State::Committed));
            if header.phase.has_moved() {
                site.removed.note(&pins.shared);
            }
            site
        });
        let target = ends.target.map(|survey| {
            let site = Site::new(session, survey, namespace, header.copied_kinds(&session.table), &pins);
            site.removed.note(members(records, State::Undoing));
            if header.phase == Phase::Undoing {
                site.removed.note(&pins.shared);
            }
            let copier = Copier::new(session, site.api, &move_id, &header, plan);
            if records.iter().any(|record| record.state == State::Committed) {
                copier.note_commit();
            }
            let verifier = Verifier::of_move(session, &site, namespace, &header, &pins);
            Target { site, copier, verifier }
        });
        Self {
            session,
            namespace,
            header,
            move_id,
            plan,
            pins,
            source,
            target,
            is_one_of_several: false,
            doubts: Vec::new(),
            allocations: Allocations::Elsewhere,
            origin: None,
            old_source: None,
            claimant: None,
            repairs: false,
            backup_time: None,
            saver: None,
            collected: Mutex::default(),
            copying: watch::Sender::default(),
            prepared: SetOnce::new(),
        }
    }

    pub fn seen_source(&self) -> Option<&Site<'a>> {
        self.source.as_ref().seen()
    }

    pub fn seen_target(&self) -> Option<&Target<'a>> {
        self.target.as_ref().seen()
    }

    /// For a step that the decision tables give only where the source is seen.
    pub fn source(&self) -> Result<&Site<'a>> {
        self.seen_source().context("this step needs the source: give --from")
    }

    pub fn target(&self) -> Result<&Target<'a>> {
        self.seen_target().context("this step needs the target: give --to")
    }

    pub fn site(&self, side: Side) -> Result<&Site<'a>> {
        if side == Side::Source { self.source() } else { Ok(&self.target()?.site) }
    }

    /// The source first.
    pub fn sites(&self) -> impl Iterator<Item = &Site<'a>> {
        self.seen_source().into_iter().chain(self.seen_target().map(|target| &target.site))
    }

    pub fn journals(&self) -> impl Iterator<Item = &'a Journal> {
        self.sites().map(|site| site.journal)
    }

    /// Waits for the requests that were given up on, so that none lands after what follows.
    pub async fn drain(&self) {
        join_all(self.sites().map(|site| site.api.client.drain())).await;
    }

    pub fn conclude(&self, standing: Standing) {
        self.session.ledger.conclude(self.namespace, standing);
    }

    /// The journal whose record decides: the source's, or else the target's.
    pub fn deciding_journal(&self) -> Result<&Journal> {
        Ok(self.sites().next().context("neither side answers")?.journal)
    }

    /// The Cluster that a unit is named after.
    pub fn key_of(&self, unit: &str) -> Key {
        Key::new(CLUSTER, self.namespace, unit)
    }

    pub fn waivers(&self, unit: &str) -> Waivers {
        self.session.waivers(&self.key_of(unit))
    }
}

/// What the units in this state consist of.
fn members(records: &[UnitRecord], state: State) -> impl Iterator<Item = &Key> {
    let inventories =
        records.iter().filter(move |record| record.state == state).flat_map(|record| &record.inventory);
    inventories.flat_map(|inventory| inventory.members())
}

impl<'a> Site<'a> {
    fn new(
        session: &'a Session,
        survey: &'a Survey,
        namespace: &str,
        kinds: BTreeSet<Arc<Kind>>,
        pins: &Pins,
    ) -> Self {
        survey.api.keep_native(&pins.shared);
        let clusters = pins.units.keys().chain(&pins.bystanders).cloned().collect();
        Self {
            session,
            removed: Removed::default(),
            api: &survey.api,
            survey,
            journal: &survey.journal,
            namespace: namespace.into(),
            viewer: Viewer::new(survey.api.clone(), namespace, clusters, &pins.shared),
            fence: Fence::new(survey, namespace, &kinds, &pins.shared),
            everything: Focus::everything(kinds),
        }
    }

    /// The objects of a namespace that is being deleted look sound for some seconds more, and take updates.
    pub async fn notice_lost_namespace(&self) -> Result<()> {
        if !self.journal.is_empty()
            && discover::namespace(self.api, &self.namespace)
                .await?
                .is_none_or(|namespace| namespace.is_terminating())
        {
            self.journal.keep_in_memory();
        }
        Ok(())
    }

    pub async fn lower_fence(&self) -> Result<()> {
        dependents::free_orphans(self).await?;
        self.fence.lower().await
    }

    /// All that it has of the moved kinds.
    pub async fn view(&self) -> Result<Arc<Snapshot>> {
        Ok(self.viewer.view(&self.everything).await?)
    }

    /// The Clusters of every namespace.
    pub async fn all_clusters(&self) -> Result<Vec<Object>> {
        let kind = self.everything.kinds.iter().find(|kind| kind.is(CLUSTER));
        let kind = kind.with_context(|| format!("the {} does not serve Clusters", self.api.side))?;
        Ok(self.api.common.freshly("Clusters now", self.api.list(kind, None, "")).await?)
    }
}
