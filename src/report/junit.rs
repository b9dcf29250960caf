//! The report for a CI system: one case for the run, for each Cluster and for each verification.

use std::time::Duration;

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::text::{Body, Layout};
use super::{ClusterReport, Ending, Report, Step, escape};

pub fn render(report: &Report) -> String {
    let mut causes: Vec<_> =
        report.error.iter().cloned().chain(report.errors().map(ToString::to_string)).collect();
    match report.outcome.exit_code() {
        0 => causes.clear(),
        code => causes.push(format!("exit code {code}")),
    }
    let mut run = case(report.command, status(&causes));
    let text = format!("{}{}", Body { report, layout: Layout::default() }, Ending(report));
    run.set_time(Duration::from_secs_f64(report.seconds)).set_system_out(escape::text(&text));
    let warnings = report.findings.iter().filter(|finding| !finding.blocks());
    run.set_system_err(escape::text(&warnings.map(|finding| format!("{finding}\n")).collect::<String>()));

    let mut suite = TestSuite::new(format!("capi-move {}", report.command));
    suite.add_test_case(run);
    suite.add_test_cases(report.clusters.iter().map(|cluster| {
        case(
            &format!("Cluster {}/{}: {}", cluster.namespace, cluster.name, report.command),
            of_cluster(report, cluster),
        )
    }));
    suite.add_test_cases(
        report
            .verified
            .iter()
            .map(|row| case(&format!("{}: {}", row.object, row.check), status(&row.failures))),
    );
    let mut xml = quick_junit::Report::new("capi-move");
    xml.add_test_suite(suite);
    xml.to_string().unwrap_or_default()
}

/// It passes only if the Cluster is where the command was to take it.
fn of_cluster(report: &Report, cluster: &ClusterReport) -> TestCaseStatus {
    let has_arrived = match cluster.step {
        Step::Moved => true,
        Step::Saved => report.backup.is_some(),
        Step::Held => report.command_line.has("hold"),
        Step::Undone => report.command == "abort",
        _ => false,
    };
    let place = format!("its last step: {}", cluster.doing());
    match &cluster.error {
        Some(error) => status(std::slice::from_ref(error)),
        None if has_arrived => TestCaseStatus::success(),
        None if cluster.step == Step::NotStarted || report.outcome.exit_code() == 0 => {
            let mut skipped = TestCaseStatus::skipped();
            skipped.set_message(place);
            skipped
        }
        None => status(&[format!("the {} was not finished; {place}", report.noun())]),
    }
}

fn status(failures: &[String]) -> TestCaseStatus {
    failures.first().map_or(TestCaseStatus::success(), |first| {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
        status.set_message(escape::text(first)).set_description(escape::text(&failures.join("\n")));
        status
    })
}

fn case(name: &str, status: TestCaseStatus) -> TestCase {
    let mut case = TestCase::new(escape::line(name), status);
    case.set_classname("capi-move");
    case
}
