//! A topic full of records, and the ways to drain it. Each checks that every record arrived.

use std::time::{Duration, Instant};

use rdkafka::{
    ClientConfig, Message,
    consumer::{BaseConsumer, Consumer},
    message::BorrowedMessage,
    producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer},
};
use tokio::{sync::mpsc, task::block_in_place};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, transport::Channel};

use crate::support::{
    v1::{consumed_record::Value, consumer_service_client::ConsumerServiceClient},
    *,
};

pub struct Backlog<'a> {
    kafka: &'a Kafka,
    pub topic: String,
    partitions: usize,
    count: usize,
    size: usize,
}

pub fn native_producer(kafka: &Kafka) -> ThreadedProducer<DefaultProducerContext> {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &kafka.address)
        .set("enable.idempotence", "true");
    config
        .set("linger.ms", "1")
        .set("socket.nagle.disable", "true")
        .create()
        .unwrap()
}

pub fn native_consumer(kafka: &Kafka, topic: &str) -> BaseConsumer {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &kafka.address)
        .set("group.id", unique("native"));
    config
        .set("auto.offset.reset", "earliest")
        .set("socket.nagle.disable", "true");
    let consumer: BaseConsumer = config.set("fetch.queue.backoff.ms", "10").create().unwrap();
    consumer.subscribe(&[topic]).unwrap();
    consumer
}

/// A poll also returns nothing after a rebalance.
pub fn receive(consumer: &BaseConsumer) -> BorrowedMessage<'_> {
    (0..10)
        .find_map(|_| consumer.poll(WAIT_TIMEOUT))
        .unwrap()
        .unwrap()
}

/// Waits for room in the producer's queue.
pub fn send(producer: &ThreadedProducer<DefaultProducerContext>, mut record: BaseRecord<(), [u8]>) {
    while let Err((_, refused)) = producer.send(record) {
        std::thread::sleep(Duration::from_millis(1));
        record = refused;
    }
}

pub type Commands = mpsc::Sender<v1::SubscribeRequest>;

/// A bare session, which keeps no history.
pub async fn subscribe(
    server: &Server,
    open: v1::Open,
) -> (Commands, Streaming<v1::SubscribeResponse>) {
    let (commands, outbound) = mpsc::channel(64);
    // A client that asks for a large window asks for large HTTP/2 frames too, as the manual says.
    let frame_bytes = open
        .window
        .filter(|window| window.max_records > 0)
        .map(|_| 1 << 20);
    let endpoint = Channel::from_shared(format!("http://{}", server.address)).unwrap();
    commands
        .send(request(Command::Open(open), ""))
        .await
        .unwrap();
    let mut client =
        ConsumerServiceClient::new(endpoint.max_frame_size(frame_bytes).connect_lazy());
    (
        commands,
        client
            .subscribe(ReceiverStream::new(outbound))
            .await
            .unwrap()
            .into_inner(),
    )
}

pub async fn next_batch(events: &mut Streaming<v1::SubscribeResponse>) -> v1::Batch {
    loop {
        if let Some(Event::Batch(batch)) = events.message().await.unwrap().unwrap().event {
            return batch;
        }
    }
}

pub async fn ack(commands: &Commands, batch: &v1::Batch) {
    let ids = Vec::new();
    let through = batch.records.last().unwrap().id;
    commands
        .send(request(Command::Ack(v1::Ack { ids, through }), ""))
        .await
        .unwrap();
}

pub fn value(record: &v1::ConsumedRecord) -> &[u8] {
    match &record.value {
        Some(Value::ValueBytes(bytes)) => bytes,
        _ => panic!("a record lost its value"),
    }
}

/// Counts from the first record, so that joining the group is left out.
struct Tally {
    next: Vec<i64>,
    left: usize,
    began: Option<Instant>,
}

impl Tally {
    fn take(&mut self, partition: i32, offset: i64) {
        self.began.get_or_insert_with(Instant::now);
        assert_eq!(self.next[partition as usize], offset);
        self.next[partition as usize] += 1;
        self.left -= 1;
    }
}

impl<'a> Backlog<'a> {
    pub async fn new(kafka: &'a Kafka, partitions: usize, count: usize, size: usize) -> Self {
        let topic = unique("backlog");
        kafka.create(&topic, partitions as i32).await;
        let producer = native_producer(kafka);
        let value = vec![b'x'; size];
        block_in_place(|| {
            for index in 0..count {
                // In runs, as a sticky partitioner writes them.
                let partition = (index / 1000 % partitions) as i32;
                send(
                    &producer,
                    BaseRecord::to(&topic)
                        .partition(partition)
                        .payload(&value[..]),
                );
            }
            producer.flush(WAIT_TIMEOUT).unwrap();
        });
        Self {
            kafka,
            topic,
            partitions,
            count,
            size,
        }
    }

    fn tally(&self) -> Tally {
        Tally {
            next: vec![0; self.partitions],
            left: self.count,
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
        block_in_place(|| {
            while tally.left > 0 {
                let message = receive(&consumer);
                assert_eq!(message.payload_len(), self.size);
                tally.take(message.partition(), message.offset());
            }
        });
        self.rate(tally.began.unwrap())
    }

    /// In a group, with manual acks.
    pub async fn by_topicwire(&self, server: &Server, window: v1::Window) -> f64 {
        let open = of_topic(&self.topic)
            .in_group(&unique("group"))
            .windowed(|window_field| *window_field = window);
        let (commands, mut events) = subscribe(server, open).await;
        let mut tally = self.tally();
        let size = self.size;
        let drain = async move {
            while tally.left > 0 {
                let batch = next_batch(&mut events).await;
                for record in &batch.records {
                    assert_eq!(value(record).len(), size);
                    tally.take(batch.partition(), record.offset());
                }
                ack(&commands, &batch).await;
            }
            tally.began.unwrap()
        };
        self.rate(tokio::spawn(drain).await.unwrap())
    }

    /// By its own figure, which leaves out joining the group.
    pub async fn by_java(&self) -> f64 {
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
