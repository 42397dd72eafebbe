//! Nacks and dead letters.

use serde_json::{Value, json};
use tonic::Code;

use crate::support::*;

async fn dead_letter_topic(kafka: &Kafka) -> String {
    let topic = unique("dead");
    kafka.create(&topic, 1).await;
    topic
}

async fn metadata(kafka: &Kafka, group: &str) -> String {
    kafka.commits(group).await.into_values().next().unwrap().1
}

/// Each dead letter's offset and attempts.
async fn dead_letters(kafka: &Kafka, topic: &str) -> Vec<(String, String)> {
    let told = |value: &Value| (origin(value, "offset"), origin(value, "attempts"));
    kafka.read(topic).await.iter().map(told).collect()
}

#[tokio::test]
async fn an_ack_through_does_not_pass_a_nacked_record() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 11).await;
    let session = server.open(of_topic(&topic).in_group(&group)).await;
    session.receives(11).await;
    let reason = "the database is away\n\u{1b}[2J";
    session
        .nack([6], |record| {
            (record.delay, record.reason) = (millis(3_600_000), reason.into())
        })
        .await;
    let ids = vec![6];
    let through = 11;
    session
        .ask(Command::Ack(v1::Ack {
            ids,
            through,
            produce: Vec::new(),
        }))
        .await
        .unwrap();
    session.commit().await;
    assert_eq!(kafka.offsets(&group).await, [5]);
    assert!(metadata(kafka, &group).await.contains(" map=5:"));

    let listed = server.sessions().await.remove(0);
    assert_eq!(
        (
            listed.unacked_records,
            listed.oldest_unacked.unwrap().offset()
        ),
        (1, 5)
    );
    assert_eq!(listed.last_nack_reason, reason);
    let (_, table) = Process::run(&mut server.cli("sessions"), b"").await;
    assert!(table.stdout()[1].ends_with("the database is away"));
    assert_eq!(session.close().await.records.len(), 11);
}

#[tokio::test]
async fn a_nacked_record_comes_again_no_sooner_than_its_delay_or_backoff() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 1).await;
    let session = server.open(of_topic(&topic).in_group(&group)).await;
    session.receives(1).await;
    for (id, delay, least) in [(1, None, 100), (2, None, 200), (3, millis(700), 700)] {
        let began = std::time::Instant::now();
        session.nack([id], |nack| nack.delay = delay).await;
        session.receives(id as usize + 1).await;
        assert!(began.elapsed().as_millis() >= least);
    }
    session.ack([4]).await;
    assert_eq!(
        session.close().await.attempts(),
        [(0, 0), (0, 1), (0, 2), (0, 3)]
    );
    assert_eq!(kafka.offsets(&group).await, [1]);
    assert!(!metadata(kafka, &group).await.contains(" map="));
    assert!(
        server
            .metrics()
            .await
            .contains("topicwire_nacked_records_total 3\n")
    );
}

#[tokio::test]
async fn a_record_that_all_members_nack_holds_the_commit_and_stays_with_its_owner() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    kafka.fill(&topic, [0, 1], 10).await;
    let open = of_topic(&topic).in_group_by(&group, v1::Assignor::Range);
    let picky = |record: &v1::ConsumedRecord| match record.offset() {
        5 => Answer::Nack,
        _ => Answer::Ack,
    };
    let first = Session::answering(server.channel(), open.clone(), picky);
    first
        .until("many retries", |history| {
            history.attempts().contains(&(5, 5))
        })
        .await;
    let second = Session::answering(server.channel(), open, picky);
    kafka.stabilizes_at(&group, &[1, 1]).await;

    let inherited = second.receives(1).await.records[0].1.retries;
    assert!(inherited > 0, "the count began again");
    let settled = [&first, &second].map(|history| history.history().revocations().len());
    second
        .until("many retries", |session| {
            session.attempts().contains(&(5, inherited + 30))
        })
        .await;
    assert_eq!(
        [&first, &second].map(|history| history.history().revocations().len()),
        settled
    );
    assert_eq!(kafka.shares(&group).await, [1, 1]);
    tokio::join!(first.close(), second.close());
    assert_eq!(kafka.offsets(&group).await, [5, 5]);
}

