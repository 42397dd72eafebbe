//! The groups that read a topic, and how far each is with one of its records.

use tokio::time::Instant;

use super::{ADMIN_TIMEOUT, CommitMetadata, Groups, for_many, progress_map, retry_until};
use crate::model::{
    Filter, ListedGroup, Problem, StoredOffset, StoredOffsets, Topic, TopicId, TopicPartition,
};

/// More would only repeat one outage.
const MAX_PROBLEMS: usize = 20;

pub struct TopicGroup {
    pub group: ListedGroup,
    /// Only those that were made in this topic, and not in an earlier one of its name.
    pub committed: StoredOffsets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordProgress {
    Passed,
    Retrying,
    NotPassed,
    NoOffset,
}

impl TopicGroup {
    pub fn is_filtered(&self) -> bool {
        (self.committed.values())
            .any(|stored| CommitMetadata::read(&stored.metadata).filter.is_some())
    }

    pub fn progress(
        &self,
        topic: &Topic,
        partition: &TopicPartition,
        offset: i64,
    ) -> RecordProgress {
        let Some(stored) = self.committed.get(partition) else {
            return RecordProgress::NoOffset;
        };
        let map = progress_map(stored, topic.id);
        if offset < stored.position.offset || map.settled.contains(&offset) {
            RecordProgress::Passed
        } else if map.retry_state(offset).attempts > 0 {
            RecordProgress::Retrying
        } else {
            RecordProgress::NotPassed
        }
    }
}

impl Groups {
    /// Sorted by id. Kafka has no index of this, so it asks about every group that is `wanted`.
    pub async fn of_topic(
        &self,
        topic: &Topic,
        wanted: &Filter,
        deadline: Instant,
    ) -> Result<(Vec<TopicGroup>, Vec<Problem>), Problem> {
        let mut listing = self.list(deadline).await?;
        listing.groups.retain(|group| wanted.matches(&group.id));
        let read = |group, deadline| self.as_reader_of(topic, group, deadline);
        let mut groups = Vec::new();
        for outcome in for_many(listing.groups, (ADMIN_TIMEOUT, deadline), read).await {
            match outcome {
                Ok(group) => groups.extend(group),
                Err(problem) => listing.problems.push(problem),
            }
        }
        listing.problems.truncate(MAX_PROBLEMS);
        Ok((groups, listing.problems))
    }

    async fn as_reader_of(
        &self,
        topic: &Topic,
        group: ListedGroup,
        deadline: Instant,
    ) -> Result<Option<TopicGroup>, Problem> {
        let id = &group.id;
        let named = |problem: Problem| (problem.reason).because(format!("group {id:?}: {problem}"));
        let mut committed = self
            .offsets_of(id, group.protocol, deadline)
            .await
            .map_err(named)?;
        committed.retain(|partition, stored: &mut StoredOffset| {
            partition.topic == topic.name
                && !TopicId::differ(CommitMetadata::read(&stored.metadata).topic_id, topic.id)
        });
        let mut reads = !committed.is_empty();
        if !reads && !group.state.has_no_members() {
            let describe = |deadline| self.admin.describe_group(id, deadline);
            let members = retry_until(deadline, describe)
                .await
                .map_err(named)?
                .members;
            let mut assigned = members.iter().flat_map(|member| &member.partitions);
            reads = assigned.any(|partition| partition.topic == topic.name);
        }
        Ok(reads.then_some(TopicGroup { group, committed }))
    }
}
