//! A session with an instance id is replaced without a rebalance.

use futures_util::future::join_all;

use super::{CLASSIC, Client, Group, Member, group::generation, shared_stage};
use crate::support::{v1::Assignor, *};

/// Restarts the follower and then the leader, in a group that also has a Java member.
pub async fn restart_in_turn(kafka: &Kafka, server: &Server, assignor: Assignor) {
    let mut group = Group::new(kafka, server).await;
    // Kafka goes on showing a static member's first client id, so a successor has the same Open.
    let [leader, follower] = ["leader", "follower"].map(|id| group.open(assignor, id));
    group.adopt(Member::session(server, leader.clone()));
    group.settles().await;
    group.adopt(Member::session(server, follower.clone()));
    let java = group.add(Client::Java, assignor).await;
    group.settles().await;
    let before = generation(server, &group.id).await;
    assert!(before.leader_id.starts_with("leader"), "{before:?}");

    for (role, open) in [("follower", follower), ("leader", leader)] {
        group.remove(&open.client_id).await;
        group.adopt(Member::session(server, open));
        group.settles().await;
        let after = generation(server, &group.id).await;
        assert_eq!(after.generation, before.generation, "{assignor:?}, {role}");
    }
    // The leader's successor has not assigned anything yet, and must now.
    group.remove(&java).await;
    group.settles().await;
    group.has_lost_nothing().await;
}

#[tokio::test]
async fn static_members_restart_without_a_rebalance() {
    let (kafka, server) = shared_stage().await;
    join_all(CLASSIC.map(|assignor| restart_in_turn(kafka, &server, assignor))).await;
}
