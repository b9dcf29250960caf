//! Turns kubeconfig files into an [`Endpoint`], by kubectl's rules.
//!
//! kube's own loader is not used: it fails on a missing file in a list, quotes secrets in
//! parse errors, sends loopback through a proxy and falls back to other credentials.

mod credentials;
mod exec;
mod file;
mod oidc;
mod proxy;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::BoxFuture;
use http::Uri;
use kube::config::{AuthInfo, Cluster, Kubeconfig};

pub use credentials::Credentials;
pub use proxy::{Proxy, is_loopback};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// One API server and the way to reach it. Holds credentials, so it has no `Debug`.
#[derive(Clone)]
pub struct Endpoint {
    pub server: Uri,
    /// Where it was found. Both are empty for a pod's service account.
    pub files: Vec<PathBuf>,
    pub context: String,
    pub namespace: String,
    pub proxy: Option<Proxy>,
    pub cluster: Cluster,
    pub user: AuthInfo,
    pub renewal: Option<Renewal>,
}

/// Reads a kubeconfig again that someone keeps renewing. `None` leaves the credentials as they were.
pub type Renewal = Arc<dyn Fn() -> BoxFuture<'static, Option<Endpoint>> + Send + Sync>;

/// Loads `path`, or with no path `$KUBECONFIG`, `~/.kube/config` or the pod's service account.
pub fn load(path: Option<&OsStr>, context: Option<&str>) -> Result<Endpoint> {
    let files = path.filter(|path| !path.is_empty()).map_or_else(|| Ok(default_files()), named_files)?;
    if files.is_empty() {
        let endpoint = if context.is_none() { in_cluster() } else { None };
        return endpoint.context("found no kubeconfig in $KUBECONFIG or ~/.kube/config");
    }
    let endpoint = from_files(&files, context)?;
    let (paths, context) = (files.clone(), endpoint.context.clone());
    let renewal: Renewal = Arc::new(move || {
        // A pipe can be read only once.
        let are_files = paths.iter().all(|path| path.is_file());
        let renewed = are_files.then(|| from_files(&paths, Some(&context)).ok()).flatten();
        Box::pin(async { renewed })
    });
    Ok(Endpoint { files, renewal: Some(renewal), ..endpoint })
}

fn from_files(files: &[PathBuf], context: Option<&str>) -> Result<Endpoint> {
    let configs: Result<Vec<_>> = files.iter().map(|path| file::read(path)).collect();
    select(&configs?, context).with_context(|| {
        let names: Vec<_> = files.iter().map(|f| f.display().to_string()).collect();
        format!("cannot use the kubeconfig {}", names.join(", "))
    })
}

pub fn has_default() -> bool {
    !default_files().is_empty() || in_cluster().is_some()
}

fn default_files() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => existing(&list),
        None => {
            Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config")).filter(|file| file.exists()))
        }
    }
}

/// A kubeconfig out of a Secret. Whoever can write that must not get to run a program on this
/// machine, or to send one of its files somewhere.
pub fn self_contained(bytes: &[u8]) -> Result<Endpoint> {
    let endpoint = select(&[file::parse(&crate::files::decode(bytes)?)?], None)?;
    let (user, cluster) = (&endpoint.user, &endpoint.cluster);
    let files =
        [&user.client_certificate, &user.client_key, &user.token_file, &cluster.certificate_authority];
    ensure!(
        user.exec.is_none() && user.auth_provider.is_none() && files.iter().all(|file| file.is_none()),
        "it runs a program or reads a file, which a kubeconfig from a Secret may not do"
    );
    Ok(endpoint)
}

fn named_files(path: &OsStr) -> Result<Vec<PathBuf>> {
    if Path::new(path).exists() {
        return Ok(vec![path.into()]);
    }
    // Someone who passes the kubeconfig's text for its path must not see it in a log.
    ensure!(
        !path.to_string_lossy().contains(['\n', '{']),
        "expected the path of a kubeconfig, but got what looks like its content"
    );
    let files = existing(path);
    ensure!(!files.is_empty(), "the kubeconfig {} does not exist", path.display());
    Ok(files)
}

