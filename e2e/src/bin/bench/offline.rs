//! Plans a fleet from files, with no server.

use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::Result;
use capi_move_e2e::measure::{Cost, cost};
use capi_move_e2e::{id, program};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use crate::NAMESPACE;

const OBJECTS_IN_FILE: usize = 1000;

pub async fn plan(mut objects: Vec<Value>, crds: &[Value], flags: &[String]) -> Result<Cost> {
    let api_version = |kind: &Value| {
        let spec = &crds.iter().find(|crd| crd["spec"]["names"]["kind"] == *kind)?["spec"];
        let stored = spec["versions"].as_array()?.iter().find(|version| version["storage"] == true)?;
        Some(format!("{}/{}", spec["group"].as_str()?, stored["name"].as_str()?))
    };
    for object in &mut objects {
        object["metadata"]["uid"] = id(object).into();
        object["metadata"]["namespace"] = NAMESPACE.into();
        let owners = object.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut);
        for owner in owners.into_iter().flatten() {
            owner["uid"] = id(owner).into();
            owner["apiVersion"] = api_version(&owner["kind"]).into();
        }
    }
    let folder = TempDir::with_prefix("capi-move-bench-")?;
    for (index, items) in objects.chunks(OBJECTS_IN_FILE).enumerate() {
        let mut file = BufWriter::new(File::create(folder.path().join(format!("{index}.json")))?);
        serde_json::to_writer(
            &mut file,
            &serde_json::json!({"apiVersion": "v1", "kind": "List", "items": items}),
        )?;
        file.flush()?;
    }
    drop(objects);
    cost(Command::new(program()?).args(["restore", "--dry-run"]).arg(folder.path()).args(flags)).await
}
