//! Whether an old management cluster may lose a unit, since a new one runs it.

use std::collections::BTreeSet;

use super::{Check, Finding, identity};
use crate::model::capi::{self, CLUSTER, MACHINE};
use crate::model::content::some_of;
use crate::model::{Key, Snapshot, marks};
use crate::plan::{Plan, Unit};

pub enum Verdict {
    /// With a warning, if the old side has a record of some server that goes with it.
    Goes(Option<Finding>),
    Stays(Finding),
}

/// `found` is the plan of what the new side has.
pub fn judge(unit: &Unit, found: &Plan, target: &Snapshot) -> Verdict {
    let key = Key::new(CLUSTER, &found.namespace, &unit.name);
    let stays = |why: &str, remedy: &str| {
        Verdict::Stays(
            Check::LeftBehind.warning(format!("stays on the source, since {why}"), remedy).about(&key),
        )
    };
    for cluster in unit.clusters() {
        let name = &cluster.key.name;
        let Some(twin) = target.get(&cluster.key).filter(|twin| !twin.is_terminating()) else {
            let remedy = "move it, if the source is to go. If it was restored with --to-namespace, give that here too. If it \
                          has been deleted there on purpose, remove it from the source as docs/by-hand.md describes";
            return stays(&format!("the target has no Cluster {name}"), remedy);
        };
        if capi::is_paused(twin) || twin.annotation(marks::COPY).is_some() {
            let remedy = "check that --from is the old management cluster and --to the new one. If they are, see that it is \
                          paused on the source, and only then finish its restore or unpause it on the target";
            return stays(&format!("the target does not run {name} yet"), remedy);
        }
    }
    let only = |unit: Unit| Plan { units: vec![unit], ..Plan::default() };
    let copy = found.unit(&unit.name);
    let servers = |unit: &Unit| {
        BTreeSet::from_iter(
            unit.members.iter().filter(|member| member.is(MACHINE)).filter_map(identity::server_of),
        )
    };
    let unknown = &servers(unit) - &servers(&copy);
    if !identity::are_restored(&only(unit.clone()), &only(copy), target) {
        return stays(
            "the Cluster of its name on the target has another CA or other servers, or is not whole",
            "find out which of the two is the real one. If Flux or Argo CD has made the target's, pause that one now",
        );
    }
    let message =
        format!("has Machines on the source whose servers the target does not know: {}", some_of(&unknown));
    let remedy = "look for those servers at your provider. The target may have replaced them since. If not, the source \
                  made them after its last backup, and nothing will manage them: drain and delete them by hand";
    Verdict::Goes((!unknown.is_empty()).then(|| Check::LeftBehind.warning(message, remedy).about(&key)))
}
