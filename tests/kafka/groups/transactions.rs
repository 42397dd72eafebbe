//! Commits inside transactions. An open one holds the offsets log back, so the broker is not
//! shared.

use crate::support::*;

#[tokio::test]
async fn an_open_transaction_keeps_its_group_and_an_aborted_one_never_shows() {
    let kafka = Kafka::start(&["offsets.topic.num.partitions=1"]).await;
    kafka.create("orders", 1).await;
    kafka.commit("pending", "orders", 1, "").await;
    let transaction = kafka.begin_commit("pending", "orders", 2).await;
    let server = Server::with(&kafka, &["--sweep", "pending|canary=1s"]).await;
    kafka.commit("canary", "orders", 0, "").await;
    kafka.forgets("canary").await;

    let spared = server.delete(deleting(ids(&["pending"]))).await.unwrap();
    assert_eq!(spared, [(Outcome::InUse, "GROUP_NOT_IDLE".into())]);
    assert_eq!(
        server.describe("pending").await.unwrap().committed[0].offset,
        Some(1)
    );
    let commits = async |group| {
        let log = server.log(ids(&[group])).await.unwrap().into_iter();
        Vec::from_iter(log.filter_map(|log| match log.entry? {
            Entry::OffsetCommit(commit) => commit.offset,
            _ => None,
        }))
    };
    assert_eq!(commits("pending").await, [1]);
    kafka.end(transaction, false).await;
    kafka.forgets("pending").await;

    for (offset, commits) in [(3, false), (4, true), (5, false)] {
        kafka
            .end(
                kafka.begin_commit("orders", "orders", offset).await,
                commits,
            )
            .await;
    }
    eventually("the log shows the commit", async || {
        !commits("orders").await.is_empty()
    })
    .await;
    assert_eq!(
        (commits("orders").await, commits("pending").await),
        (vec![4], vec![1])
    );
}

#[tokio::test]
async fn a_first_commit_of_a_partition_in_an_open_transaction_keeps_its_group() {
    let kafka = Kafka::start(&[]).await;
    kafka.create("orders", 2).await;
    kafka.create("other", 1).await;
    let mut transactions = Vec::new();
    for (group, pending) in [("pending-1", ("orders", 1)), ("pending-2", ("other", 0))] {
        kafka.commit(group, "orders", 0, "").await;
        transactions.push(kafka.begin_commit_of(group, pending, 0).await);
    }
    let server = Server::with(&kafka, &["--sweep", "pending-.|canary=1s"]).await;
    kafka.commit("canary", "orders", 0, "").await;
    kafka.forgets("canary").await;

    let spared = server
        .delete(deleting(ids(&["pending-1", "pending-2"])))
        .await;
    assert_eq!(
        spared.unwrap(),
        vec![(Outcome::InUse, "GROUP_NOT_IDLE".into()); 2]
    );
    for transaction in transactions {
        kafka.end(transaction, false).await;
    }
    kafka.forgets("pending").await;
}

#[tokio::test]
async fn a_session_is_told_that_it_waits_for_a_transaction_and_begins_at_its_offset() {
    let kafka = Kafka::start(&[]).await;
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 5).await;
    kafka.commit("known", "orders", 1, "").await;
    let server = Server::start(&kafka).await;
    for group in ["known", "new"] {
        let transaction = kafka.begin_commit(group, "orders", 3).await;
        let open = of_topic("orders").in_group(group).at_latest();
        let session = Session::start(server.channel(), open, true);
        session.notice("TRANSACTION_OPEN").await;
        kafka.end(transaction, true).await;
        assert_eq!(session.receives(2).await.offsets(), [3, 4]);
    }
}
