//! Produce.

use serde_json::json;
use tonic::Code;

use crate::support::{
    v1::{
        NewRecord, header,
        new_record::{Key, Value},
    },
    *,
};

fn of_size(size: usize, partition: i32) -> NewRecord {
    NewRecord {
        value: Some(Value::ValueBytes(vec![0; size].into())),
        partition: Some(partition),
        ..Default::default()
    }
}

#[tokio::test]
async fn java_reads_what_was_produced_intact_and_in_order() {
    let (kafka, server, topic) = stage(1).await;
    let header = |value| v1::Header {
        raw_key: Default::default(),
        key: "h".into(),
        value,
    };
    let now = jiff::Timestamp::now().as_millisecond();
    let record = |key, value, headers| NewRecord {
        key,
        value,
        headers,
        partition: None,
        encode: None,
        timestamp_ms: Some(now),
    };
    let records = vec![
        record(
            None,
            None,
            vec![
                header(None),
                header(Some(header::Value::ValueText("".into()))),
            ],
        ),
        record(
            Some(Key::KeyText("".into())),
            Some(Value::ValueBytes("".into())),
            vec![],
        ),
        record(
            Some(Key::KeyBytes(vec![0xff].into())),
            Some(Value::ValueText("é".into())),
            vec![],
        ),
    ];
    let results = server.produce(&topic, records).await.unwrap();
    assert_eq!(
        Vec::from_iter(results.iter().map(|result| result.offset)),
        [Some(0), Some(1), Some(2)]
    );
    let read = |offset, key, value, headers| json!({"partition": 0, "offset": offset, "timestamp": now, "key": key, "value": value, "headers": headers});
    let expected = [
        read(0, None, None, json!([["h", null], ["h", ""]])),
        read(1, Some(base64("")), Some(base64("")), json!([])),
        read(2, Some(base64([0xff])), Some(base64("é")), json!([])),
    ];
    assert_eq!(kafka.read(&topic).await, expected);
}

#[tokio::test]
async fn keys_land_where_javas_do_also_after_the_topic_grows() {
    let (kafka, server, topic) = stage(7).await;
    let keys = Vec::from_iter((0..100).map(|length| "ké".repeat(length)));
    let agree = async || {
        let keyed = |key: &String| NewRecord {
            key: Some(Key::KeyText(key.clone())),
            ..Default::default()
        };
        let ours = server
            .produce(&topic, keys.iter().map(keyed).collect())
            .await
            .unwrap();
        let javas = kafka
            .write(
                &topic,
                keys.iter().map(|key| json!({"key": base64(key)})),
                json!({}),
            )
            .await;
        ours.iter()
            .map(|history| history.partition())
            .eq(javas.iter().map(|result| result.0))
    };
    assert!(agree().await);
    kafka.grow(&topic, 11).await;
    server.produce(&topic, vec![of_size(1, 10)]).await.unwrap();
    assert!(agree().await);
}

#[tokio::test]
async fn a_record_fails_alone_and_the_call_fails_when_all_do() {
    let (kafka, server, topic) = stage(1).await;
    let records = vec![
        of_size(1, 0),
        of_size(2 << 20, 0),
        of_size(1, 5),
        of_size(1, 0),
    ];
    let results = server.produce(&topic, records).await.unwrap();
    let outcomes = results.iter().map(|result| {
        (
            result.offset,
            result.problem.as_ref().map(|problem| &*problem.reason),
            result.maybe_written,
        )
    });
    let expected = [
        (Some(0), None, false),
        (None, Some("RECORD_TOO_LARGE"), false),
        (None, Some("PARTITION_NOT_FOUND"), false),
        (Some(1), None, false),
    ];
    assert_eq!(Vec::from_iter(outcomes), expected);

    for (topic, records, code, expected) in [
        (
            &*topic,
            vec![of_size(2 << 20, 0)],
            Code::InvalidArgument,
            "RECORD_TOO_LARGE",
        ),
        (
            &topic,
            vec![of_size(1, 5)],
            Code::NotFound,
            "PARTITION_NOT_FOUND",
        ),
        (
            &topic,
            vec![of_size(1, 0), of_size(1, -1)],
            Code::InvalidArgument,
            "INVALID_ARGUMENT",
        ),
        (&topic, vec![], Code::InvalidArgument, "INVALID_ARGUMENT"),
        (
            "absent",
            vec![of_size(1, 0)],
            Code::NotFound,
            "TOPIC_NOT_FOUND",
        ),
    ] {
        let status = server.produce(topic, records).await.unwrap_err();
        assert_eq!((status.code(), &*reason(&status)), (code, expected));
    }
    assert_eq!(kafka.read(&topic).await.len(), 2);
}

