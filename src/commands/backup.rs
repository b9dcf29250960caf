//! `backup`: to a directory, an archive or stdout, or as a generation of a repository.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::snapshot::{self, Reading, Taken};
use super::{Connections, Need, store};
use crate::backup::{self, Gap, Holds, Keys, Origin, Place, Reach, shared_folder};
use crate::check::Check;
use crate::check::wholeness::{Cause, Flaw};
use crate::discover;
use crate::execute::Session;
use crate::flags::{self, Options};
use crate::follow::Follower;
use crate::model::Object;
use crate::model::capi::CLUSTER;
use crate::report::generations::GenerationsReport;
use crate::report::{BackupReport, Outcome};
use crate::repository::{
    self, Commit, Label, Location, Outlook, RACES, Repository, SIDE_BY_SIDE, Writer, fingerprint,
};

pub async fn backup(flags: &flags::Backup, options: &Options, session: &Session) -> Result<Outcome> {
    let keys = Keys::load(&options.keys)?;
    let connections =
        &Connections { target: None, ..Connections::open(options, session, Need::Always).await? };
    let reading = if flags.no_pause { Reading::Running } else { Reading::Paused };
    let backup = Run { options, session, connections, reading, keys };
    match (&flags.place, &options.repository.repo) {
        (Some(place), _) => backup.write(place, flags.may_share_folder).await,
        (None, location) => {
            backup.add_to_repository(location.as_ref().context("give a PATH or --repo")?, flags).await
        }
    }
}

struct Run<'a> {
    options: &'a Options,
    session: &'a Session,
    connections: &'a Connections,
    reading: Reading,
    keys: Keys,
}

impl Run<'_> {
    async fn take(&self) -> Result<Taken> {
        snapshot::take(self.options, self.session, self.connections, self.reading)
            .await?
            .ok_or_else(|| snapshot::nothing_to_save().into())
    }

    async fn identity(&self) -> Result<String> {
        self.session.until_stopped(discover::identity(self.connections.source()?)).await
    }

    async fn write(&self, place: &Place, may_share_folder: bool) -> Result<Outcome> {
        let (keys, scope) = (Arc::new(self.keys.clone()), store::scope(self.options, self.connections));
        let (own, identity) = ((place.clone(), keys.clone()), self.identity().await?);
        let ensure_writable = move || match &own {
            (place @ Place::Directory(folder), keys) if may_share_folder && keys.is_empty() => {
                shared_folder::ensure_writable(folder, &scope, &identity)
                    .with_context(|| backup::cannot_write(place))
            }
            (place, keys) => backup::ensure_writable(place, keys, &scope, &identity),
        };
        spawn_blocking(ensure_writable).await??;

        let taken = self.take().await?;
        let has_failed = taken.has_failed();
        if self.options.dry_run {
            return Ok(if has_failed { Outcome::Failed } else { Outcome::Done });
        }
        let Taken { mut origin, objects, units, .. } = taken;
        // A Cluster that runs with a flaw has to be saved from now on as it is. One that is paused may be half-moved.
        let is_paused = |cluster: &&Object| origin.paused_by_user.contains(&cluster.key);
        let flawed =
            units.iter().filter_map(|(unit, flaw)| Some((unit.clusters().find(is_paused)?, flaw.clone()?)));
        let flawed: Vec<_> = flawed
            .map(|(cluster, flaw)| Gap { holds: Holds::WhatWasThere, ..Gap::of_cluster(cluster, flaw) })
            .collect();
        origin.gaps.extend(flawed);
        let written = if origin.gaps.is_empty() && !has_failed { place.clone() } else { place.for_partial() };
        let outcome = if has_failed || &written != place { Outcome::Failed } else { Outcome::Done };
        let summary = BackupReport::new(
            written.to_string(),
            &origin,
            objects.iter().count(),
            objects.of(CLUSTER).count(),
        );
        let spared =
            (&written != place).then(|| format!("{place} is left as it was, since this backup is not whole"));
        let objects: Vec<_> = objects.iter().cloned().collect();
        let table = self.session.table.clone();
        let write = move || match &written {
            Place::Directory(folder) if may_share_folder => {
                shared_folder::write(folder, &origin, &objects, &table)
                    .with_context(|| backup::cannot_write(&written))
            }
            _ => backup::write(&written, &keys, &origin, &objects).map(|()| None),
        };
        if let Some(aside) = spawn_blocking(write).await?? {
            warn!("{place} held a backup by clusterctl, which is now in {}", aside.display());
        }
        spared.inspect(|spared| warn!("{spared}"));
        self.session.recorder.edit(|report| report.backup = Some(summary));
        Ok(outcome)
    }

    async fn add_to_repository(self, location: &Location, flags: &flags::Backup) -> Result<Outcome> {
        let Self { options, session, connections, .. } = self;
        let (api, scope) = (connections.source()?, store::scope(options, connections));
        Writer::ensure_keys_suit(location, &self.keys, options.repository.no_encryption)?;
        if options.dry_run {
            return Ok(if self.take().await?.has_failed() { Outcome::Failed } else { Outcome::Done });
        }
        let origin = Origin::new(&self.identity().await?, api.client.server(), scope.clone());
        let repository = &session.until_stopped(Repository::create(location)).await?;
        if flags.follow {
            let follower =
                Follower { options, session, api, scope, repository, keys: self.keys, policy: &flags.policy };
            return follower.follow(flags.metrics_address).await.map(|()| Outcome::Done);
        }
        let writer = Writer::new(repository, &self.keys, options.repository.no_encryption, &origin);
        let mut writer = session.until_stopped(writer).await?;
        let taken = self.take().await?;
        let outcome = session.until_stopped(self.add_generation(&mut writer, location, &taken)).await?;
        // An older generation may have the last record of its state, so nothing is pruned.
        if taken.has_stateless_host {
            return Ok(Outcome::Failed);
        }
        if flags.policy.is_set() {
            let scope = writer.scope();
            let pruned = session
                .until_stopped(repository::prune(repository, &flags.policy, |other| other == scope, false))
                .await;
            let pruned = pruned.context("the generation was added, but older ones could not be pruned")?;
            session.recorder.edit(|report| report.repository = GenerationsReport::of_prune(&pruned));
        }
        Ok(outcome)
    }

    async fn add_generation(
        &self,
        writer: &mut Writer<'_>,
        location: &Location,
        taken: &Taken,
    ) -> Result<Outcome> {
        for _ in 0..RACES {
            let (parts, mut about) = parts(self.session, writer, taken);
            let store = async |(label, objects): &(Label, Vec<Object>)| match writer.has(label) {
                true => Ok(()),
                false => writer.store(label, objects.clone(), about.paused_by_user.clone()).await,
            };
            stream::iter(&parts).map(store).buffer_unordered(SIDE_BY_SIDE).try_collect::<()>().await?;
            let mut labels: Vec<_> = parts.into_iter().map(|(label, _)| label).collect();
            labels.push(writer.store_definitions(&about).await?);
            let had_clusters = writer.last_good().is_some_and(|last| last.clusters() > 0);
            if had_clusters && writer.outlook(&labels, &mut about.gaps) == Outlook::NoCluster {
                let message = "the source has no Cluster left in this scope, so no generation was added and none pruned";
                bail!(Check::Scope.error(
                    message,
                    "if that is meant, stop this schedule; `backups list` shows what is saved"
                ));
            }
            let Commit::Added(generation) = writer.commit(&labels, &mut about).await? else { continue };
            let is_failure =
                |gap: &&Gap| gap.holds != Holds::WhatWasThere && gap.flaw.cause != Cause::Deletion;
            // A namespace has had its error already.
            for gap in about.gaps.iter().filter(|gap| gap.reach != Reach::Namespace) {
                let finding =
                    Check::Backup.error(gap.to_string(), "put the Cluster right, and run the backup again");
                self.session.recorder.finding(if is_failure(&gap) { finding } else { finding.softened() });
            }
            let (objects, clusters) = (generation.objects() as usize, generation.clusters() as usize);
            let summary = BackupReport {
                generation: Some(generation.id.clone()),
                ..BackupReport::new(location.to_string(), &about, objects, clusters)
            };
            self.session.recorder.edit(|report| report.backup = Some(summary));
            return Ok(if about.gaps.iter().any(|gap| is_failure(&gap)) {
                Outcome::Failed
            } else {
                Outcome::Done
            });
        }
        bail!("another writer kept pruning the generation that this one builds on; run the backup again")
    }
}

