//! The progress map: what a partition's next owner does not repeat.

use serde_json::json;

use crate::support::{v1::position::At, *};

const HOUR: u64 = 3_600_000;

fn acks_odd_offsets(record: &v1::ConsumedRecord) -> Answer {
    match record.offset() % 2 {
        0 => Answer::Withhold,
        _ => Answer::Ack,
    }
}

/// Leaves the group at offset 0, with the odd offsets of `count` records settled.
async fn ack_odd_offsets(server: &Server, open: v1::Open, count: usize) -> History {
    let open = open.with(|open| open.drain_timeout = millis(0));
    let open = open.windowed(|window| window.max_records = count as u32);
    let session = Session::answering(server.channel(), open, acks_odd_offsets);
    session.receives(count).await;
    session.close().await
}

async fn rest(server: &Server, topic: &str, group: &str) -> Vec<i64> {
    let open = of_topic(topic).in_group(group).to_the_end();
    server.worker(open).await.finish().await.offsets()
}

#[tokio::test]
async fn twenty_restarts_and_rebalances_repeat_nothing_and_keep_keys_in_order() {
    const RECORDS: usize = 100_000;
    let (kafka, steady, topic) = stage(4).await;
    let record = |number: usize| {
        let customer = match number % 5 {
            0 => format!("hot-{}", number % 4),
            _ => format!("customer-{}", number % 2000),
        };
        let value = json!({"order": number, "customer": customer}).to_string();
        json!({"partition": number % 4, "key": base64(customer), "value": base64(value)})
    };
    kafka
        .write(
            &topic,
            (0..RECORDS).map(record),
            json!({"compression.type": "lz4"}),
        )
        .await;
    let open = of_topic(&topic).in_group(&topic).with_backoff(&[10]);
    let open = open.with(|open| open.one_per_key = true);
    let work_log = WorkLog::of(&open);
    let fails = |number, failures| is_one_in(10, (number, failures));
    let start = |server: &Server| {
        Session::answering(server.channel(), open.clone(), work_log.worker(fails))
    };
    let mut rolled = Server::start(kafka).await;
    let mut worker = start(&rolled);
    let mut second = None;
    for round in 1..=20 {
        // The hot keys are left for the end, so the later rounds come closer together.
        work_log
            .reaches(RECORDS - RECORDS * (21 - round) * (21 - round) / 441)
            .await;
        match round % 4 {
            0 => {
                rolled.restart("TERM", async {}).await;
                rolled.ready().await;
                assert_eq!(refused(worker.end().await).1, "SHUTTING_DOWN");
                worker = start(&rolled).ready().await;
            }
            1 => second = Some(start(&steady).ready().await),
            2 => drop(second.take().unwrap().close().await),
            _ => {
                worker.close().await;
                worker = start(&rolled).ready().await;
            }
        }
    }
    work_log.reaches(RECORDS).await;
    worker.close().await;
    work_log.check();
    assert!(work_log.lateness().len() > RECORDS / 10);
    assert_eq!(kafka.offsets(&topic).await, [RECORDS as i64 / 4; 4]);
}

#[tokio::test]
async fn waiting_records_keep_their_due_times_and_counts_through_restarts() {
    let (kafka, mut server, topic) = stage(2).await;
    kafka.write_orders(&topic, 0..6000).await;
    let open = of_topic(&topic)
        .in_group(&topic)
        .with_backoff(&[1000, 4000, HOUR]);
    let open = open.windowed(|window| window.max_records = 1000);
    let work_log = WorkLog::of(&open);
    let start = |server: &Server| {
        Session::answering(
            server.channel(),
            open.clone(),
            work_log.worker(|number, _| number % 10 == 3),
        )
    };
    let mut worker = start(&server);
    work_log.reaches(5400).await;
    for retries in [0, 600, 1200] {
        eventually("they are retried", async || {
            work_log.lateness().len() >= retries
        })
        .await;
        server.restart("TERM", async {}).await;
        server.ready().await;
        worker = start(&server).ready().await;
    }
    eventually("all wait", async || {
        server.sessions().await[0].waiting_retries == 600
    })
    .await;
    work_log.check();
    assert_eq!(worker.history().records.len(), 0);

    let in_an_hour = |time: Option<prost_types::Timestamp>| {
        let left = std::time::SystemTime::try_from(time.unwrap())
            .unwrap()
            .elapsed()
            .unwrap_err();
        assert!((3400..=3601).contains(&left.duration().as_secs()), "{left}");
    };
    in_an_hour(server.sessions().await[0].next_retry_time);
    assert_eq!(server.metric("topicwire_waiting_retries").await, 600);
    let described = server.describe(&topic).await.unwrap().retries;
    assert_eq!(
        described.iter().map(|retries| retries.count).sum::<i64>(),
        600
    );
    in_an_hour(described[0].next_retry_time);
    let lag = server.lag(&topic).await;
    let unread = lag.partitions.iter().map(v1::PartitionLag::unread);
    assert_eq!((lag.waiting_retries, unread.sum::<i64>()), (600, 600));
    for (command, heading) in [
        ("sessions", "RETRIES"),
        (&format!("groups describe {topic}"), "WAITING RETRIES"),
    ] {
        let (_, table) = Process::run(&mut server.cli(command), b"").await;
        assert!(
            table
                .stdout()
                .iter()
                .any(|line| line.contains(heading) && line.contains("NEXT DUE"))
        );
    }
}

