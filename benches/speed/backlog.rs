//! A topic full of records, and the ways to drain it. Each checks that every record arrived.

use std::time::{Duration, Instant};

use rdkafka::{
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, Producer},
};
use serde_json::json;
use tokio::{task::block_in_place, time::timeout};

use crate::{
    client::{ack, next_batch, subscribe, value},
    native::{native_consumer, native_producer, receive_in_batches, send},
    support::*,
    worker::Job,
};

#[derive(Clone, Copy, Debug)]
pub enum Content {
    /// A value of this size, and nothing else.
    Plain(usize),
    /// The same, with a key.
    Keyed(usize),
    /// JSON of about 500 bytes, with a key and two headers, in this codec.
    Realistic(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Acks {
    EachBatch,
    EachRecord,
    /// After each batch, records chosen at random, until half a window is left. While no batch
    /// comes, a tenth of those each millisecond.
    AtRandom,
}

pub struct Backlog<'a> {
    kafka: &'a Kafka,
    pub topic: String,
    partitions: usize,
    pub count: usize,
    /// Of all values.
    pub bytes: usize,
}

/// Counts from the first record, so that joining the group is left out.
struct Tally {
    next: Vec<i64>,
    left: usize,
    bytes_left: usize,
    began: Option<Instant>,
}

impl Tally {
    fn take(&mut self, partition: i32, offset: i64, size: usize) {
        self.began.get_or_insert_with(Instant::now);
        assert_eq!(self.next[partition as usize], offset);
        self.next[partition as usize] += 1;
        self.left -= 1;
        self.bytes_left -= size;
    }

    fn began(&self) -> Instant {
        assert_eq!(self.bytes_left, 0);
        self.began.unwrap()
    }
}

fn order_json(number: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
    let item = |_| json!({"sku": format!("sku-{}", rng.u32(..5000)), "quantity": rng.u8(1..5), "price_cents": rng.u32(..20_000)});
    let items = Vec::from_iter((0..4).map(item));
    let order = json!({
        "order_id": format!("{:032x}", rng.u128(..)), "number": number, "status": "confirmed", "currency": "EUR",
        "created_at": format!("2026-03-14T09:{:02}:{:02}Z", rng.u8(..60), rng.u8(..60)), "items": items,
        "shipping": {"method": "standard", "street": format!("{} Station Road", rng.u8(..)), "postcode": rng.u32(..99_999), "country": "DE"},
        "payment": {"method": "card", "captured": rng.bool()},
    });
    order.to_string().into()
}

impl<'a> Backlog<'a> {
    pub async fn new(kafka: &'a Kafka, partitions: usize, count: usize, content: Content) -> Self {
        let topic = unique("backlog");
        kafka.create(&topic, partitions as i32).await;
        let rng = &mut fastrand::Rng::with_seed(1);
        let (codec, values) = match content {
            Content::Plain(size) | Content::Keyed(size) => ("none", vec![vec![b'x'; size]]),
            // More than a batch holds, so that no codec finds a whole record twice.
            Content::Realistic(codec) => (
                codec,
                (0..20_000).map(|number| order_json(number, rng)).collect(),
            ),
        };
        let producer = native_producer(kafka, &[("compression.type", codec)]);
        let mut bytes = 0;
        block_in_place(|| {
            for (index, value) in values.iter().cycle().take(count).enumerate() {
                bytes += value.len();
                // In runs, as a sticky partitioner writes them.
                let partition = (index / 1000 % partitions) as i32;
                let record = BaseRecord::to(&topic)
                    .partition(partition)
                    .payload(&value[..]);
                if let Content::Plain(_) = content {
                    send::<str>(&producer, record);
                    continue;
                }
                let key = format!("customer-{}", rng.u32(..100_000));
                if let Content::Keyed(_) = content {
                    send(&producer, record.key(&key[..]));
                    continue;
                }
                let trace = format!("00-{:032x}-{:016x}-01", rng.u128(..), rng.u64(..));
                let headers = [
                    ("content-type", "application/json"),
                    ("traceparent", &trace),
                ];
                let headers =
                    headers
                        .into_iter()
                        .fold(OwnedHeaders::new(), |headers, (key, value)| {
                            headers.insert(Header {
                                key,
                                value: Some(value),
                            })
                        });
                send(&producer, record.key(&key[..]).headers(headers));
            }
            producer.flush(WAIT_TIMEOUT).unwrap();
        });
        Self {
            kafka,
            topic,
            partitions,
            count,
            bytes,
        }
    }

