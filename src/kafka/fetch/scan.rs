//! Reads fixed ranges of offsets once, for work that ends.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use tokio::time::Instant;

use super::{FetchMode, Reader, ReaderEvent, Readers};
use crate::{
    kafka::{Error, Fault, SharedNotify},
    model::{FetchPosition, Isolation, Record, TopicPartition},
};

const CLIENT_ID: &str = "topicwire-operator";
const BYTES_PER_READ: usize = 256 * 1024;
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Scan {
    reader: Reader,
    /// Of the partitions that are not finished.
    ends: BTreeMap<TopicPartition, i64>,
}

impl Readers {
    /// [`FetchMode::Backlog`] shares connections and memory, and so is for a caller that never waits.
    pub fn scan(
        &self,
        mode: FetchMode,
        isolation: Isolation,
        ranges: &BTreeMap<TopicPartition, Range<i64>>,
    ) -> Scan {
        let mut reader = self.open(CLIENT_ID, isolation, mode, SharedNotify::default());
        let ranges = ranges.iter().filter(|(_, range)| !range.is_empty());
        let start = |range: &Range<i64>| Some((FetchPosition::at(range.start), None));
        reader.set_positions(
            ranges
                .clone()
                .map(|(name, range)| (name.clone(), start(range)))
                .collect(),
        );
        Scan {
            reader,
            ends: ranges
                .map(|(name, range)| (name.clone(), range.end))
                .collect(),
        }
    }

    /// The first record from `offset` on, aborted or not. One that cannot be decoded is
    /// [`Fault::Corrupt`].
    pub async fn first_record(
        &self,
        partition: &TopicPartition,
        offset: i64,
        deadline: Instant,
    ) -> Result<Option<Record>, Error> {
        let isolation = Isolation::ReadUncommitted;
        let mut reader = self.open(
            CLIENT_ID,
            isolation,
            FetchMode::Peek,
            SharedNotify::default(),
        );
        reader.set_positions([(partition.clone(), Some((FetchPosition::at(offset), None)))].into());
        let silence = |_| Fault::Retriable.because(format!("no leader answers for {partition}"));
        let deadline = reader.deadline(deadline);
        let events = deadline.limit(reader.next(1)).await.map_err(silence)?;
        match events.into_iter().next() {
            Some(ReaderEvent::Records(_, records)) => Ok(records.into_iter().next()),
            Some(ReaderEvent::Unreadable(_, error)) => Err(Fault::Corrupt.because(error.message)),
            Some(ReaderEvent::Failed(_, error)) => Err(error),
            _ => Ok(None),
        }
    }
}

impl Scan {
    /// Some more records, in order for each partition. Unset at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<(TopicPartition, Record)>>, Error> {
        let mut deadline = self.reader.deadline(Instant::now() + SILENCE_TIMEOUT);
        let mut found = Vec::new();
        while let Some(waiting) = self.ends.keys().next().filter(|_| found.is_empty()) {
            self.reader.resume();
            let events = deadline.limit(self.reader.next(BYTES_PER_READ)).await;
            if events.is_err() && self.reader.awaits_room() {
                deadline = self.reader.deadline(Instant::now() + SILENCE_TIMEOUT);
                continue;
            }
            let events = events.map_err(|_| {
                Fault::Retriable.because(format!("Kafka sends nothing of {waiting}"))
            })?;
            for event in events {
                self.take(event, &mut found)?;
            }
        }
        Ok(Some(found).filter(|found| !found.is_empty()))
    }

    fn take(
        &mut self,
        event: ReaderEvent,
        found: &mut Vec<(TopicPartition, Record)>,
    ) -> Result<(), Error> {
        let partition = event.partition().clone();
        let Some(&end) = self.ends.get(&partition) else {
            return Ok(());
        };
        let next = match event {
            ReaderEvent::Records(_, records) => {
                let next = records.last().map_or(0, |last| last.next().offset);
                let wanted = records
                    .into_iter()
                    .filter(|record| record.position.offset < end);
                found.extend(wanted.map(|record| (partition.clone(), record)));
                next
            }
            ReaderEvent::Reached(_, position) => position.offset,
            // The reader tries again by itself.
            ReaderEvent::Failed(_, error) if !error.is_permanent() => return Ok(()),
            ReaderEvent::Failed(_, error) | ReaderEvent::Unreadable(_, error) => {
                return Err(error
                    .fault
                    .because(format!("{partition} cannot be read: {error}")));
            }
            ReaderEvent::OutOfRange(_) | ReaderEvent::Diverged(..) => {
                return Err(
                    Fault::Retriable.because(format!("{partition} lost records while it was read"))
                );
            }
        };
        if next >= end {
            self.ends.remove(&partition);
            self.reader.set_positions([(partition, None)].into());
        }
        Ok(())
    }
}
