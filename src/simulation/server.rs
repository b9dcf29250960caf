//! As much of an API server as a move uses.

use std::collections::BTreeMap;

use http::{Method, Request};
use serde_json::{Value, json};

use crate::model::marks::OURS;
use crate::model::selector::Selector;
use crate::model::{capi, items, path, text};

/// Its resource, its namespace and its name.
pub type Place = (String, String, String);
pub type Reply = Result<Value, (u16, Value)>;

pub const CRDS: &str = "customresourcedefinitions";
const BUILT_IN: [(&str, &str); 3] =
    [("Secret", "secrets"), ("ConfigMap", "configmaps"), ("PersistentVolumeClaim", "persistentvolumeclaims")];

#[derive(Clone, Default)]
pub struct Server {
    pub name: &'static str,
    pub objects: BTreeMap<Place, Value>,
    version: u64,
    /// Seconds since the start, for the objects' creation times.
    pub clock: u64,
}

fn refusal(code: u16, reason: &str, name: &str, message: &str) -> (u16, Value) {
    (code, json!({"kind": "Status", "reason": reason, "message": message, "details": {"name": name}}))
}

fn not_found((resource, _, name): &Place) -> (u16, Value) {
    refusal(404, "NotFound", name, &format!("{resource} \"{name}\" not found"))
}

pub fn is_marked(object: &Value) -> bool {
    text(&object["metadata"]["annotations"][capi::DELETE_FOR_MOVE]).starts_with(&format!("{OURS}/"))
}

pub fn finalizers(object: &Value) -> &[Value] {
    items(&object["metadata"]["finalizers"])
}

/// The object or the collection that a path names, and whether it is the object's status.
fn place_of(path: &str) -> (Place, bool) {
    let words: Vec<_> = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
    let (namespace, rest) = match words[..] {
        ["namespaces", namespace, _, ..] => (namespace, &words[2..]),
        _ => ("", &words[..]),
    };
    ((rest[0].into(), namespace.into(), rest.get(1).copied().unwrap_or_default().into()), rest.len() > 2)
}

impl Server {
    pub fn new(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }

    /// With the name of the fence, if this API server has loaded one.
    pub fn answer(&mut self, request: &Request<Value>, fence: Option<&str>) -> Reply {
        match request.uri().path() {
            "/version" => return Ok(json!({"minor": "34"})),
            root @ ("/api" | "/apis") => return Ok(self.discovery(root == "/api")),
            path if path.ends_with("/selfsubjectaccessreviews") => {
                return Ok(json!({"status": {"allowed": true}}));
            }
            path if path.ends_with("/events") => return Ok(json!({})),
            _ => {}
        }
        let query: BTreeMap<_, _> =
            form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()).collect();
        let ((mut place, is_status), body) = (place_of(request.uri().path()), request.body());
        let is_dry = query.contains_key("dryRun");
        if request.method() == Method::POST {
            place.2 = text(&body["metadata"]["name"]).into();
            return self.create(place, body.clone(), is_dry);
        }
        if query.contains_key("watch") {
            return Err(refusal(403, "Forbidden", "", "it is forbidden: User may not watch"));
        }
        if place.2.is_empty() {
            return Ok(self.list(&place, query.get("labelSelector").map(|labels| labels.parse().unwrap())));
        }

