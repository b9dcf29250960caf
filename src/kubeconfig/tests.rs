use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use super::*;

const SECRET: &str = "hunter2-marker";

fn config(user: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: a\npreferences: {{}}\n\
         clusters:\n- name: a\n  cluster:\n    server: https://a.test:6443/\n\
         contexts:\n- name: a\n  context: {{cluster: a, user: a, namespace: fleet}}\n\
         users:\n- name: a\n  user: {user}\n"
    )
}

fn load_in(folder: &TempDir, bytes: impl AsRef<[u8]>) -> Result<Endpoint> {
    let path = folder.path().join("config");
    fs::write(&path, bytes).unwrap();
    load(Some(path.as_os_str()), None)
}

fn failure<T>(result: Result<T>) -> String {
    let message = format!("{:#}", result.err().expect("should fail"));
    assert!(!message.contains(SECRET), "{message}");
    message
}

fn with_plugin(folder: &TempDir, script: &str) -> Endpoint {
    let path = folder.path().join("plugin");
    fs::write(&path, script).unwrap();
    let user = format!(
        "{{exec: {{apiVersion: client.authentication.k8s.io/v1, command: sh, args: ['{}'], \
         provideClusterInfo: true, env: [{{name: WORD, value: {SECRET}}}]}}}}",
        path.display()
    );
    load_in(folder, config(&user)).unwrap()
}

#[test]
fn files_saved_on_windows_load() {
    let folder = TempDir::new().unwrap();
    let text = format!("\u{feff}{}", config("{token: t}").replace('\n', "\r\n"));
    let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [text.as_bytes(), &little, &big, &little[2..]] {
        let endpoint = load_in(&folder, bytes).unwrap();
        assert_eq!(endpoint.server, "https://a.test:6443");
        assert_eq!(endpoint.namespace, "fleet");
    }
    assert!(failure(load_in(&folder, &little[..little.len() - 1])).contains("cut short"));
}

#[test]
fn a_list_skips_missing_files_and_an_empty_current_context() {
    let folder = TempDir::new().unwrap();
    let paths = ["missing", "empty", "first", "second"].map(|name| folder.path().join(name));
    fs::write(&paths[1], "").unwrap();
    let first =
        "current-context: \"\"\nusers: null\nclusters:\n- name: a\n  cluster: {server: 'https://first.test'}";
    fs::write(&paths[2], first).unwrap();
    fs::write(&paths[3], config("{token: t}")).unwrap();
    let endpoint = load(Some(&env::join_paths(&paths).unwrap()), None).unwrap();
    assert_eq!(endpoint.server, "https://first.test");
    assert!(failure(load(Some(paths[0].as_os_str()), None)).contains("does not exist"));
}

#[test]
fn an_incomplete_entry_does_no_harm_until_it_is_used() {
    let folder = TempDir::new().unwrap();
    for (list, entry) in [
        ("clusters", "{cluster: {server: 'https://b.test', extensions: [{}]}}"),
        ("clusters", "{name: null}"),
        ("clusters", "null"),
        ("contexts", "{context: {user: a}}"),
        ("contexts", "{name: b, context: {}}"),
        ("users", "{user: {auth-provider: {}, exec: {env: [{value: x}]}}}"),
    ] {
        let text = config("{token: t}").replace(&format!("{list}:\n"), &format!("{list}:\n- {entry}\n"));
        assert_eq!(load_in(&folder, text).unwrap().server, "https://a.test:6443", "{entry}");
    }
    let used = config("{token: t}").replace("cluster: a, ", "");
    assert!(failure(load_in(&folder, used)).contains("names a missing cluster"));
}

#[test]
fn the_last_of_two_equal_keys_counts() {
    let text = config("{}").replace("    server:", "    server: https://old.test\n    server:");
    let endpoint = load_in(&TempDir::new().unwrap(), text).unwrap();
    assert_eq!(endpoint.server, "https://a.test:6443");
}

#[test]
fn bad_files_name_the_cause_and_no_secret() {
    let folder = TempDir::new().unwrap();
    let good = config(&format!("{{token: {SECRET}}}"));
    for (text, cause) in [
        (config(&format!("{{token: \"{SECRET}")), "not valid YAML at line"),
        (config(SECRET), "users[0].user"),
        (SECRET.to_owned(), "not a kubeconfig"),
        (good.replace("user: a,", "user: b,"), "missing user \"b\""),
        (good.replace("cluster: a,", "cluster: b,"), "missing cluster \"b\""),
        (good.replace("context: a", "context: b"), "its contexts are a"),
        (good.replace("https://", &format!("https://me:{SECRET}@")), "holds a user name"),
        (good.replace("https://", "ftp://"), "not an http or https URL"),
        (String::new(), "no current context"),
    ] {
        let message = failure(load_in(&folder, text));
        assert!(message.contains(cause), "{message}");
    }
    assert!(failure(load(Some(good.as_ref()), None)).contains("looks like its content"));
}

#[tokio::test]
async fn a_token_file_is_relative_to_the_kubeconfig_trimmed_and_read_anew() {
    let folder = TempDir::new().unwrap();
    let endpoint = load_in(&folder, config("{tokenFile: token}")).unwrap();
    for token in ["one", "two"] {
        fs::write(folder.path().join("token"), format!("{token}\r\n")).unwrap();
        assert_eq!(endpoint.credentials().await.unwrap().token.unwrap(), token);
    }
}

#[tokio::test]
async fn a_plugin_gets_its_variables_and_the_cluster() {
    let folder = TempDir::new().unwrap();
    let script = r#"case $KUBERNETES_EXEC_INFO in *a.test*) ;; *) exit 1 ;; esac
        echo "{\"status\":{\"token\":\"$WORD\",\"expirationTimestamp\":\"2030-01-01T00:00:00Z\"}}""#;
    let credentials = with_plugin(&folder, script).credentials().await.unwrap();
    assert_eq!(credentials.token.unwrap(), SECRET);
    assert!(credentials.expires.is_some());
}

#[tokio::test]
async fn a_failed_plugin_shows_its_hint_but_not_its_output() {
    let folder = TempDir::new().unwrap();
    for (script, cause) in [("echo $WORD; exit 3", "failed"), ("echo $WORD", "did not print")] {
        assert!(failure(with_plugin(&folder, script).credentials().await).contains(cause));
    }
    let unusable = folder.path().join("plugin");
    fs::set_permissions(unusable, fs::Permissions::from_mode(0o600)).unwrap();
    let user = "{exec: {command: ./plugin, installHint: get it first}}";
    let endpoint = load_in(&folder, config(user)).unwrap();
    assert!(failure(endpoint.credentials().await).contains("get it first"));
}
