//! Topics that the instance creates, and the settings that a retry topic needs.

use serde_json::{Value, json};

use super::{description, holds, message, passes, run_suggested};
use crate::support::*;

const MONTH_MS: u64 = 30 * 24 * 3_600_000;

#[tokio::test]
async fn missing_topics_are_created_to_keep_what_their_source_can_hold() {
    let kafka = Kafka::shared().await;
    let (server, topic) = (Server::start(kafka).await, unique("topic"));
    let [dead, retries] = ["dead", "retries"].map(|name| format!("{topic}-{name}"));
    let settings = json!({"retention.ms": MONTH_MS, "max.message.bytes": 3_000_000});
    kafka.create_with(&topic, 1, settings).await;
    kafka.fill(&topic, [0], 1).await;
    let open = of_topic(&topic)
        .in_group(&topic)
        .with_dead_letters(3, &dead);
    let open = open.with_retry_topic(&retries).with_backoff(&[10, 20]);
    let session = Session::answering(server.channel(), open, |_| Answer::Backoff)
        .ready()
        .await;
    holds(kafka, &dead, 1).await;
    passes(kafka, &topic, &retries, 2).await;
    let history = session.close().await;
    assert_eq!(history.attempts(), [(0, 0), (0, 1), (0, 2)]);
    assert!(!history.has(|event| matches!(event, Event::Notice(_))));
    for (name, partitions) in [(&dead, 1), (&retries, 2)] {
        let described = description(kafka, name).await;
        for part in [
            format!("PartitionCount: {partitions}"),
            format!("retention.ms={MONTH_MS}"),
            "retention.bytes=-1".into(),
            "max.message.bytes=3004096".into(),
        ] {
            assert!(described.contains(&part), "{part}: {described}");
        }
    }
}

#[tokio::test]
async fn a_patterns_dead_letter_topic_takes_the_larger_records_of_a_later_topic() {
    let kafka = Kafka::shared().await;
    let (server, prefix) = (Server::start(kafka).await, unique("topic"));
    let [topic, dead] = ["large", "dead"].map(|name| format!("{prefix}-{name}"));
    let open = of_prefix(&prefix)
        .in_group(&prefix)
        .with_dead_letters(1, &dead);
    let session = Session::answering(server.channel(), open, |_| Answer::Nack)
        .ready()
        .await;
    kafka
        .create_with(&topic, 1, json!({"max.message.bytes": 3_000_000}))
        .await;
    let mut random = fastrand::Rng::with_seed(1);
    let incompressible = Vec::from_iter((0..2_000_000).map(|_| random.u8(..)));
    let record = v1::NewRecord {
        value: Some(v1::new_record::Value::ValueBytes(incompressible.into())),
        ..Default::default()
    };
    server.produce(&topic, vec![record]).await.unwrap();
    passes(kafka, &prefix, &topic, 1).await;
    holds(kafka, &dead, 1).await;
    assert_eq!(session.history().owned(), [(topic, 0)].into());
}

#[tokio::test]
async fn no_dead_letter_goes_to_a_topic_that_would_compact_it_away() {
    let (kafka, server, topic) = stage(1).await;
    let dead = unique("dead");
    kafka
        .create_with(&dead, 1, json!({"cleanup.policy": "compact"}))
        .await;
    kafka
        .write(&topic, [text_record(0, "key", "value")], json!({}))
        .await;
    let open = of_topic(&topic).with_dead_letters(1, &dead);
    let queue = kafka.create_queue(json!({})).await;
    let refusal = server.refusal(open.clone().in_queue(&queue)).await;
    assert!(refusal.message().contains("is compacted"), "{refusal}");
    let session = Session::answering(server.channel(), open.in_group(&topic), |_| Answer::Nack);
    let has_failed = |history: &History| history.notices("DEAD_LETTER_FAILED").len() == 2;
    let notice = session
        .until("the write fails", has_failed)
        .await
        .notices("DEAD_LETTER_FAILED")
        .remove(1);
    assert_eq!(kafka.read(&dead).await.len(), 0);
    run_suggested(kafka, &message(notice)).await;
    passes(kafka, &topic, &topic, 1).await;
    holds(kafka, &dead, 1).await;
}

