//! What Metal3's two controllers do to hosts, played at the wire so that each race goes the worst way.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{id, text};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::case::Case;

pub const PAUSE: &str = "baremetalhost.metal3.io/paused";
pub const STATUS: &str = "baremetalhost.metal3.io/status";
const BY_PROVIDER: &str = "metal3.io/capm3";

#[derive(Default)]
pub struct Metal3 {
    /// Whether the target's operator watches the namespace.
    has_operator: AtomicBool,
    /// The hosts that the operator has taken for new ones.
    imaged: Mutex<Vec<String>>,
}

impl Metal3 {
    /// The controllers act whenever the program writes to a Cluster or looks at the hosts.
    pub fn play(case: &Arc<Case>) -> Arc<Self> {
        let metal3 = Arc::new(Self::default());
        let played = metal3.clone();
        case.hook(move |case, call: Call| {
            let metal3 = played.clone();
            async move {
                if call.is(call.side, "PATCH", "/clusters/") || call.is(call.side, "GET", "/baremetalhosts") {
                    metal3.reconcile(&case, call.side).await?;
                }
                Ok(Verdict::Pass)
            }
        });
        metal3
    }

    pub fn start_operator(&self) {
        self.has_operator.store(true, Ordering::SeqCst);
    }

    /// The provider goes first, and so wins against the operator.
    async fn reconcile(&self, case: &Case, side: Side) -> Result<()> {
        let mut imaged = self.imaged.lock().await;
        let (plane, namespace) = (case.plane(side), &case.namespace);
        let cluster = plane.get(namespace, "Cluster/alpha").await?;
        for host in plane.list(namespace, "BareMetalHost").await? {
            if let Some(annotations) = cluster.as_ref().and_then(|cluster| pass_pause_on(cluster, &host)) {
                plane.patch(namespace, &id(&host), json!({"metadata": {"annotations": annotations}})).await?;
            }
        }
        if side == Side::Target && !self.has_operator.load(Ordering::SeqCst) {
            return Ok(());
        }
        for host in plane.list(namespace, "BareMetalHost").await? {
            let annotations = &host["metadata"]["annotations"];
            if annotations[PAUSE].is_string() || !annotations[STATUS].is_string() {
                continue;
            }
            if host["status"].is_null() {
                let status: Value = serde_json::from_str(text(&annotations[STATUS]))?;
                if text(&status["provisioning"]["state"]).is_empty() {
                    imaged.push(id(&host));
                }
                plane.patch(namespace, &format!("{}/status", id(&host)), json!({ "status": status })).await?;
            }
            plane.annotate(namespace, &id(&host), STATUS, None).await?;
        }
        Ok(())
    }

    /// With its operator running, the target has the claimed host as it was, and has imaged none.
    pub async fn ensure_unharmed(&self, case: &Case) -> Result<()> {
        self.start_operator();
        self.reconcile(case, Side::Target).await?;
        let (imaged, host) = (self.imaged.lock().await, case.on_target("BareMetalHost/alpha").await?);
        ensure!(imaged.is_empty(), "imaged again: {imaged:?}");
        ensure!(host["status"]["provisioning"]["state"] == "provisioned", "{host}");
        ensure!(host["metadata"]["annotations"].is_null(), "{host}");
        Ok(())
    }
}

/// The annotations that the provider would write on a host. The status is the live one, however empty.
fn pass_pause_on(cluster: &Value, host: &Value) -> Option<Value> {
    let pause = &host["metadata"]["annotations"][PAUSE];
    if !text(&host["spec"]["consumerRef"]["name"]).starts_with("alpha") {
        None
    } else if cluster["spec"]["paused"] != true {
        (pause == BY_PROVIDER).then(|| json!({ PAUSE: null }))
    } else {
        let status = json!({"provisioning": {"state": text(&host["status"]["provisioning"]["state"])}});
        pause.is_null().then(|| json!({ PAUSE: BY_PROVIDER, STATUS: status.to_string() }))
    }
}