        let old = self.objects.get(&place).ok_or_else(|| not_found(&place))?;
        let named =
            if request.method() == Method::DELETE { &body["preconditions"] } else { &body["metadata"] };
        if ["uid", "resourceVersion"]
            .iter()
            .any(|field| named.get(field).is_some_and(|it| *it != old["metadata"][field]))
        {
            return Err(refusal(409, "Conflict", &place.2, "the object has been modified"));
        }
        let mut new = old.clone();
        match *request.method() {
            Method::GET => return Ok(new),
            Method::DELETE if is_dry => return Ok(new),
            Method::DELETE => return Ok(self.delete(&place)),
            Method::PUT => {
                new = body.clone();
                for field in ["uid", "generation", "creationTimestamp"] {
                    new["metadata"][field] = old["metadata"][field].clone();
                }
            }
            _ => path::apply(&mut new, body),
        }
        if !is_status && old.get("status") != new.get("status") {
            new["status"] = old["status"].clone();
        }
        let gains_finalizer = finalizers(&new).iter().any(|name| !finalizers(old).contains(name));
        if let Some(fence) = fence
            && gains_finalizer
            && is_marked(&new)
            && (is_dry || is_marked(old))
        {
            return Err(refusal(
                422,
                "Invalid",
                &place.2,
                &format!("ValidatingAdmissionPolicy '{fence}' denied request"),
            ));
        }
        Ok(if is_dry { new } else { self.store(place, new) })
    }

    pub fn create(&mut self, place: Place, mut object: Value, is_dry: bool) -> Reply {
        if self.objects.contains_key(&place) {
            return Err(refusal(409, "AlreadyExists", &place.2, "it already exists"));
        }
        object.as_object_mut().unwrap().remove("status");
        let metadata = &mut object["metadata"];
        metadata["uid"] = format!("{}-{}", self.name, self.version).into();
        metadata["creationTimestamp"] =
            k8s_openapi::jiff::Timestamp::from_second(self.clock as i64).unwrap().to_string().into();
        metadata["generation"] = 1.into();
        Ok(if is_dry { object } else { self.store(place, object) })
    }

    /// An object with a finalizer only begins to terminate.
    pub fn delete(&mut self, place: &Place) -> Value {
        let mut object = self.objects[place].clone();
        object["metadata"]["deletionTimestamp"] = "2000-01-01T00:00:00Z".into();
        self.store(place.clone(), object)
    }

    pub fn store(&mut self, place: Place, mut object: Value) -> Value {
        let is_edited = self.objects.get(&place).is_some_and(|old| old["spec"] != object["spec"]);
        self.version += 1;
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.retain(|_, value| ![json!(null), json!([]), json!({})].contains(value));
        metadata.insert("resourceVersion".into(), self.version.to_string().into());
        if is_edited {
            metadata["generation"] = (metadata["generation"].as_u64().unwrap_or_default() + 1).into();
        }
        if metadata.contains_key("deletionTimestamp") && !metadata.contains_key("finalizers") {
            self.objects.remove(&place);
        } else {
            self.objects.insert(place, object.clone());
        }
        object
    }

    pub fn of<'s>(&'s self, resource: &'s str) -> impl Iterator<Item = (&'s Place, &'s Value)> {
        self.objects.iter().filter(move |((its, ..), _)| its == resource)
    }

    fn list(&self, (resource, namespace, _): &Place, labels: Option<Selector>) -> Value {
        let mut listed = Vec::new();
        for ((_, its, _), object) in self.of(resource) {
            if (namespace.is_empty() || its == namespace)
                && labels.iter().all(|it| it.selects(&object["metadata"]["labels"]))
            {
                listed.push(object);
            }
        }
        json!({"metadata": {"resourceVersion": self.version.to_string()}, "items": listed})
    }

    /// The resource of a kind.
    pub fn resource_of(&self, kind: &str) -> String {
        let custom = self
            .of(CRDS)
            .map(|(_, crd)| &crd["spec"]["names"])
            .map(|it| (text(&it["kind"]), text(&it["plural"])));
        BUILT_IN.into_iter().chain(custom).find(|(its, _)| *its == kind).unwrap().1.into()
    }

    fn discovery(&self, is_core: bool) -> Value {
        let group = |name: &Value, version: &Value, kind: &str, resource: &str| {
            let resource = json!({"resource": resource, "responseKind": {"kind": kind}, "scope": "Namespaced", "verbs": ["list", "delete"]});
            json!({"metadata": {"name": name}, "versions": [{"version": version, "resources": [resource]}]})
        };
        let groups: Vec<_> = if is_core {
            BUILT_IN.iter().map(|(kind, resource)| group(&"".into(), &"v1".into(), kind, resource)).collect()
        } else {
            let specs = self.of(CRDS).map(|(_, crd)| &crd["spec"]);
            let of_crd = |spec: &Value| {
                let names = &spec["names"];
                group(
                    &spec["group"],
                    &spec["versions"][0]["name"],
                    text(&names["kind"]),
                    text(&names["plural"]),
                )
            };
            specs.map(of_crd).collect()
        };
        json!({"kind": "APIGroupDiscoveryList", "items": groups})
    }
}
