//! Which generation a command means.

use std::collections::{BTreeMap, HashSet};
use std::str::FromStr;

use anyhow::{Result, bail};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::generation::index_file;
use super::{Claims, Contents, Generation, Listed, Reader};
use crate::check::{Check, Finding};
use crate::duration::duration;
use crate::model::content::some_of;
use crate::model::saved::{Origin, Scope};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Wanted {
    #[default]
    Latest,
    /// The start of an ID.
    Id(String),
    /// The last good one that is no later.
    At(Timestamp),
}

impl FromStr for Wanted {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "latest" {
            return Ok(Self::Latest);
        }
        if (4..=12).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(Self::Id(text.to_ascii_lowercase()));
        }
        if let Ok(age) = duration(text) {
            return Timestamp::now().checked_sub(age).map(Self::At).map_err(|_| "that is too long ago");
        }
        let time = text.parse().or_else(|_| format!("{text}Z").parse());
        time.map(Self::At).map_err(|_| "expected an ID from `backups list`, an age such as 90m, or a time such as 2026-01-02T15:04, which is UTC unless it says otherwise")
    }
}

pub struct Chosen {
    pub listed: Listed,
    /// The newer ones of its scope, with the newest first.
    pub later: Vec<Listed>,
    /// What to do if it turns out to be damaged.
    pub remedy: String,
    /// What its reader should know of the others.
    pub findings: Vec<Finding>,
}

/// One that is damaged is never passed over for an older one unasked: that one knows less of the Machines.
/// `asked` picks among the scopes of a repository that has several.
pub async fn choose(
    reader: &Reader<'_>,
    contents: &Contents,
    wanted: &Wanted,
    asked: &Scope,
) -> Result<Chosen> {
    let list =
        format!("`capi-move backups list --repo {}` shows what there is", reader.repository.location());
    let is_in_time = |listed: &&Listed| match wanted {
        // To the second, as `backups list` prints it.
        Wanted::At(time) if time.subsec_nanosecond() == 0 => {
            listed.generation.time.as_second() <= time.as_second()
        }
        Wanted::At(time) => listed.generation.time <= *time,
        Wanted::Latest | Wanted::Id(_) => true,
    };
    let chosen = match wanted {
        Wanted::Id(id) => {
            match Vec::from_iter(contents.finished().filter(|listed| listed.generation.id.starts_with(id)))[..]
            {
                [only] => only,
                [] => bail!(
                    Check::Scope
                        .error(format!("the repository has no generation {id} that can be read"), list)
                ),
                _ => bail!(Check::Scope.error(format!("several generations' IDs start with {id}"), list)),
            }
        }
        Wanted::Latest | Wanted::At(_) => {
            let complete = contents.finished().filter(is_in_time).filter(|listed| listed.generation.complete);
            let latest: BTreeMap<_, _> = complete.map(|listed| (&listed.generation.scope, listed)).collect();
            match Vec::from_iter(latest.into_values())[..] {
                [] => {
                    let when = if wanted == &Wanted::Latest { "" } else { " from that time or before" };
                    let unreadable = contents
                        .unreadable
                        .first()
                        .map(|(cause, _)| format!("; {cause}"))
                        .unwrap_or_default();
                    bail!(
                        Check::Scope
                            .error(format!("the repository has no good generation{when}{unreadable}"), list)
                    )
                }
                [only] => only,
                ref several => among_scopes(reader, contents, several, asked).await?,
            }
        }
    };
    let Generation { id, scope, .. } = &*chosen.generation;
    let is_newer = |listed: &&Listed| listed.generation.order() > chosen.generation.order();
    let earlier = contents
        .of_scope(scope)
        .rfind(|listed| listed.is_good() && !is_newer(listed) && &listed.generation.id != id);
    let remedy = match earlier {
        Some(Listed { generation, .. }) => {
            format!(
                "take an earlier generation, as with --generation {} of {:.0}",
                generation.id, generation.time
            )
        }
        None => format!("take another generation with --generation; {list}"),
    };

    let (mut findings, is_named) = (Vec::new(), matches!(wanted, Wanted::Id(_)));
    let newest = contents.listed.iter().filter(is_in_time).rfind(|listed| &listed.generation.scope == scope);
    if let Some(newer) = newest.filter(|newest| !is_named && is_newer(newest)) {
        let message = format!("generation {} is newer, but it is {}", newer.generation.id, newer.state);
        findings.push(Check::Backup.warning(message, &list));
    }
    if !chosen.generation.complete {
        findings.push(Check::Backup.warning(format!("generation {id} is incomplete"), &list));
    }
    let stored = contents.files.get(&index_file(id)).map(|file| file.modified);
    for (cause, time) in contents.unreadable.iter().filter(|&&(_, time)| Some(time) >= stored) {
        let message = format!("a generation that was stored later, at {time:.0}, cannot be read: {cause}");
        let finding =
            Check::Damaged.error(message, format!("take the last one that can, with --generation {id}"));
        findings.push(if is_named { finding.softened() } else { finding });
    }
    findings.extend(recent_loss(contents, &chosen.generation));
    let later = contents.of_scope(scope).rev().take_while(is_newer).cloned().collect();
    Ok(Chosen { listed: chosen.clone(), later, remedy, findings })
}

