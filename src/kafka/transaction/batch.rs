//! Encodes a transactional record batch, in message format 2. Does no I/O.

use std::io::{self, Write};

use bytes::{BufMut, Bytes};

use crate::{
    kafka::codec::TRANSACTIONAL,
    model::{NewRecord, varint},
};

/// The base offset and the length.
const BEFORE_EPOCH: usize = 12;
/// Those, the leader epoch, the format and the CRC.
const BEFORE_ATTRIBUTES: usize = BEFORE_EPOCH + 9;
const HEADER_BYTES: usize = 61;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Codec {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

#[derive(Clone, Copy, Debug)]
pub struct ProducerEpoch {
    pub id: i64,
    pub epoch: i16,
}

/// `records` is not empty, and each has a timestamp.
pub fn encode(
    records: &[&NewRecord],
    producer: ProducerEpoch,
    sequence: i32,
    codec: Codec,
) -> io::Result<Bytes> {
    let time = |record: &&NewRecord| record.timestamp_ms.unwrap_or(-1);
    let base_time = records.first().map_or(-1, time);
    let mut batch =
        Vec::with_capacity(HEADER_BYTES + records.iter().map(likely_size).sum::<usize>());
    batch.resize(HEADER_BYTES, 0);
    for (offset, record) in (0..).zip(records) {
        let time_delta = time(record) - base_time;
        let headers = record.headers.iter();
        let fields = [record.key.as_ref(), record.value.as_ref()];
        let in_headers = headers.flat_map(|header| [Some(&header.key), header.value.as_ref()]);
        // The first stands for the attributes.
        let numbers = [0, time_delta, offset, record.headers.len() as i64];
        let lengths = fields.into_iter().chain(in_headers.clone()).map(length);
        let framing: usize = numbers.into_iter().chain(lengths).map(varint::size).sum();
        varint::put(&mut batch, (framing + record.payload_bytes()) as i64);
        for number in &numbers[..3] {
            varint::put(&mut batch, *number);
        }
        fields.into_iter().for_each(|it| put_field(&mut batch, it));
        varint::put(&mut batch, record.headers.len() as i64);
        in_headers.for_each(|it| put_field(&mut batch, it));
    }
    if let Some(compressed) = compress(codec, &batch[HEADER_BYTES..])? {
        batch.truncate(HEADER_BYTES);
        batch.extend(compressed);
    }
    let batch_length = batch.len() - BEFORE_EPOCH;
    let (mut start, rest) = batch.split_at_mut(BEFORE_ATTRIBUTES);
    let mut header = &mut *rest;
    header.put_i16(TRANSACTIONAL | codec as i16);
    header.put_i32(records.len() as i32 - 1);
    header.put_i64(base_time);
    header.put_i64(records.iter().map(time).max().unwrap_or(base_time));
    header.put_i64(producer.id);
    header.put_i16(producer.epoch);
    header.put_i32(sequence);
    header.put_i32(records.len() as i32);
    start.put_i64(0);
    start.put_i32(batch_length as i32);
    start.put_i32(-1);
    start.put_i8(2);
    start.put_u32(crc32c::crc32c(rest));
    Ok(batch.into())
}

fn likely_size(record: &&NewRecord) -> usize {
    record.payload_bytes() + 16 + 4 * record.headers.len()
}

fn length(field: Option<&Bytes>) -> i64 {
    field.map_or(-1, |bytes| bytes.len() as i64)
}

fn put_field(buffer: &mut Vec<u8>, field: Option<&Bytes>) {
    varint::put(buffer, length(field));
    buffer.extend_from_slice(field.map_or(&[], |bytes| bytes));
}

fn compress(codec: Codec, body: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let compressed = match codec {
        Codec::None => return Ok(None),
        Codec::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(body).and_then(|()| encoder.finish())
        }
        Codec::Snappy => Ok(snap::raw::Encoder::new().compress_vec(body)?),
        Codec::Lz4 => {
            let frame =
                lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
            let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, Vec::new());
            encoder.write_all(body)?;
            Ok(encoder.finish()?)
        }
        Codec::Zstd => zstd::bulk::compress(body, 0),
    };
    compressed.map(Some)
}
