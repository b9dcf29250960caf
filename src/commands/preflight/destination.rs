//! The target before anything is written to it, for a move and for a restore alike.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use futures::future::try_join_all;

use super::{denial, hooks, unfenced, unsteady};
use crate::api::{Api, Error, Fault};
use crate::check::admission::Admission;
use crate::check::{
    Finding, acceptance, compatibility, conflicts, installation, provider_ids, providers, rbac,
};
use crate::discover::{self, OutsideOwners, Source, Survey, Target, probes};
use crate::execute::{Context, Driver, Ends, Fates, Session};
use crate::model::capi::CLUSTER;
use crate::model::marks::{Group, MoveId};
use crate::model::rules::Trait;
use crate::model::saved::Provider;
use crate::model::{Catalog, Object};
use crate::plan::Plan;
use crate::protocol::{Header, Purpose, Reach};

pub struct Destination {
    pub survey: Survey,
    pub offered: Target,
    unsteady: Option<Finding>,
    /// Whether the user may do anything.
    is_admin: bool,
}

/// What the target is compared with: a source, or what a backup knows of one.
pub struct Provenance<'a> {
    pub catalog: &'a Catalog,
    pub providers: Vec<Provider>,
    pub admission: Option<&'a Admission>,
}

impl<'a> Provenance<'a> {
    pub fn of_source(survey: &'a Survey, found: &'a Source) -> Self {
        Self { catalog: &found.catalog, providers: found.providers(), admission: Some(&survey.admission) }
    }
}

impl Destination {
    /// For work that runs no preflight.
    pub fn of(survey: Survey) -> Self {
        Self { survey, offered: Target::default(), unsteady: None, is_admin: false }
    }

    pub async fn read(session: &Session, api: &Arc<Api>, namespace: &str) -> Result<Self> {
        let more = async {
            let (offered, unsteady, is_admin) =
                tokio::join!(Target::read(api), unsteady(session, api), probes::may_do_anything(api));
            Ok((offered?, unsteady, is_admin?))
        };
        let (survey, (offered, unsteady, is_admin)) =
            Survey::read(api, namespace, &session.ledger, more).await?;
        Ok(Self { survey, offered, unsteady, is_admin })
    }

    pub async fn read_for(&mut self, namespace: &str, plan: &Plan) -> Result<()> {
        let named = plan
            .objects()
            .flat_map(|object| object.links().iter().map(|link| &link.key).chain([&object.key]));
        self.survey.api.keep_native(named);
        if let Some(renaming) = self.survey.api.renaming() {
            let guessed: Vec<_> =
                plan.objects().flat_map(|object| renaming.guessed_natives(object)).collect();
            self.survey.api.keep_native(&guessed);
        }
        self.offered.read_for(&self.survey.api, namespace, plan).await
    }

    pub fn denied(&self) -> impl Iterator<Item = &Error> {
        self.survey.denied.iter().chain(&self.offered.denied.0)
    }

    /// Cluster API's webhooks are served by its controllers, so where they are, those run.
    pub fn waits(&self, session: &Session) -> bool {
        let has_webhooks =
            || self.offered.catalog.named(CLUSTER).is_some_and(|kind| self.survey.has_webhook_for(kind));
        session.settings.wait.unwrap_or_else(has_webhooks)
    }

    /// `header` is what earlier runs have recorded, with the source filled in.
    pub async fn check(
        &self,
        session: &Session,
        plan: &Plan,
        namespace: &str,
        header: &Header,
        source: Provenance<'_>,
    ) -> Result<Vec<Finding>> {
        let (offered, api) = (&self.offered, &self.survey.api);
        let flags = session.command_line().clusterctl_flags();
        // All else that could be found would only hide the cause.
        if self.is_empty() {
            return Ok(vec![installation::empty_target(&source.providers, plan, &flags)]);
        }
        let permissions = async {
            let served = source
                .catalog
                .kinds()
                .filter(|kind| offered.catalog.serves(kind) && !kind.is_ruled(Trait::Left));
            let served: Vec<_> = served.cloned().collect();
            let mut needed = rbac::on_target(plan, namespace, &served);
            if offered.missing_namespaces().next().is_some() {
                needed.extend(rbac::for_new_namespace());
            }
            if !session.settings.observe.is_zero() {
                needed.extend(rbac::for_watch(namespace, &served));
            }
            let (needed, fence) =
                if self.is_admin { Default::default() } else { (needed, rbac::for_fence()) };
            let missing = async { Ok(probes::missing_permissions(api, needed).await?) };
            let (missing, unfenced) =
                tokio::try_join!(missing, unfenced(&self.survey, fence, plan.objects()))?;
            Ok([rbac::findings("target", missing), unfenced].concat())
        };
        let hooks =
            hooks::check(&self.survey, &offered.catalog, plan.objects().collect(), &offered.namespaces);
        let (permissions, hooks, owners) = tokio::try_join!(permissions, hooks, self.outside_owners(plan))?;
        let mut findings = [permissions, hooks, owners].concat();
        findings.extend(self.denied().map(denial).chain(self.unsteady.clone()));
        for unit in &plan.units {
            let group = Group::Unit(&unit.name);
            findings.extend(
                unit.members.iter().filter_map(|member| acceptance::no_room_for_marks(member, group)),
            );
        }
        findings.extend(
            plan.shared_objects().filter_map(|shared| acceptance::no_room_for_marks(shared, Group::Shared)),
        );
        if let Some(renaming) = api.renaming() {
            findings.extend(providers::renamed(plan, &renaming));
            // No provider runs a drill's copies.
            if header.purpose != Purpose::Drill {
                findings.extend(provider_ids::with_namespace(plan, &renaming));
            }
        }
        if offered.denied.0.is_empty() {
            let installed: Option<Vec<_>> =
                offered.inventory.as_ref().map(|all| all.iter().map(Provider::of).collect());
            findings.extend(installation::providers(&source.providers, installed.as_deref(), &flags));
            // No controller is to act on a drill's copies.
            if header.purpose != Purpose::Drill {
                let unlisted = if installed.is_none() { &source.providers[..] } else { &[] };
                findings.extend(installation::controllers(
                    plan,
                    source.admission,
                    unlisted,
                    &self.survey.admission,
                ));
                findings.extend(self.extensions(plan).await?);
            }
            findings.extend(compatibility::kinds(plan, &offered.catalog));
            findings.extend(compatibility::namespaces(&offered.namespaces));
            let shared: BTreeSet<_> = plan.shared_objects().map(|object| &object.key).collect();
            let conflict = |(object, existing): (&Object, &Object)| {
                let conflict =
                    if shared.contains(&object.key) { conflicts::of_shared } else { conflicts::of_member };
                conflict(object, existing)
            };
            findings.extend(self.namesakes(plan, header, namespace).into_iter().filter_map(conflict));
        }
        Ok(findings)
    }

