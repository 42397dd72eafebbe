//! What idle group sessions cost the instance and the broker.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use crate::{
    earlier_build,
    figures::{figure, heading, load, report},
    support::*,
};

const SPAN: Duration = Duration::from_secs(10);
const WITHOUT_LAG: [&str; 2] = ["--lag-interval", "0"];

pub async fn idle(kafka: &Kafka) {
    for count in [300, 10_000] {
        heading(&format!(
            "{count} idle group sessions, each in its own group"
        ));
        measure(kafka, Server::with(kafka, &WITHOUT_LAG).await, count).await;
    }
    if let Some(earlier) = earlier_build(kafka, &WITHOUT_LAG).await {
        heading("300 on the earlier build");
        measure(kafka, earlier, 300).await;
    }
}

async fn measure(kafka: &Kafka, server: Server, sessions: usize) {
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
        server.process.heap_and_stack_bytes() >> 10,
    ];
    // A worker has a connection of its own, but so many would need as many descriptors again.
    let channels = Vec::from_iter((0..sessions.min(1000)).map(|_| server.channel()));
    let open = async |index: usize| {
        let open = of_topic(&topic).in_group(&unique("idle"));
        let open = open.taking_over(v1::Takeover::default());
        let session = Session::start(channels[index % channels.len()].clone(), open, false);
        session.owns(1).await;
        session
    };
    let began = Instant::now();
    let opened: Vec<_> = stream::iter(0..sessions)
        .map(open)
        .buffer_unordered(200)
        .collect()
        .await;
    report("until all have their partition", vec![began.elapsed()]);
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
    let each = |what: &str, amount: f64| figure(what, vec![amount / sessions as f64]);
    for ((name, before), after) in names.iter().zip(requests).zip(count().await) {
        each(
            &format!("{name} requests a second, each"),
            (after - before) as f64 / seconds,
        );
    }
    let after = [
        threads() as u64,
        connections().await,
        server.process.heap_and_stack_bytes() >> 10,
    ];
    for ((what, before), after) in ["threads", "connections", "KiB"]
        .iter()
        .zip(before)
        .zip(after)
    {
        each(&format!("{what}, each"), after as f64 - before as f64);
    }
    for session in opened {
        let history = session.history();
        assert!(history.end.is_none() && history.revocations().is_empty());
    }
}
