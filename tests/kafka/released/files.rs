//! Files that a release wrote or took, opened by this build.

use serde_json::json;
use tonic::Code;

use super::{localize, path, read, topic_of};
use crate::{security::pki::Folder, support::*};

#[tokio::test]
async fn a_policy_and_its_tokens_grant_what_they_did() {
    let kafka = Kafka::start(&[]).await;
    for topic in ["orders.eu", "orders.dead", "payments"] {
        kafka.create(topic, 1).await;
    }
    kafka.commit("billing-old", "payments", 0, "").await;
    let [policy, tokens] = ["stored/20bd545/policy.toml", "stored/20bd545/tokens.toml"].map(path);
    let [policy, tokens] = [&policy, &tokens].map(|open| open.to_str().unwrap());
    let flags = [
        "--access-policy",
        policy,
        "--tokens",
        tokens,
        "--behind-tls-proxy",
    ];
    let server = Server::with(&kafka, &flags).await;
    let token = read("stored/20bd545/token.txt");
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
    let names = ["server.log", "server-json.log", "describe.json"];
    for (release, name) in itertools::iproduct!(["20bd545", "b7a6468"], names) {
        let sample = format!("stored/{release}/{name}");
        let (topic, topic_id) = topic_of(kafka, 10).await;
        let text = localize(&read(&sample), &topic, &topic_id);
        let words = format!(
            "groups reset --execute --from-file {}",
            files.write(name, text)
        );
        assert!(
            Process::run(&mut server.cli(&words), b"").await.0,
            "{sample}"
        );
        assert_eq!(kafka.offsets(&topic).await, [2], "{sample}");
    }
}

#[tokio::test]
async fn a_token_counts_until_its_expiry() {
    let [policy, tokens] = ["stored/20bd545/policy.toml", "stored/b7a6468/tokens.toml"].map(path);
    let [policy, tokens] = [&policy, &tokens].map(|file| file.to_str().unwrap());
    let flags = [
        "--access-policy",
        policy,
        "--tokens",
        tokens,
        "--behind-tls-proxy",
    ];
    let server = Server::with(Kafka::shared().await, &flags).await;
    let whoami = async |name: &str| {
        let token = read(&format!("stored/b7a6468/{name}"));
        server
            .run(&format!("whoami --token {}", token.trim()))
            .await
    };
    assert!(whoami("token.txt").await.unwrap().contains("token:orders"));
    let refusal = whoami("expired-token.txt").await.unwrap_err();
    assert!(refusal.contains("CREDENTIALS_EXPIRED"), "{refusal}");
}

#[tokio::test]
async fn a_record_that_consume_printed_is_produced_whole() {
    let (kafka, server, topic) = stage(1).await;
    let sample = read("stored/b7a6468/consumed.json");
    let words = format!("produce --topic {topic} --input json");
    assert!(
        Process::run(&mut server.cli(&words), sample.as_bytes())
            .await
            .0
    );
    let sample: serde_json::Value = serde_json::from_str(&sample).unwrap();
    let copy = kafka.read(&topic).await.remove(0);
    assert_eq!(
        json!([
            copy["key"],
            copy["value"],
            copy["headers"],
            copy["timestamp"]
        ]),
        json!([
            base64("k"),
            base64("v"),
            [["source", base64("web")]],
            sample["timestamp_ms"]
        ])
    );
}

#[tokio::test]
async fn a_lag_policy_applies_each_of_its_rules() {
    let kafka = Kafka::shared().await;
    let prefix = unique("policy");
    let [orders, other, audit] =
        ["orders", "other", "audit-1"].map(|name| format!("{prefix}{name}"));
    let mut policy = read("stored/b7a6468/lag-policy.toml");
    for start in ["= [\"", "group_pattern = \"", "topic_pattern = '"] {
        policy = policy.replace(start, &format!("{start}{prefix}"));
    }
    for topic in [&orders, &other, &audit] {
        kafka.create(topic, 1).await;
        kafka.fill(topic, [0], 5).await;
    }
    // Every group is stopped with a backlog, and `billing` has never read what it must.
    let group = |name: &str| format!("{prefix}{name}");
    for name in ["flink-1", "export", "billing", "stopped"] {
        for topic in [&other, &audit] {
            kafka.commit(&group(name), topic, 0, "").await;
        }
    }
    let files = Folder::new();
    let (policy, groups) = (files.write("lag.toml", policy), group(".*"));
    let flags = [
        "--lag-interval",
        "100ms",
        "--lag-groups",
        &groups,
        "--lag-policy",
        &policy,
    ];
    let server = Server::with(kafka, &flags).await;

    let muted = server.becomes(&group("stopped"), LagStatus::Stopped).await;
    assert!(muted.rule.unwrap().mute_end_time.is_some());
    let is_incident = |lag: &v1::GroupLag| lag.severity() == v1::Severity::Warning;
    let billing = server.lag_when(&group("billing"), is_incident).await;
    assert_eq!(billing.worst_partition.unwrap().topic, orders);
    let mut others = billing.partitions.iter().filter(|row| row.topic != orders);
    assert!(others.all(|row| row.ignored));
    let rule = billing.rule.unwrap();
    assert_eq!(
        [rule.name, rule.owner, rule.runbook],
        ["billing", "payments", "https://wiki.example.com/billing"]
    );
    for (name, rule) in [("flink-1", "tolerant"), ("export", "nightly export")] {
        let lag = server.lag(&group(name)).await;
        assert_eq!(lag.severity(), v1::Severity::Unspecified, "{lag:?}");
        assert_eq!(lag.rule.unwrap().name, rule);
    }
}
