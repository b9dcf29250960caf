//! Kubeconfigs against real TLS, proxies and plugins.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::certificates::Authority;
use capi_move_e2e::client::ADMIN_TOKEN;
use capi_move_e2e::plane::free_port;
use capi_move_e2e::server::Server;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;

use crate::case::Case;
use crate::lab::Lab;
use crate::run::Run;

crate::tests![
    one_list_with_two_contexts_serves_both_sides,
    a_client_certificate_works_from_files_and_from_a_plugin,
    an_expired_oidc_token_is_renewed_by_a_public_client_at_a_private_issuer,
    a_wrong_authority_or_token_fails_at_once,
    a_proxy_is_used_when_named_but_never_for_loopback_by_the_environment,
    api_warnings_are_shown_unless_hidden,
    a_dry_run_in_place_of_a_missing_namespace_shows_no_api_warnings,
];

fn config(case: &Case, cluster: Value, user: Option<Value>) -> Value {
    let mut config = case.source().config(case.source().port, ADMIN_TOKEN);
    config["clusters"][0]["cluster"].as_object_mut().unwrap().extend(cluster.as_object().unwrap().clone());
    config["users"][0]["user"] = user.unwrap_or(json!({ "token": ADMIN_TOKEN }));
    config
}

async fn dry_run(case: &Case, config: &Value, environment: &[(&str, &str)]) -> Result<Run> {
    let path = case.source().write_kubeconfig(&format!("{}-direct", case.namespace), config)?;
    let mut command = case.bare_command(&format!("--dry-run --from {}", path.display()))?;
    command.envs(environment.iter().copied());
    case.execute(command).await
}

async fn an_expired_oidc_token_is_renewed_by_a_public_client_at_a_private_issuer() -> Result<()> {
    let (case, port, authority) = (Case::new().await?, free_port(), Authority::new()?);
    let issuer = format!("https://127.0.0.1:{port}");
    let answer = move |request: http::Request<bytes::Bytes>| async move {
        let reply = match &request.body()[..] {
            b"" => json!({"token_endpoint": format!("https://127.0.0.1:{port}/token")}),
            b"grant_type=refresh_token&refresh_token=right&client_id=cli" => json!({"id_token": ADMIN_TOKEN}),
            _ => return Ok(http::Response::builder().status(400).body("a secret".into())?),
        };
        Ok(http::Response::new(reply.to_string().into()))
    };
    let _server = Server::of_requests(port, Some(authority.server_config()?), answer).await?;
    let run = async |token: &str, pem: String| {
        let settings = json!({
            "idp-issuer-url": issuer, "client-id": "cli", "id-token": "expired", "refresh-token": token,
            "idp-certificate-authority-data": BASE64_STANDARD.encode(pem),
        });
        let user = json!({"auth-provider": {"name": "oidc", "config": settings}});
        dry_run(&case, &config(&case, json!({}), Some(user)), &[]).await
    };
    run("right", authority.pem()).await?.exits(0);
    run("right", Authority::new()?.pem()).await?.exits(1).says("cannot renew the oidc token");
    assert!(!run("wrong", authority.pem()).await?.exits(1).says("log in again").mentions("a secret"));
    Ok(())
}

async fn one_list_with_two_contexts_serves_both_sides() -> Result<()> {
    let case = Case::new().await?;
    let mut paths = vec![case.source().file("no-such-file")];
    for (plane, name) in [(case.source(), "boot"), (case.target(), "workload")] {
        let mut config = plane.config(plane.port, ADMIN_TOKEN);
        config["contexts"][0]["context"]["namespace"] = case.namespace.clone().into();
        let yaml = serde_saphyr::to_string(&config)?.replace(": lab\n", &format!(": {name}\r\n"));
        paths.push(plane.file(&format!("{}-{name}", case.namespace)));
        fs::write(
            &paths[paths.len() - 1],
            format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        )?;
    }
    let mut command = case.bare_command("--namespace= --to-kubeconfig-context workload")?;
    command.env("KUBECONFIG", std::env::join_paths(paths)?);
    case.execute(command).await?.exits(0);
    case.ensure_moved().await
}

