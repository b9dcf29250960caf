//! Backups as released formats wrote them. The samples never change: a new format gets new ones.

use super::*;

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(name)
}

#[test]
fn format_1_is_still_read() {
    let flags = KeyFlags { identity: vec![sample("backup-1-test-key.txt")], ..KeyFlags::default() };
    for (name, keys, objects) in [
        ("backup-1", no_keys(), unit("a")),
        ("backup-1.tar.zst.age", Keys::load_with(&flags, None).unwrap(), unit("a")),
        ("backup-1-move", no_keys(), [unit("a"), unit("b")].concat()),
        ("backup-1-series", passphrase("test"), [unit("a"), unit("b")].concat()),
    ] {
        assert_eq!(
            assert_holds(read(&Place::new(sample(name)), &keys, false), &objects).origin,
            Some(origin())
        );
    }
}

#[test]
fn format_1_is_what_is_written() {
    assert!(tree(&Site::filled("backup").path) == tree(&sample("backup-1")));
}
