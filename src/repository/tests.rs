//! Writers, readers and prunes on one store, with kills and each other between any two of their requests.

mod managers;
mod policies;

use std::cell::Cell;
use std::num::NonZeroU32;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::FutureExt;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use object_store::memory::InMemory;
use serde_json::Value;

use super::*;
use crate::backup::tests::{key_pair, origin, passphrase, taken, unit};
use crate::backup::{Backup, KeyFlags, Keys};
use crate::check::Skips;
use crate::model::samples::object;
use crate::model::saved::Cause;
use crate::model::saved::{Gap, Label, Origin, Reach, Scope};
use crate::model::{Object, text};

const LIMITS: Limits = Limits {
    concurrency: 1,
    request_timeout: Duration::MAX,
    retry_budget: Duration::ZERO,
    hidden_warnings: None,
};

#[derive(Clone, Default)]
struct Bucket(Arc<InMemory>);

impl Bucket {
    fn open(&self) -> Repository {
        Repository { store: Store::in_memory(self.0.clone(), LIMITS), known: Mutex::default() }
    }

    /// `event` comes before request number `at`. The flag tells whether there was one.
    fn open_with<F: Future<Output = Result<()>> + 'static>(
        &self,
        at: usize,
        event: impl Fn() -> F + 'static,
    ) -> (Repository, Rc<Cell<bool>>) {
        let (mut repository, count, fired) = (self.open(), Cell::new(0), Rc::new(Cell::new(false)));
        let flag = fired.clone();
        repository.store.hook = Some(Box::new(move || {
            if count.replace(count.get() + 1) != at {
                return async { Ok(()) }.boxed_local();
            }
            flag.set(true);
            event().boxed_local()
        }));
        (repository, fired)
    }

    /// Every finished generation can be read. Returns what each holds, in brackets if it is incomplete.
    async fn sound(&self) -> Vec<String> {
        let (repository, mut held) = (self.open(), Vec::new());
        for listed in repository.contents().await.unwrap().finished() {
            let own = holds(
                &reader(&repository, Keys::default()).backup(&listed.generation, refuse).await.unwrap(),
            );
            held.push(if listed.is_good() { own } else { format!("({own})") });
        }
        held
    }
}

fn reader(repository: &Repository, keys: Keys) -> Reader<'_> {
    Reader { repository, keys, no_expansion_limit: false }
}

fn refuse(damage: String) -> Result<()> {
    bail!(damage)
}

fn keep_last(count: u32) -> Policy {
    Policy { keep_last: NonZeroU32::new(count), ..Policy::default() }
}

/// `a2` is the Cluster `a` in its second state, `a2!` the same without its CA, `a2?` with another, and `+x` a shared object.
fn objects(name: &str) -> Vec<Object> {
    if let Some(shared) = name.strip_prefix('+') {
        return vec![object("ClusterClass", shared)];
    }
    let mut objects: Vec<_> =
        unit(&name[..1]).iter().map(|object| object.labelled("state", &name[1..2])).collect();
    match &name[2..] {
        "!" => drop(objects.remove(0)),
        "?" => {
            objects[0] = objects[0].with("/data/tls.key", "b3RoZXI=").with("/metadata/resourceVersion", "2")
        }
        _ => {}
    }
    objects
}

fn holds(backup: &Backup) -> String {
    let name = |(_, json): &(String, Value)| match (text(&json["kind"]), text(&json["metadata"]["name"])) {
        ("Cluster", name) => Some(format!("{name}{}", text(&json["metadata"]["labels"]["state"]))),
        ("ClusterClass", name) => Some(format!("+{name}")),
        _ => None,
    };
    backup.objects.iter().filter_map(name).collect::<Vec<_>>().join(" ")
}

/// Returns the first generation that it adds.
async fn save(repository: &Repository, keys: &Keys, about: Origin, all: &[Object]) -> Result<Generation> {
    let mut writer = Writer::new(repository, keys, false, &about).await?;
    let mut pieces = taken(&Origin { paused_by_user: [].into(), ..about.clone() }, all).pieces();
    loop {
        writer.look().await?;
        for (found, objects) in &mut pieces {
            found.label.content =
                fingerprint::content(objects.iter().map(|it| fingerprint::fingerprint(it, false)));
            writer.store(&found.label, objects.clone(), [].into()).await?;
        }
        let (found, definitions) =
            (Vec::from_iter(pieces.iter().map(|it| &it.0)), writer.store_definitions(&about).await?);
        if let Commit::Done(_, mut added) =
            writer.commit((&found, &definitions), &about, &Skips::default(), true).await?
        {
            return Ok(added.remove(0));
        }
    }
}

