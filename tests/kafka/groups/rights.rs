//! A cluster whose ACLs deny the server some things.

use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn without_the_offsets_log_nothing_is_taken_for_idle_unless_the_operator_says_so() {
    let kafka = Kafka::start(&AUTHORIZER).await;
    kafka.create("orders", 1).await;
    kafka.create_idle_groups("left", "orders", 2).await;
    kafka.deny("read", "topic", "__consumer_offsets").await;
    kafka.deny("delete", "group", "left1").await;
    kafka.commit("spare", "orders", 0, "").await;

    let strict = Server::with(&kafka, &["--sweep", ".*=1s"]).await;
    strict.process.prints("the sweep rules do nothing").await;
    assert_eq!(refused(strict.log(None).await).0, Code::PermissionDenied);
    let by_pattern = strict.delete(deleting(prefixed("left"))).await.unwrap();
    assert_eq!(
        by_pattern,
        vec![(Outcome::Failed, "IDLENESS_UNKNOWN".to_owned()); 2]
    );
    let groups = strict.list_groups(None).await;
    assert_eq!(
        Vec::from_iter(groups.iter().map(|group| group.last_active_time)),
        [None; 3]
    );

    let trusting = Server::with(&kafka, &["--sweep", "left.*=2s", "--sweep-unverified"]).await;
    kafka.forgets("left0").await;
    trusting
        .process
        .prints("cannot sweep a group group=\"left1\"")
        .await;
    assert_eq!(kafka.groups("").await, ["left1", "spare"]);
    assert!(!strict.process.stderr().contains("offsets="));

    let named = strict
        .delete(deleting(ids(&["left1", "spare"])))
        .await
        .unwrap();
    assert_eq!(
        named,
        [
            (Outcome::Failed, "KAFKA_DENIED".into()),
            (Outcome::Deleted, String::new())
        ]
    );

    kafka.deny("all", "topic", "__consumer_offsets").await;
    assert_eq!(refused(strict.log(None).await).0, Code::PermissionDenied);
    assert_eq!(strict.describe("left1").await.unwrap().committed.len(), 1);
}
