//! Mistakes get a clear answer, and change nothing.

use tonic::Code;
use tonic_types::StatusExt;

use crate::support::{v1::position::At, *};

#[tokio::test]
async fn a_wrong_open_is_refused_with_its_field() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let good = || of_topic(&topic).in_group(&group);
    let filter = |filter| good().with(|open| open.topics = Some(filter));
    let offset = v1::PartitionOffset {
        topic: topic.clone(),
        partition: Some(0),
        ..Default::default()
    };
    for (open, field, words) in [
        (
            filter(matching("*test")),
            "topics.pattern",
            "Did you mean `.*test`?",
        ),
        (
            filter(matching(&"a".repeat(20_000))),
            "topics.pattern",
            "at most 16384",
        ),
        (
            filter(matching(&"(".repeat(9000))),
            "topics.pattern",
            "not a regular expression",
        ),
        (filter(matching("")), "topics", "empty"),
        (
            good().windowed(|it| it.min_records = 8),
            "window.min_records",
            "needs `auto`",
        ),
        (
            good().in_queue(&group).windowed(|it| it.auto = true),
            "window.auto",
            "set `max_records`",
        ),
        (
            filter(names(&["orders.*"])),
            "topics.names",
            "not a topic name",
        ),
        (
            filter(names(&["a"; 10_001])),
            "topics.names",
            "limit of 10000",
        ),
        (
            good().with(|open| open.topics = None),
            "topics",
            "set `topics` or `partitions`",
        ),
        (
            good().with(|open| open.partitions = listed(&topic, &[0])),
            "partitions",
            "not both",
        ),
        (
            of_partitions(&topic, &[-1]),
            "partitions.partition",
            "negative",
        ),
        (good().in_group(""), "group.id", "required"),
        (good().broadcast(""), "broadcast.prefix", "required"),
        (
            good().in_group("orders.broadcast"),
            "group.id",
            "kept for broadcasts",
        ),
        (good().starting(At::Latest(false)), "start", "to true"),
        (
            good().with(|open| open.ack_mode = 9),
            "ack_mode",
            "unknown value 9",
        ),
        (
            good().with(|open| open.drain_timeout = millis(21_000)),
            "drain_timeout",
            "limit of 20s",
        ),
        (
            good().windowed(|window| window.max_records = u32::MAX),
            "window.max_records",
            "limit of 1000000",
        ),
        (
            good().windowed(|window| window.max_bytes = u64::MAX),
            "window.max_bytes",
            "limit",
        ),
        (
            good().windowed(|window| window.ack_timeout = millis(0)),
            "window.ack_timeout",
            "above zero",
        ),
        (
            good().with(|open| open.start_offsets = vec![offset.clone()]),
            "start_offsets",
            "with `group`",
        ),
        (
            of_topic(&topic).with(|open| open.start_offsets = vec![offset.clone()]),
            "start_offsets.offset",
            "required",
        ),
    ] {
        let status = server.refusal(open).await;
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::InvalidArgument, "INVALID_ARGUMENT")
        );
        assert!(status.message().contains(words), "{status}");
        let violations = status.get_details_bad_request().unwrap().field_violations;
        assert_eq!(violations[0].field, format!("open.{field}"));
    }
    for (open, expected) in [
        (of_partitions(&topic, &[0, 7]), "PARTITION_NOT_FOUND"),
        (of_partitions("absent", &[0]), "TOPIC_NOT_FOUND"),
    ] {
        let status = server.refusal(open.in_group(&group)).await;
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::NotFound, expected)
        );
    }
    assert!(!kafka.names("groups").await.contains(&group));
}

#[tokio::test]
async fn a_command_before_open_ends_the_call() {
    let server = Server::start(Kafka::shared().await).await;
    let session = Session::begin_with(server.channel(), Command::Commit(v1::Commit {}), false);
    let status = session.end().await.unwrap_err();
    assert_eq!(
        (status.code(), &*reason(&status)),
        (Code::InvalidArgument, "NOT_OPEN")
    );
}

