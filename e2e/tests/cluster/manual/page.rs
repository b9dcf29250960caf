//! Runs the commands of a page of the manual, and holds what they print to what the page shows.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::program;
use regex::Regex;
use tempfile::TempDir;
use tokio::process::Command;

use crate::reports::{REWRITE, VARYING_FIGURES};
use crate::run::tells_of_load;

/// Names that differ from run to run, and that a later command may have to repeat.
const NAMES: &str = r"\b(alpha|beta|gamma|mgmt)(-workers)?(-[a-z0-9]{5})+\b|\b[0-9a-f]{12}\b";
static NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(NAMES).unwrap());
static VARYING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("{NAMES}|{VARYING_FIGURES}")).unwrap());

/// One shell, whose variables and functions last from block to block.
pub struct Page {
    file: PathBuf,
    /// Text and fenced blocks in turn.
    pieces: Vec<String>,
    has_run: Vec<bool>,
    pub folder: TempDir,
    /// From a word on the page to the one in this run.
    pub words: HashMap<String, String>,
}

impl Page {
    pub fn open(name: &str) -> Result<Self> {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(name);
        let pieces: Vec<_> = fs::read_to_string(&file)?.split("```").map(String::from).collect();
        let has_run = pieces.iter().enumerate().map(|(place, _)| place % 2 == 0).collect();
        Ok(Self { file, pieces, has_run, folder: TempDir::new()?, words: HashMap::new() })
    }

    pub fn provide(&self, name: &str, from: &Path) -> Result<()> {
        Ok(fs::copy(from, self.folder.path().join(name)).map(drop)?)
    }

    /// For a variable that the page leaves to its reader.
    pub async fn set(&self, assignment: &str) -> Result<()> {
        self.shell(assignment, |_| true).await.map(drop)
    }

    /// The blocks under a heading.
    pub async fn run(&mut self, heading: &str) -> Result<()> {
        for place in self.blocks(heading)? {
            self.run_block(place).await?;
        }
        Ok(())
    }

    /// The one block under a heading, which is a command that runs until it is stopped.
    pub fn start(&mut self, heading: &str) -> Result<Follower> {
        let [place] = self.blocks(heading)?[..] else { bail!("{heading:?} has several blocks") };
        self.has_run[place] = true;
        let line = self.pieces[place].trim_start_matches("sh").trim();
        let command = self.bash(&format!(". ./.state; exec {line} \"$@\""))?;
        Follower::start(command, self.folder.path().join(format!("{place}.log")))
    }

    fn bash(&self, script: &str) -> Result<Command> {
        let own = program()?.parent().context("the program is in no folder")?.to_owned();
        let mut shell = Command::new("bash");
        shell.args(["-c", script, "bash"]).current_dir(self.folder.path()).kill_on_drop(true);
        shell.env("HOME", self.folder.path()).env_remove("KUBECONFIG");
        shell.env("PATH", format!("{}:{}", own.display(), std::env::var("PATH")?));
        Ok(shell)
    }

    fn blocks(&self, heading: &str) -> Result<Vec<usize>> {
        let under = |place: &usize| {
            let lines = self.pieces[..*place].iter().step_by(2).flat_map(|text| text.lines());
            lines.filter_map(|line| line.strip_prefix("## ")).next_back() == Some(heading)
        };
        let places: Vec<_> = (1..self.pieces.len()).step_by(2).filter(under).collect();
        ensure!(!places.is_empty(), "{} has no commands under {heading:?}", self.file.display());
        Ok(places)
    }

    async fn run_block(&mut self, place: usize) -> Result<()> {
        self.has_run[place] = true;
        let block = self.pieces[place].clone();
        let (language, lines) = block.split_once('\n').context("a block is empty")?;
        if language == "sh" {
            let (code, shown) = self.shell(lines, |_| true).await?;
            ensure!(code == 0, "{lines}ended with {code}:\n{shown}");
            return Ok(());
        }
        let mut real = String::new();
        for command in lines.lines().filter_map(|line| line.strip_prefix("$ ")) {
            let is_progress =
                |line: &str| !["error", "warning", " "].iter().any(|start| line.starts_with(start));
            let (code, shown) =
                self.shell(command, |line| !is_progress(line) && !tells_of_load(line)).await?;
            real += &format!("$ {command}\n{shown}");
            if code != 0 {
                real += &format!("[exit code {code}]\n");
            }
        }
        let steady =
            |text: &str| VARYING.replace_all(text, " ").split_whitespace().collect::<Vec<_>>().join(" ");
        let pairs = NAME.find_iter(lines).zip(NAME.find_iter(&real));
        self.words.extend(pairs.map(|(shown, real)| (shown.as_str().into(), real.as_str().into())));
        if steady(lines) != steady(&real) {
            ensure!(
                std::env::var_os(REWRITE).is_some(),
                "{} differs; if that is meant, set {REWRITE}. It got:\n{real}",
                self.file.display()
            );
            self.pieces[place] = format!("{language}\n{real}");
            fs::write(&self.file, self.pieces.join("```"))?;
        }
        Ok(())
    }

    /// Returns the exit code, and the chosen lines of stderr with stdout after them.
    async fn shell(&self, commands: &str, is_shown: impl Fn(&str) -> bool) -> Result<(i32, String)> {
        let word = Regex::new(r"[\w-]+")?;
        let commands = word.replace_all(commands, |found: &regex::Captures| {
            self.words.get(&found[0]).cloned().unwrap_or_else(|| found[0].into())
        });
        let keep = "trap '{ export -p; declare -f; } > .state' EXIT";
        let script = format!("[ ! -f .state ] || . ./.state; set -aeo pipefail; {keep}\n{commands}");
        let ended = self.bash(&script)?.output().await?;
        let (stderr, stdout) = (String::from_utf8(ended.stderr)?, String::from_utf8(ended.stdout)?);
        let mut shown: String =
            stderr.lines().filter(|line| is_shown(line)).map(|line| format!("{line}\n")).collect();
        shown += &stdout;
        if let Some(namespace) = self.words.get("fleet") {
            shown = shown.replace(namespace, "fleet");
        }
        Ok((ended.status.code().unwrap_or(-1), shown))
    }

    /// Fails if the page has a command that was not run.
    pub fn close(self) -> Result<()> {
        let left: Vec<_> = self.pieces.iter().zip(&self.has_run).filter(|(_, has_run)| !**has_run).collect();
        ensure!(left.is_empty(), "{} has commands that no test runs: {left:?}", self.file.display());
        Ok(())
    }
}
