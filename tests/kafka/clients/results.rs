//! Nothing that a handler is given, returns or throws ends its worker, except a mistake in the program.

use itertools::Itertools;
use serde_json::json;

use super::rig::Rig;
use crate::support::*;

const MIB: usize = 1 << 20;

pub async fn odd_failures_and_large_records_do_not_end_a_worker(language: Language) {
    let rig = Rig::new(language).await;
    let hundred = rig.topic(1, 100).await;
    let (.., whole, split) = tokio::join!(
        odd_failures_are_failures(&rig),
        a_large_record_reaches_the_handler(&rig),
        an_output_that_kafka_refuses_is_a_failure(&rig),
        the_bytes_of_an_output_can_be_reused(&rig),
        largest_batch_with_outputs_of(&rig, &hundred, 100_000),
        largest_batch_with_outputs_of(&rig, &hundred, 340_000),
    );
    // One command holds 32 MiB.
    assert!(whole == 100 && split < 100, "{whole} and {split}");
}

async fn odd_failures_are_failures(rig: &Rig) {
    const COUNT: usize = 16 * 17;
    // The drivers choose a way by the order modulo 16 at most. Neighbours would look like an outage.
    let (odd, healthy): (Vec<_>, Vec<_>) = (0..COUNT).partition(|order| order % 17 == 0);
    let topic = rig.topic(1, COUNT).await;
    let throwing = format!("throw_oddly={}", odd.iter().join(","));
    let retried = async {
        let mut worker = rig.worker(&topic, &throwing).await;
        worker.settles(COUNT).await;
        assert_eq!(worker.orders(), Vec::from_iter(0..COUNT));
        let retries = (0..COUNT).map(|order| usize::from(odd.contains(&order)));
        assert_eq!(worker.column(4), Vec::from_iter(retries));
        assert!(worker.process.stderr().len() < MIB);
    };
    // In Python, this handler is a plain function.
    let dead_lettered = async {
        let arguments = format!("{throwing} threads");
        let mut worker = rig.limited(&topic, 1, &arguments).await;
        worker.settles(COUNT).await;
        assert_eq!(worker.orders(), healthy);
        let dead = Vec::from_iter(odd.iter().map(|&order| (order, 1)));
        assert_eq!(worker.dead_orders().await, dead);
        for letter in worker.dead_letters().await {
            let reason = origin(&letter, "reason");
            assert!((1..=2048).contains(&reason.len()), "{reason}");
        }
    };
    tokio::join!(retried, dead_lettered);
}

async fn a_large_record_reaches_the_handler(rig: &Rig) {
    let (kafka, topic) = (rig.kafka, unique("large"));
    let settings = json!({"max.message.bytes": 6 * MIB});
    kafka.create_with(&topic, 1, settings).await;
    let record = json!({"partition": 0, "size": 5 * MIB});
    kafka.write(&topic, [record], json!({})).await;
    let mut worker = rig.limited(&topic, 1, "").await;
    worker.settles(1).await;
    assert_eq!(worker.dead_letters().await.len(), 0);
    let lines = worker.process.stdout();
    let values = Vec::from_iter(lines.iter().map(|line| line.split(' ').nth(7).unwrap()));
    assert_eq!(values, [format!("n{}", 5 * MIB)]);
}

async fn an_output_that_kafka_refuses_is_a_failure(rig: &Rig) {
    let (topic, output) = tokio::join!(rig.topic(1, 1), rig.topic(1, 0));
    let arguments = format!("output={output} output_bytes={}", 2 * MIB);
    let mut worker = rig.limited(&topic, 2, &arguments).await;
    worker.settles(1).await;
    assert_eq!(worker.dead_orders().await, [(0, 2)]);
}

async fn the_bytes_of_an_output_can_be_reused(rig: &Rig) {
    const COUNT: usize = 2000;
    let (topic, output) = tokio::join!(rig.topic(1, COUNT), rig.topic(1, 0));
    // Only in Node.js do the calls of several plain functions never overlap.
    let concurrency = if rig.language == Language::TypeScript {
        8
    } else {
        1
    };
    let arguments = format!("output={output} reuse order=none concurrency={concurrency}");
    rig.worker(&topic, &arguments).await.settles(COUNT).await;
    let outputs = rig.kafka.order_numbers(&output).await;
    assert!(outputs.into_iter().sorted().eq(0..COUNT));
}

/// Each of the topic's hundred records must have its output once, and lose no attempt.
async fn largest_batch_with_outputs_of(rig: &Rig, topic: &str, bytes: usize) -> usize {
    let output = rig.topic(1, 0).await;
    let arguments =
        format!("batch_size=100 batch_wait_ms=600000 output={output} output_bytes={bytes}");
    let mut worker = rig.limited(topic, 1, &arguments).await;
    worker.settles(100).await;
    assert_eq!(worker.dead_orders().await, []);
    let outputs = rig.kafka.order_numbers(&output).await;
    assert_eq!(outputs, Vec::from_iter(0..100));
    rig.kafka.delete(&output).await;
    // The driver also prints the lines of a call whose outputs are then too large.
    let sizes = worker.column(5);
    *sizes[sizes.len() - 100..].iter().max().unwrap()
}

pub async fn a_wrong_return_value_stops_the_worker_at_once(language: Language) {
    let rig = Rig::new(language).await;
    let topic = rig.topic(1, 10).await;
    if matches!(language, Language::Python) {
        let mut worker = rig.limited(&topic, 1, "two_arguments").await;
        worker
            .fails_with("a handler is called with one argument")
            .await;
    }
    let mut worker = rig.limited(&topic, 1, "return_wrong").await;
    worker.fails_with("a handler returns").await;
    assert_eq!(worker.orders(), [0]);
    assert_eq!(worker.dead_orders().await, []);
    assert_eq!(worker.committed().await, 0);

    let arguments = format!("group={} stop_at_end", worker.group);
    let mut mended = rig.driver(&topic, &arguments).await;
    mended.finish().await;
    assert_eq!(mended.orders(), Vec::from_iter(0..10));
    assert_eq!(mended.column(4), [0; 10]);
}
