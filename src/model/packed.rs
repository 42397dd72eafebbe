//! Reads `Batch.packed`, whose layout is in `docs/writing-a-client.md`.

use std::ops::Range;

use bytes::Buf;

use super::HeaderRef;

/// The checksum, the count and the first id.
pub const BATCH_HEAD_BYTES: usize = 16;
/// In place of a length or a timestamp.
pub const NULL: i32 = -1;

pub struct PackedBatch<'a> {
    pub ids: Range<u64>,
    pub records: Vec<PackedRecord<'a>>,
}

pub struct PackedRecord<'a> {
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    #[cfg_attr(not(test), expect(dead_code, reason = "the CLI does not print it"))]
    pub retries: u32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// An encoded `ConsumedRecord` with the origin and the decodings. Most records have none.
    pub details: &'a [u8],
    headers: &'a [u8],
}

impl<'a> PackedBatch<'a> {
    /// Unset if it is damaged.
    pub fn read(packed: &'a [u8]) -> Option<Self> {
        let mut index = packed;
        if index.try_get_u32_le().ok()? != crc32fast::hash(index) {
            return None;
        }
        let count = index.try_get_u32_le().ok()?;
        let first_id = index.try_get_u64_le().ok()?;
        let mut start = BATCH_HEAD_BYTES + size_of::<u32>() * count as usize;
        let next = |_| {
            let end = index.try_get_u32_le().ok()? as usize;
            PackedRecord::read(packed.get(std::mem::replace(&mut start, end)..end)?)
        };
        Some(Self {
            ids: first_id..first_id.checked_add(count.into())?,
            records: (0..count).map(next).collect::<Option<_>>()?,
        })
    }
}

impl<'a> PackedRecord<'a> {
    fn read(mut rest: &'a [u8]) -> Option<Self> {
        let offset = rest.try_get_i64_le().ok()?;
        let timestamp = rest.try_get_i64_le().ok()?;
        let retries = rest.try_get_u32_le().ok()?;
        let [key, value, details] = take_fields(&mut rest)?;
        Some(Self {
            offset,
            timestamp_ms: (timestamp != i64::from(NULL)).then_some(timestamp),
            retries,
            key,
            value,
            details: details?,
            headers: rest,
        })
    }

    pub fn headers(&self) -> impl Iterator<Item = HeaderRef<'a>> + use<'a> {
        let mut rest = self.headers;
        std::iter::from_fn(move || {
            let [name, value] = take_fields(&mut rest)?;
            Some((name?, value))
        })
    }
}

/// Their lengths come first, and then their bytes.
fn take_fields<'a, const N: usize>(rest: &mut &'a [u8]) -> Option<[Option<&'a [u8]>; N]> {
    let mut lengths = rest.split_off(..N * size_of::<i32>())?;
    let mut fields = [None; N];
    for field in &mut fields {
        let length = lengths.get_i32_le();
        if length != NULL {
            *field = Some(rest.split_off(..usize::try_from(length).ok()?)?);
        }
    }
    Some(fields)
}
