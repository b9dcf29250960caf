//! A repository on a real S3 server, SeaweedFS. The test runs itself again in a network namespace that has only
//! loopback, so no client can reach a cloud or a metadata address, whatever its settings.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::{fleet, items, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::case::Case;
use crate::lab::Lab;
use crate::repositories::{KEY, recipient};
use crate::run::Run;

crate::tests![a_bucket_is_written_followed_pruned_and_restored];

const NAME: &str = "buckets::a_bucket_is_written_followed_pruned_and_restored";
const ISOLATED: &str = "CAPI_MOVE_TEST_IS_ISOLATED";
const ISOLATE: [&str; 6] =
    ["--net", "--map-root-user", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"];
/// Free in a namespace of its own, like the server's other ports. It also takes the one that is 10,000 higher.
const PORT: u16 = 8333;
const REPOSITORY: &str = "s3://backups/fleet";
const SECRET_KEY: &str = "secret-key-of-the-lab";

/// Why this test cannot run here.
pub fn unavailable() -> Option<&'static str> {
    let works =
        |command: &mut std::process::Command| command.output().is_ok_and(|output| output.status.success());
    let has_weed = works(std::process::Command::new("weed").arg("version"));
    let can_isolate = works(std::process::Command::new("unshare").args(ISOLATE).arg("true"));
    (!has_weed || !can_isolate)
        .then_some("it needs SeaweedFS's `weed`, `ip`, and the right to `unshare --net`")
}

struct Server {
    process: Child,
    folder: TempDir,
}

impl Server {
    fn start() -> Result<Self> {
        let folder = TempDir::with_prefix("capi-move-s3-")?;
        let user = json!({"name": "lab", "actions": ["Admin"], "credentials": [{"accessKey": "lab", "secretKey": SECRET_KEY}]});
        fs::write(folder.path().join("s3.json"), json!({ "identities": [user] }).to_string())?;
        fs::create_dir(folder.path().join("data"))?;
        let flags = format!(
            "server -ip=127.0.0.1 -dir=data -master.volumeSizeLimitMB=64 -master.electionTimeout=1s -master.telemetry=false \
             -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3 -s3.port={PORT} -s3.config=s3.json -s3.localSocket=s3.sock -s3.port.iceberg=0"
        );
        let log = File::create(folder.path().join("log"))?;
        let mut command = Command::new("weed");
        command
            .args(flags.split_whitespace())
            .current_dir(folder.path())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        Ok(Self {
            process: command.kill_on_drop(true).spawn().context("cannot start weed, of SeaweedFS")?,
            folder,
        })
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(
            self.process.id().and_then(|id| Pid::from_raw(id as i32)).context("it has ended")?,
            signal,
        )?)
    }

    fn command(&self, case: &Case, arguments: &str) -> Result<Command> {
        let mut command = case.bare_command(&format!("{arguments} --repo {REPOSITORY}"))?;
        command.env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{PORT}")).env("AWS_ALLOW_HTTP", "true");
        command
            .env("AWS_ACCESS_KEY_ID", "lab")
            .env("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
            .env("AWS_TIMEOUT", "8s");
        Ok(command)
    }

    async fn run(&self, case: &Case, arguments: &str) -> Result<Run> {
        case.execute(self.command(case, arguments)?).await
    }

    fn volumes(&self) -> Result<Vec<PathBuf>> {
        let files = fs::read_dir(self.folder.path().join("data"))?.map(|file| Ok(file?.path()));
        Ok(files
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .filter(|path| path.extension().is_some_and(|ending| ending == "dat"))
            .collect())
    }
}

async fn a_bucket_is_written_followed_pruned_and_restored() -> Result<()> {
    if std::env::var_os(ISOLATED).is_none() {
        let mut again = Command::new("unshare");
        again
            .args(ISOLATE)
            .arg(std::env::current_exe()?)
            .args(["--exact", NAME])
            .env(ISOLATED, "1")
            .env("CI", "true");
        let output = again.kill_on_drop(true).output().await?;
        let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success() && said.contains("1 passed"), "{said}");
        return Ok(());
    }
    let routes = fs::read_to_string("/proc/self/net/route")?;
    ensure!(routes.lines().count() <= 1, "there is a route out:\n{routes}");

    let server = Server::start()?;
    let case =
        Case::on(Lab::private(Vec::new()).await?, [fleet::shared()?, fleet::cluster("alpha")?].concat())
            .await?;
    let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
    let backup = format!("backup --from {from} --no-pause");
    server.run(&case, &backup).await?.exits(1).says("a bucket gets it encrypted");
    let backup = format!("{backup} --recipient {} --keep-last 2", recipient()?);
    // It makes the bucket at the first write.
    until("the server takes a backup", || async {
        server.run(&case, &backup).await.unwrap().code == Some(0)
    })
    .await?;

    let mut wrong = server.command(&case, "backups list -v 5")?;
    wrong.env("AWS_SECRET_ACCESS_KEY", "another-secret-key");
    assert!(!case.execute(wrong).await?.exits(1).says("403").mentions("another-secret-key"));

    let follower = Follower::start(server.command(&case, &format!("{backup} --follow"))?, case.path("log"))?;
    follower.until_current().await?;
    server.signal(Signal::STOP)?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "during the outage"}})).await?;
    follower.until_unhealthy("behind. cannot write").await?;
    server.signal(Signal::CONT)?;
    // A second writer, which prunes too.
    for _ in 0..2 {
        server.run(&case, &backup).await?.exits(0);
    }
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "the last"}})).await?;
    follower.until_current().await?;
    follower.stop().await?;

    let listed = server.run(&case, "backups list -o json").await?.exits(0).json();
    assert_eq!(
        Vec::from_iter(items(&listed["generations"]).iter().map(|row| &row["state"])),
        ["good", "good"]
    );
    let stored: Vec<u8> = server.volumes()?.iter().flat_map(|volume| fs::read(volume).unwrap()).collect();
    let stored = String::from_utf8_lossy(&stored);
    assert!(stored.contains("age-encryption.org") && !stored.contains("alpha-ca"));

    case.remember().await?;
    case.count_source_as_lost().await;
    server.run(&case, &format!("restore --to {to} --identity {KEY}")).await?.exits(0);
    case.states().await?[1].ensure_same(&case.before()[0])
}
