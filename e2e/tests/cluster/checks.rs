//! Each check refuses what it should, and lets through what it should.

use anyhow::Result;
use capi_move_e2e::wire::{Side, Verdict};
use capi_move_e2e::{fleet, items, until};
use serde_json::{Value, json};

use crate::case::{Case, is_copying, object, with};
use crate::lab::Lab;
use crate::{roles, webhook};

crate::tests![
    one_cluster_by_two_addresses_is_refused,
    all_findings_come_at_once_before_any_write,
    work_in_flight_is_waited_out_or_skipped,
    an_unsteady_api_server_is_refused,
    flux_must_be_suspended,
    a_different_namesake_is_refused_and_a_cluster_is_never_adopted,
    an_identical_namesake_is_reused_and_survives_an_undo,
    a_skipped_conflict_overwrites_nothing_and_loses_nothing,
    a_pruned_field_or_a_rejected_object_is_named_and_all_is_undone,
    what_a_webhook_adds_is_reported_and_what_it_changes_fails,
    a_refused_delete_is_found_before_the_commit,
    a_refusal_that_delete_for_move_ends_is_passed_over,
    a_class_that_cannot_be_deleted_stays_whole_on_the_source,
    the_documented_roles_are_enough_and_each_verb_is_needed,
];

async fn one_cluster_by_two_addresses_is_refused() -> Result<()> {
    let case = Case::new().await?;
    let direct = case.source().file("kubeconfig");
    for command in ["move", "abort"] {
        case.run(&format!("{command} --to {}", direct.display()))
            .await?
            .exits(1)
            .says("are the same cluster");
    }
    case.ensure_untouched().await
}

async fn all_findings_come_at_once_before_any_write() -> Result<()> {
    let case = Case::with(vec![object("Relic/old", &["Cluster/alpha"])]).await?;
    case.patch_source("Machine/alpha-cp/status", json!({"status": {"nodeRef": null}})).await?;
    case.patch_source("LabControlPlane/alpha", json!({"spec": {"replicas": 3}})).await?;
    let patches = json!([{"name": "tag", "definitions": [{"jsonPatches": [{"valueFrom": {"variable": "builtin.cluster.uid"}}]}]}]);
    case.patch_source("ClusterClass/small", json!({"spec": {"patches": patches}})).await?;
    case.target().create(&case.namespace, object("Secret/alpha-ca", &[])).await?;
    fleet::load(
        case.source(),
        &case.namespace,
        vec![with(
            object("Widget/going", &["Cluster/alpha"]),
            &["metadata", "finalizers"],
            json!(["lab.test/slow"]),
        )],
    )
    .await?;
    case.source().delete(&case.namespace, "Widget/going").await?;
    case.remember().await?;
    for flags in ["-o json", "-o json --dry-run"] {
        let run = case.run(flags).await?.exits(1).says("does not serve Relic").says("it serves v2");
        assert_eq!(
            run.errors(),
            ["kind-served", "conflict", "deleting", "provisioning", "in-flight", "will-roll"]
        );
    }
    case.ensure_untouched().await
}

async fn work_in_flight_is_waited_out_or_skipped() -> Result<()> {
    let (waited, skipped) = (Case::new().await?, Case::new().await?);
    for case in [&waited, &skipped] {
        case.patch_source("LabControlPlane/alpha/status", json!({"status": {"replicas": 2}})).await?;
    }
    waited.run("--wait-ready 1s").await?.exits(1).says("replicas is 2 of 1");
    let seen = waited.wire.calls().len();
    let scale_down = async {
        let listings = || {
            waited.wire.calls()[seen..]
                .iter()
                .filter(|call| call.is(Side::Source, "GET", "/labcontrolplanes"))
                .count()
        };
        until("it has looked twice", || async { listings() > 1 }).await?;
        waited.patch_source("LabControlPlane/alpha/status", json!({"status": {"replicas": 1}})).await
    };
    tokio::try_join!(waited.run("--wait-ready 2m"), scale_down)?.0.exits(0).says("waiting, since");
    skipped.run("--skip-check in-flight").await?.exits(0).says("[in-flight, skipped]");
    waited.ensure_moved().await.and(skipped.ensure_moved().await)
}