#[tokio::test]
async fn a_dead_letter_keeps_the_record_and_says_where_it_came_from() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    let group = unique("group");
    let dead = dead_letter_topic(kafka).await;
    let topic_id = kafka.create(&topic, 2).await;
    let server = Server::start(kafka).await;
    let headers = json!([["trace", base64([0xff, 0])], ["trace", null]]);
    let bad = json!({"partition": 1, "key": base64("k"), "value": base64([0xfe]), "headers": headers, "timestamp": 1234});
    kafka
        .write(&topic, [bad, json!({"partition": 1})], json!({}))
        .await;
    let session = server
        .open(
            of_topic(&topic)
                .in_group(&group)
                .with_dead_letters(2, &dead),
        )
        .await;
    session.receives(2).await;
    session
        .nack([1], |session| session.reason = "first".into())
        .await;
    session.receives(3).await;
    session
        .nack([3], |nack| nack.reason = "no such café\r\n".into())
        .await;
    session
        .nack([2], |nack| {
            (nack.dead_letter, nack.reason) = (true, "é".repeat(5000))
        })
        .await;
    assert_eq!(session.close().await.records.len(), 3);
    assert_eq!(kafka.offsets(&group).await, [0, 2]);

    let dead_letters = kafka.read(&dead).await;
    let added = [
        ("format", "1"),
        ("topic", &topic),
        ("topic_id", &topic_id),
        ("partition", "1"),
        ("offset", "0"),
        ("timestamp_ms", "1234"),
        ("group", &group),
        ("attempts", "2"),
        ("reason", "no such café\r\n"),
        ("destination", &dead),
    ];
    let added = added.map(|(name, value)| json!([format!("topicwire.dlq.{name}"), base64(value)]));
    assert_eq!(
        dead_letters[0]["headers"],
        json!([headers.as_array().unwrap(), &added[..]].concat())
    );
    assert_eq!(
        (&dead_letters[0]["key"], &dead_letters[0]["value"]),
        (&json!(base64("k")), &json!(base64([0xfe])))
    );
    assert!(
        dead_letters[0]["timestamp"].as_i64() > Some(1234),
        "retention would take it at once"
    );
    assert!(dead_letters[1]["key"].is_null() && dead_letters[1]["value"].is_null());
    assert_eq!(
        (
            origin(&dead_letters[1], "attempts"),
            origin(&dead_letters[1], "reason")
        ),
        ("1".into(), "é".repeat(1024))
    );
    assert_eq!(dead_letters.len(), 2);
    assert_eq!(
        server
            .series(&["topicwire_group_dead_letters_total", &group, &topic, "} 2"])
            .await
            .len(),
        1
    );
    server.process.prints("dead letter").await;
}

#[tokio::test]
async fn a_record_that_hangs_its_worker_is_dead_lettered_by_the_next_owner() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let dead = dead_letter_topic(kafka).await;
    kafka.fill(&topic, [0], 1).await;
    let open = of_topic(&topic)
        .in_group(&group)
        .with_dead_letters(1, &dead);
    let hung = server
        .refusal(
            open.clone()
                .windowed(|attempt| attempt.ack_timeout = millis(500)),
        )
        .await;
    assert_eq!(hung.code(), Code::Aborted);
    assert!(metadata(kafka, &group).await.contains(" map=0:"));
    kafka.fill(&topic, [0], 2).await;
    assert_eq!(
        server
            .worker(open.to_the_end())
            .await
            .finish()
            .await
            .offsets(),
        [1, 2]
    );
    assert!(origin(&kafka.read(&dead).await[0], "reason").contains("broke or timed out"));
    assert_eq!(kafka.offsets(&group).await, [3]);
}

#[tokio::test]
async fn a_dead_letter_topic_that_cannot_be_created_holds_the_commit_until_it_exists() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let dead = unique("__topicwire.dead");
    kafka.fill(&topic, [0], 2).await;
    let session = server
        .open(
            of_prefix(&topic)
                .in_group(&group)
                .with_dead_letters(1, &dead),
        )
        .await;
    assert_eq!(session.notice("DEAD_LETTER_FAILED").await.topic, dead);
    session.receives(2).await;
    session.nack([1], |_| {}).await;
    session.ack([2]).await;
    let failed = session
        .until("a failure", |offset| {
            offset.notices("DEAD_LETTER_FAILED").len() == 2
        })
        .await;
    assert_eq!(failed.notices("DEAD_LETTER_FAILED")[1].offset, Some(0));
    session.commit().await;
    assert_eq!(kafka.offsets(&group).await, [0]);

    kafka.create(&dead, 1).await;
    eventually("the commit passes it", async || {
        kafka.offsets(&group).await == [2]
    })
    .await;
    assert_eq!(dead_letters(kafka, &dead).await, [("0".into(), "1".into())]);
    assert_eq!(
        session.resubscribe(of_topic(&dead)).await,
        Err("INVALID_ARGUMENT".into())
    );
}

