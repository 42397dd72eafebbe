//! Reads, writes and deletes a group's committed offsets.

use std::collections::BTreeMap;

use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, DescribeShareGroupOffsetsRequest, OffsetCommitRequest,
    OffsetDeleteRequest, OffsetFetchRequest, OffsetFetchResponse,
    alter_share_group_offsets_request::{
        AlterShareGroupOffsetsRequestPartition, AlterShareGroupOffsetsRequestTopic,
    },
    describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup,
    offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic},
    offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic},
    offset_fetch_request::{
        OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
    },
};
use tokio::time::Instant;

use super::{
    Admin,
    batcher::{ByGroup, GroupRequest, one_by_one},
    by_topic,
    coordinators::retry,
};
use crate::{
    kafka::{
        Client, Error, Fault,
        codec::{DescribeShareOffsets, known},
        wire::text,
    },
    model::{
        Broker, FetchPosition, Generation, ShareOffset, StoredOffset, StoredOffsets, TopicName,
        TopicPartition,
    },
};

const FIRST_BATCHED_VERSION: i16 = 8;

/// What became of each partition of a write.
type Outcomes = Vec<(TopicPartition, Result<(), Error>)>;

/// The responses to OffsetCommit and OffsetDelete have these fields in common, but no trait.
macro_rules! outcomes {
    ($response:expr) => {
        Result::from_iter($response.topics.iter().flat_map(|topic| {
            let name = TopicName::from(topic.name.as_str());
            topic.partitions.iter().map(move |partition| {
                outcome(
                    TopicPartition::new(name.clone(), partition.partition_index),
                    partition.error_code,
                )
            })
        }))
    };
}

/// The same for the two forms of an OffsetFetch response.
macro_rules! stored_offsets {
    ($group:expr) => {
        match Error::check($group.error_code) {
            Err(error) if error.fault == Fault::UnknownGroup => Ok(StoredOffsets::new()),
            Err(error) => Err(error),
            Ok(()) => Result::from_iter($group.topics.iter().flat_map(|topic| {
                let name = TopicName::from(topic.name.as_str());
                topic.partitions.iter().filter_map(move |partition| {
                    let stored = known(partition.committed_offset).map(|offset| StoredOffset {
                        position: FetchPosition {
                            offset,
                            leader_epoch: known(partition.committed_leader_epoch),
                        },
                        metadata: partition.metadata.as_deref().unwrap_or_default().into(),
                    });
                    let key = TopicPartition::new(name.clone(), partition.partition_index);
                    Error::check(partition.error_code)
                        .map(|()| Some(key).zip(stored))
                        .transpose()
                })
            })),
        }
    };
}

impl Admin {
    /// What the group has committed for `partitions`, or for any partition. Fails while it has a
    /// commit in an open transaction.
    pub async fn committed(
        &self,
        group: &str,
        partitions: Option<&[TopicPartition]>,
        deadline: Instant,
    ) -> Result<StoredOffsets, Error> {
        if partitions.is_none() {
            return self
                .batched(&self.batchers.stable_offsets, group, deadline)
                .await;
        }
        let fetch = |broker| async move {
            fetch_one(
                &self.client,
                Some(&broker),
                group.into(),
                partitions,
                true,
                deadline,
            )
            .await
        };
        retry(deadline, || self.at_coordinator(group, deadline, fetch)).await
    }

    /// What the group has committed, apart from open transactions.
    pub async fn committed_so_far(
        &self,
        group: &str,
        deadline: Instant,
    ) -> Result<StoredOffsets, Error> {
        self.batched(&self.batchers.offsets, group, deadline).await
    }

    /// A share group has these in place of commits.
    pub async fn share_offsets(
        &self,
        group: &str,
        deadline: Instant,
    ) -> Result<BTreeMap<TopicPartition, ShareOffset>, Error> {
        self.batched(&self.batchers.share_offsets, group, deadline)
            .await
    }

