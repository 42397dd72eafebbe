//! Seeded schedules of a group whose acks have outputs, judged against guarantee 9.

/// The product's encoder, which is private to its own module.
#[allow(clippy::duplicate_mod)]
#[path = "../../group/commit_metadata.rs"]
mod commit_metadata;
mod member;
mod world;

use std::collections::BTreeSet;

use world::{METADATA_BYTES, World};

// The encoder imports its `Offsets` from a module of this name.
use super::consumer_group as commit_order;
use super::{
    Seed, assert_fired,
    cluster::Cluster,
    config,
    history::{History, Verdict},
};
use crate::session::{DeliveryConfig, Order};

const SEEDS: u64 = 150;
const STEPS: usize = 2000;

/// What the schedules must contain, with and without transactions.
const FAULTS: [&str; 22] = [
    "a nack",
    "a release",
    "a late ack",
    "a record from the retry topic",
    "a record lost during its write",
    "a write that is not stored",
    "an error after a stored write",
    "an output that is too large",
    "a write to a deleted topic",
    "a commit whose answer was lost",
    "a commit of an expelled member",
    "a commit of an old generation",
    "a commit for a deleted topic",
    "a commit that is too large",
    "a truncated log",
    "a kill",
    "a clean end",
    "CIRCUIT_OPENED",
    "CIRCUIT_CLOSED",
    "COMMIT_FAILED",
    "DEAD_LETTER_FAILED",
    "RETRY_TOPIC_FAILED",
];

fn judge(history: &History, config: DeliveryConfig) -> Verdict {
    history.records_are_settled_only_after_their_writes()?;
    history.ignored_acks_write_nothing()?;
    history.outputs_keep_the_order_of_their_acks()?;
    if config.is_transactional {
        history.writes_and_acks_take_effect_together()?;
        history.jobs_take_effect_once()?;
    }
    if config.is_transactional && config.order != Order::None {
        history.keys_keep_their_order()?;
    }
    Ok(())
}

/// Returns what happened in any schedule.
fn for_each_seed(is_transactional: bool) -> BTreeSet<&'static str> {
    let mut happened = BTreeSet::new();
    for seed in (0..SEEDS).map(Seed) {
        let mut cluster = Cluster::new(seed.0);
        let config = DeliveryConfig {
            is_transactional,
            start_paused: false,
            order: [Order::None, Order::Key, Order::Partition][cluster.rng.usize(..3)],
            has_circuit_breaker: cluster.rng.bool(),
            ..config(&mut cluster.rng)
        };
        let mut max_metadata_bytes = METADATA_BYTES;
        match cluster.rng.u8(..6) {
            0 => cluster.has_leader_epochs = false,
            1 => max_metadata_bytes = cluster.rng.usize(60..120),
            _ => {}
        }
        let mut world = World::new(cluster, config, max_metadata_bytes);
        (0..STEPS).for_each(|_| world.random_event());
        world.recover();
        let cluster = &mut *world.cluster.borrow_mut();
        assert_eq!(judge(&cluster.history, config), Ok(()));
        assert_eq!(cluster.history.nothing_is_lost(&BTreeSet::new()), Ok(()));
        happened.append(&mut cluster.happened);
    }
    assert_fired(&happened, &FAULTS);
    happened
}

#[test]
fn a_record_is_settled_only_once_its_outputs_are_stored() {
    assert_fired(&for_each_seed(false), &["a full producer", "OUTPUT_FAILED"]);
}

#[test]
fn in_a_transaction_an_ack_and_its_outputs_take_effect_together_and_once() {
    let faults = [
        "a throttle",
        "an abort",
        "an abort that fails",
        "a refused EndTxn",
        "an EndTxn that is held",
        "an error after a stored EndTxn",
        "a transaction that timed out",
        "a wait for an open transaction",
        "TRANSACTION_ABORTED",
        "PROGRESS_MAP_FULL",
    ];
    assert_fired(&for_each_seed(true), &faults);
}
