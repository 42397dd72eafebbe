//! Reading every group's lag afresh, and what the monitor holds.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    earlier_build,
    figures::{cpu_time, figure, verdict},
    heading, report,
    support::*,
};

const ROUNDS: usize = 3;
const RECORDS: usize = 2000;

pub async fn run(kafka: &Kafka) {
    let topic = unique("bench");
    let prefix = unique("lagging");
    kafka.create(&topic, 6).await;
    for _ in 0..RECORDS / 100 {
        let records = (0..600).map(|index| json!({"partition": index % 6, "size": 100}));
        kafka.write(&topic, records, json!({})).await;
    }
    for groups in [2000, 20_000] {
        let create_idle_groups = json!({
            "op": "create-idle-groups", "prefix": prefix, "topic": topic, "count": groups, "partitions": 6, "spread": RECORDS,
        });
        kafka.ask(create_idle_groups).await;
        heading(&format!(
            "Lag of {groups} groups of 6 partitions, read afresh"
        ));
        compare(kafka, &prefix, groups).await;
    }
    monitor(kafka, &prefix).await;
    kafka
        .ask(json!({"op": "delete-groups", "prefix": prefix}))
        .await;
}

/// Every group has stopped, so each has a full history and an open incident.
async fn monitor(kafka: &Kafka, prefix: &str) {
    heading("The monitor, on 20,000 groups");
    let flags = ["--lag-interval", "3s"];
    let now = cost(Server::with(kafka, &flags).await, prefix).await;
    if let Some(earlier) = earlier_build(kafka, &flags).await {
        println!("  baseline: the earlier build");
        let before = cost(earlier, prefix).await;
        for (what, at) in [("time", 0), ("CPU", 1), ("memory", 2)] {
            let what = format!("its {what}, of the earlier build's (1.25)");
            verdict(&what, now[at] / before[at], |ratio| ratio <= 1.25);
        }
    }
}

async fn cost(server: Server, prefix: &str) -> [f64; 3] {
    const SAMPLES: u32 = 15;
    let interval = Duration::from_secs(3);
    tokio::time::sleep(interval * SAMPLES).await;
    let before = cpu_time(server.process.id());
    tokio::time::sleep(interval * SAMPLES).await;
    let cpu = (cpu_time(server.process.id()) - before) / SAMPLES;
    let peak = server.process.peak_mebibytes() as f64;
    assert_eq!(
        server.lag(&format!("{prefix}0")).await.status(),
        LagStatus::Stopped
    );
    let mut times = Vec::new();
    for _ in 0..5 {
        let line = server
            .series(&["topicwire_lag_sample_duration_seconds{"])
            .await
            .remove(0);
        times.push(line.rsplit(' ').next().unwrap().parse().unwrap());
        tokio::time::sleep(interval).await;
    }
    let costs = [
        figure("a sample, s", times),
        figure("its CPU, s", vec![cpu.as_secs_f64()]),
        figure("peak memory after 30 samples, MiB", vec![peak]),
    ];
    figure(
        "the same after 5 scrapes",
        vec![server.process.peak_mebibytes() as f64],
    );
    costs
}

async fn compare(kafka: &Kafka, prefix: &str, groups: usize) {
    let [mut offsets, mut cold, mut warm, mut tool] = Default::default();
    for round in 0..ROUNDS {
        let server = Server::with(kafka, &["--lag-interval", "0"]).await;
        // The first call connects, and starts reading the offsets log for commit times.
        server.list_groups(ids(&["none"])).await;
        let read = async |offsets_only, times: &mut Vec<Duration>| {
            let request = v1::GetLagRequest {
                groups: prefixed(prefix),
                offsets_only,
                ..Default::default()
            };
            let began = Instant::now();
            let lags = server.all_pages(request).await;
            times.push(began.elapsed());
            assert_eq!(
                lags.iter()
                    .filter(|lag| lag.unknown_partitions == 0 && lag.total_lag > Some(0))
                    .count(),
                groups
            );
            lags.iter()
                .flat_map(|lag| &lag.partitions)
                .filter(|partition| partition.time_lag.is_some())
                .count()
        };
        read(true, &mut offsets).await;
        let covered = read(false, &mut cold).await;
        while read(false, &mut Vec::new()).await < groups * 6 {}
        read(false, &mut warm).await;
        if round == 0 {
            println!(
                "  (the first call with time lags had {}% of them)",
                covered * 100 / (groups * 6)
            );
        }
        // The larger cluster is compared with the smaller.
        if groups <= 2000 {
            let began = Instant::now();
            let rows = kafka.groups_tool("--describe --all-groups").await;
            Vec::push(&mut tool, began.elapsed());
            assert_eq!(
                rows.iter().filter(|row| row.starts_with(prefix)).count(),
                groups * 6
            );
        }
    }
    report("topicwire, offsets only", offsets);
    report("topicwire, with time lags, cold", cold);
    report("topicwire, with time lags, warm", warm);
    if !tool.is_empty() {
        report("baseline: kafka-consumer-groups --all-groups", tool);
    }
}
