//! One long-lived connection to an API server, with the one policy for timeouts and retries.
//!
//! It sits above kube's client, and not in layers under it: whether to retry depends on what the request is for and
//! on the parsed reply, and the caller has to learn that a failed write may have landed.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderMap, Response, header};
use kube::client::Body;
use serde::de::DeserializeOwned;
use tokio::sync::RwLock;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, trace, warn};

use super::silence::Silence;
use super::throttle::{Load, Signal, Throttle};
use super::{Error, Fault, Gate, Request, transport};
use crate::kubeconfig::{Credentials, Endpoint};
use crate::model::Side;
use crate::sync::Locked;

/// How long to try a server that has never answered: its address is probably wrong.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
/// For this long after an outage a 401 or 403 may come from a server that is still starting.
const WARM_UP: Duration = Duration::from_secs(15);
pub const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(2);
/// Nothing is known of a server that has not been asked for this long.
const UNOBSERVED: Duration = Duration::from_millis(300);
/// On one connection.
const WATCHES: usize = 80;

/// Makes sense of a reply's body.
pub type Parser<T> = fn(&[u8]) -> Option<T>;

#[derive(Clone, Copy)]
pub struct Limits {
    pub concurrency: usize,
    pub request_timeout: Duration,
    pub retry_budget: Duration,
    /// The server's warnings that contain this text are not shown.
    pub hidden_warnings: Option<&'static str>,
}

pub struct Client {
    side: Side,
    pub gate: Gate,
    endpoint: Arc<Endpoint>,
    limits: Limits,
    link: Arc<tokio::sync::Mutex<Arc<Link>>>,
    throttle: Arc<Throttle>,
    /// Read-locked by each write that is on the wire.
    in_flight: Arc<RwLock<()>>,
    requests: Arc<AtomicU64>,
    history: Arc<Mutex<History>>,
}

struct Link {
    endpoint: Endpoint,
    authority: Option<Vec<u8>>,
    client: kube::Client,
    /// A server takes some 100 requests at a time on one connection, so watches get connections of their own.
    for_watches: Mutex<Vec<Arc<kube::Client>>>,
    credentials: Credentials,
    made: Instant,
}

#[derive(Default)]
struct History {
    last_success: Option<Instant>,
    last_outage: Option<Instant>,
    /// Since then requests have followed one another closely, and none has met a passing fault.
    steady_since: Option<Instant>,
    last_miss: Option<Instant>,
    /// Requests share the budget for one outage.
    silence: Silence,
    last_retry_shown: Option<Instant>,
    warnings: HashSet<String>,
}

impl History {
    fn note_success(&mut self, sent: Instant) {
        if self.last_success.is_none_or(|last| sent.saturating_duration_since(last) > UNOBSERVED) {
            self.steady_since = None;
        }
        // A request that was sent before another failed may be answered after it.
        self.steady_since.get_or_insert(self.last_miss.map_or(sent, |miss| miss.max(sent)));
        self.last_success = Some(Instant::now());
    }

    fn note_miss(&mut self) {
        self.steady_since = None;
        self.last_miss = Some(Instant::now());
    }
}

struct Failure {
    fault: Fault,
    retry_after: Option<Duration>,
    throttled: bool,
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { fault, retry_after: None, throttled: false }
    }
}

impl Link {
    async fn new(endpoint: Endpoint) -> anyhow::Result<Arc<Self>> {
        let (authority, credentials) = (endpoint.authority()?, endpoint.credentials().await?);
        let client = transport::client(&endpoint, &credentials, transport::REQUEST_PINGS)?;
        let (for_watches, made) = (Mutex::default(), Instant::now());
        Ok(Arc::new(Self { endpoint, authority, client, for_watches, credentials, made }))
    }

    /// Each watch holds its connection's `Arc` while it lasts.
    fn for_watch(&self) -> anyhow::Result<Arc<kube::Client>> {
        let mut clients = self.for_watches.locked();
        if let Some(client) = clients.iter().find(|client| Arc::strong_count(client) <= WATCHES) {
            return Ok(client.clone());
        }
        let client = Arc::new(transport::client(&self.endpoint, &self.credentials, transport::WATCH_PINGS)?);
        clients.push(client.clone());
        Ok(client)
    }

