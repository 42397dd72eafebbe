//! `Open.end` and `Open.last`.

use serde_json::json;
use tonic::Code;

use crate::support::{v1::position::At, *};

fn until_offsets(open: v1::Open, offsets: Vec<v1::PartitionOffset>) -> v1::Open {
    let position = None;
    open.with(|open| open.end = Some(v1::End { position, offsets }))
}

fn until(open: v1::Open, end: At) -> v1::Open {
    let (position, offsets) = (at(end), Vec::new());
    open.with(|open| open.end = Some(v1::End { position, offsets }))
}

fn second(seconds: i64) -> At {
    At::Time(prost_types::Timestamp { seconds, nanos: 0 })
}

#[tokio::test]
async fn a_group_commits_exactly_its_end_and_the_next_job_goes_on_from_there() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    kafka.fill(&topic, 0..2, 1000).await;
    let job = async |offsets| {
        let open = until_offsets(of_topic(&topic).in_group(&group), offsets);
        server.worker(open).await.finish().await
    };
    let first = job(vec![offset_in(&topic, 0, 400), offset_in(&topic, 1, 0)]).await;
    assert_eq!(first.offsets(), Vec::from_iter(0..400));
    assert_eq!(kafka.offsets(&group).await, [400, 0]);
    assert!(first.notices("END_NOT_IN_LOG").is_empty());

    let second = job(vec![offset_in(&topic, 0, 300)]).await;
    assert_eq!(second.offsets(), Vec::from_iter(0..1000));
    assert_eq!(kafka.offsets(&group).await, [400, 1000]);

    let third = job(vec![offset_in(&topic, 0, 5000)]).await;
    assert_eq!(
        (
            third.records.len(),
            third.notices("END_NOT_IN_LOG")[0].offset()
        ),
        (600, 1000)
    );
}

#[tokio::test]
async fn a_time_range_takes_its_start_and_not_its_end_nor_later_records() {
    let (kafka, server, topic) = stage(1).await;
    let now = jiff::Timestamp::now().as_second() - 100;
    let stamped = (0..10).map(|at| json!({"timestamp": (now + at) * 1000, "size": 1}));
    kafka
        .write(&topic, stamped, json!({"compression.type": "zstd"}))
        .await;
    let range = until(of_topic(&topic).starting(second(now + 3)), second(now + 7));
    let history = server.open(range).await.finish().await;
    assert_eq!(
        (history.offsets(), history.progress()[&0].offset()),
        (vec![3, 4, 5, 6], 7)
    );

    let future = until(of_topic(&topic).at_earliest(), second(now + 9999));
    let paused = server
        .open(future.with(|open| open.start_paused = true))
        .await;
    paused.notice("END_NOT_IN_LOG").await;
    kafka.fill(&topic, [0], 5).await;
    assert!(
        paused
            .ask(Command::CatchUp(v1::CatchUp::default()))
            .await
            .is_err()
    );
    paused.send(resume(Vec::new()), "").await;
    assert_eq!(paused.finish().await.offsets(), Vec::from_iter(0..10));
}

#[tokio::test]
async fn the_last_records_are_counted_without_markers_and_aborted_ones() {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, 0..2, 2).await;
    for (count, commits) in [(1, true), (1, true), (50, false)] {
        kafka.end(kafka.begin(&topic, count).await, commits).await;
    }
    let last = |count| {
        of_partitions(&topic, &[0])
            .to_the_end()
            .with(|open| open.last = count)
    };
    eventually("the last marker is written", async || {
        let described = server
            .run(&format!("topics describe {topic} --format json"))
            .await;
        described.unwrap().contains(r#""last_stable_offset":57"#)
    })
    .await;
    for (open, expected) in [
        (last(1), &[4][..]),
        (last(3), &[1, 2, 4]),
        (last(1000), &[0, 1, 2, 4]),
        (last(2).with(|open| open.read_uncommitted = true), &[54, 55]),
        (
            until_offsets(last(2), vec![offset_in(&topic, 0, 4)]),
            &[1, 2],
        ),
    ] {
        assert_eq!(server.open(open).await.finish().await.offsets(), expected);
    }

    let following = server
        .open(of_topic(&topic).with(|open| open.last = 1))
        .await;
    following.receives(2).await;
    kafka.fill(&topic, [1], 1).await;
    assert_eq!(following.receives(3).await.offsets()[2], 2);
    for open in [
        last(1).in_group("any"),
        last(1).at_earliest(),
        last(1_000_001),
    ] {
        assert_eq!(server.refusal(open).await.code(), Code::InvalidArgument);
    }
}
