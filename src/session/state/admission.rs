//! Decides what becomes of the next record of a partition's queue, unless it is simply sent.
//!
//! Invariant: a record is skipped only if the inherited progress map vouches for it, or with a
//! notice.

use std::{sync::Arc, time::Instant};

use super::{
    actions::Actions,
    copies::{Copies, Lineage},
    index::RecordIndex,
    partition::{Lead, PartitionState, Status},
    partitions::{HoldLimits, MAX_PROGRESS_BITS},
    record::{PendingRecord, Transition},
};
use crate::{
    model::{
        AclFilter, Disconnects, ProgressMap, Reason, Record, RetryState, TopicPartition,
        retry_record::{self, NotARetry},
    },
    session::api::{DeliveryConfig, HeldRecords, Notice, Order},
};

/// A batch's encoding, apart from its records, its topic's name and the hint `urgent`.
const BATCH_FRAMING: usize = 26;
/// The same for its round.
const ROUND_FRAMING: usize = 11;

pub struct Admission {
    config: DeliveryConfig,
    /// Whether commits carry a progress map.
    stores_progress: bool,
    pub copies: Copies,
    /// The topics whose records the client may get from a retry topic.
    pub readable: AclFilter,
}

impl Admission {
    pub fn new(config: DeliveryConfig, stores_progress: bool) -> Self {
        Self {
            config,
            stores_progress,
            copies: Copies::default(),
            readable: AclFilter::new(|_| false),
        }
    }

    /// The most bytes of records that the client can take in one batch of the partition.
    pub fn max_batch_bytes(&self, state: &PartitionState) -> usize {
        (self.config.window.max_message_bytes).saturating_sub(self.batch_framing(&state.id.name))
    }

    fn batch_framing(&self, partition: &TopicPartition) -> usize {
        let has_round = self.config.order == Order::Partition;
        BATCH_FRAMING + ROUND_FRAMING * usize::from(has_round) + partition.topic.len()
    }

    /// Whether the record can be sent in a run, unless its key is taken. A large one cannot, since
    /// its memory must be freed as soon as it is acked.
    #[inline]
    pub fn is_plain(&self, record: &Record, max_batch_bytes: usize) -> bool {
        record.size() <= max_batch_bytes && !record.is_large() && !self.copies.may_be_copy(record)
    }

    /// Set if a partition with this lead must stop, because it is too far past its oldest record.
    #[inline]
    pub fn limit_reached(&self, lead: Lead) -> Option<Status> {
        if lead.ahead() >= self.config.window.max_ahead {
            Some(Status::MaxAhead)
        } else {
            self.is_map_full(lead).then_some(Status::ProgressMapFull)
        }
    }

    /// The map never counts as full short of a full window, for which a client may be waiting.
    #[inline]
    fn is_map_full(&self, lead: Lead) -> bool {
        lead.taken >= self.config.window.least_records() as u64
            && self.stores_progress
            && lead.progress_bits() > MAX_PROGRESS_BITS
    }

    /// Makes a record pending that a queue has locked. Returns false if it is passed over as a copy.
    /// With a `failure`, it goes to the dead-letter topic unsent.
    pub fn admit_locked(
        &mut self,
        now: Instant,
        (state, index): (&mut PartitionState, &mut RecordIndex),
        pending: PendingRecord,
        failure: Option<String>,
        actions: &mut Actions,
    ) -> bool {
        let partition = &state.id.name;
        if self.copies.lineage(&partition.topic, &pending.record) == Lineage::Copy {
            actions.notify_all(self.copies.notice(partition, pending.offset()));
            return false;
        }
        let first = if let Some(failure) = failure {
            Transition::DeadLetter(failure.into())
        } else if pending.size() > self.max_batch_bytes(state) {
            actions.notify(self.too_large_notice(state, &pending));
            Transition::DeadLetter(format!("the record {}", self.too_large(state, &pending)).into())
        } else {
            Transition::Admitted
        };
        state.pending.insert(now, index, pending, first);
        true
    }

