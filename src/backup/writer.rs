//! Writes a single backup: in place of the one before if it is as good, and otherwise beside it.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::batch::Batch;
use super::manifest::Maker;
use super::place::make_room;
use super::shelf::{self, Held, Shelf};
use super::{Keys, Place, Saved, Taken, archive, cannot_write, disk, stored_form};
use crate::check::copies::{self, Found};
use crate::check::{Check, Skips};
use crate::model::managers::Managers;
use crate::model::saved::{Gap, Label, Origin, Reach, Scope, disguise};
use crate::model::table::Table;
use crate::model::{Catalog, Object, Snapshot};

pub struct Writer {
    pub place: Place,
    pub keys: Keys,
    /// For `--to-directory`.
    pub may_share_folder: bool,
    pub no_expansion_limit: bool,
    pub table: Table,
    pub skips: Skips,
}

/// What has become of a backup, at any destination.
#[derive(Default)]
pub struct Written {
    /// As the backup that a restore takes has them.
    pub gaps: Vec<Gap>,
    /// The source has no Cluster left.
    pub is_emptied: bool,
    /// A restore would take an earlier generation, and no part of this backup.
    pub is_passed_over: bool,
    /// Where what the source has went, if it is not as good as the backup before.
    pub beside: Option<String>,
    /// Where the one before is now, if it had to be kept.
    pub aside: Option<PathBuf>,
}

enum Ending {
    Written(Written),
    /// The backup that is there is better, and stays.
    Worse(Written),
    Needless,
}

impl Writer {
    /// Refuses whatever [`Self::write`] can be known to refuse, and changes nothing.
    pub fn ensure_writable(&self, origin: &Origin) -> Result<()> {
        let check = || {
            self.place.ensure_suits(&self.keys)?;
            if self.place == Place::Stream {
                return archive::ensure_stdout_is_no_terminal();
            }
            let directory = shelf::directory_of(&self.place)?;
            disk::ensure_can_create_in(&directory)?;
            let _lock = disk::lock_to_read(&directory);
            Shelf::open(self, &self.place, origin).map(drop)
        };
        check().with_context(|| cannot_write(&self.place))
    }

    /// `None` if there is nothing to save, and no Cluster whose going it would have to note.
    pub fn write(&self, taken: &Taken) -> Result<Option<Written>> {
        let found: Vec<_> = taken.pieces().into_iter().map(|(found, _)| found).collect();
        let exists = |place: &Place| place.path().is_some_and(|path| path.exists());
        if found.is_empty() && !exists(&self.place) {
            return Ok(None);
        }
        let write_at =
            |place: &Place| self.write_at(place, taken, &found).with_context(|| cannot_write(place));
        let mut written = match write_at(&self.place)? {
            Ending::Written(written) => return Ok(Some(written)),
            Ending::Needless => return Ok(None),
            Ending::Worse(written) => written,
        };
        self.place.path().map(make_room).transpose().with_context(|| cannot_write(&self.place))?;
        // One of these may hold the only copy of a Cluster by now, or another namespace.
        for partial in self.place.partials() {
            if exists(&partial) && Shelf::open(self, &partial, &taken.origin).is_err() {
                continue;
            }
            if let Ending::Written(Written { aside, .. }) = write_at(&partial)? {
                written.beside = Some(partial.to_string());
                written.aside = aside;
                break;
            }
        }
        Ok(Some(written))
    }

