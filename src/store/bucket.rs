//! Connects to a bucket, and says why a request has failed. No text of a reply is ever passed on: S3 repeats the
//! session token in its errors.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, io, iter};

use anyhow::{Context, Result, anyhow};
use object_store::aws::{AmazonS3Builder, Checksum};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{HttpClient, HttpConnector, HttpError, HttpErrorKind, ReqwestConnector};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::prefix::PrefixStore;
use object_store::{
    Certificate, ClientConfigKey, ClientOptions, ObjectStore, ObjectStoreScheme, RetryConfig, RetryError,
};
use url::Url;

use super::aws;

const TRUST: &str =
    "if the server has a private CA, give that CA's PEM file in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE";

#[derive(Clone)]
pub struct Connection {
    pub objects: Arc<dyn ObjectStore>,
    /// Of credentials from a profile. The library renews its own.
    pub expires: Option<SystemTime>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The server has asked for a pause.
    Busy,
    Network,
    /// It would be the same again: a lock, a policy, wrong credentials.
    Refused,
    Other,
}

/// Adds to the options that a builder has read from the environment.
#[derive(Debug)]
struct Connector {
    roots: Vec<Certificate>,
    timeout: Duration,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let timeout_of = |options: &ClientOptions| options.get_config_value(&ClientConfigKey::Timeout);
        let mut options =
            self.roots.iter().cloned().fold(options.clone(), ClientOptions::with_root_certificate);
        if timeout_of(&options) == timeout_of(&ClientOptions::default()) {
            options = options.with_timeout(self.timeout);
        }
        ReqwestConnector::default().connect(&options)
    }
}

/// Each builder reads its store's usual variables.
pub async fn connect(url: &Url, timeout: Duration) -> Result<Connection> {
    // The library would not repeat a write that has stalled, so the store does all the retrying.
    let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    let ((scheme, prefix), mut expires) = (ObjectStoreScheme::parse(url)?, None);
    let (url, mut connector) = (url.as_str(), Connector { roots: Vec::new(), timeout });
    let store: Arc<dyn ObjectStore> = match scheme {
        ObjectStoreScheme::AmazonS3 => {
            let (mut builder, settings) = (AmazonS3Builder::from_env(), aws::settings().await?);
            for (name, value) in settings.values {
                builder = builder.with_config(name, value);
            }
            // A bucket with Object Lock takes no upload without one.
            if env::var("AWS_REQUEST_CHECKSUM_CALCULATION")
                .map_or(true, |when| !when.eq_ignore_ascii_case("when_required"))
            {
                builder = builder.with_checksum_algorithm(Checksum::SHA256);
            }
            connector.roots = Certificate::from_pem_bundle(&settings.authorities)?;
            expires = settings.expires;
            Arc::new(builder.with_url(url).with_retry(once).with_http_connector(connector).build()?)
        }
        ObjectStoreScheme::GoogleCloudStorage => {
            let builder = GoogleCloudStorageBuilder::from_env().with_url(url).with_retry(once);
            // Its message may quote the file of credentials.
            Arc::new(builder.with_http_connector(connector).build().ok().context(
                "cannot use the GOOGLE_* settings; GOOGLE_APPLICATION_CREDENTIALS must name a file of the type \
                 service_account or authorized_user. With workload identity federation, leave it out and set \
                 GOOGLE_BEARER_TOKEN to what `gcloud auth print-access-token` prints",
            )?)
        }
        _ => {
            let builder = MicrosoftAzureBuilder::from_env().with_url(url).with_retry(once);
            Arc::new(builder.with_http_connector(connector).build().map_err(|error| anyhow!("{error}"))?)
        }
    };
    Ok(Connection { objects: Arc::new(PrefixStore::new(store, prefix)), expires })
}

pub fn explain(error: &object_store::Error) -> (Fault, String) {
    let causes = || iter::successors(error.source(), |&cause| cause.source());
    let reply = causes().find_map(|cause| cause.downcast_ref::<RetryError>());
    if let Some(status) = reply.and_then(RetryError::status) {
        let code =
            reply.and_then(RetryError::body).and_then(|body| body.split_once("<Code>")?.1.split_once('<'));
        let is_a_word = |code: &&str| code.len() <= 48 && code.chars().all(|c| c.is_ascii_alphabetic());
        let code = code.map(|(code, _)| code).filter(is_a_word).unwrap_or_default();
        let fault = match status.as_u16() {
            408 | 429 | 500 | 502.. => Fault::Busy,
            _ if code == "RequestTimeout" => Fault::Busy,
            _ => Fault::Refused,
        };
        return (fault, format!("the server answered {status} {code}").trim_end().into());
    }
    let last = causes().last().map(ToString::to_string).unwrap_or_default();
    match causes().find_map(|cause| cause.downcast_ref::<HttpError>()).map(HttpError::kind) {
        Some(_) if last.contains("UnknownIssuer") => (Fault::Other, format!("{last}; {TRUST}")),
        Some(_) if last.contains("certificate") => (
            Fault::Other,
            format!("{last}; check the server's certificate, the name in the address, and this clock"),
        ),
        Some(_)
            if ["169.254.169.254", "metadata.google"].iter().any(|host| error.to_string().contains(host)) =>
        {
            (Fault::Network, "no credentials were given, and this machine's cloud has none to offer".into())
        }
        Some(_) if last.contains("corrupt message") => (
            Fault::Other,
            "the server does not speak TLS; give its address with http://, and set AWS_ALLOW_HTTP=true"
                .into(),
        ),
        Some(_) if last.contains("scheme is not allowed") => {
            (Fault::Other, "an address with http:// needs AWS_ALLOW_HTTP=true".into())
        }
        Some(HttpErrorKind::InvalidRequest) => (Fault::Other, format!("{last}; check the address")),
        Some(HttpErrorKind::Timeout) => (Fault::Network, "no answer within the time for one request".into()),
        Some(_) => (Fault::Network, last),
        None if causes().any(|cause| cause.is::<io::Error>()) => (Fault::Other, last),
        // One file of a bulk delete is refused in a reply that says 200.
        None if error.to_string().contains("DeleteObjects request failed") => {
            (Fault::Refused, "the server refused it".into())
        }
        None => (
            Fault::Other,
            "the reply was not what such a store gives; check its address and the credentials".into(),
        ),
    }
}