#[tokio::test]
async fn a_letter_that_is_refused_stays_unsettled_and_holds_up_no_other() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let dead = unique("dead");
    kafka
        .create_with(&dead, 1, json!({"max.message.bytes": 2000}))
        .await;
    let mut random = fastrand::Rng::with_seed(1);
    let mut incompressible = |size| base64(Vec::from_iter((0..size).map(|_| random.u8(..))));
    kafka
        .write(
            &topic,
            [8, 5000, 8].map(|size| json!({"value": incompressible(size)})),
            json!({}),
        )
        .await;
    let session = server
        .open(
            of_topic(&topic)
                .in_group(&group)
                .with_dead_letters(1, &dead),
        )
        .await;
    session.receives(3).await;
    session.nack([1, 2, 3], |_| {}).await;
    let notice = session.notice("DEAD_LETTER_FAILED").await;
    assert!(notice.problem.unwrap().message.contains("too large"));
    eventually("the others are stored", async || {
        server.sessions().await[0].unacked_records == 1
    })
    .await;
    session.close().await;
    assert_eq!(
        dead_letters(kafka, &dead).await,
        ["0", "2"].map(|start| (start.into(), "1".into()))
    );
    assert_eq!(kafka.offsets(&group).await, [1]);
}

#[tokio::test]
async fn a_record_too_large_for_the_client_is_dead_lettered_with_a_notice() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let dead = dead_letter_topic(kafka).await;
    kafka
        .write(
            &topic,
            [8, 5000, 8].map(|size| json!({"size": size})),
            json!({}),
        )
        .await;
    let open = of_topic(&topic)
        .in_group(&group)
        .with_dead_letters(3, &dead)
        .to_the_end();
    let history = server
        .worker(open.windowed(|offset| offset.max_message_bytes = 2000))
        .await
        .finish()
        .await;
    assert_eq!(history.offsets(), [0, 2]);
    assert_eq!(history.notices("RECORD_TOO_LARGE")[0].offset, Some(1));
    assert_eq!(dead_letters(kafka, &dead).await, [("1".into(), "0".into())]);
    assert_eq!(kafka.offsets(&group).await, [3]);
}

#[tokio::test]
async fn a_storm_of_nacks_stays_inside_the_window_and_is_paced() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 1000).await;
    let open = of_topic(&topic)
        .in_group(&unique("group"))
        .windowed(|window| window.max_records = 200);
    let began = std::time::Instant::now();
    let session = Session::answering(server.channel(), open, |_| Answer::Nack);
    let history = session.receives(200 * 100).await;
    assert!(
        began.elapsed().as_millis() >= 99 * 10,
        "a delay of zero was taken at its word"
    );
    assert!(history.offsets().iter().all(|&offset| offset < 200));
    assert_eq!(history.notices("WINDOW_FULL_OF_NACKS").len(), 1);
    assert!(server.process.peak_mebibytes() < 100);
}

#[tokio::test]
async fn a_retry_policy_or_a_nack_that_makes_no_sense_is_refused() {
    let (kafka, server, topic) = stage(1).await;
    let grouped = || of_topic(&topic).in_group(&unique("group"));
    for (open, field) in [
        (
            grouped().with_dead_letters(3, ""),
            "open.retry.dead_letter_topic",
        ),
        (
            grouped().with_dead_letters(0, "dead"),
            "open.retry.max_attempts",
        ),
        (
            grouped().with_dead_letters(3, "no spaces"),
            "open.retry.dead_letter_topic",
        ),
        (
            grouped().with_dead_letters(3, &topic),
            "open.retry.dead_letter_topic",
        ),
        (
            of_partitions(&topic, &[0])
                .in_group("g")
                .with_dead_letters(3, &topic),
            "open.retry.dead_letter_topic",
        ),
        (of_topic(&topic).with_dead_letters(3, "dead"), "open.retry"),
        (grouped().with_backoff(&[90_000_000]), "open.retry.backoff"),
        (grouped().with_backoff(&[1; 101]), "open.retry.backoff"),
        (grouped().with_retry_topic(&topic), "open.retry.retry_topic"),
        (
            grouped().with_retry_topic("no spaces"),
            "open.retry.retry_topic",
        ),
        (
            grouped()
                .with_dead_letters(3, "both")
                .with_retry_topic("both"),
            "open.retry.retry_topic",
        ),
        (
            of_partitions(&topic, &[0])
                .in_group("g")
                .with_retry_topic("retries"),
            "open.retry.retry_topic",
        ),
        (
            of_topic(&topic).with(|window| window.one_per_key = true),
            "open.one_per_key",
        ),
    ] {
        let status = server.refusal(open).await;
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(
            status.message().starts_with(&format!("{field}:")),
            "{status}"
        );
    }

    kafka.fill(&topic, [0], 1).await;
    let manual = server.open(grouped()).await;
    let auto = server.open(of_topic(&topic).at_earliest()).await;
    tokio::join!(manual.receives(1), auto.receives(1));
    let nack = |ids: &[u64], delay, dead_letter| {
        Command::Nack(v1::Nack {
            ids: ids.into(),
            delay,
            dead_letter,
            reason: String::new(),
            ..Default::default()
        })
    };
    for (session, command, expected) in [
        (&manual, nack(&[1, 2], None, false), "UNKNOWN_ID"),
        (&manual, nack(&[1], None, true), "INVALID_ARGUMENT"),
        (
            &manual,
            nack(&[1], millis(90_000_000), false),
            "INVALID_ARGUMENT",
        ),
        (&auto, nack(&[1], None, false), "INVALID_ARGUMENT"),
    ] {
        assert_eq!(session.ask(command).await, Err(expected.into()));
    }
    manual.ack([1]).await;
    assert_eq!(
        server
            .sessions()
            .await
            .iter()
            .map(|session| session.unacked_records)
            .sum::<u64>(),
        0
    );
}

