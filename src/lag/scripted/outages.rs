//! Groups that are in trouble.

use Cause::*;
use Severity::*;

use super::*;
use crate::{lag::Status, model::DeadLetterCount};

#[test]
fn a_hang_or_a_stop_pages_within_twelve_samples_and_a_restart_keeps_the_status() {
    assert_one(healthy_until_onset, "", ANYHOW, (Critical, NotMoving, 11));
    let stops = |world: &mut World, sample| {
        healthy_until_onset(world, sample);
        (sample == ONSET).then(|| world.rebalance(&[]));
    };
    assert_one(stops, "", ANYHOW, (Critical, NoMembers, 11));
    for &log in WITH_THE_LOG {
        let statuses = play(stops, "", log, 200).statuses;
        assert_eq!(
            statuses[199..203],
            [
                Status::Stopped,
                Status::Unknown,
                Status::Unknown,
                Status::Stopped
            ]
        );
    }
}

#[test]
fn an_outage_is_not_learnt_so_the_next_pages_as_soon() {
    let twice = |world: &mut World, sample: i64| {
        traffic(world, sample);
        (!(20..70).contains(&sample) && sample < ONSET).then(|| world.catch_up(0));
    };
    for &log in ANYHOW {
        let alerts = play(twice, "", log, SAMPLES).alerts;
        let spans = alerts.iter().map(|alert| (alert.opened, alert.closed));
        assert_eq!(Vec::from_iter(spans), [(30, Some(81)), (ONSET + 10, None)]);
    }
}

#[test]
fn a_rare_committer_that_hangs_pages_after_two_intervals() {
    let script = |world: &mut World, sample: i64| {
        traffic(world, sample);
        world.now_ms += 1;
        (sample % 25 == 0 && sample <= ONSET).then(|| world.catch_up(0));
    };
    for (_, _, story) in stories(script, "", ANYHOW) {
        let last = story.alerts.last().unwrap();
        assert!(
            (ONSET + 45..ONSET + 55).contains(&last.opened) && last.closed.is_none(),
            "{:?}",
            story.alerts
        );
    }
}

#[test]
fn a_rare_committer_whose_members_leave_pages_within_twelve_samples() {
    let script = |world: &mut World, sample: i64| {
        traffic(world, sample);
        world.now_ms += 1;
        (sample % 25 == 0 && sample <= ONSET).then(|| world.catch_up(0));
        (sample == ONSET + 20).then(|| world.rebalance(&[]));
    };
    let last = play(script, "", OffsetsLog::Whole, SAMPLES)
        .alerts
        .pop()
        .unwrap();
    assert_eq!((last.opened, last.cause), (ONSET + 30, NoMembers));
}

#[test]
fn a_prompt_consumer_of_rare_records_that_hangs_pages_within_twelve_samples() {
    let script = |world: &mut World, sample: i64| match sample % 25 {
        0 => traffic(world, sample),
        1 if sample < ONSET => world.catch_up(0),
        _ => {}
    };
    assert_one(script, "", ANYHOW, (Critical, NotMoving, 11));
    assert_eq!(
        play(script, "", OffsetsLog::Whole, ONSET - 5).alerts[0].opened,
        ONSET + 10
    );
}

#[test]
fn a_job_that_misses_its_run_or_hangs_in_it() {
    let misses = |world: &mut World, sample: i64| {
        world.produce(0, 100);
        (sample % 50 == 0 && sample <= ONSET).then(|| world.catch_up(0));
    };
    assert_one(misses, "max_gap = '10m'", ANYHOW, (Critical, NoMembers, 62));
    let hangs = |world: &mut World, sample: i64| {
        world.produce(0, 100);
        (sample == 0).then(|| world.commit(0, 0));
        (sample == ONSET).then(|| world.rebalance(&[0]));
    };
    assert_one(
        hangs,
        "max_gap = '26h'",
        WITH_THE_LOG,
        (Critical, NotMoving, 11),
    );
}

