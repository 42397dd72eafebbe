//! Exactly once, with Java's read-committed consumer as the witness.

mod faults;

use std::cell::Cell;

use itertools::Itertools;
use serde_json::json;
use tonic::Code;

use crate::support::*;

async fn topic(kafka: &Kafka, stem: &str, partitions: i32) -> String {
    let name = unique(stem);
    kafka.create(&name, partitions).await;
    name
}

/// Copies orders until `done`. Every 100th fails once, and order 7 always.
async fn copy_all(server: &Server, open: &v1::Open, output: &str, done: impl Future<Output = ()>) {
    let answer = |record: &v1::ConsumedRecord| match order_number(record) {
        number if number == 7 || number % 100 == 0 && record.retries == 0 => {
            Command::Nack(v1::Nack {
                ids: vec![record.id],
                ..Default::default()
            })
        }
        _ => ack_with(vec![record.id], output, vec![copy_of(record)]),
    };
    shuffling(server.channel(), open.clone(), done, answer)
        .await
        .unwrap();
}

#[tokio::test]
async fn outputs_retries_and_dead_letters_come_once_through_rebalances_with_each_assignor() {
    const COUNT: usize = 3000;
    for (assignor, is_keyed) in [
        (v1::Assignor::CooperativeSticky, true),
        (v1::Assignor::Range, false),
        (v1::Assignor::Broker, false),
    ] {
        let (kafka, server, input) = stage(4).await;
        let output = topic(kafka, "output", 3).await;
        let [dead, retries] = [
            topic(kafka, "dead", 1).await,
            topic(kafka, "retries", 1).await,
        ];
        let open = of_topic(&input)
            .in_group_by(&input, assignor)
            .transactional();
        let open = open.with_dead_letters(3, &dead).with_backoff(&[20]);
        let open = match is_keyed {
            true => open.with(|open| open.one_per_key = true),
            false => open.with_retry_topic(&retries),
        };
        let is_written = Cell::new(false);
        let visitors = async {
            for third in 0..3 {
                let visit = async {
                    kafka
                        .write_orders(&input, third * COUNT / 3..(third + 1) * COUNT / 3)
                        .await;
                };
                copy_all(&server, &open, &output, visit).await;
            }
            is_written.set(true);
        };
        let is_done = eventually("all are copied", async || {
            is_written.get()
                && kafka.order_numbers(&output).await.len() >= COUNT - 1
                && !kafka.read(&dead).await.is_empty()
        });
        tokio::join!(copy_all(&server, &open, &output, is_done), visitors);

        let found = kafka.order_numbers(&output).await;
        let expected = Vec::from_iter((0..COUNT).filter(|&number| number != 7));
        assert_eq!(Vec::from_iter(found.iter().copied().sorted()), expected);
        assert_eq!(kafka.order_numbers(&dead).await, [7]);
        let by_key = found
            .into_iter()
            .into_group_map_by(|&number| order(number).0);
        assert!(!is_keyed || by_key.values().all(|numbers| numbers.is_sorted()));
    }
}

#[tokio::test]
async fn committed_means_that_readers_see_the_outputs_where_java_would_put_them() {
    let (kafka, _, input) = stage(5).await;
    kafka.write_orders(&input, 0..50).await;
    for codec in CODECS {
        let server = Server::with(kafka, &["-X", &format!("compression.type={codec}")]).await;
        let output = topic(kafka, "output", 5).await;
        let session = server
            .open(of_topic(&input).in_group(&output).transactional())
            .await;
        let history = session.receives(50).await;
        let (ids, records) = (history.records.iter())
            .map(|(_, record)| (record.id, copy_of(record)))
            .unzip();
        session.send(ack_with(ids, &output, records), "").await;
        let is_moved = |event: &Event| matches!(event, Event::Committed(committed) if committed.offsets.iter().any(|at| at.offset() > 0));
        session
            .until("Committed", |history| history.has(is_moved))
            .await;
        assert_eq!(kafka.offsets(&output).await.iter().sum::<i64>(), 50);
        let contents = async |topic| {
            let records = kafka.read(topic).await.into_iter();
            let fields = records.map(|record| {
                ["partition", "key", "value", "headers"].map(|name| record[name].to_string())
            });
            Vec::from_iter(fields.sorted())
        };
        assert_eq!(contents(&output).await, contents(&input).await);
    }
}

