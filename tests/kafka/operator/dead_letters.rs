//! `dead-letters list` and `replay`.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use itertools::Itertools;
use serde_json::{Value, json};

use super::{Stage, says};
use crate::support::*;

const LETTERS: usize = 10_000;
const BATCH: usize = 500;

#[tokio::test]
async fn ten_thousand_are_replayed_to_their_group_alone_through_an_interruption() {
    let stage = Stage::new(3).await;
    let (dead, retries) = (
        stage.new_topic("dead").await,
        stage.new_topic("retries").await,
    );
    stage.kafka.write_orders(&stage.topic, 0..LETTERS).await;
    let bystander = stage
        .other
        .worker(
            of_topic(&stage.topic)
                .in_group(&unique("bystander"))
                .at_earliest(),
        )
        .await;
    let is_mended = Arc::new(AtomicBool::new(false));
    let fails_again = |origin: &v1::PartitionOffset| origin.offset() % 100 == 0;
    let open = stage
        .open()
        .with_dead_letters(1, &dead)
        .with_retry_topic(&retries);
    let worker = Session::answering(stage.owner.channel(), open, {
        let is_mended = is_mended.clone();
        move |record| match &record.origin {
            Some(origin) if !fails_again(origin) || is_mended.load(Ordering::Relaxed) => {
                Answer::Ack
            }
            _ => Answer::Nack,
        }
    });
    let count = async || {
        let printed = stage
            .run("dead-letters list GROUP --limit 0 --format json")
            .await
            .unwrap();
        serde_json::from_str::<Value>(printed.lines().next().unwrap()).unwrap()["count"]
            .as_u64()
            .unwrap() as usize
    };
    worker.receives(LETTERS).await;
    eventually("all are dead letters", async || count().await == LETTERS).await;
    says(
        stage.run("dead-letters replay GROUP").await.unwrap(),
        &["10000, through", "nothing was changed"],
    );
    assert_eq!(stage.kafka.read(&retries).await.len(), 0);

    let mut first = Process::start(&mut stage.other.cli(&format!(
        "dead-letters replay {} --rate 400 --execute",
        stage.group
    )));
    eventually("a part is replayed", async || count().await > LETTERS + 10).await;
    first.signal("TERM");
    first.exit().await;
    // Through the other instance, which knows nothing of the first attempt.
    let again = format!("dead-letters replay {} --rate 50000 --execute", stage.group);
    says(
        stage.owner.run(&again).await.unwrap(),
        &["Replayed before", "Failed again"],
    );
    let copies = stage.kafka.read(&retries).await.len();
    assert!((LETTERS..=LETTERS + BATCH).contains(&copies), "{copies}");
    let history = worker.receives(LETTERS + copies).await;
    let (originals, replayed) = history.records.split_at(LETTERS);
    let content = |record: &v1::ConsumedRecord| {
        format!(
            "{:?}",
            (
                &record.key,
                &record.value,
                &record.headers,
                record.timestamp_ms,
                record.retries
            )
        )
    };
    let originals = BTreeSet::from_iter(
        originals
            .iter()
            .map(|((_, partition, offset), record)| (*partition, *offset, content(record))),
    );
    let origins = replayed
        .iter()
        .map(|(_, record)| (record.origin.clone().unwrap(), record));
    assert!(
        BTreeSet::from_iter(origins.clone().map(|(origin, record)| (
            origin.partition(),
            origin.offset(),
            content(record)
        ))) == originals
    );

    let failed = origins.filter(|(origin, _)| fails_again(origin)).count();
    eventually("those are dead letters again", async || {
        count().await == LETTERS + failed
    })
    .await;
    is_mended.store(true, Ordering::Relaxed);
    says(
        stage.owner.run(&again).await.unwrap(),
        &[&format!("Replayed {failed} of {failed}")],
    );
    worker.receives(LETTERS + copies + failed).await;
    says(stage.owner.run(&again).await.unwrap(), &[" 0, through"]);
    bystander.receives(LETTERS).await;
    assert_eq!(bystander.close().await.records.len(), LETTERS);
    assert_eq!(stage.kafka.read(&stage.topic).await.len(), LETTERS);
}

#[tokio::test]
async fn a_shared_topic_is_counted_by_reason_and_only_the_selection_of_one_group_is_replayed() {
    let stage = Stage::new(1).await;
    let (dead, retries) = (
        stage.new_topic("dead").await,
        stage.new_topic("retries").await,
    );
    stage.kafka.fill(&stage.topic, [0], 3).await;
    stage.kafka.fill(&dead, [0], 1).await;
    let neighbour = unique("neighbour");
    let mut sessions = Vec::new();
    for open in [
        stage.open().with_retry_topic(&retries),
        stage.open().in_group(&neighbour),
    ] {
        let session = stage.owner.open(open.with_dead_letters(1, &dead)).await;
        session.receives(3).await;
        session
            .nack([1, 3], |nack| nack.reason = "timeout\n  at line 7".into())
            .await;
        session
            .nack([2], |nack| nack.reason = "bad \u{1b}[2Jsku".into())
            .await;
        sessions.push(session);
    }
    eventually("all are stored", async || {
        stage.kafka.read(&dead).await.len() == 7
    })
    .await;
    let table = stage.run("dead-letters list GROUP").await.unwrap();
    let origin = format!("{}:0@1", stage.topic);
    says(
        table.split_whitespace().join(" "),
        &[
            &origin,
            "COUNT REASON 2 timeout 1 bad \\u{1b}[2Jsku",
            "1 records of the topic are no dead letters",
        ],
    );
    let all = stage
        .run(&format!(
            "dead-letters list --topic {dead} --origin {origin} --format json"
        ))
        .await
        .unwrap();
    let last: Value = serde_json::from_str(all.lines().nth(2).unwrap()).unwrap();
    assert_eq!(last["count"], json!(2));

    says(
        stage
            .run("dead-letters replay GROUP --to 1h --execute")
            .await
            .unwrap(),
        &[" 0, through"],
    );
    stage
        .run("dead-letters replay GROUP --reason timeout --execute")
        .await
        .unwrap();
    assert_eq!(
        sessions[0].receives(5).await.attempts()[3..],
        [(0, 0), (2, 0)]
    );
    stage.kafka.trim(&retries, 2).await;
    says(
        stage.run("dead-letters replay GROUP").await.unwrap(),
        &["3 are older than"],
    );
}
