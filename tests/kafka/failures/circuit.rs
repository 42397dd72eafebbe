//! What the circuit breaker shows to operators, and what it does with a retry topic and in a queue.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use itertools::Itertools;

use crate::support::*;

/// A client that fails every record until the flag is cleared.
fn failing(server: &Server, open: v1::Open) -> (Session, Arc<AtomicBool>) {
    let is_down = Arc::new(AtomicBool::new(true));
    let flag = is_down.clone();
    let open = open.with_retries(|policy| policy.circuit_breaker = true);
    let answer = move |_: &_| {
        if flag.load(SeqCst) {
            Answer::Backoff
        } else {
            Answer::Ack
        }
    };
    (Session::answering(server.channel(), open, answer), is_down)
}

#[tokio::test]
async fn another_instance_pages_for_an_open_circuit_until_it_closes() {
    let (kafka, monitor, topic, group) = monitored(1, &[]).await;
    let host = Server::start(kafka).await;
    let (dead, retries) = (unique("dead"), unique("retries"));
    kafka.write_orders(&topic, 0..50).await;
    let open = of_topic(&topic)
        .in_group(&group)
        .with_dead_letters(50, &dead);
    let (session, is_down) = failing(&host, open.with_retry_topic(&retries));
    session.notice("CIRCUIT_OPENED").await;
    assert_eq!(host.metric("topicwire_open_circuits").await, 1);
    assert!(
        host.run("sessions")
            .await
            .unwrap()
            .contains("open since 20")
    );

    let is_paged = |lag: &v1::GroupLag| lag.severity() == v1::Severity::Critical;
    let lag = monitor.lag_when(&group, is_paged).await;
    assert_eq!(
        (lag.status(), lag.cause()),
        (LagStatus::Stalled, v1::LagCause::CircuitOpen)
    );
    let explained = host
        .run(&format!("lag --explain -- {group}"))
        .await
        .unwrap();
    assert!(!explained.contains("groups skip"), "{explained}");
    // Only the records that failed before the circuit opened can be there.
    assert!(kafka.read(&retries).await.len() <= 4);

    is_down.store(false, SeqCst);
    session.notice("CIRCUIT_CLOSED").await;
    let is_well = |lag: &v1::GroupLag| lag.total_lag == Some(0) && lag.status() == LagStatus::Ok;
    monitor.lag_when(&group, is_well).await;
    assert_eq!(host.metric("topicwire_open_circuits").await, 0);
    assert!(kafka.read(&dead).await.is_empty());
    let commits = kafka.commits(&group).await;
    assert!(!commits[&(topic, 0)].1.contains("circuit="));
}

#[tokio::test]
async fn a_member_that_has_only_retries_follows_the_outage_of_its_group() {
    let (kafka, server, topic) = stage(1).await;
    let [quiet, dead, retries] = ["quiet", "dead", "retries"].map(unique);
    kafka.create(&quiet, 1).await;
    kafka.create(&retries, 1).await;
    let open = |source: &str| {
        let open = of_topic(source).in_group(&topic).with_backoff(&[300]);
        open.with_dead_letters(5, &dead).with_retry_topic(&retries)
    };
    // The sticky assignor leaves the retry partition with the member that has it.
    let (of_retries, _) = failing(&server, open(&quiet));
    of_retries.owns(2).await;
    let (of_source, is_source_failing) = failing(&server, open(&topic));
    of_source.owns(1).await;
    kafka.write_orders(&topic, 0..20).await;
    of_retries.notice("CIRCUIT_OPENED").await;
    let deliveries = of_retries.history().records.len();
    of_retries.receives(deliveries + 6).await;
    assert!(kafka.read(&dead).await.is_empty());

    // Once the source's records succeed, the retries that still fail are bad.
    is_source_failing.store(false, SeqCst);
    of_retries.notice("CIRCUIT_CLOSED").await;
    eventually("they are dead letters", async || {
        kafka.read(&dead).await.len() == 4
    })
    .await;
    assert_eq!(
        kafka
            .order_numbers(&dead)
            .await
            .into_iter()
            .sorted()
            .collect_vec(),
        [0, 1, 2, 3]
    );
}

#[tokio::test]
async fn a_queues_worker_whose_outage_is_its_own_leaves_its_jobs_to_the_others() {
    let (kafka, server, topic) = stage(1).await;
    let dead = unique("dead");
    kafka.write_orders(&topic, 0..20).await;
    let open = of_topic(&topic)
        .in_queue(&topic)
        .with_dead_letters(50, &dead);
    let (broken, _is_down) = failing(&server, open.clone().windowed(|it| it.max_records = 10));
    broken.notice("CIRCUIT_OPENED").await;
    let failed = Vec::from_iter(broken.history().offsets().into_iter().unique());

    let healthy = server.worker(open).await;
    eventually("the healthy worker has done those jobs", async || {
        kafka.write_orders(&topic, 20..21).await;
        let done = healthy.history().offsets();
        failed.iter().all(|offset| done.contains(offset))
    })
    .await;
    assert!(kafka.read(&dead).await.is_empty());
}
