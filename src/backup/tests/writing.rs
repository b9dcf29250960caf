use super::*;

#[test]
fn a_name_decides_the_form() {
    assert_eq!(Place::new("-"), Place::Stream);
    for name in ["a.tar.zst", "b/a.tar.zst.age", "a.age", "A.TAR.ZST"] {
        assert_eq!(Place::new(name), Place::Archive(name.into()));
    }
    for name in ["a", "./-", "a.age/b", "2026.01.02"] {
        assert_eq!(Place::new(name), Place::Directory(name.into()));
    }
    assert_refused(Site::new("a.tar.gz").check(&no_keys()), &["must end in .tar.zst"]);
}

#[test]
fn what_is_written_is_read() {
    let many: Vec<_> = ["a", "b", "c", "d", "e", "f", "g"].into_iter().flat_map(unit).collect();
    for name in ["new/backup", "new/backup.tar.zst"] {
        let site = Site::new(name);
        site.check(&no_keys()).unwrap();
        assert!(site.tree().is_empty());
        site.write(&many).unwrap();
        let backup = assert_holds(site.read(), &many);
        assert_eq!((backup.origin, backup.notes), (Some(origin()), vec![]));
        assert!(backup.newest_file.is_some());
    }
}

#[test]
fn clusterctl_finds_its_own_names_and_nothing_but_comments_besides() {
    let site = Site::filled("backup");
    let names: Vec<_> = tree(&site.path).into_keys().collect();
    assert_eq!(names, [CLUSTER_FILE, "Machine_fleet_a-0.yaml", SECRET_FILE, MANIFEST].map(PathBuf::from));
    assert!(site.text(MANIFEST).lines().all(|line| line.starts_with("# ")));
    assert!(site.text("Machine_fleet_a-0.yaml").contains(r"é\n\u0085😀"));
}

#[test]
fn only_the_owner_can_read_it() {
    use std::os::unix::fs::PermissionsExt;
    let series = Site::new("new/series.tar.zst");
    series.extend(&unit("a")).unwrap();
    for site in [Site::filled("new/backup"), Site::filled("new/backup.tar.zst"), series] {
        for path in site.tree().keys() {
            assert_eq!(site.root.path().join(path).metadata().unwrap().permissions().mode() & 0o077, 0);
        }
    }
}

#[test]
fn any_object_gets_a_file_of_its_own() {
    let of = |api_version, kind, name: &str| {
        let kind = Kind::new(api_version, kind, "things");
        Object::new(&kind, json!({"metadata": {"namespace": "fleet", "name": name}}))
    };
    let long = "n".repeat(252);
    let objects = [
        of("one.test/v1", "Thing", "x"),
        of("two.test/v1", "Thing", "x"),
        of("two.test/v1", "THING", "x"),
        of("two.test/v1", "Thing", "X"),
        of("one.test/v1", "Thing", &format!("{long}a")),
        of("one.test/v1", "Thing", &format!("{long}b")),
        of("one.test/v1", "Thing", "system:../é*"),
        of("one.test/v1", "AccessList", "x").with("/items", json!([])),
    ];
    for name in ["backup", "backup.tar.zst"] {
        let site = Site::new(name);
        site.write(&objects).unwrap();
        let files =
            assert_holds(site.read(), &objects).objects.into_iter().map(|(file, _)| file.to_lowercase());
        assert_eq!(files.collect::<std::collections::BTreeSet<_>>().len(), objects.len());
    }
    // Saved again in other company, each must land on its earlier copy.
    let changed = objects.each_ref().map(|object| object.with("/spec/again", true));
    for (first, second) in [(1, objects.len()), (objects.len(), 1)] {
        let site = Site::new("backup");
        for some in objects.chunks(first).chain(changed.chunks(second)) {
            site.extend(some).unwrap();
        }
        assert_holds(site.read(), &changed);
    }
}

#[test]
fn a_new_backup_removes_just_what_the_previous_one_lists() {
    let (site, fresh) = (Site::filled("backup"), Site::new("backup"));
    for site in [&site, &fresh] {
        for name in ["README.md", ".git/HEAD", "settings.json", "Cluster_fleet_a.yaml.bak"] {
            site.put(name, "{}");
        }
        site.write(&unit("b")).unwrap();
    }
    assert!(site.tree() == fresh.tree());
    assert_eq!(site.text(".git/HEAD") + &site.text("settings.json"), "{}{}");
}

#[test]
fn a_manifest_cannot_have_other_files_removed() {
    for victim in ["../victim.yaml", "README.md"] {
        let (site, objects) = (Site::filled("backup"), unit("a"));
        let mut batch = Batch::new(&origin(), Maker::Backup, &objects).unwrap();
        batch.files[0].0.file = victim.into();
        site.put(MANIFEST, batch.manifest().unwrap());
        site.put(victim, "mine");
        assert_refused(site.write(&unit("b")), &["damaged at line 3"]);
        assert_eq!(site.text(victim), "mine");
    }
}

