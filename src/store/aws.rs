//! What an AWS profile says and the environment does not. The storage library reads only the environment.

use std::env;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use aws_config::Region;
use aws_config::profile::{self, ProfileFileCredentialsProvider};
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::files;

/// It holds credentials, so it has no `Debug`.
#[derive(Default)]
pub struct Settings {
    pub values: Vec<(Setting, String)>,
    /// In PEM, to be trusted beside the system's.
    pub authorities: Vec<u8>,
    pub expires: Option<SystemTime>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub async fn settings() -> Result<Settings> {
    for (name, usual) in
        [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")]
    {
        let path = variable(name).map(PathBuf::from).or(env::home_dir().map(|home| home.join(usual)));
        if let Some(path) = path.filter(|path| path.is_file()) {
            files::ensure_size(path.metadata()?.len(), files::SETTINGS)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
    }
    // The parser's message may quote a key.
    let profiles = profile::load(&Default::default(), &Default::default(), &Default::default(), None).await;
    let profiles = profiles
        .ok()
        .context("cannot read AWS's config or credentials file; `aws configure list` says why")?;

    let (mut settings, given) = (Settings::default(), AmazonS3Builder::from_env());
    let is_given = |setting| given.get_config_value(&setting).is_some_and(|value| !value.is_empty());
    for (setting, field) in [(Setting::Region, "region"), (Setting::Endpoint, "endpoint_url")] {
        if !is_given(setting) {
            settings.values.extend(profiles.get(field).map(|value| (setting, value.to_owned())));
        }
    }
    if let Some(path) = variable("AWS_CA_BUNDLE").or(profiles.get("ca_bundle").map(Into::into)) {
        settings.authorities =
            read_authorities(&path).with_context(|| format!("cannot use the CA bundle {path}"))?;
    }
    let is_named = variable("AWS_PROFILE").is_some();
    if is_given(Setting::AccessKeyId)
        || (!is_named && (profiles.is_empty() || is_given(Setting::WebIdentityTokenFile)))
    {
        return Ok(settings);
    }
    let name = profiles.selected_profile();
    let region = given.get_config_value(&Setting::Region).or(profiles.get("region").map(Into::into));
    match credentials(region, &settings.authorities).await? {
        Ok(found) => {
            settings.values.push((Setting::AccessKeyId, found.access_key_id().into()));
            settings.values.push((Setting::SecretAccessKey, found.secret_access_key().into()));
            settings.values.extend(found.session_token().map(|token| (Setting::Token, token.into())));
            settings.expires = found.expiry();
        }
        // A profile may have only a region, beside the machine's role.
        Err(CredentialsError::CredentialsNotLoaded(_))
            if !is_named || profiles.get_profile(name).is_some() => {}
        // The message may quote a server or a program.
        Err(_) => {
            bail!("the AWS profile {name:?} gives no credentials; `aws sts get-caller-identity` says why")
        }
    }
    Ok(settings)
}

/// AWS's client would panic on a certificate that it cannot use.
fn read_authorities(path: &str) -> Result<Vec<u8>> {
    let (pem, mut roots) = (files::read_text(path, files::SETTINGS)?.into_bytes(), RootCertStore::empty());
    for certificate in CertificateDer::pem_slice_iter(&pem) {
        certificate
            .ok()
            .and_then(|certificate| roots.add(certificate).ok())
            .context("a certificate in it is damaged")?;
    }
    ensure!(!roots.is_empty(), "it holds no PEM certificate");
    Ok(pem)
}

async fn credentials(
    region: Option<String>,
    authorities: &[u8],
) -> Result<Result<Credentials, CredentialsError>> {
    let tls = TlsContext::builder()
        .with_trust_store(TrustStore::default().with_pem_certificate(authorities))
        .build()?;
    let client = aws_smithy_http_client::Builder::new()
        .tls_provider(Provider::Rustls(CryptoMode::Ring))
        .tls_context(tls);
    let region = Region::new(region.unwrap_or_else(|| "us-east-1".into()));
    let config =
        ProviderConfig::without_region().with_region(Some(region)).with_http_client(client.build_https());
    Ok(ProfileFileCredentialsProvider::builder().configure(&config).build().provide_credentials().await)
}
