//! A Cluster's certificate authorities. Its servers trust these keys and no others, so one that has been
//! replaced is as lost as one that has been deleted.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::jiff::Timestamp;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use serde_json::Value;

use super::digest::{sha256, short};
use super::{Key, Object};

/// What follows the Cluster's name in the name of each one's Secret. The last two are those of k3s and RKE2.
const PURPOSES: [&str; 6] = ["ca", "etcd", "sa", "proxy", "cca", "peer-etcd"];

pub fn secret_of(cluster: &Key, purpose: &str) -> Key {
    Key::new(("", "Secret"), &cluster.namespace, &format!("{}-{purpose}", cluster.name))
}

/// A digest of each one's keys, by its purpose.
pub fn of<'a>(cluster: &Key, objects: impl IntoIterator<Item = &'a Object>) -> BTreeMap<String, String> {
    let secrets = PURPOSES.map(|purpose| (purpose, secret_of(cluster, purpose)));
    let mut digests = BTreeMap::new();
    for object in objects {
        if let Some((purpose, _)) = secrets.iter().find(|(_, key)| key == &object.key) {
            digests.insert(purpose.to_string(), digest(&object.thawed()));
        }
    }
    digests
}

/// It stays the same when a certificate is renewed for the same key.
pub fn digest(secret: &Object) -> String {
    let [certificate, key] =
        ["/data/tls.crt", "/data/tls.key"].map(|at| decoded(secret.at(at)).unwrap_or_default());
    let public = public_part(&certificate).map_or(certificate, |(public, _)| public);
    short(&(sha256(public) + &sha256(key.trim_ascii())))
}

/// The first certificate of a chain is the one that the key belongs to.
pub fn public_part(pem: &[u8]) -> Option<(Vec<u8>, Option<Timestamp>)> {
    let Ok(der) = CertificateDer::from_pem_slice(pem) else {
        return Some((SubjectPublicKeyInfoDer::from_pem_slice(pem).ok()?.to_vec(), None));
    };
    let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
    // "No expiry" is written as the last second of 9999, which is just beyond a Timestamp.
    let not_after =
        Timestamp::from_second(certificate.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
    Some((certificate.public_key().raw.to_vec(), Some(not_after)))
}

pub fn decoded(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value.as_str()?.split_whitespace().collect::<String>()).ok()
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair};

    use super::*;
    use crate::model::samples::object;

    #[test]
    fn an_authority_changes_with_either_key_and_not_with_its_certificate() {
        let (one, other) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let digest_of = |name: &str, certified: &KeyPair, private: &KeyPair| {
            let certificate =
                CertificateParams::new([name.to_owned()]).unwrap().self_signed(certified).unwrap();
            let data = serde_json::json!({
                "tls.crt": BASE64_STANDARD.encode(certificate.pem()),
                "tls.key": BASE64_STANDARD.encode(private.serialize_pem()),
            });
            of(&object("Cluster", "a").key, [&object("Secret", "a-ca").with("/data", data)])["ca"].clone()
        };
        let first = digest_of("first", &one, &one);
        assert_eq!(first, digest_of("renewed", &one, &one));
        assert_ne!(first, digest_of("first", &other, &one));
        assert_ne!(first, digest_of("first", &one, &other));
    }
}
