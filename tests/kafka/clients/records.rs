//! What a handler is given, and when.

use itertools::Itertools;
use serde_json::json;

use super::driver::Driver;
use crate::support::*;

fn hex(text: &str) -> String {
    format!("x{:02x}", text.bytes().format(""))
}

pub async fn records_are_as_written_and_can_be_made_by_hand(language: Language) {
    let (kafka, _, topic) = stage(1).await;
    let registry = MockRegistry::start().await;
    registry.add_avro(
        9,
        json!({"type": "record", "name": "R", "fields": [{"name": "n", "type": "string"}]}),
    );
    let server = Server::with(kafka, &["--schema-registry", &registry.url]).await;
    let run = async |arguments: &str| {
        Driver::start(language, &server.address, &topic, arguments)
            .await
            .finish()
            .await
    };
    assert_eq!(
        run("by_hand").await,
        ["7 test 0 0 0 1 x x76 order=x37,traceparent=x74 t -"]
    );
    assert_eq!(run("produce").await, ["0 1", &topic]);
    let written = kafka.read(&topic).await.into_iter();
    let written = written.map(|record| json!([record["key"], record["value"], record["headers"]]));
    assert_eq!(
        Vec::from_iter(written),
        [
            json!([null, "", [["a", null], ["a", ""]]]),
            json!([base64("é"), null, []])
        ]
    );

    let avro = json!({"key": "", "value": base64(framed(9, b"\x02x")), "headers": [["traceparent", base64("00-1")]]});
    kafka.write(&topic, [avro], json!({})).await;
    let expected = [
        // An empty value cannot be decoded, which shows as the schema id 0.
        format!("- {topic} 0 0 0 1 null x a=null,a=x - 0"),
        format!("- {topic} 0 1 0 1 {} null - - -", hex("é")),
        format!(
            "- {topic} 0 2 0 1 x {} traceparent={} 00-1 9",
            hex(r#"{"n":"x"}"#),
            hex("00-1")
        ),
    ];
    assert_eq!(
        run(&format!("group={topic} decode stop_at_end")).await,
        expected
    );
}

pub async fn a_decoded_record_is_forwarded_with_every_digit(language: Language) {
    let (kafka, _, topic) = stage(1).await;
    let (registry, copy) = (MockRegistry::start().await, unique("copy"));
    kafka.create(&copy, 1).await;
    registry.add_avro(1, json!("long"));
    registry.register(&format!("{copy}-value"), 2, "AVRO", r#""long""#);
    let mut payload = Vec::new();
    prost::encoding::encode_varint(7_215_609_384_756_102_937 * 2, &mut payload);
    kafka
        .write(
            &topic,
            [text_record(0, "key", framed(1, &payload))],
            json!({}),
        )
        .await;
    let server = Server::with(kafka, &["--schema-registry", &registry.url]).await;
    let arguments = format!("group={topic} decode stop_at_end output={copy} encode");
    Driver::start(language, &server.address, &topic, &arguments)
        .await
        .finish()
        .await;
    let written = &kafka.read(&copy).await[0];
    assert_eq!(
        json!([written["key"], written["value"]]),
        json!([base64("key"), base64(framed(2, &payload))])
    );
}

pub async fn a_batch_waits_for_its_size_or_its_time_and_a_batch_job_finishes(language: Language) {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..25).await;
    // The work takes longer than a drain would wait.
    let arguments = format!(
        "group={topic} batch_size=10 batch_wait_ms=2000 work_ms=600 drain_timeout_ms=1000 stop_at_end"
    );
    let mut job = Driver::start(language, &server.address, &topic, &arguments).await;
    job.finish().await;
    assert_eq!(job.orders(), Vec::from_iter(0..25));
    assert_eq!(job.column(5), [[10; 20].as_slice(), &[5; 5]].concat());
    assert_eq!(kafka.offsets(&topic).await, [25]);
}

pub async fn a_queues_long_job_is_extended_up_to_its_limit(language: Language) {
    let (kafka, server, topic) = stage(1).await;
    let (queue, dead) = (kafka.create_queue(json!({})).await, unique("dead"));
    kafka.create(&dead, 1).await;
    kafka.write_orders(&topic, 0..1).await;
    let common = format!("ack_timeout_ms=4000 max_attempts=1 dead_letter_topic={dead}");
    let start = async |more| {
        Driver::start(
            language,
            &server.address,
            &topic,
            &format!("{common} {more}"),
        )
        .await
    };
    let mut patient = start(format!("queue={queue} work_ms=9000")).await;
    let mut limited = start(format!(
        "group={topic} work_ms=600000 max_processing_ms=1000"
    ))
    .await;
    kafka.empties_queue(&queue).await;
    eventually("it is a dead letter", async || {
        !kafka.read(&dead).await.is_empty()
    })
    .await;
    patient.stop().await;
    limited.stop().await;
    assert_eq!((patient.logged("began"), patient.orders()), (1, vec![0]));
    assert_eq!(
        (limited.logged("was cancelled"), limited.orders()),
        (1, vec![])
    );
    assert!(origin(&kafka.read(&dead).await[0], "reason").contains("took longer"));
}
