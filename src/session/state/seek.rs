//! Checks a Seek command, and answers it once its offsets are committed.
//!
//! Invariant: a partition sends nothing between its seek and the reply.

use std::{collections::BTreeMap, time::Instant};

use super::{
    actions::Actions,
    commit_commands::REPLY_TIMEOUT,
    committer::Committer,
    index::AssignmentEpoch,
    partition::{PartitionState, Status},
    partitions::{Epochs, Partitions},
};
use crate::{
    model::{FetchPosition, Problem, Reason, TopicId, TopicPartition},
    session::api::{Scope, Seek},
};

/// The partitions that a Seek is about to move.
pub type SeekTargets = BTreeMap<TopicPartition, AssignmentEpoch>;

pub fn not_owned(partition: &TopicPartition) -> Problem {
    let message = format!(
        "{partition} is not assigned to this session, waits for Confirm, or is being revoked"
    );
    Reason::PartitionNotOwned.because(message)
}

fn seekable(partitions: &Partitions, epoch: AssignmentEpoch) -> Option<&PartitionState> {
    (partitions.get(epoch))
        .filter(|state| state.status != Status::Revoking && !state.is_unconfirmed)
}

/// Checks all that needs no request to Kafka.
pub fn targets(partitions: &Partitions, seek: &Seek) -> Result<SeekTargets, Problem> {
    let target = |name: &TopicPartition, topic_id: Option<TopicId>| {
        let epoch = partitions.epoch_of(name).ok_or_else(|| not_owned(name))?;
        let state = seekable(partitions, epoch).ok_or_else(|| not_owned(name))?;
        if TopicId::differ(state.id.topic_id, topic_id) {
            let message = format!("the offset for {name} is from another topic of that name");
            return Err(Reason::TopicRecreated.because(message));
        }
        Ok((name.clone(), epoch))
    };
    match seek {
        Seek::Offsets(offsets) => (offsets.iter())
            .map(|(name, offset)| target(name, offset.topic_id))
            .collect(),
        Seek::OffsetSpec(_, Scope::Listed(names)) => {
            names.iter().map(|name| target(name, None)).collect()
        }
        Seek::OffsetSpec(_, Scope::All) => Ok(partitions
            .names()
            .flat_map(|name| target(name, None))
            .filter(|&(_, epoch)| !partitions[epoch].is_retry)
            .collect()),
    }
}

/// The states that replace the targets'. Fails if one was revoked while the offsets were looked up.
pub fn moved_states(
    partitions: &Partitions,
    targets: &SeekTargets,
    offsets: &BTreeMap<TopicPartition, FetchPosition>,
    resume: bool,
) -> Result<Vec<PartitionState>, Problem> {
    let moved = |(name, &epoch): (&TopicPartition, &AssignmentEpoch)| {
        let found = seekable(partitions, epoch).zip(offsets.get(name));
        let (old, &position) = found.ok_or_else(|| not_owned(name))?;
        let mut state = old.moved_to(position);
        state.is_seeking = true;
        state.resumes_after_seek = resume;
        Ok(state)
    };
    targets.iter().map(moved).collect()
}

/// A Seek that has moved its partitions, and waits for their commit.
pub struct PendingSeek {
    command_id: String,
    pub epochs: Epochs,
    pub deadline: Instant,
}

impl PendingSeek {
    pub fn new(now: Instant, command_id: String, epochs: Epochs) -> Self {
        Self {
            command_id,
            epochs,
            deadline: now + REPLY_TIMEOUT,
        }
    }

    /// Set once the command can be answered.
    pub fn outcome(
        &self,
        now: Instant,
        partitions: &Partitions,
        committer: &Committer,
    ) -> Option<Result<(), Problem>> {
        if committer.uncommitted(partitions, &self.epochs).is_none() {
            return Some(Ok(()));
        }
        (now >= self.deadline).then(|| {
            Err(Reason::CommitFailed.because(format!(
                "reading goes on from the new offset, but its commit is still being retried: {}",
                committer.last_failure()
            )))
        })
    }

    pub fn finish(
        self,
        outcome: Result<(), Problem>,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        let has_succeeded = outcome.is_ok();
        actions.reply(self.command_id, outcome);
        for epoch in self.epochs {
            if partitions.get(epoch).is_some() {
                partitions.update(epoch, |state, _| {
                    state.is_seeking = false;
                    state.is_paused &= !(has_succeeded && state.resumes_after_seek);
                });
            }
        }
    }
}
