//! Decodes one partition's records from a fetch response, as few at a time as its caller wants.
//!
//! Invariants:
//! - It gives what Java's consumer gives: no control records, no aborted ones, none before the
//!   position.
//! - The position never passes a record that could not be decoded.

use std::{cmp::Reverse, collections::HashSet};

use bytes::Bytes;

use super::{
    AbortedTransaction, BatchHeader, Malformed, Wire, batch::LOG_OVERHEAD, compression::Pieces,
    primitives::MAX_VARINT_BYTES,
};
use crate::model::{
    FetchPosition, Record,
    limits::{RECORD_BYTES, SMALL_RECORD_BYTES},
    varint,
};

/// One call skips no more than this, so that it does not hold its thread for long.
const MAX_SKIPPED_BYTES: usize = 4 << 20;
/// A batch only claims its count.
const MAX_RESERVED: usize = 4096;
/// A record's length, attributes, timestamp and offset.
const MAX_HEAD_BYTES: usize = 1 + 3 * varint::MAX_BYTES;

#[derive(Clone, Copy, Debug)]
pub struct DecodeOptions {
    pub checks_crcs: bool,
    /// A record that would take more memory is an error.
    pub max_record_bytes: usize,
}

/// A large record that has yet to be read. It tells the record from all others of its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LargeRecord {
    offset: i64,
    leader_epoch: Option<i32>,
    batch_crc: i32,
    pub bytes: usize,
}

/// Reads a large record into memory.
pub type ReadRecord<'a> = &'a mut dyn FnMut() -> Result<Record, Malformed>;

enum Next {
    Record(Record),
    /// It is not consumed.
    Large(LargeRecord),
    End,
}

pub struct RecordDecoder {
    options: DecodeOptions,
    /// The batches that are not yet opened.
    batches: Bytes,
    open: Option<OpenBatch>,
    position: FetchPosition,
    /// Those that have not yet begun, the earliest last.
    aborted: Vec<AbortedTransaction>,
    aborted_producers: HashSet<i64>,
}

struct OpenBatch {
    header: BatchHeader,
    pieces: Pieces,
    /// Of a batch in format 2.
    records_left: i32,
    /// What the offsets of a legacy batch's messages are relative to.
    legacy_base_offset: i64,
}

impl RecordDecoder {
    pub fn new(
        batches: Bytes,
        position: FetchPosition,
        mut aborted: Vec<AbortedTransaction>,
        options: DecodeOptions,
    ) -> Self {
        aborted.sort_by_key(|transaction| Reverse(transaction.first_offset));
        Self {
            options,
            batches,
            open: None,
            position,
            aborted,
            aborted_producers: HashSet::new(),
        }
    }

    /// Every record before this has been given, or is not for consumers.
    pub fn position(&self) -> FetchPosition {
        self.position
    }

    /// How many records a new decoder would have to pass in the open batch. Zero for a legacy one.
    pub fn records_read_of_batch(&self) -> usize {
        (self.open.as_ref()).map_or(0, |it| it.header.count.abs_diff(it.records_left) as usize)
    }

    pub fn is_finished(&self) -> bool {
        self.open.is_none() && self.batches.is_empty()
    }

    /// Adds records until their sizes have used `budget` up. It may stop sooner without being
    /// finished. After an error, those that it added are sound.
    pub fn decode(
        &mut self,
        budget: &mut usize,
        records: &mut Vec<Record>,
    ) -> Result<(), Malformed> {
        self.decode_with(budget, records, &mut |_, read| read().map(Some))
            .map(drop)
    }

    /// The same, with each large record from `get`, which may have it already. Returns the one at
    /// which it stopped because `get` gave none.
    pub fn decode_with(
        &mut self,
        budget: &mut usize,
        records: &mut Vec<Record>,
        get: &mut impl FnMut(LargeRecord, ReadRecord) -> Result<Option<Record>, Malformed>,
    ) -> Result<Option<LargeRecord>, Malformed> {
        let mut skipped = 0;
        // A batch that has given its last record is closed at once, since it keeps its response.
        while (*budget > 0 || self.open.as_ref().is_some_and(OpenBatch::is_used_up))
            && skipped < MAX_SKIPPED_BYTES
            && !self.is_finished()
        {
            let Some(batch) = &mut self.open else {
                self.open_next()?;
                continue;
            };
            if records.len() == records.capacity() {
                records.reserve(
                    (batch.records_left as usize)
                        .min(*budget / 128)
                        .min(MAX_RESERVED),
                );
            }
            if let Some(last) = batch.read_piece(self.position.offset, budget, records) {
                self.position = last;
                continue;
            }
            let record = match batch.next(self.options)? {
                Next::Record(record) => record,
                Next::Large(large) if large.offset < self.position.offset => {
                    batch.skip(large)?;
                    skipped += large.bytes;
                    continue;
                }
                Next::Large(large) => {
                    let mut is_read = false;
                    let found = get(large, &mut || {
                        is_read = true;
                        batch.read_large(large, self.options)
                    });
                    let Some(record) = found? else {
                        return Ok(Some(large));
                    };
                    if !is_read {
                        batch.skip(large)?;
                    }
                    record
                }
                Next::End => {
                    self.position = batch.header.next();
                    self.open = None;
                    continue;
                }
            };
            if record.position.offset < self.position.offset {
                skipped += record.size();
            } else if record.position.offset > batch.header.last_offset {
                return Err("a record's offset is beyond its batch".into());
            } else {
                self.position = record.next();
                *budget = budget.saturating_sub(record.size());
                records.push(record);
            }
        }
        Ok(None)
    }

