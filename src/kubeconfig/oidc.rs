//! The `oidc` auth-provider: its ID token, renewed at the issuer once it has expired.
//!
//! kube's own will not do: it ignores `idp-certificate-authority`, and needs a `client-secret`, which a public client
//! does not have. No error here quotes a reply, which may hold a token.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use reqwest::{Certificate, Client, RequestBuilder};
use serde_json::Value;
use tokio::sync::Mutex;

use super::Credentials;
use super::credentials::data_or_file;

/// A token that is about to expire would not outlast the request.
const MARGIN: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(30);

/// The newest tokens, by the refresh token in the kubeconfig. An issuer may accept each refresh token only once.
static RENEWED: Mutex<BTreeMap<String, Tokens>> = Mutex::const_new(BTreeMap::new());

struct Tokens {
    id: String,
    refresh: String,
}

pub async fn credentials(config: &HashMap<String, String>) -> Result<Credentials> {
    let field = |name: &str| config.get(name).cloned().unwrap_or_default();
    let mut renewed = RENEWED.lock().await;
    let mut own = Tokens { id: field("id-token"), refresh: field("refresh-token") };
    let is_valid = |tokens: &Tokens| expiry(&tokens.id).is_some_and(|at| at > SystemTime::now() + MARGIN);
    let tokens = if is_valid(&own) { &mut own } else { renewed.entry(own.refresh.clone()).or_insert(own) };
    if !is_valid(tokens) {
        *tokens =
            refresh(config, &tokens.refresh).await.context("cannot renew the oidc token; log in again")?;
    }
    Ok(Credentials { token: Some(tokens.id.clone()), identity: None, expires: expiry(&tokens.id) })
}

fn expiry(token: &str) -> Option<SystemTime> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

async fn refresh(config: &HashMap<String, String>, token: &str) -> Result<Tokens> {
    let field = |name: &str| config.get(name).map(String::as_str).filter(|value| !value.is_empty());
    let needed = |name: &str| field(name).with_context(|| format!("the kubeconfig has no {name}"));
    ensure!(!token.is_empty(), "the kubeconfig has no refresh-token");
    let mut client = Client::builder().timeout(TIMEOUT);
    let authority = "idp-certificate-authority";
    if let Some(pem) = data_or_file(authority, field("idp-certificate-authority-data"), field(authority))? {
        client =
            client.tls_certs_only(Certificate::from_pem_bundle(&pem).context("its authority is unusable")?);
    }
    let client = client.build()?;
    let issuer = needed("idp-issuer-url")?.trim_end_matches('/');
    let metadata = reply(client.get(format!("{issuer}/.well-known/openid-configuration"))).await?;
    let endpoint = metadata["token_endpoint"].as_str().context("the issuer names no token endpoint")?;

    let mut fields =
        vec![("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", needed("client-id")?)];
    fields.extend(field("client-secret").map(|secret| ("client_secret", secret)));
    let post = |fields: &[(&str, &str)]| {
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        client.post(endpoint).header("content-type", "application/x-www-form-urlencoded").body(form)
    };
    // As kubectl does, it offers the secret in a header first, and then in the form.
    let mut granted = None;
    if let Some(secret) = field("client-secret") {
        granted = reply(post(&fields[..2]).basic_auth(needed("client-id")?, Some(secret))).await.ok();
    }
    let granted = match granted {
        Some(granted) => granted,
        None => reply(post(&fields)).await?,
    };
    let id = granted["id_token"].as_str().context("the issuer has given no ID token")?;
    Ok(Tokens { id: id.into(), refresh: granted["refresh_token"].as_str().unwrap_or(token).into() })
}

async fn reply(request: RequestBuilder) -> Result<Value> {
    let body = request.send().await?.error_for_status()?.bytes().await?;
    serde_json::from_slice(&body).ok().context("the issuer's reply is not JSON")
}
