//! `Open.decode`.

use serde_json::{Value, json};
use tonic::Code;

use crate::{
    security::{
        issuer::{CLIENT_SECRET, Provider, SigningKey},
        pki::{Folder, Holder, STORE_PASSWORD},
    },
    support::*,
};

/// `{"n": "x"}` in [`one_field`].
const X: &[u8] = b"\x02x";

fn one_field() -> Value {
    json!({"type": "record", "name": "R", "fields": [{"name": "n", "type": "string"}]})
}

async fn stage_with_mock() -> (&'static Kafka, Server, String, MockRegistry) {
    let kafka = Kafka::shared().await;
    let registry = MockRegistry::start().await;
    registry.add_avro(1, one_field());
    let topic = unique("topic");
    kafka.create(&topic, 1).await;
    let server = Server::with(kafka, &["--schema-registry", &registry.url]).await;
    (kafka, server, topic, registry)
}

async fn write_values(kafka: &Kafka, topic: &str, values: impl IntoIterator<Item = Vec<u8>>) {
    let records = values.into_iter().map(|value| text_record(0, "key", value));
    kafka
        .write(topic, records, json!({"compression.type": "lz4"}))
        .await;
}

/// Each value's JSON, or the reason that it has none.
fn outcomes(history: &History) -> Vec<String> {
    let outcome = |(_, record): &(_, v1::ConsumedRecord)| match (
        record.value_decoding.clone().unwrap().problem,
        &record.value,
    ) {
        (None, Some(v1::consumed_record::Value::ValueText(json))) => json.clone(),
        (problem, _) => problem.unwrap().reason,
    };
    history.records.iter().map(outcome).collect()
}

async fn printed(server: &Server, words: &str) -> Vec<Value> {
    let (succeeded, process) = Process::run(&mut server.cli(words), b"").await;
    assert!(succeeded);
    process.objects()
}

#[tokio::test]
async fn confluents_records_keep_their_values_both_ways_through_a_secured_registry() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    kafka.create(&topic, 1).await;
    let (_registry, url) = real_registry().await;
    let expected = python_witness("serializers.py", &[&kafka.address, &url, &topic]).await;

    let (folder, authority) = (Folder::new(), Holder::authority());
    let authorities = folder.write("ca.pem", authority.pem());
    let bundle = folder.write("registry.pem", authority.issue("registry").bundle());
    let store = folder.write("client.p12", authority.issue("topicwire").pkcs12());
    let address = format!("127.0.0.1:{}", free_port());
    let (origin, path) = url.split_at(url.find("/apis").unwrap());
    let site = format!(
        "server {{ listen {address} ssl; ssl_certificate {bundle}; ssl_certificate_key {bundle};
        ssl_client_certificate {authorities}; ssl_verify_client on;
        if ($http_authorization != 'Basic {}') {{ return 401; }}
        location / {{ proxy_set_header Authorization ''; proxy_pass {origin}; }} }}",
        base64("key:hunter2")
    );
    let _nginx = Nginx::with_site(address.clone(), &site).await;
    let settings = |secret| {
        let text = format!(
            "schema.registry.url=https://127.0.0.1:{},https://{address}{path}/
            basic.auth.credentials.source=USER_INFO
            basic.auth.user.info=key:{secret}
            schema.registry.ssl.truststore.location={authorities}
            schema.registry.ssl.keystore.location={store}
            schema.registry.ssl.keystore.password={STORE_PASSWORD}",
            free_port()
        );
        folder.write(secret, text)
    };
    let server = Server::with(kafka, &["--kafka-config", &settings("hunter2")]).await;
    let consume =
        format!("consume --topic {topic} --from earliest --stop-at-end --decode --format json");
    let summary = |line: &Value| {
        let decoding = &line["value_decoding"];
        assert_eq!(decoding["problem"], Value::Null);
        json!({"key": line["key"], "value": line["value"], "id": decoding["schema_id"], "type_name": decoding["type_name"]})
    };
    assert_eq!(expected.len(), 11);
    assert_eq!(
        Vec::from_iter(printed(&server, &consume).await.iter().map(summary)),
        expected
    );

    let copy = unique("copy");
    kafka.create(&copy, 1).await;
    let (_, consumer) = Process::run(&mut server.cli(&consume), b"").await;
    let lines = consumer.stdout().join("\n");
    let mut produce = server.cli(&format!("produce --topic {copy} --input json"));
    let (succeeded, process) = Process::run(&mut produce, lines.as_bytes()).await;
    assert!(succeeded, "{}", process.stderr());
    let read = python_witness("serializers.py", &[&kafka.address, &url, &topic, &copy]).await;
    assert_eq!(read, expected);

    for (flags, offsets) in [
        ("--key order-1", &[3][..]),
        ("--where /address/country=NO --where /note=5", &[2]),
        ("--where /status=STATUS_UNSPECIFIED", &[6]),
        ("--where /items/0/quantity=9223372036854775808", &[5]),
    ] {
        let found = printed(&server, &format!("{consume} {flags}")).await;
        assert_eq!(
            Vec::from_iter(found.iter().map(|line| line["offset"].clone())),
            offsets,
            "{flags}"
        );
    }

    let mut check = topicwire();
    check.args([
        "check",
        "--bootstrap-server",
        &kafka.address,
        "--kafka-config",
        &settings("wrong"),
    ]);
    assert!(
        Process::output(&mut check)
            .await
            .unwrap_err()
            .contains("HTTP 401; check basic.auth")
    );
    assert!(!server.process.stderr().contains("hunter2"));
}

