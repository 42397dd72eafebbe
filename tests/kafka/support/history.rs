//! All that a session has said, checked against the contract's order of events.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value as Json, json};
use tonic::Status;

use super::{
    Event, base64,
    receipts::Receipts,
    v1::{
        self,
        consumed_record::{Key, Value},
        header,
    },
};

/// A topic, a partition and an offset.
pub type RecordId = (String, i32, i64);

/// How the id of a Seek begins. Offsets may go back after its Reply.
pub(super) const SEEK: &str = "seek";

/// Even for a record from a retry topic.
fn first_offset(record: &v1::ConsumedRecord) -> i64 {
    (record.origin.as_ref()).map_or(record.offset(), v1::PartitionOffset::offset)
}

#[derive(Clone, Default)]
pub struct History {
    /// All but batches.
    pub events: Vec<Event>,
    pub records: Vec<(RecordId, v1::ConsumedRecord)>,
    /// The least offset that may come next, or `None` once the partition is being revoked.
    pub(super) owned: BTreeMap<(String, i32), Option<i64>>,
    /// The size of each batch that was marked `isolated`.
    pub isolated: Vec<usize>,
    /// Of the last batch.
    pub leader_epoch: Option<i32>,
    pub round: u64,
    pub end: Option<Result<(), Status>>,
    pub(super) breach: Option<String>,
    /// Offsets need not ascend.
    is_unordered: bool,
    /// Ids go on from an earlier session's, and partitions of that session may be lost.
    is_successor: bool,
    receipts: Receipts,
}

impl History {
    pub(super) fn new(is_unordered: bool, is_successor: bool) -> Self {
        Self {
            is_unordered,
            is_successor,
            ..Self::default()
        }
    }

    /// What lets the next session take this one's place.
    pub fn takeover(&self, acked_ids: &[u64], held_ids: &[u64]) -> v1::Takeover {
        v1::Takeover {
            acked_ids: acked_ids.into(),
            ..self.receipts.takeover(held_ids.into())
        }
    }

    pub fn record_ids(&self) -> Vec<RecordId> {
        self.records
            .iter()
            .map(|(place, _)| place.clone())
            .collect()
    }

    pub fn offsets(&self) -> Vec<i64> {
        self.records
            .iter()
            .map(|((_, _, offset), _)| *offset)
            .collect()
    }

    /// Each record's offset, where it was first read, and its failed attempts.
    pub fn attempts(&self) -> Vec<(i64, u32)> {
        let records = self.records.iter();
        records
            .map(|(_, record)| (first_offset(record), record.retries))
            .collect()
    }

    /// The records in the witness's form.
    pub fn as_native(&self) -> Vec<Json> {
        let header = |header: &v1::Header| match &header.value {
            None => json!([header.key, null]),
            Some(header::Value::ValueBytes(bytes)) => json!([header.key, base64(bytes)]),
            Some(header::Value::ValueText(text)) => json!([header.key, base64(text)]),
        };
        let record = |((_, partition, offset), record): &(RecordId, v1::ConsumedRecord)| {
            let key = record.key.as_ref().map(|key| match key {
                Key::KeyBytes(bytes) => base64(bytes),
                Key::KeyText(text) => base64(text),
            });
            let value = record.value.as_ref().map(|value| match value {
                Value::ValueBytes(bytes) => base64(bytes),
                Value::ValueText(text) => base64(text),
            });
            let headers: Json = record.headers.iter().map(header).collect();
            json!({"partition": partition, "offset": offset, "timestamp": record.timestamp_ms, "key": key, "value": value, "headers": headers})
        };
        self.records.iter().map(record).collect()
    }

    pub fn owned(&self) -> BTreeSet<(String, i32)> {
        self.owned.keys().cloned().collect()
    }

    pub fn opened(&self) -> &v1::Opened {
        match &self.events[0] {
            Event::Opened(opened) => opened,
            other => panic!("{other:?} came before Opened"),
        }
    }

    pub fn pick<T>(&self, pick: impl Fn(&Event) -> Option<T>) -> Vec<T> {
        self.events.iter().filter_map(pick).collect()
    }

    pub fn has(&self, is_it: impl Fn(&Event) -> bool) -> bool {
        self.events.iter().any(is_it)
    }

    pub fn notices(&self, reason: &str) -> Vec<v1::Notice> {
        self.pick(|event| match event {
            Event::Notice(notice) if notice.problem.as_ref()?.reason == reason => {
                Some(notice.clone())
            }
            _ => None,
        })
    }