    /// Makes the next record pending, skips it, or stops the partition at it. It may also only
    /// drop the inherited map, after which the record is plain. With `reads_ahead`, the record is not
    /// about to be sent.
    pub fn admit(
        &mut self,
        now: Instant,
        (state, index): (&mut PartitionState, &mut RecordIndex),
        limits: HoldLimits,
        reads_ahead: bool,
        actions: &mut Actions,
    ) {
        let Some(record) = state.peek().cloned() else {
            return;
        };
        let position = record.position;
        if state.is_recovering && position.offset >= state.inherited.retries_end() {
            return state.stop(Status::Deferred);
        } else if state.inherited.is_empty() {
            let is_map_full = self.is_map_full(state.lead());
            if is_map_full && reads_ahead {
                return state.stop(Status::ProgressMapFull);
            } else if is_map_full {
                return self.stop_with_notice(now, state, Status::ProgressMapFull, actions);
            }
        } else if position.offset >= state.inherited.end() || state.inherited.diverges_at(position)
        {
            state.pending.revision += u64::from(position.offset < state.inherited.end());
            state.inherited = ProgressMap::default();
            return;
        } else if state.inherited.is_settled(position) {
            state.dequeue();
            return state.pending.skip(position.offset);
        }
        let Some(pending) = self.unwrap(now, state, record, actions) else {
            return;
        };
        let is_too_large = pending.size() > self.max_batch_bytes(state);
        let first = if is_too_large {
            Transition::DeadLetter(format!("the record {}", self.too_large(state, &pending)).into())
        } else if self.config.is_out_of_attempts(pending.retry.attempts) {
            Transition::DeadLetter(match pending.retry.disconnects {
                Disconnects::None => "it was nacked in an earlier session".into(),
                _ => "its worker's stream broke or timed out while it had this record".into(),
            })
        } else if state.pending.keys.is_taken(&pending.record) {
            Transition::KeyTaken
        } else if let Some(id) = state.pending.held.id_of(position) {
            state.dequeue();
            if self.config.order == Order::Key {
                state.pending.keys.add(&pending.record);
            }
            return (state.pending).insert(now, index, pending, Transition::Sent(id));
        } else {
            Transition::Admitted
        };
        let is_held =
            reads_ahead || pending.origin.is_some() || !matches!(first, Transition::Admitted);
        if (reads_ahead || !is_held)
            && state.inherited.is_empty()
            && let Some(status) = self.limit_reached(state.lead())
        {
            return self.stop_with_notice(now, state, status, actions);
        }
        if is_held && state.pending.by_state.held_bytes >= limits.of(state) {
            return state.stop(Status::HoldBufferFull);
        } else if is_too_large {
            actions.notify(self.too_large_notice(state, &pending));
            if self.config.max_attempts.is_none() {
                return state.stop(Status::Blocked);
            }
        }
        if self.config.order == Order::Key && !matches!(first, Transition::DeadLetter(_)) {
            state.pending.keys.add(&pending.record);
        }
        // The client's later records would overtake this one.
        if self.config.order == Order::Partition {
            state.pending.held = HeldRecords::default();
        }
        state.dequeue();
        state.pending.insert(now, index, pending, first);
    }

