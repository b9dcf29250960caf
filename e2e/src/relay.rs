//! A TCP relay that adds a round-trip time, to handshakes as to requests.

use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use crate::server::Server;

pub async fn start(port: u16, round_trip: Duration) -> Result<Server> {
    Server::of_streams(0, move |near| async move {
        // Stands for TCP's own handshake, which loopback has already finished.
        sleep(round_trip).await;
        let far = TcpStream::connect(("127.0.0.1", port)).await?;
        far.set_nodelay(true)?;
        let ((near_in, near_out), (far_in, far_out)) = (near.into_split(), far.into_split());
        tokio::try_join!(delay(near_in, far_out, round_trip / 2), delay(far_in, near_out, round_trip / 2))
            .map(drop)
    })
    .await
}

async fn delay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, latency: Duration) -> Result<()> {
    let (sender, mut in_transit) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = from.read(&mut buffer).await? {
            sender.send((Instant::now() + latency, buffer[..length].to_vec()))?;
        }
        anyhow::Ok(())
    };
    let write = async move {
        while let Some((due, bytes)) = in_transit.recv().await {
            sleep_until(due).await;
            to.write_all(&bytes).await?;
        }
        Ok(to.shutdown().await?)
    };
    tokio::try_join!(read, write).map(drop)
}
