//! The client commands.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

async fn output(server: &Server, words: &str, input: &[u8]) -> Vec<String> {
    let (succeeded, process) = Process::run(&mut server.cli(words), input).await;
    assert!(succeeded, "{words}");
    process.stdout()
}

fn objects(lines: &[String]) -> Vec<Value> {
    lines
        .iter()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn offsets(lines: &[String]) -> Vec<i64> {
    objects(lines)
        .iter()
        .map(|record| record["offset"].as_i64().unwrap())
        .collect()
}

#[tokio::test]
async fn lines_go_in_and_come_out_as_json_and_as_a_safe_table() {
    let (_, server, topic) = stage(1).await;
    let produce = format!("produce --topic {topic} --key-separator : --header a=b=c");
    output(&server, &produce, b"\xef\xbb\xbfk:v:w\r\n:\n\xff:\x1b[2J").await;

    let consume = format!("consume --topic {topic} --from earliest --limit 3");
    let mut records = objects(&output(&server, &format!("{consume} --format json"), b"").await);
    assert!(records[0]["timestamp_ms"].take().is_i64());
    let first = json!({"topic": topic, "partition": 0, "offset": 0, "timestamp_ms": null, "key": "k", "value": "v:w", "headers": [{"key": "a", "value": "b=c"}]});
    assert_eq!(records[0], first);
    assert_eq!([&records[1]["key"], &records[1]["value"]], ["", ""]);
    assert_eq!(
        [&records[2]["key_base64"], &records[2]["value"]],
        ["/w==", "\x1b[2J"]
    );

    let table = output(&server, &consume, b"").await;
    let cells = |line: usize| Vec::from_iter(table[line].split_whitespace());
    assert_eq!(
        cells(0),
        [
            "TOPIC",
            "PARTITION",
            "OFFSET",
            "TIME",
            "KEY",
            "HEADERS",
            "VALUE"
        ]
    );
    let time = jiff::Timestamp::from_millisecond(records[2]["timestamp_ms"].as_i64().unwrap());
    let time = format!("{:.3}", time.unwrap());
    assert_eq!(
        cells(3),
        [&*topic, "0", "2", &time, r"\xff", "a=b=c", r"\u{1b}[2J"]
    );
    assert!(
        output(&server, &format!("{consume} --format none"), b"")
            .await
            .is_empty()
    );
}

#[tokio::test]
async fn a_blank_line_is_a_record_unless_it_lacks_a_separator() {
    let (kafka, server, topic) = stage(1).await;
    for (flags, lines) in [
        ("--key-separator =", &[2, 4][..]),
        ("--key same", &[1, 2, 3, 4, 5]),
    ] {
        let produce = format!("produce --topic {topic} --format json {flags}");
        let record_ids = objects(&output(&server, &produce, b"\na=1\n \t\r\nb=2\n\n").await);
        assert_eq!(
            Vec::from_iter(record_ids.iter().map(|id| id["line"].clone())),
            lines
        );
    }
    assert_eq!(kafka.read(&topic).await.len(), 7);
}

#[tokio::test]
async fn produce_says_which_line_it_stopped_at() {
    let (kafka, server, topic) = stage(1).await;
    let produce = format!("produce --topic {topic} --key-separator =");
    for (input, words) in [
        (&b"a=1\nb\nc=3\n"[..], "line 2: has no"),
        (b"\xff\xfea\0", "UTF-16"),
    ] {
        let (succeeded, process) = Process::run(&mut server.cli(&produce), input).await;
        assert!(!succeeded && process.stderr().contains(words));
    }
    assert_eq!(kafka.read(&topic).await.len(), 1);
}

#[tokio::test]
async fn consume_begins_at_an_offset_or_a_time() {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, 0..2, 3).await;
    for (flags, expected) in [
        ("--partition 1 --from 1", &[1, 2][..]),
        ("--from 2", &[2, 2]),
        ("--partition 1", &[0, 1, 2]),
        ("--partition 0 --from 1h --window 1", &[0, 1, 2]),
        ("--from 2999-01-01T00:00Z", &[]),
    ] {
        let words = format!("consume --topic {topic} --stop-at-end --format json {flags}");
        assert_eq!(
            offsets(&output(&server, &words, b"").await),
            expected,
            "{flags}"
        );
    }
}

