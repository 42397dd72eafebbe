//! The headers of a record in a retry topic. They are a stored format: see `docs/retries.md`.

use std::str::FromStr;

use super::{HeaderRef, Record, TopicIdPartition, TopicPartition, topic_name};

pub const PREFIX: &str = "topicwire.retry.";
pub const FORMAT: &str = "1";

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
}

#[derive(Debug, PartialEq, Eq)]
pub enum NotARetry {
    /// With the cause.
    Foreign(String),
    /// A later release wrote it, in this format.
    LaterFormat(u32),
}

/// The headers from the last `format` on. A record may have had others when it was first read.
struct Added<'a>(Vec<HeaderRef<'a>>);

impl<'a> Added<'a> {
    /// Also returns the record's own headers.
    fn split(record: &'a Record) -> Option<(Vec<HeaderRef<'a>>, Self)> {
        let mut own = Vec::from_iter(record.headers());
        let first = own.iter().rposition(|header| is_named(header, "format"))?;
        let added = own.split_off(first);
        Some((own, Self(added)))
    }

    fn get<T: FromStr>(&self, name: &str) -> Result<T, NotARetry> {
        let header = self.0.iter().find(|header| is_named(header, name));
        let value = header.and_then(|header| str::from_utf8(header.1?).ok()?.parse().ok());
        value.ok_or_else(|| invalid(name))
    }
}

fn is_named(header: &HeaderRef, name: &str) -> bool {
    header.0.strip_prefix(PREFIX.as_bytes()) == Some(name.as_bytes())
}

fn invalid(name: &str) -> NotARetry {
    NotARetry::Foreign(format!("it has no valid header {PREFIX}{name}"))
}

/// Unset for a record that is not from a retry topic.
pub fn due_ms(record: &Record) -> Option<i64> {
    Added::split(record)?.1.get("due_ms").ok()
}

pub fn read(stored: &Record, group: &str) -> Result<RetryRecord, NotARetry> {
    let (own, added) = Added::split(stored).ok_or_else(|| invalid("format"))?;
    if added.get::<String>("group")? != group {
        return Err(NotARetry::Foreign("it is for another group".into()));
    } else if let later @ 2.. = added.get("format")? {
        return Err(NotARetry::LaterFormat(later));
    }
    let topic = topic_name("", &added.get::<String>("topic")?).map_err(|_| invalid("topic"))?;
    let partition = TopicPartition::new(topic, added.get("partition")?);
    let timestamp_ms = added.get("timestamp_ms").ok();
    let (key, value, _) = stored.parts();
    Ok(RetryRecord {
        origin: Origin {
            partition: partition.with_id(added.get("topic_id").ok()),
            offset: added.get("offset")?,
            attempts: added.get("attempts")?,
        },
        due_ms: added.get("due_ms")?,
        record: Record::new(stored.position, timestamp_ms, key, value, &own),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::FetchPosition;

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
