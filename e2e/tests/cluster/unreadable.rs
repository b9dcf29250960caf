//! What a backup and the follower cannot read or do not save, and a source whose CA is rotated.

use std::fs;

use anyhow::Result;
use capi_move_e2e::certificates::Authority;
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::plane::free_port;
use capi_move_e2e::until;
use serde_json::json;

use crate::case::{Case, object};
use crate::lab::{INFRASTRUCTURE, Lab};
use crate::repositories::offline;

crate::tests![one_namespaces_trouble_costs_no_other_its_backup];

async fn one_namespaces_trouble_costs_no_other_its_backup() -> Result<()> {
    let lab = Lab::private(vec![crd(INFRASTRUCTURE, "Widget")?, unlabelled(crd("dns.lab.test", "Record")?)])
        .await?;
    let with = |id| {
        anyhow::Ok(
            [fleet::shared()?, fleet::cluster("alpha")?, vec![object(id, &["Cluster/alpha"])]].concat(),
        )
    };
    let (case, broken) =
        (Case::on(lab.clone(), with("Record/api")?).await?, Case::on(lab, with("Widget/old")?).await?);
    case.stop_audit("the source cannot be listed").await?;
    let (source, from) = (case.source(), case.source().file("kubeconfig"));
    // The plane's own kubeconfig stays as it is for its controllers.
    let kubeconfig = case.path("kubeconfig");
    fs::copy(from, &kubeconfig)?;
    let places = [
        case.path("folder"),
        format!("--repo {}", case.path("repository")),
        format!("--repo {}", case.path("followed")),
    ];
    let line = |place: &str| format!("backup -A --no-pause --retry-budget 1s --from {kubeconfig} {place}");
    let follower =
        Follower::start(case.unscoped_command(&format!("{} --follow", line(&places[2])))?, case.path("log"))?;
    follower.until_healthy().await?;
    for place in &places[..2] {
        offline(&case, &line(place)).await?.exits(0);
    }
    let unsaved = format!("the backup lacks Record {}/api", case.namespace);
    assert!(follower.log().contains(&unsaved), "{}", follower.log());
    for place in &places {
        offline(&case, &format!("restore --dry-run {place}")).await?.exits(0).says(&unsaved);
    }

    // The Widget is stored at the version before, and the webhook that would convert it is down.
    let mut versions = crd(INFRASTRUCTURE, "Widget")?["spec"]["versions"].take();
    let mut newer = versions[0].clone();
    newer["name"] = "v2".into();
    versions[0]["storage"] = false.into();
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": {"url": format!("https://127.0.0.1:{}", free_port())}});
    let spec =
        json!({"versions": [versions[0], newer], "conversion": {"strategy": "Webhook", "webhook": webhook}});
    source
        .patch("", &format!("CustomResourceDefinition/widgets.{INFRASTRUCTURE}"), json!({ "spec": spec }))
        .await?;
    let gap = format!("namespace {} is in the backup as it was earlier", broken.namespace);
    follower.until_unhealthy(&gap).await?;
    fleet::load(source, &case.namespace, vec![object("Secret/newer", &["Cluster/alpha"])]).await?;
    let has_newer = async |place: &str| {
        offline(&case, &format!("graph {place}")).await.unwrap().exits(0).mentions("newer")
    };
    until("the follower stores the other namespace", || has_newer(&places[2])).await?;
    offline(&case, &line(&places[0])).await?.exits(1).says("conversion webhook");
    assert!(
        has_newer(
            &places[0].replace(
                &format!("{}-folder", case.namespace),
                &format!("partial-{}-folder", case.namespace)
            )
        )
        .await
    );
    offline(&case, &line(&places[1])).await?.exits(1).says(&gap);
    assert!(has_newer(&places[1]).await);
    source
        .patch(
            "",
            &format!("CustomResourceDefinition/widgets.{INFRASTRUCTURE}"),
            json!({"spec": {"conversion": {"strategy": "None", "webhook": null}}}),
        )
        .await?;
    follower.until_healthy().await?;

    a_rotated_ca_is_outlived(&case, &follower, &kubeconfig).await?;
    follower.stop().await
}

async fn a_rotated_ca_is_outlived(case: &Case, follower: &Follower, kubeconfig: &str) -> Result<()> {
    let (source, authority) = (case.source(), Authority::new()?);
    let mut config = source.config(source.port, capi_move_e2e::client::ADMIN_TOKEN);
    config["clusters"][0]["cluster"]["certificate-authority-data"] = json!(null);
    config["clusters"][0]["cluster"]["certificate-authority"] = case.path("ca.crt").into();
    let issued = authority.issue()?;
    source.kill_api_server();
    fs::write(source.file("tls.crt"), issued.certificate)?;
    fs::write(source.file("tls.key"), issued.key)?;
    let rotation = async {
        follower.until_unhealthy("certificate").await?;
        fs::write(case.path("ca.crt"), authority.pem())?;
        fs::write(kubeconfig, config.to_string())?;
        follower.until_healthy().await
    };
    // The lab's own client knows only the old CA, so it never sees the server ready.
    tokio::select! {
        rotated = rotation => rotated,
        started = source.start_api_server() => started,
    }
}
