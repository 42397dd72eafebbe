//! The settings by which a topic refuses records, and a cache of them.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    kafka::{Admin, Error, Fault, settings::Batching},
    model::{NewRecord, Topic, TopicId, TopicName},
};

const MAX_AGE: Duration = Duration::from_secs(30);
/// A refusal is trusted only from settings this new, so that a raised limit counts at once.
const FRESH_AGE: Duration = Duration::from_millis(500);
/// The broker logs each denial.
const DENIED_AGE: Duration = Duration::from_secs(600);
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_TOPICS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// Timestamps are judged by the broker's clock, so those near a limit are left to it.
const CLOCK_SKEW_MS: i64 = 5000;
/// A batch's header, and the least that frames a record.
const MIN_BATCH_OVERHEAD: usize = 68;

/// Each size takes a client of its own, so there are few. Each is a little under a usual limit,
/// since a broker that compresses a batch again can make it larger.
const BATCH_SIZES: [usize; 5] = [1_000_000, 250_000, 60_000, UNKNOWN_BATCH_SIZE, 4000];
/// Under the default of Java's producer, which a topic in use is bound to take.
const UNKNOWN_BATCH_SIZE: usize = 15_000;

/// Unset fields are unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicConfig {
    max_message_bytes: Option<usize>,
    pub is_compacted: bool,
    max_age_ms: Option<i64>,
    max_future_ms: Option<i64>,
    /// The settings are unknown, and a broker has refused a batch.
    has_refused_batch: bool,
}

impl TopicConfig {
    fn parse(settings: &HashMap<String, String>) -> Self {
        let text = |name: &str| settings.get(name).map_or("", String::as_str);
        let checks_time = text("message.timestamp.type") != "LogAppendTime";
        // Before Kafka 3.6, one setting bounded both directions.
        let time_limit = |name| {
            let limits = [name, "message.timestamp.difference.max.ms"].map(text);
            let mut limits = limits.iter().filter_map(|limit| limit.parse().ok());
            limits.find(|&limit| checks_time && limit < i64::MAX)
        };
        Self {
            max_message_bytes: text("max.message.bytes").parse().ok(),
            is_compacted: text("cleanup.policy").contains("compact"),
            max_age_ms: time_limit("message.timestamp.before.max.ms"),
            max_future_ms: time_limit("message.timestamp.after.max.ms"),
            has_refused_batch: false,
        }
    }

    pub fn batching(&self) -> Batching {
        let fits = |size: &usize| Some(size + size / 50) <= self.max_message_bytes;
        let size = match self.max_message_bytes {
            Some(_) => BATCH_SIZES.into_iter().find(fits),
            None => Some(UNKNOWN_BATCH_SIZE).filter(|_| !self.has_refused_batch),
        };
        size.map_or(Batching::Single, Batching::UpTo)
    }

    /// Fails only for a record that the topic is sure to refuse.
    pub fn check(
        &self,
        topic: &str,
        record: &NewRecord,
        compresses: bool,
        now_ms: i64,
    ) -> Result<(), Error> {
        if self.is_compacted && record.key.is_none() {
            let message = format!("the record has no key, which the compacted topic {topic} needs");
            return Err(Fault::Refused.because(message));
        }
        let bytes = record.payload_bytes() + MIN_BATCH_OVERHEAD;
        if let Some(limit) = self
            .max_message_bytes
            .filter(|&limit| bytes > limit && !compresses)
        {
            return Err(Fault::TooLarge.because(format!(
                "the record needs {bytes} bytes, and max.message.bytes of {topic} is {limit}"
            )));
        }
        let ahead_ms = record
            .timestamp_ms
            .map_or(0, |millis| millis.saturating_sub(now_ms));
        let (limit, direction) = match ahead_ms < 0 {
            true => (self.max_age_ms, "past"),
            false => (self.max_future_ms, "future"),
        };
        match limit.filter(|&limit| ahead_ms.saturating_abs() - CLOCK_SKEW_MS > limit) {
            None => Ok(()),
            Some(limit) => Err(Fault::Refused.because(format!(
                "the record's timestamp is {} ms in the {direction}, and {topic} allows {limit}",
                ahead_ms.saturating_abs()
            ))),
        }
    }
}

