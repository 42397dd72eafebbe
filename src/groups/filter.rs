//! Keeps sessions with different filters out of one group, where each would commit past records
//! that the other wants.

use super::CommitMetadata;
use crate::model::{FilterHash, Problem, Reason, StoredOffset, TopicPartition};

/// A session's filter, as its group sees it.
#[derive(Clone, Copy, Debug)]
pub struct GroupFilter {
    pub hash: Option<FilterHash>,
    pub replaces: bool,
}

impl GroupFilter {
    /// Another client's commit counts as one without a filter.
    pub fn conflict(
        self,
        group: &str,
        partition: &TopicPartition,
        stored: &StoredOffset,
    ) -> Option<Problem> {
        let metadata = CommitMetadata::read(&stored.metadata);
        let difference = match (metadata.filter, self.hash) {
            (theirs, ours) if theirs == ours || metadata.notes.retry_backlog.is_some() => {
                return None;
            }
            (None, _) => "without a filter, and this session has one",
            (_, None) => "with a filter, and this session has none",
            _ => "with another filter than this session's",
        };
        Some(Reason::FilterConflict.because(format!(
            "group {group:?} reads {partition} {difference}, so they would lose each other's \
             records; use another group, or set `replace_filter` to change the group's"
        )))
    }

    pub fn check<'a>(
        self,
        group: &str,
        commits: impl IntoIterator<Item = (&'a TopicPartition, &'a StoredOffset)>,
    ) -> Result<(), Problem> {
        let mut commits = commits.into_iter().filter(|_| !self.replaces);
        (commits.find_map(|(partition, stored)| self.conflict(group, partition, stored)))
            .map_or(Ok(()), Err)
    }
}
