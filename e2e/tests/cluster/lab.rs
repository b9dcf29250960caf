//! A source and a target with their stand-in controllers.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::plane::Plane;
use capi_move_e2e::stand_in::StandIn;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

pub const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

/// A lab keeps every test's objects, and each listing of all namespaces decodes them, so it is replaced after a while.
const TESTS_PER_LAB: usize = 40;

/// The newest common lab, and how many tests have had it.
static COMMON: Mutex<Option<(Arc<Common>, usize)>> = Mutex::const_new(None);
static PROVIDERS: OnceCell<Arc<Lab>> = OnceCell::const_new();

tokio::task_local! {
    /// The common lab of the running test.
    static OWN: Arc<OnceCell<Arc<Common>>>;
}

/// It stops once its last test has ended, though a hook may still hold the lab.
struct Common(Arc<Lab>);

impl Drop for Common {
    fn drop(&mut self) {
        self.0.stop();
    }
}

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
        let own = OWN.with(Arc::clone);
        Ok(own.get_or_try_init(Self::next_common).await?.0.clone())
    }

    async fn next_common() -> Result<Arc<Common>> {
        let mut newest = COMMON.lock().await;
        if let Some((common, tests)) = newest.as_mut().filter(|(_, tests)| *tests < TESTS_PER_LAB) {
            *tests += 1;
            return Ok(common.clone());
        }
        let common = Arc::new(Common(Self::start_common().await?));
        *newest = Some((common.clone(), 1));
        Ok(common)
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

    fn stop(&self) {
        self.source.stop();
        self.target.stop();
    }
}

/// Runs a test, for which [`Lab::common`] always gives the same lab.
pub async fn for_test<T>(test: impl Future<Output = T>) -> T {
    OWN.scope(Arc::default(), test).await
}

pub fn stop_shared() {
    COMMON.blocking_lock().take();
    if let Some(lab) = PROVIDERS.get() {
        lab.stop();
    }
}
