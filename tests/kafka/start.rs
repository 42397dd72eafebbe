//! Where a partition begins.

use serde_json::json;
use tonic::Code;

use crate::support::{
    v1::{MissingOffset, position::At},
    *,
};

#[tokio::test]
async fn a_session_that_stops_at_the_end_begins_at_the_first_record() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 2).await;
    for open in [of_topic(&topic), of_topic(&topic).broadcast(&topic)] {
        let session = Session::start(server.channel(), open.to_the_end(), false);
        assert_eq!(session.finish().await.offsets(), [0, 1]);
    }
}

#[tokio::test]
async fn at_latest_all_that_is_produced_after_assigned_arrives() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 5).await;
    let member = server
        .open(of_topic(&topic).in_group(&unique("group")).at_latest())
        .await;
    let groupless = server.open(of_topic(&topic)).await;
    kafka.fill(&topic, [0], 3).await;
    for session in [member, groupless] {
        assert_eq!(session.receives(3).await.offsets(), [5, 6, 7]);
    }
}

#[tokio::test]
async fn a_new_group_at_latest_that_acks_nothing_gets_the_same_records_again() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 5).await;
    for (round, source) in (0..).zip([of_topic(&topic), of_partitions(&topic, &[0])]) {
        let group = unique("group");
        let open = source.in_group(&group).at_latest();
        let first = server.open(open.clone()).await;
        assert_eq!(kafka.offsets(&group).await, [5 + round * 10]);
        kafka.fill(&topic, [0], 10).await;
        let seen = first.receives(10).await.offsets();
        drop(first);
        eventually("it is gone", async || server.sessions().await.is_empty()).await;
        assert_eq!(server.open(open).await.receives(10).await.offsets(), seen);
    }
}

#[tokio::test]
async fn a_time_finds_its_first_record_and_one_past_the_last_means_the_end() {
    let (kafka, server, topic) = stage(1).await;
    let now = jiff::Timestamp::now().as_second();
    let records = [3, 2, 1].map(|hours| json!({"timestamp": (now - hours * 3600) * 1000}));
    kafka.write(&topic, records, json!({})).await;
    let time = |seconds| At::Time(prost_types::Timestamp { seconds, nanos: 0 });
    for (at, expected) in [
        (time(now - 7200), 1),
        (At::Ago(millis(90 * 60_000).unwrap()), 2),
        (time(now + 3600), 3),
        (time(-5), 0),
    ] {
        for open in [
            of_topic(&topic),
            of_topic(&topic).in_group(&unique("group")),
        ] {
            let session = server.open(open.starting(at)).await;
            assert_eq!(
                session.history().assigned()[0].offset,
                Some(expected),
                "{at:?}"
            );
        }
    }
}

#[tokio::test]
async fn missing_offset_decides_for_an_old_topic_in_a_known_group() {
    let (kafka, server, known) = stage(1).await;
    let old = unique("topic");
    kafka.create(&old, 1).await;
    kafka.fill(&old, [0], 4).await;
    let open = async |missing: MissingOffset| {
        let group = unique("group");
        kafka.commit(&group, &known, 0, "").await;
        of_topic(&old)
            .in_group(&group)
            .at_latest()
            .with(|open| open.set_missing_offset(missing))
    };
    for (missing, expected) in [(MissingOffset::Earliest, 0), (MissingOffset::Start, 4)] {
        let session = server.open(open(missing).await).await;
        assert_eq!(session.history().assigned()[0].offset, Some(expected));
    }
    let status = server.refusal(open(MissingOffset::Fail).await).await;
    assert_eq!(
        (status.code(), &*reason(&status)),
        (Code::FailedPrecondition, "NO_COMMITTED_OFFSET")
    );
}

#[tokio::test]
async fn another_clients_commit_is_trusted_and_start_does_not_move_it() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 5).await;
    kafka
        .commit(&group, &topic, 3, "written by another client\0")
        .await;
    let session = server
        .worker(of_topic(&topic).in_group(&group).at_latest().to_the_end())
        .await;
    assert_eq!(session.finish().await.offsets(), [3, 4]);
}