    pub fn job<'b>(&'b self, mode: &'b str, address: &'b str) -> Job<'b> {
        Job {
            mode,
            address,
            topic: &self.topic,
            count: self.count,
        }
    }

    fn tally(&self) -> Tally {
        Tally {
            next: vec![0; self.partitions],
            left: self.count,
            bytes_left: self.bytes,
            began: None,
        }
    }

    /// Millions of records a second.
    fn rate(&self, began: Instant) -> f64 {
        self.count as f64 / began.elapsed().as_secs_f64() / 1e6
    }

    pub fn by_rdkafka(&self) -> f64 {
        let consumer = native_consumer(self.kafka, &self.topic);
        let mut tally = self.tally();
        let take = |partition, offset, size| tally.take(partition, offset, size);
        block_in_place(|| receive_in_batches(&consumer, self.count, take));
        self.rate(tally.began())
    }

    /// In a group, with manual acks.
    pub async fn by_topicwire(&self, server: &Server, window: v1::Window, acks: Acks) -> f64 {
        let open = of_topic(&self.topic)
            .in_group(&unique("group"))
            .with(|open| open.window = Some(window));
        let (commands, mut events) = subscribe(server, open).await;
        let mut tally = self.tally();
        let mut unacked = Vec::new();
        let mut random = fastrand::Rng::with_seed(1);
        let kept = if window.max_records == 0 {
            250
        } else {
            window.max_records as usize / 2
        };
        let drain = async move {
            while tally.left > 0 {
                let next = next_batch(&mut events);
                let batch = match acks {
                    Acks::AtRandom => timeout(Duration::from_millis(1), next)
                        .await
                        .unwrap_or_default(),
                    _ => next.await,
                };
                for record in &batch.records {
                    tally.take(batch.partition(), record.offset(), value(record).len());
                    if acks == Acks::EachRecord {
                        let ack = Command::Ack(v1::Ack {
                            ids: vec![record.id],
                            through: 0,
                            produce: Vec::new(),
                        });
                        commands.send(request(ack, "")).await.unwrap();
                    }
                }
                if acks == Acks::AtRandom {
                    unacked.extend(batch.records.iter().map(|record| record.id));
                    let count = match batch.records.is_empty() {
                        true => unacked.len().div_ceil(10),
                        false => unacked.len().saturating_sub(kept),
                    };
                    let pick = |_| unacked.swap_remove(random.usize(..unacked.len()));
                    let ids = (0..count).map(pick).collect();
                    let ack = Command::Ack(v1::Ack {
                        ids,
                        through: 0,
                        produce: Vec::new(),
                    });
                    commands.send(request(ack, "")).await.unwrap();
                }
                if acks == Acks::EachBatch {
                    ack(&commands, &batch).await;
                }
            }
            tally.began()
        };
        self.rate(tokio::spawn(drain).await.unwrap())
    }

    /// In a JVM that stays up, so that only the first round pays for compiling.
    pub async fn by_java(&self) -> f64 {
        let settings = json!({
            "group.id": unique("java"), "auto.offset.reset": "earliest", "check.crcs": true,
            "max.poll.records": 10_000, "receive.buffer.bytes": 2 << 20,
        });
        let request =
            json!({"op": "drain", "topic": self.topic, "count": self.count, "settings": settings});
        let (seconds, bytes): (f64, usize) =
            serde_json::from_value(self.kafka.ask(request).await).unwrap();
        assert_eq!(bytes, self.bytes);
        self.count as f64 / seconds / 1e6
    }

    /// Kafka's `ConsumerPerformance`, in a new JVM. Its figure leaves out joining the group.
    pub async fn by_kafkas_tool(&self) -> f64 {
        let script = r#"
            exec java -Dorg.slf4j.simpleLogger.defaultLogLevel=off -cp "$(deploy/local/kafka.sh libs)/*" \
                org.apache.kafka.tools.ConsumerPerformance --bootstrap-server "$1" --topic "$2" --num-records "$3"
        "#;
        let words = [&self.kafka.address, &self.topic, &self.count.to_string()];
        let (_, tool) = Process::run(bash(script).args(words), b"").await;
        let row = tool.stdout().pop().unwrap();
        let cells = Vec::from_iter(row.split(", "));
        assert_eq!(cells[4].parse(), Ok(self.count));
        cells[9].parse::<f64>().unwrap() / 1e6
    }

    /// From the start of the process to its end.
    pub async fn by_cli(&self, server: &Server) -> f64 {
        let topic = &self.topic;
        let group = unique("group");
        let began = Instant::now();
        let words = format!(
            "consume --topic {topic} --group {group} --format none --limit {}",
            self.count
        );
        assert!(Process::run(&mut server.cli(&words), b"").await.0);
        let rate = self.rate(began);
        assert_eq!(
            self.kafka.offsets(&group).await.iter().sum::<i64>(),
            self.count as i64
        );
        rate
    }

    pub async fn delete(self) {
        self.kafka.delete(&self.topic).await;
    }
}
