//! Receipts: what a session has sent and settled, in bytes that its client keeps for the next session.
//!
//! A receipt is a series of entries, each a tag and its varints, so receipts can be joined end to end.
//! They pass between instances during an upgrade, so a tag never changes its meaning.

use std::ops::Range;

use bytes::Bytes;

use crate::model::{
    Assignor, FetchPosition, ProgressMap, Tenure, TopicId, TopicIdPartition, TopicPartition, varint,
};

const MEMBER: u64 = 1;
const COUNTERS: u64 = 2;
const PARTITION: u64 = 3;
const POSITION: u64 = 4;
const SETTLED: u64 = 5;
const SENT: u64 = 6;

/// Far above any real offset, id or round, and low enough that no sum of two overflows.
const MAX_NUMBER: u64 = 1 << 61;

#[derive(Debug, PartialEq, Eq)]
pub enum Entry {
    Member(String, Assignor),
    Counters {
        last_id: u64,
        last_round: u64,
    },
    /// The entries that follow are about this partition.
    Partition(TopicIdPartition, Tenure),
    /// Every record before it is settled.
    Position(FetchPosition),
    Settled(Span),
    /// With the first record's delivery id, which the others follow. It is 0 if no answer can count.
    Sent(Span, u64),
}

/// Offsets with one leader epoch.
#[derive(Debug, PartialEq, Eq)]
pub struct Span {
    pub offsets: Range<i64>,
    pub leader_epoch: Option<i32>,
}

#[derive(Default)]
pub struct ReceiptWriter {
    bytes: Vec<u8>,
    /// The next record may extend it.
    last: Option<Entry>,
}

impl Span {
    pub fn of(record: FetchPosition) -> Self {
        Self {
            offsets: record.offset..record.offset + 1,
            leader_epoch: record.leader_epoch,
        }
    }

    pub fn len(&self) -> u64 {
        self.offsets.end.abs_diff(self.offsets.start)
    }

    fn absorb(&mut self, next: &Self) -> bool {
        let follows =
            self.offsets.end == next.offsets.start && self.leader_epoch == next.leader_epoch;
        if follows {
            self.offsets.end = next.offsets.end;
        }
        follows
    }
}

impl ReceiptWriter {
    #[inline]
    pub fn push(&mut self, entry: Entry) {
        let is_absorbed = match (&mut self.last, &entry) {
            (Some(Entry::Settled(last)), Entry::Settled(next)) => last.absorb(next),
            (Some(Entry::Sent(last, first_id @ 1..)), Entry::Sent(next, id)) => {
                *first_id + last.len() == *id && last.absorb(next)
            }
            _ => false,
        };
        if !is_absorbed && let Some(last) = self.last.replace(entry) {
            self.write(last);
        }
    }

    /// Leaves out what has no leader epoch, since nobody would believe it.
    pub fn push_settled(&mut self, map: &ProgressMap) {
        for run in map.settled.iter() {
            for (known, &epoch) in map.leader_epochs.overlapping(run) {
                self.push(Entry::Settled(Span {
                    offsets: run.start.max(known.start)..run.end.min(known.end),
                    leader_epoch: Some(epoch),
                }));
            }
        }
    }

    pub fn finish(mut self) -> Bytes {
        if let Some(last) = self.last.take() {
            self.write(last);
        }
        self.bytes.into()
    }

    fn write(&mut self, entry: Entry) {
        let epoch = |epoch: Option<i32>| epoch.map_or(0, |epoch| epoch as u64 + 1);
        let span = |it: Span| [it.offsets.start as u64, it.len(), epoch(it.leader_epoch)];
        match entry {
            Entry::Member(instance_id, assignor) => {
                self.numbers([MEMBER]);
                self.text(&instance_id);
                self.text(&assignor.to_string());
            }
            Entry::Counters {
                last_id,
                last_round,
            } => self.numbers([COUNTERS, last_id, last_round]),
            Entry::Partition(id, tenure) => {
                let bits = id.topic_id.map_or(0, TopicId::bits);
                self.numbers([PARTITION, (bits >> 64) as u64, bits as u64, tenure.0]);
                self.text(&id.name.topic);
                self.numbers([id.name.index as u64]);
            }
            Entry::Position(at) => {
                self.numbers([POSITION, at.offset as u64, epoch(at.leader_epoch)])
            }
            Entry::Settled(settled) => self.numbers([SETTLED].into_iter().chain(span(settled))),
            Entry::Sent(sent, id) => self.numbers([SENT].into_iter().chain(span(sent)).chain([id])),
        }
    }

    fn numbers(&mut self, numbers: impl IntoIterator<Item = u64>) {
        (numbers.into_iter()).for_each(|number| varint::put_unsigned(&mut self.bytes, number));
    }

    fn text(&mut self, text: &str) {
        self.numbers([text.len() as u64]);
        self.bytes.extend(text.as_bytes());
    }
}

/// A client sent these bytes, so they may be anything.
pub struct ReceiptReader<'a>(pub &'a [u8]);

impl<'a> ReceiptReader<'a> {
    /// Unset if the bytes are no entry.
    pub fn entry(&mut self) -> Option<Entry> {
        Some(match self.bits()? {
            MEMBER => Entry::Member(self.text()?.to_owned(), self.text()?.parse().ok()?),
            COUNTERS => Entry::Counters {
                last_id: self.number()?,
                last_round: self.number()?,
            },
            PARTITION => {
                let topic_id =
                    TopicId::new(u128::from(self.bits()?) << 64 | u128::from(self.bits()?));
                let tenure = Tenure(self.bits()?);
                let name = TopicPartition::new(self.text()?, self.number()?.try_into().ok()?);
                Entry::Partition(name.with_id(topic_id), tenure)
            }
            POSITION => Entry::Position(FetchPosition {
                offset: self.number()? as i64,
                leader_epoch: self.epoch()?,
            }),
            SETTLED => Entry::Settled(self.span()?),
            SENT => Entry::Sent(self.span()?, self.number()?),
            _ => return None,
        })
    }

    fn bits(&mut self) -> Option<u64> {
        let (bits, length) = varint::unsigned(self.0, varint::MAX_BYTES)?;
        self.0 = &self.0[length..];
        Some(bits)
    }

    fn number(&mut self) -> Option<u64> {
        self.bits().filter(|&number| number < MAX_NUMBER)
    }

    fn epoch(&mut self) -> Option<Option<i32>> {
        (self.number()?.checked_sub(1).map(i32::try_from))
            .transpose()
            .ok()
    }

    fn span(&mut self) -> Option<Span> {
        let (start, count) = (self.number()? as i64, self.number()? as i64);
        Some(Span {
            offsets: (count > 0).then_some(start..start + count)?,
            leader_epoch: self.epoch()?,
        })
    }

    fn text(&mut self) -> Option<&'a str> {
        let length = self.number()?.try_into().ok()?;
        str::from_utf8(self.0.split_off(..length)?).ok()
    }
}
