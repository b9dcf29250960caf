//! Runs one controller for each kind on a management cluster, and what they all do about
//! finalizers and pauses.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::{BoxFuture, join_all};
use futures::{StreamExt, stream};
use kube::api::DynamicObject;
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::pass::Pass;
use super::{Datacenter, cluster, infrastructure, kind, machines, topology};
use crate::remote::{CLUSTER_NAME, PAUSED, Remote, is_terminating, to_json};
use crate::{id, items, text};

const FINALIZER: &str = "lab.test/stand-in";
const RETRY_AFTER: Duration = Duration::from_millis(500);
const DEBOUNCE: Duration = Duration::from_millis(30);

type Logic<T> = for<'a> fn(&'a Pass) -> BoxFuture<'a, Result<T>>;

struct Role {
    kind: &'static str,
    /// A change to one of these wakes its owner.
    owns: &'static [&'static str],
    /// Returns the object's status.
    reconcile: Logic<Value>,
    /// Returns whether it is done. A kind that has this logic has a finalizer.
    delete: Option<Logic<bool>>,
}

const ROLES: &[Role] = &[
    Role {
        kind: "Cluster",
        owns: &["DevCluster", "LabControlPlane", "MachineDeployment"],
        reconcile: |pass| Box::pin(cluster::reconcile(pass)),
        delete: Some(|pass| Box::pin(cluster::delete(pass))),
    },
    Role {
        kind: "ClusterClass",
        owns: &[],
        reconcile: |pass| Box::pin(topology::reconcile_class(pass)),
        delete: None,
    },
    Role {
        kind: "MachineHealthCheck",
        owns: &[],
        reconcile: |pass| Box::pin(cluster::reconcile_health_check(pass)),
        delete: None,
    },
    Role {
        kind: "LabControlPlane",
        owns: &["Machine"],
        reconcile: |pass| Box::pin(machines::reconcile_control_plane(pass)),
        delete: Some(|pass| Box::pin(pass.delete_controlled("Machine"))),
    },
    Role {
        kind: "MachineDeployment",
        owns: &["MachineSet"],
        reconcile: |pass| Box::pin(machines::reconcile_deployment(pass)),
        delete: Some(|pass| Box::pin(pass.delete_controlled("MachineSet"))),
    },
    Role {
        kind: "MachineSet",
        owns: &["Machine"],
        reconcile: |pass| Box::pin(machines::reconcile_set(pass)),
        delete: Some(|pass| Box::pin(pass.delete_controlled("Machine"))),
    },
    Role {
        kind: "Machine",
        owns: &["LabMachine"],
        reconcile: |pass| Box::pin(machines::reconcile_machine(pass)),
        delete: Some(|pass| Box::pin(pass.delete_controlled("LabMachine"))),
    },
    Role {
        kind: "DevCluster",
        owns: &[],
        reconcile: |pass| Box::pin(infrastructure::reconcile_cluster(pass)),
        delete: Some(|pass| Box::pin(infrastructure::delete_cluster(pass))),
    },
    Role {
        kind: "LabMachine",
        owns: &[],
        reconcile: |pass| Box::pin(infrastructure::reconcile_server(pass)),
        delete: Some(|pass| Box::pin(infrastructure::delete_server(pass))),
    },
];

struct Manager {
    datacenter: Arc<Datacenter>,
    /// The name of the management cluster.
    host: String,
    remote: Remote,
    /// What it believes about pauses. As in the real controllers, that is a cache and may lag.
    clusters: Store<DynamicObject>,
}

/// Waits until the stand-in is installed on a cluster, and runs it there until dropped.
/// Boxed because it is recursive: a controller starts a cluster, on which this runs.
pub fn run(datacenter: Arc<Datacenter>, host: String, remote: Remote) -> BoxFuture<'static, ()> {
    Box::pin(manage(datacenter, host, remote))
}

