//! Groups in which nothing happens for long, because the topic is quiet or the broker is frozen.

use std::time::Duration;

use futures_util::future::join_all;

use crate::support::{v1::Assignor, *};

/// Kafka's least retention is a minute, and KIP-848 groups count it from each offset's commit.
#[tokio::test]
async fn an_idle_kip_848_group_keeps_its_offsets_past_their_retention() {
    let kafka = Kafka::start(&[
        "offsets.retention.minutes=1",
        "offsets.retention.check.interval.ms=200",
        "group.consumer.heartbeat.interval.ms=500",
        "group.consumer.min.heartbeat.interval.ms=500",
        "group.consumer.session.timeout.ms=5000",
        "group.consumer.min.session.timeout.ms=5000",
    ])
    .await;
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 2).await;
    let server = Server::start(&kafka).await;
    let killed = Server::start(&kafka).await;
    let open = |group| {
        of_topic("orders")
            .in_group_by(group, Assignor::Broker)
            .at_latest()
    };
    let closing = server.worker(open("closed")).await;
    let _dying = killed.worker(open("killed")).await;
    kafka.commit("canary", "orders", 0, "").await;
    kafka.forgets("canary").await;

    closing.close().await;
    killed.process.signal("KILL");
    eventually("the member has timed out", async || {
        kafka.has_no_members("killed").await
    })
    .await;
    kafka.fill("orders", [0], 3).await;
    for group in ["closed", "killed"] {
        let history = server.worker(open(group).to_the_end()).await.finish().await;
        assert_eq!(history.offsets(), [2, 3, 4], "{group}");
    }
}

/// A member that is left behind would hold the partitions for a whole session timeout.
#[tokio::test]
async fn kip_848_sessions_keep_their_member_ids_through_a_frozen_broker() {
    const PAST_SESSION_TIMEOUT: Duration = Duration::from_secs(12);
    let kafka = Kafka::start(&[
        "group.consumer.heartbeat.interval.ms=3000",
        "group.consumer.min.heartbeat.interval.ms=3000",
        "group.consumer.session.timeout.ms=8000",
        "group.consumer.min.session.timeout.ms=8000",
    ])
    .await;
    kafka.create("orders", 2).await;
    let server = Server::start(&kafka).await;
    let groups = ["a", "b", "c", "d"];
    let open = |group| server.open(of_topic("orders").in_group_by(group, Assignor::Broker));
    let sessions = join_all(groups.map(open)).await;
    kafka.fill("orders", [0, 1], 1).await;
    join_all(sessions.iter().map(|session| session.receives(2))).await;

    let member_ids = async |group| {
        let members = server.describe(group).await.unwrap().members;
        Vec::from_iter(members.into_iter().map(|member| member.member_id))
    };
    let before = join_all(groups.map(member_ids)).await;

    kafka.nodes[0].signal("STOP");
    // Their commits are the first to learn that the members have expired.
    for session in &sessions {
        session.ack([1, 2]).await;
    }
    tokio::time::sleep(PAST_SESSION_TIMEOUT).await;
    kafka.nodes[0].signal("CONT");
    kafka.fill("orders", [0, 1], 1).await;
    for (group, session) in groups.iter().zip(&sessions) {
        eventually("it commits the new records", async || {
            let through = session.history().records.len() as u64;
            session
                .send(
                    Command::Ack(v1::Ack {
                        ids: Vec::new(),
                        through,
                        produce: Vec::new(),
                    }),
                    "",
                )
                .await;
            kafka.offsets(group).await == [2, 2]
        })
        .await;
    }
    assert_eq!(join_all(groups.map(member_ids)).await, before);
}
