//! Finding, copying and following up a record from the command line.

use serde_json::{Value, json};

use crate::support::*;

/// The shell's `$1` is the binary, with the server's address in its environment.
async fn shell(server: &Server, script: &str) -> Result<String, String> {
    let mut command = bash(&format!("set -o pipefail; {script}"));
    command
        .arg(topicwire().get_program())
        .env("TOPICWIRE_SERVER", &server.address);
    Process::output(&mut command).await
}

fn first_json(printed: &str) -> Value {
    serde_json::from_str(printed.lines().next().unwrap()).unwrap()
}

#[tokio::test]
async fn json_from_consume_to_produce_is_an_exact_copy() {
    let (kafka, server, topic) = stage(3).await;
    let headers = json!([
        ["h", base64("1")],
        ["h", null],
        ["", base64([0xff])],
        ["h", ""]
    ]);
    let records = [
        json!({"partition": 2, "key": base64("gone"), "timestamp": 1234}),
        json!({"partition": 2, "key": "", "value": "", "headers": headers}),
        json!({"partition": 0, "key": base64([0xc3]), "value": base64(framed(1, b"\x80\n"))}),
        text_record(1, "null", "\u{feff}{\"a\": 1}\r\n\u{1b}\u{2028}\u{1f600}"),
        text_record(1, "large", vec![1; 900_000]),
    ];
    kafka.write(&topic, records, json!({})).await;
    let sorted = async |topic: &str| {
        let mut records = kafka.read(topic).await;
        records.sort_by_key(|record| (record["partition"].as_i64(), record["offset"].as_i64()));
        records
    };
    let consume = format!("$1 consume --topic {topic} --from earliest --stop-at-end --format json");
    for flags in ["", "--encoding base64"] {
        let copy = unique("copy");
        kafka.create(&copy, 3).await;
        shell(
            &server,
            &format!("{consume} {flags} | $1 produce --topic {copy} --input json"),
        )
        .await
        .unwrap();
        assert!(sorted(&copy).await == sorted(&topic).await, "{flags}");
    }
    let encoded = shell(&server, &format!("{consume} --encoding base64"))
        .await
        .unwrap();
    assert!(!encoded.contains(r#""value":"#));

    let narrow = unique("narrow");
    kafka.create(&narrow, 1).await;
    let produce = async |flags| {
        shell(
            &server,
            &format!("{consume} --key gone | $1 produce --topic {narrow} {flags}"),
        )
        .await
    };
    assert!(
        produce("--format json")
            .await
            .unwrap_err()
            .contains("--input json copies")
    );
    assert!(
        produce("--input json")
            .await
            .unwrap_err()
            .contains("--repartition")
    );
    assert!(kafka.read(&narrow).await.is_empty());
    produce("--input json --repartition").await.unwrap();
    assert!(produce("").await.unwrap().contains("--input json copies"));
    assert_eq!(kafka.read(&narrow).await.len(), 2);
}

#[tokio::test]
async fn a_bad_json_line_is_named_and_those_before_it_are_written() {
    let (kafka, server, topic) = stage(1).await;
    let produce = format!("produce --topic {topic} --input json");
    let bad = [
        ("{\"value\": ", "EOF"),
        (r#"{"key": "a", "valeu": "b"}"#, "unknown field `valeu`"),
        (r#"{"key": "a"}"#, "a tombstone has"),
        (r#"{"value_base64": "!"}"#, "not base64"),
        (
            r#"{"value_base64": "", "value_decoding": {"problem": null}}"#,
            "needs `value` alone",
        ),
        ("[]", "one JSON object"),
    ];
    for (line, words) in bad {
        let input = format!(
            "\u{feff}{{\"key\": 7, \"value\": {{\"a\": 1.10}}}}\r\n\r\n{line}\r\n{{\"value\": 1}}"
        );
        let (succeeded, process) = Process::run(&mut server.cli(&produce), input.as_bytes()).await;
        let printed = process.stderr();
        assert!(
            !succeeded && printed.contains("line 3: ") && printed.contains(words),
            "{printed}"
        );
    }
    let written = kafka.read(&topic).await;
    assert_eq!(written.len(), bad.len());
    assert_eq!(
        [&written[0]["key"], &written[0]["value"]],
        [&base64("7"), &base64(r#"{"a": 1.10}"#)]
    );
}

#[tokio::test]
async fn a_search_finds_a_record_and_one_command_says_who_has_passed_it() {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..3000).await;
    let search = format!(
        "$1 consume --topic {topic} --from 1h --to latest --key customer-5 --header order=1002"
    );
    let printed = shell(&server, &format!("{search} --format raw --key-separator :"))
        .await
        .unwrap();
    assert!(printed.starts_with("customer-5:{\"order\":1002,\"customer\":\"customer-5\"}\n"));
    assert!(printed.ends_with("found 1 record in 3000 offsets"));
    let on_a_terminal = format!(r#"TERM=xterm script -qec "stty cols 120; {search}" /dev/null"#);
    assert!(
        shell(&server, &on_a_terminal)
            .await
            .unwrap()
            .contains("% of 3,000 offsets")
    );
    let last = shell(
        &server,
        &format!("$1 consume --topic {topic} --last 1 --to 10 --format json"),
    )
    .await;
    assert_eq!(first_json(&last.unwrap())["offset"], 9);

    let group = |name| format!("{topic}-{name}");
    kafka.commit(&group("ahead"), &topic, 1003, "").await;
    kafka.commit(&group("behind"), &topic, 1002, "").await;
    for (name, acked, nacked) in [("mapped", 2, 1), ("retrying", 1, 2)] {
        let session = server
            .open(
                of_topic(&topic)
                    .in_group(&group(name))
                    .for_key("customer-5"),
            )
            .await;
        session.receives(4).await;
        session.ack([acked, 3, 4]).await;
        session
            .nack([nacked], |nack| nack.delay = millis(600_000))
            .await;
        session.close().await;
    }
    let passed = format!("groups passed --topic {topic} --partition 0 --format json --offset");
    let (_, process) = Process::run(&mut server.cli(&format!("{passed} 1002")), b"").await;
    let rows = process
        .objects()
        .into_iter()
        .map(|row| json!([row["group_id"], row["record"], row["filtered"]]));
    let expected = [
        ("ahead", "passed", false),
        ("behind", "not-passed", false),
        ("mapped", "passed", true),
        ("retrying", "retrying", true),
    ];
    assert_eq!(
        Vec::from_iter(rows),
        expected.map(|(name, record, filtered)| json!([group(name), record, filtered]))
    );
    assert!(
        server
            .run(&format!("{passed} 3000"))
            .await
            .unwrap_err()
            .contains("it ends at 3000")
    );

    kafka.trim(&topic, 4).await;
    let described = first_json(
        &server
            .run(&format!("topics describe {topic} --format json"))
            .await
            .unwrap(),
    );
    let partition = json!({"partition": 0, "leader": 1, "replicas": [1], "in_sync_replicas": [1],
        "log_start_offset": 4, "last_stable_offset": 3000, "log_end_offset": 3000});
    assert_eq!(described["partitions"], json!([partition]));
    let lags = described["groups"]
        .as_array()
        .unwrap()
        .iter()
        .map(|group| group["lag"].clone());
    assert_eq!(Vec::from_iter(lags), [1997, 1998, 2995, 1998]);
}

#[tokio::test]
async fn a_search_goes_on_from_its_progress_after_a_restart() {
    let (kafka, mut server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..1500).await;
    let words =
        format!("consume --topic {topic} --last 1000 --key customer-5 --limit 2 --format json");
    let mut search = Process::start(&mut server.cli(&words));
    search.prints("1002").await;
    server
        .restart("TERM", kafka.write_orders(&topic, 1500..3500))
        .await;
    assert!(search.exit().await.success());
    assert_eq!(
        Vec::from_iter(search.objects().iter().map(|line| line["offset"].clone())),
        [1002, 1999]
    );
}

#[tokio::test]
async fn a_command_that_will_not_do_what_was_meant_says_why() {
    let (kafka, server, topic) = stage(1).await;
    let [group, misspelt] = ["billing", "biling"].map(unique);
    kafka.fill(&topic, [0], 5).await;
    kafka.commit(&group, &topic, 1, "").await;
    let start = &topic[..topic.len() - 1];
    let consume = format!("consume --topic {topic} --stop-at-end");
    for (words, succeeds, remark) in [
        (
            format!("{consume} --partition 0 --from 99"),
            false,
            "which has offsets 0 to 4",
        ),
        (
            format!("{consume} --from 1h --to 2h"),
            false,
            "--from is after --to",
        ),
        (
            format!("consume --pattern ^{start} --stop-at-end"),
            true,
            "PATTERN_MATCHES_IN_PART",
        ),
        (
            format!("groups reset {group} --to 2026"),
            true,
            "an offset, not a year",
        ),
        (
            format!("groups reset {group} --to 2026"),
            true,
            "skips a backlog of 4",
        ),
        (
            format!("groups reset {misspelt} --to latest --execute"),
            false,
            "GROUP_NOT_FOUND",
        ),
        (
            format!("groups reset {misspelt} --topic {topic} --to latest"),
            true,
            "this would create it",
        ),
        (
            format!("groups reset {misspelt} --topic {topic} --to latest --execute"),
            true,
            "this has created it",
        ),
        (
            format!("{consume} --group {group} --from earliest"),
            true,
            "--from is ignored",
        ),
    ] {
        let outcome = server.run(&words).await;
        assert_eq!(outcome.is_ok(), succeeds, "{words}: {outcome:?}");
        assert!(
            outcome.unwrap_or_else(|printed| printed).contains(remark),
            "{words}"
        );
    }
    let printed =
        Process::output(topicwire().args(["topics", "list", "--server", &kafka.address])).await;
    let printed = printed.unwrap_err();
    assert!(
        printed.contains(&kafka.address) && printed.contains("Kafka's port"),
        "{printed}"
    );
}