    /// What a reply that has not succeeded means. A gateway may echo the token.
    fn fault(&self, request: &Request, code: u16, body: &[u8]) -> Fault {
        let mut body = String::from_utf8_lossy(body).into_owned();
        if let Some(token) = self.credentials.token.as_ref().filter(|token| token.len() >= 8) {
            body = body.replace(token, "[token]");
        }
        Fault::of_reply(request, code, body.as_bytes())
    }

    /// The age keeps a plugin with a wrong clock from running for every request.
    fn is_expired(&self) -> bool {
        self.credentials.expires.is_some_and(|at| at <= SystemTime::now())
            && self.made.elapsed() > Duration::from_secs(1)
    }
}

impl Client {
    pub async fn new(side: Side, endpoint: Endpoint, limits: Limits) -> anyhow::Result<Self> {
        let link = Link::new(endpoint.renewed().await).await;
        let link = link.with_context(|| format!("cannot log in to the {side}"))?;
        Ok(Self {
            side,
            gate: Gate::default(),
            endpoint: endpoint.into(),
            limits,
            link: Arc::new(link.into()),
            throttle: Throttle::new(side, limits.concurrency).into(),
            in_flight: Arc::default(),
            requests: Arc::default(),
            history: Arc::default(),
        })
    }

    /// The same connection and budget of requests, for writes that are under another lock.
    pub fn with_own_gate(&self) -> Self {
        Self {
            gate: Gate::default(),
            in_flight: Arc::default(),
            endpoint: self.endpoint.clone(),
            link: self.link.clone(),
            throttle: self.throttle.clone(),
            requests: self.requests.clone(),
            history: self.history.clone(),
            ..*self
        }
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn server(&self) -> String {
        self.endpoint.server.to_string().trim_end_matches('/').to_owned()
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    /// Whether the server has stopped answering. One broken connection does not show that.
    pub fn is_down(&self) -> bool {
        self.history.locked().silence.is_outage()
    }

    pub fn last_success(&self) -> Option<Instant> {
        self.history.locked().last_success
    }

    pub fn steady_since(&self) -> Option<Instant> {
        let history = self.history.locked();
        history.steady_since.filter(|_| history.last_success.is_some_and(|last| last.elapsed() < UNOBSERVED))
    }

    /// Waits for writes whose callers were cancelled, so that an undo sees what they did.
    pub async fn drain(&self) {
        drop(self.in_flight.write().await);
    }

    /// Sends a request, and repeats it through passing faults until the budget is spent.
    ///
    /// Every write is a create or carries a precondition, so a repeat after a lost reply
    /// fails as "exists", "changed" or "gone", and the caller looks the object up.
    pub async fn send<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        self.send_with(request, |body| serde_json::from_slice(body).ok()).await
    }

    pub async fn send_with<T>(&self, request: &Request, parse: Parser<T>) -> Result<T, Error> {
        let started = Instant::now();
        let (mut delay, mut may_have_landed) = (FIRST_DELAY, false);
        loop {
            let slot = self.throttle.slot().await;
            let outcome = self.attempt(request, parse).await;
            let signal = match &outcome {
                Ok(_) if request.writes => Signal::Written,
                Ok(_) => Signal::Read,
                Err(failure) if failure.throttled => Signal::Throttled,
                Err(_) => Signal::Failed,
            };
            slot.end(signal, request.action.rsplit_once(' ').map_or("", |(verb_and_kind, _)| verb_and_kind));
            let Failure { fault, retry_after, throttled } = match outcome {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            may_have_landed |= fault.leaves_doubt() && !throttled;
            let wait = delay.mul_f64(0.75 + fastrand::f64() / 2.0).max(retry_after.unwrap_or_default());
            let spent = started.elapsed().max(self.history.locked().silence.length());
            if spent.saturating_add(wait) > self.budget(request, &fault) {
                self.history.locked().silence.note_giving_up();
                return Err(Error { may_have_landed, ..self.error(request, fault) });
            }
            self.show_retry(request, &fault);
            sleep(wait).await;
            delay = LONGEST_DELAY.min(delay * 2);
        }
    }

    /// Sends a request once, ahead of the queue: for probes and the lock's renewal.
    pub async fn send_once<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        let outcome = self.attempt(request, |body| serde_json::from_slice(body).ok()).await;
        outcome.map_err(|failure| self.error(request, failure.fault))
    }

    /// Sends a request once, and leaves the reading of its body to the caller, who keeps the connection meanwhile.
    pub(super) async fn stream(&self, request: &Request) -> Result<(Body, Arc<kube::Client>), Fault> {
        let link = self.unexpired_link().await?;
        let client = link.for_watch().map_err(|error| Fault::Unusable(format!("{error:#}")))?;
        let message = request.to_http().map_err(|error| Fault::Unusable(error.to_string()))?;
        self.requests.fetch_add(1, Ordering::Relaxed);
        let broken = |error| Fault::of_transport(&error);
        let (head, body) = client.send(message).await.map_err(broken)?.into_parts();
        if !head.status.is_success() {
            return Err(link.fault(
                request,
                head.status.as_u16(),
                &body.collect_bytes().await.map_err(broken)?,
            ));
        }
        Ok((body, client))
    }

    /// For a warning that one run is to give once.
    pub fn is_first_mention(&self, topic: &str) -> bool {
        self.history.locked().warnings.insert(topic.into())
    }

    pub fn load(&self) -> Load {
        self.throttle.load()
    }

    pub fn error(&self, request: &Request, fault: Fault) -> Error {
        Error::new(self.side, request.action.clone(), fault)
    }

    fn budget(&self, request: &Request, fault: &Fault) -> Duration {
        let history = self.history.locked();
        let warming_up = history.last_outage.is_some_and(|at| at.elapsed() < WARM_UP);
        let has_answered = history.last_success.is_some();
        match fault {
            _ if request.divisible && fault.is_of_one_object() => Duration::ZERO,
            Fault::Unavailable(_) | Fault::NotServed if request.impatient && !warming_up => {
                self.limits.retry_budget.min(FIRST_CONTACT)
            }
            _ if fault.is_transient() && !has_answered => self.limits.retry_budget.min(FIRST_CONTACT),
            _ if fault.is_transient() => self.limits.retry_budget,
            Fault::Unauthorized | Fault::Forbidden(_) if warming_up => self.limits.retry_budget,
            // A token file is rewritten a moment after its token has expired.
            Fault::Unauthorized if has_answered => self.limits.retry_budget.min(FIRST_CONTACT),
            _ => Duration::ZERO,
        }
    }

    fn show_retry(&self, request: &Request, fault: &Fault) {
        let message = format!("retrying: cannot {} on the {}: {fault}", request.action, self.side);
        let shown = &mut self.history.locked().last_retry_shown;
        if shown.is_some_and(|at| at.elapsed() < LONGEST_DELAY) {
            debug!("{message}");
        } else {
            *shown = Some(Instant::now());
            warn!("{message}");
        }
    }

    async fn attempt<T>(&self, request: &Request, parse: Parser<T>) -> Result<T, Failure> {
        let sent = Instant::now();
        // Boxed here, since every future of the program holds some of these.
        let outcome = Box::pin(self.ask(request, parse)).await;
        match &outcome {
            Ok(_) => self.history.locked().note_success(sent),
            Err(failure) if failure.fault.is_transient() => self.history.locked().note_miss(),
            Err(_) => {}
        }
        outcome
    }

    async fn ask<T>(&self, request: &Request, parse: Parser<T>) -> Result<T, Failure> {
        let mut link = self.unexpired_link().await?;
        let mut reply = self.exchange(&link, request).await;
        // Our credentials or the server's CA may have been rotated since they were read.
        if reply
            .as_ref()
            .map_or_else(|fault| matches!(fault, Fault::Unusable(_)), |reply| reply.status() == 401)
        {
            let fresh = self.log_in_again(&link).await?;
            if fresh.credentials != link.credentials || fresh.authority != link.authority {
                link = fresh;
                reply = self.exchange(&link, request).await;
            }
        }
        let reply = reply?;
        // A listing would warn of every deprecated kind, even one with no objects.
        if request.method != http::Method::GET && !request.muted {
            self.show_warnings(request, reply.headers());
        }
        if reply.status().is_success() {
            // The parser's message may quote the reply.
            return parse(reply.body()).ok_or_else(|| {
                Fault::Unavailable("the reply is not the JSON that was expected".into()).into()
            });
        }
        let retry_after = reply.headers().get(header::RETRY_AFTER);
        Err(Failure {
            throttled: reply.status() == 429,
            fault: link.fault(request, reply.status().as_u16(), reply.body()),
            retry_after: retry_after.and_then(|v| v.to_str().ok()?.parse().ok()).map(Duration::from_secs),
        })
    }

    async fn unexpired_link(&self) -> Result<Arc<Link>, Fault> {
        let link = self.link.lock().await.clone();
        if link.is_expired() { self.log_in_again(&link).await } else { Ok(link) }
    }

    /// Of many requests that find the same credentials stale, only the first renews them.
    async fn log_in_again(&self, stale: &Arc<Link>) -> Result<Arc<Link>, Fault> {
        let mut link = self.link.lock().await;
        if Arc::ptr_eq(&link, stale) {
            debug!("renewing the credentials for the {}", self.side);
            let renewed = Link::new(self.endpoint.renewed().await).await;
            *link = renewed.map_err(|error| Fault::Unavailable(format!("{error:#}")))?;
        }
        Ok(link.clone())
    }

    async fn exchange(&self, link: &Link, request: &Request) -> Result<Response<Bytes>, Fault> {
        let limit = self.limits.request_timeout;
        let mut on_wire = None;
        if request.writes {
            on_wire = Some(self.in_flight.clone().read_owned().await);
            match timeout(LONGEST_DELAY, self.gate.pass()).await {
                Ok(true) => {}
                Ok(false) => return Err(Fault::LockLost),
                Err(_) => return Err(Fault::Unavailable("the lock could not be renewed".into())),
            }
        }
        let message = request.to_http().map_err(|error| Fault::Unusable(error.to_string()))?;
        let (client, started) = (link.client.clone(), Instant::now());
        self.requests.fetch_add(1, Ordering::Relaxed);
        // Its own task, so that `drain` can wait for a write whose caller has gone.
        let task = tokio::spawn(timeout(limit, async move {
            let _on_wire = on_wire;
            let (head, body) = client.send(message).await?.into_parts();
            Ok::<_, kube::Error>(Response::from_parts(head, body.collect_bytes().await?))
        }));
        let fault = match task.await {
            Ok(Ok(Ok(reply))) => {
                let (code, took) = (reply.status().as_u16(), started.elapsed().as_millis());
                trace!("{} {} {} {code} {took} ms", self.side, request.method, request.path);
                self.history.locked().silence = Silence::default();
                return Ok(reply);
            }
            Ok(Ok(Err(error))) => Fault::of_transport(&error),
            _ => Fault::Network(format!("no answer in {}", humantime::format_duration(limit))),
        };
        let mut history = self.history.locked();
        history.last_outage = history.last_success.map(|_| Instant::now());
        history.silence.note_failure(started, Instant::now());
        Err(fault)
    }

    fn show_warnings(&self, request: &Request, headers: &HeaderMap) {
        for warning in headers.get_all(header::WARNING) {
            let text = String::from_utf8_lossy(warning.as_bytes());
            if self.limits.hidden_warnings.is_some_and(|hidden| text.contains(hidden)) {
                continue;
            }
            let text = match text.split_once('"') {
                _ if request.confidential => "something about a Secret; the text is withheld".into(),
                Some((_, quoted)) => quoted.strip_suffix('"').unwrap_or(quoted).replace("\\\"", "\""),
                None => text.into_owned(),
            };
            if self.is_first_mention(&text) {
                warn!("the {} says: {text}", self.side);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_server_is_not_steady_through_a_time_in_which_it_was_not_asked() {
        let (mut history, first) = (History::default(), Instant::now());
        history.note_success(first);
        sleep(UNOBSERVED / 2).await;
        history.note_success(Instant::now());
        assert_eq!(history.steady_since, Some(first));
        sleep(UNOBSERVED * 2).await;
        history.note_success(Instant::now());
        assert_eq!(history.steady_since, Some(Instant::now()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_answer_does_not_make_up_for_a_failure() {
        let (mut history, sent) = (History::default(), Instant::now());
        sleep(UNOBSERVED / 2).await;
        history.note_miss();
        history.note_success(sent);
        assert_eq!(history.steady_since, Some(Instant::now()));
    }
}
