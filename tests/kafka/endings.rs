//! Every way in which a session ends.

use futures_util::future::join_all;
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::support::*;

#[tokio::test]
async fn close_waits_for_acks_commits_them_and_leaves() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 5).await;
    let session = server
        .open(
            of_topic(&topic)
                .in_group(&group)
                .windowed(|window| window.max_records = 3),
        )
        .await;
    session.receives(3).await;
    session.send(Command::Close(v1::Close {}), "bye").await;
    session.revoking().await;
    session.ack(1..=3).await;

    let history = session.finish().await;
    assert_eq!(history.records.len(), 3);
    let last = &history.events[history.events.len() - 3..];
    assert!(
        matches!(
            last,
            [Event::Committed(_), Event::Revoked(_), Event::Reply(_)]
        ),
        "{last:?}"
    );
    assert_eq!(kafka.offsets(&group).await, [3]);
    assert!(kafka.has_no_members(&group).await);
}

#[tokio::test]
async fn a_manual_session_that_half_closes_is_told_and_closed() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 3).await;
    let mut session = server.open(of_topic(&topic).in_group(&group)).await;
    session.receives(3).await;
    session.ack([1]).await;
    session.half_close();
    assert_eq!(session.finish().await.notices("HALF_CLOSED").len(), 1);
    assert_eq!(kafka.offsets(&group).await, [1]);
}

#[tokio::test]
async fn sigterm_drains_and_ends_every_stream_as_unavailable() {
    let (kafka, mut server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 5).await;
    let session = server.open(of_topic(&topic).in_group(&group)).await;
    let mut watch = server
        .topics()
        .watch_topics(v1::WatchTopicsRequest::default())
        .await
        .unwrap();
    session.receives(5).await;
    session.ack([1, 5]).await;
    let mut health = HealthClient::new(server.channel());
    let mut health = health
        .watch(HealthCheckRequest::default())
        .await
        .unwrap()
        .into_inner();
    let mut next_health = async || health.message().await.unwrap().unwrap().status();
    assert_eq!(next_health().await, ServingStatus::Serving);

    server.process.signal("TERM");
    session.revoking().await;
    session.ack([2]).await;
    assert_eq!(next_health().await, ServingStatus::NotServing);
    assert_eq!(
        (
            server.probe("/healthz").await,
            server.probe("/readyz").await
        ),
        (200, 503)
    );
    // The port is closed, so that a client's channel goes on to another instance.
    assert_eq!(
        server.refusal(of_topic(&topic)).await.code(),
        Code::Unavailable
    );
    let watched = loop {
        if let Err(status) = watch.get_mut().message().await.map(Option::unwrap) {
            break status;
        }
    };
    for status in [watched, session.end().await.unwrap_err()] {
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::Unavailable, "SHUTTING_DOWN")
        );
    }
    assert!(server.process.exit().await.success());
    assert_eq!(kafka.offsets(&group).await, [2]);
    assert!(kafka.has_no_members(&group).await);
}

#[tokio::test]
async fn fifty_killed_clients_leave_no_member_thread_or_socket() {
    let (kafka, _, topic) = stage(5).await;
    // The monitor starts readers of its own when it first needs them.
    let server = Server::with(kafka, &["--lag-interval", "0"]).await;
    let groups = [(); 5].map(|()| unique("group"));
    kafka.fill(&topic, 0..5, 10).await;
    // The first session opens the connections that all of them share.
    server
        .worker(of_topic(&topic).in_group(&unique("group")))
        .await
        .close()
        .await;
    let baseline = server.process.threads_and_descriptors();

    let consume = |index: usize| format!("consume --topic {topic} --group {}", groups[index % 5]);
    let clients: Vec<_> = (0..50)
        .map(|index| Process::start(&mut server.cli(&consume(index))))
        .collect();
    eventually("all are open", async || server.sessions().await.len() == 50).await;
    // Only tokio's pool for blocking work may have grown.
    assert!(server.process.threads_and_descriptors().0 < baseline.0 + 10);
    drop(clients);

    eventually("no member is left", async || {
        join_all(groups.iter().map(|group| kafka.has_no_members(group))).await == [true; 5]
    })
    .await;
    eventually("threads are back at the baseline", async || {
        server.process.threads_and_descriptors().0 <= baseline.0
    })
    .await;
    // The pool keeps the connections of a burst for 30 seconds.
    eventually("descriptors are back near the baseline", async || {
        server.process.threads_and_descriptors().1 <= baseline.1 + 4
    })
    .await;
    assert_eq!(server.sessions().await, []);
}

/// A member that holds the topic's five records, the first two acked and committed.
async fn busy_member(kafka: &Kafka, session: Session, topic: &str) -> Session {
    kafka.fill(topic, [0], 5).await;
    session.receives(5).await;
    session.ack([1, 2]).await;
    session.commit().await;
    session
}

#[tokio::test]
async fn a_silent_clients_partitions_move_on() {
    let (kafka, server, topic) = stage(1).await;
    let open = of_topic(&topic).in_group(&unique("group"));
    let proxy = Proxy::to(&[&server.address]).await;
    let _silent = busy_member(
        kafka,
        Session::start(proxy.channel(), open.clone(), false),
        &topic,
    )
    .await;
    let heir = server.open(open).await;
    proxy.freeze();
    assert_eq!(heir.receives(3).await.offsets(), [2, 3, 4]);

    // It has been quiet for longer than a heartbeat's 15 seconds.
    assert!(
        heir.history()
            .has(|event| matches!(event, Event::Heartbeat(_)))
    );
}

#[tokio::test]
async fn a_killed_replicas_partitions_move_to_another() {
    let (kafka, doomed, topic) = stage(1).await;
    let open = of_topic(&topic).in_group(&unique("group"));
    let _orphaned = busy_member(kafka, doomed.open(open.clone()).await, &topic).await;
    let survivor = Server::start(kafka).await;
    doomed.process.signal("KILL");
    let heir = Session::start(survivor.channel(), open, false);
    assert_eq!(heir.receives(3).await.offsets(), [2, 3, 4]);
}

#[tokio::test]
async fn a_replica_that_was_frozen_reports_its_partitions_lost_and_commits_nothing_stale() {
    let (kafka, frozen, topic) = stage(1).await;
    let group = unique("group");
    let open = of_topic(&topic).in_group(&group);
    let stale = busy_member(kafka, frozen.open(open.clone()).await, &topic).await;
    let other = Server::start(kafka).await;
    frozen.process.signal("STOP");
    stale
        .send(
            Command::Ack(v1::Ack {
                ids: vec![3],
                through: 0,
                produce: Vec::new(),
            }),
            "",
        )
        .await;
    let heir = other.worker(open.to_the_end()).await;
    assert_eq!(heir.finish().await.offsets(), [2, 3, 4]);

    frozen.process.signal("CONT");
    let history = stale
        .until("it is assigned again", |history| {
            history.assigned().len() == 2
        })
        .await;
    assert_eq!(history.revocations(), [true]);
    assert_eq!(history.assigned()[1].offset, Some(5));
    assert_eq!(kafka.offsets(&group).await, [5]);
}

/// OpenSSL's exit handler once freed what librdkafka's threads were using, in one stop of 200.
#[tokio::test]
async fn a_server_that_is_stopped_while_it_starts_exits_cleanly() {
    let kafka = Kafka::shared().await;
    for _ in 0..40 {
        let mut process = Server::start(kafka).await.process;
        process.signal("TERM");
        assert!(process.exit().await.success() && !process.stderr().contains("panicked"));
    }
}
