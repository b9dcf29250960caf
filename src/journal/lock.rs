//! A Lease on each side keeps two runs apart. No two clocks are compared: a holder counts as
//! dead once its Lease has stood unchanged for a whole term on the observer's own clock.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use http::Method;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use crate::api::{Api, Error, Fault, Moment, Request, UnknownFields};
use crate::model::Side;
use crate::model::managers::OUR_MANAGER;
use crate::model::{Kind, Object, text};
use crate::sync::Locked;

const NAME: &str = "capi-move";
const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// For a run that only reports on a lock.
const LONGEST_WATCH: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
#[error(
    "another run ({holder}) is at work on this namespace and holds the lock on the {side}; wait for it, or stop it"
)]
pub struct Held {
    pub holder: String,
    pub side: Side,
}

#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    /// Its host and its process ID.
    pub holder: String,
    /// Whether it renews its lock. None if its --lock-term is too long to wait for.
    pub alive: Option<bool>,
    /// When it took the lock, and when it last renewed it, by its own clock.
    pub since: Option<Timestamp>,
    pub last_seen: Option<Timestamp>,
}

/// The holder of a namespace's lock, dead or alive.
pub async fn holder(api: &Api, namespace: &str) -> Result<Option<String>, Error> {
    Ok(read(api, namespace).await?.map(|lease| holder_of(&lease).into()))
}

/// The namespaces that are locked.
pub async fn namespaces(api: &Api) -> Result<BTreeSet<String>, Error> {
    let kind = Kind::built_in::<Lease>();
    let request = Request::list(&kind, None).query("fieldSelector", format!("metadata.name={NAME}"));
    let leases = api.objects(&kind, request).await?;
    Ok(leases.iter().map(|lease| lease.key.namespace.clone()).collect())
}

async fn read(api: &Api, namespace: &str) -> Result<Option<Object>, Error> {
    let kind = Kind::built_in::<Lease>();
    api.get(&kind, &kind.key(namespace, NAME)).await
}

/// The run that has a namespace's lock, watched for as long as it takes to tell whether it is alive.
pub async fn run(api: &Api, namespace: &str) -> Result<Option<Run>> {
    let Some(lease) = read(api, namespace).await? else { return Ok(None) };
    let alive = match timeout(LONGEST_WATCH, outlast(api, lease.clone())).await {
        Ok(Ok(None)) => return Ok(None),
        Ok(Ok(Some(_))) => Some(false),
        Ok(Err(error)) => error.downcast::<Held>().map(|_| Some(true))?,
        Err(_) => None,
    };
    let time = |field| text(lease.at(field)).parse().ok();
    let (since, last_seen) = (time("/spec/acquireTime"), time("/spec/renewTime"));
    Ok(Some(Run { holder: holder_of(&lease).into(), alive, since, last_seen }))
}

/// Enough of a namespace's lock to address it.
pub fn outline(namespace: &str) -> Object {
    Object::new(&Kind::built_in::<Lease>(), json!({ "metadata": { "name": NAME, "namespace": namespace } }))
}

fn holder_of(lease: &Object) -> &str {
    text(lease.at("/spec/holderIdentity"))
}

pub struct Locks {
    terms: Arc<Terms>,
    held: Mutex<Vec<Lock>>,
}

struct Terms {
    holder: String,
    term: Duration,
    /// When it first asked for a lock.
    since: OnceLock<Timestamp>,
    /// To lose either lock is to lose both.
    sides: Mutex<Vec<Arc<Api>>>,
    lost: CancellationToken,
}

struct Lock {
    api: Arc<Api>,
    lease: Arc<Mutex<Object>>,
    renewal: JoinHandle<()>,
}

impl Locks {
    pub fn new(term: Duration) -> Self {
        let host = gethostname::gethostname();
        let holder = format!("{}, pid {}, {:08x}", host.display(), std::process::id(), fastrand::u32(..));
        let terms = Terms {
            holder,
            term,
            since: OnceLock::new(),
            sides: Mutex::default(),
            lost: CancellationToken::new(),
        };
        Self { terms: Arc::new(terms), held: Mutex::default() }
    }

    /// For another namespace of the same run.
    pub fn another(&self) -> Self {
        Self::new(self.terms.term)
    }

    /// Returns only once a lock is lost.
    pub async fn lost(&self) -> anyhow::Error {
        self.terms.lost.cancelled().await;
        anyhow::anyhow!("this run has lost its lock to another, and has stopped writing")
    }

    pub fn holds(&self, side: Side) -> bool {
        self.held.locked().iter().any(|lock| lock.api.side == side)
    }

