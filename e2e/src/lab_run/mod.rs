//! Runs the spec on the lab, under the stand-in provider, and shows that it can fail.

mod naive_mover;
mod sabotage;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::client::ADMIN_TOKEN;
use crate::nodes::{self, Engine};
use crate::provider::{Datacenter, Docker, Host};
use crate::spec::{self, Config, Options, Suite};

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/lab.yaml");
const IMAGE_BYTES: usize = 1 << 20;

pub struct Lab {
    datacenter: Arc<Datacenter>,
    docker: Option<Docker>,
    /// Locked by whoever needs it to last.
    bootstrap: Mutex<Option<Host>>,
    folder: TempDir,
}

impl Lab {
    pub async fn open(artifacts: &Path) -> Result<Self> {
        let docker = match nodes::unavailable().await {
            None => {
                let image = format!("docker.io/library/capi-move-stand-in:{:08x}", fastrand::u32(..));
                Some(Docker { engine: Engine::connect().await?, image })
            }
            Some(reason) => {
                ensure!(std::env::var_os("CI").is_none(), "CI needs node containers: {reason}");
                println!("Machines get no containers, and no image is loaded: {reason}");
                None
            }
        };
        let datacenter = Datacenter::open(docker.clone(), &artifacts.join("stand-in.log"))?;
        Ok(Self {
            datacenter,
            docker,
            bootstrap: Mutex::default(),
            folder: TempDir::with_prefix("capi-move-lab-")?,
        })
    }

    /// Removes all that the lab has made, however far it got.
    pub async fn close(self) -> Result<()> {
        self.bootstrap.lock().await.take();
        self.datacenter.close().await?;
        match &self.docker {
            Some(Docker { engine, image }) => engine.remove_image(image).await,
            None => Ok(()),
        }
    }

    /// The sabotages run only when no flavours are named.
    pub async fn run(&self, flavours: &[String], options: &Options) -> Result<Vec<Suite>> {
        let options = &Options { secrets: self.folder.path().into(), ..options.clone() };
        let mut config = Config::load(CONFIG.as_ref())?;
        config.select(flavours)?;
        config.kubeconfig = self.folder.path().join("kubeconfig");
        config.variables.insert("E2E".into(), std::env::current_exe()?.display().to_string());
        if let Some(Docker { engine, image }) = &self.docker {
            engine.make_image(image, IMAGE_BYTES).await?;
            config.images.push(image.clone());
            config.variables.insert("LAB_BACKEND".into(), "docker".into());
        }
        self.replace_bootstrap("bootstrap", &config).await?;

        let in_use = self.bootstrap.lock().await;
        let sabotage = async {
            let _in_use = in_use;
            match flavours {
                [] => sabotage::run(&config, options).await.map(Some),
                _ => Ok(None),
            }
        };
        let disaster = self.replace_bootstrap("recovery", &config);
        let (mut suites, sabotage) = tokio::try_join!(spec::run(&config, options, Some(disaster)), sabotage)?;
        suites.extend(sabotage);

        let mut afterwards = Suite::new("lab");
        afterwards
            .always("find no credential in the artifacts", async { ensure_no_token(&options.artifacts) })
            .await;
        if options.keep {
            println!("The bootstrap cluster's kubeconfig is {}", config.kubeconfig.display());
        } else {
            let all_passed = suites.iter().all(Suite::has_passed);
            afterwards.step_if(all_passed, "find no server left", self.ensure_empty()).await;
        }
        suites.push(afterwards);
        Ok(suites)
    }

    /// Kills the management cluster, if there is one, and starts an empty one.
    async fn replace_bootstrap(&self, name: &str, config: &Config) -> Result<()> {
        let mut bootstrap = self.bootstrap.lock().await;
        bootstrap.take();
        let host = bootstrap.insert(self.datacenter.start_bootstrap(name).await?);
        fs::copy(host.plane.file("kubeconfig"), &config.kubeconfig)?;
        Ok(())
    }

    async fn ensure_empty(&self) -> Result<()> {
        let mut holdings = self.datacenter.holdings().await?;
        // The last sabotage ends with two managers at work, and leaves a wreck.
        holdings.retain(|name| !name.starts_with(sabotage::NAME));
        ensure!(holdings.is_empty(), "the clean-up left {}", holdings.join(", "));
        Ok(())
    }
}

/// The only Secret is a kubeconfig, so its token is looked for, plain and in base64.
fn ensure_no_token(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| ensure_no_token(&entry?.path()));
    }
    let content = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    // Base64 has three alignments, and the ends of each depend on the neighbouring bytes.
    let encoded = (0..3).map(|skipped| BASE64_STANDARD.encode(&ADMIN_TOKEN[skipped..][..12]));
    let mut forms = encoded.chain([ADMIN_TOKEN.to_owned()]);
    ensure!(!forms.any(|form| content.contains(&form)), "{} holds the lab's token", path.display());
    Ok(())
}
