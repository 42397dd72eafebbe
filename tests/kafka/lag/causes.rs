//! What the monitor learns from Kafka and from sessions, beyond offsets. `make alerts` has more.

use std::time::Duration;

use serde_json::json;

use super::statuses::outlast_a_stall;
use crate::support::{v1::LagCause, *};

#[tokio::test]
async fn a_hanging_transaction_is_named_and_a_new_instance_knows_it_at_once() {
    let (kafka, mut server, topic, group) = monitored(1, &[]).await;
    kafka.fill(&topic, [0], 3).await;
    let host = Server::start(kafka).await;
    let _session = host.worker(of_topic(&topic).in_group(&group)).await;
    let transaction = unique("transaction");
    let settings = json!({"transactional.id": transaction, "transaction.timeout.ms": 600_000});
    kafka.write(&topic, [json!({"size": 8})], settings).await;
    kafka.fill(&topic, [0], 100).await;
    let lag = server.has_cause(&group, LagCause::HangingTransaction).await;
    let partition = &lag.partitions[0];
    let open = partition.hanging_transaction.clone().unwrap();
    assert_eq!(
        (lag.status(), partition.last_stable_offset),
        (LagStatus::Stalled, Some(3))
    );
    assert_eq!(open.transactional_id, transaction);
    assert!(
        lag.explanation
            .contains(&format!("producer {}", open.producer_id))
    );
    server
        .has_series(&["topicwire_group_incident", &transaction, "critical"], 1)
        .await;

    server.restart("KILL", async {}).await;
    let again = server.has_cause(&group, LagCause::HangingTransaction).await;
    assert!(seconds(again.max_time_lag) > seconds(lag.max_time_lag));
    kafka.end(transaction, false).await;
    server
        .lag_when(&group, |lag| {
            lag.cause() == LagCause::Unspecified && lag.total_lag == Some(0)
        })
        .await;
}

async fn moving_member<'k>(
    kafka: &'k Kafka,
    server: &Server,
    group: &str,
    topic: &str,
) -> NativeMember<'k> {
    let settings = json!({"auto.commit.interval.ms": 100, "max.poll.records": 1, "max.poll.interval.ms": 1000, "heartbeat.interval.ms": 100});
    let member = kafka
        .join(group, json!({"topic": topic, "settings": settings}))
        .await;
    kafka.fill(topic, [0], 5).await;
    server
        .lag_when(group, |lag| {
            lag.partitions
                .iter()
                .any(|row| row.committed_offset == Some(5))
        })
        .await;
    member
}

#[tokio::test]
async fn a_member_that_hangs_and_goes_on_committing_is_stalled() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    let member = moving_member(kafka, &server, &group, &topic).await;
    member.hang().await;
    kafka.fill(&topic, [0], 100).await;
    assert_eq!(
        server.becomes(&group, LagStatus::Stalled).await.severity(),
        v1::Severity::Critical
    );
    member.leave().await;
}

#[tokio::test]
async fn work_that_outlasts_the_poll_interval_is_a_rebalance_loop() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    let member = moving_member(kafka, &server, &group, &topic).await;
    member.work_for(2000).await;
    kafka.fill(&topic, [0], 100).await;
    let lag = server.has_cause(&group, LagCause::RebalanceLoop).await;
    assert!(lag.explanation.contains("max.poll.interval.ms"));
    assert_eq!(lag.next_command, format!("topicwire groups log -- {group}"));
    member.leave().await;
}

#[tokio::test]
async fn a_new_instance_knows_a_commit_interval_from_the_offsets_log() {
    let (kafka, mut server, topic, group) = monitored(1, &[]).await;
    let settings = json!({"auto.commit.interval.ms": 4000});
    let job = kafka
        .join(
            &group,
            json!({"topic": topic, "partition": 0, "settings": settings}),
        )
        .await;
    let knows = |lag: &v1::GroupLag| {
        lag.partitions
            .first()
            .and_then(|row| seconds(row.commit_interval))
            > Some(3.5)
    };
    eventually("it is learnt", async || knows(&server.lag(&group).await)).await;
    server.restart("KILL", async {}).await;
    server.ready().await;
    // This instance has no samples to learn from.
    let blind = Server::with(kafka, &["--lag-interval", "0"]).await;
    blind.lag_when(&group, knows).await;
    let mut feed = server.watch_lag(ids(&[&group]), true).await;
    for _ in 0..3 {
        kafka.fill(&topic, [0], 5).await;
        let end = kafka.read(&topic).await.len() as i64;
        eventually("it commits", async || kafka.offsets(&group).await == [end]).await;
    }
    job.leave().await;
    kafka.fill(&topic, [0], 5).await;
    feed.status(LagStatus::Stopped).await;
    assert_eq!(
        server.lag(&group).await.partitions[0].committed_offset,
        Some(15)
    );
}