#[tokio::test]
async fn after_a_kill_what_was_acked_before_the_last_commit_does_not_repeat() {
    let (kafka, mut server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..100).await;
    let open = of_partitions(&topic, &[0]).in_group(&topic);
    let session = Session::answering(server.channel(), open.clone(), acks_odd_offsets);
    session.receives(100).await;
    session.commit().await;
    server.restart("KILL", async {}).await;
    server.ready().await;
    let again = server.worker(open.to_the_end()).await.finish().await;
    assert_eq!(again.offsets(), Vec::from_iter((0..100).step_by(2)));
}

#[tokio::test]
async fn a_native_consumer_takes_over_and_hands_back_without_a_loss() {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..100).await;
    ack_odd_offsets(&server, of_topic(&topic).in_group(&topic), 100).await;
    let native = kafka.join(&topic, json!({"topic": topic})).await;
    eventually("it has read all", async || native.seen().await.len() == 100).await;
    native.leave().await;
    kafka.write_orders(&topic, 100..110).await;
    assert_eq!(
        rest(&server, &topic, &topic).await,
        Vec::from_iter(100..110)
    );
}

#[tokio::test]
async fn metadata_that_is_damaged_or_for_another_offset_skips_nothing() {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..100).await;
    ack_odd_offsets(&server, of_topic(&topic).in_group(&topic), 100).await;
    let (_, sound) = kafka.commits(&topic).await.into_values().next().unwrap();
    let middle = sound.find("map=").unwrap() + 16;
    let other = if sound[middle..].starts_with('A') {
        "B"
    } else {
        "A"
    };
    let cases = [
        (0, sound.clone(), 50),
        (0, format!("{sound} later=1"), 50),
        (2, sound.clone(), 98),
        (2, sound.replace("map=0:", "map=2:"), 98),
        (0, sound[..sound.len() - 2].to_owned(), 100),
        (
            0,
            format!("{}{other}{}", &sound[..middle], &sound[middle + 1..]),
            100,
        ),
        (0, sound.replace("topicwire/1", "topicwire/2"), 100),
        (0, sound.replace("map=", "map2="), 100),
        (0, "bgAAAAEAAAAC é".to_owned(), 100),
    ];
    for (offset, metadata, expected) in cases {
        let group = unique("group");
        kafka.commit(&group, &topic, offset, &metadata).await;
        assert_eq!(
            rest(&server, &topic, &group).await.len(),
            expected,
            "{metadata}"
        );
    }
}

#[tokio::test]
async fn a_seek_or_a_reset_to_the_same_offset_clears_the_map() {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..10).await;
    let [sought, reset] = ["group"; 2].map(unique);
    for group in [&sought, &reset] {
        ack_odd_offsets(&server, of_topic(&topic).in_group(group), 10).await;
    }
    let open = of_topic(&topic)
        .in_group(&sought)
        .with(|open| open.start_paused = true);
    let session = server.open(open).await;
    let offsets = vec![offset_in(&topic, 0, 0)];
    let seek = v1::Seek {
        offsets,
        ..Default::default()
    };
    session.ask(Command::Seek(seek)).await.unwrap();
    session.close().await;
    let request = v1::ResetOffsetsRequest {
        position: at(At::Earliest(true)),
        ..resetting(&reset)
    };
    server.reset(request).await.unwrap();
    for group in [&sought, &reset] {
        assert_eq!(rest(&server, &topic, group).await.len(), 10);
    }
}

#[tokio::test]
async fn a_partition_stops_before_its_map_is_full_and_loses_no_ack() {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..60_000).await;
    let open = of_topic(&topic).in_group(&topic).with_backoff(&[HOUR]);
    let work_log = WorkLog::of(&open);
    let fails = |number, _| is_one_in(4, number);
    let open = open.windowed(|window| window.max_records = 5000);
    let first = Session::answering(server.channel(), open.clone(), work_log.worker(fails));
    first.notice("PROGRESS_MAP_FULL").await;
    let history = first.close().await;
    assert_eq!(history.notices("PROGRESS_NOT_STORED"), []);
    assert!((5000..20_000).contains(&history.records.len()));
    let second = Session::answering(server.channel(), open, work_log.worker(fails));
    second.notice("PROGRESS_MAP_FULL").await;
    second.close().await;
    work_log.check();
}

