//! Each harm that can come to a Cluster, put to every destination of a backup and to every command.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use capi_move_e2e::fleet::{self, crd};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::wire::Side;
use capi_move_e2e::{items, text, until};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::case::{Case, object, with};
use crate::lab::Lab;
use crate::repositories::{KEY, generations, recipient};
use crate::restores::NO_NODES;
use crate::run::Run;

crate::tests![no_harm_costs_a_good_copy_and_no_command_runs_what_is_not_whole, a_place_keeps_each_only_copy];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Deleted(&'static str),
    CaReplaced,
    ClusterBeingDeleted,
    NamespaceBeingDeleted,
    ControlPlaneReplaced,
    OneClusterGone,
    AllClustersGone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Destination {
    Folder,
    ToDirectory,
    Archive,
    /// Its writer has only the public key.
    SealedArchive,
    Repository,
    Follower,
}

use Destination::*;
use Harm::*;

const DESTINATIONS: [Destination; 6] = [Folder, ToDirectory, Archive, SealedArchive, Repository, Follower];

struct Row {
    harm: Harm,
    /// Of the next backup to a path, and to a repository.
    codes: [i32; 2],
    /// What keeps a Cluster paused in a restore of the good copy.
    doubt: Option<&'static str>,
    /// The check that every command fails on the Cluster as it is now.
    lack: Option<&'static str>,
}

const ROWS: [Row; 11] = [
    Row { harm: Deleted("Secret/alpha-ca"), codes: [1, 1], doubt: None, lack: Some("authority") },
    Row { harm: Deleted("Secret/alpha-etcd"), codes: [1, 1], doubt: None, lack: Some("authority") },
    Row { harm: Deleted("Secret/audit-policy"), codes: [1, 1], doubt: None, lack: Some("reference") },
    Row { harm: Deleted("LabMachine/alpha-cp"), codes: [1, 1], doubt: None, lack: Some("reference") },
    Row { harm: Deleted("LabMachineTemplate/small"), codes: [1, 1], doubt: None, lack: Some("reference") },
    Row { harm: CaReplaced, codes: [1, 1], doubt: None, lack: None },
    Row { harm: ClusterBeingDeleted, codes: [1, 0], doubt: Some("departed"), lack: None },
    Row { harm: NamespaceBeingDeleted, codes: [1, 0], doubt: Some("departed"), lack: None },
    Row { harm: AllClustersGone, codes: [1, 1], doubt: Some("departed"), lack: None },
    Row { harm: OneClusterGone, codes: [0, 0], doubt: Some("departed"), lack: None },
    Row { harm: ControlPlaneReplaced, codes: [0, 0], doubt: Some("newer-backup"), lack: None },
];

/// `alpha` has a KubeadmControlPlane that reads a Secret, and `beta` is as the template has it.
fn objects() -> Result<Vec<Value>> {
    let alpha =
        Value::from(fleet::cluster("alpha")?).to_string().replace("LabControlPlane", "KubeadmControlPlane");
    let mut objects: Vec<Value> = serde_json::from_str(&alpha)?;
    let plane = objects
        .iter_mut()
        .find(|object| object["kind"] == "KubeadmControlPlane")
        .context("no control plane")?;
    plane["spec"]["files"] = json!([{"contentFrom": {"secret": {"name": "audit-policy"}}}]);
    for name in ["alpha-etcd", "alpha-sa", "alpha-proxy", "audit-policy"] {
        objects.push(with(object(&format!("Secret/{name}"), &[]), &["stringData", "tls.key"], name));
    }
    Ok([fleet::shared()?, objects, fleet::cluster("beta")?].concat())
}

impl Harm {
    async fn come(self, case: &Case) -> Result<()> {
        let (source, namespace) = (case.source(), &case.namespace);
        match self {
            Deleted(id) => case.force_delete(Side::Source, id).await,
            CaReplaced => case
                .patch_source("Secret/alpha-ca", json!({"stringData": {"tls.key": "another"}}))
                .await
                .map(drop),
            ClusterBeingDeleted => source.delete(namespace, "Cluster/alpha").await.map(drop),
            NamespaceBeingDeleted => {
                let id = &format!("Namespace/{namespace}");
                source.delete("", id).await?;
                // The sweep begins only after some seconds, and takes the kinds in any order.
                case.force_delete(Side::Source, "ClusterResourceSet/network").await?;
                until("it is swept", || async {
                    source.object("", id).await.unwrap()["status"]["conditions"].is_array()
                })
                .await
            }
            ControlPlaneReplaced => case
                .patch_source("Machine/alpha-cp", json!({"spec": {"providerID": "lab://another"}}))
                .await
                .map(drop),
            OneClusterGone => case.force_delete(Side::Source, "Cluster/alpha").await,
            AllClustersGone => {
                case.force_delete(Side::Source, "Cluster/alpha").await?;
                case.force_delete(Side::Source, "Cluster/beta").await
            }
        }
    }
}

impl Destination {
    fn is_repository(self) -> bool {
        matches!(self, Repository | Follower)
    }

    /// As a command that reads it takes it. `round` tells one of this kind from another.
    fn place(self, case: &Case, round: &str) -> String {
        let path = case.path(&format!("{round}-{self:?}"));
        match self {
            Folder | ToDirectory => path,
            Archive => format!("{path}.tar.zst"),
            SealedArchive => format!("{path}.age"),
            Repository | Follower => format!("--repo {path}"),
        }
    }

    fn command(self, case: &Case, round: &str) -> Result<String> {
        let (place, from) = (self.place(case, round), case.source().file("kubeconfig"));
        let sealed = format!("--recipient {}", recipient()?);
        let line = match self {
            Folder | Archive => format!("backup --no-pause {place}"),
            ToDirectory => format!("move --pause-timeout 1s --to-directory {place}"),
            SealedArchive => format!("backup --no-pause {place} {sealed}"),
            Repository => format!("backup --no-pause {place} {sealed} --keep-last 1"),
            Follower => format!("backup --follow {place} {sealed} --keep-last 1"),
        };
        Ok(format!("{line} --from {}", from.display()))
    }
}

async fn run(case: &Case, line: &str) -> Result<Run> {
    case.execute(case.bare_command(line)?).await
}

async fn read(case: &Case, command: &str, place: &str, side: Side) -> Result<Run> {
    let (to, against) =
        (case.plane(side).file("kubeconfig"), command == "verify" && !place.starts_with("--repo"));
    let against = if against { "--against" } else { "" };
    run(
        case,
        &format!("{command} {against} {place} --identity {KEY} --to {} {NO_NODES} -o json", to.display()),
    )
    .await
}

async fn follow(case: &Case, round: &str) -> Result<Follower> {
    let follower = Follower::start(case.bare_command(&Follower.command(case, round)?)?, case.path(round))?;
    follower.until_metric("generations_total", |added| added > 0).await.map(|()| follower)
}

/// One backup to each destination but the follower.
async fn save(case: &Case, round: &str) -> Result<Vec<(Destination, Run)>> {
    let one = async |destination: Destination| {
        anyhow::Ok((destination, run(case, &destination.command(case, round)?).await?))
    };
    // It pauses, which the others would take for its user's pause or for a change.
    let first = one(ToDirectory).await?;
    let mut runs = try_join_all([Folder, Archive, SealedArchive, Repository].map(one)).await?;
    runs.push(first);
    Ok(runs)
}

async fn no_harm_costs_a_good_copy_and_no_command_runs_what_is_not_whole() -> Result<()> {
    let lab = Lab::private(vec![crd("controlplane.cluster.x-k8s.io", "KubeadmControlPlane")?]).await?;
    let mut cases = Vec::new();
    for rows in ROWS.chunks(4) {
        let trial = async |row: &Row| {
            let case = Case::on(lab.clone(), objects()?).await?;
            case.stop_audit("the runs go past the wire").await?;
            survives(&case, row).await.with_context(|| format!("{:?}", row.harm)).map(|()| case)
        };
        cases.extend(try_join_all(rows.iter().map(trial)).await?);
    }
    // Only now, since a drill's scratch cluster may hold no Cluster.
    let trials =
        cases.iter().zip(&ROWS).zip(DESTINATIONS.iter().cycle()).map(async |((case, row), &destination)| {
            stays_paused(case, row, destination)
                .await
                .with_context(|| format!("{:?} from {destination:?}", row.harm))
        });
    try_join_all(trials).await.map(drop)
}

async fn survives(case: &Arc<Case>, row: &Row) -> Result<()> {
    let mut count = Value::Null;
    for (_, run) in save(case, "good").await? {
        run.exits(0);
    }
    let follower = follow(case, "good").await?;
    let mut first_generations = Vec::new();
    for destination in [Repository, Follower] {
        let listed = generations(case, destination.place(case, "good").trim_start_matches("--repo ")).await?;
        first_generations.push(text(&listed[0]["id"]).to_owned());
        count = listed[0]["objects"].clone();
    }
    // Older generations are asked for below, and a replaced Machine is no reason to keep one.
    let is_kept = row.harm != ControlPlaneReplaced;
    case.stop_controllers();
    row.harm.come(case).await?;
    if !is_kept {
        follower.stop().await?;
        run(case, &Repository.command(case, "good")?.replace("--keep-last 1", "")).await?.exits(0);
        let older = format!("{} --generation {}", Repository.place(case, "good"), first_generations[0]);
        let restore = read(case, "restore --dry-run", &older, Side::Target).await?;
        ensure!(restore.errors() == ["newer-backup"], "{}", restore.stderr);
        return Ok(());
    }

    let mut places = Vec::new();
    for (destination, run) in save(case, "good").await? {
        let code = row.codes[usize::from(destination.is_repository())];
        ensure!(
            run.code == Some(code),
            "{destination:?} did not exit with {code}:\n{}{}",
            run.stderr,
            run.stdout
        );
        let aside = run.stderr.split("it is now in ").nth(1).and_then(|rest| rest.lines().next());
        places.push((destination, aside.map_or(destination.place(case, "good"), Into::into)));
    }
    match row.codes[1] {
        0 => follower.until_current().await?,
        _ => follower.until_unhealthy("not all is up to date: ").await?,
    }
    follower.stop().await?;
    places.push((Follower, Follower.place(case, "good")));

    for (destination, mut place) in places {
        let is_gone = row.harm == OneClusterGone;
        if is_gone && destination.is_repository() {
            let listed = generations(case, place.trim_start_matches("--repo ")).await?;
            place += &format!(" --generation {}", text(&listed[0]["id"]));
        }
        let restore = read(case, "restore --dry-run", &place, Side::Target).await?;
        let mut errors = restore.errors();
        errors.dedup();
        let doubt = row.doubt;
        let is_whole = restore.json()["backup"]["objects"] == count && errors == Vec::from_iter(doubt);
        ensure!(is_whole, "{destination:?} has not kept {count} objects for {doubt:?}:\n{}", restore.stdout);
        if row.harm == CaReplaced {
            read(case, "verify", &place, Side::Source).await?.exits(4).says("has other keys than before");
        }
        if destination.is_repository() && !is_gone && row.harm != AllClustersGone {
            let drill = read(case, "drill --dry-run", &place, Side::Target).await?.exits(4).json();
            ensure!(items(&drill["verified"]).iter().any(|row| row["failures"][0].is_string()), "{drill}");
        }
    }
    match row.lack {
        Some(check) => is_refused(case, check).await,
        None if row.harm == CaReplaced => is_accepted(case).await,
        None => Ok(()),
    }
}

/// A first backup saves the Cluster as it is, and no other command lets that pass.
async fn is_refused(case: &Arc<Case>, check: &str) -> Result<()> {
    let follower = follow(case, "first").await?;
    follower.until_unhealthy("is in the backup, but not whole").await?;
    follower.stop().await?;
    for (_, run) in save(case, "first").await? {
        run.exits(0).says("is in the backup, but not whole");
    }
    for place in DESTINATIONS.map(|destination| destination.place(case, "first")) {
        for command in ["restore --dry-run", "drill --dry-run"] {
            let run = read(case, command, &place, Side::Target).await?.exits(1);
            ensure!(run.errors().iter().any(|error| error == check), "{command} {place}:\n{}", run.stderr);
        }
    }
    let verified = read(case, "verify", &Folder.place(case, "good"), Side::Source).await?.exits(4);
    ensure!(verified.errors().iter().any(|error| error == check), "{}", verified.stderr);
    ensure!(case.run("-o json").await?.exits(1).errors() == [check]);
    ensure!(case.wire.writes() == 0);
    Ok(())
}

async fn is_accepted(case: &Case) -> Result<()> {
    for destination in [SealedArchive, Repository] {
        let (line, place) = (destination.command(case, "good")?, destination.place(case, "good"));
        run(case, &format!("{line} --skip-check whole-copy:Cluster/alpha")).await?.exits(0);
        run(case, &line).await?.exits(0);
        read(case, "verify", &place, Side::Source).await?.exits(0);
    }
    Ok(())
}

async fn stays_paused(case: &Case, row: &Row, destination: Destination) -> Result<()> {
    let (round, check) = match (row.lack, row.doubt) {
        (Some(check), _) => ("first", check),
        (None, Some(check)) if row.codes[0] == 1 => ("good", check),
        _ => return Ok(()),
    };
    let restore = read(case, "restore", &destination.place(case, round), Side::Target).await?.exits(3);
    ensure!(restore.errors().iter().all(|error| error == check), "{}", restore.stderr);
    ensure!(case.is_paused(Side::Target, "Cluster/alpha").await?);
    let hits_both =
        matches!(row.harm, Deleted("LabMachineTemplate/small") | NamespaceBeingDeleted | AllClustersGone);
    ensure!(case.is_paused(Side::Target, "Cluster/beta").await? == hits_both);
    Ok(())
}

async fn a_place_keeps_each_only_copy() -> Result<()> {
    let (case, other) = (Case::new().await?, Case::new().await?);
    case.stop_controllers();
    let (line, place) = (SealedArchive.command(&case, "one")?, SealedArchive.place(&case, "one"));
    let holds = async |place: &str| {
        run(&case, &format!("graph {place} --identity {KEY}")).await.map(|run| run.exits(0))
    };
    run(&case, &line).await?.exits(0);
    run(&other, &line).await?.exits(1).says("another scope");
    holds(&place).await?.says("alpha-ca");

    // The first partial backup has the only copy of `beta`, until that loses its CA too.
    fleet::load(case.source(), &case.namespace, fleet::cluster("beta")?).await?;
    for lost in ["Secret/alpha-ca", "Secret/beta-ca"] {
        case.source().delete(&case.namespace, lost).await?;
        run(&case, &line).await?.exits(1).says("is left as it was");
    }
    let partial = |prefix: &str| {
        place.replace(&format!("{}-one", case.namespace), &format!("{prefix}{}-one", case.namespace))
    };
    holds(&place).await?.says("alpha-ca");
    holds(&partial("partial-")).await?.says("beta-ca");
    holds(&partial("partial-2-")).await?.says("beta");
    Ok(())
}
