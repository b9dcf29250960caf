//! A request as a value, which can be sent again.

use std::borrow::Cow;

use bytes::Bytes;
use http::{Method, header};
use kube::client::Body;
use serde_json::Value;

use crate::model::{Key, Kind, Object, Renaming};

const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub path: String,
    /// What the request does, for messages: "create Machine fleet/a".
    pub action: String,
    /// The object's name, which a true "not found" repeats.
    pub name: Option<String>,
    /// The server's words about this request may quote a Secret's values.
    pub confidential: bool,
    /// It changes the cluster, so it needs the lock.
    pub writes: bool,
    /// An error that the server keeps giving is soon taken as final.
    pub impatient: bool,
    /// An error that one stored object causes is final at once.
    pub divisible: bool,
    /// The server's warnings about this request would mislead.
    pub muted: bool,
    /// The version that a write names as the one to replace.
    pub replaces: Option<String>,
    query: Vec<(&'static str, String)>,
    body: Bytes,
    accept: &'static str,
}

impl Request {
    pub fn new(method: Method, path: impl Into<String>, action: impl Into<String>) -> Self {
        Self {
            writes: method != Method::GET,
            method,
            path: path.into(),
            action: action.into(),
            name: None,
            confidential: false,
            impatient: false,
            divisible: false,
            muted: false,
            replaces: None,
            query: Vec::new(),
            body: Bytes::new(),
            accept: JSON,
        }
    }

    pub fn list(kind: &Kind, namespace: Option<&str>) -> Self {
        let place = namespace.filter(|_| kind.namespaced).map(|name| format!(" in {name}"));
        let action = format!("list {}{}", kind.resource(), place.unwrap_or_default());
        Self::new(Method::GET, kind.path(namespace), action)
    }

    pub fn object(method: Method, kind: &Kind, key: &Key) -> Self {
        let collection = kind.path(Some(&key.namespace));
        let (verb, path) = match method {
            Method::POST => ("create", collection),
            Method::GET => ("read", key.path_under(&collection)),
            Method::DELETE => ("delete", key.path_under(&collection)),
            _ => ("update", key.path_under(&collection)),
        };
        Self {
            name: Some(key.name.clone()),
            confidential: key.is_secret() && method != Method::GET,
            ..Self::new(method, path, format!("{verb} {key}"))
        }
    }

    pub fn query(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.query.push((name, value.into()));
        self
    }

    pub fn selector(self, labels: &str) -> Self {
        if labels.is_empty() { self } else { self.query("labelSelector", labels) }
    }

    pub fn replacing(self, object: &Object) -> Self {
        Self { replaces: Some(object.resource_version().into()), ..self }
    }

    pub fn body(self, body: &Value) -> Self {
        Self { body: body.to_string().into(), ..self }
    }

    /// An error must not read as if the write itself had been tried.
    pub fn dry_run(self) -> Self {
        let action = format!("check, by a dry run, that it may {}", self.action);
        Self { action, ..self.query("dryRun", "All").harmless() }
    }

    /// For a dry run or a review, which the server does not store.
    pub fn harmless(self) -> Self {
        Self { writes: false, ..self }
    }

    pub fn metadata_only(self) -> Self {
        let accept = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
        Self { accept, ..self }
    }

    /// The same for a watch, whose events hold single objects.
    pub fn metadata_only_events(self) -> Self {
        Self {
            accept: "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json",
            ..self
        }
    }

    pub fn aggregated_discovery(self) -> Self {
        let accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json";
        Self { accept, ..self }
    }

    pub fn impatient(self) -> Self {
        Self { impatient: true, ..self }
    }

    /// For a listing of every namespace, whose sender then turns to each by itself.
    pub fn divisible(self) -> Self {
        Self { divisible: true, ..self }
    }

    pub fn muted(self) -> Self {
        Self { muted: true, ..self }
    }

    /// With the namespace in its path and its description changed. The body is the caller's.
    pub(super) fn renamed(&self, renaming: Option<&Renaming>) -> Cow<'_, Self> {
        let Some(Renaming { from, to, .. }) = renaming else { return Cow::Borrowed(self) };
        let Some((root, rest)) = self.path.split_once("/namespaces/") else { return Cow::Borrowed(self) };
        let Some(rest) = rest.strip_prefix(from).filter(|rest| rest.is_empty() || rest.starts_with('/'))
        else {
            return Cow::Borrowed(self);
        };
        let word = |word: &str| match word.strip_prefix(from) {
            Some(name) if name.is_empty() || name.starts_with('/') => format!("{to}{name}"),
            _ => word.into(),
        };
        Cow::Owned(Self {
            path: format!("{root}/namespaces/{to}{rest}"),
            action: self.action.split(' ').map(word).collect::<Vec<_>>().join(" "),
            name: if rest.is_empty() { Some(to.clone()) } else { self.name.clone() },
            ..self.clone()
        })
    }

    pub(super) fn to_http(&self) -> http::Result<http::Request<Body>> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        let separator = if query.is_empty() { "" } else { "?" };
        let content = if self.method == Method::PATCH { "application/merge-patch+json" } else { JSON };
        http::Request::builder()
            .method(self.method.clone())
            .uri(format!("{}{separator}{query}", self.path))
            .header(header::ACCEPT, self.accept)
            .header(header::CONTENT_TYPE, content)
            .body(self.body.clone().into())
    }
}
