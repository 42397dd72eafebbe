//! How fast a backlog is drained: beside native consumers, beside stalled clients, and as it grows.

use std::time::Duration;

use futures_util::future::join_all;

use crate::{
    backlog::{Backlog, subscribe},
    figures::{figure, heading, load, verdict},
    support::*,
};

const ROUNDS: usize = 5;
/// What `docs/limits.md` allows a stalled session, with the default window and one broker.
const STALLED_MEBIBYTES: f64 = 20.0;

fn large() -> v1::Window {
    v1::Window {
        max_records: 50_000,
        max_bytes: 64 << 20,
        ..Default::default()
    }
}

pub async fn beside_native(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    for (count, size) in [(4_000_000, 100), (1_500_000, 1024)] {
        heading(&format!(
            "Draining 6 partitions at {size} B, in millions a second"
        ));
        let backlog = Backlog::new(kafka, 6, count, size).await;
        backlog.by_rdkafka();
        let [mut native, mut java, mut wide, mut narrow, mut cli] = Default::default();
        for round in 0..ROUNDS {
            Vec::push(&mut native, backlog.by_rdkafka());
            wide.push(backlog.by_topicwire(&server, large()).await);
            narrow.push(backlog.by_topicwire(&server, v1::Window::default()).await);
            if round % 2 == 0 {
                cli.push(backlog.by_cli(&server).await);
                java.push(backlog.by_java().await);
            }
        }
        let native = figure("baseline: rdkafka", native);
        figure("baseline: Java's ConsumerPerformance", java);
        let wide = figure("a window of 50,000", wide);
        let narrow = figure("the default window", narrow);
        figure("consume --format none, with its start and close", cli);
        verdict(
            "large window, of rdkafka's rate (0.75)",
            wide / native,
            |ratio| ratio >= 0.75,
        );
        verdict(
            "default window, of rdkafka's rate (0.5)",
            narrow / native,
            |ratio| ratio >= 0.5,
        );
        backlog.delete().await;
    }
}

pub async fn beside_stalled(kafka: &Kafka) {
    heading("100 stalled clients on a backlog of 2 GB");
    let backlog = Backlog::new(kafka, 6, 2_000_000, 1024).await;
    let [mut alone, mut beside, mut memory, mut busy] = Default::default();
    for _ in 0..3 {
        let server = Server::start(kafka).await;
        Vec::push(&mut alone, backlog.by_topicwire(&server, large()).await);
        let open = |index: usize| match index % 2 {
            0 => of_topic(&backlog.topic).in_group(&unique("stalled")),
            _ => of_topic(&backlog.topic).at_earliest(),
        };
        let before = server.process.peak_mebibytes();
        let _stalled = join_all((0..100).map(|index| subscribe(&server, open(index)))).await;
        let has_begun = |session: &&v1::Session| session.delivered_records > 0;
        eventually("all have stalled", async || {
            server.sessions().await.iter().filter(has_begun).count() == 100
        })
        .await;
        // Their readers calm down after 2 seconds.
        tokio::time::sleep(Duration::from_secs(6)).await;
        busy.push(load(&server.process, Duration::from_secs(2)).await);
        beside.push(backlog.by_topicwire(&server, large()).await);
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
        let backlog = Backlog::new(kafka, partitions, millions * 1_000_000, 100).await;
        let mut seconds = Vec::new();
        let mut memory = Vec::new();
        for _ in 0..3 {
            let server = Server::start(kafka).await;
            seconds.push(millions as f64 / backlog.by_topicwire(&server, large()).await);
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
