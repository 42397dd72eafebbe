//! Times the release build on a real Kafka with default settings, each figure beside a baseline.
//!
//! Arguments choose sections by name. `classic` takes five minutes, and runs only when it is
//! chosen. `EARLIER_BINARY` names another build of the server, which some sections measure too.

#![allow(clippy::unwrap_used)]

mod acks;
mod backlog;
mod client;
mod clients;
mod decoding;
mod discovery;
mod drain;
mod encoding;
mod fanout;
mod features;
mod figures;
mod filters;
mod handover;
mod lag;
mod leftovers;
mod link;
mod members;
mod moving;
mod native;
mod order;
mod outage;
mod pool;
mod produce;
mod queue;
mod restart;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/kafka/support/mod.rs"]
mod support;
mod transactions;
mod worker;

use figures::{heading, report};
use futures_util::{FutureExt, future::LocalBoxFuture};
use support::{Kafka, Server};

async fn earlier_build(kafka: &Kafka, flags: &[&str]) -> Option<Server> {
    let binary = std::env::var("EARLIER_BINARY").ok()?;
    Some(Server::of_binary(&binary, kafka, flags).await)
}

#[tokio::main]
async fn main() {
    let chosen = Vec::from_iter(
        std::env::args()
            .skip(1)
            .filter(|argument| argument != "--bench"),
    );
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let kafka = &Kafka::start(&["offsets.topic.num.partitions=50"]).await;
    // The last two leave the most behind.
    let sections: [(&str, LocalBoxFuture<()>); _] = [
        ("drain", drain::beside_native(kafka).boxed_local()),
        ("latency", produce::to_receive(kafka).boxed_local()),
        ("idle", produce::beside_idle_partitions().boxed_local()),
        ("produce", produce::in_batches(kafka).boxed_local()),
        ("destinations", produce::among_many().boxed_local()),
        ("broadcasts", fanout::idle_broadcasts(kafka).boxed_local()),
        ("groupless", fanout::ten_thousand(kafka).boxed_local()),
        ("search", filters::search(kafka).boxed_local()),
        ("keyed", filters::key_each(kafka).boxed_local()),
        ("decoding", decoding::run(kafka).boxed_local()),
        ("encoding", encoding::run(kafka).boxed_local()),
        ("members", members::idle(kafka).boxed_local()),
        ("restart", restart::run().boxed_local()),
        ("moving", moving::run(kafka).boxed_local()),
        ("stalled", drain::beside_stalled(kafka).boxed_local()),
        ("growth", drain::as_it_grows(kafka).boxed_local()),
        ("acks", acks::run(kafka).boxed_local()),
        ("outage", outage::run(kafka).boxed_local()),
        ("pool", pool::run(kafka).boxed_local()),
        ("clients", clients::run(kafka).boxed_local()),
        ("distant", clients::distant_broker().boxed_local()),
        ("handlers", clients::keyed_pool(kafka).boxed_local()),
        ("features", features::run(kafka).boxed_local()),
        ("copying", features::exactly_once(kafka).boxed_local()),
        ("order", order::run(kafka).boxed_local()),
        ("queue", queue::run(kafka).boxed_local()),
        ("transactions", transactions::rate(kafka).boxed_local()),
        ("takeover", transactions::takeover(kafka).boxed_local()),
        ("discovery", discovery::run(kafka).boxed_local()),
        ("classic", discovery::classic(kafka).boxed_local()),
        ("handover", handover::run(kafka).boxed_local()),
        ("topics", discovery::among_many().boxed_local()),
        ("leftovers", leftovers::run(kafka).boxed_local()),
        ("lag", lag::run(kafka).boxed_local()),
    ];
    let names = Vec::from_iter(sections.iter().map(|section| section.0));
    assert!(
        chosen
            .iter()
            .all(|argument| names.contains(&argument.as_str())),
        "choose from {names:?}"
    );
    for (name, section) in sections {
        if chosen.iter().any(|argument| argument == name) || chosen.is_empty() && name != "classic"
        {
            section.await;
        }
    }
}
