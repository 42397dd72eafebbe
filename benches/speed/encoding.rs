//! How fast JSON is encoded and written, beside confluent-kafka's serializers and producer.

use crate::{
    decoding::values,
    figures::{figure, heading, verdict},
    produce::copies_by_calls,
    support::*,
};

const COUNT: usize = 500_000;

pub async fn run(kafka: &Kafka) {
    heading("Encoding and writing records of 12 fields, thousands a second");
    let registry = MockRegistry::start().await;
    let server = Server::with(kafka, &["--schema-registry", &registry.url]).await;
    let values = values(&registry);
    let json = String::from_utf8(values[2].1[framed(3, b"").len()..].to_vec()).unwrap();
    for ((format, encoded), id) in values.iter().zip(1..) {
        let (topic, subject) = (unique("encoded"), format!("{id}"));
        kafka.create(&topic, 6).await;
        let ours = async |value: &[u8], encode| {
            let value = Some(v1::new_record::Value::ValueBytes(value.to_vec().into()));
            let record = v1::NewRecord {
                value,
                ..Default::default()
            };
            1e3 * copies_by_calls(&server, &topic, COUNT, record, encode).await
        };
        let arguments = [&*kafka.address, &registry.url, &topic, &subject, &json];
        let choice = v1::SchemaChoice {
            subject: subject.clone(),
            ..Default::default()
        };
        let encode = v1::Encode {
            key: None,
            value: Some(choice),
        };
        let [mut encoding, mut as_bytes, mut serializer, mut producer] =
            [(); 4].map(|()| Vec::new());
        for _ in 0..5 {
            encoding.push(ours(json.as_bytes(), Some(encode.clone())).await);
            as_bytes.push(ours(encoded, None).await);
            let theirs = python_witness("serializer_speed.py", &arguments)
                .await
                .remove(0);
            serializer.push(theirs["alone"].as_f64().unwrap() / 1e3);
            producer.push(theirs["with_producer"].as_f64().unwrap() / 1e3);
        }
        let rate = figure(&format!("{format}: Produce with `encode`"), encoding);
        figure("  baseline: Produce of the encoded bytes", as_bytes);
        figure("  baseline: confluent-kafka's serializer alone", serializer);
        let peer = figure("  baseline: that serializer and its producer", producer);
        verdict(
            "times the serializer and its producer (2)",
            rate / peer,
            |ratio| ratio >= 2.0,
        );
        kafka.delete(&topic).await;
    }
}
