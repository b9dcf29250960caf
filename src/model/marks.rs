//! The annotations that a move leaves while it runs. Each says by its name or its value that
//! it is ours, so a later run can tell it from a user's with no other record.
//!
//! They are part of the journal's format: a later release must still read them.

use serde_json::{Map, Value, json};

use super::capi::{CLUSTER, DELETE_FOR_MOVE, PAUSED, is_paused};
use super::rules::Trait;
use super::{Object, finalizers, guard, path};

/// On a Cluster that we paused. Its value is what `spec.paused` was: `unset` or `false`.
pub const PAUSED_FROM: &str = "capi-move/paused-from";
/// On a copy that no other copy of its unit owns. Its value is a [`MoveId`]. A shared copy that several
/// namespaces of one source need has all of theirs, with commas between.
pub const COPY: &str = "capi-move/copy";
/// On a shared copy: the digest of what was copied, which shows which side has changed it since.
pub const DIGEST: &str = "capi-move/digest";
/// On an object whose guard we set: where that is, what was there, and who managed it.
pub const GUARD: &str = "capi-move/guard";
/// On an object marked for deletion: the finalizers that we took off, and who managed them.
pub const FINALIZERS: &str = "capi-move/finalizers";
/// Wakes a controller that does not watch its Cluster.
pub const NUDGE: &str = "capi-move/nudge";
/// Our value for Cluster API's paused annotation, and the start of our delete-for-move.
pub const OURS: &str = "capi-move";
/// The label of a journal's ConfigMaps, which are no part of any move.
pub const JOURNAL: &str = "capi-move/journal";
/// What an API server allows the names and values of one object's annotations, in bytes.
const MOST_ANNOTATIONS: usize = 256 << 10;

/// Says which move made a copy, and for which unit: `<source>/<namespace>[/<unit>]`.
#[derive(Clone)]
pub struct MoveId(String);

impl MoveId {
    pub fn new(source: &str, namespace: &str) -> Self {
        Self(format!("{source}/{namespace}"))
    }

    pub fn unit(&self, name: &str) -> Self {
        Self(format!("{}/{name}", self.0))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_on(&self, object: &Object) -> bool {
        holders(object).any(|holder| holder == self.0)
    }

    /// The patch that adds this move to those that need a shared copy, if they are from the same source.
    /// The last of them to be undone removes it, and the first to finish hands it over.
    pub fn join(&self, copy: &Object) -> Option<Value> {
        let (source, _) = self.0.split_once('/')?;
        let is_neighbour = |holder: &str| holder.rsplit_once('/').is_some_and(|(its, _)| its == source);
        let mark = copy.annotation(COPY)?;
        if self.is_on(copy) || !holders(copy).all(is_neighbour) {
            return None;
        }
        match cancel_deletion(copy) {
            // Its one holder is being undone.
            Some(cancel) => both(Some(cancel), Some(annotate(COPY, self.as_str()))),
            None => Some(annotate(COPY, format!("{mark},{}", self.0))),
        }
    }

    /// The patch that leaves a shared copy to the other moves that need it, if there are any.
    pub fn leave(&self, copy: &Object) -> Option<Value> {
        let others: Vec<_> = holders(copy).filter(|&holder| holder != self.0).collect();
        (self.is_on(copy) && !others.is_empty()).then(|| annotate(COPY, others.join(",")))
    }

    /// Whether this move has marked it as a copy, shared or of any unit.
    pub fn has_made(&self, object: &Object) -> bool {
        self.is_on(object) || self.unit_of(object).is_some()
    }

    /// The unit of this move that a copy was made for.
    pub fn unit_of<'a>(&self, object: &'a Object) -> Option<&'a str> {
        object.annotation(COPY)?.strip_prefix(&self.0)?.strip_prefix('/')
    }
}

fn holders(copy: &Object) -> impl Iterator<Item = &str> {
    copy.annotation(COPY).into_iter().flat_map(|mark| mark.split(','))
}

/// The objects that are deleted together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Group<'a> {
    Unit(&'a str),
    Shared,
}

/// The source and the namespace that a copy's mark names.
pub fn origin(copy: &Object) -> Option<(&str, &str)> {
    let mut parts = holders(copy).next()?.split('/');
    parts.next().zip(parts.next())
}

pub fn is_ours(name: &str, value: &Value) -> bool {
    match name {
        PAUSED_FROM | COPY | DIGEST | GUARD | FINALIZERS | NUDGE => true,
        PAUSED => value == OURS,
        DELETE_FOR_MOVE => value.as_str().is_some_and(|value| value.starts_with(OURS)),
        _ => false,
    }
}