    pub fn assigned(&self) -> Vec<v1::PartitionOffset> {
        let lists = self.pick(|event| match event {
            Event::Assigned(assigned) => Some(assigned.partitions.clone()),
            _ => None,
        });
        lists.concat()
    }

    /// The last offset that Progress gave for each partition.
    pub fn progress(&self) -> BTreeMap<i32, v1::PartitionOffset> {
        let lists = self.pick(|event| match event {
            Event::Progress(progress) => Some(progress.positions.clone()),
            _ => None,
        });
        (lists.concat().into_iter().map(|at| (at.partition(), at))).collect()
    }

    /// For each Revoked, whether it says `lost`.
    pub fn revocations(&self) -> Vec<bool> {
        self.pick(|event| match event {
            Event::Revoked(revoked) => Some(revoked.lost),
            _ => None,
        })
    }

    pub(super) fn record_event(&mut self, event: Event) {
        if let Err(breach) = self.follow(&event) {
            self.breach
                .get_or_insert(format!("{breach}: {event:.300?}"));
        }
        self.receipts.on_event(&event);
        match event {
            Event::Batch(batch) => {
                self.leader_epoch = batch.leader_epoch;
                self.round = batch.round;
                self.isolated
                    .extend(batch.isolated.then_some(batch.records.len()));
                let place = |offset| (batch.topic.clone(), batch.partition.unwrap(), offset);
                (self.records).extend(
                    batch
                        .records
                        .iter()
                        .map(|record| (place(record.offset()), record.clone())),
                );
            }
            other => self.events.push(other),
        }
    }

    fn follow(&mut self, event: &Event) -> Result<(), &'static str> {
        let require = |holds: bool, breach| if holds { Ok(()) } else { Err(breach) };
        let key = |topic: &String, partition: Option<i32>| (topic.clone(), partition.unwrap());
        require(
            self.events.is_empty() == matches!(event, Event::Opened(_)),
            "Opened is not first",
        )?;
        match event {
            Event::Assigned(assigned) => assigned.partitions.iter().try_for_each(|partition| {
                // A Confirm may choose any start.
                let start = if assigned.confirm_id > 0 {
                    0
                } else {
                    partition.offset()
                };
                let before = self
                    .owned
                    .insert(key(&partition.topic, partition.partition), Some(start));
                require(before.is_none(), "assigned twice")
            }),
            Event::Batch(batch) => {
                let next = self.owned.get_mut(&key(&batch.topic, batch.partition));
                let next = next
                    .and_then(Option::as_mut)
                    .ok_or("not owned, or being revoked")?;
                let first_id = match self.records.last() {
                    Some((_, last)) => last.id + 1,
                    None if self.is_successor => batch.records[0].id,
                    None => 1,
                };
                (first_id..)
                    .zip(&batch.records)
                    .try_for_each(|(id, record)| {
                        let ascends =
                            record.offset() >= *next || record.retries > 0 || self.is_unordered;
                        *next = (*next).max(record.offset() + 1);
                        require(record.id == id && ascends, "ids or offsets out of order")
                    })
            }
            Event::Progress(progress) => progress.positions.iter().try_for_each(|at| {
                let next = self.owned.get_mut(&key(&at.topic, at.partition));
                let next = next
                    .and_then(Option::as_mut)
                    .ok_or("not owned, or being revoked")?;
                *next = at.offset();
                Ok(())
            }),
            Event::Committed(committed) => committed.offsets.iter().try_for_each(|offset| {
                require(
                    self.owned
                        .contains_key(&key(&offset.topic, offset.partition)),
                    "not owned",
                )
            }),
            Event::Revoking(revoking) => revoking.partitions.iter().try_for_each(|partition| {
                let before = self
                    .owned
                    .insert(key(&partition.topic, partition.partition), None);
                require(before.flatten().is_some(), "not owned, or revoking twice")
            }),
            Event::Revoked(revoked) => revoked.partitions.iter().try_for_each(|partition| {
                let inherited = (self.is_successor && revoked.lost).then_some(None);
                let before = self
                    .owned
                    .remove(&key(&partition.topic, partition.partition));
                let before = before.or(inherited).ok_or("not owned")?;
                require(revoked.lost || before.is_none(), "revoked without Revoking")
            }),
            Event::Reply(reply)
                if reply.command_id.starts_with(SEEK) && reply.problem.is_none() =>
            {
                self.owned.values_mut().flatten().for_each(|next| *next = 0);
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
