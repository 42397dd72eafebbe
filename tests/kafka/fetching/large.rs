//! Large records for many sessions: all get them, within twice the budget.

use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;

use crate::support::{v1::consumed_record::Value, *};

const MIB: usize = 1 << 20;
const USED: &str = "topicwire_memory_used_bytes";
/// What connections, threads and the allocator keep, and the budget does not count.
const UNCOUNTED_BYTES: u64 = 32 << 20;

async fn create_for_large_records(kafka: &Kafka) -> String {
    let topic = unique("large");
    let settings = json!({"max.message.bytes": 50 * MIB});
    kafka.create_with(&topic, 1, settings).await;
    topic
}

/// A record is given as the witness takes it.
async fn write(kafka: &Kafka, topic: &str, codec: &str, record: serde_json::Value) {
    let settings = json!({
        "compression.type": codec, "max.request.size": 50 * MIB, "buffer.memory": 64 * MIB,
    });
    kafka.write(topic, [record], settings).await;
}

fn taking_any_size(topic: &str) -> v1::Open {
    (of_topic(topic).at_earliest()).windowed(|window| window.max_message_bytes = 50 << 20)
}

async fn with_budget(kafka: &Kafka, budget: &str) -> Server {
    Server::with(kafka, &["--memory-budget", budget, "--lag-interval", "0"]).await
}

async fn gets(session: &Session, value: &[u8]) {
    let history = session.receives(1).await;
    let got = &history.records[0].1.value;
    assert!(matches!(got, Some(Value::ValueBytes(got)) if got == value));
}

fn assert_peak_within_twice_128_mebibytes(server: &Server, what: &str) {
    let peak = server.process.peak_mebibytes();
    println!("{what}: the peak was {peak} MiB");
    assert!(peak < 256, "{what}: {peak} MiB");
}

/// Sends one record to sessions that wait for it, and then to as many that find it in the log.
async fn reaches_all(value: Vec<u8>, count: usize, open: impl Fn(v1::Open) -> v1::Open) {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let kafka = Kafka::shared().await;
    let topic = create_for_large_records(kafka).await;
    let server = with_budget(kafka, "128MiB").await;
    let idle = server.process.heap_and_stack_bytes();
    let taken = || server.process.heap_and_stack_bytes().saturating_sub(idle);
    for is_live in [true, false] {
        let sessions = stream::iter(0..count).map(|_| {
            let open = open(taking_any_size(&topic));
            server.worker(open.with(|open| open.start_paused = !is_live))
        });
        let sessions: Vec<_> = sessions.buffer_unordered(20).collect().await;
        let before = server.metric(USED).await;
        if !is_live {
            // The shared reader then leaves them to their own.
            kafka.fill(&topic, [0], 300).await;
            join_all(
                sessions
                    .iter()
                    .map(|session| session.ask(resume(Vec::new()))),
            )
            .await;
        } else if value.iter().all(|&byte| byte == 0) {
            write(kafka, &topic, "none", json!({"size": value.len()})).await;
        } else {
            write(kafka, &topic, "none", json!({"value": base64(&value)})).await;
        }
        for session in &sessions {
            gets(session, &value).await;
        }
        let what = format!("{} bytes to {count}, live: {is_live}", value.len());
        assert_peak_within_twice_128_mebibytes(&server, &what);
        let is_counted = comes_true(async || {
            let used = server.metric(USED).await;
            used < before + (8 << 20) && taken() < used + UNCOUNTED_BYTES
        });
        assert!(
            is_counted.await,
            "{what}: the process has {}, and the metric went from {before} to {}",
            taken(),
            server.metric(USED).await
        );
        println!("{what}: {} MiB stay while they are open", taken() >> 20);
        drop(sessions);
        eventually("the memory is given back", async || {
            server.metric(USED).await < 1 << 20 && taken() < UNCOUNTED_BYTES
        })
        .await;
        println!("{what}: {} MiB stay after them", taken() >> 20);
    }
    kafka.delete(&topic).await;
}

fn random(size: usize) -> Vec<u8> {
    let mut value = vec![0; size];
    fastrand::fill(&mut value);
    value
}

#[tokio::test]
async fn a_record_of_900_kilobytes_reaches_400_sessions() {
    reaches_all(random(900_000), 400, |open| open).await;
}

#[tokio::test]
async fn a_record_of_3500_kilobytes_reaches_150_sessions() {
    reaches_all(random(3_500_000), 150, |open| open).await;
}

#[tokio::test]
async fn a_record_of_40_mebibytes_reaches_20_groups() {
    reaches_all(vec![0; 40 * MIB], 20, |open| {
        open.in_group(&unique("group"))
    })
    .await;
}

#[tokio::test]
async fn sessions_that_each_decode_a_large_record_take_turns() {
    let kafka = Kafka::shared().await;
    let topic = create_for_large_records(kafka).await;
    let registry = MockRegistry::start().await;
    registry.add_avro(1, json!("string"));
    // The monitor would read the large records of the other tests' groups.
    let flags = [
        "--memory-budget=32MiB",
        "--lag-interval=0",
        "--schema-registry",
        &registry.url,
    ];
    let server = Server::with(kafka, &flags).await;
    let sessions = stream::iter(0..100).map(|_| server.worker(of_topic(&topic).decoded()));
    let sessions: Vec<_> = sessions.buffer_unordered(20).collect().await;
    let before = server.process.peak_mebibytes();

    let text = "x".repeat(MIB);
    let mut avro = Vec::new();
    prost::encoding::encode_varint(2 * text.len() as u64, &mut avro);
    avro.extend(text.bytes());
    write(
        kafka,
        &topic,
        "none",
        json!({"value": base64(framed(1, &avro))}),
    )
    .await;
    let expected = Some(Value::ValueText(json!(text).to_string()));
    for session in &sessions {
        assert!(session.receives(1).await.records[0].1.value == expected);
    }
    let growth = server.process.peak_mebibytes() - before;
    println!("decoded for 100: {growth} MiB more");
    assert!(growth < 64, "{growth} MiB");
}

