//! A real S3 server: MinIO, over TLS. It starts only where there is no route out, so that no client beside it can
//! reach a cloud or a metadata address, whatever its settings.

use std::fs::{self, File};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::certificates::Authority;
use crate::until;

/// Free in a network namespace of its own.
pub const ADDRESS: &str = "127.0.0.1:9000";
pub const SECRET_KEY: &str = "secret-key-of-the-lab";
pub const UNSIGNED: &str = "x-amz-content-sha256: UNSIGNED-PAYLOAD";

pub fn ensure_no_route_out() -> Result<()> {
    let routes = fs::read_to_string("/proc/self/net/route")?;
    ensure!(routes.lines().count() <= 1, "there is a route out:\n{routes}");
    Ok(())
}

pub struct Minio {
    pub process: Child,
    pub folder: TempDir,
}

impl Minio {
    /// Each start has a new CA, in `ca.crt`.
    pub async fn start(folder: TempDir) -> Result<Self> {
        ensure_no_route_out()?;
        let (authority, path) = (Authority::new()?, folder.path());
        let issued = authority.issue()?;
        fs::create_dir_all(path.join("certs"))?;
        for (name, pem) in [
            ("ca.crt", authority.pem()),
            ("certs/public.crt", issued.certificate),
            ("certs/private.key", issued.key),
        ] {
            fs::write(path.join(name), pem)?;
        }
        let (log, mut command) = (File::create(path.join("log"))?, Command::new("minio"));
        command
            .args(["server", "data", "--address", ADDRESS, "--certs-dir", "certs"])
            .current_dir(path)
            .env("HOME", path);
        command.env("MINIO_ROOT_USER", "lab").env("MINIO_ROOT_PASSWORD", SECRET_KEY);
        command.env("MINIO_UPDATE", "off").env("MINIO_BROWSER", "off");
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let server = Self { process: command.spawn().context("cannot start minio")?, folder };
        until("it answers", || async { server.curl("s3", "", &["-H", UNSIGNED]).await.is_ok() }).await?;
        Ok(server)
    }

    pub async fn curl(&self, service: &str, path: &str, arguments: &[&str]) -> Result<String> {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--fail-with-body",
            "--noproxy",
            "*",
            "--cacert",
            "ca.crt",
            "--user",
            &format!("lab:{SECRET_KEY}"),
        ]);
        curl.args(["--aws-sigv4", &format!("aws:amz:us-east-1:{service}")]).args(arguments);
        let output = curl.arg(format!("https://{ADDRESS}/{path}")).current_dir(&self.folder).output().await?;
        let reply = String::from_utf8(output.stdout)?;
        ensure!(output.status.success(), "{reply}");
        Ok(reply)
    }

    /// Gives `command` the address and the keys.
    pub fn admit(&self, command: &mut Command) {
        command
            .env("AWS_ENDPOINT_URL", format!("https://{ADDRESS}"))
            .env("AWS_CA_BUNDLE", self.folder.path().join("ca.crt"));
        command.env("AWS_ACCESS_KEY_ID", "lab").env("AWS_SECRET_ACCESS_KEY", SECRET_KEY);
    }
}
