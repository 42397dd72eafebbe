//! Reads partitions of the offsets log.

use super::unreadable;
use crate::{
    kafka::{Fault, FetchMode, Reader, ReaderEvent, Readers, SharedNotify},
    model::{FetchPosition, Isolation, OFFSETS_TOPIC, Problem, Record, TopicPartition},
};

const BYTES_PER_READ: usize = 256 * 1024;

pub struct LogBatch {
    pub partition: i32,
    pub records: Vec<Record>,
    /// Everything before this offset has been read.
    pub next: i64,
}

pub struct LogReader(Reader);

pub fn partition(index: i32) -> TopicPartition {
    TopicPartition::new(OFFSETS_TOPIC, index)
}

impl LogReader {
    pub fn open(
        readers: &Readers,
        isolation: Isolation,
        starts: impl IntoIterator<Item = (i32, FetchPosition)>,
    ) -> Self {
        let mut reader = readers.open(
            "topicwire-offsets-log",
            isolation,
            FetchMode::LongPoll,
            SharedNotify::default(),
        );
        let starts = starts
            .into_iter()
            .map(|(index, position)| (partition(index), Some((position, None))));
        reader.set_positions(starts.collect());
        Self(reader)
    }

    /// Waits for records. A batch without records says that its partition is at its end.
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<LogBatch>, Problem> {
        self.0
            .next(BYTES_PER_READ)
            .await
            .into_iter()
            .filter_map(batch)
            .collect()
    }
}

fn batch(event: ReaderEvent) -> Option<Result<LogBatch, Problem>> {
    let (partition, next, records) = match event {
        ReaderEvent::Records(partition, records) => {
            (partition.index, records.last()?.next().offset, records)
        }
        ReaderEvent::Reached(partition, end) => (partition.index, end.offset, Vec::new()),
        // The reader tries again by itself.
        ReaderEvent::Failed(_, error) if !error.is_permanent() => return None,
        ReaderEvent::Failed(_, error) | ReaderEvent::Unreadable(_, error) => {
            return Some(Err(unreadable(error)));
        }
        ReaderEvent::OutOfRange(partition) | ReaderEvent::Diverged(partition, _) => {
            let cut =
                Fault::Retriable.because(format!("partition {} was truncated", partition.index));
            return Some(Err(unreadable(cut)));
        }
    };
    Some(Ok(LogBatch {
        partition,
        records,
        next,
    }))
}
