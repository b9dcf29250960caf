//! A repository on a real S3 server: MinIO, over TLS and with Object Lock. Each test runs itself again in a network
//! namespace that has only loopback, so no client can reach a cloud or a metadata address, whatever its settings.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::minio::{ADDRESS, Minio, SECRET_KEY, UNSIGNED, ensure_no_route_out};
use capi_move_e2e::server::Server;
use capi_move_e2e::{fleet, items, program};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;

use crate::case::Case;
use crate::lab::Lab;
use crate::repositories::{KEY, recipient};
use crate::restores::NO_NODES;
use crate::run::Run;

crate::tests![
    a_locked_bucket_is_written_followed_pruned_and_restored,
    a_stores_faults_are_outlasted_and_never_quoted
];

const ISOLATED: &str = "CAPI_MOVE_TEST_IS_ISOLATED";
const ISOLATE: [&str; 6] =
    ["--net", "--map-root-user", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"];
const REPOSITORY: &str = "s3://backups/fleet";
const RETENTION: &str = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
    <Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>";

/// Why these tests cannot run here.
pub fn unavailable() -> Option<&'static str> {
    let works = |program: &str, arguments: &[&str]| {
        std::process::Command::new(program)
            .args(arguments)
            .output()
            .is_ok_and(|output| output.status.success())
    };
    let has_all = works("minio", &["--version"])
        && works("curl", &["--version"])
        && works("unshare", &[&ISOLATE[..], &["true"]].concat());
    (!has_all).then_some("it needs `minio`, `curl`, `ip`, and the right to `unshare --net`")
}

/// Returns whether this is the isolated run. Otherwise that has passed.
async fn is_isolated(test: &str) -> Result<bool> {
    if std::env::var_os(ISOLATED).is_some() {
        ensure_no_route_out()?;
        return Ok(true);
    }
    let mut again = Command::new("unshare");
    again.args(ISOLATE).arg(std::env::current_exe()?).args(["--exact", &format!("buckets::{test}")]);
    let output = again.env(ISOLATED, "1").env("CI", "true").kill_on_drop(true).output().await?;
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() && said.contains("1 passed"), "{said}");
    Ok(false)
}

