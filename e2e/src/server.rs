//! A small HTTP server on loopback, for the wire and for test webhooks.

use std::error::Error;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use futures::TryFutureExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

/// Stops listening when dropped.
pub struct Server {
    pub port: u16,
    _task: JoinSet<()>,
}

impl Server {
    /// Hands each connection to `serve`. Port 0 means any.
    pub async fn of_streams<F>(port: u16, serve: impl Fn(TcpStream) -> F + Send + 'static) -> Result<Self>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let listener = TcpListener::bind(("127.0.0.1", port)).await?;
        let (port, mut task) = (listener.local_addr()?.port(), JoinSet::new());
        task.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                tokio::spawn(serve(stream));
            }
        });
        Ok(Self { port, _task: task })
    }

    /// An error from `answer` closes the connection without a reply.
    pub async fn of_requests<A, F>(port: u16, tls: Option<rustls::ServerConfig>, answer: A) -> Result<Self>
    where
        A: Fn(Request<Bytes>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Result<Response<Bytes>>> + Send + 'static,
    {
        Self::streaming(port, tls, move |request| answer(request).map_ok(|reply| reply.map(Full::new))).await
    }

    /// The same, for replies that may come bit by bit.
    pub async fn streaming<A, F, B>(port: u16, tls: Option<rustls::ServerConfig>, answer: A) -> Result<Self>
    where
        A: Fn(Request<Bytes>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Result<Response<B>>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
    {
        let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let answer = answer.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect().await?.to_bytes());
                // Its own task, so that it goes on when the caller is killed.
                anyhow::Ok(tokio::spawn(answer(request)).await??)
            }
        });
        Self::of_streams(port, move |stream| {
            let (tls, service, http) = (tls.clone(), service.clone(), http1::Builder::new());
            async move {
                match tls {
                    Some(tls) => {
                        Ok(http.serve_connection(TokioIo::new(tls.accept(stream).await?), service).await?)
                    }
                    None => Ok(http.serve_connection(TokioIo::new(stream), service).await?),
                }
            }
        })
        .await
    }
}
