//! Writes objects to the artifacts folder, which is often published, without their secrets.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::remote::{group_and_version, name_of};
use crate::text;

const LEFT_OUT: &str = "(left out)";
const LAST_APPLIED: &str = "/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration";
const JOIN_TOKEN: &str = "/spec/joinConfiguration/discovery/bootstrapToken/token";

/// One file each, as `Kind.group/name.yaml`.
pub fn write(folder: &Path, objects: Vec<Value>) -> Result<()> {
    for object in objects.into_iter().map(redact) {
        let (group, _) = group_and_version(text(&object["apiVersion"]));
        let folder = folder.join(format!("{}.{group}", text(&object["kind"])).trim_end_matches('.'));
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(format!("{}.yaml", name_of(&object))), serde_saphyr::to_string(&object)?)?;
    }
    Ok(())
}

fn redact(mut object: Value) -> Value {
    if object["kind"] == "Secret"
        && let Some(Value::Object(data)) = object.get_mut("data")
    {
        for value in data.values_mut() {
            *value = LEFT_OUT.into();
        }
    }
    for place in [LAST_APPLIED, JOIN_TOKEN] {
        if let Some(value) = object.pointer_mut(place) {
            *value = LEFT_OUT.into();
        }
    }
    object
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_stay_and_values_go_wherever_they_are_kept() {
        let annotations = json!({"kubectl.kubernetes.io/last-applied-configuration": "hush"});
        let secret =
            json!({"kind": "Secret", "metadata": {"annotations": annotations}, "data": {"key": "hush"}});
        let join =
            json!({"spec": {"joinConfiguration": {"discovery": {"bootstrapToken": {"token": "hush"}}}}});
        assert_eq!(redact(secret.clone())["data"], json!({"key": LEFT_OUT}));
        assert!(!json!([redact(secret), redact(join)]).to_string().contains("hush"));
        let map = json!({"kind": "ConfigMap", "data": {"key": "plain"}});
        assert_eq!(redact(map.clone()), map);
    }
}
