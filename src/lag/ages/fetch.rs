//! Reads the records that [`super::Ages`] asks for, on a thread and a reader of its own.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::{Answer, Cache, Job, Place, Question};
use crate::{
    kafka::{self, Bell, Fault, PEEK_BYTES, Reader, ReaderEvent, Settings},
    model::{Cursor, Partition, Record, TopicId, TopicName},
    sync::lock,
};

/// A leader that is away holds a job up this long.
const SILENCE: Duration = Duration::from_secs(2);
const LONGEST_JOB: Duration = Duration::from_secs(10);

/// The places still open in each partition, by offset.
type Open = HashMap<Partition, BTreeMap<i64, Place>>;

pub struct Fetcher {
    settings: Settings,
    budget: usize,
    cache: Arc<Mutex<Cache>>,
    bell: Bell,
    reader: Option<Reader>,
    /// The topics that the reader remembers. Its leader epochs would stall a new one of that name.
    known: HashMap<TopicName, Option<TopicId>>,
}

impl Fetcher {
    pub fn new(settings: Settings, budget: usize, cache: Arc<Mutex<Cache>>) -> Self {
        let (bell, known) = Default::default();
        Self {
            settings,
            budget,
            cache,
            bell,
            reader: None,
            known,
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Job>) {
        loop {
            tokio::select! {
                job = inbox.recv() => match job {
                    // Nobody waits for it, and a later job asks what is still open.
                    Some(job) if job.done.is_closed() && !inbox.is_empty() => {}
                    Some(job) => self.work(&job.questions).await,
                    None => return,
                },
                () = self.bell.notified() => drop(self.reader.as_mut().map(|it| it.poll(usize::MAX))),
            }
        }
    }

    async fn work(&mut self, mut questions: &[Question]) {
        let (mut left, deadline) = (self.budget, Instant::now() + LONGEST_JOB);
        // As many at a time as the budget is sure to cover. Places close together cost less.
        while let Some(some @ [_, ..]) =
            questions.split_off(..questions.len().min(left / PEEK_BYTES))
        {
            if let Err(error) = self.fetch(some, &mut left, deadline).await {
                tracing::debug!(cause = error.message, "time lag is unknown for now");
                self.reader = None;
                return;
            }
        }
    }

    async fn fetch(
        &mut self,
        questions: &[Question],
        left: &mut usize,
        deadline: Instant,
    ) -> Result<(), kafka::Error> {
        let mut open = Open::new();
        for Question { place, .. } in questions
            .iter()
            .filter(|it| lock(&self.cache).answer(it).is_none())
        {
            let before = self
                .known
                .insert(place.partition.topic.clone(), place.topic_id);
            self.reader
                .take_if(|_| TopicId::differ(before.flatten(), place.topic_id));
            open.entry(place.partition.clone())
                .or_default()
                .insert(place.offset, place.clone());
        }
        let reader = match &mut self.reader {
            Some(reader) => reader,
            none => {
                self.known = questions
                    .iter()
                    .map(|it| (it.place.partition.topic.clone(), it.place.topic_id))
                    .collect();
                none.insert(Reader::peeking(&self.settings, self.bell.clone())?)
            }
        };
        let mut moved: Vec<_> = open.keys().cloned().collect();
        loop {
            let mut next = |partition: Partition| {
                let offset = open
                    .get(&partition)
                    .and_then(|it| it.keys().next().copied());
                let offset = offset.filter(|_| *left >= PEEK_BYTES);
                match offset {
                    Some(_) => *left -= PEEK_BYTES,
                    None => drop(open.remove(&partition)),
                }
                (partition, offset.map(Cursor::at))
            };
            reader.steer(&moved.drain(..).map(&mut next).collect())?;
            if open.is_empty() {
                return Ok(());
            }
            let silent_at = deadline.min(Instant::now() + SILENCE);
            while moved.is_empty() {
                let waited = timeout_at(silent_at, self.bell.notified()).await;
                waited.map_err(|_| Fault::Passing.because("a leader did not answer"))?;
                let events = reader.poll(usize::MAX).into_iter();
                moved.extend(events.filter_map(|it| settle(&self.cache, &mut open, left, it)));
            }
            moved.sort();
            moved.dedup();
        }
    }
}

/// Returns the event's partition, if that should go on to its next place.
fn settle(
    cache: &Mutex<Cache>,
    open: &mut Open,
    left: &mut usize,
    event: ReaderEvent,
) -> Option<Partition> {
    let mut cache = lock(cache);
    let mut answer = |partition: &Partition, through: i64, answer| {
        let places = open.get_mut(partition)?;
        while let Some(entry) = places.first_entry().filter(|it| *it.key() <= through) {
            cache
                .places
                .entry(entry.remove())
                .and_modify(|it| it.0 = answer);
        }
        Some(())
    };
    match event {
        ReaderEvent::Records(partition, records) => {
            let bytes: usize = records.iter().map(Record::size).sum();
            *left = left.saturating_sub(bytes.saturating_sub(PEEK_BYTES));
            for record in records {
                answer(
                    &partition,
                    record.cursor.offset,
                    Some(Answer::Record(record.timestamp_ms)),
                )?;
            }
            Some(partition)
        }
        ReaderEvent::Reached(partition, end) => {
            answer(&partition, i64::MAX, Some(Answer::NoneBefore(end)))?;
            Some(partition)
        }
        ReaderEvent::Failed(partition, error) if error.is_permanent() => {
            answer(&partition, i64::MAX, None);
            cache.denied.insert(partition.topic.clone(), Instant::now());
            Some(partition)
        }
        // librdkafka tries again by itself.
        ReaderEvent::Failed(..) => None,
        ReaderEvent::OutOfRange(partition) | ReaderEvent::Unreadable(partition, _) => {
            open.get_mut(&partition)?.pop_first();
            Some(partition)
        }
    }
}
