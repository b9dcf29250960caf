//! A source and a target with their stand-in controllers.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet::{self, crd};
use capi_move_e2e::plane::Plane;
use capi_move_e2e::stand_in::StandIn;
use serde_json::{Value, json};
use tokio::sync::Mutex;

pub const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

static COMMON: Mutex<Option<Arc<Lab>>> = Mutex::const_new(None);

pub struct Lab {
    pub controllers: [StandIn; 2],
    pub source: Plane,
    pub target: Plane,
}

impl Lab {
    pub async fn start(source: Vec<Value>, target: Vec<Value>) -> Result<Arc<Self>> {
        let (source, target) = tokio::try_join!(Plane::start(source), Plane::start(target))?;
        Ok(Arc::new(Self { controllers: [StandIn::start(&source), StandIn::start(&target)], source, target }))
    }

    /// For a test that stops a server, or makes what every move would see.
    pub async fn private(more: Vec<Value>) -> Result<Arc<Self>> {
        let crds = [fleet::crds()?, more].concat();
        Self::start(crds.clone(), crds).await
    }

    /// Beside the templates' kinds it has `Widget`, whose schema on the target knows only a
    /// small `size`; `Relic`, at a version that the target lacks; and Flux's `Kustomization`.
    pub async fn common() -> Result<Arc<Self>> {
        let mut common = COMMON.lock().await;
        if let Some(lab) = &*common {
            return Ok(lab.clone());
        }
        let (widget, relic) = (crd(INFRASTRUCTURE, "Widget")?, crd(INFRASTRUCTURE, "Relic")?);
        let (mut strict, mut newer) = (widget.clone(), relic.clone());
        strict["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] =
            json!({"type": "object", "properties": {"size": {"type": "integer", "maximum": 100}}});
        newer["spec"]["versions"][0]["name"] = "v2".into();
        let mut flux = crd("kustomize.toolkit.fluxcd.io", "Kustomization")?;
        flux["metadata"]["labels"] = Value::Null;
        let both = [fleet::crds()?, vec![crd("ipam.cluster.x-k8s.io", "IPAddressClaim")?]].concat();
        let lab = Self::start(
            [both.clone(), vec![widget, relic, flux]].concat(),
            [both, vec![strict, newer]].concat(),
        )
        .await?;
        Ok(common.insert(lab).clone())
    }
}

pub async fn stop_common() {
    if let Some(lab) = COMMON.lock().await.take() {
        lab.source.stop();
        lab.target.stop();
    }
}
