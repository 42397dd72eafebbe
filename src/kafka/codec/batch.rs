//! The headers of record batches. In message formats 0 and 1, each top-level message is a batch.

use super::{Malformed, Wire, known};
use crate::model::FetchPosition;

/// The offset and the length, with which every format begins.
pub const LOG_OVERHEAD: usize = 12;
const MAGIC_OFFSET: usize = 16;
/// A message of format 0 without a key or a value.
const MIN_LENGTH: i32 = 14;
const CRC_END: usize = 21;
const RECORDS_OFFSET: usize = 61;

const CODEC_MASK: i16 = 0x07;
const LOG_APPEND_TIME: i16 = 0x08;
pub const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;

#[derive(Clone, Copy, Debug, Default)]
pub struct BatchHeader {
    /// Of the whole batch.
    pub size: usize,
    pub magic: i8,
    /// In formats 0 and 1 this too is the last offset.
    pub base_offset: i64,
    pub last_offset: i64,
    pub leader_epoch: Option<i32>,
    pub(super) base_timestamp: i64,
    pub(super) producer_id: i64,
    pub(super) count: i32,
    max_timestamp: i64,
    attributes: i16,
    pub(super) crc: i32,
}

impl BatchHeader {
    /// The header of the batch at the start of `bytes`, unless that batch is cut off. A broker cuts
    /// the last one wherever the size limit falls.
    pub fn read(bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        let mut wire = Wire::new(bytes);
        let Some((base_offset, length)) = wire.i64().zip(wire.i32()) else {
            return Ok(None);
        };
        if length < MIN_LENGTH || base_offset < 0 {
            return Err(Malformed(format!(
                "a batch claims the offset {base_offset} and a length of {length} bytes"
            )));
        }
        let Some(batch) = bytes.get(..LOG_OVERHEAD + length as usize) else {
            return Ok(None);
        };
        let mut header = Self {
            size: batch.len(),
            magic: batch[MAGIC_OFFSET].cast_signed(),
            base_offset,
            last_offset: base_offset,
            ..Self::default()
        };
        let mut wire = Wire::new(&batch[LOG_OVERHEAD..]);
        let fields = match header.magic {
            0 | 1 => header.read_legacy(&mut wire),
            2 => header.read_current(&mut wire),
            magic => return Err(Malformed(format!("a batch has the unknown format {magic}"))),
        };
        fields
            .filter(|()| header.last_offset < i64::MAX)
            .ok_or("a batch's header is damaged")?;
        Ok(Some(header))
    }

    fn read_legacy(&mut self, wire: &mut Wire) -> Option<()> {
        self.crc = wire.i32()?;
        let _magic = wire.i8()?;
        self.attributes = i16::from(wire.i8()?) & (CODEC_MASK | LOG_APPEND_TIME);
        self.base_timestamp = if self.magic == 1 { wire.i64()? } else { -1 };
        self.max_timestamp = self.base_timestamp;
        Some(())
    }

    fn read_current(&mut self, wire: &mut Wire) -> Option<()> {
        self.leader_epoch = known(wire.i32()?);
        let _magic = wire.i8()?;
        self.crc = wire.i32()?;
        self.attributes = wire.i16()?;
        self.last_offset = self.base_offset.checked_add(known(wire.i32()?)?.into())?;
        self.base_timestamp = wire.i64()?;
        self.max_timestamp = wire.i64()?;
        self.producer_id = wire.i64()?;
        let _producer_epoch = wire.i16()?;
        let _base_sequence = wire.i32()?;
        self.count = known(wire.i32()?)?;
        Some(())
    }

    /// The position after the batch, whose last records compaction may have removed.
    pub fn next(&self) -> FetchPosition {
        FetchPosition {
            offset: self.last_offset + 1,
            leader_epoch: self.leader_epoch,
        }
    }

    /// Whether it is a compressed message of format 0 or 1, whose header lacks its first offset.
    pub fn is_wrapper(&self) -> bool {
        self.magic < 2 && self.codec() != 0
    }

    pub(super) fn check_crc(&self, batch: &[u8]) -> Result<(), Malformed> {
        let crc = match self.magic {
            2 => crc32c::crc32c(&batch[CRC_END..]),
            _ => crc32fast::hash(&batch[MAGIC_OFFSET..]),
        };
        match crc.cast_signed() == self.crc {
            true => Ok(()),
            false => Err("the batch's CRC does not match its content".into()),
        }
    }

    /// The batch's records, or in formats 0 and 1 the message's key and value.
    pub(super) fn body<'a>(&self, batch: &'a [u8]) -> &'a [u8] {
        &batch[match self.magic {
            0 => MAGIC_OFFSET + 2,
            1 => MAGIC_OFFSET + 10,
            _ => RECORDS_OFFSET,
        }..]
    }

    pub(super) fn codec(&self) -> i16 {
        self.attributes & CODEC_MASK
    }

    pub(super) fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    pub(super) fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    /// A record's timestamp, given the one that its producer set.
    pub(super) fn timestamp(&self, create_time: i64) -> Option<i64> {
        let is_log_append_time = self.attributes & LOG_APPEND_TIME != 0;
        let timestamp = if is_log_append_time {
            self.max_timestamp
        } else {
            create_time
        };
        (timestamp != -1).then_some(timestamp)
    }
}
