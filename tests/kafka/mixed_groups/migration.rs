//! A live classic group moves to KIP-848 when such a member joins, and back when the last leaves.

use tonic::Code;

use super::{Client, Group, shared_stage};
use crate::support::{v1::Assignor, *};

/// A group whose members have been through a rebalance with partitions to claim.
async fn rebalanced<'a>(kafka: &'a Kafka, server: &'a Server, leader: Client<'_>) -> Group<'a> {
    let mut group = Group::new(kafka, server).await;
    for client in [leader, Client::Topicwire(server)] {
        group.add(client, Assignor::Unspecified).await;
        let description = group.settles().await;
        assert_eq!(description["type"], "Classic");
        assert_eq!(description["assignor"], "cooperative-sticky");
    }
    group
}

#[tokio::test]
async fn a_group_of_default_sessions_moves_to_kip_848_and_back() {
    let (kafka, server) = shared_stage().await;
    let ours = Client::Topicwire(&server);
    let moves = async |clients: [Client; 2]| {
        let mut group = rebalanced(kafka, &server, ours).await;
        let mut newcomers = Vec::new();
        for client in clients {
            newcomers.push(group.add(client, Assignor::Broker).await);
            assert_eq!(group.settles().await["type"], "Consumer");
        }
        for (name, type_after) in newcomers.iter().zip(["Consumer", "Classic"]) {
            group.remove(name).await;
            assert_eq!(group.settles().await["type"], type_after);
        }
        // One of the first two sessions now has to lead again.
        group.add(ours, Assignor::Unspecified).await;
        assert_eq!(group.settles().await["type"], "Classic");
        group.has_lost_nothing().await;
    };
    tokio::join!(moves([ours, Client::Java]), moves([Client::Java, ours]));
}

/// librdkafka's leader puts user data in the assignments, which Kafka cannot convert.
#[tokio::test]
async fn a_refused_move_to_kip_848_is_explained() {
    let (kafka, server) = shared_stage().await;
    let group = rebalanced(kafka, &server, Client::Librdkafka).await;
    let status = server.refusal(group.open(Assignor::Broker, "")).await;
    assert_eq!(status.code(), Code::FailedPrecondition, "{status}");
    assert_ne!(reason(&status), "GROUP_NOT_FOUND", "{status}");
    assert!(status.message().contains("upgrade"), "{status}");
    assert!(!status.message().contains("not exist"), "{status}");
    assert_eq!(group.settles().await["type"], "Classic");
    group.has_lost_nothing().await;
}
