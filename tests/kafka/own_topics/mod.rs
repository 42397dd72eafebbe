//! The retry topics and dead-letter topics that belong to a group.

mod copies;
mod creation;
mod inheritance;
mod rights;

use crate::support::*;

/// What Kafka's own tool says of the topic.
async fn description(kafka: &Kafka, topic: &str) -> String {
    let mut command = bash(r#"exec deploy/local/kafka.sh topics --describe --topic "$1""#);
    let (_, port) = kafka.address.rsplit_once(':').unwrap();
    Process::output(command.arg(topic).env("KAFKA_PORT", port))
        .await
        .unwrap()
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
