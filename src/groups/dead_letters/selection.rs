//! Reads the dead letters that a caller has chosen.

use super::{DeadLetters, ISOLATION, Ranges};
use crate::{
    kafka::{FetchMode, Scan},
    model::{
        OffsetSpec, Problem, TopicName, TopicPartition,
        dead_letter::{self, DeadLetter},
    },
};

#[derive(Clone)]
pub struct Selection {
    pub topic: TopicName,
    pub group: Option<String>,
    pub reason_contains: String,
    pub origin_topic: Option<TopicName>,
    pub origin_partition: Option<i32>,
    pub origin_offset: Option<i64>,
    pub start: OffsetSpec,
    pub end: OffsetSpec,
}

pub struct Selected {
    selection: Selection,
    scan: Scan,
    /// Records so far that are no dead letters.
    pub foreign_records: u64,
}

impl Selection {
    fn matches(&self, DeadLetter { failed, group, .. }: &DeadLetter) -> bool {
        let origin = &failed.partition.name;
        self.group.as_ref().is_none_or(|wanted| wanted == group)
            && failed.reason.contains(&self.reason_contains)
            && (self.origin_topic.as_ref()).is_none_or(|wanted| *wanted == origin.topic)
            && (self.origin_partition).is_none_or(|wanted| wanted == origin.index)
            && (self.origin_offset).is_none_or(|wanted| wanted == failed.offset)
    }
}

impl DeadLetters {
    pub async fn list(&self, selection: Selection) -> Result<Selected, Problem> {
        let topic = self.topic(&selection.topic).await?;
        let ranges = self.ranges(&topic, selection.start, selection.end).await?;
        Ok(self.read(selection, &ranges))
    }

    pub(super) fn read(&self, selection: Selection, ranges: &Ranges) -> Selected {
        Selected {
            selection,
            scan: self.readers.scan(FetchMode::LongPoll, ISOLATION, ranges),
            foreign_records: 0,
        }
    }
}

impl Selected {
    /// Each with its partition of the dead-letter topic. Unset at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<(TopicPartition, DeadLetter)>>, Problem> {
        let Some(records) = self.scan.next().await? else {
            return Ok(None);
        };
        let mut selected = Vec::new();
        for (partition, record) in records {
            match dead_letter::read(&record) {
                Some(letter) if self.selection.matches(&letter) => {
                    selected.push((partition, letter))
                }
                Some(_) => {}
                None => self.foreign_records += 1,
            }
        }
        Ok(Some(selected))
    }
}
