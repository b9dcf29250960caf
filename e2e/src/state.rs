//! The objects of a namespace, in a form in which two sides can be compared.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::text;

/// By `Kind/name`.
#[derive(Clone, Default)]
pub struct State(pub BTreeMap<String, Value>);

impl State {
    pub fn ids(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }

    pub fn filtered(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(id, _)| keep(id))
                .map(|(id, object)| (id.clone(), object.clone()))
                .collect(),
        )
    }

    pub fn renamed(&self, from: &str, to: &str) -> Self {
        Self(self.0.iter().map(|(id, object)| (id.clone(), renamed(object, from, to))).collect())
    }

    pub fn uids(&self) -> Vec<&str> {
        self.0.values().map(|object| text(&object["metadata"]["uid"])).collect()
    }

    /// All that a move must carry. Each UID becomes the name of its object, so one that points
    /// nowhere shows as a difference, in owner references and field managers alike.
    fn portable(&self) -> Result<BTreeMap<&str, Value>> {
        let names: BTreeMap<_, _> = self.uids().into_iter().zip(self.ids()).collect();
        let mut portable = BTreeMap::new();
        for (id, object) in &self.0 {
            let owners =
                crate::items(&object["metadata"]["ownerReferences"]).iter().map(|owner| text(&owner["uid"]));
            let json = owners
                .fold(object.to_string(), |json, uid| json.replace(uid, names.get(uid).unwrap_or(&uid)));
            let mut object: Value = serde_json::from_str(&json)?;
            object["status"] = Value::Null;
            let metadata = &mut object["metadata"];
            for field in ["uid", "resourceVersion", "creationTimestamp", "generation"] {
                metadata[field] = Value::Null;
            }
            let mut managers = crate::items(&metadata["managedFields"]).to_vec();
            managers.retain(|entry| entry["subresource"] != "status");
            for entry in &mut managers {
                entry["time"] = Value::Null;
            }
            managers.sort_by_key(Value::to_string);
            metadata["managedFields"] = managers.into();
            if let Some(Value::Array(owners)) = metadata.get_mut("ownerReferences") {
                owners.sort_by_key(Value::to_string);
            }
            portable.insert(id.as_str(), object);
        }
        Ok(portable)
    }

    pub fn ensure_same(&self, expected: &Self) -> Result<()> {
        if self.ids() != expected.ids() {
            bail!("expected the objects {:?}\nbut found {:?}", expected.ids(), self.ids());
        }
        for ((id, found), expected) in self.portable()?.into_iter().zip(expected.portable()?.into_values()) {
            if found != expected {
                bail!("{id} differs\nexpected {expected}\nfound    {found}");
            }
        }
        Ok(())
    }
}

/// As an object would be if only its namespace had changed, in its references too.
pub fn renamed(object: &Value, from: &str, to: &str) -> Value {
    match object {
        Value::Array(items) => items.iter().map(|item| renamed(item, from, to)).collect(),
        Value::Object(fields) => (fields.iter())
            .map(|(name, field)| {
                (
                    name,
                    if name == "namespace" && field == from { to.into() } else { renamed(field, from, to) },
                )
            })
            .collect(),
        other => other.clone(),
    }
}
