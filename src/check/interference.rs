//! What someone else did to the source during a move.

use super::{Check, Finding};
use crate::model::{Key, Object, Owner, Side};

pub fn changed(object: &Object, how: &str) -> Finding {
    Check::SourceChanged.error(how, "find out who did that, and then run the move again").about(&object.key)
}

pub fn made_again(object: &Object, fields: &str) -> Finding {
    let message = format!(
        "was created again on the source at {}, after it had moved, and differs from the target's at {fields}",
        object.created()
    );
    let remedy = "keep the one on the target. Stop whatever creates it on the source, make the source's equal to the target's, \
        and run this again. Delete it yourself only if it stands for no server or cloud resource";
    Check::SourceChanged.error(message, remedy).about(&object.key)
}

pub fn outlived(object: &Object) -> Finding {
    let message = "was deleted on the source during the move; its copy lives on";
    Check::SourceChanged.warning(message, "delete it on the target, if that was meant").about(&object.key)
}

/// For a Cluster that someone has deleted on the source after the point of no return.
pub fn deleted_after_commit(cluster: &Key) -> Finding {
    let message = "was deleted on the source by someone else after the point of no return. It has moved all the same, \
        and stays paused on the target; its servers keep running";
    let remedy = "find out who did that. To keep the Cluster, unpause it on the target. To destroy it, unpause it there \
        and then delete it";
    Check::SourceChanged.error(message, remedy).about(cluster)
}

/// For an object that was in no plan, and whose owner this run deletes.
pub fn detached(object: &Object, owner: Owner, side: Side) -> Finding {
    let message = format!(
        "appeared under {} while that was being removed from the {side}. It stays there, with no owner",
        owner.key(&object.key.namespace)
    );
    let remedy = "if its Cluster needs it, create it where that Cluster runs now; then delete this one";
    Check::LeftBehind.warning(message, remedy).about(&object.key)
}
