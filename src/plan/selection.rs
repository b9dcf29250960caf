//! Which units and shared objects a move takes, and which of those stay on the source too.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::Serialize;

use super::Pins;
use super::graph::{Flags, Node};
use super::layout::{Follow, Layout, below};
use crate::model::capi::{self, CLUSTER, CLUSTER_CLASS};
use crate::model::rules::Trait;
use crate::model::{Key, Object};

/// Why a shared object stays on the source as well. `-o json` prints these words.
#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize)]
pub enum Kept {
    #[serde(rename = "it is referred to, but nothing in the move owns it")]
    Borrowed,
    #[serde(rename = "it or its owner is cluster-scoped")]
    ClusterScoped,
    #[serde(rename = "its ClusterClass is in another namespace")]
    ForeignClass,
    #[serde(rename = "a Cluster that stays uses its ClusterClass")]
    ClassInUse,
    #[serde(rename = "Clusters in other namespaces may use it")]
    MaybeUsedFromAfar,
    #[serde(rename = "a Cluster that stays allocates from it")]
    PoolInUse,
    #[serde(rename = "a Cluster that stays uses it")]
    InUse,
    #[serde(rename = "a host that stays uses it")]
    UsedByHost,
    #[serde(rename = "a Cluster that stays may use it")]
    MaybeInUse,
}

impl std::fmt::Display for Kept {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

pub struct Selection<'a> {
    layout: &'a Layout<'a>,
    namespace: &'a str,
    pins: &'a Pins,
    unchosen: HashSet<&'a str>,
    taken: Flags,
    /// What would be taken if nothing were guessed. Nothing else may leave the source.
    declared: Flags,
    guessed_afar: HashSet<Node>,
    needed_by_staying: Flags,
    needed_by_staying_hosts: Flags,
    /// Pools and hosts, and all under them.
    exclusive: Flags,
    pools: Flags,
    foreign_classes: Flags,
    classes_in_use: Flags,
    /// What Clusters in other namespaces, whose objects are not read, may be using.
    used_from_afar: Flags,
    has_neighbours: bool,
}

