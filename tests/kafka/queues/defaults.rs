//! A queue that sets nothing, on a Kafka that was not prepared for it, neither loses a job nor stalls.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::json;

use super::queue;
use crate::support::*;

fn own_dead_letters(group: &str) -> String {
    format!("__topicwire.dlq.{group}")
}

fn paused(open: v1::Open) -> v1::Open {
    open.with(|open| open.start_paused = true)
}

#[tokio::test]
async fn new_workers_of_a_new_queue_do_the_jobs_that_were_waiting_and_none_that_was_aborted() {
    let (kafka, server, topic) = stage(1).await;
    kafka.end(kafka.begin(&topic, 3).await, false).await;
    kafka.fill(&topic, [0], 5).await;
    let group = unique("queue");
    let open = of_topic(&topic).in_queue(&group);
    let workers = join_all([(); 3].map(|()| server.worker(open.clone()))).await;
    let done = || workers.iter().flat_map(|worker| worker.history().offsets());
    eventually("the jobs are done", async || done().count() >= 5).await;
    kafka.empties_queue(&group).await;
    assert_eq!(Vec::from_iter(done().sorted()), [4, 5, 6, 7, 8]);
}

#[tokio::test]
async fn a_group_that_somebody_else_configured_is_not_changed_and_skips_no_job() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("queue");
    let settings = json!({"share.isolation.level": "read_committed"});
    kafka
        .ask(json!({"op": "configure", "group": group, "settings": settings}))
        .await;
    let refusal = server.refusal(of_topic(&topic).in_queue(&group)).await;
    assert_eq!(reason(&refusal), "QUEUE_UNFIT");
    assert!(
        refusal
            .message()
            .ends_with("--add-config share.auto.offset.reset=earliest")
    );
}

#[tokio::test]
async fn a_job_that_outlasts_five_workers_is_a_dead_letter() {
    let (kafka, server, topic, group, open) = queue(1, json!({})).await;
    let open = open.with(|open| open.drain_timeout = millis(1));
    for retries in 0..4 {
        let worker = server.open(open.clone()).await;
        worker.receives(1).await;
        assert_eq!(worker.close().await.attempts(), [(0, retries)]);
    }
    let fifth = server.open(open).await;
    let topic_of_letters = own_dead_letters(&group);
    eventually("it is a dead letter", async || {
        kafka.read(&topic_of_letters).await.len() == 1
    })
    .await;
    kafka.empties_queue(&group).await;
    assert_eq!(
        origin(&kafka.read(&topic_of_letters).await[0], "topic"),
        topic
    );
    assert_eq!(fifth.close().await.attempts(), []);
}

fn failing_the_first(server: &Server, open: v1::Open) -> Session {
    Session::answering(server.channel(), open, |record| match record.offset() {
        0 => Answer::Backoff,
        _ => Answer::Ack,
    })
}

#[tokio::test]
async fn a_job_that_always_fails_keeps_no_other_waiting() {
    let (kafka, server, _, group, open) = queue(21, json!({})).await;
    let worker = failing_the_first(&server, open);
    let has_all = |history: &History| history.offsets().into_iter().unique().count() == 21;
    worker.until("the good jobs", has_all).await;
    // Past Kafka's limit of deliveries, it is still retried.
    worker
        .until("more attempts", |history| {
            history.attempts().contains(&(0, 5))
        })
        .await;
    assert_eq!(kafka.queue_lag(&group).await, Some(1));
    assert!(kafka.read(&own_dead_letters(&group)).await.is_empty());
}

#[tokio::test]
async fn a_job_that_always_fails_is_a_dead_letter_once_it_holds_its_partition_up() {
    let settings = json!({"share.partition.max.record.locks": 100});
    let (kafka, server, topic, group, open) = queue(100, settings).await;
    kafka.fill(&topic, [0], 200).await;
    let worker = failing_the_first(&server, open);
    assert_eq!(worker.notice("QUEUE_HELD_UP").await.offset, Some(0));
    kafka.empties_queue(&group).await;
    let letters = kafka.read(&own_dead_letters(&group)).await;
    assert_eq!(
        Vec::from_iter(letters.iter().map(|it| origin(it, "offset"))),
        ["0"]
    );
    assert_eq!(worker.close().await.offsets().iter().unique().count(), 300);
}

#[tokio::test]
async fn a_job_that_kills_its_worker_takes_no_other_job_of_the_window_with_it() {
    let (kafka, server, _, group, open) = queue(10, json!({})).await;
    let open = open.windowed(|window| window.max_records = 10);
    let answer = |record: &v1::ConsumedRecord| {
        if record.offset() == 2 {
            Answer::Die
        } else {
            Answer::Ack
        }
    };
    for _ in 0..4 {
        let worker = Session::answering(server.channel(), open.clone(), answer);
        worker.end().await.unwrap_err();
        server.has_no_sessions().await;
    }
    let _survivor = server.worker(open).await;
    kafka.empties_queue(&group).await;
    let letters = kafka.read(&own_dead_letters(&group)).await;
    assert_eq!(
        Vec::from_iter(letters.iter().map(|it| origin(it, "offset"))),
        ["2"]
    );
}

