//! The Prometheus metrics and the health check of a follower or a standby.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use http::{Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use k8s_openapi::jiff::Timestamp;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tracing::info;

use crate::check::Finding;
use crate::model::saved::{Gap, Reach};
use crate::repository::{Currency, Generation};
use crate::sync::Locked;

/// It is healthy while the repository is known to have all that the source had this long ago.
const HEALTHY_LAG: Duration = Duration::from_secs(20);

pub struct Status {
    /// As the names of its metrics have it.
    role: &'static str,
    figures: Mutex<Figures>,
}

#[derive(Default)]
pub struct Figures {
    /// When the last round began that ran to its end.
    last_round: Option<Instant>,
    /// The last time as of which the repository is known to have the source's state, gaps aside.
    current_at: Option<Timestamp>,
    is_current: bool,
    /// Its ID and its time.
    last_generation: Option<(String, Timestamp)>,
    clusters: u64,
    pub gaps: Vec<Gap>,
    /// One for each Cluster that another management cluster has taken over.
    pub claimed: Vec<Finding>,
    pub generations: u64,
    failures: u64,
    pub sent_bytes: u64,
    /// Why the last round has failed, or why what it has stored cannot all be restored.
    trouble: Option<String>,
    pub watch_trouble: Option<String>,
    pub sign_trouble: Option<String>,
    /// The server that it has turned to last.
    pub awaited: String,
}

impl Figures {
    /// `good` is the generation that a restore would take.
    pub fn note_round(
        &mut self,
        began: Instant,
        good: Option<&Generation>,
        is_current: bool,
        trouble: Option<String>,
    ) {
        self.last_generation = good.map(|good| (good.id.clone(), good.time));
        self.clusters = good.map_or(0, Generation::clusters);
        self.last_round = Some(began);
        self.is_current = is_current;
        self.trouble = trouble;
        if is_current && self.watch_trouble.is_none() {
            self.current_at = Timestamp::now().checked_sub(began.elapsed()).ok();
        }
    }

    pub fn note_quiet(&mut self, is_current: bool) {
        if is_current && self.is_current && self.watch_trouble.is_none() {
            self.current_at = Some(Timestamp::now());
        }
    }

    pub fn fail(&mut self, failure: &str) {
        self.failures += 1;
        self.is_current = false;
        self.trouble = Some(failure.into());
    }

    fn health(&self, now: Instant) -> (StatusCode, String) {
        if !self.claimed.is_empty() {
            let lines = self.claimed.iter().map(|finding| format!("{}\n", finding.message));
            return (StatusCode::SERVICE_UNAVAILABLE, lines.collect());
        }
        let (lag, awaited) = (self.last_round.map(|began| now - began), &self.awaited);
        let cause = match (lag, self.watch_trouble.as_ref().or(self.trouble.as_ref())) {
            (Some(lag), None) if lag <= HEALTHY_LAG => match &self.sign_trouble {
                None => return (StatusCode::OK, "ok\n".into()),
                Some(cause) => {
                    let text = format!("a restore could not tell that this follower is alive: {cause}\n");
                    return (StatusCode::SERVICE_UNAVAILABLE, text);
                }
            },
            (_, None) => &format!("it is waiting for {awaited}"),
            (_, Some(trouble)) => trouble,
        };
        let state = match lag {
            None => "not up to date yet".into(),
            Some(lag) if lag > HEALTHY_LAG => format!("{} s behind", lag.as_secs()),
            Some(_) => "not all is up to date".into(),
        };
        (StatusCode::SERVICE_UNAVAILABLE, format!("{state}: {cause}\n"))
    }

    fn metrics(&self, role: &str) -> String {
        let seconds = |time: Option<Timestamp>| time.map_or(0, |time| time.as_second().unsigned_abs());
        let generation = self.last_generation.as_ref().map(|(_, time)| *time);
        let current = self.current_at.or(generation);
        let metrics = [
            ("last_success_timestamp_seconds", seconds(current), "When it was last known to be up to date."),
            (
                "last_generation_timestamp_seconds",
                seconds(generation),
                "When the latest good generation was taken.",
            ),
            ("clusters", self.clusters, "Clusters in the latest good generation."),
            ("gaps", self.gaps.len() as u64, "Clusters and namespaces that are not whole."),
            (
                "claimed_clusters",
                self.claimed.len() as u64,
                "Clusters that another management cluster has taken over.",
            ),
            ("generations_total", self.generations, "Generations that this process has added, or restored."),
            ("failures_total", self.failures, "Attempts that have failed."),
            ("sent_bytes_total", self.sent_bytes, "Bytes written to the repository."),
        ];
        let lines = metrics.map(|(name, value, help)| {
            let (name, form) = (
                format!("capi_move_{role}_{name}"),
                if name.ends_with("_total") { "counter" } else { "gauge" },
            );
            format!("# HELP {name} {help}\n# TYPE {name} {form}\n{name} {value}\n")
        });
        let name = format!("capi_move_{role}_gap");
        let gap = |gap: &Gap| {
            let cluster = if let Reach::Cluster { name, .. } = &gap.reach { name.as_str() } else { "" };
            format!("{name}{{namespace={:?},cluster={cluster:?}}} 1\n", gap.namespace)
        };
        let gaps = String::from_iter(BTreeSet::from_iter(self.gaps.iter().map(gap)));
        format!("{}# HELP {name} One for each of the gaps.\n# TYPE {name} gauge\n{gaps}", lines.concat())
    }
}

impl Status {
    pub fn new(role: &'static str) -> Self {
        Self { role, figures: Mutex::default() }
    }

    pub fn currency(&self) -> Option<Currency> {
        let figures = self.figures.locked();
        let (generation, _) = figures.last_generation.clone()?;
        Some(Currency { generation, at: figures.current_at? })
    }

    pub fn edit(&self, change: impl FnOnce(&mut Figures)) {
        change(&mut self.figures.locked());
    }

    fn answer(&self, path: &str) -> Response<String> {
        let figures = self.figures.locked();
        let (code, body) = match path {
            "/metrics" => (StatusCode::OK, figures.metrics(self.role)),
            "/healthz" => figures.health(Instant::now()),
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
        let (mut figures, now) =
            (Figures { awaited: "the source".into(), ..Figures::default() }, Instant::now());
        assert_eq!(figures.health(now).0, 503);
        figures.note_round(now, None, true, None);
        assert_eq!(figures.health(now + HEALTHY_LAG).0, 200);
        assert_eq!(figures.health(now + 2 * HEALTHY_LAG).1, "40 s behind: it is waiting for the source\n");
        figures.note_round(now, None, true, Some("a gap".into()));
        assert_eq!(
            figures.health(now),
            (StatusCode::SERVICE_UNAVAILABLE, "not all is up to date: a gap\n".into())
        );
    }
}
