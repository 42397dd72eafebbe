//! Seek, Pause and Resume.

use serde_json::json;

use crate::support::{v1::position::At, *};

fn to_offsets(offsets: impl Into<Vec<v1::PartitionOffset>>) -> v1::Seek {
    let offsets = offsets.into();
    v1::Seek {
        offsets,
        ..Default::default()
    }
}

/// With no partitions, all.
fn to_position(at: At, partitions: Vec<v1::TopicPartition>) -> v1::Seek {
    v1::Seek {
        position: Some(v1::Position { at: Some(at) }),
        all: partitions.is_empty(),
        partitions,
        ..Default::default()
    }
}

#[tokio::test]
async fn a_seek_is_committed_before_its_reply_and_voids_earlier_ids() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let record = |index: i64| json!({"timestamp": 1_000_000 + index * 1000});
    kafka.write(&topic, (0..10).map(record), json!({})).await;
    let session = server.open(of_topic(&topic).in_group(&group)).await;
    session.receives(10).await;
    session.ack(1..=6).await;
    session
        .nack([7], |nack| nack.delay = millis(3_600_000))
        .await;
    session.commit().await;

    session
        .ask(Command::Seek(to_offsets([offset_in(&topic, 0, 2)])))
        .await
        .unwrap();
    assert!(
        !kafka.commits(&group).await[&(topic.clone(), 0)]
            .1
            .contains("attempts")
    );
    assert_eq!(
        session.receives(18).await.offsets()[10..],
        Vec::from_iter(2..10)
    );
    session.ack(1..=10).await;
    session.commit().await;
    assert_eq!(kafka.offsets(&group).await, [2]);

    let time = At::Time(prost_types::Timestamp {
        seconds: 1007,
        nanos: 1_000_000,
    });
    for (at, partitions, place, received) in [
        (time, listed(&topic, &[0]), 8, 20),
        (At::Latest(true), Vec::new(), 10, 20),
        (At::Earliest(true), Vec::new(), 0, 30),
    ] {
        session
            .ask(Command::Seek(to_position(at, partitions)))
            .await
            .unwrap();
        assert_eq!(kafka.offsets(&group).await, [place]);
        assert_eq!(session.receives(received).await.records.len(), received);
    }
    assert_eq!(session.history().offsets()[18..21], [8, 9, 0]);
}

#[tokio::test]
async fn a_refused_seek_changes_nothing() {
    let (kafka, server, topic) = stage(3).await;
    let group = unique("group");
    kafka.fill(&topic, [0, 1], 10).await;
    kafka.trim(&topic, 4).await;
    let session = server
        .open(of_partitions(&topic, &[0, 1]).in_group(&group))
        .await;
    session.receives(16).await;
    let good = offset_in(&topic, 1, 5);
    let mut recreated = offset_in(&topic, 0, 5);
    recreated.topic_id = "AAAAAAAAAAAAAAAAAAAABw".into();
    let mixed = v1::Seek {
        all: true,
        ..to_offsets([good.clone()])
    };
    let nowhere = v1::Seek {
        all: false,
        ..to_position(At::Latest(true), Vec::new())
    };
    for (seek, expected) in [
        (
            to_offsets([good.clone(), offset_in(&topic, 2, 0)]),
            "PARTITION_NOT_OWNED",
        ),
        (
            to_offsets([good.clone(), offset_in(&topic, 0, 3)]),
            "OFFSET_OUT_OF_RANGE",
        ),
        (
            to_offsets([good.clone(), offset_in(&topic, 0, 11)]),
            "OFFSET_OUT_OF_RANGE",
        ),
        (to_offsets([good.clone(), recreated]), "TOPIC_RECREATED"),
        (
            to_offsets([good, offset_in(&topic, 0, -1)]),
            "INVALID_ARGUMENT",
        ),
        (
            to_position(At::Latest(true), listed("other", &[0])),
            "PARTITION_NOT_OWNED",
        ),
        (mixed, "INVALID_ARGUMENT"),
        (nowhere, "INVALID_ARGUMENT"),
    ] {
        assert_eq!(session.ask(Command::Seek(seek)).await, Err(expected.into()));
    }
    assert_eq!(kafka.offsets(&group).await, [4, 0]);
    session.ack(1..=16).await;
    assert_eq!(session.close().await.records.len(), 16);
    assert_eq!(kafka.offsets(&group).await, [10, 10]);
}

