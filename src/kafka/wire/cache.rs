//! The partition leaders that were last heard of, for routing.
//!
//! Invariant: an entry goes back to a lower leader epoch only when no broker has confirmed it for a
//! long time.

use std::{
    collections::{BTreeSet, HashMap},
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use kafka_protocol::messages::{MetadataResponse, metadata_response::MetadataResponseTopic};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::brokers::listed_brokers;
use crate::{
    kafka::{Error, codec::known},
    model::{Broker, TopicId, TopicName},
};

const CACHED_TOPICS: NonZeroUsize = NonZeroUsize::MIN.saturating_add(100_000);
/// When a leader moves, every reader asks at once. Those who wait then find the answer cached.
const CONCURRENT_REQUESTS: usize = 4;
/// Epochs do go back where a cluster is restored from a backup.
const EPOCH_MEMORY: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct TopicMetadata {
    pub id: Option<TopicId>,
    /// One item for each partition.
    pub leaders: Vec<Option<Leader>>,
    pub validity: Validity,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    pub broker: Broker,
    pub epoch: Option<i32>,
}

/// Tells whoever keeps a leader when to look it up again. A former leader need not say so itself.
#[derive(Clone, Debug, Default)]
pub struct Validity(Arc<AtomicBool>);

impl Validity {
    pub fn has_ended(&self) -> bool {
        self.0.load(Relaxed)
    }
}

pub type MetadataByTopic = HashMap<TopicName, Result<Arc<TopicMetadata>, Error>>;

impl TopicMetadata {
    pub(super) fn read(
        topic: &MetadataResponseTopic,
        brokers: &HashMap<i32, Broker>,
    ) -> Result<Self, Error> {
        Error::check(topic.error_code)?;
        let mut leaders = vec![None; topic.partitions.len()];
        for partition in &topic.partitions {
            if let Some(slot) = leaders.get_mut(partition.partition_index as usize) {
                *slot = brokers.get(&partition.leader_id).map(|broker| Leader {
                    broker: broker.clone(),
                    epoch: known(partition.leader_epoch),
                });
            }
        }
        Ok(Self {
            id: TopicId::new(topic.topic_id.as_u128()),
            leaders,
            validity: Validity::default(),
        })
    }

    pub fn leader(&self, index: i32) -> Option<&Leader> {
        self.leaders.get(usize::try_from(index).ok()?)?.as_ref()
    }

    /// Without ids, a lower epoch may be that of a new topic with the same name.
    fn is_ahead_of(&self, topic: &MetadataResponseTopic) -> bool {
        self.id.is_some()
            && self.id == TopicId::new(topic.topic_id.as_u128())
            && topic.partitions.iter().any(|partition| {
                let ours = self.leader(partition.partition_index);
                known(partition.leader_epoch)
                    .is_some_and(|theirs| ours.is_some_and(|ours| ours.epoch > Some(theirs)))
            })
    }
}

struct Entry {
    topic: Arc<TopicMetadata>,
    /// When the last request that confirmed it was sent.
    asked_at: Instant,
    /// When the first response that had it came.
    learned_at: Instant,
    /// Its leader did not answer.
    is_in_doubt: bool,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.topic.validity.0.store(true, Relaxed);
    }
}

impl Entry {
    fn outranks(&self, topic: &MetadataResponseTopic) -> bool {
        self.topic.is_ahead_of(topic) && self.asked_at.elapsed() < EPOCH_MEMORY
    }
}

pub(super) struct MetadataCache {
    topics: Mutex<LruCache<TopicName, Entry>>,
    pub requests: Semaphore,
}

