//! Fetch responses. They are read here since their records may be of any length, which
//! [`super::bounded`] cannot allow.

use std::ops::RangeInclusive;

use bytes::{Bytes, BytesMut};
use kafka_protocol::{
    messages::{ApiKey, FetchRequest},
    protocol::Encodable,
};

use super::{Api, Decoded, Malformed, Wire, known};
use crate::model::{FetchPosition, TopicId, TopicName};

const DIVERGING_EPOCH_TAG: i64 = 0;

pub struct FetchResponse {
    pub is_throttled: bool,
    pub error_code: i16,
    pub session_id: i32,
    pub topics: Vec<(TopicKey, Vec<FetchedPartition>)>,
}

/// Version 13 and later name a topic by its id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicKey {
    Name(TopicName),
    Id(Option<TopicId>),
}

#[derive(Default)]
pub struct FetchedPartition {
    pub index: i32,
    pub error_code: i16,
    pub high_watermark: i64,
    pub last_stable_offset: i64,
    /// Set if the leader's log does not have the position's epoch up to its offset: the leader's
    /// newest epoch that is not later, and where that ends.
    pub diverging_epoch: Option<FetchPosition>,
    pub aborted: Vec<AbortedTransaction>,
    pub preferred_replica: Option<i32>,
    pub records: Bytes,
}

#[derive(Clone, Copy, Debug)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: i64,
}

impl Api for FetchRequest {
    const KEY: i16 = ApiKey::Fetch as i16;
    const NAME: &'static str = "Fetch";
    const VERSIONS: RangeInclusive<i16> = 4..=16;
    type Response = FetchResponse;

    fn is_flexible(version: i16) -> bool {
        version >= 12
    }

    fn write(&self, buffer: &mut BytesMut, version: i16) -> anyhow::Result<()> {
        self.encode(buffer, version)
    }

    fn read(body: Bytes, version: i16) -> Result<Decoded<FetchResponse>, Malformed> {
        response(&body, version).ok_or("it is cut off or damaged".into())
    }
}

fn response(body: &Bytes, version: i16) -> Option<Decoded<FetchResponse>> {
    let mut wire = Wire::flexible(body, FetchRequest::is_flexible(version));
    let throttle_ms = wire.i32()?;
    let response = FetchResponse {
        is_throttled: throttle_ms > 0,
        error_code: if version >= 7 { wire.i16()? } else { 0 },
        session_id: if version >= 7 { wire.i32()? } else { 0 },
        topics: wire.structs(|wire| {
            let key = match version {
                ..13 => TopicKey::Name(wire.string()?.into()),
                _ => TopicKey::Id(TopicId::new(wire.uuid()?)),
            };
            Some((key, wire.list(|wire| partition(wire, body, version))?))
        })?,
    };
    wire.finish().map(|()| Decoded {
        response,
        throttle_ms,
    })
}

fn partition(wire: &mut Wire, body: &Bytes, version: i16) -> Option<FetchedPartition> {
    let index = wire.i32()?;
    let error_code = wire.i16()?;
    let high_watermark = wire.i64()?;
    let last_stable_offset = known(wire.i64()?).unwrap_or(high_watermark);
    if version >= 5 {
        let _log_start_offset = wire.i64()?;
    }
    let aborted = wire.structs(|wire| {
        Some(AbortedTransaction {
            producer_id: wire.i64()?,
            first_offset: wire.i64()?,
        })
    })?;
    let preferred_replica = if version >= 11 {
        known(wire.i32()?)
    } else {
        None
    };
    let records = body.slice_ref(wire.bytes()?);
    let mut diverging_epoch = None;
    wire.tagged_fields(|tag, mut field| {
        if tag == DIVERGING_EPOCH_TAG {
            let leader_epoch = known(field.i32()?);
            diverging_epoch = known(field.i64()?).map(|offset| FetchPosition {
                offset,
                leader_epoch,
            });
        }
        Some(())
    })?;
    Some(FetchedPartition {
        index,
        error_code,
        high_watermark,
        last_stable_offset,
        diverging_epoch,
        aborted,
        preferred_replica,
        records,
    })
}
