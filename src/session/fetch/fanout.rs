//! The newest records of each partition that the shared reader reads, and how far each listener
//! has got in them. Does no I/O.
//!
//! The reader never waits for a listener. One whose place has left the buffer is ousted.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::{
    kafka::{Error, ReaderEvent, SharedNotify},
    model::{FetchPosition, Record, TopicId, TopicPartition},
};

/// A tail that reads this much before it meets the end did not begin at the end.
const PROBATION_BYTES: usize = 8 << 20;
/// Shorter runs are copied, since they share their buffers with other partitions' records.
const WHOLE_RUN_BYTES: usize = 64 << 10;

pub type ListenerId = u64;

pub enum News {
    Read(ReaderEvent),
    /// The listener needs a reader of its own, from here.
    Ousted(TopicPartition, FetchPosition),
}

struct Tail {
    topic_id: Option<TopicId>,
    /// `records` has every record from this offset up to `next`.
    start: i64,
    next: FetchPosition,
    records: VecDeque<Record>,
    /// The keys of its entries in [`Tails::runs`].
    runs: VecDeque<u64>,
    /// What it has read, until it first meets the end.
    probation: Option<usize>,
    places: HashMap<ListenerId, Place>,
}

struct Place {
    position: FetchPosition,
    /// Its key in [`Listener::turns`], while it has news.
    turn: Option<u64>,
    trouble: Option<Error>,
}

struct Listener {
    notify: SharedNotify,
    turns: BTreeMap<u64, TopicPartition>,
    ousted: BTreeMap<TopicPartition, FetchPosition>,
}

/// What one fetch added to a tail.
struct Run {
    partition: TopicPartition,
    count: usize,
    bytes: usize,
}

#[derive(Default)]
struct Listeners {
    all: HashMap<ListenerId, Listener>,
    last_turn: u64,
    /// Rung by whoever holds the lock, once it has let go.
    to_notify: Vec<SharedNotify>,
}

#[derive(Default)]
pub struct Tails {
    budget: usize,
    bytes: usize,
    tails: HashMap<TopicPartition, Tail>,
    /// Oldest first.
    runs: BTreeMap<u64, Run>,
    last_key: u64,
    listeners: Listeners,
    /// What the reader has yet to be told.
    changes: HashMap<TopicPartition, Option<FetchPosition>>,
}

impl Listeners {
    fn give_turn(&mut self, id: ListenerId, partition: &TopicPartition, place: &mut Place) {
        if let Some(listener) = self.all.get_mut(&id).filter(|_| place.turn.is_none()) {
            if listener.turns.is_empty() {
                self.to_notify.push(listener.notify.clone());
            }
            self.last_turn += 1;
            listener
                .turns
                .insert(*place.turn.insert(self.last_turn), partition.clone());
        }
    }

    fn oust(&mut self, id: ListenerId, partition: &TopicPartition, place: &Place) {
        if let Some(listener) = self.all.get_mut(&id) {
            place.turn.map(|turn| listener.turns.remove(&turn));
            listener.ousted.insert(partition.clone(), place.position);
            self.to_notify.push(listener.notify.clone());
        }
    }
}

/// The listeners' side.
impl Tails {
    pub fn new(budget: usize) -> Self {
        Self {
            budget,
            ..Self::default()
        }
    }

    pub fn enrol(&mut self, notify: SharedNotify) -> ListenerId {
        self.last_key += 1;
        let (turns, ousted) = Default::default();
        self.listeners.all.insert(
            self.last_key,
            Listener {
                notify,
                turns,
                ousted,
            },
        );
        self.last_key
    }

    /// Call it after leaving every partition.
    pub fn dismiss(&mut self, id: ListenerId) {
        self.listeners.all.remove(&id);
    }

