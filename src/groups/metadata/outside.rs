//! Commits that are made from outside a session.
//!
//! Invariant: such a commit is refused rather than stored with a part of its progress map, or
//! without its filter, its pauses or its mark of a retry topic.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{CommitMetadata, ResetMark, progress_map};
use crate::{
    kafka::{self, Admin, Fault},
    model::{
        FetchPosition, Problem, ProgressMap, Reason, RetryBacklog, SessionNotes, StoredOffset,
        TopicPartition, limits,
    },
    topics::Catalog,
};

/// It has no progress map. It keeps the pauses and the filter of `old`, and its mark of a retry topic.
pub fn stored_offset(
    catalog: &Catalog,
    partition: &TopicPartition,
    position: FetchPosition,
    old: Option<&StoredOffset>,
    reset: ResetMark,
) -> StoredOffset {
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
        reset: Some(reset),
        ..CommitMetadata::of_topic(catalog.get(&partition.topic).and_then(|topic| topic.id))
    };
    metadata.into_stored_offset(position)
}

/// A commit with some of it changed, and the rest as it was. Fails if that does not fit.
pub fn rewritten(
    partition: &TopicPartition,
    old: &StoredOffset,
    change: impl FnOnce(&mut FetchPosition, &mut CommitMetadata, &mut ProgressMap),
) -> Result<StoredOffset, Problem> {
    let mut position = old.position;
    let mut metadata = CommitMetadata::read(&old.metadata);
    let mut map = progress_map(old, metadata.topic_id);
    // A client that comes back must not undo the change with what it remembers.
    metadata.tenure = None;
    change(&mut position, &mut metadata, &mut map);
    let map = map.within(position.offset..i64::MAX);
    let (new, left_out) = metadata.with_map(position, &map, limits::COMMIT_METADATA_BYTES);
    if left_out.is_empty() && !new.metadata.is_empty() {
        return Ok(new);
    }
    Err(Reason::ProgressMapFull.because(format!(
        "the commit of {partition} has no room for this change beside its progress map, so the \
         group would repeat records. Let a worker go on first, or give the map up with `groups \
         reset --to {}` for that partition",
        position.offset
    )))
}

/// Where the brokers take too little metadata, a commit goes without, unless the group needs it.
pub async fn set_offsets(
    admin: &Admin,
    group: &str,
    mut offsets: Vec<(TopicPartition, StoredOffset)>,
    deadline: Instant,
) -> Result<Vec<(TopicPartition, Result<(), kafka::Error>)>, kafka::Error> {
    let outcomes = admin.set_offsets(group, offsets.clone(), deadline).await?;
    let mut outcomes = BTreeMap::from_iter(outcomes);
    offsets.retain(|(partition, stored)| {
        matches!(outcomes.get(partition), Some(Err(error)) if error.fault == Fault::MetadataTooLarge)
            && !needs_metadata(stored)
    });
    if !offsets.is_empty() {
        for (_, stored) in &mut offsets {
            stored.metadata.clear();
        }
        outcomes.extend(admin.set_offsets(group, offsets, deadline).await?);
    }
    Ok(outcomes.into_iter().collect())
}

fn needs_metadata(stored: &StoredOffset) -> bool {
    let metadata = CommitMetadata::read(&stored.metadata);
    metadata.filter.is_some()
        || metadata.notes.retry_backlog.is_some()
        || metadata.pauses.changes().next().is_some()
        || !progress_map(stored, metadata.topic_id).is_empty()
}
