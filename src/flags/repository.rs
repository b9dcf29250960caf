//! The flags and commands for a repository of backups.

use clap::{Arg, ArgGroup, Args, Subcommand};

use super::groups::*;
use super::values::place;
use crate::backup::Place;
use crate::repository::{Policy, Wanted};
use crate::store::Location;

#[derive(Args, Clone)]
#[command(next_help_heading = "Repository")]
pub struct RepositoryFlags {
    /// A repository of backups: a folder, or s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH [default, where one is needed: $CAPI_MOVE_REPO]
    #[arg(long, value_name = "FOLDER|URL", value_parser = LocationParser, help_heading = None)]
    pub repo: Option<Location>,
    /// The generation to read: its ID, or else a time or an age such as 2h, for the last good one until then [default: the latest good one]
    #[arg(long, visible_alias = "at", value_name = "ID|TIME|AGE", requires = "repo")]
    pub generation: Option<Wanted>,
    /// Write Secrets in the clear: to a bucket, after an encrypted generation, or as an export of one
    #[arg(long)]
    pub no_encryption: bool,
}

#[derive(Subcommand)]
pub enum Backups {
    /// List the generations, and what each has changed
    #[command(takes = &[REPOSITORY, &["cluster"], OUTPUT, RETRIES], mut_arg("repo", required))]
    #[command(mut_arg("cluster", |flag| flag.help("Only the generations that have changed this Cluster; may be repeated")))]
    List,
    /// Show a generation's Clusters and its providers' versions, and check that all of it can be read
    #[command(takes = &[READING_A_BACKUP, SCOPE, &["selector"], OUTPUT, RETRIES], mut_arg("repo", required))]
    Show {
        /// [default: the latest good one]
        #[arg(value_name = "ID|TIME|AGE")]
        which: Option<Wanted>,
    },
    /// Name the objects and fields in which two generations differ, or one and the live cluster
    #[command(takes = &[READING_A_BACKUP, SOURCE, SCOPE, &["selector", "pause-timeout"], OUTPUT, RETRIES])]
    #[command(mut_arg("repo", required))]
    Diff {
        /// [default: the latest good one]
        #[arg(value_name = "OLD")]
        old: Option<Wanted>,
        /// [default: the cluster that --from names]
        #[arg(value_name = "NEW")]
        new: Option<Wanted>,
    },
    /// Write a whole generation as a single backup
    #[command(takes = &[READING_A_BACKUP, WRITING_A_BACKUP, &["no-encryption", "namespace", "skip-check"]])]
    #[command(takes = &[OUTPUT, RETRIES], mut_arg("repo", required))]
    Export {
        /// A new or empty directory, a new name in .tar.zst or .age, or - for stdout
        #[arg(value_name = "PATH", value_parser = place)]
        place: Place,
    },
    /// Remove the generations that no --keep flag keeps
    #[command(takes = &[REPOSITORY, &["namespace"], DRY_RUN, OUTPUT, RETRIES], mut_arg("repo", required))]
    #[command(group = ArgGroup::new("rules").args(RULES).required(true).multiple(true))]
    Prune(Policy),
}

const RULES: [&str; 5] = ["keep_last", "keep_hourly", "keep_daily", "keep_weekly", "keep_within"];

fn required(flag: Arg) -> Arg {
    flag.required(true)
}

/// Clap's own message would repeat the URL, and a wrong one may hold a password.
#[derive(Clone)]
struct LocationParser;

impl clap::builder::TypedValueParser for LocationParser {
    type Value = Location;

    fn parse_ref(
        &self,
        command: &clap::Command,
        _: Option<&Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<Location, clap::Error> {
        let parsed = value.to_str().ok_or("it is not valid Unicode").and_then(str::parse);
        parsed.map_err(|cause| {
            command.clone().error(clap::error::ErrorKind::InvalidValue, format!("cannot use --repo: {cause}"))
        })
    }
}
