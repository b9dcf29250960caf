//! A drill's report as one page for an auditor. It needs no other file and runs no script, and the
//! template escapes every name.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{DrillReport, Outcome, Report, Verification, rounded};
use crate::check::Check;
use crate::model::Key;
use crate::model::capi::CLUSTER;
use crate::model::content::count;
use crate::plan::explain::{Entry, OWNED};

const STYLE: &str = "
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: .5rem } h2 { margin-top: 2rem; border-bottom: 1px solid #d0d7de }
h3, td, li, p { overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .2rem .75rem .2rem 0; border-bottom: 1px solid #eaeef2 }
.summary th { width: 13rem } .graph td + td { width: 34% }
.verdict { font-size: 1.15rem; font-weight: 600; padding: .6rem 1rem; border-left: .4rem solid; background: #f6f8fa }
.pass { color: #116329 } .fail { color: #a40e26 } .aside { color: #57606a }
.branch { display: block; border-left: 1px solid #afb8c1; padding-left: .5rem }
";
/// Deeper objects are drawn at this depth.
const DEEPEST: usize = 12;

type Checks<'a> = HashMap<&'a Key, Vec<&'a Verification>>;

pub fn render(report: &Report) -> String {
    let (passed, verdict) = match report.outcome {
        Outcome::Done if report.dry_run => (false, "Dry run: nothing was restored."),
        Outcome::Done => (true, "Passed: the backup was restored, and no difference was found."),
        Outcome::Differs => (false, "Failed: the drill found a difference."),
        _ => (false, "Failed: the drill could not be completed."),
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Restore drill" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "Restore drill" }
                p.verdict.pass[passed].fail[!passed] { (verdict) }
                (summary(report))
                (findings(report))
                @if let Some(drill) = &report.drill {
                    h2 { "What this drill does not prove" }
                    ul { @for limit in &drill.not_proven { li { "That " (limit) "." } } }
                    (clusters(report, drill))
                    (certificates(drill))
                }
            }
        }
    };
    page.into_string()
}

fn summary(report: &Report) -> Markup {
    html! {
        table.summary {
            tr { th { "Drill ended" } td { (format!("{:.0}", Timestamp::now())) ", with capi-move " (env!("CARGO_PKG_VERSION")) } }
            @if let Some(backup) = &report.backup {
                tr { th { "Backup" } td {
                    @if backup.place.is_empty() { "read from the live cluster" } @else { (backup.place) }
                    @if let Some(id) = &backup.generation { ", generation " (id) }
                } }
                tr { th { "Age of the backup" } td {
                    @match backup.time.zip(backup.age_seconds) {
                        Some((time, age)) => { (rounded(age).to_string()) " (taken " (format!("{time:.0}")) ")" }
                        None => "unknown",
                    }
                } }
                tr { th { "It holds" } td { (count(backup.clusters, "Cluster")) " and " (count(backup.objects, "object")) } }
            }
            @if let Some(drill) = &report.drill {
                tr { th { "Time to restore" } td { (format!("{:.1} s", drill.restore_seconds)) ", for " (count(drill.compared, "object")) } }
                tr { th { "Restored into" } td {
                    @if drill.local { "a throwaway etcd and API server on the same machine" } @else { "a scratch management cluster" }
                } }
            }
        }
    }
}

fn findings(report: &Report) -> Markup {
    html! {
        @if report.error.is_some() || !report.findings.is_empty() {
            h2 { "Errors and warnings" }
            ul {
                @if let Some(error) = &report.error { li.fail { (error) } }
                @for finding in &report.findings {
                    li {
                        @if finding.blocks() { strong.fail { "Error: " } } @else { strong { "Warning: " } }
                        (finding.message) br; span.aside { "Remedy: " (finding.remedy) }
                    }
                }
            }
        }
    }
}

fn clusters(report: &Report, drill: &DrillReport) -> Markup {
    let mut checks = Checks::new();
    for row in &report.verified {
        checks.entry(&row.object).or_default().push(row);
    }
    let trees: Vec<_> = drill.graphs.iter().flat_map(|forest| trees(forest)).collect();
    let (own, shared): (Vec<_>, Vec<_>) =
        trees.into_iter().partition(|tree| tree.first().is_some_and(|(root, _)| root.key.is(CLUSTER)));
    let has_failed = |(entry, _): &&(&Entry, usize)| {
        checks.get(&entry.key).into_iter().flatten().any(|row| !row.failures.is_empty())
    };
    html! {
        h2 { "Clusters" }
        p.aside { "Each object is under the one that owns it, or is linked to it in another way. What Clusters share is shown once. Secrets were restored with filler; their real values were checked against the backup's checksums." }
        @for tree in &own {
            @let failed = tree.iter().filter(has_failed).count();
            h3 {
                @if let Some((root, _)) = tree.first() { (root.key.to_string()) ": " }
                @if failed == 0 { span.pass { (count(tree.len(), "object")) ", none failed" } }
                @else { span.fail { (failed) " of " (count(tree.len(), "object")) " failed" } }
            }
            (graph(tree, &checks, drill))
        }
        @if !shared.is_empty() { h3 { "Other shared objects" } (graph(&shared.concat(), &checks, drill)) }
    }
}

/// Each tree depth first, with each object's depth.
fn trees(forest: &[Entry]) -> Vec<Vec<(&Entry, usize)>> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for (index, entry) in forest.iter().enumerate() {
        children.entry(entry.parent).or_default().push(index);
    }
    let tree = |&root: &usize| {
        let (mut open, mut rows) = (vec![(root, 0)], Vec::new());
        while let Some((index, depth)) = open.pop() {
            rows.push((&forest[index], depth));
            open.extend(
                children.get(&Some(index)).into_iter().flatten().rev().map(|&child| (child, depth + 1)),
            );
        }
        rows
    };
    children.get(&None).into_iter().flatten().map(tree).collect()
}

fn graph(rows: &[(&Entry, usize)], checks: &Checks, drill: &DrillReport) -> Markup {
    html! {
        table.graph {
            tr { th { "Object" } th { "Checks" } }
            @for (Entry { key, via, .. }, depth) in rows {
                tr {
                    td { span.branch[*depth > 0] style=(format!("margin-left: {}rem", depth.min(&DEEPEST))) {
                        span.aside { (key.kind) } " " (key.name)
                        @if *depth > 0 && *via != OWNED { span.aside { " (linked)" } }
                    } }
                    td {
                        @if !checks.contains_key(key) { span.aside { "not restored" } }
                        @for row in checks.get(key).into_iter().flatten() {
                            @for failure in &row.failures { div.fail { "Failed: " (failure) } }
                            @if row.failures.is_empty() { div.pass {
                                @match row.check {
                                    Check::Restored if drill.dry_run_only.contains(key) => "accepted as a dry run",
                                    Check::Restored => "restored as saved",
                                    _ => "certificates checked",
                                }
                            } }
                        }
                    }
                }
            }
        }
    }
}

fn certificates(drill: &DrillReport) -> Markup {
    html! {
        @if !drill.certificates.is_empty() {
            h2 { "Certificates" }
            table {
                tr { th { "Secret" } th { "Field" } th { "Expires" } th { "Its key" } }
                @for certificate in &drill.certificates {
                    tr {
                        td { (certificate.secret.namespace) "/" (certificate.secret.name) }
                        td { (certificate.field) }
                        td.fail[certificate.expires_soon] { (certificate.not_after.map_or("unknown".into(), |time| time.to_string())) }
                        @match certificate.key_matches {
                            Some(true) => td.pass { "matches" },
                            Some(false) => td.fail { "does not match" },
                            None => td.aside { "not checked" },
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::explain::Fate;

    #[test]
    fn names_and_messages_stay_text_and_a_failure_shows_at_its_cluster() {
        let hostile = "<script>alert(1)</script>\"><img src=x>";
        let key = Key::new(CLUSTER, "fleet", hostile);
        let entry =
            Entry { key: key.clone(), fate: Fate::Moved, parent: None, via: "", reason: None, cause: None };
        let page = render(&Report {
            outcome: Outcome::Differs,
            error: Some(hostile.into()),
            findings: vec![Check::Restored.error(hostile, hostile)],
            verified: vec![Verification {
                object: key,
                check: Check::Restored,
                failures: vec![hostile.into()],
            }],
            drill: Some(DrillReport { graphs: vec![vec![entry]], ..DrillReport::default() }),
            ..Report::default()
        });
        assert!(!page.contains("<script") && !page.contains("<img"), "{page}");
        assert_eq!(page.matches("&lt;script&gt;").count(), 6);
        assert!(
            page.contains("1 of 1 object failed") && page.contains("Failed: the drill found a difference")
        );
    }
}
