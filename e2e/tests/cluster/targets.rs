//! A target that is empty, that lacks controllers, or that has been given some objects ahead of the move.

use anyhow::Result;
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::plane::free_port;
use capi_move_e2e::wire::Side;
use serde_json::json;

use crate::backups::backup;
use crate::case::{Case, object, with};
use crate::lab::Lab;
use crate::repositories::offline;
use crate::restores::NO_NODES;
use crate::webhook;

crate::tests![
    an_empty_target_is_one_error_and_is_filled_with_kubectl,
    a_created_namespace_keeps_its_labels,
    an_equal_secret_is_reused_and_gets_its_labels,
];

async fn an_empty_target_is_one_error_and_is_filled_with_kubectl() -> Result<()> {
    let operator = |kind| crd("operator.cluster.x-k8s.io", kind).map(unlabelled);
    let operators = vec![operator("CoreProvider")?, operator("InfrastructureProvider")?];
    let lab = Lab::start([fleet::crds()?, operators.clone()].concat(), operators).await?;
    let providers = [("CoreProvider/cluster-api", "v1.13.4"), ("InfrastructureProvider/lab", "v0.2.0")];
    let installed = |id, version| with(object(id, &[]), &["status", "installedVersion"], version);
    fleet::load(&lab.source, "default", providers.map(|(id, version)| installed(id, version)).into()).await?;
    let case = Case::on(lab, [fleet::shared()?, fleet::cluster("alpha")?].concat()).await?;
    let flags = "--core cluster-api:v1.13.4 --bootstrap - --control-plane - --infrastructure lab:v0.2.0";
    let line = format!("CLUSTER_TOPOLOGY=true clusterctl init {flags}");

    let repository = format!("--repo {}", case.path("repository"));
    backup(&case, &format!("{repository} --no-pause")).await?.exits(0);
    offline(&case, &format!("backups show {repository}")).await?.exits(0).says(&line);
    let restore = format!("restore {repository} {NO_NODES} -o json");
    for refused in [case.run("-o json").await?, case.run_alone(&restore, Side::Target).await?] {
        assert_eq!(refused.exits(1).says(&format!("{line} --kubeconfig ")).errors(), ["kind-served"]);
    }

    let (crds, script) = (case.path("crds.json"), case.path("init"));
    std::fs::write(&crds, json!({"apiVersion": "v1", "kind": "List", "items": fleet::crds()?}).to_string())?;
    std::fs::write(&script, format!("echo \"installing $CAPI_MOVE_PROVIDERS\" && kubectl apply -f {crds}"))?;
    let with_init = async |words: &str| {
        let mut command = case.bare_command(&format!(
            "{words} --to {} --provider-timeout 20s",
            case.kubeconfigs[1].display()
        ))?;
        command.env("PATH", std::env::var("PATH")?).arg("--init-command").arg(format!("sh {script}"));
        anyhow::Ok(case.execute(command).await?.says(&format!("installing {flags}")))
    };
    case.stop_audit("the target's kinds come only with the command").await?;
    with_init(&format!("{restore} --hold --skip-check controllers")).await?.exits(0);
    case.run_alone("abort", Side::Target).await?.exits(0);

    // The CRDs are there now, and one of the source's providers has a webhook.
    let client = json!({"url": format!("https://127.0.0.1:{}", free_port())});
    let mut hooks = webhook::configuration(&case.namespace, &["CREATE"], &["labmachines"], client);
    hooks["webhooks"][0]["name"] = "default.labmachine.infrastructure.cluster.x-k8s.io".into();
    hooks["webhooks"][0]["failurePolicy"] = "Ignore".into();
    case.source().create("", hooks.clone()).await?;
    fleet::load(case.target(), "default", vec![installed(providers[0].0, "v1.12.0")]).await?;
    let refused = case.run("-o json").await?.exits(1).says("older than v1.13.4");
    assert_eq!(
        refused.says("clusterctl init --infrastructure lab:v0.2.0").errors(),
        ["provider", "provider", "controllers"]
    );

    case.target().create("", hooks).await?;
    with_init(&format!("--from {} --skip-check provider", case.kubeconfigs[0].display())).await?.exits(0);
    Ok(())
}

async fn a_created_namespace_keeps_its_labels() -> Result<()> {
    let objects = [fleet::shared()?, fleet::cluster("alpha")?].concat();
    let case = Case::without_target_namespace(Lab::common().await?, objects).await?;
    let level = "pod-security.kubernetes.io/enforce";
    let labels = json!({"metadata": {"labels": {level: "restricted"}}});
    case.source().patch("", &format!("Namespace/{}", case.namespace), labels).await?;
    let (repository, renamed) =
        (format!("--repo {}", case.path("repository")), format!("as-{}", case.namespace));
    backup(&case, &format!("{repository} --no-pause")).await?.exits(0);
    case.run("").await?.exits(0);
    let restore = format!("restore {repository} --to-namespace {renamed} --hold {NO_NODES}");
    case.run_alone(&restore, Side::Target).await?.exits(0);
    for name in [&case.namespace, &renamed] {
        let created = case.target().object("", &format!("Namespace/{name}")).await?;
        assert_eq!(
            created["metadata"]["labels"],
            json!({"kubernetes.io/metadata.name": name, level: "restricted"})
        );
    }
    Ok(())
}

async fn an_equal_secret_is_reused_and_gets_its_labels() -> Result<()> {
    let case = Case::new().await?;
    let labels = json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "alpha"}}});
    let original = case.patch_source("Secret/alpha-ca", labels).await?;
    let ahead = json!({"kind": "Secret", "metadata": {"name": "alpha-ca"}, "type": original["type"], "data": original["data"]});
    let ahead = case.target().create(&case.namespace, ahead).await?;
    case.run("").await?.exits(0);
    let copy = case.on_target("Secret/alpha-ca").await?["metadata"].take();
    assert_eq!((&copy["uid"], &copy["labels"]), (&ahead["metadata"]["uid"], &original["metadata"]["labels"]));
    assert!(!copy.to_string().contains("capi-move"));
    Ok(())
}
