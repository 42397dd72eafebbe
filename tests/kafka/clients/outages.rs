//! While a handler's database is down, every record fails, and none of them is bad.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use itertools::Itertools;

use super::rig::{README, README_ATTEMPTS, Rig, Worker};
use crate::{security::pki::Folder, support::*};

/// Five attempts take 1.5 seconds with the default backoff.
const OUTAGE: Duration = Duration::from_secs(6);
const TIME_TO_RESUME: Duration = Duration::from_secs(5);
const COUNT: usize = 1200;
/// This many orders come before the outage.
const BEFORE: usize = 100;

/// How often its handler has found the database down.
fn calls(worker: &Worker) -> usize {
    let log = worker.process.stderr();
    log.lines().filter(|&line| line == "attempt").count()
}

/// Those whose circuit is open, by group.
async fn open_sessions(server: &Server) -> HashMap<String, v1::Session> {
    let sessions = server.sessions().await.into_iter();
    let open = sessions.filter(|session| session.circuit_open_time.is_some());
    open.map(|it| (it.group_id.clone(), it)).collect()
}

/// The times until it works again, and until its circuit has closed.
async fn resumes(worker: &Worker, ended: Instant) -> (Duration, Duration) {
    // Timed probes alone would bring no more than three records in the time allowed.
    eventually("it has handled five that it does not ignore", async || {
        let orders = worker.orders().into_iter();
        orders
            .filter(|order| *order >= BEFORE && order % 10 != 0)
            .count()
            >= 5
    })
    .await;
    let works = ended.elapsed();
    worker.process.prints("CIRCUIT_CLOSED").await;
    (works, ended.elapsed())
}

pub async fn an_outage_is_not_a_bad_record(language: Language) {
    // The first counts its instance's open circuits, so the two cannot share one.
    let (one, other) = tokio::join!(Rig::new(language), Rig::new(language));
    tokio::join!(
        with_many_records_to_try(&one),
        on_one_partition_in_order(&other)
    );
}

