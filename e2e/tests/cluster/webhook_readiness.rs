//! Webhooks behind Services, with the real EndpointSlice controllers.
//!
//! The API server never calls these webhooks, so no endpoint address is ever dialled.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::wire::Side;
use capi_move_e2e::{fleet, items, until};
use serde_json::{Value, json};

use crate::case::{Case, object, with};
use crate::lab::{INFRASTRUCTURE, Lab};
use crate::webhook;

crate::tests![
    each_thing_that_a_webhook_lacks_is_named_in_turn,
    a_service_that_gains_and_loses_its_selector_is_followed,
    a_conversion_webhook_counts_only_when_versions_differ,
];

fn client(case: &Case, authority: bool) -> Value {
    let bundle = authority.then(|| BASE64_STANDARD.encode(case.target().authority.pem()));
    json!({"service": {"namespace": case.namespace, "name": "hook"}, "caBundle": bundle})
}

async fn register(case: &Case, resource: &str, authority: bool) -> Result<()> {
    let mut configuration =
        webhook::configuration(&case.namespace, &["CREATE"], &[resource], client(case, authority));
    configuration["webhooks"][0]["matchConditions"] = json!([{"name": "never", "expression": "false"}]);
    let _ = case.target().delete("", &format!("MutatingWebhookConfiguration/{}", case.namespace)).await;
    case.target().create("", configuration).await.map(drop)
}

async fn add_service(case: &Case, port: u16) -> Result<()> {
    let service =
        with(object("Service/hook", &[]), &["spec", "ports"], json!([{"name": "hook", "port": port}]));
    case.target().create(&case.namespace, service).await?;
    case.target().create(&case.namespace, object("Endpoints/hook", &[])).await.map(drop)
}

async fn set_endpoints(case: &Case, state: &str, port: &str) -> Result<()> {
    let subsets = json!([{state: [{"ip": "192.0.2.1"}], "ports": [{"name": port, "port": 9443}]}]);
    case.target().patch(&case.namespace, "Endpoints/hook", json!({ "subsets": subsets })).await?;
    until_mirrored(case, |slice| {
        slice["ports"][0]["name"] == port
            && slice["endpoints"][0]["conditions"]["ready"] == (state == "addresses")
    })
    .await
}

async fn until_mirrored(case: &Case, holds: impl Fn(&Value) -> bool) -> Result<()> {
    let slices = async || case.target().list(&case.namespace, "EndpointSlice").await.unwrap();
    until("the Endpoints are mirrored", || async { slices().await.iter().any(&holds) }).await
}

async fn refuses(case: &Case, words: &str) -> Result<()> {
    assert_eq!(case.run("--webhook-timeout 0s -o json").await?.exits(1).says(words).errors(), ["webhook"]);
    Ok(())
}

async fn each_thing_that_a_webhook_lacks_is_named_in_turn() -> Result<()> {
    let case = Case::new().await?;
    register(&case, "machinepools", false).await?;
    case.run("--dry-run").await?.exits(0);
    register(&case, "machines", false).await?;
    refuses(&case, "has no CA bundle").await?;
    register(&case, "machines", true).await?;
    refuses(&case, "/hook does not exist").await?;
    add_service(&case, 8443).await?;
    refuses(&case, "has no port 443").await?;
    case.target()
        .patch(&case.namespace, "Service/hook", json!({"spec": {"ports": [{"name": "hook", "port": 443}]}}))
        .await?;
    set_endpoints(&case, "addresses", "metrics").await?;
    refuses(&case, "no ready endpoint for port 443 (0 of 0").await?;
    set_endpoints(&case, "notReadyAddresses", "hook").await?;
    let mut twin = case.target().list(&case.namespace, "EndpointSlice").await?.swap_remove(0);
    twin["metadata"] = json!({"name": "twin", "labels": {"kubernetes.io/service-name": "hook"}});
    assert_eq!(items(&twin["endpoints"]).len(), 1);
    case.target().create(&case.namespace, twin).await?;
    refuses(&case, "(0 of 1 addresses)").await?;
    case.ensure_untouched().await?;

    let seen = case.wire.calls().len();
    let come_up = async {
        let looks = || {
            case.wire.calls()[seen..]
                .iter()
                .filter(|call| call.is(Side::Target, "GET", "/endpointslices"))
                .count()
        };
        until("it has looked twice", || async { looks() > 1 }).await?;
        set_endpoints(&case, "addresses", "hook").await
    };
    tokio::try_join!(case.run(""), come_up)?.0.exits(0).says("waiting, since");
    case.ensure_moved().await
}

async fn a_service_that_gains_and_loses_its_selector_is_followed() -> Result<()> {
    let case = Case::new().await?;
    register(&case, "machines", true).await?;
    add_service(&case, 443).await?;
    set_endpoints(&case, "addresses", "hook").await?;
    case.run("--dry-run --webhook-timeout 0s").await?.exits(0);
    case.target()
        .patch(&case.namespace, "Service/hook", json!({"spec": {"selector": {"app": "no-pod-has-this"}}}))
        .await?;
    refuses(&case, "no ready endpoint").await?;
    case.target().patch(&case.namespace, "Service/hook", json!({"spec": {"selector": null}})).await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn a_conversion_webhook_counts_only_when_versions_differ() -> Result<()> {
    let lab = Lab::private(vec![fleet::crd(INFRASTRUCTURE, "Widget")?]).await?;
    let case = Case::on(
        lab,
        [fleet::shared()?, fleet::cluster("alpha")?, vec![object("Widget/x", &["Cluster/alpha"])]].concat(),
    )
    .await?;
    let crd = format!("CustomResourceDefinition/widgets.{INFRASTRUCTURE}");
    let old = case.target().object("", &crd).await?["spec"]["versions"][0].take();
    // The Service does not exist, so there is no address that the API server could dial.
    let conversion = json!({"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": client(&case, true)}});
    case.target().patch("", &crd, json!({"spec": {"conversion": conversion}})).await?;
    case.run("--dry-run --webhook-timeout 0s").await?.exits(0);
    let versions = [with(old.clone(), &["storage"], false), with(old, &["name"], "v2")];
    case.target().patch("", &crd, json!({"spec": {"versions": versions}})).await?;
    refuses(&case, "conversion webhook of widgets").await
}
