//! Handlers that fail, on a clock that makes a long outage quick. [`World`] checks the order of
//! every effect, and the tests check what each kind of failure costs.

mod worker;
mod world;

use std::time::Duration;

use itertools::iproduct;
use worker::Pool;
use world::{Traffic, World};

use super::Seed;
use crate::{
    model::limits::MIB,
    session::{DeliveryConfig, Order, Window},
};

const MINUTE: Duration = Duration::from_secs(60);
/// The default backoff before a fifth attempt, with a little time for the attempts themselves.
const FIVE_ATTEMPTS: Duration = Duration::from_millis(1600);

type Client = (Order, Pool);

const fn client(order: Order, concurrency: usize, batch_size: Option<usize>) -> Client {
    let pool = Pool {
        concurrency,
        batch_size,
        names_culprit: false,
    };
    (order, pool)
}

const ONE_HANDLER: Client = client(Order::Partition, 1, None);
const KEYED_POOL: Client = client(Order::Key, 8, None);
const UNORDERED_POOL: Client = client(Order::None, 8, None);
const BATCHES: Client = client(Order::Partition, 1, Some(100));
const ALL: [Client; 8] = [
    ONE_HANDLER,
    KEYED_POOL,
    UNORDERED_POOL,
    BATCHES,
    client(Order::Partition, 3, None),
    client(Order::Partition, 3, Some(20)),
    client(Order::Key, 2, Some(100)),
    client(Order::None, 2, Some(100)),
];

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn backlog(jobs: usize, keys: usize, partitions: usize) -> Traffic {
    Traffic {
        jobs,
        interval: Duration::ZERO,
        keys,
        partitions,
    }
}

fn ten_a_second(jobs: usize, keys: usize, partitions: usize) -> Traffic {
    Traffic {
        interval: Duration::from_millis(100),
        ..backlog(jobs, keys, partitions)
    }
}

/// With the settings of the libraries.
fn world((order, pool): Client, max_attempts: Option<u32>, traffic: Traffic) -> World {
    let config = DeliveryConfig {
        window: Window {
            max_records: 8192,
            min_records: Some(2 * pool.concurrency * pool.batch_size.unwrap_or(1)),
            max_bytes: 16 * MIB,
            max_message_bytes: MIB,
            ack_timeout: 5 * MINUTE,
            has_own_ack_timeout: false,
            max_ahead: 100_000,
            concurrency: pool.concurrency,
        },
        order,
        max_attempts,
        has_retry_policy: true,
        has_circuit_breaker: true,
        start_paused: false,
        ..super::config(&mut fastrand::Rng::with_seed(0))
    };
    World::new(config, pool, traffic)
}

/// Returns how long after `end` a job that `is_awaited` first took effect.
fn recovery_time(world: &World, end: Duration, is_awaited: impl Fn(usize) -> bool) -> Duration {
    let times = world.handled.iter().filter(|(job, _)| is_awaited(**job));
    times
        .filter_map(|(_, at)| at.checked_sub(end))
        .min()
        .unwrap()
}

#[test]
fn order_holds_through_failures_bad_records_and_restarts() {
    let mut repeats = 0;
    for seed in (0..160).map(Seed) {
        let rng = &mut fastrand::Rng::with_seed(seed.0);
        let mut client = ALL[seed.0 as usize % ALL.len()];
        client.1.names_culprit = rng.bool();
        let traffic = Traffic {
            interval: Duration::from_millis(rng.u64(..2) * 10),
            ..backlog(600, rng.usize(1..50), rng.usize(1..5))
        };
        let (kills, percent) = (rng.bool(), rng.u8(1..4));
        let mut world = world(client, Some(8), traffic);
        let is_bad = |job| job % 211 == 100;
        for _ in 0..rng.u8(..8) {
            let end = world.elapsed + Duration::from_millis(rng.u64(5..4000));
            world.run(end, |_, job| is_bad(job) || rng.u8(..100) < percent);
            if kills && rng.bool() {
                world.kill();
            } else {
                world.restart();
            }
        }
        world.run(10 * MINUTE, |_, job| is_bad(job) || rng.u8(..100) < percent);
        assert!(world.is_done());
        assert_eq!(
            Vec::from_iter(world.dead_letters.into_keys()),
            [100, 311, 522]
        );
        assert!(kills || world.repeats == 0);
        repeats += world.repeats;
    }
    assert!(repeats > 0);
}

