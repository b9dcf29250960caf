//! Namespaces that `-A` works on side by side, and the class that they share. It needs a lab to itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side};
use rustix::process::Signal;
use serde_json::json;

use crate::case::{Case, is_deleting, object};
use crate::lab::Lab;
use crate::repositories::offline;
use crate::run::Run;
use crate::take_over::is_unpause;

crate::tests![namespaces_share_one_limit_and_their_class_outlives_a_kill];

struct Neighbourhood {
    library: Arc<Case>,
    /// Every run goes through the wire of the first.
    tenants: Vec<Arc<Case>>,
}

async fn namespaces_share_one_limit_and_their_class_outlives_a_kill() -> Result<()> {
    let lab = Lab::private(Vec::new()).await?;
    let (library, mut tenants) = (Case::on(lab.clone(), fleet::shared()?[..2].to_vec()).await?, Vec::new());
    for _ in 0..4 {
        let objects = [fleet::shared()?[2..].to_vec(), fleet::cluster("alpha")?].concat();
        let tenant = Case::on(lab.clone(), objects).await?;
        let class = json!({"spec": {"topology": {"classRef": {"namespace": library.namespace}}}});
        tenant.patch_source("Cluster/alpha", class).await?;
        tenant.remember().await?;
        tenants.push(tenant);
    }
    let all = Neighbourhood { library, tenants };
    all.a_drill_leaves_nothing().await?;
    all.an_abort_leaves_no_copy_of_the_class().await?;
    all.a_killed_move_is_finished_two_at_a_time().await?;
    all.one_that_needs_anothers_secret_is_not_moved_beside_it().await
}

impl Neighbourhood {
    fn cases(&self) -> impl Iterator<Item = &Arc<Case>> {
        self.tenants.iter().chain([&self.library])
    }

    async fn run(&self, arguments: &str) -> Result<Run> {
        let [from, to] = self.tenants[0].kubeconfigs.each_ref().map(|path| path.display());
        offline(&self.tenants[0], &format!("{arguments} -A --from {from} --to {to} --lock-term 3s")).await
    }

    async fn kill_at(
        &self,
        flags: &str,
        moment: impl Fn(&Call) -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        self.tenants[0].once(moment, async |case| case.signal(Signal::KILL));
        assert!(self.run(&format!("--max-paused 2 {flags}")).await?.was_killed());
        Ok(())
    }

    async fn a_drill_leaves_nothing(&self) -> Result<()> {
        self.run("drill").await?.exits(0);
        for case in self.cases() {
            case.ensure_as_before().await?;
        }
        Ok(())
    }

    async fn an_abort_leaves_no_copy_of_the_class(&self) -> Result<()> {
        self.kill_at("", |call| {
            let mark = call.body["metadata"]["annotations"]["capi-move/copy"].as_str();
            call.is(Side::Target, "PATCH", "/labmachinetemplates/")
                && mark.is_some_and(|mark| mark.contains(','))
        })
        .await?;
        self.library.on_target("ClusterClass/small").await?;
        self.run("abort").await?.exits(0);
        for case in self.cases() {
            case.ensure_as_before().await?;
        }
        Ok(())
    }

    async fn a_killed_move_is_finished_two_at_a_time(&self) -> Result<()> {
        let earlier = self.tenants[0].wire.calls().len();
        // The third namespace gets that far only if the first two watch for their rollouts beside it.
        let deletes = AtomicUsize::new(0);
        let is_third = move |call: &Call| is_deleting(call) && deletes.fetch_add(1, Ordering::SeqCst) == 2;
        self.kill_at("--observe 1h", is_third).await?;
        self.run("--max-paused 2").await?.exits(0);
        for case in self.cases() {
            case.ensure_moved().await?;
        }
        let (mut paused, mut most) = (std::collections::HashSet::new(), 0);
        for call in &self.tenants[0].wire.calls()[earlier..] {
            if call.is_pause() {
                paused.insert(call.path.clone());
            } else if is_unpause(call) {
                paused.remove(&call.path);
            }
            most = paused.len().max(most);
        }
        assert_eq!(most, 2);
        Ok(())
    }

    async fn one_that_needs_anothers_secret_is_not_moved_beside_it(&self) -> Result<()> {
        let (owner, reader) = (&self.tenants[1], &self.tenants[2]);
        for (case, more) in [(owner, vec![object("Secret/login", &["Cluster/beta"])]), (reader, Vec::new())] {
            let mut objects = [fleet::cluster("beta")?, more].concat();
            objects.retain(|object| object["kind"] != "ClusterResourceSetBinding");
            fleet::load(case.source(), &case.namespace, objects).await?;
            case.patch_source("Cluster/beta", json!({"spec": {"topology": null}})).await?;
        }
        let reference = json!({"spec": {"secretRef": {"name": "login", "namespace": owner.namespace}}});
        reader.patch_source("LabCluster/beta", reference).await?;
        self.run("").await?.exits(0).says("as one needs an object that the other moves");
        assert!(owner.on_target("Secret/login").await?["metadata"]["annotations"].is_null());
        assert!(owner.on_source("Secret/login").await.is_err());
        reader.on_target("Cluster/beta").await.map(drop)
    }
}
