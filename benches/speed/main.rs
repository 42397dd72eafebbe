//! Times the release build on a real Kafka with default settings, each figure beside a baseline.
//!
//! Arguments choose sections by name.

#![allow(clippy::unwrap_used)]

mod discovery;
mod handover;
mod lag;
mod leftovers;
mod pool;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/kafka/support/mod.rs"]
mod support;

use std::time::Duration;

use support::Kafka;

#[tokio::main]
async fn main() {
    let chosen: Vec<_> = std::env::args()
        .skip(1)
        .filter(|it| it != "--bench")
        .collect();
    let runs = |name: &str| chosen.is_empty() || chosen.iter().any(|it| it == name);
    let kafka = Kafka::start(&["offsets.topic.num.partitions=50"]).await;
    if runs("discovery") {
        discovery::run(&kafka).await;
    }
    if runs("handover") {
        handover::run(&kafka).await;
    }
    if runs("pool") {
        pool::run(&kafka).await;
    }
    if runs("leftovers") {
        leftovers::run(&kafka).await;
    }
    if runs("lag") {
        lag::run(&kafka).await;
    }
}

fn heading(title: &str) {
    println!(
        "\n{title:<60} {:>8} {:>8} {:>8}  rounds",
        "median", "least", "most"
    );
}

/// Returns the median.
fn report(what: &str, mut times: Vec<Duration>) -> Duration {
    times.sort();
    let rounds = times.len();
    let [median, least, most] = [rounds / 2, 0, rounds - 1].map(|at| times[at].as_secs_f64());
    println!("  {what:<58} {median:>7.3}s {least:>7.3}s {most:>7.3}s  {rounds}");
    times[rounds / 2]
}
