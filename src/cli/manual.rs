//! What the program prints about itself: completions, man pages, the command reference, the schema, and `explain`.

use std::fmt::Write as _;
use std::fs;

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::{bearing, help};
use crate::flags::{Cli, Command, Manual};
use crate::report;

const TROUBLESHOOTING: &str = include_str!("../../docs/troubleshooting.md");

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
    match markdown {
        true => fs::write(directory.join("commands.md"), reference()?)?,
        false => clap_mangen::generate_to(help::command(), directory)?,
    }
    Ok(())
}

/// Each command describes only its own flags and names the shared ones, which are described once.
fn reference() -> Result<String> {
    let mut page = "# Commands\n\n`capi-move manual --markdown docs` writes this page. With no command, capi-move moves.\n"
        .to_owned();
    let (plain, fitted) = (Cli::command(), help::command());
    let shared: Vec<_> = plain.get_arguments().filter_map(|flag| flag.get_long()).collect();
    let commands = fitted.get_subcommands().flat_map(|command| {
        let inner = command
            .get_subcommands()
            .map(|inner| (format!("{} {}", command.get_name(), inner.get_name()), inner));
        if command.has_subcommands() {
            inner.collect()
        } else {
            vec![(command.get_name().to_owned(), command)]
        }
    });
    for (name, command) in commands {
        let own = command.clone().mut_args(|flag| if flag.is_global_set() { flag.hide(true) } else { flag });
        let help = rendered(own.disable_help_flag(true).bin_name(format!("capi-move {name}")));
        write!(page, "\n## capi-move {name}\n\n{help}")?;
        let taken = shared.iter().filter(|flag| bearing::bears_on(flag, &name));
        let taken: Vec<_> = taken.map(|flag| format!("`--{flag}`")).collect();
        if !taken.is_empty() {
            writeln!(page, "\n[Shared flags](#shared-flags): {}.", taken.join(", "))?;
        }
    }
    let flags = clap::Command::new("").args(plain.get_arguments()).help_template("{all-args}");
    write!(
        page,
        "\n## Shared flags\n\nOne that does nothing for a command gets a warning.\n\n{}",
        rendered(flags)
    )?;
    Ok(page)
}

fn rendered(command: clap::Command) -> String {
    let help = command.term_width(100).render_help().to_string();
    let lines: Vec<_> = help.trim_end().lines().map(str::trim_end).collect();
    format!("```text\n{}\n```\n", lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::Check;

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
