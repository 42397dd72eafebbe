//! A log loses its end, and other records take those offsets.

use std::fs::File;

use serde_json::json;

use crate::support::*;

/// Writes `kept` and then `lost` records. Returns the size of the segment with only the former.
pub async fn write_around_a_cut(kafka: &Kafka, topic: &str, kept: usize, lost: usize) -> u64 {
    kafka.create(topic, 1).await;
    kafka.write_orders(topic, 0..kept).await;
    let size = kafka.nodes[0].segment(topic).metadata().unwrap().len();
    kafka.write_orders(topic, kept..kept + lost).await;
    size
}

/// As when a broker's disk loses what was not flushed.
pub async fn cut(kafka: &mut Kafka, topic: &str, size: u64) {
    kafka.stop("TERM").await;
    let node = &kafka.nodes[0];
    let segment = File::options().write(true).open(node.segment(topic));
    segment.unwrap().set_len(size).unwrap();
    node.remove_indexes(topic);
    kafka.resume().await;
}

pub fn assert_resumed_at(history: &History, point: i64) {
    let notices = history.notices("OFFSET_OUT_OF_RANGE");
    assert_eq!(
        Vec::from_iter(notices.iter().map(|notice| notice.offset)),
        [Some(point)]
    );
    let message = &notices[0].problem.as_ref().unwrap().message;
    assert!(
        message.contains(&format!("truncated at offset {point}")),
        "{message}"
    );
}

#[tokio::test]
async fn a_group_whose_last_ten_records_are_lost_repeats_nothing_and_skips_nothing() {
    let mut kafka = Kafka::start(&[]).await;
    let size = write_around_a_cut(&kafka, "orders", 9990, 10).await;
    let server = Server::start(&kafka).await;
    let open = |group| of_topic("orders").in_group(group).to_the_end();
    for group in ["before", "after"] {
        server.worker(open(group)).await.finish().await;
        assert_eq!(kafka.offsets(group).await, [10_000]);
    }
    cut(&mut kafka, "orders", size).await;

    // One comes back while its offset is beyond the end, and one once the log has grown past it.
    let before = server.worker(open("before")).await.finish().await;
    assert_eq!(before.offsets(), [0; 0]);
    assert_resumed_at(&before, 9990);
    kafka.write_orders("orders", 20_000..20_050).await;
    let after = server.worker(open("after")).await.finish().await;
    assert_eq!(after.as_native(), kafka.read("orders").await[9990..]);
    assert_resumed_at(&after, 9990);
    assert_eq!(kafka.offsets("before").await, [9990]);
    assert_eq!(kafka.offsets("after").await, [10_040]);
}

#[tokio::test]
async fn a_progress_map_skips_none_of_the_records_that_replace_those_it_lists() {
    let mut kafka = Kafka::start(&[]).await;
    let size = write_around_a_cut(&kafka, "orders", 50, 50).await;
    let server = Server::start(&kafka).await;
    let open = of_topic("orders").in_group("billing");
    let session = server
        .open(open.clone().with(|open| open.drain_timeout = millis(0)))
        .await;
    session.receives(100).await;
    session.ack(2..=100).await;
    session.close().await;
    cut(&mut kafka, "orders", size).await;
    kafka.write_orders("orders", 1000..1080).await;
    let history = server.worker(open.to_the_end()).await.finish().await;
    assert_eq!(
        history.offsets(),
        Vec::from_iter([0].into_iter().chain(50..130))
    );
}

#[tokio::test]
async fn every_kind_of_session_gets_the_records_that_replace_those_it_has_read() {
    let mut kafka = Kafka::start(&[]).await;
    let size = write_around_a_cut(&kafka, "orders", 50, 50).await;
    let server = Server::with(&kafka, &["-X", "session.timeout.ms=120000"]).await;
    let all = of_topic("orders").at_earliest();
    let live = [
        server
            .worker(all.clone().in_group_by("classic", v1::Assignor::Range))
            .await,
        server
            .worker(of_partitions("orders", &[0]).in_group("manual"))
            .await,
        server.worker(all.clone().broadcast("cast")).await,
        server.worker(all.clone()).await,
    ];
    for session in &live {
        session.receives(100).await;
    }
    let paused = server.worker(all.clone()).await;
    paused.receives(100).await;
    paused.ask(pause(Vec::new())).await.unwrap();
    let stored = server.worker(all.clone().to_the_end()).await.finish().await;
    let mut cli =
        Process::start(&mut server.cli("consume --topic orders --from earliest --format json"));
    eventually("the CLI has all", async || cli.line_count() == 100).await;

    // The instance must not see the log while it is short.
    server.process.signal("STOP");
    cut(&mut kafka, "orders", size).await;
    kafka.write_orders("orders", 1000..1080).await;
    server.process.signal("CONT");

    let replacements = &kafka.read("orders").await[50..];
    assert_eq!(replacements.len(), 80);
    paused.ask(resume(Vec::new())).await.unwrap();
    for session in live.iter().chain([&paused]) {
        session.receives(180).await;
        let history = session.close().await;
        assert_eq!(history.as_native()[100..], *replacements);
        assert_resumed_at(&history, 50);
    }
    assert_eq!(kafka.offsets("classic").await, [130]);
    assert_eq!(kafka.offsets("manual").await, [130]);
    eventually("the CLI has the rest", async || cli.line_count() == 180).await;
    assert!(cli.is_running());

    let start = v1::PartitionOffset {
        offset: Some(100),
        leader_epoch: stored.leader_epoch,
        ..stored.assigned().remove(0)
    };
    let resumed = all
        .to_the_end()
        .with(|open| open.start_offsets = vec![start]);
    let history = server.worker(resumed).await.finish().await;
    assert_eq!(history.as_native(), replacements);
    assert_resumed_at(&history, 50);
    assert!(history.leader_epoch > stored.leader_epoch);

    // A position in the new epoch is no divergence.
    kafka.write("orders", [json!({"size": 1})], json!({})).await;
    let next = server
        .worker(of_topic("orders").in_group("classic").to_the_end())
        .await;
    let next = next.finish().await;
    assert_eq!(next.offsets(), [130]);
    assert_eq!(next.notices("OFFSET_OUT_OF_RANGE"), []);
}
