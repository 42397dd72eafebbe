//! Produce: its rate in batches, and how soon a record is at a consumer.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use rdkafka::{
    Message,
    producer::{BaseRecord, Producer},
};
use serde_json::json;
use tokio::task::block_in_place;

use crate::{
    client::{ack, next_batch, subscribe, value},
    figures::{figure, heading, verdict},
    native::{native_consumer, native_producer, receive, send},
    support::{v1::producer_service_client::ProducerServiceClient, *},
};

/// Tails and short runs are noisy.
const ROUNDS: usize = 11;
const RECORDS: usize = 2_000_000;
const VALUE: &[u8] = &[b'x'; 100];
const BATCH: usize = 1000;
const CALLS_AT_ONCE: usize = 16;
const PACED_RECORDS: usize = 4000;
/// Left out, while the consumer finds its place.
const WARM_UP: usize = 1000;

pub async fn in_batches(kafka: &Kafka) {
    heading("Producing 100 B to 6 partitions, in millions a second");
    let server = Server::start(kafka).await;
    let mut native = Vec::new();
    let mut ours = Vec::new();
    for _ in 0..ROUNDS {
        let topic = unique("produced");
        let producer = native_producer(kafka, &[]);
        kafka.create(&topic, 6).await;
        producer
            .client()
            .fetch_metadata(Some(&topic), WAIT_TIMEOUT)
            .unwrap();
        let began = Instant::now();
        block_in_place(|| {
            (0..RECORDS).for_each(|_| send::<()>(&producer, BaseRecord::to(&topic).payload(VALUE)));
            while producer.in_flight_count() > 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        native.push(rate(RECORDS, began));

        ours.push(by_calls(&server, &topic, RECORDS).await);
        let end = |partition| {
            producer
                .client()
                .fetch_watermarks(&topic, partition, WAIT_TIMEOUT)
                .unwrap()
                .1
        };
        assert_eq!((0..6).map(end).sum::<i64>(), 2 * RECORDS as i64);
        kafka.delete(&topic).await;
    }
    let native = figure("baseline: rdkafka, idempotent with acks=all", native);
    let ours = figure(
        &format!("{CALLS_AT_ONCE} calls at once, of {BATCH} records"),
        ours,
    );
    verdict("of rdkafka's rate (0.75)", ours / native, |ratio| {
        ratio >= 0.75
    });
}

/// On a broker of its own, which it leaves full.
pub async fn among_many() {
    const TOPICS: usize = 2000;
    heading("Producing to one topic after many, in millions a second");
    let kafka = &Kafka::start(&[]).await;
    let prefix = unique("other");
    let many = json!({"op": "create-many", "prefix": prefix, "count": TOPICS});
    kafka.ask(many).await;
    let fresh = Server::start(kafka).await;
    let used = Server::start(kafka).await;
    let write = async |index| {
        let topic = format!("{prefix}{index}");
        let records = vec![record()];
        used.produce(&topic, records).await.unwrap();
    };
    stream::iter(0..TOPICS)
        .for_each_concurrent(200, write)
        .await;
    let topic = unique("produced");
    kafka.create(&topic, 6).await;
    let mut alone = Vec::new();
    let mut among = Vec::new();
    for _ in 0..ROUNDS {
        alone.push(by_calls(&fresh, &topic, RECORDS / 4).await);
        among.push(by_calls(&used, &topic, RECORDS / 4).await);
    }
    figure("baseline: an instance that writes to no other", alone);
    figure(&format!("one that has written to {TOPICS}"), among);
}

fn record() -> v1::NewRecord {
    v1::NewRecord {
        value: Some(v1::new_record::Value::ValueBytes(Bytes::from_static(VALUE))),
        ..Default::default()
    }
}

/// Millions of records a second.
fn rate(count: usize, began: Instant) -> f64 {
    count as f64 / began.elapsed().as_secs_f64() / 1e6
}

async fn by_calls(server: &Server, topic: &str, count: usize) -> f64 {
    copies_by_calls(server, topic, count, record(), None).await
}

pub async fn copies_by_calls(
    server: &Server,
    topic: &str,
    count: usize,
    record: v1::NewRecord,
    encode: Option<v1::Encode>,
) -> f64 {
    let request = v1::ProduceRequest {
        topic: topic.to_owned(),
        records: vec![record; BATCH],
        encode,
    };
    let client = ProducerServiceClient::new(server.channel());
    let began = Instant::now();
    let call = async |_| {
        let response = client.clone().produce(request.clone()).await.unwrap();
        let results = response.into_inner().results;
        assert!(results.len() == BATCH && results.iter().all(|result| result.problem.is_none()));
    };
    let calls = stream::iter(0..count / BATCH);
    calls.for_each_concurrent(CALLS_AT_ONCE, call).await;
    rate(count, began)
}

/// A native producer writes 1,000 records a second, each with the time at which it was sent.
pub async fn to_receive(kafka: &Kafka) {
    heading("Produce to receive at 1,000 a second, in ms");
    let server = Server::start(kafka).await;
    let mut rounds = [(); 3].map(|()| (Vec::new(), Vec::new()));
    for _ in 0..ROUNDS {
        for (way, (medians, tails)) in rounds.iter_mut().enumerate() {
            let mut delays = paced(kafka, &server, way).await.split_off(WARM_UP);
            delays.sort_by(f64::total_cmp);
            medians.push(delays[delays.len() / 2]);
            tails.push(delays[delays.len() * 99 / 100]);
        }
    }
    let names = [
        "baseline: rdkafka",
        "a session in a group",
        "a groupless session",
    ];
    let figures = names.iter().zip(rounds).map(|(name, (medians, tails))| {
        (
            figure(&format!("{name}, median"), medians),
            figure("  p99", tails),
        )
    });
    let figures = Vec::from_iter(figures);
    for (name, ours) in names.iter().zip(&figures).skip(1) {
        verdict(
            &format!("{name}, more at the median (0.5)"),
            ours.0 - figures[0].0,
            |millis| millis <= 0.5,
        );
        verdict(
            &format!("{name}, more at p99 (2)"),
            ours.1 - figures[0].1,
            |millis| millis <= 2.0,
        );
    }
}

/// On a broker of its own, which it leaves full.
pub async fn beside_idle_partitions() {
    const IDLE: i32 = 2000;
    heading("Produce to receive beside a session with 2,000 idle partitions, median in ms");
    let kafka = &Kafka::start(&[]).await;
    let topic = unique("idle");
    kafka.create(&topic, IDLE).await;
    let (alone, beside) = (Server::start(kafka).await, Server::start(kafka).await);
    let earlier = crate::earlier_build(kafka, &[]).await;
    let cases = [
        (
            "baseline: an instance with no such session",
            Some(&alone),
            false,
        ),
        ("an instance with one", Some(&beside), true),
        ("the earlier build, with one", earlier.as_ref(), true),
    ];
    for (name, server, has_idle) in cases {
        let Some(server) = server else { continue };
        let idle = match has_idle {
            true => Some(server.worker(of_topic(&topic)).await),
            false => None,
        };
        let mut medians = Vec::new();
        for _ in 0..7 {
            let mut delays = paced(kafka, server, 2).await.split_off(WARM_UP);
            delays.sort_by(f64::total_cmp);
            medians.push(delays[delays.len() / 2]);
        }
        figure(name, medians);
        if let Some(idle) = idle {
            idle.close().await;
        }
    }
}

async fn paced(kafka: &Kafka, server: &Server, way: usize) -> Vec<f64> {
    let topic = unique("paced");
    let began = Instant::now();
    kafka.create(&topic, 1).await;
    let mut config = rdkafka::ClientConfig::new();
    config
        .set("bootstrap.servers", &kafka.address)
        .set("linger.ms", "0");
    let producer = config.set("socket.nagle.disable", "true").create().unwrap();
    let name = topic.clone();
    let writer = std::thread::spawn(move || {
        let start = Instant::now();
        for index in 0..PACED_RECORDS as u64 {
            std::thread::sleep(Duration::from_millis(index).saturating_sub(start.elapsed()));
            let sent = began.elapsed().as_secs_f64().to_be_bytes();
            send::<()>(&producer, BaseRecord::to(&name).payload(&sent[..]));
        }
        producer.flush(WAIT_TIMEOUT).unwrap();
    });
    let delay = move |sent: &[u8]| {
        (began.elapsed().as_secs_f64() - f64::from_be_bytes(sent.try_into().unwrap())) * 1000.0
    };
    let delays = if way == 0 {
        let consumer = native_consumer(kafka, &topic);
        let next = |_| delay(receive(&consumer).payload().unwrap());
        block_in_place(|| (0..PACED_RECORDS).map(next).collect())
    } else {
        let open = of_topic(&topic).at_earliest();
        let open = if way == 1 {
            open.in_group(&unique("group"))
        } else {
            open
        };
        let (commands, mut events) = subscribe(server, open).await;
        let receive = async move {
            let mut delays = Vec::new();
            while delays.len() < PACED_RECORDS {
                let batch = next_batch(&mut events).await;
                delays.extend(batch.records.iter().map(|record| delay(value(record))));
                if way == 1 {
                    ack(&commands, &batch).await;
                }
            }
            delays
        };
        tokio::spawn(receive).await.unwrap()
    };
    writer.join().unwrap();
    delays
}
