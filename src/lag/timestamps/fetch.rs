//! Reads the records that [`super::TimestampLookup`] asks for.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::{Cache, FirstUnread, Job, LogOffset, TimestampQuery};
use crate::{
    kafka::{FetchMode, PEEK_BYTES, PositionChanges, ReaderEvent, Readers, SharedNotify},
    model::{FetchPosition, Isolation, TopicPartition, retry_record},
};

/// A leader that is unavailable holds a job up this long.
const FETCH_TIMEOUT: Duration = Duration::from_secs(2);
const JOB_TIMEOUT: Duration = Duration::from_secs(10);

/// The offsets still open in each partition, by offset.
type Open = HashMap<TopicPartition, BTreeMap<i64, LogOffset>>;

pub struct Fetcher {
    pub readers: Readers,
    /// Of fetched bytes, for each job.
    pub budget: usize,
    pub cache: Arc<Mutex<Cache>>,
}

impl Fetcher {
    pub async fn run(self, mut inbox: mpsc::Receiver<Job>) {
        while let Some(job) = inbox.recv().await {
            // If nobody waits for it, a later job asks what is still open.
            if !job.done.is_closed() || inbox.is_empty() {
                self.work(&job.queries).await;
            }
        }
    }

    async fn work(&self, mut queries: &[TimestampQuery]) {
        let mut left = self.budget;
        let deadline = Instant::now() + JOB_TIMEOUT;
        // As many at a time as the budget is sure to cover. Offsets close together cost less.
        while let Some(some @ [_, ..]) = queries.split_off(..queries.len().min(left / PEEK_BYTES)) {
            let Some(spent) = self.fetch(some, left, deadline).await else {
                return tracing::debug!("time lag is unknown for now: a leader did not answer");
            };
            left = left.saturating_sub(spent);
        }
    }

    /// Returns how much of `budget` it spent, unless a leader did not answer.
    async fn fetch(
        &self,
        queries: &[TimestampQuery],
        budget: usize,
        deadline: Instant,
    ) -> Option<usize> {
        let mut open = Open::new();
        for query in queries
            .iter()
            .filter(|query| self.cache.lock().first_unread(query).is_none())
        {
            let location = query.location.clone();
            open.entry(location.partition.clone())
                .or_default()
                .insert(location.offset, location);
        }
        let mut reader = self.readers.open(
            "topicwire-time-lag",
            Isolation::ReadCommitted,
            FetchMode::Peek,
            SharedNotify::default(),
        );
        let mut moved = Vec::from_iter(open.keys().cloned());
        let mut reserved = 0;
        loop {
            let mut changes = PositionChanges::new();
            for partition in moved {
                let first = open
                    .get(&partition)
                    .and_then(|offsets| offsets.values().next());
                let start = first
                    .filter(|_| reserved + PEEK_BYTES <= budget)
                    .map(|location| (FetchPosition::at(location.offset), location.topic_id));
                match start {
                    Some(_) => reserved += PEEK_BYTES,
                    None => drop(open.remove(&partition)),
                }
                changes.insert(partition, start);
            }
            // A batch may be far larger than what was asked for.
            if open.is_empty() || reader.fetched_bytes() > budget {
                return Some(reserved.max(reader.fetched_bytes()));
            }
            reader.set_positions(changes);
            let silent_at = deadline.min(Instant::now() + FETCH_TIMEOUT);
            let events = timeout_at(silent_at, reader.next(PEEK_BYTES))
                .await
                .ok()?
                .into_iter();
            moved = events
                .filter_map(|event| self.on_event(&mut open, event))
                .collect();
            moved.dedup();
        }
    }

    /// Returns the event's partition, if that should go on to its next offset.
    fn on_event(&self, open: &mut Open, event: ReaderEvent) -> Option<TopicPartition> {
        let mut cache = self.cache.lock();
        let partition = event.partition().clone();
        let locations = open.get_mut(&partition)?;
        let mut answer = |through: i64, first_unread| {
            while let Some(entry) = locations
                .first_entry()
                .filter(|entry| *entry.key() <= through)
            {
                cache
                    .locations
                    .entry(entry.remove())
                    .and_modify(|entry| entry.0 = first_unread);
            }
        };
        match event {
            ReaderEvent::Records(_, records) => {
                for record in records {
                    let first_unread = match retry_record::due_ms(&record) {
                        Some(due_ms) => FirstUnread::Retry(record.timestamp_ms, due_ms),
                        None => FirstUnread::Record(record.timestamp_ms),
                    };
                    answer(record.position.offset, Some(first_unread));
                }
            }
            ReaderEvent::Reached(_, end) => {
                answer(i64::MAX, Some(FirstUnread::NoneBefore(end.offset)))
            }
            ReaderEvent::Failed(_, error) if error.is_permanent() => {
                answer(i64::MAX, None);
                cache.denied.insert(partition.topic.clone(), Instant::now());
            }
            // The reader tries again by itself.
            ReaderEvent::Failed(..) => return None,
            _ => drop(locations.pop_first()),
        }
        Some(partition)
    }
}
