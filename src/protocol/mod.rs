//! What must happen next: facts in, one action out, and for that action its [`steps`]. Nothing here reads or writes
//! a cluster. `execute::Turn` gathers the facts and sends the writes, for every command alike. Before the first unit,
//! [`namespace`] decides on the locks, the recovery and the checks.
//!
//! # The life of a unit
//!
//! ```text
//!             Pause           Copy             Commit          Mark, Mirror
//!  (no record) --> started --------> confirmed -----> committed -----------> deleting
//!       ^             |                  |                |                     |
//!       |             +---- BeginUndo ---+                | BeginUndo, if the   | DeleteMembers,
//!       |                      |                          | target has lost the | DeleteClusters,
//!       | Unpause,             v                          | Cluster and the     | Resume
//!       +-- RemoveCopies, -- undoing <--------------------+ source is whole     v
//!           Erase                                                       runs on the target
//! ```
//!
//! A restore has no source, so it goes from the commit straight to `Resume`. A standby takes a confirmed unit
//! back to "started" whenever its backup has changed. A `retire` begins at "committed". A backup has no
//! target: it reads the paused unit, and unpauses it. Once every unit is at rest, [`ending`] says
//! where the shared objects go, and [`shared`] takes each of them there.
//!
//! A record says what was decided, and is no evidence of what is there. So each delete and each
//! unpause also needs facts that were just read from the clusters. Where those are missing or
//! against it, the action is a [`Stop`], which names the way on.
//!
//! # Glossary
//!
//! | Word | Meaning |
//! |---|---|
//! | unit | A Cluster with all that belongs to it, or several Clusters that cannot be parted |
//! | member | An object of a unit |
//! | shared object | An object of the move that belongs to no one unit, such as a ClusterClass |
//! | exclusive | Said of a shared object that must not run on both sides, such as a BareMetalHost |
//! | original, copy | An object on the source, and its counterpart that the move made on the target |
//! | record | A unit's entry in the journal |
//! | mirror | The target's copy of a move's record |
//! | inventory | The names of all that a unit consisted of when its copy was confirmed |
//! | mark | An annotation of ours; `model::marks` lists them |
//! | commit | The decision that a unit will run on the target |
//! | release | Deleting a committed unit from the source |
//! | hand over | Taking our marks off a copy, which lets the target's controllers run it |
//! | undo | Letting a unit run on the source again, and removing its copies |
//! | fence | An admission policy that keeps finalizers off the objects marked for deletion |
//!
//! # Why this order
//!
//! Paths are in kubernetes-sigs/cluster-api at v1.13, unless another repository is named.
//!
//! - **The record comes before the pause**, so that any later run can put the pause back.
//! - **The copy is confirmed after the controllers have acknowledged the pause.** Each works from
//!   a cache, and goes on until it has seen the pause (`util/paused/paused.go`).
//! - **The mirror is created before the commit.** A quota or a policy that refuses it then costs
//!   an undo. After the commit it would leave the Cluster paused on both sides.
//! - **The originals are marked before the mirror says "committed".** That word lets the target
//!   resume the unit alone. The marks keep the source from doing so too, even with its journal gone.
//! - **Finalizers go before the delete, behind the fence.** Controllers put a missing finalizer
//!   back before they look at the pause (`util/finalizers/finalizers.go`), and some never look:
//!   siderolabs/sidero wipes the server of a MetalMachine that it sees terminate
//!   (`app/caps-controller-manager/controllers/metalmachine_controller.go`).
//! - **The Cluster is deleted last.** Some controllers take a missing Cluster for an unpaused one,
//!   such as `linodefirewall_controller.go` in linode/cluster-api-provider-linode.
//! - **The Cluster is unpaused last.** A control plane that runs without its CA makes a new one
//!   (`LookupOrGenerateCached` in `util/secret/certificates.go`).
//! - **An undo unpauses the source before it removes the copies**, which stay paused throughout.
//! - **Exclusive objects run on the target if any unit is committed, and else on the source.**
//!   Each side can tell that by itself, so two one-sided aborts cannot both let one run.

pub mod compressed;
pub mod ending;
mod facts;
mod inventory;
pub mod namespace;
mod record;
pub mod shared;
#[cfg(test)]
mod simulation;
pub mod steps;
pub mod stops;
pub mod unit;

pub use facts::*;
pub use inventory::Inventory;
pub use record::{ClusterRecord, Header, Standby, State, UnitRecord, now_millis};
