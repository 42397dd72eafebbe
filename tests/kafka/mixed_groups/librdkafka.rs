//! A member on librdkafka, with that library's automatic commits, on a thread of its own.

use std::{sync::Arc, thread::JoinHandle, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, Message,
    consumer::{BaseConsumer, Consumer as _},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Group, kafkas_name, member::Position};
use crate::support::{eventually, v1::Assignor};

/// Dropping it makes it leave too.
pub struct Consumer {
    seen: Arc<Mutex<Vec<Position>>>,
    stop: DropGuard,
    thread: JoinHandle<()>,
}

impl Consumer {
    pub fn start(group: &Group, name: &str, assignor: Assignor) -> Self {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &group.kafka.address)
            .set("group.id", &group.id)
            .set("client.id", name)
            // The crate polls while it closes, and would commit a record that it throws away there.
            .set("enable.auto.offset.store", "false")
            .set("auto.offset.reset", "earliest");
        if assignor == Assignor::Broker {
            config.set("group.protocol", "consumer");
        } else {
            config
                .set("partition.assignment.strategy", kafkas_name(assignor))
                .set("heartbeat.interval.ms", "300");
        }
        let consumer: BaseConsumer = config.create().unwrap();
        consumer.subscribe(&[&group.id]).unwrap();
        let seen = Arc::new(Mutex::new(Vec::new()));
        let stop = CancellationToken::new();
        let (noted, stopped) = (seen.clone(), stop.clone());
        let thread = std::thread::spawn(move || {
            while !stopped.is_cancelled() {
                match consumer.poll(Duration::from_millis(50)) {
                    Some(Ok(record)) => {
                        noted.lock().push((record.partition(), record.offset()));
                        // It fails for a partition that has moved, whose record then comes again.
                        consumer.store_offset_from_message(&record).ok();
                    }
                    Some(Err(error)) => eprintln!("librdkafka: {error}"),
                    None => {}
                }
            }
        });
        let stop = stop.drop_guard();
        Self { seen, stop, thread }
    }

    pub fn seen(&self) -> Vec<Position> {
        self.seen.lock().clone()
    }

    pub async fn leave(self) -> Vec<Position> {
        drop(self.stop);
        eventually("librdkafka has left", async || self.thread.is_finished()).await;
        self.thread.join().unwrap();
        self.seen.lock().clone()
    }
}
