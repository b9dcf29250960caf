//! Files in a folder or a bucket. Each write is whole or absent, and may be repeated.

mod aws;
mod bucket;
mod location;

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use object_store::local::LocalFileSystem;
use object_store::{Error, ObjectStore, ObjectStoreExt};
use tracing::warn;

use self::bucket::{Connection, Fault};
pub use self::location::Location;
use crate::api::Limits;
use crate::files::{self, MIB};
use crate::sync::Locked;

/// How many files are read or written at a time.
pub const SIDE_BY_SIDE: usize = 8;
/// Several are in memory at once.
pub const LARGEST_FILE: u64 = 128 * MIB;
const LONGEST_DELAY: Duration = Duration::from_secs(2);

pub struct Store {
    pub location: Location,
    limits: Limits,
    /// It is made anew after a failure, since the credentials or the CA may have been rotated.
    connection: Mutex<Option<Connection>>,
    sent: AtomicU64,
    #[cfg(test)]
    pub hook: Option<Hook>,
}

/// Runs before each request, and may fail it.
#[cfg(test)]
type Hook = Box<dyn Fn() -> futures::future::LocalBoxFuture<'static, Result<()>>>;

#[derive(Clone, Copy, PartialEq)]
pub struct Stored {
    pub bytes: u64,
    /// By the store's clock.
    pub modified: Timestamp,
}

/// By path within the repository.
pub type Listing = HashMap<String, Stored>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Failure {
    message: String,
    is_refusal: bool,
}

impl Store {
    pub fn new(location: &Location, limits: Limits) -> Self {
        Self {
            location: location.clone(),
            limits,
            connection: Mutex::default(),
            sent: AtomicU64::new(0),
            #[cfg(test)]
            hook: None,
        }
    }

    #[cfg(test)]
    pub fn in_memory(objects: Arc<dyn ObjectStore>, limits: Limits) -> Self {
        let connection = Mutex::new(Some(Connection { objects, expires: None }));
        Self { connection, ..Self::new(&Location::Folder("bucket".into()), limits) }
    }

    async fn objects(&self) -> Result<Arc<dyn ObjectStore>> {
        // Before any request, a test may kill the writer or let another one in.
        #[cfg(test)]
        futures::future::OptionFuture::from(self.hook.as_ref().map(|hook| hook())).await.transpose()?;
        let soon = SystemTime::now() + Duration::from_mins(1);
        let known = self.connection.locked().clone().filter(|known| known.expires.is_none_or(|at| at > soon));
        let connection = match (known, &self.location) {
            (Some(known), _) => known,
            (None, Location::Bucket(url)) => bucket::connect(url, self.limits.request_timeout).await?,
            (None, Location::Folder(path)) => {
                ensure!(path.is_dir(), "it is not a folder");
                Connection {
                    objects: Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true)),
                    expires: None,
                }
            }
        };
        Ok(self.connection.locked().insert(connection).objects.clone())
    }

    /// Repeats a request through passing faults until the budget is spent.
    async fn request<T>(
        &self,
        action: &str,
        send: impl AsyncFn(&dyn ObjectStore) -> Result<T, Error>,
    ) -> Result<T> {
        let (location, started, mut delay) = (&self.location, Instant::now(), Duration::from_millis(100));
        loop {
            let objects =
                self.objects().await.with_context(|| format!("cannot open the repository {location}"))?;
            let (fault, cause) = match send(&*objects).await {
                Ok(reply) => return Ok(reply),
                Err(error) => bucket::explain(&error),
            };
            if fault != Fault::Busy {
                self.connection.locked().take();
            }
            let message = format!("cannot {action} in {location}: {cause}");
            if !matches!(fault, Fault::Busy | Fault::Network)
                || started.elapsed() + delay > self.limits.retry_budget
            {
                return Err(Failure { message, is_refusal: fault == Fault::Refused }.into());
            }
            warn!("retrying: {message}");
            tokio::time::sleep(delay.mul_f64(0.75 + fastrand::f64() / 2.0)).await;
            delay = LONGEST_DELAY.min(delay * 2);
        }
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let get = async |objects: &dyn ObjectStore| {
            let file = objects.get(&name.into()).await?;
            let size = file.meta.size;
            Ok((size, if size <= LARGEST_FILE { file.bytes().await? } else { Bytes::new() }))
        };
        let found =
            self.request(&format!("read {name}"), async |objects| unless_absent(get(objects).await)).await?;
        let Some((size, bytes)) = found else { return Ok(None) };
        files::ensure_size(size, LARGEST_FILE).with_context(|| format!("cannot read {name}"))?;
        Ok(Some(bytes))
    }

    pub async fn has(&self, name: &str) -> Result<bool> {
        let head = async |objects: &dyn ObjectStore| unless_absent(objects.head(&name.into()).await);
        Ok(self.request(&format!("look for {name}"), head).await?.is_some())
    }

    pub async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let size = bytes.len() as u64;
        self.put_uncounted(name, bytes).await?;
        self.sent.fetch_add(size, Ordering::Relaxed);
        Ok(())
    }

    /// For a file that is no part of a backup.
    pub async fn put_uncounted(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let (size, bytes) = (bytes.len() as u64, Bytes::from(bytes));
        files::ensure_size(size, LARGEST_FILE).with_context(|| format!("cannot write {name}"))?;
        let put = async |objects: &dyn ObjectStore| objects.put(&name.into(), bytes.clone().into()).await;
        self.request(&format!("write {name}"), put).await?;
        // The folders keep others out already. This is for a file that is copied out of them, where modes work at all.
        if let Location::Folder(folder) = &self.location {
            let _ = fs::set_permissions(folder.join(name), Permissions::from_mode(0o600));
        }
        Ok(())
    }

    pub async fn list(&self, folder: &str) -> Result<Listing> {
        let list = async |objects: &dyn ObjectStore| {
            let files = objects.list(Some(&folder.into())).map_ok(|file| {
                let modified =
                    Timestamp::from_microsecond(file.last_modified.timestamp_micros()).unwrap_or_default();
                (file.location.to_string(), Stored { bytes: file.size, modified })
            });
            files.try_collect().await
        };
        self.request(&format!("list {folder}"), list).await
    }

    /// Returns those that the store keeps, as a lock or a policy makes it, each with its words.
    pub async fn delete(&self, names: impl IntoIterator<Item = String>) -> Result<HashMap<String, String>> {
        let delete = async |name: String| {
            let delete =
                async |objects: &dyn ObjectStore| unless_absent(objects.delete(&name.as_str().into()).await);
            match self.request(&format!("delete {name}"), delete).await {
                Err(error) if error.downcast_ref().is_some_and(|failure: &Failure| failure.is_refusal) => {
                    Ok(Some((name, error.to_string())))
                }
                deleted => deleted.map(|_| None),
            }
        };
        let refusals: Vec<_> =
            stream::iter(names).map(delete).buffer_unordered(SIDE_BY_SIDE).try_collect().await?;
        Ok(refusals.into_iter().flatten().collect())
    }
}

fn unless_absent<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::NotFound { .. }) => Ok(None),
        result => result.map(Some),
    }
}
