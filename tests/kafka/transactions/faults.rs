//! Writes through a relay that spoils replies or slows down, to a broker with quotas and limits.

use std::{io::Write, ops::Range, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use itertools::Itertools;
use kafka_protocol::ResponseError::{self, *};
use serde_json::json;

use crate::{
    chaos::kinds::replies::{Hits, PRODUCE, TXN_OFFSET_COMMIT, leave_alone},
    support::*,
};

/// The broker closes the connection at a larger request, as Event Hubs does.
const MAX_REQUEST_BYTES: usize = 2_200_000;

/// The cases share one broker, and every one runs even if another has failed.
#[tokio::test]
async fn writes_are_neither_lost_nor_repeated_nor_stalled_by_what_kafka_answers() {
    let mut kafka = Kafka::stopped(&[
        &format!("socket.request.max.bytes={MAX_REQUEST_BYTES}"),
        "transaction.abort.timed.out.transaction.cleanup.interval.ms=200",
    ])
    .await;
    let address = format!("127.0.0.1:{}", free_port());
    let relay = Proxy::relay(&address).await;
    kafka.nodes[0].listen("RELAYED", "PLAINTEXT", &address, &relay.address);
    kafka.resume().await;
    let rig = &Rig { kafka, relay };
    let mut failed = Vec::new();
    macro_rules! run {
        ($($case:ident),*) => {$(
            if AssertUnwindSafe($case(rig)).catch_unwind().boxed_local().await.is_err() {
                failed.push(stringify!($case));
            }
            leave_alone(&rig.relay);
            rig.relay.set(LinkState::default());
            rig.kafka.set_produce_quota(None, None).await;
        )*};
    }
    run!(
        an_abort_spares_the_write_that_is_under_way,
        a_deleted_topic_is_not_waited_for,
        an_ambiguous_end_is_unknown,
        only_the_output_that_failed_is_written_again,
        produce_admits_that_a_failed_record_may_be_stored,
        a_policy_violation_is_waited_out,
        requests_keep_within_their_limit,
        a_transaction_moves_at_the_speed_of_its_quota,
        an_ack_that_outlasts_the_timeout_gets_a_longer_one
    );
    assert_eq!(failed, [""; 0]);
}

struct Rig {
    kafka: Kafka,
    relay: Proxy,
}

impl Rig {
    async fn server(&self, flags: &[&str]) -> Server {
        Server::serving(&[&["--bootstrap-server", &self.relay.address], flags].concat()).await
    }

    async fn topic(&self, partitions: i32) -> String {
        super::topic(&self.kafka, "topic", partitions).await
    }

    /// A new topic with this many orders.
    async fn input(&self, count: usize) -> String {
        let input = self.topic(1).await;
        self.kafka.write_orders(&input, 0..count).await;
        input
    }

    /// Puts these errors in place of the next successes.
    fn spoil_next<const N: usize>(&self, api_key: i16, errors: [ResponseError; N]) -> Hits {
        let (hits, mut errors) = (Hits::default(), errors.into_iter());
        hits.spoil(&self.relay, api_key, move |_| errors.next());
        hits
    }

    /// Keeps a transaction's write under way, and lets all other requests pass.
    fn stall_writes(&self) -> Hits {
        let hits = Hits::default();
        hits.spoil(&self.relay, PRODUCE, |_| Some(RequestTimedOut));
        hits
    }

    fn hold_requests(&self, holds_requests: bool) {
        self.relay.set(LinkState {
            holds_requests,
            ..LinkState::default()
        });
    }

    async fn has_each_once(&self, topic: &str, numbers: Range<usize>) {
        let found = self.kafka.order_numbers(topic).await;
        assert_eq!(
            Vec::from_iter(found.into_iter().sorted()),
            Vec::from_iter(numbers)
        );
    }

    async fn commits(&self, group: &str, offset: i64) {
        let is_there = async || self.kafka.offsets(group).await == [offset];
        eventually(&format!("{offset} is committed"), is_there).await;
    }
}

fn copier(input: &str) -> v1::Open {
    of_topic(input).in_group(input).transactional()
}

/// Returns the records, once the session's first commit is over.
async fn take(session: &Session, count: usize) -> Vec<v1::ConsumedRecord> {
    let records = session.receives(count).await.records;
    session.commit().await;
    records.into_iter().map(|(_, record)| record).collect()
}

async fn copy(session: &Session, record: &v1::ConsumedRecord, output: &str) {
    let ack = ack_with(vec![record.id], output, vec![copy_of(record)]);
    session.ask(ack).await.unwrap();
}

/// A copy whose value has this many bytes, which do not compress.
fn grown(record: &v1::ConsumedRecord, size: usize) -> v1::NewRecord {
    let mut noise = vec![0; size];
    fastrand::Rng::with_seed(record.id).fill(&mut noise);
    v1::NewRecord {
        value: Some(v1::new_record::Value::ValueBytes(noise.into())),
        ..copy_of(record)
    }
}

/// Returns a session that reads both topics, with the one record of `doomed` and the five others.
async fn read_both(
    server: &Server,
    (doomed, input): (&str, &str),
) -> (Session, u64, Vec<v1::ConsumedRecord>) {
    let open = copier(input).with(|open| open.topics = Some(names(&[doomed, input])));
    let session = server.open(open).await;
    take(&session, 6).await;
    let mut records = session.history().records;
    let at = records.iter().position(|((topic, ..), _)| topic == doomed);
    let id = records.remove(at.unwrap()).1.id;
    let others = records.into_iter().map(|(_, record)| record).collect();
    (session, id, others)
}

async fn loses_a_partition(session: &Session) {
    let is_lost = |history: &History| history.revocations().contains(&true);
    session.until("a partition is lost", is_lost).await;
}

async fn an_abort_spares_the_write_that_is_under_way(rig: &Rig) {
    let (doomed, input, output) = (rig.input(1).await, rig.input(5).await, rig.topic(1).await);
    let server = rig.server(&[]).await;
    let (session, doomed_id, records) = read_both(&server, (&doomed, &input)).await;
    let stalled = rig.stall_writes();
    let (ids, copies) = (records.iter().map(|record| (record.id, copy_of(record)))).unzip();
    session.ask(ack_with(ids, &output, copies)).await.unwrap();
    assert!(stalled.come().await);
    session.ack([doomed_id]).await;
    rig.kafka.delete(&doomed).await;
    loses_a_partition(&session).await;
    leave_alone(&rig.relay);
    rig.commits(&input, 5).await;
    rig.has_each_once(&output, 0..5).await;
}

async fn a_deleted_topic_is_not_waited_for(rig: &Rig) {
    let (doomed, input) = (rig.input(1).await, rig.input(5).await);
    let server = rig.server(&[]).await;
    let (session, doomed_id, records) = read_both(&server, (&doomed, &input)).await;
    let refused = Hits::default();
    refused.watch(&rig.relay, TXN_OFFSET_COMMIT, |verdict| {
        verdict.error == Some(UnknownTopicOrPartition)
    });
    rig.hold_requests(true);
    session.ack([doomed_id]).await;
    session.send(Command::Commit(v1::Commit {}), "").await;
    // Its reply shows that the commit has begun.
    session.ack([]).await;
    rig.kafka.delete(&doomed).await;
    rig.hold_requests(false);
    loses_a_partition(&session).await;
    session.ack(records.iter().map(|record| record.id)).await;
    rig.commits(&input, 5).await;
    assert_eq!(refused.count(), 1);
}

async fn an_ambiguous_end_is_unknown(rig: &Rig) {
    let server = rig.server(&[]).await;
    for is_fenced_later in [false, true] {
        let (input, output) = (rig.input(1).await, rig.topic(1).await);
        let session = server.open(copier(&input)).await;
        let records = take(&session, 1).await;
        if is_fenced_later {
            rig.spoil_next(END_TXN, [CoordinatorNotAvailable, ProducerFenced]);
        } else {
            rig.spoil_next(END_TXN, [UnknownServerError]);
        }
        copy(&session, &records[0], &output).await;
        let is_moved = |event: &Event| matches!(event, Event::Committed(committed) if committed.offsets[0].offset() > 0);
        let is_over = |history: &History| history.end.is_some() || history.has(is_moved);
        let ending = session.until("the commit is over", is_over).await.end;
        rig.commits(&input, 1).await;
        rig.has_each_once(&output, 0..1).await;
        assert_eq!(reason(&ending.unwrap().unwrap_err()), "COMMIT_FAILED");
    }
}

async fn only_the_output_that_failed_is_written_again(rig: &Rig) {
    let (input, output) = (rig.input(3).await, rig.topic(2).await);
    let server = rig.server(&[]).await;
    let session = server.open(of_topic(&input).in_group(&input)).await;
    let records = take(&session, 3).await;
    let (spoiled, mut error) = (Hits::default(), Some(UnknownServerError));
    spoiled.spoil(&rig.relay, PRODUCE, move |verdict| {
        error.take_if(|_| verdict.partition == 1)
    });
    // While the first is written, the other two gather into one write.
    rig.hold_requests(true);
    for (record, partitions) in records.iter().zip([&[0][..], &[0, 1], &[0]]) {
        let copies = partitions.iter().map(|&partition| v1::NewRecord {
            partition: Some(partition),
            ..copy_of(record)
        });
        let ack = ack_with(vec![record.id], &output, copies.collect());
        session.ask(ack).await.unwrap();
    }
    rig.hold_requests(false);
    rig.commits(&input, 3).await;
    let stored = rig.kafka.read(&output).await;
    let first = stored.iter().filter(|record| record["partition"] == 0);
    let numbers = Vec::from_iter(first.map(|record| header(record, "order")));
    assert_eq!(spoiled.count(), 1);
    assert_eq!(numbers, ["0", "1", "2"]);
}

async fn produce_admits_that_a_failed_record_may_be_stored(rig: &Rig) {
    let (server, topic) = (rig.server(&[]).await, rig.topic(1).await);
    rig.spoil_next(PRODUCE, [UnknownServerError]);
    let failure = server.produce(&topic, vec![Default::default()]).await;
    assert_eq!(rig.kafka.read(&topic).await.len(), 1);
    let failure = failure.unwrap_err();
    assert!(failure.message().contains("may be in the log"), "{failure}");
}

async fn a_policy_violation_is_waited_out(rig: &Rig) {
    let server = rig.server(&[]).await;
    for is_transactional in [true, false] {
        let (input, output) = (rig.input(1).await, rig.topic(1).await);
        let open = copier(&input).with(|open| open.transactional = is_transactional);
        let session = server.open(open).await;
        let records = take(&session, 1).await;
        let throttled = rig.spoil_next(PRODUCE, [PolicyViolation; 3]);
        copy(&session, &records[0], &output).await;
        session.commit().await;
        assert_eq!(session.history().notices("OUTPUT_FAILED"), []);
        assert_eq!(rig.kafka.offsets(&input).await, [1]);
        assert_eq!(throttled.count(), 3);
    }
    let throttled = rig.spoil_next(PRODUCE, [PolicyViolation; 3]);
    let topic = rig.topic(1).await;
    let produced = server.produce(&topic, vec![Default::default()]).await;
    assert!(produced.is_ok() && throttled.count() == 3, "{produced:?}");
}

async fn requests_keep_within_their_limit(rig: &Rig) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    writeln!(file, "max.request.size={MAX_REQUEST_BYTES}").unwrap();
    let server = (rig.server(&["--kafka-config", file.path().to_str().unwrap()])).await;
    for is_transactional in [true, false] {
        let (input, output) = (rig.input(4).await, unique("output"));
        let settings = json!({"max.message.bytes": 10_000_000});
        rig.kafka.create_with(&output, 4, settings).await;
        let open = copier(&input).with(|open| open.transactional = is_transactional);
        let session = server.open(open.with_backoff(&[600_000])).await;
        let records = take(&session, 4).await;
        for record in &records[..3] {
            let copies = (0..4).map(|partition| v1::NewRecord {
                partition: Some(partition),
                ..grown(record, 800_000)
            });
            let ack = ack_with(vec![record.id], &output, copies.collect());
            session.ask(ack).await.unwrap();
        }
        let too_large = vec![grown(&records[3], MAX_REQUEST_BYTES)];
        let ack = ack_with(vec![records[3].id], &output, too_large);
        session.ask(ack).await.unwrap();
        assert_eq!(session.notice("OUTPUT_FAILED").await.offset, Some(3));
        rig.commits(&input, 3).await;
        assert_eq!(rig.kafka.order_numbers(&output).await.len(), 3 * 4);
    }
}

