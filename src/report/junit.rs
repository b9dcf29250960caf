//! The report for a CI system: one case for the run, for each Cluster and for each verification.

use std::time::Duration;

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::Report;

impl Report {
    pub fn junit(&self) -> String {
        let blocking = self.findings.iter().filter(|finding| finding.blocks()).map(ToString::to_string);
        let mut causes: Vec<_> = self.error.iter().cloned().chain(blocking).collect();
        match self.outcome.exit_code() {
            0 => causes.clear(),
            code => causes.push(format!("exit code {code}")),
        }
        let mut run = case(self.command.into(), &causes);
        run.set_time(Duration::from_secs_f64(self.seconds)).set_system_out(self.to_string());
        let warnings = self.findings.iter().filter(|finding| !finding.blocks());
        run.set_system_err(warnings.map(|finding| format!("{finding}\n")).collect::<String>());

        let mut suite = TestSuite::new(format!("capi-move {}", self.command));
        suite.add_test_case(run);
        suite.add_test_cases(self.clusters.iter().map(|cluster| {
            case(
                format!("Cluster {}/{}: {}", cluster.namespace, cluster.name, self.command),
                cluster.error.as_slice(),
            )
        }));
        suite.add_test_cases(
            self.verified.iter().map(|row| case(format!("{}: {}", row.object, row.check), &row.failures)),
        );
        let mut report = quick_junit::Report::new("capi-move");
        report.add_test_suite(suite);
        report.to_string().unwrap_or_default()
    }
}

fn case(name: String, failures: &[String]) -> TestCase {
    let status = failures.first().map_or(TestCaseStatus::success(), |first| {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
        status.set_message(first.as_str()).set_description(failures.join("\n"));
        status
    });
    let mut case = TestCase::new(name, status);
    case.set_classname("capi-move");
    case
}
