//! Scripted histories of groups, each with the alerts that its on-call engineer wants.

mod outages;
mod quiet;
mod statuses;
mod world;

use world::{OffsetsLog, SAMPLES, Story, World, play};

use super::{Cause, Severity};

const WITH_THE_LOG: &[OffsetsLog] = &[OffsetsLog::Whole, OffsetsLog::Compacted];
const ANYHOW: &[OffsetsLog] = &[
    OffsetsLog::Whole,
    OffsetsLog::Compacted,
    OffsetsLog::Unreadable,
];
const HOUR_MS: i64 = 3_600_000;
/// When most scripts go wrong.
const ONSET: i64 = 100;

/// Without a restart, and with one at each of many points after the onset.
fn stories(
    script: impl Fn(&mut World, i64),
    rule: &str,
    logs: &[OffsetsLog],
) -> Vec<(OffsetsLog, i64, Story)> {
    let restarts = || (ONSET + 70..ONSET + 130).step_by(7).chain([SAMPLES]);
    let cases = logs
        .iter()
        .flat_map(|&log| restarts().map(move |restart| (log, restart)));
    cases
        .map(|(log, restart)| (log, restart, play(&script, rule, log, restart)))
        .collect()
}

#[track_caller]
fn assert_quiet(script: impl Fn(&mut World, i64), rule: &str, logs: &[OffsetsLog]) {
    for (log, restart, story) in stories(script, rule, logs) {
        assert_eq!(story.alerts, [], "{log:?}, restarted at {restart}");
    }
}

/// There is one alert, which opens within so many samples of the onset, and stays open.
#[track_caller]
fn assert_one(
    script: impl Fn(&mut World, i64),
    rule: &str,
    logs: &[OffsetsLog],
    expected: (Severity, Cause, i64),
) {
    let (severity, cause, within) = expected;
    for (log, restart, Story { alerts, .. }) in stories(script, rule, logs) {
        let is_right = matches!(alerts[..], [only] if (only.severity, only.cause, only.closed) == (severity, cause, None)
            && (ONSET..=ONSET + within).contains(&only.opened));
        assert!(is_right, "{log:?}, restarted at {restart}: {alerts:?}");
    }
}

/// A member joins at the start, and 100 records arrive before each sample.
fn traffic(world: &mut World, sample: i64) {
    if sample == 0 {
        world.rebalance(&[0]);
        world.commit(0, 0);
    }
    world.produce(0, 100);
}

/// The same, and it commits them all until the onset.
fn healthy_until_onset(world: &mut World, sample: i64) {
    traffic(world, sample);
    if sample < ONSET {
        world.catch_up(0);
    }
}
