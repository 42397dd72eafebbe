//! From asking Kafka to create a topic until its first record reaches the client.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    figures::{figure, heading, load, report, verdict},
    support::*,
};

const ROUNDS: usize = 21;
/// Java's rounds take seconds each.
const SLOW_ROUNDS: usize = 5;

pub async fn run(kafka: &Kafka) {
    heading("New topic to first record");
    let server = Server::start(kafka).await;
    for (what, group, members) in [
        ("topicwire, no group", None, 1),
        ("topicwire, lone member", Some(unique("group")), 1),
        ("topicwire, group of three", Some(unique("group")), 3),
    ] {
        let prefix = with_one_topic(kafka).await;
        let open = of_prefix(&prefix);
        let open = group.map_or(open.clone(), |group| open.in_group(&group));
        let mut sessions = Vec::new();
        for _ in 0..members {
            sessions.push(server.worker(open.clone()).await);
        }
        let seen = async || {
            sessions
                .iter()
                .flat_map(|session| session.history().record_ids())
                .collect()
        };
        report(what, rounds(kafka, &prefix, ROUNDS, seen).await);
    }

    let prefix = with_one_topic(kafka).await;
    let settings = json!({"group.protocol": "consumer"});
    let subscription = json!({"pattern": format!("{prefix}.*"), "settings": settings});
    let java = kafka.join(&unique("group"), subscription).await;
    let times = rounds(kafka, &prefix, SLOW_ROUNDS, async || java.seen().await).await;
    report("baseline: Java with the broker's regex (KIP-848)", times);
    java.leave().await;
}

pub async fn classic(kafka: &Kafka) {
    heading("New topic to first record");
    let prefix = with_one_topic(kafka).await;
    let subscription = json!({"classic-pattern": format!("{prefix}.*")});
    let java = kafka.join(&unique("group"), subscription).await;
    kafka.fill(&prefix, [0], 1).await;
    eventually("it has joined", async || !java.seen().await.is_empty()).await;
    let topic = format!("{prefix}-new");
    let began = Instant::now();
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 1).await;
    while java.seen().await.len() < 2 {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    report(
        "baseline: Java with a classic pattern",
        vec![began.elapsed()],
    );
}

/// On a broker of its own, which it leaves full.
pub async fn among_many() {
    heading("New topic to first record, as the cluster grows");
    let kafka = &Kafka::start(&[]).await;
    for (what, count) in [("baseline: 50 topics", 50), ("5,000 topics", 4950)] {
        kafka.ask(json!({"op": "create-many", "prefix": format!("{}-", unique("other")), "count": count})).await;
        let server = Server::start(kafka).await;
        let prefix = with_one_topic(kafka).await;
        let session = server.worker(of_prefix(&prefix)).await;
        let time = report(
            what,
            rounds(kafka, &prefix, 11, async || session.history().record_ids()).await,
        );
        let busy = figure(
            "  the server between new topics, % of a core",
            vec![load(&server.process, Duration::from_secs(15)).await],
        );
        if count > 50 {
            verdict("seconds (2)", time.as_secs_f64(), |seconds| seconds <= 2.0);
            verdict("% of a core (10)", busy, |percent| percent < 10.0);
        }
    }
}

async fn with_one_topic(kafka: &Kafka) -> String {
    let prefix = unique("bench");
    kafka.create(&prefix, 3).await;
    prefix
}

async fn rounds(
    kafka: &Kafka,
    prefix: &str,
    count: usize,
    seen: impl AsyncFn() -> Vec<RecordId>,
) -> Vec<Duration> {
    let arrives = async |topic: &str| {
        kafka.fill(topic, [0], 1).await;
        let first = (topic.to_owned(), 0, 0);
        eventually("offset 0 arrives", async || seen().await.contains(&first)).await;
    };
    arrives(prefix).await;
    let mut times = Vec::new();
    for round in 0..count {
        // So that rounds do not fall in step with anybody's polling.
        tokio::time::sleep(Duration::from_millis(fastrand::u64(300..800))).await;
        let topic = format!("{prefix}-{round}");
        let began = Instant::now();
        kafka.create(&topic, 1).await;
        arrives(&topic).await;
        times.push(began.elapsed());
    }
    times
}
