//! The flags that say what a command is about.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use super::values::{name, namespace};
use crate::files;
use crate::model::Object;
use crate::model::rules::Trait;
use crate::model::saved;
use crate::model::selector::Selector;
use crate::model::table::Table;

#[derive(Args, Clone)]
#[command(next_help_heading = "Scope")]
pub struct Scope {
    /// The namespace [default: that of the source's context, or every namespace of a backup that is read]
    #[arg(short, long, value_parser = namespace, help_heading = None)]
    namespace: Option<String>,
    /// Every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace", help_heading = None)]
    pub all_namespaces: bool,
    /// Only this Cluster, with all that it needs; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = name, help_heading = None)]
    pub cluster: Vec<String>,
    /// Only the Clusters with these labels
    #[arg(short = 'l', long, value_name = "SELECTOR", conflicts_with = "cluster")]
    pub selector: Option<Selector>,
    /// The namespace on the target, if it is to be another
    #[arg(long, value_name = "NAMESPACE", value_parser = |text: &str| namespace(&name(text)?))]
    pub to_namespace: Option<String>,
    /// Let objects of this kind move too, as Kind, Kind.group or plural.group; may be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = name)]
    include_kind: Vec<String>,
    /// Keep objects of this kind on the source, detached from the owners that move; may be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = name)]
    leave_kind: Vec<String>,
    /// A file of rules for a provider that capi-move does not know, such as which Secrets its objects refer to; may be repeated
    #[arg(long, value_name = "FILE")]
    profile: Vec<PathBuf>,
}

impl Scope {
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|name| !name.is_empty())
    }

    /// As a backup records it. `namespace` is that of the source's context, where that counts.
    pub fn to_saved(&self, namespace: Option<&str>) -> saved::Scope {
        let namespace = if self.all_namespaces { None } else { self.namespace().or(namespace) };
        saved::Scope {
            namespace: namespace.map(Into::into),
            clusters: self.cluster.clone(),
            selector: self.selector.as_ref().map(|selector| selector.text.clone()),
        }
    }

    /// The scope that a backup was taken of, with these flags' kinds.
    pub fn as_saved(&self, saved: &saved::Scope) -> Result<Self> {
        Ok(Self {
            namespace: saved.namespace.clone(),
            all_namespaces: saved.namespace.is_none(),
            cluster: saved.clusters.clone(),
            selector: saved.selector.as_deref().map(str::parse).transpose().map_err(anyhow::Error::msg)?,
            ..self.clone()
        })
    }

    pub fn is_narrowed(&self) -> bool {
        !self.cluster.is_empty() || self.selector.is_some()
    }

    pub fn chooses(&self, cluster: &Object) -> bool {
        (self.cluster.is_empty() || self.cluster.contains(&cluster.key.name))
            && self.selector.iter().all(|selector| selector.selects(&cluster.metadata()["labels"]))
    }

    pub fn includes_a_kind_that_it_leaves(&self) -> bool {
        let is_left = |kind: &String| self.leave_kind.iter().any(|left| left.eq_ignore_ascii_case(kind));
        self.include_kind.iter().any(is_left)
    }

    pub fn table(&self) -> Result<Table> {
        let mut table = Table::built_in()?;
        for path in &self.profile {
            let mut add = || table.add_profile(&files::read_text(path, files::SETTINGS)?);
            add().with_context(|| format!("cannot use the profile {}", path.display()))?;
        }
        for kind in &self.include_kind {
            table.flag(kind, Trait::Included);
        }
        for kind in &self.leave_kind {
            table.flag(kind, Trait::Left);
        }
        Ok(table)
    }
}
