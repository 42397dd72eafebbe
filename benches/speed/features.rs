//! Each feature through each client library, nearby and across a link.

use serde_json::json;
use strum::IntoEnumIterator;

use crate::{
    backlog::{Backlog, Content},
    decoding,
    figures::{figure, heading, verdict},
    link::{Link, ROUND_TRIP},
    support::*,
    transactions::{by_java, check_copy},
    worker::Job,
};

const COUNT: usize = 500_000;

pub async fn run(kafka: &Kafka) {
    let registry = MockRegistry::start().await;
    let server = Server::with(kafka, &["--schema-registry", &registry.url]).await;
    let link = Link::to(&server.address, ROUND_TRIP).await;
    let backlog = Backlog::new(kafka, 6, COUNT, Content::Realistic("lz4")).await;
    let [(_, avro), ..] = decoding::values(&registry);
    let encoded = decoding::fill(kafka, &avro).await;
    let written = unique("produced");
    kafka.create(&written, 6).await;
    for (what, mode, topic, counts) in [
        (
            "Baseline: plain records",
            "library",
            &backlog.topic,
            [COUNT, 200_000],
        ),
        (
            "A filter that passes all",
            "filter",
            &backlog.topic,
            [COUNT, 200_000],
        ),
        ("Decoded Avro", "decode", &encoded, [COUNT, 200_000]),
        (
            "One record in 100 fails once",
            "retry",
            &backlog.topic,
            [200_000, 100_000],
        ),
        (
            "A queue with 64 handlers",
            "queue",
            &backlog.topic,
            [30_000, 3000],
        ),
        (
            "Produce, 8 calls of 1,000 at once",
            "produce",
            &written,
            [COUNT, 200_000],
        ),
        (
            "A plain function",
            "blocking",
            &backlog.topic,
            [COUNT, 200_000],
        ),
    ] {
        heading(&format!("{what}, thousands a second"));
        let has_mode = |language: &Language| mode != "blocking" || *language == Language::Python;
        for language in Language::iter().filter(has_mode) {
            let places = [("", &server.address), (", 30 ms away", &link.address)];
            for ((place, address), count) in places.into_iter().zip(counts) {
                let group = unique("group");
                for group in with_warm_up(&group).iter().filter(|_| mode == "queue") {
                    kafka.configure_queue(group, json!({})).await;
                }
                let job = Job {
                    mode,
                    address,
                    topic,
                    count,
                };
                let (timing, _) = job.time(language.command("speed").await, &group).await;
                figure(&format!("{language:?}{place}"), vec![timing.rate]);
            }
        }
    }
    backlog.delete().await;
    kafka.delete(&encoded).await;
    kafka.delete(&written).await;
}

pub async fn exactly_once(kafka: &Kafka) {
    heading("Copying realistic records exactly once, one to a call, thousands a second");
    let server = Server::start(kafka).await;
    let link = Link::to(&server.address, ROUND_TRIP).await;
    let backlog = Backlog::new(kafka, 6, COUNT, Content::Realistic("lz4")).await;
    by_java(kafka, &backlog).await;
    for language in Language::iter() {
        let (mut ours, mut java) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            ours.push(copy(kafka, &backlog, language, &server.address).await);
            java.push(by_java(kafka, &backlog).await);
        }
        let ratio =
            figure(&format!("{language:?}"), ours) / figure("  baseline: Java's loop", java);
        figure(
            "  30 ms from the instance",
            vec![copy(kafka, &backlog, language, &link.address).await],
        );
        if language == Language::Java {
            verdict("of that loop's rate (0.9)", ratio, |ratio| ratio >= 0.9);
        }
    }
    backlog.delete().await;
}

/// The time runs to the last call, which is at most a window and one transaction before the last commit.
async fn copy(kafka: &Kafka, backlog: &Backlog<'_>, language: Language, address: &str) -> f64 {
    let name = unique("copy");
    for topic in with_warm_up(&name) {
        kafka.create(&topic, 6).await;
    }
    let command = language.command("speed").await;
    let (timing, worker) = backlog.job("copy", address).time(command, &name).await;
    check_copy(kafka, backlog, &name).await;
    drop(worker);
    for topic in with_warm_up(&name) {
        kafka.delete(&topic).await;
    }
    timing.rate
}

/// Java's program first runs under a name of its own.
fn with_warm_up(name: &str) -> [String; 2] {
    [name.to_owned(), format!("{name}-warm")]
}
