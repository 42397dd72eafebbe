//! Whether a retry topic keeps a record for as long as the record would have lasted in place.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    time::Duration,
};

use itertools::Itertools;
use tokio::time::Instant;

use crate::{
    kafka::{Admin, Error, Fault},
    model::{Topic, TopicName, config_command},
};

pub const MAX_MESSAGE_BYTES: &str = "max.message.bytes";
const KEYS: [&str; 4] = [
    "cleanup.policy",
    MAX_MESSAGE_BYTES,
    "retention.bytes",
    "retention.ms",
];

/// How long a topic keeps a record. It prints as a value of `retention.ms`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Retention(Duration);

impl Retention {
    const FOR_EVER: Self = Self(Duration::MAX);

    /// A record must outlast its wait, with as much time again for its delivery.
    pub fn for_wait(wait: Duration) -> Self {
        Self(wait.saturating_mul(2))
    }
}

impl fmt::Display for Retention {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        i64::try_from(self.0.as_millis()).unwrap_or(-1).fmt(out)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TopicSettings {
    pub retention: Retention,
    pub max_message_bytes: i64,
    has_size_limit: bool,
    is_compacted: bool,
}

impl TopicSettings {
    pub const KAFKA_DEFAULT: Self = Self {
        retention: Retention(Duration::from_hours(7 * 24)),
        max_message_bytes: 1_048_588,
        has_size_limit: false,
        is_compacted: false,
    };
    /// A topic whose settings cannot be read may keep its records for ever.
    pub const UNKNOWN: Self = Self {
        retention: Retention::FOR_EVER,
        ..Self::KAFKA_DEFAULT
    };

    /// Unset if Kafka has not told the retention.
    pub fn read(settings: &HashMap<String, String>) -> Option<Self> {
        let number = |key| settings.get(key)?.parse::<i64>().ok();
        let policy = settings
            .get("cleanup.policy")
            .map_or("delete", String::as_str);
        let millis = u64::try_from(number("retention.ms")?).ok();
        let by_time = millis
            .filter(|_| policy.contains("delete"))
            .map(Duration::from_millis);
        Some(Self {
            retention: by_time.map_or(Retention::FOR_EVER, Retention),
            max_message_bytes: number(MAX_MESSAGE_BYTES)
                .unwrap_or(Self::KAFKA_DEFAULT.max_message_bytes),
            has_size_limit: number("retention.bytes").is_some_and(|bytes| bytes >= 0),
            is_compacted: policy.contains("compact"),
        })
    }
}

/// A topic's entry is unset if Kafka does not show its settings. A deleted topic has none.
pub async fn describe(
    admin: &Admin,
    topics: &[TopicName],
    deadline: Instant,
) -> Result<HashMap<TopicName, Option<TopicSettings>>, Error> {
    let mut all = HashMap::new();
    if topics.is_empty() {
        return Ok(all);
    }
    for (name, settings) in admin.settings_of_topics(topics, &KEYS, deadline).await? {
        match settings {
            Ok(settings) => all.insert(name, TopicSettings::read(&settings)),
            Err(error) if error.is_permanent() => all.insert(name, None),
            Err(error) if error.fault == Fault::UnknownTopic => continue,
            Err(error) => return Err(error),
        };
    }
    Ok(all)
}

/// Which records may wait in a retry topic. By default, none may.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RetryTopicCheck {
    /// Retention could delete a record with a longer delay before it is due.
    pub max_delay: Duration,
    /// The topics whose records it keeps for as long as they would last there. A retry that fails again
    /// is from the retry topic that it was read from.
    pub safe_sources: HashSet<TopicName>,
    /// Why the topic cannot serve the session's schedule at all. It continues "the retry topic X".
    pub misfit: Option<String>,
    /// Why the records of some or all sources wait in place, in the same form.
    pub risk: Option<String>,
}

/// `steps` is the number of the session's different delays.
pub async fn check_retry_topic(
    admin: &Admin,
    topic: &Topic,
    sources: &[TopicName],
    (steps, longest_wait): (usize, Duration),
    deadline: Instant,
) -> Result<RetryTopicCheck, Error> {
    let names = sources
        .iter()
        .chain([&topic.name])
        .unique()
        .cloned()
        .collect_vec();
    let mut all = describe(admin, &names, deadline).await?;
    let own = (all.remove(&topic.name))
        .ok_or_else(|| Fault::Retriable.because("the broker does not know the retry topic yet"))?;
    let own = own.ok_or_else(|| Fault::Denied.because("Kafka does not show its settings"))?;
    Ok(judge(topic, own, &all, (steps, longest_wait)))
}

fn judge(
    topic: &Topic,
    own: TopicSettings,
    sources: &HashMap<TopicName, Option<TopicSettings>>,
    (steps, longest_wait): (usize, Duration),
) -> RetryTopicCheck {
    let retention_of =
        |source: &Option<TopicSettings>| source.unwrap_or(TopicSettings::UNKNOWN).retention;
    let longest = (sources.iter().sorted_by_key(|(name, _)| *name))
        .max_by_key(|(_, source)| retention_of(source));
    let least = Retention::for_wait(longest_wait);
    let needed = longest.map_or(least, |(_, source)| retention_of(source).max(least));
    let settings = format!("cleanup.policy=delete,retention.bytes=-1,retention.ms={needed}");
    let mend = format!("to mend it: {}", config_command(&topic.name, &settings));
    let has = own.retention;
    let misfit = if own.is_compacted {
        Some(format!(
            "is compacted, which would delete retries that share a key; {mend}"
        ))
    } else if has < least {
        Some(format!(
            "has retention.ms={has}, and needs {least}: twice the longest backoff; {mend}"
        ))
    } else {
        ((topic.partition_count as usize) < steps).then(|| {
            format!(
                "needs {steps} partitions, one for each different backoff, and has {}; to mend it: \
                 kafka-topics.sh --bootstrap-server BROKER --alter --topic {} --partitions {steps}",
                topic.partition_count, topic.name
            )
        })
    };
    let risk = match longest.filter(|(_, source)| retention_of(source) > has) {
        _ if own.has_size_limit => Some("has retention.bytes set".to_owned()),
        Some((name, Some(source))) => Some(format!(
            "has retention.ms={has}, where {name} has {}",
            source.retention
        )),
        Some((name, None)) => Some(format!(
            "may keep records for less time than {name}, on which the server's Kafka account lacks DescribeConfigs"
        )),
        None => None,
    };
    let is_safe = |source: &Option<TopicSettings>| {
        misfit.is_none() && !own.has_size_limit && retention_of(source) <= has
    };
    RetryTopicCheck {
        max_delay: has.0 / 2,
        safe_sources: (sources.iter().filter(|(_, source)| is_safe(source)))
            .map(|(name, _)| name.clone())
            .chain(is_safe(&Some(own)).then(|| topic.name.clone()))
            .collect(),
        risk: risk
            .map(|risk| format!("{risk}, so it could delete retries during an outage; {mend}")),
        misfit,
    }
}
