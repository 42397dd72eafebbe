//! Sessions in share groups.

mod defaults;

use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::{Value, json};
use tonic::Code;

use crate::{lag::statuses::outlast_a_stall, support::*};

/// A topic of one partition with `count` records, and the Open of a new queue on it.
async fn queue(
    count: usize,
    settings: Value,
) -> (&'static Kafka, Server, String, String, v1::Open) {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], count).await;
    let group = kafka.create_queue(settings).await;
    let open = of_topic(&topic).in_queue(&group);
    (kafka, server, topic, group, open)
}

async fn dead_letter_topic(kafka: &Kafka) -> String {
    let topic = unique("dead");
    kafka.create(&topic, 1).await;
    topic
}

#[tokio::test]
async fn each_worker_of_one_partition_takes_no_more_than_its_window() {
    let (kafka, server, _, group, open) = queue(20, json!({})).await;
    let workers = join_all((0..4).map(|_| server.open(open.clone()))).await;
    let firsts = join_all(workers.iter().map(|worker| worker.receives(1))).await;
    let held = Vec::from_iter(firsts.iter().flat_map(History::offsets).sorted());
    assert_eq!(held, [0, 1, 2, 3]);
    firsts[0]
        .opened()
        .features
        .iter()
        .find(|name| *name == "queue")
        .unwrap();
    let sessions = server.sessions().await;
    assert!(
        sessions
            .iter()
            .all(|session| session.group_id == group && session.unacked_records == 1)
    );

    // Three hold theirs, while the fourth does all the rest.
    for id in 1..=17 {
        workers[0].receives(id).await;
        workers[0].ack([id as u64]).await;
    }
    workers[0].commit().await;
    assert_eq!(kafka.queue_lag(&group).await, Some(3));
    for worker in &workers[1..] {
        worker.send(Command::Close(v1::Close {}), "").await;
        worker.revoking().await;
        worker.ack([1]).await;
        assert_eq!(worker.finish().await.records.len(), 1);
    }
    kafka.empties_queue(&group).await;
    assert_eq!(workers[0].close().await.records.len(), 17);
}

#[tokio::test]
async fn a_job_three_times_as_long_as_the_lock_runs_once() {
    const LOCK: Duration = Duration::from_secs(4);
    let settings = json!({"share.record.lock.duration.ms": LOCK.as_millis() as u64});
    let (kafka, server, _, group, open) = queue(1, settings).await;
    let slow = server.open(open.clone()).await;
    slow.receives(1).await;
    let idle = server.worker(open).await;
    tokio::time::sleep(3 * LOCK).await;
    slow.ack([1]).await;
    slow.commit().await;
    kafka.empties_queue(&group).await;
    assert_eq!(slow.close().await.attempts(), [(0, 0)]);
    assert_eq!(idle.close().await.attempts(), []);
}

#[tokio::test]
async fn a_pattern_takes_a_new_topic_whole_in_every_codec_and_without_what_was_aborted() {
    let (kafka, server, prefix) = stage(1).await;
    let group = kafka.create_queue(json!({})).await;
    let open = of_prefix(&prefix)
        .in_queue(&group)
        .windowed(|window| window.max_records = 70);
    let workers = [server.worker(open.clone()).await, server.worker(open).await];
    let topic = format!("{prefix}.new");
    kafka.create(&topic, 3).await;
    kafka.end(kafka.begin(&topic, 5).await, false).await;
    kafka.write_orders(&topic, 0..2000).await;
    let numbers = || {
        let records = workers.iter().flat_map(|worker| worker.history().records);
        Vec::from_iter(records.map(|(_, record)| order_number(&record)).sorted())
    };
    eventually("all have come", async || numbers().len() >= 2000).await;
    join_all(workers.iter().map(Session::close)).await;
    assert_eq!(numbers(), Vec::from_iter(0..2000));
}

