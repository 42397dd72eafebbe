//! Records that wait for their retry in a topic.

use serde_json::{Value, json};
use tonic::Code;

use crate::support::{v1::position::At, *};

const HOUR: u64 = 3_600_000;

async fn retry_topic(kafka: &Kafka, topic: &str, partitions: i32, settings: Value) -> String {
    let name = format!("{topic}-retries");
    kafka.create_with(&name, partitions, settings).await;
    name
}

async fn commit_reaches(kafka: &Kafka, group: &str, offsets: &[i64]) {
    eventually("the commit moves", async || {
        kafka.offsets(group).await == offsets
    })
    .await;
}

#[tokio::test]
async fn healthy_records_pass_those_that_wait_and_the_schedule_outlives_restarts() {
    let (kafka, mut server, topic) = stage(2).await;
    let retries = retry_topic(kafka, &topic, 3, json!({})).await;
    kafka.write_orders(&topic, 0..6000).await;
    let open = of_prefix(&topic)
        .in_group(&topic)
        .with_retry_topic(&retries);
    let open = open.with_backoff(&[1000, 4000, HOUR]);
    let work_log = WorkLog::of(&open);
    let start = |server: &Server| {
        Session::answering(
            server.channel(),
            open.clone(),
            work_log.worker(|number, _| number % 5 == 3),
        )
    };
    let mut worker = start(&server);
    work_log.reaches(4800).await;
    let matched = worker.history().pick(|event| match event {
        Event::TopicsMatched(matched) => Some(matched.added.clone()),
        _ => None,
    });
    assert_eq!(matched, [[topic.clone()]]);
    assert!(
        worker
            .history()
            .opened()
            .features
            .contains(&"retry_topic".into())
    );
    for retried in [0, 1200, 2400] {
        eventually("they are retried", async || {
            work_log.lateness().len() >= retried
        })
        .await;
        server.restart("TERM", async {}).await;
        server.ready().await;
        worker = start(&server).ready().await;
    }
    let offsets = kafka.offsets(&topic).await;
    assert_eq!(
        (offsets[0] + offsets[1], &offsets[2..]),
        (6000, &[1200, 1200, 0][..])
    );

    // What is not due is no lag.
    let lag = server
        .lag_when(&topic, |lag| lag.waiting_retries == 1200)
        .await;
    assert_eq!((lag.total_lag, lag.status()), (Some(0), LagStatus::Ok));
    eventually("it is described", async || {
        let waiting = server.describe(&topic).await.unwrap().retries;
        matches!(&waiting[..], [only] if (only.partition, only.count) == (Some(2), 1200))
    })
    .await;
    assert_eq!(server.sessions().await[0].unacked_records, 0);
    server
        .has_series(&["topicwire_group_waiting_retries", &topic, "} 1200"], 1)
        .await;
    worker.close().await;
    work_log.check();
}

