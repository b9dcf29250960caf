//! A socket in front of the engine, which counts exports and injects one fault.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, bail};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Child;
use tokio::sync::Barrier;
use tokio::task::JoinSet;

use super::bed::{Bed, IMAGE_BYTES, finish};
use crate::run::Run;

const MIDWAY: usize = IMAGE_BYTES / 2;

pub fn engine_socket() -> String {
    let host = std::env::var("DOCKER_HOST").unwrap_or_default();
    host.strip_prefix("unix://").unwrap_or("/var/run/docker.sock").into()
}

pub enum Fault {
    None,
    CutExport,
    /// Answers an export with status 200 and this body.
    Export(Vec<u8>),
    CutImport,
    /// Each import waits at the barrier midway.
    MeetInImport(Barrier),
    /// Each import waits at the barrier midway, and never goes on.
    StallImport(Barrier),
    /// Changes JSON in the requests to something no longer, padded with spaces.
    Rewrite(&'static str, &'static str),
}

/// Closes every connection when dropped.
pub struct Tap {
    pub socket: PathBuf,
    pub fault: Arc<Fault>,
    exports: Arc<AtomicUsize>,
    _task: JoinSet<()>,
}

impl Tap {
    pub fn start(bed: &Bed, fault: Fault) -> Result<Self> {
        let socket = bed.folder.path().join(format!("{}.sock", fastrand::u32(..)));
        let (listener, mut task) = (UnixListener::bind(&socket)?, JoinSet::new());
        let (fault, exports) = (Arc::new(fault), Arc::<AtomicUsize>::default());
        let shared = (fault.clone(), exports.clone());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, shared.0.clone(), shared.1.clone()));
            }
        });
        Ok(Self { socket, fault, exports, _task: task })
    }

    pub fn exports(&self) -> usize {
        self.exports.load(Ordering::SeqCst)
    }

    pub fn spawn(&self, bed: &Bed, arguments: &str) -> Result<Child> {
        Ok(bed.command(arguments)?.env("DOCKER_HOST", format!("unix://{}", self.socket.display())).spawn()?)
    }

    pub async fn run(&self, bed: &Bed, arguments: &str) -> Result<Run> {
        finish(self.spawn(bed, arguments)?).await
    }
}

/// bollard makes a connection for each request.
async fn relay(mut client: UnixStream, fault: Arc<Fault>, exports: Arc<AtomicUsize>) -> Result<()> {
    let mut buffer = vec![0; 1 << 16];
    let mut length = client.read(&mut buffer).await?;
    let is_export = buffer.starts_with(b"GET /images/get");
    exports.fetch_add(is_export.into(), Ordering::SeqCst);
    if is_export && let Fault::Export(body) = &*fault {
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
        return Ok(client.write_all(&[head.as_bytes(), body].concat()).await?);
    }

    let (from_engine, mut to_engine) = UnixStream::connect(engine_socket()).await?.into_split();
    let (mut from_client, mut to_client) = client.into_split();
    let up = async {
        let mut sent = 0;
        while length > 0 {
            let passes_midway = (sent..sent + length).contains(&MIDWAY);
            match &*fault {
                Fault::CutImport if passes_midway => bail!("cut"),
                Fault::MeetInImport(barrier) if passes_midway => _ = barrier.wait().await,
                Fault::StallImport(barrier) if passes_midway => {
                    barrier.wait().await;
                    std::future::pending().await
                }
                Fault::Rewrite(old, new) => {
                    let new = format!("{new:width$}", width = old.len());
                    let found = buffer[..length].windows(old.len()).position(|bytes| bytes == old.as_bytes());
                    if let Some(at) = found {
                        buffer[at..at + new.len()].copy_from_slice(new.as_bytes());
                    }
                }
                _ => {}
            }
            // The engine may have answered and stopped reading; the answer must still arrive.
            if to_engine.write_all(&buffer[..length]).await.is_err() {
                return Ok(());
            }
            sent += length;
            length = from_client.read(&mut buffer).await?;
        }
        let _ = to_engine.shutdown().await;
        Ok(())
    };
    let down = async {
        let most = if is_export && matches!(*fault, Fault::CutExport) { MIDWAY as u64 } else { u64::MAX };
        copy(&mut from_engine.take(most), &mut to_client).await?;
        Ok(to_client.shutdown().await?)
    };
    tokio::try_join!(up, down).map(drop)
}