#[tokio::test]
async fn it_shares_the_records_with_javas_share_consumer() {
    let (kafka, server, topic, group, open) = queue(1, json!({})).await;
    let session = server.open(open).await;
    session.receives(1).await;
    kafka
        .ask(json!({"op": "start-application", "type": "share", "group": group, "topic": topic}))
        .await;
    kafka.fill(&topic, [0], 9).await;
    eventually("Java has done the rest", async || {
        kafka.queue_lag(&group).await == Some(1)
    })
    .await;
    let java = kafka
        .ask(json!({"op": "stop-application", "group": group}))
        .await;
    assert_eq!(java, Value::from_iter(1..10));
    session.ack([1]).await;
    kafka.empties_queue(&group).await;
    assert_eq!(session.close().await.offsets(), [0]);
}

#[tokio::test]
async fn nacks_may_outnumber_the_delivery_limit_and_end_in_a_dead_letter() {
    let (kafka, server, topic, group, open) =
        queue(2, json!({"share.delivery.count.limit": 3})).await;
    let dead = dead_letter_topic(kafka).await;
    let open = open.with_dead_letters(6, &dead).with_backoff(&[50]);
    let session = Session::answering(server.channel(), open, |record| match record.offset() {
        0 => Answer::Backoff,
        _ => Answer::Ack,
    });
    session.receives(7).await;
    kafka.empties_queue(&group).await;
    let history = session.close().await;
    let failing = history
        .attempts()
        .into_iter()
        .filter(|(offset, _)| *offset == 0);
    assert_eq!(
        Vec::from_iter(failing.map(|(_, retries)| retries)),
        [0, 1, 2, 3, 4, 5]
    );
    assert_eq!(history.notices("QUEUE_MAY_DROP"), []);
    let [letter] = &kafka.read(&dead).await[..] else {
        panic!("one dead letter was expected");
    };
    assert_eq!(
        (origin(letter, "topic"), origin(letter, "attempts")),
        (topic, "6".into())
    );
}

#[tokio::test]
async fn a_record_that_kills_its_workers_is_a_dead_letter_in_place_of_its_last_delivery() {
    let (kafka, server, _, group, open) = queue(1, json!({"share.delivery.count.limit": 3})).await;
    let dead = dead_letter_topic(kafka).await;
    let open = open.with_dead_letters(10, &dead);
    for retries in 0..2 {
        let worker = Session::answering(server.channel(), open.clone(), |_| Answer::Die);
        worker.end().await.unwrap_err();
        assert_eq!(worker.history().attempts(), [(0, retries)]);
    }
    let survivor = server.worker(open).await;
    eventually("it is a dead letter", async || {
        kafka.read(&dead).await.len() == 1
    })
    .await;
    kafka.empties_queue(&group).await;
    assert_eq!(survivor.close().await.offsets(), [0; 0]);
}

#[tokio::test]
async fn a_killed_instances_record_goes_to_another_worker() {
    let (kafka, mut doomed, _, group, open) = queue(1, json!({})).await;
    let first = doomed.open(open.clone()).await;
    first.receives(1).await;
    let server = Server::start(kafka).await;
    let second = server.worker(open).await;
    doomed.process.signal("KILL");
    doomed.process.exit().await;
    assert_eq!(second.receives(1).await.attempts(), [(0, 1)]);
    kafka.empties_queue(&group).await;
}

#[tokio::test]
async fn the_session_that_holds_a_partition_up_is_told() {
    let settings = json!({"share.partition.max.record.locks": 100});
    let (kafka, server, topic, group, open) = queue(100, settings).await;
    // The broker rounds its limit up to a whole batch.
    kafka.fill(&topic, [0], 200).await;
    let slow = server.open(open.clone()).await;
    slow.receives(1).await;
    let other = server
        .worker(open.windowed(|window| window.max_records = 20))
        .await;
    assert_eq!(slow.notice("QUEUE_HELD_UP").await.offset, Some(0));
    assert!(other.receives(99).await.records.len() < 299);
    slow.ack([1]).await;
    slow.close().await;
    kafka.empties_queue(&group).await;
}

