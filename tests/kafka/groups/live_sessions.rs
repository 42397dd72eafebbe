//! Groups that have no members, and a session that commits for them without joining.

use crate::support::{v1::position::At, *};

#[tokio::test]
async fn a_sweep_rule_spares_a_live_session_and_takes_its_group_once_it_closes() {
    let (kafka, _, topic) = stage(1).await;
    let prefix = unique("group");
    let [live, canary] = ["live", "canary"].map(|name| format!("{prefix}-{name}"));
    let server = Server::with(kafka, &["--sweep", &format!("{prefix}-.*=1s")]).await;
    let session = server
        .worker(of_partitions(&topic, &[0]).in_group(&live))
        .await;
    for _ in 0..2 {
        kafka.commit(&canary, &topic, 0, "").await;
        kafka.forgets(&canary).await;
    }
    assert!(!server.was_ever_deleted(&live).await);
    session.close().await;
    kafka.forgets(&live).await;
}

#[tokio::test]
async fn a_live_sessions_offsets_are_neither_reset_nor_deleted() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    kafka.fill(&topic, [0, 1], 3).await;
    // The session has nothing new to commit.
    kafka.commit(&group, &topic, 3, "").await;
    let session = server
        .worker(of_partitions(&topic, &[0]).in_group(&group))
        .await;
    session.commit().await;
    let rewind = |partitions: &[i32]| v1::ResetOffsetsRequest {
        partitions: listed(&topic, partitions),
        position: at(At::Earliest(true)),
        ..resetting(&group)
    };
    assert_eq!(
        refused(server.reset(rewind(&[0, 1])).await).1,
        "GROUP_HAS_MEMBERS"
    );
    let spared = server.delete(deleting(ids(&[&group]))).await.unwrap();
    assert_eq!(spared, [(Outcome::InUse, "GROUP_HAS_MEMBERS".into())]);
    let forget = v1::DeleteOffsetsRequest {
        group_id: group.clone(),
        topics: Some(names(&[&topic])),
        ..Default::default()
    };
    let forgotten = server
        .groups()
        .delete_offsets(forget)
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        (forgotten.deleted.len(), &*forgotten.problems[0].reason),
        (0, "TOPIC_IN_USE")
    );
    server.reset(rewind(&[1])).await.unwrap();
    assert_eq!(kafka.offsets(&group).await, [3, 0]);

    session.close().await;
    server.reset(rewind(&[0])).await.unwrap();
    assert_eq!(kafka.offsets(&group).await, [0, 0]);
}