async fn manage(datacenter: Arc<Datacenter>, host: String, remote: Remote) {
    for role in ROLES {
        while remote.list(&kind(role.kind), "").await.is_err() {
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }
    datacenter.await_image(&host).await;
    datacenter.log(format_args!("{host}: the controllers start"));

    let mut cache = Writer::new(kind("Cluster"));
    let manager = Arc::new(Manager { datacenter, host, remote, clusters: cache.as_reader() });
    let watch = |name| manager.remote.watch(&kind(name), "");
    // Everything is woken after the cache has a change, or it could sleep through a pause.
    let clusters = watch("Cluster").inspect(move |event| cache.apply_watcher_event(event)).boxed();
    let (alarm, woken) = watch::channel(());
    let mut changes = stream::select_all([clusters, watch("ClusterClass"), watch("LabMachineTemplate")]);
    let wake = async move {
        while changes.next().await.is_some() {
            alarm.send_replace(());
        }
    };
    tokio::join!(wake, join_all(ROLES.iter().map(|role| control(role, manager.clone(), woken.clone()))));
}

async fn control(role: &'static Role, manager: Arc<Manager>, woken: watch::Receiver<()>) {
    let all = |name| manager.remote.api(&kind(name), "");
    let own = Controller::new_with(all(role.kind), watcher::Config::default(), kind(role.kind));
    let wakes = stream::unfold(woken, |mut woken| async { woken.changed().await.ok().map(|()| ((), woken)) });
    let reconcile = |object: Arc<DynamicObject>, manager: Arc<Manager>| async move {
        let object = to_json(&kind(role.kind), &object);
        let subject = id(&object);
        Ok::<_, std::convert::Infallible>(match manager.reconcile(role, object).await {
            Ok(action) => action,
            Err(error) if lost_a_race(&error) => Action::requeue(RETRY_AFTER),
            Err(error) => {
                manager.datacenter.log(format_args!("{}: {subject} will be retried: {error}", manager.host));
                Action::requeue(RETRY_AFTER)
            }
        })
    };
    (role.owns.iter())
        .fold(own, |own, name| own.owns_with(all(name), kind(name), watcher::Config::default()))
        .reconcile_all_on(wakes)
        .with_config(controller::Config::default().debounce(DEBOUNCE))
        .run(reconcile, |_, never, _| match *never {}, manager.clone())
        .for_each(|_| async {})
        .await;
}

/// Too common to be worth a line in the log.
fn lost_a_race(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found())
}

impl Manager {
    async fn reconcile(&self, role: &Role, object: Value) -> Result<Action> {
        let pass = Pass {
            datacenter: self.datacenter.clone(),
            host: self.host.clone(),
            remote: self.remote.clone(),
            cluster: self.cluster_of(&object),
            object,
        };
        let (object, metadata) = (&pass.object, &pass.object["metadata"]);
        let (ours, others): (Vec<_>, Vec<_>) =
            items(&metadata["finalizers"]).iter().cloned().partition(|name| name == FINALIZER);
        let set_finalizers = async |finalizers: Vec<Value>| {
            let metadata = json!({"finalizers": finalizers, "resourceVersion": metadata["resourceVersion"]});
            pass.patch(object, json!({ "metadata": metadata })).await.map(|()| Action::await_change())
        };
        // Before the pause is looked at, as in Cluster API since v1.9.
        if role.delete.is_some() && ours.is_empty() && !is_terminating(object) {
            return set_finalizers([others, vec![FINALIZER.into()]].concat()).await;
        }

        let reasons = [
            (pass.cluster["spec"]["paused"] == true).then_some("the Cluster is paused"),
            metadata["annotations"][PAUSED].is_string().then_some("it is annotated"),
        ];
        let reasons: Vec<_> = reasons.into_iter().flatten().collect();
        if !reasons.is_empty() {
            pass.report(json!({}), &reasons).await?;
        } else if is_terminating(object) {
            // A Cluster that is missing counts as not paused, as it does to several providers.
            if let Some(delete) = role.delete
                && !ours.is_empty()
            {
                let is_gone = delete(&pass).await?;
                return if is_gone { set_finalizers(others).await } else { Ok(Action::requeue(RETRY_AFTER)) };
            }
        } else if role.kind == "ClusterClass" || !pass.cluster.is_null() {
            let mut status = (role.reconcile)(&pass).await?;
            status["observedGeneration"] = metadata["generation"].clone();
            pass.report(status, &[]).await?;
        }
        Ok(Action::await_change())
    }

    fn cluster_of(&self, object: &Value) -> Value {
        if object["kind"] == "Cluster" {
            return object.clone();
        }
        let labelled = text(&object["metadata"]["labels"][CLUSTER_NAME]);
        let name = object["spec"]["clusterName"].as_str().unwrap_or(labelled);
        let key = ObjectRef::new_with(name, kind("Cluster")).within(text(&object["metadata"]["namespace"]));
        self.clusters.get(&key).map_or(Value::Null, |cluster| to_json(&kind("Cluster"), &cluster))
    }
}
