//! Has the binary write a sample of each format that it stores.

use std::{collections::BTreeSet, fs};

use itertools::Itertools;
use serde_json::{Value, json};

use super::{RECORD, path, read};
use crate::{security::pki::Folder, support::*};

pub const RECORDS: usize = 300;
const HOUR: u64 = 3_600_000;

/// The offsets that are acked in the sample `scattered`.
pub fn is_scattered(offset: i64) -> bool {
    (offset.pow(3) % 1009).count_ones() % 2 == 1
}

/// It has every kind of condition.
pub fn with_sample_filter(open: v1::Open) -> v1::Open {
    let open = open.for_key("k").where_field("/status", "paid");
    open.filtered(|filter| {
        filter.key_bytes.push(vec![0xff].into());
        filter.key_prefixes.push("tenant-7/".into());
        filter.pass_tombstones = true;
        filter.headers.push(v1::HeaderCondition {
            name: "source".into(),
            values: vec!["web".into()],
            value_bytes: vec![vec![0xfe].into()],
        });
    })
}

async fn commit_of(kafka: &Kafka, group: &str, topic: &str) -> String {
    let commit = kafka.commits(group).await.remove(&(topic.into(), 0));
    commit.map_or_else(String::new, |(offset, text)| format!("{offset} {text}"))
}

/// Each line has a name, an offset and the commit's metadata.
async fn commits(kafka: &Kafka, server: &Server) -> String {
    let mut lines = String::new();
    let mut keep = async |name: &str, group: &str, topic: &str, word: &str| {
        let has_word = async || commit_of(kafka, group, topic).await.contains(word);
        eventually(&format!("{name} has {word}"), has_word).await;
        lines += &format!("{name} {}\n", commit_of(kafka, group, topic).await);
    };
    let open = |group| {
        let open = of_topic("orders").in_group(group).with_backoff(&[HOUR]);
        open.with(|open| open.drain_timeout = millis(0))
    };
    let run = async |words: &str| server.run(&format!("{words} --execute")).await.unwrap();

    // Offset 2 fails twice, and the stream breaks twice while it, 3 and 6 are in flight.
    let ranges = server.open(open("ranges")).await;
    ranges.receives(RECORDS).await;
    ranges.ack([1, 2, 5, 6].into_iter().chain(8..=300)).await;
    for id in [3, 301] {
        ranges.nack([id], |nack| nack.delay = millis(0)).await;
        ranges.receives(RECORDS + 1 + usize::from(id > 3)).await;
    }
    drop(ranges);
    server.has_no_sessions().await;
    keep("ranges", "ranges", "orders", "map=").await;
    server.open(open("ranges")).await.receives(3).await;
    server.has_no_sessions().await;
    keep("isolated", "ranges", "orders", "map=").await;

    let scattered = server.open(open("scattered")).await;
    scattered.receives(RECORDS).await;
    let acked = (1..=RECORDS as u64).filter(|&id| is_scattered(id as i64 - 1));
    scattered.ack(acked).await;
    scattered.close().await;
    keep("scattered", "scattered", "orders", "map=").await;

    let failing = open("billing").with_dead_letters(5, "orders-dead");
    let billing = server.open(failing.with_retry_topic("orders-retry")).await;
    billing.receives(RECORDS).await;
    let fail = |nack: &mut v1::Nack| nack.reason = "no such customer".into();
    billing
        .nack([1], |nack| {
            fail(nack);
            nack.dead_letter = true;
        })
        .await;
    keep("dead", "billing", "orders", "dead=").await;
    billing.nack([2], fail).await;
    keep("retry", "billing", "orders-retry", "retry=0:").await;
    billing.close().await;
    run("dead-letters replay billing --topic orders-dead").await;

    let waiting = server.open(open("waiting")).await;
    waiting.receives(RECORDS).await;
    waiting.nack([1], |_| {}).await;
    keep("waiting", "waiting", "orders", "busy=").await;

    for (name, decode) in [("filter", false), ("decoding-filter", true)] {
        let open = with_sample_filter(open(name)).with(|open| open.decode = decode);
        server.worker(open.at_latest()).await.close().await;
        keep(name, name, "orders", "filter=").await;
    }
    let manual = of_partitions("orders", &[0]).in_group("manual");
    let _manual = server.open(manual).await;
    keep("manual", "manual", "orders", "alive=").await;
    let broadcast = server.open(of_topic("orders").broadcast("cache")).await;
    let id = broadcast.history().opened().group_id.clone();
    keep(&id, &id, "orders", "broadcast").await;

    let partition = "--topic orders --partition 0";
    for (name, words, word) in [
        ("created", "reset --topic orders --to 7", "reset="),
        ("reset", "reset --to 2", ":7"),
        ("pause", "pause --reason déménagement", " pause="),
        ("resume", "resume", " pause="),
        (
            "timed-pause",
            &format!("pause {partition} --for 1h"),
            "partition_pause=",
        ),
        (
            "partition-pause",
            &format!("pause {partition} --reason repair"),
            "partition_pause=",
        ),
    ] {
        run(&format!("groups {words} stopped")).await;
        keep(name, "stopped", "orders", word).await;
    }
    lines
}

