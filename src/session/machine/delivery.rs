//! Records in, batches out, acks back.

use std::time::Instant;

use super::{
    Action, Machine, Tenure,
    lane::{Flow, Lane},
    ledger::Sent,
};
use crate::{
    model::{Cursor, Partition, Problem, Reason, Record},
    session::{Delivery, Event, Notice},
};

/// Fetched and unsent records are asked for only up to this size.
const QUEUE_BYTES: usize = 512 * 1024;
const BATCH_BYTES: usize = 256 * 1024;
/// A batch's encoding, apart from its records and its topic's name.
const BATCH_FRAMING: usize = 24;

/// Why a batch has no more records.
enum Stop {
    Drained,
    BatchFull,
    WindowFull,
    TooFarAhead,
    TooLarge(usize),
}

impl Machine {
    /// How many more bytes of records it would take now.
    pub fn appetite(&self) -> usize {
        QUEUE_BYTES.saturating_sub(self.queued_bytes)
    }

    pub fn fetched(&mut self, partition: &Partition, records: Vec<Record>) {
        let Some((tenure, lane)) = self.fetching(partition) else {
            return;
        };
        let had_turn = !lane.queue.is_empty();
        let mut bytes = 0;
        for record in records {
            if record.cursor.offset >= lane.fetched.offset {
                lane.fetched = record.next();
                bytes += record.size();
                lane.queue.push_back(record);
            }
        }
        if !had_turn && !lane.queue.is_empty() {
            self.turns.push_back(tenure);
        }
        self.queued_bytes += bytes;
        self.moved(tenure);
    }

    /// No record is left to fetch before `offset`: the rest were markers, or were compacted away.
    pub fn reached(&mut self, partition: &Partition, offset: i64) {
        if let Some((tenure, lane)) = self.fetching(partition)
            && offset > lane.fetched.offset
        {
            // The last record's epoch may have ended before here, which would look like truncation.
            lane.fetched = Cursor::at(offset);
            self.moved(tenure);
        }
    }

    /// The next record cannot be decoded. The partition stops rather than pass it.
    pub fn unreadable(&mut self, partition: &Partition, cause: &str) {
        if let Some((_, lane)) = self.fetching(partition) {
            lane.flow = Flow::Stuck;
            let offset = lane.fetched.offset;
            self.actions.push(Action::Fetch(partition.clone(), None));
            let message = format!("{partition} waits at offset {offset}: {cause}");
            let problem = Reason::RecordUnreadable.because(message);
            self.notify(Notice::on_partition(partition, Some(offset), problem));
        }
    }

    /// A fetch failed, and is being retried.
    pub fn fetch_failed(&mut self, now: Instant, partition: &Partition, cause: &str) {
        if (self.fetching(partition)).is_some_and(|(_, lane)| lane.may_complain(now)) {
            let problem = Reason::FetchFailed.because(format!("{partition}: {cause}"));
            self.notify(Notice::on_partition(partition, None, problem));
        }
    }

    /// The source of records was replaced, and must be told again what to read.
    pub fn fetch_again(&mut self) {
        let lanes = self.lanes.values().filter(|l| l.flow == Flow::Fetching);
        let fetch = |lane: &Lane| Action::Fetch(lane.partition.clone(), Some(lane.fetched));
        self.actions.extend(lanes.map(fetch));
    }

    /// Settles `ids`, and all up to `through`. One id that was never sent refuses them all.
    pub fn ack(&mut self, ids: &[u64], through: u64) -> Result<(), Problem> {
        let last = self.ledger.last_id();
        let never_sent = ids.iter().copied().find(|&id| id == 0 || id > last);
        if let Some(id) = never_sent.or((through > last).then_some(through)) {
            return Err(Reason::UnknownId.because(format!(
                "id {id} was never sent, so nothing in this Ack counts; ids count up from 1, are \
                 not offsets, and have reached {last}"
            )));
        }
        for &id in ids {
            if let Some(sent) = self.ledger.take(id) {
                self.settle(&sent);
            }
        }
        while let Some(sent) = self.ledger.take_through(through) {
            self.settle(&sent);
        }
        Ok(())
    }

    fn settle(&mut self, sent: &Sent) {
        let Some(lane) = self.lanes.get_mut(&sent.tenure) else {
            return;
        };
        lane.settle(sent.offset);
        self.commits.may_be_dirty = true;
        if lane.flow == Flow::Ahead && lane.ahead() < self.rules.window.max_ahead {
            lane.flow = Flow::Fetching;
            (self.actions).push(Action::Fetch(lane.partition.clone(), Some(lane.fetched)));
        }
    }

    pub(super) fn deliver(&mut self, now: Instant, mut room: usize) {
        while room > 0
            && let Some(tenure) = self.turns.pop_front()
        {
            let Some((bytes, stop)) = self.send_batch(now, tenure) else {
                continue;
            };
            room = room.saturating_sub(bytes);
            self.moved(tenure);
            match stop {
                Stop::Drained => {}
                // It keeps its turn, so that small records cannot starve a large one.
                Stop::WindowFull if bytes == 0 => {
                    self.turns.push_front(tenure);
                    break;
                }
                Stop::BatchFull | Stop::WindowFull => self.turns.push_back(tenure),
                Stop::TooFarAhead => self.wait_for_oldest(now, tenure),
                Stop::TooLarge(size) => self.refuse_too_large(tenure, size),
            }
        }
        if self.is_at_limit() {
            self.close(now, Ok(()));
        }
    }

