//! Reads generations as backups.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;

use super::generation::{self, Part};
use super::{Generation, Repository, SIDE_BY_SIDE};
use crate::backup::{Backup, Joining, Keys};
use crate::model::saved::Origin;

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