#[tokio::test]
async fn a_client_with_its_own_offsets_seeks_and_resumes_without_waiting_for_replies() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 10).await;
    let open = of_topic(&topic)
        .at_earliest()
        .to_the_end()
        .with(|open| open.start_paused = true);
    for open in [open.clone(), open.in_group(&unique("group"))] {
        let session = server.worker(open).await;
        for place in [2, 7] {
            session
                .send(Command::Seek(to_offsets([offset_in(&topic, 0, place)])), "")
                .await;
        }
        session.send(resume(listed(&topic, &[0])), "").await;
        assert_eq!(session.finish().await.offsets(), [7, 8, 9]);
    }
}

#[tokio::test]
async fn a_seek_passes_a_record_that_is_too_large() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka
        .write(
            &topic,
            [8, 5000, 8].map(|size| json!({"size": size})),
            json!({}),
        )
        .await;
    let open = of_topic(&topic).in_group(&group).to_the_end();
    let session = server
        .worker(open.windowed(|window| window.max_message_bytes = 2000))
        .await;
    let next = session.notice("RECORD_TOO_LARGE").await.offset() + 1;
    session
        .ask(Command::Seek(to_offsets([offset_in(&topic, 0, next)])))
        .await
        .unwrap();
    assert_eq!(session.finish().await.offsets(), [0, 2]);
    assert_eq!(kafka.offsets(&group).await, [3]);
}

#[tokio::test]
async fn a_paused_partition_sends_neither_records_nor_retries_while_others_flow() {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, [0], 1).await;
    let session = server
        .open(of_topic(&topic).in_group(&unique("group")))
        .await;
    session.receives(1).await;
    session.ask(pause(listed(&topic, &[0]))).await.unwrap();
    assert_eq!(
        session.ask(pause(listed(&topic, &[1, 2]))).await,
        Err("PARTITION_NOT_OWNED".into())
    );
    session.nack([1], |nack| nack.delay = millis(0)).await;
    kafka.fill(&topic, [0], 2).await;
    kafka.fill(&topic, [1], 1).await;
    session.receives(2).await;
    // This delay ends after the first.
    session.nack([2], |nack| nack.delay = millis(200)).await;
    assert!(
        session.receives(3).await.record_ids()[1..]
            .iter()
            .all(|record| record.1 == 1)
    );
    session.ask(resume(listed(&topic, &[0]))).await.unwrap();
    assert_eq!(session.receives(6).await.offsets()[3..], [0, 1, 2]);
}

#[tokio::test]
async fn a_pause_of_all_covers_later_partitions_and_keeps_the_member() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let later = format!("{topic}-later");
    let session = server.worker(of_prefix(&topic).in_group(&group)).await;
    session.ask(pause(Vec::new())).await.unwrap();
    kafka.create(&later, 1).await;
    kafka.fill(&later, [0], 1).await;
    session.owns(2).await;
    kafka.stabilizes_at(&group, &[2]).await;
    session.ask(resume(listed(&topic, &[0]))).await.unwrap();
    kafka.fill(&topic, [0], 1).await;
    assert_eq!(session.receives(1).await.record_ids(), [(topic, 0, 0)]);
    session.ask(resume(Vec::new())).await.unwrap();
    assert_eq!(session.receives(2).await.record_ids()[1], (later, 0, 0));
}

