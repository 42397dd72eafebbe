//! Handlers that never yield, or never return.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use strum::IntoEnumIterator;

use super::rig::{Rig, commits};
use crate::support::*;

const WARNING: &str = "has been running for";

/// The second warning takes a minute, so the languages wait for it together.
pub async fn a_call_that_hangs_is_named_and_a_busy_one_starves_nothing() {
    let mut rigs = Vec::new();
    for language in Language::iter() {
        language.command("driver").await;
        rigs.push(Rig::new(language).await);
    }
    let check = async |rig: &Rig| {
        tokio::join!(
            a_call_that_hangs_is_named(rig),
            a_busy_handler_lets_acks_pings_and_signals_through(rig),
            an_overdue_call_is_given_up(rig),
            a_slow_worker_holds_a_few_records_for_each_handler(rig),
        )
    };
    join_all(rigs.iter().map(check)).await;
}

async fn a_call_that_hangs_is_named(rig: &Rig) {
    let (language, topic) = (rig.language, rig.topic(1, 10).await);
    let worker = rig.worker(&topic, "hang=7").await;
    worker.process.prints("hangs").await;
    let began = Instant::now();
    worker.process.prints(WARNING).await;
    let first = began.elapsed();
    eventually("it warns again", async || worker.logged(WARNING) > 1).await;
    println!(
        "{language}: warnings at {first:.0?} and {:.0?}",
        began.elapsed()
    );
    assert!(first < Duration::from_secs(60), "{language}: {first:?}");
    let log = worker.process.stderr();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains(WARNING)));
    let record = match language {
        Language::Go => format!("topic={topic} partition=0 offset=7"),
        _ => format!("{topic} 0 7"),
    };
    assert!(
        warnings.len() == 2 && warnings.iter().all(|line| line.contains(&record)),
        "{language}: {warnings:?}"
    );
}

async fn a_busy_handler_lets_acks_pings_and_signals_through(rig: &Rig) {
    const COUNT: usize = 500;
    let (language, topic) = (rig.language, rig.topic(1, COUNT).await);
    let mut worker = rig.worker(&topic, "busy_ms=200").await;
    // These take 30 seconds, and the instance drops a client that has answered no ping for 20.
    worker.handles(150).await;
    let early = worker.committed().await;
    assert!(early > 0, "{language}: no ack has left");
    worker.stop().await;
    let handled = worker.process.line_count();
    assert!(handled < COUNT, "{language}: the signal had to wait");
    assert_eq!(worker.orders(), Vec::from_iter(0..handled), "{language}");
    assert_eq!(worker.committed().await, handled);
    assert_eq!(worker.logged("the session has ended"), 0, "{language}");
}

async fn a_slow_worker_holds_a_few_records_for_each_handler(rig: &Rig) {
    let (language, topic) = (rig.language, rig.topic(1, 1000).await);
    let worker = rig.worker(&topic, "concurrency=4 work_ms=1000").await;
    for handled in [4, 20, 40] {
        worker.handles(handled).await;
        let sessions = rig.server.sessions().await;
        let session = sessions
            .iter()
            .find(|it| it.group_id == worker.group)
            .unwrap();
        let held = session.unacked_records;
        assert!((4..=16).contains(&held), "{language}: {held}");
    }
}

async fn an_overdue_call_is_given_up(rig: &Rig) {
    let (language, topic) = (rig.language, rig.topic(1, 10).await);
    let arguments = "hang=3 max_processing_ms=5000";
    let mut worker = rig.limited(&topic, 2, arguments).await;
    worker.settles(10).await;
    assert_eq!(worker.dead_orders().await, [(3, 2)], "{language}");
    assert_eq!(worker.logged("hangs"), 2, "{language}");
    assert_eq!(worker.orders(), [0, 1, 2, 4, 5, 6, 7, 8, 9], "{language}");
    assert_eq!(worker.column(4), [0; 9], "{language}");
}

/// Only Python has a fixed number of threads, which it cannot take back from a plain function.
pub async fn a_record_that_finds_no_thread_loses_no_attempt(language: Language) {
    let rig = Rig::new(language).await;
    let topic = rig.topic(1, 10).await;
    // Without an order, the later records wait for nothing but a thread.
    let hanging = "threads order=none max_processing_ms=2000";
    let with_a_thread_left = async {
        let arguments = format!("{hanging} concurrency=2 hang=0");
        let mut worker = rig.limited(&topic, 1, &arguments).await;
        worker.settles(10).await;
        assert_eq!(worker.dead_orders().await, [(0, 1)]);
        assert_eq!(worker.orders(), Vec::from_iter(1..10));
    };
    let with_none_left = async {
        let mut worker = rig.limited(&topic, 2, &format!("{hanging} hang=0")).await;
        worker.fails_with("no thread is left").await;
        assert_eq!((worker.logged("hangs"), worker.orders()), (1, vec![]));
        assert_eq!(worker.dead_orders().await, []);

        let arguments = format!("group={} stop_at_end", worker.group);
        let mut next = rig.driver(&topic, &arguments).await;
        next.finish().await;
        assert_eq!(next.orders(), Vec::from_iter(0..10));
        assert_eq!(next.column(4), [1, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    };
    tokio::join!(with_a_thread_left, with_none_left);
}

pub async fn a_retry_overtakes_the_surplus_of_a_worker_that_has_slowed_down(language: Language) {
    const FAILING: usize = 10_010;
    let rig = Rig::new(language).await;
    let topic = rig.topic(1, 20_000).await;
    let arguments = format!("order=none work_ms=100 work_from=10000 fail_once={FAILING}");
    let worker = rig.worker(&topic, &arguments).await;
    // The first backoff is a second. A window that is too small to count as a surplus has about 60.
    worker.handles(FAILING + 100).await;
    assert!(worker.orders().contains(&FAILING));
}

/// In Python, the handler is a plain function.
pub async fn quick_calls_are_acked_with_their_outputs_while_the_next_one_hangs(language: Language) {
    const QUICK: usize = 3000;
    let rig = Rig::new(language).await;
    let (topic, output) = tokio::join!(rig.topic(1, 2 * QUICK), rig.topic(1, 0));
    let stops_there = async |more: String| {
        let worker = rig
            .worker(&topic, &format!("threads hang={QUICK} {more}"))
            .await;
        commits(rig.kafka, &worker.group, &topic, QUICK).await;
    };
    tokio::join!(
        stops_there(String::new()),
        stops_there(format!("output={output}"))
    );
    let outputs = rig.kafka.order_numbers(&output).await;
    assert_eq!(outputs, Vec::from_iter(0..QUICK));
}
