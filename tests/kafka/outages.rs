//! A broker that is late, or stops. Each test has a broker of its own.

use std::collections::BTreeSet;

use tonic::Code;

use crate::{
    support::{
        v1::{Assignor, watch_topics_response::Event as Watched},
        *,
    },
    topics::next_change,
};

#[tokio::test]
async fn the_server_waits_for_kafka_and_says_so() {
    let mut kafka = Kafka::stopped(&[]).await;
    let server = Server::listening(&kafka, &[]).await;
    server.process.prints("waiting for Kafka").await;
    assert!(server.process.stderr().contains("Connection refused"));
    assert_eq!(
        (
            server.probe("/healthz").await,
            server.probe("/readyz").await
        ),
        (200, 503)
    );
    let mut topics = server.topics();
    let request = v1::ListTopicsRequest::default();
    let (opened, listed, produced) = tokio::join!(
        server.refusal(of_topic("orders")),
        topics.list_topics(request),
        server.produce("orders", vec![Default::default()]),
    );
    for status in [opened, listed.unwrap_err(), produced.unwrap_err()] {
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::Unavailable, "KAFKA_UNAVAILABLE")
        );
    }

    kafka.resume().await;
    server.ready().await;
    kafka.create("orders", 1).await;
    let session = server.open(of_topic("orders").in_group("group")).await;
    server
        .produce("orders", vec![Default::default()])
        .await
        .unwrap();
    session.receives(1).await;
}

#[tokio::test]
async fn sessions_and_watches_go_on_after_the_broker_is_killed() {
    let mut kafka = Kafka::start(&[]).await;
    let server = Server::start(&kafka).await;
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 3).await;
    let open = || of_topic("orders").at_earliest();
    let sessions = [
        server.worker(open()).await,
        server.worker(open().in_group("classic")).await,
        server
            .worker(open().in_group_by("modern", Assignor::Broker))
            .await,
        server
            .worker(of_partitions("orders", &[0]).in_group("manual"))
            .await,
    ];
    let closing = server.open(open().in_group("closing")).await;
    closing.receives(3).await;
    let request = v1::WatchTopicsRequest::default();
    let mut watch = server
        .topics()
        .watch_topics(request)
        .await
        .unwrap()
        .into_inner();
    assert!(matches!(
        next_change(&mut watch).await,
        Watched::Existing(_)
    ));
    assert!(matches!(next_change(&mut watch).await, Watched::Synced(_)));

    kafka.stop("KILL").await;
    // Its acks cannot be committed, so its Close must not end with OK, nor say Committed.
    closing.ack(1..=3).await;
    closing.send(Command::Close(v1::Close {}), "").await;
    // This one's group calls are pending when the broker returns, which can crash librdkafka.
    let late = Session::start(server.channel(), open().in_group("late"), true);
    assert!(matches!(next_change(&mut watch).await, Watched::Stale(_)));
    for session in &sessions {
        session.notice("KAFKA_UNAVAILABLE").await;
    }
    let status = closing.end().await.unwrap_err();
    assert_eq!(
        (status.code(), &*reason(&status)),
        (Code::Unavailable, "COMMIT_FAILED")
    );
    assert!(
        !closing
            .history()
            .has(|event| matches!(event, Event::Committed(_)))
    );
    assert_eq!(late.end().await.unwrap_err().code(), Code::Unavailable);

    kafka.resume().await;
    assert!(matches!(next_change(&mut watch).await, Watched::Synced(_)));
    kafka.fill("orders", [0], 3).await;
    for session in &sessions {
        let history = session
            .until("the last record", |open| open.offsets().contains(&5))
            .await;
        assert_eq!(
            BTreeSet::from_iter(history.offsets()),
            BTreeSet::from_iter(0..6)
        );
        assert!(history.notices("TOPIC_NOT_FOUND").is_empty());
    }
    for group in ["classic", "modern", "manual"] {
        eventually("the commit is at the end", async || {
            kafka.offsets(group).await == [6]
        })
        .await;
    }
    server
        .worker(open().in_group("late"))
        .await
        .receives(6)
        .await;
}
