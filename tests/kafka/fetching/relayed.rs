//! Brokers that lack a newer Fetch, keep records in tiered storage, throttle, or are far away.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use serde_json::json;

use super::truncation::{assert_resumed_at, cut, write_around_a_cut};
use crate::support::*;

const FETCH: i16 = 1;
const LIST_OFFSETS: i16 = 2;
const API_VERSIONS: i16 = 18;

fn cap_fetch_at_version_11(reply: &mut KafkaReply) {
    if (reply.api_key, reply.version) == (API_VERSIONS, 3) {
        // After the error code and the count, each has its key, its two versions and no tags.
        let mut apis = reply.body[3..].chunks_mut(7);
        let fetch = apis.find(|api| api[..2] == FETCH.to_be_bytes()).unwrap();
        fetch[4..6].copy_from_slice(&11_i16.to_be_bytes());
    }
    assert!(reply.api_key != FETCH || reply.version == 11);
}

fn assert_nothing_failed(history: &History) {
    assert_eq!(history.notices("FETCH_FAILED"), []);
    assert_eq!(history.notices("RECORD_UNREADABLE"), []);
}

#[tokio::test]
async fn an_old_fetch_misses_no_truncation_and_no_quota_or_slow_link_counts_as_a_failure() {
    let (mut kafka, relay) = Kafka::behind_proxy().await;
    relay.edit_replies(|mut reply| cap_fetch_at_version_11(&mut reply));
    let server = Server::behind(&relay).await;
    finds_a_truncation(&mut kafka, &server).await;
    waits_for_tiered_storage(&kafka, &relay, &server).await;
    tokio::join!(
        reads_under_a_quota(&kafka, &server),
        finds_the_last_records_over_a_slow_link(&kafka, &relay, &server),
    );
}

async fn finds_a_truncation(kafka: &mut Kafka, server: &Server) {
    let size = write_around_a_cut(kafka, "orders", 40, 10).await;
    let all = of_topic("orders").at_earliest();
    let sessions = [server.worker(all.clone()).await, server.worker(all).await];
    for session in &sessions {
        session.receives(50).await;
    }
    // One goes on with the shared reader, and the other with its own.
    sessions[1].ask(pause(Vec::new())).await.unwrap();
    // The instance must not see the log while it is short.
    server.process.signal("STOP");
    cut(kafka, "orders", size).await;
    kafka.write_orders("orders", 1000..1050).await;
    server.process.signal("CONT");

    let replacements = &kafka.read("orders").await[40..];
    assert_eq!(replacements.len(), 50);
    sessions[1].ask(resume(Vec::new())).await.unwrap();
    for session in &sessions {
        let has_last = |history: &History| history.offsets().last() == Some(&89);
        session.until("the last record", has_last).await;
        let history = session.close().await;
        assert_eq!(history.records.len(), 100);
        assert_eq!(history.as_native()[50..], *replacements);
        assert_resumed_at(&history, 40);
    }
}

/// The relay answers as a broker whose quota on remote reads is used up: with no records, no error
/// and no throttle, for an offset before its local log.
async fn waits_for_tiered_storage(kafka: &Kafka, relay: &Proxy, server: &Server) {
    const TOPIC: &str = "tiered";
    /// Where the first partition's records begin, if no transaction is aborted.
    const RECORDS_AT: usize = 58 + TOPIC.len();
    kafka.create(TOPIC, 1).await;
    kafka.fill(TOPIC, [0], 1000).await;
    let open = of_topic(TOPIC).at_earliest();
    let session = server
        .worker(open.with(|open| open.start_paused = true))
        .await;

    let lookups = Arc::new(AtomicUsize::new(0));
    let later_fetches = Arc::new(AtomicUsize::new(0));
    let counter = later_fetches.clone();
    relay.edit_replies(move |mut reply| {
        cap_fetch_at_version_11(&mut reply);
        let body = reply.body;
        if !String::from_utf8_lossy(body).contains(TOPIC) {
            return;
        }
        if reply.api_key == FETCH {
            body.splice(RECORDS_AT.., [0; 4]);
            counter.fetch_add(lookups.load(Relaxed).min(1), Relaxed);
        } else if reply.api_key == LIST_OFFSETS {
            // The offset comes before a leader epoch and three counts of tags.
            let end = body.len() - 7;
            body[end - 8..end].copy_from_slice(&900_i64.to_be_bytes());
            lookups.fetch_add(1, Relaxed);
        }
    });
    session.ask(resume(Vec::new())).await.unwrap();
    eventually(
        "it has asked where the local log starts, and gone on",
        async || {
            assert_nothing_failed(&session.history());
            later_fetches.load(Relaxed) >= 3
        },
    )
    .await;
    assert!(session.history().records.is_empty());
    relay.edit_replies(|mut reply| cap_fetch_at_version_11(&mut reply));
    assert_nothing_failed(&session.receives(1000).await);
}

/// A quota allows ten seconds' worth at once, so this needs two of its windows.
async fn reads_under_a_quota(kafka: &Kafka, server: &Server) {
    kafka.create("limited", 1).await;
    let records = vec![json!({"size": 1000}); 300];
    kafka
        .write("limited", records, json!({"batch.size": 8000}))
        .await;
    let open = of_topic("limited").in_group("limited");
    let session = server
        .worker(open.with(|open| open.start_paused = true))
        .await;
    let client = kafka.describe("limited").await["members"][0]["client"].take();
    kafka.set_fetch_quota(client.as_str(), Some(20_000)).await;
    session.ask(resume(Vec::new())).await.unwrap();
    let history = session.receives(300).await;
    assert!(history.offsets().into_iter().eq(0..300));
    assert_nothing_failed(&history);
}

/// The one response takes longer than a scan waits for a silent broker.
async fn finds_the_last_records_over_a_slow_link(kafka: &Kafka, relay: &Proxy, server: &Server) {
    kafka.create("far", 1).await;
    let records = vec![json!({"size": 100_000}); 7];
    let one_batch = json!({"batch.size": 1_000_000, "linger.ms": 60_000});
    kafka.write("far", records, one_batch).await;
    relay.set(LinkState {
        bytes_per_second: Some(60_000),
        ..LinkState::default()
    });
    let session = server
        .worker(of_topic("far").with(|open| open.last = 2))
        .await;
    relay.set(LinkState::default());
    let history = session.receives(2).await;
    assert_eq!(history.offsets(), [5, 6]);
    assert_nothing_failed(&history);
}