#[test]
fn a_member_that_never_commits_is_a_ticket() {
    let script = |world: &mut World, sample: i64| {
        (sample == ONSET).then(|| world.rebalance(&[0]));
        world.produce(0, if sample > ONSET { 100 } else { 0 });
    };
    assert_one(script, "", ANYHOW, (Warning, NoCommits, 62));
}

#[test]
fn a_hanging_transaction_pages_within_sixty_samples_and_is_named() {
    let script = |world: &mut World, sample: i64| {
        if sample == ONSET {
            world.topics[0].transaction = Some((world.topics[0].end(), world.now_ms));
        }
        traffic(world, sample);
        world.catch_up(0);
    };
    assert_one(script, "", ANYHOW, (Critical, HangingTransaction, 59));
    let story = play(script, "", OffsetsLog::Whole, 200);
    assert_eq!(story.statuses[200], Status::Stalled);
    assert!(story.explanations[200].contains(r#"producer 7, with the transactional id "writer""#));
}

fn two_topics(world: &mut World, sample: i64) {
    (sample == 0).then(|| world.rebalance(&[0, 1]));
    (0..2).for_each(|topic| world.produce(topic, 100));
    world.catch_up(0);
    (sample < ONSET).then(|| world.catch_up(1));
}

#[test]
fn one_stuck_partition_is_told_from_a_stuck_group() {
    assert_one(two_topics, "", ANYHOW, (Critical, StuckPartition, 11));
}

#[test]
fn a_topic_that_nobody_reads_is_a_ticket_unless_it_is_required_or_ignored() {
    let script = |world: &mut World, sample: i64| {
        two_topics(world, sample);
        (sample == ONSET).then(|| world.rebalance(&[0]));
    };
    assert_one(script, "", ANYHOW, (Warning, UnreadTopic, 11));
    assert_one(
        script,
        "require_topics = ['second']",
        ANYHOW,
        (Critical, UnreadTopic, 11),
    );
    assert_quiet(script, "ignore_topics = ['second']", ANYHOW);
    let never_read = |world: &mut World, sample: i64| {
        traffic(world, sample);
        world.catch_up(0);
        world.produce(1, usize::from(sample >= ONSET));
    };
    assert_one(
        never_read,
        "require_topics = ['second']",
        ANYHOW,
        (Critical, UnreadTopic, 12),
    );
}

#[test]
fn a_topic_that_was_left_for_good_has_one_verdict_through_a_restart_without_members() {
    let script = |world: &mut World, sample: i64| match sample {
        ..ONSET => two_topics(world, sample),
        ONSET => world.rebalance(&[0]),
        150 => world.rebalance(&[]),
        _ => {
            world.produce(1, 100);
            (sample < 150).then(|| two_topics(world, sample));
        }
    };
    assert_one(script, "", WITH_THE_LOG, (Warning, UnreadTopic, 12));
    for (_, _, story) in stories(script, "", WITH_THE_LOG) {
        assert!(story.statuses.iter().all(|&status| status == Status::Ok));
    }
}

#[test]
fn every_loss_is_caught_though_the_consumer_resets_between_samples() {
    let script = |world: &mut World, sample: i64| {
        traffic(world, sample);
        for half in 0..2 {
            world.now_ms += 2000;
            if sample % 30 == 29 && half == 1 {
                world.topics[0].start = world.topics[0].committed.unwrap() + 1000;
                world.topics[0].committed = Some(world.topics[0].start);
            }
            world.read(0, 20);
        }
    };
    for &log in ANYHOW {
        let statuses = play(script, "", log, 200).statuses;
        assert!(
            (29..SAMPLES as usize)
                .step_by(30)
                .all(|at| statuses[at] == Status::DataLost),
            "{log:?}"
        );
        assert!(
            (45..SAMPLES as usize)
                .step_by(30)
                .all(|at| statuses[at] != Status::DataLost)
        );
    }
}

#[test]
fn a_crawl_is_one_steady_ticket() {
    let script = |world: &mut World, sample: i64| {
        (sample == 0).then(|| world.rebalance(&[0]));
        world.produce(0, 8);
        match sample {
            ..ONSET => world.catch_up(0),
            _ if sample % 9 == 0 => world.read(0, 1),
            _ => {}
        }
    };
    assert_one(script, "", ANYHOW, (Warning, TooSlow, 70));
    let statuses = play(script, "", OffsetsLog::Whole, SAMPLES).statuses;
    assert!(
        statuses[ONSET as usize + 40..]
            .iter()
            .all(|&status| status == Status::FallingBehind)
    );
}

#[test]
fn a_rebalance_loop_is_one_page_that_says_so_even_before_its_first_commit() {
    for has_committed in [true, false] {
        let script = |world: &mut World, sample: i64| match sample % 4 {
            _ if sample < ONSET => drop(has_committed.then(|| healthy_until_onset(world, sample))),
            0 => {
                world.rebalance(&[0]);
                world.produce(0, 100);
            }
            3 => world.rebalance(&[]),
            _ => {}
        };
        assert_one(script, "", ANYHOW, (Critical, RebalanceLoop, 16));
    }
}

#[test]
fn a_reset_backwards_is_a_ticket_even_if_it_is_read_again_between_two_samples() {
    for (pace, logs) in [(1000, ANYHOW), (i64::MAX, WITH_THE_LOG)] {
        let script = |world: &mut World, sample: i64| {
            traffic(world, sample);
            (sample == ONSET).then(|| world.commit(0, 0));
            world.now_ms += 2000;
            world.read(0, pace);
        };
        for (_, _, Story { alerts, .. }) in stories(script, "", logs) {
            let is_right = matches!(alerts[..], [only] if (only.severity, only.cause, only.opened) == (Warning, Rewind, ONSET) && only.closed.is_some());
            assert!(is_right, "{alerts:?}");
        }
    }
}

#[test]
fn a_group_that_will_be_swept_is_abandoned() {
    let script = |world: &mut World, sample: i64| {
        world.is_swept = true;
        world.produce(0, 1);
        (sample == 0).then(|| world.commit(0, 0));
    };
    assert_quiet(script, "", ANYHOW);
    assert_eq!(
        play(script, "", OffsetsLog::Whole, SAMPLES).statuses[10],
        Status::Abandoned
    );
}

#[test]
fn records_stamped_in_the_future_have_the_time_lag_that_was_observed() {
    let script = |world: &mut World, sample: i64| {
        world.skew_ms = 24 * HOUR_MS;
        healthy_until_onset(world, sample);
    };
    assert_one(script, "", ANYHOW, (Critical, NotMoving, 11));
    let time_lags = play(script, "", OffsetsLog::Whole, 200).time_lags;
    assert_eq!(
        [105, 200, 215].map(|at| time_lags[at]),
        [Some(50), None, Some(150)]
    );
}

#[test]
fn a_bad_deploy_that_dead_letters_all_pages_and_one_dead_letter_is_a_ticket() {
    let dead_letters = |count: u32, records: usize| {
        move |world: &mut World, sample: i64| {
            (sample == 0).then(|| world.rebalance(&[0]));
            if sample == ONSET {
                let (first_offset, last_ms) = (world.topics[0].end(), world.now_ms);
                world.topics[0].progress.notes.dead_letters = Some(DeadLetterCount {
                    count,
                    first_offset,
                    last_ms,
                });
            }
            world.produce(0, if sample <= ONSET { 151 } else { records });
            world.catch_up(0);
        }
    };
    assert_one(dead_letters(151, 0), "", ANYHOW, (Critical, DeadLetters, 0));
    let story = play(dead_letters(151, 0), "", OffsetsLog::Whole, SAMPLES);
    assert!(story.explanations[101].contains("151 of its last 151 records"));
    for (count, severity) in [(151, Critical), (1, Warning)] {
        let alerts = play(dead_letters(count, 151), "", OffsetsLog::Whole, SAMPLES).alerts;
        assert!(
            alerts[0].severity == severity && alerts.iter().all(|alert| alert.closed.is_some()),
            "{alerts:?}"
        );
    }
}
