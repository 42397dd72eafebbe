//! Takes in what the fetcher reports, and bounds how much it may hand over.
//!
//! Invariant: no record is skipped without a notice.

use std::time::Instant;

use super::{
    actions::{Action, Actions},
    index::AssignmentEpoch,
    notices::NoticeLimiter,
    partition::Status,
    partitions::Partitions,
};
use crate::{
    kafka::ReaderEvent,
    model::{Reason, TopicPartition},
    session::api::Notice,
};

/// Records that are fetched and not yet pending are asked for only up to this size.
const QUEUE_BYTES: usize = 512 * 1024;
/// What tracks a record that has a state of its own. Each record of the window is charged this, since
/// any may come to need one.
pub const RECORD_OVERHEAD_BYTES: usize = 400;

#[derive(Default)]
pub struct Intake {
    /// The size of the session's large records, which the budget counts by itself.
    pub large_bytes: usize,
    /// The next record waits for memory to be decoded in.
    pub lacks_memory: bool,
    notices: NoticeLimiter,
}

/// What the session's records take, in whatever state they are.
pub fn memory(partitions: &Partitions) -> usize {
    let index = &partitions.index;
    let window =
        index.window_bytes + index.output_bytes + index.window_records * RECORD_OVERHEAD_BYTES;
    partitions.queued_bytes + window + partitions.held_bytes
}

pub fn queue_room(partitions: &Partitions) -> usize {
    let usual = QUEUE_BYTES.saturating_sub(partitions.queued_bytes);
    usual.max(partitions.room_for_more_partitions().min(QUEUE_BYTES))
}

pub fn free_capacity(partitions: &Partitions) -> usize {
    queue_room(partitions).min(partitions.memory_limit.saturating_sub(memory(partitions)))
}

impl Intake {
    pub fn report_wait_for_room(
        &mut self,
        now: Instant,
        partition: &TopicPartition,
        actions: &mut Actions,
    ) {
        if self.notices.allow(now, Reason::MemoryBudgetFull) {
            let problem = Reason::MemoryBudgetFull.because(format!(
                "{partition} waits at a large record, for which the instance's --memory-budget has \
                 no room until other large records are acked"
            ));
            actions.notify(Notice::on_partition(partition, None, problem));
        }
    }

    /// A client that waits to fill its window must learn that it will not fill.
    pub fn report_throttling(
        &mut self,
        now: Instant,
        partitions: &Partitions,
        actions: &mut Actions,
    ) {
        if partitions.queued_bytes == 0 && self.notices.allow(now, Reason::MemoryBudgetFull) {
            actions.notify(Notice::general(Reason::MemoryBudgetFull.because(format!(
                "the session has its share of the instance's --memory-budget, with {} records in \
                 its window; more are sent as those are acked",
                partitions.index.window_records
            ))));
        }
    }
}

/// For an event other than a divergence, of a partition that is being fetched.
pub fn on_fetched(
    now: Instant,
    epoch: AssignmentEpoch,
    event: ReaderEvent,
    partitions: &mut Partitions,
    actions: &mut Actions,
) {
    partitions.update(epoch, |state, _| match event {
        ReaderEvent::Records(_, records) => state.enqueue(records),
        // Any offsets in between held transaction markers, or were compacted away.
        ReaderEvent::Reached(_, end) if end.offset >= state.fetch_position.offset => {
            state.advance_to(end);
            if state.was_truncated {
                state.end_offset = state.end_offset.min(end.offset);
                state.high_watermark = 0;
            }
        }
        ReaderEvent::OutOfRange(partition) => {
            state.status = Status::ResettingOffset;
            actions.push(Action::FindLogStartOffset(epoch, partition));
        }
        ReaderEvent::Unreadable(partition, error) => {
            state.status = Status::Blocked;
            let offset = state.fetch_position.offset;
            let message = format!("{partition} waits at offset {offset}: {error}");
            let problem = Reason::RecordUnreadable.because(message);
            actions.notify(Notice::on_partition(&partition, Some(offset), problem));
        }
        ReaderEvent::Failed(partition, error) if state.notices.allow(now, Reason::FetchFailed) => {
            let problem = Reason::FetchFailed.because(format!("{partition}: {error}"));
            actions.notify(Notice::on_partition(&partition, None, problem));
        }
        ReaderEvent::Reached(..) | ReaderEvent::Failed(..) | ReaderEvent::Diverged(..) => {}
    });
}
