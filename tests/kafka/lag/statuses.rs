//! Each status, from a real consumer that behaves so.

use serde_json::json;

use crate::support::{LagStatus::*, *};

/// Returns once the monitor has had time to find a stall, by finding one in a new group.
pub async fn outlast_a_stall(kafka: &Kafka, server: &Server, group: &str) {
    let topic = unique("topic");
    let canary = unique(&format!("{group}-canary"));
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 2).await;
    kafka.commit(&canary, &topic, 0, "").await;
    server.becomes(&canary, Stopped).await;
}

#[tokio::test]
async fn markers_and_open_transactions_are_no_stall_and_a_real_record_is() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    kafka.end(kafka.begin(&topic, 10).await, true).await;
    kafka.commit(&group, &topic, 10, "").await;
    let hung = kafka
        .join(
            &group,
            json!({"topic": topic, "settings": {"enable.auto.commit": false}}),
        )
        .await;
    kafka.stabilizes_at(&group, &[1]).await;
    let lag = server
        .lag_when(&group, |lag| lag.total_lag == Some(1) && lag.status() == Ok)
        .await;
    assert_eq!(seconds(lag.max_time_lag), Some(0.0));

    let transaction = kafka.begin(&topic, 5).await;
    outlast_a_stall(kafka, &server, &group).await;
    let lag = server.lag(&group).await;
    assert_eq!(lag.total_lag, Some(6));
    assert!(lag.status() == Ok || lag.cause() == v1::LagCause::HangingTransaction);

    kafka.end(transaction, true).await;
    let stalled = server
        .lag_when(&group, |lag| {
            lag.cause() == v1::LagCause::NotMoving && lag.max_time_lag.is_some()
        })
        .await;
    assert!(
        stalled.explanation.contains(&format!("{topic}:0")),
        "{stalled:?}"
    );
    assert!(stalled.partitions[0].client_id.starts_with("native"));
    server
        .lag_when(&group, |lag| {
            seconds(lag.max_time_lag) > seconds(stalled.max_time_lag)
        })
        .await;
    hung.leave().await;
}

#[tokio::test]
async fn retention_that_passes_records_is_a_loss_and_one_that_passes_a_marker_is_not() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    kafka.end(kafka.begin(&topic, 99).await, true).await;
    let done = format!("{group}-done");
    kafka.commit(&group, &topic, 10, "").await;
    kafka.commit(&done, &topic, 99, "").await;
    let mut watch = server.watch_lag(ids(&[&done]), false).await;
    watch
        .until(
            |event| matches!(event, LagEvent::Group(event) if event.total_lag == Some(1) && event.status() == Ok),
        )
        .await;

    kafka.trim(&topic, 100).await;
    let lag = server.lag(&group).await;
    assert_eq!(
        (
            lag.status(),
            lag.partitions[0].unread,
            lag.partitions[0].expired
        ),
        (DataLost, Some(0), Some(90))
    );
    assert_eq!(server.lag(&done).await.status(), Ok);
}

#[tokio::test]
async fn a_member_that_never_commits_is_a_warning_and_no_stall() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    let member = kafka
        .join(
            &group,
            json!({"topic": topic, "settings": {"enable.auto.commit": false}}),
        )
        .await;
    server
        .lag_when(&group, |lag| lag.partition_count == 1 && lag.status() == Ok)
        .await;
    kafka.fill(&topic, [0], 7).await;
    let lag = server
        .lag_when(&group, |lag| lag.severity() == v1::Severity::Warning)
        .await;
    assert_eq!(
        (lag.status(), lag.cause()),
        (Unknown, v1::LagCause::NoCommits)
    );
    assert_eq!(
        (
            lag.total_lag,
            lag.unknown_partitions,
            lag.partitions[0].unread
        ),
        (None, 1, Some(7))
    );
    member.leave().await;
}

