//! Runs steps in order, says how each went, and keeps that for the JUnit report.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

pub struct Suite {
    name: String,
    cases: Vec<TestCase>,
}

impl Suite {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), cases: Vec::new() }
    }

    pub fn has_passed(&self) -> bool {
        !self.cases.iter().any(|case| matches!(case.status, TestCaseStatus::NonSuccess { .. }))
    }

    /// Skipped after a failure.
    pub async fn step(&mut self, name: &str, work: impl Future<Output = Result<()>>) {
        self.step_if(true, name, work).await;
    }

    pub async fn step_if(&mut self, possible: bool, name: &str, work: impl Future<Output = Result<()>>) {
        if possible && self.has_passed() {
            self.always(name, work).await;
        } else {
            println!("skipped         {}: {name}", self.name);
            self.cases.push(TestCase::new(name, TestCaseStatus::skipped()));
        }
    }

    /// Returns whether it passed.
    pub async fn always(&mut self, name: &str, work: impl Future<Output = Result<()>>) -> bool {
        let started = Instant::now();
        let outcome = work.await;
        let (took, verdict) = (started.elapsed(), if outcome.is_ok() { "ok" } else { "FAILED" });
        println!("{verdict:7} {:6.1}s {}: {name}", took.as_secs_f32(), self.name);
        let mut case = TestCase::new(name, TestCaseStatus::success());
        if let Err(error) = &outcome {
            println!("{error:#}");
            case.status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            // XML cannot hold these two, and the writer lets them through.
            case.status.set_message(format!("{error:#}").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}"));
        }
        case.set_time(took);
        self.cases.push(case);
        outcome.is_ok()
    }
}

pub fn write_junit(path: &Path, suites: &[Suite]) -> Result<()> {
    let mut report = Report::new("capi-move e2e");
    for Suite { name, cases } in suites {
        let mut suite = TestSuite::new(name);
        for mut case in cases.iter().cloned() {
            case.set_classname(name);
            suite.add_test_case(case);
        }
        report.add_test_suite(suite);
    }
    Ok(report.serialize(File::create(path)?)?)
}
