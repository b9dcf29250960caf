//! A proxy in front of both API servers, at which a test sees each request and may spoil it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use serde_json::Value;

use crate::audit::Audit;
use crate::client::Client;
use crate::server::Server;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Source,
    Target,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub side: Side,
    pub method: Method,
    pub path: String,
    pub query: String,
    pub body: Value,
    pub token: String,
    pub metadata_only: bool,
    /// Its number among the writes, from 0. Renewals of the lock are not counted.
    pub write: Option<usize>,
}

impl Call {
    /// Whether it is that method on a path that contains `part`.
    pub fn is(&self, side: Side, method: &str, part: &str) -> bool {
        self.side == side
            && self.method == method
            && self.path.contains(part)
            && !self.query.contains("dryRun")
    }

    pub fn is_commit(&self) -> bool {
        self.is(Side::Source, "PUT", "/configmaps/") && self.body.to_string().contains("committed")
    }

    /// The write that tells the target of a commit. In journal format 1 it made the record there.
    pub fn is_mirror(&self) -> bool {
        ["PUT", "POST"].iter().any(|method| self.is(Side::Target, method, "/configmaps"))
            && self.body.to_string().contains("committed")
    }

    pub fn is_pause(&self) -> bool {
        self.is(Side::Source, "PATCH", "/clusters/") && self.body["spec"]["paused"] == true
    }
}

pub enum Verdict {
    Pass,
    /// The server never sees the request.
    Reply(Response<Bytes>),
    Reset,
    /// The server carries it out, and the connection is cut before the reply.
    LoseReply,
}

impl Verdict {
    pub fn reply(code: u16, body: impl ToString) -> Self {
        let reply = Response::builder().status(code);
        let reply = if code == 429 { reply.header("retry-after", "1") } else { reply };
        Self::Reply(reply.body(body.to_string().into()).unwrap())
    }
}

pub type Hook = Arc<dyn Fn(Call) -> BoxFuture<'static, Result<Verdict>> + Send + Sync>;

pub struct Wire {
    shared: Arc<Shared>,
    pub ends: [Server; 2],
}

#[derive(Default)]
struct Shared {
    hook: Mutex<Option<Hook>>,
    failed_hooks: Mutex<Vec<String>>,
    calls: Mutex<Vec<Call>>,
    writes: AtomicUsize,
    open: AtomicUsize,
    audit: tokio::sync::Mutex<Option<Audit>>,
    /// Shared by the writes that are under way. The audit takes it alone to read what others have written.
    writing: tokio::sync::RwLock<()>,
}

impl Wire {
    pub async fn start(source: &Client, target: &Client) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let end = |side, client: &Client| {
            let (shared, client) = (shared.clone(), client.clone());
            Server::streaming(0, None, move |request| {
                let (shared, client) = (shared.clone(), client.clone());
                async move {
                    shared.open.fetch_add(1, Ordering::SeqCst);
                    let reply = shared.handle(side, &client, request).await;
                    shared.open.fetch_sub(1, Ordering::SeqCst);
                    reply
                }
            })
        };
        Ok(Self { ends: [end(Side::Source, source).await?, end(Side::Target, target).await?], shared })
    }

    pub fn set_hook(&self, hook: Option<Hook>) {
        *self.shared.hook.lock().unwrap() = hook;
    }

    /// `None` turns it off.
    pub async fn audit(&self) -> tokio::sync::MutexGuard<'_, Option<Audit>> {
        self.shared.audit.lock().await
    }

    /// The promises that the program has broken, and the hooks that have failed.
    pub async fn failures(&self) -> Vec<String> {
        let breaches = self.audit().await.iter().flat_map(|audit| audit.promises.breaches.clone()).collect();
        [breaches, self.shared.failed_hooks.lock().unwrap().clone()].concat()
    }

    pub fn calls(&self) -> Vec<Call> {
        self.shared.calls.lock().unwrap().clone()
    }

    pub fn writes(&self) -> usize {
        self.shared.writes.load(Ordering::SeqCst)
    }

    pub fn unanswered(&self) -> usize {
        self.shared.open.load(Ordering::SeqCst)
    }

    pub fn is_idle(&self) -> bool {
        self.unanswered() == 0
    }
}

impl Shared {
    async fn handle(
        &self,
        side: Side,
        client: &Client,
        request: Request<Bytes>,
    ) -> Result<Response<Either<Full<Bytes>, Incoming>>> {
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let query = request.uri().query().unwrap_or_default().to_owned();
        let dry = if method == Method::DELETE { body["dryRun"].is_array() } else { query.contains("dryRun") };
        let renews = method == Method::PATCH && path.contains("/leases/");
        let writes = method != Method::GET && !dry && !renews && !path.contains("accessreviews");
        let token =
            request.headers().get("authorization").and_then(|value| value.to_str().ok()).unwrap_or_default();
        let write = writes.then(|| self.writes.fetch_add(1, Ordering::SeqCst));
        let metadata_only = request
            .headers()
            .get("accept")
            .is_some_and(|accept| accept.as_bytes().starts_with(b"application/json;as=Partial"));
        let call = Call {
            metadata_only,
            side,
            method,
            path,
            query,
            body,
            token: token.replace("Bearer ", ""),
            write,
        };
        self.calls.lock().unwrap().push(call.clone());

        let lose_reply = match self.verdict(&call).await {
            Verdict::Reply(reply) => return Ok(reply.map(|body| Either::Left(body.into()))),
            Verdict::Reset => bail!("reset"),
            verdict => matches!(verdict, Verdict::LoseReply),
        };
        let request = request.map(Full::new);
        let reply = if writes {
            self.write(client, &call, request).await?.map(|body| Either::Left(body.into()))
        } else if call.query.contains("watch=true") {
            return Ok(client.send(request).await?.map(Either::Right));
        } else {
            collected(client.send(request).await?).await?.map(|body| Either::Left(body.into()))
        };
        if lose_reply { bail!("reply lost") } else { Ok(reply) }
    }

    /// Writes reach the server side by side, as the program sent them. Each is audited before the program has its reply.
    async fn write(
        &self,
        client: &Client,
        call: &Call,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Bytes>> {
        if self.audit.lock().await.as_ref().is_some_and(Audit::is_behind) {
            let _alone = self.writing.write().await;
            if let Some(audit) = &mut *self.audit.lock().await {
                audit.catch_up().await?;
            }
        }
        let _writing = self.writing.read().await;
        let breaches = self.audit.lock().await.as_ref().map(|audit| audit.before_write(call));
        let reply = collected(client.send(request).await?).await?;
        if let Some(audit) = &mut *self.audit.lock().await
            && reply.status().is_success()
        {
            audit.after_write(call, reply.body(), breaches.unwrap_or_default()).await?;
        }
        Ok(reply)
    }

    /// To the program a failed hook is only a reset, which it retries, so the test must be told.
    async fn verdict(&self, call: &Call) -> Verdict {
        let Some(hook) = self.hook.lock().unwrap().clone() else { return Verdict::Pass };
        let seen = call.clone();
        let verdict = tokio::spawn(async move { hook(seen).await }).await;
        verdict.map_err(anyhow::Error::from).flatten().unwrap_or_else(|error| {
            let failure = format!("the hook failed at {} {}: {error:#}", call.method, call.path);
            self.failed_hooks.lock().unwrap().push(failure);
            Verdict::Reset
        })
    }
}

async fn collected(reply: Response<Incoming>) -> Result<Response<Bytes>> {
    let (head, body) = reply.into_parts();
    Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
}