/// One part for each unit, and one for what is shared in each namespace. A unit that is not whole leaves
/// its place to an earlier copy that is better, and is otherwise better saved than not.
fn parts(session: &Session, writer: &Writer, taken: &Taken) -> (Vec<(Label, Vec<Object>)>, Origin) {
    let (mut parts, mut about) = (Vec::new(), taken.origin.clone());
    let Origin { source, paused_by_user, .. } = &taken.origin;
    let fingerprints = |objects: &[Object]| {
        Vec::from_iter(objects.iter().map(|object| fingerprint(object, paused_by_user.contains(&object.key))))
    };
    for (unit, flaw) in &taken.units {
        let mut members = unit.members.clone();
        members.sort_by(|one, other| one.key.cmp(&other.key));
        let label =
            Label { flawed: flaw.is_some(), ..Label::of_unit(source, &members, &fingerprints(&members)) };
        let is_paused = unit.clusters().any(|cluster| paused_by_user.contains(&cluster.key));
        let last = writer
            .last_copy(&label.id)
            .filter(|_| !unit.clusters().any(|cluster| session.skips_for(Check::WholeCopy, &cluster.key)));
        let loss = last.and_then(|last| last.loss(&label, is_paused));
        let is_worse = |flaw: &Flaw| last.is_some_and(|last| !last.flawed || flaw.cause != Cause::Other);
        let keeps_earlier = loss.is_some() || flaw.as_ref().is_some_and(is_worse);
        let holds = if keeps_earlier { Holds::EarlierCopy } else { Holds::WhatWasThere };
        if let Some(flaw) = flaw.clone().or(loss) {
            about.gaps.extend(
                unit.clusters().map(|cluster| Gap { holds, ..Gap::of_cluster(cluster, flaw.clone()) }),
            );
        }
        parts.extend((!keeps_earlier).then_some((label, members)));
    }
    let members: HashSet<_> =
        taken.units.iter().flat_map(|(unit, _)| &unit.members).map(|member| &member.key).collect();
    let mut shared: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for object in taken.objects.iter().filter(|object| !members.contains(&object.key)) {
        shared.entry(&object.key.namespace).or_default().push(object.clone());
    }
    for (namespace, objects) in shared {
        parts.push((
            Label::of_shared(source, namespace, objects.iter().map(Object::uid), &fingerprints(&objects)),
            objects,
        ));
    }
    (parts, about)
}
