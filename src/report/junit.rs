//! The report for a CI system: one case for the run, for each Cluster and for each verification.

use std::time::Duration;

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::Report;

pub fn render(report: &Report) -> String {
    let blocking = report.findings.iter().filter(|finding| finding.blocks()).map(ToString::to_string);
    let mut causes: Vec<_> = report.error.iter().cloned().chain(blocking).collect();
    match report.outcome.exit_code() {
        0 => causes.clear(),
        code => causes.push(format!("exit code {code}")),
    }
    let mut run = case(report.command.into(), &causes);
    run.set_time(Duration::from_secs_f64(report.seconds)).set_system_out(report.to_string());
    let warnings = report.findings.iter().filter(|finding| !finding.blocks());
    run.set_system_err(warnings.map(|finding| format!("{finding}\n")).collect::<String>());

    let mut suite = TestSuite::new(format!("capi-move {}", report.command));
    suite.add_test_case(run);
    suite.add_test_cases(report.clusters.iter().map(|cluster| {
        case(
            format!("Cluster {}/{}: {}", cluster.namespace, cluster.name, report.command),
            cluster.error.as_slice(),
        )
    }));
    suite.add_test_cases(
        report.verified.iter().map(|row| case(format!("{}: {}", row.object, row.check), &row.failures)),
    );
    let mut xml = quick_junit::Report::new("capi-move");
    xml.add_test_suite(suite);
    xml.to_string().unwrap_or_default()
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
