//! Reads the records that [`super::TimestampLookup`] asks for, on a thread and a reader of its own.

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
    kafka::{self, Fault, PEEK_BYTES, Reader, ReaderEvent, Settings, SharedNotify},
    model::{FetchPosition, Record, TopicId, TopicName, TopicPartition},
};

/// A leader that is unavailable holds a job up this long.
const FETCH_TIMEOUT: Duration = Duration::from_secs(2);
const JOB_TIMEOUT: Duration = Duration::from_secs(10);

/// The offsets still open in each partition, by offset.
type Open = HashMap<TopicPartition, BTreeMap<i64, LogOffset>>;

pub struct Fetcher {
    settings: Settings,
    budget: usize,
    cache: Arc<Mutex<Cache>>,
    notify: SharedNotify,
    reader: Option<Reader>,
    /// The topics that the reader remembers. Its leader epochs would stall a new one of that name.
    known: HashMap<TopicName, Option<TopicId>>,
}

impl Fetcher {
    pub fn new(settings: Settings, budget: usize, cache: Arc<Mutex<Cache>>) -> Self {
        Self {
            settings,
            budget,
            cache,
            notify: SharedNotify::default(),
            reader: None,
            known: HashMap::new(),
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Job>) {
        loop {
            tokio::select! {
                job = inbox.recv() => match job {
                    // Nobody waits for it, and a later job asks what is still open.
                    Some(job) if job.done.is_closed() && !inbox.is_empty() => {}
                    Some(job) => self.work(&job.queries).await,
                    None => return,
                },
                () = self.notify.notified() => drop(self.reader.as_mut().map(|reader| reader.poll(usize::MAX))),
            }
        }
    }

    async fn work(&mut self, mut queries: &[TimestampQuery]) {
        let mut left = self.budget;
        let deadline = Instant::now() + JOB_TIMEOUT;
        // As many at a time as the budget is sure to cover. Offsets close together cost less.
        while let Some(some @ [_, ..]) = queries.split_off(..queries.len().min(left / PEEK_BYTES)) {
            if let Err(error) = self.fetch(some, &mut left, deadline).await {
                tracing::debug!(cause = error.message, "time lag is unknown for now");
                self.reader = None;
                return;
            }
        }
    }

    async fn fetch(
        &mut self,
        queries: &[TimestampQuery],
        left: &mut usize,
        deadline: Instant,
    ) -> Result<(), kafka::Error> {
        let mut open = Open::new();
        for TimestampQuery { location, .. } in queries
            .iter()
            .filter(|query| self.cache.lock().first_unread(query).is_none())
        {
            let before = self
                .known
                .insert(location.partition.topic.clone(), location.topic_id);
            self.reader
                .take_if(|_| TopicId::differ(before.flatten(), location.topic_id));
            open.entry(location.partition.clone())
                .or_default()
                .insert(location.offset, location.clone());
        }
        let reader = match &mut self.reader {
            Some(reader) => reader,
            none => {
                self.known = queries
                    .iter()
                    .map(|query| {
                        (
                            query.location.partition.topic.clone(),
                            query.location.topic_id,
                        )
                    })
                    .collect();
                none.insert(Reader::peeking(&self.settings, self.notify.clone())?)
            }
        };
        let mut moved: Vec<_> = open.keys().cloned().collect();
        loop {
            let mut next = |partition: TopicPartition| {
                let offset = open
                    .get(&partition)
                    .and_then(|offsets| offsets.keys().next().copied());
                let offset = offset.filter(|_| *left >= PEEK_BYTES);
                match offset {
                    Some(_) => *left -= PEEK_BYTES,
                    None => drop(open.remove(&partition)),
                }
                (partition, offset.map(FetchPosition::at))
            };
            reader.set_positions(&moved.drain(..).map(&mut next).collect())?;
            if open.is_empty() {
                return Ok(());
            }
            let silent_at = deadline.min(Instant::now() + FETCH_TIMEOUT);
            while moved.is_empty() {
                let waited = timeout_at(silent_at, self.notify.notified()).await;
                waited.map_err(|_| Fault::Retriable.because("a leader did not answer"))?;
                let events = reader.poll(usize::MAX).into_iter();
                moved.extend(
                    events.filter_map(|event| on_reader_event(&self.cache, &mut open, left, event)),
                );
            }
            moved.sort();
            moved.dedup();
        }
    }
}

/// Returns the event's partition, if that should go on to its next offset.
fn on_reader_event(
    cache: &Mutex<Cache>,
    open: &mut Open,
    left: &mut usize,
    event: ReaderEvent,
) -> Option<TopicPartition> {
    let mut cache = cache.lock();
    let mut first_unread = |partition: &TopicPartition, through: i64, first_unread| {
        let locations = open.get_mut(partition)?;
        while let Some(entry) = locations
            .first_entry()
            .filter(|entry| *entry.key() <= through)
        {
            cache
                .locations
                .entry(entry.remove())
                .and_modify(|entry| entry.0 = first_unread);
        }
        Some(())
    };
    match event {
        ReaderEvent::Records(partition, records) => {
            let bytes: usize = records.iter().map(Record::size).sum();
            *left = left.saturating_sub(bytes.saturating_sub(PEEK_BYTES));
            for record in records {
                first_unread(
                    &partition,
                    record.position.offset,
                    Some(FirstUnread::Record(record.timestamp_ms)),
                )?;
            }
            Some(partition)
        }
        ReaderEvent::Reached(partition, end) => {
            first_unread(&partition, i64::MAX, Some(FirstUnread::NoneBefore(end)))?;
            Some(partition)
        }
        ReaderEvent::Failed(partition, error) if error.is_permanent() => {
            first_unread(&partition, i64::MAX, None);
            cache.denied.insert(partition.topic.clone(), Instant::now());
            Some(partition)
        }
        // librdkafka tries again by itself.
        ReaderEvent::Failed(..) => None,
        ReaderEvent::OutOfRange(partition, _) | ReaderEvent::Unreadable(partition, _) => {
            open.get_mut(&partition)?.pop_first();
            Some(partition)
        }
    }
}