#[test]
fn an_outage_of_two_minutes_costs_no_dead_letter() {
    // With 50 keys, the second handler ignores whole keys. The third ignores runs of records.
    let ignored: [fn(usize) -> bool; 3] = [|_| false, |job| job % 10 == 0, |job| job % 100 >= 90];
    let traffics = [backlog, ten_a_second];
    for (client, is_ignored, traffic, keys, partitions) in iproduct!(
        [KEYED_POOL, UNORDERED_POOL],
        ignored,
        traffics,
        [23, 50, 1200],
        [1, 6]
    ) {
        let mut world = world(client, Some(5), traffic(1200, keys, partitions));
        world.run(3 * MINUTE, |at, job| at < 2 * MINUTE && !is_ignored(job));
        let case = (client.0, is_ignored(0), is_ignored(99), keys, partitions);
        assert_eq!(world.handled.len(), 1200, "{case:?}");
        let last = *world.handled.values().max().unwrap();
        assert!(last < 2 * MINUTE + seconds(5), "{case:?}: {last:?}");
    }
}

#[test]
fn an_outage_on_several_partitions_in_order_costs_no_dead_letter_across_restarts() {
    for (client, partitions) in iproduct!([ONE_HANDLER, BATCHES], [3, 4, 12]) {
        let mut world = world(client, Some(5), backlog(1200, 1200, partitions));
        for step in 1..4 {
            world.run(seconds(30 * step), |_, _| true);
            assert!(world.is_marked_as_outage());
            if step == 1 {
                world.kill();
            } else {
                world.restart();
            }
        }
        world.run(3 * MINUTE, |at, _| at < 2 * MINUTE);
        assert_eq!(world.handled.len(), 1200);
        assert!(recovery_time(&world, 2 * MINUTE, |_| true) < seconds(3));
        assert!(!world.is_marked_as_outage() || world.elapsed < 2 * MINUTE + seconds(4));
    }
}

#[test]
fn an_outage_of_ten_minutes_costs_one_partition_in_order_a_record_a_minute() {
    for (client, ignores) in iproduct!([ONE_HANDLER, BATCHES], [false, true]) {
        let is_ignored = |job| ignores && job % 10 == 0;
        let mut world = world(client, Some(5), ten_a_second(6100, 50, 1));
        world.run(11 * MINUTE, |at, job| at < 10 * MINUTE && !is_ignored(job));
        assert!(world.is_done());
        let lost = world.dead_letters.len();
        assert!((10..=15).contains(&lost), "{lost}");
        assert!(recovery_time(&world, 10 * MINUTE, |job| !is_ignored(job)) < seconds(3));
    }
}

#[test]
fn without_a_dead_letter_topic_an_outage_costs_few_calls_and_ends_at_once() {
    for (client, partitions) in iproduct!(ALL, [1, 2, 6]) {
        let mut world = world(client, None, ten_a_second(1200, 50, partitions));
        world.run(seconds(10), |_, _| true);
        let calls = world.calls;
        world.run(2 * MINUTE, |_, _| true);
        assert!(world.calls - calls <= 2 * 55, "{}", world.calls - calls);
        world.run(3 * MINUTE, |_, _| false);
        assert!(world.is_done());
        assert!(recovery_time(&world, 2 * MINUTE, |_| true) < seconds(3));
    }
}