async fn a_client_certificate_works_from_files_and_from_a_plugin() -> Result<()> {
    let case = Case::new().await?;
    let (issued, name) = (case.source().authority.issue()?, &case.namespace);
    let status =
        json!({"status": {"clientCertificateData": issued.certificate, "clientKeyData": issued.key}});
    fs::write(case.source().file(&format!("{name}.crt")), issued.certificate.replace('\n', "\r\n"))?;
    fs::write(case.source().file(&format!("{name}.json")), status.to_string())?;

    let files = json!({"client-certificate": format!("{name}.crt"), "client-key-data": BASE64_STANDARD.encode(&issued.key)});
    dry_run(&case, &config(&case, json!({"tls-server-name": "api.lab.test"}), Some(files)), &[])
        .await?
        .exits(0)
        .says("alpha");
    let script = format!("cd; echo ran >> {name}.log; cat {name}.json");
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}});
    let insecure = json!({"insecure-skip-tls-verify": true, "certificate-authority-data": ""});
    dry_run(&case, &config(&case, insecure, Some(plugin)), &[]).await?.exits(0).says("alpha");
    assert_eq!(fs::read_to_string(case.source().file(&format!("{name}.log")))?, "ran\n");
    Ok(())
}

async fn a_wrong_authority_or_token_fails_at_once() -> Result<()> {
    let case = Case::new().await?;
    let stranger = json!({"certificate-authority-data": BASE64_STANDARD.encode(Authority::new()?.pem())});
    for (config, cause) in [
        (config(&case, stranger, None), "invalid peer certificate"),
        (config(&case, json!({"tls-server-name": "other.test"}), None), "invalid peer certificate"),
        (config(&case, json!({}), Some(json!({"token": "wrong"}))), "credentials were not accepted"),
    ] {
        assert!(!dry_run(&case, &config, &[]).await?.exits(1).says(cause).mentions("retrying"));
    }
    Ok(())
}

/// Speaks CONNECT or SOCKS5, and whatever it is asked for, leads only to `port` on loopback.
async fn tunnel(mut near: TcpStream, port: u16) -> Result<()> {
    let mut request = vec![0; 4096];
    let length = near.read(&mut request).await?;
    if request[0] == 5 {
        near.write_all(&[5, 0]).await?;
        ensure!(near.read(&mut request).await? > 0, "no SOCKS request");
        near.write_all(&[5, 0, 0, 1, 127, 0, 0, 1, 0, 0]).await?;
    } else {
        ensure!(
            String::from_utf8_lossy(&request[..length]).contains(&BASE64_STANDARD.encode("me:p@ss")),
            "no login"
        );
        near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    copy_bidirectional(&mut near, &mut TcpStream::connect(("127.0.0.1", port)).await?).await?;
    Ok(())
}

async fn a_proxy_is_used_when_named_but_never_for_loopback_by_the_environment() -> Result<()> {
    let case = Case::new().await?;
    let (uses, port) = (Arc::new(AtomicUsize::new(0)), case.source().port);
    let counter = uses.clone();
    let proxy = Server::of_streams(0, move |near| {
        counter.fetch_add(1, Ordering::SeqCst);
        tunnel(near, port)
    })
    .await?;
    let http = format!("me:p%40ss@127.0.0.1:{}", proxy.port);
    for (cluster, no_proxy, expected) in [
        (json!({}), "", false),
        (json!({"server": format!("https://api.lab.test:{port}")}), "other.test,", true),
        (json!({"proxy-url": format!("http://{http}")}), "*", true),
        (json!({"proxy-url": format!("socks5://127.0.0.1:{}", proxy.port)}), "", true),
    ] {
        dry_run(
            &case,
            &config(&case, cluster.clone(), None),
            &[("HTTPS_PROXY", &http), ("NO_PROXY", no_proxy)],
        )
        .await?
        .exits(0);
        assert_eq!(uses.swap(0, Ordering::SeqCst) > 0, expected, "{cluster}");
    }
    Ok(())
}

async fn api_warnings_are_shown_unless_hidden() -> Result<()> {
    let case = Case::new().await?;
    let port = crate::webhook::register(case.target(), &case.namespace, "LabMachine").await?;
    let _server = crate::webhook::serve(
        case.target(),
        port,
        |_| json!({"allowed": true, "warnings": ["mind the gap"]}),
    )
    .await?;
    for (hidden, expected) in [("none", [true, true]), ("default", [true, false]), ("all", [false, false])] {
        let run = case.run(&format!("--dry-run --hide-api-warnings {hidden}")).await?.exits(0);
        assert_eq!(
            ["mind the gap", "domain-qualified"].map(|words| run.mentions(words)),
            expected,
            "{hidden}"
        );
    }
    Ok(())
}

async fn a_dry_run_in_place_of_a_missing_namespace_shows_no_api_warnings() -> Result<()> {
    let objects = [capi_move_e2e::fleet::shared()?, capi_move_e2e::fleet::cluster("alpha")?].concat();
    let case = Case::without_target_namespace(Lab::common().await?, objects).await?;
    let dry_run = || case.run("--dry-run --hide-api-warnings none");
    assert!(!dry_run().await?.exits(0).mentions("the target says"));
    case.target().create_namespace(&case.namespace).await?;
    dry_run().await?.exits(0).says("the target says");
    Ok(())
}
