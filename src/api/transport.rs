//! Builds the HTTP client for one endpoint.
//!
//! kube's default stack speaks HTTP/1.1 only, which costs a TLS handshake for each concurrent
//! request, and it shows the cluster's client certificate to an `https` proxy.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri, header};
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tower::{BoxError, Service, ServiceBuilder};
use tower_http::decompression::DecompressionLayer;

use crate::kubeconfig::{Credentials, Endpoint, Proxy, is_loopback};

const USER_AGENT: &str = concat!("capi-move/", env!("CARGO_PKG_VERSION"));
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// How soon HTTP/2 gives up a connection that has died silently.
#[derive(Clone, Copy)]
pub struct Pings {
    after: Duration,
    timeout: Duration,
}

pub const REQUEST_PINGS: Pings = Pings { after: KEEP_ALIVE, timeout: Duration::from_secs(20) };
/// Nothing else tells a dead watch from a quiet one, and a follower has to know within its 20 s.
pub const WATCH_PINGS: Pings = Pings { after: Duration::from_secs(5), timeout: Duration::from_secs(10) };

pub fn client(endpoint: &Endpoint, credentials: &Credentials, pings: Pings) -> Result<Client> {
    #[cfg(test)]
    if let Some(client) = super::in_memory::client(endpoint) {
        return Ok(client);
    }
    let config = kube_config(endpoint, credentials)?;
    let mut tls = config.rustls_client_config().context("cannot set up TLS")?;
    if let Some((chain, key)) = &credentials.identity {
        tls.client_auth_cert_resolver = Arc::new(identity(chain, key)?);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEP_ALIVE));
    let Some(Proxy { url, login }) = endpoint.proxy.clone() else {
        return over(tcp, tls, &config, pings);
    };
    match url.scheme_str() {
        Some("http") => over(tunnel(url, login, tcp)?, tls, &config, pings),
        Some("https") => {
            let roots =
                HttpsConnectorBuilder::new().with_provider_and_native_roots(tls.crypto_provider().clone())?;
            let secured = roots.https_only().enable_http1().wrap_connector(tcp);
            over(tunnel(url, login, secured)?, tls, &config, pings)
        }
        _ => match (SocksV5::new(url, tcp), login) {
            (socks, Some((user, password))) => over(socks.with_auth(user, password), tls, &config, pings),
            (socks, None) => over(socks, tls, &config, pings),
        },
    }
}

fn kube_config(endpoint: &Endpoint, credentials: &Credentials) -> Result<Config> {
    let cluster = &endpoint.cluster;
    let mut config = Config::new(endpoint.server.clone());
    let encrypted = endpoint.server.scheme_str() == Some("https");
    let local = is_loopback(&endpoint.server) && endpoint.proxy.is_none();
    if let Some(pem) = endpoint.authority()? {
        let roots = certificates(&pem).context("the certificate authority is unusable")?;
        config.root_cert = Some(roots.iter().map(|root| root.to_vec()).collect());
    }
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    if config.accept_invalid_certs || !encrypted {
        // Keeps kube from loading the system's roots, which a small container lacks.
        config.root_cert = Some(Vec::new());
    }
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    config.disable_compression = cluster.disable_compression == Some(true);
    config.headers.push((header::USER_AGENT, HeaderValue::from_static(USER_AGENT)));

    let (user, auth) = (&endpoint.user, &mut config.auth_info);
    auth.impersonate.clone_from(&user.impersonate);
    auth.impersonate_uid.clone_from(&user.impersonate_uid);
    auth.impersonate_groups.clone_from(&user.impersonate_groups);
    auth.impersonate_user_extra.clone_from(&user.impersonate_user_extra);
    if encrypted || local {
        // kube panics on a token that cannot be a header.
        let unusable = |token: &String| HeaderValue::from_str(token).is_err();
        ensure!(!credentials.token.iter().any(unusable), "the token holds a control character");
        auth.token = credentials.token.clone().map(Into::into);
        auth.username.clone_from(&user.username);
        auth.password.clone_from(&user.password);
    }
    Ok(config)
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    found.ok().filter(|found| !found.is_empty()).context("it holds no PEM certificate")
}

/// rustls's own constructor parses the certificate, and refuses the X.509 v1 ones that
/// `openssl x509 -req` makes and API servers accept.
fn identity(chain: &[u8], key: &[u8]) -> Result<SingleCertAndKey> {
    let chain = certificates(chain).context("the client certificate is unusable")?;
    let key = (PrivateKeyDer::from_pem_slice(key).ok())
        .and_then(|key| rustls::crypto::ring::sign::any_supported_type(&key).ok())
        .context("the client key is not an RSA, P-256, P-384 or Ed25519 key in PEM")?;
    Ok(CertifiedKey::new(chain, key).into())
}

fn tunnel<C>(url: Uri, login: Option<(String, String)>, connector: C) -> Result<Tunnel<C>> {
    let tunnel = Tunnel::new(url, connector);
    let Some((user, password)) = login else { return Ok(tunnel) };
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
    Ok(tunnel.with_auth(basic.try_into()?))
}

fn over<C>(connector: C, tls: rustls::ClientConfig, config: &Config, pings: Pings) -> Result<Client>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: Into<BoxError>,
{
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name = ServerName::try_from(name.clone()).context("tls-server-name is unusable")?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let http: hyper_util::client::legacy::Client<_, Body> =
        hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .http2_keep_alive_interval(pings.after)
            .http2_keep_alive_timeout(pings.timeout)
            .build(https.enable_all_versions().wrap_connector(connector));
    // kube's message may quote the provider's settings.
    let auth = config.auth_layer().map_err(|_| anyhow!("the auth-provider is unusable"))?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(!config.disable_compression))
        .option_layer(auth)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, "default"))
}
