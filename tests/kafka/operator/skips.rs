//! `groups skip`.

use serde_json::json;

use super::{Stage, says};
use crate::support::*;

#[tokio::test]
async fn a_record_is_skipped_in_flight_or_in_backoff_and_nothing_else_repeats() {
    let stage = Stage::new(1).await;
    let dead = stage.new_topic("dead").await;
    stage.kafka.fill(&stage.topic, [0], 5).await;
    let open = stage.open().with_dead_letters(10, &dead);
    let session = stage.owner.open(open.clone()).await;
    session.receives(5).await;
    session.ack([3, 5]).await;
    session
        .nack([2], |nack| {
            (nack.delay, nack.reason) = (millis(3_600_000), "no such sku".into())
        })
        .await;

    says(
        stage.skip(1, " --dead-letter").await.unwrap(),
        &["backoff", "no such sku", &dead, "nothing was changed"],
    );
    assert_eq!(stage.kafka.read(&dead).await.len(), 0);
    says(
        stage.skip(2, " --execute").await.unwrap_err(),
        &["settled already", "NOT_PENDING"],
    );
    says(
        stage.skip(99, " --execute").await.unwrap_err(),
        &["no record", "NOT_PENDING"],
    );
    stage
        .skip(1, " --dead-letter --reason malformed --execute")
        .await
        .unwrap();
    says(
        stage.skip(1, " --dead-letter --execute").await.unwrap_err(),
        &["NOT_PENDING"],
    );
    says(stage.skip(0, " --execute").await.unwrap(), &["in-flight"]);
    assert_eq!(stage.kafka.offsets(&stage.group).await, [3]);

    let letters = stage.kafka.read(&dead).await;
    let of_letters = |name| Vec::from_iter(letters.iter().map(|letter| origin(letter, name)));
    assert_eq!(of_letters("offset"), ["1"]);
    assert_eq!(
        of_letters("reason"),
        ["skipped by anonymous: malformed\nno such sku"]
    );
    let late = session
        .reply_to(Command::Ack(v1::Ack {
            ids: vec![1],
            through: 0,
            produce: Vec::new(),
        }))
        .await;
    assert_eq!(late.ignored_ids, [1]);
    let told = session.history().notices("RECORD_SKIPPED");
    assert_eq!(Vec::from_iter(told.iter().map(v1::Notice::offset)), [1, 0]);
    drop(session);
    stage.owner.has_no_sessions().await;
    assert_eq!(
        stage
            .other
            .worker(open.to_the_end())
            .await
            .finish()
            .await
            .offsets(),
        [3]
    );
    stage.owner.process.prints("destructive call").await;
}

#[tokio::test]
async fn a_record_that_is_too_large_or_paused_is_skipped_unsent() {
    let stage = Stage::new(1).await;
    let sizes = [8, 5000, 8].map(|size| json!({"partition": 0, "size": size}));
    stage.kafka.write(&stage.topic, sizes, json!({})).await;
    let session = stage
        .owner
        .worker(
            stage
                .open()
                .windowed(|window| window.max_message_bytes = 2048),
        )
        .await;
    session.notice("RECORD_TOO_LARGE").await;
    says(
        stage.skip(1, " --dead-letter").await.unwrap_err(),
        &["NO_DEAD_LETTER_TOPIC"],
    );
    says(stage.skip(1, " --execute").await.unwrap(), &["blocked"]);
    stage.commits(&[3]).await;

    stage.run("groups pause GROUP --execute").await.unwrap();
    stage.kafka.fill(&stage.topic, [0], 3).await;
    says(
        stage.skip(5, " --execute").await.unwrap_err(),
        &["reads on from offset 3"],
    );
    stage.skip(3, " --execute").await.unwrap();
    stage.run("groups resume GROUP --execute").await.unwrap();
    assert_eq!(session.receives(4).await.offsets(), [0, 2, 4, 5]);
}

