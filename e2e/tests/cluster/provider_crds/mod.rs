//! One cluster of each provider, on that provider's own CRDs. No provider's controller runs.

mod sample;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use capi_move_e2e::fleet::{self, crd};
use capi_move_e2e::state::State;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{id, items, text};
use futures::{StreamExt, stream};
use sample::{Fate, Placed, Sample};
use serde_json::{Value, json};

use crate::backups::backup;
use crate::lab::Lab;
use crate::restores::NO_NODES;
use crate::run::Run;
use crate::upstream::upstream;

crate::tests![each_providers_cluster_is_saved_restored_and_moved];

/// Names a folder with one file of CRDs for each provider; docs/testing.md has its layout.
const FOLDER: &str = "CAPI_MOVE_PROVIDER_CRDS";
/// Every move sees their cluster-scoped objects, so each has the lab to itself.
const ALONE: [&str; 3] = ["aws", "sidero", "vsphere"];

pub fn folder() -> Option<PathBuf> {
    std::env::var_os(FOLDER).filter(|folder| !folder.is_empty()).map(Into::into)
}

/// The providers, and a lab with the kinds of their samples. The target has dropped all but the stored versions.
async fn start() -> Result<(Vec<String>, Arc<Lab>)> {
    let folder = folder().with_context(|| format!("{FOLDER} is not set; see docs/testing.md"))?;
    let (mut providers, mut real) = (vec!["docker".to_owned()], upstream()?.crds("v1.13.4")?);
    real.retain(|crd| text(&crd["spec"]["names"]["kind"]).starts_with("Docker"));
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if let Some(provider) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".yaml")) {
            real.extend(fleet::documents(&std::fs::read_to_string(&path)?, &[])?);
            providers.push(provider.into());
        }
    }
    let samples = providers.iter().map(|provider| sample::read(provider, &[])).collect::<Result<Vec<_>>>()?;
    let used: BTreeSet<_> = samples.iter().flatten().map(|object| text(&object["kind"])).collect();
    real.retain(|crd| used.contains(text(&crd["spec"]["names"]["kind"])));
    let source = [fleet::crds()?, vec![crd("ipam.cluster.x-k8s.io", "IPAddressClaim")?], real].concat();
    let mut target = source.clone();
    for versions in target.iter_mut().filter_map(|crd| crd["spec"]["versions"].as_array_mut()) {
        versions.retain(|version| version["storage"] == true);
    }
    Ok((providers, Lab::start(source, target).await?))
}

async fn each_providers_cluster_is_saved_restored_and_moved() -> Result<()> {
    let (providers, lab) = start().await?;
    ensure!(providers.len() > ALONE.len() + 1, "{FOLDER} has the CRDs of only {providers:?}");
    let run = async |provider: &String| {
        try_provider(&lab, provider).await.err().map(|error| format!("{provider}: {error:#}"))
    };
    let (alone, together): (Vec<_>, Vec<_>) =
        providers.iter().partition(|name| ALONE.contains(&name.as_str()));
    let mut outcomes: Vec<_> = stream::iter(together).map(run).buffer_unordered(3).collect().await;
    outcomes.extend(stream::iter(alone).then(run).collect::<Vec<_>>().await);
    let failures: Vec<_> = outcomes.into_iter().flatten().collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    managers_outlive_a_dropped_version(&lab).await
}

fn succeeded(run: Run) -> Result<Run> {
    ensure!(run.code == Some(0), "it ended with {:?}\n{}{}", run.code, run.stderr, run.stdout);
    Ok(run)
}