/// The newest of those that cover what was asked, if they are all of one management cluster.
async fn among_scopes<'a>(
    reader: &Reader<'_>,
    contents: &Contents,
    latest: &[&'a Listed],
    asked: &Scope,
) -> Result<&'a Listed> {
    let mut origins: Vec<(&Listed, Origin)> = Vec::new();
    for &listed in latest {
        origins.push((listed, reader.origin(&listed.generation).await?));
    }
    without_former_managers(&mut origins, contents, &Claims::read(reader.repository).await?);
    let covering: Vec<_> = origins.iter().filter(|(_, origin)| origin.scope.covers(asked)).collect();
    let sources: HashSet<_> = covering.iter().map(|(_, origin)| &origin.source).collect();
    if sources.len() == 1
        && let Some((newest, _)) = covering.iter().max_by_key(|(_, origin)| origin.time)
    {
        return Ok(newest);
    }
    let choices = origins.iter().map(|(listed, Origin { scope, server, time, .. })| {
        format!(
            "{} ({} of {} at {time:.0})",
            listed.generation.id,
            scope.to_string().escape_debug(),
            server.escape_debug()
        )
    });
    let message = format!(
        "the repository has several scopes or management clusters, whose latest generations are {}",
        some_of(choices)
    );
    bail!(Check::Scope.error(message, "name one with --generation, or a namespace with -n"))
}

/// After a failover both management clusters may have written to one repository. The old one has had all of its Clusters
/// claimed by the new one, and after a move back the new one is empty.
fn without_former_managers(origins: &mut Vec<(&Listed, Origin)>, contents: &Contents, claims: &Claims) {
    let sources: Vec<_> = origins.iter().map(|(_, origin)| origin.source.clone()).collect();
    origins.retain(|(listed, origin)| {
        let has_taken_all = |other: &String| {
            other != &origin.source && listed.generation.cluster_ids().all(|id| claims.is_held_by(id, other))
        };
        listed.generation.clusters() == 0 || !sources.iter().any(has_taken_all)
    });
    let newest = contents.latest_of_each_scope();
    let is_emptied =
        |listed: &Listed| newest.get(&*listed.generation.scope).is_some_and(|it| it.clusters() == 0);
    if !origins.iter().all(|(listed, _)| is_emptied(listed)) {
        origins.retain(|(listed, origin)| !is_emptied(listed) || !claims.has_any_of(&origin.source));
    }
}

/// The Clusters that went in the day before a disaster may have been part of it.
fn recent_loss(contents: &Contents, chosen: &Generation) -> Option<Finding> {
    let own: HashSet<_> = chosen.cluster_ids().collect();
    let earlier = contents.finished().filter(|listed| listed.is_good()).map(|listed| &*listed.generation);
    let earlier = earlier.filter(|other| other.scope == chosen.scope && other.order() < chosen.order());
    let (mut best, mut next) = (None::<(usize, &Generation)>, chosen.time);
    for other in earlier.rev() {
        if chosen.time.duration_since(std::mem::replace(&mut next, other.time))
            > SignedDuration::from_hours(24)
        {
            break;
        }
        let lost = other.cluster_ids().filter(|id| !own.contains(id)).count();
        best = if lost > best.map_or(0, |(most, _)| most) { Some((lost, other)) } else { best };
    }
    let (lost, Generation { id, time, .. }) = best?;
    let message =
        format!("this generation lacks {lost} of the Clusters that generation {id} of {time:.0} has");
    let remedy = format!("if they were not deleted or moved on purpose, use --generation {id}");
    Some(Check::Backup.warning(message, remedy))
}
