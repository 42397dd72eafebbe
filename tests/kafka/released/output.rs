//! JSON keys and metrics, as the binary shows them on a cluster where much is going on.

use std::collections::BTreeSet;

use regex::Regex;
use serde_json::{Value, json};

use super::{NOTHING, missing, path, read};
use crate::{security::pki::Folder, support::*};

const ACCESS_POLICY: &str = "version = 1
[[grant]]
callers = 'anonymous'
allow = ['consume', 'produce', 'administer']
topics = '__consumer_offsets'
topic_pattern = 'orders|other|framed|blocked|billing-.*'
group_pattern = '.*'
";

/// Each key as a path, such as `.partitions[].lag`.
fn key_paths(path: String, value: &Value, found: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            for (key, value) in fields {
                found.insert(format!("{path}.{key}"));
                key_paths(format!("{path}.{key}"), value, found);
            }
        }
        Value::Array(items) => {
            for item in items {
                key_paths(format!("{path}[]"), item, found);
            }
        }
        _ => {}
    }
}

/// Returns the sessions that keep it busy. That of `billing` comes first.
async fn make_busy(kafka: &Kafka, server: &Server) -> [Session; 2] {
    for topic in [
        "orders",
        "other",
        "framed",
        "blocked",
        "billing-dead",
        "billing-retry",
    ] {
        kafka.create(topic, 1).await;
    }
    let record = |bytes: &[u8]| {
        let bytes = base64(bytes);
        json!({"key": bytes, "value": bytes, "headers": [["name", bytes]]})
    };
    let orders = [&b"text"[..], &[0xff], b"a", b"b"].map(record);
    kafka.write("orders", orders, json!({})).await;
    let framed = [framed(1, &[2]), framed(2, &[2])].map(|bytes| record(&bytes));
    kafka.write("framed", framed, json!({})).await;
    for group in ["stopped", "doomed", "leftover"] {
        kafka.commit(group, "orders", 1, "").await;
    }
    let modern = of_topic("orders").in_group_by("modern", v1::Assignor::Broker);
    for open in [modern, of_topic("orders").in_group("paused")] {
        server.worker(open.to_the_end()).await.finish().await;
    }
    server.run("groups pause paused --execute").await.unwrap();

    let open = of_topic("orders").in_group("billing");
    let open = open.with_dead_letters(5, "billing-dead");
    let open = open.with_retry_topic("billing-retry");
    let billing = server.open(open.with_backoff(&[3_600_000])).await;
    billing.receives(4).await;
    billing.nack([1], |nack| nack.dead_letter = true).await;
    billing.nack([2], |_| {}).await;
    let blocked = server.worker(of_topic("blocked").in_group("blocked")).await;
    let settings = json!({"transactional.id": "hanging", "transaction.timeout.ms": 600_000});
    kafka.write("blocked", [json!({"size": 8})], settings).await;
    kafka.fill("blocked", [0], 100).await;

    let too_large = v1::NewRecord {
        value: Some(v1::new_record::Value::ValueText("x".repeat(2 << 20))),
        ..Default::default()
    };
    let record = || vec![v1::NewRecord::default()];
    server.produce("other", record()).await.unwrap();
    server.produce("denied", record()).await.unwrap_err();
    server.produce("other", vec![too_large]).await.unwrap_err();
    kafka.forgets("leftover").await;
    let cause = v1::LagCause::HangingTransaction;
    server.has_cause("blocked", cause).await;
    for series in [
        ["topicwire_group_incident{", r#"group="billing""#],
        ["topicwire_group_incident{", "producer_id="],
        ["topicwire_group_waiting_retries{", r#"group="billing""#],
        ["topicwire_group_last_known_status{", r#"group="stopped""#],
    ] {
        let is_served = async || !server.series(&series).await.is_empty();
        eventually(&series.concat(), is_served).await;
    }
    [billing, blocked]
}

/// Each metric with its type, and with each of its labels.
async fn metrics(server: &Server) -> BTreeSet<String> {
    let label = Regex::new(r#"[{,](\w+)=""#).unwrap();
    let mut present = BTreeSet::new();
    for line in server.metrics().await.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            present.insert(name_and_type.to_owned());
        } else if let Some((name, _)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
            present.extend(
                label
                    .captures_iter(line)
                    .map(|found| format!("{name} {{{}}}", &found[1])),
            );
        }
    }
    present
}

/// The lines that each command prints with `--format json`, and some that the server logs.
async fn json_lines(
    kafka: &Kafka,
    server: &Server,
    session_id: &str,
    tokens: &str,
) -> Vec<(String, Vec<String>)> {
    let mut printed = Vec::new();
    let record = "--topic orders --partition 0 --offset 2";
    for (name, arguments) in [
        ("consume", "--topic orders --from earliest --stop-at-end"),
        ("consume", "--topic framed --last 2 --stop-at-end --decode"),
        ("produce", "--topic other"),
        ("topics list", ""),
        ("topics describe", "orders"),
        ("sessions", ""),
        ("sessions end", session_id),
        ("lag", "billing blocked paused absent"),
        ("lag", "billing --explain"),
        ("dead-letters list", "billing"),
        ("dead-letters replay", "billing"),
        ("groups list", ""),
        ("groups describe", "billing"),
        ("groups describe", "paused"),
        ("groups locate", "billing"),
        ("groups passed", record),
        ("groups skip", &format!("billing {record}")),
        ("groups pause", "paused --for 1h"),
        ("groups resume", "paused"),
        ("groups reset", "stopped --to earliest --execute"),
        ("groups reset", "stopped --topic other --shift-by 1"),
        ("groups undo", "stopped"),
        ("groups delete-offsets", "stopped --topic orders"),
        ("groups delete", "doomed modern billing --execute"),
        ("groups log", "--from earliest --stop-at-end"),
        ("dead-letters replay", "billing --execute"),
        ("whoami", ""),
        ("can-i", "consume topic orders"),
        ("token", &format!("list --tokens {tokens}")),
        ("token", &format!("revoke orders --tokens {tokens}")),
        ("check", &format!("--bootstrap-server {}", kafka.address)),
    ] {
        let words = format!("{name} --format json {arguments}");
        let (_, process) = Process::run(&mut server.cli(words.trim()), b"line\n").await;
        assert_ne!(process.stdout(), NOTHING, "{words}");
        printed.push((name.to_owned(), process.stdout()));
    }
    let watch = Process::start(&mut server.cli("topics watch --format json"));
    watch.prints("synced").await;
    printed.push(("topics watch".into(), watch.stdout()));
    let log = server.process.stderr();
    for message in [
        "destructive call",
        "denied",
        "deleting a group",
        "resetting offsets",
        "opened",
    ] {
        let start = format!(r#""message":"{message}"#);
        let lines = log.lines().filter(|line| line.contains(&start));
        let lines = Vec::from_iter(lines.map(String::from));
        assert_ne!(lines, NOTHING, "{message}");
        printed.push((format!("serve ({message})"), lines));
    }
    printed
}

#[tokio::test]
async fn every_released_json_key_is_printed_and_every_metric_is_served_with_its_labels() {
    let files = Folder::new();
    let registry = MockRegistry::start().await;
    registry.add_avro(1, json!("int"));
    let lag_policy = path("stored/b7a6468/lag-policy.toml");
    let access_policy = files.write("policy.toml", ACCESS_POLICY);
    let flags = [
        ["--log-format", "json"],
        ["--lag-interval", "100ms"],
        ["--lag-policy", lag_policy.to_str().unwrap()],
        ["--access-policy", &access_policy],
        ["--schema-registry", &registry.url],
        ["--sweep", "leftover=1s"],
    ];
    let kafka = Kafka::start(&[]).await;
    let server = Server::with(&kafka, flags.as_flattened()).await;
    let sessions = make_busy(&kafka, &server).await;
    assert_eq!(missing("metrics.txt", &metrics(&server).await), NOTHING);

    let session_id = sessions[0].history().opened().session_id.clone();
    let tokens = files.write("tokens.toml", read("stored/20bd545/tokens.toml"));
    let printed = json_lines(&kafka, &server, &session_id, &tokens).await;
    let flags = read("flags.txt");
    let commands = (flags.lines()).filter_map(|line| {
        line.strip_prefix("topicwire ")?
            .strip_suffix(" --format json")
    });
    for command in commands {
        assert!(printed.iter().any(|(name, _)| name == command), "{command}");
    }
    let mut present = BTreeSet::new();
    for (name, lines) in printed {
        for line in lines {
            let value: Value = serde_json::from_str(&line).unwrap();
            // The keys of an event depend on its kind.
            let kind = value["event"].as_str().map(|kind| format!(" ({kind})"));
            let start = format!("{name}{} ", kind.unwrap_or_default());
            key_paths(start, &value, &mut present);
        }
    }
    assert_eq!(missing("json-keys.txt", &present), NOTHING);
}