async fn with_many_records_to_try(rig: &Rig) {
    let files = Folder::new();
    let (kafka, topic) = (rig.kafka, rig.topic(8, BEFORE).await);
    let (output, retries) = (rig.topic(1, 0).await, rig.topic(4, 0).await);
    let plain = format!("{README} outage_file={}", files.path("outage"));
    let limited = async |more: &str| {
        let arguments = format!("{plain} {more}");
        rig.limited(&topic, README_ATTEMPTS, &arguments).await
    };
    let mut workers = vec![
        ("readme", limited("").await),
        ("ignoring", limited("ignore_every=10").await),
        ("batches", limited("batch_size=100 batch_wait_ms=20").await),
        (
            "retry topic",
            limited(&format!("retry_topic={retries}")).await,
        ),
        (
            "transactions",
            limited(&format!("transactional output={output}")).await,
        ),
        ("queue", rig.in_queue(&topic, README_ATTEMPTS, &plain).await),
        ("unlimited", rig.worker(&topic, &plain).await),
    ];
    let mut unprotected = limited("no_circuit_breaker").await;
    for (_, worker) in &workers {
        worker.handles(BEFORE).await;
    }
    unprotected.handles(BEFORE).await;

    let (outage, began) = (files.write("outage", ""), Instant::now());
    kafka.write_orders(&topic, BEFORE..COUNT / 2).await;
    // This one has never seen a success, and begins with a full window.
    workers.push(("late and ignoring", limited("ignore_every=10").await));
    for (_, worker) in &workers {
        worker.process.prints("CIRCUIT_OPENED").await;
    }
    eventually("the instance shows each open circuit", async || {
        open_sessions(&rig.server).await.len() == workers.len()
    })
    .await;
    let at_first = open_sessions(&rig.server).await;
    tokio::join!(
        tokio::time::sleep(OUTAGE),
        kafka.write_orders(&topic, COUNT / 2..COUNT),
    );
    // This shows that the outage is long enough to use up a record's attempts.
    assert_ne!(unprotected.dead_orders().await, []);
    unprotected.stop().await;
    assert_eq!(unprotected.logged("CIRCUIT_OPENED"), 0);
    let ignored = workers[1].1.process.line_count() - BEFORE;
    assert!(ignored > 0, "no record was ignored");
    let at_last = open_sessions(&rig.server).await;
    let open_circuits = rig.server.metric("topicwire_open_circuits").await;
    assert_eq!(open_circuits, workers.len() as u64);

    std::fs::remove_file(outage).unwrap();
    let (ended, seconds) = (Instant::now(), began.elapsed().as_secs() as usize);
    let waits = join_all(workers.iter().map(|(_, worker)| resumes(worker, ended))).await;

    for ((name, worker), (works, closed)) in workers.iter_mut().zip(waits) {
        let (first, last) = (&at_first[&worker.group], &at_last[&worker.group]);
        assert_eq!(first.circuit_open_time, last.circuit_open_time, "{name}");
        let probes = (last.delivered_records - first.delivered_records) as usize;
        let (calls, lines) = (calls(worker), worker.logged("the handler failed"));
        let bytes = worker.process.stderr().len();
        println!(
            "{name}: {calls} calls, {probes} probes, {lines} lines and {bytes} bytes in {seconds} s; resumed in {works:.1?}, closed in {closed:.1?}"
        );
        assert!(works < TIME_TO_RESUME, "{name}: {works:?}");
        assert!((1..=20 + seconds).contains(&probes), "{name}: {probes}");
        // What the library had at hand when the circuit opened still fails once.
        assert!((1..COUNT / 2 + 50).contains(&calls), "{name}: {calls}");
        assert!((1..=6 + seconds / 10).contains(&lines), "{name}: {lines}");
        assert!(bytes < 50_000, "{name}: {bytes} bytes of logs");

        if *name == "queue" {
            worker.handles(COUNT).await;
            kafka.empties_queue(&worker.group).await;
            worker.stop().await;
        } else {
            worker.settles(COUNT).await;
        }
        if *name != "unlimited" {
            assert_eq!(worker.dead_orders().await, [], "{name}");
        }
        assert_eq!(worker.sorted_orders(), Vec::from_iter(0..COUNT), "{name}");
    }
    let outputs = kafka.order_numbers(&output).await.into_iter().sorted();
    assert_eq!(Vec::from_iter(outputs), Vec::from_iter(0..COUNT));
    // Only the few failures that open the circuit may go to the retry topic.
    let retried = kafka.order_numbers(&retries).await;
    assert!(retried.len() < 10, "{retried:?}");
}

/// Only one record can be tried at a time, so the first few must pass for bad ones.
async fn on_one_partition_in_order(rig: &Rig) {
    let (files, topic) = (Folder::new(), rig.topic(1, BEFORE).await);
    let outage = files.write("outage", "");
    let arguments = format!("outage_file={outage}");
    let mut worker = rig.limited(&topic, README_ATTEMPTS, &arguments).await;
    worker.process.prints("CIRCUIT_OPENED").await;
    tokio::time::sleep(OUTAGE).await;
    std::fs::remove_file(outage).unwrap();
    let ended = Instant::now();
    worker.process.prints("CIRCUIT_CLOSED").await;
    let waited = ended.elapsed();
    worker.settles(BEFORE).await;
    let dead = Vec::from_iter(worker.dead_orders().await.into_iter().map(|it| it.0));
    println!("one partition: {dead:?} are lost; resumed in {waited:.1?}");
    assert!(
        dead.len() <= 4 && waited < TIME_TO_RESUME,
        "{dead:?}, {waited:?}"
    );
    assert_eq!([dead, worker.orders()].concat(), Vec::from_iter(0..BEFORE));
}
