//! What one run of the program has printed, and how it ended.

use std::sync::LazyLock;

use capi_move_e2e::{items, text};
use serde_json::Value;

pub struct Run {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stderr, self.stdout);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.mentions(words), "expected {words:?} in\n{}{}", self.stderr, self.stdout);
        self
    }

    /// A run that was not must have succeeded.
    #[track_caller]
    pub fn was_killed(self) -> bool {
        let killed = self.code.is_none();
        if !killed {
            self.exits(0);
        }
        killed
    }

    pub fn mentions(&self, words: &str) -> bool {
        self.stderr.contains(words) || self.stdout.contains(words)
    }

    /// It has to fit the published schema.
    #[track_caller]
    pub fn json(&self) -> Value {
        static SCHEMA: LazyLock<(boon::Schemas, boon::SchemaIndex)> = LazyLock::new(|| {
            let mut schemas = boon::Schemas::new();
            let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/report.schema.json");
            let index = boon::Compiler::new().compile(file, &mut schemas).unwrap();
            (schemas, index)
        });
        let report = serde_json::from_str(&self.stdout).unwrap();
        SCHEMA.0.validate(&report, SCHEMA.1).unwrap_or_else(|error| panic!("{error:#}"));
        report
    }

    /// The command that it has printed under a line that starts so.
    #[track_caller]
    pub fn command(&self, purpose: &str) -> String {
        let command = self.stdout.lines().skip_while(|line| !line.starts_with(purpose)).nth(1);
        command
            .unwrap_or_else(|| panic!("expected {purpose:?} in\n{}{}", self.stderr, self.stdout))
            .trim()
            .into()
    }

    /// A Cluster's row of the table, with single spaces.
    #[track_caller]
    pub fn shows(self, row: &str) -> Self {
        let has_it = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ").starts_with(row);
        assert!(self.stdout.lines().any(has_it), "expected {row:?} in\n{}{}", self.stderr, self.stdout);
        self
    }

    /// The names of the checks that refused, from `-o json`.
    pub fn errors(&self) -> Vec<String> {
        let report = self.json();
        let errors = items(&report["findings"]).iter().filter(|finding| finding["severity"] == "error");
        let mut checks = Vec::new();
        for finding in errors {
            assert_ne!(finding["remedy"], "");
            checks.push(text(&finding["check"]).into());
        }
        checks
    }
}

/// Whether it is a warning that any run may print on a busy machine, and that leaves the run as safe as it was.
pub fn tells_of_load(line: &str) -> bool {
    ["retrying", "reading past its cache", "to answer steadily"].iter().any(|words| line.contains(words))
}
