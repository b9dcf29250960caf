//! The config file. docs/e2e.md describes each field.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::template;
use crate::remote::name_of;

/// Providers make host names, of at most 63 characters, by adding to a Cluster's name.
const LONGEST_NAME: usize = 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Config {
    /// It has no default, so that the spec never runs on whatever cluster is current.
    pub kubeconfig: PathBuf,
    pub flavours: Vec<Flavour>,
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    #[serde(default)]
    pub images: Vec<String>,
    #[serde(default)]
    pub optional_images: Vec<String>,
    pub addons_command: Option<String>,
    pub init_command: String,
    pub disaster_command: Option<String>,
    pub intervals: Intervals,
    /// The file's folder, in which its commands run.
    #[serde(skip)]
    pub folder: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Flavour {
    pub name: String,
    pub template: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Intervals {
    #[serde(deserialize_with = "duration")]
    pub provision: Duration,
    #[serde(deserialize_with = "duration")]
    pub take_over: Duration,
    #[serde(deserialize_with = "duration")]
    pub observe: Duration,
    #[serde(deserialize_with = "duration")]
    pub delete: Duration,
    #[serde(deserialize_with = "duration")]
    pub poll: Duration,
}

fn duration<'de, D: Deserializer<'de>>(field: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(field)?).map_err(serde::de::Error::custom)
}

impl Config {
    /// Reads the file and renders each flavour once, so that a mistake shows before anything is built.
    pub fn load(path: &Path) -> Result<Self> {
        let load = || {
            let mut config: Self = serde_saphyr::from_str(&fs::read_to_string(path)?)?;
            config.folder = std::path::absolute(path)?.parent().context("it has no folder")?.into();
            config.kubeconfig = config.folder.join(&config.kubeconfig);
            config.validate()?;
            anyhow::Ok(config)
        };
        load().with_context(|| format!("cannot use {}", path.display()))
    }

    fn validate(&self) -> Result<()> {
        ensure!(!self.flavours.is_empty(), "it has no flavours");
        ensure!(!self.intervals.poll.is_zero(), "intervals.poll is zero");
        let mut seen = BTreeSet::new();
        for flavour @ Flavour { name, .. } in &self.flavours {
            let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
            ensure!(
                name.starts_with(char::is_alphabetic)
                    && name.chars().all(is_allowed)
                    && name.len() <= LONGEST_NAME,
                "the flavour {name:?} needs a name of a lower-case letter and then letters, digits and \
                 hyphens, at most {LONGEST_NAME} in all"
            );
            ensure!(seen.insert(name), "two flavours are named {name}");
            self.render(flavour, "example")?;
        }
        Ok(())
    }

    /// Drops the other flavours. No names means all.
    pub fn select(&mut self, names: &[String]) -> Result<()> {
        for name in names {
            ensure!(self.flavours.iter().any(|flavour| flavour.name == *name), "there is no flavour {name}");
        }
        self.flavours.retain(|flavour| names.is_empty() || names.contains(&flavour.name));
        Ok(())
    }

    /// As with clusterctl, the environment overrides the file.
    pub fn variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().or_else(|| self.variables.get(name).cloned())
    }

    /// The objects of a Cluster called `name`, in a namespace of the same name.
    pub fn render(&self, flavour: &Flavour, name: &str) -> Result<Vec<Value>> {
        let value_of = |variable: &str| match variable {
            "CLUSTER_NAME" | "NAMESPACE" => Some(name.to_owned()),
            _ => self.variable(variable),
        };
        let render = || {
            let objects =
                template::render(&fs::read_to_string(self.folder.join(&flavour.template))?, value_of)?;
            let clusters: Vec<_> =
                objects.iter().filter(|object| object["kind"] == "Cluster").map(name_of).collect();
            ensure!(clusters == [name], "it must hold one Cluster, named ${{CLUSTER_NAME}}");
            Ok(objects)
        };
        render().with_context(|| format!("cannot render {}", flavour.template.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shipped(name: &str) -> Config {
        Config::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("config").join(name)).unwrap()
    }

    #[test]
    fn each_shipped_config_has_a_flavour_with_a_class_and_one_without() {
        for config in ["lab.yaml", "kind.yaml"].map(shipped) {
            let has_class = |flavour| {
                config.render(flavour, "a").unwrap().iter().any(|object| object["kind"] == "ClusterClass")
            };
            assert_eq!(config.flavours.iter().map(has_class).collect::<Vec<_>>(), [false, true]);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        let refusal = |spoil: fn(&mut Config)| {
            let mut config = shipped("lab.yaml");
            spoil(&mut config);
            format!("{:#}", config.validate().unwrap_err())
        };
        assert!(refusal(|config| config.flavours.clear()).contains("no flavours"));
        assert!(refusal(|config| config.flavours[0].name = "../up".into()).contains("\"../up\""));
        assert!(refusal(|config| config.flavours[1].name = "plain".into()).contains("two flavours"));
        assert!(refusal(|config| config.flavours[0].template = "absent".into()).contains("render absent"));
        assert!(refusal(|config| config.variables.clear()).contains("LAB_BACKEND"));
    }
}