/// What these tests do with the server.
trait Bucket {
    async fn keys_without_delete(&self) -> Result<[(&'static str, String); 3]>;
    fn signal(&self, signal: Signal) -> Result<()>;
    fn command(&self, case: &Case, arguments: &str) -> Result<Command>;
    async fn run(&self, case: &Case, arguments: &str) -> Result<Run>;
}

impl Bucket for Minio {
    /// For a user who may not delete, as under a policy that guards the bucket.
    async fn keys_without_delete(&self) -> Result<[(&'static str, String); 3]> {
        let allowed = json!({"Effect": "Allow", "Action": ["s3:GetObject", "s3:PutObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]});
        let policy = format!("Policy={}", json!({"Version": "2012-10-17", "Statement": [allowed]}));
        let reply = self
            .curl("sts", "", &["-d", "Action=AssumeRole&Version=2011-06-15", "--data-urlencode", &policy])
            .await?;
        let reply = roxmltree::Document::parse(&reply)?;
        let field = |name: &str| {
            reply
                .descendants()
                .find(|node| node.has_tag_name(name))
                .and_then(|node| node.text())
                .unwrap()
                .into()
        };
        Ok([
            ("AWS_ACCESS_KEY_ID", field("AccessKeyId")),
            ("AWS_SECRET_ACCESS_KEY", field("SecretAccessKey")),
            ("AWS_SESSION_TOKEN", field("SessionToken")),
        ])
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(
            self.process.id().and_then(|id| Pid::from_raw(id as i32)).context("it has ended")?,
            signal,
        )?)
    }

    fn command(&self, case: &Case, arguments: &str) -> Result<Command> {
        let mut command = case.bare_command(&format!("{arguments} --repo {REPOSITORY}"))?;
        self.admit(&mut command);
        Ok(command)
    }

    async fn run(&self, case: &Case, arguments: &str) -> Result<Run> {
        case.execute(self.command(case, arguments)?).await
    }
}

async fn a_locked_bucket_is_written_followed_pruned_and_restored() -> Result<()> {
    if !is_isolated("a_locked_bucket_is_written_followed_pruned_and_restored").await? {
        return Ok(());
    }
    let (server, lab) =
        tokio::try_join!(Minio::start(TempDir::with_prefix("capi-move-s3-")?), Lab::private(Vec::new()))?;
    server
        .curl("s3", "backups", &["-X", "PUT", "-H", UNSIGNED, "-H", "x-amz-bucket-object-lock-enabled: true"])
        .await?;
    server.curl("s3", "backups?object-lock=", &["-X", "PUT", "-H", UNSIGNED, "-d", RETENTION]).await?;
    let case = Case::on(lab, [fleet::shared()?, fleet::cluster("alpha")?].concat()).await?;
    let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
    let backup = format!("backup --from {from} --no-pause");
    server.run(&case, &backup).await?.exits(1).says("a bucket gets it encrypted");
    let backup = format!("{backup} --recipient {} --keep-last 2", recipient()?);
    server.run(&case, &backup).await?.exits(0);
    // AWS demands the checksum of an upload to a locked bucket. MinIO only keeps it.
    let head = ["--head", "-H", UNSIGNED, "-H", "x-amz-checksum-mode: ENABLED"];
    let marker = server.curl("s3", "backups/fleet/capi-move.repository", &head).await?.to_lowercase();
    assert!(marker.contains("x-amz-checksum-sha256") && marker.contains("compliance"), "{marker}");
    each_usual_setting_works(&server, &case).await?;

    let follower = Follower::start(server.command(&case, &format!("{backup} --follow"))?, case.path("log"))?;
    follower.until_healthy().await?;
    server.signal(Signal::STOP)?;
    follower.until_unhealthy(&format!("behind: it is waiting for the repository {REPOSITORY}")).await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "during the outage"}})).await?;
    let Minio { mut process, folder } = server;
    process.kill().await?;
    let server = Minio::start(folder).await?;
    follower.until_healthy().await?;
    // A second writer, which prunes too.
    for _ in 0..2 {
        server.run(&case, &backup).await?.exits(0);
    }
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "the last"}})).await?;
    follower.until_current().await?;
    follower.stop().await?;

    let states = async || {
        let listed = server.run(&case, "backups list -o json").await?.exits(0).json();
        anyhow::Ok(Vec::from_iter(items(&listed["generations"]).iter().map(|row| row["state"].clone())))
    };
    assert_eq!(states().await?, ["good"; 2]);
    let mut guarded = server.command(&case, &backup)?;
    guarded.envs(server.keys_without_delete().await?);
    case.execute(guarded).await?.exits(0).says("not all was pruned").says("Pruned 0");
    assert_eq!(states().await?, ["good"; 3]);
    let holds = async |words: &str| {
        let status =
            Command::new("grep").args(["-rqa", words, "data"]).current_dir(&server.folder).status().await;
        status.map(|status| status.success())
    };
    assert!(holds("age-encryption.org").await? && !holds("alpha-ca").await?);

    case.remember().await?;
    case.count_source_as_lost().await;
    server.run(&case, &format!("restore --to {to} --identity {KEY} {NO_NODES}")).await?.exits(0);
    case.states().await?[1].ensure_same(&case.before()[0])
}

