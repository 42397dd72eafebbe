//! Looks up the timestamp of the first unread record at many offsets, and caches it.
//!
//! Invariant: one lookup fetches no more than its budget, apart from one batch.

mod fetch;

use std::{collections::HashMap, sync::Arc, time::Duration};

use fetch::Fetcher;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use crate::{
    background,
    kafka::Readers,
    model::{TopicId, TopicName, TopicPartition},
};

/// A topic that Kafka would not let us read is left alone this long.
const DENIED_PAUSE: Duration = Duration::from_secs(60);

/// The next offset that a group can read, which retention may have moved past its commit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LogOffset {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub offset: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TimestampQuery {
    pub location: LogOffset,
    pub last_stable_offset: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstUnread {
    /// A record waits, with this timestamp if it has one.
    Record(Option<i64>),
    /// The same for a record of a retry topic, which also has a due time.
    Retry(Option<i64>, i64),
    /// A record of the group's own retry topic, which has been due since then.
    Due(i64),
    /// Only markers and aborted records lie before this offset.
    NoneBefore(i64),
}

#[derive(Default)]
struct Cache {
    /// With when each was last asked for. One that is asked for and not yet found is `None`.
    locations: HashMap<LogOffset, (Option<FirstUnread>, Instant)>,
    denied: HashMap<TopicName, Instant>,
}

struct Job {
    /// The most urgent first.
    queries: Vec<TimestampQuery>,
    /// Dropped when the job is over.
    done: oneshot::Sender<()>,
}

/// Its task ends when it is dropped.
pub struct TimestampLookup {
    cache: Arc<Mutex<Cache>>,
    jobs: mpsc::Sender<Job>,
    /// How long an answer that nobody asks for is kept.
    cache_lifetime: Duration,
}

impl TimestampLookup {
    pub fn start(readers: Readers, budget: usize, cache_lifetime: Duration) -> Self {
        let cache = Arc::<Mutex<Cache>>::default();
        let (jobs, inbox) = mpsc::channel(16);
        let fetcher = Fetcher {
            readers,
            budget,
            cache: cache.clone(),
        };
        tokio::spawn(background::supervised("time-lag", fetcher.run(inbox)));
        Self {
            cache,
            jobs,
            cache_lifetime,
        }
    }

    /// Fetches what is not known, for `queries` that differ. Work that is unfinished at `deadline`
    /// goes on, for the next time.
    pub async fn look_up(&self, queries: Vec<TimestampQuery>, deadline: Instant) {
        let queries = self.cache.lock().open_among(queries, self.cache_lifetime);
        let (done, is_done) = oneshot::channel();
        if !queries.is_empty() && self.jobs.try_send(Job { queries, done }).is_ok() {
            timeout_at(deadline, is_done).await.ok();
        }
    }

    pub fn first_unread(&self, query: &TimestampQuery) -> Option<FirstUnread> {
        self.cache.lock().first_unread(query)
    }
}

impl Cache {
    fn first_unread(&self, query: &TimestampQuery) -> Option<FirstUnread> {
        if query.location.offset >= query.last_stable_offset {
            return Some(FirstUnread::NoneBefore(query.last_stable_offset));
        }
        let first_unread = self.locations.get(&query.location)?.0?;
        let is_outdated =
            matches!(first_unread, FirstUnread::NoneBefore(end) if end < query.last_stable_offset);
        (!is_outdated).then_some(first_unread)
    }

    /// Offsets that were asked for before come first: their groups are not moving, so one result
    /// lasts. Then the longest backlogs.
    fn open_among(
        &mut self,
        queries: Vec<TimestampQuery>,
        cache_lifetime: Duration,
    ) -> Vec<TimestampQuery> {
        let now = Instant::now();
        self.denied.retain(|_, since| now - *since < DENIED_PAUSE);
        let mut open = Vec::new();
        for query in queries
            .into_iter()
            .filter(|query| query.location.offset < query.last_stable_offset)
        {
            let is_answered = self.first_unread(&query).is_some();
            let entry = self
                .locations
                .entry(query.location.clone())
                .or_insert((None, now));
            let is_new = std::mem::replace(&mut entry.1, now) == now;
            let is_denied = self.denied.contains_key(&query.location.partition.topic);
            if !is_answered && !is_denied {
                open.push((is_new, query));
            }
        }
        self.locations
            .retain(|_, (_, asked)| now - *asked <= cache_lifetime);
        open.sort_by_key(|(is_new, query)| {
            (*is_new, query.location.offset - query.last_stable_offset)
        });
        open.into_iter().map(|(_, query)| query).collect()
    }
}
