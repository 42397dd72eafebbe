//! Reading every group's lag afresh, and what the monitor holds.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{heading, report, support::*};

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
            "op": "litter", "prefix": prefix, "topic": topic, "count": groups, "partitions": 6, "spread": RECORDS,
        });
        kafka.ask(create_idle_groups).await;
        heading(&format!(
            "Lag of {groups} groups of 6 partitions, read afresh"
        ));
        compare(kafka, &prefix, groups).await;
        let monitor = Server::with(kafka, &["--lag-interval", "100ms"]).await;
        let before = monitor.process.peak_mebibytes();
        let began = Instant::now();
        let is_full =
            async || monitor.lag(&format!("{prefix}0")).await.status() == LagStatus::Stopped;
        while !is_full().await {
            assert!(began.elapsed() < Duration::from_secs(600));
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let peak = monitor.process.peak_mebibytes();
        println!("  the monitor's peak memory after 10 samples: {peak} MiB, from {before} MiB");
    }
    kafka
        .ask(json!({"op": "delete-groups", "prefix": prefix}))
        .await;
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