#[tokio::test]
async fn calls_that_overlap_each_get_their_own_results() {
    let (kafka, server, topic) = stage(3).await;
    let call = async |caller: usize| {
        let record = |index| NewRecord {
            key: Some(Key::KeyText(format!("{caller}-{index}"))),
            // The last has no such partition.
            ..of_size(1, if index == caller { 3 } else { index as i32 % 3 })
        };
        let records = (0..=caller).map(record).collect();
        (caller, server.produce(&topic, records).await.unwrap())
    };
    let calls = futures_util::future::join_all((1..40).map(call)).await;
    let stored = kafka.read(&topic).await;
    assert_eq!(stored.len(), (1..40).sum::<usize>());
    for (caller, mut results) in calls {
        let refusal = results.pop().unwrap().problem.unwrap();
        assert_eq!(refusal.reason, "PARTITION_NOT_FOUND");
        assert_eq!(results.len(), caller);
        for (index, result) in results.iter().enumerate() {
            let key = base64(format!("{caller}-{index}"));
            let record = stored.iter().find(|written| written["key"] == key).unwrap();
            let place = json!([record["partition"], record["offset"]]);
            assert_eq!(place, json!([result.partition, result.offset]));
        }
    }
}

#[tokio::test]
async fn a_topic_takes_records_as_soon_as_it_is_created_again() {
    let (kafka, server, topic) = stage(1).await;
    for _ in 0..3 {
        let results = server
            .produce(&topic, vec![of_size(1, 0); 2])
            .await
            .unwrap();
        assert_eq!(results[1].offset, Some(1));
        kafka.delete(&topic).await;
        kafka.create(&topic, 1).await;
    }
}

fn keyed(key: Option<String>, size: usize) -> NewRecord {
    NewRecord {
        key: key.map(Key::KeyText),
        ..of_size(size, 0)
    }
}

/// One cluster where the account may read topics' settings, and one topic where it may not.
async fn topics_with(settings: serde_json::Value) -> (Kafka, Server, [&'static str; 2]) {
    let kafka = Kafka::start(&AUTHORIZER).await;
    for topic in ["described", "hidden"] {
        kafka.create_with(topic, 1, settings.clone()).await;
    }
    kafka.deny("describe_configs", "topic", "hidden").await;
    let server = Server::start(&kafka).await;
    (kafka, server, ["described", "hidden"])
}

#[tokio::test]
async fn small_records_fit_a_small_topic_limit_in_order() {
    let (kafka, server, topics) = topics_with(json!({"max.message.bytes": 65_536})).await;
    let keys = Vec::from_iter((0..500).map(|index| index.to_string()));
    let write_all = async |topic: &str| {
        let records = keys.iter().map(|key| keyed(Some(key.clone()), 1000));
        let results = server.produce(topic, records.collect()).await.unwrap();
        assert!(
            results.iter().all(|result| result.problem.is_none()),
            "{topic}"
        );
        let stored = kafka.read(topic).await;
        let last = stored[stored.len() - keys.len()..]
            .iter()
            .map(|record| record["key"].clone());
        assert!(last.eq(keys.iter().map(base64)), "{topic}");
    };
    for topic in topics {
        write_all(topic).await;
    }
    kafka
        .create_with("tiny", 1, json!({"max.message.bytes": 2000}))
        .await;
    write_all("tiny").await;
}

#[tokio::test]
async fn one_callers_refused_records_fail_no_other_call() {
    let settings = json!({"cleanup.policy": "compact", "message.timestamp.after.max.ms": 60_000});
    let (kafka, server, topics) = topics_with(settings).await;
    for topic in topics {
        let call = async |index: usize| {
            let mut record = keyed((index % 4 != 1).then(|| index.to_string()), 10);
            record.timestamp_ms = (index % 4 == 2).then_some(i64::MAX / 2);
            server.produce(topic, vec![record]).await
        };
        let outcomes = futures_util::future::join_all((0..120).map(call)).await;
        for (index, outcome) in outcomes.into_iter().enumerate() {
            match index % 4 {
                1 => assert!(outcome.unwrap_err().message().contains("has no key")),
                2 => assert!(outcome.unwrap_err().message().contains("timestamp")),
                _ => assert_eq!(outcome.unwrap()[0].problem, None),
            }
        }
        assert_eq!(kafka.read(topic).await.len(), 60);
    }
}
