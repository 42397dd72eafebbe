//! Records arrive as Kafka's own consumer sees them.

use serde_json::json;

use crate::support::{
    v1::consumed_record::{Key, Value},
    *,
};

#[tokio::test]
async fn null_empty_and_binary_parts_arrive_intact_under_every_codec() {
    let (kafka, server, topic) = stage(1).await;
    let binary = base64(b"\xff\0\xfe");
    let text = base64("naïve\0");
    let headers = json!([["h", text], ["h", null], ["", ""], ["é", binary]]);
    let records = [
        json!({"key": null, "value": null}),
        json!({"key": "", "value": "", "timestamp": 0}),
        json!({"key": binary, "value": text, "headers": headers}),
        json!({"key": text, "size": 100_000}),
    ];
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        kafka
            .write(
                &topic,
                records.clone(),
                json!({"compression.type": codec, "linger.ms": 500}),
            )
            .await;
    }
    // Java cannot write this: null key and value, and one header named by the bytes 61 ff.
    let record = base64([20, 0, 0, 0, 1, 1, 2, 4, 0x61, 0xff, 1]);
    assert_eq!(
        kafka
            .ask(json!({"op": "forge", "topic": topic, "record": record}))
            .await,
        0
    );

    let native = kafka.read(&topic).await;
    assert_eq!(native.len(), 21);
    for as_text in [false, true] {
        let open = of_topic(&topic)
            .at_earliest()
            .to_the_end()
            .with(|open| open.text = as_text);
        let history = server.open(open).await.finish().await;
        assert!(
            history.as_native() == native,
            "{:.2000}",
            json!(history.as_native()).to_string()
        );
        let forged = &history.records[20].1.headers[0];
        assert_eq!(
            (&*forged.key, &forged.raw_key[..]),
            ("a\u{fffd}", &b"a\xff"[..])
        );
        let mixed = &history.records[2].1;
        assert!(matches!(mixed.key, Some(Key::KeyBytes(_))));
        assert_eq!(matches!(mixed.value, Some(Value::ValueText(_))), as_text);
    }
}

#[tokio::test]
async fn a_record_too_large_holds_only_its_partition_and_arrives_with_a_raised_limit() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let topic = unique("topic");
    let group = unique("group");
    kafka
        .create_with(&topic, 2, json!({"max.message.bytes": 8 << 20}))
        .await;
    let records = [1, 5 << 20, 1].map(|size| json!({"partition": 0, "size": size}));
    kafka.write(&topic, records, json!({})).await;

    let session = server.worker(of_topic(&topic).in_group(&group)).await;
    let notice = session.notice("RECORD_TOO_LARGE").await;
    assert_eq!(
        (&notice.topic, notice.partition, notice.offset),
        (&topic, Some(0), Some(1))
    );
    kafka.fill(&topic, [1], 2).await;
    session.receives(3).await;
    assert_eq!(session.close().await.records.len(), 3);
    assert_eq!(kafka.offsets(&group).await, [1, 2]);

    let raised = of_topic(&topic)
        .in_group(&group)
        .windowed(|window| window.max_message_bytes = 6 << 20);
    assert_eq!(
        server
            .worker(raised.to_the_end())
            .await
            .finish()
            .await
            .offsets(),
        [1, 2]
    );
}

#[tokio::test]
async fn batches_fit_a_small_receive_limit() {
    let (kafka, server, topic) = stage(1).await;
    let record = |size| json!({"size": size, "key": "", "headers": [["a", ""], ["b", null]]});
    kafka.write(&topic, (0..880).map(record), json!({})).await;
    let open = of_topic(&topic)
        .at_earliest()
        .windowed(|window| window.max_message_bytes = 1024);
    assert_eq!(
        server
            .open(open.to_the_end())
            .await
            .finish()
            .await
            .records
            .len(),
        880
    );
}

#[tokio::test]
async fn open_and_aborted_transactions_show_only_with_read_uncommitted() {
    let (kafka, server, topic) = stage(1).await;
    kafka.end(kafka.begin(&topic, 1).await, false).await;
    let pending = kafka.begin(&topic, 2).await;
    let all = of_topic(&topic).at_earliest().to_the_end();
    let uncommitted = all.clone().with(|open| open.read_uncommitted = true);
    assert_eq!(
        server.open(uncommitted).await.finish().await.offsets(),
        [0, 2, 3]
    );
    assert!(server.open(all).await.finish().await.records.is_empty());

    // Latest is before the open transaction, or its records would be missed.
    let session = server
        .open(of_topic(&topic).in_group(&unique("group")).at_latest())
        .await;
    kafka.end(pending, true).await;
    assert_eq!(session.receives(2).await.offsets(), [2, 3]);
}
