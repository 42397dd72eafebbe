//! What an outage of the handler's database costs a worker on each client library.

use std::{
    fmt,
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::json;
use strum::IntoEnumIterator;
use tokio::time::sleep_until;

use super::setting;
use crate::{clients::driver::Driver, support::*};

const ORDERS_PER_SECOND: usize = 10;
/// They are handled before the outage, so that it strikes a worker that has been healthy.
const EARLY_ORDERS: usize = 20;
/// A few probes that succeed do not yet make a worker that works.
const ORDERS_OF_WORK: usize = 20;
const LONGEST_RECOVERY: Duration = Duration::from_secs(5);
const IGNORED_EVERY: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Worker {
    /// The README's, with eight handlers.
    Readme,
    /// The same, but it succeeds on a tenth of the orders without its database.
    Ignoring,
    /// One handler on one partition.
    InOrder,
}

impl Worker {
    fn arguments(self) -> String {
        match self {
            Self::Readme => "concurrency=8".into(),
            Self::Ignoring => format!("concurrency=8 ignore_every={IGNORED_EVERY}"),
            Self::InOrder => String::new(),
        }
    }

    fn needs_database_for(self, order: usize) -> bool {
        self != Self::Ignoring || !order.is_multiple_of(IGNORED_EVERY)
    }

    /// A blocked partition gives up a few records before its circuit opens, and then one a minute.
    fn most_dead_letters(self, outage_seconds: usize) -> usize {
        match self {
            Self::InOrder => 5 + outage_seconds / 60,
            Self::Readme | Self::Ignoring => 0,
        }
    }
}

/// One worker, with a group and a dead-letter topic of its own.
struct Case {
    language: Language,
    worker: Worker,
    driver: Driver,
    group: String,
    dead_letters: String,
}

struct Outcome {
    language: Language,
    worker: Worker,
    seconds: usize,
    handled: Vec<usize>,
    dead_letters: Vec<usize>,
    failed_calls: usize,
    openings: usize,
    /// From the outage's end. Each is unset if it never came about.
    works_after: Option<Duration>,
    caught_up_after: Option<Duration>,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_outage_of_the_handler_costs_little() {
    let seconds = setting("CHAOS_OUTAGE", 10) as usize;
    // In less time, a partition without a breaker would lose no more than one with it may.
    let seconds_in_order = setting("CHAOS_ORDERED_OUTAGE", 12) as usize;
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    // A build would otherwise run beside the first workers' outage.
    for language in Language::iter() {
        language.command("driver").await;
    }
    let pools = [Worker::Readme, Worker::Ignoring];
    let (pools, in_order) = tokio::join!(
        stage_outage(kafka, &server, &pools, 6, seconds),
        stage_outage(kafka, &server, &[Worker::InOrder], 1, seconds_in_order),
    );
    println!(
        "\nlibrary     worker    outage  orders  dead letters  failed calls  openings  works after  caught up after"
    );
    let mut breaches = Vec::new();
    for outcome in pools.iter().chain(&in_order) {
        println!("{outcome}");
        let named = |breach| format!("{} {:?}: {breach}", outcome.language, outcome.worker);
        breaches.extend(outcome.breaches().into_iter().map(named));
    }
    assert_eq!(breaches, [""; 0]);
}

/// All these workers, in every language, read one topic and share one database.
async fn stage_outage(
    kafka: &Kafka,
    server: &Server,
    workers: &[Worker],
    partitions: i32,
    seconds: usize,
) -> Vec<Outcome> {
    let topic = unique("orders");
    kafka.create(&topic, partitions).await;
    let write = async |orders: Range<usize>| {
        let (first, count) = (orders.start, orders.len());
        let request =
            json!({"op": "orders", "topic": topic, "first": first, "count": count, "settings": {}});
        kafka.ask(request).await;
    };
    let folder = tempfile::tempdir().unwrap();
    let outage_file = folder.path().join("outage");
    write(0..EARLY_ORDERS).await;
    let mut cases = Vec::new();
    for (&worker, language) in workers.iter().cartesian_product(Language::iter()) {
        let case = Case::start(kafka, server, (language, worker), &topic, &outage_file).await;
        cases.push(case);
    }
    for case in &cases {
        case.driver.handles(EARLY_ORDERS).await;
    }

    std::fs::write(&outage_file, "").unwrap();
    let began = tokio::time::Instant::now();
    for second in 0..seconds {
        let first = EARLY_ORDERS + second * ORDERS_PER_SECOND;
        write(first..first + ORDERS_PER_SECOND).await;
        sleep_until(began + Duration::from_secs(second as u64 + 1)).await;
    }
    std::fs::remove_file(&outage_file).unwrap();
    let ended = Instant::now();
    join_all(cases.iter().map(|case| case.recover(kafka, seconds, ended))).await
}

impl Case {
    async fn start(
        kafka: &Kafka,
        server: &Server,
        (language, worker): (Language, Worker),
        topic: &str,
        outage_file: &Path,
    ) -> Self {
        let [group, dead_letters] = ["billing", "dead"].map(unique);
        kafka.create(&dead_letters, 1).await;
        let arguments = format!(
            "group={group} max_attempts=5 dead_letter_topic={dead_letters} default_backoff outage_file={} {}",
            outage_file.display(),
            worker.arguments()
        );
        Self {
            language,
            worker,
            driver: Driver::start(language, &server.address, topic, &arguments).await,
            group,
            dead_letters,
        }
    }

    async fn recover(&self, kafka: &Kafka, seconds: usize, ended: Instant) -> Outcome {
        let count = EARLY_ORDERS + seconds * ORDERS_PER_SECOND;
        let works = comes_true(async || {
            let is_work =
                |&order: &usize| order >= EARLY_ORDERS && self.worker.needs_database_for(order);
            self.driver.orders().into_iter().filter(is_work).count() >= ORDERS_OF_WORK
        });
        let works_after = works.await.then(|| ended.elapsed());
        let is_committed = comes_true(async || {
            tokio::time::sleep(Duration::from_millis(200)).await;
            kafka.offsets(&self.group).await.iter().sum::<i64>() == count as i64
        });
        let caught_up_after = is_committed.await.then(|| ended.elapsed());
        let dead_letters = kafka.order_numbers(&self.dead_letters).await;
        // The last lines may still be in the pipe. Those that never come are reported as missing.
        comes_true(async || self.driver.process.line_count() + dead_letters.len() >= count).await;
        let log = self.driver.process.stderr();
        Outcome {
            language: self.language,
            worker: self.worker,
            seconds,
            handled: self.driver.orders(),
            dead_letters,
            failed_calls: log.lines().filter(|&line| line == "attempt").count(),
            openings: self.driver.logged("CIRCUIT_OPENED"),
            works_after,
            caught_up_after,
        }
    }
}

impl Outcome {
    fn breaches(&self) -> Vec<&'static str> {
        let count = EARLY_ORDERS + self.seconds * ORDERS_PER_SECOND;
        let settled = self.handled.iter().chain(&self.dead_letters).copied();
        let most_dead_letters = self.worker.most_dead_letters(self.seconds);
        let promises = [
            (self.failed_calls > 0, "the outage never struck"),
            (self.openings > 0, "the circuit never opened"),
            (
                self.dead_letters.len() <= most_dead_letters,
                "too many orders are dead letters",
            ),
            (
                self.works_after.is_some_and(|it| it <= LONGEST_RECOVERY),
                "it did not work again in time",
            ),
            (self.caught_up_after.is_some(), "it never caught up"),
            (
                settled.sorted().eq(0..count),
                "an order is missing or repeated",
            ),
            (
                self.worker != Worker::InOrder || self.handled.is_sorted(),
                "the orders are out of order",
            ),
        ];
        let broken = promises.into_iter().filter(|(holds, _)| !holds);
        broken.map(|(_, breach)| breach).collect()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [works, caught_up] = [self.works_after, self.caught_up_after]
            .map(|time| time.map_or("never".into(), |it| format!("{:.1} s", it.as_secs_f64())));
        write!(
            out,
            "{:<11} {:<9} {:>4} s {:>7} {:>13} {:>13} {:>9} {works:>12} {caught_up:>16}",
            self.language.to_string(),
            format!("{:?}", self.worker),
            self.seconds,
            self.seconds * ORDERS_PER_SECOND,
            self.dead_letters.len(),
            self.failed_calls,
            self.openings,
        )
    }
}