#[tokio::test]
async fn a_queue_gets_its_dead_letter_topic() {
    let (kafka, server, topic) = stage(1).await;
    let (queue, dead) = (kafka.create_queue(json!({})).await, unique("dead"));
    kafka.fill(&topic, [0], 1).await;
    let open = of_topic(&topic)
        .in_queue(&queue)
        .with_dead_letters(1, &dead);
    let _session = Session::answering(server.channel(), open, |_| Answer::Nack)
        .ready()
        .await;
    holds(kafka, &dead, 1).await;
}

#[tokio::test]
async fn retries_wait_in_place_while_the_topic_could_lose_them() {
    let case = async |settings: Value, cause: &str| {
        let (kafka, server, topic) = stage(1).await;
        let retries = unique("retries");
        kafka.create_with(&retries, 1, settings).await;
        kafka.fill(&topic, [0], 1).await;
        let open = of_topic(&topic).in_group(&topic).with_retry_topic(&retries);
        let session = Session::answering(server.channel(), open.with_backoff(&[200]), |_| {
            Answer::Backoff
        });
        let notice = message(session.notice("RETRY_TOPIC_UNFIT").await);
        assert!(notice.contains(cause), "{notice}");
        let waited = session.receives(3).await.records;
        assert!(waited.iter().all(|(_, record)| record.origin.is_none()));
        assert_eq!(kafka.read(&retries).await.len(), 0);

        run_suggested(kafka, &notice).await;
        passes(kafka, &topic, &topic, 1).await;
        assert_eq!(session.history().notices("RETRY_TOPIC_UNFIT").len(), 1);
    };
    tokio::join!(
        case(
            json!({"retention.bytes": 1_000_000}),
            "has retention.bytes set"
        ),
        case(
            json!({"retention.ms": 3_600_000}),
            "has retention.ms=3600000, where"
        )
    );
}

#[tokio::test]
async fn the_command_creates_a_topic_once_and_says_why_it_cannot() {
    let kafka = Kafka::shared().await;
    let (server, topic) = (Server::start(kafka).await, unique("topic"));
    let create = async |words: &str| server.run(&format!("topics create {words}")).await;
    let printed = create(&format!(
        "{topic} --partitions 3 --config cleanup.policy=compact,delete --format json"
    ))
    .await;
    let printed: Value = serde_json::from_str(&printed.unwrap()).unwrap();
    assert_eq!(printed["partition_count"], 3);
    let record = v1::NewRecord {
        key: Some(v1::new_record::Key::KeyText("k".into())),
        ..Default::default()
    };
    server.produce(&topic, vec![record]).await.unwrap();
    let described = description(kafka, &topic).await;
    let id = printed["id"].as_str().unwrap();
    assert!(described.contains(id) && described.contains("cleanup.policy=compact,delete"));
    let again = create(&format!("{topic} --partitions 5 --if-not-exists")).await;
    assert!(again.unwrap().contains(id));

    let other = unique("topic");
    for (words, cause) in [
        (topic.clone(), "TOPIC_EXISTS"),
        (format!("{other} --replication-factor 9"), "KAFKA_REFUSED"),
        (
            format!("{other} --config retention=1"),
            "Unknown topic config name: retention",
        ),
        (format!("{other} --config a=1 --config a=2"), "is set twice"),
        ("__consumer_offsets".into(), "INVALID_ARGUMENT"),
        ("a/b".into(), "is not a topic name"),
    ] {
        let error = create(&words).await.unwrap_err();
        assert!(error.contains(cause), "{words}: {error}");
    }
    assert!(!kafka.names("topics").await.contains(&other));
}