#[test]
fn the_backup_of_another_scope_or_source_is_kept() {
    let scope = origin().scope;
    for name in ["backup", "backup.tar.zst"] {
        let site = Site::filled(name);
        let before = site.tree();
        for (other, word) in [
            (Origin { scope: Scope::default(), ..origin() }, "another scope"),
            (
                Origin { scope: Scope { clusters: vec!["a".into()], ..scope.clone() }, ..origin() },
                "another scope",
            ),
            (
                Origin { scope: Scope { selector: Some("a".into()), ..scope.clone() }, ..origin() },
                "another scope",
            ),
            (Origin { source: "other".into(), ..origin() }, "another management cluster"),
        ] {
            assert_refused(writer(&site.place, &no_keys()).ensure_writable(&other), &[word]);
            assert_refused(write(&site.place, &no_keys(), &other, &unit("b")), &[word]);
        }
        assert!(site.tree() == before);
    }
}

#[test]
fn the_order_of_the_clusters_is_no_other_scope() {
    let with =
        |names: &[&str]| Scope { clusters: names.iter().map(|&n| n.into()).collect(), ..Scope::default() };
    let origin = Origin { scope: with(&["a", "b"]), ..origin() };
    origin.ensure_is_of(&with(&["b", "a", "a"]), &origin.source).unwrap();
}

#[test]
fn files_that_are_not_ours_are_neither_mixed_in_nor_replaced() {
    let site = Site::without_manifest();
    assert_refused(site.check(&no_keys()), &[CLUSTER_FILE, "would mix"]);
    assert_refused(site.write(&unit("a")), &[CLUSTER_FILE]);

    let site = Site::filled("backup");
    site.put("Cluster_fleet_b.yaml/inside", "");
    assert_refused(site.write(&unit("b")), &["Cluster_fleet_b.yaml is in the way"]);

    for (name, word) in [("file", "not a directory"), ("file.tar.zst", "move it away")] {
        let site = Site::new(name);
        fs::write(&site.path, "mine").unwrap();
        assert_refused(site.check(&no_keys()), &[word]);
        assert_refused(site.write(&unit("a")), &[]);
        assert_eq!(fs::read(&site.path).unwrap(), b"mine");
    }
}

#[test]
fn two_differing_copies_are_not_written() {
    let site = Site::new("backup");
    assert_refused(site.extend(&[unit("a"), vec![object("Cluster", "a")]].concat()), &["Cluster fleet/a"]);
    site.extend(&[unit("a"), unit("a")].concat()).unwrap();
}

/// The sample never changes: a new format gets a new one.
#[test]
fn an_archives_index_in_format_1_is_still_read_and_a_later_one_is_not() {
    let sample = include_str!("../../../tests/formats/backup-1-index.json");
    let whole = json!(shelf::Index::parse(sample.as_bytes()).unwrap());
    assert_eq!(whole, serde_json::from_str::<Value>(sample).unwrap());
    assert_refused(
        shelf::Index::parse(sample.replace("\"format\":1", "\"format\":2").as_bytes()),
        &["format 2"],
    );
}

#[test]
fn an_encrypted_archive_that_nothing_describes_is_kept_beside_the_new_one() {
    let ((public, private), site) = (key_pair(), Site::new("a.age"));
    let write = |keys: &Keys, name| {
        writer(&site.place, keys).write(&taken(&origin(), &unit(name))).unwrap().unwrap().aside
    };
    assert_eq!([write(&public, "a"), write(&public, "a")], [None, None]);
    fs::remove_file(site.root.path().join(".a.age.index")).unwrap();
    assert_holds(read(&Place::new(write(&public, "b").unwrap()), &private, false), &unit("a"));
    // Nobody may have the private half of a mistyped recipient.
    assert_holds(read(&Place::new(write(&key_pair().0, "b").unwrap()), &private, false), &unit("b"));
}

#[test]
fn a_cluster_that_is_stuck_in_its_deletion_costs_one_copy_and_not_one_for_each_run() {
    let (site, mut objects) = (Site::filled("backup"), unit("a"));
    objects[2] = objects[2].with("/metadata/deletionTimestamp", "2026-01-03T00:00:00Z");
    let write =
        || writer(&site.place, &no_keys()).write(&taken(&origin(), &objects)).unwrap().unwrap().beside;
    let partial = site.place.partials().next().map(|partial| partial.to_string());
    assert_eq!([write(), write()], [partial.clone(), partial]);
    site.write(&objects).unwrap();
    assert_eq!(write(), None);
}

#[test]
fn each_backup_of_a_schedule_finds_the_others_also_with_no_room_beside_the_folder() {
    for (name, is_volume) in [("backup", false), ("7-backup.tar.zst", false), ("backup", true)] {
        let site = Site::filled(name);
        if is_volume {
            fs::create_dir(site.path.join(".capi-move-kept")).unwrap();
        }
        let write = |objects: &[Object]| writer(&site.place, &no_keys()).write(&taken(&origin(), objects));
        let (replaced, worse) = (write(&unit("b")), write(&unit("b")[1..]));
        assert_eq!(fs::read_dir(site.root.path()).unwrap().count(), if is_volume { 1 } else { 3 });
        let before = Place::new(replaced.unwrap().unwrap().aside.unwrap());
        let partial = Place::new(worse.unwrap().unwrap().beside.unwrap());
        assert_holds(read(&before, &no_keys(), false), &unit("a"));
        assert_holds(site.read(), &unit("b"));
        assert_eq!(before.neighbours(), [site.place.clone(), partial.clone()]);
        assert_eq!((partial.neighbours(), site.place.neighbours()), (vec![site.place], vec![partial]));
    }
}
