//! An etcd and an API server on loopback for `drill --local`, which are gone once this is dropped.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, iter};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::try_join_all;
use http::Method;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::api::{Api, Fault, Request, UnknownFields};
use crate::kubeconfig::{self, Endpoint};
use crate::model::managers::OUR_MANAGER;
use crate::model::{Kind, Object, capi};

const PROGRAMS: [&str; 2] = ["etcd", "kube-apiserver"];
const START: Duration = Duration::from_mins(2);
const POLL: Duration = Duration::from_millis(200);
/// Runs a program beside a watcher of our pipe. However we end, even by SIGKILL, the pipe closes, and the
/// watcher removes the folder and ends its own process group.
const TETHER: &str =
    r#"exec 3<&0; (read -r _ <&3; rm -rf -- "$0"; kill -KILL 0) & exec "$@" 3<&- </dev/null"#;

pub struct Throwaway {
    processes: Vec<Child>,
    folder: TempDir,
    kubeconfig: String,
}

impl Drop for Throwaway {
    fn drop(&mut self) {
        for process in self.processes.iter_mut().rev() {
            let _ = process.kill();
        }
        for process in &mut self.processes {
            let _ = process.wait();
        }
    }
}

fn find(name: &str) -> Result<PathBuf> {
    let assets = env::var_os("KUBEBUILDER_ASSETS").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let found = assets
        .into_iter()
        .chain(env::split_paths(&path))
        .map(|folder| folder.join(name))
        .find(|file| file.is_file());
    Ok(std::path::absolute(found.with_context(|| {
        format!(
            "--local needs {name}, which is neither on the PATH nor in KUBEBUILDER_ASSETS: `setup-envtest use -p path` \
             or conda-forge's kubernetes-server and etcd have it"
        )
    })?)?)
}

impl Throwaway {
    pub fn start() -> Result<Self> {
        let [etcd, api_server] = PROGRAMS.map(find);
        let (etcd, api_server) = (etcd?, api_server?);
        let listeners =
            iter::repeat_with(|| TcpListener::bind("127.0.0.1:0")).take(3).collect::<Result<Vec<_>, _>>()?;
        let [client, peer, port] =
            [0, 1, 2].map(|index| listeners[index].local_addr().map(|address| address.port()));
        let (client, peer, port) =
            (format!("https://127.0.0.1:{}", client?), format!("https://127.0.0.1:{}", peer?), port?);
        drop(listeners);

        let folder = tempfile::Builder::new()
            .prefix("capi-move-drill-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let kubeconfig = credentials(folder.path(), port)?;
        let mut throwaway = Self { processes: Vec::new(), folder, kubeconfig };
        // Both ask for the certificate, so that no other user of this machine can read the objects.
        let flags = format!(
            "--data-dir=etcd --listen-client-urls={client} --advertise-client-urls={client} --listen-peer-urls={peer} \
             --initial-advertise-peer-urls={peer} --initial-cluster=default={peer} --cert-file=tls.crt --key-file=tls.key \
             --trusted-ca-file=ca.crt --client-cert-auth --peer-cert-file=tls.crt --peer-key-file=tls.key \
             --peer-trusted-ca-file=ca.crt --peer-client-cert-auth --unsafe-no-fsync"
        );
        throwaway.spawn(&etcd, &flags)?;
        let flags = format!(
            "--etcd-servers={client} --etcd-cafile=ca.crt --etcd-certfile=tls.crt --etcd-keyfile=tls.key \
             --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} --endpoint-reconciler-type=none \
             --service-cluster-ip-range=127.88.0.0/16 --tls-cert-file=tls.crt --tls-private-key-file=tls.key \
             --client-ca-file=ca.crt --anonymous-auth=false --authorization-mode=RBAC \
             --service-account-issuer=https://drill.invalid --service-account-key-file=tls.crt \
             --service-account-signing-key-file=tls.key"
        );
        throwaway.spawn(&api_server, &flags)?;
        Ok(throwaway)
    }

    fn log(&self, index: usize) -> PathBuf {
        self.folder.path().join(format!("{index}.log"))
    }

    /// With none of our environment: etcd takes settings from it, such as the address of a real cluster.
    fn spawn(&mut self, program: &Path, flags: &str) -> Result<()> {
        let (folder, log) = (self.folder.path(), File::create(self.log(self.processes.len()))?);
        let mut command = Command::new("/bin/sh");
        command.args(["-c", TETHER]).arg(folder).arg(program).args(flags.split_whitespace());
        command.env_clear().env("PATH", "/usr/bin:/bin").current_dir(folder).process_group(0);
        let child = command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log).spawn();
        self.processes.push(child.with_context(|| format!("cannot start {}", program.display()))?);
        Ok(())
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        kubeconfig::self_contained(self.kubeconfig.as_bytes())
    }