#[tokio::test]
async fn pausing_and_resuming_in_one_breath_skips_nothing() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 30_000).await;
    let session = server
        .worker(of_topic(&topic).in_group(&unique("group")).to_the_end())
        .await;
    for round in 1..20 {
        session.receives(round * 1000).await;
        session.send(pause(Vec::new()), "").await;
        session.send(resume(Vec::new()), "").await;
    }
    assert_eq!(session.finish().await.offsets(), Vec::from_iter(0..30_000));
}

#[tokio::test]
async fn a_seek_that_resumes_reads_nothing_unless_it_succeeds() {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, [0, 1], 1000).await;
    kafka.trim(&topic, 100).await;
    let open = of_topic(&topic)
        .in_group(&topic)
        .with(|open| open.start_paused = true);
    let session = server.worker(open).await;
    session.owns(2).await;
    let resuming = |offsets: &[(i32, i64)]| {
        let offsets = offsets
            .iter()
            .map(|&(partition, offset)| offset_in(&topic, partition, offset));
        Command::Seek(v1::Seek {
            resume: true,
            ..to_offsets(Vec::from_iter(offsets))
        })
    };
    let expired = session.ask(resuming(&[(0, 50), (1, 400)])).await;
    assert_eq!(expired, Err("OFFSET_OUT_OF_RANGE".into()));
    session.ask(resuming(&[(1, 990)])).await.unwrap();
    session.receives(10).await;
    let expected = Vec::from_iter((990..1000).map(|offset| (topic.clone(), 1, offset)));
    assert_eq!(session.close().await.record_ids(), expected);
}

#[tokio::test]
async fn a_session_can_require_its_topics() {
    let (_, server, topic) = stage(1).await;
    let required = |open: v1::Open| open.with(|open| open.require_topics = true);
    let session = server.open(required(of_prefix(&topic))).await;
    let misspelt = format!("{topic}s");
    let one_of_two =
        v1::Open::default().with(|open| open.topics = Some(names(&[&topic, &misspelt])));
    for open in [of_topic(&misspelt), of_prefix(&misspelt), one_of_two] {
        assert_eq!(
            session.resubscribe(open.clone()).await,
            Err("TOPIC_NOT_FOUND".into())
        );
        assert_eq!(
            reason(&server.refusal(required(open)).await),
            "TOPIC_NOT_FOUND"
        );
    }
}

#[tokio::test]
async fn catch_up_asks_for_another_caught_up_at_the_present_ends() {
    let (kafka, server, topic) = stage(1).await;
    let caught_up = |history: &History| {
        history
            .pick(|event| matches!(event, Event::CaughtUp(_)).then_some(()))
            .len()
    };
    let all = of_prefix(&topic)
        .at_earliest()
        .windowed(|window| window.max_records = 10);
    let mut sessions = Vec::new();
    for open in [all.clone(), all.in_group(&topic)] {
        let session = server.worker(open).await;
        session
            .until("CaughtUp", |history| caught_up(history) == 1)
            .await;
        session.ask(pause(Vec::new())).await.unwrap();
        sessions.push(session);
    }
    let later = format!("{topic}-later");
    kafka.create(&later, 1).await;
    kafka.fill(&later, [0], 100).await;
    kafka.fill(&topic, [0], 100).await;
    for session in sessions {
        session
            .ask(Command::CatchUp(v1::CatchUp::default()))
            .await
            .unwrap();
        session.owns(2).await;
        session.ack([]).await;
        assert_eq!(caught_up(&session.history()), 1);
        session.ask(resume(Vec::new())).await.unwrap();
        let history = session
            .until("CaughtUp", |history| caught_up(history) == 2)
            .await;
        assert_eq!(history.records.len(), 200);

        let rewind = to_position(At::Earliest(true), Vec::new());
        session.ask(Command::Seek(rewind)).await.unwrap();
        session
            .ask(Command::CatchUp(v1::CatchUp::default()))
            .await
            .unwrap();
        let history = session
            .until("CaughtUp", |history| caught_up(history) == 3)
            .await;
        assert_eq!(history.records.len(), 400);
    }
}