#[tokio::test]
async fn consume_says_that_it_commits_and_leaves_no_mark_on_what_it_could_not_write() {
    let kafka = Kafka::shared().await;
    let server = Server::with(kafka, &["--log", "error,topicwire::server=info"]).await;
    let (topic, group) = (unique("topic"), unique("group"));
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 10).await;
    let words = format!("consume --topic {topic} --group {group}");
    let printed = server.run(&format!("{words} --limit 4")).await.unwrap();
    assert_eq!(kafka.offsets(&group).await, [4]);

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut child = server
        .cli(&words)
        .stdout(writer)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually("it gives up", async || child.try_wait().unwrap().is_some()).await;
    assert!(child.wait().unwrap().success());
    let (offset, metadata) = &kafka.commits(&group).await[&(topic, 0)];
    let words = metadata
        .split(' ')
        .map(|word| word.split('=').next().unwrap());
    assert_eq!(
        (*offset, Vec::from_iter(words)),
        (4, vec!["topicwire/1", "topic", "tenure"])
    );

    assert!(printed.contains("this commits each record"), "{printed}");
    let audited = format!(r#"method="Subscribe" group="{group}" client="topicwire-consume""#);
    server.process.prints(&audited).await;
}

#[tokio::test]
async fn consume_goes_on_after_the_server_restarts_and_closes_on_ctrl_c() {
    let (kafka, mut server, topic) = stage(1).await;
    let group = unique("group");
    let words = format!("consume --pattern {topic}.* --format json --from earliest");
    let mut alone = Process::start(&mut server.cli(&format!("{words} --limit 7")));
    let mut member = Process::start(&mut server.cli(&format!("{words} --group {group}")));
    let both_have = async |count| {
        eventually("both have printed", async || {
            alone.stdout().len() >= count && member.stdout().len() >= count
        })
        .await;
    };
    kafka.fill(&topic, [0], 2).await;
    both_have(2).await;
    let new = format!("{topic}-new");
    let meanwhile = async {
        kafka.create(&new, 1).await;
        kafka.fill(&new, [0], 3).await;
    };
    server.restart("TERM", meanwhile).await;
    both_have(5).await;
    eventually("all is committed", async || {
        kafka.offsets(&group).await == [2, 3]
    })
    .await;
    server.restart("KILL", kafka.fill(&topic, [0], 2)).await;
    both_have(7).await;

    member.signal("INT");
    for process in [&mut alone, &mut member] {
        assert!(process.exit().await.success());
        assert_eq!(offsets(&process.stdout()), [0, 1, 0, 1, 2, 2, 3]);
    }
    assert_eq!(kafka.offsets(&group).await, [4, 3]);
}

#[tokio::test]
async fn topics_and_sessions_print_as_tables_and_as_json() {
    let (_, server, topic) = stage(2).await;
    let listed = objects(
        &output(
            &server,
            &format!("topics list --topic {topic} --format json"),
            b"",
        )
        .await,
    );
    assert_eq!(
        (&listed[0]["name"], &listed[0]["partition_count"]),
        (&json!(topic), &json!(2))
    );
    let watch = Process::start(&mut server.cli(&format!("topics watch --pattern {topic}")));
    watch.prints("synced").await;
    assert!(
        watch.stdout()[1]
            .split_whitespace()
            .take(3)
            .eq(["existing", &topic, "2"])
    );

    let group = unique("g\x1b[31m\n");
    let _member = server.open(of_topic(&topic).in_group(&group)).await;
    let _other = server.open(of_topic(&topic)).await;
    let words = format!("sessions --format json --group {group}");
    let sessions = objects(&output(&server, &words, b"").await);
    assert_eq!(
        (sessions.len(), &sessions[0]["group_id"]),
        (1, &json!(group))
    );
    let table = output(&server, "sessions", b"").await;
    assert_eq!(table.len(), 3);
    assert!(!(table.concat() + &server.process.stderr()).contains('\x1b'));
}