    fn open_next(&mut self) -> Result<(), Malformed> {
        let Some(header) = BatchHeader::read(&self.batches)? else {
            self.batches.clear();
            return Ok(());
        };
        let batch = self.batches.split_to(header.size);
        if self.options.checks_crcs {
            header.check_crc(&batch)?;
        }
        let is_aborted = self.is_aborted(&header);
        if header.last_offset < self.position.offset {
            // A broker may begin before the position.
        } else if is_aborted || header.is_control() || header.magic == 2 && header.count == 0 {
            self.position = header.next();
        } else {
            self.open = Some(OpenBatch::new(header, batch, self.options)?);
        }
        Ok(())
    }

    /// An aborted transaction runs from its first offset to its producer's next marker.
    fn is_aborted(&mut self, header: &BatchHeader) -> bool {
        let has_begun =
            |aborted: &mut AbortedTransaction| aborted.first_offset <= header.last_offset;
        while let Some(transaction) = self.aborted.pop_if(has_begun) {
            self.aborted_producers.insert(transaction.producer_id);
        }
        if header.is_control() {
            self.aborted_producers.remove(&header.producer_id);
        }
        header.is_transactional() && self.aborted_producers.contains(&header.producer_id)
    }
}

impl OpenBatch {
    fn new(header: BatchHeader, batch: Bytes, options: DecodeOptions) -> Result<Self, Malformed> {
        let body = match (header.magic, header.codec()) {
            (2, _) => batch.slice_ref(header.body(&batch)),
            (_, 0) => batch,
            // A compressed legacy message wraps others in its value.
            _ => legacy_payload(header.body(&batch))
                .and_then(|[_, value]| Some(batch.slice_ref(value?)))
                .ok_or(DAMAGED)?,
        };
        let open = || {
            Ok(Self {
                header,
                pieces: Pieces::new(body.clone(), header.codec(), header.magic)?,
                records_left: header.count,
                legacy_base_offset: 0,
            })
        };
        if header.magic != 1 || header.codec() == 0 || header.last_offset == 0 {
            return open();
        }
        // The wrapper has the absolute offset of the last message, so that must be found first.
        let mut first_pass = open()?;
        let mut last_relative = 0;
        loop {
            last_relative = match first_pass.next(options)? {
                Next::Record(record) => record.position.offset,
                Next::Large(large) => first_pass.skip(large).map(|()| large.offset)?,
                Next::End => break,
            };
        }
        let legacy_base_offset = super::known(header.last_offset - last_relative).ok_or(DAMAGED)?;
        Ok(Self {
            legacy_base_offset,
            ..open()?
        })
    }

    fn is_used_up(&self) -> bool {
        self.header.magic == 2 && self.records_left == 0
    }

    /// Reads the records that lie wholly in the current piece, which nearly all do, in one tight loop.
    /// It leaves anything unusual to [`OpenBatch::next`]. Returns the position after the last one.
    fn read_piece(
        &mut self,
        mut first_wanted: i64,
        budget: &mut usize,
        records: &mut Vec<Record>,
    ) -> Option<FetchPosition> {
        let (header, count) = (self.header, records.len());
        let (piece, consumed) = self.pieces.current();
        let mut rest = &piece[*consumed..];
        while header.magic == 2 && self.records_left > 0 && *budget > 0 {
            let mut after_length = rest;
            let size = varint::take(&mut after_length)
                .and_then(|length| usize::try_from(length).ok())
                .map(|length| length + rest.len() - after_length.len());
            let Some((mut body, later)) = size
                .filter(|&size| size <= SMALL_RECORD_BYTES)
                .and_then(|size| rest.split_at_checked(size))
            else {
                break;
            };
            let Some(record) = head(&mut body, &header)
                .filter(|(position, _)| {
                    (first_wanted..=header.last_offset).contains(&position.offset)
                })
                .and_then(|(position, time)| {
                    Record::from_body(position, header.timestamp(time), piece.slice_ref(body))
                })
            else {
                break;
            };
            first_wanted = record.position.offset + 1;
            *budget = budget.saturating_sub(record.size());
            records.push(record);
            self.records_left -= 1;
            rest = later;
        }
        *consumed = piece.len() - rest.len();
        records[count..].last().map(Record::next)
    }

