//! The health of a workload cluster: its Nodes, and kube-proxy on each.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Check, Finding};
use crate::model::capi::{condition, condition_is};
use crate::model::content::some_of;
use crate::model::{Key, Object, text};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    nodes: BTreeMap<String, Node>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Node(NodeState, Proxy);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum NodeState {
    Ready,
    NotReady,
    ShuttingDown,
}

/// Of several pods on one Node, the later variant counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Proxy {
    None,
    NotReady,
    Failed,
    Ready,
}

/// A DaemonSet's pod has the first label. A static pod has either, or only its name.
fn is_proxy(pod: &Object) -> bool {
    ["k8s-app", "component"].into_iter().any(|name| pod.label(name) == Some("kube-proxy"))
        || pod.key.name.strip_prefix("kube-proxy-") == Some(text(pod.at("/spec/nodeName")))
}

fn proxy(pod: &Object) -> Proxy {
    let ended = matches!(text(pod.at("/status/phase")), "Failed" | "Succeeded");
    let by_shutdown = matches!(text(pod.at("/status/reason")), "Terminated" | "NodeShutdown" | "Shutdown");
    match pod {
        _ if ended && by_shutdown => Proxy::None,
        _ if ended => Proxy::Failed,
        _ if condition_is(pod, "Ready", "True") && !pod.is_terminating() => Proxy::Ready,
        _ => Proxy::NotReady,
    }
}

impl Workload {
    pub fn of(nodes: &[Object], pods: &[Object]) -> Self {
        let mut proxies = BTreeMap::new();
        for pod in pods.iter().filter(|pod| is_proxy(pod)) {
            let best = proxies.entry(text(pod.at("/spec/nodeName"))).or_insert(Proxy::None);
            *best = proxy(pod).max(*best);
        }
        let node = |node: &Object| {
            let state = match condition(node, "Ready") {
                Some(ready) if text(&ready["message"]).contains("shutting down") => NodeState::ShuttingDown,
                Some(ready) if ready["status"] == "True" => NodeState::Ready,
                _ => NodeState::NotReady,
            };
            (
                node.key.name.clone(),
                Node(state, proxies.get(node.key.name.as_str()).copied().unwrap_or(Proxy::None)),
            )
        };
        Self { nodes: nodes.iter().map(node).collect() }
    }

    fn nodes(&self, wanted: impl Fn(Node) -> bool) -> BTreeSet<&String> {
        self.nodes.iter().filter(|&(_, &node)| wanted(node)).map(|(name, _)| name).collect()
    }

    fn ready(&self) -> BTreeSet<&String> {
        self.nodes(|node| node.0 == NodeState::Ready)
    }

    fn shutting_down(&self) -> BTreeSet<&String> {
        self.nodes(|node| node.0 == NodeState::ShuttingDown)
    }

    /// What is wrong before a move. Only a shutdown refuses: a health check would act on it.
    pub fn before(&self, cluster: &Key) -> Vec<Finding> {
        let has_proxy = self.nodes.values().any(|node| node.1 != Proxy::None);
        let warnings = [
            ("Nodes that are not Ready", self.nodes(|node| node.0 == NodeState::NotReady)),
            (
                "Nodes where kube-proxy is not ready",
                self.nodes(|node| has_proxy && node.0 == NodeState::Ready && node.1 != Proxy::Ready),
            ),
        ];
        let refusal = findings(cluster, [("Nodes that are shutting down", self.shutting_down())]);
        refusal.chain(findings(cluster, warnings).map(Finding::softened)).collect()
    }

    /// What has become worse since.
    pub fn after(&self, now: &Self, cluster: &Key) -> Vec<Finding> {
        let proxied = |workload: &Self| {
            workload.nodes(|node| node.1 == Proxy::Ready).into_iter().cloned().collect::<BTreeSet<_>>()
        };
        let unproxied = &proxied(self) - &proxied(now);
        let changes = [
            ("Nodes that are shutting down", now.shutting_down()),
            (
                "Nodes that are gone or no longer Ready",
                &(&self.ready() - &now.ready()) - &now.shutting_down(),
            ),
            ("Nodes that it did not have", &now.nodes(|_| true) - &self.nodes(|_| true)),
            (
                "Nodes where kube-proxy is no longer ready",
                unproxied.iter().filter(|name| now.ready().contains(name)).collect(),
            ),
        ];
        findings(cluster, changes).collect()
    }
}

