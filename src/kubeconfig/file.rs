//! Reads one kubeconfig file. No error quotes the file, which holds credentials.

use std::path::{self, Path};

use anyhow::{Context, Result, anyhow, ensure};
use kube::config::Kubeconfig;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::files;

pub fn read(path: &Path) -> Result<Kubeconfig> {
    let load = || -> Result<Kubeconfig> {
        let mut config = parse(&files::read_text(path, files::KUBECONFIG)?)?;
        if let Some(folder) = path::absolute(path)?.parent() {
            anchor_paths(&mut config, folder);
        }
        Ok(config)
    };
    load().with_context(|| format!("cannot read the kubeconfig {}", path.display()))
}

pub fn parse(text: &str) -> Result<Kubeconfig> {
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| match error.location() {
            Some(at) => anyhow!("it is not valid YAML at line {}, column {}", at.line(), at.column()),
            None => anyhow!("it is not valid YAML"),
        })?;
    // kubectl reads the first document only.
    let Some(mut document) = documents.into_iter().next() else {
        return Ok(Kubeconfig::default());
    };
    ensure!(document.is_object(), "it is not a kubeconfig: expected a YAML mapping");
    drop_unset(&mut document);
    fill_in_names(&mut document, "");
    serde_path_to_error::deserialize(document)
        .map_err(|error| anyhow!("{} is incomplete or of the wrong type", error.path()))
}

/// Go reads an empty string or a null as "not set", and writes both.
fn drop_unset(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !(field.is_null() || field == ""));
            for field in fields.values_mut() {
                drop_unset(field);
            }
        }
        Value::Array(items) => {
            for item in items {
                drop_unset(item);
            }
        }
        _ => {}
    }
}

/// Go reads a missing name as an empty one, so kubectl minds an incomplete entry only once something uses it.
fn fill_in_names(value: &mut Value, field: &str) {
    let required: &[&str] = match field {
        "clusters" | "contexts" | "users" | "auth-provider" => &["name"],
        "extensions" => &["name", "extension"],
        "context" => &["cluster"],
        "extension" | "config" => return,
        _ => &[],
    };
    match value {
        Value::Object(fields) => {
            for (name, inner) in fields.iter_mut() {
                fill_in_names(inner, name);
            }
            for &name in required {
                fields.entry(name).or_insert("".into());
            }
        }
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            for item in items {
                fill_in_names(item, field);
            }
        }
        _ => {}
    }
}

fn anchor_paths(config: &mut Kubeconfig, folder: &Path) {
    let anchor = |path: &mut Option<String>| {
        if let Some(path) = path {
            *path = folder.join(&path).to_string_lossy().into_owned();
        }
    };
    for cluster in config.clusters.iter_mut().filter_map(|c| c.cluster.as_mut()) {
        anchor(&mut cluster.certificate_authority);
    }
    for user in config.auth_infos.iter_mut().filter_map(|u| u.auth_info.as_mut()) {
        anchor(&mut user.client_certificate);
        anchor(&mut user.client_key);
        anchor(&mut user.token_file);
        if let Some(exec) = &mut user.exec
            && exec.command.as_ref().is_some_and(|c| c.contains(path::is_separator))
        {
            anchor(&mut exec.command);
        }
    }
}
