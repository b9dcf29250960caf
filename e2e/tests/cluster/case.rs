//! One namespace on the lab, the wire to it, and runs of the program.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use capi_move_e2e::audit::Audit;
use capi_move_e2e::client::ADMIN_TOKEN;
use capi_move_e2e::plane::Plane;
use capi_move_e2e::stand_in::Manner;
use capi_move_e2e::state::State;
use capi_move_e2e::wire::{Call, Side, Verdict, Wire};
use capi_move_e2e::{fleet, items, program, text, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::lab::Lab;

pub struct Case {
    pub lab: Arc<Lab>,
    pub namespace: String,
    pub wire: Wire,
    /// Through the wire, to the source and to the target.
    pub kubeconfigs: [PathBuf; 2],
    before: Mutex<[State; 2]>,
    running: Mutex<Option<Pid>>,
}

pub struct Run {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stderr, self.stdout);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.mentions(words), "expected {words:?} in\n{}{}", self.stderr, self.stdout);
        self
    }

    pub fn mentions(&self, words: &str) -> bool {
        self.stderr.contains(words) || self.stdout.contains(words)
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The names of the checks that refused, from `-o json`.
    pub fn errors(&self) -> Vec<String> {
        let report = self.json();
        let errors = items(&report["findings"]).iter().filter(|finding| finding["severity"] == "error");
        errors
            .inspect(|finding| assert_ne!(finding["remedy"], ""))
            .map(|finding| text(&finding["check"]).into())
            .collect()
    }
}

/// The last create of the small cluster.
pub fn is_copying(call: &Call) -> bool {
    call.is(Side::Target, "POST", "/labmachines")
}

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
        let case =
            Self { lab, namespace, wire, kubeconfigs, before: Mutex::default(), running: Mutex::default() };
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

    pub fn manage(&self, manner: Manner) {
        self.lab.controllers.iter().for_each(|controllers| controllers.manage(&self.namespace, manner));
    }

    pub fn stop_controllers(&self) {
        self.lab.controllers.iter().for_each(|controllers| controllers.leave(&self.namespace));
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

    /// Checks the promises after every write from now on.
    pub async fn audit(&self) -> Result<()> {
        let [source, target] = self.before();
        self.wire.set_audit(Some(Audit::new(self.source(), &self.namespace, source, target)?)).await;
        Ok(())
    }

    /// Decides the fate of every request.
    pub fn hook<F>(self: &Arc<Self>, hook: impl Fn(Arc<Self>, Call) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Verdict>> + Send + 'static,
    {
        let case = Arc::downgrade(self);
        self.wire.set_hook(Some(Arc::new(move |call| {
            let verdict = case.upgrade().map(|case| hook(case, call));
            Box::pin(async move {
                match verdict {
                    Some(verdict) => verdict.await.unwrap(),
                    None => Verdict::Reset,
                }
            })
        })));
    }

    /// Runs `action` just before the first request that `matches` goes through.
    pub fn once<F>(
        self: &Arc<Self>,
        matches: impl Fn(&Call) -> bool + Send + Sync + 'static,
        action: impl Fn(Arc<Self>) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let fired = AtomicBool::new(false);
        self.hook(move |case, call| {
            let action = (matches(&call) && !fired.swap(true, Ordering::SeqCst)).then(|| action(case));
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
    ) -> Result<Run> {
        self.kill_with("", matches).await
    }

    pub async fn kill_with(
        self: &Arc<Self>,
        arguments: &str,
        matches: impl Fn(&Call) -> bool + Send + Sync + 'static,
    ) -> Result<Run> {
        self.once(matches, async |case| case.signal(Signal::KILL));
        let run = self.run(&format!("{arguments} --lock-term 1s")).await?;
        until("the wire is idle", || async { self.wire.is_idle() }).await?;
        self.wire.set_hook(None);
        Ok(run)
    }

    /// The run that was started last.
    pub fn pid(&self) -> Result<Pid> {
        self.running.lock().unwrap().context("nothing is running")
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid()?, signal)?)
    }

    /// The program with only the namespace given, and nothing from this machine's environment.
    pub fn bare_command(&self, arguments: &str) -> Result<Command> {
        let mut command = Command::new(program()?);
        command.env_clear().env("HOME", self.source().folder.path()).env("PATH", "/usr/bin:/bin");
        command.args(["-n", &self.namespace]).args(arguments.split_whitespace());
        Ok(command)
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
        Ok(Run {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
        })
    }

    /// Both sides hold exactly these objects, no promise broke, and no deletion logic ran.
    pub async fn ensure_holds(&self, source: &State, target: &State) -> Result<()> {
        let [left, arrived] = self.states().await?;
        left.ensure_same(source).context("on the source")?;
        arrived.ensure_same(target).context("on the target")?;
        ensure!(left.uids() == source.uids(), "an object on the source was made anew");
        self.ensure_harmless().await
    }

    pub async fn ensure_harmless(&self) -> Result<()> {
        let breaches = self.wire.breaches().await;
        ensure!(breaches.is_empty(), "{}", breaches.join("\n"));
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
