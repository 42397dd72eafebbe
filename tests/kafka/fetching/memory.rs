//! Records that are small in the log and large once decompressed.

use futures_util::future::join_all;
use serde_json::{Value, json};
use tonic::Streaming;

use crate::support::*;

/// Each with a codec, a count and a padding that make 80 MB, or 200,000 small records.
fn traffic() -> [(&'static str, usize, Value); 4] {
    [
        ("lz4", 200_000, json!({})),
        ("zstd", 800, json!({"value": 100_000})),
        ("zstd", 4000, json!({"key": 20_000})),
        ("lz4", 4000, json!({"header": 20_000})),
    ]
}

/// Opens sessions with the default window whose clients read nothing. Every other one has a group.
async fn stall(
    server: &Server,
    topics: &[String],
    count: usize,
) -> Vec<Streaming<v1::SubscribeResponse>> {
    let open = |index: usize| {
        let open = of_topic(&topics[index / 2 % topics.len()]).at_earliest();
        match index % 2 {
            0 => open.in_group(&unique("stalled")),
            _ => open,
        }
    };
    let clients = join_all((0..count).map(|index| server.never_reading(open(index), []))).await;
    server.delivers_to(count).await;
    clients
}

/// Takes as long as stalled sessions need to fetch all that they would.
pub async fn drain(server: &Server, topic: &str, count: usize) {
    let words = format!("consume --topic {topic} --from earliest --limit {count} --format none");
    assert!(Process::run(&mut server.cli(&words), b"").await.0);
}

#[tokio::test]
async fn stalled_sessions_take_20_mebibytes_each_and_200_of_them_stay_within_the_budget() {
    let kafka = Kafka::shared().await;
    let mut topics = Vec::new();
    for (codec, count, padding) in traffic() {
        let topic = unique("topic");
        kafka.create(&topic, 4).await;
        kafka
            .write_padded(&topic, (4, count), codec, padding.clone())
            .await;
        let server = Server::start(kafka).await;
        drain(&server, &topic, count).await;
        let before = server.process.peak_mebibytes();
        let _stalled = stall(&server, std::slice::from_ref(&topic), 6).await;
        drain(&server, &topic, count).await;
        let each = (server.process.peak_mebibytes() - before) / 6;
        println!("{codec} {padding}: {each} MiB each");
        assert!(each <= 20, "{codec} {padding}: {each} MiB each");
        topics.push(topic);
    }

    let server = Server::with(kafka, &["--memory-budget", "256MiB"]).await;
    let _stalled = stall(&server, &topics, 200).await;
    for (topic, (_, count, _)) in topics.iter().zip(traffic()) {
        drain(&server, topic, count).await;
    }
    let peak = server.process.peak_mebibytes();
    println!("200 sessions: {peak} MiB");
    assert!(peak < 512, "{peak} MiB");
}

#[tokio::test]
async fn time_lags_on_200_partitions_of_padded_records_take_little_memory() {
    let (kafka, server, topic, group) = monitored(200, &[]).await;
    kafka
        .write_padded(&topic, (200, 1600), "zstd", json!({"value": 100_000}))
        .await;
    let before = server.process.peak_mebibytes();
    kafka
        .ask(
            json!({"op": "create-idle-groups", "prefix": group, "topic": topic, "count": 1, "partitions": 200}),
        )
        .await;
    let has_all = |lag: &v1::GroupLag| time_lag_count(lag) == 200;
    assert_eq!(
        server
            .lag_when(&format!("{group}0"), has_all)
            .await
            .total_lag,
        Some(1600)
    );
    let growth = server.process.peak_mebibytes() - before;
    println!("{growth} MiB");
    assert!(growth < 32, "{growth} MiB");
    kafka.delete(&topic).await;
}
