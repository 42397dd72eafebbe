//! The headers of a record in a retry topic. They are a stored format: see `docs/retries.md`.

use std::sync::Arc;

use itertools::Itertools;

use super::{
    FailedRecord, Header, NewRecord, Record, TopicIdPartition,
    failed_record::{BadHeader, StoredCopy},
};

pub const PREFIX: &str = "topicwire.retry.";

/// Where a record was first read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub partition: TopicIdPartition,
    pub offset: i64,
    /// How often it had failed when it was last written to a retry topic.
    pub attempts: u32,
}

impl Origin {
    /// No encoding of it in a batch is longer than this.
    pub fn size(&self) -> usize {
        const FRAMING: usize = 64;
        FRAMING + self.partition.name.topic.len()
    }
}

/// A record of a retry topic, taken apart.
pub struct RetryRecord {
    /// It has the position in the retry topic, and all else as it was first written.
    pub record: Record,
    pub origin: Origin,
    pub due_ms: i64,
    /// Of its last nack.
    pub reason: Arc<str>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum NotARetry {
    /// With the cause.
    Foreign(String),
    /// A later release wrote it, in this format.
    LaterFormat(u32),
}

impl From<BadHeader> for NotARetry {
    fn from(BadHeader(name): BadHeader) -> Self {
        Self::Foreign(format!("it has no valid header {name}"))
    }
}

/// What a replayed dead letter says of its replay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplayMark {
    /// The dead-letter topic's id, or without one its name.
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// Later replays have higher ones. One that is interrupted keeps its id.
    pub replay_id: i64,
    /// It completes its replay.
    pub is_last: bool,
}

pub fn write(failed: &FailedRecord, group: Option<&str>, topic: &str) -> NewRecord {
    failed.copy(PREFIX, group, topic)
}

pub fn write_replayed(
    failed: &FailedRecord,
    group: &str,
    retry_topic: &str,
    mark: &ReplayMark,
) -> NewRecord {
    let ReplayMark {
        topic,
        partition,
        offset,
        replay_id,
        is_last,
    } = mark;
    let value = format!(
        "{topic}:{partition}:{offset}:{replay_id}:{}",
        u8::from(*is_last)
    );
    let mut copy = write(failed, Some(group), retry_topic);
    copy.headers.push(Header {
        key: format!("{PREFIX}replay").into(),
        value: Some(value.into()),
    });
    copy
}

/// Unset for a record that no replay wrote.
pub fn replay_mark(stored: &Record) -> Option<ReplayMark> {
    let text: String = StoredCopy::of(stored, PREFIX).ok()?.get("replay").ok()?;
    let (topic, partition, offset, replay_id, is_last) = text.split(':').next_tuple()?;
    Some(ReplayMark {
        topic: topic.to_owned(),
        partition: partition.parse().ok()?,
        offset: offset.parse().ok()?,
        replay_id: replay_id.parse().ok()?,
        is_last: is_last == "1",
    })
}

/// Unset for a record that is not from a retry topic.
pub fn due_ms(record: &Record) -> Option<i64> {
    StoredCopy::of(record, PREFIX).ok()?.get("due_ms").ok()
}

pub fn read(stored: &Record, group: &str) -> Result<RetryRecord, NotARetry> {
    let copy = StoredCopy::of(stored, PREFIX)?;
    if copy.get::<String>("group")? != group {
        return Err(NotARetry::Foreign("it is for another group".into()));
    } else if let later @ 2.. = copy.get("format")? {
        return Err(NotARetry::LaterFormat(later));
    }
    let FailedRecord {
        partition,
        offset,
        attempts,
        record,
        reason,
        ..
    } = copy.original()?;
    Ok(RetryRecord {
        origin: Origin {
            partition,
            offset,
            attempts,
        },
        due_ms: copy.get("due_ms")?,
        reason,
        record,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{FetchPosition, TopicPartition};

    const HEADERS: [(&str, &str); 8] = [
        ("format", "1"),
        ("topic", "orders"),
        ("partition", "2"),
        ("offset", "70"),
        ("timestamp_ms", "1234"),
        ("group", "billing"),
        ("attempts", "3"),
        ("due_ms", "5678"),
    ];

    /// The record had a header `format` of its own before ours were added.
    fn stored(changed: (&str, &str)) -> Record {
        let change = |header: (&str, &str)| {
            let (name, value) = if header.0 == changed.0 {
                changed
            } else {
                header
            };
            (format!("{PREFIX}{name}"), value.to_owned())
        };
        let own = (format!("{PREFIX}format"), "own".to_owned());
        let headers = Vec::from_iter([own].into_iter().chain(HEADERS.map(change)));
        let headers = headers
            .iter()
            .map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
        let headers = Vec::from_iter(headers);
        Record::new(FetchPosition::at(9), Some(1), Some(b"k"), None, &headers)
    }

    #[test]
    fn format_1_is_read_as_documented() {
        let retry = read(&stored(("", "")), "billing").unwrap();
        let origin = Origin {
            partition: TopicPartition::new("orders", 2).with_id(None),
            offset: 70,
            attempts: 3,
        };
        assert_eq!((retry.origin, retry.due_ms), (origin, 5678));
        let own = [(&b"topicwire.retry.format"[..], Some(&b"own"[..]))];
        let first = Record::new(FetchPosition::at(9), Some(1234), Some(b"k"), None, &own);
        assert_eq!(retry.record, first);
    }

    #[test]
    fn only_a_later_format_of_the_same_group_is_not_foreign() {
        let fault = |changed, group| read(&stored(changed), group).err().unwrap();
        assert_eq!(fault(("format", "2"), "billing"), NotARetry::LaterFormat(2));
        assert!(matches!(
            fault(("format", "2"), "other"),
            NotARetry::Foreign(_)
        ));
        for (name, _) in HEADERS
            .into_iter()
            .filter(|header| header.0 != "timestamp_ms")
        {
            assert!(matches!(
                fault((name, "? "), "billing"),
                NotARetry::Foreign(_)
            ));
        }
    }
}