#[tokio::test]
async fn a_refused_command_gets_a_reply_and_changes_nothing() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 3).await;
    let session = server.open(of_topic(&topic).in_group(&group)).await;
    session.receives(3).await;
    let ack = |ids: &[u64], through| {
        Command::Ack(v1::Ack {
            ids: ids.into(),
            through,
            produce: Vec::new(),
        })
    };
    for (command, expected) in [
        (ack(&[1, 4], 0), "UNKNOWN_ID"),
        (ack(&[0, 1], 0), "UNKNOWN_ID"),
        (ack(&[1], u64::MAX), "UNKNOWN_ID"),
        (Command::Open(of_topic(&topic)), "ALREADY_OPEN"),
        (Command::Resubscribe(Default::default()), "INVALID_ARGUMENT"),
        (Command::Seek(Default::default()), "INVALID_ARGUMENT"),
        (Command::Pause(Default::default()), "INVALID_ARGUMENT"),
        (Command::Resume(Default::default()), "INVALID_ARGUMENT"),
    ] {
        assert_eq!(session.ask(command).await, Err(expected.into()));
    }
    assert_eq!(
        session.resubscribe(of_partitions(&topic, &[0])).await,
        Err("INVALID_ARGUMENT".into())
    );
    session.send(ack(&[99], 0), "").await;
    let unasked =
        |event: &Event| matches!(event, Event::Reply(reply) if reply.command_id.is_empty());
    session
        .until("a Reply without an id", |history| history.has(unasked))
        .await;
    session.commit().await;
    assert_eq!(kafka.offsets(&group).await, [0]);

    let manual = server.open(of_partitions(&topic, &[0])).await;
    assert_eq!(
        manual.resubscribe(of_partitions(&topic, &[1])).await,
        Err("PARTITION_NOT_FOUND".into())
    );
    kafka.fill(&topic, [0], 1).await;
    assert_eq!(manual.receives(1).await.offsets(), [3]);
}

#[tokio::test]
async fn a_glob_and_a_missing_name_each_get_a_notice() {
    let (_, server, topic) = stage(1).await;
    let filter = v1::TopicFilter {
        names: vec!["absent".into()],
        pattern: format!("{}*", topic.replace("topic", "t?pic")),
        ..Default::default()
    };
    let open = v1::Open::default().with(|open| open.topics = Some(filter));
    for open in [open.clone(), open.in_group(&unique("group"))] {
        let session = server.open(open).await;
        let advice = session
            .notice("PATTERN_LOOKS_LIKE_GLOB")
            .await
            .problem
            .unwrap();
        assert!(advice.message.contains(&format!("would match {topic}")));
        assert_eq!(session.notice("TOPIC_NOT_FOUND").await.topic, "absent");
    }
}

#[tokio::test]
async fn sessions_beyond_the_limit_are_refused_until_one_ends() {
    let kafka = Kafka::shared().await;
    let server = Server::with(kafka, &["--max-sessions", "1"]).await;
    let session = server.open(of_topic("absent")).await;
    let status = server.refusal(of_topic("absent")).await;
    assert_eq!(
        (status.code(), &*reason(&status)),
        (Code::ResourceExhausted, "TOO_MANY_SESSIONS")
    );
    assert!(status.get_details_retry_info().is_some());
    session.close().await;
    eventually("there is room", async || {
        Session::start(server.channel(), of_prefix("absent").to_the_end(), false)
            .end()
            .await
            .is_ok()
    })
    .await;
}

#[tokio::test]
async fn serve_explains_wrong_settings_and_a_busy_port() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap();
    let nowhere = format!("127.0.0.1:{}", free_port());
    for (variable, value, words) in [
        (
            "TOPICWIRE_KAFKA_OPTION",
            "enable.auto.commit=true\r\nno.such=1",
            &["never acked", "no.such"][..],
        ),
        ("TOPICWIRE_BOOTSTRAP_SERVER", "kafka", &["HOST:PORT"]),
        ("TOPICWIRE_MAX_SESSIONS", "0", &["--max-sessions"]),
        (
            "TOPICWIRE_LISTEN",
            &taken.to_string(),
            &["choose another with --listen"],
        ),
    ] {
        let mut command = topicwire();
        command
            .arg("serve")
            .env("TOPICWIRE_BOOTSTRAP_SERVER", &nowhere)
            .env(variable, value);
        let (succeeded, process) = Process::run(&mut command, b"").await;
        assert!(
            !succeeded && words.iter().all(|word| process.stderr().contains(word)),
            "{variable}"
        );
    }
}

#[tokio::test]
async fn an_id_that_kafka_would_get_as_another_string_is_refused() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    for space in [" ", "\t", "\n", "\u{b}", "\u{c}", "\r"] {
        let id = format!("{space}{group}");
        for open in [
            of_topic(&topic).in_group(&id),
            of_topic(&topic).broadcast(&id),
        ] {
            assert_eq!(reason(&server.refusal(open).await), "INVALID_ARGUMENT");
        }
    }
    for id in [format!("{group}\0x"), "x".repeat(40_000)] {
        let request = v1::GetLagRequest {
            groups: ids(&[&id]),
            ..Default::default()
        };
        let mut lag = v1::lag_service_client::LagServiceClient::new(server.channel());
        assert_eq!(refused(lag.get_lag(request).await).1, "INVALID_ARGUMENT");
    }
    // Any other id is the same for the member, its commits and the admin calls.
    kafka.fill(&topic, [0], 1).await;
    for id in [
        format!("{group} "),
        format!("\u{a0}{group}"),
        format!("{group}%s,=\n\"é"),
    ] {
        server
            .worker(of_topic(&topic).in_group(&id).to_the_end())
            .await
            .finish()
            .await;
        assert_eq!(kafka.offsets(&id).await, [1]);
    }
    assert!(!kafka.names("groups").await.contains(&group));
}
