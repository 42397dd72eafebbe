//! Commits that are made from outside a session.

use tokio::time::Instant;

use super::{CommitMetadata, ResetMark, progress_map};
use crate::{
    kafka::{self, Admin, Fault},
    model::{
        FetchPosition, ProgressMap, RetryBacklog, SessionNotes, StoredOffset, TopicPartition,
        limits,
    },
    topics::Catalog,
};

/// It has no progress map. It keeps the pauses and the filter of `old`, and its mark of a retry topic.
pub fn stored_offset(
    catalog: &Catalog,
    partition: TopicPartition,
    position: FetchPosition,
    old: Option<&StoredOffset>,
    reset: Option<ResetMark>,
) -> (TopicPartition, StoredOffset) {
    let old = old
        .map(|old| CommitMetadata::read(&old.metadata))
        .unwrap_or_default();
    let metadata = CommitMetadata {
        notes: SessionNotes {
            retry_backlog: old.notes.retry_backlog.map(|_| RetryBacklog::default()),
            ..SessionNotes::default()
        },
        pauses: old.pauses,
        filter: old.filter,
        reset,
        ..CommitMetadata::of_topic(catalog.get(&partition.topic).and_then(|topic| topic.id))
    };
    (partition, metadata.into_stored_offset(position))
}

/// A commit with some of it changed, and the rest as it was.
pub fn rewritten(
    old: &StoredOffset,
    change: impl FnOnce(&mut FetchPosition, &mut CommitMetadata, &mut ProgressMap),
) -> StoredOffset {
    let mut position = old.position;
    let mut metadata = CommitMetadata::read(&old.metadata);
    let mut map = progress_map(old, metadata.topic_id);
    change(&mut position, &mut metadata, &mut map);
    let map = map.within(position.offset..i64::MAX);
    metadata
        .with_map(position, &map, limits::COMMIT_METADATA_BYTES)
        .0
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