    pub async fn await_ready(&mut self, api: &Api) -> Result<()> {
        let started = Instant::now();
        let system =
            Request::object(Method::GET, &Kind::namespace(), &Kind::namespace().key("", "kube-system"));
        while api.send_once::<IgnoredAny>(&system).await.is_err() {
            for (index, name) in PROGRAMS.iter().enumerate() {
                if let Some(status) = self.processes[index].try_wait()? {
                    let log = fs::read_to_string(self.log(index)).unwrap_or_default();
                    bail!(
                        "{name} ended with {status}: {}",
                        log.lines().next_back().unwrap_or_default().escape_debug()
                    );
                }
            }
            ensure!(
                started.elapsed() < START,
                "the local API server was not ready after {} s",
                START.as_secs()
            );
            sleep(POLL).await;
        }
        Ok(())
    }
}

/// Writes one certificate for every purpose, and returns a kubeconfig that logs in with it.
fn credentials(folder: &Path, port: u16) -> Result<String> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let (mut own, key) = (CertificateParams::new(["127.0.0.1".into()])?, KeyPair::generate()?);
    own.distinguished_name.push(DnType::CommonName, "drill");
    own.distinguished_name.push(DnType::OrganizationName, "system:masters");
    let files = [
        ("ca.crt", authority.pem()),
        ("tls.crt", own.signed_by(&key, &authority)?.pem()),
        ("tls.key", key.serialize_pem()),
    ];
    files.iter().try_for_each(|(name, pem)| fs::write(folder.join(name), pem))?;
    let [authority, certificate, key] = files.map(|(_, pem)| BASE64_STANDARD.encode(pem));
    let cluster =
        json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority-data": authority});
    let config = json!({
        "current-context": "drill",
        "clusters": [{"name": "drill", "cluster": cluster}],
        "users": [{"name": "drill", "user": {"client-certificate-data": certificate, "client-key-data": key}}],
        "contexts": [{"name": "drill", "context": {"cluster": "drill", "user": "drill"}}],
    });
    Ok(config.to_string())
}

/// With no controller to finish its deletion, a namespace that a drill made and removed would be in the next one's way.
pub async fn furnish(api: &Api, crds: Vec<Value>, namespaces: impl Iterator<Item = &str>) -> Result<()> {
    let create = async |object: Object| match api.create(&object, OUR_MANAGER, UnknownFields::Drop).await {
        Err(error) if error.fault == Fault::AlreadyExists => Ok(object),
        created => created,
    };
    let namespaces =
        namespaces.map(|name| Object::new(&Kind::namespace(), json!({"metadata": {"name": name}})));
    try_join_all(namespaces.map(create)).await?;
    let install = async |mut crd: Value| {
        // A backup is input like any other, and must not have an API server call an address.
        crd.get_mut("spec").and_then(Value::as_object_mut).and_then(|spec| spec.remove("conversion"));
        let (mut crd, started) =
            (create(Object::new(&Kind::built_in::<CustomResourceDefinition>(), crd)).await?, Instant::now());
        while !capi::condition_is(&crd, "Established", "True") {
            ensure!(started.elapsed() < START, "the local API server does not accept {}", crd.key);
            sleep(POLL).await;
            crd = api.refresh(&crd).await?.unwrap_or(crd);
        }
        Ok(())
    };
    try_join_all(crds.into_iter().map(install)).await.map(drop)
}