fn all(parts: &str) -> Vec<Object> {
    parts.split_whitespace().flat_map(objects).collect()
}

async fn add_under(repository: &Repository, keys: &Keys, parts: &str, gaps: &[Gap]) -> Result<Generation> {
    save(repository, keys, Origin { time: Timestamp::now(), gaps: gaps.into(), ..origin() }, &all(parts))
        .await
}

async fn add(repository: &Repository, parts: &str) -> Result<Generation> {
    add_under(repository, &Keys::default(), parts, &[]).await
}

async fn add_and_prune(repository: &Repository, parts: &str) -> Result<()> {
    add(repository, parts).await?;
    prune(repository, &keep_last(1), |_| true, false).await.map(drop)
}

/// But for the one with the kinds.
async fn files(repository: &Repository) -> usize {
    repository.store.list(DATA).await.unwrap().len() - 1
}

#[tokio::test]
async fn only_what_has_changed_is_sent_and_a_prune_frees_only_what_nothing_needs() {
    let bucket = Bucket::default();
    let repository = bucket.open();
    for (parts, expected) in [("a1 b1 +x", 3), ("a1 b1 +x", 3), ("a2 b1 +x", 4)] {
        add(&repository, parts).await.unwrap();
        assert_eq!(files(&repository).await, expected);
    }
    prune(&repository, &keep_last(1), |_| true, true).await.unwrap();
    assert_eq!(bucket.sound().await, ["a1 b1 +x", "a1 b1 +x", "a2 b1 +x"]);
    prune(&repository, &keep_last(1), |_| true, false).await.unwrap();
    assert_eq!((bucket.sound().await, files(&repository).await), (vec!["a2 b1 +x".into()], 3));
}

#[tokio::test]
async fn a_kill_at_any_request_leaves_a_good_generation_and_no_damaged_one() {
    for at in 0.. {
        let bucket = Bucket::default();
        add(&bucket.open(), "a1 b1").await.unwrap();
        let (repository, was_killed) = bucket.open_with(at, async || bail!("killed"));
        assert_eq!(add_and_prune(&repository, "a2 b1").await.is_err(), was_killed.get());
        assert!(
            matches!(bucket.sound().await.last().map(String::as_str), Some("a1 b1" | "a2 b1")),
            "at {at}"
        );
        add_and_prune(&bucket.open(), "a3 b1").await.unwrap();
        assert_eq!(bucket.sound().await, ["a3 b1"]);
        if !was_killed.get() {
            assert!(at > 15);
            break;
        }
    }
}

