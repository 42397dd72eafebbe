//! What idle group sessions cost the instance and the broker.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use crate::{
    earlier_build,
    figures::{figure, heading, load},
    support::*,
};

const SESSIONS: usize = 300;
const SPAN: Duration = Duration::from_secs(10);
const WITHOUT_LAG: [&str; 2] = ["--lag-interval", "0"];

pub async fn idle(kafka: &Kafka) {
    heading("300 idle group sessions, each in its own group");
    measure(kafka, Server::with(kafka, &WITHOUT_LAG).await).await;
    if let Some(earlier) = earlier_build(kafka, &WITHOUT_LAG).await {
        heading("The same on the earlier build");
        measure(kafka, earlier).await;
    }
}

async fn measure(kafka: &Kafka, server: Server) {
    let topic = unique("quiet");
    kafka.create(&topic, 1).await;
    let connections = || {
        kafka.meter(
            "kafka.server:type=socket-server-metrics,listener=PLAINTEXT,networkProcessor=*",
            "connection-count",
        )
    };
    let threads = || server.process.threads_and_descriptors().0;
    let before = [
        threads() as u64,
        connections().await,
        server.process.peak_mebibytes(),
    ];
    let open = async |_| {
        let session = server
            .open(of_topic(&topic).in_group(&unique("idle")))
            .await;
        session.owns(1).await;
        session
    };
    let _sessions: Vec<_> = stream::iter(0..SESSIONS)
        .map(open)
        .buffer_unordered(20)
        .collect()
        .await;
    // Connections and threads that only the opening needed end meanwhile.
    tokio::time::sleep(4 * SPAN).await;

    let names = ["*", "*Heartbeat", "OffsetCommit"];
    let count = async || {
        let mut counts = Vec::new();
        for name in names {
            counts.push(kafka.requests(name).await);
        }
        counts
    };
    let began = Instant::now();
    let requests = count().await;
    let mut loads = Vec::new();
    for _ in 0..3 {
        loads.push(load(&server.process, SPAN).await);
    }
    let seconds = began.elapsed().as_secs_f64();
    figure("% of a core", loads);
    let each = |what: &str, amount: f64| figure(what, vec![amount / SESSIONS as f64]);
    for ((name, before), after) in names.iter().zip(requests).zip(count().await) {
        each(
            &format!("{name} requests a second, each"),
            (after - before) as f64 / seconds,
        );
    }
    let after = [
        threads() as u64,
        connections().await,
        server.process.peak_mebibytes(),
    ];
    for ((what, before), after) in ["threads", "connections", "MiB"]
        .iter()
        .zip(before)
        .zip(after)
    {
        each(&format!("{what}, each"), (after - before) as f64);
    }
}