#[tokio::test]
async fn start_offsets_resume_and_notice_a_topic_that_was_created_again() {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, 0..2, 3).await;
    let mut resume = server
        .open(of_topic(&topic))
        .await
        .close()
        .await
        .assigned()
        .remove(0);
    resume.offset = Some(2);
    let open = of_topic(&topic)
        .to_the_end()
        .with(|open| open.start_offsets = vec![resume]);
    let starts =
        |history: &History| Vec::from_iter(history.assigned().iter().map(|start| start.offset()));
    assert_eq!(
        starts(&server.open(open.clone()).await.finish().await),
        [2, 0]
    );
    assert_eq!(
        starts(&server.open(open.clone().at_latest()).await.finish().await),
        [2, 3]
    );

    kafka.delete(&topic).await;
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 3).await;
    let history = server.open(open).await.finish().await;
    assert_eq!(history.offsets(), [0, 1, 2]);
    assert_eq!(history.notices("TOPIC_RECREATED").len(), 1);
}

#[tokio::test]
async fn a_commit_outside_the_log_gets_a_notice_and_the_first_record() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 10).await;
    kafka.trim(&topic, 8).await;
    for (offset, reason) in [(2, "RECORDS_EXPIRED"), (99, "OFFSET_OUT_OF_RANGE")] {
        let group = unique("group");
        kafka.commit(&group, &topic, offset, "").await;
        let history = server
            .worker(of_topic(&topic).in_group(&group).to_the_end())
            .await
            .finish()
            .await;
        assert_eq!(history.offsets(), [8, 9]);
        assert_eq!(history.notices(reason)[0].offset, Some(8));
    }
}

#[tokio::test]
async fn retention_that_passes_a_live_session_gets_a_notice_and_the_first_survivor() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    // Far more than a session prefetches.
    kafka
        .write(&topic, vec![json!({"size": 500_000}); 80], json!({}))
        .await;
    let open = of_topic(&topic)
        .in_group(&group)
        .windowed(|window| window.max_records = 1);
    let session = server.open(open).await;
    session.receives(1).await;
    kafka.trim(&topic, 78).await;

    let mut offsets = vec![0];
    while offsets.last() != Some(&79) {
        session.ack([offsets.len() as u64]).await;
        offsets = session.receives(offsets.len() + 1).await.offsets();
    }
    let prefetched = offsets.len() as i64 - 2;
    assert_eq!(offsets, Vec::from_iter((0..prefetched).chain([78, 79])));
    let notice = session.notice("RECORDS_EXPIRED").await;
    assert!(
        notice
            .problem
            .unwrap()
            .message
            .starts_with(&format!("offsets {prefetched} to 77"))
    );
}

#[tokio::test]
async fn manual_partitions_commit_without_joining_and_show_that_they_live() {
    let (kafka, server, topic) = stage(3).await;
    let group = unique("group");
    kafka.fill(&topic, 0..3, 2).await;
    let session = server
        .worker(of_partitions(&topic, &[0, 2]).in_group(&group))
        .await;
    session.receives(4).await;
    session.commit().await;
    let commits = kafka.commits(&group).await;
    assert_eq!(
        Vec::from_iter(commits.iter().map(|((_, p), (at, _))| (*p, *at))),
        [(0, 2), (2, 2)]
    );
    assert!(kafka.has_no_members(&group).await);
    eventually("it commits again", async || {
        kafka.commits(&group).await != commits
    })
    .await;
    assert_eq!(kafka.offsets(&group).await, [2, 2]);

    let _member = server.worker(of_topic(&topic).in_group(&group)).await;
    let refused = server
        .refusal(of_partitions(&topic, &[1]).in_group(&group))
        .await;
    for status in [refused, session.end().await.unwrap_err()] {
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::FailedPrecondition, "GROUP_HAS_MEMBERS")
        );
    }
}

#[tokio::test]
async fn a_session_without_a_group_leaves_nothing_in_kafka() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 2).await;
    let session = server.open(of_topic(&topic).at_earliest()).await;
    session.receives(2).await;
    assert_eq!(
        session.ask(Command::Commit(v1::Commit {})).await,
        Err("NO_GROUP".into())
    );
    session.close().await;
    assert!(
        !kafka
            .names("groups")
            .await
            .iter()
            .any(|id| id.contains("topicwire"))
    );
}
