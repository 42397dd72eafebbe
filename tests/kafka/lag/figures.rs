//! Offsets and time lags.

use serde_json::json;

use crate::support::*;

fn written_ago(seconds: i64, key: &str) -> serde_json::Value {
    let timestamp = jiff::Timestamp::now().as_millisecond() - seconds * 1000;
    json!({"partition": 0, "key": base64(key), "size": 1, "timestamp": timestamp})
}

fn has_time_lag(group: &v1::GroupLag) -> bool {
    group.max_time_lag.is_some()
}

#[tokio::test]
async fn time_lag_is_the_age_of_the_first_unread_record_and_needs_no_history() {
    let (kafka, _, topic) = stage(1).await;
    let server = Server::with(kafka, &["--lag-interval", "0"]).await;
    let group = unique("group");
    kafka
        .write(
            &topic,
            [9000, 7200, 3600, 0].map(|age| written_ago(age, "k")),
            json!({}),
        )
        .await;
    for (offset, age) in [(1, 7200.0), (2, 3600.0), (3, 0.0)] {
        kafka.commit(&group, &topic, offset, "").await;
        let lag = server.lag_when(&group, has_time_lag).await;
        assert!(
            (age..age + 300.0).contains(&seconds(lag.max_time_lag).unwrap()),
            "{lag:?}"
        );
        assert_eq!(
            (lag.total_lag, lag.status()),
            (Some(4 - offset), LagStatus::Unknown)
        );
    }
    kafka.commit(&group, &topic, 4, "").await;
    let lag = server
        .lag_when(&group, |lag| lag.partitions[0].commit_time.is_some())
        .await;
    assert_eq!(
        (seconds(lag.max_time_lag), lag.status()),
        (Some(0.0), LagStatus::Ok)
    );

    assert_eq!(server.lags(prefixed(&group)).await.len(), 1);
    let watch = server
        .lag_client()
        .watch_lag(v1::WatchLagRequest::default())
        .await;
    assert_eq!(refused(watch).1, "NOT_MONITORED");
}

#[tokio::test]
async fn time_lag_passes_a_compacted_gap() {
    let (kafka, server, _, group) = monitored(1, &[]).await;
    let topic = unique("topic");
    let eager =
        json!({"cleanup.policy": "compact", "segment.ms": 1, "min.cleanable.dirty.ratio": 0});
    kafka.create_with(&topic, 1, eager).await;
    for (age, key) in [(9000, "a"), (8000, "a"), (3600, "a"), (0, "b")] {
        kafka
            .write(&topic, [written_ago(age, key)], json!({}))
            .await;
    }
    eventually("the log is compacted", async || {
        kafka.read(&topic).await[0]["offset"] == 2
    })
    .await;
    kafka.commit(&group, &topic, 0, "").await;
    let lag = server.lag_when(&group, has_time_lag).await;
    assert!(
        (3600.0..3900.0).contains(&seconds(lag.max_time_lag).unwrap()),
        "{lag:?}"
    );
}

#[tokio::test]
async fn the_budget_leaves_time_lags_for_later_and_never_offsets() {
    let (kafka, none, topic, group) = monitored(8, &["--lag-fetch-bytes", "0"]).await;
    kafka.fill(&topic, 0..8, 2).await;
    kafka
        .ask(json!({"op": "create-idle-groups", "prefix": group, "topic": topic, "count": 1, "partitions": 8}))
        .await;
    let group = format!("{group}0");
    let lag = none.becomes(&group, LagStatus::Stopped).await;
    assert_eq!((lag.total_lag, lag.max_time_lag), (Some(16), None));

    let two_looks = Server::with(
        kafka,
        &["--lag-interval", "0", "--lag-fetch-bytes", "32768"],
    )
    .await;
    assert!(time_lag_count(&two_looks.lag(&group).await) <= 2);
    two_looks
        .lag_when(&group, |lag| time_lag_count(lag) == 8)
        .await;
}

#[tokio::test]
async fn lag_is_never_negative_under_fast_commits() {
    let (kafka, server, topic, group) = monitored(3, &[]).await;
    let worker = server.worker(of_topic(&topic).in_group(&group)).await;
    let load = async {
        loop {
            server
                .produce(&topic, vec![v1::NewRecord::default(); 20])
                .await
                .unwrap();
            worker.send(Command::Commit(v1::Commit {}), "").await;
        }
    };
    let sample = async {
        let mut commits = std::collections::BTreeSet::new();
        while commits.len() < 100 {
            for row in server.lag(&group).await.partitions {
                assert!(row.committed_offset <= row.log_end_offset, "{row:?}");
                commits.insert((row.partition, row.committed_offset));
            }
        }
    };
    tokio::select! { () = sample => {}, () = load => {} }
    assert_eq!(kafka.offsets(&group).await.len(), 3);
}

