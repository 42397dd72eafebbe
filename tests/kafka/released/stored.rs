//! Samples that the released binary wrote, opened by this one.

use regex::Regex;
use serde_json::{Value, json};
use tonic::Code;

use super::{path, read};
use crate::{security::pki::Folder, support::*};

/// The samples name the topic `orders` and the group `billing`, with the topic's id of that time.
fn localize(sample: &str, topic: &str, topic_id: &str) -> String {
    let id = Regex::new(r#"(topic=|topic_id\\?":\\?")[\w-]{22}"#).unwrap();
    let sample = id.replace_all(sample, format!("${{1}}{topic_id}"));
    sample.replace("orders", topic).replace("billing", topic)
}

async fn topic_of_ten_records(kafka: &Kafka) -> (String, String) {
    let topic = unique("topic");
    let topic_id = kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 10).await;
    (topic, topic_id)
}

#[tokio::test]
async fn commit_metadata_keeps_its_topic_id_attempts_and_suspects() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let (topic, topic_id) = topic_of_ten_records(kafka).await;
    let sample = read("stored/commit-metadata.txt");
    let open = |group| {
        of_topic(&topic)
            .in_group(group)
            .with(|open| open.retry = Some(Default::default()))
    };

    // Offset 2 was nacked twice, and 3 to 4 were in flight when the stream broke.
    kafka
        .commit(
            &topic,
            &topic,
            2,
            &localize(sample.trim(), &topic, &topic_id),
        )
        .await;
    let session = server.open(open(&topic)).await;
    assert_eq!(
        session.receives(8).await.attempts()[..3],
        [(2, 2), (3, 0), (4, 0)]
    );
    // Those are the ones that a second break sends into isolation.
    drop(session);
    server.has_no_sessions().await;
    let session = server.worker(open(&topic)).await;
    assert_eq!(session.receives(8).await.isolated, [1; 3]);

    let other = unique("group");
    kafka.commit(&other, &topic, 2, sample.trim()).await;
    let session = server.open(open(&other)).await;
    assert_eq!(session.notice("TOPIC_RECREATED").await.offset, Some(0));
}

#[tokio::test]
async fn a_broadcasts_group_is_recognised_and_swept() {
    let (kafka, server, topic) = stage(1).await;
    let sample = read("stored/broadcast.txt");
    let (id, metadata) = sample.trim().split_once(' ').unwrap();
    kafka.commit(id, &topic, 0, metadata).await;
    assert!(server.describe(id).await.unwrap().group.unwrap().broadcast);
    kafka.forgets(id).await;
}

#[tokio::test]
async fn a_dead_letter_is_delivered_whole_and_new_ones_have_its_headers() {
    let (kafka, server, topic) = stage(1).await;
    let dead = unique("dead");
    kafka.create(&dead, 1).await;
    let released: Vec<(String, String)> =
        serde_json::from_str(&read("stored/dead-letter-headers.json")).unwrap();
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

#[tokio::test]
async fn a_policy_and_its_tokens_grant_what_they_did() {
    let kafka = Kafka::start(&[]).await;
    for topic in ["orders.eu", "orders.dead", "payments"] {
        kafka.create(topic, 1).await;
    }
    kafka.commit("billing-old", "payments", 0, "").await;
    let [policy, tokens] = ["stored/policy.toml", "stored/tokens.toml"].map(path);
    let [policy, tokens] = [&policy, &tokens].map(|open| open.to_str().unwrap());
    let flags = [
        "--access-policy",
        policy,
        "--tokens",
        tokens,
        "--behind-tls-proxy",
    ];
    let server = Server::with(&kafka, &flags).await;
    let token = read("stored/token.txt");
    let open = |open| Session::with_bearer(server.channel(), token.trim(), open);

    let session = open(
        of_prefix("")
            .in_group("billing")
            .with_dead_letters(3, "orders.dead"),
    )
    .ready()
    .await;
    assert_eq!(
        session.owns(1).await.owned(),
        [("orders.eu".into(), 0)].into()
    );
    for (refused_open, code) in [
        (of_topic("payments"), Code::PermissionDenied),
        (
            of_topic("orders.eu").in_group("other"),
            Code::PermissionDenied,
        ),
        (of_topic("orders.eu"), Code::ResourceExhausted),
    ] {
        assert_eq!(open(refused_open).end().await.unwrap_err().code(), code);
    }
    // As in Kafka's ACLs, deleting a group takes no right to its topics.
    let request = with_bearer(Some(token.trim()), deleting(ids(&["billing-old"])));
    let results = server
        .groups()
        .delete_groups(request)
        .await
        .unwrap()
        .into_inner()
        .results;
    assert_eq!(results[0].outcome(), Outcome::Deleted);
}

#[tokio::test]
async fn offsets_are_restored_from_a_log_and_from_json() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let files = Folder::new();
    for sample in ["server.log", "server-json.log", "describe.json"] {
        let (topic, topic_id) = topic_of_ten_records(kafka).await;
        let text = localize(&read(&format!("stored/{sample}")), &topic, &topic_id);
        let words = format!(
            "groups reset --execute --from-file {}",
            files.write(sample, text)
        );
        assert!(
            Process::run(&mut server.cli(&words), b"").await.0,
            "{sample}"
        );
        assert_eq!(kafka.offsets(&topic).await, [2], "{sample}");
    }
}
