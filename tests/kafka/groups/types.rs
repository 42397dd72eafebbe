//! Streams and share groups, with Java's own members.

use serde_json::json;
use tonic::Code;

use crate::support::{
    v1::{GroupProtocol, GroupState, position::At},
    *,
};

/// Starts a member that gets through some records and then hangs, with 5 behind it. Checks that
/// its group is listed, described and STALLED.
async fn hung(kind: &str, protocol: GroupProtocol) -> (&'static Kafka, Server, String, String) {
    let (kafka, server, topic, group) = monitored(1, &[]).await;
    kafka
        .ask(json!({"op": "start-application", "type": kind, "group": group, "topic": topic}))
        .await;
    // A share group begins at the log's end.
    eventually("it has got past a record", async || {
        kafka.fill(&topic, [0], 1).await;
        let lags = server.lags(prefixed(&group)).await;
        (lags.iter().flat_map(|lag| &lag.partitions))
            .any(|partition| partition.committed_offset > Some(0))
    })
    .await;
    kafka.fill(&topic, [0], 1).await;
    server
        .lag_when(&group, |lag| lag.total_lag == Some(0))
        .await;
    kafka
        .write(&topic, vec![json!({"key": "", "size": 1}); 5], json!({}))
        .await;

    let lag = server.becomes(&group, LagStatus::Stalled).await;
    assert_eq!((lag.total_lag, lag.member_count), (Some(5), Some(1)));
    let summary = server.list_groups(prefixed(&group)).await.remove(0);
    assert_eq!(
        (summary.protocol(), summary.state()),
        (protocol, GroupState::Stable)
    );
    let described = server.describe(&group).await.unwrap();
    assert_eq!(described.group, Some(summary));
    assert!(described.members[0].client_id.starts_with("application"));
    assert_eq!(described.members[0].partitions, listed(&topic, &[0]));

    let refusal = server.refusal(of_topic(&topic).in_group(&group)).await;
    assert_eq!(reason(&refusal), "WRONG_GROUP_TYPE");
    (kafka, server, topic, group)
}

fn to_earliest(group: &str, dry_run: bool) -> v1::ResetOffsetsRequest {
    v1::ResetOffsetsRequest {
        position: at(At::Earliest(true)),
        dry_run,
        ..resetting(group)
    }
}

#[tokio::test]
async fn a_hung_streams_application_is_stalled_and_is_changed_only_once_it_has_stopped() {
    let (kafka, server, _, group) = hung("streams", GroupProtocol::Streams).await;
    server.only_plans(to_earliest(&group, false)).await;
    let delete = async || server.delete(deleting(ids(&[&group]))).await.unwrap()[0].0;
    assert_eq!(delete().await, Outcome::InUse);

    kafka
        .ask(json!({"op": "stop-application", "group": group}))
        .await;
    eventually("it can be reset", async || {
        server.reset(to_earliest(&group, false)).await.is_ok()
    })
    .await;
    assert_eq!(kafka.offsets(&group).await, [0]);
    assert_eq!(delete().await, Outcome::Deleted);
    kafka.forgets(&group).await;
}

#[tokio::test]
async fn a_share_group_is_measured_and_what_does_not_apply_to_it_is_refused() {
    let (kafka, server, _, group) = hung("share", GroupProtocol::Share).await;
    kafka
        .ask(json!({"op": "stop-application", "group": group}))
        .await;
    let refusal = refused(server.reset(to_earliest(&group, true)).await);
    assert_eq!(
        refusal,
        (Code::FailedPrecondition, "WRONG_GROUP_TYPE".into())
    );
}
