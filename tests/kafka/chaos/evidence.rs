//! What Kafka holds after a run, and what a watch of the topics is told during it.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, from_value, json};
use tonic::{Status, transport::Channel};

use super::journal::{Content, Letter, Log, SharedJournal, Stored, Topics, now};
use crate::support::{
    Kafka, matching, origin, unbase64,
    v1::{self, topic_service_client::TopicServiceClient, watch_topics_response::Event},
};

/// From the offsets log, as Kafka's own formatter reads it.
pub async fn stored_commits(kafka: &Kafka, group: &str) -> Vec<Stored> {
    let rows: Vec<Value> = from_value(kafka.ask(json!({"op": "log"})).await).unwrap();
    let commit = |row: &Value| {
        let (key, value) = (&row[2]["key"]["data"], &row[2]["value"]["data"]);
        let mut words = value["metadata"].as_str()?.split(' ');
        (key["group"] == group).then(|| Stored {
            topic_id: words
                .find_map(|it| it.strip_prefix("topic="))
                .unwrap()
                .into(),
            partition: key["partition"].as_i64().unwrap() as i32,
            offset: value["offset"].as_i64().unwrap(),
            at: value["commitTimestamp"].as_i64().unwrap(),
        })
    };
    rows.iter().filter_map(commit).collect()
}

/// The first letter of each record.
pub async fn letters(kafka: &Kafka, topic: &str) -> BTreeMap<(Log, i64), Letter> {
    let letter = |it: &Value| {
        let headers = it["headers"].as_array().unwrap().iter();
        let headers = headers.map(|it| (it[0].as_str().unwrap().to_owned(), unbase64(&it[1])));
        let content = Content {
            key: unbase64(&it["key"]),
            value: unbase64(&it["value"]),
            headers: headers
                .filter(|(key, _)| !key.starts_with("topicwire.dlq."))
                .collect(),
            timestamp: origin(it, "timestamp_ms").parse().unwrap(),
        };
        let log = Log {
            topic: origin(it, "topic").into(),
            topic_id: origin(it, "topic_id").into(),
            partition: origin(it, "partition").parse().unwrap(),
        };
        let (digest, at) = (content.digest(), it["timestamp"].as_i64().unwrap());
        (
            (log, origin(it, "offset").parse().unwrap()),
            Letter { digest, at },
        )
    };
    kafka.read(topic).await.iter().rev().map(letter).collect()
}

pub async fn watch_topics(
    index: usize,
    mut client: TopicServiceClient<Channel>,
    prefix: String,
    journal: SharedJournal,
) {
    let topics = Some(matching(&format!("{prefix}.*")));
    loop {
        let watch = async {
            let request = v1::WatchTopicsRequest {
                topics: topics.clone(),
            };
            let mut stream = client.watch_topics(request).await?.into_inner();
            journal.lock().watches.insert(index, Topics::new());
            while let Some(response) = stream.message().await? {
                let journal = &mut *journal.lock();
                let believed = journal.watches.get_mut(&index).unwrap();
                match response.event.unwrap() {
                    Event::Existing(it) | Event::Created(it) | Event::Changed(it) => {
                        believed.insert(it.id, it.partition_count);
                    }
                    Event::Deleted(it) => {
                        believed.remove(&it.id);
                        journal.reported_deleted.insert((it.id, now()));
                    }
                    _ => {}
                }
            }
            Ok::<(), Status>(())
        };
        watch.await.ok();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
