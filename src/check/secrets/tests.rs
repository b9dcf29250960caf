use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{certificates, filler};
use crate::model::Object;
use crate::model::samples::object;

const CANARY: &str = "Y2FuYXJ5LWNhbmFyeQ==";

// Made with openssl for these tests; they guard nothing.
const RSA: &str = include_str!("pem/rsa.crt");
const RSA_PUBLIC: &str = include_str!("pem/rsa.pub");
const RSA_PKCS1: &str = include_str!("pem/rsa-pkcs1.key");
const RSA_PKCS8: &str = include_str!("pem/rsa-pkcs8.key");
const RSA_EXPIRY: Option<&str> = Some("2027-12-25T10:07:10Z");
const EC: &str = include_str!("pem/ec.crt");
const EC_SEC1: &str = include_str!("pem/ec-sec1.key");
const EC_PKCS8: &str = include_str!("pem/ec-pkcs8.key");
const EC_EXPIRY: Option<&str> = Some("2126-12-01T10:07:10Z");

fn secret(data: &[(&str, &str)]) -> Object {
    let data: Value = data.iter().map(|(name, value)| (*name, BASE64_STANDARD.encode(value))).collect();
    object("Secret", "s").with("/data", data)
}

#[test]
fn filler_leaves_no_value_and_all_else() {
    let real =
        secret(&[("password", "canary-canary"), (".dockerconfigjson", "canary"), (".dockercfg", "canary")])
            .with("/stringData/more", "canary")
            .annotated("kubectl.kubernetes.io/last-applied-configuration", "an older canary")
            .annotated("some.tool/copy", &format!("was {CANARY}"))
            .annotated("kubernetes.io/service-account.name", "robot");
    let fake = filler(&real);
    assert!(["canary", "Y2FuYXJ5"].iter().all(|word| !fake.json().to_string().contains(word)));
    assert_eq!(fake.annotation("kubernetes.io/service-account.name"), Some("robot"));
    let value = |name| BASE64_STANDARD.decode(fake.at("/data")[name].as_str().unwrap()).unwrap();
    assert!(!value("password").is_empty());
    for name in [".dockerconfigjson", ".dockercfg"] {
        assert!(serde_json::from_slice::<Value>(&value(name)).unwrap().is_object());
    }
    for untouched in [object("ConfigMap", "c").with("/data/a", "b"), object("Secret", "empty")] {
        assert_eq!(filler(&untouched).json(), untouched.json());
    }
}

#[test]
fn a_certificate_is_held_to_its_key() {
    for (certificate, key, readable, expiry, matches) in [
        (RSA, RSA_PKCS1, true, RSA_EXPIRY, Some(true)),
        (RSA, RSA_PKCS8, true, RSA_EXPIRY, Some(true)),
        (EC, EC_SEC1, true, EC_EXPIRY, Some(true)),
        (&[EC, RSA].concat(), EC_PKCS8, true, EC_EXPIRY, Some(true)),
        (RSA_PUBLIC, RSA_PKCS1, true, None, Some(true)),
        (RSA_PUBLIC, EC_SEC1, true, None, Some(false)),
        (EC, RSA_PKCS1, true, EC_EXPIRY, Some(false)),
        (RSA, &RSA_PKCS1[..900], true, RSA_EXPIRY, Some(false)),
        (RSA, "", true, RSA_EXPIRY, None),
        (&RSA[..500], RSA_PKCS1, false, None, None),
    ] {
        let [found] = &certificates(&secret(&[("tls.crt", certificate), ("tls.key", key)]))[..] else {
            panic!()
        };
        assert_eq!((found.field.as_str(), found.readable, found.key_matches), ("tls.crt", readable, matches));
        assert_eq!(found.not_after.map(|time| time.to_string()).as_deref(), expiry);
    }
}

#[test]
fn a_kubeconfig_gives_its_client_certificates() {
    let user = |key| {
        let [certificate, key] = [RSA, key].map(|pem| BASE64_STANDARD.encode(pem));
        json!({"user": {"client-certificate-data": certificate, "client-key-data": key}})
    };
    let config = json!({"users": [user(RSA_PKCS1), {"user": {"token": "t"}}, user(EC_SEC1)]});
    let config = serde_saphyr::to_string(&config).unwrap();
    let found = certificates(&secret(&[("value", &config)]));
    let found: Vec<_> = found.iter().map(|one| (one.field.as_str(), one.key_matches)).collect();
    assert_eq!(found, [("value: users[0]", Some(true)), ("value: users[2]", Some(false))]);
    assert!(certificates(&secret(&[("value", "#cloud-config\nusers: [root]")])).is_empty());
}
