//! What brokers ask of a client: quotas, followers and re-authentication. And what we ask of them.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_session_that_the_broker_throttles_slows_no_other() {
    let (kafka, server, topic) = stage(2).await;
    let records = (0..2000).map(|index| json!({"partition": index % 2, "size": 10_000}));
    kafka
        .write(&topic, records, json!({"batch.size": 16_384}))
        .await;
    let mut throttled = Vec::new();
    // More than there are connections for sessions that are behind.
    for _ in 0..10 {
        let group = unique("group");
        let open = of_topic(&topic).in_group(&group);
        let session = server
            .worker(open.with(|open| open.start_paused = true))
            .await;
        let client = kafka.describe(&group).await["members"][0]["client"].take();
        kafka
            .ask(json!({"op": "quota", "client": client, "rate": 50_000}))
            .await;
        session.ask(resume(Vec::new())).await.unwrap();
        // The broker cuts each response to what the quota allows over its whole window.
        session.receives(1).await;
        throttled.push(session);
    }

    let healthy = server
        .worker(of_topic(&topic).in_group(&unique("group")))
        .await;
    healthy.receives(2000).await;
    kafka.fill(&topic, [0], 1).await;
    healthy.receives(2001).await;
    for session in throttled {
        assert!(session.close().await.records.len() < 1000);
    }
}

#[tokio::test]
async fn a_follower_in_the_same_rack_serves_the_records_until_it_stops() {
    let selector =
        "replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector";
    let mut kafka = Kafka::stopped_cluster(&[selector]).await;
    for (node, rack) in kafka.nodes.iter_mut().zip(["near", "far", "far"]) {
        node.settings.push(format!("broker.rack={rack}"));
    }
    kafka.resume().await;
    kafka
        .ask(json!({"op": "create", "topic": "orders", "partitions": 1, "brokers": [2, 1]}))
        .await;
    let write = async |kafka: &Kafka, count| {
        kafka
            .write("orders", vec![json!({"size": 10_000}); count], json!({}))
            .await;
    };
    write(&kafka, 1000).await;
    let server = Server::with(&kafka, &["-X", "client.rack=near"]).await;

    // The leader serves one response, with which it validates the position.
    let session = server.worker(of_topic("orders").at_earliest()).await;
    session.receives(1000).await;
    let backlog = kafka.bytes_out("orders").await;
    assert!(backlog > 7_000_000, "{backlog}");
    let mut count = 1000;
    eventually("the follower serves the log's end too", async || {
        write(&kafka, 1).await;
        count += 1;
        session.receives(count).await;
        kafka.bytes_out("orders").await > backlog + 30_000
    })
    .await;

    kafka.nodes[0].stop("TERM").await;
    write(&kafka, 10).await;
    let offsets = session.receives(count + 10).await.offsets();
    assert!(offsets.into_iter().eq(0..count as i64 + 10));
}

#[tokio::test]
async fn a_long_session_authenticates_again_on_the_same_connections() {
    let mut kafka = Kafka::stopped(&[
        "sasl.enabled.mechanisms=PLAIN",
        "connections.max.reauth.ms=2000",
        "listener.name.sasl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_app=\"secret\";",
    ])
    .await;
    let address = format!("127.0.0.1:{}", free_port());
    kafka.nodes[0].listen("SASL", "SASL_PLAINTEXT", &address, &address);
    kafka.resume().await;
    kafka.create("orders", 1).await;
    let settings = [
        "security.protocol=SASL_PLAINTEXT",
        "sasl.mechanism=PLAIN",
        "sasl.username=app",
        "sasl.password=secret",
    ];
    let mut flags = vec!["--bootstrap-server", &address];
    flags.extend(settings.into_iter().flat_map(|setting| ["-X", setting]));
    let server = Server::serving(&flags).await;
    server.ready().await;

    let session = server.worker(of_topic("orders")).await;
    let meter = async |attribute| {
        kafka
            .meter(
                "kafka.server:type=socket-server-metrics,listener=SASL,networkProcessor=*",
                attribute,
            )
            .await
    };
    let mut count = 0;
    eventually(
        "connections have outlived several SASL sessions",
        async || {
            kafka.fill("orders", [0], 1).await;
            count += 1;
            session.receives(count).await;
            meter("successful-reauthentication-total").await >= 8
        },
    )
    .await;
    let killed = "kafka.network:type=SocketServer,name=ExpiredConnectionsKilledCount";
    assert_eq!(kafka.meter(killed, "Value").await, 0);
    assert!(
        !session
            .close()
            .await
            .has(|event| matches!(event, Event::Notice(_)))
    );
}

#[tokio::test]
async fn opening_a_session_asks_only_about_what_it_names() {
    let kafka = Kafka::start(&[]).await;
    kafka.create("orders", 1).await;
    let server = Server::with(&kafka, &["--lag-interval", "0"]).await;
    let open = |index: usize| of_topic("orders").in_group(&format!("group{index}"));
    server.open(open(0)).await.close().await;

    // The sweeper lists the groups now and then.
    let before = kafka.requests("ListGroups").await;
    let _sessions = join_all((0..40).map(|index| server.open(open(index)))).await;
    let listings = kafka.requests("ListGroups").await - before;
    assert!(before > 0 && listings < 10, "{before} and {listings}");
}
