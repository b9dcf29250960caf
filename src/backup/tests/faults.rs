//! A disk that fails at a chosen step, and what is left when it does.

use std::cell::Cell;
use std::io;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// One step fails, and cleaning up works.
    FullDisk,
    /// No later step happens either.
    Kill,
}

thread_local! {
    static PLANNED: Cell<Option<(usize, Fault)>> = const { Cell::new(None) };
}

pub fn step() -> io::Result<()> {
    match PLANNED.get() {
        None => return Ok(()),
        Some((0, Fault::Kill)) => {}
        Some((0, Fault::FullDisk)) => PLANNED.set(None),
        Some((left, fault)) => {
            PLANNED.set(Some((left - 1, fault)));
            return Ok(());
        }
    }
    Err(io::ErrorKind::StorageFull.into())
}

/// Calls `case` for each step and fault in turn, until one gets through its action untouched.
fn at_every_step(mut case: impl FnMut(&dyn Fn(&dyn Fn() -> Result<()>) -> bool, Fault)) {
    for fault in [Fault::FullDisk, Fault::Kill] {
        let finished = Cell::new(false);
        for steps in (0..).take_while(|_| !finished.get()) {
            let attempt = |action: &dyn Fn() -> Result<()>| {
                PLANNED.set(Some((steps, fault)));
                finished.set(action().is_ok());
                PLANNED.set(None);
                assert!(steps > 3 || !finished.get(), "no fault was injected");
                finished.get()
            };
            case(&attempt, fault);
        }
    }
}

/// Shares a file with the unit `a` and changes it, drops the others, and adds some.
fn next_backup() -> Vec<Object> {
    [unit("b"), vec![object("Cluster", "a").with("/spec/new", true)]].concat()
}

#[test]
fn a_write_that_stops_anywhere_leaves_one_whole_backup() {
    for name in ["backup", "backup.tar.zst"] {
        let clean = Site::new(name);
        clean.write(&unit("c")).unwrap();
        at_every_step(|attempt, fault| {
            let site = Site::filled(name);
            let before = site.tree();
            let done = attempt(&|| site.write(&next_backup()));
            let backup = site.read().unwrap();
            if !holds(&backup, &next_backup()) {
                assert!(!done && holds(&backup, &unit("a")));
                let after = site.tree();
                assert!(before.iter().all(|(path, bytes)| after.get(path) == Some(bytes)));
                assert!(fault == Fault::Kill || after == before, "a failed write left something behind");
            }
            site.check(&no_keys()).unwrap();
            site.write(&unit("c")).unwrap();
            assert!(site.tree() == clean.tree());
        });
    }
}

#[test]
fn an_extension_that_stops_anywhere_loses_nothing_and_can_be_repeated() {
    for name in ["backup", "backup.tar.zst"] {
        at_every_step(|attempt, _| {
            let site = Site::new(name);
            site.extend(&unit("a")).unwrap();
            let done = attempt(&|| site.extend(&next_backup()));
            let (backup, both) = (site.read().unwrap(), [unit("a"), next_backup()].concat());
            assert!(holds(&backup, &both) || (!done && holds(&backup, &unit("a"))));
            site.check_to_extend(&no_keys()).unwrap();
            site.extend(&next_backup()).unwrap();
            assert_holds(site.read(), &both);
            assert!(site.tree().keys().all(|path| !path.to_string_lossy().contains("/.")));
        });
    }
}

#[test]
fn a_first_extension_that_stops_anywhere_can_be_repeated() {
    for name in ["backup", "backup.tar.zst"] {
        at_every_step(|attempt, _| {
            let site = Site::new(name);
            attempt(&|| site.extend(&unit("a")));
            assert!(site.read().map_or(true, |backup| holds(&backup, &unit("a"))));
            site.check_to_extend(&no_keys()).unwrap();
            site.extend(&unit("a")).unwrap();
            assert_holds(site.read(), &unit("a"));
        });
    }
}

#[test]
fn a_manifest_torn_while_a_section_is_added_is_mended() {
    let site = Site::new("backup");
    site.extend(&unit("a")).unwrap();
    let whole = [unit("a"), unit("b")].concat();
    let (first, second) =
        (site.text(MANIFEST), site.extend(&unit("b")).map(|()| site.text(MANIFEST)).unwrap());
    site.put(MANIFEST, &second[..first.len() + 40]);
    assert_refused(site.read(), &[MANIFEST, "damaged"]);
    site.put(
        ".capi-move-committed/capi-move.addition",
        format!("{}\n{}", first.len(), &second[first.len()..]),
    );
    assert_holds(site.read(), &whole);
    site.extend(&unit("c")).unwrap();
    assert_holds(site.read(), &[whole, unit("c")].concat());
}
