//! One namespace on the lab, the wire to it, and runs of the program.

use std::panic::Location;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use capi_move_e2e::audit::Audit;
use capi_move_e2e::client::ADMIN_TOKEN;
use capi_move_e2e::plane::Plane;
use capi_move_e2e::stand_in::Manner;
use capi_move_e2e::state::State;
use capi_move_e2e::wire::{Call, Side, Verdict, Wire};
use capi_move_e2e::{fleet, program, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::lab::Lab;
use crate::run::Run;

pub struct Case {
    pub lab: Arc<Lab>,
    pub namespace: String,
    pub wire: Wire,
    /// Through the wire, to the source and to the target.
    pub kubeconfigs: [PathBuf; 2],
    before: Mutex<[State; 2]>,
    running: Mutex<Option<Pid>>,
    /// The program of the next run, if it is not the one under test.
    other_program: Mutex<Option<PathBuf>>,
    /// Where `once` was called, until it has fired.
    unfired: Mutex<Option<&'static Location<'static>>>,
}

/// The last create of the small cluster.
pub fn is_copying(call: &Call) -> bool {
    call.is(Side::Target, "POST", "/labmachines")
}

/// The first delete of the small cluster's Machine and all above it.
pub fn is_deleting(call: &Call) -> bool {
    call.is(Side::Source, "DELETE", "/labmachines/")
}

pub fn is_last_delete(call: &Call) -> bool {
    call.is(Side::Source, "DELETE", "/clusters/")
}

/// Picks out the request at which something happens.
pub type Moment = fn(&Call) -> bool;

/// An object for [`fleet::load`], with owners as `Kind/name`.
pub fn object(id: &str, owners: &[&str]) -> Value {
    let named =
        |id: &str| id.split_once('/').map(|(kind, name)| json!({ "kind": kind, "name": name })).unwrap();
    let owners: Vec<_> = owners.iter().map(|owner| named(owner)).collect();
    let Value::Object(own) = named(id) else { unreachable!() };
    let mut object = json!({"kind": own["kind"], "metadata": {"name": own["name"]}});
    if !owners.is_empty() {
        object["metadata"]["ownerReferences"] = owners.into();
    }
    object
}

pub fn with(mut object: Value, path: &[&str], value: impl Into<Value>) -> Value {
    *path.iter().fold(&mut object, |place, name| &mut place[name]) = value.into();
    object
}

/// The two objects of a namespace's fence.
pub fn fence_of(namespace: &str) -> [String; 2] {
    ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"]
        .map(|kind| format!("{kind}/capi-move-fence-{namespace}"))
}

impl Case {
    /// The shared objects and the cluster `alpha`, on the common lab.
    pub async fn new() -> Result<Arc<Self>> {
        Self::with(Vec::new()).await
    }

    pub async fn with(more: Vec<Value>) -> Result<Arc<Self>> {
        Self::on(Lab::common().await?, [fleet::shared()?, fleet::cluster("alpha")?, more].concat()).await
    }

    pub async fn on(lab: Arc<Lab>, objects: Vec<Value>) -> Result<Arc<Self>> {
        let case = Self::without_target_namespace(lab, objects).await?;
        case.target().create_namespace(&case.namespace).await?;
        Ok(case)
    }

    pub async fn without_target_namespace(lab: Arc<Lab>, objects: Vec<Value>) -> Result<Arc<Self>> {
        static CASES: AtomicUsize = AtomicUsize::new(0);
        let namespace = format!("case-{}", CASES.fetch_add(1, Ordering::Relaxed));
        lab.source.create_namespace(&namespace).await?;
        fleet::load(&lab.source, &namespace, objects).await?;
        let wire = Wire::start(&lab.source, &lab.target).await?;
        let kubeconfig = |plane: &Plane, port: u16| {
            let mut config = plane.config(port, ADMIN_TOKEN);
            config["clusters"][0]["cluster"] = json!({ "server": format!("http://127.0.0.1:{port}") });
            plane.write_kubeconfig(&namespace, &config)
        };
        let kubeconfigs =
            [kubeconfig(&lab.source, wire.ends[0].port)?, kubeconfig(&lab.target, wire.ends[1].port)?];
        *wire.audit().await = Some(Audit::new(&lab.source, &lab.target, &namespace));
        let (before, running, other_program, unfired) = Default::default();
        let case = Self { lab, namespace, wire, kubeconfigs, before, running, other_program, unfired };
        case.manage(Manner::default());
        case.remember().await?;
        Ok(Arc::new(case))
    }

    pub fn source(&self) -> &Plane {
        &self.lab.source
    }

    pub fn target(&self) -> &Plane {
        &self.lab.target
    }

    pub fn plane(&self, side: Side) -> &Plane {
        if side == Side::Source { self.source() } else { self.target() }
    }

    pub fn manage(&self, manner: Manner) {
        for controllers in &self.lab.controllers {
            controllers.manage(&self.namespace, manner);
        }
    }

    pub fn stop_controllers(&self) {
        for controllers in &self.lab.controllers {
            controllers.leave(&self.namespace);
        }
    }

    pub async fn patch_source(&self, id: &str, patch: Value) -> Result<Value> {
        self.source().patch(&self.namespace, id, patch).await
    }

    pub async fn on_source(&self, id: &str) -> Result<Value> {
        self.source().object(&self.namespace, id).await
    }

    pub async fn on_target(&self, id: &str) -> Result<Value> {
        self.target().object(&self.namespace, id).await
    }

    pub async fn is_paused(&self, side: Side, cluster: &str) -> Result<bool> {
        Ok(self.plane(side).object(&self.namespace, cluster).await?["spec"]["paused"] == true)
    }

    /// Deletes an object as `kubectl delete` and then taking off its finalizers would.
    pub async fn force_delete(&self, side: Side, id: &str) -> Result<()> {
        self.plane(side).patch(&self.namespace, id, json!({"metadata": {"finalizers": null}})).await?;
        self.plane(side).delete(&self.namespace, id).await.map(drop)
    }

    /// One side without the journal and the lock.
    pub async fn objects(&self, side: Side) -> Result<State> {
        Ok(self.plane(side).snapshot(&self.namespace).await?.filtered(|id| !id.contains("/capi-move")))
    }

    pub async fn states(&self) -> Result<[State; 2]> {
        Ok(tokio::try_join!(
            self.source().snapshot(&self.namespace),
            self.target().snapshot(&self.namespace)
        )?
        .into())
    }

    /// Takes both sides as they are now for what the end is compared with.
    pub async fn remember(&self) -> Result<()> {
        *self.before.lock().unwrap() = self.states().await?;
        Ok(())
    }

    pub fn before(&self) -> [State; 2] {
        self.before.lock().unwrap().clone()
    }

    /// Every case checks the promises after each write, until it gives a reason why they cannot hold.
    pub async fn stop_audit(&self, reason: &str) -> Result<()> {
        self.ensure_harmless().await.with_context(|| format!("before the audit stopped, since {reason}"))?;
        *self.wire.audit().await = None;
        Ok(())
    }

    /// For a restore: the source stands for a cluster that is gone, so it manages nothing.
    pub async fn count_source_as_lost(&self) {
        if let Some(audit) = &mut *self.wire.audit().await {
            audit.promises.source_is_lost = true;
        }
    }

    /// Tells the audit that these are meant to go on running on the source, with or without a copy.
    pub async fn expect_to_stay(&self, ids: &[&str]) {
        let staying = || ids.iter().map(|&id| id.into()).collect();
        if let Some(audit) = &mut *self.wire.audit().await {
            audit.promises.staying = staying();
        }
    }

    /// The flag for a move to another namespace, where the audit then looks for the copies.
    pub async fn to_namespace(&self, namespace: &str) -> String {
        if let Some(audit) = &mut *self.wire.audit().await {
            audit.expect_copies_in(namespace);
        }
        format!("--to-namespace {namespace}")
    }

    /// Decides the fate of every request. An error or a panic fails the test.
    pub fn hook<F>(self: &Arc<Self>, hook: impl Fn(Arc<Self>, Call) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Verdict>> + Send + 'static,
    {
        let case = Arc::downgrade(self);
        self.wire.set_hook(Some(Arc::new(move |call| match case.upgrade() {
            Some(case) => Box::pin(hook(case, call)),
            None => Box::pin(async { Ok(Verdict::Reset) }),
        })));
    }

    /// Runs `action` just before the first request that `matches` goes through. The next run
    /// fails if it sends no such request.
    #[track_caller]
    pub fn once<F>(
        self: &Arc<Self>,
        matches: impl Fn(&Call) -> bool + Send + Sync + 'static,
        action: impl Fn(Arc<Self>) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let earlier = self.unfired.lock().unwrap().replace(Location::caller());
        assert!(earlier.is_none(), "the hook set at {earlier:?} never fired");
        self.hook(move |case, call| {
            let fires = matches(&call) && case.unfired.lock().unwrap().take().is_some();
            let action = fires.then(|| action(case));
            async move {
                futures::future::OptionFuture::from(action).await.transpose()?;
                Ok(Verdict::Pass)
            }
        });
    }

    /// Runs a move that is killed at the first request that `matches`. That request still lands.
    pub async fn kill_at(
        self: &Arc<Self>,
        matches: impl Fn(&Call) -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        self.kill_with("", matches).await
    }

    pub async fn kill_with(
        self: &Arc<Self>,
        arguments: &str,
        matches: impl Fn(&Call) -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        self.once(matches, async |case| case.signal(Signal::KILL));
        let run = self.run(&format!("{arguments} --lock-term 1s")).await?;
        ensure!(run.code.is_none(), "it was not killed:\n{}", run.stderr);
        self.wire.set_hook(None);
        Ok(())
    }

    /// Runs a move that is killed at the first request that `matches`, which never lands.
    pub async fn kill_before(self: &Arc<Self>, matches: Moment) -> Result<()> {
        self.hook(move |case, call| async move {
            Ok(if matches(&call) {
                case.signal(Signal::KILL).map(|()| Verdict::Reset)?
            } else {
                Verdict::Pass
            })
        });
        let run = self.run("--lock-term 1s").await?;
        ensure!(run.code.is_none(), "it was not killed:\n{}", run.stderr);
        self.wire.set_hook(None);
        Ok(())
    }

    /// For a sweep, whose last run has too few writes and ends by itself. That write still lands.
    pub fn kill_at_write(self: &Arc<Self>, write: usize) {
        let fatal = self.wire.writes() + write;
        self.hook(move |case, call| async move {
            if call.write == Some(fatal) {
                case.signal(Signal::KILL)?;
            }
            Ok(Verdict::Pass)
        });
    }

    /// The run that was started last.
    pub fn pid(&self) -> Result<Pid> {
        self.running.lock().unwrap().context("nothing is running")
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid()?, signal)?)
    }

    /// Has the next run, and no later one, made by another build.
    pub fn run_next_with(&self, program: PathBuf) {
        *self.other_program.lock().unwrap() = Some(program);
    }

    /// The program with only the namespace given, if its command takes one, and nothing from this machine's environment.
    pub fn bare_command(&self, arguments: &str) -> Result<Command> {
        if ["backups list", "schema", "completions"].iter().any(|command| arguments.starts_with(command)) {
            return self.unscoped_command(arguments);
        }
        self.unscoped_command(&format!("-n {} {arguments}", self.namespace))
    }

    pub fn unscoped_command(&self, arguments: &str) -> Result<Command> {
        let mut command = Command::new(self.other_program.lock().unwrap().take().map_or_else(program, Ok)?);
        command.env_clear().env("HOME", self.source().folder.path()).env("PATH", "/usr/bin:/bin");
        command.args(arguments.split_whitespace());
        Ok(command)
    }

    /// Runs a line as an operator's shell would, with no kubeconfig in reach but those that it names.
    pub async fn paste(&self, line: &str) -> Result<Run> {
        let mut shell = Command::new("sh");
        shell.env_clear().env("HOME", self.source().folder.path()).env("PATH", std::env::var("PATH")?);
        shell.arg("-c").arg(line);
        self.execute(shell).await
    }

    pub async fn run(&self, arguments: &str) -> Result<Run> {
        let [from, to] = &self.kubeconfigs;
        self.execute(self.bare_command(&format!(
            "--from {} --to {} {arguments}",
            from.display(),
            to.display()
        ))?)
        .await
    }

    pub async fn execute(&self, mut command: Command) -> Result<Run> {
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        *self.running.lock().unwrap() = child.id().and_then(|id| Pid::from_raw(id as i32));
        let output =
            tokio::time::timeout(std::time::Duration::from_secs(300), child.wait_with_output()).await??;
        let run = Run {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
        };
        if run.code.is_none() {
            until("the killed run's requests have landed", || async { self.wire.is_idle() }).await?;
        }
        if let Some(place) = self.unfired.lock().unwrap().take() {
            bail!("the hook set at {place} never fired:\n{}", run.stderr);
        }
        self.ensure_harmless().await.with_context(|| run.stderr.clone())?;
        Ok(run)
    }

    /// Both sides hold exactly these objects, no fence stands, no promise broke, and no deletion logic ran.
    pub async fn ensure_holds(&self, source: &State, target: &State) -> Result<()> {
        let [left, arrived] = self.states().await?;
        left.ensure_same(source).context("on the source")?;
        arrived.ensure_same(target).context("on the target")?;
        ensure!(left.uids() == source.uids(), "an object on the source was made anew");
        self.ensure_no_fence(&self.namespace).await?;
        self.ensure_harmless().await
    }

    pub async fn ensure_no_fence(&self, namespace: &str) -> Result<()> {
        for side in [Side::Source, Side::Target] {
            for id in fence_of(namespace) {
                ensure!(self.plane(side).get("", &id).await?.is_none(), "{id} is left on the {side:?}");
            }
        }
        Ok(())
    }

    /// Each run ends with this.
    pub async fn ensure_harmless(&self) -> Result<()> {
        let failures = self.wire.failures().await;
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        let destroyed =
            self.lab.controllers.each_ref().map(|controllers| controllers.destroyed(&self.namespace));
        ensure!(destroyed.iter().all(Vec::is_empty), "deletion logic ran: {destroyed:?}");
        Ok(())
    }

    pub async fn ensure_moved(&self) -> Result<()> {
        self.ensure_moved_except(&[]).await
    }

    pub async fn ensure_moved_except(&self, staying: &[&str]) -> Result<()> {
        let [source, mut target] = self.before();
        target.0.extend(source.filtered(|id| !staying.contains(&id)).0);
        self.ensure_holds(&source.filtered(|id| staying.contains(&id)), &target).await
    }

    pub async fn ensure_as_before(&self) -> Result<()> {
        let [source, target] = self.before();
        self.ensure_holds(&source, &target).await
    }

    /// That Cluster is on the target, the others are on the source, and what they share is on both.
    pub async fn ensure_only_moved(&self, cluster: &str) -> Result<()> {
        let [all, _] = self.before();
        let others: Vec<_> = all
            .ids()
            .into_iter()
            .filter_map(|id| id.strip_prefix("Cluster/"))
            .filter(|&name| name != cluster)
            .collect();
        let arrived = all.filtered(|id| others.iter().all(|other| !id.contains(other)));
        self.ensure_holds(&all.filtered(|id| !id.contains(cluster)), &arrived).await
    }

    /// A path that no other case uses.
    pub fn path(&self, name: &str) -> String {
        self.source().file(&format!("{}-{name}", self.namespace)).display().to_string()
    }

    /// The place on the wire of the first such call.
    pub fn first(&self, side: Side, method: &str, part: &str) -> Result<usize> {
        let place = self.wire.calls().iter().position(|call| call.is(side, method, part));
        place.with_context(|| format!("no {method} of {part} on {side:?}"))
    }

    /// What was sent to create an object on the target.
    pub fn created(&self, id: &str) -> Result<Value> {
        let is_it = |call: &Call| call.is(Side::Target, "POST", "") && capi_move_e2e::id(&call.body) == id;
        Ok(self.wire.calls().into_iter().find(is_it).with_context(|| format!("{id} was never created"))?.body)
    }

    /// Those objects are on both sides, and all else has moved.
    pub async fn ensure_moved_and_kept(&self, kept: &[&str]) -> Result<()> {
        let [all, _] = self.before();
        self.ensure_holds(&all.filtered(|id| kept.contains(&id)), &all).await
    }

    /// Runs a command with only one side given.
    pub async fn run_alone(&self, command: &str, side: Side) -> Result<Run> {
        let flag = if side == Side::Source { "--from" } else { "--to" };
        self.execute(
            self.bare_command(&format!("{command} {flag} {}", self.kubeconfigs[side as usize].display()))?,
        )
        .await
    }

    pub async fn ensure_untouched(&self) -> Result<()> {
        ensure!(
            self.wire.writes() == 0,
            "it wrote: {:?}",
            self.wire.calls().iter().find(|call| call.write.is_some())
        );
        self.ensure_as_before().await
    }
}
