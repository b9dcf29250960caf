//! What the program does before it reaches any cluster.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// The exit code, stdout and stderr, with no kubeconfig in reach but a dead one in `dead`.
fn run(arguments: &str) -> (i32, String, String) {
    let home = TempDir::new().unwrap();
    let dead = "current-context: a\nclusters: [{name: a, cluster: {server: 'http://127.0.0.1:1'}}]\n\
                contexts: [{name: a, context: {cluster: a}}]";
    std::fs::write(home.path().join("dead"), dead).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_capi-move"));
    command.env_clear().env("HOME", home.path()).current_dir(home.path());
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn wrong_usage_exits_with_2_and_says_what_is_wrong() {
    for (arguments, cause) in [
        ("", "needs a target"),
        ("move --from dead --dry-run=false", "needs a target"),
        ("--to dead -n Fleet", "lower-case"),
        ("--to dead --concurrency 0", "--concurrency"),
        ("--to dead --pause-timeout soon", "expected a duration"),
        ("--to dead --request-timeout 0s", "more than zero"),
        ("--to dead --skip-check same-cluster", "pause-ack"),
        ("abort --dry-run", "no dry run"),
        ("pivot", "give --cluster once"),
        ("verify --against saved", "give --to"),
        ("restore saved", "needs a target"),
        ("backup saved --to dead", "unexpected argument '--to'"),
        ("--to-directory saved --to dead", "has no target"),
        ("drill --to dead", "needs a backup, --repo or --from"),
        ("drill saved --local --to dead", "either --to or --local"),
        ("backup s3://bucket/x", "take as --repo"),
        ("--to dead --backup-to gs://bucket/x", "take as --repo"),
        ("--to-directory s3://bucket/x", "take as --repo"),
        ("backup --repo s4://bucket/x", "a repository is a folder"),
        ("backup", "<PATH|--repo <FOLDER|URL>>"),
        ("restore saved --repo all --dry-run", "'[PATH]' cannot be used with '--repo"),
        ("restore --repo all --dry-run --generation yesterday", "or a time such as"),
        ("backup saved --follow", "'[PATH]' cannot be used with '--follow'"),
        ("backup saved --keep-last 1", "'[PATH]' cannot be used with"),
        ("backup saved --metrics-address 127.0.0.1:1", "'[PATH]' cannot be used with '--metrics-address"),
        ("backup --repo all --follow --dry-run", "no dry run"),
        ("restore saved --dry-run --generation 0123456789ab", "cannot be used with '--generation"),
        ("verify --against saved --to dead --generation 0123456789ab", "cannot be used with '--generation"),
        ("graph --generation 0123456789ab", "not provided:\n  --repo"),
        ("backups list", "not provided:\n  --repo"),
        ("backup --repo all --keep-last 0", "--keep-last"),
        ("backups prune --repo all", "<--keep-last <N>|--keep-hourly"),
        ("backups prune --repo all --keep-deleted 1d", "<--keep-last <N>|--keep-hourly"),
        ("backups prune --repo all --keep-last 1 --cluster a", "unexpected argument '--cluster'"),
        ("--to dead --repo all", "unexpected argument '--repo'"),
        ("graph --backup-to saved", "unexpected argument '--backup-to'"),
        ("graph --dry-run", "unexpected argument '--dry-run'"),
        ("restore saved --to dead --canary 1", "unexpected argument '--canary'"),
        ("--to-directory saved --canary 1", "cannot be used with '--canary"),
        ("pivot --cluster a --cluster b", "give --cluster once"),
        ("pivot --cluster a -A", "unexpected argument '-A'"),
        ("-n a status -A", "cannot be used with '--all-namespaces'"),
        ("--cluster a abort -l b", "cannot be used with '--selector"),
        ("status -A --to-namespace a", "so not -A"),
        ("graph --include-kind A --leave-kind a", "both included and left"),
        ("--to dead staus", "'status'"),
        ("--form dead status", "unexpected argument '--form'"),
        ("--to-directory one --from-directory other", "only one at a time"),
    ] {
        let (code, _, stderr) = run(arguments);
        assert_eq!(code, 2, "{arguments}");
        assert!(stderr.contains(cause), "{arguments}: {stderr}");
    }
}

#[test]
fn clusterctls_flags_are_taken_before_and_after_the_command() {
    let flags = "--kubeconfig dead --kubeconfig-context a --to-kubeconfig=dead --to-kubeconfig-context nowhere \
                 --namespace fleet --dry-run=true --hide-api-warnings all -v=5 --config clusterctl.yaml";
    for arguments in
        [flags.into(), format!("move {flags}"), format!("{flags} move"), format!("--v 1 move {flags}")]
    {
        let (code, _, stderr) = run(&arguments);
        assert_eq!(code, 1, "{stderr}");
        assert!(
            stderr.contains("cannot find the target") && stderr.contains("no context \"nowhere\""),
            "{stderr}"
        );
    }
}

#[test]
fn a_help_starts_with_examples_and_has_only_the_flags_that_bear_on_its_command() {
    let help = run("backup --help").1;
    assert!(help.lines().nth(2) == Some("Examples:") && help.contains("--no-pause"), "{help}");
    assert!(!help.contains("--to <") && !help.contains("--observe"), "{help}");
    assert!(run("restore --help").1.contains("--observe") && !run("backups list -h").1.contains("--from"));
    for command in [
        "",
        "move",
        "status",
        "abort",
        "graph",
        "pivot",
        "verify",
        "backup",
        "restore",
        "drill",
        "backups prune",
    ] {
        let short = run(&format!("{command} -h")).1;
        assert!(short.lines().count() <= 35 && short.contains("--help has"), "{short}");
    }

    let stderr = run("status --from dead --retry-budget 0s --recipient nonsense --max-paused 1").2;
    assert_eq!(stderr.matches("does nothing for `status`").count(), 2, "{stderr}");
}

#[test]
fn a_restore_as_of_clusterctl_never_guesses_between_two_clusters() {
    assert!(run("move --from-directory saved").2.contains("cannot read the backup"));
    assert_eq!(run("move --from-directory saved --kubeconfig dead").0, 2);
    assert_eq!(run("move --from-directory saved --to-kubeconfig=").0, 2);
}

#[test]
fn a_command_that_may_hold_credentials_is_not_repeated() {
    let (_, stdout, stderr) =
        run("pivot --from dead --cluster a --retry-budget 0s --init-command TOKEN=hunter2");
    assert!(stdout.contains("--init-command WITHHELD") && !(stdout + &stderr).contains("hunter2"));
}

#[test]
fn the_published_schema_is_current() {
    let is_current = run("schema").1 == include_str!("../docs/report.schema.json");
    assert!(is_current, "run `cargo run -- schema > docs/report.schema.json`");
}

#[test]
fn a_failure_is_json_too_and_names_the_server() {
    let (code, stdout, _) = run("--from dead --dry-run --retry-budget 0s -o json");
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!((code, &report["schemaVersion"], &report["outcome"]), (1, &1.into(), &"failed".into()));
    assert!(report["error"].as_str().unwrap().contains("cannot reach the source at http://127.0.0.1:1"));
}

#[test]
fn with_no_kubeconfig_anywhere_it_says_where_it_looked() {
    let (code, _, stderr) = run("--dry-run");
    assert_eq!(code, 1);
    assert!(stderr.contains("$KUBECONFIG or ~/.kube/config"), "{stderr}");
}

#[test]
fn the_command_reference_is_current_and_each_command_has_a_man_page_and_completions() {
    let folder = TempDir::new().unwrap();
    for flag in ["", "--markdown"] {
        assert_eq!(run(&format!("manual {flag} {}", folder.path().display())).0, 0);
    }
    let reference = std::fs::read_to_string(folder.path().join("commands.md")).unwrap();
    assert!(reference == include_str!("../docs/commands.md"), "run `cargo run -- manual --markdown docs`");

    let commands: Vec<_> = reference.lines().filter_map(|line| line.strip_prefix("## capi-move ")).collect();
    assert!(commands.contains(&"pivot"));
    let scripts = ["bash", "fish", "zsh"].map(|shell| run(&format!("completions {shell}")).1);
    for command in commands {
        assert!(
            folder.path().join(format!("capi-move-{}.1", command.replace(' ', "-"))).is_file(),
            "{command}"
        );
        assert!(
            scripts.iter().all(|script| command.split(' ').all(|word| script.contains(word))),
            "{command}"
        );
    }
}

#[test]
fn a_file_past_its_limit_is_refused_within_2_gib() {
    let folder = TempDir::new().unwrap();
    let sparse = |name: &str| {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::File::create(path).unwrap().set_len(3 << 30).unwrap();
    };
    for name in
        ["huge", "manifest/capi-move.manifest", "series/capi-move.series", "repository/capi-move.repository"]
    {
        sparse(name);
    }
    let cluster = "current-context: a\nclusters: [{name: a, cluster: {server: 'https://127.0.0.1:1', certificate-authority: huge}}]\n\
                   contexts: [{name: a, context: {cluster: a}}]";
    std::fs::write(folder.path().join("kubeconfig"), cluster).unwrap();
    for (name, item) in [("wide.yaml", "- {a: 0}\n"), ("numbers.yaml", "- 0\n")] {
        let text = format!(
            "apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: a}}\ndata:\n{}",
            item.repeat((53 << 20) / item.len())
        );
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    for arguments in [
        "graph --from huge",
        "graph --from /dev/zero",
        "graph --from kubeconfig",
        "graph --profile huge",
        "graph wide.yaml --identity huge",
        "verify --against huge --to kubeconfig",
        "restore --dry-run huge",
        "restore --dry-run manifest",
        "restore --dry-run series",
        "restore --dry-run --repo repository",
        "restore --dry-run wide.yaml",
        "restore --dry-run numbers.yaml",
    ] {
        let line = format!("ulimit -d 2097152 && exec \"$0\" {arguments}");
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &line, env!("CARGO_BIN_EXE_capi-move")]).env_clear().current_dir(folder.path());
        let output = shell.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains("limit"), "{arguments}: {said}");
    }
}
