//! One partition as Kafka has it, and what has truly become of its records in any session.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Pauses, ProgressMap, Record, TopicPartition};

pub const PARTITIONS: i32 = 3;

pub fn partitions() -> impl Iterator<Item = TopicPartition> {
    (0..PARTITIONS).map(|index| TopicPartition::new("topic", index))
}

#[derive(Default)]
pub struct Log {
    /// Offsets have gaps. Records stay here after they have expired.
    pub records: Vec<Record>,
    pub first: i64,
    pub end: i64,
    /// The group's offset.
    pub stored: i64,
    pub progress: ProgressMap,
    pub pauses: Pauses,
    /// Acked in time, dead-lettered, or passed by a Seek or with a notice.
    pub done: BTreeSet<i64>,
    /// Nacks that counted, and disconnects that count against that record.
    pub failures: BTreeMap<i64, u32>,
    pub dead_letters: BTreeSet<i64>,
}

impl Log {
    pub fn between(&self, from: i64, to: i64) -> impl Iterator<Item = &Record> {
        let start = self
            .records
            .partition_point(|record| record.position.offset < from);
        (self.records[start..].iter()).take_while(move |record| record.position.offset < to)
    }

    pub fn offsets(&self, from: i64, to: i64) -> impl Iterator<Item = i64> {
        self.between(from, to).map(|record| record.position.offset)
    }
}
