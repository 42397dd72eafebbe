//! Commits inside transactions. An open one holds the offsets log back, so the broker is not shared.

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
        Vec::from_iter(log.filter_map(|it| match it.entry? {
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
