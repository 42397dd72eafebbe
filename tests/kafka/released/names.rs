//! Flags, variables, JSON keys and metrics, as the binary shows them.

use std::collections::BTreeSet;

use regex::Regex;
use serde_json::{Value, json};

use super::missing;
use crate::{security::pki::Folder, support::*};

const NOTHING: [&str; 0] = [];

/// The one item that the library has beside the generated API.
const _: fn() -> std::process::ExitCode = topicwire::main;

#[tokio::test]
async fn every_released_flag_variable_and_value_is_accepted() {
    let word = Regex::new(
        r"^ +(?:(-\w), )?(--[\w-]+)|\[env: (\w+)|^ +- ([\w-]+):|\[possible values: (.*)\]",
    )
    .unwrap();
    let mut present = BTreeSet::new();
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let mut help = topicwire();
        help.env("COLUMNS", "1000")
            .args(command.split_whitespace())
            .arg("--help");
        let lines = Process::run(&mut help, b"").await.1.stdout();
        let listed = lines.iter().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| line.split_whitespace().next());
        commands.extend(
            names
                .filter(|&name| name != "help")
                .map(|name| format!("{command} {name}")),
        );
        let mut flag = String::new();
        for found in lines.iter().flat_map(|line| word.captures_iter(line)) {
            if let Some(long) = found.get(2) {
                flag = format!("topicwire{command} {}", long.as_str());
                present.insert(flag.clone());
            }
            let details = [1, 3, 4, 5]
                .into_iter()
                .filter_map(|group| found.get(group));
            let details = details.flat_map(|detail| detail.as_str().split(", "));
            present.extend(details.map(|detail| format!("{flag} {detail}")));
        }
    }
    assert_eq!(missing("flags.txt", &present), NOTHING);
}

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

/// Groups with and without members, in both protocols, and a session with a record in flight.
async fn busy_cluster(flags: &[&str]) -> (Kafka, Server, Session) {
    let kafka = Kafka::start(&[]).await;
    kafka.create("orders", 1).await;
    kafka.create("other", 1).await;
    let records = [base64("text"), base64([0xff])]
        .map(|bytes| json!({"key": bytes, "value": bytes, "headers": [["name", bytes]]}));
    kafka.write("orders", records, json!({})).await;
    kafka.commit("stopped", "orders", 1, "").await;
    let server = Server::with(&kafka, &[&["--lag-interval", "100ms"], flags].concat()).await;
    let modern = of_topic("orders").in_group_by("modern", v1::Assignor::Broker);
    server.worker(modern.to_the_end()).await.finish().await;
    let session = server.open(of_topic("orders").in_group("billing")).await;
    session.receives(2).await;
    (kafka, server, session)
}

#[tokio::test]
async fn every_released_json_key_is_printed() {
    let (kafka, server, _session) = busy_cluster(&["--log-format", "json"]).await;
    let mut present = BTreeSet::new();
    let mut note = |name: &str, lines: Vec<String>| {
        assert_ne!(lines, NOTHING, "{name}");
        for line in lines {
            let value: Value = serde_json::from_str(&line).unwrap();
            // The keys of an event depend on its kind.
            let kind = value["event"].as_str().map(|kind| format!(" ({kind})"));
            key_paths(
                format!("{name}{} ", kind.unwrap_or_default()),
                &value,
                &mut present,
            );
        }
    };
    for (name, arguments) in [
        ("consume", "--topic orders --from earliest --stop-at-end"),
        ("produce", "--topic orders"),
        ("topics list", ""),
        ("sessions", ""),
        ("lag", "--group billing --group absent"),
        ("groups list", ""),
        ("groups describe", "billing"),
        ("groups locate", "billing"),
        ("groups reset", "stopped --to earliest"),
        ("groups reset", "stopped --topic other --shift-by 1"),
        ("groups delete-offsets", "stopped --topic orders"),
        ("groups delete", "stopped modern billing --execute"),
        ("groups log", "--from earliest --stop-at-end"),
    ] {
        let words = format!("{name} --format json {arguments}");
        let (_, process) = Process::run(&mut server.cli(words.trim()), b"line\n").await;
        note(name, process.stdout());
    }
    let watch = Process::start(&mut server.cli("topics watch --format json"));
    watch.prints("synced").await;
    note("topics watch", watch.stdout());
    let check = [
        "check",
        "--format",
        "json",
        "--bootstrap-server",
        &kafka.address,
    ];
    note(
        "check",
        Process::run(topicwire().args(check), b"").await.1.stdout(),
    );
    let log = server.process.stderr();
    for message in ["destructive call", "deleting a group", "opened"] {
        let lines = log
            .lines()
            .filter(|line| line.contains(&format!(r#""message":"{message}"#)));
        note(
            &format!("serve ({message})"),
            lines.map(String::from).collect(),
        );
    }
    assert_eq!(missing("json-keys.txt", &present), NOTHING);
}

#[tokio::test]
async fn every_released_metric_is_served_with_its_labels() {
    let files = Folder::new();
    let policy = "version = 1\n[[grant]]\ncallers = 'anonymous'\nallow = ['consume', 'produce']\n\
                  topics = 'orders'\ngroup_pattern = '.*'\n";
    let policy = files.write("policy.toml", policy);
    let (_kafka, server, _session) = busy_cluster(&["--access-policy", &policy]).await;
    server
        .produce("orders", vec![Default::default()])
        .await
        .unwrap();
    server
        .produce("denied", vec![Default::default()])
        .await
        .unwrap_err();
    let too_large = v1::NewRecord {
        value: Some(v1::new_record::Value::ValueText("x".repeat(2 << 20))),
        ..Default::default()
    };
    server.produce("orders", vec![too_large]).await.unwrap_err();
    eventually("the monitor has judged a group", async || {
        server
            .metrics()
            .await
            .contains("topicwire_group_last_known_status{")
    })
    .await;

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
    assert_eq!(missing("metrics.txt", &present), NOTHING);
}
