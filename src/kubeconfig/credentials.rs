//! Gathers an endpoint's certificates and token from its files and its plugin.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::OptionFuture;
use secrecy::ExposeSecret;

use super::{Endpoint, exec, oidc};
use crate::files;

#[derive(Default, PartialEq)]
pub struct Credentials {
    pub token: Option<String>,
    /// A certificate chain and its key, as PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub expires: Option<SystemTime>,
}

impl Endpoint {
    /// The certificate authorities to trust, as PEM. `None` means the system's.
    pub fn authority(&self) -> Result<Option<Vec<u8>>> {
        data_or_file(
            "certificate-authority",
            self.cluster.certificate_authority_data.as_deref(),
            self.cluster.certificate_authority.as_deref(),
        )
    }

    /// As its kubeconfig has it now. Credentials for another server must not be sent to this one.
    pub async fn renewed(&self) -> Self {
        let renewed = OptionFuture::from(self.renewal.as_ref().map(|renew| renew())).await.flatten();
        renewed.filter(|renewed| renewed.server == self.server).unwrap_or_else(|| self.clone())
    }

    /// Reads the credentials anew, so a second call picks up rotated ones.
    pub async fn credentials(&self) -> Result<Credentials> {
        let user = &self.user;
        let inline = user.token.as_ref().map(|token| token.expose_secret().to_owned());
        let token = match user.token_file.as_deref().map(read_text) {
            Some(Ok(token)) => Some(token),
            Some(Err(error)) if inline.is_none() => return Err(error),
            _ => inline,
        };
        let token = token.map(|token| token.trim().to_owned());
        let certificate = data_or_file(
            "client-certificate",
            user.client_certificate_data.as_deref(),
            user.client_certificate.as_deref(),
        )?;
        let key = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        let key = data_or_file("client-key", key, user.client_key.as_deref())?;
        ensure!(certificate.is_none() || key.is_some(), "the client certificate has no client-key");
        let identity = certificate.zip(key);
        if let Some(provider) = &user.auth_provider {
            let name = &provider.name;
            ensure!(name == "oidc", "kubectl has dropped the {name} auth-provider; use its exec plugin");
            return Ok(Credentials { identity, ..oidc::credentials(&provider.config).await? });
        }
        match &user.exec {
            Some(plugin) if token.is_none() && identity.is_none() => exec::run(plugin, self).await,
            _ => Ok(Credentials { token, identity, expires: None }),
        }
    }
}

fn read_text(path: &str) -> Result<String> {
    files::read_text(path, files::SETTINGS).with_context(|| format!("cannot read {path}"))
}

pub(super) fn data_or_file(field: &str, data: Option<&str>, path: Option<&str>) -> Result<Option<Vec<u8>>> {
    match data {
        Some(data) => (BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).ok())
            .with_context(|| format!("{field}-data is not base64"))
            .map(Some),
        None => path.map(|path| read_text(path).map(String::into_bytes)).transpose(),
    }
}