    fn write_at(&self, place: &Place, taken: &Taken, found: &[Found]) -> Result<Ending> {
        place.ensure_suits(&self.keys)?;
        let (mut origin, mut objects) = (taken.origin.clone(), taken.objects.clone());
        let (mut shelf, mut held, mut _lock) = (None, Held::Nothing, None);
        if place != &Place::Stream {
            let directory = shelf::directory_of(place)?;
            disk::create_directory(&directory)?;
            _lock = Some(disk::lock_to_write(&directory));
            held = shelf.insert(Shelf::open(self, place, &origin)?).read()?;
        }
        let is_unknown = matches!(held, Held::Unknown);
        let (mut earlier, saved) = self.labels_of(held, &origin)?;
        let is_shared = shelf.as_ref().is_some_and(|shelf| shelf.is_shared);
        let joined = if is_shared { origin.scope.namespace.clone() } else { None };
        if let Some(namespace) = &joined {
            earlier.retain(|label| label.namespace == disguise(&origin.source, namespace));
        }
        let judgement =
            copies::judge(&Vec::from_iter(&earlier), &Vec::from_iter(found), &origin, &self.skips);
        let mut written =
            Written { gaps: judgement.gaps, is_emptied: judgement.is_emptied, ..Written::default() };
        if judgement.is_emptied || !judgement.stand_ins.is_empty() {
            return Ok(Ending::Worse(written));
        }
        if found.is_empty() && place == &self.place {
            return Ok(Ending::Needless);
        }
        origin.gaps.clone_from(&written.gaps);
        if let Some((namespace, saved)) = joined.zip(saved) {
            (origin, objects) = join(saved, &namespace, origin, objects)?;
        }
        let objects: Vec<_> = objects.iter().cloned().collect();
        let batch = Batch::new(&origin, Maker::Backup, &objects)?;
        let Some(shelf) = shelf else {
            archive::write_to_stdout(&self.keys, &batch)?;
            return Ok(Ending::Written(written));
        };
        let may_have_more = is_unknown || judgement.has_lost_clusters;
        if shelf.is_clusterctls() || (may_have_more && !self.skips.has_whole(Check::WholeCopy)) {
            written.aside = Some(shelf.set_aside().context(
                "the backup that is there may have Clusters that this one lacks, and cannot be kept beside it; \
                 move it away yourself",
            )?);
        }
        shelf.put(&batch, found.iter().map(|found| found.label.clone()).collect())?;
        Ok(Ending::Written(written))
    }

    fn labels_of(&self, held: Held, now: &Origin) -> Result<(Vec<Label>, Option<Saved>)> {
        let saved = match held {
            Held::Nothing | Held::Unknown => return Ok((Vec::new(), None)),
            Held::Labels(labels) => return Ok((labels, None)),
            Held::Backup(backup) => Saved::new(*backup, &Catalog::default(), &self.table)?,
        };
        let mut taken = Taken::new(now.clone());
        for namespace in saved.namespaces() {
            let (objects, plan, _) = saved.plan(&namespace, None);
            taken.add(&plan, &objects);
        }
        taken.objects.extend(saved.objects.iter().cloned());
        Ok((taken.pieces().into_iter().map(|(found, _)| found.label).collect(), Some(saved)))
    }
}

/// The new backup of `namespace`, with all that the earlier one has for the others. Each of those is named with its time.
fn join(earlier: Saved, namespace: &str, new: Origin, objects: Snapshot) -> Result<(Origin, Snapshot)> {
    let mut others = earlier.namespaces();
    others.remove(namespace);
    let mut kept: Vec<Object> =
        earlier.objects.iter().filter(|object| object.key.namespace != namespace).cloned().collect();
    // A Cluster of another namespace may need a Secret of this one, which no Cluster here does.
    for other in &others {
        kept.extend(earlier.plan(other, None).1.objects().cloned());
    }
    let kept = kept.iter().map(|object| stored_form(object, &Managers::default()));

    let mut origin = earlier.origin.context("it has no manifest")?;
    origin.paused_by_user.retain(|cluster| cluster.namespace != namespace);
    origin.paused_by_user.extend(new.paused_by_user.iter().cloned());
    origin.unsaved.retain(|key| key.namespace != namespace);
    origin.gaps.retain(|gap| gap.namespace != namespace);
    others.retain(|other| {
        !origin.gaps.iter().any(|gap| &gap.namespace == other && gap.reach == Reach::Namespace)
    });
    origin
        .gaps
        .extend(others.iter().map(|other| Gap::of_earlier_run(other, origin.time)).chain(new.gaps.clone()));
    origin.scope = Scope::default();
    origin.time = new.time;
    origin.absorb(Origin { scope: Scope::default(), ..new })?;
    Ok((origin, kept.chain(objects.iter().cloned()).collect()))
}
