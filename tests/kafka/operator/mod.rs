//! What on-call does to a running group, through another instance than the one that runs it.

mod access;
mod dead_letters;
mod fleet;
mod pauses;
mod reasons;
pub mod runbook;
mod skips;
mod tables;
mod undo;

use crate::support::*;

struct Stage {
    kafka: &'static Kafka,
    /// Runs the sessions.
    owner: Server,
    /// Takes the operator's commands.
    other: Server,
    topic: String,
    group: String,
}

impl Stage {
    async fn new(partitions: i32) -> Self {
        let kafka = Kafka::shared().await;
        let (topic, group) = (unique("topic"), unique("group"));
        kafka.create(&topic, partitions).await;
        let flags = [
            "--bootstrap-server",
            &kafka.address,
            "--lag-interval",
            "200ms",
            "--lag-groups",
            &group,
        ];
        let [owner, other] = Server::fleet([&flags; 2]).await;
        Self {
            kafka,
            owner,
            other,
            topic,
            group,
        }
    }

    fn open(&self) -> v1::Open {
        of_topic(&self.topic).in_group(&self.group).at_earliest()
    }

    async fn new_topic(&self, stem: &str) -> String {
        let topic = unique(stem);
        self.kafka.create(&topic, 1).await;
        topic
    }

    /// GROUP and TOPIC stand for its own.
    async fn run(&self, words: &str) -> Result<String, String> {
        self.other
            .run(
                &words
                    .replace("GROUP", &self.group)
                    .replace("TOPIC", &self.topic),
            )
            .await
    }

    async fn skip(&self, offset: i64, flags: &str) -> Result<String, String> {
        self.run(&format!(
            "groups skip GROUP --topic TOPIC --partition 0 --offset {offset}{flags}"
        ))
        .await
    }

    async fn commits(&self, offsets: &[i64]) {
        eventually("the commits are there", async || {
            self.kafka.offsets(&self.group).await == offsets
        })
        .await;
    }
}

#[track_caller]
fn says(printed: String, parts: &[&str]) {
    for part in parts {
        assert!(printed.contains(part), "{part:?} is not in:\n{printed}");
    }
}
