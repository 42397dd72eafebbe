//! When each status begins and ends, from the samples alone.

use itertools::Itertools;

use super::*;
use crate::lag::Status::{self, *};

/// The script gives the commit and the end. Returns each status with the sample at which it began.
fn statuses(script: impl Fn(i64) -> (i64, i64)) -> Vec<(usize, Status)> {
    let script = |world: &mut World, sample: i64| {
        let (committed, end) = script(sample.min(79));
        (sample == 0).then(|| world.rebalance(&[0]));
        world.produce(0, (end - world.topics[0].end()) as usize);
        world.commit(0, committed);
    };
    let story = play(script, "", OffsetsLog::Unreadable, SAMPLES);
    let statuses = story.statuses.into_iter().enumerate().take(80);
    statuses.dedup_by(|a, b| a.1 == b.1).collect()
}

#[test]
fn a_stop_shows_within_twelve_samples_and_clears_at_the_first_commit() {
    let hangs = |t| (if (20..50).contains(&t) { 1900 } else { t * 100 }, t * 100);
    assert_eq!(statuses(hangs), [(0, Ok), (30, Stalled), (50, Ok)]);
}

#[test]
fn a_new_group_that_starts_behind_is_unknown_at_first() {
    assert_eq!(statuses(|_| (0, 500)), [(0, Unknown), (10, Stalled)]);
    assert_eq!(statuses(|t| (t * 100, 100_000)), [(0, Unknown), (10, Ok)]);
}

#[test]
fn a_steady_lag_is_keeping_pace_whatever_the_noise_or_the_commit_period() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let noise = Vec::from_iter((0..80).map(|_| rng.i64(0..50)));
        let period = seed as i64 % 9 + 1;
        let steady = |t: i64| {
            (
                (t - t % period) * 100 + noise[(t - t % period) as usize],
                t * 100 + 500,
            )
        };
        assert!(
            matches!(statuses(steady)[..], [(0, Unknown), (..=27, Ok)]),
            "{seed}"
        );
    }
}

#[test]
fn half_the_pace_is_falling_behind_despite_a_dip_or_rare_commits() {
    let expected = [(0, Unknown), (10, FallingBehind)];
    assert_eq!(statuses(|t| (t * 500, t * 1000 + 1)), expected);
    assert_eq!(
        statuses(|t| (t * 500 + (t + 5) / 10 * 600, t * 1000 + 1000)),
        expected
    );
    assert_eq!(
        statuses(|t| ((t - t % 6) * 500, t * 1000 + 1)),
        [(0, Unknown), (18, FallingBehind)]
    );
}

#[test]
fn falling_behind_ends_once_the_group_gains() {
    let told = statuses(|t| (t.min(30) * 500 + (t - 30).max(0) * 1200, t * 1000 + 1));
    assert!(
        matches!(told[1..], [(10, FallingBehind), (..=42, Ok)]),
        "{told:?}"
    );
}

#[test]
fn a_rewind_shows_for_a_while() {
    let replays = |t: i64| (if t < 20 { 9000 } else { (t - 20) * 100 }, 9000);
    assert_eq!(statuses(replays), [(0, Ok), (20, Rewound), (32, Ok)]);
}