#[tokio::test]
async fn long_jobs_and_scheduled_retries_are_no_stall_for_any_instance() {
    let (kafka, monitor, topic, prefix) = monitored(2, &[]).await;
    let host = Server::with(kafka, &["--lag-interval", "0"]).await;
    kafka.fill(&topic, [0, 1], 3).await;
    let [extended, patient, retrying, hung] =
        ["extended", "patient", "retrying", "hung"].map(|name| format!("{prefix}-{name}"));
    let open = |group: &str| {
        of_topic(&topic)
            .in_group(group)
            .windowed(|window| window.max_records = 1)
    };
    let sessions = [
        host.open(open(&extended)).await,
        host.open(open(&patient).windowed(|window| window.ack_timeout = millis(3_600_000)))
            .await,
        host.open(open(&retrying).with_backoff(&[3_600_000])).await,
        host.open(open(&hung)).await,
    ];
    for session in &sessions {
        session.receives(1).await;
    }
    sessions[0]
        .ask(Command::Extend(v1::Extend { ids: vec![1] }))
        .await
        .unwrap();
    sessions[2].nack([1], |_| {}).await;
    let expected = [
        (&extended, LagCause::LongJob),
        (&patient, LagCause::LongJob),
        (&retrying, LagCause::WaitingRetries),
    ];
    for (group, cause) in expected {
        monitor.has_cause(group, cause).await;
    }
    outlast_a_stall(kafka, &monitor, &prefix).await;
    monitor.becomes(&hung, LagStatus::Stalled).await;
    for (group, cause) in expected {
        let lag = monitor.lag(group).await;
        assert_eq!(
            (lag.status(), lag.cause(), lag.severity),
            (LagStatus::Ok, cause, 0),
            "{lag:?}"
        );
    }
}

#[tokio::test]
async fn a_deploy_that_dead_letters_everything_is_critical_for_any_instance() {
    let (kafka, monitor, topic, group) = monitored(2, &[]).await;
    let host = Server::with(kafka, &["--lag-interval", "0"]).await;
    let dead = unique("dead");
    kafka.create(&dead, 1).await;
    kafka.write_orders(&topic, 0..151).await;
    let open = of_topic(&topic)
        .in_group(&group)
        .with_dead_letters(2, &dead);
    let _session = Session::answering(host.channel(), open, |_| Answer::Nack);
    let lag = monitor
        .lag_when(&group, |lag| {
            lag.explanation.contains("151 of its last 151")
        })
        .await;
    assert_eq!(
        (lag.cause(), lag.severity()),
        (LagCause::DeadLetters, v1::Severity::Critical)
    );
}

#[tokio::test]
async fn a_stall_on_records_from_the_future_fails_a_limit_on_time_lag() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    let tomorrow = jiff::Timestamp::now() + Duration::from_secs(86_400);
    kafka.ask(json!({"op": "configure", "topic": topic, "settings": {"message.timestamp.after.max.ms": i64::MAX}})).await;
    kafka.commit(&group, &topic, 0, "").await;
    kafka
        .write(
            &topic,
            [json!({"size": 1, "timestamp": tomorrow.as_millisecond()})],
            json!({}),
        )
        .await;
    server
        .lag_when(&group, |lag| seconds(lag.max_time_lag) > Some(2.0))
        .await;
    let mut limit = Process::start(&mut server.cli(&format!("lag {group} --max-time-lag 1s")));
    assert_eq!(limit.exit().await.code(), Some(3));
}

#[tokio::test]
async fn without_the_offsets_log_it_learns_from_its_samples_and_says_so() {
    let kafka = Kafka::start(&AUTHORIZER).await;
    kafka.create("orders", 1).await;
    kafka.commit("billing", "orders", 0, "").await;
    kafka.deny("Read", "topic", "__consumer_offsets").await;
    let server = Server::with(&kafka, &["--lag-interval", "200ms"]).await;
    server
        .has_series(&["topicwire_lag_offsets_log_readable", "} 0"], 1)
        .await;
    kafka.fill("orders", [0], 2).await;
    server.becomes("billing", LagStatus::Stopped).await;
    kafka.commit("billing", "orders", 2, "").await;
    server
        .lag_when("billing", |lag| {
            seconds(lag.partitions[0].commit_interval) >= Some(2.0)
        })
        .await;
    let (_, table) = Process::run(&mut server.cli("lag"), b"").await;
    assert!(
        table.stderr().contains("__consumer_offsets cannot be read"),
        "{}",
        table.stderr()
    );
}
