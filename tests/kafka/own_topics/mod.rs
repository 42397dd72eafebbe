//! The retry topics and dead-letter topics that belong to a group.

mod copies;
mod creation;
mod inheritance;
mod rights;

use crate::support::*;

/// Runs `topics` or `configs` of Kafka's tools. Words are separated by spaces.
async fn tool(kafka: &Kafka, words: &str) -> String {
    let mut command = bash(r#"exec deploy/local/kafka.sh "$@""#);
    let (_, port) = kafka.address.rsplit_once(':').unwrap();
    Process::output(command.args(words.split(' ')).env("KAFKA_PORT", port))
        .await
        .unwrap()
}

async fn description(kafka: &Kafka, topic: &str) -> String {
    tool(kafka, &format!("topics --describe --topic {topic}")).await
}

/// Runs the command that a message ends with.
async fn run_suggested(kafka: &Kafka, message: &str) {
    let (_, command) = message.split_once(": kafka-").unwrap();
    tool(kafka, &command.replace(".sh --bootstrap-server BROKER", "")).await;
}

async fn holds(kafka: &Kafka, topic: &str, count: usize) {
    eventually("the records are stored", async || {
        kafka.read(topic).await.len() == count
    })
    .await;
}

/// Waits until the group has committed past every record of the topic's partitions together.
async fn passes(kafka: &Kafka, group: &str, topic: &str, count: i64) {
    eventually("the commit passes them", async || {
        let commits = kafka.commits(group).await.into_iter();
        let of_topic = commits.filter(|((name, _), _)| name == topic);
        of_topic.map(|(_, (offset, _))| offset).sum::<i64>() == count
    })
    .await;
}

fn message(notice: v1::Notice) -> String {
    notice.problem.unwrap().message
}
