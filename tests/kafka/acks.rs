//! Acks, the window and commits.

use serde_json::json;
use tonic::Code;

use crate::support::{v1::AckMode, *};

#[tokio::test]
async fn the_commit_follows_acks_in_any_order_and_never_passes_a_gap() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 10).await;
    let session = server.open(of_topic(&topic).in_group(&group)).await;
    let id = session.receives(10).await.assigned().remove(0).topic_id;
    for (ids, expected) in [(vec![10, 2, 4], 0), (vec![1, 1], 2), (vec![3, 2], 4)] {
        session.ack(ids).await;
        session.commit().await;
        assert_eq!(kafka.offsets(&group).await, [expected]);
    }

    // No Commit this time: it happens in the background, and the event follows the broker.
    session
        .send(
            Command::Ack(v1::Ack {
                ids: vec![],
                through: 9,
                produce: Vec::new(),
            }),
            "",
        )
        .await;
    let at_end = |event: &Event| matches!(event, Event::Committed(committed) if committed.offsets[0].offset() == 10);
    session
        .until("Committed at 10", |history| history.has(at_end))
        .await;
    let stored = kafka.commits(&group).await.pop_first().unwrap().1;
    assert_eq!(stored, (10, format!("topicwire/1 topic={id}")));
}

#[tokio::test]
async fn the_window_counts_records_and_bytes() {
    let (kafka, server, topic) = stage(1).await;
    kafka
        .write(&topic, vec![json!({"size": 10_000}); 20], json!({}))
        .await;
    let open = || of_topic(&topic).in_group(&unique("group"));
    for (open, room) in [
        (open().windowed(|window| window.max_records = 5), 5),
        (open().windowed(|window| window.max_bytes = 35_000), 3),
        (open().windowed(|window| window.max_bytes = 1), 1),
    ] {
        let session = server.open(open).await;
        for acked in 0..3 {
            session.receives(room + acked).await;
            session.commit().await;
            assert_eq!(session.history().records.len(), room + acked);
            session.ack([acked as u64 + 1]).await;
        }
    }
}

#[tokio::test]
async fn the_commit_passes_transaction_markers_and_aborted_records() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    for commit in [true, false, true, false] {
        kafka.end(kafka.begin(&topic, 2).await, commit).await;
    }
    let session = server.open(of_topic(&topic).in_group(&group)).await;
    assert_eq!(session.receives(4).await.offsets(), [0, 1, 6, 7]);
    session.ack([4, 2, 1]).await;
    session.commit().await;
    assert_eq!(kafka.offsets(&group).await, [6]);
    session.ack([3]).await;
    eventually("the commit is at the end", async || {
        kafka.offsets(&group).await == [12]
    })
    .await;
}

#[tokio::test]
async fn the_commit_passes_the_gaps_of_a_compacted_topic() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let topic = unique("topic");
    let group = unique("group");
    let eager =
        json!({"cleanup.policy": "compact", "segment.ms": 50, "min.cleanable.dirty.ratio": 0});
    kafka.create_with(&topic, 1, eager).await;
    let mut end = 0;
    eventually("the log is compacted", async || {
        let records = ["a", "b", "b", "b"].map(|key| json!({"key": base64(key), "size": 1}));
        kafka.write(&topic, records, json!({})).await;
        end += 4;
        (kafka.read(&topic).await.len() as i64) < end
    })
    .await;

    let session = server
        .open(of_topic(&topic).in_group(&group).to_the_end())
        .await;
    let count = session.revoking().await.records.len() as u64;
    assert!(count < end as u64);
    session.ack((1..=count).rev()).await;
    session.finish().await;
    assert_eq!(kafka.offsets(&group).await, [end]);
}

