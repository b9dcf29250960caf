//! Runs a credential plugin. Its stdout holds the credential, so no error repeats it.

use std::io::{IsTerminal, stdin};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{Credentials, Endpoint};

/// Long enough for a login in a browser.
const TIME_LIMIT: Duration = Duration::from_secs(180);

#[derive(Deserialize)]
struct Reply {
    status: Issued,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Issued {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Time>,
}

pub async fn run(plugin: &ExecConfig, endpoint: &Endpoint) -> Result<Credentials> {
    let program = plugin.command.as_deref().context("the exec plugin has no command")?;
    let interactive = is_interactive(plugin);
    ensure!(
        interactive || plugin.interactive_mode != Some(ExecInteractiveMode::Always),
        "the exec plugin {program} needs a terminal"
    );
    let variables = (plugin.env.iter().flatten())
        .filter_map(|entry| Some((entry.get("name")?, entry.get("value").map_or("", String::as_str))));
    let child = Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", request(plugin, endpoint)?.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| {
            let hint = plugin.install_hint.as_ref().map(|hint| format!("\n{hint}"));
            anyhow!("cannot run the exec plugin {program}: {error}{}", hint.unwrap_or_default())
        })?;
    let output = tokio::time::timeout(TIME_LIMIT, child.wait_with_output())
        .await
        .map_err(|_| anyhow!("the exec plugin {program} gave no answer in {TIME_LIMIT:?}"))??;
    ensure!(output.status.success(), "the exec plugin {program} failed ({})", output.status);
    let Reply { status } = serde_json::from_slice(&output.stdout)
        .map_err(|_| anyhow!("the exec plugin {program} did not print an ExecCredential"))?;
    let set = |text: Option<String>| text.filter(|text| !text.is_empty());
    let identity = set(status.client_certificate_data).zip(set(status.client_key_data));
    let token = set(status.token);
    ensure!(
        token.is_some() || identity.is_some(),
        "the exec plugin {program} gave neither a token nor a certificate with its key"
    );
    Ok(Credentials {
        token,
        identity: identity.map(|(chain, key)| (chain.into(), key.into())),
        expires: status.expiration_timestamp.map(|time| SystemTime::from(time.0)),
    })
}

fn is_interactive(plugin: &ExecConfig) -> bool {
    plugin.interactive_mode != Some(ExecInteractiveMode::Never) && stdin().is_terminal()
}

fn request(plugin: &ExecConfig, endpoint: &Endpoint) -> Result<Value> {
    let mut spec = json!({ "interactive": is_interactive(plugin) });
    if plugin.provide_cluster_info {
        let cluster = &endpoint.cluster;
        let config = (cluster.extensions.iter().flatten())
            .find(|extension| extension.name == "client.authentication.k8s.io/exec");
        spec["cluster"] = json!({
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": endpoint.authority()?.map(|pem| BASE64_STANDARD.encode(pem)),
            "proxy-url": cluster.proxy_url,
            "config": config.map(|extension| &extension.extension),
        });
    }
    Ok(json!({ "apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec }))
}