/// Our marks on an object.
pub fn on(object: &Object) -> Map<String, Value> {
    let annotations = object.metadata()["annotations"].as_object().into_iter().flatten();
    annotations.filter(|(name, value)| is_ours(name, value)).map(|(n, v)| (n.clone(), v.clone())).collect()
}

pub fn paused_by_us(cluster: &Object) -> bool {
    cluster.annotation(PAUSED_FROM).is_some()
}

pub fn paused_by_user(object: &Object) -> bool {
    object.is(CLUSTER) && is_paused(object) && !paused_by_us(object)
}

pub fn has_any(object: &Object) -> bool {
    let is_mark = |name: &str| match name {
        PAUSED | DELETE_FOR_MOVE => is_ours(name, &object.annotation(name).into()),
        _ => is_ours(name, &Value::Null),
    };
    object.annotation_names().into_iter().any(is_mark)
}

/// What an object is about to be deleted with, if it is marked for deletion.
pub fn deleted_with(object: &Object) -> Option<Group<'_>> {
    let unit = object.annotation(DELETE_FOR_MOVE)?.strip_prefix(OURS)?.strip_prefix('/')?;
    Some(if unit.is_empty() { Group::Shared } else { Group::Unit(unit) })
}

pub fn annotate(name: &str, value: impl Into<Value>) -> Value {
    json!({ "metadata": { "annotations": { name: value.into() } } })
}

/// The patch that pauses a running Cluster and notes how to put it back.
pub fn pause(cluster: &Object) -> Option<Value> {
    let was = if cluster.at("/spec/paused").is_null() { "unset" } else { "false" };
    let mut patch = annotate(PAUSED_FROM, was);
    patch["spec"] = json!({ "paused": true });
    (!is_paused(cluster)).then_some(patch)
}

/// The patch that pauses a Cluster as its user would. It leaves no mark, so no later run takes the pause for one to lift.
pub fn pause_for_good(cluster: &Object) -> Option<Value> {
    let patch = json!({ "spec": { "paused": true } });
    match (paused_by_us(cluster), is_paused(cluster)) {
        (true, _) => both(Some(patch), Some(annotate(PAUSED_FROM, ()))),
        (false, is_paused) => (!is_paused).then_some(patch),
    }
}

/// The patch that pauses any other object, unless someone has.
pub fn pause_object(object: &Object) -> Option<Value> {
    object.annotation(PAUSED).is_none().then(|| annotate(PAUSED, OURS))
}

/// The patch that wakes an object's controller.
pub fn nudge(object: &Object, stamp: &str) -> Option<Value> {
    (object.annotation(NUDGE) != Some(stamp)).then(|| annotate(NUDGE, stamp))
}

/// The patch that stills an object which its Cluster's pause does not reach.
pub fn pause_or_guard(object: &Object) -> Option<Value> {
    let pause = if object.has(Trait::PausedByAnnotation) { pause_object(object) } else { None };
    both(pause, guard::set(object))
}

/// Two patches as one.
pub fn both(one: Option<Value>, other: Option<Value>) -> Option<Value> {
    [one, other].into_iter().flatten().reduce(|mut joined, next| {
        path::join(&mut joined, &next);
        joined
    })
}

/// The patch that makes an object safe to delete. Every other annotation stays: some of them
/// are all that keeps a provider from wiping hardware.
pub fn for_deletion(object: &Object, group: Group) -> Option<Value> {
    let mut patch = match group {
        Group::Unit(unit) => annotate(DELETE_FOR_MOVE, format!("{OURS}/{unit}")),
        Group::Shared => annotate(DELETE_FOR_MOVE, format!("{OURS}/")),
    };
    let safe = if object.is(CLUSTER) {
        // Never the annotation: some providers drop all events of a Cluster that has it.
        patch["spec"] = json!({ "paused": true });
        is_paused(object)
    } else {
        patch["metadata"]["annotations"][PAUSED] = object.annotation(PAUSED).unwrap_or(OURS).into();
        object.annotation(PAUSED).is_some()
    };
    let marks = both((!safe || deleted_with(object) != Some(group)).then_some(patch), guard::set(object));
    // One that is terminating would go at once, before the objects that it owns.
    let finalizers = if object.is_terminating() { None } else { finalizers::take(object) };
    both(Some(marks?), finalizers)
}

/// How many bytes of annotations an object has too many for all our marks to fit beside them.
pub fn lacking_room(object: &Object, group: Group) -> usize {
    let size = |name: &&str| name.len() + object.annotation(name).map_or(0, str::len);
    let own: usize = object.annotation_names().iter().map(size).sum();
    if own < MOST_ANNOTATIONS / 2 {
        return 0;
    }
    // A copy's mark names the source and the namespace, and there may be a nudge and a digest too.
    let others = 512;
    let patch = for_deletion(object, group).unwrap_or_default();
    (own + patch["metadata"]["annotations"].to_string().len() + others).saturating_sub(MOST_ANNOTATIONS)
}

