//! Reads generations as backups.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::generation::{self, Part};
use super::{ClusterNames, Contents, Generation, Repository, SIDE_BY_SIDE, State};
use crate::backup::{Backup, Joining, Keys};
use crate::model::capi::CLUSTER;
use crate::model::digest::short;
use crate::model::saved::Origin;
use crate::model::{Key, group_of, text};

#[derive(Debug, thiserror::Error)]
#[error("{0} has a wrong checksum")]
pub struct DamagedHead(String);

pub struct Reader<'r> {
    pub repository: &'r Repository,
    pub keys: Keys,
    pub no_expansion_limit: bool,
}

impl Reader<'_> {
    /// What a generation is of, from its head alone.
    pub async fn origin(&self, generation: &Generation) -> Result<Origin> {
        let read = async { self.begin(generation).await?.origin().cloned() };
        read.await.with_context(|| self.cannot_read(generation))
    }

    /// `damaged` is told of each part that is missing or damaged, and fails unless the rest is wanted without it.
    pub async fn backup(
        &self,
        generation: &Generation,
        damaged: impl Fn(String) -> Result<()>,
    ) -> Result<Backup> {
        let read = async {
            let mut joining = self.begin(generation).await?;
            let providers = joining.origin()?.providers.clone();
            let get = async |part: &Arc<Part>| {
                anyhow::Ok((part.clone(), self.repository.store.get(&part.path()).await?))
            };
            let mut parts = stream::iter(&generation.parts).map(get).buffered(SIDE_BY_SIDE);
            while let Some((part, bytes)) = parts.try_next().await? {
                let what =
                    if part.label.clusters > 0 { "holds a Cluster" } else { "holds shared objects or CRDs" };
                let name = format!("{} of generation {}, which {what},", part.path(), generation.id);
                match bytes {
                    Some(bytes) if generation::digest(&bytes) == part.digest() => {
                        joining = add(joining, (part.path(), bytes)).await?
                    }
                    Some(_) => damaged(format!("{name} has a wrong checksum"))?,
                    None => damaged(format!("{name} is missing"))?,
                }
            }
            let mut backup = joining.finish();
            if let Some(origin) = &mut backup.origin {
                // An earlier copy in a gap tells of the providers of its own time.
                origin.providers = providers;
                origin.time = generation.time;
            }
            anyhow::Ok(Backup { generation: Some(generation.id.clone()), ..backup })
        };
        read.await.with_context(|| self.cannot_read(generation))
    }

    /// The names of the Clusters whose IDs are wanted, as far as the keys open them. It reads one part for each.
    pub async fn cluster_names(
        &self,
        contents: &Contents,
        is_wanted: impl Fn(&String) -> bool,
    ) -> ClusterNames {
        let (mut names, mut unopened) = (ClusterNames::new(), Vec::<&Generation>::new());
        for listed in contents.finished().rev().filter(|listed| listed.state != State::Damaged) {
            let generation = &*listed.generation;
            let lacks_key = generation.encryption.is_some() && !self.keys.can_decrypt();
            if lacks_key || unopened.iter().any(|other| other.has_keys_of(generation)) {
                continue;
            }
            let mut parts = generation.parts.clone();
            parts.retain(|part| part.label.cluster_ids().any(|id| is_wanted(id) && !names.contains_key(id)));
            if let Err(error) = self.read_names(generation, &parts, &mut names).await {
                warn!("{error:#}");
                unopened.push(generation);
            }
        }
        names
    }

    /// A few parts at a time, since a whole fleet may not fit in memory.
    async fn read_names(
        &self,
        generation: &Generation,
        parts: &[Arc<Part>],
        names: &mut ClusterNames,
    ) -> Result<()> {
        for parts in parts.chunks(SIDE_BY_SIDE) {
            let few = Generation { parts: parts.to_vec(), ..generation.clone() };
            for (_, object) in self.backup(&few, |_| Ok(())).await?.objects {
                let field = |name: &str| text(&object["metadata"][name]);
                if (group_of(text(&object["apiVersion"])), text(&object["kind"])) == CLUSTER {
                    names.insert(short(field("uid")), Key::new(CLUSTER, field("namespace"), field("name")));
                }
            }
        }
        Ok(())
    }

    fn cannot_read(&self, generation: &Generation) -> String {
        format!("cannot read generation {} of {}", generation.id, self.repository.location())
    }

    async fn begin(&self, generation: &Generation) -> Result<Joining> {
        let keys = self.keys.clone();
        let keys = match &generation.key {
            Some(sealed) => {
                let sealed = BASE64_STANDARD.decode(sealed).context("its key is damaged")?;
                spawn_blocking(move || keys.open_inner(sealed)).await??
            }
            None => keys,
        };
        let name = generation.head_file();
        let bytes = self.repository.store.get(&name).await?.with_context(|| format!("{name} is missing"))?;
        ensure!(
            generation.head.as_ref().is_none_or(|digest| *digest == generation::digest(&bytes)),
            DamagedHead(name)
        );
        add(Joining::new(keys, self.no_expansion_limit), (name, bytes)).await
    }
}

async fn add(mut joining: Joining, (name, bytes): (String, bytes::Bytes)) -> Result<Joining> {
    spawn_blocking(move || joining.add(&name, &bytes).map(|()| joining)).await?
}
