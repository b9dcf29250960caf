//! Which generations the --keep flags keep. These need no store.

use super::*;

/// Each generation is its age in hours and its Clusters. Gives the ages of those that are kept.
fn kept(policy: &Policy, generations: &[(i64, &str)]) -> Vec<i64> {
    // A Wednesday.
    let now: Timestamp = "2026-01-14T12:30:00Z".parse().unwrap();
    let listed = |&(age, units): &(i64, &str)| {
        let part = |name| {
            Arc::new(Part { file: String::new(), bytes: 0, label: Label::of_unit("", &objects(name)) })
        };
        let generation = Generation {
            id: age.to_string(),
            time: now - SignedDuration::from_hours(age),
            complete: true,
            gaps: usize::from(units.ends_with("gap")),
            parts: units.trim_end_matches(" gap").split(' ').map(part).collect(),
            ..Generation::default()
        };
        Listed { generation: generation.into(), state: State::Good, lost: HashSet::new() }
    };
    let listed: Vec<_> = generations.iter().map(listed).collect();
    let reasons = policy.keep(&Vec::from_iter(&listed), now);
    generations.iter().map(|(age, _)| *age).filter(|age| reasons.contains_key(&age.to_string())).collect()
}

#[test]
fn the_rules_add_up_and_count_only_periods_that_have_a_generation() {
    let generations = [400, 230, 229, 61, 60, 14, 13, 5, 1, 0].map(|age| (age, "a1"));
    let (none, count) = (Policy::default, NonZeroU32::new);
    for (policy, expected) in [
        (keep_last(2), &[1, 0][..]),
        (Policy { keep_hourly: count(3), ..none() }, &[5, 1, 0]),
        (Policy { keep_daily: count(3), ..none() }, &[60, 13, 0]),
        (Policy { keep_weekly: count(3), ..none() }, &[229, 61, 0]),
        (Policy { keep_weekly: count(2), ..keep_last(2) }, &[61, 1, 0]),
    ] {
        assert_eq!(kept(&policy, &generations), expected);
    }
    assert_eq!(kept(&Policy { keep_daily: count(2), ..none() }, &generations[7..]), [5, 0]);
    assert_eq!(kept(&keep_last(1), &[(3, "a1"), (2, "a1"), (1, "a1 gap"), (0, "a1 gap")]), [2, 0]);
}

#[test]
fn a_term_keeps_what_was_the_latest_at_each_moment_of_it() {
    let within = |hours| Policy { keep_within: Some(Duration::from_hours(hours)), ..Policy::default() };
    let ages = |ages: &[i64]| Vec::from_iter(ages.iter().map(|&age| (age, "a1")));
    assert_eq!(kept(&within(6), &ages(&[60, 14, 13, 5, 1, 0])), [13, 5, 1, 0]);
    // Its writer stopped long ago.
    assert_eq!(kept(&within(6), &ages(&[230, 120, 103, 100])), [120, 103, 100]);
    // Its writer's clock is far ahead.
    assert_eq!(kept(&within(6), &ages(&[60, 13, 5, -500])), [13, 5, -500]);
}

#[test]
fn a_slow_wipe_pushes_out_no_clusters_last_copy() {
    let wipe = [(9, "a1 b1 c1"), (8, "a1 b1 c2"), (7, "a1 b1"), (2, "a1"), (1, "a2"), (0, "d1")];
    assert_eq!(kept(&keep_last(1), &wipe), [8, 7, 1, 0]);
    assert_eq!(
        kept(&Policy { keep_deleted: Some(Duration::from_hours(3)), ..keep_last(1) }, &wipe),
        [7, 1, 0]
    );
    let rotation = [(9, "a1"), (8, "a2"), (2, "a3?"), (0, "a4?")];
    assert_eq!(kept(&keep_last(1), &rotation), [8, 0]);
    assert_eq!(kept(&Policy { keep_deleted: Some(Duration::from_hours(1)), ..keep_last(1) }, &rotation), [0]);
}