impl MetadataCache {
    pub fn new() -> Self {
        let mut topics = LruCache::unbounded();
        topics.resize(CACHED_TOPICS);
        Self {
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
            let is_usable = |entry: &&Entry| Some(entry.asked_at) > since && !entry.is_in_doubt;
            let cached = topics.get(name).filter(is_usable);
            found.extend(cached.map(|entry| (name.clone(), Ok(entry.topic.clone()))));
            cached.is_none()
        });
    }

    pub fn doubt(&self, name: &TopicName) {
        if let Some(entry) = self.topics.lock().peek_mut(name) {
            entry.is_in_doubt = true;
        }
    }

    pub fn recent_topics(&self, count: usize) -> BTreeSet<TopicName> {
        let topics = self.topics.lock();
        let names = topics.iter().map(|(name, _)| name.clone());
        names.take(count).collect()
    }

    /// Whether the response lacks a leader epoch that was known before its request was sent.
    pub fn is_ahead_of(&self, response: &MetadataResponse, asked_at: Instant) -> bool {
        let topics = self.topics.lock();
        response.topics.iter().any(|topic| {
            let entry = (topic.name.as_ref()).and_then(|name| topics.peek(name.as_str()));
            entry.is_some_and(|entry| entry.learned_at < asked_at && entry.outranks(topic))
        })
    }

    /// Renews the entries of the response's topics. Those of `wanted` move to `found`, and get an
    /// entry if they have none.
    pub fn update(
        &self,
        response: &MetadataResponse,
        asked_at: Instant,
        wanted: &mut BTreeSet<TopicName>,
        found: &mut MetadataByTopic,
    ) {
        let brokers = listed_brokers(response);
        let mut topics = self.topics.lock();
        for topic in &response.topics {
            let Some(name) = topic.name.as_ref().map(|name| name.as_str()) else {
                continue;
            };
            let wanted = wanted.take(name);
            let entry = topics.peek_mut(name);
            if wanted.is_none() && entry.is_none() {
                continue;
            }
            let outcome = match (TopicMetadata::read(topic, &brokers), entry) {
                (Err(error), _) => {
                    topics.pop(name);
                    Err(error)
                }
                (Ok(_), Some(entry)) if entry.outranks(topic) => Ok(entry.topic.clone()),
                (Ok(new), Some(entry))
                    if new.id == entry.topic.id && new.leaders == entry.topic.leaders =>
                {
                    entry.asked_at = entry.asked_at.max(asked_at);
                    entry.is_in_doubt = false;
                    Ok(entry.topic.clone())
                }
                (Ok(new), _) => {
                    let new = Arc::new(new);
                    let entry = Entry {
                        topic: new.clone(),
                        asked_at,
                        learned_at: Instant::now(),
                        is_in_doubt: false,
                    };
                    topics.put(name.into(), entry);
                    Ok(new)
                }
            };
            found.extend(wanted.map(|name| (name, outcome)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::wire::comparison::tests::response;

    fn learn(cache: &MetadataCache, response: &MetadataResponse) -> Arc<TopicMetadata> {
        let mut found = MetadataByTopic::new();
        let wanted = &mut ["orders".into()].into();
        cache.update(response, Instant::now(), wanted, &mut found);
        found.remove("orders").unwrap().unwrap()
    }

    #[test]
    fn the_highest_epoch_of_a_topic_wins_and_ends_what_came_before() {
        let cache = MetadataCache::new();
        let (old, new) = (response(&[1, 2], 7, 1, 4), response(&[2], 7, 2, 5));
        let first = learn(&cache, &old);
        assert!(!learn(&cache, &old).validity.has_ended() && !first.validity.has_ended());
        let before_the_change = Instant::now();
        let second = learn(&cache, &new);
        assert!(first.validity.has_ended());
        assert_eq!(learn(&cache, &old).leaders, second.leaders);
        assert!(cache.is_ahead_of(&old, Instant::now() + Duration::from_millis(1)));
        assert!(!cache.is_ahead_of(&old, before_the_change));

        let recreated = learn(&cache, &response(&[1, 2], 8, 1, 0));
        assert_eq!(recreated.leader(0).unwrap().epoch, Some(0));
    }
}
