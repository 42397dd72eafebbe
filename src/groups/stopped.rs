//! Skips and pauses for partitions that no session owns. Both rewrite the commit.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    Groups,
    description::{describe_existing, refuse_share_group},
    metadata::{ResetMark, rewritten},
    offset_backup,
    usage::has_live_session,
};
use crate::{
    kafka,
    model::{
        GroupDescription, GroupMember, PauseChange, Problem, Skip, StoredOffset, StoredOffsets,
        TopicIdPartition, TopicPartition,
    },
};

pub struct GroupSnapshot {
    pub commits: StoredOffsets,
    /// From just after the commits, so it has every member that made one of them and is still there.
    pub description: GroupDescription,
}

impl GroupSnapshot {
    pub fn owner(&self, partition: &TopicPartition) -> Option<&GroupMember> {
        (self.description.members.iter()).find(|member| member.partitions.contains(partition))
    }

    /// Whether nobody reads the partition, and Kafka takes a commit for it from outside the group.
    pub fn is_stopped(&self, partition: &TopicPartition) -> bool {
        self.description.state.has_no_members()
            && !self.commits.get(partition).is_some_and(has_live_session)
    }
}

impl Groups {
    pub async fn snapshot(&self, id: &str, deadline: Instant) -> Result<GroupSnapshot, Problem> {
        let commits = self.committed(id, deadline).await?;
        let description = describe_existing(&self.admin, id, deadline).await?;
        refuse_share_group(id, description.protocol)?;
        Ok(GroupSnapshot {
            commits,
            description,
        })
    }

    /// The commit that [`Self::skip_stopped`] makes. It counts as a reset, so that it can be undone.
    pub fn commit_of_skip(
        (partition, old): (&TopicIdPartition, &StoredOffset),
        (offset, skip): (i64, Skip),
    ) -> Result<StoredOffset, Problem> {
        rewritten(&partition.name, old, |position, metadata, map| {
            metadata.topic_id = partition.topic_id;
            metadata.reset = Some(ResetMark {
                at_ms: Timestamp::now().as_millisecond(),
                count: 1,
                old_offset: Some(position.offset),
            });
            match skip {
                Skip::Advance(next) => *position = next,
                Skip::Mark(leader_epoch) => map.mark_settled(offset..offset + 1, leader_epoch),
            }
        })
    }

    pub async fn skip_stopped(
        &self,
        id: &str,
        (partition, old): (&TopicIdPartition, &StoredOffset),
        skip: (i64, Skip),
        cause: &str,
        deadline: Instant,
    ) -> Result<(), Problem> {
        let new = Self::commit_of_skip((partition, old), skip)?;
        offset_backup::log("skipping a record", id, [(&partition.name, old)], cause);
        self.store(id, vec![(partition.name.clone(), new)], deadline)
            .await
    }

    /// The commits that [`Self::pause_stopped`] makes. Fails if any has no room for the change.
    pub fn commits_of_pause<'a>(
        commits: impl IntoIterator<Item = (&'a TopicPartition, &'a StoredOffset)>,
        change: &Arc<PauseChange>,
    ) -> Result<Vec<(TopicPartition, StoredOffset)>, Problem> {
        let changed = |(partition, old): (&TopicPartition, _)| {
            let new = rewritten(partition, old, |_, metadata, _| {
                metadata.pauses.merge(change);
            });
            Ok((partition.clone(), new?))
        };
        commits.into_iter().map(changed).collect()
    }

    pub async fn pause_stopped(
        &self,
        id: &str,
        commits: Vec<(&TopicPartition, &StoredOffset)>,
        change: &Arc<PauseChange>,
        deadline: Instant,
    ) -> Result<(), Problem> {
        self.store(id, Self::commits_of_pause(commits, change)?, deadline)
            .await
    }

    /// It is not retried, since a member may have come and committed by then.
    async fn store(
        &self,
        id: &str,
        offsets: Vec<(TopicPartition, StoredOffset)>,
        deadline: Instant,
    ) -> Result<(), Problem> {
        let outcomes = self.admin.set_offsets(id, offsets, deadline).await?;
        let errors = outcomes
            .into_iter()
            .filter_map(|(_, outcome)| outcome.err());
        Ok(kafka::Error::check_all(errors)?)
    }
}