async fn a_transaction_moves_at_the_speed_of_its_quota(rig: &Rig) {
    let (input, output) = (rig.input(200).await, rig.topic(1).await);
    let server = rig.server(&[]).await;
    let session = server.open(copier(&input)).await;
    let records = take(&session, 200).await;
    rig.kafka.set_produce_quota(None, Some(100_000)).await;
    let throttled = Hits::default();
    throttled.watch(&rig.relay, PRODUCE, |verdict| verdict.throttle_ms > 0);
    for record in &records {
        let ack = ack_with(vec![record.id], &output, vec![grown(record, 10_000)]);
        session.send(ack, "").await;
    }
    rig.commits(&input, 200).await;
    rig.has_each_once(&output, 0..200).await;
    assert!(throttled.count() > 0);
    assert_eq!(session.history().notices("OUTPUT_FAILED"), []);
}

async fn an_ack_that_outlasts_the_timeout_gets_a_longer_one(rig: &Rig) {
    let (input, output) = (rig.input(1).await, rig.topic(1).await);
    let server = rig.server(&["-X", "transaction.timeout.ms=1000"]).await;
    let session = server.open(copier(&input)).await;
    let record = &take(&session, 1).await[0];
    rig.relay.set(LinkState {
        bytes_per_second: Some(100_000),
        ..LinkState::default()
    });
    let ack = ack_with(vec![record.id], &output, vec![grown(record, 200_000)]);
    session.ask(ack).await.unwrap();
    rig.commits(&input, 1).await;
    rig.has_each_once(&output, 0..1).await;
}
