//! What a session itself knows of the partitions whose start offsets it looks up.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    groups::CommitMetadata,
    model::{FetchPosition, StoredOffset, Tenure, TopicIdPartition, TopicName, TopicPartition},
    session::{
        state::{SessionState, TargetAssignment},
        subscription::Reappeared,
    },
};

#[derive(Default)]
pub struct Recalled {
    pub reappeared: BTreeMap<TopicPartition, Reappeared>,
    pub retry_topics: BTreeSet<TopicName>,
    /// What the client says of its last session: the tenure, and up to where all is settled.
    pub claims: BTreeMap<TopicIdPartition, (Tenure, Option<FetchPosition>)>,
}

impl Recalled {
    /// It has only the claims.
    pub fn of(session: &SessionState, target: &TargetAssignment) -> Self {
        let claim = |id: &TopicIdPartition| {
            let handover = session.handover(&id.name)?;
            let claim = (handover.tenure, handover.position);
            Some((id.name.with_id(handover.topic_id), claim))
        };
        Self {
            claims: target.iter().filter_map(claim).collect(),
            ..Self::default()
        }
    }

    /// Unset if another owner, a Seek or a reset has come between, or the topic may be another.
    pub fn tenure(&self, partition: &TopicIdPartition, commit: &StoredOffset) -> Option<Tenure> {
        let (claimed, _) = partition.topic_id.and(self.claims.get(partition))?;
        (CommitMetadata::read(&commit.metadata).tenure).filter(|tenure| tenure == claimed)
    }

    /// The commit's position, or a later one that the client has a right to claim.
    pub fn position(&self, partition: &TopicIdPartition, commit: &StoredOffset) -> FetchPosition {
        (self.tenure(partition, commit))
            .and_then(|_| self.claims[partition].1)
            .filter(|at| at.leader_epoch.is_some() && at.offset > commit.position.offset)
            .unwrap_or(commit.position)
    }
}