#[tokio::test]
async fn partial_commits_unknown_ids_and_narrowing_are_each_answered() {
    let (kafka, server, topic, group) = monitored(3, &["--lag-exclude", "GROUP-hidden"]).await;
    let other = unique("topic");
    let hidden = format!("{group}-hidden");
    kafka.create(&other, 1).await;
    kafka.fill(&topic, 0..3, 5).await;
    kafka
        .ask(json!({"op": "create-idle-groups", "prefix": group, "topic": topic, "count": 3, "partitions": 2}))
        .await;
    let first = format!("{group}0");
    kafka.commit(&first, &other, 0, "").await;
    kafka.commit(&hidden, &other, 0, "").await;

    let lags = server.lags(ids(&[&first, &hidden, "no-such-group"])).await;
    let totals = |lag: &v1::GroupLag| (lag.total_lag, lag.unknown_partitions, lag.partition_count);
    assert_eq!(
        Vec::from_iter(lags.iter().map(totals)),
        [(Some(0), 0, 1), (Some(10), 1, 4), (None, 0, 0)]
    );
    assert_eq!(
        (lags[1].partitions[2].lag, lags[1].partitions[2].unread),
        (None, Some(5))
    );
    assert_eq!(lags[2].problem.as_ref().unwrap().reason, "GROUP_NOT_FOUND");

    eventually("three are monitored", async || {
        server.lags(None).await.len() == 3
    })
    .await;
    let get = async |request| {
        server
            .lag_client()
            .get_lag(request)
            .await
            .unwrap()
            .into_inner()
    };
    let narrowed = v1::GetLagRequest {
        topics: Some(names(&[&other])),
        totals_only: true,
        ..Default::default()
    };
    eventually("one reads the other topic", async || {
        get(narrowed.clone()).await.groups.len() == 1
    })
    .await;
    let narrowed = get(narrowed).await.groups.remove(0);
    assert_eq!(
        (totals(&narrowed), narrowed.status(), narrowed.partitions),
        ((Some(0), 0, 1), LagStatus::Ok, vec![])
    );

    let groups = prefixed(&group).map(|filter| v1::GroupFilter {
        ids: vec![hidden.clone(), first],
        ..filter
    });
    let mut request = v1::GetLagRequest {
        groups,
        page_size: 1,
        ..Default::default()
    };
    let mut paged = Vec::new();
    for _ in 0..4 {
        let page = get(request.clone()).await;
        paged.extend(
            page.groups
                .into_iter()
                .map(|other| other.group_id.replace(&group, "")),
        );
        request.page_token = page.next_page_token;
    }
    assert_eq!(
        (paged.join(" "), request.page_token),
        ("-hidden 0 1 2".into(), String::new())
    );

    let mut watch = server
        .watch_lag(ids(&[&hidden, &format!("{group}-none")]), false)
        .await;
    let events = watch
        .until(|event| matches!(event, LagEvent::Synced(_)))
        .await
        .into_iter();
    let reasons = events.filter_map(|event| match event {
        LagEvent::Group(group) => Some(group.problem?.reason),
        _ => None,
    });
    assert_eq!(
        reasons.collect::<Vec<_>>(),
        ["NOT_MONITORED", "GROUP_NOT_FOUND"]
    );
}

#[tokio::test]
async fn a_topic_that_is_created_again_starts_afresh() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    kafka
        .write(&topic, vec![written_ago(7200, "k"); 100], json!({}))
        .await;
    kafka.commit(&group, &topic, 10, "").await;
    server
        .lag_when(&group, |lag| {
            lag.status() == LagStatus::Stopped && has_time_lag(lag)
        })
        .await;
    let mut watch = server.watch_lag(ids(&[&group]), false).await;

    kafka.delete(&topic).await;
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 20).await;
    eventually("the new commit stands", async || {
        kafka.commit(&group, &topic, 10, "").await;
        server.lag(&group).await.total_lag == Some(10)
    })
    .await;
    let is_new =
        |event: &LagEvent| matches!(event, LagEvent::Group(event) if event.total_lag == Some(10));
    let Some(LagEvent::Group(first)) = watch.until(is_new).await.pop() else {
        unreachable!()
    };
    assert_ne!(first.status(), LagStatus::Stopped);
    let lag = server.lag_when(&group, has_time_lag).await;
    assert!(
        lag.partitions[0].log_end_offset == Some(20) && seconds(lag.max_time_lag) < Some(300.0),
        "{lag:?}"
    );
}