    pub fn is_empty(&self) -> bool {
        self.offered.catalog.named(CLUSTER).is_none() && self.denied().next().is_none()
    }

    async fn extensions(&self, plan: &Plan) -> Result<Vec<Finding>> {
        if installation::classes_with_extensions(plan).is_empty() {
            return Ok(Vec::new());
        }
        match discover::all_of(&self.survey.api, installation::EXTENSION_CONFIGS, None).await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {
                Ok(vec![rbac::denial(error.to_string())])
            }
            configs => Ok(installation::extensions(plan, &configs?.unwrap_or_default())),
        }
    }

    fn namesakes<'a>(
        &'a self,
        plan: &'a Plan,
        header: &Header,
        namespace: &str,
    ) -> Vec<(&'a Object, &'a Object)> {
        let move_id = MoveId::new(&header.source, namespace);
        conflicts::namesakes(plan, &self.offered.snapshot, &move_id, |object| header.spares(object))
    }

    async fn outside_owners(&self, plan: &Plan) -> Result<Vec<Finding>> {
        let known: BTreeSet<_> = plan.known_uids().collect();
        let outside = OutsideOwners::new(self.survey.api.clone());
        let references = plan.objects().flat_map(|object| object.owners().map(move |owner| (object, owner)));
        let lookups =
            references.filter(|(_, owner)| !known.contains(owner.uid())).map(async |(object, owner)| {
                match outside.find(owner, &object.key.namespace).await {
                    Ok(namesake) => Ok(namesake.is_none().then(|| acceptance::dropped_owner(object, owner))),
                    Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {
                        Ok(Some(rbac::denial(error.to_string())))
                    }
                    Err(error) => Err(error),
                }
            });
        Ok(try_join_all(lookups).await?.into_iter().flatten().collect())
    }

    /// The driver of a restore or a drill.
    pub fn restorer<'a>(
        &'a self,
        session: &'a Session,
        namespace: &'a str,
        header: Header,
        plan: &'a Plan,
    ) -> Driver<'a> {
        let ends = Ends { source: Reach::NoSuchSide, target: Reach::Seen(&self.survey) };
        Driver::new(
            Context::new(session, ends, namespace, header, &self.survey.journal.units(), plan),
            Fates::new(),
        )
    }

    /// Adds to `header` all that a later run must know of this plan and of what the target had.
    pub fn opening_header(
        &self,
        session: &Session,
        mut header: Header,
        source: &Catalog,
        plan: &Plan,
        namespace: &str,
    ) -> Header {
        header.target.clone_from(&self.survey.identity);
        // The source knows more of a kind than a journal may have recorded.
        for kind in source.kinds().filter(|kind| self.offered.catalog.serves(kind)) {
            header.kinds.replace((**kind).clone());
        }
        header.rules = session.table.overrides(source.kinds());
        (header.renamed, header.command) =
            (self.survey.renamed(), Some(session.command_line().for_journal()));
        header.holds_health_checks |= self.waits(session);
        header.shared.extend(plan.shared_objects().map(|object| object.key.clone()));
        header.borrowed.extend(plan.borrowed().cloned());
        let found: Vec<_> = self
            .namesakes(plan, &header, namespace)
            .into_iter()
            .map(|(_, own)| own.uid().to_owned())
            .collect();
        header.found.extend(found);
        header.created_namespaces.extend(self.offered.missing_namespaces().cloned());
        header
    }
}