#[tokio::test]
async fn a_window_too_large_for_the_map_is_filled_and_the_repeats_are_announced() {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..50_000).await;
    let open = of_topic(&topic)
        .in_group(&topic)
        .with(|open| open.drain_timeout = millis(0));
    let session = server
        .open(open.windowed(|window| window.max_records = 50_000))
        .await;
    session.receives(50_000).await;
    let acked = Vec::from_iter((1..=50_000).filter(|&id| is_one_in(2, id)));
    session.ack(acked.clone()).await;
    let notice = session
        .close()
        .await
        .notices("PROGRESS_NOT_STORED")
        .pop()
        .unwrap();
    let repeats = rest(&server, &topic, &topic).await.len() - (50_000 - acked.len());
    assert!((1..15_000).contains(&repeats), "{repeats}");
    assert!(
        notice
            .problem
            .unwrap()
            .message
            .contains(&format!("repeat {repeats} records"))
    );
}

/// Leaves a stopped group whose commit has under 200 bytes to spare. Returns what is not acked.
async fn fill_map(kafka: &Kafka, server: &Server, topic: &str) -> Vec<i64> {
    const RECORDS: u64 = 23_000;
    kafka.fill(topic, [0], RECORDS as usize).await;
    let open = of_topic(topic).in_group(topic);
    let open = open.with(|open| open.drain_timeout = millis(0));
    let open = open.windowed(|window| window.max_records = RECORDS as u32);
    let session = server.open(open).await;
    session.receives(RECORDS as usize).await;
    let is_acked = |id: &u64| *id > 2 && is_one_in(2, id);
    session.ack((1..=RECORDS).filter(is_acked)).await;
    assert_eq!(session.close().await.notices("PROGRESS_NOT_STORED"), []);
    let (_, metadata) = kafka.commits(topic).await.into_values().next().unwrap();
    assert!(metadata.len() > 4096 - 200, "{}", metadata.len());
    let unacked = (1..=RECORDS).filter(|id| !is_acked(id));
    unacked.map(|id| id as i64 - 1).collect()
}

#[tokio::test]
async fn a_command_in_a_stopped_group_keeps_a_nearly_full_map_or_is_refused() {
    let (kafka, server, topic) = stage(1).await;
    let unacked = fill_map(kafka, &server, &topic).await;
    let run = async |words: &str| {
        let words = format!("groups {words} {topic} --execute");
        server.run(&words).await
    };
    let is_refused = async |words: &str| {
        let before = kafka.commits(&topic).await;
        let refusal = run(words).await.unwrap_err();
        assert!(refusal.contains("PROGRESS_MAP_FULL"), "{refusal}");
        assert_eq!(kafka.commits(&topic).await, before);
    };
    let pause = |length| format!("pause --reason {}", "x".repeat(length));
    let skip = format!("skip --topic {topic} --partition 0 --offset 1");
    is_refused(&pause(200)).await;

    // This pause leaves too little room for the mark of a skip.
    let (_, metadata) = kafka.commits(&topic).await.into_values().next().unwrap();
    run(&pause((4096 - metadata.len() - 45) * 3 / 4))
        .await
        .unwrap();
    is_refused(&skip).await;
    run("reset --to 0").await.unwrap();
    is_refused("undo").await;
    run("resume").await.unwrap();
    run("undo").await.unwrap();
    run(&skip).await.unwrap();
    let expected = Vec::from_iter(unacked.into_iter().filter(|&offset| offset != 1));
    assert!(rest(&server, &topic, &topic).await == expected);
}

#[tokio::test]
async fn a_broker_that_takes_little_metadata_costs_repeats_and_never_a_commit() {
    let kafka = Kafka::start(&["offset.metadata.max.bytes=20"]).await;
    let server = Server::start(&kafka).await;
    kafka.create("orders", 1).await;
    kafka.write_orders("orders", 0..10).await;
    for (group, open) in [
        ("member", of_topic("orders")),
        ("manual", of_partitions("orders", &[0])),
    ] {
        let open = open
            .in_group(group)
            .with(|open| open.drain_timeout = millis(0));
        let session = server.open(open).await;
        session.receives(10).await;
        session.ack([1, 2, 3, 7, 8]).await;
        session.commit().await;
        assert_eq!(kafka.offsets(group).await, [3]);
        let notice = session
            .close()
            .await
            .notices("PROGRESS_NOT_STORED")
            .pop()
            .unwrap();
        assert!(notice.problem.unwrap().message.contains("repeat 2 records"));
        assert_eq!(rest(&server, "orders", group).await, Vec::from_iter(3..10));
    }
}
