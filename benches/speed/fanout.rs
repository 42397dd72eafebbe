//! What very many groupless sessions cost. Each has a connection of its own.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    client::{next_batch, subscribe},
    figures::{figure, heading, load, report, verdict},
    support::*,
};

const ROUNDS: usize = 7;
/// One liveness commit of a broadcast and one sample of lag.
const SPAN: Duration = Duration::from_secs(10);

struct GrouplessSession {
    _task: AbortOnDropHandle<()>,
}

struct SessionSet {
    /// Has a permit for each record that has arrived.
    arrivals: Arc<Semaphore>,
    sessions: Vec<GrouplessSession>,
}

impl SessionSet {
    async fn gather(server: &Server, open: v1::Open, count: usize) -> Self {
        let arrivals = Arc::new(Semaphore::new(0));
        let listen = async |_| {
            let (commands, mut events) = subscribe(server, open.clone()).await;
            let arrivals = arrivals.clone();
            let mut next = loop {
                if let Some(Event::Assigned(assigned)) =
                    events.message().await.unwrap().unwrap().event
                {
                    break assigned.partitions[0].offset();
                }
            };
            GrouplessSession {
                _task: AbortOnDropHandle::new(tokio::spawn(async move {
                    let _stays_open = commands;
                    loop {
                        for record in next_batch(&mut events).await.records {
                            assert_eq!(record.offset(), next);
                            next += 1;
                            arrivals.add_permits(1);
                        }
                    }
                })),
            }
        };
        let sessions = stream::iter(0..count)
            .map(listen)
            .buffer_unordered(100)
            .collect()
            .await;
        Self { arrivals, sessions }
    }

    /// How long a record takes to reach all, and the bytes that the broker sends for it.
    async fn reach(&self, kafka: &Kafka, topic: &str) -> (Vec<Duration>, Vec<f64>) {
        let mut times = Vec::new();
        let mut bytes = Vec::new();
        for _ in 0..ROUNDS {
            let before = kafka.bytes_out(topic).await;
            let began = Instant::now();
            kafka
                .write(topic, [json!({"partition": 0, "size": 100})], json!({}))
                .await;
            let arrived = self.arrivals.acquire_many(self.sessions.len() as u32);
            tokio::time::timeout(WAIT_TIMEOUT, arrived)
                .await
                .unwrap()
                .unwrap()
                .forget();
            times.push(began.elapsed());
            bytes.push((kafka.bytes_out(topic).await - before) as f64);
        }
        (times, bytes)
    }
}

async fn idle_load(server: &Server) -> Vec<f64> {
    let mut loads = Vec::new();
    for _ in 0..3 {
        loads.push(load(&server.process, SPAN).await);
    }
    loads
}

pub async fn idle_broadcasts(kafka: &Kafka) {
    heading("1,000 idle broadcasts");
    let server = Server::start(kafka).await;
    let topic = unique("settings");
    kafka.create(&topic, 1).await;
    let open = of_topic(&topic).broadcast(&topic);
    let one = SessionSet::gather(&server, open.clone(), 1).await;
    figure(
        "baseline: one, % of a core",
        vec![load(&server.process, SPAN).await],
    );
    figure(
        "  peak memory, MiB",
        vec![server.process.peak_mebibytes() as f64],
    );
    let rest = SessionSet::gather(&server, open, 999).await;
    let busy = figure("1,000, % of a core", idle_load(&server).await);
    let memory = figure(
        "  peak memory, MiB",
        vec![server.process.peak_mebibytes() as f64],
    );
    report("  a record reaches all", rest.reach(kafka, &topic).await.0);
    verdict("MiB (200)", memory, |mebibytes| mebibytes <= 200.0);
    verdict("% of a core (10)", busy, |percent| percent <= 10.0);
    drop((one, rest));
    kafka.forgets(&topic).await;
}

pub async fn ten_thousand(kafka: &Kafka) {
    heading("10,000 groupless sessions on one topic");
    let server = Server::start(kafka).await;
    let topic = unique("news");
    kafka.create(&topic, 1).await;
    let (times, bytes) = SessionSet::gather(&server, of_topic(&topic), 1)
        .await
        .reach(kafka, &topic)
        .await;
    report("baseline: a record reaches one", times);
    let for_one = figure("  the broker's bytes out", bytes);
    let began = Instant::now();
    let sessions_set = SessionSet::gather(&server, of_topic(&topic), 10_000).await;
    report("opening 10,000", vec![began.elapsed()]);
    let (times, bytes) = sessions_set.reach(kafka, &topic).await;
    let time = report("a record reaches all", times);
    let for_all = figure("  the broker's bytes out", bytes);
    figure("idle, % of a core", idle_load(&server).await);
    let memory = figure(
        "peak memory, MiB",
        vec![server.process.peak_mebibytes() as f64],
    );
    verdict("MiB (1,000)", memory, |mebibytes| mebibytes <= 1000.0);
    verdict(
        "seconds to reach all (0.5)",
        time.as_secs_f64(),
        |seconds| seconds <= 0.5,
    );
    verdict("times the bytes for one (1)", for_all / for_one, |ratio| {
        ratio <= 1.0
    });
}