#[tokio::test]
async fn a_job_that_has_failed_often_outlasts_two_deploys() {
    let (_, server, _, _, open) = queue(1, json!({})).await;
    for _ in 0..3 {
        let worker = failing_the_first(&server, open.clone().with_backoff(&[10]));
        worker.receives(6).await;
        worker.close().await;
    }
}

#[tokio::test]
async fn a_paused_worker_keeps_no_job_from_the_others() {
    let (kafka, server, topic, _, open) = queue(1, json!({})).await;
    let paused = server.worker(open.clone()).await;
    paused.receives(1).await;
    paused.commit().await;
    // Its next fetch is waiting in the broker.
    paused.ask(pause(Vec::new())).await.unwrap();
    kafka.fill(&topic, [0], 1).await;
    assert_eq!(server.worker(open).await.receives(1).await.offsets(), [1]);
}

#[tokio::test]
async fn from_latest_a_topic_that_is_created_between_two_sessions_is_read_whole() {
    let (kafka, server, _) = stage(1).await;
    let topic = unique("later");
    let open = of_topic(&topic).in_queue(&unique("queue")).at_latest();
    server.open(open.clone()).await.close().await;
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 3).await;
    assert_eq!(
        server.worker(open).await.receives(3).await.offsets(),
        [0, 1, 2]
    );
}

#[tokio::test]
async fn idle_workers_take_the_jobs_of_every_partition_while_others_are_busy() {
    let (kafka, server, topic) = stage(6).await;
    let group = unique("queue");
    let open = of_topic(&topic).in_queue(&group);
    let busy = join_all([(); 3].map(|()| server.open(open.clone()))).await;
    kafka.fill(&topic, [0, 2, 4], 1).await;
    join_all(busy.iter().map(|worker| worker.receives(1))).await;
    let idle = server.worker(open).await;
    kafka.fill(&topic, 0..6, 10).await;
    let history = idle.receives(60).await;
    assert_eq!(history.record_ids().iter().unique().count(), 60);
}

#[tokio::test]
async fn from_latest_nothing_after_assigned_is_missed_even_in_a_new_topic_of_the_same_name() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 3).await;
    let (group, later) = (unique("queue"), unique("later"));
    let open = of_topic(&topic).in_queue(&group).at_latest();
    let open = open.with(|open| open.topics = Some(names(&[&topic, &later])));
    let worker = server.open(paused(open.clone())).await;
    worker.owns(1).await;
    kafka.fill(&topic, [0], 2).await;
    worker.ask(resume(Vec::new())).await.unwrap();
    assert_eq!(worker.receives(1).await.offsets(), [3]);
    worker.ack([1]).await;
    assert_eq!(worker.receives(2).await.offsets(), [3, 4]);

    // The worker is busy, so it fetches nothing of the new topics until they have records.
    kafka.create(&later, 1).await;
    kafka.fill(&later, [0], 2).await;
    kafka.delete(&topic).await;
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 2).await;
    for id in 3..=6 {
        worker.receives(id).await;
        worker.ack([id as u64]).await;
    }
    let new = worker.close().await.record_ids().split_off(2);
    let expected = [&topic, &later].map(|name| [0, 1].map(|offset| (name.clone(), 0, offset)));
    assert_eq!(
        BTreeSet::from_iter(new),
        expected.concat().into_iter().collect()
    );
    // The same program opens again, though the group now begins new partitions at their start.
    server.open(open).await.close().await;
}

#[tokio::test]
async fn jobs_that_retention_deletes_unread_raise_a_notice() {
    for is_running in [true, false] {
        let (kafka, server, topic, _, open) = queue(100, json!({})).await;
        let mut worker = server
            .open(
                open.clone()
                    .with(|open| open.limit = u64::from(!is_running)),
            )
            .await;
        worker.receives(1).await;
        kafka.trim(&topic, 90).await;
        worker.ack([1]).await;
        if !is_running {
            worker.finish().await;
            worker = server.open(open).await;
        }
        let notice = worker.notice("RECORDS_EXPIRED").await;
        assert_eq!(notice.offset, Some(90));
        assert!(
            notice
                .problem
                .unwrap()
                .message
                .starts_with("offsets 1 to 89 ")
        );
        worker
            .until("the next job", |history| history.offsets().contains(&90))
            .await;
    }
}

