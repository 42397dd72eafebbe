//! Retries and dead letters that a release wrote, opened by this build.

use serde_json::{Value, json};

use super::{commits::commit, localize, read, topic_of};
use crate::support::*;

fn sample(name: &str, (topic, topic_id): &(String, String)) -> String {
    localize(&read(&format!("stored/b7a6468/{name}")), topic, topic_id)
}

/// Returns the time that the sample's original had.
async fn write(kafka: &Kafka, to: &str, sample: &str) -> i64 {
    let sample: Value = serde_json::from_str(sample).unwrap();
    let bytes = |text: &Value| base64(text.as_str().unwrap());
    let headers = sample["headers"].as_array().unwrap().iter();
    let encoded = Value::from_iter(headers.clone().map(|it| json!([it[0], bytes(&it[1])])));
    let record =
        json!({"key": bytes(&sample["key"]), "value": bytes(&sample["value"]), "headers": encoded});
    kafka.write(to, [record], json!({})).await;
    let mut times = headers.filter(|it| it[0].as_str().unwrap().ends_with(".timestamp_ms"));
    times.next().unwrap()[1].as_str().unwrap().parse().unwrap()
}

/// A group at the end of its topic, whose commits mark its retry topic. Both have the topic's name.
async fn stage_with_retry_topic() -> (&'static Kafka, Server, (String, String), String) {
    let kafka = Kafka::shared().await;
    let topic = topic_of(kafka, 2).await;
    let retries = format!("{}-retry", topic.0);
    let retries_id = kafka.create(&retries, 1).await;
    kafka.commit(&topic.0, &topic.0, 2, "").await;
    commit(kafka, "retry", &topic.0, &(retries.clone(), retries_id)).await;
    (kafka, Server::start(kafka).await, topic, retries)
}

fn assert_whole(history: &History, topic: &(String, String), timestamp_ms: i64) {
    for ((_, record), native) in history.records.iter().zip(history.as_native()) {
        let origin = record.origin.as_ref().unwrap();
        assert_eq!((&origin.topic, origin.partition()), (&topic.0, 0));
        assert_eq!(
            [&native["key"], &native["value"]],
            [&base64("k"), &base64("v")]
        );
        assert_eq!(native["headers"], json!([["source", base64("web")]]));
        if origin.offset() == 0 {
            assert_eq!(record.timestamp_ms, Some(timestamp_ms));
        }
    }
}

#[tokio::test]
async fn a_retry_and_a_replayed_record_come_as_they_were_first_read() {
    let (kafka, server, topic, retries) = stage_with_retry_topic().await;
    write(kafka, &retries, &sample("retry.json", &topic)).await;
    let timestamp_ms = write(kafka, &retries, &sample("replayed.json", &topic)).await;
    let open = of_topic(&topic.0).in_group(&topic.0);
    let worker = server.worker(open.with_retry_topic(&retries)).await;
    let history = worker.receives(2).await;
    let mut attempts = history.attempts();
    attempts.sort_unstable();
    assert_eq!(attempts, [(0, 0), (1, 1)]);
    assert_whole(&history, &topic, timestamp_ms);
}

#[tokio::test]
async fn a_dead_letter_is_listed_and_replayed_unless_a_release_has_replayed_it() {
    let (kafka, server, topic, retries) = stage_with_retry_topic().await;
    let (group, dead) = (&topic.0, format!("{}-dead", topic.0));
    let dead_id = kafka.create(&dead, 1).await;
    let timestamp_ms = write(kafka, &dead, &sample("dead-letter.json", &topic)).await;
    let printed = async |words: &str| {
        let words = format!("dead-letters {words} {group} --topic {dead} --format json");
        Process::run(&mut server.cli(&words), b"")
            .await
            .1
            .objects()
            .remove(0)
    };
    let listed = printed("list").await;
    assert_eq!(
        listed["origin"],
        json!({"topic": group, "partition": 0, "offset": 0})
    );
    assert_eq!(
        json!([listed["group_id"], listed["attempts"], listed["reason"]]),
        json!([group, 1, "no such customer"])
    );
    assert_eq!(printed("replay").await["count"], 1);

    // The sample's mark names the dead-letter topic by its id.
    let replayed = sample("replayed.json", &topic);
    let (_, mark) = replayed.split_once(r#"retry.replay", ""#).unwrap();
    write(kafka, &retries, &replayed.replace(&mark[..22], &dead_id)).await;
    let plan = printed("replay").await;
    assert_eq!([&plan["count"], &plan["already_replayed"]], [0, 1]);

    write(kafka, &dead, &sample("dead-letter.json", &topic)).await;
    printed("replay --execute").await;
    let open = of_topic(group).in_group(group).with_retry_topic(&retries);
    let history = server.worker(open).await.receives(2).await;
    assert_eq!(history.attempts(), [(0, 0); 2]);
    assert_whole(&history, &topic, timestamp_ms);
}

#[tokio::test]
async fn a_dead_letter_is_delivered_whole_and_new_ones_have_its_headers() {
    let (kafka, server, topic) = stage(1).await;
    let dead = unique("dead");
    kafka.create(&dead, 1).await;
    let released: Vec<(String, String)> =
        serde_json::from_str(&read("stored/20bd545/dead-letter-headers.json")).unwrap();
    let headers = Value::from_iter(
        released
            .iter()
            .map(|(name, value)| json!([name, base64(value)])),
    );
    kafka
        .write(&topic, [json!({"headers": headers})], json!({}))
        .await;
    let open = of_prefix(&topic)
        .in_group(&topic)
        .with_dead_letters(1, &dead);
    let session = Session::answering(server.channel(), open.to_the_end(), |_| Answer::Nack);
    session.finish().await;

    let letter = kafka.read(&dead).await.remove(0);
    let (kept, added) = letter["headers"]
        .as_array()
        .unwrap()
        .split_at(released.len());
    assert_eq!(kept, headers.as_array().unwrap());
    let names = |headers: &[Value]| Vec::from_iter(headers.iter().map(|header| header[0].clone()));
    assert!(names(added).starts_with(&names(kept)));
    assert_eq!(origin(&letter, "format"), "1");
}