fn findings<'a>(
    cluster: &Key,
    groups: impl IntoIterator<Item = (&'static str, BTreeSet<&'a String>)>,
) -> impl Iterator<Item = Finding> {
    groups.into_iter().filter(|(_, nodes)| !nodes.is_empty()).map(|(what, nodes)| {
        Check::Workload.error(format!("has {what}: {}", some_of(nodes)), "look at those Nodes").about(cluster)
    })
}

pub fn unreadable(cluster: &Key, error: &anyhow::Error) -> Finding {
    let message = format!("has a workload cluster that cannot be checked: {error:#}");
    Check::Workload.error(message, "run this where the workload cluster can be reached").about(cluster)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::object;

    fn node(name: &str) -> Object {
        object("Node", name).reporting("Ready", "True")
    }

    fn pod(name: &str) -> Object {
        object("Pod", name).with("/spec/nodeName", "a").reporting("Ready", "True")
    }

    fn after(before: &[Object], nodes: &[Object], pods: &[Object]) -> String {
        let findings =
            Workload::of(&[node("a")], before).after(&Workload::of(nodes, pods), &object("Cluster", "c").key);
        findings.into_iter().map(|finding| finding.message).collect()
    }

    #[test]
    fn kube_proxy_counts_in_each_form_and_only_if_there_was_one() {
        let forms = [
            pod("x").labelled("k8s-app", "kube-proxy"),
            pod("y").labelled("component", "kube-proxy"),
            pod("kube-proxy-a"),
        ];
        for proxy in forms.chunks(1) {
            assert_eq!(after(proxy, &[node("a")], &forms[..1]), "");
            assert!(after(proxy, &[node("a")], &[pod("other")]).contains("kube-proxy is no longer ready: a"));
        }
        assert_eq!(after(&[], &[node("a")], &[]), "");
    }

    #[test]
    fn a_pod_ended_by_a_shutdown_is_neither_ready_nor_failed() {
        let ready = [pod("kube-proxy-a")];
        let failed = ready[0].with("/status/phase", "Failed");
        let ended = [failed.with("/status/reason", "Terminated")];
        let warnings =
            |pods: &[Object]| Workload::of(&[node("a")], pods).before(&object("Cluster", "c").key).len();
        assert_eq!((warnings(&ended), warnings(&[failed])), (0, 1));
        assert_eq!(after(&ready, &[node("a")], &[ended[0].clone(), ready[0].clone()]), "");
        assert_ne!(after(&ready, &[node("a")], &ended), "");
    }

    #[test]
    fn the_same_nodes_must_be_ready() {
        let shutdown = json!([{"type": "Ready", "status": "False", "message": "node is shutting down"}]);
        let leaving = [node("a").with("/status/conditions", shutdown)];
        assert!(after(&[], &leaving, &[]).ends_with("shutting down: a"));
        assert!(Workload::of(&leaving, &[]).before(&object("Cluster", "c").key)[0].blocks());
        let replaced = after(&[], &[node("b")], &[]);
        assert!(
            replaced.contains("no longer Ready: a") && replaced.contains("did not have: b"),
            "{replaced}"
        );
    }

    #[test]
    fn a_node_or_a_proxy_that_is_there_but_not_ready_counts_as_lost() {
        let ready = [pod("kube-proxy-a")];
        for proxy in
            [ready[0].with("/status", json!({})), ready[0].with("/metadata/deletionTimestamp", "now")]
        {
            assert!(after(&ready, &[node("a")], &[proxy]).contains("kube-proxy is no longer ready"));
        }
        assert!(
            after(&[], &[object("Node", "a").reporting("Ready", "Unknown")], &[])
                .contains("no longer Ready: a")
        );
    }
}
