//! Short ways to call GroupService.

use tonic::{Code, Status, Streaming, transport::Channel};

pub use super::v1::{delete_groups_response::Outcome, watch_offsets_log_response::Entry};
use super::{
    Server, WAIT_TIMEOUT, reason,
    v1::{self, group_service_client::GroupServiceClient, position::At},
};

pub fn ids(ids: &[&str]) -> Option<v1::GroupFilter> {
    let ids = ids.iter().map(|id| id.to_string()).collect();
    Some(v1::GroupFilter {
        ids,
        ..Default::default()
    })
}

/// Every group whose id starts so.
pub fn prefixed(prefix: &str) -> Option<v1::GroupFilter> {
    let pattern = format!("(?s){prefix}.*");
    Some(v1::GroupFilter {
        pattern,
        ..Default::default()
    })
}

pub fn deleting(groups: Option<v1::GroupFilter>) -> v1::DeleteGroupsRequest {
    v1::DeleteGroupsRequest {
        groups,
        ..Default::default()
    }
}

pub fn resetting(group: &str) -> v1::ResetOffsetsRequest {
    v1::ResetOffsetsRequest {
        group_id: group.into(),
        ..Default::default()
    }
}

pub fn at(at: At) -> Option<v1::Position> {
    Some(v1::Position { at: Some(at) })
}

pub fn refused<T>(answer: Result<T, Status>) -> (Code, String) {
    let status = answer.map(drop).unwrap_err();
    (status.code(), reason(&status))
}

pub type Log = Streaming<v1::WatchOffsetsLogResponse>;

/// `None` is a clean end.
pub async fn next_logged(log: &mut Log) -> Result<Option<v1::WatchOffsetsLogResponse>, Status> {
    let next = async {
        loop {
            match log.message().await? {
                Some(logged) if matches!(logged.entry, Some(Entry::Heartbeat(_))) => {}
                next => return Ok(next),
            }
        }
    };
    tokio::time::timeout(WAIT_TIMEOUT, next).await.unwrap()
}

impl Server {
    pub fn groups(&self) -> GroupServiceClient<Channel> {
        GroupServiceClient::new(self.channel())
    }

    pub async fn list_groups(&self, groups: Option<v1::GroupFilter>) -> Vec<v1::GroupSummary> {
        let request = v1::ListGroupsRequest {
            groups,
            ..Default::default()
        };
        let response = self
            .groups()
            .list_groups(request)
            .await
            .unwrap()
            .into_inner();
        assert_eq!(response.problems, []);
        response.groups
    }

    pub async fn describe(&self, group: &str) -> Result<v1::DescribeGroupResponse, Status> {
        let request = v1::DescribeGroupRequest {
            group_id: group.into(),
        };
        Ok(self.groups().describe_group(request).await?.into_inner())
    }

    /// Each group's outcome and its problem's reason, in the order of their ids.
    pub async fn delete(
        &self,
        request: v1::DeleteGroupsRequest,
    ) -> Result<Vec<(Outcome, String)>, Status> {
        let results = self
            .groups()
            .delete_groups(request)
            .await?
            .into_inner()
            .results;
        let told = results
            .into_iter()
            .map(|result| (result.outcome(), result.problem.unwrap_or_default().reason));
        Ok(told.collect())
    }

    pub async fn reset(
        &self,
        request: v1::ResetOffsetsRequest,
    ) -> Result<Vec<v1::reset_offsets_response::Change>, Status> {
        Ok(self
            .groups()
            .reset_offsets(request)
            .await?
            .into_inner()
            .changes)
    }

    /// The reset is refused for the group's members, and its dry run says so beside its plan.
    pub async fn only_plans(&self, request: v1::ResetOffsetsRequest) {
        let dry = v1::ResetOffsetsRequest {
            dry_run: true,
            ..request.clone()
        };
        let plan = self.groups().reset_offsets(dry).await.unwrap().into_inner();
        assert_ne!(plan.changes, []);
        assert_eq!(plan.blocker.unwrap().reason, "GROUP_HAS_MEMBERS");
        assert_eq!(
            refused(self.reset(request).await),
            (Code::FailedPrecondition, "GROUP_HAS_MEMBERS".into())
        );
    }

    pub async fn locate(&self, group: &str) -> Result<v1::LocateGroupResponse, Status> {
        let request = v1::LocateGroupRequest {
            group_id: group.into(),
        };
        Ok(self.groups().locate_group(request).await?.into_inner())
    }

    /// From the log's start to its present end.
    pub async fn log(
        &self,
        groups: Option<v1::GroupFilter>,
    ) -> Result<Vec<v1::WatchOffsetsLogResponse>, Status> {
        let start = at(At::Earliest(true));
        let stop_at_end = true;
        let request = v1::WatchOffsetsLogRequest {
            groups,
            start,
            stop_at_end,
        };
        let mut log = self.groups().watch_offsets_log(request).await?.into_inner();
        let mut all = Vec::new();
        while let Some(logged) = next_logged(&mut log).await? {
            all.push(logged);
        }
        Ok(all)
    }

    /// Whether the log shows that an offset of the group was ever deleted.
    pub async fn was_ever_deleted(&self, group: &str) -> bool {
        let log = self.log(ids(&[group])).await.unwrap();
        assert_ne!(log, []);
        log.iter()
            .any(|log| matches!(log.entry, Some(Entry::OffsetDeleted(_))))
    }
}
