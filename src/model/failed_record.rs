//! Copies of a failed record, with headers that say where it is from. They are stored formats: see
//! `docs/retries.md`.

use std::{str::FromStr, sync::Arc};

use super::{Header, HeaderRef, NewRecord, Record, TopicIdPartition, TopicPartition, topic_name};

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug)]
pub struct FailedRecord {
    /// Where it was first read, even if it has been in the retry topic since.
    pub partition: TopicIdPartition,
    pub offset: i64,
    pub record: Record,
    pub attempts: u32,
    pub reason: Arc<str>,
    /// Set if it is bound for the retry topic.
    pub due_ms: Option<i64>,
}

/// A header of a copy that is missing or makes no sense, by its whole name.
#[derive(Debug)]
pub struct BadHeader(pub String);

impl FailedRecord {
    /// The copy has no timestamp. With the record's own, retention could delete it at once.
    pub(super) fn copy(&self, prefix: &str, group: Option<&str>, destination: &str) -> NewRecord {
        let Self {
            partition, record, ..
        } = self;
        let origin = [
            ("format", Some(FORMAT.to_string())),
            ("topic", Some(partition.name.topic.to_string())),
            ("topic_id", partition.topic_id.map(|id| id.to_string())),
            ("partition", Some(partition.name.index.to_string())),
            ("offset", Some(self.offset.to_string())),
            (
                "timestamp_ms",
                record.timestamp_ms.map(|millis| millis.to_string()),
            ),
            ("group", group.map(str::to_owned)),
            ("attempts", Some(self.attempts.to_string())),
            ("reason", Some(self.reason.to_string())),
            ("due_ms", self.due_ms.map(|millis| millis.to_string())),
            ("destination", Some(destination.to_owned())),
        ];
        let header = |(name, value): (&str, Option<String>)| {
            let key = format!("{prefix}{name}").into();
            let value = Some(value?.into());
            Some(Header { key, value })
        };
        let mut copy = record.to_new();
        copy.headers.extend(origin.into_iter().filter_map(header));
        copy
    }
}

/// A copy, with its headers split at the last `format`. The record may have had others of that name.
pub(super) struct StoredCopy<'a> {
    stored: &'a Record,
    prefix: &'static str,
    own: Vec<HeaderRef<'a>>,
    added: Vec<HeaderRef<'a>>,
}

impl<'a> StoredCopy<'a> {
    pub fn of(stored: &'a Record, prefix: &'static str) -> Result<Self, BadHeader> {
        let mut own = Vec::from_iter(stored.headers());
        let first = own
            .iter()
            .rposition(|header| is_named(header, prefix, "format"));
        let added = own.split_off(first.ok_or_else(|| BadHeader(format!("{prefix}format")))?);
        Ok(Self {
            stored,
            prefix,
            own,
            added,
        })
    }

    pub fn get<T: FromStr>(&self, name: &str) -> Result<T, BadHeader> {
        let header = self
            .added
            .iter()
            .find(|header| is_named(header, self.prefix, name));
        let value = header.and_then(|header| str::from_utf8(header.1?).ok()?.parse().ok());
        value.ok_or_else(|| BadHeader(format!("{}{name}", self.prefix)))
    }

    /// The record has the copy's position, and all else as it was first written.
    pub fn original(&self) -> Result<FailedRecord, BadHeader> {
        let topic = topic_name("", &self.get::<String>("topic")?);
        let topic = topic.map_err(|_| BadHeader(format!("{}topic", self.prefix)))?;
        let partition = TopicPartition::new(topic, self.get("partition")?);
        let timestamp_ms = self.get("timestamp_ms").ok();
        Ok(FailedRecord {
            partition: partition.with_id(self.get("topic_id").ok()),
            offset: self.get("offset")?,
            attempts: self.get("attempts")?,
            reason: self.get::<String>("reason").unwrap_or_default().into(),
            due_ms: None,
            record: self.stored.with_first_headers(self.own.len(), timestamp_ms),
        })
    }
}

fn is_named(header: &HeaderRef, prefix: &str, name: &str) -> bool {
    header.0.strip_prefix(prefix.as_bytes()) == Some(name.as_bytes())
}