/// The one reuses `b1`, which the other no longer needs, and so prunes.
#[tokio::test]
async fn a_second_writer_that_prunes_between_any_two_requests_damages_nothing() {
    for (outer, inner) in [("a2 b1", "a1 b2"), ("a1 b2", "a2 b1")] {
        for at in 0.. {
            let bucket = Bucket::default();
            add(&bucket.open(), "a1 b1").await.unwrap();
            let other = bucket.clone();
            let second = move || {
                let other = other.open();
                async move { add_and_prune(&other, inner).await }
            };
            let (repository, has_met) = bucket.open_with(at, second);
            add_and_prune(&repository, outer).await.unwrap();
            assert!(!bucket.sound().await.is_empty(), "at {at}");
            if !has_met.get() {
                assert!(at > 15);
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_gap_keeps_the_last_whole_copy_with_what_it_shared_and_what_there_is_goes_beside_it() {
    let bucket = Bucket::default();
    let (repository, none) = (bucket.open(), Keys::default());
    let of_namespace = |name| [Gap::new(name, Reach::Namespace, Cause::Move.since("moving"))];
    add(&repository, "a1 b1 +x").await.unwrap();
    add(&repository, "a2 b2! +y").await.unwrap();
    add(&repository, "a2 b3? +y").await.unwrap();
    add_under(&repository, &none, "", &of_namespace("fleet")).await.unwrap();
    add_under(&repository, &none, "a3 +y", &of_namespace("other")).await.unwrap();
    add(&repository, "+y").await.unwrap();
    let kept = "a2 b1 +x +y";
    assert_eq!(
        bucket.sound().await,
        ["a1 b1 +x", kept, "(a2 b2 +y)", kept, "(a2 b3 +y)", kept, "a3 +y", "(+y)"]
    );
}

#[tokio::test]
async fn a_public_key_writes_and_prunes_and_nothing_in_the_clear_has_a_name() {
    let (bucket, (public, private), (other, _)) = (Bucket::default(), key_pair(), key_pair());
    let repository = bucket.open();
    add_under(&repository, &public, "a1 b1", &[]).await.unwrap();
    let last = add_under(&repository, &public, "a2 b1", &[]).await.unwrap();
    prune(&repository, &keep_last(1), |_| true, false).await.unwrap();
    assert_eq!(holds(&reader(&repository, private).backup(&last, refuse).await.unwrap()), "a2 b1");
    assert!(reader(&repository, Keys::default()).backup(&last, refuse).await.is_err());
    let index = serde_json::to_string(&last).unwrap();
    assert!(["fleet", "source.test", "uid-of"].iter().all(|word| !index.contains(word)), "{index}");
    assert!(add(&repository, "a3").await.is_err_and(|error| error.to_string().contains("--no-encryption")));

    // Under other keys the earlier copy is of no use, so the last good generation stays the one to restore.
    assert!(!add_under(&repository, &other, "a3 b2!", &[]).await.unwrap().complete);
    let pruned = prune(&repository, &keep_last(1), |_| true, false).await.unwrap();
    assert!(pruned.reasons[&last.id].contains(&"last good"));

    let url = "s3://bucket".parse().unwrap();
    let suits = |keys: &Keys, meant| Writer::ensure_keys_suit(&url, keys, meant).is_ok();
    let none = Keys::default();
    assert_eq!(
        [suits(&none, false), suits(&none, true), suits(&public, false), suits(&public, true)],
        [false, true, true, false]
    );
}

#[tokio::test]
async fn a_passphrase_guards_one_key_that_later_writers_reuse() {
    let repository = Bucket::default().open();
    add_under(&repository, &passphrase("right"), "a1 b1", &[]).await.unwrap();
    let last = add_under(&repository, &passphrase("right"), "a2 b1", &[]).await.unwrap();
    assert_eq!(files(&repository).await, 3);
    assert_eq!(
        holds(&reader(&repository, passphrase("right")).backup(&last, refuse).await.unwrap()),
        "a2 b1"
    );
    assert!(reader(&repository, passphrase("wrong")).backup(&last, refuse).await.is_err());
}

async fn chosen(repository: &Repository, wanted: &str, namespace: Option<&str>) -> Result<(String, String)> {
    let (reader, asked) = (
        reader(repository, Keys::default()),
        Scope { namespace: namespace.map(Into::into), ..Scope::default() },
    );
    let Chosen { listed, findings, .. } =
        choose(&reader, &repository.contents().await?, &wanted.parse().unwrap(), &asked).await?;
    let said = findings.into_iter().map(|finding| finding.message).collect();
    Ok((holds(&reader.backup(&listed.generation, refuse).await?), said))
}

#[tokio::test]
async fn the_latest_generation_is_chosen_and_never_passed_over_for_its_damage() {
    let repository = Bucket::default().open();
    assert!(chosen(&repository, "latest", None).await.is_err());
    let first = add(&repository, "a1 b1").await.unwrap();
    let second = add(&repository, "a2").await.unwrap();
    let third = add(&repository, "a3").await.unwrap();
    assert_eq!(chosen(&repository, &first.id[..6], None).await.unwrap(), ("a1 b1".into(), String::new()));
    assert_eq!(chosen(&repository, &second.time.to_string(), None).await.unwrap().0, "a2");
    assert!(chosen(&repository, "2001-01-01T00:00", None).await.is_err());

    // The same size, so only reading it shows the damage.
    let part = &third.parts[1];
    repository.store.put(&part.path(), vec![0; part.bytes as usize]).await.unwrap();
    assert!(
        format!("{:#}", chosen(&repository, "latest", None).await.unwrap_err()).contains("wrong checksum")
    );
    let reasons = prune(&repository, &keep_last(1), |_| true, false).await.unwrap().reasons;
    assert!(reasons[&second.id].contains(&"last good"));
    repository.store.delete([part.path()]).await.unwrap();
    assert!(format!("{:#}", chosen(&repository, "latest", None).await.unwrap_err()).contains("is missing"));
    let (held, said) = chosen(&repository, &second.id, None).await.unwrap();
    assert!(held == "a2" && said.contains(&format!("that generation {}", first.id)), "{said}");

    let elsewhere = Origin { source: "another".into(), scope: Scope::default(), ..origin() };
    save(&repository, &Keys::default(), elsewhere, &all("c1")).await.unwrap();
    assert_eq!(chosen(&repository, "latest", Some("other")).await.unwrap().0, "c1");
    assert!(chosen(&repository, "latest", Some("fleet")).await.unwrap_err().to_string().contains("several"));
}

#[tokio::test]
async fn a_prune_takes_only_its_own_old_leftovers_and_nothing_while_an_index_is_unreadable() {
    let folder = tempfile::tempdir().unwrap();
    let repository = Repository::create(&Location::Folder(folder.path().into()), LIMITS).await.unwrap();
    add(&repository, "a1").await.unwrap();
    let [old, young] = ["0", "1"].map(|digit| format!("data/{}.tar.zst", digit.repeat(32)));
    let index = generation::index_file("000000000000");
    for (name, days) in [(&*old, 2), (&young, 0), ("data/notes.txt", 2), (&index, 0)] {
        let file = std::fs::File::create(folder.path().join(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_hours(24 * days)).unwrap();
    }
    add_and_prune(&repository, "a2").await.unwrap();
    assert_eq!(files(&repository).await, 5);
    repository.store.delete([index]).await.unwrap();
    add_and_prune(&repository, "a2").await.unwrap();
    assert_eq!(
        [&*old, &young, "data/notes.txt"].map(|name| folder.path().join(name).exists()),
        [false, true, true]
    );
}

#[tokio::test]
async fn changes_are_told_without_a_key_and_named_with_one() {
    let (repository, keys) = (Bucket::default().open(), passphrase("a long one"));
    let mut generations = Vec::new();
    for parts in ["a1 b1 +x", "a1 b1 +x", "a2 c1 +x", "a2 c1 +y"] {
        generations.push(add_under(&repository, &keys, parts, &[]).await.unwrap());
    }
    let contents = repository.contents().await.unwrap();
    let told = async |keys: Keys| {
        let names = reader(&repository, keys).cluster_names(&contents, |_| true).await;
        let changes = generations.windows(2).map(|pair| Changes::between(&pair[0], &pair[1]));
        Vec::from_iter(changes.map(|changes| changes.named(&names).to_string()))
    };
    assert_eq!(
        told(keys.clone()).await,
        ["changed no object", "added fleet/c; changed fleet/a; removed fleet/b", "changed shared objects"]
    );
    assert_eq!(told(Keys::default()).await[1], "added 1 Cluster; changed 1 Cluster; removed 1 Cluster");
}

async fn sample(name: &str) -> Repository {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(name);
    let files: HashMap<String, String> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let repository = Bucket::default().open();
    for (name, base64) in files {
        repository.store.put(&name, BASE64_STANDARD.decode(base64).unwrap()).await.unwrap();
    }
    repository
}

/// The samples never change: a new format gets a new one.
#[tokio::test]
async fn format_1_is_still_read_and_a_later_one_is_refused() {
    let identity = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/backup-1-test-key.txt");
    let keys = Keys::load(&KeyFlags { identity: vec![identity], ..KeyFlags::default() }).unwrap();
    for name in ["repository-1.json", "repository-1-ranked.json"] {
        let repository = sample(name).await;
        assert!(repository.is_marked().await.unwrap());
        let (contents, mut held) = (repository.contents().await.unwrap(), Vec::new());
        for listed in contents.finished().filter(|listed| listed.is_good()) {
            let backup = reader(&repository, keys.clone()).backup(&listed.generation, refuse).await.unwrap();
            held.push((holds(&backup), backup.origin.unwrap().gaps.len()));
        }
        assert_eq!(held, [("a1 b1 +x".into(), 0), ("a2 b1 +x".into(), 1)]);
    }

    let later = Bucket::default().open();
    later.store.put(MARKER, br#"{"format": 2}"#.into()).await.unwrap();
    assert!(format!("{:#}", later.mark().await.unwrap_err()).contains("use a later capi-move"));
}

#[tokio::test]
async fn a_damaged_part_is_not_reused_and_the_others_can_be_read_without_it() {
    let repository = Bucket::default().open();
    let first = add(&repository, "a1 b1").await.unwrap();
    repository.store.put(&first.parts[1].path(), vec![0; first.parts[1].bytes as usize]).await.unwrap();
    assert_eq!(holds(&reader(&repository, Keys::default()).backup(&first, |_| Ok(())).await.unwrap()), "b1");
    add(&repository, "a1 b1").await.unwrap();
    assert_eq!(chosen(&repository, "latest", None).await.unwrap().0, "a1 b1");
}

#[tokio::test]
async fn a_generation_follows_its_parent_whatever_the_clocks_say() {
    for minutes in [4, 54_000, -4, -54_000] {
        let bucket = Bucket::default();
        add(&bucket.open(), "a1").await.unwrap();
        let about = Origin { time: Timestamp::now() + SignedDuration::from_mins(minutes), ..origin() };
        save(&bucket.open(), &Keys::default(), about, &all("a2")).await.unwrap();
        assert_eq!(chosen(&bucket.open(), "latest", None).await.unwrap().0, "a2");
        add_and_prune(&bucket.open(), "a3").await.unwrap();
        assert_eq!(bucket.sound().await, ["a3"]);
    }
}

#[tokio::test]
async fn an_earlier_copy_keeps_its_class_in_a_namespace_that_has_clusters_too() {
    let (repository, none) = (Bucket::default().open(), Keys::default());
    let far = |object: Object| object.with("/metadata/namespace", "far");
    let user =
        object("Cluster", "a").with("/spec/topology/classRef", json!({"name": "x", "namespace": "far"}));
    let about = |gaps| Origin { time: Timestamp::now(), gaps, ..origin() };
    let neighbour = far(object("Cluster", "b"));
    save(
        &repository,
        &none,
        about(Vec::new()),
        &[user.clone(), neighbour.clone(), far(object("ClusterClass", "x"))],
    )
    .await
    .unwrap();
    save(&repository, &none, about(Vec::new()), &[user, neighbour]).await.unwrap();
    assert_eq!(chosen(&repository, "latest", None).await.unwrap().0, "b a +x");
}

#[tokio::test]
async fn nothing_goes_for_the_sake_of_a_head_that_has_no_digest_and_is_damaged_or_encrypted() {
    for (keys, is_damaged, expected) in
        [(Keys::default(), false, 1), (Keys::default(), true, 2), (key_pair().0, false, 2)]
    {
        let repository = Bucket::default().open();
        for parts in ["a1", "a2"] {
            let old = Generation { head: None, ..add_under(&repository, &keys, parts, &[]).await.unwrap() };
            repository.store.put(&generation::index_file(&old.id), old.encode().unwrap()).await.unwrap();
            if is_damaged && parts == "a2" {
                repository.store.put(&old.head_file(), b"rot".into()).await.unwrap();
            }
        }
        let pruned = prune(&repository, &keep_last(1), |_| true, false).await.unwrap();
        assert_eq!(pruned.reasons.len(), expected);
    }
}

#[tokio::test]
async fn a_cluster_that_is_being_deleted_holds_no_other_back_when_the_keys_change() {
    let (repository, mut objects) = (Bucket::default().open(), all("a2 b1"));
    add_under(&repository, &key_pair().0, "a1 b1", &[]).await.unwrap();
    objects[5] = objects[5].with("/metadata/deletionTimestamp", "2026-01-03T00:00:00Z");
    assert!(save(&repository, &key_pair().0, origin(), &objects).await.unwrap().complete);
}
