//! `groups undo`, and the dry run of a reset while the group runs.

use serde_json::json;

use super::{Stage, says};
use crate::support::*;

#[tokio::test]
async fn resets_and_deletions_are_undone_by_an_instance_that_did_not_make_them() {
    let stage = Stage::new(2).await;
    let (kafka, group) = (stage.kafka, &stage.group);
    kafka.fill(&stage.topic, [0, 1], 5).await;
    let open = stage.open().with(|open| open.drain_timeout = millis(1));
    let session = stage.owner.open(open.clone()).await;
    let history = session.receives(10).await;
    let acked = history.records.iter().filter(|(place, _)| place.2 != 2);
    session.ack(acked.map(|(_, record)| record.id)).await;
    session.commit().await;
    let plan = stage.run("groups reset GROUP --to latest").await.unwrap();
    says(
        plan,
        &["would be refused now", "GROUP_HAS_MEMBERS", "2    5"],
    );
    says(
        stage
            .run("groups reset GROUP --to latest --execute")
            .await
            .unwrap_err(),
        &["GROUP_HAS_MEMBERS"],
    );
    session.close().await;
    eventually("it has left", async || kafka.has_no_members(group).await).await;

    let undo = async |operation| {
        let before = kafka.offsets(group).await;
        assert_ne!(before, [2, 2]);
        says(
            stage.run("groups undo GROUP").await.unwrap(),
            &[operation, "nothing was changed"],
        );
        assert_eq!(kafka.offsets(group).await, before);
        stage.run("groups undo GROUP --execute").await.unwrap();
        assert_eq!(kafka.offsets(group).await, [2, 2]);
    };
    kafka
        .groups_tool(&format!(
            "--reset-offsets --group {group} --all-topics --to-earliest --execute"
        ))
        .await;
    undo("commit from outside").await;
    stage
        .owner
        .run(&format!("groups reset {group} --to latest --execute"))
        .await
        .unwrap();
    undo("the reset").await;
    stage
        .owner
        .run(&format!(
            "groups delete-offsets {group} --topic {} --execute",
            stage.topic
        ))
        .await
        .unwrap();
    undo("the deletion").await;
    kafka
        .groups_tool(&format!("--delete --group {group}"))
        .await;
    undo("the deletion").await;
    assert_eq!(
        stage
            .owner
            .worker(open.to_the_end())
            .await
            .finish()
            .await
            .offsets(),
        [2, 2]
    );
}

#[tokio::test]
async fn what_compaction_has_removed_is_not_guessed() {
    let kafka = Kafka::start(&[
        "offsets.topic.num.partitions=1",
        "log.cleaner.backoff.ms=100",
    ])
    .await;
    let server = Server::start(&kafka).await;
    kafka.create("t", 1).await;
    kafka.fill("t", [0], 9).await;
    let groups = ["deleted", "reset", "went-on"];
    for group in groups {
        kafka.commit(group, "t", 4, "").await;
    }
    says(
        server.run("groups undo reset").await.unwrap_err(),
        &["NOTHING_TO_UNDO"],
    );
    for words in [
        "delete deleted",
        "reset reset --to 9",
        "reset went-on --to 9",
    ] {
        server
            .run(&format!("groups {words} --execute"))
            .await
            .unwrap();
    }
    kafka.commit("went-on", "t", 8, "").await;
    for group in groups {
        server.run(&format!("groups undo {group}")).await.unwrap();
    }

    let settings = json!({"segment.ms": 100, "min.cleanable.dirty.ratio": 0});
    kafka
        .ask(json!({"op": "configure", "topic": "__consumer_offsets", "settings": settings}))
        .await;
    eventually("the log is compacted", async || {
        kafka.commit("busy", "t", 1, "").await;
        let log = server.log(ids(&groups)).await.unwrap();
        log.iter()
            .filter(|logged| matches!(logged.entry, Some(Entry::OffsetCommit(_))))
            .count()
            == 2
    })
    .await;
    for group in ["deleted", "went-on"] {
        says(
            server
                .run(&format!("groups undo {group} --execute"))
                .await
                .unwrap_err(),
            &["compaction", "HISTORY_REMOVED"],
        );
    }
    assert_eq!(kafka.offsets("went-on").await, [8]);
    server.run("groups undo reset --execute").await.unwrap();
    assert_eq!(kafka.offsets("reset").await, [4]);
}
