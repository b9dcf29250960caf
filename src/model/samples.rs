//! Short ways to write objects in unit tests.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::hints::Hints;
use super::table::Table;
use super::{Kind, Object, items};

/// An object in the namespace `fleet`, or in none if its kind starts with `Global`.
pub fn object(kind: &str, name: &str) -> Object {
    let group = match kind {
        "Secret" | "ConfigMap" => "",
        "ClusterResourceSet" | "ClusterResourceSetBinding" => "addons.cluster.x-k8s.io",
        _ if kind.contains("IP") => "ipam.cluster.x-k8s.io",
        _ => "cluster.x-k8s.io",
    };
    of_group(group, kind, name)
}

pub fn of_group(group: &str, kind: &str, name: &str) -> Object {
    static TABLE: LazyLock<Table> = LazyLock::new(|| Table::built_in().unwrap());
    let plural = format!("{}s", kind.to_lowercase());
    let metadata = json!({"name": name, "namespace": "fleet", "uid": format!("{kind}-{name}")});
    let kind = Kind::new(&format!("{group}/v1"), kind, &plural);
    let kind = if kind.name.starts_with("Global") { kind.cluster_scoped() } else { kind };
    Object::new(&TABLE.attach(&kind), json!({ "metadata": metadata }))
}

/// The object, of a kind whose CRD says that the field at `path` names a `kind`.
pub fn described(object: &Object, path: &str, kind: &str) -> Object {
    object.of_kind(
        &object.kind.with_hints(Hints { fields: [(path.into(), kind.into())].into(), ..Hints::default() }),
    )
}

impl Object {
    pub fn with(&self, pointer: &str, value: impl Into<Value>) -> Self {
        self.set(pointer.split('/').skip(1), value.into())
    }

    pub fn labelled(&self, name: &str, value: &str) -> Self {
        self.set(["metadata", "labels", name], value.into())
    }

    pub fn annotated(&self, name: &str, value: &str) -> Self {
        self.set(["metadata", "annotations", name], value.into())
    }

    pub fn owned_by(&self, owner: &Self) -> Self {
        let mut owners = items(self.at("/metadata/ownerReferences")).to_vec();
        let (version, key) = (owner.kind.api_version(), &owner.key);
        owners.push(json!({"apiVersion": version, "kind": key.kind, "name": key.name, "uid": owner.uid()}));
        self.with("/metadata/ownerReferences", owners)
    }

    pub fn reporting(&self, condition: &str, status: &str) -> Self {
        let mut conditions = items(self.at("/status/conditions")).to_vec();
        conditions.push(json!({"type": condition, "status": status}));
        self.with("/status/conditions", conditions)
    }

    fn set<'a>(&self, path: impl IntoIterator<Item = &'a str>, value: Value) -> Self {
        let mut json = self.json().clone();
        *path.into_iter().fold(&mut json, |place, name| &mut place[name]) = value;
        Self::new(&self.kind, json)
    }
}

pub const HOST_PAUSE: &str = "baremetalhost.metal3.io/paused";
pub const HOST_STATUS: &str = "baremetalhost.metal3.io/status";

/// A BareMetalHost of the Metal3Machine `m`, with no status.
pub fn claimed_host(name: &str) -> Object {
    let consumer =
        json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "Metal3Machine", "name": "m"});
    of_group("metal3.io", "BareMetalHost", name).with("/spec/consumerRef", consumer)
}

/// A provisioned one, as it arrives on a target.
pub fn copied_host(name: &str) -> Object {
    claimed_host(name).annotated(HOST_STATUS, r#"{"provisioning":{"state":"provisioned"}}"#)
}
