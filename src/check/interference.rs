//! What someone else did to the source during a move.

use super::{Check, Finding};
use crate::model::Object;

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
