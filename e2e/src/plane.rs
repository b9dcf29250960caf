//! One real control plane: etcd, kube-apiserver, and the controllers that a move can meet.

use std::fs::{self, File};
use std::net::TcpListener;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::try_join_all;
use http::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::certificates::Authority;
use crate::client::{ADMIN_TOKEN, Client};
use crate::measure::cpu_time;
use crate::until;

/// Logs in as `client`, one of the few users whose requests the server's metrics count apart.
pub const COUNTED_TOKEN: &str = "lab-counted-token";

pub struct Plane {
    // Before `folder`, so that they end before their files go.
    api_server: Mutex<Option<Process>>,
    others: Mutex<Vec<Process>>,
    client: Client,
    pub authority: Authority,
    etcd: String,
    pub folder: TempDir,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Deref for Plane {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// Below the range for outgoing connections, so that none takes it while a server is down.
pub fn free_port() -> u16 {
    static TRIED: AtomicU16 = AtomicU16::new(0);
    let start = (std::process::id() % 100) as u16 * 100;
    loop {
        let port = 20000 + (start + TRIED.fetch_add(1, Ordering::Relaxed) % 10000) % 10000;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

impl Plane {
    /// Starts a plane with these CRDs. The garbage collector starts last, as it is slow to
    /// notice a new kind.
    pub async fn start(crds: Vec<Value>) -> Result<Self> {
        let (authority, folder) = (Authority::new()?, TempDir::with_prefix("capi-move-lab-")?);
        let serving = authority.issue()?;
        let tokens =
            format!("{ADMIN_TOKEN},admin,1,system:masters\n{COUNTED_TOKEN},client,2,system:masters\n");
        for (name, content) in [
            ("ca.crt", authority.pem()),
            ("tls.crt", serving.certificate),
            ("tls.key", serving.key),
            ("tokens", tokens),
        ] {
            fs::write(folder.path().join(name), content)?;
        }
        let plane = Self {
            api_server: Mutex::default(),
            others: Mutex::default(),
            client: Client::new(free_port(), authority.client_config()?),
            authority,
            etcd: format!("http://127.0.0.1:{}", free_port()),
            folder,
        };
        plane.start_etcd()?;
        plane.start_api_server().await?;
        try_join_all(crds.into_iter().map(|crd| plane.install(crd))).await?;
        plane.write_kubeconfig("kubeconfig", &plane.config(plane.port, ADMIN_TOKEN))?;
        plane.start_controllers().await?;
        Ok(plane)
    }

    fn start_etcd(&self) -> Result<()> {
        let (etcd, peer) = (&self.etcd, format!("http://127.0.0.1:{}", free_port()));
        let flags = format!(
            "--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer} \
             --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        );
        self.others.lock().unwrap().push(self.spawn("etcd", "etcd", &flags)?);
        Ok(())
    }

    async fn start_controllers(&self) -> Result<()> {
        let flags = "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false --kube-api-qps=200 --kube-api-burst=400 \
                     --controllers=garbagecollector,namespace,endpointslice,endpointslicemirroring";
        let name = "kube-controller-manager";
        self.others.lock().unwrap().push(self.spawn(name, name, flags)?);
        self.await_garbage_collector().await
    }

    /// Restarts every server, with the objects that the plane had at the first call.
    pub async fn rewind(&self) -> Result<()> {
        self.kill_api_server();
        self.others.lock().unwrap().clear();
        let (live, saved) = (self.file("etcd"), self.file("etcd.saved"));
        if saved.exists() {
            fs::remove_dir_all(&live)?
        } else {
            fs::rename(&live, &saved)?
        }
        ensure!(
            Command::new("cp").arg("-R").args([saved, live]).status()?.success(),
            "cannot copy etcd's files"
        );
        self.start_etcd()?;
        self.start_api_server().await?;
        self.start_controllers().await
    }

    pub async fn start_api_server(&self) -> Result<()> {
        self.serve(&self.client, "kube-apiserver", &self.api_server).await
    }

    /// Another API server on the same etcd, as a control plane of several nodes has.
    pub async fn add_api_server(&self) -> Result<Client> {
        let (client, process) = (self.client.on_port(free_port()), Mutex::default());
        self.serve(&client, "second-kube-apiserver", &process).await?;
        self.others.lock().unwrap().extend(process.into_inner().unwrap());
        Ok(client)
    }

    /// Services get loopback addresses, so that no call to a webhook can leave the machine. Mutating policies are
    /// on, as they are by default from Kubernetes 1.36.
    async fn serve(&self, client: &Client, log: &str, process: &Mutex<Option<Process>>) -> Result<()> {
        let flags = format!(
            "--etcd-servers={} --secure-port={} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --endpoint-reconciler-type=none --service-cluster-ip-range=127.88.0.0/16 --tls-cert-file=tls.crt \
             --tls-private-key-file=tls.key --client-ca-file=ca.crt --token-auth-file=tokens --authorization-mode=RBAC \
             --service-account-issuer=https://lab.test --service-account-key-file=tls.crt \
             --service-account-signing-key-file=tls.key --disable-admission-plugins=ServiceAccount \
             --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true",
            self.etcd, client.port
        );
        *process.lock().unwrap() = Some(self.spawn("kube-apiserver", log, &flags)?);
        let has_exited =
            || process.lock().unwrap().as_mut().is_some_and(|p| !matches!(p.0.try_wait(), Ok(None)));
        let is_ready =
            || async { matches!(client.raw(Method::GET, "/readyz", "", &Value::Null).await, Ok((200, _))) };
        until("the API server is ready", || async { has_exited() || is_ready().await }).await?;
        ensure!(
            !has_exited(),
            "kube-apiserver exited:\n{}",
            fs::read_to_string(self.file(&format!("{log}.log")))?
        );
        Ok(())
    }

    pub fn kill_api_server(&self) {
        self.api_server.lock().unwrap().take();
    }

    /// What the API server, etcd and the controller manager have used so far, in that order.
    pub fn cpu_times(&self) -> Vec<Duration> {
        let (api_server, others) = (self.api_server.lock().unwrap(), self.others.lock().unwrap());
        api_server
            .iter()
            .chain(others.iter())
            .map(|process| cpu_time(process.0.id()).unwrap_or_default())
            .collect()
    }

    /// For a plane that something still holds on to when the program ends.
    pub fn stop(&self) {
        self.kill_api_server();
        self.others.lock().unwrap().clear();
        let _ = fs::remove_dir_all(self.folder.path());
    }

    /// Returns once an object with a wrong owner UID has been collected.
    pub async fn await_garbage_collector(&self) -> Result<()> {
        let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "nobody", "uid": "none"});
        let orphan =
            json!({"kind": "ConfigMap", "metadata": {"generateName": "orphan-", "ownerReferences": [owner]}});
        let orphan = crate::id(&self.create("kube-system", orphan).await?);
        until("the garbage collector runs", || async {
            matches!(self.get("kube-system", &orphan).await, Ok(None))
        })
        .await
    }

    fn spawn(&self, name: &str, log: &str, flags: &str) -> Result<Process> {
        let program = std::env::var_os("KUBEBUILDER_ASSETS").map(|folder| Path::new(&folder).join(name));
        let program = program.and_then(|path| path.canonicalize().ok()).unwrap_or_else(|| name.into());
        let log = File::create(self.file(&format!("{log}.log")))?;
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).current_dir(self.folder.path());
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        Ok(Process(child.with_context(|| format!("cannot start {name}; scripts/test.sh fetches it"))?))
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A kubeconfig for this plane, or for a relay to it on `port`.
    pub fn config(&self, port: u16, token: &str) -> Value {
        let authority = BASE64_STANDARD.encode(self.authority.pem());
        let cluster =
            json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority-data": authority});
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        })
    }

    pub fn write_kubeconfig(&self, name: &str, config: &Value) -> Result<PathBuf> {
        fs::write(self.file(name), serde_saphyr::to_string(config)?)?;
        Ok(self.file(name))
    }
}
