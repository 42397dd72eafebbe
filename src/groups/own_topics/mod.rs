//! The topics that hold a group's failed records: which retry topics it has, and how a missing retry
//! topic or dead-letter topic is created.
//!
//! Invariant: a topic that is created here keeps a copy for as long as its source would have kept
//! the record.

mod retention;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use retention::{MAX_MESSAGE_BYTES, TopicSettings, describe};
pub use retention::{Retention, RetryTopicCheck, check_retry_topic};
use tokio::time::Instant;

use super::{CommitMetadata, retry_until};
use crate::{
    kafka::{Admin, Creation, Operation},
    model::{NewTopic, Problem, StoredOffset, StoredOffsets, TopicId, TopicName, reserved_topic},
    topics::Catalog,
};

/// For the headers of a copy, with a reason of the greatest length.
const COPY_GROWTH_BYTES: i64 = 4096;

/// A broker's default `socket.request.max.bytes`, which no record of any topic exceeds.
const LARGEST_MESSAGE_BYTES: i64 = 100 << 20;

/// Each with the id that it had when it was found.
pub type RetryTopics = BTreeMap<TopicName, Option<TopicId>>;

/// A commit for an earlier topic of the same name marks nothing.
pub fn marks_retry_topic(stored: &StoredOffset, topic_id: Option<TopicId>) -> bool {
    let metadata = CommitMetadata::read(&stored.metadata);
    metadata.notes.retry_backlog.is_some() && !TopicId::differ(metadata.topic_id, topic_id)
}

/// Those that the group's commits mark, and the one with its reserved name.
pub async fn retry_topics(
    admin: &Admin,
    catalog: &Catalog,
    (group, commits): (&str, &StoredOffsets),
    deadline: Instant,
) -> Result<RetryTopics, Problem> {
    let with_id = |name: &str| {
        catalog
            .get(name)
            .map(|topic| (topic.name.clone(), topic.id))
    };
    let marked = commits.iter().filter_map(|(partition, stored)| {
        with_id(&partition.topic).filter(|&(_, id)| marks_retry_topic(stored, id))
    });
    let mut found = RetryTopics::from_iter(marked);
    // A member that subscribes to a topic which Kafka does not let it read ends with an error.
    if let Some((name, id)) = with_id(&reserved_topic::retry_topic(group))
        && !found.contains_key(&name)
        && may_read(admin, &name, deadline).await?
    {
        found.insert(name, id);
    }
    Ok(found)
}

/// Whether the server's Kafka account may.
pub async fn may_read(
    admin: &Admin,
    topic: &TopicName,
    deadline: Instant,
) -> Result<bool, Problem> {
    let names = [topic.clone()].into();
    let rights = retry_until(deadline, |deadline| admin.topic_rights(&names, deadline)).await?;
    Ok((rights.iter()).any(|(_, operations)| operations.contains(&Operation::Read)))
}

/// What a new topic for failed records must allow for.
pub struct Needs<'a> {
    pub name: &'a TopicName,
    pub sources: &'a [TopicName],
    /// A pattern may later take a topic with larger records than any of `sources`.
    pub has_pattern: bool,
    /// Unset: the broker's default.
    pub partition_count: Option<i32>,
    /// The longest time for which a record waits there until it is due.
    pub longest_wait: Duration,
}

/// No setting is below the broker's default, since topics that a pattern takes later have those.
pub async fn plan(admin: &Admin, needs: Needs<'_>, deadline: Instant) -> Result<NewTopic, Problem> {
    let mut new = NewTopic {
        name: needs.name.clone(),
        partition_count: needs.partition_count,
        ..NewTopic::default()
    };
    let (defaults, sources) = tokio::join!(
        admin.create_topic(&new, true, deadline),
        retry_until(deadline, |deadline| describe(
            admin,
            needs.sources,
            deadline
        ))
    );
    let defaults = match defaults {
        Ok(Creation::Created(settings)) => settings,
        _ => HashMap::new(),
    };
    let defaults = TopicSettings::read(&defaults).unwrap_or(TopicSettings::KAFKA_DEFAULT);
    let known = sources?
        .into_values()
        .map(|source| source.unwrap_or(TopicSettings::UNKNOWN));
    let (mut retention, mut message_bytes) = (Retention::for_wait(needs.longest_wait), 0);
    for settings in known.chain([defaults]) {
        retention = retention.max(settings.retention);
        message_bytes = message_bytes.max(settings.max_message_bytes);
    }
    let mut message_bytes = (message_bytes + COPY_GROWTH_BYTES).min(i32::MAX.into());
    if needs.has_pattern && message_bytes < LARGEST_MESSAGE_BYTES {
        // Hosted clusters cap this setting.
        new.settings = [(
            MAX_MESSAGE_BYTES.to_owned(),
            LARGEST_MESSAGE_BYTES.to_string(),
        )]
        .into();
        if admin.create_topic(&new, true, deadline).await.is_ok() {
            message_bytes = LARGEST_MESSAGE_BYTES;
        }
    }
    let settings = [
        ("cleanup.policy", "delete".to_owned()),
        (MAX_MESSAGE_BYTES, message_bytes.to_string()),
        ("retention.bytes", "-1".to_owned()),
        ("retention.ms", retention.to_string()),
    ];
    new.settings = settings.map(|(key, value)| (key.to_owned(), value)).into();
    Ok(new)
}
