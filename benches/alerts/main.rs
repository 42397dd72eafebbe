//! Stages healthy groups and outages with Java's consumers, and scores the alerts that the shipped
//! rules raise in a real Prometheus. A sample is one second.
//!
//! It runs on two brokers at once. One compacts its offsets log as soon as it can.

#![allow(clippy::unwrap_used)]

mod score;
mod situations;
mod stage;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/kafka/support/mod.rs"]
mod support;

use futures_util::future::join_all;
use serde_json::json;
use situations::{POLICY, SITUATIONS, SWEEP_RULE};
use stage::{END, RESTART, Stage};
use support::*;

#[tokio::main]
async fn main() {
    let (whole, compacted) = tokio::join!(run(false), run(true));
    assert!(whole && compacted, "an alert was wrong");
}

/// Returns whether every alert was right.
async fn run(compacts: bool) -> bool {
    let kafka = &Kafka::start(&[]).await;
    kafka.create("first", 1).await;
    kafka.commit("first", "first", 0, "").await;
    if compacts {
        let settings = json!({"segment.ms": 500, "min.cleanable.dirty.ratio": 0});
        kafka
            .ask(json!({"op": "configure", "topic": "__consumer_offsets", "settings": settings}))
            .await;
    }
    let policy = LagPolicy::new(POLICY);
    let flags = [
        "--lag-interval",
        "1s",
        "--lag-policy",
        policy.path(),
        "--sweep",
        SWEEP_RULE,
    ];
    let mut monitor = Server::with(kafka, &flags).await;
    let prometheus = Prometheus::scraping(&[&monitor], RULES).await;
    let stage = &Stage::new(kafka, &monitor).await;
    let scripts = join_all(
        SITUATIONS
            .iter()
            .map(|situation| (situation.script)(stage, situation.group)),
    );
    let restart = async {
        stage.at(RESTART).await;
        let kept = kafka.ask(json!({"op": "log"})).await;
        let is_rare = |row: &&serde_json::Value| row[2]["key"]["data"]["group"] == "rare-member";
        let kept = kept.as_array().unwrap().iter().filter(is_rare).count();
        monitor.restart("KILL", stage.at(RESTART + 5)).await;
        stage.at(END).await;
        kept
    };
    let kept = tokio::select! {
        kept = restart => kept,
        _ = scripts => unreachable!("the consumers run to the end"),
    };
    let log = if compacts { "compacted" } else { "whole" };
    let title =
        format!("The offsets log is {log}: at the restart it had {kept} records of rare-member");
    assert_eq!(kept <= 3, compacts);
    score::print(stage, &monitor, &prometheus, compacts, &title).await
}
