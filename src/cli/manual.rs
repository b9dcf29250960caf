//! What is generated from the flags: completions, man pages and the command reference.

use std::fmt::Write as _;
use std::fs;
use std::io::{Write, stdout};

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::flags::{Cli, Command, Manual};

/// `None` for a command that does other work.
pub fn print(command: &Command) -> Option<Result<()>> {
    match command {
        Command::Completions { shell } => {
            // The generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), env!("CARGO_PKG_NAME"), &mut script);
            Some(stdout().write_all(&script).context("cannot write the completions"))
        }
        Command::Manual(manual) => {
            Some(write(manual).with_context(|| format!("cannot write to {}", manual.directory.display())))
        }
        _ => None,
    }
}

fn write(Manual { directory, markdown }: &Manual) -> Result<()> {
    fs::create_dir_all(directory)?;
    match markdown {
        true => fs::write(directory.join("commands.md"), reference()?)?,
        false => clap_mangen::generate_to(Cli::command(), directory)?,
    }
    Ok(())
}

/// Each subcommand shows only its own flags, since the others are not passed down until parsing.
fn reference() -> Result<String> {
    let mut page =
        "# Commands\n\n`capi-move manual --markdown docs` writes this page. The flags of the first \
                    section mean the same with every command.\n"
            .to_owned();
    let root = Cli::command();
    let own = root.get_subcommands().flat_map(|command| {
        let name = format!("capi-move {}", command.get_name());
        let inner =
            command.get_subcommands().map(|inner| (format!("{name} {}", inner.get_name()), inner.clone()));
        [(name.clone(), command.clone())].into_iter().chain(inner).collect::<Vec<_>>()
    });
    for (name, command) in [("capi-move".to_owned(), root.clone())].into_iter().chain(own) {
        let help = command.bin_name(&name).term_width(100).render_help().to_string();
        let lines: Vec<_> = help.lines().map(str::trim_end).collect();
        write!(page, "\n## {name}\n\n```text\n{}\n```\n", lines.join("\n"))?;
    }
    Ok(page)
}
