//! Seeded schedules of a client, a group and a broker, judged by an obvious model.
//!
//! The tests in this file follow one session's commands, commits and rebalances. [`deploys`] restarts
//! a worker that has a retry topic. [`outputs`] and [`queues`] run two workers against one [`cluster`],
//! and then judge its [`history`]. [`failing`] has handlers that fail, and long outages.
//! [`takeover`] moves one worker from session to session.

mod assignment;
mod client;
mod cluster;
mod consumer_group;
mod coordinator;
mod deploys;
mod driver;
mod failing;
mod fetchers;
mod handler;
mod history;
mod log;
mod membership;
mod model;
mod operator;
mod outputs;
mod queues;
mod takeover;
mod world;
mod writer;

use std::{collections::BTreeSet, time::Duration};

use log::{PARTITIONS, partitions};
use world::World;

use super::{DeliveryConfig, Order, SessionKind, Window, group::GroupAction};
use crate::model::{Assignor, OFFSETS_TOPIC, TopicId, TopicPartition};

const SEEDS: u64 = 1000;
const STEPS: usize = 250;

fn member() -> SessionKind {
    SessionKind::Member("group".into(), None)
}

fn config(rng: &mut fastrand::Rng) -> DeliveryConfig {
    let retry = [None, Some(None), Some(Some(rng.u32(1..4)))][rng.usize(..4).min(2)];
    DeliveryConfig {
        window: Window {
            max_records: rng.usize(1..20),
            min_records: rng.bool().then_some(1),
            max_bytes: rng.usize(100..4000),
            max_message_bytes: assignment::MESSAGE_BYTES,
            ack_timeout: Duration::from_secs(86_400),
            has_own_ack_timeout: rng.bool(),
            max_ahead: rng.u64(1..30),
            concurrency: 2,
        },
        auto_ack: false,
        stop_at_end: false,
        has_end: false,
        is_transactional: false,
        reports_progress: false,
        reports_positions: false,
        confirms_rebalances: false,
        limit: None,
        drain_timeout: Duration::from_secs(2),
        max_drain_timeout: Duration::from_secs(2),
        has_retry_policy: retry.is_some(),
        max_attempts: retry.flatten(),
        order: [Order::None, Order::Key][rng.usize(..2)],
        has_circuit_breaker: false,
        start_paused: rng.u8(..8) == 0,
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
    adjust: impl Fn(&mut SessionKind, &mut DeliveryConfig, &mut fastrand::Rng),
    play: impl Fn(&mut World),
) -> BTreeSet<&'static str> {
    let mut happened = BTreeSet::new();
    for seed in (0..SEEDS).map(Seed) {
        let mut rng = fastrand::Rng::with_seed(seed.0);
        let mut config = config(&mut rng);
        // For the jitter of delays.
        fastrand::seed(seed.0);
        let kinds = [
            member(),
            member(),
            SessionKind::ManualAssignment("group".into()),
            SessionKind::Broadcast("group".into()),
            SessionKind::Groupless,
        ];
        let mut kind = kinds[rng.usize(..kinds.len())].clone();
        adjust(&mut kind, &mut config, &mut rng);
        let mut world = World::new(kind, config, rng);
        play(&mut world);
        happened.extend(world.model.happened);
    }
    happened
}

fn random_events(world: &mut World) {
    (0..STEPS).for_each(|_| world.random_event());
}

fn fail_and_recover(world: &mut World) {
    random_events(world);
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
        "a refused skip",
        "a skip before sending",
        "a skip in the queue",
        "a skip in flight",
        "a skip in backoff",
        "a skip of a dead letter",
        "an inherited pause",
        "PAUSED_BY_OPERATOR",
        "RESUMED_BY_OPERATOR",
        "an inherited ack",
        "an inherited due time",
        "DEAD_LETTER_FAILED",
        "MAX_AHEAD_REACHED",
        "RECORD_TOO_LARGE",
        "RECORDS_EXPIRED",
        "WINDOW_FULL_OF_NACKS",
    ];
    assert_fired(&for_each_seed(|_, _, _| {}, fail_and_recover), &faults);
}

#[test]
fn a_disconnect_commits_what_was_in_flight_and_the_attempts() {
    let happened = for_each_seed(
        |kind, _, _| *kind = member(),
        |world| {
            world.disconnects = true;
            fail_and_recover(world);
        },
    );
    assert_fired(
        &happened,
        &[
            "an isolated redelivery",
            "a disconnect that counts as an attempt",
        ],
    );
}

#[test]
fn records_that_kill_their_workers_are_the_only_dead_letters() {
    let is_poison =
        |partition: &TopicPartition, offset| (offset + i64::from(partition.index)) % 11 == 5;
    let happened = for_each_seed(
        |kind, config, rng| {
            *kind = member();
            config.has_retry_policy = true;
            config.max_attempts = Some(rng.u32(1..4));
        },
        |world| {
            world.disconnects = true;
            (0..3)
                .flat_map(|_| partitions())
                .for_each(|partition| world.produce(&partition));
            world.recover(is_poison);
            for (partition, log) in &world.model.logs {
                let is_bad = |record: &&crate::model::Record| {
                    is_poison(partition, record.position.offset)
                        || record.size() > assignment::MESSAGE_BYTES
                };
                let bad = log
                    .records
                    .iter()
                    .filter(is_bad)
                    .map(|record| record.position.offset);
                assert_eq!(log.dead_letters, bad.collect());
            }
        },
    );
    assert_fired(&happened, &["an isolated redelivery", "a dead letter"]);
}