async fn an_unsteady_api_server_is_refused() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |case, call| {
        let is_probe = |call: &capi_move_e2e::wire::Call| call.is(Side::Target, "GET", "/kube-system");
        let misses =
            is_probe(&call) && case.wire.calls().iter().filter(|call| is_probe(call)).count() % 2 == 0;
        Ok(if misses { Verdict::reply(503, "") } else { Verdict::Pass })
    });
    assert_eq!(
        case.run("--stable-for 20s --retry-budget 2s -o json").await?.exits(1).errors(),
        ["api-stable"]
    );
    case.ensure_untouched().await?;
    case.run("--skip-check api-stable").await?.exits(0);
    case.ensure_moved().await
}

async fn flux_must_be_suspended() -> Result<()> {
    let case = Case::new().await?;
    let labels = json!({"kustomize.toolkit.fluxcd.io/name": "site", "kustomize.toolkit.fluxcd.io/namespace": case.namespace});
    case.patch_source("Cluster/alpha", json!({"metadata": {"labels": labels}})).await?;
    case.run("--dry-run").await?.exits(1).says("cannot tell whether Flux");
    case.source().create(&case.namespace, object("Kustomization/site", &[])).await?;
    case.run("").await?.exits(1).says("flux suspend kustomization site");
    case.patch_source("Kustomization/site", json!({"spec": {"suspend": true}})).await?;
    assert!(!case.run("").await?.exits(0).mentions("gitops"));
    Ok(())
}

async fn a_different_namesake_is_refused_and_a_cluster_is_never_adopted() -> Result<()> {
    let case = Case::new().await?;
    let live = with(object("Secret/alpha-ca", &[]), &["stringData", "tls.key"], "another key");
    fleet::load(case.target(), &case.namespace, vec![live, fleet::cluster("alpha")?.swap_remove(0)]).await?;
    case.remember().await?;
    let run = case
        .run("--skip-check conflict -o json")
        .await?
        .exits(1)
        .says("differs at data.tls.key")
        .says("is not this move's copy");
    assert_eq!(run.errors(), ["conflict"; 2]);
    case.ensure_untouched().await
}

async fn an_identical_namesake_is_reused_and_survives_an_undo() -> Result<()> {
    let case = Case::new().await?;
    let mut held = [fleet::shared()?, fleet::cluster("alpha")?].concat();
    held.retain(|object| {
        ["Secret", "LabMachineTemplate", "ClusterResourceSet"].iter().any(|kind| object["kind"] == *kind)
    });
    for object in &mut held {
        object["metadata"].as_object_mut().unwrap().remove("ownerReferences");
    }
    fleet::load(case.target(), &case.namespace, held).await?;
    case.remember().await?;
    let held = case.before()[1].clone();

    case.kill_at(is_copying).await?;
    case.run("abort").await?.exits(0);
    case.target().await_garbage_collector().await?;
    case.ensure_as_before().await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await?;
    assert_eq!(case.states().await?[1].filtered(|id| held.0.contains_key(id)).uids(), held.uids());
    Ok(())
}

async fn a_skipped_conflict_overwrites_nothing_and_loses_nothing() -> Result<()> {
    let case = Case::new().await?;
    case.target()
        .create(&case.namespace, with(object("ConfigMap/network", &[]), &["data", "manifest.yaml"], "theirs"))
        .await?;
    case.run("").await?.exits(1).says("--skip-check conflict");
    case.expect_to_stay(&["ConfigMap/network"]).await;
    case.run("--skip-check conflict").await?.exits(0).says("stay on the source too");
    assert_eq!(case.on_target("ConfigMap/network").await?["data"]["manifest.yaml"], "theirs");
    case.states().await?[0].ensure_same(&case.before()[0].filtered(|id| !id.contains("alpha")))
}

async fn a_pruned_field_or_a_rejected_object_is_named_and_all_is_undone() -> Result<()> {
    for (field, words, skipped) in [
        ("colour", "would be pruned by the target: unknown field \"spec.colour\"", 0),
        ("size", "spec.size", 1),
    ] {
        let widget = with(object("Widget/odd", &["Machine/alpha-cp"]), &["spec", field], 101);
        let case = Case::without_target_namespace(
            Lab::common().await?,
            [fleet::shared()?, fleet::cluster("alpha")?, vec![widget]].concat(),
        )
        .await?;
        case.run("--dry-run").await?.exits(1).says(words).says("not checked");
        case.ensure_untouched().await?;
        case.run("").await?.exits(1).says(&format!("Widget {}/odd", case.namespace)).says(words);
        case.ensure_as_before().await?;
        let namespace = case.target().get("", &format!("Namespace/{}", case.namespace)).await?;
        assert!(namespace.is_none_or(|namespace| namespace["metadata"]["deletionTimestamp"].is_string()));
        case.stop_audit("the operator accepts a copy that lacks a field").await?;
        case.run("--skip-check target-accepts").await?.exits(skipped);
    }
    Ok(())
}