#[tokio::test]
async fn a_group_stops_recovers_is_rewound_and_is_deleted_and_a_feed_tells_each_once() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    let open = of_topic(&topic).in_group(&group);
    let worker = server.worker(open.clone()).await;
    let mut feed = server.watch_lag(prefixed(&group), true).await;
    feed.status(Ok).await;
    drop(worker);
    eventually("it has left", async || kafka.has_no_members(&group).await).await;
    kafka.fill(&topic, [0], 50).await;
    let mut events = feed.status(Stopped).await;
    server.worker(open.to_the_end()).await.finish().await;
    events.extend(feed.status(Ok).await);
    eventually("it has left", async || kafka.has_no_members(&group).await).await;
    kafka.commit(&group, &topic, 5, "").await;
    events.extend(feed.status(Stopped).await);

    server
        .has_series(&["topicwire_group_status", &group, "stopped"], 1)
        .await;
    server.delete(deleting(ids(&[&group]))).await.unwrap();
    events.extend(
        feed.until(|event| *event == LagEvent::GroupDeleted(group.clone()))
            .await,
    );
    // The counter of what it has consumed stays.
    let left = server.series(&[&group]).await;
    assert!(
        left.iter()
            .all(|line| line.starts_with("messaging_client_consumed")),
        "{left:?}"
    );
    let statuses = events.iter().filter_map(|event| match event {
        LagEvent::Group(group) => Some(group.status()),
        _ => None,
    });
    // Between joining and its first commit it may be seen stalled.
    let statuses: Vec<_> = statuses
        .filter(|status| !matches!(status, Stalled | Unknown))
        .collect();
    assert_eq!(statuses, [Stopped, Ok, Rewound, Stopped]);
}

#[tokio::test]
async fn half_the_pace_is_falling_behind_and_twice_the_pace_catches_up() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    let pace = async |produced: usize, consumed: i64, offset: &mut i64| loop {
        server
            .produce(&topic, vec![v1::NewRecord::default(); produced])
            .await
            .unwrap();
        *offset += consumed;
        kafka.commit(&group, &topic, *offset, "").await;
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    };
    let mut offset = 0;
    let lag = tokio::select! { it = server.becomes(&group, FallingBehind) => it, () = pace(100, 50, &mut offset) => unreachable!() };
    assert!(
        lag.produce_rate > lag.consume_rate && lag.time_to_catch_up.is_none(),
        "{lag:?}"
    );
    let gains = |lag: &v1::GroupLag| lag.status() == Ok && lag.time_to_catch_up.is_some();
    tokio::select! { _ = server.lag_when(&group, gains) => {}, () = pace(1, 2, &mut offset) => {} }
}

#[tokio::test]
async fn a_topic_that_the_members_no_longer_read_is_not_held_against_them() {
    let (kafka, mut server, topic, group) = monitored(1, &[]).await;
    let old = format!("{topic}-old");
    kafka.create(&old, 1).await;
    kafka.fill(&old, [0], 9).await;
    kafka.commit(&group, &old, 0, "").await;
    server.becomes(&group, Stopped).await;
    let worker = server.worker(of_topic(&topic).in_group(&group)).await;
    server.becomes(&group, Ok).await;
    outlast_a_stall(kafka, &server, &group).await;
    worker.close().await;
    let lag = server
        .lag_when(&group, |lag| lag.member_count == Some(0))
        .await;
    assert_eq!(
        (lag.status(), lag.total_lag, seconds(lag.max_time_lag)),
        (Ok, Some(9), Some(0.0))
    );
    assert!(lag.partitions[1].ignored);
    assert_eq!(lag.cause(), v1::LagCause::UnreadTopic);

    server.restart("KILL", async {}).await;
    let again = server.has_cause(&group, v1::LagCause::UnreadTopic).await;
    assert_eq!(
        (again.status(), again.severity()),
        (Ok, v1::Severity::Warning)
    );
    let words = again.next_command.strip_prefix("topicwire ").unwrap();
    let (succeeded, dry_run) = Process::run(&mut server.cli(words), b"").await;
    assert!(
        succeeded && dry_run.stdout().concat().contains(&old),
        "{}",
        dry_run.stderr()
    );
    assert_eq!(kafka.offsets(&group).await.len(), 2);
}

#[tokio::test]
async fn leftovers_are_abandoned_and_a_live_broadcast_that_hangs_is_stalled() {
    let (kafka, server, topic, group) = monitored(1, &["--sweep", "GROUP-ruled=7d"]).await;
    kafka.fill(&topic, [0], 5).await;
    let ruled = format!("{group}-ruled");
    let dead = format!("{group}-1696754926097-00c0ffee12345678.broadcast");
    kafka.commit(&ruled, &topic, 0, "").await;
    kafka.commit(&dead, &topic, 0, "topicwire/1 beat=7").await;
    let open = of_topic(&topic)
        .broadcast(&format!("{group}-live"))
        .at_earliest();
    let hung = server
        .open(open.with(|lag| lag.set_ack_mode(v1::AckMode::Manual)))
        .await;
    server
        .becomes(&hung.history().opened().group_id, Stalled)
        .await;
    for id in [&ruled, &dead] {
        server
            .has_series(&[id, "topicwire_group_status", "abandoned"], 1)
            .await;
        assert_eq!(server.series(&[id, "partition="]).await, [""; 0]);
        assert_eq!(
            server.series(&[id, "last_known_lag_seconds"]).await,
            [""; 0]
        );
    }
}
