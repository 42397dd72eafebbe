//! Commits that are made from outside a session. They carry no progress map.

use tokio::time::Instant;

use super::CommitMetadata;
use crate::{
    kafka::{self, Admin, Fault},
    model::{FetchPosition, RetryBacklog, SessionNotes, StoredOffset, TopicPartition},
    topics::Catalog,
};

/// A partition that `old` marks as a retry topic's stays marked.
pub fn stored_offset(
    catalog: &Catalog,
    partition: TopicPartition,
    position: FetchPosition,
    old: Option<&StoredOffset>,
) -> (TopicPartition, StoredOffset) {
    let backlog = old.and_then(|old| CommitMetadata::read(&old.metadata).notes.retry_backlog);
    let metadata = CommitMetadata {
        notes: SessionNotes {
            retry_backlog: backlog.map(|_| RetryBacklog::default()),
            ..SessionNotes::default()
        },
        ..CommitMetadata::of_topic(catalog.get(&partition.topic).and_then(|topic| topic.id))
    };
    (partition, metadata.into_stored_offset(position))
}

/// Leaves the metadata out if the brokers take too little of it.
pub async fn set_offsets(
    admin: &Admin,
    group: &str,
    mut offsets: Vec<(TopicPartition, StoredOffset)>,
    deadline: Instant,
) -> Result<Vec<(TopicPartition, Result<(), kafka::Error>)>, kafka::Error> {
    let outcomes = admin.set_offsets(group, offsets.clone(), deadline).await?;
    let mut errors = outcomes
        .iter()
        .filter_map(|(_, outcome)| outcome.as_ref().err());
    if !errors.any(|error| error.fault == Fault::MetadataTooLarge) {
        return Ok(outcomes);
    }
    offsets
        .iter_mut()
        .for_each(|(_, stored)| stored.metadata.clear());
    admin.set_offsets(group, offsets, deadline).await
}
