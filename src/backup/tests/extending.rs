use super::*;

const FORMS: [&str; 2] = ["backup", "backup.tar.zst"];

#[test]
fn units_add_up_and_the_last_word_on_an_object_counts() {
    let (public, private) = key_pair();
    for (name, writing, reading) in [
        ("backup", no_keys(), no_keys()),
        ("backup.tar.zst", no_keys(), no_keys()),
        ("backup.age", public, private),
        ("backup.age", passphrase("x"), passphrase("x")),
    ] {
        let site = Site::new(name);
        let again = vec![object("Cluster", "a").with("/spec/again", true), object("ConfigMap", "c")];
        let mut later = origin();
        later.time = "2026-02-02T00:00:00Z".parse().unwrap();
        later.paused_by_user = [object("Cluster", "b").key.clone()].into();
        later.kinds.push(Kind::clone(&again[1].kind));
        for (origin, objects) in [(&origin(), unit("a")), (&later, unit("b")), (&later, again.clone())] {
            site.check_to_extend(&writing).unwrap();
            extend(&site.place, &writing, origin, &objects).unwrap();
        }
        let backup =
            assert_holds(read(&site.place, &reading, false), &[unit("a"), unit("b"), again].concat());
        assert_eq!(backup.origin, Some(Origin { time: origin().time, ..later }));
        assert_eq!(site.read().is_ok(), writing.is_empty());
    }
}

#[test]
fn units_may_be_saved_side_by_side() {
    let units = ["a", "b", "c", "d", "e", "f"].map(unit);
    for site in FORMS.map(Site::new) {
        std::thread::scope(|scope| {
            for unit in &units {
                scope.spawn(|| site.extend(unit).unwrap());
            }
        });
        assert_holds(site.read(), &units.concat());
    }
}

#[test]
fn adding_a_unit_does_not_go_over_the_earlier_ones() {
    for (name, earlier) in FORMS.into_iter().zip([SECRET_FILE, "part-000001.tar.zst"]) {
        let site = Site::new(name);
        site.extend(&unit("a")).unwrap();
        site.put(earlier, "{");
        site.extend(&unit("b")).unwrap();
        assert_eq!(site.text(earlier), "{");
        assert_refused(site.check_to_extend(&no_keys()), &[earlier]);
    }
}

#[test]
fn only_this_moves_own_backup_is_extended() {
    for (name, word) in FORMS.into_iter().zip(["no move made", "cannot add to the file"]) {
        let site = Site::filled(name);
        assert_refused(site.check_to_extend(&no_keys()), &[word]);
        assert_refused(site.extend(&unit("b")), &[word]);

        let (site, other) = (Site::new(name), Origin { scope: Scope::default(), ..origin() });
        extend(&site.place, &no_keys(), &other, &unit("a")).unwrap();
        assert_refused(site.check_to_extend(&no_keys()), &["another scope"]);
        assert_refused(site.extend(&unit("b")), &["another scope"]);

        let site = Site::new(name);
        site.put("x.json", object("Machine", "x").json().to_string());
        assert_refused(site.check_to_extend(&no_keys()), &["x.json"]);
        assert_refused(site.extend(&unit("b")), &["x.json"]);
    }
    assert_refused(ensure_extendable(&Place::Stream, &no_keys(), &Scope::default(), ""), &["a stream"]);
}

#[test]
fn a_rearranged_directory_is_not_extended() {
    let site = Site::new("backup");
    site.extend(&unit("a")).unwrap();
    site.put("mine.yaml", site.text(CLUSTER_FILE));
    site.remove(CLUSTER_FILE);
    assert_refused(site.check_to_extend(&no_keys()), &["mine.yaml"]);
}

#[test]
fn a_series_keeps_to_its_keys_and_misses_a_part() {
    let site = Site::new("backup.tar.zst");
    for name in ["a", "b"] {
        extend(&site.place, &passphrase("x"), &origin(), &unit(name)).unwrap();
    }
    assert_refused(site.check_to_extend(&passphrase("y")), &["wrong key or passphrase"]);
    assert_refused(site.check_to_extend(&key_pair().0), &["other keys"]);
    assert_refused(site.extend(&unit("c")), &["other keys"]);
    assert_refused(site.write(&unit("c")), &["it is a directory"]);
    site.remove("part-000002.tar.zst.age");
    assert_refused(read(&site.place, &passphrase("x"), false), &["part-000002"]);
    site.edit(series::INDEX, r#""format":1"#, r#""format":2"#);
    assert_refused(site.read(), &["format 2"]);
}