#[tokio::test]
async fn mistakes_and_an_absent_server_are_explained() {
    let server = Server::start(Kafka::shared().await).await;
    let mut absent = topicwire();
    absent.args([
        "sessions",
        "--server",
        &format!("127.0.0.1:{}", free_port()),
    ]);
    for (mut command, words) in [
        (
            server.cli("consume --pattern *test"),
            "Did you mean `.*test`?",
        ),
        (
            server.cli("consume --topic a --group g --from 5"),
            "cannot go with --group",
        ),
        (server.cli("consume --group g"), "--topic"),
        (absent, "start it, or set --server"),
    ] {
        let (succeeded, process) = Process::run(&mut command, b"").await;
        assert!(!succeeded && process.stderr().contains(words), "{words}");
    }
}

#[tokio::test]
async fn a_peek_prints_what_a_group_has_not_settled_and_changes_nothing() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 8).await;
    let open = of_topic(&topic).in_group(&group);
    let open = open.with(|open| open.drain_timeout = millis(0));
    let worker = server.open(open).await;
    worker.receives(8).await;
    worker.ack([1, 2, 4, 7, 8]).await;
    worker
        .nack([3], |nack| nack.delay = millis(3_600_000))
        .await;
    worker.commit().await;
    let peek = format!("consume --topic {topic} --peek --stop-at-end --format json --group");
    let peeked = async || offsets(&output(&server, &format!("{peek} {group}"), b"").await);
    assert_eq!(peeked().await, [2, 4, 5]);
    assert_eq!(worker.history().revocations(), [false; 0]);
    worker.close().await;

    let pause = format!("groups pause {group} --execute");
    server.run(&pause).await.unwrap();
    let before = kafka.commits(&group).await;
    assert_eq!(peeked().await, [2, 4, 5]);
    assert_eq!(kafka.commits(&group).await, before);

    // Partition 1 has no offset in this group, which would read it from its first record.
    let native = unique("native");
    kafka.commit(&native, &topic, 7, "").await;
    kafka.fill(&topic, [1], 1).await;
    let mut printed = offsets(&output(&server, &format!("{peek} {native}"), b"").await);
    printed.sort_unstable();
    assert_eq!(printed, [0, 7]);
    assert_eq!(kafka.offsets(&native).await, [7]);

    let misspelt = unique("misspelt");
    let refusal = server.run(&format!("{peek} {misspelt}")).await;
    assert!(refusal.unwrap_err().contains("GROUP_NOT_FOUND"));
    assert_eq!(kafka.groups(&misspelt).await, [""; 0]);
}

#[tokio::test]
async fn a_peek_needs_the_right_to_describe_its_group_and_no_write() {
    let kafka = Kafka::shared().await;
    let [topic, seen, hidden] = ["topic", "seen", "hidden"].map(unique);
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 3).await;
    let files = crate::security::pki::Folder::new();
    let grant = "[[grant]]\ncallers = 'anonymous'\nallow";
    let policy = format!(
        "version = 1\n{grant} = 'consume'\ntopics = '{topic}'\n{grant} = 'describe'\ngroups = '{seen}'\n"
    );
    let policy = files.write("policy.toml", policy);
    let server = Server::with(kafka, &["--access-policy", &policy, "--read-only"]).await;
    for group in [&seen, &hidden] {
        kafka.commit(group, &topic, 2, "").await;
    }
    let peek = format!("consume --topic {topic} --peek --stop-at-end --format json --group");
    assert_eq!(
        offsets(&output(&server, &format!("{peek} {seen}"), b"").await),
        [2]
    );
    let refusal = server.run(&format!("{peek} {hidden}")).await;
    assert!(refusal.unwrap_err().contains("ACCESS_DENIED"));
}
