//! How fast records are decoded, beside the same records as bytes.

use std::time::Instant;

use prost::encoding::{encode_varint, int64, string};
use rdkafka::producer::{BaseRecord, Producer};
use serde_json::json;

use crate::{
    client::{ack, next_batch, subscribe},
    drain::large,
    figures::{figure, heading, verdict},
    native::{native_producer, send},
    support::*,
};

const COUNT: usize = 1_000_000;
const FIELDS: u32 = 12;

/// Six strings of 20 bytes and six numbers, in Avro, Protobuf and JSON, whose ids are 1 to 3.
/// Their subjects are those numbers too.
pub fn values(registry: &MockRegistry) -> [(&'static str, Vec<u8>); 3] {
    let (text, number) = ("a string of 20 bytes".to_owned(), 1_234_567);
    let (mut avro, mut protobuf, mut object) = (Vec::new(), vec![0], json!({}));
    let (mut avro_fields, mut proto_fields) = (Vec::new(), String::new());
    let mut properties = json!({});
    for field in 1..=FIELDS {
        let (name, is_text) = (format!("field_{field}"), field % 2 == 0);
        avro_fields.push(json!({"name": name, "type": if is_text { "string" } else { "long" }}));
        proto_fields += &format!(
            "{} {name} = {field};",
            if is_text { "string" } else { "int64" }
        );
        properties[&name] = json!({"type": if is_text { "string" } else { "integer" }});
        if is_text {
            encode_varint(text.len() as u64 * 2, &mut avro);
            avro.extend(text.as_bytes());
            string::encode(field, &text, &mut protobuf);
            object[name] = json!(text);
        } else {
            encode_varint(number as u64 * 2, &mut avro);
            int64::encode(field, &number, &mut protobuf);
            object[name] = json!(number);
        }
    }
    let record = json!({"type": "record", "name": "R", "fields": avro_fields});
    registry.register("1", 1, "AVRO", &record.to_string());
    let message = format!("syntax = 'proto3'; message R {{ {proto_fields} }}");
    registry.register("2", 2, "PROTOBUF", &message);
    let typed = json!({"title": "R", "type": "object", "properties": properties});
    registry.register("3", 3, "JSON", &typed.to_string());
    [
        ("Avro", framed(1, &avro)),
        ("Protobuf", framed(2, &protobuf)),
        ("JSON Schema", framed(3, object.to_string().as_bytes())),
    ]
}

/// Returns a new topic that is full of this value.
pub async fn fill(kafka: &Kafka, value: &[u8]) -> String {
    let (topic, producer) = (unique("encoded"), native_producer(kafka, &[]));
    kafka.create(&topic, 6).await;
    tokio::task::block_in_place(|| {
        (0..COUNT).for_each(|_| send::<str>(&producer, BaseRecord::to(&topic).payload(value)));
        producer.flush(WAIT_TIMEOUT).unwrap();
    });
    topic
}

async fn rate(server: &Server, open: v1::Open) -> f64 {
    let decodes = open.decode;
    let began = Instant::now();
    let (commands, mut events) = subscribe(server, open).await;
    let mut left = COUNT;
    while left > 0 {
        let batch = next_batch(&mut events).await;
        let is_decoded = |record: &v1::ConsumedRecord| {
            (record.value_decoding.as_ref()).is_some_and(|decoding| decoding.problem.is_none())
        };
        assert!(
            batch
                .records
                .iter()
                .all(|record| is_decoded(record) == decodes)
        );
        left -= batch.records.len();
        ack(&commands, &batch).await;
    }
    COUNT as f64 / began.elapsed().as_secs_f64() / 1e6
}

pub async fn run(kafka: &Kafka) {
    heading("Decoding records of 12 fields, millions a second");
    let registry = MockRegistry::start().await;
    let server = Server::with(kafka, &["--schema-registry", &registry.url]).await;
    for (format, value) in values(&registry) {
        let topic = fill(kafka, &value).await;
        let open = of_topic(&topic).at_earliest().with(|open| {
            open.window = Some(large());
            open.set_ack_mode(v1::AckMode::Manual);
        });
        let (mut as_bytes, mut decoded) = (Vec::new(), Vec::new());
        for _ in 0..5 {
            as_bytes.push(rate(&server, open.clone()).await);
            decoded.push(rate(&server, open.clone().decoded()).await);
        }
        figure(
            &format!("baseline: {format} of {} B, as bytes", value.len()),
            as_bytes,
        );
        let rate = figure("  decoded", decoded);
        if format == "Protobuf" {
            verdict("millions a second (0.4)", rate, |rate| rate >= 0.4);
        }
        kafka.delete(&topic).await;
    }
}
