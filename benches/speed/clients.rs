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

pub async fn run(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    let link = Link::to(&server.address, Duration::from_millis(30)).await;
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