#[tokio::test]
async fn what_cannot_be_decoded_comes_with_its_bytes_and_its_id_is_asked_for_once() {
    let (kafka, server, topic, registry) = stage_with_mock().await;
    registry.add_avro(2, json!({"type": "nonsense"}));
    registry.add_avro(3, json!({"type": "array", "items": "null"}));
    let reference = json!({"name": "R", "subject": "../../config?", "version": 1});
    registry.set(
        "/schemas/ids/4",
        json!({"schema": "\"R\"", "references": [reference]}),
    );
    registry.add_avro(5, json!({"type": "string", "doc": "x".repeat(9 << 20)}));
    let mut cases = vec![
        (framed(1, b"\x08x"), "UNDECODABLE"),
        (framed(2, X), "SCHEMA_UNUSABLE"),
        (framed(3, b"\xfe\xff\xff\xff\x0f"), "UNDECODABLE"),
        (framed(4, X), "SCHEMA_NOT_FOUND"),
        (framed(5, X), "SCHEMA_UNUSABLE"),
        (b"plain text".into(), "UNDECODABLE"),
    ];
    cases.extend(vec![(framed(99, X), "SCHEMA_NOT_FOUND"); 500]);
    let good = [framed(1, b"\x02y"), framed(1, X)];
    write_values(
        kafka,
        &topic,
        cases.iter().map(|case| case.0.clone()).chain(good),
    )
    .await;

    let group = unique("group");
    let open = of_topic(&topic)
        .in_group(&group)
        .decoded()
        .where_field("/n", "x");
    let history = server.worker(open.to_the_end()).await.finish().await;
    let expected = Vec::from_iter(cases.iter().map(|case| case.1).chain([r#"{"n":"x"}"#]));
    assert_eq!(outcomes(&history), expected);
    assert_eq!(
        history.as_native()[..cases.len()],
        kafka.read(&topic).await[..cases.len()]
    );
    assert_eq!(kafka.offsets(&group).await, [508]);
    assert_eq!(registry.requests_for("/schemas/ids/99"), 1);
    assert_eq!(
        registry.requests_for("/subjects/%2E%2E%2F%2E%2E%2Fconfig%3F/versions/1"),
        1
    );
}

#[tokio::test]
async fn a_key_is_decoded_only_if_its_schema_is_tied_to_the_topic_and_a_lookup_names_its_subject() {
    let (kafka, server, topic, registry) = stage_with_mock().await;
    // The plain number 25264389 begins as a key with the schema 1 would.
    let plain = 25_264_389_i64.to_be_bytes();
    registry.add_avro(1, json!("long"));
    registry.register(&format!("{topic}-key"), 2, "AVRO", r#""long""#);
    registry.add_avro(3, json!("long"));
    let in_context = format!("/schemas/ids/3?subject={topic}-value");
    registry.set(&in_context, json!({"schema": one_field().to_string()}));
    let keys = [plain.to_vec(), framed(2, &plain[5..]), framed(1, b"\x02")];
    let records = keys
        .iter()
        .map(|key| json!({"key": base64(key), "value": base64(framed(3, X))}));
    kafka.write(&topic, records, json!({})).await;
    let consume = format!("consume --topic {topic} --to latest --decode --format json");
    let lines = printed(&server, &consume).await;
    let summary = |line: &Value| {
        json!([
            line["key"].as_i64(),
            line["key_decoding"]["problem"]["reason"],
            line["value"]["n"]
        ])
    };
    assert_eq!(
        Value::from_iter(lines.iter().map(summary)),
        json!([
            [null, null, "x"],
            [-41025, null, "x"],
            [null, "SCHEMA_NOT_FOUND", "x"]
        ])
    );
    assert_eq!(lines[0]["key_base64"], base64(plain));
}

#[tokio::test]
async fn a_session_waits_for_a_registry_that_is_down_and_still_takes_commands() {
    let (kafka, server, topic, registry) = stage_with_mock().await;
    let group = unique("group");
    let open = of_topic(&topic).in_group(&group).decoded();
    let session = server.worker(open.clone()).await;
    // The second is a proxy with nothing behind it.
    for (id, status) in [(1, 503), (2, 404), (3, 401)] {
        registry.add_avro(id, one_field());
        registry.fail_with(Some(status));
        write_values(kafka, &topic, [framed(id, X), framed(1, X)]).await;
        let has_notice =
            |history: &History| history.notices("REGISTRY_UNAVAILABLE").len() == id as usize;
        session.until("a notice", has_notice).await;
        session.commit().await;
        assert_eq!(kafka.offsets(&group).await, [2 * i64::from(id - 1)]);
        if id < 3 {
            registry.fail_with(None);
            session.receives(2 * id as usize).await;
        }
    }
    assert_eq!(outcomes(&session.close().await), [r#"{"n":"x"}"#; 4]);

    let next = server.worker(open).await;
    next.notice("REGISTRY_UNAVAILABLE").await;
    let offsets = vec![offset_in(&topic, 0, 5)];
    next.ask(Command::Seek(v1::Seek {
        offsets,
        ..Default::default()
    }))
    .await
    .unwrap();
    assert_eq!(next.receives(1).await.offsets(), [5]);
}

#[tokio::test]
async fn retries_and_dead_letters_keep_the_original_bytes() {
    let (kafka, server, topic, registry) = stage_with_mock().await;
    let [retries, dead_letters] = ["retries", "dead"].map(unique);
    kafka.create(&retries, 1).await;
    kafka.create(&dead_letters, 1).await;
    let message = "syntax = 'proto3'; message A {} message B { string n = 1; }";
    let guid = "/schemas/guids/07070707-0707-0707-0707-070707070707";
    registry.set(guid, json!({"schemaType": "PROTOBUF", "schema": message}));
    let mut by_guid = text_record(0, "key", b"\x0a\x01x");
    by_guid["headers"] = json!([[
        "__value_schema_id",
        base64([&[1][..], &[7; 16], &[2, 2]].concat())
    ]]);
    let written = [text_record(0, "key", framed(1, X)), by_guid];
    kafka.write(&topic, written.clone(), json!({})).await;

    let open = of_topic(&topic)
        .in_group(&unique("group"))
        .decoded()
        .for_key("key");
    let open = open
        .with_dead_letters(2, &dead_letters)
        .with_backoff(&[10])
        .with_retry_topic(&retries);
    let session = Session::answering(server.channel(), open, |_| Answer::Backoff);
    assert_eq!(outcomes(&session.receives(4).await), [r#"{"n":"x"}"#; 4]);
    eventually("both are dead letters", async || {
        kafka.read(&dead_letters).await.len() == 2
    })
    .await;
    let values =
        |records: &[Value]| Vec::from_iter(records.iter().map(|record| record["value"].clone()));
    for copies in [retries, dead_letters] {
        assert_eq!(values(&kafka.read(&copies).await), values(&written));
    }
}

#[tokio::test]
async fn a_value_that_outgrows_the_clients_limit_comes_undecoded() {
    let (kafka, server, topic, registry) = stage_with_mock().await;
    registry.add_avro(2, json!({"type": "array", "items": "null"}));
    let counts = [b"\x90\x03\x00", b"\x90\x7f\x00"];
    write_values(
        kafka,
        &topic,
        counts.repeat(200).into_iter().map(|count| framed(2, count)),
    )
    .await;
    let open = of_topic(&topic).at_earliest().decoded().to_the_end();
    let session = server
        .open(open.windowed(|window| window.max_message_bytes = 8192))
        .await;
    let fits = json!(vec![Value::Null; 200]).to_string();
    assert_eq!(
        outcomes(&session.finish().await),
        [&*fits, "UNDECODABLE"].repeat(200)
    );
}

#[tokio::test]
async fn a_registry_gets_its_oauth_token_and_an_instance_without_one_says_so() {
    let (kafka, server, topic) = stage(1).await;
    let open = of_topic(&topic).at_earliest().decoded();
    let status = server.refusal(open.clone()).await;
    assert_eq!(
        (status.code(), &*reason(&status)),
        (Code::FailedPrecondition, "NO_SCHEMA_REGISTRY")
    );

    let (folder, authority) = (Folder::new(), Holder::authority());
    let provider = Provider::start(&authority, SigningKey::new(), "reader", 3600);
    let registry = MockRegistry::start().await;
    (1..3).for_each(|id| registry.add_avro(id, one_field()));
    let settings = format!(
        "bearer.auth.credentials.source=OAUTHBEARER
        bearer.auth.issuer.endpoint.url={}
        bearer.auth.client.id=reader
        bearer.auth.client.secret={CLIENT_SECRET}
        schema.registry.ssl.truststore.location={}",
        provider.url("token"),
        folder.write("ca.pem", authority.pem()),
    );
    let flags = [
        "--kafka-config",
        &folder.write("settings", settings),
        "--schema-registry",
        &registry.url,
    ];
    let server = Server::with(kafka, &flags).await;
    write_values(kafka, &topic, [framed(1, X), framed(2, X)]).await;
    server.open(open).await.receives(2).await;
    let [token] = &provider.issued()[..] else {
        panic!("not one token")
    };
    let asked = registry.answers.lock().unwrap().asked.clone();
    assert!(
        asked
            .iter()
            .all(|(_, authorization)| *authorization == format!("Bearer {token}"))
    );
}