impl<'a> Selection<'a> {
    pub fn new(layout: &'a Layout<'a>, namespace: &'a str, staying: &[Object], pins: &'a Pins) -> Self {
        let graph = &layout.graph;
        let clusters = graph.nodes(|object| object.is(CLUSTER));
        let units_where = |wanted: &dyn Fn(&Object) -> bool| -> HashSet<_> {
            clusters
                .iter()
                .filter(|&&node| wanted(graph.object(node)))
                .filter_map(|&node| layout.unit(node))
                .collect()
        };
        let chosen = units_where(&|cluster| pins.takes(&cluster.key.name));
        let unchosen = &units_where(&|_| true) - &chosen;
        let known: HashSet<_> = staying.iter().map(|cluster| &cluster.key).collect();
        let neighbours = &unchosen | &units_where(&|cluster| known.contains(&cluster.key));
        let is_in = |units: &HashSet<&str>, node| layout.unit(node).is_some_and(|unit| units.contains(unit));

        let staying_members = layout.nodes(|node| is_in(&neighbours, node));
        let named_by_staying = layout.needs(staying_members.clone(), Follow::Declared);
        let exclusive = below(graph, graph.nodes(|object| object.has(Trait::Exclusive)));
        // Nothing says who uses it, so a provider may read it in a way that no rule knows of.
        let is_untied = |node: Node| {
            let is_anothers =
                capi::cluster_name(graph.object(node)).is_some_and(|name| unchosen.contains(name));
            let has_known_users =
                layout.common.has(node) || exclusive.has(node) || layout.is_under_a_cluster(node);
            !(has_known_users || is_anothers || named_by_staying.has(node))
        };
        let chosen_members = layout.nodes(|node| is_in(&chosen, node));
        let needed_by_chosen = layout.needs(chosen_members, Follow::GuessesToo);
        // The last Cluster takes what is left, as a move of the whole namespace would have.
        let roots = layout.nodes(|node| match layout.unit(node) {
            Some(unit) => !unchosen.contains(unit),
            None if pins.shared.contains(&graph.object(node).key) => true,
            None if !layout.is_moving(node) => false,
            None if unchosen.is_empty() => true,
            // A copy just in case would give a network or a spare host two controllers.
            None if layout.managed.has(node) => needed_by_chosen.has(node),
            None => is_untied(node),
        });
        // An object of another namespace may have been read only because of a guess, whatever its labels.
        let guessed = layout.needs(layout.guessed(), Follow::GuessesToo);
        let is_declared = |&node: &Node| {
            let key = &graph.object(node).key;
            !guessed.has(node)
                || ["", namespace].contains(&key.namespace.as_str())
                || pins.shared.contains(key)
        };
        let declared = layout.needs(roots.iter().copied().filter(is_declared).collect(), Follow::Declared);
        let guessed_afar = layout.nodes(|node| !is_declared(&node)).into_iter().collect();

        let remaining = || {
            staying.iter().chain(
                clusters.iter().filter(|&&node| is_in(&unchosen, node)).map(|&node| graph.object(node)),
            )
        };
        let used: Vec<_> = remaining().filter_map(|cluster| graph.node(&capi::class_of(cluster)?)).collect();
        let foreign = graph.nodes(|object| object.is(CLUSTER_CLASS) && object.key.namespace != namespace);
        let has_far_clusters = remaining().any(|cluster| cluster.key.namespace != namespace);
        let identities = graph.nodes(|object| has_far_clusters && object.key.kind.ends_with("Identity"));
        let taken = layout.needs(roots, Follow::GuessesToo);
        let staying_hosts = layout.nodes(|node| layout.is_host(node) && !taken.has(node));
        let pools = layout.nodes(|node| graph.object(node).has(Trait::Exclusive) && !layout.is_host(node));
        Self {
            needed_by_staying_hosts: layout.needs(staying_hosts, Follow::GuessesToo),
            pools: below(graph, pools),
            used_from_afar: layout.needs([identities, used.clone()].concat(), Follow::GuessesToo),
            has_neighbours: remaining().any(|cluster| cluster.key.namespace == namespace),
            classes_in_use: below(graph, used),
            foreign_classes: below(graph, foreign),
            layout,
            namespace,
            pins,
            unchosen,
            taken,
            declared,
            guessed_afar,
            needed_by_staying: layout.needs(staying_members, Follow::GuessesToo),
            exclusive,
        }
    }

    pub fn takes(&self, node: Node) -> bool {
        self.taken.has(node)
    }

    /// Whether an object that is taken would not be without a guess.
    pub fn is_guessed(&self, node: Node) -> bool {
        !self.declared.has(node)
    }

    pub fn takes_unit(&self, name: &str) -> bool {
        !self.unchosen.contains(name)
    }

