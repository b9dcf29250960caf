//! The status that travels, because no controller on the target would rebuild it.

use serde_json::{Map, Value};

use super::rules::Trait;
use super::{Object, capi, hosts};

/// These tell of the source's controller alone.
const OF_THE_CONTROLLER: [&str; 4] = ["conditions", "observedGeneration", "v1beta2", "deprecated"];

/// Cluster API's contract has the provider leave such an object, and its status, to an outside system.
pub fn is_managed_outside(object: &Object) -> bool {
    object.annotation(capi::MANAGED_BY).is_some() && object.key.group != capi::CORE && !object.kind.is_data()
}

pub fn is_carried(object: &Object) -> bool {
    if object.kind.status_is_data {
        return false;
    }
    object.has(Trait::CarriesStatus) || is_managed_outside(object) || hosts::is_held(object)
}

/// The fields of the status that its copy gets.
pub fn to_carry(object: &Object) -> Map<String, Value> {
    let Value::Object(mut status) = object.whole()["status"].take() else { return Map::new() };
    if !is_managed_outside(object) {
        status.retain(|name, _| !OF_THE_CONTROLLER.contains(&name.as_str()));
        return status;
    }
    // Its conditions go too, or it would never be Ready again. Only the pause of this move is not its own.
    status.remove("observedGeneration");
    if let Some(newer) = status.get_mut("v1beta2").and_then(Value::as_object_mut) {
        drop_pause(newer);
    }
    drop_pause(&mut status);
    status.retain(|_, field| field.as_object().is_none_or(|fields| !fields.is_empty()));
    status
}

fn drop_pause(status: &mut Map<String, Value>) {
    let Some(Value::Array(conditions)) = status.get_mut("conditions") else { return };
    conditions.retain(|condition| condition["type"] != "Paused");
    for condition in conditions.iter_mut().filter_map(Value::as_object_mut) {
        condition.remove("observedGeneration");
    }
    if conditions.is_empty() {
        status.remove("conditions");
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::{claimed_host, object, of_group};

    #[test]
    fn a_status_travels_only_where_nothing_would_rebuild_it() {
        let plain = of_group("infrastructure.cluster.x-k8s.io", "Box", "b").with("/status/ready", true);
        let reserved = plain.with("/status/machineRef/name", "m");
        for (object, expected) in [
            (plain.annotated(capi::MANAGED_BY, ""), true),
            (reserved.clone(), true),
            (plain.with("/spec/consumerRef/name", "m"), true),
            (reserved.owned_by(&object("Machine", "other")), false),
            (reserved.owned_by(&of_group("boxes.test", "BoxMachine", "m")), false),
            (plain.with("/status/machineRef/name", ""), false),
            (claimed_host("h"), false),
            (plain, false),
        ] {
            assert_eq!(is_carried(&object), expected, "{}", object.json());
        }
    }

    #[test]
    fn conditions_travel_only_for_an_outside_system_and_never_the_pause() {
        let cluster = of_group("boxes.test", "BoxCluster", "b").with("/status/ready", true);
        let cluster = cluster.reporting("Paused", "True").reporting("Ready", "True");
        assert_eq!(json!(to_carry(&cluster)), json!({"ready": true}));
        assert_eq!(
            json!(to_carry(&cluster.annotated(capi::MANAGED_BY, "terraform"))),
            json!({"ready": true, "conditions": [{"type": "Ready", "status": "True"}]})
        );
    }
}
