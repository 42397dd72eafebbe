//! What the headers of a retry or a dead letter say of where it is from, whichever of the two it is.

use super::{
    FailedRecord, NewRecord, Record, TopicName, dead_letter, failed_record::StoredCopy,
    retry_record, topic_name,
};

const PREFIXES: [&str; 2] = [retry_record::PREFIX, dead_letter::PREFIX];

#[derive(Debug, PartialEq, Eq)]
pub struct Provenance {
    pub is_retry: bool,
    /// Unset for a dead letter of a session without a group.
    pub group: Option<String>,
    /// The topic that the record was first read from.
    pub origin: String,
}

impl Provenance {
    /// Unset unless the record is a retry or a dead letter that was written to `topic`. One that
    /// somebody has copied to another topic is a new record there.
    pub fn of(record: &Record, topic: &str) -> Option<Self> {
        PREFIXES.into_iter().find_map(|prefix| {
            let copy = StoredCopy::of(record, prefix).ok()?;
            (copy.get::<String>("destination").ok()? == topic).then_some(Self {
                is_retry: prefix == retry_record::PREFIX,
                group: copy.get("group").ok(),
                origin: copy.get("topic").ok()?,
            })
        })
    }

    /// Whether the record is a dead letter that was read from the topic that it was written to. Two
    /// groups whose patterns take each other's dead-letter topics would copy it to and fro for ever.
    pub fn is_dead_letter_in_place(failed: &FailedRecord) -> bool {
        Self::of(&failed.record, &failed.partition.name.topic).is_some_and(|copy| !copy.is_retry)
    }

    /// The topic whose schemas the record has, if it is a retry or a dead letter.
    pub fn origin_of(record: &Record) -> Option<TopicName> {
        let origin = |prefix| {
            let topic = StoredCopy::of(record, prefix).ok()?.get::<String>("topic");
            topic_name("", &topic.ok()?).ok()
        };
        Self::is_possible(record).then(|| PREFIXES.into_iter().find_map(origin))?
    }

    /// A quick test that is true of every record that has a provenance.
    #[inline]
    pub fn is_possible(record: &Record) -> bool {
        (record.headers()).any(|(key, _)| key.starts_with(b"topicwire."))
    }
}

/// The topics that a replay or a retry would deliver this record as coming from.
pub fn claimed_origins(record: &NewRecord) -> impl Iterator<Item = &str> {
    let is_origin = |key: &[u8]| {
        (key.strip_suffix(b"topic"))
            .is_some_and(|prefix| PREFIXES.iter().any(|ours| ours.as_bytes() == prefix))
    };
    (record.headers.iter())
        .filter(move |header| is_origin(&header.key))
        .filter_map(|header| str::from_utf8(header.value.as_ref()?).ok())
}