#[tokio::test]
async fn one_withheld_ack_holds_the_commit_and_in_the_end_the_partition() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 300).await;
    let session = server
        .open(
            of_topic(&topic)
                .in_group(&group)
                .windowed(|window| window.max_ahead = 100),
        )
        .await;
    session.receives(100).await;
    session.ack((1..=100).filter(|&id| id != 3)).await;
    session.receives(102).await;
    session.ack([101, 102]).await;
    assert_eq!(session.notice("MAX_AHEAD_REACHED").await.partition, Some(0));

    kafka.fill(&topic, [1], 1).await;
    assert_eq!(
        session.receives(103).await.record_ids()[102..],
        [(topic.clone(), 1, 0)]
    );
    session.ack([103]).await;
    session.commit().await;
    assert_eq!(kafka.offsets(&group).await, [2, 1]);
    let listed = server.sessions().await.remove(0);
    assert_eq!((listed.delivered_records, listed.unacked_records), (103, 1));
    assert_eq!(listed.oldest_unacked.unwrap().offset, Some(2));
    assert_ne!(listed.oldest_unacked_age.unwrap(), Default::default());

    session.ack([3]).await;
    assert_eq!(
        session.receives(203).await.offsets()[103..],
        Vec::from_iter(102..202)
    );
}

#[tokio::test]
async fn an_ack_that_times_out_aborts_the_session_and_keeps_what_was_acked() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 3).await;
    let session = server
        .open(
            of_topic(&topic)
                .in_group(&group)
                .windowed(|window| window.ack_timeout = millis(4000)),
        )
        .await;
    session.receives(3).await;
    session.ack([1, 3]).await;
    let status = session.end().await.unwrap_err();
    assert_eq!(
        (status.code(), &*reason(&status)),
        (Code::Aborted, "ACK_TIMEOUT")
    );
    assert_eq!(kafka.offsets(&group).await, [1]);
    assert!(kafka.has_no_members(&group).await);
}

#[tokio::test]
async fn records_that_wait_in_the_server_do_not_time_out() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 100_000).await;
    let open = of_topic(&topic)
        .in_group(&unique("group"))
        .to_the_end()
        .windowed(|window| {
            window.max_records = 4000;
            window.ack_timeout = millis(5000);
        });
    let session = server.open(open).await;
    // A slow worker: together, its pauses are longer than the timeout.
    for through in (4000..=100_000).step_by(4000) {
        session.receives(through).await;
        tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        session
            .send(
                Command::Ack(v1::Ack {
                    ids: vec![],
                    through: through as u64,
                    produce: Vec::new(),
                }),
                "",
            )
            .await;
    }
    assert!(session.finish().await.offsets().into_iter().eq(0..100_000));
}

#[tokio::test]
async fn auto_acks_commit_what_was_sent_and_limit_stops_exactly() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 2000).await;
    let open = of_topic(&topic).in_group(&group).with(|open| {
        open.set_ack_mode(AckMode::Auto);
        open.limit = 1234;
    });
    let mut session = server.open(open).await;
    session.half_close();
    assert_eq!(session.finish().await.offsets(), Vec::from_iter(0..1234));
    assert_eq!(kafka.offsets(&group).await, [1234]);
}

#[tokio::test]
async fn a_released_record_comes_again_unfailed_and_holds_up_no_drain() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 2).await;
    let open = of_topic(&topic)
        .in_group(&topic)
        .with(|open| open.one_per_key = true);
    // The test would give up before such a drain did.
    let patient = Server::with(kafka, &["--max-drain-timeout", "3m"]).await;
    let session = patient
        .open(
            open.clone()
                .with(|open| open.drain_timeout = millis(180_000)),
        )
        .await;
    let release = |id| session.reply_to(Command::Release(v1::Release { ids: vec![id] }));
    session.receives(2).await;
    release(1).await;
    assert_eq!(
        session.receives(3).await.attempts(),
        [(0, 0), (1, 0), (0, 0)]
    );
    assert_eq!(release(1).await.ignored_ids, [1]);
    session.ack([2]).await;
    session.send(Command::Close(v1::Close {}), "").await;
    session.revoking().await;
    release(3).await;
    session.finish().await;
    assert_eq!(
        server
            .worker(open.to_the_end())
            .await
            .finish()
            .await
            .attempts(),
        [(0, 0)]
    );
}
