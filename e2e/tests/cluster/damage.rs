//! Each kind of damage to a repository, put to a restore, a prune, a backup and the follower.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::text;
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::Case;
use crate::repositories::{KEY, generations, offline, recipient};

crate::tests![no_damage_costs_the_last_readable_generation, a_clock_that_was_ahead_prunes_nothing_new];

#[derive(Clone, Copy, Debug)]
enum Damage {
    FlippedPart,
    RemovedPart,
    FlippedHead,
    FlippedIndex,
}

fn index_of(repository: &str, id: &str) -> Result<(PathBuf, Value)> {
    let path = Path::new(repository).join(format!("generations/{id}.json.zst"));
    let index = serde_json::from_slice(&zstd::decode_all(&fs::read(&path)?[..])?)?;
    Ok((path, index))
}

async fn newest(case: &Case, repository: &str) -> Result<String> {
    Ok(text(&generations(case, repository).await?.last().context("no generation")?["id"]).into())
}

impl Damage {
    /// To the newest generation, and to no other.
    async fn come(self, case: &Case, repository: &str) -> Result<()> {
        let id = newest(case, repository).await?;
        let (index, parts) = index_of(repository, &id)?;
        let unit = parts["parts"].as_array().and_then(|parts| parts.last()).context("no part")?;
        let part = Path::new(repository).join("data").join(text(&unit["file"]));
        let path = match self {
            Self::RemovedPart => return Ok(fs::remove_file(part)?),
            Self::FlippedPart => part,
            Self::FlippedHead => index.with_file_name(format!("{id}.tar.zst.age")),
            Self::FlippedIndex => index,
        };
        let mut bytes = fs::read(&path)?;
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        Ok(fs::write(path, bytes)?)
    }
}

async fn no_damage_costs_the_last_readable_generation() -> Result<()> {
    let all = [Damage::FlippedPart, Damage::RemovedPart, Damage::FlippedHead, Damage::FlippedIndex];
    let trials = all.map(async |damage| is_outlived(damage).await.with_context(|| format!("{damage:?}")));
    try_join_all(trials).await.map(drop)
}

async fn is_outlived(damage: Damage) -> Result<()> {
    let case = Case::new().await?;
    let repository = &case.path("repository");
    let flags = format!("--repo {repository} --recipient {} --no-pause", recipient()?);
    let restore = async |flags: &str| {
        offline(&case, &format!("restore --dry-run --repo {repository} --identity {KEY} {flags}")).await
    };
    backup(&case, &flags).await?.exits(0);
    let first = newest(&case, repository).await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "b"}})).await?;
    backup(&case, &flags).await?.exits(0);
    damage.come(&case, repository).await?;

    // Every writer and reader of these knows only the public key.
    offline(&case, &format!("backups prune --repo {repository} --keep-last 1")).await?.exits(0);
    restore("").await?.exits(1).says(&format!("--generation {first}"));
    restore(&format!("--generation {first}")).await?.exits(0).says("12 objects");
    backup(&case, &format!("{flags} --keep-last 1")).await?.exits(0);
    restore("").await?.exits(0).says("12 objects");

    let from = case.source().file("kubeconfig");
    let line = format!("backup --follow {flags} --keep-last 1 --from {}", from.display());
    let follower = Follower::start(case.bare_command(&line)?, case.path("log"))?;
    follower.until_healthy().await?;
    let added = follower.metric("generations_total").await;
    damage.come(&case, repository).await?;
    follower.until_metric("generations_total", |now| now > added).await?;
    follower.stop().await?;
    restore("").await?.exits(0).says("12 objects");
    Ok(())
}

/// The first generation is as 0.1.1 wrote it, with only a time to go by.
async fn a_clock_that_was_ahead_prunes_nothing_new() -> Result<()> {
    let case = Case::new().await?;
    let repository = &case.path("repository");
    let flags = format!("--repo {repository} --no-pause --keep-last 1");
    backup(&case, &flags).await?.exits(0);
    let (path, mut index) = index_of(repository, &newest(&case, repository).await?)?;
    index["time"] = humantime::format_rfc3339(SystemTime::now() + Duration::from_mins(4)).to_string().into();
    index["rank"] = Value::Null;
    fs::write(path, zstd::encode_all(index.to_string().as_bytes(), 1)?)?;

    let is_current = async || {
        let diff = format!("backups diff --repo {repository} --from {}", case.kubeconfigs[0].display());
        offline(&case, &diff).await?.exits(0).says("0 added, 0 removed, 0 changed");
        ensure!(generations(&case, repository).await?.len() == 1);
        Ok(())
    };
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "b"}})).await?;
    backup(&case, &flags).await?.exits(0);
    is_current().await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "c"}})).await?;
    let line = format!("backup --follow {flags} --from {}", case.source().file("kubeconfig").display());
    let follower = Follower::start(case.bare_command(&line)?, case.path("log"))?;
    follower.until_healthy().await?;
    follower.stop().await?;
    is_current().await
}
