//! The records of a dead-letter topic. They are a stored format: see `docs/retries.md`.

use super::{
    FailedRecord, NewRecord, Record,
    failed_record::{FORMAT, StoredCopy},
};

pub(super) const PREFIX: &str = "topicwire.dlq.";

pub struct DeadLetter {
    pub failed: FailedRecord,
    /// Empty for a session without one.
    pub group: String,
    /// When it was dead-lettered.
    pub time_ms: Option<i64>,
}

pub fn write(failed: &FailedRecord, group: Option<&str>, topic: &str) -> NewRecord {
    failed.copy(PREFIX, group, topic)
}

/// Unset for any other record, and for a later format.
pub fn read(stored: &Record) -> Option<DeadLetter> {
    let copy = StoredCopy::of(stored, PREFIX).ok();
    let copy = copy.filter(|copy| copy.get("format").ok() == Some(FORMAT))?;
    Some(DeadLetter {
        failed: copy.original().ok()?,
        group: copy.get("group").unwrap_or_default(),
        time_ms: stored.timestamp_ms,
    })
}
