//! GroupService.

mod messages;
mod requests;

use std::time::Duration;

use async_stream::try_stream;
pub(super) use messages::{change, state};
pub(super) use requests::group_id;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response};

use super::{
    auth::caller,
    deadline::deadline,
    fields,
    paging::Paging,
    streams::{RpcResult, Streamed, until, watch_response},
};
use crate::{
    access::{
        Action::{Administer, Describe},
        Kind::{Group, Topic},
    },
    api::v1::{self, group_service_server::GroupService},
    groups::{ADMIN_TIMEOUT, Groups, TopicGroup, log::LogWatches, topics},
    model::{Problem, Reason, TopicPartition, limits, topic_name},
};

/// For a deletion of very many groups. It ends much sooner if Kafka stops answering.
const DELETE_GROUPS_TIMEOUT: Duration = Duration::from_secs(600);

pub struct GroupApi {
    pub groups: Groups,
    pub watches: LogWatches,
    pub shutdown: CancellationToken,
}

#[tonic::async_trait]
impl GroupService for GroupApi {
    type WatchOffsetsLogStream = Streamed<v1::WatchOffsetsLogResponse>;

    async fn list_groups(
        &self,
        request: Request<v1::ListGroupsRequest>,
    ) -> RpcResult<v1::ListGroupsResponse> {
        let caller = caller(&request)?;
        let deadline = deadline(&request, ADMIN_TIMEOUT);
        let request = request.into_inner();
        let paging = Paging::new(request.page_size, &request.page_token)?;
        let filter = fields::visible_groups(&caller, request.groups.as_ref())?;
        let states = requests::states(&request.states)?;
        let listing = self.groups.list(deadline).await?;
        self.groups.refresh_times(deadline).await;
        let wanted = (listing.groups.into_iter())
            .filter(|group| filter.matches(&group.id))
            .filter(|group| states.is_empty() || states.contains(&messages::state(group.state)))
            .map(|group| messages::summary(self.groups.summarize(group)));
        let (groups, next_page_token) = paging.cut(wanted, |group| &group.group_id);
        let problems = messages::problems(listing.problems);
        Ok(Response::new(v1::ListGroupsResponse {
            groups,
            next_page_token,
            problems,
        }))
    }

    async fn describe_group(
        &self,
        request: Request<v1::DescribeGroupRequest>,
    ) -> RpcResult<v1::DescribeGroupResponse> {
        let id = requests::group_id("group_id", &request.get_ref().group_id)?;
        let caller = caller(&request)?;
        caller.require(Describe, Group, id)?;
        let mut details = self
            .groups
            .describe(id, deadline(&request, ADMIN_TIMEOUT))
            .await?;
        details.restrict(&caller.acl_filter(Describe, Topic));
        Ok(Response::new(messages::details(details)))
    }

    async fn list_topic_groups(
        &self,
        request: Request<v1::ListTopicGroupsRequest>,
    ) -> RpcResult<v1::ListTopicGroupsResponse> {
        let caller = caller(&request)?;
        let deadline = deadline(&request, ADMIN_TIMEOUT);
        let asked = request.get_ref();
        let paging = Paging::new(asked.page_size, &asked.page_token)?;
        let name = topic_name("topic", &asked.topic)?;
        caller.require(Describe, Topic, &name)?;
        let record = match (asked.partition, asked.offset) {
            (None, None) => None,
            (index, offset) => Some((
                TopicPartition::new(name.clone(), fields::not_negative("partition", index)?),
                fields::not_negative("offset", offset)?,
            )),
        };
        let catalog = topics(&self.groups.watcher, deadline).await?;
        let first = TopicPartition::new(name, 0);
        let topic = catalog.require(record.as_ref().map_or(&first, |(partition, _)| partition))?;
        let visible = fields::visible_groups(&caller, None)?;
        let (groups, problems) = self.groups.of_topic(topic, &visible, deadline).await?;
        let message = |mut group: TopicGroup| {
            let progress = record.as_ref().map(|(partition, offset)| {
                group.committed.retain(|other, _| other == partition);
                group.progress(topic, partition, *offset)
            });
            v1::TopicGroup {
                committed: messages::offsets(&group.committed),
                filtered: group.is_filtered(),
                record_progress: messages::record_progress(progress).into(),
                group: Some(messages::summary(self.groups.summarize(group.group))),
            }
        };
        let (groups, next_page_token) = paging.cut(groups.into_iter().map(message), |group| {
            group.group.as_ref().map_or("", |summary| &summary.group_id)
        });
        Ok(Response::new(v1::ListTopicGroupsResponse {
            groups,
            next_page_token,
            problems: messages::problems(problems),
        }))
    }

