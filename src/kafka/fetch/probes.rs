//! What a reader asks a leader when Fetch itself does not say.

use std::collections::HashMap;

use kafka_protocol::{
    ResponseError,
    messages::{
        ListOffsetsRequest, OffsetForLeaderEpochRequest,
        list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
        offset_for_leader_epoch_response::EpochEndOffset,
    },
};
use tokio::time::Instant;

use crate::{
    kafka::{
        Client, Error, Fault,
        codec::{Api, FetchedPartition, known},
        wire::{CONSUMER_REPLICA_ID, by_topic, epoch_ends_request, text},
    },
    model::{Broker, FetchPosition, TopicPartition},
};

/// Before this version, OffsetForLeaderEpoch needs a broker's rights.
const FIRST_FOR_CONSUMERS: i16 = 3;
const FIRST_WITH_LOCAL_START: i16 = 8;
const EARLIEST_LOCAL_TIMESTAMP: i64 = -4;

async fn speaks<A: Api>(
    client: &Client,
    broker: &Broker,
    version: i16,
    deadline: Instant,
) -> Result<bool, Error> {
    match client.version::<A>(Some(broker), deadline).await {
        Err(error) if error.fault == Fault::Unsupported => Ok(false),
        newest => Ok(newest? >= version),
    }
}

/// Checks positions against the leader's log, as Fetch does from version 12 on. Each comes with the
/// leader's current epoch. Returns what such a Fetch would answer for those that fail the check.
pub async fn validate(
    client: &Client,
    leader: &Broker,
    positions: HashMap<&TopicPartition, (FetchPosition, Option<i32>)>,
    deadline: Instant,
) -> Result<HashMap<TopicPartition, FetchedPartition>, Error> {
    if !speaks::<OffsetForLeaderEpochRequest>(client, leader, FIRST_FOR_CONSUMERS, deadline).await?
    {
        return Ok(HashMap::new());
    }
    let build = |_| {
        let asked = positions.iter();
        epoch_ends_request(
            asked.map(|(&name, (position, current))| (name, position.leader_epoch, *current)),
        )
    };
    let mut ends = HashMap::new();
    for topic in client.send(Some(leader), deadline, build).await?.topics {
        for end in topic.partitions {
            ends.insert(
                TopicPartition::new(topic.topic.as_str(), end.partition),
                end,
            );
        }
    }
    let objection = |(name, (position, _)): (&TopicPartition, _)| {
        let answer = match ends.get(name) {
            Some(end) => objection(position, end)?,
            None => refusal(name.index, ResponseError::NotLeaderOrFollower.code()),
        };
        Some((name.clone(), answer))
    };
    Ok(positions.into_iter().filter_map(objection).collect())
}

fn objection(position: FetchPosition, end: &EpochEndOffset) -> Option<FetchedPartition> {
    if end.error_code != 0 {
        return Some(refusal(end.partition, end.error_code));
    }
    let Some((offset, epoch)) = known(end.end_offset).zip(known(end.leader_epoch)) else {
        return Some(refusal(
            end.partition,
            ResponseError::OffsetOutOfRange.code(),
        ));
    };
    let leader_epoch = Some(epoch);
    let diverges = leader_epoch < position.leader_epoch || offset < position.offset;
    diverges.then(|| FetchedPartition {
        diverging_epoch: Some(FetchPosition {
            offset,
            leader_epoch,
        }),
        ..refusal(end.partition, 0)
    })
}

fn refusal(index: i32, error_code: i16) -> FetchedPartition {
    FetchedPartition {
        index,
        error_code,
        ..FetchedPartition::default()
    }
}

/// Those of these offsets that are on the leader's own disk, and not only in tiered storage. A
/// partition that the leader cannot answer for is left out.
pub async fn keep_local(
    client: &Client,
    leader: &Broker,
    mut offsets: HashMap<TopicPartition, i64>,
    deadline: Instant,
) -> Result<HashMap<TopicPartition, i64>, Error> {
    if !speaks::<ListOffsetsRequest>(client, leader, FIRST_WITH_LOCAL_START, deadline).await? {
        return Ok(offsets);
    }
    let build = |_| {
        let partitions = offsets.keys().map(|name| {
            let asked = ListOffsetsPartition::default()
                .with_partition_index(name.index)
                .with_timestamp(EARLIEST_LOCAL_TIMESTAMP);
            (name, asked)
        });
        let topic = |name: &str, partitions| {
            ListOffsetsTopic::default()
                .with_name(text(name))
                .with_partitions(partitions)
        };
        ListOffsetsRequest::default()
            .with_replica_id(CONSUMER_REPLICA_ID.into())
            .with_topics(by_topic(partitions, topic))
    };
    let response = client.send(Some(leader), deadline, build).await?;
    let mut local = HashMap::new();
    for topic in response.topics {
        for start in topic.partitions {
            let name = TopicPartition::new(topic.name.as_str(), start.partition_index);
            let is_local =
                |&(_, offset): &(_, i64)| start.error_code == 0 && offset >= start.offset;
            local.extend(offsets.remove_entry(&name).filter(is_local));
        }
    }
    Ok(local)
}
