//! Transactional sessions and a queue's workers, under the same faults.

pub mod checks;
mod faults;
pub mod replies;
mod scratch;
mod workers;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use checks::{Evidence, QUEUE_DELIVERY_LIMIT};
use faults::{Fault, Targets};
use scratch::Scratch;
use serde_json::json;
use strum::IntoEnumIterator;
use workers::Worker;

use super::{cluster::TestCluster, setting};
use crate::support::*;

/// The queue gets one record for this many inputs of the transactions.
const INPUTS_PER_JOB: usize = 10;
/// Of one fault, in a row.
const MAX_MISSES: usize = 3;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn transactions_and_queues_hold_under_faults() {
    let inputs = setting("CHAOS_INPUTS", 24_000) as usize;
    let fault_count = setting("CHAOS_FAULTS", Fault::iter().len() as u64) as usize;
    let mut random = fastrand::Rng::with_seed(setting("CHAOS_SEED", 1));
    let cluster = TestCluster::start().await;
    let kafka = &cluster.kafka;
    for topic in [
        "keyed",
        "unkeyed",
        "output",
        "dead",
        "retries",
        "jobs",
        "dead-jobs",
    ] {
        kafka.create(topic, 6).await;
    }
    let scratch = Scratch::create(kafka).await;
    let queue =
        (kafka.create_queue(json!({"share.delivery.count.limit": QUEUE_DELIVERY_LIMIT}))).await;
    let mut instances = cluster.start_instances().await;
    let addresses = instances
        .each_ref()
        .map(|instance| instance.address.clone());

    let copier = |topic, assignor| {
        let open = of_topic(topic).in_group_by(topic, assignor).transactional();
        let open = open.with(|open| open.topics = Some(names(&[topic, scratch::TOPIC])));
        open.with_dead_letters(5, "dead").with_backoff(&[20])
    };
    let keyed =
        copier("keyed", v1::Assignor::CooperativeSticky).with(|open| open.one_per_key = true);
    let unkeyed = copier("unkeyed", v1::Assignor::Broker).with_retry_topic("retries");
    let queued = of_topic("jobs")
        .in_queue(&queue)
        .with_dead_letters(3, "dead-jobs");
    let queued = queued
        .with_backoff(&[20])
        .windowed(|window| window.max_records = 30);
    let jobs = Arc::<parking_lot::Mutex<checks::Jobs>>::default();
    let mut workers = Vec::new();
    for (first, takes_over) in [(0, true), (1, true), (0, false)] {
        let order = [&*addresses[first], &*addresses[1 - first]];
        for open in [&keyed, &unkeyed, &queued] {
            workers.push(Worker::start(
                Proxy::to(&order).await,
                (open.clone()).with(|open| {
                    open.takeover = (takes_over && open.transactional).then(Default::default);
                }),
                Arc::clone(&jobs),
            ));
        }
    }

    let copied = || workers.iter().map(Worker::copied).sum::<usize>();
    let mut struck = BTreeMap::<Fault, usize>::new();
    let mut sequence = Vec::new();
    // Half goes to each group.
    let share = inputs.div_ceil(2 * fault_count);
    let job_share = 2 * share / INPUTS_PER_JOB;
    let mut targets = Targets {
        cluster: &cluster,
        instances: &mut instances,
        workers: &workers,
        scratch,
        produce_quota: share as u32 / 2,
    };
    let (mut rounds, mut misses) = (0, 0);
    while struck.values().sum::<usize>() < fault_count {
        if sequence.is_empty() {
            sequence.extend(Fault::iter());
            random.shuffle(&mut sequence);
        }
        let fault = sequence.pop().unwrap();
        let (before, began) = (copied(), Instant::now());
        let first = 2 * share * rounds;
        let write = async {
            kafka.write_orders("keyed", first..first + share).await;
            kafka
                .write_orders("jobs", job_share * rounds..job_share * (rounds + 1))
                .await;
            kafka
                .write_orders("unkeyed", first + share..first + 2 * share)
                .await;
        };
        let strike = async {
            // So that it finds work under way.
            if !fault.awaits_writes() {
                eventually("records flow", async || copied() > before).await;
            }
            fault.inject(&mut targets, &mut random).await
        };
        let ((), took_effect) = tokio::join!(write, strike);
        println!(
            "  {fault:?} for {:.0?}{}",
            began.elapsed(),
            if took_effect { "" } else { ", and missed" }
        );
        *struck.entry(fault).or_default() += usize::from(took_effect);
        // No other fault takes the place of one that has missed.
        misses = if took_effect { 0 } else { misses + 1 };
        assert!(misses < MAX_MISSES, "{fault:?} does not take effect");
        sequence.extend((!took_effect).then_some(fault));
        jobs.lock().server_faults += usize::from(fault.can_lose_a_lock());
        rounds += 1;
    }

    let inputs = 2 * share * rounds;
    let settled = async || {
        kafka.order_numbers("output").await.len() + kafka.order_numbers("dead").await.len()
    };
    let is_done =
        comes_true(async || settled().await >= inputs && kafka.queue_lag(&queue).await == Some(0))
            .await;
    let mut endings = BTreeMap::<String, usize>::new();
    for worker in workers {
        (worker.close().await.into_iter())
            .for_each(|ending| *endings.entry(ending).or_default() += 1);
    }
    let evidence = Evidence {
        inputs,
        is_keyed: Box::new(move |number| (number / share).is_multiple_of(2)),
        outputs: kafka.order_numbers("output").await,
        dead_letters: kafka.order_numbers("dead").await,
        job_count: job_share * rounds,
        dead_jobs: kafka.order_numbers("dead-jobs").await,
        jobs: std::mem::take(&mut jobs.lock()),
    };
    println!("Faults: {struck:?}\nSessions ended with: {endings:?}\n{evidence}");
    assert!(endings.contains_key(workers::TAKEOVER));
    let scratch_outputs = kafka.order_numbers(scratch::OUTPUT).await;
    println!("The scratch topic: {} outputs", scratch_outputs.len());
    let breaches = [
        checks::exactly_once(&evidence),
        checks::at_most_once(&scratch_outputs),
        checks::no_job_is_lost(&evidence),
    ]
    .concat();
    assert_eq!(
        breaches[..breaches.len().min(10)],
        [""; 0],
        "{} in all",
        breaches.len()
    );
    assert!(
        is_done
            && instances
                .iter_mut()
                .all(|instance| instance.process.is_running())
    );
}
