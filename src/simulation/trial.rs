//! One world, the runs that work on it one after the other, and the wire between them.

use std::convert::Infallible;
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use http::{Request, Response};
use indicatif::{MultiProgress, ProgressDrawTarget};
use kube::client::Body;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::world::{Edit, NAMESPACE, World};
use crate::api::in_memory;
use crate::cli::{self, usage};
use crate::protocol::UnitFacts;
use crate::protocol::steps::{self, Step};
use crate::protocol::unit::Action;
use crate::report::{Recorder, Report};
use crate::sync::Locked;

/// What befalls a run at one of its writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Kill,
    Interrupt,
    /// It lands, and the connection is cut before the reply.
    LostReply,
    /// A quota or a policy refuses it, once.
    Refusal,
}

pub struct Trial {
    pub world: Arc<Mutex<World>>,
    pub step_of: fn(Action, &UnitFacts) -> Step,
    kubeconfigs: TempDir,
}

/// One run's connection to both sides.
#[derive(Default)]
struct Wire {
    mishap: Option<(usize, Mishap)>,
    edit: Option<(usize, Edit)>,
    writes: Mutex<usize>,
    is_cut: Mutex<bool>,
    killed: Notify,
    interrupted: Notify,
}

pub struct Ended {
    /// `None` if it was killed.
    pub report: Option<Report>,
    pub writes: usize,
}

impl Trial {
    pub fn new(seed: u64) -> Self {
        let kubeconfigs = TempDir::new().unwrap();
        for side in 0..2 {
            let config = json!({
                "current-context": "it",
                "clusters": [{"name": "it", "cluster": {"server": format!("http://127.0.0.1:{}", side + 1)}}],
                "users": [{"name": "it", "user": {}}],
                "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            });
            std::fs::write(kubeconfigs.path().join(side.to_string()), config.to_string()).unwrap();
        }
        Self { world: Arc::new(Mutex::new(World::new(seed))), step_of: steps::of, kubeconfigs }
    }

    /// The mishap and the edit each come at the write with their number.
    pub async fn run(
        &self,
        words: &str,
        mishap: Option<(usize, Mishap)>,
        edit: Option<(usize, Edit)>,
    ) -> Ended {
        let wire = Arc::new(Wire { mishap, edit, ..Wire::default() });
        let (world, its_wire) = (self.world.clone(), wire.clone());
        in_memory::serve(move |endpoint| {
            let (world, wire, side) =
                (world.clone(), its_wire.clone(), usize::from(endpoint.server.port_u16().unwrap() - 1));
            let service = tower::service_fn(move |request| carry(world.clone(), wire.clone(), side, request));
            kube::Client::new(service, NAMESPACE)
        });

        let folder = self.kubeconfigs.path().display();
        let line = format!("capi-move {words} --from {folder}/0 --to {folder}/1 -n {NAMESPACE}");
        let usage::Request { command, options, line, .. } =
            usage::parse(line.split(' ').map(Into::into).collect(), |_| None).unwrap();
        let mut settings = cli::settings(&command, &options);
        settings.step_of = self.step_of;
        let recorder =
            Recorder::new(command.name(), MultiProgress::with_draw_target(ProgressDrawTarget::hidden()));
        let signals = futures::stream::repeat(()).then(|()| wire.interrupted.notified());
        let report = tokio::select! {
            biased;
            () = wire.killed.notified() => None,
            report = Box::pin(cli::carry_out(&command, &options, line, settings, recorder, Ok(signals))) => Some(report),
        };
        // What it had spawned, such as the renewal of its locks, dies with it.
        *wire.is_cut.locked() = true;
        sleep(Duration::from_secs(1)).await;
        Ended { report, writes: *wire.writes.locked() }
    }
}

async fn carry(
    world: Arc<Mutex<World>>,
    wire: Arc<Wire>,
    side: usize,
    request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    if *wire.is_cut.locked() {
        return pending().await;
    }
    let (head, body) = request.into_parts();
    let body: Value = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
    let request = Request::from_parts(head, body);
    let delay = || Duration::from_millis(world.locked().random.u64(1..20));
    sleep(delay()).await;

    let mishap = wire.count(&world, &request);
    let reply = match mishap {
        Some(Mishap::Refusal) => Err((403, json!({"kind": "Status", "message": "exceeded quota"}))),
        _ => world.locked().answer(side, request),
    };
    let (code, body) = match mishap {
        Some(Mishap::LostReply) => (504, Value::Null),
        _ => reply.map_or_else(|refusal| refusal, |body| (200, body)),
    };
    match mishap {
        Some(Mishap::Kill) => {
            *wire.is_cut.locked() = true;
            wire.killed.notify_one();
        }
        Some(Mishap::Interrupt) => wire.interrupted.notify_one(),
        _ => {}
    }
    sleep(delay()).await;
    Ok(Response::builder().status(code).body(body.to_string().into_bytes().into()).unwrap())
}

impl Wire {
    /// Counts a write, makes the edit if that is due, and returns the mishap if that is.
    fn count(&self, world: &Mutex<World>, request: &Request<Value>) -> Option<Mishap> {
        let (uri, method) = (request.uri().to_string(), request.method());
        let is_renewal = method == "PATCH" && uri.contains("/leases/");
        if method == "GET"
            || is_renewal
            || ["dryRun", "reviews", "/events"].iter().any(|word| uri.contains(word))
        {
            return None;
        }
        let mut writes = self.writes.locked();
        let number = *writes;
        *writes += 1;
        if let Some((_, edit)) = self.edit.filter(|(at, _)| *at == number) {
            world.locked().edit(edit);
        }
        self.mishap.filter(|(at, _)| *at == number).map(|(_, mishap)| mishap)
    }
}
