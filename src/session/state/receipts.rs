//! Keeps the client's receipts current, so that its next session can take over at any moment.
//!
//! Invariant: a client never has a record without a receipt for all that was settled before it was
//! sent. Otherwise an earlier record of its key could be handled again after it.

use std::time::{Duration, Instant};

use itertools::Itertools;

use super::{SessionState, partition::PartitionState, partitions::Partitions};
use crate::{
    model::{Assignor, FetchPosition, ProgressMap, Tenure},
    session::api::{Entry, Event, HeldRecords, ReceiptWriter, Span},
};

/// It bounds what a client keeps, and what its next session reads again.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(250);

pub struct Receipts {
    /// The instance id and the assignor.
    member: (String, Assignor),
    /// The ids of plain Acks since the last checkpoint.
    acked_count: u64,
    is_outdated: bool,
    not_before: Instant,
    /// The stream has no room. The session is woken when it has.
    is_blocked: bool,
}

impl Receipts {
    pub fn new(now: Instant, member: (String, Assignor), acked_count: u64) -> Self {
        Self {
            member,
            acked_count,
            is_outdated: true,
            not_before: now,
            is_blocked: false,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        (self.is_outdated && !self.is_blocked).then_some(self.not_before)
    }

    pub fn on_acked(&mut self, count: usize) {
        self.acked_count += count as u64;
        self.is_outdated = true;
    }

    pub fn on_assignment_changed(&mut self) {
        self.is_outdated = true;
    }
}

impl SessionState {
    /// It comes before a step's batches, whose receipts it would otherwise replace before they are sent.
    pub(super) fn send_checkpoint_if_due(&mut self, now: Instant, room: usize) {
        let Some(receipts) = &mut self.receipts else {
            return;
        };
        let settled = &mut self.partitions.index.settled;
        receipts.is_outdated |= settled.as_ref().is_some_and(|list| !list.is_empty());
        receipts.is_blocked = room == 0;
        if receipts.deadline().is_none_or(|due| now < due) {
            return;
        }
        settled.iter_mut().for_each(Vec::clear);
        (receipts.is_outdated, receipts.not_before) = (false, now + CHECKPOINT_INTERVAL);
        let mut writer = ReceiptWriter::default();
        writer.push(Entry::Member(receipts.member.0.clone(), receipts.member.1));
        writer.push(counters(&self.partitions));
        for (name, handover) in &self.inheritance.handovers {
            writer.push(Entry::Partition(
                name.with_id(handover.topic_id),
                handover.tenure,
            ));
            write_progress(&mut writer, handover.position, &handover.finished);
            write_held(&mut writer, &handover.held);
        }
        // The next session must ask for the Confirm again.
        for (_, state) in (self.partitions.iter()).filter(|(_, state)| !state.is_unconfirmed) {
            writer.push(heading(state));
            // In a transaction, nothing is settled before its commit.
            if !self.config.is_transactional {
                write_progress(
                    &mut writer,
                    Some(state.commit_position()),
                    &state.progress(),
                );
            }
            for (record, id) in state.pending.deliveries() {
                writer.push(Entry::Sent(Span::of(record), id.unwrap_or(0)));
            }
            write_held(&mut writer, &state.pending.held);
        }
        self.actions.send(Event::Checkpoint {
            receipt: writer.finish(),
            acked_count: std::mem::take(&mut receipts.acked_count),
        });
    }

    /// For the batches that this step has made.
    pub(super) fn add_receipts(&mut self) {
        let Some(receipts) = &mut self.receipts else {
            return;
        };
        for batch in self.actions.batches() {
            let mut writer = ReceiptWriter::default();
            write_newly_settled(&mut writer, &mut self.partitions);
            let Some(epoch) = self.partitions.epoch_of(&batch.partition) else {
                continue;
            };
            writer.push(heading(&self.partitions[epoch]));
            writer.push(Entry::Position(self.partitions[epoch].commit_position()));
            for part in &batch.parts {
                for (id, record) in (part.first_id..).zip(&*part.records) {
                    writer.push(Entry::Sent(Span::of(record.position), id));
                }
            }
            writer.push(counters(&self.partitions));
            batch.receipt = writer.finish();
            receipts.is_outdated = true;
        }
    }
}

/// The client cannot know of stored outputs, dead letters and retries by itself.
fn write_newly_settled(writer: &mut ReceiptWriter, partitions: &mut Partitions) {
    let mut settled = (partitions.index.settled.as_mut()).map_or_else(Vec::new, std::mem::take);
    settled.sort_unstable();
    for (epoch, keys) in &settled.into_iter().chunk_by(|&(epoch, _)| epoch) {
        let Some(state) = partitions.get(epoch) else {
            continue;
        };
        let position = state.commit_position();
        writer.push(heading(state));
        writer.push(Entry::Position(position));
        let later = keys.filter(|&(_, offset)| offset >= position.offset);
        for record in later.filter_map(|(_, offset)| state.position_of(offset)) {
            writer.push(Entry::Settled(Span::of(record)));
        }
    }
}

fn counters(partitions: &Partitions) -> Entry {
    Entry::Counters {
        last_id: partitions.index.last_id,
        last_round: partitions.index.last_round,
    }
}

fn heading(state: &PartitionState) -> Entry {
    Entry::Partition(state.id.clone(), state.tenure.unwrap_or(Tenure(0)))
}

fn write_progress(writer: &mut ReceiptWriter, position: Option<FetchPosition>, map: &ProgressMap) {
    if let Some(position) = position {
        writer.push(Entry::Position(position));
    }
    writer.push_settled(map);
}

fn write_held(writer: &mut ReceiptWriter, held: &HeldRecords) {
    for (&offset, &(id, leader_epoch)) in &held.0 {
        let record = FetchPosition {
            offset,
            leader_epoch,
        };
        writer.push(Entry::Sent(Span::of(record), id));
    }
}