#[tokio::test]
async fn a_record_that_fits_its_topic_only_when_compressed_is_dead_lettered() {
    let (kafka, server, topic) = stage(1).await;
    let dead = unique("dead");
    kafka
        .create_with(&dead, 1, json!({"max.message.bytes": 1_048_588 + 4096}))
        .await;
    let value = base64(String::from_iter(
        (0..120_000).map(|number| order(number).1),
    ));
    for codec in &CODECS[1..] {
        let small_enough =
            json!({"value": if *codec == "zstd" { &value } else { &value[..3 << 20] }});
        kafka
            .write(&topic, [small_enough], json!({"compression.type": codec}))
            .await;
    }
    let open = of_topic(&topic)
        .in_group(&topic)
        .with_dead_letters(1, &dead);
    let _session = Session::answering(server.channel(), open, |_| Answer::Nack);
    eventually("the commit passes them", async || {
        kafka.offsets(&topic).await == [4]
    })
    .await;
    let values = async |topic| {
        let records = kafka.read(topic).await.into_iter();
        std::collections::BTreeSet::from_iter(records.map(|record| record["value"].to_string()))
    };
    assert!(values(&dead).await == values(&topic).await);
}

#[tokio::test]
async fn groups_whose_patterns_take_each_others_dead_letters_write_one_each() {
    let (kafka, server, topic) = stage(1).await;
    let [first, second] = ["first", "second"].map(|name| format!("{topic}-{name}"));
    let mut sessions = Vec::new();
    for dead in [&first, &second] {
        kafka.create(dead, 1).await;
    }
    // Neither group reads the other's source, so each gets the other's dead letter.
    for dead in [&first, &second] {
        let source = format!("source-{dead}");
        kafka.create(&source, 1).await;
        kafka.fill(&source, [0], 1).await;
        let open =
            of_prefix(&topic).with(|open| open.topics.as_mut().unwrap().names = vec![source]);
        let open = open.in_group(dead).with_dead_letters(1, dead);
        sessions.push(Session::answering(server.channel(), open, |_| Answer::Nack));
    }
    for (session, group) in sessions.iter().zip([&first, &second]) {
        assert_eq!(
            session.notice("ALREADY_DEAD_LETTERED").await.offset,
            Some(0)
        );
        eventually("both are committed", async || {
            kafka.offsets(group).await == [1, 0, 1]
        })
        .await;
    }
    assert_eq!(
        (
            kafka.read(&first).await.len(),
            kafka.read(&second).await.len()
        ),
        (1, 1)
    );

    // A dead letter that is replayed, or read by name, is dead-lettered like any record.
    let replayed = json!({"headers": kafka.read(&first).await[0]["headers"]});
    kafka.write(&topic, [replayed], json!({})).await;
    let last = dead_letter_topic(kafka).await;
    let by_name = of_topic(&first).in_group(&last).with_dead_letters(1, &last);
    let _session = Session::answering(server.channel(), by_name, |_| Answer::Nack);
    eventually("both reach the last topic", async || {
        kafka.read(&last).await.len() == 2
    })
    .await;
}
