//! What the situations are staged with: a clock, a producer and consumers.

use std::{cell::Cell, time::Duration};

use jiff::Timestamp;
use rdkafka::{
    ClientConfig,
    producer::{BaseRecord, DefaultProducerContext, ThreadedProducer},
};
use serde_json::{Value, json};
use tokio::time::{Instant, interval, sleep_until};
use tonic::transport::Channel;

use crate::support::*;

/// In seconds. Until then, every group is healthy.
pub const ONSET: u64 = 100;
/// The monitor is killed, and is away for 5 seconds.
pub const RESTART: u64 = 200;
/// The slowest rule waits five minutes.
pub const END: u64 = 480;

pub struct Stage<'a> {
    pub kafka: &'a Kafka,
    /// Runs the sessions, and is not restarted.
    pub host: Server,
    pub monitor: Channel,
    began: Instant,
    pub began_at: Timestamp,
    producer: ThreadedProducer<DefaultProducerContext>,
    /// How many losses to retention were reported, and how many there were.
    pub losses: Cell<(u32, u32)>,
}

impl<'a> Stage<'a> {
    pub async fn new(kafka: &'a Kafka, monitor: &Server) -> Self {
        Self {
            kafka,
            host: Server::with(kafka, &["--lag-interval", "0"]).await,
            monitor: monitor.channel(),
            began: Instant::now(),
            began_at: Timestamp::now(),
            producer: ClientConfig::new()
                .set("bootstrap.servers", &kafka.address)
                .create()
                .unwrap(),
            losses: Cell::default(),
        }
    }

    pub async fn at(&self, second: u64) {
        sleep_until(self.began + Duration::from_secs(second)).await;
    }

    pub async fn create(&self, topic: &str, partitions: i32) {
        let any_time = json!({"message.timestamp.after.max.ms": i64::MAX});
        self.kafka.create_with(topic, partitions, any_time).await;
    }

    /// Creates the topic, and runs `script` while each partition gets `rate` records a second, whose
    /// timestamps are off by `skew_hours`. It never ends, and keeps what `script` returns.
    pub async fn flowing<T>(
        &self,
        (topic, partitions): (&str, i32),
        (rate, skew_hours): (u32, i64),
        script: impl Future<Output = T>,
    ) {
        self.create(topic, partitions).await;
        let flow = async {
            let mut ticks = interval(Duration::from_millis(250));
            loop {
                ticks.tick().await;
                let stamp = Timestamp::now().as_millisecond() + skew_hours * 3_600_000;
                for partition in
                    (0..partitions).flat_map(|partition| vec![partition; rate as usize / 4])
                {
                    let record = BaseRecord::<str, str>::to(topic).payload("order");
                    let sent = self
                        .producer
                        .send(record.partition(partition).timestamp(stamp));
                    sent.map_err(|(error, _)| error).unwrap();
                }
            }
        };
        tokio::join!(flow, script);
    }

    /// Unless `settings` say otherwise it commits every half sample, as 5 seconds are of 10.
    pub async fn member(&self, group: &str, topic: &str, mut settings: Value) -> NativeMember<'a> {
        let interval = &mut settings["auto.commit.interval.ms"];
        *interval = json!(interval.as_u64().unwrap_or(500));
        self.kafka
            .join(group, json!({"topic": topic, "settings": settings}))
            .await
    }
}