#[tokio::test]
async fn different_records_of_40_mebibytes_take_turns() {
    let kafka = Kafka::shared().await;
    let value = vec![0; 40 * MIB];
    let topics = join_all([(); 8].map(|()| create_for_large_records(kafka))).await;
    for (topic, codec) in topics.iter().zip(["zstd", "none", "lz4"].iter().cycle()) {
        write(kafka, topic, codec, json!({"size": value.len()})).await;
    }
    let server = with_budget(kafka, "128MiB").await;
    let open = |topic| server.worker(taking_any_size(topic).with(|open| open.start_paused = true));
    let sessions = join_all(topics.iter().map(String::as_str).map(open)).await;
    let read = async |session: Session| {
        session.ask(resume(Vec::new())).await.unwrap();
        gets(&session, &value).await;
    };
    join_all(sessions.into_iter().map(read)).await;
    assert_peak_within_twice_128_mebibytes(&server, "different records");
    join_all(topics.iter().map(|topic| kafka.delete(topic))).await;
}

#[tokio::test]
async fn a_record_of_40_mebibytes_becomes_a_dead_letter_of_20_groups() {
    let kafka = Kafka::shared().await;
    let topic = create_for_large_records(kafka).await;
    let letters = unique("letters");
    kafka.create(&letters, 1).await;
    let server = with_budget(kafka, "128MiB").await;
    let groups = [(); 20].map(|()| unique("group"));
    // The default window cannot take the record.
    let open = |group: &String| {
        of_topic(&topic)
            .in_group(group)
            .with_dead_letters(1, &letters)
    };
    let _sessions = join_all(groups.iter().map(|group| server.worker(open(group)))).await;

    let value = vec![0; 40 * MIB];
    write(kafka, &topic, "none", json!({"size": value.len()})).await;
    for group in &groups {
        eventually("it is settled", async || kafka.offsets(group).await == [1]).await;
    }
    assert_peak_within_twice_128_mebibytes(&server, "dead letters");
    let last = offset_in(&letters, 0, groups.len() as i64 - 1);
    let open = taking_any_size(&letters).with(|open| open.start_offsets = vec![last]);
    gets(&server.worker(open).await, &value).await;
    kafka.delete(&topic).await;
}

#[tokio::test]
async fn different_records_of_40_mebibytes_become_dead_letters_at_once() {
    let kafka = Kafka::shared().await;
    let topics = join_all([(); 8].map(|()| create_for_large_records(kafka))).await;
    for (topic, codec) in topics.iter().zip(["zstd", "none", "lz4"].iter().cycle()) {
        write(kafka, topic, codec, json!({"size": 40 * MIB})).await;
    }
    let letters = unique("letters");
    kafka.create(&letters, 1).await;
    let server = with_budget(kafka, "128MiB").await;
    let open = |topic: &String| {
        let open = of_topic(topic).at_earliest().in_group(topic);
        server.worker(open.with_dead_letters(1, &letters))
    };
    let _sessions = join_all(topics.iter().map(open)).await;
    for group in &topics {
        eventually("it is settled", async || kafka.offsets(group).await == [1]).await;
    }
    assert_peak_within_twice_128_mebibytes(&server, "different dead letters");
    join_all(topics.iter().map(|topic| kafka.delete(topic))).await;
}

#[tokio::test]
async fn clients_that_stop_reading_large_records_keep_no_other_session_waiting_for_good() {
    let kafka = Kafka::shared().await;
    let value = vec![0; 10 * MIB];
    let topics = join_all([(); 3].map(|()| create_for_large_records(kafka))).await;
    for topic in &topics {
        write(kafka, topic, "zstd", json!({"size": value.len()})).await;
    }
    let small = unique("small");
    kafka.create(&small, 1).await;
    // Two of the records fill the room.
    let server = with_budget(kafka, "32MiB").await;
    let stall = |topic| server.never_reading(taking_any_size(topic), []);
    let stalled = join_all([stall(&topics[0]), stall(&topics[1])]).await;
    server.delivers_to(2).await;
    assert!(server.metric(USED).await > 20 << 20);

    // A record that is in memory needs no more room.
    gets(&server.worker(taking_any_size(&topics[0])).await, &value).await;

    let both = names(&[&topics[2], &small]);
    let open = taking_any_size(&small).with(|open| open.topics = Some(both));
    let healthy = server.worker(open).await;
    assert_eq!(healthy.notice("MEMORY_BUDGET_FULL").await.topic, topics[2]);
    kafka.fill(&small, [0], 1).await;
    let history = healthy.receives(2).await;
    let sources = Vec::from_iter(history.record_ids().into_iter().map(|id| id.0));
    assert!(sources.contains(&small) && sources.contains(&topics[2]));
    server.process.prints("did not read its stream").await;
    eventually("a stalled session has ended", async || {
        server.sessions().await.len() < 3
    })
    .await;
    let peak = server.process.peak_mebibytes();
    assert!(peak < 128, "{peak} MiB");
    drop(stalled);
}
