//! A queue's workers on one partition, each a session with a window of one.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    time::{Duration, Instant},
};

use futures_util::future::{join_all, select_all};
use serde_json::json;

use crate::{
    client::{ack, next_batch, subscribe},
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
}

/// From the first record to the last ack.
async fn round(kafka: &Kafka, server: &Server, workers: usize) -> f64 {
    let topic = unique("jobs");
    kafka.create(&topic, 1).await;
    let group = kafka.create_queue(json!({})).await;
    let join = async |_| {
        let (commands, mut events) = subscribe(server, of_topic(&topic).in_queue(&group)).await;
        while !matches!(
            events.message().await.unwrap().unwrap().event,
            Some(Event::Assigned(_))
        ) {}
        (commands, events)
    };
    let mut sessions = join_all((0..workers).map(join)).await;
    let count = workers * JOBS_PER_WORKER;
    let (began, done) = (Cell::new(None), RefCell::new(HashSet::new()));
    let working = sessions.iter_mut().map(|(commands, events)| {
        Box::pin(async {
            while done.borrow().len() < count {
                let batch = next_batch(events).await;
                began.set(began.get().or(Some(Instant::now())));
                tokio::time::sleep(JOB).await;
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
