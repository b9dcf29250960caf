//! Clusters that take hosts or addresses from one stock. If one of them has a Node that the backup does not
//! know, any of the others could be given that Node's host or address, or release it as its own.

use std::collections::{BTreeMap, BTreeSet};

use super::{Check, Finding};
use crate::model::{Key, Snapshot, hosts};
use crate::plan::Unit;

/// The Clusters that draw on each stock. A pool is known by its key, and a namespace's hosts by a key with no name.
#[derive(Default)]
pub struct Stocks(BTreeMap<Key, BTreeSet<Key>>);

impl Stocks {
    /// `saved` tells which pools have no namespace.
    pub fn add(&mut self, unit: &Unit, saved: &Snapshot) {
        for member in &unit.members {
            let pools =
                member.pools().map(|pool| saved.referent(pool).map_or(pool, |found| &found.key).clone());
            let hosts = hosts::is_host(member).then(|| member.kind.key(&member.key.namespace, ""));
            for stock in pools.chain(hosts) {
                self.0.entry(stock).or_default().extend(unit.clusters().map(|cluster| cluster.key.clone()));
            }
        }
    }

    /// The other Clusters that draw on a stock of this one's.
    pub fn rivals_of(&self, cluster: &Key) -> BTreeSet<&Key> {
        let its_own = self.0.values().filter(|users| users.contains(cluster));
        its_own.flatten().filter(|&user| user != cluster).collect()
    }
}

pub fn waits_for(cluster: &Key, stale: &Key) -> Finding {
    let message = format!(
        "takes hosts or addresses from the same stock as {stale}, which has or may have a Node that the backup \
         does not know. Unpaused, it could image that Node's host again, or be given its address"
    );
    Check::Nodes.error(message, format!("put {stale} right first, and restore again")).about(cluster)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::{claimed_host, object};
    use crate::plan::samples::snapshot;

    #[test]
    fn rivals_have_hosts_in_one_namespace_or_claims_on_one_pool() {
        let claim = |kind: &str| {
            let pool = json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": kind, "name": "p"});
            object("IPAddressClaim", "c").with("/spec/poolRef", pool)
        };
        let (saved, mut stocks) = (snapshot(&[object("GlobalInClusterIPPool", "p")]), Stocks::default());
        for (namespace, name, member) in [
            ("fleet", "a", claimed_host("h")),
            ("fleet", "a", claim("GlobalInClusterIPPool")),
            ("fleet", "a", claim("InClusterIPPool")),
            ("fleet", "same-hosts", claimed_host("h")),
            ("fleet", "in-a-cloud", object("Machine", "m")),
            ("far", "same-pool", claim("GlobalInClusterIPPool")),
            ("far", "other-hosts", claimed_host("h")),
            ("far", "other-pool", claim("InClusterIPPool")),
        ] {
            let members =
                [object("Cluster", name), member].map(|each| each.with("/metadata/namespace", namespace));
            stocks.add(&Unit { name: name.into(), members: members.into() }, &saved);
        }
        let rivals = stocks.rivals_of(&object("Cluster", "a").key);
        assert_eq!(
            BTreeSet::from_iter(rivals.iter().map(|key| key.name.as_str())),
            ["same-hosts", "same-pool"].into()
        );
    }
}