#[tokio::test]
async fn an_open_that_contradicts_the_group_is_refused_with_a_command_that_works() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("queue's name ");
    let settings = json!({"share.renew.acknowledge.enable": false});
    kafka
        .ask(json!({"op": "configure", "group": group, "settings": settings}))
        .await;
    kafka.fill(&topic, [0], 1).await;
    let open = of_topic(&topic).in_queue(&group).at_earliest();
    let refusal = server.refusal(open.clone()).await;
    assert_eq!(
        (refusal.code(), &*reason(&refusal)),
        (Code::FailedPrecondition, "QUEUE_UNFIT")
    );
    let (_, arguments) = refusal
        .message()
        .split_once("kafka-configs.sh --bootstrap-server BROKER")
        .unwrap();
    let mut command = bash(&format!("deploy/local/kafka.sh configs {arguments}"));
    let port = kafka.address.rsplit_once(':').unwrap().1;
    Process::output(command.env("KAFKA_PORT", port))
        .await
        .unwrap();
    server.worker(open).await.receives(1).await;
}

#[tokio::test]
async fn what_cannot_apply_to_a_queue_is_refused_by_name() {
    let (kafka, server, topic, _, open) = queue(0, json!({})).await;
    let changed = |change: fn(&mut v1::Open)| open.clone().with(change);
    for (name, open) in [
        ("one_per_key", changed(|open| open.one_per_key = true)),
        ("filter", open.clone().for_key("a")),
        ("transactional", open.clone().transactional()),
        ("stop_at_end", open.clone().to_the_end()),
        ("last", changed(|open| open.last = 1)),
        ("retry_topic", open.clone().with_retry_topic("retries")),
        ("backoff", open.clone().with_backoff(&[61_000])),
        ("partitions", of_partitions(&topic, &[0]).in_queue("any")),
    ] {
        let refusal = server.refusal(open).await;
        assert!(
            refusal.code() == Code::InvalidArgument && refusal.message().contains(name),
            "{name}: {refusal}"
        );
    }
    let missing = server
        .refusal(open.clone().with_dead_letters(1, "__topicwire.absent"))
        .await;
    assert_eq!(reason(&missing), "TOPIC_NOT_FOUND");
    let group = unique("group");
    kafka.commit(&group, &topic, 0, "").await;
    let wrong = server.refusal(of_topic(&topic).in_queue(&group)).await;
    assert_eq!(reason(&wrong), "WRONG_GROUP_TYPE");

    let session = server.open(open).await;
    let seek = Command::Seek(v1::Seek {
        offsets: vec![offset_in(&topic, 0, 0)],
        ..Default::default()
    });
    let problem = session.reply_to(seek).await.problem.unwrap();
    assert!(
        problem.message.contains("seek") && problem.message.contains("queue"),
        "{problem:?}"
    );
}

#[tokio::test]
async fn the_cli_takes_only_what_it_prints_and_the_queue_is_measured_and_deleted() {
    let (kafka, server, topic, group, _) = queue(5, json!({})).await;
    let mut consume = server.cli(&format!(
        "consume --topic {topic} --queue {group} --limit 3 --format json"
    ));
    let (succeeded, process) = Process::run(&mut consume, b"").await;
    assert!(
        succeeded && process.line_count() == 3,
        "{}",
        process.stderr()
    );
    assert_eq!(kafka.queue_lag(&group).await, Some(2));
    assert_eq!(server.lag(&group).await.total_lag, Some(2));
    assert_eq!(server.delete(deleting(prefixed(&group))).await.unwrap(), []);
    assert_eq!(
        server.delete(deleting(ids(&[&group]))).await.unwrap()[0].0,
        Outcome::Deleted
    );
    kafka.forgets(&group).await;
}

#[tokio::test]
async fn an_idle_queue_is_healthy_though_its_stored_start_offset_is_behind() {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    let settings =
        json!({"share.auto.offset.reset": "earliest", "share.isolation.level": "read_committed"});
    kafka
        .ask(json!({"op": "configure", "group": group, "settings": settings}))
        .await;
    let worker = server.worker(of_topic(&topic).in_queue(&group)).await;
    kafka.fill(&topic, [0], 1).await;
    worker.receives(1).await;
    kafka.empties_queue(&group).await;
    outlast_a_stall(kafka, &server, &group).await;
    let lag = server.lag(&group).await;
    assert_eq!(
        (lag.status(), lag.total_lag, seconds(lag.max_time_lag)),
        (LagStatus::Ok, Some(0), Some(0.0))
    );

    worker.close().await;
    kafka.fill(&topic, [0], 3).await;
    assert_eq!(
        server.becomes(&group, LagStatus::Stopped).await.total_lag,
        Some(3)
    );
}
