//! Reads generations as backups.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, stream};
use tokio::task::spawn_blocking;

use super::generation::Part;
use super::{Generation, Repository, SIDE_BY_SIDE};
use crate::backup::{Backup, Joining, Keys, Origin, sha256};

pub struct Reader<'r> {
    pub repository: &'r Repository,
    pub keys: Keys,
    pub no_expansion_limit: bool,
}

impl Reader<'_> {
    /// What a generation is of, from its head alone.
    pub async fn origin(&self, generation: &Generation) -> Result<Origin> {
        let read = async { self.begin(generation).await?.finish().origin.context("it has no manifest") };
        read.await.with_context(|| self.cannot_read(generation))
    }

    pub async fn backup(&self, generation: &Generation) -> Result<Backup> {
        let read = async {
            let mut joining = self.begin(generation).await?;
            let mut parts =
                stream::iter(&generation.parts).map(|part| self.part(part)).buffered(SIDE_BY_SIDE);
            while let Some(part) = parts.next().await {
                joining = add(joining, part?).await?;
            }
            anyhow::Ok(joining.finish())
        };
        let mut backup = read.await.with_context(|| self.cannot_read(generation))?;
        // An earlier copy in a gap tells of the providers of its own time.
        let providers = self.origin(generation).await?.providers;
        backup.origin.iter_mut().for_each(|origin| origin.providers.clone_from(&providers));
        Ok(backup)
    }

    fn cannot_read(&self, generation: &Generation) -> String {
        format!("cannot read generation {} of {}", generation.id, self.repository.location)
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
        let bytes = self.file(&name).await?;
        add(Joining::new(keys, self.no_expansion_limit), (name, bytes)).await
    }

    async fn part(&self, part: &Part) -> Result<(String, bytes::Bytes)> {
        let (name, digest) = (part.path(), part.file.split('.').next().unwrap_or_default());
        let bytes = self.file(&name).await?;
        ensure!(sha256(&bytes).starts_with(digest), "{name} is damaged: its checksum is wrong");
        Ok((name, bytes))
    }

    async fn file(&self, name: &str) -> Result<bytes::Bytes> {
        self.repository.store.get(name).await?.with_context(|| format!("{name} is missing"))
    }
}

async fn add(mut joining: Joining, (name, bytes): (String, bytes::Bytes)) -> Result<Joining> {
    spawn_blocking(move || joining.add(&name, &bytes).map(|()| joining)).await?
}
