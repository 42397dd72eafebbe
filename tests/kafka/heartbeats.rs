//! Members of KIP-848 groups whose heartbeats fail, or whose answers are lost.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use kafka_protocol::{ResponseError, messages::ApiKey};

use serde_json::json;

use crate::support::{v1::Assignor, *};

/// After the header's count of tagged fields, and the throttle time.
const ERROR_CODE: std::ops::Range<usize> = 5..7;

/// Returns the count of the heartbeats that have been answered with the error.
fn fail_heartbeats(relay: &Proxy, error: ResponseError) -> Arc<AtomicUsize> {
    let failed = Arc::new(AtomicUsize::new(0));
    let count = failed.clone();
    relay.edit_replies(move |reply| {
        if reply.api_key == ApiKey::ConsumerGroupHeartbeat as i16 {
            reply.body[ERROR_CODE].copy_from_slice(&error.code().to_be_bytes());
            count.fetch_add(1, Relaxed);
        }
    });
    failed
}

#[tokio::test]
async fn failed_heartbeats_cost_a_member_nothing_that_the_coordinator_has_not_taken() {
    let (kafka, relay) = Kafka::behind_proxy().await;
    let server = Server::behind(&relay).await;
    keeps_its_partitions_through_unknown_errors(&kafka, &relay, &server).await;
    finds_topics_that_were_recreated_while_answers_were_lost(&kafka, &relay, &server).await;
    leaves_although_its_first_leave_is_not_stored(&kafka, &server).await;
}

async fn leaves_although_its_first_leave_is_not_stored(kafka: &Kafka, server: &Server) {
    let limit = |bytes: u32| {
        let settings = json!({"max.message.bytes": bytes});
        kafka.ask(json!({"op": "configure", "topic": "__consumer_offsets", "settings": settings}))
    };
    let open = of_topic("orders").in_group_by("leaving", Assignor::Broker);
    let session = server
        .open(open.with(|open| open.drain_timeout = millis(1)))
        .await;
    session.receives(1).await;
    limit(70).await;
    session.ack([1]).await;
    session.send(Command::Close(v1::Close {}), "").await;
    session.end().await.unwrap_err();
    assert!(!kafka.has_no_members("leaving").await);
    limit(1 << 20).await;
    eventually("the member is gone", async || {
        kafka.has_no_members("leaving").await
    })
    .await;
}

async fn keeps_its_partitions_through_unknown_errors(
    kafka: &Kafka,
    relay: &Proxy,
    server: &Server,
) {
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 1).await;
    let open = of_topic("orders").in_group_by("billing", Assignor::Broker);
    let session = server.worker(open.at_earliest()).await;
    session.receives(1).await;

    let failed = fail_heartbeats(relay, ResponseError::UnknownServerError);
    let notice = session.notice("KAFKA_UNAVAILABLE").await;
    assert!(notice.problem.unwrap().message.contains("coordinator"));
    assert!(failed.load(Relaxed) > 2);
    kafka.fill("orders", [0], 1).await;
    let is_committed = async || kafka.offsets("billing").await == [2];
    eventually("it commits meanwhile", is_committed).await;
    assert!(session.history().revocations().is_empty());

    fail_heartbeats(relay, ResponseError::FencedMemberEpoch);
    let is_lost = |history: &History| history.revocations() == [true];
    session.until("the loss", is_lost).await;
    relay.edit_replies(|_| {});
    kafka.fill("orders", [0], 1).await;
    session.receives(3).await;
    assert_eq!(session.close().await.offsets(), [0, 1, 2]);
}

async fn finds_topics_that_were_recreated_while_answers_were_lost(
    kafka: &Kafka,
    relay: &Proxy,
    server: &Server,
) {
    let topics = [(); 4].map(|()| unique("brief"));
    let mut sessions = Vec::new();
    for topic in &topics {
        kafka.create(topic, 1).await;
        let open = of_topic(topic).in_group_by(topic, Assignor::Broker);
        sessions.push(server.worker(open).await);
    }
    join_all(sessions.iter().map(|session| session.owns(1))).await;

    relay.set(LinkState {
        holds_replies: true,
        ..LinkState::default()
    });
    let before = relay.affected_count();
    for topic in &topics {
        kafka.delete(topic).await;
        kafka.create(topic, 1).await;
        kafka.fill(topic, [0], 3).await;
    }
    // Every member has then sent a heartbeat, whose answer has the new topic.
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert!(relay.affected_count() > before);
    relay.reset();
    relay.set(LinkState::default());
    for (session, group) in sessions.iter().zip(&topics) {
        assert_eq!(session.receives(3).await.offsets(), [0, 1, 2]);
        eventually("it commits", async || kafka.offsets(group).await == [3]).await;
    }
}
