//! Whether the source's controllers have had the pause.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::Value;

use crate::model::Object;
use crate::model::capi::{self, CLUSTER};
use crate::model::rules::{Trait, applies};

/// Its `Paused` condition, if that can be waited for. A template runs no server, and its controller
/// may never look at it again: CAPA reports on an AWSMachineTemplate only until it has its capacity.
pub fn answer(object: &Object) -> Option<Cow<'_, Value>> {
    let is_idle = object.key.is_template() && !object.has(Trait::PausedByAnnotation);
    if is_idle || object.has(Trait::SlowToAcknowledge) {
        return None;
    }
    capi::condition(object, "Paused")
}

/// By UID, the `Paused=True` conditions left over from an earlier pause of running objects.
pub fn stale_answers<'a>(running: impl IntoIterator<Item = &'a Object>) -> BTreeMap<String, Value> {
    let stale = |object: &Object| {
        let answer = answer(object).filter(|answer| answer["status"] == "True")?;
        object.annotation(capi::PAUSED).is_none().then(|| (object.uid().to_owned(), answer.into_owned()))
    };
    running.into_iter().filter_map(stale).collect()
}

pub fn is_stale(object: &Object, stale: &BTreeMap<String, Value>) -> bool {
    answer(object).is_some_and(|answer| stale.get(object.uid()) == Some(&*answer))
}

/// Whether it has a way to show that it is paused, and has not done so for this pause.
pub fn is_silent(object: &Object, stale: &BTreeMap<String, Value>) -> bool {
    let lacks_annotation = object.rule().awaits.iter().any(|awaits| {
        applies(object, &awaits.when, &awaits.unless)
            && awaits.annotations.iter().any(|name| object.annotation(name).is_none())
    });
    lacks_annotation
        || answer(object).is_some_and(|answer| {
            let behind = answer["observedGeneration"].as_i64().is_some_and(|seen| seen < object.generation());
            answer["status"] != "True" || is_stale(object, stale) || (behind && object.is(CLUSTER))
        })
}

pub fn blocks_move(object: &Object) -> bool {
    object.annotation(capi::BLOCK_MOVE).is_some()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::{object, of_group};

    #[test]
    fn only_a_fresh_true_is_an_answer() {
        let none = BTreeMap::new();
        let machine = object("Machine", "m");
        assert!(!is_silent(&machine, &none));
        assert!(is_silent(&machine.reporting("Paused", "False"), &none));
        assert!(!is_silent(&object("MachineHealthCheck", "h").reporting("Paused", "False"), &none));
        let template =
            |kind| of_group("infrastructure.cluster.x-k8s.io", kind, "t").reporting("Paused", "False");
        assert!(!is_silent(&template("AWSMachineTemplate"), &none));
        assert!(is_silent(&template("Metal3DataTemplate"), &none));
        let v1beta1 =
            machine.with("/status/v1beta2/conditions", json!([{"type": "Paused", "status": "False"}]));
        assert!(is_silent(&v1beta1, &none));

        let answered = machine.reporting("Paused", "True");
        assert!(!is_silent(&answered, &none));
        let stale = stale_answers([&answered]);
        assert!(is_silent(&answered, &stale));
        let again = json!([{"type": "Paused", "status": "True", "message": "new"}]);
        assert!(!is_silent(&machine.with("/status/conditions", again), &stale));
        assert!(stale_answers(&[answered.annotated(capi::PAUSED, "")]).is_empty());
    }

    #[test]
    fn a_cluster_must_answer_for_the_generation_that_holds_the_pause() {
        let answer = json!([{"type": "Paused", "status": "True", "observedGeneration": 2}]);
        let cluster = object("Cluster", "a").with("/status/conditions", answer);
        assert!(!is_silent(&cluster.with("/metadata/generation", 2), &BTreeMap::new()));
        assert!(is_silent(&cluster.with("/metadata/generation", 4), &BTreeMap::new()));
    }

    #[test]
    fn a_claimed_host_is_silent_until_its_provider_has_passed_the_pause_on() {
        let spare = of_group("metal3.io", "BareMetalHost", "h");
        let claimed = spare.with("/spec/consumerRef/kind", "Metal3Machine");
        let paused = claimed.annotated("baremetalhost.metal3.io/paused", "metal3.io/capm3");
        let by_user = claimed.annotated("baremetalhost.metal3.io/paused", "");
        let saved = paused.annotated("baremetalhost.metal3.io/status", "{}");
        let silent =
            [&spare, &claimed, &paused, &saved, &by_user].map(|host| is_silent(host, &BTreeMap::new()));
        assert_eq!(silent, [false, true, true, false, false]);
        assert!(blocks_move(&spare.annotated(capi::BLOCK_MOVE, "")) && !blocks_move(&spare));
    }
}
