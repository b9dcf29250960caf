use std::io::Write;

use super::*;

fn packed(keys: &Keys) -> Vec<u8> {
    archive::pack(keys, &Batch::new(&origin(), Maker::Backup, &unit("a")).unwrap()).unwrap()
}

fn cluster() -> String {
    object("Cluster", "a").json().to_string()
}

#[test]
fn only_the_right_key_opens_an_archive() {
    let (public, private) = key_pair();
    let bytes = packed(&public);
    assert_holds(read_bytes(&bytes[..], &private), &unit("a"));
    assert_refused(read_bytes(&bytes[..], &key_pair().1), &["wrong key"]);
    assert_refused(read_bytes(&bytes[..], &passphrase("x")), &["give --identity"]);

    let bytes = packed(&passphrase("right"));
    assert_holds(read_bytes(&bytes[..], &passphrase("right\r\n")), &unit("a"));
    assert_refused(read_bytes(&bytes[..], &passphrase("wrong")), &["wrong key or passphrase"]);
    assert_refused(read_bytes(&bytes[..], &no_keys()), &["--passphrase-file"]);

    let notes = assert_holds(read_bytes(&packed(&no_keys())[..], &private), &unit("a")).notes;
    assert!(notes[0].contains("not encrypted"));
}

#[test]
fn nothing_is_written_in_the_clear_by_mistake() {
    let (public, private) = key_pair();
    for (name, keys, word) in [
        ("backup", &public, "cannot be encrypted"),
        ("backup", &passphrase("x"), "cannot be encrypted"),
        ("backup.age", &no_keys(), "there is no key"),
        ("backup.tar.zst", &private, "only decrypts"),
    ] {
        let site = Site::new(name);
        assert_refused(site.check(keys), &[word]);
        assert_refused(site.check_to_extend(keys), &[word]);
        assert_refused(write(&site.place, keys, &origin(), &unit("a")), &[word]);
        assert_refused(extend(&site.place, keys, &origin(), &unit("a")), &[word]);
        assert!(site.tree().is_empty());
    }
    let site = Site::new("backup.tar.zst");
    for objects in [unit("a"), unit("b")] {
        write(&site.place, &public, &origin(), &objects).unwrap();
        assert_holds(read(&site.place, &private, false), &objects);
    }
    assert_refused(site.write(&unit("a")), &["move it away", "encrypted"]);
}

#[test]
fn a_bad_key_is_refused_and_not_repeated() {
    let site = Site::new("keys");
    site.put("empty", "# none\n\n");
    site.put("other", format!("# a key\n{CANARY}\n"));
    let (file, flags) = (|name| vec![site.path.join(name)], KeyFlags::default);
    let private = format!("AGE-SECRET-KEY-1{CANARY}");
    for (flags, word) in [
        (KeyFlags { recipient: vec![private.clone()], ..flags() }, "private key"),
        (KeyFlags { identity: vec![private.into()], ..flags() }, "private key"),
        (KeyFlags { recipients_file: file("empty"), ..flags() }, "holds no key"),
        (KeyFlags { recipients_file: file("other"), ..flags() }, "line 2"),
        (KeyFlags { identity: file("other"), ..flags() }, "line 2"),
        (KeyFlags { passphrase_file: file("absent").pop(), ..flags() }, "absent"),
    ] {
        assert_refused(Keys::load(&flags), &[word]);
    }
    assert_refused(Keys::load_with(&flags(), Some("\n".into())), &["is empty"]);
    let recipient = vec![age::pq::Identity::generate().to_public().to_string()];
    let both = Keys::load_with(&KeyFlags { recipient, ..flags() }, Some("x".into())).unwrap();
    assert_refused(Site::new("a.age").check(&both), &["not both"]);
}

#[test]
fn an_archive_that_is_cut_or_changed_anywhere_is_refused() {
    let mut random = fastrand::Rng::with_seed(1);
    for (keys, tries) in [(no_keys(), 200), (passphrase("x"), 2)] {
        let bytes = packed(&keys);
        let places: Vec<_> =
            (0..tries).map(|_| random.usize(..bytes.len())).chain([bytes.len() - 1]).collect();
        for at in places {
            assert_refused(read_bytes(&bytes[..at], &keys), &[]);
            let mut changed = bytes.clone();
            changed[at] ^= 1 << random.u8(..8);
            match read_bytes(&changed[..], &keys) {
                // A few bits of a zstd frame bear on nothing.
                Ok(backup) => assert!(holds(&backup, &unit("a")) && backup.origin == Some(origin())),
                refused => assert_refused(refused, &[]),
            }
        }
        assert_refused(read_bytes(&bytes[..bytes.len() - 1], &keys), &["cut short"]);
    }
}

#[test]
fn a_plain_tar_without_a_manifest_shows_that_it_was_cut() {
    let bytes = tar_of([("a.yaml", cluster().as_bytes())]);
    read_bytes(&bytes[..], &no_keys()).unwrap();
    for length in [600, 1024, 1536] {
        assert_refused(read_bytes(&bytes[..length], &no_keys()), &["cut short", "a.yaml"]);
    }
    assert_refused(read_bytes(&bytes.repeat(2)[..], &no_keys()), &["damaged"]);
}

#[test]
fn a_directory_that_someone_packed_is_read_whatever_its_name() {
    let site = Site::filled("backup");
    site.put(".git/config.json", "{");
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_dir_all("./backups/monday", &site.path).unwrap();
    let plain = tar.into_inner().unwrap();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&plain).unwrap();
    for bytes in [zstd::encode_all(&plain[..], 1).unwrap(), gzip.finish().unwrap(), plain] {
        let file = Site::new("download");
        fs::write(&file.path, bytes).unwrap();
        assert_eq!(assert_holds(file.read(), &unit("a")).origin, Some(origin()));
    }
    assert_holds(read_bytes(cluster().as_bytes(), &no_keys()), &[object("Cluster", "a")]);
}

#[test]
fn entries_that_point_elsewhere_are_refused() {
    for name in ["../a.yaml", "/a.yaml", "b/../../README", r"..\a.yaml"] {
        assert_refused(
            read_bytes(&tar_of([(name, cluster().as_bytes())])[..], &no_keys()),
            &[name, "outside"],
        );
    }
    let link = tar_header("a.yaml", 0, tar::EntryType::Symlink);
    assert_refused(read_bytes(&link.as_bytes()[..], &no_keys()), &["a.yaml is a link"]);
    let cluster = cluster();
    let two = tar_of(["x/a.yaml", "y/a.yaml"].map(|name| (name, cluster.as_bytes())));
    assert_refused(read_bytes(&two[..], &no_keys()), &["x/a.yaml and y/a.yaml"]);
}

#[test]
fn a_secret_where_a_header_belongs_is_not_quoted() {
    let mut bytes = tar_of([("a.yaml", cluster().as_bytes())]);
    bytes.splice(1024.., CANARY.repeat(60).into_bytes());
    assert_refused(read_bytes(&bytes[..], &no_keys()), &["damaged", "after a.yaml"]);
}
