//! Claims and signs of life. The management clusters are `a`, which is lost, and `b` and `c`.

use tokio::time::{Instant, sleep};

use super::*;
use crate::check::Check;
use crate::model::digest::short;

const SAMPLE: &str = include_str!("../../../tests/formats/repository-1-claims.json");

fn claimant<'r>(repository: &'r Repository, manager: &str) -> Claimant<'r> {
    Claimant { repository, manager: manager.into(), pulse: Pulse::new(repository, BTreeSet::new()) }
}

async fn beat(repository: &Repository) {
    Sign::new("a", [short("original")].into(), None).write(repository, "scope").await.unwrap();
}

async fn sample() -> Repository {
    let repository = Bucket::default().open();
    for (path, file) in serde_json::from_str::<BTreeMap<String, Value>>(SAMPLE).unwrap() {
        repository.store.put(&path, file.to_string().into_bytes()).await.unwrap();
    }
    repository
}

#[tokio::test(start_paused = true)]
async fn a_follower_is_alive_while_its_sign_changes_and_the_watch_takes_at_most_15_s() {
    let repository = &Bucket::default().open();
    let ask = async |pulse: &Pulse<'_>, uid: &str, manager: &str| {
        let started = Instant::now();
        (pulse.is_run_elsewhere(&short(uid), manager).await.unwrap(), started.elapsed().as_secs())
    };
    let pulse = &Pulse::new(repository, BTreeSet::new());
    assert_eq!(ask(pulse, "original", "b").await, (false, 0));
    beat(repository).await;
    sleep(BEAT).await;
    assert_eq!([ask(pulse, "paused-there", "b").await, ask(pulse, "original", "a").await], [(false, 0); 2]);
    assert_eq!(ask(pulse, "original", "b").await, (false, 13));

    // What a standby has watched spares the wait, but only until the sign changes.
    let informed = &Pulse::new(repository, pulse.look().await.unwrap());
    assert_eq!(ask(informed, "original", "b").await, (false, 0));
    beat(repository).await;
    sleep(BEAT).await;
    assert_eq!(ask(informed, "original", "b").await, (true, 0));

    let (late, fresh) =
        (sleep(BEAT * 4).then(|()| beat(repository)), Pulse::new(repository, BTreeSet::new()));
    assert!(tokio::join!(late, ask(&fresh, "original", "b")).1.0);
}

#[tokio::test(start_paused = true)]
async fn a_sign_that_cannot_be_read_may_be_of_any_cluster() {
    let repository = &Bucket::default().open();
    let write = async |text: &str| repository.store.put("followers/x.json", text.into()).await.unwrap();
    write(r#"{"format":2,"beat":1}"#).await;
    let (later, pulse) =
        (sleep(BEAT).then(|()| write(r#"{"format":2,"beat":2}"#)), Pulse::new(repository, BTreeSet::new()));
    assert!(tokio::join!(later, pulse.is_run_elsewhere("any", "b")).1.unwrap());
}

#[tokio::test]
async fn a_second_restore_sees_the_first_and_claims_its_copy_only_when_told_to() {
    let (repository, key) = (&sample().await, object("Cluster", "alpha").key.clone());
    let against = async |manager| Claims::read(repository).await.unwrap().against(manager);
    assert_eq!([against("a").await, against("b").await], [[short("original")].into(), BTreeSet::new()]);
    assert_eq!(claimant(repository, "b").claim(&key, ("original", "copy-on-b"), false).await, None);

    let second = claimant(repository, "c");
    assert_eq!(second.earlier_claims(&[(&key, "original"), (&key, "another")]).await.len(), 1);
    for overrules in [false, true] {
        let finding = second.claim(&key, ("original", "copy-on-c"), overrules).await;
        assert_eq!(finding.map(|finding| finding.check), Some(Check::TwoManagers));
        assert_eq!(against("b").await.contains(&short("copy-on-b")), overrules);
    }
    assert!(!against("c").await.contains(&short("copy-on-c")));
}

#[tokio::test]
async fn a_sign_vouches_only_for_the_generation_that_it_names() {
    let (repository, scope) = (&sample().await, "0123456789abcdef".to_owned());
    for (id, expected) in [("9f2ad04e623f", "2027-01-04T11:59:00Z"), ("000000000000", "1970-01-01T00:00:00Z")]
    {
        let generation = Generation { id: id.into(), scope: scope.clone(), ..Generation::default() };
        assert_eq!(last_current(repository, &generation).await.unwrap().to_string(), expected);
    }
}

#[tokio::test]
async fn a_claimed_cluster_is_never_again_in_the_newest_good_generation() {
    let (bucket, none) = (Bucket::default(), Keys::default());
    let repository = &bucket.open();
    let claim = async |name: &str| {
        let cluster = object("Cluster", name);
        assert_eq!(
            claimant(repository, "other").claim(&cluster.key, (cluster.uid(), "copy"), false).await,
            None
        );
    };
    add(repository, "a1 b1").await.unwrap();
    claim("a").await;
    add(repository, "a2 b2").await.unwrap();
    claim("b").await;
    let retiring = [Gap::new("fleet", Reach::Namespace, Cause::Move.since("moving"))];
    add_under(repository, &none, "", &retiring).await.unwrap();
    assert_eq!(bucket.sound().await, ["a1 b1", "b2", "()"]);
}
