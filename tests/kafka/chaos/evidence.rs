//! What Kafka holds after a run, and what a watch of the topics is told during it.

use std::{collections::BTreeMap, time::Duration};

use regex::{Captures, Regex};
use serde_json::{Value, from_value, json};
use tonic::{Status, transport::Channel};

use super::journal::{
    Content, DeadLetter, Journal, Kind, Log, Notice, Retry, SharedJournal, Stored, Topics, Written,
    now,
};
use crate::support::{
    Kafka, header, matching, origin, unbase64,
    v1::{self, topic_service_client::TopicServiceClient, watch_topics_response::Event},
};

/// From the offsets log, as Kafka's own formatter reads it.
pub async fn stored_commits(kafka: &Kafka, group: &str) -> Vec<Stored> {
    let rows: Vec<Value> = from_value(kafka.ask(json!({"op": "log"})).await).unwrap();
    let commit = |row: &Value| {
        let key = &row[2]["key"]["data"];
        let value = &row[2]["value"]["data"];
        let mut words = value["metadata"].as_str()?.split(' ');
        (key["group"] == group).then(|| Stored {
            topic_id: words
                .find_map(|word| word.strip_prefix("topic="))
                .unwrap()
                .into(),
            partition: key["partition"].as_i64().unwrap() as i32,
            offset: value["offset"].as_i64().unwrap(),
            at: value["commitTimestamp"].as_i64().unwrap(),
        })
    };
    rows.iter().filter_map(commit).collect()
}

pub async fn dead_letters(kafka: &Kafka, topic: &str) -> BTreeMap<(Log, i64), DeadLetter> {
    let dead_letter = |value: &Value| {
        let headers = value["headers"].as_array().unwrap().iter();
        let headers =
            headers.map(|header| (header[0].as_str().unwrap().to_owned(), unbase64(&header[1])));
        let content = Content {
            key: unbase64(&value["key"]),
            value: unbase64(&value["value"]),
            headers: headers
                .filter(|(key, _)| !key.starts_with("topicwire.dlq."))
                .collect(),
            timestamp: origin(value, "timestamp_ms").parse().unwrap(),
        };
        let log = Log {
            topic: origin(value, "topic").into(),
            topic_id: origin(value, "topic_id").into(),
            partition: origin(value, "partition").parse().unwrap(),
        };
        let place = (log, origin(value, "offset").parse().unwrap());
        (
            place,
            content.digest(),
            value["timestamp"].as_i64().unwrap(),
        )
    };
    let mut dead_letters = BTreeMap::new();
    for (place, digest, at) in kafka.read(topic).await.iter().map(dead_letter) {
        let times = Vec::new();
        let dead_letter = dead_letters
            .entry(place)
            .or_insert(DeadLetter { digest, times });
        assert_eq!(
            dead_letter.digest, digest,
            "two dead letters of one record differ"
        );
        dead_letter.times.push(at);
    }
    dead_letters
}

/// Each record of the retry topic is owed to the group like any other.
pub fn add_retries(journal: &mut Journal, topic: &Log, records: &[Value]) {
    for record in records {
        let text = |name: &str| header(record, &format!("topicwire.retry.{name}"));
        let first = Log {
            topic: text("topic").into(),
            topic_id: text("topic_id").into(),
            partition: text("partition").parse().unwrap(),
        };
        let first_offset = text("offset").parse().unwrap();
        let retry = Retry {
            log: Log {
                partition: record["partition"].as_i64().unwrap() as i32,
                ..topic.clone()
            },
            offset: record["offset"].as_i64().unwrap(),
            attempts: text("attempts").parse().unwrap(),
            at: record["timestamp"].as_i64().unwrap(),
            due: text("due_ms").parse().unwrap(),
        };
        let written = Written {
            kind: Kind::Flaky,
            at: retry.at,
            ..journal.record(&first, first_offset).unwrap().clone()
        };
        (journal.written.entry(retry.log.clone()).or_default()).insert(retry.offset, written);
        (journal.retries.entry((first, first_offset)).or_default()).push(retry);
    }
}

/// The notices that an instance logged for workers' sessions, each with its session's id.
pub fn logged_notices(log: &str, group: &str) -> Vec<(String, Notice)> {
    let line = Regex::new(&format!(
        r#"(?m)^(\S+) .*session\{{id="(\w+)".* group="{group}".*notice reason="(\w+)" cause="(.*)""#
    ));
    let place =
        Regex::new(r"^(?:topic (\S+) was|offsets? (?:\d+ to )?(\d+) of (\S+):(\d+) )").unwrap();
    let notice = |line: Captures| {
        let place = place.captures(line.get(4)?.as_str())?;
        let offset = place
            .get(2)
            .map(|digits| digits.as_str().parse::<i64>().unwrap());
        let notice = Notice {
            reason: line[3].into(),
            topic: place.get(1).or(place.get(3))?.as_str().into(),
            partition: place.get(4).map(|digits| digits.as_str().parse().unwrap()),
            // The notice names the offset after those that expired.
            offset: offset.map(|offset| offset + i64::from(&line[3] == "RECORDS_EXPIRED")),
            at: line[1].parse::<jiff::Timestamp>().unwrap().as_millisecond(),
        };
        Some((line[2].into(), notice))
    };
    line.unwrap()
        .captures_iter(log)
        .filter_map(notice)
        .collect()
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
                    Event::Existing(topic) | Event::Created(topic) | Event::Changed(topic) => {
                        believed.insert(topic.id, topic.partition_count);
                    }
                    Event::Deleted(topic) => {
                        believed.remove(&topic.id);
                        journal.reported_deleted.insert((topic.id, now()));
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
