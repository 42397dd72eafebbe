//! Reads partitions of the offsets log. It blocks, so keep it off the runtime's workers.

use std::collections::BTreeMap;

use super::unreadable;
use crate::{
    kafka::{Fault, Pace, Reader, ReaderEvent, Settings, SharedNotify},
    model::{FetchPosition, Isolation, OFFSETS_TOPIC, Problem, Record, TopicPartition},
};

const BYTES_PER_READ: usize = 256 * 1024;

pub struct LogBatch {
    pub partition: i32,
    pub records: Vec<Record>,
    /// Everything before this offset has been read.
    pub next: i64,
}

pub struct LogReader {
    reader: Reader,
    notify: SharedNotify,
}

pub fn partition(index: i32) -> TopicPartition {
    TopicPartition::new(OFFSETS_TOPIC, index)
}

impl LogReader {
    pub fn open(
        settings: &Settings,
        isolation: Isolation,
        starts: &BTreeMap<i32, FetchPosition>,
    ) -> Result<Self, Problem> {
        let notify = SharedNotify::default();
        let mut reader = Reader::new(
            settings,
            None,
            "topicwire-offsets-log",
            isolation,
            Pace::Brisk,
            notify.clone(),
        )?;
        let starts = starts
            .iter()
            .map(|(&index, &at)| (partition(index), Some(at)));
        reader.set_positions(&starts.collect())?;
        Ok(Self { reader, notify })
    }

    /// Waits for records. A batch without records says that its partition is at its end.
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<LogBatch>, Problem> {
        loop {
            let events = self.reader.poll(BYTES_PER_READ).into_iter();
            let batches: Vec<_> = events.filter_map(batch).collect::<Result<_, _>>()?;
            if !batches.is_empty() {
                return Ok(batches);
            } else if self.reader.needs_replacement() {
                return Err(unreadable(
                    Fault::Retriable.because("the settings for Kafka have changed"),
                ));
            } else if self.reader.is_drained() {
                self.notify.notified().await;
            }
        }
    }
}

fn batch(event: ReaderEvent) -> Option<Result<LogBatch, Problem>> {
    let (partition, next, records) = match event {
        ReaderEvent::Records(partition, records) => {
            (partition.index, records.last()?.next().offset, records)
        }
        ReaderEvent::Reached(partition, end) => (partition.index, end, Vec::new()),
        // librdkafka tries again by itself.
        ReaderEvent::Failed(_, error) if !error.is_permanent() => return None,
        ReaderEvent::Failed(_, error) | ReaderEvent::Unreadable(_, error) => {
            return Some(Err(unreadable(error)));
        }
        ReaderEvent::OutOfRange(partition, _) => {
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
