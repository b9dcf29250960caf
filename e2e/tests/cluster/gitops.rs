//! Flux, Argo CD and other writers, on both sides. Only their objects are here, and not their controllers.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::wire::Side::{self, Source, Target};
use capi_move_e2e::{items, text};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, is_copying, is_last_delete, object, with};
use crate::lab::Lab;
use crate::restores::NO_NODES;
use crate::run::Run;

crate::tests![
    each_tool_is_handed_over_by_the_flag_and_with_kubectl,
    a_writer_that_cannot_be_seen_takes_the_operators_word
];

/// A file with the real CRDs of the three kinds, to use in place of schemaless ones.
const CRDS: &str = "CAPI_MOVE_GITOPS_CRDS";
const KINDS: [(&str, &str); 3] = [
    ("kustomize.toolkit.fluxcd.io", "Kustomization"),
    ("helm.toolkit.fluxcd.io", "HelmRelease"),
    ("argoproj.io", "Application"),
];
const SKIP_RECONCILE: &str = "argocd.argoproj.io/skip-reconcile";
const FLAG: &str = "--hand-over-gitops";

/// Clusters that one object applies, which is live on both sides.
struct Synced {
    case: Arc<Case>,
    namespace: String,
    id: String,
}

impl Synced {
    async fn new(lab: &Arc<Lab>, (group, kind): (&str, &str), clusters: &[&str]) -> Result<Self> {
        let mut objects = fleet::shared()?;
        for cluster in clusters {
            objects.extend(fleet::cluster(cluster)?);
        }
        let case = Case::on(lab.clone(), objects).await?;
        let (namespace, id) = (format!("ops-{}", case.namespace), format!("{kind}/site"));
        let (path, repository) =
            (format!("./{namespace}"), json!({"kind": "GitRepository", "name": "fleet"}));
        let spec = match kind {
            "Kustomization" => {
                json!({"interval": "1m", "prune": true, "path": path, "sourceRef": repository})
            }
            "HelmRelease" => {
                json!({"interval": "1m", "chart": {"spec": {"chart": path, "sourceRef": repository}}})
            }
            _ => json!({
                "project": "default", "source": {"repoURL": "file:///fleet", "path": path},
                "destination": {"name": "in-cluster"}, "syncPolicy": {"automated": {"prune": true}},
            }),
        };
        for plane in [case.source(), case.target()] {
            plane.create_namespace(&namespace).await?;
            plane.create(&namespace, with(object(&id, &[]), &["spec"], spec.clone())).await?;
        }
        for name in clusters {
            let tracking = format!("{namespace}_site:cluster.x-k8s.io/Cluster:{}/{name}", case.namespace);
            let metadata = match kind {
                "Application" => json!({"annotations": {"argocd.argoproj.io/tracking-id": tracking}}),
                _ => {
                    json!({"labels": {format!("{group}/name"): "site", format!("{group}/namespace"): namespace}})
                }
            };
            case.patch_source(&format!("Cluster/{name}"), json!({"metadata": metadata})).await?;
        }
        case.remember().await?;
        Ok(Self { case, namespace, id })
    }

    async fn on(&self, side: Side) -> Result<Value> {
        self.case.plane(side).object(&self.namespace, &self.id).await
    }

    /// On the source, and on the target.
    async fn suspended(&self) -> Result<[bool; 2]> {
        let is_suspended = |it: Value| {
            it["spec"]["suspend"] == true || it["metadata"]["annotations"][SKIP_RECONCILE] == "true"
        };
        Ok([self.on(Source).await?, self.on(Target).await?].map(is_suspended))
    }

    async fn has_marks(&self, side: Side) -> Result<bool> {
        Ok(self.on(side).await?["metadata"]["annotations"].to_string().contains("capi-move"))
    }

    /// Runs each command of a report whose purpose begins so, and returns how many there were.
    async fn follow(&self, run: &Run, purpose: &str) -> Result<usize> {
        let report = run.json();
        let steps: Vec<_> = items(&report["nextSteps"])
            .iter()
            .filter(|it| text(&it["purpose"]).starts_with(purpose))
            .collect();
        for step in &steps {
            self.case.paste(text(&step["command"])).await?.exits(0);
        }
        Ok(steps.len())
    }
}

async fn each_tool_is_handed_over_by_the_flag_and_with_kubectl() -> Result<()> {
    let crds = match std::env::var(CRDS) {
        Ok(file) => fleet::documents(&std::fs::read_to_string(file)?, &[])?,
        Err(_) => {
            KINDS.iter().map(|(group, kind)| crd(group, kind).map(unlabelled)).collect::<Result<_>>()?
        }
    };
    let lab = &Lab::private(crds).await?;
    try_join_all(KINDS.map(async |kind| tokio::try_join!(by_hand(lab, kind), by_the_flag(lab, kind))))
        .await?;
    tokio::try_join!(a_lifted_suspension_undoes_the_move(lab), a_restore_waits_for_the_target(lab)).map(drop)
}