    pub fn reason_to_keep(&self, node: Node) -> Option<Kept> {
        let key = &self.layout.graph.object(node).key;
        let borrowed = self.pins.borrowed.contains(key)
            || self.is_guessed(node)
            || self.guessed_afar.contains(&node)
            || !(self.layout.is_moving(node) || self.pins.shared.contains(key));
        let exclusive = self.exclusive.has(node) || self.layout.managed.has(node);
        let needed = self.needed_by_staying.has(node);
        let reasons = [
            (borrowed, Kept::Borrowed),
            (self.layout.global.has(node), Kept::ClusterScoped),
            (self.foreign_classes.has(node), Kept::ForeignClass),
            (self.classes_in_use.has(node), Kept::ClassInUse),
            (key.namespace != self.namespace, Kept::MaybeUsedFromAfar),
            (self.pools.has(node) && needed, Kept::PoolInUse),
            (needed, Kept::InUse),
            (self.needed_by_staying_hosts.has(node), Kept::UsedByHost),
            (self.used_from_afar.has(node), Kept::MaybeUsedFromAfar),
            (self.pins.lent.contains(key), Kept::MaybeInUse),
            (self.has_neighbours && !exclusive && !self.is_in_class(node), Kept::MaybeInUse),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// Whether it is a class or serves only classes, whose users are known exactly.
    fn is_in_class(&self, node: Node) -> bool {
        let graph = &self.layout.graph;
        let mut owners = graph.owners(node).peekable();
        graph.object(node).is(CLUSTER_CLASS)
            || (owners.peek().is_some() && owners.all(|owner| graph.object(owner).is(CLUSTER_CLASS)))
    }

    /// Whether an object that is not taken has the label of a Cluster that is, or such an owner.
    pub fn leaves_behind(&self, node: Node) -> bool {
        let (graph, object) = (&self.layout.graph, self.layout.graph.object(node));
        let label = object.label(capi::CLUSTER_NAME);
        let cluster = label.and_then(|name| graph.node(&Key::new(CLUSTER, &object.key.namespace, name)));
        graph.owners(node).chain(cluster).any(|upper| self.takes(upper))
    }

    /// Whether an object that is not taken is one that no Cluster which stays is known to need.
    pub fn is_stray(&self, node: Node) -> bool {
        let object = self.layout.graph.object(node);
        // It waits for the last Cluster, and may yet serve one that goes now in a way that no rule knows of.
        let is_held_back = self.layout.managed.has(node) && !self.exclusive.has(node);
        let moves_later = self.layout.is_moving(node) && !is_held_back;
        object.key.namespace == self.namespace
            && !(object.kind.is_data() || moves_later || self.needed_by_staying.has(node))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::capi::{MOVE, MOVE_HIERARCHY};
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::{choosing, fates, fates_with};

    /// Of a move of `a` alone, out of `a` and `b`.
    fn fates_beside(b: Object, others: &[Object]) -> String {
        let a = object("Cluster", "a").with("/spec/topology/class", "used");
        fates_with(&[&[a, b], others].concat(), &[], &choosing("a"))
    }

    #[test]
    fn beside_a_cluster_that_stays_a_labelled_object_is_copied_only_if_nobody_is_known_to_use_it() {
        let b = object("Cluster", "b").with("/spec/secretName", "theirs");
        let labelled = |object: Object| object.labelled(MOVE, "");
        let objects = [
            labelled(object("Secret", "unknown")),
            labelled(object("Secret", "theirs")),
            labelled(object("Secret", "named")).labelled(capi::CLUSTER_NAME, "b"),
            of_group("metal3.io", "BareMetalHost", "spare"),
            object("ClusterClass", "idle"),
        ];
        assert_eq!(fates_beside(b, &objects), "a:a unknown:kept");
    }

    #[test]
    fn beside_a_cluster_that_stays_only_a_class_and_its_own_templates_leave() {
        let class = object("ClusterClass", "used");
        let labelled = object("Widget", "other").labelled(MOVE_HIERARCHY, "");
        let objects = [
            object("BoxTemplate", "own").owned_by(&class),
            object("BoxTemplate", "both").owned_by(&class).owned_by(&labelled),
            class,
            labelled,
        ];
        assert_eq!(
            fates_beside(object("Cluster", "b"), &objects),
            "a:a both:kept other:kept own:shared used:shared"
        );
    }

    #[test]
    fn what_a_clusters_host_shares_with_a_spare_one_is_kept_and_brings_no_spare() {
        let metal3 = |kind, name| of_group("metal3.io", kind, name);
        let host = |name, cluster: Option<&str>| {
            let host = metal3("BareMetalHost", name).with("/spec/bmc/credentialsName", "bmc");
            cluster.map_or(host.clone(), |cluster| host.owned_by(&object("Cluster", cluster)))
        };
        for neighbours_host in [None, Some("b")] {
            let hosts = [host("own", Some("a")), host("spare", None), host("third", neighbours_host)];
            let (mut schema, mut bmc) = (metal3("FirmwareSchema", "schema"), object("Secret", "bmc"));
            let mut objects = hosts.to_vec();
            for (host, name) in hosts.iter().zip(["own-settings", "spare-settings", "third-settings"]) {
                let settings = metal3("HostFirmwareSettings", name).owned_by(host);
                schema = schema.owned_by(&settings);
                bmc = bmc.owned_by(host);
                objects.push(settings);
            }
            objects.extend([schema, bmc]);
            assert_eq!(
                fates_beside(object("Cluster", "b"), &objects),
                "a:a bmc:kept own-settings:a own:a schema:kept"
            );
            // Once `a` has moved and `b` has been undone, `b` still needs no spare.
            let mut pins = choosing("a");
            pins.shared.insert(hosts[1].key.clone());
            let rest = fates_with(&[&objects[..], &[object("Cluster", "b")]].concat(), &[], &pins);
            assert!(rest.contains("spare:shared"), "{rest}");
            let whole = fates(&[&objects[..], &[object("Cluster", "a"), object("Cluster", "b")]].concat());
            assert!(
                whole.contains("spare-settings:shared spare:shared") && !whole.contains("kept"),
                "{whole}"
            );
        }
    }

    #[test]
    fn nothing_leaves_another_namespace() {
        let far = |kind, name| object(kind, name).labelled(MOVE, "").with("/metadata/namespace", "provider");
        let objects = [far("Secret", "key"), far("ConfigMap", "map")];
        assert_eq!(fates(&objects), "key:kept map:kept");
        let naming = json!({"kind": "Box", "name": "box", "namespace": "other"});
        let adopted = object("Box", "box").with("/metadata/namespace", "other");
        assert_eq!(
            fates(&[object("Cluster", "a").with("/spec/infrastructureRef", naming), adopted]),
            "a:a box:kept"
        );
    }

    #[test]
    fn a_guess_keeps_an_object_on_the_source_and_never_takes_one_from_it() {
        let (a, b, class) = (object("Cluster", "a"), object("Cluster", "b"), object("ClusterClass", "idle"));
        let naming =
            |owner: &Object, spec| of_group("boxes.test", "Box", "box").owned_by(owner).with("/spec", spec);
        let template = of_group("boxes.test", "BoxTemplate", "t").owned_by(&class);
        assert_eq!(
            fates_beside(b.clone(), &[naming(&a, json!({"templateName": "t"})), template, class]),
            "a:a box:a idle:kept t:kept"
        );
        let owned = object("Secret", "s").owned_by(&a);
        assert_eq!(fates_beside(b.clone(), &[naming(&b, json!({"loginSecret": "s"})), owned]), "a:a s:kept");
        let far = object("Secret", "s").labelled(MOVE, "").with("/metadata/namespace", "far");
        assert_eq!(fates(&[naming(&a, json!({"loginSecret": "far/s"})), far, a.clone()]), "a:a box:a s:kept");
        let server = of_group("boxes.test", "BoxServer", "s").owned_by(&a);
        assert_eq!(fates(&[naming(&b, json!({"serverName": "s"})), server, a, b]), "a:a b:b box:b s:a");
    }

    #[test]
    fn what_only_staying_clusters_own_is_not_copied_and_a_staying_cluster_never_is() {
        let (b, c) = (object("Cluster", "b"), object("Cluster", "c"));
        let naming = json!({"apiGroup": capi::CORE, "kind": "Machine", "name": "theirs"});
        let objects = [
            object("Widget", "common").owned_by(&b).owned_by(&c),
            object("Machine", "theirs").owned_by(&b).with("/spec/secretName", "read"),
            object("Secret", "read"),
            object("Box", "own").owned_by(&object("Cluster", "a")).with("/spec/peerRef", naming),
            c,
        ];
        assert_eq!(fates_beside(b, &objects), "a:a own:a");
    }
}