    /// Adds what is known of the record's earlier deliveries. Unset if it is not for this client.
    fn unwrap(
        &mut self,
        now: Instant,
        state: &mut PartitionState,
        record: Record,
        actions: &mut Actions,
    ) -> Option<PendingRecord> {
        let offset = record.position.offset;
        let partition = state.id.name.clone();
        let lineage = self.copies.lineage(&partition.topic, &record);
        let mut pending = PendingRecord::new(now, &record);
        pending.retry = state.inherited.retry_state(offset);
        let notice = |problem| Notice::on_partition(&partition, Some(offset), problem);
        let group = (self.copies.scope.group.as_ref())
            .filter(|_| state.is_retry || lineage == Lineage::OwnRetry);
        let (reason, cause) = match group.map(|group| retry_record::read(&pending.record, group)) {
            Some(Ok(retry)) if self.readable.admits(&retry.origin.partition.name.topic) => {
                if pending.retry == RetryState::default() {
                    pending.retry.attempts = retry.origin.attempts;
                    pending.retry.due_ms = Some(retry.due_ms);
                }
                pending.record = match pending.record.decoded() {
                    Some(decoded) => retry.record.with_decoded(decoded.clone()),
                    None => retry.record,
                };
                pending.origin = Some(Arc::new(retry.origin));
                return Some(pending);
            }
            Some(Ok(_)) if state.is_retry => (
                Reason::AccessDenied,
                "is from a topic that the caller may not read".into(),
            ),
            Some(Err(NotARetry::LaterFormat(format))) if state.is_retry => (
                Reason::RecordUnreadable,
                format!("has format {format}, which needs a later release"),
            ),
            Some(Err(NotARetry::Foreign(cause))) if !self.copies.is_source(&partition.topic) => {
                if state.notices.allow(now, Reason::ForeignRecord) {
                    actions.notify(notice(Reason::ForeignRecord.because(format!(
                        "offset {offset} of the retry topic's {partition} is passed over, since \
                         {cause}; others like it get no notice for a minute"
                    ))));
                }
                pass_over(state, offset);
                return None;
            }
            _ if lineage == Lineage::Copy => {
                actions.notify_all(self.copies.notice(&partition, offset));
                pass_over(state, offset);
                return None;
            }
            _ => return Some(pending),
        };
        actions.notify(notice(reason.because(format!(
            "{partition} waits at offset {offset}, whose record {cause}"
        ))));
        state.stop(Status::Blocked);
        None
    }

    /// For a partition that is too far past its oldest pending record.
    #[cold]
    pub fn stop_with_notice(
        &self,
        now: Instant,
        state: &mut PartitionState,
        status: Status,
        actions: &mut Actions,
    ) {
        state.stop(status);
        let (partition, lead) = (&state.id.name, state.lead());
        let oldest = lead.oldest_offset;
        let problem = match status {
            Status::MaxAhead => Reason::MaxAheadReached.because(format!(
                "{partition} is {} records past offset {oldest}, and waits for its ack",
                lead.ahead()
            )),
            _ => Reason::ProgressMapFull.because(format!(
                "{partition} has {} unsettled records among the {} from offset {oldest} on, and waits \
                 for acks, since a commit could not list many more",
                lead.pending, lead.taken
            )),
        };
        // Retry partitions normally wait for their oldest record, so they raise no notice.
        // Nor does an automatic window that has outgrown the map, since no record is late.
        let is_outgrown = status == Status::ProgressMapFull
            && self.config.window.min_records.is_some()
            && lead.pending > lead.taken / 2;
        if !state.is_retry && !is_outgrown && state.notices.allow(now, problem.reason) {
            actions.notify(Notice::on_partition(partition, Some(oldest), problem));
        }
    }

    fn too_large(&self, state: &PartitionState, pending: &PendingRecord) -> String {
        format!(
            "needs {} bytes where window.max_message_bytes is {}",
            pending.size() + self.batch_framing(&state.id.name),
            self.config.window.max_message_bytes
        )
    }

    fn too_large_notice(&self, state: &PartitionState, pending: &PendingRecord) -> Notice {
        let (partition, offset) = (&state.id.name, pending.offset());
        let cause = self.too_large(state, pending);
        let message = match self.config.max_attempts {
            Some(_) => format!(
                "offset {offset} of {partition} goes to the dead-letter topic, since it {cause}"
            ),
            None => format!(
                "{partition} waits at offset {offset}, whose record {cause}; raise that and the \
                 client's receive limit, or Seek past it"
            ),
        };
        Notice::on_partition(
            partition,
            Some(offset),
            Reason::RecordTooLarge.because(message),
        )
    }
}

fn pass_over(state: &mut PartitionState, offset: i64) {
    state.dequeue();
    state.pending.skip(offset);
    state.pending.revision += 1;
}
