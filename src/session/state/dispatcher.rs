//! Batches out: which record goes next, and what makes a partition wait.

use std::time::Instant;

use super::{
    Machine, Rules, Tenure,
    lane::{Flow, Lane},
    ledger::Ledger,
    unsettled::Pending,
};
use crate::{
    model::{Reason, Record},
    session::{Delivery, Event, Notice},
};

const BATCH_BYTES: usize = 256 * 1024;
/// A batch's encoding, apart from its records and its topic's name.
const BATCH_FRAMING: usize = 24;

/// Why a batch has no more records.
enum Stop {
    Drained,
    BatchFull,
    WindowFull,
    /// The next record is a suspect, and others are out.
    NotAlone,
    TooFarAhead,
    Crowded,
    TooLarge,
    /// The next record has no attempt left.
    Spent,
}

struct Batch {
    tenure: Tenure,
    deliveries: Vec<Delivery>,
    bytes: usize,
    /// The most that the client can take in one message.
    fits: usize,
}

impl Batch {
    fn new(tenure: Tenure, lane: &Lane, rules: &Rules) -> Self {
        Self {
            tenure,
            deliveries: Vec::new(),
            bytes: 0,
            fits: rules.window.max_message_bytes.saturating_sub(framing(lane)),
        }
    }

    fn has_room_for(&self, size: usize) -> bool {
        self.bytes == 0 || self.bytes + size <= self.fits.min(BATCH_BYTES)
    }

    fn add(&mut self, now: Instant, ledger: &mut Ledger, pending: &Pending) {
        let (record, retries) = (pending.record.clone(), pending.attempts);
        let size = record.size();
        let id = ledger.enter(now, self.tenure, record.position.offset, size);
        self.bytes += size;
        (self.deliveries).push(Delivery {
            id,
            retries,
            record,
        });
    }
}

fn framing(lane: &Lane) -> usize {
    BATCH_FRAMING + lane.partition.topic.len()
}

impl Machine {
    pub(super) fn deliver(&mut self, now: Instant, mut room: usize) {
        // Retries go first, unless they would keep a suspect from ever being alone.
        if !self.suspect_waits {
            self.send_retries(now, &mut room);
        }
        let is_blocked = self.send_new(now, &mut room);
        if !self.suspect_waits {
            self.send_retries(now, &mut room);
        }
        self.report_clog(now, is_blocked);
        self.detach_stragglers();
        if self.is_at_limit() {
            self.close(now, Ok(()));
        }
    }

    fn is_at_limit(&self) -> bool {
        self.rules.limit == Some(self.ledger.last_id())
    }

    fn may_deliver(&self, room: usize) -> bool {
        room > 0 && !self.ledger.is_trying() && !self.is_at_limit()
    }

    /// They have their places in the window already.
    fn send_retries(&mut self, now: Instant, room: &mut usize) {
        while self.may_deliver(*room)
            && let Some(tenure) = self.retries.turns.pop_first()
        {
            let Some(lane) = self.lanes.get_mut(&tenure).filter(|it| it.may_send()) else {
                continue;
            };
            let mut batch = Batch::new(tenure, lane, &self.rules);
            while let Some(pending) = lane.due.first().and_then(|&it| lane.unsettled.get(it))
                && batch.has_room_for(pending.record.size())
                && self.rules.limit != Some(self.ledger.last_id())
            {
                batch.add(now, &mut self.ledger, pending);
                lane.due.pop_first();
            }
            if !lane.due.is_empty() {
                self.retries.turns.insert(tenure);
            }
            self.send(batch, room);
        }
    }

    /// Returns whether a record waits for room in the window.
    fn send_new(&mut self, now: Instant, room: &mut usize) -> bool {
        while self.may_deliver(*room) {
            self.suspect_waits = false;
            let Some(tenure) = self.turns.pop_front() else {
                break;
            };
            let Some((batch, stop)) = self.fill_batch(now, tenure) else {
                continue;
            };
            let was_empty = batch.deliveries.is_empty();
            self.send(batch, room);
            match stop {
                // It keeps its turn, so that other records cannot starve a large one or a suspect.
                Stop::WindowFull | Stop::NotAlone if was_empty => {
                    self.suspect_waits = matches!(stop, Stop::NotAlone);
                    self.lanes.entry(tenure).and_modify(|it| it.has_turn = true);
                    self.turns.push_front(tenure);
                    return !self.suspect_waits;
                }
                Stop::Drained | Stop::BatchFull | Stop::WindowFull | Stop::NotAlone => {}
                Stop::TooFarAhead => self.wait_for_oldest(now, tenure),
                Stop::Crowded => drop(self.halt(tenure, |lane| lane.flow = Flow::Crowded)),
                Stop::TooLarge => self.refuse_too_large(now, tenure),
                Stop::Spent => self.give_up_on_next(now, tenure, None),
            }
            self.moved(tenure);
        }
        false
    }

    fn send(&mut self, batch: Batch, room: &mut usize) {
        if let Some(lane) = self
            .lanes
            .get_mut(&batch.tenure)
            .filter(|_| batch.bytes > 0)
        {
            *room = room.saturating_sub(batch.bytes);
            lane.out += batch.deliveries.len();
            let event = Event::Batch(lane.partition.clone(), batch.deliveries);
            self.emit(event);
        }
    }