/// With its key, its value and its headers as text.
fn as_text(record: &Value) -> String {
    let text = |bytes: &Value| Value::from(String::from_utf8(unbase64(bytes).unwrap()).unwrap());
    let headers = record["headers"].as_array().unwrap().iter();
    let headers = headers.map(|header| format!("    [{}, {}]", header[0], text(&header[1])));
    let (key, value) = (text(&record["key"]), text(&record["value"]));
    let headers = headers.format(",\n");
    format!("{{\n  \"key\": {key},\n  \"value\": {value},\n  \"headers\": [\n{headers}\n  ]\n}}\n")
}

async fn samples() -> Vec<(&'static str, String)> {
    let (kafka, registry) = tokio::join!(Kafka::start(&[]), MockRegistry::start());
    let server = Server::with(&kafka, &["--schema-registry", &registry.url]).await;
    for topic in ["orders", "orders-dead", "orders-retry"] {
        kafka.create(topic, 1).await;
    }
    let headers = json!([["source", base64("web")]]);
    let record = json!({"key": base64("k"), "value": base64("v"), "headers": headers});
    kafka
        .write("orders", vec![record; RECORDS], json!({}))
        .await;
    let mut samples = vec![("commits.txt", commits(&kafka, &server).await)];
    let retries = kafka.read("orders-retry").await;
    let letters = kafka.read("orders-dead").await;
    samples.push(("retry.json", as_text(&retries[0])));
    samples.push(("replayed.json", as_text(&retries[1])));
    samples.push(("dead-letter.json", as_text(&letters[0])));

    let printed = async |server: &Server, words: &str| {
        let (succeeded, process) = Process::run(&mut server.cli(words), b"").await;
        assert!(succeeded, "{words}");
        process.stdout().join("\n") + "\n"
    };
    let first = "consume --topic orders --from earliest --limit 1 --format json";
    samples.push(("consumed.json", printed(&server, first).await));
    let reset = |to| format!("groups reset billing --topic orders --to {to} --execute");
    let forget_retries = "groups delete billing --execute";
    for words in [forget_retries, &reset(2)] {
        printed(&server, words).await;
    }
    let describe = "groups describe billing --format json";
    samples.push(("describe.json", printed(&server, describe).await));
    for (name, format) in [("server.log", "text"), ("server-json.log", "json")] {
        let server = Server::with(&kafka, &["--log-format", format]).await;
        printed(&server, &reset(2)).await;
        server.process.prints("resetting offsets").await;
        samples.push((name, server.process.stderr() + "\n"));
    }

    let files = Folder::new();
    let tokens = files.write("tokens.toml", "version = 1\n");
    for (name, lifetime) in [("token.txt", "36500d"), ("expired-token.txt", "1s")] {
        let words = format!("token orders --add-to {tokens} --expires-in {lifetime}");
        samples.push((name, printed(&server, &words).await));
    }
    samples.push(("tokens.toml", fs::read_to_string(tokens).unwrap()));
    samples
}

/// Users' own programs read these, and so does `dead-letters replay`.
#[tokio::test]
async fn stored_records_still_have_every_released_header() {
    let header_names = |text: &str| {
        let record: Value = serde_json::from_str(text).unwrap();
        let headers = record["headers"].as_array().unwrap().iter();
        BTreeSet::from_iter(headers.map(|header| header[0].to_string()))
    };
    for (name, text) in samples().await {
        if let Ok(release) = std::env::var(RECORD) {
            fs::create_dir_all(path(&format!("stored/{release}"))).unwrap();
            fs::write(path(&format!("stored/{release}/{name}")), &text).unwrap();
        }
        if ["retry.json", "replayed.json", "dead-letter.json"].contains(&name) {
            let released = header_names(&read(&format!("stored/b7a6468/{name}")));
            assert!(header_names(&text).is_superset(&released), "{text}");
        }
    }
}