#[tokio::test]
async fn a_retry_is_the_same_record_and_its_dead_letter_names_where_it_was_first_read() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let [topic, dead] = ["topic", "dead"].map(unique);
    let topic_id = kafka.create(&topic, 2).await;
    kafka.create(&dead, 1).await;
    let retries = retry_topic(kafka, &topic, 1, json!({})).await;
    let record = json!({"partition": 1, "key": base64("k"), "value": base64([0xfe]), "headers": [["trace", null]], "timestamp": 1234});
    kafka.write(&topic, [record], json!({})).await;
    let open = of_topic(&topic)
        .in_group(&topic)
        .with_dead_letters(3, &dead);
    let session = Session::answering(server.channel(), open.with_retry_topic(&retries), |_| {
        Answer::Backoff
    });
    commit_reaches(kafka, &topic, &[0, 1, 2]).await;
    let records = session.close().await.records;
    let first = v1::PartitionOffset {
        topic_id: topic_id.clone(),
        ..offset_in(&topic, 1, 0)
    };
    let expected = |retries: u32| v1::ConsumedRecord {
        id: u64::from(retries) + 1,
        offset: Some(i64::from(retries) - 1),
        retries,
        origin: Some(first.clone()),
        ..records[0].1.clone()
    };
    assert_eq!(
        records[1..],
        [1, 2].map(|count| ((retries.clone(), 0, i64::from(count) - 1), expected(count)))
    );

    let stored = kafka.read(&retries).await.remove(1);
    let added = [
        ("format", "1"),
        ("topic", &topic),
        ("topic_id", &topic_id),
        ("partition", "1"),
        ("offset", "0"),
        ("timestamp_ms", "1234"),
        ("group", &topic),
        ("attempts", "2"),
        ("reason", ""),
    ];
    let added =
        added.map(|(name, value)| json!([format!("topicwire.retry.{name}"), base64(value)]));
    let headers = stored["headers"].as_array().unwrap();
    assert_eq!(headers[1..10], added);
    assert_eq!(
        (&headers[10][0], &headers[11..]),
        (
            &json!("topicwire.retry.due_ms"),
            &[json!(["topicwire.retry.destination", base64(&retries)])][..]
        )
    );
    let letter = kafka.read(&dead).await.remove(0);
    let told = ["topic", "partition", "offset", "timestamp_ms", "attempts"]
        .map(|name| origin(&letter, name));
    assert_eq!(told, [&topic, "1", "0", "1234", "3"]);
    assert!(!letter["headers"].to_string().contains("topicwire.retry"));
}

#[tokio::test]
async fn open_refuses_a_retry_topic_that_could_lose_or_delay_a_record() {
    let (kafka, server, topic) = stage(1).await;
    let open = |retries: &str| {
        let open = of_topic(&topic).in_group(&topic).with_retry_topic(retries);
        open.with_backoff(&[1000, 1000, HOUR])
    };
    let missing = server.refusal(open(&unique("__topicwire.missing"))).await;
    assert_eq!(
        (missing.code(), &*reason(&missing)),
        (Code::NotFound, "TOPIC_NOT_FOUND")
    );
    for (partitions, settings, cause) in [
        (
            2,
            json!({"cleanup.policy": "compact,delete"}),
            "is compacted",
        ),
        (2, json!({"retention.ms": 2 * HOUR - 1}), "needs 7200000"),
        (1, json!({}), "needs 2 partitions"),
    ] {
        let retries = retry_topic(kafka, &unique("unfit"), partitions, settings).await;
        let status = server.refusal(open(&retries)).await;
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::FailedPrecondition, "RETRY_TOPIC_UNFIT")
        );
        assert!(status.message().contains(cause), "{status}");
    }
    for retention in [-1, 2 * HOUR as i64] {
        let retries =
            retry_topic(kafka, &unique("fit"), 2, json!({"retention.ms": retention})).await;
        server.open(open(&retries)).await.close().await;
    }
}

#[tokio::test]
async fn a_record_that_the_retry_topic_refuses_waits_in_place_and_a_deleted_one_is_created_again() {
    let (kafka, server, topic) = stage(1).await;
    let retries = retry_topic(kafka, &topic, 1, json!({"max.message.bytes": 2000})).await;
    let mut random = fastrand::Rng::with_seed(1);
    let incompressible = base64(Vec::from_iter((0..5000).map(|_| random.u8(..))));
    kafka
        .write(
            &topic,
            [json!({"value": incompressible}), json!({"size": 8})],
            json!({}),
        )
        .await;
    let session = server
        .open(of_topic(&topic).in_group(&topic).with_retry_topic(&retries))
        .await;
    session.receives(2).await;
    session.nack([1], |nack| nack.delay = millis(500)).await;
    assert_eq!(session.notice("RETRY_TOPIC_FAILED").await.offset, Some(0));
    let again = session.receives(3).await.records.remove(2).1;
    assert_eq!((again.offset(), again.retries, again.origin), (0, 1, None));
    session.ack([3]).await;

    kafka.delete(&retries).await;
    let is_gone = |history: &History| history.notices("RETRY_TOPIC_FAILED").len() == 2;
    session.until("it is missed", is_gone).await;
    session.nack([2], |nack| nack.delay = millis(HOUR)).await;
    commit_reaches(kafka, &topic, &[2, 0, 0, 0, 0]).await;
    assert_eq!(kafka.read(&retries).await.len(), 1);
}