    /// Takes the lane's turn.
    fn fill_batch(&mut self, now: Instant, tenure: Tenure) -> Option<(Batch, Stop)> {
        let (rules, window, held_bound) = (self.rules, self.rules.window, self.held_bound());
        let (lane, ledger) = (self.lanes.get_mut(&tenure)?, &mut self.ledger);
        lane.has_turn = false;
        let mut batch = lane.may_send().then(|| Batch::new(tenure, lane, &rules))?;
        let stop = loop {
            let freed = lane.unsettled.first_freed();
            let Some(record) = freed.map(|it| &it.record).or(lane.queue.front()) else {
                // Each of very many lanes would otherwise keep the room that it once needed.
                lane.queue.shrink_to_fit();
                break Stop::Drained;
            };
            let (size, is_freed) = (record.size(), freed.is_some());
            if ledger.window_records >= window.max_records || rules.limit == Some(ledger.last_id())
            {
                break Stop::WindowFull;
            }
            let is_crowded = lane.unsettled.held_bytes() >= held_bound;
            match (!is_freed)
                .then(|| obstacle(lane, record, &batch, &rules))
                .flatten()
            {
                None => {}
                Some(_) if is_crowded => break Stop::Crowded,
                Some(Obstacle::TooLarge) => break Stop::TooLarge,
                Some(Obstacle::Spent) => break Stop::Spent,
                Some(Obstacle::KeyTaken) => {
                    lane.unsettled.hold_for_key(now, lane.queue.pop_front()?);
                    self.queued_bytes -= size;
                    continue;
                }
            }
            let is_suspect = rules.retry.is_some()
                && lane
                    .unsettled
                    .inherited()
                    .was_in_flight_at_disconnect(record.position.offset);
            if ledger.window_records > 0 && ledger.window_bytes + size > window.max_bytes {
                break Stop::WindowFull;
            } else if !is_freed && lane.unsettled.ahead() >= window.max_ahead {
                break Stop::TooFarAhead;
            } else if is_suspect && ledger.oldest().is_some() {
                break Stop::NotAlone;
            } else if !batch.has_room_for(size) {
                break Stop::BatchFull;
            }
            let pending = if is_freed {
                lane.unsettled.admit_freed(now)?
            } else {
                self.queued_bytes -= size;
                (lane.unsettled).admit(now, lane.queue.pop_front()?, rules.one_per_key)
            };
            ledger.occupy(size);
            batch.add(now, ledger, pending);
            if is_suspect {
                ledger.on_trial = ledger.last_id();
                break Stop::BatchFull;
            }
        };
        Some((batch, stop))
    }

    fn wait_for_oldest(&mut self, now: Instant, tenure: Tenure) {
        if let Some(lane) = self.halt(tenure, |lane| lane.flow = Flow::Ahead)
            && lane.complaints.allow(now, Reason::MaxAheadReached)
        {
            let (partition, oldest) = (&lane.partition, lane.commit_point().offset);
            let problem = Reason::MaxAheadReached.because(format!(
                "{partition} is {} records past offset {oldest}, and waits for its ack",
                lane.unsettled.ahead()
            ));
            let notice = Notice::on_partition(partition, Some(oldest), problem);
            self.notify(notice);
        }
    }

    fn refuse_too_large(&mut self, now: Instant, tenure: Tenure) {
        let Some((lane, record)) =
            (self.lanes.get(&tenure)).and_then(|it| Some((it, it.queue.front()?)))
        else {
            return;
        };
        let (partition, offset) = (lane.partition.clone(), record.position.offset);
        let cause = format!(
            "needs {} bytes where window.max_message_bytes is {}",
            record.size() + framing(lane),
            self.rules.window.max_message_bytes
        );
        let message = if self.rules.max_attempts().is_some() {
            self.give_up_on_next(now, tenure, Some(format!("the record {cause}")));
            format!(
                "offset {offset} of {partition} goes to the dead-letter topic, since it {cause}"
            )
        } else {
            self.halt(tenure, |lane| lane.flow = Flow::Stuck);
            format!(
                "{partition} waits at offset {offset}, whose record {cause}; raise that and the \
                 client's receive limit, or Seek past it"
            )
        };
        let problem = Reason::RecordTooLarge.because(message);
        self.notify(Notice::on_partition(&partition, Some(offset), problem));
    }

    /// Small records share buffers, so one that stays out would keep its neighbours in memory.
    fn detach_stragglers(&mut self) {
        let bytes = self.rules.window.max_bytes.min(self.memory_limit);
        while let Some(sent) = self.ledger.next_straggler(bytes) {
            let lane = self.lanes.get_mut(&sent.tenure);
            if let Some(pending) = lane.and_then(|it| it.unsettled.get_mut(sent.offset)) {
                pending.record = pending.record.detached();
            }
        }
    }
}

/// What keeps the next record of a queue from being sent, however much room there is.
enum Obstacle {
    TooLarge,
    Spent,
    KeyTaken,
}

fn obstacle(lane: &Lane, record: &Record, batch: &Batch, rules: &Rules) -> Option<Obstacle> {
    let attempts = lane
        .unsettled
        .inherited()
        .attempts_of(record.position.offset);
    if record.size() > batch.fits {
        Some(Obstacle::TooLarge)
    } else if rules.max_attempts().is_some_and(|most| attempts >= most) {
        Some(Obstacle::Spent)
    } else {
        (rules.one_per_key && lane.unsettled.is_key_taken(record)).then_some(Obstacle::KeyTaken)
    }
}