    /// For a share group that has no members. Kafka creates one that it does not know.
    pub async fn set_share_offsets(
        &self,
        group: &str,
        offsets: &[(&TopicPartition, i64)],
        deadline: Instant,
    ) -> Result<(), Error> {
        self.client.settings().check_writable()?;
        let build = |_| {
            let partitions = offsets.iter().map(|&(partition, offset)| {
                let start = AlterShareGroupOffsetsRequestPartition::default()
                    .with_partition_index(partition.index)
                    .with_start_offset(offset);
                (partition, start)
            });
            let topic = |name: &str, partitions| {
                AlterShareGroupOffsetsRequestTopic::default()
                    .with_topic_name(text(name))
                    .with_partitions(partitions)
            };
            AlterShareGroupOffsetsRequest::default()
                .with_group_id(text(group))
                .with_topics(by_topic(partitions, topic))
        };
        let alter = |broker| async move {
            let response = self.client.send(Some(&broker), deadline, build).await?;
            Error::check(response.error_code)?;
            let mut partitions = response
                .responses
                .iter()
                .flat_map(|topic| &topic.partitions);
            partitions.try_for_each(|partition| Error::check(partition.error_code))
        };
        self.at_coordinator(group, deadline, alter).await
    }

    /// Commits for a group that has no members.
    pub async fn set_offsets(
        &self,
        group: &str,
        offsets: Vec<(TopicPartition, StoredOffset)>,
        deadline: Instant,
    ) -> Result<Outcomes, Error> {
        self.client.settings().check_writable()?;
        let offsets = &offsets;
        let commit = |broker| async move {
            send_commit(&self.client, &broker, (group, None), offsets, deadline).await
        };
        (self.at_coordinator(group, deadline, commit).await).map_err(refused_to_outsider)
    }

    pub async fn delete_offsets(
        &self,
        group: &str,
        partitions: Vec<TopicPartition>,
        deadline: Instant,
    ) -> Result<Outcomes, Error> {
        self.client.settings().check_writable()?;
        let build = |_| {
            let partitions = partitions.iter().map(|partition| {
                (
                    partition,
                    OffsetDeleteRequestPartition::default().with_partition_index(partition.index),
                )
            });
            let topic = |name: &str, partitions| {
                OffsetDeleteRequestTopic::default()
                    .with_name(text(name))
                    .with_partitions(partitions)
            };
            OffsetDeleteRequest::default()
                .with_group_id(text(group))
                .with_topics(by_topic(partitions, topic))
        };
        let delete = |broker| async move {
            let response = self.client.send(Some(&broker), deadline, build).await?;
            Error::check(response.error_code)?;
            outcomes!(response).map_err(refused_to_outsider)
        };
        self.at_coordinator(group, deadline, delete).await
    }
}

/// Makes one attempt. A commit that names no member is taken only by a group that has none.
pub async fn send_commit(
    client: &Client,
    coordinator: &Broker,
    (group, member): (&str, Option<&Generation>),
    offsets: &[(TopicPartition, StoredOffset)],
    deadline: Instant,
) -> Result<Outcomes, Error> {
    let build = |_| {
        let partitions = offsets.iter().map(|(partition, stored)| {
            let commit = OffsetCommitRequestPartition::default()
                .with_partition_index(partition.index)
                .with_committed_offset(stored.position.offset)
                .with_committed_leader_epoch(stored.position.leader_epoch.unwrap_or(-1))
                .with_committed_metadata(Some(text(&String::from_utf8_lossy(&stored.metadata))));
            (partition, commit)
        });
        let topic = |name: &str, partitions| {
            OffsetCommitRequestTopic::default()
                .with_name(text(name))
                .with_partitions(partitions)
        };
        OffsetCommitRequest::default()
            .with_group_id(text(group))
            .with_member_id(text(member.map_or("", |member| &member.member_id)))
            .with_generation_id_or_member_epoch(member.map_or(-1, |member| member.id))
            .with_topics(by_topic(partitions, topic))
    };
    let response = client.send(Some(coordinator), deadline, build).await?;
    outcomes!(response)
}

/// Kafka reports the group's own errors on each partition. They fail the whole call.
fn outcome(
    partition: TopicPartition,
    code: i16,
) -> Result<(TopicPartition, Result<(), Error>), Error> {
    use Fault::*;
    match Error::check(code) {
        Err(error)
            if matches!(
                error.fault,
                NotMember | Rebalancing | StaleGeneration | UnknownGroup | Retriable
            ) =>
        {
            Err(error)
        }
        outcome => Ok((partition, outcome)),
    }
}

