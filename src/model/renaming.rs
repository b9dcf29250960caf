//! `--to-namespace`. The engine goes by the source's names throughout, and objects are
//! translated on their way to the target and back.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Key, Object, guesses, mentions, path};

#[derive(Clone)]
pub struct Renaming {
    pub from: String,
    pub to: String,
    /// Objects that the source has in `to` already, such as a class there. They keep their names.
    pub native: BTreeSet<Key>,
}

impl Renaming {
    /// What `object` names in `to` already, as far as a guess goes. The kinds are not known, and play no part.
    pub fn guessed_natives(&self, object: &Object) -> Vec<Key> {
        let found = mentions::of(object, &|namespace, _| namespace == Some(&self.to));
        found.iter().map(|mention| Key::new(("", ""), &self.to, mention.name)).collect()
    }

    pub fn outward(&self, object: &Object) -> Object {
        translate(object, &self.from, &self.to, &BTreeSet::new())
    }

    pub fn inward(&self, object: Object) -> Object {
        if object.key.namespace == self.from {
            // A stranger in the target's namespace of the same name must not pass for a copy.
            return object.with_metadata("namespace", format!("{} on the target", self.from));
        }
        if self.native.contains(&object.key) {
            object
        } else {
            translate(&object, &self.to, &self.from, &self.native)
        }
    }
}

fn translate(object: &Object, old: &str, new: &str, except: &BTreeSet<Key>) -> Object {
    let mut json = object.json().clone();
    let mut rename = |pointer: &str| match json.pointer_mut(pointer) {
        Some(Value::String(text)) if text == old => *text = new.into(),
        _ => {}
    };
    rename(if object.is(("", "Namespace")) { "/metadata/name" } else { "/metadata/namespace" });
    for field in &object.rule().namespace_fields {
        for (at, _) in path::find(object.json(), field) {
            rename(&at);
        }
    }
    let links =
        || object.links().iter().filter(|link| link.key.namespace == old && !except.contains(&link.key));
    for at in links().filter_map(|link| link.at.as_ref()) {
        rename(&format!("{at}/namespace"));
        if at.ends_with("/classRef") {
            rename("/spec/topology/classNamespace");
        }
    }
    let is_meant = |namespace: Option<&str>, name: &str| {
        namespace == Some(old) && !except.iter().any(|native| native.name == name)
    };
    let mut guessed = mentions::with_status(object, &is_meant);
    guessed.retain(|mention| {
        let is_reference = if mention.is_in_status() {
            guesses::names_holder(mention)
        } else {
            guesses::is_reference(mention) || guesses::names_holder(mention)
        };
        is_reference && !mention.is_declared()
    });
    for at in guessed.iter().filter_map(|mention| mention.namespace_at.as_deref()) {
        rename(at);
    }
    let declared = links().filter_map(|link| Some((link.key.name.as_str(), link.at.as_ref()?)));
    for (name, at) in declared.chain(guessed.iter().map(|mention| (mention.name, &mention.at))) {
        if let Some(Value::String(joined)) = json.pointer_mut(at)
            && joined.contains('/')
        {
            *joined = format!("{new}/{name}");
        }
    }
    Object::new(&object.kind, json)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::{described, object, of_group};

    #[test]
    fn references_change_with_the_namespace_and_come_back_and_nothing_else_does() {
        let to = |name, namespace| json!({"kind": "Box", "name": name, "namespace": namespace});
        let spec = |own| {
            json!({
                "infrastructureRef": to("own", own), "identityRef": to("native", "new"), "otherRef": to("far", "keys"),
                "topology": {"class": "c", "classNamespace": own, "variables": [{"value": {"boxRef": to("v", "fleet")}}]},
                "chart": {"name": "cni", "namespace": "fleet"}, "note": "fleet",
            })
        };
        let native = [Key::new(("cluster.x-k8s.io", "Box"), "new", "native")].into();
        let renaming = Renaming { from: "fleet".into(), to: "new".into(), native };
        let cluster = object("Cluster", "fleet").with("/spec", spec("fleet"));
        let sent = renaming.outward(&cluster);
        assert_eq!((sent.key.to_string().as_str(), sent.at("/spec")), ("Cluster new/fleet", &spec("new")));
        assert_eq!(renaming.inward(sent).json(), cluster.json());
        assert_ne!(renaming.inward(cluster.clone()).key, cluster.key);
    }

    #[test]
    fn a_guessed_reference_changes_with_the_namespace_and_a_weak_one_does_not() {
        let spec = |own: &str| {
            json!({
                "credentialsRef": {"name": "a", "namespace": own}, "loginSecret": format!("{own}/b"),
                "secretName": "c", "secretNamespace": own, "endpoint": {"name": "d", "namespace": own},
                "tokenSecret": {"name": "native", "namespace": "new"}, "chart": {"name": "cni", "namespace": "fleet"},
            })
        };
        let cluster = of_group("boxes.test", "BoxCluster", "b").with("/spec", spec("fleet"));
        let cluster = described(&cluster, "/spec/endpoint", "Secret");
        let mut renaming = Renaming { from: "fleet".into(), to: "new".into(), native: BTreeSet::new() };
        renaming.native.extend(renaming.guessed_natives(&cluster));
        let sent = renaming.outward(&cluster);
        assert_eq!(sent.at("/spec"), &spec("new"));
        assert_eq!(renaming.inward(sent).json(), cluster.json());
    }

    #[test]
    fn a_providers_namespace_field_changes_only_if_it_names_the_old_one() {
        const OWNER: &str = "v1alpha1.tinkerbell.org/ownerNamespace";
        let renaming = Renaming { from: "fleet".into(), to: "new".into(), native: BTreeSet::new() };
        for (before, after) in [("fleet", "new"), ("other", "other")] {
            let hardware = of_group("tinkerbell.org", "Hardware", "h").labelled(OWNER, before);
            assert_eq!(renaming.outward(&hardware).label(OWNER), Some(after));
        }
    }
}
