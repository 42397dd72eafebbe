//! A queue's workers, each a session with a window of one.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use futures_util::future::{join_all, select_all};
use itertools::Itertools;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    client::{Commands, ack, next_batch, subscribe},
    figures::{figure, heading, verdict},
    support::*,
};

const JOB: Duration = Duration::from_millis(100);
const JOBS_PER_WORKER: usize = 50;

pub async fn run(kafka: &Kafka) {
    heading("A queue on one partition, with jobs of 100 ms, jobs a second");
    let server = Server::start(kafka).await;
    let [mut alone, mut together] = <[Vec<_>; 2]>::default();
    for _ in 0..3 {
        alone.push(round(kafka, &server, 1).await);
        together.push(round(kafka, &server, 16).await);
    }
    let times = figure("16 workers", together) / figure("baseline: one worker", alone);
    verdict("times as fast (14)", times, |ratio| ratio >= 14.0);

    heading("4 workers on 6 partitions, with jobs of 100 ms and of 30 s");
    let longest = figure(
        "the longest wait of a job while a worker was idle, s",
        vec![mixed(kafka, &server).await],
    );
    verdict("seconds (10)", longest, |seconds| seconds <= 10.0);
}

/// A job comes every 200 ms for a minute, and one in 60 is long.
async fn mixed(kafka: &Kafka, server: &Server) -> f64 {
    const JOBS: usize = 300;
    let topic = unique("jobs");
    kafka.create(&topic, 6).await;
    let open = of_topic(&topic).in_queue(&unique("queue"));
    let [written, taken] = [(); 2].map(|()| RefCell::new(HashMap::new()));
    let idle_times = RefCell::new(Vec::new());
    let mut sessions = join_all([(); 4].map(|()| join(server, open.clone()))).await;
    let working = sessions.iter_mut().map(|(commands, events)| {
        Box::pin(async {
            while taken.borrow().len() < JOBS {
                let idle_since = Instant::now();
                let batch = next_batch(events).await;
                idle_times.borrow_mut().push((idle_since, Instant::now()));
                let job = batch.records[0].offset() as usize * 6 + batch.partition() as usize;
                taken.borrow_mut().insert(job, Instant::now());
                sleep(if job.is_multiple_of(60) {
                    300 * JOB
                } else {
                    JOB
                })
                .await;
                ack(commands, &batch).await;
            }
        })
    });
    let writing = async {
        for job in 0..JOBS {
            written.borrow_mut().insert(job, Instant::now());
            tokio::join!(kafka.fill(&topic, [job as i32 % 6], 1), sleep(2 * JOB));
        }
    };
    tokio::join!(select_all(working), writing);
    let (written, taken, idle_times) = (written.take(), taken.take(), idle_times.take());
    let overlaps = (0..JOBS)
        .cartesian_product(idle_times)
        .map(|(job, (from, to))| to.min(taken[&job]) - from.max(written[&job]));
    overlaps.max().unwrap().as_secs_f64()
}

async fn join(
    server: &Server,
    open: v1::Open,
) -> (Commands, tonic::Streaming<v1::SubscribeResponse>) {
    let (commands, mut events) = subscribe(server, open).await;
    while !matches!(
        events.message().await.unwrap().unwrap().event,
        Some(Event::Assigned(_))
    ) {}
    (commands, events)
}

/// From the first record to the last ack.
async fn round(kafka: &Kafka, server: &Server, workers: usize) -> f64 {
    let topic = unique("jobs");
    kafka.create(&topic, 1).await;
    let group = kafka.create_queue(json!({})).await;
    let open = of_topic(&topic).in_queue(&group);
    let mut sessions = join_all((0..workers).map(|_| join(server, open.clone()))).await;
    let count = workers * JOBS_PER_WORKER;
    let (began, done) = (Cell::new(None), RefCell::new(HashSet::new()));
    let working = sessions.iter_mut().map(|(commands, events)| {
        Box::pin(async {
            while done.borrow().len() < count {
                let batch = next_batch(events).await;
                began.set(began.get().or(Some(Instant::now())));
                sleep(JOB).await;
                ack(commands, &batch).await;
                assert!(
                    batch.records.len() == 1 && done.borrow_mut().insert(batch.records[0].offset)
                );
            }
        })
    });
    tokio::join!(select_all(working), kafka.fill(&topic, [0], count));
    let rate = count as f64 / began.get().unwrap().elapsed().as_secs_f64();
    kafka.empties_queue(&group).await;
    rate
}
