//! Sends a member's requests to its coordinator, in the version that the broker speaks.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use itertools::Itertools;
use kafka_protocol::{
    ResponseError,
    messages::{
        ConsumerGroupHeartbeatRequest, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse,
        LeaveGroupRequest, ShareGroupHeartbeatRequest, SyncGroupRequest,
        consumer_group_heartbeat_request::TopicPartitions,
        join_group_request::JoinGroupRequestProtocol, leave_group_request::MemberIdentity,
        sync_group_request::SyncGroupRequestAssignment,
    },
    protocol::StrBytes,
};
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    messages::{Answer, JoinedMember, Request},
    standing::MemberConfig,
};
use crate::{
    kafka::{
        Admin, Client, Error,
        wire::{HeldConnection, text},
    },
    model::{Broker, Generation, PartitionId, TopicId, TopicName},
};

/// Short, so that a lost answer leaves time to ask again within the session timeout.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const PROTOCOL_TYPE: &str = "consumer";
/// A broker without these versions takes a static member as a dynamic one.
const FIRST_STATIC_JOIN_VERSION: i16 = 5;
const FIRST_STATIC_VERSION: i16 = 3;
const FIRST_SYNC_VERSION_WITH_PROTOCOL: i16 = 5;

pub struct Link {
    /// It knows the coordinators.
    pub admin: Admin,
    pub client: Client,
    pub group: Arc<str>,
    pub config: MemberConfig,
}

/// The two types of response have the same fields, but no trait.
macro_rules! epoch_of {
    ($response:expr) => {{
        let response = $response;
        Error::check(response.error_code).map_err(|error| {
            let words = response.error_message.as_deref().unwrap_or(&error.message);
            (error.fault).because(format!("the group does not take the session: {words}"))
        })?;
        let topics = response.assignment.map(|it| it.topic_partitions);
        Ok(Answer::Epoch {
            epoch: response.member_epoch,
            interval: Duration::from_millis(response.heartbeat_interval_ms.max(0) as u64),
            assignment: topics.map(|topics| {
                (topics.into_iter())
                    .flat_map(|topic| partition_ids(topic.topic_id, topic.partitions))
                    .collect()
            }),
        })
    }};
}

impl Link {
    /// Makes one attempt. A join or a sync goes over `held`, and leaves its connection there.
    pub async fn send(
        &self,
        request: &Request,
        held: &mut Option<HeldConnection>,
    ) -> Result<Answer, Error> {
        let deadline = Instant::now() + ATTEMPT_TIMEOUT;
        let send = |broker| async move { self.send_to(&broker, request, held, deadline).await };
        self.admin.at_coordinator(&self.group, deadline, send).await
    }

    async fn send_to(
        &self,
        broker: &Broker,
        request: &Request,
        held: &mut Option<HeldConnection>,
        deadline: Instant,
    ) -> Result<Answer, Error> {
        let client = &self.client;
        // Each is boxed, so that an idle member's heartbeat takes no room for the others.
        match request {
            Request::Join {
                member_id,
                subscription,
                time_limit,
            } => {
                let build = |version| self.join(version, member_id, subscription);
                joined(Box::pin(client.send_held(held, broker, *time_limit, build)).await?)
            }
            Request::Sync {
                generation,
                assignments,
                time_limit,
            } => {
                let build = |version| self.sync(version, generation, assignments);
                let response = Box::pin(client.send_held(held, broker, *time_limit, build)).await?;
                Error::check(response.error_code).map(|()| Answer::Synced(response.assignment))
            }
            Request::Heartbeat(generation) => {
                let build = |version| {
                    HeartbeatRequest::default()
                        .with_group_id(text(&self.group))
                        .with_generation_id(generation.id)
                        .with_member_id(text(&generation.member_id))
                        .with_group_instance_id(self.instance_id(version >= FIRST_STATIC_VERSION))
                };
                let response = Box::pin(client.send(Some(broker), deadline, build)).await?;
                Error::check(response.error_code).map(|()| Answer::Done)
            }
            Request::Leave(member_id) => {
                let build = |version| self.leave(version, member_id);
                let response = Box::pin(client.send(Some(broker), deadline, build)).await?;
                Error::check(response.error_code)?;
                (response.members.iter()).try_for_each(|member| Error::check(member.error_code))?;
                Ok(Answer::Done)
            }
            Request::FullHeartbeat {
                generation, topics, ..
            } if self.config.assignor.is_none() => {
                let build = |_| {
                    ShareGroupHeartbeatRequest::default()
                        .with_group_id(text(&self.group))
                        .with_member_id(text(&generation.member_id))
                        .with_member_epoch(generation.id)
                        .with_subscribed_topic_names(subscribed(generation, topics))
                };
                epoch_of!(Box::pin(client.send(Some(broker), deadline, build)).await?)
            }
            Request::FullHeartbeat {
                generation,
                topics,
                owned,
            } => {
                let build = |_| self.consumer_heartbeat(generation, topics, owned);
                epoch_of!(Box::pin(client.send(Some(broker), deadline, build)).await?)
            }
        }
    }