#[tokio::test]
async fn a_stopped_group_keeps_its_other_acks_and_a_skip_can_be_undone() {
    let stage = Stage::new(1).await;
    let dead = stage.new_topic("dead").await;
    stage.kafka.fill(&stage.topic, [0], 6).await;
    let session = stage
        .owner
        .open(stage.open().with(|open| open.drain_timeout = millis(1)))
        .await;
    session.receives(6).await;
    session.ack([2, 4, 6]).await;
    session.close().await;
    eventually("it has left", async || {
        stage.kafka.has_no_members(&stage.group).await
    })
    .await;

    stage.skip(4, " --execute").await.unwrap();
    stage.run("groups undo GROUP --execute").await.unwrap();
    stage
        .skip(2, &format!(" --dead-letter-topic {dead} --execute"))
        .await
        .unwrap();
    stage.skip(0, " --execute").await.unwrap();
    says(stage.skip(3, "").await.unwrap_err(), &["settled already"]);
    assert_eq!(origin(&stage.kafka.read(&dead).await[0], "offset"), "2");
    assert_eq!(
        stage
            .owner
            .worker(stage.open().to_the_end())
            .await
            .finish()
            .await
            .offsets(),
        [4]
    );
}

#[tokio::test]
async fn a_native_consumer_is_neither_skipped_for_nor_paused_until_it_stops() {
    let stage = Stage::new(1).await;
    let transaction = stage.kafka.begin(&stage.topic, 1).await;
    stage.kafka.end(transaction, true).await;
    stage.kafka.commit(&stage.group, &stage.topic, 1, "").await;
    let native = stage
        .kafka
        .join(&stage.group, json!({"topic": stage.topic}))
        .await;
    stage.kafka.stabilizes_at(&stage.group, &[1]).await;
    says(
        stage.skip(2, " --execute").await.unwrap_err(),
        &["native consumer", "NATIVE_CONSUMER"],
    );
    says(
        stage.run("groups pause GROUP --execute").await.unwrap_err(),
        &["NATIVE_CONSUMER"],
    );
    native.leave().await;
    says(
        stage.run("groups pause GROUP --execute").await.unwrap_err(),
        &["native consumer cannot be paused"],
    );

    // Its commit is at the transaction's marker, or just after it.
    stage.kafka.fill(&stage.topic, [0], 2).await;
    says(
        stage.skip(3, " --execute").await.unwrap_err(),
        &["NOT_PENDING"],
    );
    stage.skip(2, " --execute").await.unwrap();
    assert_eq!(stage.kafka.offsets(&stage.group).await, [3]);
}

#[tokio::test]
async fn a_skip_holds_when_its_partition_moves_meanwhile() {
    let stage = Stage::new(1).await;
    let dead = stage.new_topic("dead").await;
    stage.kafka.fill(&stage.topic, [0], 6).await;
    let open = stage
        .open()
        .with_dead_letters(100, &dead)
        .with(|open| open.drain_timeout = millis(1));
    let mut session = stage.owner.open(open.clone()).await;
    for offset in 0..6 {
        let next = [&stage.other, &stage.owner][offset as usize % 2];
        let (skipped, moved) =
            tokio::join!(stage.skip(offset, " --dead-letter --execute"), async {
                tokio::time::sleep(std::time::Duration::from_millis(offset as u64 * 15)).await;
                session.close().await;
                next.open(open.clone()).await
            });
        skipped.unwrap();
        assert_eq!(stage.kafka.offsets(&stage.group).await, [offset + 1]);
        session = moved;
    }
    assert_eq!(stage.kafka.read(&dead).await.len(), 6);
}

#[tokio::test]
async fn a_record_in_the_retry_topic_keeps_its_origin_and_its_last_nack() {
    let stage = Stage::new(1).await;
    let (dead, retries) = (
        stage.new_topic("dead").await,
        stage.new_topic("retries").await,
    );
    stage.kafka.fill(&stage.topic, [0], 2).await;
    let open = stage
        .open()
        .with_dead_letters(10, &dead)
        .with_retry_topic(&retries);
    let session = stage.owner.open(open).await;
    session.receives(2).await;
    session.ack([1]).await;
    session
        .nack([2], |nack| nack.reason = "no such sku".into())
        .await;
    session.receives(3).await;
    stage.other.becomes(&stage.group, LagStatus::Stalled).await;
    let story = stage.run("lag GROUP --explain").await.unwrap();
    let command = story.lines().find_map(|line| {
        line.strip_prefix("Dead-letter it:")?
            .split_once("topicwire ")
    });
    stage
        .run(&format!("{} --execute", command.unwrap().1))
        .await
        .unwrap();
    says(story, &[&format!("{retries}:0@0"), "no such sku"]);
    let letter = &stage.kafka.read(&dead).await[0];
    assert_eq!(
        ["topic", "offset", "reason"].map(|name| origin(letter, name)),
        [&stage.topic, "1", "skipped by anonymous\nno such sku"]
    );
    assert!(
        !stage
            .run("lag GROUP --explain")
            .await
            .unwrap()
            .contains("groups skip")
    );
}
