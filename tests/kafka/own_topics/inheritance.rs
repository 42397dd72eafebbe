//! Every session of a group reads all of the group's retry topics.

use serde_json::json;

use super::{holds, passes};
use crate::support::*;

const COUNT: usize = 20;

/// Nacks every record of the topic into `retries`, whose partition stays paused until the session closes.
async fn strand(kafka: &Kafka, server: &Server, topic: &str, retries: &str) {
    let open = of_topic(topic).in_group(topic).with_retry_topic(retries);
    let session = server
        .open(open.with(|open| open.start_paused = true))
        .await;
    session.ask(resume(listed(topic, &[0]))).await.unwrap();
    kafka.fill(topic, [0], COUNT).await;
    session.receives(COUNT).await;
    session
        .nack(1..=COUNT as u64, |nack| nack.delay = millis(2000))
        .await;
    holds(kafka, retries, COUNT).await;
    session.close().await;
}

fn each_once_after_one_failure() -> Vec<(i64, u32)> {
    (0..COUNT as i64).map(|offset| (offset, 1)).collect()
}

#[tokio::test]
async fn waiting_retries_come_after_a_deploy_that_names_another_retry_topic_or_none() {
    let case = async |reopen: fn(v1::Open, &str) -> v1::Open| {
        let (kafka, server, topic) = stage(1).await;
        let retries = format!("{topic}-retries");
        kafka.create(&retries, 1).await;
        strand(kafka, &server, &topic, &retries).await;
        let session = server
            .worker(reopen(of_topic(&topic), &topic).in_group(&topic))
            .await;
        passes(kafka, &topic, &retries, COUNT as i64).await;
        assert_eq!(
            session.close().await.attempts(),
            each_once_after_one_failure()
        );
        // An older session may still write there, so the topic stays the group's though it is empty.
        let (_, metadata) = &kafka.commits(&topic).await[&(retries, 0)];
        assert!(metadata.contains(" retry="), "{metadata}");
    };
    tokio::join!(
        case(|open, _| open),
        case(|open, _| open.with_retry_topic(&unique("other"))),
        case(|_, topic| of_prefix(topic)),
        case(|open, _| open.with(|open| open.ack_mode = v1::AckMode::Auto.into())),
    );
}

#[tokio::test]
async fn a_job_that_stops_at_the_end_gets_the_retries_that_are_due_and_waits_for_no_other() {
    let (kafka, server, topic) = stage(1).await;
    let retries = unique("retries");
    kafka.create(&retries, 1).await;
    kafka.fill(&topic, [0], 2).await;
    let open = of_topic(&topic).in_group(&topic).with_retry_topic(&retries);
    let first = server
        .open(open.clone().with(|open| open.start_paused = true))
        .await;
    first.ask(resume(listed(&topic, &[0]))).await.unwrap();
    first.receives(2).await;
    first.nack([1], |nack| nack.delay = millis(3_600_000)).await;
    first.nack([2], |nack| nack.delay = millis(1)).await;
    holds(kafka, &retries, 2).await;
    first.close().await;
    let job = Session::start(server.channel(), open.to_the_end(), true);
    assert_eq!(job.finish().await.attempts(), [(1, 1)]);
}

#[tokio::test]
async fn a_retry_that_fails_again_leaves_the_window_though_its_origin_is_no_longer_read() {
    let (kafka, server, topic) = stage(1).await;
    let [retries, other] = ["retries", "other"].map(unique);
    for name in [&retries, &other] {
        kafka.create(name, 1).await;
    }
    strand(kafka, &server, &topic, &retries).await;
    let open = of_topic(&other).in_group(&topic).with_retry_topic(&retries);
    let open = open.with_backoff(&[3_600_000]);
    let _session = Session::answering(server.channel(), open, |_| Answer::Backoff);
    passes(kafka, &topic, &retries, COUNT as i64).await;
    holds(kafka, &retries, 2 * COUNT).await;
}

