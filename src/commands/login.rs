//! Logs in to the target of a pivot with the Cluster's own kubeconfig Secret. On EKS that holds a token
//! of 15 minutes, which the provider renews only on the side where the Cluster runs.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use tracing::debug;

use super::connections::connect;
use crate::api::Api;
use crate::discover::workload::{kubeconfig_in, secret_of};
use crate::execute::Session;
use crate::flags::Options;
use crate::model::Side;
use crate::model::{Key, Object};
use crate::sync::Locked;

const INTERVAL: Duration = Duration::from_secs(30);

pub struct Login {
    source: Arc<Api>,
    pub cluster: Key,
    newest: Mutex<Object>,
}

impl Login {
    /// `secret` is the kubeconfig Secret, or a copy of it.
    pub fn new(source: &Arc<Api>, cluster: &Key, secret: Object) -> Arc<Self> {
        Arc::new(Self { source: source.clone(), cluster: cluster.clone(), newest: secret.into() })
    }

    /// The connection reads the source's Secret again whenever its credentials are refused.
    pub async fn connect(self: &Arc<Self>, options: &Options, session: &Session) -> Result<Arc<Api>> {
        let (mut endpoint, login) = (kubeconfig_in(&self.newest.locked())?.1, self.clone());
        endpoint.renewal = Some(Arc::new(move || {
            let login = login.clone();
            Box::pin(async move { Some(kubeconfig_in(&login.read().await).ok()?.1) })
        }));
        connect(options, session, Side::Target, endpoint).await
    }

    /// The Secret as the source has it now, or else the last that was seen.
    pub async fn read(&self) -> Object {
        self.read_from(&self.source).await;
        self.newest.locked().clone()
    }

    /// Once the Secret has moved, only a token that is still good can fetch the next.
    pub async fn follow(&self, target: &Api) -> Infallible {
        loop {
            tokio::time::sleep(INTERVAL).await;
            if !self.read_from(&self.source).await {
                self.read_from(target).await;
            }
        }
    }

    /// Returns whether that side has it.
    async fn read_from(&self, side: &Api) -> bool {
        if side.client.is_down() {
            return false;
        }
        let found =
            secret_of(side, &self.cluster).await.inspect_err(|error| debug!("{error:#}")).ok().flatten();
        found.map(|secret| *self.newest.locked() = secret).is_some()
    }
}
