use super::*;

fn jsons() -> Vec<Value> {
    unit("a").iter().map(|object| object.json().clone()).collect()
}

#[test]
fn a_backup_that_people_have_saved_again_still_verifies() {
    let joined = |encode: fn(&Value) -> String, by| jsons().iter().map(encode).collect::<Vec<_>>().join(by);
    let list =
        json!({"apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": ""}, "items": jsons()});
    let texts = [
        format!("# mine\n---\n{}---\n", joined(yaml, "---\n---\n")),
        joined(Value::to_string, "\n"),
        joined(Value::to_string, "\n---\n"),
        serde_json::to_string_pretty(&list).unwrap(),
        yaml(&list),
        Value::from(jsons()).to_string(),
    ];
    let savings: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    let manifest = Site::filled("backup").text(MANIFEST);
    for (text, save) in texts.iter().flat_map(|text| savings.map(|save| (text, save))) {
        let site = Site::new("backup");
        site.put(MANIFEST, save(&manifest));
        site.put("All.YML", save(text));
        assert_eq!(assert_holds(site.read(), &unit("a")).origin, Some(origin()));
    }
}

#[test]
fn the_spelling_of_a_number_is_no_change() {
    let spell = |text| canonical::encode(&serde_json::from_str(text).unwrap()).unwrap();
    assert_eq!(spell("[1.0, -0.0, 1e3, 2.5e-7, 1e21]"), "[1,0,1000,0.00000025,1000000000000000000000]\n");
}

#[test]
fn items_of_a_typed_list_get_its_kind() {
    let list = br#"{"apiVersion":"v1","kind":"SecretList","items":[{"metadata":{"name":"s"}}]}"#;
    assert_eq!(documents::objects(list).unwrap()[0].0.to_string(), "Secret s");
}

#[test]
fn what_else_lies_there_is_passed_over_with_a_note() {
    for site in [Site::filled("backup"), Site::without_manifest()] {
        let stale = site.text(CLUSTER_FILE).replace("true", "false");
        let droppings =
            ["a.yaml~", "#a.yaml#", ".#a.yaml", "._a.yaml", "a.yaml.orig", "old/a.yaml", ".git/a.json"];
        for name in &droppings {
            site.put(name, &stale);
        }
        site.put("README.md", "# Ours: {");
        site.put("renovate.json", r#"{"extends": []}"#);
        site.put("kustomization.yaml", "apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\n");
        site.put("copy.json", site.text(CLUSTER_FILE));
        assert_eq!(assert_holds(site.read(), &unit("a")).notes.len(), droppings.len() + 4);
    }
}

#[test]
fn without_a_manifest_there_is_no_origin() {
    let backup = assert_holds(Site::without_manifest().read(), &unit("a"));
    assert!(backup.origin.is_none() && backup.newest_file.is_some());
}

#[test]
fn damage_is_refused_by_name() {
    type Damage = fn(&Site);
    let cases: [(Damage, &[&str]); 10] = [
        (|site| site.edit(SECRET_FILE, "==", "=A"), &["wrong checksum: Secret fleet/a-ca in", SECRET_FILE]),
        (|site| site.remove(SECRET_FILE), &["missing: Secret fleet/a-ca in", SECRET_FILE]),
        (
            |site| site.put("x.json", object("Machine", "x").json().to_string()),
            &["not listed: Machine fleet/x"],
        ),
        (
            |site| site.put("x.json", site.text(SECRET_FILE).replace("==", "=A")),
            &["differing copies of Secret fleet/a-ca", SECRET_FILE, "x.json"],
        ),
        (|site| site.edit(MANIFEST, "format 1", "format 2"), &["format 2", "later capi-move"]),
        (|site| site.edit(MANIFEST, r#""pausedByUser":true,"#, ""), &[MANIFEST, "checksum at line 6"]),
        (
            |site| site.edit(MANIFEST, site.text(MANIFEST).lines().last().unwrap(), ""),
            &[MANIFEST, "cut short"],
        ),
        (|site| site.put(MANIFEST, ""), &[MANIFEST, "does not start"]),
        (|site| site.put(MANIFEST, site.text(SECRET_FILE)), &[MANIFEST, "does not start"]),
        (|site| site.edit(MANIFEST, r#""backup""#, &format!("{CANARY:?}")), &[MANIFEST, "line 2"]),
    ];
    for (damage, words) in cases {
        let site = Site::filled("backup");
        damage(&site);
        assert_refused(site.read(), words);
    }
}

#[test]
fn a_broken_file_is_named_and_never_quoted() {
    let start = "apiVersion: v1\nkind: Secret\n";
    for (text, word) in [
        (String::new(), "holds none"),
        (format!(r#"{{"data": {{"k": "{CANARY}"#), "cut short"),
        (format!(r#"{{"data": {{"k": "{CANARY}"]}}"#), "line 1"),
        (format!("{start}data:\n  k: {CANARY}\n l: [\n"), "line 5"),
        (format!("{start}data: {{{CANARY}: a, {CANARY}: b}}"), "line 3"),
        (format!("{start}data: *{CANARY}"), "line 3"),
        (format!("{start}data: !!int {CANARY}"), "line 3"),
        (format!("{start}data: {CANARY}"), "no metadata.name"),
        (format!("{start}metadata:\n  name: a\n    {CANARY}\n"), "cannot be one"),
        (format!("{start}metadata: {{name: a, namespace: 7}}"), "not a string"),
        ("kind: List".into(), "without items"),
    ] {
        let site = Site::without_manifest();
        site.put(SECRET_FILE, text);
        assert_refused(site.read(), &[SECRET_FILE, word]);
    }
}

#[test]
fn nothing_is_no_backup() {
    let site = Site::new("backup");
    assert_refused(site.read(), &["cannot read the backup in"]);
    site.put("monday/a.yaml", "");
    assert_refused(site.read(), &["no objects", "monday"]);
    assert_refused(read_bytes(&b""[..], &no_keys()), &["it is empty"]);
}