async fn try_provider(lab: &Arc<Lab>, provider: &str) -> Result<()> {
    let sample = Sample::load(lab, provider).await?;
    let case = &sample.case;
    if provider == "kubevirt" {
        vms_on_the_source_refuse(&sample).await?;
    }
    is_found_without_its_rows(&sample, provider).await.context("without its rows")?;
    is_saved_and_restored(&sample).await.context("in a backup")?;

    let mut flags = "-o json".to_owned();
    if provider == "sidero" {
        // Its Servers have no namespace, so they stay on the source too.
        assert_eq!(case.run(&flags).await?.exits(1).errors(), ["shared-host"]);
        flags += " --skip-check shared-host:Server";
    }
    let run = succeeded(case.run(&flags).await?)?;
    let [all, _] = case.before();
    let (staying, travelling) =
        (sample.ids(|object| object.fate != Fate::Moved), sample.ids(Placed::travels));
    case.ensure_holds(
        &all.filtered(|id| staying.contains(&id)),
        &all.filtered(|id| travelling.contains(&id)),
    )
    .await?;
    for object in sample.objects.iter().filter(|object| object.fate == Fate::Named) {
        ensure!(run.stderr.contains(&object.shown()), "{} stays in silence", object.id);
    }
    ensure_no_needless_warning(&sample, provider, &run.json())?;
    take_outside_copies(&sample).await?;
    // Dependents first, or the garbage collector may be quicker.
    for object in Vec::from_iter(sample.outside()).into_iter().rev() {
        case.source().delete(&object.namespace, &object.id).await.context("it must stay on the source")?;
    }
    match provider {
        "digitalocean" => {
            let uids = [&all.0["Cluster/alpha"], &case.on_target("Cluster/alpha").await?]
                .map(|cluster| cluster["metadata"]["uid"].clone());
            let has_both =
                |finding: &Value| uids.iter().all(|uid| text(&finding["message"]).contains(text(uid)));
            ensure!(items(&run.json()["findings"]).iter().any(has_both), "no warning has both UIDs");
        }
        "sidero" => {
            let calls = case.wire.calls();
            let creates =
                calls.iter().filter(|call| call.is(Side::Target, "POST", "/server") && call.write.is_some());
            let mut kinds: Vec<_> =
                creates.map(|call| text(&call.body["kind"])).filter(|&kind| kind != "ServerClass").collect();
            kinds.dedup();
            ensure!(
                kinds == ["ServerBinding", "Server"].repeat(2),
                "the restore and the move made {kinds:?}"
            );
        }
        _ => {}
    }
    Ok(())
}

/// The general rules for ties must say nothing of a healthy cluster whose objects are all accounted for.
fn ensure_no_needless_warning(sample: &Sample, provider: &str, report: &Value) -> Result<()> {
    let has_named = sample.objects.iter().any(|object| object.fate == Fate::Named);
    for finding in items(&report["findings"]).iter().filter(|finding| finding["severity"] == "warning") {
        let is_needless = match text(&finding["check"]) {
            "left-behind" => !has_named,
            "renamed" => provider != "digitalocean",
            check => check == "provider-rule",
        };
        ensure!(!is_needless, "it warns: {}", finding["message"]);
    }
    Ok(())
}

/// Outside the namespace, the target has what travels and nothing else. It is deleted again for the next run.
async fn take_outside_copies(sample: &Sample) -> Result<()> {
    for object in sample.outside() {
        let copy = sample.case.target().get(&object.namespace, &object.id).await?;
        ensure!(copy.is_some() == object.travels(), "{} is meant to be {:?}", object.shown(), object.fate);
    }
    // Dependents come last in a sample, and must go before the garbage collector takes them.
    for object in Vec::from_iter(sample.outside().filter(|object| object.travels())).into_iter().rev() {
        sample.case.target().delete(&object.namespace, &object.id).await?;
    }
    Ok(())
}