#[tokio::test]
async fn a_running_session_takes_over_the_retries_of_a_deploy_that_was_rolled_back() {
    let (kafka, server, topic) = stage(1).await;
    let (idle, retries) = (unique("idle"), unique("retries"));
    kafka.create(&idle, 1).await;
    kafka.create(&retries, 1).await;
    let old = server.worker(of_topic(&idle).in_group(&topic)).await;
    let open = of_topic(&topic).in_group(&topic).with_retry_topic(&retries);
    let new = server
        .open(open.with(|open| open.start_paused = true))
        .await;
    new.until("it has its source", |history| {
        history.owned().contains(&(topic.clone(), 0))
    })
    .await;
    let is_marked = |event: &Event| matches!(event, Event::Committed(done) if done.offsets.iter().any(|at| at.topic == retries));
    new.until("it marks the topic", |history| history.has(is_marked))
        .await;
    new.ask(resume(listed(&topic, &[0]))).await.unwrap();
    kafka.fill(&topic, [0], COUNT).await;
    new.receives(COUNT).await;
    new.nack(1..=COUNT as u64, |nack| nack.delay = millis(100))
        .await;
    holds(kafka, &retries, COUNT).await;
    new.close().await;
    assert_eq!(
        old.receives(COUNT).await.attempts(),
        each_once_after_one_failure()
    );
}

#[tokio::test]
async fn an_ordinary_record_in_a_former_retry_topic_reaches_a_session_that_names_it() {
    let (kafka, server, topic) = stage(1).await;
    let retries = unique("retries");
    let open = of_topic(&topic).in_group(&topic).with_retry_topic(&retries);
    server.open(open).await.close().await;
    kafka.fill(&retries, [0], 1).await;
    let session = server.worker(of_topic(&retries).in_group(&topic)).await;
    assert_eq!(session.receives(1).await.record_ids(), [(retries, 0, 0)]);
}

#[tokio::test]
async fn a_replay_gives_a_group_a_retry_topic_that_no_pattern_takes() {
    let (kafka, server, topic) = stage(1).await;
    let (group, dead) = (format!("{topic} é"), unique("dead"));
    let reserved = format!("__topicwire.retry.{topic}_20_C3_A9");
    kafka.fill(&topic, [0], 2).await;
    let open = of_topic(&topic)
        .in_group(&group)
        .with_dead_letters(1, &dead);
    let fails_at_first =
        |record: &v1::ConsumedRecord| record.origin.as_ref().map_or(Answer::Nack, |_| Answer::Ack);
    let worker = Session::answering(server.channel(), open.clone(), fails_at_first)
        .ready()
        .await;
    holds(kafka, &dead, 2).await;
    let replay = async |words: &str| {
        let mut command = server.cli(&format!("dead-letters replay --topic {dead} {words}"));
        Process::output(command.arg(&group)).await
    };
    assert!(replay("--rate 9").await.unwrap().contains(&reserved));
    assert!(!kafka.names("topics").await.contains(&reserved));
    replay(&format!("--origin {topic}:0@0 --execute"))
        .await
        .unwrap();
    passes(kafka, &group, &reserved, 1).await;
    assert_eq!(worker.close().await.attempts()[2..], [(0, 0)]);

    // The group is stopped now, and the first letter is not sent again.
    replay("--execute").await.unwrap();
    let worker = server.worker(open).await;
    passes(kafka, &group, &reserved, 2).await;
    assert_eq!(worker.close().await.attempts(), [(1, 0)]);

    let mut everything = matching(&format!(".*{topic}.*"));
    everything.include_internal = true;
    let open = of_topic(&topic).with(|open| open.topics = Some(everything));
    let reader = server.open(open).await;
    assert_eq!(reader.history().owned(), [(topic.clone(), 0)].into());

    let _native = kafka.join(&group, json!({"topic": topic})).await;
    kafka.stabilizes_at(&group, &[1]).await;
    assert!(
        replay("--execute")
            .await
            .unwrap_err()
            .contains("NATIVE_CONSUMER")
    );
}