/// What a group's error means to a caller who is not a member.
fn refused_to_outsider(error: Error) -> Error {
    match error.fault {
        Fault::NotMember | Fault::Rebalancing | Fault::StaleGeneration => {
            Fault::HasMembers.because(error.message)
        }
        // The id is a share group's.
        Fault::UnknownGroup => {
            Fault::Refused.because(format!("the group takes no commits: {error}"))
        }
        _ => error,
    }
}

async fn fetch(
    client: &Client,
    broker: Option<&Broker>,
    groups: &[String],
    partitions: Option<&[TopicPartition]>,
    stable: bool,
    deadline: Instant,
) -> Result<OffsetFetchResponse, Error> {
    let indexes = || {
        partitions.map(|partitions| {
            partitions
                .iter()
                .map(|partition| (partition, partition.index))
        })
    };
    let build = |version| {
        let request = OffsetFetchRequest::default().with_require_stable(stable && version >= 7);
        if version < FIRST_BATCHED_VERSION {
            let topic = |name: &str, indexes| {
                OffsetFetchRequestTopic::default()
                    .with_name(text(name))
                    .with_partition_indexes(indexes)
            };
            return request
                .with_group_id(text(&groups[0]))
                .with_topics(indexes().map(|indexes| by_topic(indexes, topic)));
        }
        let topic = |name: &str, indexes| {
            OffsetFetchRequestTopics::default()
                .with_name(text(name))
                .with_partition_indexes(indexes)
        };
        let group = |id: &String| {
            OffsetFetchRequestGroup::default()
                .with_group_id(text(id))
                .with_topics(indexes().map(|indexes| by_topic(indexes, topic)))
        };
        request.with_groups(groups.iter().map(group).collect())
    };
    client.send(broker, deadline, build).await
}

async fn fetch_one(
    client: &Client,
    broker: Option<&Broker>,
    group: String,
    partitions: Option<&[TopicPartition]>,
    stable: bool,
    deadline: Instant,
) -> Result<StoredOffsets, Error> {
    let response = fetch(client, broker, &[group], partitions, stable, deadline).await?;
    match response.groups.first() {
        Some(group) => stored_offsets!(group),
        None => stored_offsets!(response),
    }
}

pub struct FetchOffsets<const STABLE: bool>;

impl<const STABLE: bool> GroupRequest for FetchOffsets<STABLE> {
    type Output = StoredOffsets;

    async fn send(
        client: &Client,
        broker: Option<&Broker>,
        groups: &[String],
        deadline: Instant,
    ) -> Result<ByGroup<StoredOffsets>, Error> {
        if client
            .version::<OffsetFetchRequest>(broker, deadline)
            .await?
            < FIRST_BATCHED_VERSION
        {
            return Ok(one_by_one(groups, |group| {
                fetch_one(client, broker, group, None, STABLE, deadline)
            })
            .await);
        }
        let response = fetch(client, broker, groups, None, STABLE, deadline).await?;
        Ok(response
            .groups
            .iter()
            .map(|group| (group.group_id.to_string(), stored_offsets!(group)))
            .collect())
    }
}

pub struct FetchShareOffsets;

impl GroupRequest for FetchShareOffsets {
    type Output = BTreeMap<TopicPartition, ShareOffset>;

    async fn send(
        client: &Client,
        broker: Option<&Broker>,
        groups: &[String],
        deadline: Instant,
    ) -> Result<ByGroup<Self::Output>, Error> {
        let group = |id: &String| {
            DescribeShareGroupOffsetsRequestGroup::default()
                .with_group_id(text(id))
                .with_topics(None)
        };
        let build = |_| {
            DescribeShareOffsets(
                DescribeShareGroupOffsetsRequest::default()
                    .with_groups(groups.iter().map(group).collect()),
            )
        };
        let mut outcomes = ByGroup::new();
        for group in client.send(broker, deadline, build).await? {
            let codes = group.partitions.iter().map(|&(.., code)| code);
            let checked = codes.chain([group.error_code]).try_for_each(Error::check);
            let started = group
                .partitions
                .into_iter()
                .filter(|(_, offset, _)| offset.start_offset >= 0);
            outcomes.insert(
                group.id,
                checked.map(|()| {
                    started
                        .map(|(partition, offset, _)| (partition, offset))
                        .collect()
                }),
            );
        }
        Ok(outcomes)
    }
}
