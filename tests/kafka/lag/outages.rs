//! Lag when Kafka is unavailable, in part or whole, or denies us things.

use serde_json::json;

use crate::support::{LagStatus::*, *};

const QUICK: [&str; 2] = ["--lag-interval", "200ms"];

#[tokio::test]
async fn a_partition_without_a_leader_is_unknown_alone_and_an_outage_is_never_zero() {
    let mut kafka = Kafka::cluster().await;
    kafka
        .ask(json!({"op": "create", "topic": "orders", "partitions": 3, "replicas": 1}))
        .await;
    let server = Server::with(&kafka, &QUICK).await;
    kafka.fill("orders", 0..3, 5).await;
    kafka
        .ask(json!({"op": "create-idle-groups", "prefix": "g", "topic": "orders", "count": 1, "partitions": 3}))
        .await;
    // Enough groups for calls to go straight to their coordinators, some of which then move.
    kafka.create_idle_groups("many", "orders", 20).await;
    let mut watch = server.watch_lag(ids(&["g0"]), false).await;
    watch.status(Stopped).await;

    kafka.nodes[2].stop("TERM").await;
    let lag = server
        .lag_when("g0", |lag| lag.unknown_partitions == 1)
        .await;
    assert_eq!((lag.total_lag, lag.status()), (Some(10), Stopped));
    let row = lag
        .partitions
        .iter()
        .find(|partition| partition.lag.is_none())
        .unwrap();
    assert_eq!(
        (row.status(), row.committed_offset, row.unread, row.time_lag),
        (Unknown, Some(0), None, None)
    );
    assert!(row.problem.is_some());
    server
        .has_series(&["kafka_consumergroup_group_lag{", "g0"], 2)
        .await;
    server
        .has_series(&["last_known_status", "g0", "stopped"], 1)
        .await;
    server
        .has_series(&["kafka_consumergroup_group_offset{", "many"], 20)
        .await;
    // A session is not held up by that partition either.
    assert_eq!(
        server
            .open(of_topic("orders").at_earliest())
            .await
            .receives(10)
            .await
            .owned()
            .len(),
        2
    );

    for node in &mut kafka.nodes[..2] {
        node.stop("KILL").await;
    }
    let mut events = watch
        .until(|event| matches!(event, LagEvent::Stale(_)))
        .await;
    for lag in [server.lag("g0").await, server.lags(None).await.remove(0)] {
        assert_eq!((lag.status(), lag.total_lag), (Unknown, None));
    }
    assert_eq!(
        server.series(&["g0"]).await,
        [r#"topicwire_group_status{cluster_name="default",group="g0",status="unknown"} 1"#]
    );

    kafka.resume().await;
    events.extend(
        watch
            .until(|event| matches!(event, LagEvent::Synced(_)))
            .await,
    );
    server
        .lag_when("g0", |lag| {
            lag.total_lag == Some(15) && lag.status() == Stopped
        })
        .await;
    kafka.commit("g0", "orders", 1, "").await;
    events.extend(
        watch
            .until(|event| matches!(event, LagEvent::Group(event) if event.total_lag == Some(14)))
            .await,
    );
    for event in events {
        match event {
            LagEvent::Group(group) => assert!(
                group.status() != Ok && group.total_lag != Some(0),
                "{group:?}"
            ),
            other => assert!(!matches!(other, LagEvent::GroupDeleted(_))),
        }
    }
}

#[tokio::test]
async fn what_rights_deny_is_unknown_and_the_rest_works() {
    let kafka = Kafka::start(&AUTHORIZER).await;
    for topic in ["open", "secret", "sealed"] {
        kafka.create(topic, 1).await;
        kafka.fill(topic, [0], 5).await;
        kafka.commit("mixed", topic, 1, "").await;
    }
    kafka.commit("private", "open", 1, "").await;
    kafka.deny("all", "group", "private").await;
    kafka.deny("all", "topic", "secret").await;
    kafka.deny("read", "topic", "sealed").await;
    kafka.deny("all", "topic", "__consumer_offsets").await;

    let server = Server::with(&kafka, &QUICK).await;
    let lag = server
        .lag_when("mixed", |lag| {
            lag.status() == Stopped && lag.max_time_lag.is_some()
        })
        .await;
    let rows = lag.partitions.iter().map(|partition| {
        (
            &*partition.topic,
            partition.lag,
            partition.time_lag.is_some(),
            partition.commit_time,
        )
    });
    assert_eq!(
        Vec::from_iter(rows),
        [
            ("open", Some(4), true, None),
            ("sealed", Some(4), false, None)
        ]
    );
    assert_eq!(
        server.lag("private").await.problem.unwrap().reason,
        "KAFKA_DENIED"
    );
}