fn existing(list: &OsStr) -> Vec<PathBuf> {
    env::split_paths(list).filter(|file| file.exists()).collect()
}

/// Of entries that share a name, the one in the earliest file counts.
fn select(configs: &[Kubeconfig], wanted: Option<&str>) -> Result<Endpoint> {
    let contexts = || configs.iter().flat_map(|config| &config.contexts);
    let known = || match contexts().map(|c| c.name.as_str()).collect::<Vec<_>>() {
        names if names.is_empty() => "it has no contexts".to_owned(),
        names => format!("its contexts are {}", names.join(", ")),
    };
    let current = configs.iter().find_map(|c| c.current_context.as_deref());
    let name = wanted
        .filter(|name| !name.is_empty())
        .or(current)
        .ok_or_else(|| anyhow!("it has no current context; {}", known()))?;
    let context = contexts()
        .find(|entry| entry.name == name)
        .and_then(|entry| entry.context.as_ref())
        .ok_or_else(|| anyhow!("it has no context {name:?}; {}", known()))?;
    let cluster = (configs.iter().flat_map(|config| &config.clusters))
        .find(|entry| entry.name == context.cluster)
        .and_then(|entry| entry.cluster.clone())
        .with_context(|| format!("context {name:?} names a missing cluster {:?}", context.cluster))?;
    let user = match &context.user {
        None => AuthInfo::default(),
        Some(user) => (configs.iter().flat_map(|config| &config.auth_infos))
            .find(|entry| &entry.name == user)
            .map(|entry| entry.auth_info.clone().unwrap_or_default())
            .with_context(|| format!("context {name:?} names a missing user {user:?}"))?,
    };
    let server = server_url(&cluster, &user)?;
    Ok(Endpoint {
        proxy: proxy::choose(&server, cluster.proxy_url.as_deref(), |name| env::var(name).ok())?,
        files: Vec::new(),
        context: name.into(),
        namespace: context.namespace.clone().unwrap_or_else(|| "default".into()),
        server,
        cluster,
        user,
        renewal: None,
    })
}

fn server_url(cluster: &Cluster, user: &AuthInfo) -> Result<Uri> {
    let server = cluster.server.as_deref().context("its cluster has no server")?.trim();
    let insecure = cluster.insecure_skip_tls_verify == Some(true);
    let has_authority =
        cluster.certificate_authority.is_some() || cluster.certificate_authority_data.is_some();
    ensure!(
        !(insecure && has_authority),
        "its cluster has both a certificate authority and insecure-skip-tls-verify"
    );
    let has_certificate = user.client_certificate.is_some() || user.client_certificate_data.is_some();
    let (scheme, rest) = match server.split_once("://") {
        Some(parts) => parts,
        None if insecure || has_authority || has_certificate => ("https", server),
        None => ("http", server),
    };
    match format!("{scheme}://{}", rest.trim_end_matches('/')).parse::<Uri>() {
        Ok(url) if url.authority().is_some_and(|a| a.as_str().contains('@')) => {
            bail!("its server URL holds a user name; put credentials under `users`")
        }
        Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) => Ok(url),
        _ => bail!("its server is not an http or https URL"),
    }
}

fn in_cluster() -> Option<Endpoint> {
    let host = env::var("KUBERNETES_SERVICE_HOST").ok()?;
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let port = env::var("KUBERNETES_SERVICE_PORT").ok()?;
    let namespace = std::fs::read_to_string(format!("{SERVICE_ACCOUNT}/namespace")).ok()?;
    Some(Endpoint {
        server: format!("https://{host}:{port}").parse().ok()?,
        files: Vec::new(),
        context: String::new(),
        namespace: namespace.trim().into(),
        proxy: None,
        cluster: Cluster {
            certificate_authority: Some(format!("{SERVICE_ACCOUNT}/ca.crt")),
            ..Cluster::default()
        },
        user: AuthInfo { token_file: Some(format!("{SERVICE_ACCOUNT}/token")), ..AuthInfo::default() },
        renewal: None,
    })
}
