//! `ProduceRequest.encode`. Confluent's deserializers read our records in `decoding.rs`.

use serde_json::{Value, json};

use crate::support::*;

const ORDER: &str = r#"{"type": "record", "name": "Order", "fields": [{"name": "id", "type": "int"},
    {"name": "note", "type": ["null", "string"], "default": null}]}"#;

async fn stage_with_subject() -> (&'static Kafka, Server, String, MockRegistry) {
    let (kafka, registry, topic) = (
        Kafka::shared().await,
        MockRegistry::start().await,
        unique("topic"),
    );
    kafka.create(&topic, 1).await;
    registry.register(&format!("{topic}-value"), 1, "AVRO", ORDER);
    let server = Server::with(kafka, &["--schema-registry", &registry.url]).await;
    (kafka, server, topic, registry)
}

async fn produce(server: &Server, words: &str, input: &str) -> Result<(), String> {
    let mut command = server.cli(&format!("produce {words}"));
    let (succeeded, process) = Process::run(&mut command, input.as_bytes()).await;
    succeeded.then_some(()).ok_or_else(|| process.stderr())
}

async fn contents(kafka: &Kafka, topic: &str) -> Value {
    let content = |it: Value| json!([it["key"], it["value"], it["headers"]]);
    kafka.read(topic).await.into_iter().map(content).collect()
}

#[tokio::test]
async fn a_call_with_one_misfit_writes_nothing_and_a_new_schema_counts_at_once() {
    let (kafka, server, topic, registry) = stage_with_subject().await;
    let words = format!("--topic {topic} --encode --key k");
    let input = "{\"id\": 1}\r\n\n{\"id\": 2, \"size\": 3}\n";
    let refusal = produce(&server, &words, input).await.unwrap_err();
    assert!(
        refusal.contains("line 3") && refusal.contains("/size"),
        "{refusal}"
    );
    assert_eq!(contents(kafka, &topic).await, json!([]));

    let with_size = ORDER.replace(
        "}]}",
        r#"}, {"name": "size", "type": "int", "default": 0}]}"#,
    );
    registry.register(&format!("{topic}-value"), 2, "AVRO", &with_size);
    produce(&server, &words, "{\"id\": 2, \"size\": 3}")
        .await
        .unwrap();
    let written = json!([[base64("k"), base64(framed(2, &[4, 0, 6])), []]]);
    assert_eq!(contents(kafka, &topic).await, written);

    let decoded_key = format!("--topic {topic} --encode --key-separator =");
    let refusal = produce(&server, &decoded_key, r#"{"id":1}={"id": 1}"#)
        .await
        .unwrap_err();
    assert!(refusal.contains("the key is JSON"), "{refusal}");

    let missing = produce(&server, &format!("{words} --subject other"), "{}")
        .await
        .unwrap_err();
    assert!(
        missing.contains("SCHEMA_NOT_FOUND") && missing.contains("subject other"),
        "{missing}"
    );
    // An outage must not pass for a topic whose keys have no schema.
    registry.fail_with(Some(503));
    let fresh = Server::with(kafka, &["--schema-registry", &registry.url]).await;
    let down = produce(&fresh, &words, "{\"id\": 1}").await.unwrap_err();
    assert!(
        down.contains("REGISTRY_UNAVAILABLE") && down.contains(&registry.url),
        "{down}"
    );
    assert_eq!(contents(kafka, &topic).await, written);
}

#[tokio::test]
async fn whatever_consume_prints_is_written_as_the_same_record() {
    let (kafka, server, topic, registry) = stage_with_subject().await;
    registry.register(&format!("{topic}-key"), 2, "AVRO", r#""string""#);
    registry.add_avro(3, json!(["null", "int", "long"]));
    let message = "syntax = 'proto3'; message A {} message B { string n = 1; }";
    let guid = "/schemas/guids/07070707-0707-0707-0707-070707070707";
    registry.set(guid, json!({"schemaType": "PROTOBUF", "schema": message}));
    let by_guid = base64([&[1][..], &[7; 16], &[2, 2]].concat());
    let record = |key: &[u8], value: &[u8]| json!({"key": base64(key), "value": base64(value)});
    let key = framed(2, b"\x02k");
    let records = [
        record(&key, &framed(1, b"\x02\x02\x02\n")),
        record(b"plain", &framed(3, &[0])),
        record(b"\xff", &framed(3, &[4, 2])),
        record(&key, &framed(99, b"unknown")),
        record(&key, b"{\"plain\":  1.10}"),
        record(b"", b""),
        json!({"key": base64(&key), "value": null}),
        json!({"value": base64(b"\x0a\x01x"), "headers": [["__value_schema_id", by_guid], ["a", null]]}),
    ];
    kafka.write(&topic, records, json!({})).await;
    for flags in ["", "--decode", "--decode --encoding base64"] {
        let copy = unique("copy");
        kafka.create(&copy, 1).await;
        let consume = format!("consume --topic {topic} --to latest --format json {flags}");
        let (_, consumer) = Process::run(&mut server.cli(consume.trim()), b"").await;
        let lines = consumer.stdout().join("\n");
        produce(&server, &format!("--topic {copy} --input json"), &lines)
            .await
            .unwrap();
        assert_eq!(
            contents(kafka, &copy).await,
            contents(kafka, &topic).await,
            "{lines}"
        );
    }
}

#[tokio::test]
async fn outputs_wait_for_the_registry_and_a_misfit_fails_its_record() {
    for is_transactional in [false, true] {
        let (kafka, server, topic, registry) = stage_with_subject().await;
        let [source, dead] = ["source", "dead"].map(unique);
        kafka.create(&source, 1).await;
        kafka.fill(&source, [0], 3).await;
        let open = of_topic(&source)
            .in_group(&source)
            .with_dead_letters(1, &dead)
            .with(|open| {
                open.set_ack_mode(v1::AckMode::Manual);
                open.transactional = is_transactional;
            });
        let session = server.open(open).await;
        let history = session.receives(3).await;
        registry.fail_with(Some(503));
        let outputs = [
            &[r#"{"id": 1}"#][..],
            &[r#"{"id": 2}"#, "{}"],
            &[r#"{"id": 3}"#],
        ];
        for ((_, record), values) in history.records.iter().zip(outputs) {
            let output = |value: &&str| v1::NewRecord {
                value: Some(v1::new_record::Value::ValueText((*value).into())),
                ..Default::default()
            };
            let produce = vec![v1::ProduceRequest {
                topic: topic.clone(),
                records: values.iter().map(output).collect(),
                encode: Some(v1::Encode::default()),
            }];
            let ack = v1::Ack {
                ids: vec![record.id],
                produce,
                ..Default::default()
            };
            session.send(Command::Ack(ack), "").await;
        }
        let path = format!("/subjects/{topic}-value/versions/latest");
        eventually("it has tried twice", async || {
            registry.requests_for(&path) >= 2
        })
        .await;
        registry.fail_with(None);
        eventually("all are settled", async || {
            kafka.offsets(&source).await == [3]
        })
        .await;
        let written = [2, 6].map(|id| json!([null, base64(framed(1, &[id, 0])), []]));
        assert_eq!(contents(kafka, &topic).await, json!(written));
        assert_eq!(kafka.read(&dead).await.len(), 1);
    }
}
