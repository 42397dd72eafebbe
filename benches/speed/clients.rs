//! Each client library with its default settings, beside its language's Kafka client.

use std::time::Duration;

use strum::IntoEnumIterator;

use crate::{
    backlog::{Backlog, Content},
    figures::{figure, heading, verdict},
    link::Link,
    support::*,
};

const ROUNDS: usize = 3;
const ROUND_TRIP: Duration = Duration::from_millis(30);

/// Thousands of records a second, and the worker's microseconds of CPU time for each.
async fn drain(
    language: Language,
    (mode, address): (&str, &str),
    backlog: &Backlog<'_>,
    count: usize,
) -> (f64, f64) {
    let mut command = language.command("speed").await;
    let (group, records) = (unique("group"), count.to_string());
    command.args([mode, address, &backlog.topic, &group, &records]);
    let (succeeded, process) = Process::run(&mut command, b"").await;
    assert!(succeeded);
    let [seconds, cpu] = [0, 1].map(|line| process.stdout()[line].parse::<f64>().unwrap());
    (count as f64 / seconds / 1e3, cpu * 1e6 / count as f64)
}

/// Returns the median rate.
fn figures(what: &str, rounds: Vec<(f64, f64)>) -> f64 {
    let (rates, cpu) = rounds.into_iter().unzip();
    let rate = figure(what, rates);
    figure("  the worker's CPU time a record, µs", cpu);
    rate
}

/// Python's library and confluent-kafka, with the link before Kafka.
pub async fn distant_broker() {
    const COUNT: usize = 1_000_000;
    heading("Python, with a round trip of 30 ms to Kafka, thousands a second");
    let mut kafka = Kafka::stopped(&[]).await;
    let address = format!("127.0.0.1:{}", free_port());
    let link = Link::to(&address, ROUND_TRIP).await;
    kafka.nodes[0].listen("DISTANT", "PLAINTEXT", &address, &link.address);
    kafka.resume().await;
    let server = Server::serving(&["--bootstrap-server", &link.address]).await;
    server.ready().await;
    let backlog = Backlog::new(&kafka, 6, COUNT, Content::Realistic("lz4")).await;
    let (mut ours, mut native) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(
            drain(
                Language::Python,
                ("library", &server.address),
                &backlog,
                COUNT,
            )
            .await,
        );
        native.push(drain(Language::Python, ("native", &link.address), &backlog, COUNT).await);
    }
    let ratio = figures("the library", ours) / figures("confluent-kafka", native);
    verdict("of that client's rate (0.9)", ratio, |ratio| ratio >= 0.9);
}

pub async fn keyed_pool(kafka: &Kafka) {
    const COUNT: usize = 1_000_000;
    heading("Java, 256 handlers in key order that wait 1 ms, thousands a second");
    let server = Server::start(kafka).await;
    let backlog = Backlog::new(kafka, 6, COUNT, Content::Realistic("lz4")).await;
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(drain(Language::Java, ("pool", &server.address), &backlog, COUNT).await);
        bare.push(
            drain(
                Language::Java,
                ("threads", &server.address),
                &backlog,
                COUNT,
            )
            .await,
        );
    }
    figures("the library", ours);
    figures("baseline: bare threads, with no records", bare);
    backlog.delete().await;
}

pub async fn run(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    let link = Link::to(&server.address, ROUND_TRIP).await;
    for language in Language::iter() {
        // KafkaJS cannot read lz4 without a plugin.
        let (count, codec, usual, target) = match language {
            Language::Python => (1_000_000, "lz4", "confluent-kafka", 0.7),
            Language::Go => (3_000_000, "lz4", "franz-go", 0.7),
            Language::Java => (3_000_000, "lz4", "kafka-clients, in a warm JVM", 0.5),
            Language::TypeScript => (1_000_000, "none", "KafkaJS", 2.5),
        };
        let backlog = Backlog::new(kafka, 6, count, Content::Realistic(codec)).await;
        heading(&format!(
            "{language:?}, realistic records, thousands a second"
        ));
        let [mut near, mut far, mut native] = <[Vec<_>; 3]>::default();
        let mut by_java = Vec::new();
        for _ in 0..ROUNDS {
            near.push(drain(language, ("library", &server.address), &backlog, count).await);
            far.push(drain(language, ("library", &link.address), &backlog, 500_000).await);
            match language {
                Language::Java => by_java.push(backlog.by_java().await * 1e3),
                _ => {
                    native.push(drain(language, ("native", &kafka.address), &backlog, count).await)
                }
            }
        }
        let rate = figures("the library", near);
        let usual = match language {
            Language::Java => figure(usual, by_java),
            _ => figures(usual, native),
        };
        let what = format!("of that client's rate ({target})");
        verdict(&what, rate / usual, |ratio| ratio >= target);
        figures(
            "the library, with a round trip of 30 ms to the instance",
            far,
        );
        backlog.delete().await;
    }
}
