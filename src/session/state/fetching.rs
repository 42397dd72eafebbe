//! Applies what the fetcher reports: records, a truncated log, or an offset that is out of range.

use std::{cmp::min_by_key, time::Instant};

use super::{
    SessionState,
    actions::{Action, StartOffset},
    index::AssignmentEpoch,
    intake,
    partition::Status,
};
use crate::{
    kafka::{self, ReaderEvent},
    model::{FetchPosition, ProgressMap, Record, TopicPartition},
    session::api::Notice,
};

impl SessionState {
    /// How many more bytes of records it would take now.
    pub fn free_capacity(&self) -> usize {
        if self.intake.lacks_memory {
            return 0;
        }
        match &self.locks {
            Some(locks) => locks.free_bytes(&self.partitions),
            None => intake::free_capacity(&self.partitions),
        }
    }

    pub fn queue_room(&self) -> usize {
        intake::queue_room(&self.partitions)
    }

    /// Without its large records.
    pub fn memory(&self) -> usize {
        intake::memory(&self.partitions).saturating_sub(self.intake.large_bytes)
    }

    pub fn set_large_bytes(&mut self, bytes: usize) {
        self.intake.large_bytes = bytes;
    }

    pub fn set_lacks_memory(&mut self, lacks_memory: bool) {
        self.intake.lacks_memory = lacks_memory;
    }

    pub fn on_wait_for_room(&mut self, now: Instant, partition: &TopicPartition) {
        (self.intake).report_wait_for_room(now, partition, &mut self.actions);
    }

    /// `has_more` says whether the fetcher has records waiting.
    pub fn limit_memory(&mut self, now: Instant, limit: usize, has_more: impl FnOnce() -> bool) {
        self.partitions.memory_limit = limit;
        // An automatic window promises the client no more than its least size.
        let records = self.partitions.index.window_records;
        let is_short = (self.config.window.min_records).is_none_or(|least| records < least);
        // A reader that was throttled between two fetches holds nothing, though the log goes on.
        if self.is_throttled()
            && is_short
            && !self.config.auto_ack
            && (self.is_behind() || has_more())
        {
            (self.intake).report_throttling(now, &self.partitions, &mut self.actions);
        }
    }

    /// Whether only the memory limit keeps it from taking records.
    pub fn is_throttled(&self) -> bool {
        self.queue_room() > 0
            && (self.intake.lacks_memory || intake::free_capacity(&self.partitions) == 0)
    }

    /// `records` are those before `next` that the session's filter has kept.
    pub fn on_selected(
        &mut self,
        now: Instant,
        partition: &TopicPartition,
        records: Vec<Record>,
        next: FetchPosition,
    ) {
        if self.locks.is_some() {
            self.on_locked_records(now, partition, records);
        } else if let Some(epoch) = self.partitions.fetching(partition) {
            self.progress.has_moved = true;
            self.partitions.update(epoch, |state, _| {
                state.enqueue(records);
                state.advance_to(next);
            });
        }
    }

    /// Ignores an event from before the partition's last seek or stop. Fails if the session cannot
    /// go on.
    pub fn on_fetched(&mut self, now: Instant, event: ReaderEvent) -> Result<(), kafka::Error> {
        match (self.partitions.fetching(event.partition()), event) {
            (_, ReaderEvent::Failed(_, error)) if error.is_permanent() => return Err(error),
            (None, ReaderEvent::Records(partition, records)) if self.locks.is_some() => {
                self.on_locked_records(now, &partition, records);
            }
            (None, _) => {}
            (Some(epoch), ReaderEvent::Diverged(partition, point)) => {
                let state = &self.partitions[epoch];
                // Records before the divergence that are not settled are sent again.
                let position =
                    min_by_key(point, state.commit_position(), |position| position.offset);
                let notice = Notice::truncated(
                    &partition,
                    state.fetch_position.offset,
                    point.offset,
                    position.offset,
                );
                let progress = state.progress().within(position.offset..point.offset);
                self.restart(now, epoch, position, progress, notice);
            }
            (Some(epoch), event) => {
                self.progress.has_moved = true;
                intake::on_fetched(now, epoch, event, &mut self.partitions, &mut self.actions)
            }
        }
        Ok(())
    }

    /// `log_start` is unset if Kafka did not say.
    pub fn on_log_start_offset(
        &mut self,
        now: Instant,
        epoch: AssignmentEpoch,
        log_start: Option<FetchPosition>,
    ) {
        let state = self.partitions.get(epoch);
        let Some(state) = state.filter(|state| state.status == Status::ResettingOffset) else {
            return;
        };
        let Some(log_start) = log_start else {
            return (self.actions).push(Action::FindLogStartOffset(epoch, state.id.name.clone()));
        };
        let notice = Notice::offset_reset(
            &state.id.name,
            state.fetch_position.offset,
            log_start.offset,
        );
        if log_start.offset > state.fetch_position.offset {
            self.partitions.update(epoch, |state, _| {
                state.fetch_position = log_start;
                state.status = Status::Fetching;
            });
            return self.actions.notify(notice);
        }
        // The log was truncated, and no epoch says where. Any of its offsets may name other records.
        self.restart(now, epoch, log_start, ProgressMap::default(), notice);
    }

    /// Gives the partition up, and takes it again from `position`.
    fn restart(
        &mut self,
        now: Instant,
        epoch: AssignmentEpoch,
        position: FetchPosition,
        progress: ProgressMap,
        notice: Notice,
    ) {
        // Its progress may be in a transaction that now aborts, so only its commit can be trusted.
        if self.config.is_transactional {
            self.lose(now, &[epoch].into());
            self.actions.notify(notice);
            return (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
        }
        let state = &self.partitions[epoch];
        let start = StartOffset {
            partition: state.id.clone(),
            position,
            end_offset: state.end_offset,
            high_watermark: state.high_watermark,
            is_committed: false,
            progress,
            pauses: state.pauses.clone(),
            group_pause: None,
            was_in_outage: false,
            tenure: None,
            notice: Some(notice),
        };
        self.lose(now, &[epoch].into());
        self.assign(now, vec![start], true);
    }
}
