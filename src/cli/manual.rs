//! What the program prints about itself: completions, man pages, the command reference, the schema, and `explain`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::fs;

use anyhow::{Context, Result};
use clap::{CommandFactory, ValueEnum};
use serde_json::{Value, json};

use super::help;
use crate::check::Check;
use crate::flags::groups::shared_flags;
use crate::flags::{Cli, Command, Manual};
use crate::model::rules::Rule;
use crate::model::table::Table;
use crate::model::text as text_of;
use crate::report;

const TROUBLESHOOTING: &str = include_str!("../../docs/troubleshooting.md");
const INTRODUCTION: &str = "\
# Commands

`capi-move manual --markdown docs` writes this page. With no command, capi-move moves.

Flags may stand before or after the command. One that the command does not take is wrong usage, with exit code 2.
`status` and `abort` accept every flag of a move, and warn of those that do nothing for them; only `abort --dry-run` is refused.
";
const CHECKS: &str = "
## Checks

An error that no skip could make safe is never passed over, whatever its check. Each error that can be prints its own `--skip-check`.

| Check | Can it be skipped? |
|---|---|
";
const PROVIDER_RULES: &str = "
## Built-in provider rules

[Providers](providers.md#fields) explains the fields and the traits, and [the table itself](../src/model/providers.yaml) has each rule in full.

| Provider | Kinds with a rule | Fields and traits that they use |
|---|---|---|
";

/// What goes to stdout, or `None` for a command that does other work.
pub fn text(command: &Command) -> Option<Result<String>> {
    Some(match command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut help::command(), env!("CARGO_PKG_NAME"), &mut script);
            String::from_utf8(script).map_err(Into::into)
        }
        Command::Manual(manual) => (write(manual).map(|()| String::new()))
            .with_context(|| format!("cannot write to {}", manual.directory.display())),
        Command::Explain { topics } => topics.iter().map(|topic| explain(topic)).collect(),
        Command::Schema => Ok(format!("{:#}\n", report::schema())),
        Command::Version => Ok(Cli::command().render_version()),
        _ => return None,
    })
}

/// Each with its title.
fn sections() -> impl Iterator<Item = (&'static str, &'static str)> {
    let sections = TROUBLESHOOTING.split("\n### ").skip(1).filter_map(|section| section.split_once('\n'));
    sections.map(|(title, text)| (title, text.split("\n## ").next().unwrap_or_default().trim()))
}

fn explain(topic: &str) -> Result<String> {
    // As it may be pasted: with its brackets, or in the form that --skip-check takes.
    let name = topic.trim_matches(['[', ']']).split(':').next().unwrap_or_default();
    let short = |title: &'static str| title.trim_start_matches("Exit code ");
    let (title, text) = sections().find(|(title, _)| short(title) == name).with_context(|| {
        let known: Vec<_> = sections().map(|(title, _)| short(title)).collect();
        format!("there is no check or exit code {topic:?}; choose one of: {}", known.join(", "))
    })?;
    Ok(format!("{title}\n\n{text}\n\n"))
}

fn write(Manual { directory, markdown }: &Manual) -> Result<()> {
    fs::create_dir_all(directory)?;
    if *markdown {
        fs::write(directory.join("commands.md"), reference()?)?;
    } else {
        clap_mangen::generate_to(help::command(), directory)?;
    }
    Ok(())
}

/// Each command describes only its own flags and names the shared ones, which are described once.
fn reference() -> Result<String> {
    let mut page = INTRODUCTION.to_owned();
    for command in help::command().get_subcommands() {
        if !command.has_subcommands() {
            page += &section(command.get_name(), command)?;
        }
        for inner in command.get_subcommands() {
            page += &section(&format!("{} {}", command.get_name(), inner.get_name()), inner)?;
        }
    }
    let shared = clap::Command::new("").args(shared_flags()).help_template("{all-args}");
    write!(page, "\n## Shared flags\n\n{}", rendered(shared))?;
    Ok(page + &checks()? + &provider_rules()?)
}

fn checks() -> Result<String> {
    let mut table = CHECKS.to_owned();
    for (name, _) in sections().filter(|(title, _)| !title.starts_with("Exit code")) {
        let skip = match Check::from_str(name, false) {
            Ok(check) if check.is_about_objects() => "yes, also for one kind or object",
            Ok(_) => "yes",
            Err(_) => "no",
        };
        writeln!(table, "| [{name}](troubleshooting.md#{name}) | {skip} |")?;
    }
    Ok(table)
}

fn provider_rules() -> Result<String> {
    let (table, mut rows) = (Table::built_in()?, BTreeMap::<_, [BTreeSet<String>; 2]>::new());
    for (provider, group, kinds, rule) in table.built_in_rows() {
        let [known, set] = rows.entry(provider).or_default();
        known.extend(
            kinds.iter().map(|kind| if kind == "*" { format!("all of {group}") } else { kind.clone() }),
        );
        set.extend(rule.traits.iter().map(|name| text_of(&json!(name)).to_owned()));
        let fields = json!(Rule { traits: BTreeSet::new(), ..rule.clone() });
        let is_set =
            |value: &Value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty());
        set.extend(
            fields
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(_, it)| is_set(it))
                .map(|(name, _)| name.clone()),
        );
    }
    let mut page = PROVIDER_RULES.to_owned();
    for (provider, cells) in rows {
        let [kinds, set] = cells.map(|words| Vec::from_iter(words).join(", "));
        writeln!(page, "| {provider} | {kinds} | {set} |")?;
    }
    Ok(page)
}

fn section(name: &str, command: &clap::Command) -> Result<String> {
    let shared = shared_flags();
    let mut taken = Vec::new();
    let own = command.clone().mut_args(|flag| {
        if !shared.iter().any(|other| other.get_id() == flag.get_id()) {
            return flag.hide_short_help(false);
        }
        if let Some(long) = flag.get_long()
            && !flag.is_hide_set()
        {
            taken.push(format!("`--{long}`"));
        }
        flag.hide(true)
    });
    let examples = command.get_before_long_help().cloned();
    let mut own = own.after_help(None).after_long_help(None).bin_name(format!("capi-move {name}"));
    if let Some(examples) = examples {
        own = own.before_help(examples);
    }
    let mut section = format!("\n## capi-move {name}\n\n{}", rendered(own));
    if !taken.is_empty() {
        writeln!(section, "\n[Shared flags](#shared-flags): {}.", taken.join(", "))?;
    }
    Ok(section)
}

fn rendered(command: clap::Command) -> String {
    let help = command.disable_help_flag(true).term_width(100).render_help().to_string();
    let lines: Vec<_> = help.trim_end().lines().map(str::trim_end).collect();
    format!("```text\n{}\n```\n", lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_check_and_each_exit_code_is_explained() {
        let schema = schemars::schema_for!(Check);
        let checks: Vec<_> =
            crate::model::items(&schema.as_value()["enum"]).iter().map(crate::model::text).collect();
        assert!(checks.contains(&"same-cluster"));
        assert_eq!(sections().count(), checks.len() + 5);
        for topic in checks.into_iter().chain(["0", "1", "2", "3", "4", "[nodes:Cluster/a]"]) {
            assert!(explain(topic).unwrap().len() > 60, "{topic}");
        }
    }
}
