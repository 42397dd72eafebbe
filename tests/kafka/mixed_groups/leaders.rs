//! Each client shares a group with sessions under every assignor, and each side leads in turn.

use futures_util::future::join_all;

use super::{CLASSIC, Client, Group, PATIENT, kafkas_name, member::build_franz_go, shared_stage};
use crate::support::{v1::Assignor, *};

fn every_assignor() -> impl Iterator<Item = Assignor> {
    CLASSIC.into_iter().chain([Assignor::Broker])
}

/// A group's first member leads it for as long as it stays. Under KIP-848 nobody does.
async fn settles_under(group: &Group<'_>, leader: &str, assignor: Assignor) {
    assert_eq!(group.settles().await["assignor"], kafkas_name(assignor));
    if assignor != Assignor::Broker {
        group.is_led_by(leader).await;
    }
}

/// Under each leader, members of both kinds join, and one of the follower's kind leaves.
pub async fn take_turns(kafka: &Kafka, server: &Server, other: Client<'_>, assignor: Assignor) {
    let ours = Client::Topicwire(server);
    let mut group = Group::new(kafka, server).await;
    let mut leader = group.add(other, assignor).await;
    group.settles().await;
    for (leading, following) in [(other, ours), (ours, other)] {
        let heir = group.add(following, assignor).await;
        let follower = group.add(following, assignor).await;
        let peer = group.add(leading, assignor).await;
        settles_under(&group, &leader, assignor).await;
        group.remove(&follower).await;
        settles_under(&group, &leader, assignor).await;
        group.remove(&peer).await;
        group.remove(&leader).await;
        group.settles().await;
        leader = heir;
    }
    group.has_lost_nothing().await;
}

async fn shares_groups_with(other: Client<'_>) {
    let (kafka, server) = shared_stage().await;
    join_all(every_assignor().map(|assignor| take_turns(kafka, &server, other, assignor))).await;
}

#[tokio::test]
async fn sessions_share_groups_with_java() {
    shares_groups_with(Client::Java).await;
}

#[tokio::test]
async fn sessions_share_groups_with_librdkafka() {
    shares_groups_with(Client::Librdkafka).await;
}

#[tokio::test]
async fn sessions_share_groups_with_franz_go() {
    build_franz_go().await;
    shares_groups_with(Client::FranzGo).await;
}

/// `EARLIER_BINARY` names the other instance's build, such as the last release. The tests need no
/// git history, so without it that instance runs this build too.
#[tokio::test]
async fn sessions_share_groups_with_another_instance() {
    let kafka = Kafka::shared().await;
    let other = match std::env::var("EARLIER_BINARY") {
        Ok(binary) => Server::of_binary(&binary, kafka, &PATIENT).await,
        Err(_) => Server::with(kafka, &PATIENT).await,
    };
    shares_groups_with(Client::Topicwire(&other)).await;
}

#[tokio::test]
async fn a_session_leads_all_clients_at_once() {
    build_franz_go().await;
    let (kafka, server) = shared_stage().await;
    join_all(every_assignor().map(async |assignor| {
        let mut group = Group::new(kafka, &server).await;
        let leader = group.add(Client::Topicwire(&server), assignor).await;
        group.settles().await;
        for client in [Client::Java, Client::Librdkafka, Client::FranzGo] {
            group.add(client, assignor).await;
        }
        settles_under(&group, &leader, assignor).await;
        group.has_lost_nothing().await;
    }))
    .await;
}
