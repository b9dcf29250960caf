//! The fleet that a benchmark generates.

use anyhow::{Context, Result};
use capi_move_e2e::fleet::{self, Upstream};
use capi_move_e2e::{items, text};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Shape {
    /// In each namespace
    #[arg(long, default_value_t = 1)]
    pub clusters: usize,
    /// Each has a class and a resource set of its own. More than one are moved with -A
    #[arg(long, default_value_t = 1, conflicts_with_all = ["clusterctl", "offline"])]
    pub namespaces: usize,
    /// Copy the last worker until the fleet has this many Machines
    #[arg(long, default_value_t = 0)]
    machines: usize,
    /// Unrelated Secrets of 4 KiB in the namespace
    #[arg(long, default_value_t = 0)]
    secrets: usize,
    /// Unrelated CRDs on both sides
    #[arg(long, default_value_t = 0)]
    crds: usize,
    /// Leave out the ClusterClass, its templates and each Cluster's topology
    #[arg(long)]
    no_class: bool,
    /// Have objects report a `Paused` condition, and run the stand-in that keeps it
    #[arg(long)]
    pub controllers: bool,
}

impl Shape {
    pub fn crds(&self) -> Result<Vec<Value>> {
        let mut crds = match Upstream::find() {
            Some(upstream) => upstream.crds("v1.13.4")?,
            None => [fleet::crds()?, vec![fleet::inventory_crd()?]].concat(),
        };
        for index in 0..self.crds {
            let crd = fleet::crd(&format!("group{}.lab.test", index / 10), &format!("Other{index}"))?;
            crds.push(fleet::unlabelled(crd));
        }
        Ok(crds)
    }

    pub fn objects(&self) -> Result<Vec<Value>> {
        let names: Vec<_> = (0..self.clusters).map(|index| format!("c{index:04}")).collect();
        let mut objects = match Upstream::find() {
            Some(upstream) => upstream.fleet(&names)?,
            None => {
                let own = names.iter().map(|name| fleet::cluster_with_workers(name));
                own.chain([fleet::shared()]).collect::<Result<Vec<_>>>()?.concat()
            }
        };
        if !self.controllers {
            for object in &mut objects {
                if let Some(Value::Array(conditions)) = object.pointer_mut("/status/conditions") {
                    conditions.retain(|condition| condition["type"] != "Paused");
                }
            }
        }
        if self.no_class {
            remove_class(&mut objects);
        }
        let workers = self.more_workers(&objects)?;
        objects.extend(workers);
        Ok(objects)
    }

    /// A Machine shares its name with its server, its bootstrap config and that config's Secret.
    fn more_workers(&self, objects: &[Value]) -> Result<Vec<Value>> {
        let machines: Vec<_> = objects.iter().filter(|object| object["kind"] == "Machine").collect();
        let is_worker = |machine: &&&Value| {
            items(&machine["metadata"]["ownerReferences"]).iter().any(|owner| owner["kind"] == "MachineSet")
        };
        let name = text(&machines.iter().rfind(is_worker).context("there is no worker")?["metadata"]["name"]);
        let parts: Vec<_> = objects.iter().filter(|object| object["metadata"]["name"] == name).collect();
        let parts = serde_json::to_string(&parts)?;
        let copies = (machines.len()..self.machines).map(|index| {
            serde_json::from_str(&parts.replace(&format!("{name}\""), &format!("{name}-{index}\"")))
        });
        Ok(copies.collect::<Result<Vec<Vec<_>>, _>>()?.concat())
    }

    pub fn unrelated(&self) -> Vec<Value> {
        let secret = |index| {
            let release: String = std::iter::repeat_with(fastrand::alphanumeric).take(4 << 10).collect();
            json!({"kind": "Secret", "metadata": {"name": format!("release-{index}")}, "stringData": {"release": release}})
        };
        (0..self.secrets).map(secret).collect()
    }
}

fn remove_class(objects: &mut Vec<Value>) {
    let is_class = |object: &Value| object["kind"] == "ClusterClass";
    objects.retain(|object| {
        !is_class(object) && !items(&object["metadata"]["ownerReferences"]).iter().any(is_class)
    });
    for spec in objects.iter_mut().filter_map(|object| object.get_mut("spec")?.as_object_mut()) {
        spec.remove("topology");
    }
}
