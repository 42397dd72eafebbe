//! Sessions in one group with the members of other clients, as their leader and as their follower.

mod assignments;
mod group;
mod hostile;
mod impostor;
mod leaders;
mod librdkafka;
mod member;
mod migration;
mod static_members;

use futures_util::future::join_all;
use group::Group;
use member::{Client, Member};

use crate::support::{v1::Assignor, *};

const CLASSIC: [Assignor; 3] = [
    Assignor::Range,
    Assignor::RoundRobin,
    Assignor::CooperativeSticky,
];

/// With this session timeout, no member expires merely because the machine is busy.
const PATIENT: [&str; 2] = ["-X", "session.timeout.ms=45000"];

/// What Kafka calls the assignor. `uniform` is the default under KIP-848.
fn kafkas_name(assignor: Assignor) -> &'static str {
    match assignor {
        Assignor::Range => "range",
        Assignor::RoundRobin => "roundrobin",
        Assignor::CooperativeSticky | Assignor::Unspecified => "cooperative-sticky",
        Assignor::Broker => "uniform",
    }
}

async fn shared_stage() -> (&'static Kafka, Server) {
    let kafka = Kafka::shared().await;
    (kafka, Server::with(kafka, &PATIENT).await)
}

#[tokio::test]
async fn classic_groups_work_on_kafka_3_9() {
    classic_groups_work_on("3.9.1").await;
}

#[tokio::test]
async fn classic_groups_work_on_kafka_2_8() {
    classic_groups_work_on("2.8.2").await;
}

async fn classic_groups_work_on(version: &'static str) {
    let kafka = Kafka::of_version(version, &[]).await;
    let server = Server::with(&kafka, &PATIENT).await;
    let turns = |assignor| leaders::take_turns(&kafka, &server, Client::Java, assignor);
    let restarts = |assignor| static_members::restart_in_turn(&kafka, &server, assignor);
    tokio::join!(
        join_all(CLASSIC.map(turns)),
        join_all(CLASSIC.map(restarts))
    );
}