    fn next(&mut self, options: DecodeOptions) -> Result<Next, Malformed> {
        if self.header.magic < 2 {
            return self.next_legacy(options);
        }
        let next = self.pieces.peek(MAX_VARINT_BYTES)?;
        match (self.records_left, next.is_empty()) {
            (0, true) => return Ok(Next::End),
            (0, false) | (_, true) => return Err("the batch's count of records is wrong".into()),
            _ => {}
        }
        let mut rest = next;
        let length = varint::take(&mut rest).ok_or(DAMAGED)?;
        let size = next.len() - rest.len() + checked_size(length, options)?;
        if size > SMALL_RECORD_BYTES {
            let head = head(&mut self.pieces.peek(MAX_HEAD_BYTES)?, &self.header);
            return Ok(self.large(head.ok_or(DAMAGED)?.0.offset, size));
        }
        self.read(size).map(Next::Record)
    }

    fn next_legacy(&mut self, options: DecodeOptions) -> Result<Next, Malformed> {
        let mut wire = Wire::new(self.pieces.peek(LOG_OVERHEAD)?);
        if wire.rest().is_empty() {
            return Ok(Next::End);
        }
        let (relative, length) = wire.i64().zip(wire.i32()).ok_or(DAMAGED)?;
        let size = LOG_OVERHEAD + checked_size(length.into(), options)?;
        if size > SMALL_RECORD_BYTES {
            let offset = self.legacy_base_offset.checked_add(relative);
            return Ok(self.large(offset.and_then(super::known).ok_or(DAMAGED)?, size));
        }
        self.read_legacy(size, options).map(Next::Record)
    }

    fn large(&self, offset: i64, bytes: usize) -> Next {
        Next::Large(LargeRecord {
            offset,
            leader_epoch: self.header.leader_epoch,
            batch_crc: self.header.crc,
            bytes,
        })
    }

    fn skip(&mut self, large: LargeRecord) -> Result<(), Malformed> {
        self.records_left -= i32::from(self.header.magic == 2);
        self.pieces.skip(large.bytes)
    }

    fn read_large(
        &mut self,
        large: LargeRecord,
        options: DecodeOptions,
    ) -> Result<Record, Malformed> {
        let record = match self.header.magic {
            2 => self.read(large.bytes),
            _ => self.read_legacy(large.bytes, options),
        };
        self.pieces.release();
        record
    }

    #[inline]
    fn read(&mut self, size: usize) -> Result<Record, Malformed> {
        self.records_left -= 1;
        let (mut bytes, piece) = self.pieces.take(size)?;
        let (position, timestamp) = head(&mut bytes, &self.header).ok_or(DAMAGED)?;
        let timestamp_ms = self.header.timestamp(timestamp);
        Ok(Record::from_body(position, timestamp_ms, piece.slice_ref(bytes)).ok_or(DAMAGED)?)
    }

    fn read_legacy(&mut self, size: usize, options: DecodeOptions) -> Result<Record, Malformed> {
        let (bytes, _) = self.pieces.take(size)?;
        let message = BatchHeader::read(bytes)?;
        let message = message
            .filter(|message| message.magic < 2 && message.codec() == 0)
            .ok_or(DAMAGED)?;
        if options.checks_crcs {
            message.check_crc(bytes)?;
        }
        let [key, value] = legacy_payload(message.body(bytes)).ok_or(DAMAGED)?;
        let offset = self.legacy_base_offset.checked_add(message.base_offset);
        let position = FetchPosition::at(offset.ok_or(DAMAGED)?);
        let timestamp_ms = self.header.timestamp(message.base_timestamp);
        Ok(Record::new(position, timestamp_ms, key, value, &[]))
    }
}

const DAMAGED: &str = "a record of the batch is damaged";

fn checked_size(length: i64, options: DecodeOptions) -> Result<usize, Malformed> {
    let size = usize::try_from(length).map_err(|_| DAMAGED)?;
    if size > options.max_record_bytes.min(RECORD_BYTES) {
        return Err(Malformed(format!(
            "a record claims {size} bytes, and the most is half of the instance's --memory-budget, \
             up to {RECORD_BYTES}"
        )));
    }
    Ok(size)
}

/// Reads what comes before a record's body. Returns its position, and its producer's timestamp.
#[inline(always)]
fn head(rest: &mut &[u8], batch: &BatchHeader) -> Option<(FetchPosition, i64)> {
    let _length = varint::take(rest)?;
    let _attributes = rest.split_off_first()?;
    let timestamp = batch.base_timestamp.wrapping_add(varint::take(rest)?);
    let position = FetchPosition {
        offset: batch.base_offset.checked_add(varint::take(rest)?)?,
        leader_epoch: batch.leader_epoch,
    };
    Some((position, timestamp))
}

/// The key and the value.
fn legacy_payload(bytes: &[u8]) -> Option<[Option<&[u8]>; 2]> {
    let mut wire = Wire::new(bytes);
    let mut field = || {
        let length = wire.i32()?;
        wire.nullable(length.into())
    };
    Some([field()?, field()?])
}