    async fn delete_groups(
        &self,
        request: Request<v1::DeleteGroupsRequest>,
    ) -> RpcResult<v1::DeleteGroupsResponse> {
        let caller = caller(&request)?;
        let asked = request.get_ref();
        let mut deletion = requests::deletion(&caller, asked)?;
        deletion.cause = caller
            .audit_unless_dry(asked, asked.dry_run)?
            .unwrap_or_default();
        let deadline = deadline(&request, deletion.wait + DELETE_GROUPS_TIMEOUT);
        let (results, problems) =
            until(&self.shutdown, self.groups.delete(&deletion, deadline)).await??;
        let mut refusals = results.values().filter_map(|result| result.as_ref().err());
        if let Some(denial) = refusals.find(|problem| problem.reason == Reason::AccessDenied) {
            caller.refuse(denial.clone());
        }
        let result = |(id, result)| messages::deletion_result(id, result, deletion.dry_run);
        Ok(Response::new(v1::DeleteGroupsResponse {
            results: results.into_iter().map(result).collect(),
            problems: messages::problems(problems),
        }))
    }

    async fn reset_offsets(
        &self,
        request: Request<v1::ResetOffsetsRequest>,
    ) -> RpcResult<v1::ResetOffsetsResponse> {
        let asked = request.get_ref();
        let deadline = deadline(&request, ADMIN_TIMEOUT);
        let caller = caller(&request)?;
        let (id, target) = requests::reset(&caller, asked)?;
        let cause = caller.audit_unless_dry(asked, asked.dry_run)?;
        let reset = self
            .groups
            .reset(id, &target, cause.as_deref(), deadline)
            .await?;
        Ok(Response::new(v1::ResetOffsetsResponse {
            changes: reset.changes.into_iter().map(messages::change).collect(),
            blocker: reset.blocker.map(Into::into),
            creates_group: reset.creates_group,
        }))
    }

    async fn delete_offsets(
        &self,
        request: Request<v1::DeleteOffsetsRequest>,
    ) -> RpcResult<v1::DeleteOffsetsResponse> {
        let asked = request.get_ref();
        let deadline = deadline(&request, ADMIN_TIMEOUT);
        let id = requests::group_id("group_id", &asked.group_id)?;
        let topics =
            (asked.topics.as_ref()).ok_or_else(|| Problem::invalid("topics", "required"))?;
        let caller = caller(&request)?;
        let topics = fields::topic_filter("topics", topics)?;
        caller.require(Administer, Group, id)?;
        let topics = caller.restrict(Administer, Topic, topics)?;
        let cause = caller.audit_unless_dry(asked, asked.dry_run)?;
        let (deleted, problems) = self
            .groups
            .delete_offsets(id, &topics, cause.as_deref(), deadline)
            .await?;
        Ok(Response::new(v1::DeleteOffsetsResponse {
            deleted: messages::offsets(&deleted),
            problems: messages::problems(problems),
        }))
    }

    async fn locate_group(
        &self,
        request: Request<v1::LocateGroupRequest>,
    ) -> RpcResult<v1::LocateGroupResponse> {
        // Old clients commit under the empty id, so that has a coordinator too.
        let id = &request.get_ref().group_id;
        fields::text("group_id", id, limits::ANY_GROUP_ID_BYTES)?;
        caller(&request)?.require(Describe, Group, id)?;
        let location = self
            .groups
            .locate(id, deadline(&request, ADMIN_TIMEOUT))
            .await?;
        Ok(Response::new(v1::LocateGroupResponse {
            offsets_partition: Some(location.partition),
            offsets_partition_count: location.partition_count,
            coordinator_id: location.coordinator.as_ref().map(|broker| broker.id),
            coordinator_address: location
                .coordinator
                .map(|broker| broker.address.to_string())
                .unwrap_or_default(),
        }))
    }

    async fn watch_offsets_log(
        &self,
        request: Request<v1::WatchOffsetsLogRequest>,
    ) -> RpcResult<Self::WatchOffsetsLogStream> {
        let caller = caller(&request)?;
        let deadline = deadline(&request, ADMIN_TIMEOUT);
        let watch = requests::watch(&caller, request.get_ref())?;
        let mut entries = self.watches.open(&self.groups, watch, deadline).await?;
        let shutdown = self.shutdown.clone();
        let stopped = || Reason::Internal.because("the log's reader stopped unexpectedly");
        let stream = try_stream! {
            while let Some(logged) = until(&shutdown, entries.recv()).await?.ok_or_else(stopped)?? {
                yield messages::logged(logged);
            }
        };
        watch_response(caller, stream, messages::heartbeat())
    }
}
