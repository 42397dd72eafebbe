//! Takes what the readers give through a session's filter and decoder. Does no I/O.
//!
//! Invariant: events keep their order. While records wait here, for room, memory or a schema,
//! the session takes no more from its readers.

use std::{collections::VecDeque, time::Instant, vec};

use super::selector::{Selector, Verdict};
use crate::{
    kafka::{self, ReaderEvent},
    memory::MemoryBudget,
    model::{Provenance, Record, TopicPartition},
    session::{api::Spec, state::SessionState},
};

pub struct RecordSelection {
    pub selector: Selector,
    waiting: VecDeque<Item>,
    memory: MemoryBudget,
}

enum Item {
    Records(TopicPartition, vec::IntoIter<Record>),
    Other(ReaderEvent),
}

impl Item {
    fn partition(&self) -> &TopicPartition {
        match self {
            Self::Records(partition, _) => partition,
            Self::Other(event) => event.partition(),
        }
    }
}

impl RecordSelection {
    pub fn of(spec: &Spec, memory: &MemoryBudget) -> Option<Self> {
        Some(Self {
            selector: Selector::of(spec)?,
            waiting: VecDeque::new(),
            memory: memory.clone(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// For a partition that stops, or is read from elsewhere.
    pub fn forget(&mut self, partition: &TopicPartition) {
        self.waiting.retain(|item| item.partition() != partition);
    }

    pub fn extend(&mut self, events: Vec<ReaderEvent>) {
        let is_waiting = !self.is_empty();
        for event in events {
            match event {
                ReaderEvent::Records(partition, records) => {
                    (self.waiting).push_back(Item::Records(partition, records.into_iter()));
                }
                // A reader repeats these for as long as the wait lasts.
                ReaderEvent::Failed(_, error) if is_waiting && !error.is_permanent() => {}
                ReaderEvent::Reached(ref partition, _) if is_waiting => {
                    self.waiting.retain(|item| {
                        !matches!(item, Item::Other(ReaderEvent::Reached(other, _)) if other == partition)
                    });
                    self.waiting.push_back(Item::Other(event));
                }
                event => self.waiting.push_back(Item::Other(event)),
            }
        }
    }

    /// Passes on as many records as the state machine has room for.
    pub fn pass_on(
        &mut self,
        now: Instant,
        session: &mut SessionState,
    ) -> Result<(), kafka::Error> {
        session.set_lacks_memory(false);
        let mut budget = session.free_capacity();
        while !self.selector.awaits_schema()
            && let Some(item) = self.waiting.pop_front()
        {
            match item {
                Item::Other(event) => session.on_fetched(now, event)?,
                Item::Records(partition, mut records) => {
                    self.select(now, &partition, &mut records, &mut budget, session);
                    if records.len() > 0 {
                        self.waiting.push_front(Item::Records(partition, records));
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// Decoding counts against `budget` even for a record that is dropped, so that the loop yields.
    fn select(
        &mut self,
        now: Instant,
        partition: &TopicPartition,
        records: &mut vec::IntoIter<Record>,
        budget: &mut usize,
        session: &mut SessionState,
    ) {
        let has_retries = session.is_retry_partition(partition);
        let mut kept = Vec::new();
        let mut next = None;
        let mut has_dropped = false;
        while *budget > 0
            && let Some(record) = records.as_slice().first()
        {
            // A retry has passed the filter before.
            let is_filtered = !(has_retries && Provenance::is_possible(record));
            if self.selector.copies_large(record) && !self.memory.admits_copy(now) {
                session.set_lacks_memory(true);
                break;
            }
            let verdict = self
                .selector
                .judge(now, record, &partition.topic, is_filtered);
            let mut cost = std::mem::take(&mut self.selector.work);
            match verdict {
                None => break,
                Some(Verdict::Drop) => has_dropped = true,
                Some(Verdict::Send(decoded)) => {
                    let record = match decoded {
                        None => record.clone(),
                        Some(decoded) => record.clone().with_decoded(decoded),
                    };
                    cost = cost.max(record.size());
                    kept.push(record);
                }
            }
            *budget = budget.saturating_sub(cost);
            next = records.next().map(|record| record.next());
        }
        // One that is kept would otherwise hold its neighbours' buffer, which nothing counts.
        if has_dropped {
            kept.iter_mut()
                .for_each(|record| *record = record.detached());
        }
        if let Some(next) = next {
            session.on_selected(now, partition, kept, next);
        }
    }
}
