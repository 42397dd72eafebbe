//! Peers: `sessions`, `sessions end`, and instances that do not answer.

use std::time::Duration;

use super::{Stage, says};
use crate::support::{v1::consumer_service_client::ConsumerServiceClient, *};

#[tokio::test]
async fn every_session_is_listed_once_in_pages_of_any_size_and_one_can_be_ended() {
    let stage = Stage::new(1).await;
    let mut sessions = vec![stage.owner.open(stage.open()).await];
    for server in [&stage.owner, &stage.other].repeat(3) {
        sessions.push(server.open(of_topic(&stage.topic)).await);
    }
    let id = |session: &Session| session.history().opened().session_id.clone();
    let mut expected = Vec::from_iter(sessions.iter().map(id));
    expected.sort();
    for page_size in [0, 1, 2, 3] {
        let mut request = v1::ListSessionsRequest {
            page_size,
            all_replicas: true,
            ..Default::default()
        };
        let mut listed = Vec::new();
        while listed.is_empty() || !request.page_token.is_empty() {
            let page = ConsumerServiceClient::new(stage.other.channel())
                .list_sessions(request.clone())
                .await
                .unwrap()
                .into_inner();
            listed.extend(page.sessions.into_iter().map(|session| session.session_id));
            request.page_token = page.next_page_token;
        }
        assert_eq!(listed, expected);
    }
    assert_eq!(stage.other.sessions().await.len(), 3);

    let member = &sessions[0];
    stage.kafka.fill(&stage.topic, [0], 2).await;
    member.receives(2).await;
    let end = format!("sessions end {}", id(member));
    says(
        stage.run(&end).await.unwrap(),
        &[&member.history().opened().replica, "nothing was changed"],
    );
    member.ack([1]).await;
    assert!(
        !member
            .history()
            .has(|event| matches!(event, Event::Revoking(_)))
    );
    stage.run(&format!("{end} --execute")).await.unwrap();
    member.revoking().await;
    member
        .send(
            Command::Ack(v1::Ack {
                ids: vec![2],
                through: 0,
                produce: Vec::new(),
            }),
            "",
        )
        .await;
    assert_eq!(
        refused(member.end().await),
        (tonic::Code::Unavailable, "ENDED_BY_OPERATOR".into())
    );
    assert_eq!(stage.kafka.offsets(&stage.group).await, [2]);
    says(stage.run(&end).await.unwrap_err(), &["SESSION_NOT_FOUND"]);
}

#[tokio::test]
async fn a_frozen_peer_is_named_within_the_deadline_and_its_member_prevents_a_pause() {
    let stage = Stage::new(1).await;
    stage.kafka.fill(&stage.topic, [0], 1).await;
    let member = stage.owner.open(stage.open()).await;
    member.receives(1).await;
    let local = stage.other.open(of_topic(&stage.topic)).await;
    stage.owner.process.signal("STOP");
    fn soon<T>(message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        request.set_timeout(Duration::from_secs(4));
        request
    }
    let group_id = stage.group.clone();
    let pause = v1::PauseGroupRequest {
        group_id: group_id.clone(),
        ..Default::default()
    };
    let skip = v1::SkipRecordRequest {
        group_id,
        record: Some(offset_in(&stage.topic, 0, 0)),
        ..Default::default()
    };
    let (listed, paused, skipped) = tokio::join!(
        stage.run("sessions"),
        async {
            stage
                .other
                .operator()
                .pause_group(soon(pause))
                .await
                .map(drop)
        },
        async {
            stage
                .other
                .operator()
                .skip_record(soon(skip))
                .await
                .map(drop)
        },
    );
    stage.owner.process.signal("CONT");
    says(
        listed.unwrap(),
        &[
            &local.history().opened().session_id,
            &stage.owner.address,
            "incomplete",
        ],
    );
    for status in [paused, skipped].map(Result::unwrap_err) {
        assert_eq!(reason(&status), "PEER_UNAVAILABLE");
        says(status.message().into(), &[&stage.owner.address]);
    }
}