async fn what_a_webhook_adds_is_reported_and_what_it_changes_fails() -> Result<()> {
    let case = Case::new().await?;
    let port = webhook::register(case.target(), &case.namespace, "LabMachine").await?;
    let answer = |machine: &Value| {
        let field = if machine["spec"]["cores"] == 2 { "cores" } else { "disk" };
        webhook::patching(json!([{"op": "add", "path": format!("/spec/{field}"), "value": 64}]))
    };
    let _server = webhook::serve(case.target(), port, answer).await?;
    for flags in ["--dry-run", ""] {
        case.run(flags).await?.exits(1).says("loses or changes spec.cores");
        case.ensure_as_before().await?;
    }
    case.patch_source("LabMachine/alpha-cp", json!({"spec": {"cores": 4}})).await?;
    case.run("").await?.exits(0).says("gains spec.disk");
    assert_eq!(case.on_target("LabMachine/alpha-cp").await?["spec"], json!({"cores": 4, "disk": 64}));
    Ok(())
}

async fn a_refused_delete_is_found_before_the_commit() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    webhook::guard(
        case.source(),
        &case.namespace,
        "DELETE",
        "Machine",
        "oldObject.metadata.name != 'beta-cp'",
    )
    .await?;
    assert_eq!(
        case.run("--dry-run -o json").await?.exits(1).says("it is protected").errors(),
        ["source-delete"]
    );
    case.ensure_untouched().await?;
    let report = case.run("-o json").await?.exits(1).says("it is protected").json();
    let places: Vec<_> =
        items(&report["clusters"]).iter().map(|cluster| [&cluster["name"], &cluster["location"]]).collect();
    assert_eq!(places, [["alpha", "target"], ["beta", "source"]]);
    case.ensure_only_moved("alpha").await?;

    case.source().delete("", &format!("ValidatingAdmissionPolicyBinding/{}", case.namespace)).await?;
    until("the policy is lifted", || async { case.run("--dry-run").await.unwrap().code == Some(0) }).await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn a_refusal_that_delete_for_move_ends_is_passed_over() -> Result<()> {
    let case = Case::new().await?;
    let marked = "'clusterctl.cluster.x-k8s.io/delete-for-move' in oldObject.metadata.annotations";
    webhook::guard(case.source(), &case.namespace, "DELETE", "LabMachine", marked).await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn a_class_that_cannot_be_deleted_stays_whole_on_the_source() -> Result<()> {
    let case = Case::new().await?;
    webhook::guard(case.source(), &case.namespace, "DELETE", "ClusterClass", "false").await?;
    case.run("").await?.exits(0).says("stay on the source too");
    case.ensure_only_moved("alpha").await
}

async fn the_documented_roles_are_enough_and_each_verb_is_needed() -> Result<()> {
    let case = Case::new().await?;
    let user = case.namespace.as_str();
    let roles = roles::grant(&case, roles::LEAST).await?;
    let role = format!("Role/capi-move-{user}");
    let dry_run_exits = async |code| {
        until("RBAC has caught up", || async { case.run("--dry-run").await.unwrap().code == Some(code) })
            .await
    };
    for verb in ["get", "list", "create", "update", "patch", "delete"] {
        let mut rules = roles[2]["rules"].clone();
        for rule in rules.as_array_mut().unwrap() {
            rule["verbs"].as_array_mut().unwrap().retain(|held| held != verb);
        }
        rules.as_array_mut().unwrap().retain(|rule| rule["verbs"] != json!([]));
        for plane in [case.source(), case.target()] {
            plane.patch(user, &role, json!({ "rules": rules })).await?;
        }
        dry_run_exits(1).await?;
        let run = case.run("-o json").await?.exits(1).says(&format!("{verb} "));
        assert!(
            run.errors().iter().all(|check| check == "rbac")
                && run.mentions("the source")
                && run.mentions("the target"),
            "{}",
            run.stderr
        );
    }
    case.ensure_untouched().await?;
    for plane in [case.source(), case.target()] {
        plane.patch(user, &role, json!({ "rules": roles[2]["rules"] })).await?;
    }
    dry_run_exits(0).await?;
    case.kill_at(is_copying).await?;
    case.run("status").await?.exits(0);
    case.run("abort").await?.exits(0);
    case.ensure_as_before().await?;
    case.run("").await?.exits(0).says("RBAC hides them");
    case.ensure_moved().await
}
