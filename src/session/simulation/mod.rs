//! Seeded schedules of a client, a group and a broker, judged by an obvious model.

mod client;
mod log;
mod model;
mod sources;
mod spell;
mod world;

use std::{collections::BTreeSet, time::Duration};

use world::{World, partitions};

use super::{Retry, Role, Rules};
use crate::{model::TopicPartition, session::Window};

const SEEDS: u64 = 1000;
const STEPS: usize = 250;

fn rules(dice: &mut fastrand::Rng) -> Rules {
    Rules {
        role: [
            Role::Member,
            Role::Member,
            Role::Outsider,
            Role::Broadcast,
            Role::Groupless,
        ][dice.usize(..5)],
        window: Window {
            max_records: dice.usize(1..20),
            max_bytes: dice.usize(100..4000),
            max_message_bytes: spell::MESSAGE_BYTES,
            ack_timeout: Duration::from_secs(86_400),
            max_ahead: dice.u64(1..30),
        },
        auto_ack: false,
        stop_at_end: false,
        limit: None,
        drain_timeout: Duration::from_secs(2),
        max_drain_timeout: Duration::from_secs(2),
        retry: [None, Some(None), Some(Some(dice.u32(1..4)))][dice.usize(..4).min(2)]
            .map(|max_attempts| Retry { max_attempts }),
        one_per_key: dice.bool(),
        start_paused: dice.u8(..8) == 0,
    }
}

/// Names the seed of a schedule that fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

/// Returns what happened in any schedule, so that a test can require that its faults fired.
fn for_each_seed(
    adjust: impl Fn(&mut Rules, &mut fastrand::Rng),
    play: impl Fn(&mut World),
) -> BTreeSet<&'static str> {
    let mut happened = BTreeSet::new();
    for seed in (0..SEEDS).map(Seed) {
        let mut dice = fastrand::Rng::with_seed(seed.0);
        let mut rules = rules(&mut dice);
        adjust(&mut rules, &mut dice);
        let mut world = World::new(rules, dice);
        play(&mut world);
        happened.extend(world.model.happened);
    }
    happened
}

fn stumble(world: &mut World) {
    (0..STEPS).for_each(|_| world.stumble());
}

fn stumble_and_recover(world: &mut World) {
    stumble(world);
    world.recover(|_, _| false);
    assert!(world.model.is_complete());
    world.close();
    assert_eq!(world.model.end, Some(Ok(())));
}

fn assert_fired(happened: &BTreeSet<&str>, faults: &[&str]) {
    for fault in faults {
        assert!(happened.contains(fault), "no schedule had {fault}");
    }
}

#[test]
fn once_faults_stop_every_record_is_settled_and_committed() {
    let faults = [
        "a fall behind the shared reader",
        "a return to the shared reader",
        "a drain",
        "a drain that ran out of time",
        "a loss",
        "a stale answer",
        "an invented answer",
        "a refused commit",
        "a commit whose answer was lost",
        "a retry",
        "a dead letter",
        "a record held for its key",
        "a seek",
        "DEAD_LETTER_FAILED",
        "MAX_AHEAD_REACHED",
        "RECORD_TOO_LARGE",
        "RECORDS_EXPIRED",
        "WINDOW_FULL_OF_NACKS",
    ];
    assert_fired(&for_each_seed(|_, _| {}, stumble_and_recover), &faults);
}

#[test]
fn sessions_that_break_hand_on_their_suspects_and_attempts() {
    let happened = for_each_seed(
        |rules, _| rules.role = Role::Member,
        |world| {
            world.is_fragile = true;
            stumble_and_recover(world);
        },
    );
    assert_fired(
        &happened,
        &["a trial", "a break that is charged to a record"],
    );
}

#[test]
fn records_that_kill_their_workers_are_the_only_dead_letters() {
    let is_poison =
        |partition: &TopicPartition, offset| (offset + i64::from(partition.index)) % 11 == 5;
    let happened = for_each_seed(
        |rules, dice| {
            let max_attempts = Some(dice.u32(1..4));
            (rules.role, rules.retry) = (Role::Member, Some(Retry { max_attempts }));
        },
        |world| {
            world.is_fragile = true;
            (0..3)
                .flat_map(|_| partitions())
                .for_each(|it| world.produce(&it));
            world.recover(is_poison);
            for (partition, log) in &world.model.logs {
                let is_bad = |it: &&crate::model::Record| {
                    is_poison(partition, it.position.offset) || it.size() > spell::MESSAGE_BYTES
                };
                let bad = log
                    .records
                    .iter()
                    .filter(is_bad)
                    .map(|it| it.position.offset);
                assert_eq!(log.dead_letters, bad.collect());
            }
        },
    );
    assert_fired(&happened, &["a trial", "a dead letter"]);
}

#[test]
fn a_close_in_the_midst_of_faults_ends_and_is_ok_only_if_all_acks_are_stored() {
    let happened = for_each_seed(
        |_, _| {},
        |world| {
            stumble(world);
            world.close_among_faults();
        },
    );
    assert_fired(&happened, &["a clean end", "a failed end"]);
}

#[test]
fn a_limit_is_met_exactly() {
    let happened = for_each_seed(
        |rules, dice| rules.limit = Some(dice.u64(1..20)),
        |world| {
            stumble(world);
            world.recover(|_, _| false);
            let reached = Some(world.model.last_id) == world.model.rules.limit;
            assert_eq!(world.model.end.is_some(), reached);
        },
    );
    assert_fired(&happened, &["a clean end"]);
}