    fn instance_id(&self, is_supported: bool) -> Option<StrBytes> {
        (self.config.instance_id.as_deref().filter(|_| is_supported)).map(text)
    }

    fn assignor(&self) -> StrBytes {
        text(&self.config.assignor.iter().join(""))
    }

    fn join(&self, version: i16, member_id: &str, subscription: &Bytes) -> JoinGroupRequest {
        let settings = &self.config.settings;
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(self.assignor())
            .with_metadata(subscription.clone());
        JoinGroupRequest::default()
            .with_group_id(text(&self.group))
            .with_session_timeout_ms(millis(settings.session_timeout))
            .with_rebalance_timeout_ms(millis(settings.rebalance_timeout))
            .with_member_id(text(member_id))
            .with_group_instance_id(self.instance_id(version >= FIRST_STATIC_JOIN_VERSION))
            .with_protocol_type(text(PROTOCOL_TYPE))
            .with_protocols(vec![protocol])
    }

    fn sync(
        &self,
        version: i16,
        generation: &Generation,
        assignments: &[(String, Bytes)],
    ) -> SyncGroupRequest {
        let assignment = |(member_id, bytes): &(String, Bytes)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(text(member_id))
                .with_assignment(bytes.clone())
        };
        let has_protocol = version >= FIRST_SYNC_VERSION_WITH_PROTOCOL;
        SyncGroupRequest::default()
            .with_group_id(text(&self.group))
            .with_generation_id(generation.id)
            .with_member_id(text(&generation.member_id))
            .with_group_instance_id(self.instance_id(version >= FIRST_STATIC_VERSION))
            .with_protocol_type(has_protocol.then(|| text(PROTOCOL_TYPE)))
            .with_protocol_name(has_protocol.then(|| self.assignor()))
            .with_assignments(assignments.iter().map(assignment).collect())
    }

    fn leave(&self, version: i16, member_id: &str) -> LeaveGroupRequest {
        let request = LeaveGroupRequest::default().with_group_id(text(&self.group));
        if version < FIRST_STATIC_VERSION {
            return request.with_member_id(text(member_id));
        }
        let member = MemberIdentity::default()
            .with_member_id(text(member_id))
            .with_group_instance_id(self.instance_id(true));
        request.with_members(vec![member])
    }

    fn consumer_heartbeat(
        &self,
        generation: &Generation,
        topics: &[TopicName],
        owned: &BTreeSet<PartitionId>,
    ) -> ConsumerGroupHeartbeatRequest {
        let by_topic = owned.iter().chunk_by(|(topic_id, _)| *topic_id);
        let owned = by_topic.into_iter().map(|(topic_id, partitions)| {
            TopicPartitions::default()
                .with_topic_id(Uuid::from_u128(topic_id.bits()))
                .with_partitions(partitions.map(|&(_, index)| index).collect())
        });
        let settings = &self.config.settings;
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(&generation.member_id))
            .with_member_epoch(generation.id)
            .with_instance_id(self.instance_id(true))
            .with_rebalance_timeout_ms(millis(settings.rebalance_timeout))
            .with_server_assignor(settings.remote_assignor.as_deref().map(text))
            .with_subscribed_topic_names(subscribed(generation, topics))
            .with_topic_partitions(Some(owned.collect()))
    }
}

fn joined(response: JoinGroupResponse) -> Result<Answer, Error> {
    let member_id = response.member_id.to_string();
    if response.error_code == ResponseError::MemberIdRequired.code() {
        return Ok(Answer::MemberId(member_id));
    }
    Error::check(response.error_code)?;
    let members = response.members.into_iter().map(|member| JoinedMember {
        member_id: member.member_id.to_string(),
        instance_id: member.group_instance_id.map(|id| id.to_string()),
        subscription: member.metadata,
    });
    Ok(Answer::Joined {
        members: (*response.leader == *member_id).then(|| members.collect()),
        skips_assignment: response.skip_assignment,
        generation: Generation {
            member_id,
            id: response.generation_id,
        },
    })
}

/// Unset for a leave.
fn subscribed<T: From<StrBytes>>(generation: &Generation, topics: &[TopicName]) -> Option<Vec<T>> {
    (generation.id >= 0).then(|| topics.iter().map(|name| text(name)).collect())
}

fn millis(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}

fn partition_ids(topic_id: Uuid, indexes: Vec<i32>) -> impl Iterator<Item = PartitionId> {
    let topic_id = TopicId::new(topic_id.as_u128());
    (indexes.into_iter()).filter_map(move |index| Some((topic_id?, index)))
}
