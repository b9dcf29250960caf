//! A source and a target with their stand-in controllers.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::plane::Plane;
use capi_move_e2e::stand_in::StandIn;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

static COMMON: OnceCell<Arc<Lab>> = OnceCell::const_new();
static PROVIDERS: OnceCell<Arc<Lab>> = OnceCell::const_new();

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
        COMMON.get_or_try_init(Self::start_common).await.cloned()
    }

    async fn start_common() -> Result<Arc<Self>> {
        let (widget, relic) = (crd(INFRASTRUCTURE, "Widget")?, crd(INFRASTRUCTURE, "Relic")?);
        let (mut strict, mut newer) = (widget.clone(), relic.clone());
        strict["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] =
            json!({"type": "object", "properties": {"size": {"type": "integer", "maximum": 100}}});
        newer["spec"]["versions"][0]["name"] = "v2".into();
        let flux = unlabelled(crd("kustomize.toolkit.fluxcd.io", "Kustomization")?);
        let both = [fleet::crds()?, vec![crd("ipam.cluster.x-k8s.io", "IPAddressClaim")?]].concat();
        Self::start([both.clone(), vec![widget, relic, flux]].concat(), [both, vec![strict, newer]].concat())
            .await
    }

    /// With small CRDs of the providers in the table. None has clusterctl's label.
    pub async fn of_providers() -> Result<Arc<Self>> {
        let groups: [(&str, &[&str]); 10] = [
            ("metal3.io", &["BareMetalHost", "HostFirmwareSettings", "FirmwareSchema"]),
            ("ipam.metal3.io", &["IPPool", "IPClaim", "IPAddress"]),
            ("resources.azure.com", &["ResourceGroup"]),
            ("addons.cluster.x-k8s.io", &["HelmChartProxy", "HelmReleaseProxy"]),
            ("ipam.cluster.x-k8s.io", &["InClusterIPPool", "IPAddressClaim"]),
            ("openstack.k-orc.cloud", &["Image"]),
            ("tinkerbell.org", &["Hardware", "Workflow"]),
            ("controlplane.cluster.x-k8s.io", &["KamajiControlPlane", "K0sControlPlane"]),
            ("dns.lab.test", &["Record"]),
            (
                INFRASTRUCTURE,
                &[
                    "Metal3Machine",
                    "OpenStackMachine",
                    "TinkerbellMachine",
                    "VSphereVM",
                    "VCDCluster",
                    "AzureClusterIdentity",
                    "AWSClusterStaticIdentity",
                    "VSphereClusterIdentity",
                ],
            ),
        ];
        let define = |group, kind: &str| {
            let mut crd = unlabelled(crd(group, kind)?);
            if kind.ends_with("Identity") && !kind.starts_with("Azure") {
                crd["spec"]["scope"] = "Cluster".into();
            }
            Ok(crd)
        };
        let crds =
            groups.into_iter().flat_map(|(group, kinds)| kinds.iter().map(move |kind| define(group, kind)));
        let crds = crds.collect::<Result<_>>()?;
        PROVIDERS.get_or_try_init(|| Self::private(crds)).await.cloned()
    }
}

pub fn stop_shared() {
    for lab in [COMMON.get(), PROVIDERS.get()].into_iter().flatten() {
        lab.source.stop();
        lab.target.stop();
    }
}
