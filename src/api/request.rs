//! A request as a value, which can be sent again, and which says how its failure is to be retried and worded.
//!
//! kube's builders give a message that can be sent once and says neither. They also cannot ask that a create be
//! validated strictly, or let a server without metadata listings answer in plain JSON.

use std::borrow::Cow;

use bytes::Bytes;
use http::{Method, Uri, header};
use kube::client::Body;
use kube::core::discovery::v2::ACCEPT_AGGREGATED_DISCOVERY_V2;
use serde_json::Value;

use crate::model::{Key, Kind, Object, Renaming};

const JSON: &str = "application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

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
    /// The server's cache may answer this listing.
    pub cached: bool,
    query: Vec<(String, String)>,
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
            cached: false,
            query: Vec::new(),
            body: Bytes::new(),
            accept: JSON,
        }
    }

    pub fn list(kind: &Kind, namespace: Option<&str>) -> Self {
        let action = match namespace {
            Some(name) if kind.namespaced => format!("list {} in {name}", kind.resource()),
            _ => format!("list {}", kind.resource()),
        };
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
        self.query.push((name.into(), value.into()));
        self
    }

    pub(super) fn with_query_of(mut self, uri: &Uri) -> Self {
        self.query.extend(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned());
        self
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(its, _)| its == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn is_watch(&self) -> bool {
        self.parameter("watch").is_some()
    }

    /// No older than any object of the kind that this client has read or written. It comes in one page, since many
    /// servers page only from etcd. For a listing from there, older ones decode every object whatever the selector.
    pub fn cached(self) -> Self {
        Self { cached: true, ..self }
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
        Self { accept: METADATA_LIST, ..self }
    }

    pub(super) fn is_metadata_only(&self) -> bool {
        self.accept == METADATA_LIST
    }

    /// Pages come one after another. A namespace may have many thousands of Secrets, whose outlines are small, while
    /// that of a custom resource has kilobytes of field managers.
    pub(super) fn page_size(&self) -> u32 {
        if self.is_metadata_only() && self.path.starts_with("/api/v1/") { 2000 } else { 200 }
    }

    pub fn aggregated_discovery(self) -> Self {
        Self { accept: ACCEPT_AGGREGATED_DISCOVERY_V2, ..self }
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
        // A watch's events hold single objects.
        let accept = if self.is_watch() && self.is_metadata_only() { METADATA } else { self.accept };
        let mut message = http::Request::builder()
            .method(self.method.clone())
            .uri(format!("{}{separator}{query}", self.path))
            .header(header::ACCEPT, accept)
            .header(header::CONTENT_TYPE, content);
        if self.is_watch() {
            // From Kubernetes 1.37 each event is a gzip member of its own, and tower-http decodes only the first.
            message = message.header(header::ACCEPT_ENCODING, "identity");
        }
        message.body(self.body.clone().into())
    }
}
