//! The brokers and partition leaders that were last heard of, for routing.

use std::{
    collections::{BTreeSet, HashMap},
    num::NonZeroUsize,
    sync::Arc,
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    kafka::Error,
    model::{Broker, TopicId, TopicName},
};

const CACHED_TOPICS: NonZeroUsize = NonZeroUsize::MIN.saturating_add(100_000);
/// When a leader moves, every reader asks at once. Those who wait then find the answer cached.
const CONCURRENT_REQUESTS: usize = 4;

#[derive(Debug)]
pub struct TopicMetadata {
    pub id: Option<TopicId>,
    /// One item for each partition.
    pub leaders: Vec<Option<Leader>>,
    /// When its request was sent.
    pub(super) asked_at: Instant,
}

#[derive(Clone, Debug)]
pub struct Leader {
    pub broker: Broker,
    pub epoch: Option<i32>,
}

pub type MetadataByTopic = HashMap<TopicName, Result<Arc<TopicMetadata>, Error>>;

impl TopicMetadata {
    pub fn leader(&self, index: i32) -> Option<&Leader> {
        self.leaders.get(usize::try_from(index).ok()?)?.as_ref()
    }
}

pub(super) struct MetadataCache {
    pub brokers: Mutex<HashMap<i32, Broker>>,
    pub topics: Mutex<LruCache<TopicName, Arc<TopicMetadata>>>,
    pub requests: Semaphore,
}

impl MetadataCache {
    pub fn new() -> Self {
        let mut topics = LruCache::unbounded();
        topics.resize(CACHED_TOPICS);
        Self {
            brokers: Mutex::default(),
            topics: Mutex::new(topics),
            requests: Semaphore::new(CONCURRENT_REQUESTS),
        }
    }

    /// Moves the names that have an entry from after `since` to `found`.
    pub fn take_cached(
        &self,
        names: &mut BTreeSet<TopicName>,
        since: Option<Instant>,
        found: &mut MetadataByTopic,
    ) {
        let mut topics = self.topics.lock();
        names.retain(|name| {
            let cached = topics
                .get(name)
                .filter(|topic| Some(topic.asked_at) > since);
            found.extend(cached.map(|topic| (name.clone(), Ok(topic.clone()))));
            cached.is_none()
        });
    }
}