#[test]
fn a_close_in_the_midst_of_faults_ends_and_is_ok_only_if_all_acks_are_stored() {
    let happened = for_each_seed(
        |_, _, _| {},
        |world| {
            random_events(world);
            world.close_among_faults();
        },
    );
    assert_fired(&happened, &["a clean end", "a failed end"]);
}

#[test]
fn a_limit_is_met_exactly() {
    let happened = for_each_seed(
        |_, config, rng| config.limit = Some(rng.u64(1..20)),
        |world| {
            random_events(world);
            world.recover(|_, _| false);
            let reached = Some(world.model.last_id) == world.model.config.limit;
            assert_eq!(world.model.end.is_some(), reached);
        },
    );
    assert_fired(&happened, &["a clean end"]);
}

#[test]
fn auto_acks_commit_only_what_the_stream_has_taken() {
    let happened = for_each_seed(
        |_, config, _| {
            config.auto_ack = true;
            config.order = Order::None;
            config.has_retry_policy = false;
            config.max_attempts = None;
        },
        fail_and_recover,
    );
    assert_fired(&happened, &["an auto ack", "a drain", "a loss"]);
}

#[test]
fn stop_at_end_ends_the_session_once_every_record_has_been_sent() {
    let happened = for_each_seed(
        |_, config, _| config.stop_at_end = true,
        |world| {
            partitions().for_each(|partition| world.produce(&partition));
            if world.model.kind.joins() {
                world.join(Assignor::CooperativeSticky);
            }
            world.own_everything();
            random_events(world);
            (0..STEPS).for_each(|_| world.healthy_round(|_, _| false));
            assert!(world.model.end.is_some());
        },
    );
    assert_fired(&happened, &["CaughtUp", "a clean end"]);
}

#[test]
fn an_ack_timeout_ends_the_session_on_time_and_loses_nothing() {
    let happened = for_each_seed(
        |kind, config, rng| {
            *kind = member();
            // It never falls on the same instant as the end of a drain.
            config.window.ack_timeout = Duration::from_micros(rng.u64(1000..4000) * 1000 + 1);
        },
        |world| {
            world.disconnects = true;
            fail_and_recover(world);
        },
    );
    assert_fired(&happened, &["an ack timeout", "an extension"]);
}

#[test]
fn a_member_drains_before_it_releases_and_recovers_from_any_rebalance() {
    let happened = for_each_seed(
        |kind, _, _| *kind = member(),
        |world| {
            let assignors = [
                Assignor::CooperativeSticky,
                Assignor::Range,
                Assignor::Broker,
            ];
            let assignor = assignors[world.rng.usize(..assignors.len())];
            world.join(assignor);
            fail_and_recover(world);
        },
    );
    let faults = [
        "a completed revocation",
        "a fenced member",
        "a drain",
        "a loss",
    ];
    assert_fired(&happened, &faults);
}

/// A member whose coordinator gives it only the first partition, and the others to nobody.
fn member_with_unassigned_partitions(assignor: Assignor) -> World {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut world = World::new(member(), config(&mut rng), rng);
    world.join(assignor);
    world.step(0);
    world.set_partition_count(PARTITIONS + 1);
    for _ in 0..100 {
        let group = world.group.as_mut().unwrap();
        group.leaves_rest_unassigned = true;
        if group.assigned.is_empty() {
            group.rebalance(partitions().take(1).collect());
        }
        world.deliver_group_event();
        world.answer_describe();
        world.now += Duration::from_millis(500);
        world.step(0);
    }
    world
}

fn subscribe(topics: &[&str], has_grown: bool) -> GroupAction {
    let topics = topics.iter().map(|&topic| topic.into()).collect();
    GroupAction::Subscribe { topics, has_grown }
}

#[test]
fn a_classic_member_prompts_a_leader_that_misses_new_partitions_and_then_says_so() {
    let (join, rejoin) = (
        || subscribe(&["topic"], false),
        || subscribe(&["topic"], true),
    );
    let world = member_with_unassigned_partitions(Assignor::Range);
    assert_eq!(
        world.group.unwrap().actions,
        [
            join(),
            rejoin(),
            rejoin(),
            subscribe(&["topic", OFFSETS_TOPIC], false),
            join()
        ]
    );
    assert_fired(&world.model.happened, &["PARTITIONS_UNASSIGNED"]);

    let world = member_with_unassigned_partitions(Assignor::Broker);
    assert_eq!(world.group.unwrap().actions, [join(), rejoin()]);
}

#[test]
fn a_member_leaves_while_no_topic_matches_and_joins_again_when_one_does() {
    let mut world = member_with_unassigned_partitions(Assignor::Broker);
    world.group.as_mut().unwrap().actions.clear();
    for partition_count in [0, 1] {
        world.set_partition_count(partition_count);
        world.step(0);
    }
    let actions = [GroupAction::ReplaceMember, subscribe(&["topic"], false)];
    assert_eq!(world.group.unwrap().actions, actions);
}

#[test]
fn under_the_brokers_assignor_a_recreated_topic_is_read_only_once_the_coordinator_assigns_it() {
    for coordinator_is_first in [true, false] {
        let mut world = member_with_unassigned_partitions(Assignor::Broker);
        let first = partitions().next().unwrap();
        let is_wanted = |world: &World| world.session.is_resolving(&first.with_id(TopicId::new(2)));
        for is_coordinators_turn in [coordinator_is_first, !coordinator_is_first] {
            assert!(!is_wanted(&world));
            if is_coordinators_turn {
                let group = world.group.as_mut().unwrap();
                group.topic_id = TopicId::new(2).unwrap();
                group.assigned.clear();
                group.rebalance([first.clone()].into());
                world.deliver_group_event();
            } else {
                world.set_topic(2, 1);
            }
        }
        assert!(is_wanted(&world));
    }
}
