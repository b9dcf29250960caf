//! What earlier runs have left: by the journals, and where those are gone, by the marks.

use std::collections::{BTreeMap, BTreeSet};

use super::writes::pause;
use crate::check::baseline::Baseline;
use crate::journal::Journal;
use crate::model::capi::CLUSTER;
use crate::model::marks::{self, Group, MoveId};
use crate::model::{Object, Snapshot};
use crate::plan::{Pins, Plan, Unit, copies};
use crate::protocol::{Header, Inventory, Stage, UnitRecord};

/// What the journals say about a plan.
pub fn pins(header: Option<&Header>, records: &[UnitRecord]) -> Pins {
    let units =
        records.iter().flat_map(|unit| unit.clusters.keys().map(|name| (name.clone(), unit.name.clone())));
    let Header { shared, borrowed, chosen, .. } = header.cloned().unwrap_or_default();
    Pins { shared, borrowed, chosen, units: units.collect(), ..Pins::default() }
}

/// Each unit's record. Of two, the first journal's decides, so the source's comes first.
pub fn records<'j>(journals: impl IntoIterator<Item = &'j Journal>) -> Vec<UnitRecord> {
    let mut records = BTreeMap::new();
    for record in journals.into_iter().flat_map(Journal::units) {
        let (inventory, objects) = (record.inventory.clone(), record.objects);
        let known: &mut UnitRecord = records.entry(record.name.clone()).or_insert(record);
        if known.objects == 0 && objects > 0 {
            (known.inventory, known.objects) = (inventory, objects);
        }
    }
    records.into_values().collect()
}

/// Whether an object on the source has a mark that only a move from this namespace leaves.
pub fn is_marked_original(object: &Object, namespace: &str) -> bool {
    object.key.namespace == namespace && marks::has_any(object) && object.annotation(marks::COPY).is_none()
}

/// The record that a move would have of a unit which the target runs already, as the Clusters in `target`.
pub fn handed_over(unit: &Unit, target: &Snapshot) -> UnitRecord {
    let members = unit.members.iter().map(|member| member.key.clone()).collect();
    let mut record = UnitRecord {
        objects: unit.members.len(),
        inventory: Some(Inventory::new(members, BTreeSet::new())),
        newest: unit.members.iter().map(Object::created).max().unwrap_or_default().into(),
        ..pause::record(unit, None).at(Stage::Committed)
    };
    for copy in unit.clusters().filter_map(|cluster| target.get(&cluster.key)) {
        record.clusters.entry(copy.key.name.clone()).or_default().copy_uid = copy.uid().into();
    }
    record
}

/// Records for the units that only marks tell of. `plan` is that of `source`.
pub fn unrecorded(
    header: &Header,
    namespace: &str,
    known: &[UnitRecord],
    plan: &Plan,
    source: &Snapshot,
    target: &Snapshot,
) -> Vec<UnitRecord> {
    let move_id = MoveId::new(&header.source, namespace);
    let units = || plan.units.iter().chain(&plan.staying);
    let is_marked = |unit: &&Unit| unit.members.iter().any(|member| is_marked_original(member, namespace));
    let here = source.iter().chain(target.iter()).filter(|object| object.key.namespace == namespace);
    let being_deleted = here.filter_map(|object| match marks::deleted_with(object)? {
        Group::Unit(name) => Some(name),
        Group::Shared => None,
    });
    let mut names: BTreeSet<_> = (units().filter(is_marked).map(|unit| unit.name.as_str()))
        .chain(target.iter().filter_map(|copy| move_id.unit_of(copy)))
        .chain(being_deleted)
        .collect();
    names.retain(|&name| known.iter().all(|record| record.name != name));

    let record = |name: &str| {
        let none = Unit { name: name.into(), members: Vec::new() };
        let mut record = pause::record(units().find(|unit| unit.name == name).unwrap_or(&none), None);
        let copies = copies::of_unit(target, &move_id, name, |object| header.spares(object));
        for copy in copies.iter().filter(|copy| copy.is(CLUSTER)) {
            let recorded = record.clusters.entry(copy.key.name.clone()).or_default();
            (recorded.copy_uid, recorded.baseline) = (copy.uid().into(), Baseline::of(copy, &copies));
        }
        if record.clusters.is_empty() {
            record.clusters.entry(name.into()).or_default();
        }
        record
    };
    names.into_iter().map(record).collect()
}
