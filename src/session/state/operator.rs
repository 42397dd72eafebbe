//! Applies operators' skips and pauses.
//!
//! Both change what the next commit stores, and the operator's call reads that to confirm them.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use super::{
    SessionState,
    index::AssignmentEpoch,
    partition::{PartitionState, Status},
    record::{Destination, RecordState, WriteStep},
};
use crate::{
    model::{PauseChange, Reason, Skip, TopicId, TopicPartition},
    session::api::{NackReason, Notice, RecordCommand, RecordOutcome, RecordReport, RecordStage},
};

#[derive(Default)]
pub struct OperatorPauses {
    /// The last command for the whole group, for partitions that are assigned later.
    pub of_group: Option<Arc<PauseChange>>,
    /// No pause ends earlier.
    pub deadline: Option<Instant>,
}

impl SessionState {
    pub fn on_record_command(&mut self, now: Instant, command: &RecordCommand) -> RecordOutcome {
        let epoch = self.partitions.epoch_of(&command.partition.name)?;
        let state = &self.partitions[epoch];
        if state.is_final
            || state.is_seeking
            || TopicId::differ(state.id.topic_id, command.partition.topic_id)
        {
            return None;
        }
        let offset = command.offset.unwrap_or(state.commit_position().offset);
        let report = report(state, offset);
        let unsent = match state.pending.find(offset).map(|pending| pending.state()) {
            _ if command.offset.is_none() => return Some(Ok(report)),
            // Its copy would come back. In a moment it is there, or the write has failed.
            Some(RecordState::Forwarding(Destination::Retries, _, WriteStep::Writing)) => {
                return None;
            }
            Some(_) => None,
            None => {
                match state
                    .inherited
                    .plan_skip(state.next_queued().offset, offset, command.logged)
                {
                    Ok(skip) => Some(skip),
                    Err(not_pending) => return Some(Err(not_pending)),
                }
            }
        };
        if let Some(cause) = &command.skip {
            let name = &command.partition.name;
            self.skip(now, epoch, offset, unsent);
            self.partitions.has_abandoned_deliveries |= report.stage == RecordStage::InFlight;
            self.committer.is_urgent = true;
            let problem = Reason::RecordSkipped.because(format!(
                "offset {offset} of {name} was skipped {cause}; an answer for it is ignored"
            ));
            (self.actions).notify(Notice::on_partition(name, Some(offset), problem));
        }
        Some(Ok(report))
    }

    fn skip(&mut self, now: Instant, epoch: AssignmentEpoch, offset: i64, unsent: Option<Skip>) {
        let Some(skip) = unsent else {
            return self.partitions.update(epoch, |state, index| {
                let pending = &mut state.pending;
                // If the record then fails, its client drops the rest of the round.
                if pending.find(offset).is_some_and(|it| it.state().is_sent()) {
                    pending.take_back_after(now, index, offset);
                }
                pending.settle(now, index, offset);
            });
        };
        self.partitions.update(epoch, |state, _| {
            state.pending.revision += 1;
            match skip {
                Skip::Advance(next) => state.pass_next_record(next),
                Skip::Mark(leader_epoch) => state
                    .inherited
                    .mark_settled(offset..offset + 1, leader_epoch),
            }
            // What stopped the fetch may be behind it now. If not, it stops again.
            if matches!(state.status, Status::Blocked | Status::ResettingOffset) {
                state.status = Status::Fetching;
            }
        });
        self.partitions.restart_fetch(epoch);
    }

    /// Ignores listed partitions that it does not own. The operator's call finds their owners.
    pub fn set_operator_pause(
        &mut self,
        now: Instant,
        change: &Arc<PauseChange>,
        listed: &BTreeSet<TopicPartition>,
    ) {
        if change.is_for_group {
            self.pauses.of_group = self.pauses.of_group.take().max(Some(change.clone()));
        }
        let is_covered = |state: &PartitionState| {
            !state.is_final && (change.is_for_group || listed.contains(&state.id.name))
        };
        for epoch in self.partitions.select(is_covered) {
            self.apply_pause(now, epoch, Some(change));
        }
    }

    pub(super) fn apply_pause(
        &mut self,
        now: Instant,
        epoch: AssignmentEpoch,
        change: Option<&Arc<PauseChange>>,
    ) {
        if let Some(change) = change {
            self.committer.is_urgent |= self.partitions.update(epoch, |state, _| {
                let is_new = state.pauses.merge(change);
                state.pending.revision += u64::from(is_new);
                is_new
            });
        }
        self.review_pause(now, epoch);
    }

    pub(super) fn end_due_pauses(&mut self, now: Instant) {
        if self.pauses.deadline.take_if(|due| now >= *due).is_some() {
            for epoch in self.partitions.select(|_| true) {
                self.review_pause(now, epoch);
            }
        }
    }

    /// Stops or starts the partition as its pauses now say, and tells the client.
    fn review_pause(&mut self, now: Instant, epoch: AssignmentEpoch) {
        let clock = self.partitions.clock;
        // That is rounded up, and no pause may end early.
        let now_ms = clock.millis_at(now) - 1;
        let state = &self.partitions[epoch];
        let end = state.pauses.next_end_ms(now_ms);
        let end = end.map(|millis| clock.instant_at(millis.saturating_add(1)));
        self.pauses.deadline = self.pauses.deadline.into_iter().chain(end).min();
        let name = &state.id.name;
        let pause = (state.pauses.in_force(now_ms)).and_then(|change| change.pause.as_ref());
        let problem =
            match pause {
                _ if pause.is_some() == state.is_paused_by_operator => return,
                Some(pause) => Reason::PausedByOperator
                    .because(format!("{name} is paused {}", pause.describe())),
                None => Reason::ResumedByOperator
                    .because(format!("an operator's pause of {name} is over")),
            };
        self.actions
            .notify(Notice::on_partition(name, None, problem));
        self.partitions.update(epoch, |state, _| {
            state.is_paused_by_operator = !state.is_paused_by_operator;
            state.drop_queue_if_paused();
        });
    }
}

fn report(state: &PartitionState, offset: i64) -> RecordReport {
    let pending = state.pending.get(offset);
    let is_blocked = state.status == Status::Blocked && offset == state.fetch_position.offset;
    RecordReport {
        offset,
        stage: match state.pending.find(offset).map(|pending| pending.state()) {
            None if is_blocked => RecordStage::Blocked,
            None => RecordStage::Unsent,
            Some(RecordState::WaitingForKey | RecordState::Due | RecordState::Acked) => {
                RecordStage::Waiting
            }
            Some(RecordState::InFlight(_)) => RecordStage::InFlight,
            Some(RecordState::Backoff(_)) => RecordStage::Backoff,
            Some(RecordState::Forwarding(..) | RecordState::Producing(_)) => {
                RecordStage::Forwarding
            }
        },
        attempts: (pending.map_or(state.inherited.retry_state(offset), |pending| pending.retry))
            .attempts,
        last_nack_reason: nack_reason(state, offset),
    }
}

pub(super) fn nack_reason(state: &PartitionState, offset: i64) -> Option<NackReason> {
    let pending = state.pending.get(offset)?;
    let first_read = (pending.origin.as_ref()).map_or(&state.id, |origin| &origin.partition);
    Some(NackReason {
        text: pending.failure.clone()?,
        origin: first_read.name.topic.clone(),
    })
}
