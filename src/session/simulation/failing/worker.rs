//! A client that does what the libraries do: it runs handlers, keeps each partition's order, and obeys rounds.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use crate::session::{Batch, Blame, Nack};

/// How long a handler takes, and how long a batch waits to fill.
const WORK_TIME: Duration = Duration::from_millis(1);
const BATCH_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Pool {
    pub concurrency: usize,
    /// Unset for a handler of single records.
    pub batch_size: Option<usize>,
    pub names_culprit: bool,
}

#[derive(Clone, Copy)]
struct Item {
    id: u64,
    job: usize,
    partition: i32,
    round: Option<u64>,
    /// The first delivery id of its batch, if that is isolated.
    isolated: Option<u64>,
    /// When it stops waiting for a batch to fill.
    due: Instant,
}

pub enum Answer {
    Ack(Vec<u64>),
    Nack(Nack),
    Release(Vec<u64>),
}

pub struct Worker {
    pool: Pool,
    waiting: VecDeque<Item>,
    /// The lowest valid round of each partition.
    rounds: BTreeMap<i32, u64>,
    /// Each with its end.
    calls: VecDeque<(Instant, Vec<Item>)>,
}

impl Worker {
    pub fn new(pool: Pool) -> Self {
        Self {
            pool,
            waiting: VecDeque::new(),
            rounds: BTreeMap::new(),
            calls: VecDeque::new(),
        }
    }

    pub fn receive(&mut self, now: Instant, batch: &Batch, job_at: impl Fn(i64) -> usize) {
        let partition = batch.partition.index;
        if let Some(round) = batch.round
            && self.raise_round(partition, round) > round
        {
            return;
        }
        self.waiting.extend(batch.deliveries().map(|delivery| Item {
            id: delivery.id,
            job: job_at(delivery.record.position.offset),
            partition,
            round: batch.round,
            isolated: batch.is_isolated.then(|| batch.parts[0].first_id),
            due: now + BATCH_WAIT,
        }));
        if batch.is_urgent || batch.is_isolated {
            self.waiting.iter_mut().for_each(|item| item.due = now);
        }
    }

    /// Returns the partition's lowest valid round.
    fn raise_round(&mut self, partition: i32, round: u64) -> u64 {
        let lowest = self.rounds.entry(partition).or_default();
        if round > *lowest {
            *lowest = round;
            self.waiting.retain(|item| item.partition != partition);
        }
        *lowest
    }

    pub fn release_waiting(&mut self) -> Answer {
        Answer::Release(self.waiting.drain(..).map(|item| item.id).collect())
    }

    pub fn next_event(&self, now: Instant) -> Option<Instant> {
        let due = self.waiting.iter().map(|item| item.due);
        let wait = (self.pool.batch_size).and_then(|_| due.filter(|&due| due > now).min());
        (self
            .calls
            .front()
            .map(|call| call.0)
            .into_iter()
            .chain(wait))
        .min()
    }

    /// Ends the calls that are over, and begins others. `handle` gives the job that fails a call.
    pub fn work(
        &mut self,
        now: Instant,
        mut handle: impl FnMut(&[usize]) -> Option<usize>,
    ) -> Vec<Answer> {
        let mut answers = Vec::new();
        while let Some((_, items)) = self.calls.pop_front_if(|call| call.0 <= now) {
            let ids = items.iter().map(|item| item.id).collect();
            let jobs = Vec::from_iter(items.iter().map(|item| item.job));
            answers.push(match handle(&jobs) {
                None => Answer::Ack(ids),
                Some(culprit) => Answer::Nack(self.fail(&items, ids, culprit)),
            });
        }
        while self.calls.len() < self.pool.concurrency
            && let Some(items) = self.take(now)
        {
            self.calls.push_back((now + WORK_TIME, items));
        }
        answers
    }

    fn fail(&mut self, items: &[Item], ids: Vec<u64>, culprit: usize) -> Nack {
        for item in items {
            if let Some(round) = item.round {
                self.raise_round(item.partition, round + 1);
            }
        }
        let named = (items.iter()).find(|item| item.job == culprit && self.pool.names_culprit);
        Nack {
            ids,
            delay: None,
            reason: "no".into(),
            dead_letter: false,
            blame: match (named, self.pool.batch_size) {
                (Some(item), _) => Blame::Culprit(item.id),
                (None, Some(_)) => Blame::Batch,
                (None, None) => Blame::Each,
            },
        }
    }

    fn take(&mut self, now: Instant) -> Option<Vec<Item>> {
        let size = self.pool.batch_size.unwrap_or(1);
        let running = self.calls.iter().flat_map(|call| &call.1);
        let busy = Vec::from_iter(running.filter_map(|item| item.round.and(Some(item.partition))));
        let mut free = (self.waiting.iter().enumerate())
            .filter(|(_, item)| !busy.contains(&item.partition))
            .peekable();
        let (_, &first) = *free.peek()?;
        let chosen = free.take_while(|(_, item)| item.isolated == first.isolated);
        let places = Vec::from_iter(chosen.take(size).map(|(place, _)| place));
        if places.len() < size && now < first.due {
            return None;
        }
        let removed = places.iter().enumerate();
        (removed.map(|(before, place)| self.waiting.remove(place - before))).collect()
    }
}
