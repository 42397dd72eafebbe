//! Nothing hangs, spins or is acked in silence.

use futures_util::future::join_all;
use strum::IntoEnumIterator;
use tokio::net::TcpListener;

use super::{driver::Driver, rig::committed};
use crate::support::*;

pub async fn a_handler_is_cancelled_when_its_partition_moves(language: Language) {
    let (kafka, server, topic) = stage(2).await;
    kafka
        .write_padded(&topic, (2, 2), "none", serde_json::json!({}))
        .await;
    let arguments = format!("group={topic} concurrency=2 work_ms=600000 drain_timeout_ms=1000");
    let mut worker = Driver::start(language, &server.address, &topic, &arguments).await;
    eventually("both have begun", async || worker.logged("began") == 2).await;
    let other = server.worker(of_topic(&topic).in_group(&topic)).await;
    assert_eq!(other.receives(1).await.attempts(), [(0, 0)]);
    worker.process.prints("was cancelled").await;
    assert_eq!(worker.logged("was cancelled"), 1);
    worker.stop().await;
    assert_eq!(other.receives(2).await.attempts(), [(0, 0); 2]);
    assert_eq!(worker.orders(), [0; 0]);
}

pub async fn mistakes_are_told(language: Language) {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..3).await;
    let start = async |address: &str, more: &str| {
        Driver::start(language, address, &topic, &format!("group={topic} {more}")).await
    };
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let wrong = [
        format!("127.0.0.1:{}", free_port()),
        silent.local_addr().unwrap().to_string(),
        server.http_address.clone(),
    ];
    let mut lost = Vec::new();
    for address in &wrong {
        lost.push(start(address, "connect_timeout_ms=1000").await);
    }

    // The instance does not create a topic with this prefix.
    let dead = unique("__topicwire.dead");
    let failing = format!("fail_always=0 hopeless=1 max_attempts=3 dead_letter_topic={dead}");
    let mut worker = start(&server.address, &failing).await;
    worker
        .process
        .prints(&format!("the dead-letter topic {dead} does not exist"))
        .await;
    eventually("it has tried thrice", async || {
        worker.logged("the handler failed") == 3
    })
    .await;
    assert!(worker.logged("cannot handle 0") >= 3);
    assert_eq!(kafka.offsets(&topic).await, [0]);
    kafka.create(&dead, 1).await;
    eventually("both are dead letters", async || {
        kafka.offsets(&topic).await == [3]
    })
    .await;
    let letters = kafka.read(&dead).await;
    let mut attempts = Vec::from_iter(
        letters
            .iter()
            .map(|letter| (header(letter, "order"), origin(letter, "attempts"))),
    );
    attempts.sort();
    assert_eq!(
        attempts,
        [("0".into(), "3".into()), ("1".into(), "1".into())]
    );
    worker.stop().await;
    assert_eq!(worker.orders(), [2]);

    let mut refused = start(&server.address, "drain_timeout_ms=60000").await;
    refused.fails_with("failed with 3 [INVALID_ARGUMENT]").await;
    assert!(refused.logged("--max-drain-timeout") > 0);
    for (driver, address) in lost.iter_mut().zip(wrong) {
        driver.fails_with("failed with").await;
        assert!(driver.logged(&address) > 0 && driver.logged("no session has opened") < 10);
    }
}

/// It needs a broker of its own, which the languages share.
pub async fn a_failed_last_commit_is_an_error() {
    let (kafka, proxy) = Kafka::behind_proxy().await;
    kafka.create("orders", 1).await;
    kafka.write_orders("orders", 0..2000).await;
    let server = Server::behind(&proxy).await;
    for language in Language::iter() {
        language.command("driver").await;
    }
    let mut workers = Vec::new();
    for language in Language::iter() {
        let arguments = format!("group={language} work_ms=100");
        workers.push(Driver::start(language, &server.address, "orders", &arguments).await);
    }
    join_all(workers.iter().map(|worker| worker.handles(1))).await;
    proxy.freeze();
    let stop = async |worker: &mut Driver| {
        // The second record from now is acked after Kafka has fallen silent.
        worker.handles(worker.process.line_count() + 2).await;
        worker.process.signal("TERM");
        worker.fails_with("failed with 14 [COMMIT_FAILED]").await;
    };
    join_all(workers.iter_mut().map(stop)).await;
    for (language, worker) in Language::iter().zip(workers) {
        let stored = committed(&kafka, &language.to_string(), "orders").await;
        assert!(stored < worker.process.line_count(), "{language}");
    }
}
