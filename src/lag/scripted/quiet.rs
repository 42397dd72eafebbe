//! Groups that are healthy, however they look.

use super::*;
use crate::lag::Status;

fn commits_every_30(has_members: bool) -> impl Fn(&mut World, i64) {
    move |world, sample| {
        if sample == 0 && has_members {
            world.rebalance(&[0]);
        }
        world.produce(0, 100);
        if sample % 30 == 0 {
            world.now_ms += 1;
            world.catch_up(0);
        }
    }
}

#[test]
fn a_rare_committer_pages_once_before_its_interval_is_known_and_once_more_where_that_is_lost() {
    for has_members in [true, false] {
        for (log, restart, story) in stories(commits_every_30(has_members), "", ANYHOW) {
            let later = Vec::from_iter(story.alerts.iter().filter(|alert| alert.opened >= 30));
            let has_forgotten = restart < SAMPLES && log != OffsetsLog::Whole;
            assert!(story.alerts.len() - later.len() <= 1, "{:?}", story.alerts);
            assert!(
                later.len() <= has_forgotten.into(),
                "{log:?} {restart}: {later:?}"
            );
            assert!(
                later
                    .iter()
                    .all(|alert| (restart..restart + 60).contains(&alert.opened)
                        && alert.closed.is_some())
            );
            let is_ok = story.statuses[60..]
                .iter()
                .all(|&status| status == Status::Ok);
            assert!(
                is_ok || has_forgotten,
                "restarted at {restart}: {:?}",
                story.statuses
            );
        }
        assert_quiet(
            commits_every_30(has_members),
            "time_tolerance = '11m'",
            ANYHOW,
        );
    }
}

#[test]
fn a_job_between_its_runs() {
    let job = |world: &mut World, sample: i64| {
        world.produce(0, 100);
        match sample % 90 {
            0 => world.rebalance(&[0]),
            2..5 => world.read(0, 4000),
            5 => world.rebalance(&[]),
            _ => {}
        }
    };
    assert_quiet(job, "max_gap = '17m'", ANYHOW);
    let story = play(job, "max_gap = '17m'", OffsetsLog::Whole, SAMPLES);
    assert!(
        story.explanations[50].starts_with("It is between runs"),
        "{}",
        story.explanations[50]
    );
}

#[test]
fn a_group_that_is_scaled_to_zero_for_long_and_is_slow_to_start() {
    let scaled = |world: &mut World, sample: i64| match sample {
        0 => world.commit(0, 0),
        300 => world.produce(0, 5),
        320 => world.rebalance(&[0]),
        325 => world.catch_up(0),
        _ => {}
    };
    assert_quiet(scaled, "max_gap = '5m'", ANYHOW);
}

#[test]
fn records_that_are_stamped_two_days_ago() {
    let backfill = |world: &mut World, sample| {
        world.skew_ms = -48 * HOUR_MS;
        traffic(world, sample);
        world.commit(0, world.topics[0].end() - 30);
    };
    assert_quiet(backfill, "", ANYHOW);
}

#[test]
fn a_producer_that_commits_its_transaction_every_30_samples() {
    let script = |world: &mut World, sample: i64| {
        if sample % 30 == 0 {
            world.topics[0].transaction = Some((world.topics[0].end(), world.now_ms));
        }
        traffic(world, sample);
        world.catch_up(0);
    };
    assert_quiet(script, "", ANYHOW);
}

#[test]
fn a_worker_that_says_that_it_is_busy_until_it_stops_saying_so() {
    for waiting in [0, 1] {
        let busy_until = |last: i64| {
            move |world: &mut World, sample: i64| {
                traffic(world, sample);
                let progress = &mut world.topics[0].progress;
                progress.waiting = waiting;
                progress.notes.busy_until_ms = (sample < last).then_some(world.now_ms + 30_000);
            }
        };
        assert_quiet(busy_until(SAMPLES), "", ANYHOW);
        assert_one(
            busy_until(ONSET),
            "",
            ANYHOW,
            (Severity::Critical, Cause::NotMoving, 12),
        );
    }
}

#[test]
fn a_pause_a_burst_a_quiet_topic_and_a_steady_lag() {
    let scripts: [fn(&mut World, i64); 4] = [
        |world, sample| {
            traffic(world, sample);
            (!(ONSET..ONSET + 9).contains(&sample)).then(|| world.catch_up(0));
        },
        |world, sample| {
            traffic(world, sample);
            world.produce(0, if sample == ONSET { 20_000 } else { 0 });
            world.read(0, 1000);
        },
        |world, sample| match sample {
            0 => traffic(world, sample),
            300 => world.produce(0, 1),
            1 | 305 => world.catch_up(0),
            _ => {}
        },
        |world, sample| {
            traffic(world, sample);
            world.commit(0, (world.topics[0].end() - 500 - sample * 37 % 50).max(0));
        },
    ];
    scripts
        .into_iter()
        .for_each(|script| assert_quiet(script, "", ANYHOW));
}

#[test]
fn an_application_that_deletes_what_it_has_read() {
    let purging = |world: &mut World, sample: i64| {
        traffic(world, sample);
        world.produce(0, if sample % 20 == 0 { 5000 } else { 0 });
        world.catch_up(0);
        world.topics[0].start = world.topics[0].end();
    };
    assert_quiet(purging, "", ANYHOW);
}

#[test]
fn a_policy_tolerates_ignores_and_mutes() {
    let stops = |world: &mut World, sample| healthy_until_onset(world, sample);
    for rule in [
        "record_tolerance = 40_000",
        "time_tolerance = '1h'",
        "ignore_topics = ['first']",
        "mute_until = 2030-01-01T00:00:00Z",
    ] {
        assert_quiet(stops, rule, ANYHOW);
    }
    // The scripts begin at 08:00, and the onset is at 08:16:40.
    for rule in [
        "record_tolerance = 5000",
        "time_tolerance = '500s'",
        "mute_until = 2027-01-15T08:25:00Z",
    ] {
        assert_one(
            stops,
            rule,
            WITH_THE_LOG,
            (Severity::Critical, Cause::NotMoving, 51),
        );
        assert!(
            play(stops, rule, OffsetsLog::Whole, SAMPLES).alerts[0].opened >= ONSET + 49,
            "{rule}"
        );
    }
    assert_one(
        stops,
        "severity = 'info'",
        ANYHOW,
        (Severity::Info, Cause::NotMoving, 12),
    );
}