async fn each_usual_setting_works(server: &Minio, case: &Case) -> Result<()> {
    let (list, ca) = ("backups list -v 5", server.folder.path().join("ca.crt"));
    let mut wrong = server.command(case, list)?;
    wrong.env("AWS_SECRET_ACCESS_KEY", "another-secret-key");
    assert!(
        !case
            .execute(wrong)
            .await?
            .exits(1)
            .says("403 Forbidden SignatureDoesNotMatch")
            .mentions("another-secret-key")
    );
    for has_file in [false, true] {
        let mut command = server.command(case, list)?;
        command.env_remove("AWS_CA_BUNDLE").envs(has_file.then_some(("SSL_CERT_FILE", &ca)));
        let run = case.execute(command).await?.exits(i32::from(!has_file));
        assert_eq!(
            run.mentions("UnknownIssuer; if the server has a private CA"),
            !has_file,
            "{}",
            run.stderr
        );
    }

    let home = TempDir::new()?;
    let common =
        format!("region = us-east-1\nendpoint_url = https://{ADDRESS}\nca_bundle = {}", ca.display());
    let printed = json!({"Version": 1, "AccessKeyId": "lab", "SecretAccessKey": SECRET_KEY});
    let config = format!(
        "[default]\n{common}\n[profile program]\n{common}\ncredential_process = echo '{printed}'\n\
         [profile role]\n{common}\nrole_arn = arn:minio:iam:::role/any\nsource_profile = default\n"
    );
    fs::create_dir(home.path().join(".aws"))?;
    fs::write(home.path().join(".aws/config"), config)?;
    fs::write(
        home.path().join(".aws/credentials"),
        format!("[default]\naws_access_key_id = lab\naws_secret_access_key = {SECRET_KEY}\n"),
    )?;
    for (profile, code) in [(None, 0), (Some("program"), 0), (Some("role"), 0), (Some("mistyped"), 1)] {
        let mut command = case.bare_command(&format!("{list} --repo {REPOSITORY}"))?;
        command.env("HOME", home.path()).envs(profile.map(|name| ("AWS_PROFILE", name)));
        assert!(!case.execute(command).await?.exits(code).mentions(SECRET_KEY), "{profile:?}");
    }
    Ok(())
}

/// A stand-in gives the replies that a real server gives only on a bad day. In the end it says that there is no repository.
async fn a_stores_faults_are_outlasted_and_never_quoted() -> Result<()> {
    const TOKEN: &str = "FwoGZXIvYXdzEBY/session+token";
    if !is_isolated("a_stores_faults_are_outlasted_and_never_quoted").await? {
        return Ok(());
    }
    let echo = |code: &str| {
        format!("<Error><Code>{code}</Code><Message>{TOKEN}</Message><Token-0>{TOKEN}</Token-0></Error>")
    };
    // No status is a request that stalls.
    for (status, body, times, budget, expected) in [
        (Some(400), echo("ExpiredToken"), 1, "1m", "400 Bad Request ExpiredToken"),
        (Some(403), echo(TOKEN), 1, "1m", "403 Forbidden"),
        (Some(200), echo("Odd"), 99, "0s", "capi-move.repository"),
        (Some(503), echo("SlowDown"), 7, "1m", "is no repository"),
        (Some(503), echo("SlowDown"), 99, "1s", "503 Service Unavailable SlowDown"),
        (None, String::new(), 2, "1m", "is no repository"),
        (None, String::new(), 99, "0s", "no answer within"),
    ] {
        let asked = Arc::new(AtomicUsize::new(0));
        let answer = move |_| {
            let (is_faulty, body) = (asked.fetch_add(1, Ordering::Relaxed) < times, body.clone());
            async move {
                let status = if is_faulty { status } else { Some(404) };
                let Some(status) = status else { return std::future::pending().await };
                Ok(http::Response::builder().status(status).body(body.into())?)
            }
        };
        let (server, mut command) = (Server::of_requests(0, None, answer).await?, Command::new(program()?));
        command
            .env_clear()
            .env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", server.port))
            .env("AWS_ALLOW_HTTP", "true");
        command
            .env("AWS_ACCESS_KEY_ID", "lab")
            .env("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
            .env("AWS_SESSION_TOKEN", TOKEN);
        let line = format!(
            "backups list --repo {REPOSITORY} -v 5 -o json --request-timeout 2s --retry-budget {budget}"
        );
        let output = command.args(line.split(' ')).output().await?;
        let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && !said.contains(&TOKEN[..12]), "{said}");
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "expected {expected} in {said}");
    }
    Ok(())
}