    /// Takes a side's lock. Returns whether another run had it first.
    pub async fn acquire(&self, api: &Arc<Api>, namespace: &str) -> Result<bool> {
        let (mut stale, mut contended) = (None::<Object>, false);
        while !self.holds(api.side) {
            let since = Moment::now();
            let wanted = self.terms.lease(namespace, stale.as_ref());
            let written = match stale.take() {
                Some(_) => api.replace(&wanted, UnknownFields::Refuse).await,
                None => api.create(&wanted, OUR_MANAGER, UnknownFields::Refuse).await,
            };
            match written {
                Ok(lease) => self.keep(api, lease, since),
                Err(error) if matches!(error.fault, Fault::AlreadyExists | Fault::Conflict | Fault::Gone) => {
                    match api.get(&wanted.kind, &wanted.key).await? {
                        Some(lease) if holder_of(&lease) == self.terms.holder => self.keep(api, lease, since),
                        Some(lease) => (stale, contended) = (outlast(api, lease).await?, true),
                        None => contended = true,
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(contended)
    }

    fn keep(&self, api: &Arc<Api>, lease: Object, since: Moment) {
        api.client.gate.hold(since, self.terms.safe_term());
        self.terms.sides.locked().push(api.clone());
        let lease = Arc::new(Mutex::new(lease));
        let renewal = tokio::spawn(self.terms.clone().renew_until_lost(api.clone(), lease.clone()));
        self.held.locked().push(Lock { api: api.clone(), lease, renewal });
    }

    pub async fn release_both(&self) {
        tokio::join!(self.release(Side::Source), self.release(Side::Target));
    }

    /// Gives up a side's lock. One that cannot be removed runs out by itself.
    pub async fn release(&self, side: Side) {
        let Some(lock) = self.held.locked().extract_if(.., |lock| lock.api.side == side).next() else {
            return;
        };
        // A renewal that is running on another thread would put a term on the gate again.
        lock.renewal.abort();
        let _ = lock.renewal.await;
        lock.api.client.gate.release();
        let mut lease = Some(lock.lease.locked().clone());
        while let Some(current) = lease.take().filter(|lease| holder_of(lease) == self.terms.holder) {
            match lock.api.delete(&current).await {
                Err(error) if error.fault == Fault::Conflict => {
                    lease = lock.api.refresh(&current).await.ok().flatten()
                }
                Err(error) if error.fault != Fault::LockLost => warn!("{error}"),
                _ => {}
            }
        }
    }
}

/// Returns the Lease once its holder has let a whole term pass, or `None` if it is given up.
async fn outlast(api: &Api, lease: Object) -> Result<Option<Object>> {
    let term = Duration::from_secs(lease.at("/spec/leaseDurationSeconds").as_u64().unwrap_or_default());
    info!(
        "the {}'s lock is held by {}; waiting up to {term:?} to see if that run is alive",
        api.side,
        holder_of(&lease)
    );
    let (started, mut seen, mut changes) = (Instant::now(), lease, 0);
    let mut since = started;
    while since.elapsed() < term {
        sleep(WATCH_INTERVAL).await;
        let Some(now) = api.get(&seen.kind, &seen.key).await? else { return Ok(None) };
        if now.resource_version() != seen.resource_version() {
            // One change may be the last write of a run that has just died.
            changes += 1;
            if changes > 1 {
                return Err(Held { holder: holder_of(&now).into(), side: api.side }.into());
            }
            (seen, since) = (now, Instant::now());
        }
    }
    Ok(Some(seen))
}

impl Terms {
    /// Writes stop well before another run may take over.
    fn safe_term(&self) -> Duration {
        self.term * 3 / 4
    }

    fn lease(&self, namespace: &str, replacing: Option<&Object>) -> Object {
        let version = replacing.map(Object::resource_version);
        let lease = json!({
            "metadata": { "name": NAME, "namespace": namespace, "resourceVersion": version },
            "spec": {
                "holderIdentity": self.holder,
                "leaseDurationSeconds": self.term.as_millis().div_ceil(1000),
                "acquireTime": MicroTime(*self.since.get_or_init(Timestamp::now)),
                "renewTime": MicroTime(Timestamp::now()),
            },
        });
        Object::new(&Kind::built_in::<Lease>(), lease)
    }

    async fn renew_until_lost(self: Arc<Self>, api: Arc<Api>, lease: Arc<Mutex<Object>>) {
        let mut pause = self.term / 4;
        loop {
            sleep(pause).await;
            let (since, current) = (Moment::now(), lease.locked().clone());
            pause = WATCH_INTERVAL;
            match timeout(self.term.max(Duration::from_secs(5)), self.renew(&api, &current)).await {
                Ok(Ok(Some((renewed, certain)))) => {
                    *lease.locked() = renewed;
                    if certain {
                        api.client.gate.hold(since, self.safe_term());
                        pause = self.term / 4;
                    }
                }
                Ok(Ok(None)) => break,
                Ok(Err(error)) => debug!("{error}"),
                Err(_) => debug!("no answer to the lock's renewal on the {}", api.side),
            }
        }
        for side in self.sides.locked().iter() {
            side.client.gate.lose();
        }
        self.lost.cancel();
    }

    /// The Lease while it is ours, and whether this call was the one that renewed it.
    async fn renew(&self, api: &Api, current: &Object) -> Result<Option<(Object, bool)>, Error> {
        let send = async |request: Request| {
            api.send_once::<Value>(&request.harmless()).await.map(|json| api.received(&current.kind, json))
        };
        let request = |method| Request::object(method, &current.kind, &current.key);
        // A patch, because an update would create a Lease that has been deleted.
        let wanted = self.lease(&current.key.namespace, Some(current));
        let patch =
            json!({"metadata": {"resourceVersion": current.resource_version()}, "spec": wanted.at("/spec")});
        let outcome = match send(request(Method::PATCH).body(&patch)).await {
            Err(error) if error.fault == Fault::Conflict => {
                send(request(Method::GET)).await.map(|now| (now, false))
            }
            renewed => renewed.map(|lease| (lease, true)),
        };
        match outcome {
            Err(error) if error.fault == Fault::Gone => Ok(None),
            outcome => Ok(Some(outcome?).filter(|(lease, _)| holder_of(lease) == self.holder)),
        }
    }
}