    /// Says whether the listener can go on from `position` here. A place beyond the buffer needs
    /// `is_near_end`: the caller has just seen the log's end at it, or soon after it.
    pub fn join(
        &mut self,
        id: ListenerId,
        (partition, topic_id): (&TopicPartition, Option<TopicId>),
        position: FetchPosition,
        is_near_end: bool,
    ) -> bool {
        if is_near_end && !self.tails.contains_key(partition) {
            let tail = Tail {
                topic_id,
                start: position.offset,
                next: position,
                records: VecDeque::new(),
                runs: VecDeque::new(),
                probation: Some(0),
                places: HashMap::new(),
            };
            self.tails.insert(partition.clone(), tail);
            self.changes.insert(partition.clone(), Some(position));
        }
        let fits = |tail: &&mut Tail| {
            tail.topic_id == topic_id
                && tail.start <= position.offset
                && (is_near_end || position.offset <= tail.next.offset)
        };
        let Some(tail) = self.tails.get_mut(partition).filter(fits) else {
            return false;
        };
        // It may be here already, at another place.
        let turn = tail.places.get(&id).and_then(|it| it.turn);
        let mut place = Place {
            position,
            turn,
            trouble: None,
        };
        if let Some(listener) = self.listeners.all.get_mut(&id) {
            listener.ousted.remove(partition);
        }
        if position.offset < tail.next.offset {
            self.listeners.give_turn(id, partition, &mut place);
        }
        tail.places.insert(id, place);
        true
    }

    pub fn leave(&mut self, id: ListenerId, partition: &TopicPartition) {
        let place = self
            .tails
            .get_mut(partition)
            .and_then(|it| it.places.remove(&id));
        if let Some(listener) = self.listeners.all.get_mut(&id) {
            listener.ousted.remove(partition);
            place.and_then(|it| listener.turns.remove(&it.turn?));
        }
        self.close_if_deserted(partition);
    }

    pub fn has_news(&self, id: ListenerId) -> bool {
        (self.listeners.all.get(&id))
            .is_some_and(|it| !it.turns.is_empty() || !it.ousted.is_empty())
    }

    /// Takes partitions in turn, and stops soon after `budget` bytes.
    pub fn read(&mut self, id: ListenerId, mut budget: usize) -> Vec<News> {
        let Listeners { all, last_turn, .. } = &mut self.listeners;
        let Some(listener) = all.get_mut(&id) else {
            return Vec::new();
        };
        let ousted = std::mem::take(&mut listener.ousted).into_iter();
        let mut news = Vec::from_iter(ousted.map(|(it, position)| News::Ousted(it, position)));
        let mut deserted = Vec::new();
        while budget > 0
            && let Some((_, partition)) = listener.turns.pop_first()
            && let Some(tail) = self.tails.get_mut(&partition)
            && let Some(place) = tail.places.get_mut(&id)
        {
            if place.position.offset < tail.start {
                news.push(News::Ousted(partition.clone(), place.position));
                tail.places.remove(&id);
                deserted.push(partition);
                continue;
            }
            let first =
                (tail.records).partition_point(|it| it.position.offset < place.position.offset);
            let fits = |record: &&Record| {
                let fits = budget > 0;
                budget = budget.saturating_sub(record.size());
                fits
            };
            let records = Vec::from_iter(tail.records.range(first..).take_while(fits).cloned());
            let has_more = first + records.len() < tail.records.len();
            if let Some(last) = records.last() {
                place.position = last.next();
                news.push(News::Read(ReaderEvent::Records(partition.clone(), records)));
            }
            let trouble = place.trouble.take();
            news.extend(trouble.map(|it| News::Read(ReaderEvent::Failed(partition.clone(), it))));
            place.turn = None;
            if has_more {
                *last_turn += 1;
                listener
                    .turns
                    .insert(*place.turn.insert(*last_turn), partition);
            } else if place.position.offset < tail.next.offset {
                place.position = tail.next;
                news.push(News::Read(ReaderEvent::Reached(
                    partition,
                    tail.next.offset,
                )));
            }
        }
        deserted.iter().for_each(|it| self.close_if_deserted(it));
        news
    }
}