#[test]
fn a_lone_bad_record_is_the_only_dead_letter_and_waits_only_for_its_backoff() {
    for (mut client, names_culprit, bad, jobs) in
        iproduct!(ALL, [false, true], [0, 57], [100, 1000])
    {
        client.1.names_culprit = names_culprit;
        let mut world = world(client, Some(5), backlog(jobs, jobs, 1));
        world.run(MINUTE, |_, job| job == bad);
        assert!(world.is_done());
        assert_eq!((world.dead_letters.len(), world.openings), (1, 0));
        assert!(world.dead_letters[&bad] < FIVE_ATTEMPTS + Duration::from_millis(100));
    }
}

#[test]
fn one_bad_record_in_a_hundred_never_opens_the_circuit() {
    for (client, seed) in iproduct!(ALL, 0..3) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let is_bad = Vec::from_iter((0..3000).map(|_| rng.u8(..100) == 0));
        let mut world = world(client, Some(5), backlog(3000, 3000, 4));
        world.run(5 * MINUTE, |_, job| is_bad[job]);
        assert!(world.is_done() && world.openings == 0);
        let bad = (0..3000).filter(|&job| is_bad[job]);
        assert!(bad.eq(world.dead_letters.into_keys()));
    }
}

#[test]
fn a_run_of_bad_records_holds_healthy_ones_up_briefly_and_is_then_dead_lettered() {
    let cases = [
        (backlog as fn(_, _, _) -> _, 200, 10),
        (backlog, 200, 2000),
        (backlog, 2000, 2000),
        (ten_a_second, 200, 100),
    ];
    for (client, (traffic, bad, healthy), partitions) in
        iproduct!([KEYED_POOL, UNORDERED_POOL], cases, [1, 3])
    {
        let traffic = traffic(100 + bad + healthy, usize::MAX, partitions);
        let mut world = world(client, Some(5), traffic);
        let is_bad = |job| (100..100 + bad).contains(&job);
        world.run(MINUTE, |_, job| is_bad(job));
        let case = (bad, healthy, partitions, world.dead_letters.len());
        assert!(world.is_done() && world.openings > 0, "{case:?}");
        assert!((100..100 + bad).eq(world.dead_letters.into_keys()));
    }
}

#[test]
fn a_run_of_bad_records_in_order_does_not_block_for_ever() {
    for partitions in [1, 4] {
        let mut world = world(ONE_HANDLER, Some(5), backlog(1000, 1000, partitions));
        world.run(20 * MINUTE, |_, job| (100..112).contains(&job));
        assert!(world.is_done() && world.openings > 0);
        assert!((100..112).eq(world.dead_letters.into_keys()));
    }
}

#[test]
fn one_bad_record_in_every_partition_or_key_holds_them_up_only_until_the_first_is_dead_lettered() {
    for client in [ONE_HANDLER, KEYED_POOL] {
        let mut world = world(client, Some(5), backlog(120, 6, 6));
        world.run(5 * MINUTE + seconds(10), |_, job| job < 6);
        assert!(world.is_done() && world.openings == 1);
        assert!((0..6).eq(world.dead_letters.into_keys()));
    }
}

#[test]
fn a_bad_record_shortly_before_an_outage_does_not_weaken_the_breaker() {
    let mut world = world(ONE_HANDLER, Some(5), ten_a_second(600, 3, 3));
    let outage = seconds(15)..seconds(45);
    world.run(2 * MINUTE, |at, job| job == 10 || outage.contains(&at));
    assert!(world.is_done());
    assert_eq!(Vec::from_iter(world.dead_letters.into_keys()), [10]);
}

#[test]
fn several_handlers_in_partition_order_are_as_busy_as_without_order() {
    let [ordered, unordered] = [Order::Partition, Order::None].map(|order| {
        let mut world = world(client(order, 4, None), None, backlog(40_000, 8, 8));
        world.run(MINUTE, |_, _| false);
        assert!(world.is_done());
        world.elapsed
    });
    assert!(ordered < unordered.mul_f64(1.1), "{ordered:?}");
}

#[test]
fn batches_in_key_order_do_not_wait_for_records_that_cannot_come() {
    let mut world = world(client(Order::Key, 1, Some(100)), None, backlog(2000, 20, 1));
    world.run(seconds(2), |_, _| false);
    assert!(world.is_done());
}