#[tokio::test]
async fn a_foreign_record_is_passed_over_and_a_later_format_is_waited_at() {
    let (kafka, server, topic) = stage(1).await;
    let retries = retry_topic(kafka, &topic, 1, json!({})).await;
    let retry = |format: &str, group: &str| {
        let headers = [
            ("format", format),
            ("topic", &topic),
            ("partition", "0"),
            ("offset", "70"),
            ("group", group),
            ("attempts", "4"),
            ("due_ms", "0"),
        ];
        json!({"headers": headers.map(|(name, value)| json!([format!("topicwire.retry.{name}"), base64(value)]))})
    };
    let records = [
        json!({"size": 8}),
        retry("1", "other"),
        retry("1", &topic),
        retry("2", &topic),
    ];
    kafka.write(&retries, records, json!({})).await;
    // `start` is not for the retry topic.
    let open = of_topic(&topic).in_group(&topic).at_latest();
    let session = server.worker(open.with_retry_topic(&retries)).await;
    assert_eq!(session.notice("FOREIGN_RECORD").await.offset, Some(0));
    assert_eq!(session.notice("RECORD_UNREADABLE").await.offset, Some(3));
    assert_eq!(session.close().await.attempts(), [(70, 4)]);
    assert_eq!(kafka.offsets(&topic).await, [0, 3]);
}

#[tokio::test]
async fn ordered_keys_and_delays_beyond_retention_wait_in_place() {
    let kafka = Kafka::shared().await;
    let (server, topic) = (Server::start(kafka).await, unique("topic"));
    let brief = json!({"retention.ms": 2 * HOUR});
    kafka.create_with(&topic, 1, brief.clone()).await;
    let retries = retry_topic(kafka, &topic, 1, brief).await;
    let records = [
        json!({"size": 8}),
        json!({"key": base64("k")}),
        json!({"size": 8}),
    ];
    kafka.write(&topic, records, json!({})).await;
    let open = of_topic(&topic).in_group(&topic).with_retry_topic(&retries);
    let session = server.open(open.with(|open| open.one_per_key = true)).await;
    session.receives(3).await;
    session
        .nack([3], |nack| nack.delay = millis(HOUR + 1))
        .await;
    session.nack([1, 2], |nack| nack.delay = millis(HOUR)).await;
    session.close().await;
    assert_eq!(kafka.read(&retries).await.len(), 1);
    assert_eq!(kafka.offsets(&topic).await, [1, 0]);
}

#[tokio::test]
async fn a_seek_or_a_reset_moves_the_retry_topic_only_by_name() {
    let (kafka, server, topic) = stage(1).await;
    let retries = retry_topic(kafka, &topic, 1, json!({})).await;
    kafka.fill(&topic, [0], 2).await;
    let open = of_prefix(&topic)
        .in_group(&topic)
        .with_retry_topic(&retries);
    let session = Session::answering(server.channel(), open.with_backoff(&[HOUR]), |_| {
        Answer::Backoff
    });
    commit_reaches(kafka, &topic, &[2, 0]).await;
    let to = at(At::Latest(true));
    let seek = v1::Seek {
        position: to,
        all: true,
        ..Default::default()
    };
    session.ask(Command::Seek(seek)).await.unwrap();
    session.close().await;
    let reset = v1::ResetOffsetsRequest {
        position: to,
        ..resetting(&topic)
    };
    let of = |topics| v1::ResetOffsetsRequest {
        topics: Some(topics),
        ..reset.clone()
    };
    for request in [reset.clone(), of(matching(&format!("{topic}.*")))] {
        assert_eq!(server.reset(request).await.unwrap().len(), 1);
    }
    assert_eq!(kafka.offsets(&topic).await, [2, 0]);
    server.reset(of(names(&[&retries]))).await.unwrap();
    assert_eq!(kafka.offsets(&topic).await, [2, 2]);
}
