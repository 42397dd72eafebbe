//! Who may create a group's topics, read them, and write the headers of a copy.

use serde_json::json;
use topicwire::api::v1::producer_service_client::ProducerServiceClient;

use super::{holds, message, passes, run_suggested};
use crate::{operator::runbook::GuardedFleet, security::guarded::grant, support::*};

#[tokio::test]
async fn a_named_topic_needs_the_right_to_create_and_the_groups_own_needs_none() {
    let kafka = Kafka::shared().await;
    let group = unique("guarded");
    let [topic, dead, retries] =
        ["orders", "dead", "retries"].map(|name| format!("{group}-{name}"));
    let grants = [
        grant("token:worker", "consume produce", &group),
        grant("token:maker", "consume produce create", &group),
        grant("token:reader", "consume", &topic),
        format!(
            "[[grant]]\ncallers = ['token:reader']\nallow = ['consume']\ngroups = [{group:?}]\n"
        ),
        grant("token:oncall", "consume administer", &group),
    ];
    let names = ["worker", "maker", "reader", "oncall"];
    let fleet = GuardedFleet::start(kafka, &names, &grants.concat(), &["--read-only"]).await;
    let [server, read_only] = &fleet.servers;
    let run = async |server: &Server, name, words: &str| {
        fleet
            .run(&server.address, name, &format!("topicwire {words}"))
            .await
    };
    let start = |name, open| Session::with_bearer(server.channel(), &fleet.token(name), open);

    let create = format!("topics create {topic}");
    for (server, name, reason) in [
        (server, "worker", "ACCESS_DENIED"),
        (server, "oncall", "ACCESS_DENIED"),
        (read_only, "maker", "READ_ONLY"),
    ] {
        assert!(
            run(server, name, &create)
                .await
                .unwrap_err()
                .contains(reason)
        );
    }
    run(server, "maker", &create).await.unwrap();
    kafka.fill(&topic, [0], 1).await;

    let open = of_topic(&topic).in_group(&group);
    let refusal = start("worker", open.clone().with_retry_topic(&retries))
        .end()
        .await
        .unwrap_err();
    assert_eq!(reason(&refusal), "TOPIC_NOT_FOUND");
    assert!(
        refusal
            .message()
            .contains(&format!("--create --topic {retries} --partitions 4")),
        "{refusal}"
    );
    let session = start("worker", open.clone().with_dead_letters(1, &dead));
    let notice = message(session.notice("DEAD_LETTER_FAILED").await);
    assert!(notice.contains("lacks the right `create`"), "{notice}");
    session.receives(1).await;
    let topics = kafka.names("topics").await;
    assert!(!topics.contains(&dead) && !topics.contains(&retries));
    // The notice's command makes a topic that takes the dead letter.
    run_suggested(kafka, &notice).await;
    session.nack([1], |_| {}).await;
    holds(kafka, &dead, 1).await;
    session.close().await;

    // Nobody has a grant on the topic that the replay makes, or needs one.
    let replay = format!("dead-letters replay {group} --topic {dead} --execute");
    run(server, "oncall", &replay).await.unwrap();
    let reserved = format!("__topicwire.retry.{group}");
    let reader = start("reader", open);
    assert_eq!(reader.receives(1).await.records[0].0.0, reserved);
    reader.ack([1]).await;
    reader.close().await;
    passes(kafka, &group, &reserved, 1).await;
    let described = run(server, "oncall", &format!("groups describe {group}")).await;
    assert!(described.unwrap().contains(&reserved));
    let direct = start("maker", of_topic(&reserved)).end().await.unwrap_err();
    assert_eq!(reason(&direct), "ACCESS_DENIED");
    run(
        server,
        "oncall",
        &format!("groups delete {group} --execute"),
    )
    .await
    .unwrap();
}

#[tokio::test]
async fn the_headers_of_a_copy_need_the_right_to_produce_to_its_origin() {
    let kafka = Kafka::shared().await;
    let group = unique("guarded");
    let [topic, dead] = ["orders", "dead"].map(|name| format!("{group}-{name}"));
    for name in [&topic, &dead] {
        kafka.create(name, 1).await;
    }
    kafka.write(&topic, [json!({"size": 8})], json!({})).await;
    let grants = grant("token:worker", "consume produce", &group);
    let fleet = GuardedFleet::start(kafka, &["worker"], &grants, &[]).await;
    let (channel, token) = (fleet.servers[0].channel(), fleet.token("worker"));
    let claiming = |kind: &str, origin: &str| {
        let headers = vec![v1::Header {
            key: format!("topicwire.{kind}.topic"),
            value: Some(v1::header::Value::ValueText(origin.into())),
            ..Default::default()
        }];
        vec![v1::NewRecord {
            headers,
            ..Default::default()
        }]
    };
    let produce = async |records| {
        let request = v1::ProduceRequest {
            encode: None,
            topic: dead.clone(),
            records,
        };
        (ProducerServiceClient::new(channel.clone()).produce(with_bearer(Some(&token), request)))
            .await
    };
    for kind in ["dlq", "retry"] {
        assert_eq!(
            refused(produce(claiming(kind, "payments")).await).1,
            "ACCESS_DENIED"
        );
    }
    let session = Session::with_bearer(channel.clone(), &token, of_topic(&topic).in_group(&group));
    session.receives(1).await;
    session
        .send(ack_with(vec![1], &dead, claiming("dlq", "payments")), "")
        .await;
    assert!(message(session.notice("OUTPUT_FAILED").await).contains("payments"));
    produce(claiming("dlq", &topic)).await.unwrap();
    assert_eq!(kafka.read(&dead).await.len(), 1);
}