async fn by_hand(lab: &Arc<Lab>, kind: (&str, &str)) -> Result<()> {
    let synced = Synced::new(lab, kind, &["alpha"]).await?;
    let refused = synced.case.run("-o json").await?.exits(1).says("is live on the target");
    assert_eq!(refused.errors(), ["gitops"; 2]);
    synced.case.ensure_untouched().await?;
    assert_eq!(synced.follow(&refused, "To suspend").await?, 2);

    let moved = synced.case.run("-o json").await?.exits(0);
    assert_eq!(synced.suspended().await?, [true, true]);
    assert_eq!(
        [synced.follow(&moved, "Never resume").await?, synced.follow(&moved, "To resume").await?],
        [1, 1]
    );
    assert_eq!(synced.suspended().await?, [true, false]);
    synced.case.ensure_moved().await
}

async fn by_the_flag(lab: &Arc<Lab>, kind: (&str, &str)) -> Result<()> {
    let synced = Synced::new(lab, kind, &["alpha", "beta"]).await?;
    let case = &synced.case;
    case.kill_with(FLAG, is_copying).await?;
    assert_eq!(synced.suspended().await?, [true, true]);
    case.run("abort").await?.exits(0).says("Never resume");
    assert_eq!((synced.suspended().await?, synced.has_marks(Source).await?), ([false, true], false));
    case.ensure_as_before().await?;

    // On either side it would now create the other's Cluster.
    case.run(&format!("{FLAG} --cluster alpha")).await?.exits(0).says("suspended on both sides until");
    assert_eq!(synced.suspended().await?, [true, true]);

    case.kill_with(FLAG, is_last_delete).await?;
    assert_eq!(synced.suspended().await?, [true, true]);
    case.run("").await?.exits(0).says("Never resume");
    assert_eq!(synced.suspended().await?, [true, false]);
    assert!(!synced.has_marks(Source).await? && !synced.has_marks(Target).await?);
    case.ensure_moved().await
}

async fn a_lifted_suspension_undoes_the_move(lab: &Arc<Lab>) -> Result<()> {
    let synced = Synced::new(lab, KINDS[0], &["alpha"]).await?;
    let installing = synced.case.run(&format!("{FLAG} --init-command true")).await?.exits(1).says("[gitops]");
    assert!(!installing.mentions("running the init command"));
    synced.case.once(is_copying, async |case| {
        let resume = json!({"spec": {"suspend": false}});
        case.source().patch(&format!("ops-{}", case.namespace), "Kustomization/site", resume).await.map(drop)
    });
    assert_eq!(synced.case.run(&format!("{FLAG} -o json")).await?.exits(1).errors(), ["gitops"]);
    synced.case.ensure_as_before().await
}

async fn a_restore_waits_for_the_target(lab: &Arc<Lab>) -> Result<()> {
    let synced = Synced::new(lab, KINDS[0], &["alpha"]).await?;
    let (case, folder) = (&synced.case, synced.case.path("backup"));
    backup(case, &format!("{folder} --no-pause")).await?.exits(0).says("does not hold Flux's Kustomization");
    case.count_source_as_lost().await;
    let restore = format!("restore {folder} {NO_NODES} -o json");
    let refused = case.run_alone(&restore, Target).await?.exits(1);
    assert_eq!(refused.errors(), ["gitops"]);
    let installing = case.run_alone(&format!("{restore} --init-command true"), Target).await?.exits(1);
    assert!(installing.errors() == ["gitops"] && !installing.mentions("running the init command"));
    assert_eq!(synced.follow(&refused, "To suspend").await?, 1);
    case.run_alone(&restore, Target).await?.exits(0).says("only once every Cluster that it applies");
    Ok(())
}

async fn a_writer_that_cannot_be_seen_takes_the_operators_word() -> Result<()> {
    let case = Case::new().await?;
    let tracking = format!("site:cluster.x-k8s.io/Cluster:{}/alpha", case.namespace);
    case.source()
        .annotate(&case.namespace, "Cluster/alpha", "argocd.argoproj.io/tracking-id", Some(&tracking))
        .await?;
    case.source()
        .annotate(&case.namespace, "Secret/alpha-ca", "cert-manager.io/certificate-name", Some("ca"))
        .await?;
    case.remember().await?;
    let refused = case.run(&format!("{FLAG} --skip-check gitops -o json")).await?.exits(1);
    assert_eq!(refused.errors(), ["other-writer"; 2]);
    case.ensure_untouched().await?;
    let report = refused.says("Argo CD's Application site").says("Certificate").json();
    let skips: Vec<_> =
        items(&report["findings"]).iter().filter_map(|finding| finding["skip"].as_str()).collect();
    case.run(&format!("--skip-check {}", skips.join(","))).await?.exits(0);
    case.ensure_moved().await
}
