//! OCI images made by hand, as an archive or behind a registry on loopback.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use capi_move_e2e::nodes::{random_layer, sha256, tar};
use capi_move_e2e::server::Server;
use capi_move_e2e::text;
use http::Response;
use serde_json::{Value, json};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub const NATIVE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
pub const FOREIGN: &str = "s390x";

/// Blobs by digest. The methods that add some return a descriptor.
#[derive(Default)]
pub struct Store(BTreeMap<String, Bytes>);

impl Store {
    fn add(&mut self, media_type: &str, content: impl Into<Bytes>) -> Value {
        let content = content.into();
        let (digest, size) = (format!("sha256:{}", sha256(&content)), content.len());
        self.0.insert(digest.clone(), content);
        json!({"mediaType": media_type, "digest": digest, "size": size})
    }

    pub fn image(&mut self, architecture: &str) -> Result<Value> {
        self.image_with(architecture, 1024, |_| {})
    }

    /// One that containerd stores and names, and then fails to unpack.
    pub fn broken_image(&mut self) -> Result<Value> {
        let wrong = format!("sha256:{}", sha256(b"another layer"));
        self.image_with(NATIVE, 1024, |config| config["rootfs"]["diff_ids"][0] = wrong.into())
    }

    pub fn image_with(
        &mut self,
        architecture: &str,
        bytes: usize,
        edit: impl FnOnce(&mut Value),
    ) -> Result<Value> {
        let layer = self.add("application/vnd.oci.image.layer.v1.tar", random_layer(bytes)?);
        let platform = json!({"os": "linux", "architecture": architecture});
        let mut config = platform.clone();
        config["rootfs"] = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        edit(&mut config);
        let config = self.add("application/vnd.oci.image.config.v1+json", config.to_string());
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]});
        let mut descriptor = self.add(MANIFEST, manifest.to_string());
        descriptor["platform"] = platform;
        Ok(descriptor)
    }

    pub fn index(&mut self, manifests: &[Value]) -> Value {
        self.add(INDEX, json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).to_string())
    }

    pub fn archive(&self, name: &str, mut root: Value) -> Result<Vec<u8>> {
        root["annotations"] = json!({ "io.containerd.image.name": name });
        let blobs =
            self.0.iter().map(|(digest, blob)| (format!("blobs/{}", digest.replace(':', "/")), blob.clone()));
        let rest = [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [root]})),
        ];
        tar(&blobs.chain(rest.map(|(path, file)| (path.into(), file.to_string().into()))).collect::<Vec<_>>())
    }

    /// Serves every blob by its digest, and `manifest` under `tag`, in any repository.
    pub async fn serve(mut self, tag: &str, manifest: &Value) -> Result<Server> {
        self.0.insert(tag.into(), self.0[text(&manifest["digest"])].clone());
        let blobs = Arc::new(self.0);
        Server::of_requests(0, None, move |request| {
            let wanted = request.uri().path().rsplit('/').next().unwrap_or_default();
            let reply = Response::builder().header("docker-distribution-api-version", "registry/2.0");
            let reply = match blobs.get(wanted) {
                Some(blob) => (reply.header("content-type", MANIFEST).header("content-length", blob.len()))
                    .header("docker-content-digest", format!("sha256:{}", sha256(blob)))
                    .body(blob.clone()),
                None if wanted.is_empty() => reply.body(Bytes::new()),
                None => (reply.status(404).header("content-type", "application/json")).body(
                    r#"{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}"#.into(),
                ),
            };
            async { Ok(reply?) }
        })
        .await
    }
}

/// An archive of one small image.
pub fn archive(name: &str, architecture: &str) -> Result<Vec<u8>> {
    let mut store = Store::default();
    let root = store.image(architecture)?;
    store.archive(name, root)
}
