//! What an operator sees on a real pty of 80 columns, as a terminal emulator draws it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, program, until};
use pty_process::{Command, Pty, Size};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use tokio::sync::watch;

use crate::case::{Case, is_copying, is_deleting, object};
use crate::lab::Lab;

crate::tests![
    it_shows_something_before_any_answer_and_the_bar_moves_for_one_cluster,
    ctrl_c_leaves_no_bar,
    the_tree_fits_and_a_plans_warnings_come_last,
];

const SIZE: (u16, u16) = (120, 80);

struct Terminal {
    pty: Pty,
    child: Child,
    emulator: vt100::Parser,
}

impl Terminal {
    fn run(case: &Case, arguments: &str) -> Result<Self> {
        let (pty, pts) = pty_process::open()?;
        pty.resize(Size::new(SIZE.0, SIZE.1))?;
        let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
        let target = if arguments == "graph" { String::new() } else { format!("--to {to}") };
        let words = format!("{arguments} --from {from} {target} -n {}", case.namespace);
        let command =
            Command::new(program()?).env_clear().env("TERM", "xterm").args(words.split_whitespace());
        let child = command.kill_on_drop(true).spawn(pts)?;
        Ok(Self { pty, child, emulator: vt100::Parser::new(SIZE.0, SIZE.1, 0) })
    }

    /// Returns false once the program has closed the terminal.
    async fn draw(&mut self) -> Result<bool> {
        let mut bytes = [0; 4096];
        let read = tokio::time::timeout(Duration::from_secs(180), self.pty.read(&mut bytes)).await;
        let length = read.with_context(|| self.screen())?.unwrap_or(0);
        self.emulator.process(&bytes[..length]);
        Ok(length > 0)
    }

    fn screen(&self) -> String {
        self.emulator.screen().contents()
    }

    async fn await_words(&mut self, words: &str) -> Result<String> {
        while !self.screen().contains(words) {
            assert!(self.draw().await?, "expected {words:?} in\n{}", self.screen());
        }
        Ok(self.screen())
    }

    async fn end(mut self, code: i32) -> Result<String> {
        while self.draw().await? {}
        assert_eq!(self.child.wait().await?.code(), Some(code), "{}", self.screen());
        Ok(self.screen())
    }
}

/// Each moment's requests wait until the test has come as far.
fn hold_at(case: &std::sync::Arc<Case>, moments: &'static [fn(&Call) -> bool]) -> watch::Sender<usize> {
    let (passed, waiting) = watch::channel(0);
    case.hook(move |_, call| {
        let (mut waiting, moment) = (waiting.clone(), moments.iter().position(|is_it| is_it(&call)));
        async move {
            drop(waiting.wait_for(|&passed| moment.is_none_or(|moment| moment < passed)).await);
            Ok(Verdict::Pass)
        }
    });
    passed
}

fn assert_no_bar(screen: &str) {
    let without_log = screen.replace("alpha: waiting", "").replace("alpha: interrupted", "");
    assert!(!screen.contains(['█', '░']) && !without_log.contains("alpha: "), "{screen}");
}

async fn it_shows_something_before_any_answer_and_the_bar_moves_for_one_cluster() -> Result<()> {
    let case = Case::new().await?;
    let passed = hold_at(&case, &[|call| call.path.ends_with("/kube-system"), is_copying, is_deleting]);
    let mut terminal = Terminal::run(&case, "move")?;
    assert!(terminal.await_words("reading both sides").await?.starts_with("the source is http://127.0.0.1:"));

    let mut lengths = BTreeSet::new();
    for (moment, step) in [(1, "alpha: copying"), (2, "alpha: deleting from the source")] {
        passed.send_replace(moment);
        lengths.insert(terminal.await_words(step).await?.matches('█').count());
    }
    assert!(lengths.len() == 2 && !lengths.contains(&0), "{lengths:?}");
    passed.send_replace(3);
    assert_no_bar(&terminal.end(0).await?);
    case.ensure_moved().await
}

async fn ctrl_c_leaves_no_bar() -> Result<()> {
    let case = Case::new().await?;
    case.stop_controllers();
    let mut terminal = Terminal::run(&case, "move --pause-timeout 1m")?;
    terminal.await_words("alpha: waiting for 4 objects to acknowledge the pause").await?;
    terminal.await_words("alpha: pausing").await?;
    terminal.pty.write_all(b"\x03").await?;
    let screen = terminal.end(1).await?;
    assert_no_bar(&screen);
    assert!(screen.contains("On the source as before: alpha."), "{screen}");
    until("the wire is idle", || async { case.wire.is_idle() }).await?;
    assert!(!case.is_paused(Side::Source, "Cluster/alpha").await?);
    Ok(())
}

async fn the_tree_fits_and_a_plans_warnings_come_last() -> Result<()> {
    let long = format!("Widget/{}", "a-long-name-".repeat(9) + "end");
    let mut labelled = object("ConfigMap/labelled", &[]);
    labelled["metadata"]["labels"] = serde_json::json!({"clusterctl.cluster.x-k8s.io/move": ""});
    let more =
        vec![object(&long, &["Machine/alpha-cp"]), labelled, object("Secret/stray", &["ConfigMap/labelled"])];
    let objects = [fleet::shared()?, fleet::cluster("alpha")?, fleet::cluster("beta")?, more].concat();
    let case = Case::on(Lab::common().await?, objects).await?;

    let mut terminal = Terminal::run(&case, "graph")?;
    terminal.await_words("would stay.").await?;
    let screen = terminal.emulator.screen();
    assert!((0..SIZE.0).all(|row| !screen.row_wrapped(row)), "{}", screen.contents());
    assert!(terminal.end(0).await?.lines().any(|line| line.starts_with("│") && line.ends_with("end")));

    let screen = Terminal::run(&case, "move --dry-run")?.end(0).await?;
    let places = ["MACHINES", "/beta ", "warning: [left-behind]", "Dry run: nothing stands"]
        .map(|words| screen.find(words));
    assert!(places.is_sorted() && places[0].is_some() && !screen.contains("LabMachine"), "{screen}");
    Ok(())
}
