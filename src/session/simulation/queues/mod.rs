//! Seeded schedules of a queue, judged against guarantee 10.
//!
//! Kafka drops a record whose last lock ends without an ack. Such a drop passes only if a fault that
//! the docs name has struck that very lock. Faults elsewhere, and clean closes, excuse nothing.

mod brokers;
mod share_group;
mod worker;
mod world;

use std::collections::BTreeSet;

use share_group::ShareGroup;
use world::{NATIVE_WORKER, World};

use super::{
    Seed, assert_fired,
    cluster::{Cluster, DEAD_LETTERS, INPUTS, partitions_of},
    config,
    history::{History, Job, Verdict},
};
use crate::{
    kafka::ShareConfig,
    model::Isolation,
    session::{DeliveryConfig, Order, Scope, UNLIMITED_ATTEMPTS},
};

const SEEDS: u64 = 100;
const STEPS: usize = 2500;

const FAULTS: &[&str] = &[
    "a nack",
    "a release",
    "a late ack",
    "a clean end",
    "a renewal",
    "a lock that expired",
    "locks that expired during a fetch",
    "the limit on locks",
    "a last delivery during a close",
    "a partition without a leader",
    "a fetch that never arrived",
    "a fetch whose answer was lost",
    "a throttled fetch",
    "an uncut batch",
    "a locked record that is not sent",
    "a corrupt batch",
    "acks that never arrived",
    "acks whose answer was lost",
    "an error after stored acks",
    "good acks refused with a bad one",
    "an ack to a former leader",
    "an ack for a deleted topic",
    "a write that is not stored",
    "an error after a stored write",
    "an output that is too large",
    "a record lost during its write",
    "a Commit that confirmed an ack",
    "a Commit that failed",
    "CIRCUIT_OPENED",
    "CIRCUIT_CLOSED",
    "DEAD_LETTER_FAILED",
    "LOCK_LOST",
    "QUEUE_HELD_UP",
    "RECORDS_EXPIRED",
    brokers::CUT_OFF,
    brokers::THROTTLED,
    world::KILLED,
    brokers::FROZEN,
    world::BY_NATIVE_WORKER,
    world::NO_DEAD_LETTER_TOPIC,
];

fn judge(history: &History, excused: &BTreeSet<Job>) -> Verdict {
    history.records_are_settled_only_after_their_writes()?;
    history.ignored_acks_write_nothing()?;
    history.outputs_keep_the_order_of_their_acks()?;
    history.nothing_is_lost(excused)
}

fn queue_config(rng: &mut fastrand::Rng) -> DeliveryConfig {
    DeliveryConfig {
        has_retry_policy: true,
        max_attempts: rng.choice([2, 7, UNLIMITED_ATTEMPTS]),
        order: Order::None,
        has_circuit_breaker: rng.bool(),
        ..config(rng)
    }
}

fn share_group(delivery_limit: u32, max_locks: i64) -> ShareGroup {
    ShareGroup::new(ShareConfig {
        offset_reset: ShareConfig::EARLIEST.into(),
        isolation: Isolation::ReadCommitted,
        renews_locks: true,
        delivery_limit,
        max_locks,
        own_keys: BTreeSet::new(),
    })
}

#[test]
fn every_record_is_acked_or_is_a_dead_letter() {
    let mut happened = BTreeSet::new();
    for seed in (0..SEEDS).map(Seed) {
        let mut cluster = Cluster::new(seed.0);
        let rng = &mut cluster.rng;
        let (group, config) = (
            share_group(rng.u32(2..=5), rng.i64(5..40)),
            queue_config(rng),
        );
        let mut world = World::new(cluster, group, config);
        (0..STEPS).for_each(|_| world.random_event());
        world.recover();
        let cluster = &mut *world.cluster.borrow_mut();
        assert_eq!(
            judge(&cluster.history, &world.group.borrow().excused),
            Ok(())
        );
        happened.append(&mut cluster.happened);
    }
    assert_fired(&happened, FAULTS);
}

/// A queue without faults that has about 100 jobs, and workers whose window holds them all.
fn quiet_world(delivery_limit: u32) -> World {
    let mut cluster = Cluster::new(0);
    cluster.is_faulty = false;
    (0..40).for_each(|_| cluster.add_jobs());
    let mut config = queue_config(&mut cluster.rng);
    (config.window.max_records, config.window.max_bytes) = (1000, 1 << 20);
    config.start_paused = false;
    World::new(cluster, share_group(delivery_limit, 1000), config)
}

/// A drain has only a few seconds, which is too little to write each of them alone.
#[test]
fn a_close_stores_many_last_deliveries_whose_dead_letters_have_failed_before() {
    let mut world = quiet_world(2);
    world.with_kafka(|cluster, group| {
        cluster.delete_topic(DEAD_LETTERS);
        for partition in partitions_of(&INPUTS) {
            let id = cluster.current(&partition).unwrap().id().unwrap();
            group.acquire(cluster, (NATIVE_WORKER, None), id, usize::MAX);
        }
        group.release(cluster, |_| true);
    });
    world.workers[0].heartbeat();
    (0..20).for_each(|_| world.tick());
    let session = &mut world.workers[0].driver.session;
    world.cluster.borrow_mut().create_missing_topics();
    session.close(world.cluster.borrow().now(), Ok(()));
    (0..100).for_each(|_| world.tick());
    let cluster = world.cluster.borrow();
    assert_eq!(judge(&cluster.history, &BTreeSet::new()), Ok(()));
    assert_fired(&cluster.happened, &["DEAD_LETTER_FAILED", "a clean end"]);
}

/// Each tick asserts that no lock runs out unless a fault has struck it.
#[test]
fn one_lost_lock_does_not_hold_up_the_renewal_of_the_others() {
    let mut world = quiet_world(5);
    world.workers[0].heartbeat();
    (0..20).for_each(|_| world.tick());
    // A paused session does not take the lost record again.
    let session = &mut world.workers[0].driver.session;
    session.set_paused(&Scope::All, true).unwrap();
    (0..5).for_each(|_| world.tick());
    world.with_kafka(|cluster, group| {
        let (_, lock) = group.locks().next().unwrap();
        lock.member = NATIVE_WORKER;
        group.release(cluster, |lock| lock.member == NATIVE_WORKER);
    });
    (0..300).for_each(|_| world.tick());
    assert_fired(
        &world.cluster.borrow().happened,
        &["good acks refused with a bad one", "a renewal"],
    );
}
