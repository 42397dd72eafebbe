//! How fast a backlog is drained: beside native consumers, beside stalled clients, and as it grows.

use std::time::Duration;

use futures_util::future::join_all;

use crate::{
    backlog::{Acks, Backlog, Content},
    client::subscribe,
    earlier_build,
    figures::{cpu_time, figure, heading, load, verdict},
    support::*,
};

const ROUNDS: usize = 5;
/// What `docs/limits.md` allows a stalled session, with the default window and one broker.
const STALLED_MEBIBYTES: f64 = 20.0;

pub fn large() -> v1::Window {
    v1::Window {
        max_records: 50_000,
        max_bytes: 64 << 20,
        ..Default::default()
    }
}

/// The rates of one way to drain, and the CPU time for each record of the server and the client.
#[derive(Default)]
pub struct Rounds {
    rates: Vec<f64>,
    micros: [Vec<f64>; 2],
}

impl Rounds {
    pub async fn add(
        &mut self,
        backlog: &Backlog<'_>,
        server: &Server,
        window: v1::Window,
        acks: Acks,
    ) {
        let cpu_times = || [server.process.id(), std::process::id()].map(cpu_time);
        let before = cpu_times();
        self.rates
            .push(backlog.by_topicwire(server, window, acks).await);
        for ((micros, before), after) in self.micros.iter_mut().zip(before).zip(cpu_times()) {
            micros.push((after - before).as_secs_f64() * 1e6 / backlog.count as f64);
        }
    }

    /// Returns the medians of the rate and of the server's CPU time.
    pub fn report(self, what: &str) -> (f64, f64) {
        let [server, client] = self.micros;
        let rate = figure(what, self.rates);
        let server = figure("  the server's CPU a record, µs", server);
        figure("  the client's", client);
        (rate, server)
    }
}

pub async fn beside_native(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    let earlier = earlier_build(kafka, &[]).await;
    for (count, content, target) in [
        (6_000_000, Content::Plain(100), 1.0),
        (1_500_000, Content::Plain(1024), 0.7),
        (1_500_000, Content::Realistic("lz4"), 1.0),
        (1_500_000, Content::Realistic("zstd"), 1.0),
    ] {
        heading(&format!(
            "Draining 6 partitions of {content:?}, millions a second"
        ));
        let backlog = Backlog::new(kafka, 6, count, content).await;
        backlog.by_java().await;
        let [mut native, mut java, mut tool, mut cli] = <[Vec<f64>; 4]>::default();
        let [mut wide, mut narrow, mut single, mut before] = <[Rounds; 4]>::default();
        for round in 0..ROUNDS {
            native.push(backlog.by_rdkafka());
            java.push(backlog.by_java().await);
            wide.add(&backlog, &server, large(), Acks::EachBatch).await;
            narrow
                .add(&backlog, &server, v1::Window::default(), Acks::EachBatch)
                .await;
            if round % 2 == 0 {
                single
                    .add(&backlog, &server, large(), Acks::EachRecord)
                    .await;
                tool.push(backlog.by_kafkas_tool().await);
                cli.push(backlog.by_cli(&server).await);
                if let Some(earlier) = &earlier {
                    before
                        .add(&backlog, earlier, large(), Acks::EachBatch)
                        .await;
                }
            }
        }
        let native = figure("baseline: rdkafka, polling in batches", native);
        let baseline = figure("baseline: Java's consumer", java).max(native);
        figure("Kafka's ConsumerPerformance, in a new JVM", tool);
        let (wide, micros) = wide.report("a window of 50,000");
        let (narrow, _) = narrow.report("the default window");
        single.report("a window of 50,000, and an Ack for each record");
        figure("consume --format none, with its start and close", cli);
        let of_baseline = |window: &str, rate: f64, target: f64| {
            verdict(
                &format!("{window} window, of the faster baseline ({target})"),
                rate / baseline,
                |ratio| ratio >= target,
            );
        };
        of_baseline("large", wide, target);
        of_baseline("default", narrow, 0.55);
        if earlier.is_some() {
            let (_, before) = before.report("the earlier build, with a window of 50,000");
            println!(
                "  => CPU a record, of the earlier build's: {:.2}",
                micros / before
            );
        }
        backlog.delete().await;
    }
}

pub async fn beside_stalled(kafka: &Kafka) {
    heading("100 stalled clients on a backlog of 2 GB");
    let backlog = Backlog::new(kafka, 6, 2_000_000, Content::Plain(1024)).await;
    let [mut alone, mut beside, mut memory, mut busy] = Default::default();
    for _ in 0..3 {
        let server = Server::start(kafka).await;
        Vec::push(
            &mut alone,
            backlog
                .by_topicwire(&server, large(), Acks::EachBatch)
                .await,
        );
        let open = |index: usize| match index % 2 {
            0 => of_topic(&backlog.topic).in_group(&unique("stalled")),
            _ => of_topic(&backlog.topic).at_earliest(),
        };
        let before = server.process.peak_mebibytes();
        let _stalled = join_all((0..100).map(|index| subscribe(&server, open(index)))).await;
        server.delivers_to(100).await;
        // In the first span their buffers still fill.
        let span = || load(&server.process, Duration::from_secs(2));
        span().await;
        busy.push(span().await);
        beside.push(
            backlog
                .by_topicwire(&server, large(), Acks::EachBatch)
                .await,
        );
        memory.push((server.process.peak_mebibytes() - before) as f64 / 100.0);
    }
    let alone = figure("baseline: a healthy client alone, millions a second", alone);
    let beside = figure("beside them", beside);
    figure("the server with only them, % of a core", busy);
    let memory = figure("memory for each, MiB", memory);
    verdict("of its rate (0.8)", beside / alone, |ratio| ratio >= 0.8);
    verdict(
        &format!("MiB each ({STALLED_MEBIBYTES})"),
        memory,
        |mebibytes| mebibytes <= STALLED_MEBIBYTES,
    );
    backlog.delete().await;
}

pub async fn as_it_grows(kafka: &Kafka) {
    heading("Ten times the records, and ten times the partitions");
    let mut medians = Vec::new();
    for (partitions, millions) in [(6, 1), (6, 10), (60, 10)] {
        let backlog =
            Backlog::new(kafka, partitions, millions * 1_000_000, Content::Plain(100)).await;
        let mut seconds = Vec::new();
        let mut memory = Vec::new();
        for _ in 0..3 {
            let server = Server::start(kafka).await;
            seconds.push(
                millions as f64
                    / backlog
                        .by_topicwire(&server, large(), Acks::EachBatch)
                        .await,
            );
            memory.push(server.process.peak_mebibytes() as f64);
        }
        let what = format!("{millions} million of 100 B in {partitions} partitions");
        medians.push((
            figure(&format!("{what}, s"), seconds),
            figure("  peak memory, MiB", memory),
        ));
        backlog.delete().await;
    }
    for (what, pair) in ["records", "partitions"].iter().zip(medians.windows(2)) {
        let [(time, memory), (more_time, more_memory)] = [pair[0], pair[1]];
        println!(
            "  => ten times the {what}: {:.1} times the time, {:.2} times the memory",
            more_time / time,
            more_memory / memory
        );
    }
}