/// The patch that calls a delete off. The fence lets finalizers back only as the mark goes.
pub fn cancel_deletion(object: &Object) -> Option<Value> {
    both(deleted_with(object).map(|_| annotate(DELETE_FOR_MOVE, ())), finalizers::put_back(object))
}

/// The patch that takes off every mark of ours, and puts our pause and guard back as they were.
pub fn removal(object: &Object) -> Option<Value> {
    let marks: Map<_, _> = on(object).into_iter().map(|(name, _)| (name, Value::Null)).collect();
    if marks.is_empty() {
        return None;
    }
    let mut patch = json!({ "metadata": { "annotations": marks } });
    if let Some(was) = object.annotation(PAUSED_FROM)
        && is_paused(object)
    {
        patch["spec"] = json!({ "paused": (was == "false").then_some(false) });
    }
    both(Some(patch), guard::revert(object))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    #[test]
    fn a_shared_copy_is_held_by_each_namespace_of_its_source_until_the_last_leaves() {
        let [a, ab, foreign] =
            [("uid", "a"), ("uid", "ab"), ("other", "b")].map(|(from, name)| MoveId::new(from, name));
        let copy = object("ClusterClass", "c").annotated(COPY, ab.as_str());
        assert!(!a.is_on(&copy) && ab.join(&copy).or(foreign.join(&copy)).or(ab.leave(&copy)).is_none());
        assert!(a.join(&copy.clone().annotated(COPY, ab.unit("x").as_str())).is_none());

        let held = copy.patched(&a.join(&copy).unwrap());
        assert!(a.is_on(&held) && ab.is_on(&held) && ab.unit_of(&held).is_none());
        assert_eq!(origin(&held), Some(("uid", "ab")));
        assert_eq!(held.patched(&ab.leave(&held).unwrap()).annotation(COPY), Some("uid/a"));

        let going = copy.patched(&for_deletion(&copy, Group::Shared).unwrap());
        let saved = going.patched(&a.join(&going).unwrap());
        assert_eq!((saved.annotation(COPY), deleted_with(&saved)), (Some("uid/a"), None));
    }

    #[test]
    fn a_users_pauses_are_neither_claimed_nor_lifted() {
        let cluster = object("Cluster", "a").with("/spec/paused", true);
        assert_eq!((pause(&cluster), removal(&cluster)), (None, None));
        let machine = object("Machine", "m").annotated(PAUSED, "mine").annotated(DELETE_FOR_MOVE, "");
        assert_eq!((pause_object(&machine), removal(&machine)), (None, None));
        assert_eq!(
            for_deletion(&machine, Group::Unit("a")).unwrap()["metadata"]["annotations"][PAUSED],
            "mine"
        );
    }

    #[test]
    fn our_pause_goes_back_to_what_it_was() {
        for (was, restored) in [("unset", Value::Null), ("false", json!(false))] {
            let cluster = object("Cluster", "a").with("/spec/paused", true).annotated(PAUSED_FROM, was);
            assert_eq!(removal(&cluster).unwrap()["spec"], json!({ "paused": restored }));
        }
    }

    #[test]
    fn a_move_id_does_not_match_a_namespace_that_starts_alike() {
        let move_id = MoveId::new("uid", "fleet");
        let copy = |value| object("Secret", "s").annotated(COPY, value);
        assert_eq!(move_id.unit_of(&copy("uid/fleet/a")), Some("a"));
        assert_eq!(move_id.unit_of(&copy("uid/fleet-2/a")), None);
        assert!(!move_id.is_on(&copy("uid/fleet/a")));
    }

    #[test]
    fn each_mark_is_written_once_and_then_lifted() {
        type Mark = fn(&Object) -> Option<Value>;
        let marks: [(&str, Mark); 5] = [
            ("Cluster", pause),
            ("Machine", pause_object),
            ("ClusterResourceSet", pause_or_guard),
            ("Machine", |object| nudge(object, "1")),
            ("Machine", |object| for_deletion(object, Group::Unit("a"))),
        ];
        for (kind, mark) in marks {
            let before = object(kind, "o");
            let marked = before.patched(&mark(&before).unwrap());
            assert_eq!(mark(&marked), None, "{kind}");
            assert_eq!(removal(&marked.patched(&removal(&marked).unwrap())), None, "{kind}");
        }
    }

    #[test]
    fn an_object_whose_pause_was_taken_off_is_not_safe_to_delete() {
        for kind in ["Cluster", "Machine"] {
            let marked = object(kind, "o").annotated(DELETE_FOR_MOVE, "capi-move/a");
            assert!(for_deletion(&marked, Group::Unit("a")).is_some());
        }
    }
}