/// The reader's side.
impl Tails {
    pub fn is_empty(&self) -> bool {
        self.tails.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn take_changes(&mut self) -> HashMap<TopicPartition, Option<FetchPosition>> {
        std::mem::take(&mut self.changes)
    }

    pub fn take_notifications(&mut self) -> Vec<SharedNotify> {
        std::mem::take(&mut self.listeners.to_notify)
    }

    pub fn topic_id(&self, partition: &TopicPartition) -> Option<TopicId> {
        self.tails.get(partition)?.topic_id
    }

    /// The reader was replaced, and must be told again what to read.
    pub fn fetch_again(&mut self) {
        let places = self
            .tails
            .iter()
            .map(|(it, tail)| (it.clone(), Some(tail.next)));
        self.changes = places.collect();
    }

    pub fn close_unless(&mut self, is_sound: impl Fn(&TopicPartition, Option<TopicId>) -> bool) {
        let unsound = self
            .tails
            .iter()
            .filter(|(it, tail)| !is_sound(it, tail.topic_id));
        for partition in Vec::from_iter(unsound.map(|(it, _)| it.clone())) {
            self.close(&partition);
        }
    }

    pub fn hear(&mut self, event: ReaderEvent) {
        let partition = &event.partition().clone();
        // Until it is told, the reader is still at the place of an earlier tail.
        let is_told = !self.changes.contains_key(partition);
        let Some(tail) = self.tails.get_mut(partition).filter(|_| is_told) else {
            return;
        };
        match event {
            ReaderEvent::Records(_, mut records) => {
                records.retain(|it| it.position.offset >= tail.next.offset);
                let Some(last) = records.last() else { return };
                let bytes = records
                    .iter()
                    .map(|it| it.size() + size_of::<Record>())
                    .sum();
                tail.next = last.next();
                tail.probation = tail.probation.map(|read| read + bytes);
                if tail.probation > Some(PROBATION_BYTES) {
                    return self.close(partition);
                } else if bytes < WHOLE_RUN_BYTES {
                    records.iter_mut().for_each(|it| *it = it.detached());
                }
                let (partition, count) = (partition.clone(), records.len());
                self.last_key += 1;
                self.runs.insert(
                    self.last_key,
                    Run {
                        partition,
                        count,
                        bytes,
                    },
                );
                self.bytes += bytes;
                tail.runs.push_back(self.last_key);
                tail.records.extend(records);
            }
            ReaderEvent::Reached(_, end) => {
                tail.probation = None;
                if end <= tail.next.offset {
                    return;
                }
                tail.next = FetchPosition::at(end);
            }
            ReaderEvent::Failed(_, error) if !error.is_permanent() => {
                tail.places
                    .values_mut()
                    .for_each(|it| it.trouble = Some(error.clone()));
            }
            // Each session's own reader meets the same, and the session deals with it as ever.
            _ => return self.close(partition),
        }
        tail.places.retain(|&id, place| {
            let is_within = place.position.offset >= tail.start;
            match is_within {
                true => self.listeners.give_turn(id, partition, place),
                false => self.listeners.oust(id, partition, place),
            }
            is_within
        });
        self.close_if_deserted(partition);
        self.trim();
    }

    fn trim(&mut self) {
        while self.bytes > self.budget
            && let Some((_, run)) = self.runs.pop_first()
            && let Some(tail) = self.tails.get_mut(&run.partition)
        {
            self.bytes -= run.bytes;
            tail.runs.pop_front();
            let last = tail.records.drain(..run.count).next_back();
            tail.start = last.map_or(tail.start, |it| it.next().offset);
            if tail.records.len() < tail.records.capacity() / 4 {
                tail.records.shrink_to(tail.records.len() * 2);
            }
        }
    }

    fn close_if_deserted(&mut self, partition: &TopicPartition) {
        if self
            .tails
            .get(partition)
            .is_some_and(|it| it.places.is_empty())
        {
            self.close(partition);
        }
    }

    fn close(&mut self, partition: &TopicPartition) {
        let Some(tail) = self.tails.remove(partition) else {
            return;
        };
        tail.places
            .iter()
            .for_each(|(&id, place)| self.listeners.oust(id, partition, place));
        let runs = tail.runs.iter().filter_map(|key| self.runs.remove(key));
        self.bytes -= runs.map(|it| it.bytes).sum::<usize>();
        self.changes.insert(partition.clone(), None);
    }
}
