//! The moves that the sweeps kill.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use capi_move_e2e::fleet;
use capi_move_e2e::stand_in::Manner;
use capi_move_e2e::state::State;
use capi_move_e2e::wire::{Call, Side, Verdict};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Then, use_first_program};
use crate::case::{Case, object, with};
use crate::finalizers::{SERVER, STUBBORN, put_finalizer_back, stubborn};
use crate::lab::Lab;
use crate::roles;
use crate::take_over::{is_held, is_unpause, rebuild_status};

#[derive(Clone, Copy, PartialEq)]
pub enum Scenario {
    OneCluster,
    /// With more than one, units are listed from the servers' caches.
    TwoClusters,
    /// As Cluster API's controllers have done since v1.9.
    FinalizersComeBack,
    /// A shared host, and a cloud resource whose guard replaces a value of its user's.
    GuardedKinds,
    Wait,
    ToNamespace,
    /// A controller with no `Paused` condition tries to get its finalizer back before every delete.
    LostRaces,
    /// The user may not raise a fence, and a controller that reports the pause wins every race.
    Unfenced,
}

impl Scenario {
    fn objects(self) -> Result<Vec<Value>> {
        let policy = ["metadata", "annotations", "serviceoperator.azure.com/reconcile-policy"];
        let more = match self {
            Self::Wait => return Ok([fleet::shared()?, fleet::cluster_with_workers("alpha")?].concat()),
            Self::TwoClusters => fleet::cluster("beta")?,
            Self::GuardedKinds => vec![
                object("BareMetalHost/spare", &[]),
                with(object("ResourceGroup/alpha", &["LabCluster/alpha"]), &policy, "manage"),
            ],
            Self::LostRaces => vec![stubborn(STUBBORN)],
            Self::OneCluster | Self::FinalizersComeBack | Self::ToNamespace | Self::Unfenced => Vec::new(),
        };
        Ok([fleet::shared()?, fleet::cluster("alpha")?, more].concat())
    }
}

pub struct Trial {
    scenario: Scenario,
    case: Arc<Case>,
    flags: String,
    /// Where the copies go.
    namespace: String,
}

impl Trial {
    pub async fn start(scenario: Scenario) -> Result<Self> {
        let lab = if scenario == Scenario::GuardedKinds {
            Lab::of_providers().await?
        } else {
            Lab::common().await?
        };
        let case = Case::on(lab, scenario.objects()?).await?;
        let (mut flags, mut namespace) = (String::new(), case.namespace.clone());
        match scenario {
            Scenario::FinalizersComeBack => {
                case.manage(Manner { restores_finalizers: true, ..Manner::default() })
            }
            Scenario::Unfenced => roles::forbid_fence(&case).await?,
            Scenario::Wait => flags = "--wait".into(),
            Scenario::ToNamespace => {
                case.patch_source(
                    "Cluster/alpha",
                    json!({"spec": {"infrastructureRef": {"namespace": namespace}}}),
                )
                .await?;
                case.remember().await?;
                namespace += "-new";
                flags = case.to_namespace(&namespace).await;
            }
            _ => {}
        }
        Ok(Self { scenario, case, flags, namespace })
    }

    /// Returns whether the move had that many writes.
    pub async fn kill_at(&self, write: usize) -> Result<bool> {
        let (scenario, is_unpaused) = (self.scenario, Arc::new(AtomicBool::new(false)));
        let has_ended = Arc::new(AtomicBool::new(false));
        // The hook goes on playing the controllers for the next run, which it must not kill.
        let is_later_run = has_ended.clone();
        self.case.hook(move |case, call| {
            let is_fatal = call.write == Some(write) && !is_later_run.load(Ordering::SeqCst);
            let is_unpaused = is_unpaused.clone();
            async move {
                if is_fatal {
                    case.signal(Signal::KILL)?;
                }
                match scenario {
                    Scenario::LostRaces => put_finalizer_back(&case, &call, STUBBORN).await?,
                    Scenario::Unfenced => put_finalizer_back(&case, &call, SERVER).await?,
                    Scenario::Wait => take_over(&case, &call, &is_unpaused).await?,
                    _ => {}
                }
                Ok(Verdict::Pass)
            }
        });
        use_first_program(&self.case)?;
        let run = self.case.run(&format!("{} --lock-term 1s", self.flags)).await?;
        has_ended.store(true, Ordering::SeqCst);
        Ok(run.was_killed())
    }

    pub async fn settle(&self, then: Then) -> Result<()> {
        let case = &self.case;
        let command = if then == Then::Abort { "abort" } else { "move" };
        case.run(&format!("{command} {}", self.flags)).await?.exits(0);

        let ([all, _], calls) = (case.before(), case.wire.calls());
        let clusters: Vec<_> = all.ids().into_iter().filter_map(|id| id.strip_prefix("Cluster/")).collect();
        let is_committed = |name: &&&str| {
            calls.iter().any(|call| call.is_commit() && call.body.to_string().contains(**name))
        };
        let moved: Vec<_> =
            clusters.iter().filter(|name| then == Then::RunAgain || is_committed(name)).collect();
        let (left, arrived) = match moved[..] {
            [] => (all.clone(), State::default()),
            [one] if clusters.len() > 1 => return case.ensure_only_moved(one).await,
            _ => (State::default(), all.clone()),
        };
        if self.scenario != Scenario::ToNamespace {
            return case.ensure_holds(&left, &arrived).await;
        }
        case.ensure_holds(&left, &State::default()).await?;
        case.ensure_no_fence(&self.namespace).await?;
        case.target()
            .snapshot(&self.namespace)
            .await?
            .ensure_same(&arrived.renamed(&case.namespace, &self.namespace))
    }
}

/// Plays the target's controllers, which find the nodes once the Cluster runs.
async fn take_over(case: &Case, call: &Call, is_unpaused: &AtomicBool) -> Result<()> {
    if is_unpause(call) {
        ensure!(is_held(case).await?, "the Cluster is unpaused while its health check runs");
        is_unpaused.store(true, Ordering::SeqCst);
    } else if call.is(Side::Target, "GET", "/machinehealthchecks") && is_unpaused.load(Ordering::SeqCst) {
        rebuild_status(case, &["Cluster/alpha", "Machine/alpha-cp", "Machine/alpha-worker"]).await?;
    }
    Ok(())
}