/// By the general rules alone, all that should travel is in the plan or is named, and no decoy is in the plan.
async fn is_found_without_its_rows(sample: &Sample, provider: &str) -> Result<()> {
    let table: Value = serde_saphyr::from_str(include_str!("../../../../src/model/providers.yaml"))?;
    if table["providers"][provider].is_null() {
        return Ok(());
    }
    let profile = sample.case.path("profile");
    std::fs::write(&profile, format!("format: 1\nwithout: [{provider}]"))?;
    let mut flags = format!("--dry-run --profile {profile} -o json");
    if ["metal3", "sidero"].contains(&provider) {
        // Its host or binding stays, and names a machine that goes.
        assert_eq!(sample.case.run_alone(&flags, Side::Source).await?.exits(1).errors(), ["shared-host"]);
        flags += " --skip-check shared-host";
    }
    let run = sample.case.run_alone(&flags, Side::Source).await?;
    let report = succeeded(run)?.json();
    let members = items(&report["plan"]["units"]).iter().flat_map(|unit| items(&unit["objects"]));
    let planned: Vec<_> = items(&report["plan"]["shared"]).iter().chain(members).collect();
    for object in &sample.objects {
        let is_planned =
            planned.iter().any(|key| id(key) == object.id && key["namespace"] == object.namespace.as_str());
        let is_named = report["findings"].to_string().contains(&object.shown());
        ensure!(
            if object.travels() { is_planned || is_named } else { !is_planned },
            "{}: {}",
            object.shown(),
            report["findings"]
        );
    }
    Ok(())
}

/// Into another namespace, so that each reference that holds the namespace must change with it.
async fn is_saved_and_restored(sample: &Sample) -> Result<()> {
    let (case, own) = (&sample.case, &sample.case.namespace);
    let (folder, new) = (case.path("backup"), format!("restored-{own}"));
    succeeded(backup(case, &folder).await?)?;
    succeeded(
        case.run_alone(&format!("restore {folder} --to-namespace {new} {NO_NODES}"), Side::Target).await?,
    )?;
    let saved = case.before()[0].filtered(|id| sample.ids(Placed::travels).contains(&id));
    let renamed = json!(saved.0).to_string().replace(&format!("\"{own}\""), &format!("\"{new}\""));
    case.target().snapshot(&new).await?.ensure_same(&State(serde_json::from_str(&renamed)?))?;
    // The source still runs it.
    case.target().patch(&new, "Cluster/alpha", json!({"spec": {"paused": true}})).await?;
    take_outside_copies(sample).await
}

async fn vms_on_the_source_refuse(sample: &Sample) -> Result<()> {
    let (case, id) = (&sample.case, "KubevirtCluster/alpha");
    let spec = case.on_source(id).await?["spec"].take();
    case.patch_source(id, json!({"spec": {"infraClusterSecretRef": null}})).await?;
    case.run("").await?.exits(1).says("its VMs live on the source");
    ensure!(case.wire.writes() == 0);
    case.patch_source(id, json!({ "spec": spec })).await?;
    case.remember().await
}

async fn managers_outlive_a_dropped_version(lab: &Arc<Lab>) -> Result<()> {
    const OBJECT: &str = "DockerCluster/alpha";
    for may_read_the_crd in [true, false] {
        let case = Sample::load(lab, "docker").await?.case;
        let mut managers = items(&case.on_source(OBJECT).await?["metadata"]["managedFields"]).to_vec();
        managers.push(json!({
            "manager": "older", "operation": "Update", "apiVersion": "infrastructure.cluster.x-k8s.io/v1beta1",
            "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:labels": {}}},
        }));
        case.patch_source(OBJECT, json!({"metadata": {"managedFields": managers}})).await?;
        case.hook(move |_, call: Call| {
            let denial = json!({"kind": "Status", "message": "it is forbidden: User \"u\" cannot get"});
            let is_denied = !may_read_the_crd
                && call.is(Side::Target, "GET", "/customresourcedefinitions/dockerclusters");
            std::future::ready(Ok(if is_denied { Verdict::reply(403, denial) } else { Verdict::Pass }))
        });
        let run = case.run("").await?.exits(0);
        let copy = case.on_target(OBJECT).await?;
        let names: BTreeSet<_> =
            items(&copy["metadata"]["managedFields"]).iter().map(|entry| text(&entry["manager"])).collect();
        assert_eq!(names == ["lab", "capi-topology", "older"].into(), may_read_the_crd, "{names:?}");
        assert_eq!(run.mentions("has lost the field managers capi-topology, lab, older"), !may_read_the_crd);
    }
    Ok(())
}
