//! Parsers for the values of flags.

use std::ffi::OsStr;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValue, TypedValueParser};

use crate::backup::Place;
use crate::check::{Check, Skip};
use crate::duration::duration;

pub fn positive(text: &str) -> Result<Duration, String> {
    let duration = duration(text)?;
    if duration.is_zero() {
        return Err("it must be more than zero".into());
    }
    Ok(duration)
}

pub fn lock_term(text: &str) -> Result<Duration, String> {
    let term = duration(text)?;
    if term.as_secs() == 0 {
        return Err("it must be at least 1s".into());
    }
    Ok(term)
}

/// An empty name means the default, as it does to clusterctl.
pub fn namespace(text: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if text.len() > 63 || !text.chars().all(allowed) || text.starts_with('-') || text.ends_with('-') {
        return Err("a namespace has at most 63 lower-case letters, digits and inner hyphens".into());
    }
    Ok(text.into())
}

pub fn go_bool(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

pub fn kind_and_name(text: &str) -> Result<(String, String), String> {
    let parts = text.split_once('/').filter(|(kind, name)| !kind.is_empty() && !name.is_empty());
    parts.map(|(kind, name)| (kind.to_lowercase(), name.into())).ok_or_else(|| "expected KIND/NAME".into())
}

/// For a flag that a script may have filled from an unset variable.
pub fn name(text: &str) -> Result<String, String> {
    if text.is_empty() {
        return Err("it must not be empty".into());
    }
    Ok(text.into())
}

/// Parses a [`Skip`], and gives the help and the completions the names of the checks.
#[derive(Clone)]
pub struct SkipParser;

impl TypedValueParser for SkipParser {
    type Value = Skip;

    fn parse_ref(
        &self,
        command: &clap::Command,
        flag: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Skip, clap::Error> {
        str::parse::<Skip>.parse_ref(command, flag, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Check::value_variants().iter().filter_map(Check::to_possible_value)))
    }
}

pub fn place(text: &str) -> Result<Place, String> {
    name(text).map(Place::new)
}
