//! `--cluster`, `-l` and `--to-namespace`.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::state::State;
use capi_move_e2e::wire::{Call, Side};
use serde_json::json;

use crate::case::{Case, is_copying, object, with};

crate::tests![
    one_by_one_ends_as_together_and_those_that_stay_are_not_touched,
    a_choice_outlives_a_kill,
    an_unknown_name_or_a_split_pool_is_refused,
    to_namespace_rewrites_the_references_and_nothing_else,
    a_class_that_is_in_the_new_namespace_already_keeps_its_place,
];

const COMMON: &str = "LabMachineTemplate/common";

async fn pair() -> Result<Arc<Case>> {
    let unused = object("ClusterClass/spare", &[]);
    let case = Case::with(
        [fleet::cluster("beta")?, vec![object(COMMON, &["Cluster/alpha", "Cluster/beta"]), unused]].concat(),
    )
    .await?;
    case.patch_source("Cluster/alpha", json!({"metadata": {"labels": {"tier": "a"}}})).await?;
    case.patch_source("Cluster/beta", json!({"metadata": {"labels": {"tier": "b"}}})).await?;
    case.remember().await?;
    Ok(case)
}

async fn one_by_one_ends_as_together_and_those_that_stay_are_not_touched() -> Result<()> {
    let case = pair().await?;
    assert!(!case.run("--cluster alpha").await?.exits(0).mentions("warning"));
    assert!(!case.wire.calls().iter().any(|call| call.write.is_some() && call.path.contains("/beta")));
    let ([all, _], [left, arrived]) = (case.before(), case.states().await?);
    let owners = |side: &State| {
        Vec::from_iter(
            capi_move_e2e::items(&side.0[COMMON]["metadata"]["ownerReferences"])
                .iter()
                .map(capi_move_e2e::id),
        )
    };
    assert_eq!(
        (owners(&left), owners(&arrived)),
        (vec!["Cluster/beta".into()], vec!["Cluster/alpha".into()])
    );
    let without = |side: &State, words: &[&str]| {
        side.filtered(|id| id != COMMON && words.iter().all(|word| !id.contains(word)))
    };
    without(&left, &[]).ensure_same(&without(&all, &["alpha"]))?;
    without(&arrived, &[]).ensure_same(&without(&all, &["beta", "spare"]))?;

    case.run("--cluster alpha").await?.exits(0).says("no longer on the source");
    case.run("-l tier=a").await?.exits(0).says("Nothing to move");
    case.run("-l tier=b").await?.exits(0);
    // The resource set came with alpha, and had to keep still while beta arrived.
    let holds = |call: &Call| {
        call.is(Side::Target, "PATCH", "/clusterresourcesets/")
            && call.body.to_string().contains("paused\":\"capi-move")
    };
    assert!(case.wire.calls().iter().any(holds));
    case.ensure_moved().await
}

async fn a_choice_outlives_a_kill() -> Result<()> {
    for command in ["abort", "--cluster alpha"] {
        let case = Case::with(fleet::cluster("beta")?).await?;
        case.kill_with("--cluster alpha", |call| call.is(Side::Source, "DELETE", "/clusters/")).await?;
        case.run(command).await?.exits(0);
        case.ensure_only_moved("alpha").await?;
    }
    Ok(())
}

async fn an_unknown_name_or_a_split_pool_is_refused() -> Result<()> {
    let claim = |name: &str, owners: &[&str]| {
        let pool = json!({"apiGroup": "ipam.lab.test", "kind": "Pool", "name": "one"});
        with(object(&format!("IPAddressClaim/{name}"), owners), &["spec", "poolRef"], pool)
    };
    let claims =
        vec![claim("alpha", &["Cluster/alpha"]), claim("beta", &["Cluster/beta"]), claim("printer", &[])];
    let case = Case::with([fleet::cluster("beta")?, claims].concat()).await?;
    case.run("--cluster alpha,gamma").await?.exits(1).says("no Cluster gamma").says("alpha, beta");
    case.run("--cluster alpha --skip-check split-pool")
        .await?
        .exits(1)
        .says("alpha cannot be parted from beta");
    assert_eq!(case.run("-o json").await?.exits(1).says("printer").errors(), ["split-pool"]);
    case.ensure_untouched().await
}

async fn to_namespace_rewrites_the_references_and_nothing_else() -> Result<()> {
    let case = Case::new().await?;
    let (from, to) = (&case.namespace, &format!("{}-new", case.namespace));
    case.patch_source(
        "Cluster/alpha",
        json!({"spec": {"infrastructureRef": {"namespace": from}, "rack": from}}),
    )
    .await?;
    let patches = json!([{"name": "p", "definitions": [{"jsonPatches": [{"valueFrom": {"variable": "builtin.cluster.namespace"}}]}]}]);
    case.patch_source("ClusterClass/small", json!({"spec": {"patches": patches}})).await?;
    // A stranger under the old name, which the move must neither mind nor touch.
    case.target().create(from, with(object("Secret/alpha-ca", &[]), &["stringData", "a"], "b")).await?;
    case.remember().await?;
    let [all, stranger] = case.before();

    let flags = &case.to_namespace(to).await;
    case.run(&format!("{flags} --dry-run")).await?.exits(0).says("[renamed]");
    case.kill_with(flags, is_copying).await?;
    let refused = case.run("").await?.exits(1).says(flags);
    let status = case.paste(&refused.command("To see what is in the way")).await?.exits(0);
    case.paste(&status.command("Or, to undo")).await?.exits(0);
    case.ensure_as_before().await?;
    case.kill_with(flags, Call::is_mirror).await?;
    case.run(flags).await?.exits(0);
    case.ensure_holds(&State::default(), &stranger).await?;
    case.target().snapshot(to).await?.ensure_same(&all.renamed(from, to))
}

async fn a_class_that_is_in_the_new_namespace_already_keeps_its_place() -> Result<()> {
    let library = Case::on(crate::lab::Lab::common().await?, fleet::shared()?[..2].to_vec()).await?;
    let objects = [fleet::shared()?[2..].to_vec(), fleet::cluster("alpha")?].concat();
    let case = Case::on(library.lab.clone(), objects).await?;
    let (from, to) = (&case.namespace, &library.namespace);
    case.patch_source("Cluster/alpha", json!({"spec": {"topology": {"classRef": {"namespace": to}}}}))
        .await?;
    let mut expected = case.states().await?[0].renamed(from, to);
    expected.0.extend(library.before()[0].0.clone());
    case.stop_audit("it cannot tell a reference that named the new namespace from one that came to").await?;
    case.run(&format!("--to-namespace {to}")).await?.exits(0);
    library.ensure_holds(&library.before()[0], &expected).await
}
