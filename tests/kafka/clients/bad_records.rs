//! A record that always fails becomes a dead letter, and costs no other record anything.

use std::time::{Duration, Instant};

use super::rig::{README, README_ATTEMPTS, Rig, Worker};
use crate::support::*;

/// Of `count` orders, the bad ones are dead letters and the others are handled, each once.
async fn sorts_out(worker: &mut Worker, count: usize, is_bad: impl Fn(&usize) -> bool) {
    let (bad, healthy): (Vec<_>, Vec<_>) = (0..count).partition(is_bad);
    worker.settles(count).await;
    let (dead, attempts): (Vec<_>, Vec<_>) = worker.dead_orders().await.into_iter().unzip();
    assert_eq!(dead, bad);
    // A dead letter's header also counts the failures that an open circuit has excused.
    let most = match worker.logged("CIRCUIT_OPENED") {
        0 => README_ATTEMPTS,
        _ => 3 * README_ATTEMPTS,
    };
    let is_right = |count| (README_ATTEMPTS..=most).contains(count);
    assert!(attempts.iter().all(is_right), "{attempts:?}");
    assert_eq!(worker.sorted_orders(), healthy);
    assert_eq!(worker.column(4), vec![0; healthy.len()]);
}

pub async fn bad_records_are_not_an_outage(language: Language) {
    let rig = Rig::new(language).await;
    let (quiet, busy) = tokio::join!(rig.topic(1, 1), rig.topic(1, 2000));
    let start = async |topic, failing: &str| {
        let arguments = format!("{README} {failing}");
        rig.limited(topic, README_ATTEMPTS, &arguments).await
    };
    // While the circuit stays closed, nothing but the backoff delays a dead letter.
    let lone = async {
        let mut worker = start(&quiet, "fail_always=0").await;
        sorts_out(&mut worker, 1, |_| true).await;
        assert_eq!(worker.logged("CIRCUIT_OPENED"), 0);
    };
    let scattered = async {
        let mut worker = start(&busy, "fail_every=100").await;
        sorts_out(&mut worker, 2000, |order| order % 100 == 0).await;
        assert_eq!(worker.logged("CIRCUIT_OPENED"), 0);
    };
    let run = async {
        let mut worker = start(&busy, "fail_range=0-199").await;
        worker.process.prints("CIRCUIT_OPENED").await;
        let began = Instant::now();
        // The order holds back those that share a key with a bad record.
        worker.handles(1000).await;
        let held_up = began.elapsed();
        sorts_out(&mut worker, 2000, |&order| order < 200).await;
        let settled = began.elapsed();
        println!("a run held the others up for {held_up:.1?}, and was settled in {settled:.1?}");
        assert!(held_up < Duration::from_secs(60), "{held_up:?}");
    };
    let in_a_batch = async |more: &str| {
        let arguments = format!("batch_size=100 batch_wait_ms=200 fail_always=145 {more}");
        let mut worker = start(&busy, &arguments).await;
        sorts_out(&mut worker, 2000, |&order| order == 145).await;
        assert!(worker.orders().is_sorted());
        assert_eq!(worker.logged("CIRCUIT_OPENED"), 0);
        // The size of the batch in which the bad record's predecessor has succeeded.
        worker.column(5)[144]
    };
    let (.., unnamed, named, ()) = tokio::join!(
        lone,
        scattered,
        run,
        in_a_batch(""),
        in_a_batch("name_culprit"),
        a_hopeless_record_is_retried_without_a_topic_for_it(&rig),
    );
    // Only a batch whose bad record is not named has to be split down to single records.
    assert!(unnamed == 1 && named > 1, "{unnamed} and {named}");
}

async fn a_hopeless_record_is_retried_without_a_topic_for_it(rig: &Rig) {
    let topic = rig.topic(1, 3).await;
    let in_a_group = async {
        let mut worker = rig.worker(&topic, "hopeless=1").await;
        eventually("it has said so twice", async || {
            worker.logged("there is no dead-letter topic") >= 2
        })
        .await;
        worker.stop().await;
        assert_eq!(worker.orders(), [0]);
        assert_eq!(worker.committed().await, 1);
    };
    // A queue has a dead-letter topic even if its worker names none.
    let in_a_queue = async {
        let queue = rig.kafka.create_queue(serde_json::json!({})).await;
        let arguments = format!("queue={queue} hopeless=1");
        let mut worker = rig.driver(&topic, &arguments).await;
        worker.handles(2).await;
        rig.kafka.empties_queue(&queue).await;
        worker.stop().await;
        let dead = format!("__topicwire.dlq.{queue}");
        assert_eq!(rig.kafka.order_numbers(&dead).await, [1]);
        assert_eq!(worker.logged("the handler failed"), 1);
        assert_eq!(worker.logged("there is no dead-letter topic"), 0);
    };
    tokio::join!(in_a_group, in_a_queue);
}
