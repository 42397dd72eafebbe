//! The request that asks a leader where leader epochs end in its log.

use kafka_protocol::messages::{
    OffsetForLeaderEpochRequest,
    offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic},
};

use super::{CONSUMER_REPLICA_ID, by_topic, text};
use crate::model::TopicPartition;

/// Each partition comes with the epoch that is asked about, and the leader's current one.
pub fn epoch_ends_request<'a>(
    asked: impl Iterator<Item = (&'a TopicPartition, Option<i32>, Option<i32>)>,
) -> OffsetForLeaderEpochRequest {
    let partitions = asked.map(|(name, epoch, current)| {
        let partition = OffsetForLeaderPartition::default()
            .with_partition(name.index)
            .with_leader_epoch(epoch.unwrap_or(-1))
            .with_current_leader_epoch(current.unwrap_or(-1));
        (name, partition)
    });
    let topic = |name: &str, partitions| {
        OffsetForLeaderTopic::default()
            .with_topic(text(name))
            .with_partitions(partitions)
    };
    OffsetForLeaderEpochRequest::default()
        .with_replica_id(CONSUMER_REPLICA_ID.into())
        .with_topics(by_topic(partitions, topic))
}
