//! The real tables keep every promise.

use super::edits::Edit;
use super::scenario::{BACKUP, MOVE, RESTORE, SPARE_HOST, Scenario, Second, SharedKind, TWO_CLUSTERS};
use super::search::explore;
use super::state::{Model, REAL};
use super::world::{A, B};
use crate::protocol::Purpose;

fn holds(mut scenario: Scenario) {
    if let Ok(edits) = std::env::var("CAPI_MOVE_MODEL_EDITS") {
        let edits = edits.parse().expect("CAPI_MOVE_MODEL_EDITS is a number");
        scenario.most_edits = scenario.most_edits.max(edits);
        scenario.second = Second::AtEveryWrite;
    }
    match explore(&Model { scenario, tables: REAL }) {
        Ok(states) => println!("{states} states"),
        Err(violation) => panic!("{violation}"),
    }
}

#[test]
fn two_clusters_and_a_spare_host_with_an_edit() {
    holds(Scenario { clusters: 2, second: Second::AtStart, ..SPARE_HOST });
}

#[test]
fn two_clusters_and_a_host_that_both_need() {
    holds(Scenario { shared: SharedKind::Exclusive, ..TWO_CLUSTERS });
}

#[test]
fn two_clusters_and_a_host_whose_only_user_is_deleted() {
    let edits = &[Edit::PurgeCluster];
    holds(Scenario { clusters: 2, users: &[A], edits, second: Second::AtStart, ..SPARE_HOST });
}

#[test]
fn two_clusters_and_a_resource_set_that_both_need() {
    holds(Scenario { shared: SharedKind::Active, ..TWO_CLUSTERS });
}

#[test]
fn one_cluster_and_its_class() {
    holds(MOVE);
}

#[test]
fn one_cluster_and_its_host() {
    holds(Scenario { users: &[A], ..SPARE_HOST });
}

#[test]
fn one_cluster_and_a_resource_set_that_the_target_has_too() {
    holds(Scenario { shared: SharedKind::ActiveOnBoth, ..MOVE });
}

#[test]
fn a_cluster_that_is_unpaused_by_hand_and_paused_again() {
    holds(Scenario { most_edits: 2, edits: &[Edit::UnpauseAndScale, Edit::Pause], ..MOVE });
}

#[test]
fn a_cluster_that_is_lost_with_both_journals() {
    holds(Scenario { most_edits: 2, edits: &[Edit::DeleteBothJournals, Edit::PurgeCluster], ..SPARE_HOST });
}

#[test]
fn a_restore_of_one_cluster() {
    holds(Scenario { most_edits: 2, ..RESTORE });
}

#[test]
fn a_restore_of_two_clusters() {
    holds(Scenario { purpose: Purpose::Restore, most_edits: 1, ..TWO_CLUSTERS });
}

#[test]
fn a_restore_of_two_clusters_and_a_spare_host() {
    holds(Scenario { purpose: Purpose::Restore, clusters: 2, most_edits: 0, ..SPARE_HOST });
}

#[test]
fn a_drill_of_two_clusters() {
    holds(Scenario { purpose: Purpose::Drill, most_edits: 1, ..TWO_CLUSTERS });
}

#[test]
fn a_backup_of_two_clusters() {
    holds(Scenario { clusters: 2, users: &[A, B], most_edits: 2, ..BACKUP });
}
