//! `--skip-check`, narrowed as each finding prints it.

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side};
use capi_move_e2e::{fleet, items, text};
use serde_json::json;

use crate::case::{Case, object, with};
use crate::run::Run;

crate::tests![
    one_odd_machine_does_not_switch_a_check_off_for_the_fleet,
    a_silent_object_and_a_pruned_field_are_skipped_one_by_one,
    a_stop_is_waived_for_its_own_cluster_alone,
];

/// What the text gives after the first error's remedy.
fn offered(run: &Run) -> String {
    let rest = run
        .stderr
        .split_once("to go on all the same: --skip-check ")
        .unwrap_or_else(|| panic!("{}", run.stderr))
        .1;
    format!("--skip-check {}", rest.lines().next().unwrap())
}

async fn one_odd_machine_does_not_switch_a_check_off_for_the_fleet() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    for machine in ["Machine/alpha-cp/status", "Machine/beta-cp/status"] {
        case.patch_source(machine, json!({"status": {"nodeRef": null}})).await?;
    }
    let first = offered(&case.run("").await?.exits(1));
    assert_eq!(first, format!("--skip-check provisioning:Machine/{}/alpha-cp", case.namespace));
    let report = case.run(&format!("{first} -o json")).await?.exits(1).json();
    let error = items(&report["findings"]).iter().find(|finding| finding["severity"] == "error").unwrap();
    assert_eq!(error["object"]["name"], "beta-cp");
    case.run("--skip-check rbac:Secret").await?.exits(2).says("only be skipped whole");
    case.ensure_untouched().await?;
    case.run(&format!("{first},{}", text(&error["skip"]))).await?.exits(0);
    case.ensure_moved().await
}

async fn a_silent_object_and_a_pruned_field_are_skipped_one_by_one() -> Result<()> {
    let widget = with(object("Widget/odd", &["Cluster/alpha"]), &["spec", "colour"], "red");
    let case = Case::with(vec![with(
        widget,
        &["status", "conditions"],
        json!([{"type": "Paused", "status": "False"}]),
    )])
    .await?;
    let elsewhere = "--skip-check pause-ack:Machine,target-accepts:Widget/other";
    let first = offered(&case.run(&format!("--pause-timeout 3s {elsewhere}")).await?.exits(1));
    let second = offered(&case.run(&format!("--pause-timeout 3s {elsewhere} {first}")).await?.exits(1));
    let mut forms = [first, second];
    forms.sort();
    assert_eq!(
        forms,
        ["pause-ack", "target-accepts"]
            .map(|check| format!("--skip-check {check}:Widget/{}/odd", case.namespace))
    );
    case.ensure_as_before().await?;
    case.stop_audit("the field is given up").await?;
    case.run(&forms.join(" ")).await?.exits(0);
    case.on_target("Widget/odd").await.map(drop)
}

async fn a_stop_is_waived_for_its_own_cluster_alone() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(|call: &Call| call.is(Side::Source, "DELETE", "/clusters/")).await?;
    case.stop_audit("the only copy of a Secret is deleted").await?;
    case.force_delete(Side::Target, "Secret/alpha-ca").await?;
    let form = offered(&case.run("--skip-check whole-copy:Cluster/beta").await?.exits(3));
    assert_eq!(form, format!("--skip-check whole-copy:Cluster/{}/alpha", case.namespace));
    assert!(case.is_paused(Side::Target, "Cluster/alpha").await?);
    case.run(&form).await?.exits(0);
    assert!(!case.is_paused(Side::Target, "Cluster/alpha").await?);
    Ok(())
}
