//! What each kind of ending prints, as text and as JSON, against the files in e2e/tests/golden.

use std::fs;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use capi_move_e2e::wire::{Call, Verdict};
use capi_move_e2e::{fleet, program};
use futures::future::try_join_all;
use regex::Regex;
use serde_json::{Value, json};

use crate::case::{Case, is_copying, object};
use crate::lab::Lab;
use crate::restores::refusal;
use crate::run::{Run, tells_of_load};

crate::tests![each_ending_is_reported_as_its_golden_file_says];

/// Set it to write the files anew. JSON is a released interface, so its files may only grow.
pub const REWRITE: &str = "CAPI_MOVE_REWRITE_GOLDEN";
/// What differs from run to run. Only the type of each value is kept.
const VARYING: [&str; 12] = [
    "seconds",
    "pausedSeconds",
    "restoreSeconds",
    "ageSeconds",
    "time",
    "requests",
    "servers",
    "lockHolders",
    "holder",
    "began",
    "since",
    "lastSeen",
];

pub const VARYING_FIGURES: &str =
    r"127\.0\.0\.1:\d+|\d{4}-\d\d-\d\dT[\d:]+Z|\d+\.\d+ (s|KiB)|\b\d+[ms]\b|[\w.-]+, pid \d+, \w+";

/// One namespace, whose reports are in one format.
struct Reporter {
    case: Arc<Case>,
    format: &'static str,
}

async fn each_ending_is_reported_as_its_golden_file_says() -> Result<()> {
    // A report can name other namespaces, and a drill's scratch cluster must be empty.
    let lab = Lab::private(Vec::new()).await?;
    let start = async |format| {
        let left = object("Secret/stray", &["ConfigMap/labelled"]);
        let mut labelled = object("ConfigMap/labelled", &[]);
        labelled["metadata"]["labels"] = json!({"clusterctl.cluster.x-k8s.io/move": ""});
        let objects = [fleet::shared()?, fleet::cluster("alpha")?, vec![labelled, left]].concat();
        anyhow::Ok(Reporter { case: Case::on(lab.clone(), objects).await?, format })
    };
    let reporters = try_join_all(["text", "json"].map(start)).await?;
    for reporter in &reporters {
        reporter.check("drill", "drill SOURCE TARGET").await?;
    }
    try_join_all(reporters.iter().map(Reporter::moves)).await?;
    for reporter in &reporters {
        reporter.check("nothing-to-move", "SOURCE TARGET").await?;
    }
    try_join_all(reporters.iter().map(Reporter::restores)).await.map(drop)
}

impl Reporter {
    async fn moves(&self) -> Result<()> {
        let case = &self.case;
        self.check("dry-run", "SOURCE TARGET --dry-run").await?;
        self.check("graph", "graph SOURCE").await?;
        self.check("backup", "backup SOURCE BACKUP").await?;

        let set_node =
            |node: Value| case.patch_source("Machine/alpha-cp/status", json!({"status": {"nodeRef": node}}));
        set_node(Value::Null).await?;
        self.check("refused", "SOURCE TARGET").await?;
        set_node(json!({"name": "alpha-cp"})).await?;

        case.hook(async |_, call| Ok(if is_copying(&call) { refusal() } else { Verdict::Pass }));
        self.check("undone", "SOURCE TARGET").await?;
        case.kill_at(is_copying).await?;
        self.check("abort", "abort SOURCE TARGET").await?;
        case.kill_at(Call::is_commit).await?;
        self.check("status", "status SOURCE TARGET").await?;
        self.check("stopped", "abort SOURCE --lock-term 1s").await?;
        self.check("finished", "SOURCE TARGET").await?;

        self.check("verify", "verify TARGET --against BACKUP").await?;
        let server = json!({"spec": {"providerID": "lab://other"}});
        case.target().patch(&case.namespace, "Machine/alpha-cp", server).await?;
        self.check("verify-differs", "verify TARGET --against BACKUP").await
    }

    /// Into the source, which the Cluster has left, and from there to another namespace of the target.
    async fn restores(&self) -> Result<()> {
        self.case.stop_audit("the moved Cluster runs on the target beside the one that is restored").await?;
        self.check("restore-held", "restore BACK BACKUP --hold").await?;
        self.check("restore", "restore BACK BACKUP --skip-check nodes").await?;
        self.check("move", "SOURCE TARGET --to-namespace RENAMED --skip-check provisioning").await
    }

    async fn check(&self, name: &str, arguments: &str) -> Result<()> {
        let (case, format) = (&self.case, self.format);
        let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
        let word = |word: &str| match word {
            "SOURCE" => format!("--from {from}"),
            "TARGET" => format!("--to {to}"),
            "BACK" => format!("--to {from}"),
            "BACKUP" => case.path("backup"),
            "RENAMED" => format!("{}-new", case.namespace),
            other => other.into(),
        };
        let words: Vec<_> = arguments.split(' ').map(word).collect();
        let run = case.execute(case.bare_command(&format!("{} -o {format}", words.join(" ")))?).await?;
        let (extension, shown) =
            if format == "json" { ("json", steady_json(&run)) } else { ("txt", steady_text(&run)) };
        let names = [
            (case.path("backup"), "BACKUP"),
            (from.to_string(), "old.kubeconfig"),
            (to.to_string(), "new.kubeconfig"),
            (program()?.display().to_string(), "capi-move"),
            (case.namespace.clone(), "fleet"),
        ];
        let shown = names.iter().fold(shown, |shown, (real, name)| shown.replace(real, name));
        // Its first column is as wide as the namespace's name.
        let shown = if name == "dry-run" {
            Regex::new(r"(\S) {2,}")?.replace_all(&shown, "$1  ").into()
        } else {
            shown
        };

        let file = format!("{}/tests/golden/{name}.{extension}", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os(REWRITE).is_some() {
            fs::write(&file, &shown)?;
        }
        ensure!(
            fs::read_to_string(&file)? == shown,
            "{file} differs; if that is meant, set {REWRITE}. It got:\n{shown}"
        );
        Ok(())
    }
}

/// The findings, the report and the exit code, without the progress between them.
fn steady_text(run: &Run) -> String {
    let is_finding = |line: &&str| {
        ["error: ", "warning: ", "  remedy: ", "  to go on"].iter().any(|start| line.starts_with(start))
            && !tells_of_load(line)
    };
    let lines: Vec<_> =
        run.stderr.lines().filter(is_finding).chain(run.stdout.lines()).map(steady_line).collect();
    format!("{}\n[exit code {}]\n", lines.join("\n"), run.code.unwrap_or(-1))
}

/// With no time, no port and no holder of a lock.
fn steady_line(line: &str) -> String {
    static FIGURES: LazyLock<Regex> = LazyLock::new(|| Regex::new(VARYING_FIGURES).unwrap());
    FIGURES.replace_all(line, "N").into()
}

fn steady_json(run: &Run) -> String {
    fn steady(value: &Value, varies: bool) -> Value {
        match value {
            Value::Object(fields) => (fields.iter())
                .map(|(name, field)| (name, steady(field, varies || VARYING.contains(&name.as_str()))))
                .collect(),
            Value::Array(items) => items.iter().map(|item| steady(item, varies)).collect(),
            Value::Number(_) if varies => 0.into(),
            Value::String(_) if varies => "".into(),
            Value::String(text) => steady_line(text).into(),
            other => other.clone(),
        }
    }
    format!("{:#}\n", steady(&run.json(), false))
}