    fn is_at_limit(&self) -> bool {
        self.rules.limit == Some(self.ledger.last_id())
    }

    fn send_batch(&mut self, now: Instant, tenure: Tenure) -> Option<(usize, Stop)> {
        let (window, limit) = (self.rules.window, self.rules.limit);
        let (lane, ledger) = (self.lanes.get_mut(&tenure)?, &mut self.ledger);
        let framing = BATCH_FRAMING + lane.partition.topic.len();
        let fits = window.max_message_bytes.saturating_sub(framing);
        let (mut batch, mut bytes) = (Vec::new(), 0);
        let stop = loop {
            let Some(size) = lane.queue.front().map(Record::size) else {
                break Stop::Drained;
            };
            if ledger.len() >= window.max_records || limit == Some(ledger.last_id()) {
                break Stop::WindowFull;
            } else if size > fits {
                break Stop::TooLarge(size + framing);
            } else if ledger.len() > 0 && ledger.bytes() + size > window.max_bytes {
                break Stop::WindowFull;
            } else if lane.ahead() >= window.max_ahead {
                break Stop::TooFarAhead;
            } else if bytes > 0 && bytes + size > fits.min(BATCH_BYTES) {
                break Stop::BatchFull;
            }
            let record = lane.queue.pop_front()?;
            lane.sent(record.cursor);
            bytes += size;
            let id = ledger.enter(Sent {
                tenure,
                offset: record.cursor.offset,
                bytes: size,
                at: now,
            });
            batch.push(Delivery { id, record });
        };
        self.queued_bytes -= bytes;
        if !batch.is_empty() {
            let batch = Event::Batch(lane.partition.clone(), batch);
            self.emit(batch);
        }
        Some((bytes, stop))
    }

    fn wait_for_oldest(&mut self, now: Instant, tenure: Tenure) {
        if let Some(lane) = self.halt(tenure, Flow::Ahead)
            && lane.may_complain(now)
        {
            let (partition, oldest) = (&lane.partition, lane.commit_point().offset);
            let problem = Reason::MaxAheadReached.because(format!(
                "{partition} is {} records past offset {oldest}, and waits for its ack",
                lane.ahead()
            ));
            let notice = Notice::on_partition(partition, Some(oldest), problem);
            self.notify(notice);
        }
    }

    fn refuse_too_large(&mut self, tenure: Tenure, size: usize) {
        let most = self.rules.window.max_message_bytes;
        if let Some(lane) = self.halt(tenure, Flow::Stuck) {
            let (partition, offset) = (&lane.partition, lane.fetched.offset);
            let problem = Reason::RecordTooLarge.because(format!(
                "{partition} waits at offset {offset}, whose record needs {size} bytes where \
                 window.max_message_bytes is {most}; raise that and the client's receive limit"
            ));
            let notice = Notice::on_partition(partition, Some(offset), problem);
            self.notify(notice);
        }
    }

    /// Stops fetching and sending. The unsent records still hold the commit point.
    pub(super) fn halt(&mut self, tenure: Tenure, flow: Flow) -> Option<&mut Lane> {
        let lane = self.lanes.get_mut(&tenure)?;
        if lane.flow == Flow::Fetching {
            self.actions
                .push(Action::Fetch(lane.partition.clone(), None));
        }
        lane.flow = flow;
        if !lane.queue.is_empty() {
            self.queued_bytes -= lane.rewind();
            self.turns.retain(|&turn| turn != tenure);
        }
        Some(lane)
    }

    /// Takes note that the lane's next unsent record may be a later one.
    pub(super) fn moved(&mut self, tenure: Tenure) {
        self.commits.may_be_dirty = true;
        if (self.lanes.get(&tenure)).is_some_and(|lane| lane.next_unsent().offset >= lane.end) {
            self.behind.remove(&tenure);
        }
    }

    pub(super) fn fetching(&mut self, partition: &Partition) -> Option<(Tenure, &mut Lane)> {
        let tenure = *self.owned.get(partition)?;
        let lane = self.lanes.get_mut(&tenure)?;
        (lane.flow == Flow::Fetching).then_some((tenure, lane))
    }

    pub(super) fn ack_deadline(&self) -> Option<Instant> {
        let watched = !self.rules.auto_ack && self.closing.is_none();
        let oldest = self.ledger.oldest().filter(|_| watched)?;
        Some(oldest.at + self.rules.window.ack_timeout)
    }

    pub(super) fn check_ack_timeout(&mut self, now: Instant) {
        if self.ack_deadline().is_some_and(|deadline| now >= deadline)
            && let Some((partition, offset, _)) = self.figures().oldest_unacked
        {
            let patience = self.rules.window.ack_timeout;
            let message = format!("offset {offset} of {partition} was not acked in {patience:?}");
            self.abort(now, Err(Reason::AckTimeout.because(message)));
        }
    }
}