#[tokio::test]
async fn a_queue_that_has_never_had_a_job_shows_its_lag_and_its_expired_jobs() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("queue");
    let open = of_topic(&topic).in_queue(&group);
    server.open(open.clone()).await.close().await;
    kafka.fill(&topic, [0], 10).await;
    assert_eq!(server.lag(&group).await.total_lag, Some(10));
    kafka.trim(&topic, 6).await;
    assert_eq!(
        server
            .worker(open)
            .await
            .notice("RECORDS_EXPIRED")
            .await
            .offset,
        Some(6)
    );
}

#[tokio::test]
async fn a_job_that_is_deleted_during_its_first_delay_raises_a_notice() {
    let (kafka, server, topic, _, open) = queue(1, json!({})).await;
    let worker = server.open(open.with_backoff(&[10])).await;
    worker.receives(1).await;
    kafka.trim(&topic, 1).await;
    let nack = v1::Nack {
        ids: vec![1],
        ..Default::default()
    };
    worker.ask(Command::Nack(nack)).await.unwrap();
    assert_eq!(worker.notice("RECORDS_EXPIRED").await.offset, Some(1));
}

#[tokio::test]
async fn jobs_that_are_deleted_after_they_were_done_raise_no_notice() {
    let (kafka, server, topic, group, open) = queue(10, json!({})).await;
    let first = server.worker(open.clone()).await;
    kafka.empties_queue(&group).await;
    first.close().await;
    kafka.trim(&topic, 10).await;
    kafka.fill(&topic, [0], 1).await;
    let second = server.worker(open).await;
    second.receives(1).await;
    assert_eq!(second.close().await.notices("RECORDS_EXPIRED"), []);
}

#[tokio::test]
async fn a_fetch_quota_costs_no_job() {
    const JOBS: usize = 265;
    let settings = json!({"share.record.lock.duration.ms": 15_000});
    let (kafka, server, topic, group, open) = queue(0, settings).await;
    let jobs = vec![json!({"size": 6000}); JOBS];
    kafka.write(&topic, jobs, json!({"batch.size": 8000})).await;
    let worker = server
        .worker(paused(open.windowed(|window| window.max_records = 50)))
        .await;
    let opened = worker.history().opened().clone();
    let client = format!("topicwire.{}.{}", opened.replica, opened.session_id).replace(':', "_");
    kafka.set_fetch_quota(Some(&client), Some(100_000)).await;
    worker.ask(resume(Vec::new())).await.unwrap();
    worker.notice("QUEUE_MAY_DROP").await;
    let history = worker.receives(JOBS).await;
    assert!(history.offsets().into_iter().sorted().eq(0..JOBS as i64));
    assert!(kafka.read(&own_dead_letters(&group)).await.is_empty());
}

#[tokio::test]
async fn a_deleted_dead_letter_topic_is_created_again() {
    let (kafka, server, _, group, open) = queue(1, json!({})).await;
    let worker = server
        .open(open.with_retries(|retry| retry.max_attempts = 1))
        .await;
    worker.receives(1).await;
    kafka.delete(&own_dead_letters(&group)).await;
    let nack = v1::Nack {
        ids: vec![1],
        ..Default::default()
    };
    worker.ask(Command::Nack(nack)).await.unwrap();
    kafka.empties_queue(&group).await;
    assert_eq!(kafka.read(&own_dead_letters(&group)).await.len(), 1);
}

#[tokio::test]
async fn a_broker_that_cannot_create_its_share_log_raises_a_notice() {
    let kafka = Kafka::start(&["share.coordinator.state.topic.replication.factor=3"]).await;
    kafka.create("jobs", 1).await;
    let server = Server::start(&kafka).await;
    let worker = Session::start(server.channel(), of_topic("jobs").in_queue("workers"), true);
    let message = worker
        .notice("KAFKA_UNAVAILABLE")
        .await
        .problem
        .unwrap()
        .message;
    assert!(
        message.contains("share.coordinator.state.topic.replication.factor"),
        "{message}"
    );
}

#[test]
fn the_compose_files_broker_has_every_setting_that_one_broker_needs() {
    let read = |path| std::fs::read_to_string(repository().join(path)).unwrap();
    let (compose, local) = (read("deploy/compose.yaml"), read("deploy/local/kafka.sh"));
    let is_for_one_broker =
        |word: &&str| word.ends_with("replication.factor=1") || word.ends_with("min.isr=1");
    let settings = Vec::from_iter(local.split_whitespace().filter(is_for_one_broker));
    assert_eq!(settings.len(), 5);
    for setting in settings {
        let variable = setting.to_uppercase().replace('.', "_").replace('=', ": ");
        assert!(compose.contains(&format!("KAFKA_{variable}")), "{setting}");
    }
}
