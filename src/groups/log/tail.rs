//! Reads partitions of the offsets log. It blocks, so keep it off the runtime's workers.

use std::collections::BTreeMap;

use super::unreadable;
use crate::{
    kafka::{Bell, Fault, Pace, Reader, ReaderEvent, Settings},
    model::{Cursor, Isolation, OFFSETS_TOPIC, Partition, Problem, Record},
};

const BYTES_PER_READ: usize = 256 * 1024;

pub struct Stretch {
    pub partition: i32,
    pub records: Vec<Record>,
    /// Everything before this offset has been read.
    pub next: i64,
}

pub struct Tail {
    reader: Reader,
    bell: Bell,
}

pub fn partition(index: i32) -> Partition {
    Partition::new(OFFSETS_TOPIC, index)
}

impl Tail {
    pub fn open(
        settings: &Settings,
        isolation: Isolation,
        starts: &BTreeMap<i32, Cursor>,
    ) -> Result<Self, Problem> {
        let bell = Bell::default();
        let mut reader = Reader::new(
            settings,
            None,
            "topicwire-offsets-log",
            isolation,
            Pace::Brisk,
            bell.clone(),
        )?;
        let starts = starts
            .iter()
            .map(|(&index, &at)| (partition(index), Some(at)));
        reader.steer(&starts.collect())?;
        Ok(Self { reader, bell })
    }

    /// Waits for news. A stretch without records says that its partition is at its end.
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Stretch>, Problem> {
        loop {
            let events = self.reader.poll(BYTES_PER_READ).into_iter();
            let stretches: Vec<_> = events.filter_map(stretch).collect::<Result<_, _>>()?;
            if !stretches.is_empty() {
                return Ok(stretches);
            } else if self.reader.is_spent() {
                return Err(unreadable(
                    Fault::Passing.because("the settings for Kafka have changed"),
                ));
            } else if self.reader.is_drained() {
                self.bell.notified().await;
            }
        }
    }
}

fn stretch(event: ReaderEvent) -> Option<Result<Stretch, Problem>> {
    let (partition, next, records) = match event {
        ReaderEvent::Records(it, records) => (it.index, records.last()?.next().offset, records),
        ReaderEvent::Reached(it, end) => (it.index, end, Vec::new()),
        // librdkafka tries again by itself.
        ReaderEvent::Failed(_, error) if !error.is_permanent() => return None,
        ReaderEvent::Failed(_, error) | ReaderEvent::Unreadable(_, error) => {
            return Some(Err(unreadable(error)));
        }
        ReaderEvent::OutOfRange(it) => {
            let cut = Fault::Passing.because(format!("partition {} was cut back", it.index));
            return Some(Err(unreadable(cut)));
        }
    };
    Some(Ok(Stretch {
        partition,
        records,
        next,
    }))
}
