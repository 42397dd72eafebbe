//! What a worker notices when its instance stops or dies, with two instances behind nginx.

use std::time::{Duration, Instant};

use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::{
    figures::{figure, heading, report, verdict},
    support::*,
};

const ROUNDS: usize = 3;
/// Far more than a worker handles meanwhile.
const BACKLOG: usize = 100_000;
const LONG_JOB: Duration = Duration::from_secs(60);

struct Site {
    servers: [Server; 2],
    nginx: Nginx,
}

impl Site {
    /// Stops the worker's instance and starts it again. Returns the longest time without progress.
    async fn lose_host(&mut self, signal: &str, progress: impl Fn() -> usize) -> Duration {
        let host = usize::from(self.servers[0].sessions().await.is_empty());
        let [lost, other] = self.servers.get_disjoint_mut([host, 1 - host]).unwrap();
        let has_moved = async {
            eventually("it has moved", async || {
                (other.sessions().await.iter()).any(|session| session.delivered_records > 100)
            })
            .await;
        };
        let mut longest = Duration::ZERO;
        let watch = async {
            let mut last = (progress(), Instant::now());
            loop {
                tokio::time::sleep(Duration::from_millis(2)).await;
                longest = longest.max(last.1.elapsed());
                if progress() > last.0 {
                    last = (progress(), Instant::now());
                }
            }
        };
        tokio::select! {
            _ = lost.restart(signal, has_moved) => {}
            () = watch => {}
        }
        lost.ready().await;
        longest
    }

    /// Returns the longest of all pauses.
    async fn lose_hosts(&mut self, progress: impl Fn() -> usize) -> Duration {
        eventually("it works", async || progress() > 100).await;
        let mut longest = Duration::ZERO;
        for signal in ["TERM", "KILL"] {
            let mut pauses = Vec::new();
            for _ in 0..ROUNDS {
                pauses.push(self.lose_host(signal, &progress).await);
            }
            longest = longest.max(*pauses.iter().max().unwrap());
            report(&format!("the longest pause at SIG{signal}"), pauses);
        }
        longest
    }
}

pub async fn run(kafka: &Kafka) {
    let servers = [Server::start(kafka).await, Server::start(kafka).await];
    let nginx = Nginx::start(servers.each_ref()).await;
    let mut site = Site { servers, nginx };
    let topic = unique("orders");
    kafka.create(&topic, 1).await;
    kafka.write_orders(&topic, 0..BACKLOG).await;
    for language in Language::iter() {
        heading(&format!("{language:?}'s worker loses its instance"));
        library(&mut site, &topic, language).await;
    }
    heading("Baseline: a client that opens again without a takeover");
    let (address, open) = (
        site.nginx.address.clone(),
        of_topic(&topic).in_group(&unique("group")),
    );
    let handled = std::cell::Cell::new(0);
    let work = async {
        loop {
            let endpoint = tonic::transport::Channel::from_shared(format!("http://{address}"));
            let open = open.clone().windowed(|window| window.max_records = 4);
            let ack = |record: &v1::ConsumedRecord| {
                handled.set(handled.get() + 1);
                plain_ack(vec![record.id])
            };
            let channel = endpoint.unwrap().connect_lazy();
            shuffling(channel, open, std::future::pending(), ack)
                .await
                .ok();
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::select! {
        _ = site.lose_hosts(|| handled.get()) => {}
        () = work => {}
    }
}

/// One handler holds the first order for a minute, and three others take 10 ms for each.
async fn library(site: &mut Site, topic: &str, language: Language) {
    let hold = tempfile::NamedTempFile::new().unwrap();
    let arguments = format!(
        "address={} topic={topic} group={} concurrency=4 work_ms=10 hold=0 hold_file={}",
        site.nginx.address,
        unique("group"),
        hold.path().display()
    );
    let mut worker = Process::start(language.command("driver").await.args(arguments.split(' ')));
    worker.prints("holds").await;
    let began = Instant::now();
    let longest = site.lose_hosts(|| worker.line_count()).await;
    tokio::time::sleep_until((began + LONG_JOB).into()).await;
    drop(hold);
    let is_long_job = |line: &String| line.starts_with("0 ");
    eventually("the long job ends", async || {
        worker.stdout().iter().any(is_long_job)
    })
    .await;
    worker.signal("TERM");
    worker.exit().await;
    let count = |what, count: usize| figure(what, vec![count as f64]);
    count("records handled", worker.line_count());
    let repeats = count("of them twice", worker.stdout().iter().duplicates().count());
    let starts = count(
        "starts of the 60 s handler",
        worker.stderr().matches("holds").count(),
    );
    verdict(
        "the longest pause, s (1), with nothing repeated",
        longest.as_secs_f64(),
        |seconds| seconds < 1.0 && repeats == 0.0 && starts == 1.0,
    );
}
