//! A short way to say in a unit test which findings are expected.

use super::Finding;

/// Each finding must begin as its counterpart does: `error`, `final` for an error that cannot be
/// skipped, or `warning`; then the check's name, a colon, and a part of the message.
#[track_caller]
pub fn assert_findings(findings: impl IntoIterator<Item = Finding>, expected: &[&str]) {
    let findings: Vec<_> = findings.into_iter().collect();
    let is_like = |(finding, expected): (&Finding, &&str)| {
        let weight = match (finding.blocks(), finding.skippable) {
            (true, true) => "error",
            (true, false) => "final",
            (false, _) => "warning",
        };
        let words = expected.strip_prefix(&format!("{weight} {}: ", finding.check));
        words.is_some_and(|words| finding.message.contains(words)) && !finding.remedy.is_empty()
    };
    assert!(
        findings.len() == expected.len() && findings.iter().zip(expected).all(is_like),
        "expected {expected:#?}, and found {findings:#?}"
    );
}
