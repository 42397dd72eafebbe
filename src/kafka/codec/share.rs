//! ShareFetch and ShareAcknowledge in version 2, which renews locks and keeps to a record limit.
//! `kafka-protocol` has only version 1.

use std::{collections::BTreeMap, ops::RangeInclusive};

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;

use super::{Api, Decoded, Malformed, Wire};
use crate::model::{PartitionId, TopicId, varint};

const RECORD_LIMIT_MODE: i8 = 1;
const NO_TAGS: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckType {
    /// The offset holds no record.
    Gap = 0,
    Accept = 1,
    Release = 2,
    Renew = 4,
}

/// By partition and offset.
pub type ShareAcks = BTreeMap<(PartitionId, i64), AckType>;

pub struct SessionEpoch<'a> {
    pub group: &'a str,
    pub member: &'a str,
    pub epoch: i32,
}

pub struct ShareFetch<'a> {
    pub session: SessionEpoch<'a>,
    pub max_wait_ms: i32,
    pub max_bytes: i32,
    pub max_records: i32,
    /// These two are sorted.
    pub added: Vec<PartitionId>,
    pub forgotten: Vec<PartitionId>,
}

pub struct ShareAcknowledge<'a> {
    pub session: SessionEpoch<'a>,
    pub acks: &'a ShareAcks,
}

pub struct ShareResponse {
    pub error_code: i16,
    pub lock_ms: i32,
    pub throttle_ms: i32,
    pub partitions: Vec<SharePartition>,
}

pub struct SharePartition {
    pub key: PartitionId,
    pub error_code: i16,
    /// Whole batches, which may have records that were not acquired.
    pub records: Bytes,
    /// Offsets, with how often they have been acquired, this time included.
    pub acquired: Vec<(RangeInclusive<i64>, i16)>,
}

fn put_count(buffer: &mut Vec<u8>, count: usize) {
    varint::put_unsigned(buffer, count as u64 + 1);
}

/// An array of structs, one for each run of `items` that has the same `key`.
fn put_runs<T, K: PartialEq>(
    buffer: &mut Vec<u8>,
    items: &[T],
    key: impl Fn(&T) -> K,
    put: impl Fn(&mut Vec<u8>, &[T]),
) {
    let runs = || items.chunk_by(|a, b| key(a) == key(b));
    put_count(buffer, runs().count());
    for run in runs() {
        put(buffer, run);
        buffer.put_u8(NO_TAGS);
    }
}

impl SessionEpoch<'_> {
    fn encoded(&self) -> Vec<u8> {
        let mut buffer = Vec::new();
        for text in [self.group, self.member] {
            put_count(&mut buffer, text.len());
            buffer.put_slice(text.as_bytes());
        }
        buffer.put_i32(self.epoch);
        buffer
    }
}

impl Api for ShareFetch<'_> {
    const KEY: i16 = ApiKey::ShareFetch as i16;
    const NAME: &'static str = "ShareFetch";
    const VERSIONS: RangeInclusive<i16> = 2..=2;
    type Response = ShareResponse;

    fn is_flexible(_: i16) -> bool {
        true
    }

    fn write(&self, output: &mut BytesMut, _: i16) -> anyhow::Result<()> {
        let buffer = &mut self.session.encoded();
        let (min_bytes, batch_size, renews) = (1, self.max_records, false);
        for number in [
            self.max_wait_ms,
            min_bytes,
            self.max_bytes,
            self.max_records,
            batch_size,
        ] {
            buffer.put_i32(number);
        }
        buffer.put_i8(RECORD_LIMIT_MODE);
        buffer.put_u8(renews.into());
        put_runs(
            buffer,
            &self.added,
            |key| key.0,
            |buffer, of_topic| {
                buffer.put_u128(of_topic[0].0.bits());
                put_runs(
                    buffer,
                    of_topic,
                    |key| key.1,
                    |buffer, partition| {
                        buffer.put_i32(partition[0].1);
                        put_count(buffer, 0);
                    },
                );
            },
        );
        put_runs(
            buffer,
            &self.forgotten,
            |key| key.0,
            |buffer, of_topic| {
                buffer.put_u128(of_topic[0].0.bits());
                put_count(buffer, of_topic.len());
                of_topic.iter().for_each(|key| buffer.put_i32(key.1));
            },
        );
        buffer.put_u8(NO_TAGS);
        output.put_slice(buffer);
        Ok(())
    }

    fn read(body: Bytes, _: i16) -> Result<Decoded<ShareResponse>, Malformed> {
        response(&body, true).ok_or("it is cut off or damaged".into())
    }
}

