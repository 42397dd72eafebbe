//! Describes groups of every type.
//!
//! Each type has a request of its own, which finds only groups of that type. So a group is dead
//! only once every request that its coordinator supports has failed to find it.

use std::collections::BTreeSet;

use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, GroupId, ShareGroupDescribeRequest,
    describe_groups_response,
};
use tokio::time::Instant;

use super::{
    Admin,
    batcher::{ByGroup, GroupRequest},
};
use crate::{
    kafka::{
        Client, Error, Fault,
        codec::{
            DescribeStreamsGroups, DescribedGroup, MemberSubscription, SizeLimit,
            consumer_assignment,
        },
        wire::text,
    },
    model::{
        Broker, GroupDescription, GroupMember, GroupState, Protocol, TopicName, TopicPartition,
        topics_hash,
    },
};

impl Admin {
    /// A group that Kafka does not know is dead.
    pub async fn describe_group(
        &self,
        group: &str,
        deadline: Instant,
    ) -> Result<GroupDescription, Error> {
        let (description, _) = self
            .batched(&self.batchers.describe, group, deadline)
            .await?;
        Ok(description)
    }
}

pub struct DescribeGroups<const WITH_RIGHTS: bool>;

impl<const WITH_RIGHTS: bool> GroupRequest for DescribeGroups<WITH_RIGHTS> {
    /// With a bit for each operation that is authorized.
    type Output = (GroupDescription, i32);

    async fn send(
        client: &Client,
        broker: Option<&Broker>,
        groups: &[String],
        deadline: Instant,
    ) -> Result<ByGroup<Self::Output>, Error> {
        let mut outcomes = ByGroup::<Self::Output>::new();
        let mut open = Vec::from_iter(groups.iter().map(|group| text::<GroupId>(group)));
        for protocol in [
            Protocol::Classic,
            Protocol::Consumer,
            Protocol::Streams,
            Protocol::Share,
        ] {
            let described =
                match describe(client, broker, protocol, &open, WITH_RIGHTS, deadline).await {
                    Err(error)
                        if error.fault == Fault::Unsupported && protocol != Protocol::Classic =>
                    {
                        continue;
                    }
                    Ok(described) if described.len() != open.len() => {
                        Err(Fault::Retriable.because("Kafka's answer left a group out"))
                    }
                    described => described,
                };
            if let Err(error) = &described {
                outcomes.extend(
                    open.drain(..)
                        .map(|id| (id.to_string(), Err(error.clone()))),
                );
            }
            for group in described.into_iter().flatten() {
                let outcome = match Error::check(group.error_code) {
                    Err(error)
                        if matches!(error.fault, Fault::UnknownGroup | Fault::Unsupported) =>
                    {
                        None
                    }
                    outcome => Some(outcome),
                };
                // Classic's answer stands unless another type has the group.
                if let Some(outcome) = outcome.or((protocol == Protocol::Classic).then_some(Ok(())))
                {
                    let id = group.id.clone();
                    outcomes.insert(id, outcome.map(|()| description(group, protocol, broker)));
                }
            }
            open.retain(|id| matches!(outcomes.get(id.as_str()), Some(Ok((group, _))) if group.state == GroupState::Dead));
            if open.is_empty() {
                break;
            }
        }
        Ok(outcomes)
    }
}

fn description(
    group: DescribedGroup,
    protocol: Protocol,
    broker: Option<&Broker>,
) -> (GroupDescription, i32) {
    let description = GroupDescription {
        state: if group.error_code == 0 {
            GroupState::named(&group.state)
        } else {
            GroupState::Dead
        },
        protocol,
        protocol_type: group.protocol_type,
        assignor: group.assignor,
        members: group.members,
        unreadable_members: group.unreadable_members,
        coordinator: broker.map(|broker| broker.id),
    };
    (description, group.authorized_operations)
}

/// ConsumerGroupDescribe and ShareGroupDescribe have these fields in common, but no trait.
macro_rules! assigned_by_broker {
    ($response:expr, |$member:ident| $instance_id:expr) => {
        Vec::from_iter($response.groups.into_iter().map(|group| DescribedGroup {
            id: group.group_id.to_string(),
            error_code: group.error_code,
            state: group.group_state.to_string(),
            assignor: group.assignor_name.to_string(),
            members: Vec::from_iter(group.members.iter().map(|$member| GroupMember {
                id: $member.member_id.to_string(),
                instance_id: $instance_id,
                client_id: $member.client_id.to_string(),
                host: $member.client_host.to_string(),
                topics_hash: None,
                partitions:
                    BTreeSet::from_iter($member.assignment.topic_partitions.iter().flat_map(
                        |topic| {
                            let name = TopicName::from(topic.topic_name.as_str());
                            topic
                                .partitions
                                .iter()
                                .map(move |&index| TopicPartition::new(name.clone(), index))
                        },
                    )),
            })),
            authorized_operations: group.authorized_operations,
            ..DescribedGroup::default()
        }))
    };
}

async fn describe(
    client: &Client,
    broker: Option<&Broker>,
    protocol: Protocol,
    ids: &[GroupId],
    with_rights: bool,
    deadline: Instant,
) -> Result<Vec<DescribedGroup>, Error> {
    let consumer = |_| {
        ConsumerGroupDescribeRequest::default()
            .with_group_ids(ids.into())
            .with_include_authorized_operations(with_rights)
    };
    Ok(match protocol {
        Protocol::Classic => {
            let build = |version| {
                DescribeGroupsRequest::default()
                    .with_groups(ids.into())
                    .with_include_authorized_operations(with_rights && version >= 3)
            };
            let response = client.send(broker, deadline, build).await?;
            response.groups.into_iter().map(classic).collect()
        }
        Protocol::Consumer => {
            let response = client.send(broker, deadline, consumer).await?;
            assigned_by_broker!(response, |member| member
                .instance_id
                .as_deref()
                .unwrap_or_default()
                .into())
        }
        Protocol::Streams => {
            client
                .send(broker, deadline, |version| {
                    DescribeStreamsGroups(consumer(version))
                })
                .await?
        }
        Protocol::Share => {
            let build = |_| {
                ShareGroupDescribeRequest::default()
                    .with_group_ids(ids.into())
                    .with_include_authorized_operations(with_rights)
            };
            assigned_by_broker!(client.send(broker, deadline, build).await?, |member| {
                String::new()
            })
        }
    })
}

fn classic(group: describe_groups_response::DescribedGroup) -> DescribedGroup {
    let mut described = DescribedGroup {
        id: group.group_id.to_string(),
        error_code: group.error_code,
        state: group.group_state.to_string(),
        protocol_type: group.protocol_type.to_string(),
        assignor: group.protocol_data.to_string(),
        authorized_operations: group.authorized_operations,
        ..DescribedGroup::default()
    };
    for member in group.members {
        let id = member.member_id.to_string();
        let partitions = consumer_assignment(&member.member_assignment, &mut SizeLimit::default());
        described
            .unreadable_members
            .extend(partitions.is_none().then(|| id.clone()));
        described.members.push(GroupMember {
            id,
            instance_id: member
                .group_instance_id
                .as_deref()
                .unwrap_or_default()
                .into(),
            client_id: member.client_id.to_string(),
            host: member.client_host.to_string(),
            partitions: partitions.unwrap_or_default(),
            topics_hash: MemberSubscription::decode(&member.member_metadata)
                .map(|subscription| topics_hash(&subscription.topics)),
        });
    }
    described
}