#[tokio::test]
async fn an_ack_whose_second_output_is_refused_leaves_no_first() {
    let (kafka, server, input) = stage(1).await;
    let [output, compacted] = ["output", "compacted"].map(unique);
    kafka.create(&output, 1).await;
    kafka
        .create_with(&compacted, 1, json!({"cleanup.policy": "compact"}))
        .await;
    kafka.write_orders(&input, 0..3).await;
    let open = of_topic(&input)
        .in_group(&input)
        .transactional()
        .with_backoff(&[60_000]);
    let session = server.open(open).await;
    for (_, record) in session.receives(3).await.records {
        let mut ack = ack_with(vec![record.id], &output, vec![copy_of(&record)]);
        if let (Command::Ack(ack), 1) = (&mut ack, record.offset()) {
            let (topic, records) = (compacted.clone(), vec![v1::NewRecord::default()]);
            ack.produce.push(v1::ProduceRequest {
                encode: None,
                topic,
                records,
            });
        }
        session.send(ack, "").await;
    }
    assert_eq!(session.notice("OUTPUT_FAILED").await.offset, Some(1));
    session.commit().await;
    assert_eq!(kafka.order_numbers(&output).await, [0, 2]);
    assert_eq!(kafka.offsets(&input).await, [1]);
}

#[tokio::test]
async fn a_frozen_owner_is_fenced_and_its_outputs_never_show() {
    let (kafka, frozen, input) = stage(1).await;
    let output = topic(kafka, "output", 1).await;
    kafka.write_orders(&input, 0..2).await;
    let open = of_topic(&input).in_group(&input).transactional();
    let zombie = frozen.open(open.clone()).await;
    let history = zombie.receives(2).await;
    let ack = |id| {
        ack_with(
            vec![id],
            &output,
            vec![copy_of(&history.records[id as usize - 1].1)],
        )
    };
    zombie.send(ack(2), "").await;
    zombie.commit().await;
    frozen.process.signal("STOP");
    zombie.send(ack(1), "").await;
    zombie.flushed().await;

    let server = Server::start(kafka).await;
    let next_owner = Session::start(server.channel(), open, false);
    let inherited = next_owner.receives(1).await;
    assert_eq!(inherited.offsets(), [0]);
    next_owner.send(ack(1), "").await;
    next_owner.commit().await;
    frozen.process.signal("CONT");
    zombie
        .until("it has lost", |history| {
            history.end.is_some() || history.revocations() == [true]
        })
        .await;
    assert_eq!(kafka.order_numbers(&output).await, [1, 0]);
}

#[tokio::test]
async fn an_unknown_outcome_ends_the_session_and_the_next_goes_by_what_kafka_has() {
    let (kafka, proxy) = Kafka::behind_proxy().await;
    for topic in ["input", "output"] {
        kafka.create(topic, 1).await;
    }
    kafka.write_orders("input", 0..2).await;
    let server = Server::serving(&["--bootstrap-server", &proxy.address]).await;
    let open = of_topic("input").in_group("copier").transactional();
    let session = server.open(open.clone()).await;
    let history = session.receives(2).await;
    session.commit().await;
    proxy.set(LinkState {
        loses_replies_to: Some(END_TXN),
        ..LinkState::default()
    });
    session
        .send(
            ack_with(vec![2], "output", vec![copy_of(&history.records[1].1)]),
            "",
        )
        .await;
    let ending = session.end().await.unwrap_err();
    assert!(
        reason(&ending) == "COMMIT_FAILED" && ending.message().contains("may or may not"),
        "{ending}"
    );
    proxy.set(LinkState::default());
    assert_eq!(
        server
            .worker(open.to_the_end())
            .await
            .finish()
            .await
            .offsets(),
        [0]
    );
    assert_eq!(kafka.order_numbers("output").await, [1]);
}

#[tokio::test]
async fn a_transaction_that_cannot_apply_is_refused_by_name() {
    let (_, server, input) = stage(1).await;
    let member = of_topic(&input).in_group(&input);
    for open in [
        of_topic(&input),
        of_topic(&input).broadcast("any"),
        of_partitions(&input, &[0]).in_group(&input),
        member
            .clone()
            .with(|open| open.ack_mode = v1::AckMode::Auto.into()),
        member.with(|open| open.read_uncommitted = true),
    ] {
        let refusal = server.refusal(open.transactional()).await;
        assert!(
            refusal.code() == Code::InvalidArgument && refusal.message().contains("transactional"),
            "{refusal}"
        );
    }
}
