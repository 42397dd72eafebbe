//! One instance that many drivers share, so that a scenario's waits overlap.

use std::ops::{Deref, DerefMut};

use itertools::Itertools;

use super::driver::Driver;
use crate::support::*;

/// The options of the README's worker. [`Rig::limited`] adds its attempts and dead-letter topic.
pub const README: &str = "concurrency=8";
pub const README_ATTEMPTS: usize = 5;

pub struct Rig {
    pub kafka: &'static Kafka,
    pub server: Server,
    pub language: Language,
}

/// A driver with the library's own backoff, in a group of its own.
pub struct Worker {
    driver: Driver,
    kafka: &'static Kafka,
    pub group: String,
    topic: String,
    dead_letter_topic: Option<String>,
}

impl Rig {
    pub async fn new(language: Language) -> Self {
        let kafka = Kafka::shared().await;
        Self {
            kafka,
            server: Server::start(kafka).await,
            language,
        }
    }

    /// A new topic that has this many orders.
    pub async fn topic(&self, partitions: i32, orders: usize) -> String {
        let topic = unique("topic");
        self.kafka.create(&topic, partitions).await;
        if orders > 0 {
            self.kafka.write_orders(&topic, 0..orders).await;
        }
        topic
    }

    pub async fn driver(&self, topic: &str, arguments: &str) -> Driver {
        let arguments = format!("default_backoff {arguments}");
        Driver::start(self.language, &self.server.address, topic, &arguments).await
    }

    pub async fn worker(&self, topic: &str, arguments: &str) -> Worker {
        self.start("group", unique("group"), topic, None, arguments)
            .await
    }

    /// A worker that dead-letters a record after this many attempts.
    pub async fn limited(&self, topic: &str, attempts: usize, arguments: &str) -> Worker {
        self.start("group", unique("group"), topic, Some(attempts), arguments)
            .await
    }

    pub async fn in_queue(&self, topic: &str, attempts: usize, arguments: &str) -> Worker {
        let queue = self.kafka.create_queue(serde_json::json!({})).await;
        self.start("queue", queue, topic, Some(attempts), arguments)
            .await
    }

    async fn start(
        &self,
        kind: &str,
        group: String,
        topic: &str,
        attempts: Option<usize>,
        arguments: &str,
    ) -> Worker {
        let mut arguments = format!("{kind}={group} {arguments}");
        let mut dead_letter_topic = None;
        if let Some(attempts) = attempts {
            let dead = dead_letter_topic.insert(self.topic(1, 0).await);
            arguments += &format!(" max_attempts={attempts} dead_letter_topic={dead}");
        }
        Worker {
            driver: self.driver(topic, &arguments).await,
            kafka: self.kafka,
            group,
            topic: topic.into(),
            dead_letter_topic,
        }
    }
}

impl Worker {
    /// Waits until the group has committed this many records, and stops the worker.
    pub async fn settles(&mut self, count: usize) {
        commits(self.kafka, &self.group, &self.topic, count).await;
        self.stop().await;
        // The library reconnects by itself, which would hide a session that a failure has ended.
        assert_eq!(self.logged("the session has ended"), 0);
    }

    pub async fn committed(&self) -> usize {
        committed(self.kafka, &self.group, &self.topic).await
    }

    pub async fn dead_letters(&self) -> Vec<serde_json::Value> {
        let topic = self.dead_letter_topic.as_ref().unwrap();
        self.kafka.read(topic).await
    }

    /// The order and the attempts of each dead letter, sorted.
    pub async fn dead_orders(&self) -> Vec<(usize, usize)> {
        let letters = self.dead_letters().await.into_iter();
        let letters = letters.map(|it| (header(&it, "order"), origin(&it, "attempts")));
        let numbers = letters.map(|it| (it.0.parse().unwrap(), it.1.parse().unwrap()));
        numbers.sorted().collect()
    }
}

impl Deref for Worker {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.driver
    }
}

impl DerefMut for Worker {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.driver
    }
}

/// A group with a retry topic has offsets there too, which do not count.
pub async fn committed(kafka: &Kafka, group: &str, topic: &str) -> usize {
    let commits = kafka.commits(group).await.into_iter();
    let of_topic = commits.filter(|((name, _), _)| name == topic);
    of_topic.map(|(_, (offset, _))| offset as usize).sum()
}

pub async fn commits(kafka: &Kafka, group: &str, topic: &str, count: usize) {
    eventually(&format!("{group} has committed {count}"), async || {
        // Many workers are asked about at once, and the witness shares their processors.
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        committed(kafka, group, topic).await == count
    })
    .await;
}