#[derive(Default)]
struct Cached {
    config: TopicConfig,
    /// When it was asked for, and whether that was denied. Unset if it must be asked for again.
    described: Option<(Instant, bool)>,
}

/// Callers wait for one request for each topic.
type CacheEntry = Arc<tokio::sync::Mutex<Cached>>;

pub struct TopicConfigs {
    admin: Admin,
    topics: Mutex<LruCache<(TopicName, Option<TopicId>), CacheEntry>>,
}

impl TopicConfigs {
    pub fn new(admin: Admin) -> Self {
        let topics = Mutex::new(LruCache::sparse(MAX_TOPICS));
        Self { admin, topics }
    }

    pub async fn recent(&self, topic: &Topic) -> TopicConfig {
        self.get(topic, MAX_AGE).await
    }

    pub async fn fresh(&self, topic: &Topic) -> TopicConfig {
        self.get(topic, FRESH_AGE).await
    }

    /// The topic's settings have changed, or are hidden from this account.
    pub async fn note_refused_batch(&self, topic: &Topic) {
        let entry = self.entry(topic);
        let mut cached = entry.lock().await;
        cached.config.has_refused_batch = true;
        cached.described.take_if(|(_, was_denied)| !*was_denied);
    }

    async fn get(&self, topic: &Topic, max_age: Duration) -> TopicConfig {
        let entry = self.entry(topic);
        let mut cached = entry.lock().await;
        let is_current = |(described, was_denied): (Instant, bool)| {
            described.elapsed() < if was_denied { DENIED_AGE } else { max_age }
        };
        if !cached.described.is_some_and(is_current) {
            let deadline = Instant::now() + DESCRIBE_TIMEOUT;
            let settings = self.admin.topic_settings(&topic.name, deadline).await;
            let was_denied = settings.as_ref().is_err_and(Error::is_permanent);
            cached.described = Some((Instant::now(), was_denied));
            match settings {
                Ok(settings) => cached.config = TopicConfig::parse(&settings),
                Err(_) if was_denied => cached.config = TopicConfig::default(),
                // What was last seen is the best guess during an outage.
                Err(_) => {}
            }
        }
        cached.config
    }

    fn entry(&self, topic: &Topic) -> CacheEntry {
        let key = (topic.name.clone(), topic.id);
        self.topics
            .lock()
            .get_or_insert(key, CacheEntry::default)
            .clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(settings: &[(&str, &str)]) -> TopicConfig {
        let owned = |(name, value): &(&str, &str)| (name.to_string(), value.to_string());
        TopicConfig::parse(&settings.iter().map(owned).collect())
    }

    #[test]
    fn a_batch_is_never_larger_than_the_topics_limit() {
        let batching = |limit| config(&[("max.message.bytes", limit)]).batching();
        assert_eq!(batching("1048588"), Batching::UpTo(1_000_000));
        assert_eq!(batching("1000000"), Batching::UpTo(250_000));
        assert_eq!(batching("65536"), Batching::UpTo(60_000));
        assert_eq!(batching("2000"), Batching::Single);
        assert_eq!(config(&[]).batching(), Batching::UpTo(15_000));
    }

    #[test]
    fn a_timestamp_is_refused_only_by_a_limit_that_the_broker_applies() {
        const NOW: i64 = 1_000_000;
        let is_allowed = |settings: &[_], timestamp_ms| {
            let record = NewRecord {
                key: None,
                value: None,
                headers: Vec::new(),
                partition: None,
                timestamp_ms: Some(timestamp_ms),
            };
            config(settings).check("topic", &record, false, NOW).is_ok()
        };
        let after = ("message.timestamp.after.max.ms", "10000");
        assert!(is_allowed(&[after], 1) && is_allowed(&[after], NOW + 12_000));
        assert!(!is_allowed(&[after], NOW + 20_000) && !is_allowed(&[after], i64::MAX));
        assert!(is_allowed(
            &[after, ("message.timestamp.type", "LogAppendTime")],
            i64::MAX
        ));
        assert!(!is_allowed(
            &[("message.timestamp.difference.max.ms", "10000")],
            1
        ));
    }
}
