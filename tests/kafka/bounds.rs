//! Whatever a client does, memory is bounded and others are served.

use futures_util::{StreamExt, future::join_all};
use serde_json::json;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn a_hundred_clients_that_stop_reading_a_gigabyte_cost_bounded_memory() {
    let (kafka, server, topic) = stage(1).await;
    kafka
        .write(&topic, vec![json!({"size": 64 << 10}); 16 << 10], json!({}))
        .await;
    let groups = [(); 100].map(|()| unique("group"));
    let widest = |index: usize| {
        let open = of_topic(&topic).in_group(&groups[index]);
        // Half of them ack automatically. No window holds any of them back.
        let open = open.with(|open| open.ack_mode = 1 + index as i32 % 2);
        open.windowed(|window| (window.max_records, window.max_bytes) = (1_000_000, 1 << 30))
    };
    let _clients = join_all((0..100).map(|index| server.never_reading(widest(index), []))).await;
    server.delivers_to(100).await;

    // While this one reads 128 MiB, the others have every chance to fetch as much.
    let healthy = server
        .worker(
            of_topic(&topic)
                .at_earliest()
                .with(|open| open.limit = 2048),
        )
        .await;
    assert_eq!(healthy.finish().await.records.len(), 2048);
    let peak = server.process.peak_mebibytes();
    assert!(peak < 100 * 12, "{peak} MiB");
    for group in &groups {
        assert_eq!(kafka.shares(group).await, [1]);
    }
    kafka.delete(&topic).await;
}

#[tokio::test]
async fn a_client_that_asks_for_replies_and_reads_none_is_cut_off() {
    let (_, server, topic) = stage(1).await;
    let noisy = v1::SubscribeRequest {
        command: Some(Command::Ack(Default::default())),
        command_id: "x".repeat(1000),
    };
    let mut events = server
        .never_reading(of_topic(&topic), std::iter::repeat_n(noisy, 100_000))
        .await;
    server.process.prints("EVENTS_UNREAD").await;
    assert!(server.process.peak_mebibytes() < 100);
    let status = loop {
        if let Err(status) = events.next().await.unwrap() {
            break status;
        }
    };
    assert_eq!(
        (status.code(), &*reason(&status)),
        (Code::ResourceExhausted, "EVENTS_UNREAD")
    );
}

#[tokio::test]
async fn a_stalled_client_gives_up_its_prefetch_and_then_gets_every_record_once() {
    let (kafka, _, topic) = stage(2).await;
    let records = (0..2000).map(|index| json!({"partition": index % 2, "size": 10_000}));
    kafka.write(&topic, records, json!({})).await;
    let server = Server::with(kafka, &["--log", "info,topicwire::kafka::fetch=debug"]).await;
    let open = of_topic(&topic).in_group(&unique("group"));
    let session = server
        .open(open.windowed(|window| window.max_records = 100))
        .await;
    server
        .process
        .prints("dropped what a slow consumer had not taken")
        .await;
    for count in (100..=2000).step_by(100) {
        session.receives(count).await;
        session.ack(count as u64 - 99..=count as u64).await;
    }
    let record_ids = session.history().record_ids();
    for partition in [0, 1] {
        let offsets = record_ids
            .iter()
            .filter(|id| id.1 == partition)
            .map(|id| id.2);
        assert!(offsets.eq(0..1000));
    }
}
