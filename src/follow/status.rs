//! The follower's Prometheus metrics and its health check.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use http::{Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tracing::info;

use crate::repository::Generation;
use crate::sync::Locked;

/// It is healthy while the repository has all that the source had this long ago.
const HEALTHY_LAG: SignedDuration = SignedDuration::from_secs(20);

#[derive(Default)]
pub struct Status(Mutex<Figures>);

#[derive(Default)]
pub struct Figures {
    /// The last time as of which the repository is known to have the source's state.
    current_at: Option<Timestamp>,
    last_generation: Option<Timestamp>,
    clusters: u64,
    pub gaps: usize,
    pub generations: u64,
    pub failures: u64,
    pub sent_bytes: u64,
    /// The last reason for being behind.
    pub trouble: String,
}

impl Figures {
    pub fn note(&mut self, last_good: Option<&Arc<Generation>>) {
        self.last_generation = last_good.map(|generation| generation.time);
        self.clusters = last_good.map_or(0, |generation| generation.clusters());
    }

    pub fn look(&mut self, current_at: Option<Timestamp>, trouble: Option<String>) {
        match (trouble, current_at) {
            (Some(trouble), _) => self.trouble = trouble,
            (None, Some(time)) => (self.current_at, self.trouble) = (Some(time), String::new()),
            (None, None) => {}
        }
    }

    fn health(&self, now: Timestamp) -> (StatusCode, String) {
        match self.current_at.map(|time| now.duration_since(time)) {
            Some(lag) if lag <= HEALTHY_LAG => (StatusCode::OK, "ok\n".into()),
            Some(lag) => {
                (StatusCode::SERVICE_UNAVAILABLE, format!("{} s behind. {}\n", lag.as_secs(), self.trouble))
            }
            None => (StatusCode::SERVICE_UNAVAILABLE, format!("not up to date yet. {}\n", self.trouble)),
        }
    }

    fn metrics(&self) -> String {
        let seconds = |time: Option<Timestamp>| time.map_or(0, |time| time.as_second().unsigned_abs());
        let (generation, current) = (self.last_generation, self.current_at.or(self.last_generation));
        let metrics = [
            (
                "last_success_timestamp_seconds",
                seconds(current),
                "When the repository was last known to match the source.",
            ),
            (
                "last_generation_timestamp_seconds",
                seconds(generation),
                "When the latest good generation was taken.",
            ),
            ("clusters", self.clusters, "Clusters in the latest good generation."),
            (
                "gaps",
                self.gaps as u64,
                "Clusters and namespaces that are not whole, and whose changes are not stored.",
            ),
            ("generations_total", self.generations, "Generations that this process has added."),
            ("failures_total", self.failures, "Attempts that have failed."),
            ("sent_bytes_total", self.sent_bytes, "Bytes written to the repository."),
        ];
        let lines = metrics.map(|(name, value, help)| {
            let (name, form) = (
                format!("capi_move_backup_{name}"),
                if name.ends_with("_total") { "counter" } else { "gauge" },
            );
            format!("# HELP {name} {help}\n# TYPE {name} {form}\n{name} {value}\n")
        });
        lines.concat()
    }
}

impl Status {
    pub fn edit(&self, change: impl FnOnce(&mut Figures)) {
        change(&mut self.0.locked());
    }

    fn answer(&self, path: &str) -> Response<String> {
        let figures = self.0.locked();
        let (code, body) = match path {
            "/metrics" => (StatusCode::OK, figures.metrics()),
            "/healthz" => figures.health(Timestamp::now()),
            _ => (StatusCode::NOT_FOUND, "there are /metrics and /healthz\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = code;
        let text = header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
        response.headers_mut().insert(header::CONTENT_TYPE, text);
        response
    }
}

/// Serves until the result is dropped.
pub async fn serve(address: Option<SocketAddr>, status: &Arc<Status>) -> Result<JoinSet<()>> {
    let (mut task, status) = (JoinSet::new(), status.clone());
    let Some(address) = address else { return Ok(task) };
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    info!("serving /metrics and /healthz on http://{}", listener.local_addr()?);
    task.spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let status = status.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(status.answer(request.uri().path())))
            });
            // The timer ends a connection that sends nothing.
            tokio::spawn(
                http1::Builder::new()
                    .timer(TokioTimer::new())
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    Ok(task)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_healthy_only_while_it_is_current_and_says_why_not() {
        let (mut figures, now) = (Figures::default(), Timestamp::now());
        assert_eq!(figures.health(now).0, 503);
        figures.look(Some(now), None);
        assert_eq!(figures.health(now + HEALTHY_LAG).0, 200);
        figures.look(Some(now + HEALTHY_LAG), Some("cannot watch".into()));
        assert_eq!(
            figures.health(now + 2 * HEALTHY_LAG),
            (StatusCode::SERVICE_UNAVAILABLE, "40 s behind. cannot watch\n".into())
        );
    }
}