impl Api for ShareAcknowledge<'_> {
    const KEY: i16 = ApiKey::ShareAcknowledge as i16;
    const NAME: &'static str = "ShareAcknowledge";
    const VERSIONS: RangeInclusive<i16> = 2..=2;
    type Response = ShareResponse;

    fn is_flexible(_: i16) -> bool {
        true
    }

    fn write(&self, output: &mut BytesMut, _: i16) -> anyhow::Result<()> {
        let buffer = &mut self.session.encoded();
        buffer.put_u8(
            self.acks
                .values()
                .any(|&kind| kind == AckType::Renew)
                .into(),
        );
        // Consecutive offsets have the same distance from their place in the list.
        let acks = (self.acks.iter().zip(0..))
            .map(|((&(key, offset), &kind), at)| (key, offset, kind, offset - at));
        put_runs(
            buffer,
            &Vec::from_iter(acks),
            |ack| ack.0.0,
            |buffer, of_topic| {
                buffer.put_u128(of_topic[0].0.0.bits());
                put_runs(
                    buffer,
                    of_topic,
                    |ack| ack.0.1,
                    |buffer, of_partition| {
                        buffer.put_i32(of_partition[0].0.1);
                        put_runs(
                            buffer,
                            of_partition,
                            |ack| (ack.2, ack.3),
                            |buffer, run| {
                                buffer.put_i64(run[0].1);
                                buffer.put_i64(run[run.len() - 1].1);
                                put_count(buffer, 1);
                                buffer.put_i8(run[0].2 as i8);
                            },
                        );
                    },
                );
            },
        );
        buffer.put_u8(NO_TAGS);
        output.put_slice(buffer);
        Ok(())
    }

    fn read(body: Bytes, _: i16) -> Result<Decoded<ShareResponse>, Malformed> {
        response(&body, false).ok_or("it is cut off or damaged".into())
    }
}

fn response(body: &Bytes, is_fetch: bool) -> Option<Decoded<ShareResponse>> {
    let error = |wire: &mut Wire| wire.i16().filter(|_| wire.string().is_some());
    let mut wire = Wire::flexible(body, true);
    let throttle_ms = wire.i32()?;
    let (error_code, lock_ms) = (error(&mut wire)?, wire.i32()?);
    let topics = wire.structs(|wire| {
        let topic_id = TopicId::new(wire.uuid()?)?;
        wire.structs(|wire| {
            let mut partition = SharePartition {
                key: (topic_id, wire.i32()?),
                error_code: error(wire)?,
                records: Bytes::new(),
                acquired: Vec::new(),
            };
            if is_fetch {
                let _of_acks = error(wire)?;
            }
            let _leader = (wire.i32()?, wire.i32()?, wire.tags()?);
            if is_fetch {
                partition.records = body.slice_ref(wire.bytes()?);
                partition.acquired =
                    wire.structs(|wire| Some((wire.i64()?..=wire.i64()?, wire.i16()?)))?;
            }
            Some(partition)
        })
    })?;
    let partitions = topics.into_iter().flatten().collect();
    Some(Decoded {
        response: ShareResponse {
            error_code,
            lock_ms,
            throttle_ms,
            partitions,
        },
        throttle_ms,
    })
}
