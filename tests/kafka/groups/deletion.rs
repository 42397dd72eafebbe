//! DeleteGroups and DeleteOffsets.

use serde_json::json;
use tonic::Code;

use crate::support::{Outcome::*, *};

fn told<const N: usize>(outcomes: [(Outcome, &str); N]) -> [(Outcome, String); N] {
    outcomes.map(|(outcome, reason)| (outcome, reason.to_owned()))
}

#[tokio::test]
async fn each_named_group_gets_its_own_outcome_and_its_offsets_are_logged_first() {
    let (kafka, _, topic) = stage(1).await;
    let server = Server::with(kafka, &["--log", "error,topicwire::server=info"]).await;
    let prefix = unique("group");
    let [busy, idle, missing] =
        ["busy", "idle\"\n\u{1b}", "missing"].map(|suffix| format!("{prefix}-{suffix}"));
    kafka.commit(&idle, &topic, 42, "").await;
    let _member = server.open(of_topic(&topic).in_group(&busy)).await;

    let request = deleting(ids(&[&missing, &idle, &busy]));
    for (dry_run, outcome) in [(true, WouldDelete), (false, Deleted)] {
        assert_eq!(kafka.groups(&prefix).await.len(), 2);
        let outcomes = server
            .delete(v1::DeleteGroupsRequest {
                dry_run,
                ..request.clone()
            })
            .await;
        let expected = [
            (InUse, "GROUP_HAS_MEMBERS"),
            (outcome, ""),
            (NotFound, "GROUP_NOT_FOUND"),
        ];
        assert_eq!(outcomes.unwrap(), told(expected));
    }
    assert_eq!(kafka.groups(&prefix).await, [busy]);
    let backup =
        json!({"group_id": idle, "committed": [{"topic": topic, "partition": 0, "offset": 42}]});
    server.process.prints(&format!("offsets={backup}")).await;
    assert_eq!(server.process.stderr().matches("offsets=").count(), 1);
}

#[tokio::test]
async fn a_pattern_spares_recent_groups_unless_told_otherwise() {
    let (kafka, server, topic) = stage(1).await;
    let prefix = unique("group");
    kafka.create_idle_groups(&prefix, &topic, 300).await;
    let request = deleting(prefixed(&prefix));
    let recent = server.delete(request.clone()).await.unwrap();
    assert_eq!(recent, told([(InUse, "GROUP_NOT_IDLE"); 300]));

    let request = v1::DeleteGroupsRequest {
        min_idle: millis(1),
        ..request
    };
    let capped = server
        .delete(v1::DeleteGroupsRequest {
            max_groups: 299,
            ..request.clone()
        })
        .await;
    assert_eq!(
        refused(capped),
        (Code::FailedPrecondition, "TOO_MANY_GROUPS".into())
    );
    assert_eq!(kafka.groups(&prefix).await.len(), 300);
    let deleted = server
        .delete(v1::DeleteGroupsRequest {
            max_groups: 300,
            ..request
        })
        .await;
    assert_eq!(deleted.unwrap(), told([(Deleted, ""); 300]));
    assert_eq!(kafka.groups(&prefix).await, [""; 0]);
}

#[tokio::test]
async fn wait_outlasts_the_session_of_a_killed_consumer() {
    let (kafka, mut doomed, topic) = stage(1).await;
    let server = Server::start(kafka).await;
    let group = unique("group");
    let _member = doomed.open(of_topic(&topic).in_group(&group)).await;
    let request = deleting(ids(&[&group]));
    assert_eq!(server.delete(request.clone()).await.unwrap()[0].0, InUse);
    doomed.process.signal("KILL");
    doomed.process.exit().await;
    let waited = server
        .delete(v1::DeleteGroupsRequest {
            wait: millis(80_000),
            ..request
        })
        .await;
    assert_eq!(waited.unwrap(), told([(Deleted, "")]));
    assert_eq!(kafka.groups(&group).await, [""; 0]);
}

#[tokio::test]
async fn offsets_go_only_for_topics_that_the_group_no_longer_reads() {
    for assignor in [v1::Assignor::Range, v1::Assignor::Broker] {
        let (kafka, server, topic) = stage(1).await;
        let group = unique("group");
        let old = format!("{topic}-old");
        kafka.create(&old, 1).await;
        kafka.commit(&group, &old, 7, "").await;
        let member = server
            .open(of_topic(&topic).in_group_by(&group, assignor))
            .await;
        member.owns(1).await;
        member.commit().await;

        for (dry_run, left) in [(true, 2), (false, 1)] {
            let topics = Some(names(&[&topic, &old, "never-read"]));
            let request = v1::DeleteOffsetsRequest {
                group_id: group.clone(),
                topics,
                dry_run,
            };
            let response = server
                .groups()
                .delete_offsets(request)
                .await
                .unwrap()
                .into_inner();
            let deleted: Vec<_> = response
                .deleted
                .iter()
                .map(|offset| (&offset.topic, offset.offset()))
                .collect();
            assert_eq!(deleted, [(&old, 7)]);
            let reasons: Vec<_> = response
                .problems
                .iter()
                .map(|problem| &problem.reason)
                .collect();
            assert_eq!(reasons, ["NO_COMMITTED_OFFSET", "TOPIC_IN_USE"]);
            assert_eq!(kafka.offsets(&group).await.len(), left);
        }
    }
}
