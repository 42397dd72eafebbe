//! Commits for a broadcast's group, keeps it down to what its session reads, and deletes it.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{Instant, sleep};

use super::machine::{Commit, CommitFailure, Machine};
use crate::{
    groups::{CommitMetadata, has_members, retry_until},
    kafka::{Admin, Fault},
    model::{Reason, TopicPartition},
    telemetry::COMMITS,
};

const PATIENCE: Duration = Duration::from_secs(3);
/// Thousands of broadcasts may be refused at once.
const FAILURE_PAUSE: Duration = Duration::from_millis(400);

pub struct Broadcast<'a> {
    id: String,
    admin: &'a Admin,
    /// No longer read. Their offsets would show as lag for as long as the session lives.
    dropped: BTreeSet<TopicPartition>,
    commits: u64,
}

impl<'a> Broadcast<'a> {
    pub fn new(id: String, admin: &'a Admin) -> Self {
        let dropped = BTreeSet::new();
        Self {
            id,
            admin,
            dropped,
            commits: 0,
        }
    }

    /// The work of one commit. It needs no handle of the session's own, and cannot land once it ends.
    pub fn commit(
        &mut self,
        commits: Vec<Commit>,
    ) -> impl Future<Output = Result<(), CommitFailure>> + use<'a> {
        self.commits += 1;
        let metadata = CommitMetadata {
            liveness_sequence: Some(self.commits),
            broadcast: true,
            ..CommitMetadata::default()
        };
        let offsets = commits
            .into_iter()
            .map(|it| it.to_stored_offset(&metadata))
            .collect();
        let (admin, id) = (self.admin, self.id.clone());
        async move {
            let error = match admin
                .set_offsets(&id, offsets, Instant::now() + PATIENCE)
                .await
            {
                Ok(outcomes) => (outcomes.into_iter().filter_map(|(_, it)| it.err()))
                    .max_by_key(|it| it.is_permanent()),
                Err(error) => Some(error),
            };
            COMMITS.add_to(if error.is_none() { "stored" } else { "failed" }, 1);
            match error {
                None => Ok(()),
                Some(it) if it.fault == Fault::HasMembers => {
                    Err(CommitFailure::Permanent(has_members(&id)))
                }
                Some(it) if it.is_permanent() => Err(CommitFailure::Permanent(it.into())),
                Some(it) => {
                    sleep(FAILURE_PAUSE).await;
                    Err(CommitFailure::Retriable(it.message))
                }
            }
        }
    }

    pub fn revoked(&mut self, partitions: &[TopicPartition]) {
        self.dropped.extend(partitions.iter().cloned());
    }

    /// The work of deleting stale offsets, once no commit in flight could bring them back.
    /// Deleting one too many is harmless, since the next beat restores it.
    pub fn tidy(&mut self, machine: &Machine) -> Option<impl Future<Output = ()> + use<'a>> {
        self.dropped.retain(|partition| !machine.owns(partition));
        if self.dropped.is_empty() || machine.is_committing() || machine.is_closing() {
            return None;
        }
        let stale = Vec::from_iter(std::mem::take(&mut self.dropped));
        let (admin, id) = (self.admin, self.id.clone());
        Some(async move {
            let delete = |deadline| admin.delete_offsets(&id, stale.clone(), deadline);
            retry_until(Instant::now() + PATIENCE * 10, delete)
                .await
                .ok();
        })
    }

    /// Call it when no commit can be in flight, or that would make the group again.
    pub async fn delete(self) {
        let delete = |deadline| self.admin.delete_group(&self.id, deadline);
        if let Err(problem) = retry_until(Instant::now() + PATIENCE, delete).await
            && problem.reason != Reason::GroupNotFound
        {
            tracing::warn!(cause = problem.message, "the group is left to the sweeper");
        }
    }
}
