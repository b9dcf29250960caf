//! A repository's files, in a folder or a bucket. Each write is whole or absent.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Error, ObjectStore, ObjectStoreExt, ObjectStoreScheme, RetryConfig};
use url::Url;

use super::{Location, SIDE_BY_SIDE};
use crate::backup::create_directory;

pub const GENERATIONS: &str = "generations";
pub const DATA: &str = "data";
/// A file is read into memory whole.
const LARGEST_FILE: u64 = 1 << 30;

pub struct Store {
    objects: Arc<dyn ObjectStore>,
    folder: Option<PathBuf>,
    name: String,
    sent: AtomicU64,
    #[cfg(test)]
    pub hook: Option<super::tests::Hook>,
}

#[derive(Clone, Copy)]
pub struct Stored {
    pub bytes: u64,
    /// Seconds since 1970, by the store's clock.
    pub modified: i64,
}

/// By name within their folder.
pub type Listing = HashMap<String, Stored>;

impl Store {
    pub fn create(location: &Location) -> Result<Self> {
        if let Location::Folder(path) = location {
            [GENERATIONS, DATA].iter().try_for_each(|folder| create_directory(&path.join(folder)))?;
        }
        Self::open(location)
    }

    pub fn open(location: &Location) -> Result<Self> {
        let open = || match location {
            Location::Folder(path) => {
                ensure!(path.is_dir(), "it is not a folder");
                let objects = LocalFileSystem::new_with_prefix(path)?.with_fsync(true);
                Ok(Self { folder: Some(path.clone()), ..Self::of(Arc::new(objects), location) })
            }
            Location::Bucket(url) => Ok(Self::of(bucket(url)?, location)),
        };
        open().with_context(|| format!("cannot open the repository {location}"))
    }

    pub fn of(objects: Arc<dyn ObjectStore>, location: &Location) -> Self {
        Self {
            objects,
            folder: None,
            name: location.to_string(),
            sent: AtomicU64::new(0),
            #[cfg(test)]
            hook: None,
        }
    }

    /// For one request, before which a test may kill the writer or let another one in.
    async fn objects(&self) -> Result<&dyn ObjectStore> {
        #[cfg(test)]
        futures::future::OptionFuture::from(self.hook.as_ref().map(|hook| hook())).await.transpose()?;
        Ok(&*self.objects)
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    /// The library's message has its causes in it already.
    fn failed(&self, verb: &str, name: &str, error: &Error) -> anyhow::Error {
        anyhow::anyhow!(
            "cannot {verb} {name} in {}: {}",
            self.name,
            error.to_string().replace(char::is_control, " ")
        )
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let file = match self.objects().await?.get(&name.into()).await {
            Err(Error::NotFound { .. }) => return Ok(None),
            file => file.map_err(|error| self.failed("read", name, &error))?,
        };
        ensure!(file.meta.size <= LARGEST_FILE, "{name} is over the limit of {} GiB", LARGEST_FILE >> 30);
        file.bytes().await.map(Some).map_err(|error| self.failed("read", name, &error))
    }

    pub async fn has(&self, name: &str) -> Result<bool> {
        match self.objects().await?.head(&name.into()).await {
            Err(Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true).map_err(|error| self.failed("look for", name, &error)),
        }
    }

    pub async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let size = bytes.len() as u64;
        self.objects()
            .await?
            .put(&name.into(), bytes.into())
            .await
            .map_err(|error| self.failed("write", name, &error))?;
        self.sent.fetch_add(size, Ordering::Relaxed);
        // The folders keep others out already. This is for a file that is copied out of them, where modes work at all.
        if let Some(folder) = &self.folder {
            let _ = fs::set_permissions(folder.join(name), Permissions::from_mode(0o600));
        }
        Ok(())
    }

    pub async fn list(&self, folder: &str) -> Result<Listing> {
        let files = self.objects().await?.list(Some(&folder.into())).try_filter_map(async |file| {
            let name = file.location.as_ref().strip_prefix(folder).and_then(|name| name.strip_prefix('/'));
            let stored = Stored { bytes: file.size, modified: file.last_modified.timestamp() };
            Ok(name.map(|name| (name.to_owned(), stored)))
        });
        files.try_collect().await.map_err(|error| self.failed("list", folder, &error))
    }

    pub async fn delete(&self, names: impl IntoIterator<Item = String>) -> Result<()> {
        let delete = async |name: String| match self.objects().await?.delete(&name.as_str().into()).await {
            Err(Error::NotFound { .. }) | Ok(()) => Ok(()),
            Err(error) => Err(self.failed("delete", &name, &error)),
        };
        stream::iter(names).map(delete).buffer_unordered(SIDE_BY_SIDE).try_collect().await
    }
}

/// Each builder reads its store's usual variables.
fn bucket(url: &Url) -> Result<Arc<dyn ObjectStore>> {
    // A wrong address is to show in seconds. A follower tries again by itself.
    let retry =
        RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(15), ..RetryConfig::default() };
    let (scheme, prefix): (_, Path) = ObjectStoreScheme::parse(url)?;
    let url = url.as_str();
    let store: Arc<dyn ObjectStore> = match scheme {
        ObjectStoreScheme::AmazonS3 => {
            Arc::new(AmazonS3Builder::from_env().with_url(url).with_retry(retry).build()?)
        }
        ObjectStoreScheme::GoogleCloudStorage => {
            Arc::new(GoogleCloudStorageBuilder::from_env().with_url(url).with_retry(retry).build()?)
        }
        _ => Arc::new(MicrosoftAzureBuilder::from_env().with_url(url).with_retry(retry).build()?),
    };
    Ok(Arc::new(PrefixStore::new(store, prefix)))
}
