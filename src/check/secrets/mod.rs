//! What a drill needs of a Secret: a stand-in for it, and the facts about its certificates.

#[cfg(test)]
mod tests;

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::jiff::Timestamp;
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;

use crate::model::authorities::{decoded, public_part};
use crate::model::{Object, items, text};

const FILLER: &str = "capi-move-filler";
/// Annotations in which a tool keeps a copy of the whole object, some of them compressed.
const COPIES: [&str; 4] =
    ["last-applied", "kapp.k14s.io/original", "objectset.rio.cattle.io/applied", "original-configuration"];
/// A shorter value turns up in an annotation by chance.
const TELLING_LENGTH: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    /// The key in the Secret's data; for a kubeconfig, also the user.
    pub field: String,
    /// False where a certificate or a public key belongs and something else is found.
    pub readable: bool,
    /// `None` for a bare public key, which does not expire.
    pub not_after: Option<Timestamp>,
    /// `None` with no private key, or with one that cannot be checked: RSA under 2,048 bits, P-521.
    pub key_matches: Option<bool>,
}

/// A Secret with the same keys and none of its values. Any other object is returned as it is.
pub fn filler(secret: &Object) -> Object {
    if !secret.key.is_secret() {
        return secret.clone();
    }
    let mut json = secret.json().clone();
    let mut values = Vec::new();
    for field in ["data", "stringData"] {
        for (name, value) in json.get_mut(field).and_then(Value::as_object_mut).into_iter().flatten() {
            values.push(text(value).to_owned());
            values.extend(decoded(value).and_then(|bytes| String::from_utf8(bytes).ok()));
            // The API server parses these two.
            let filler = match name.as_str() {
                ".dockerconfigjson" => r#"{"auths":{}}"#,
                ".dockercfg" => "{}",
                _ => FILLER,
            };
            *value = if field == "data" { BASE64_STANDARD.encode(filler).into() } else { filler.into() };
        }
    }
    values.retain(|value| value.len() >= TELLING_LENGTH);
    let annotations = json.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
    for (name, annotation) in annotations.into_iter().flatten() {
        // Emptied and not removed, so that its field manager still owns something.
        if COPIES.iter().any(|copy| name.contains(copy))
            || values.iter().any(|v| text(annotation).contains(v))
        {
            *annotation = "{}".into();
        }
    }
    Object::new(&secret.kind, json)
}

/// The certificate or public key in `tls.crt`, and the client certificates of a kubeconfig in `value`.
pub fn certificates(secret: &Object) -> Vec<Certificate> {
    if !secret.key.is_secret() {
        return Vec::new();
    }
    let data = secret.at("/data");
    let mut found = Vec::from_iter(examine("tls.crt".into(), &data["tls.crt"], &data["tls.key"]));
    let config: Option<Value> =
        decoded(&data["value"]).and_then(|bytes| serde_saphyr::from_slice(&bytes).ok());
    // By number, since a user's name is part of the Secret's value.
    for (index, user) in config.iter().flat_map(|config| items(&config["users"])).enumerate() {
        let (field, user) = (format!("value: users[{index}]"), &user["user"]);
        found.extend(examine(field, &user["client-certificate-data"], &user["client-key-data"]));
    }
    found
}

fn examine(field: String, certificate: &Value, key: &Value) -> Option<Certificate> {
    if text(certificate).is_empty() {
        return None;
    }
    let Some((public_key, not_after)) = decoded(certificate).and_then(|pem| public_part(&pem)) else {
        return Some(Certificate { field, readable: false, not_after: None, key_matches: None });
    };
    let key_matches = match decoded(key).and_then(|pem| PrivateKeyDer::from_pem_slice(&pem).ok()) {
        Some(key) => any_supported_type(&key).ok().and_then(|key| Some(*key.public_key()? == *public_key)),
        None => (!text(key).is_empty()).then_some(false),
    };
    Some(Certificate { field, readable: true, not_after, key_matches })
}
