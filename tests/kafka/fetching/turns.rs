//! No partition waits behind another's backlog, and nothing is fetched for nothing.

use std::time::Duration;

use serde_json::json;

use crate::support::*;

const BACKLOG: usize = 300_000;

/// Acks one record at a time, until the session has had `wanted` records of `topic`. Returns how many
/// others it has had by then.
async fn work_slowly(session: &Session, topic: &str, wanted: usize) -> usize {
    for id in 1.. {
        let history = session.receives(id).await;
        let found = history.records.iter().filter(|(it, _)| it.0 == topic);
        if found.count() >= wanted {
            return history.records.len() - wanted;
        }
        assert!(id < 2000, "{topic} has had no turn");
        // This is the handler's work.
        tokio::time::sleep(Duration::from_millis(10)).await;
        session.ack([id as u64]).await;
    }
    unreachable!()
}

#[tokio::test]
async fn a_short_backlog_and_a_resumed_partition_do_not_wait_behind_long_backlogs() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let [long, short] = [unique("long"), unique("short")];
    kafka.create(&long, 6).await;
    kafka.create(&short, 1).await;
    (kafka.write_padded(&long, (6, BACKLOG), "none", json!({}))).await;
    kafka.write_orders(&short, 0..400).await;
    let open = || {
        of_topic(&long)
            .with(|open| open.topics = Some(names(&[&long, &short])))
            .at_earliest()
            .in_group(&unique("group"))
            .windowed(|window| window.max_records = 1)
    };

    let session = server.open(open()).await;
    println!("at the start: {}", work_slowly(&session, &short, 20).await);

    let session = (server.open(open().with(|open| open.start_paused = true))).await;
    session.owns(7).await;
    let resumed = resume(listed(&long, &[0, 1, 2, 3, 4, 5]));
    session.ask(resumed).await.unwrap();
    session.receives(1).await;
    session.ask(resume(listed(&short, &[0]))).await.unwrap();
    println!("resumed: {}", work_slowly(&session, &short, 20).await);
}

#[tokio::test]
async fn a_quiet_topic_passes_the_surplus_of_a_client_that_has_slowed_down() {
    const FAST_IDS: u64 = 20_000;
    let (kafka, server, long) = stage(2).await;
    let quiet = unique("quiet");
    kafka.create(&quiet, 1).await;
    (kafka.write_padded(&long, (2, 100_000), "none", json!({}))).await;
    let open = of_topic(&long)
        .with(|open| open.topics = Some(names(&[&long, &quiet])))
        .at_earliest()
        .in_group(&unique("group"))
        .windowed(|window| window.auto = true);
    let session = Session::answering(server.channel(), open, |record| match record.id {
        ..=FAST_IDS => Answer::Ack,
        _ => Answer::Withhold,
    });
    session.receives(FAST_IDS as usize + 1).await;
    kafka.write_orders(&quiet, 0..1).await;
    for id in FAST_IDS + 1.. {
        // This is the handler's work.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let records = session.receives(id as usize).await.records;
        if records.iter().any(|(it, _)| it.0 == quiet) {
            return println!("it passed {} records", records.len() as u64 - id);
        }
        assert!(id < FAST_IDS + 150, "{quiet} has had no turn");
        session.ack([id]).await;
    }
}

#[tokio::test]
async fn a_partition_that_waits_for_acks_is_not_fetched_again() {
    const COUNT: usize = 20_000;
    let (kafka, server, topic) = stage(2).await;
    let value = base64("x".repeat(400));
    let record = |number| json!({"key": base64(format!("{}", number % 50)), "value": value});
    (kafka.write(&topic, (0..COUNT).map(record), json!({}))).await;
    let open = || of_topic(&topic).at_earliest().in_group(&unique("group"));
    server.worker(open().to_the_end()).await.finish().await;
    let once = kafka.bytes_out(&topic).await;
    for open in [
        open().windowed(|window| window.max_ahead = 1000),
        (open().with(|open| open.one_per_key = true)).windowed(|it| it.max_bytes = 2 << 20),
    ] {
        let before = kafka.bytes_out(&topic).await;
        let (slow, mut late) = tokio::sync::mpsc::channel(COUNT);
        let session = Session::answering(server.channel(), open, move |record| {
            if record.id % 100 > 0 {
                return Answer::Ack;
            }
            slow.try_send(record.id).unwrap();
            Answer::Withhold
        });
        for _ in 0..COUNT / 100 {
            let id = tokio::time::timeout(WAIT_TIMEOUT, late.recv()).await;
            // This is a slow handler's work.
            tokio::time::sleep(Duration::from_millis(10)).await;
            session.ack(id.unwrap()).await;
        }
        let ratio = (kafka.bytes_out(&topic).await - before) as f64 / once as f64;
        println!("{ratio:.2} bytes fetched for each one delivered");
        assert!((0.9..1.5).contains(&ratio), "{ratio}");
    }
}

#[tokio::test]
async fn the_broker_does_not_look_at_idle_partitions_for_each_record_of_a_busy_one() {
    const IDLE: u64 = 110;
    const ROUND: u64 = 50;
    let kafka = Kafka::shared().await;
    // With a long wait, only records make the reader ask again.
    let settings = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&settings, "fetch.wait.max.ms=3000").unwrap();
    let flags = ["--kafka-config", settings.path().to_str().unwrap()];
    let server = Server::with(kafka, &flags).await;
    let [idle, busy] = [unique("idle"), unique("busy")];
    kafka.create(&idle, IDLE as i32).await;
    kafka.create(&busy, 1).await;
    let listener = server.worker(of_topic(&idle)).await.ready().await;
    let session = server.worker(of_topic(&busy)).await.ready().await;
    let beans = "kafka.server:type=BrokerTopicMetrics,name=TotalFetchRequestsPerSec";
    let beans = format!("{beans},topic={idle}");
    let looks = async || kafka.meter(&beans, "Count").await / IDLE;
    let send = async |topic, session: &Session| {
        let (count, record) = (session.history().records.len(), Default::default());
        server.produce(topic, vec![record]).await.unwrap();
        session.receives(count + 1).await;
    };
    eventually("the idle partitions are left alone", async || {
        let before = looks().await;
        assert!(before > 0);
        for _ in 0..ROUND {
            send(&busy, &session).await;
        }
        looks().await - before < ROUND / 2
    })
    .await;
    send(&idle, &listener).await;
    let offsets = session.history().offsets();
    assert_eq!(offsets, Vec::from_iter(0..offsets.len() as i64));
}
