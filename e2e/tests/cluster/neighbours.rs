//! Namespaces that `-A` works on side by side, and the class that they share. It needs a lab to itself.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side, Verdict};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::case::{Case, fence_of, is_copying, is_deleting, object, with};
use crate::lab::Lab;
use crate::repositories::offline;
use crate::restores::refusal;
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
    all.an_interrupt_undoes_them_all().await?;
    all.an_abort_leaves_no_copy_of_the_class().await?;
    all.what_outlives_a_journal_is_found().await?;
    all.a_namespace_that_is_stuck_holds_up_no_other().await?;
    all.a_killed_move_is_finished_two_at_a_time().await?;
    all.one_that_needs_anothers_secret_moves_before_it().await
}

fn is_lift(call: &Call) -> bool {
    call.is(Side::Source, "PATCH", "/clusters/") && !call.is_pause()
}

async fn add_beta(case: &Case, more: Vec<Value>) -> Result<()> {
    let mut objects = [fleet::cluster("beta")?, more].concat();
    objects.retain(|object| object["kind"] != "ClusterResourceSetBinding");
    fleet::load(case.source(), &case.namespace, objects).await?;
    case.patch_source("Cluster/beta", json!({"spec": {"topology": null}})).await.map(drop)
}

impl Neighbourhood {
    fn cases(&self) -> impl Iterator<Item = &Arc<Case>> {
        self.tenants.iter().chain([&self.library])
    }

    async fn run(&self, arguments: &str) -> Result<Run> {
        let [from, to] = self.tenants[0].kubeconfigs.each_ref().map(|path| path.display());
        offline(&self.tenants[0], &format!("{arguments} -A --from {from} --to {to} --lock-term 3s")).await
    }

    fn refuse(&self, is_refused: impl Fn(&Call) -> bool + Send + Sync + 'static) {
        self.tenants[0]
            .hook(move |_, call| ready(Ok(if is_refused(&call) { refusal() } else { Verdict::Pass })));
    }

    async fn ensure_as_before(&self) -> Result<()> {
        for case in self.cases() {
            case.ensure_as_before().await?;
        }
        Ok(())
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
        self.ensure_as_before().await
    }

    async fn an_interrupt_undoes_them_all(&self) -> Result<()> {
        self.tenants[0].once(is_copying, async |case| case.signal(Signal::INT));
        self.run("--max-paused 3").await?.exits(1).says("interrupted");
        self.ensure_as_before().await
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
        self.ensure_as_before().await
    }

    /// A kill at the very end leaves a fence or a lock, and no journal that would lead `-A` to it.
    async fn what_outlives_a_journal_is_found(&self) -> Result<()> {
        let (fenced, locked) = (&self.tenants[1], &self.tenants[2]);
        let [policy, _] = fence_of(&fenced.namespace);
        let rule = json!({"apiGroups": ["none.test"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["*"]});
        let spec =
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "true"}]});
        fenced.source().create("", with(object(&policy, &[]), &["spec"], spec)).await?;
        let spec = json!({"holderIdentity": "a run that was killed", "leaseDurationSeconds": 1});
        locked
            .target()
            .create(&locked.namespace, with(object("Lease/capi-move", &[]), &["spec"], spec))
            .await?;

        let shown = self.run("status").await?.exits(0);
        shown.says(&format!("capi-move-fence-{}", fenced.namespace)).says("a run that was killed");
        self.run("abort").await?.exits(0);
        self.ensure_as_before().await
    }

    async fn a_namespace_that_is_stuck_holds_up_no_other(&self) -> Result<()> {
        let (first, second) = (&self.tenants[0], &self.tenants[1]);
        for tenant in [first, second] {
            tenant.patch_source("Cluster/alpha", json!({"metadata": {"labels": {"early": "yes"}}})).await?;
            tenant.remember().await?;
        }
        self.refuse(|call| call.write.is_some() && (is_copying(call) || is_lift(call)));
        let stopped = self.run("-l early").await?.exits(3);

        first
            .hook(async |_, call| Ok(if call.side == Side::Target { Verdict::Reset } else { Verdict::Pass }));
        self.run("--retry-budget 0s").await?.exits(3);

        let mut names = [&first.namespace, &second.namespace];
        names.sort();
        let stuck = format!("/{}/", names[0]);
        self.refuse(move |call| call.write.is_some() && is_lift(call) && call.path.contains(&stuck));
        let aborted = self.run("abort").await?.exits(3);
        aborted.shows(&format!("{}/alpha paused", names[0])).shows(&format!("{}/alpha running", names[1]));

        first.wire.set_hook(None);
        let undo = stopped.command("Or, to undo");
        assert!(undo.starts_with(&format!("for namespace in {} {};", names[0], names[1])), "{undo}");
        first.paste(&undo).await?.exits(0);
        self.ensure_as_before().await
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

    async fn one_that_needs_anothers_secret_moves_before_it(&self) -> Result<()> {
        let (owner, reader, other) = (&self.tenants[1], &self.tenants[2], &self.tenants[3]);
        add_beta(owner, vec![object("Secret/login", &["Cluster/beta"])]).await?;
        add_beta(reader, Vec::new()).await?;
        let reference = json!({"spec": {"secretRef": {"name": "login", "namespace": owner.namespace}}});
        reader.patch_source("LabCluster/beta", reference).await?;
        let readers = format!("/{}/", reader.namespace);
        let (copies, journal) = (format!("{readers}labmachines"), format!("{readers}configmaps"));
        self.refuse(move |call| {
            call.write.is_some()
                && (call.path.ends_with(&copies) || (is_lift(call) && call.path.contains(&readers)))
        });
        self.run("").await?.exits(3).says("/login, which").says("still needs on the source");

        // The reader is stuck, and a rerun goes on with what does not depend on it.
        add_beta(other, Vec::new()).await?;
        self.run("").await?.exits(3).says("still needs on the source");
        other.on_target("Cluster/beta").await?;

        self.refuse(move |call| call.path.contains(&journal));
        self.run("").await?.exits(3).says("starting no other namespace");
        owner.on_source("Secret/login").await?;

        self.tenants[0].wire.set_hook(None);
        self.run("abort").await?.exits(0);
        let canary = format!("moving the canary first: {}/beta", reader.namespace);
        self.run("--canary 1 --no-wait").await?.exits(0).says(&canary);
        assert!(owner.on_target("Secret/login").await?["metadata"]["annotations"].is_null());
        assert!(owner.on_source("Secret/login").await.is_err());
        reader.on_target("Cluster/beta").await.map(drop)
    }
}
