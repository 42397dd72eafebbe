//! Encodes a transactional record batch, in message format 2. Does no I/O.

use std::io::{self, Write};

use bytes::{BufMut, Bytes};

use crate::{
    kafka::codec::TRANSACTIONAL,
    model::{NewRecord, varint},
};

/// The leader epoch, the format and the CRC.
const BEFORE_ATTRIBUTES: usize = 9;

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
    let mut body = Vec::with_capacity(
        records
            .iter()
            .map(|record| record.payload_bytes() + 16)
            .sum(),
    );
    let mut one = Vec::new();
    for (offset, record) in (0..).zip(records) {
        one.clear();
        one.push(0);
        varint::put(&mut one, time(record) - base_time);
        varint::put(&mut one, offset);
        put_field(&mut one, record.key.as_ref());
        put_field(&mut one, record.value.as_ref());
        varint::put(&mut one, record.headers.len() as i64);
        for header in &record.headers {
            put_field(&mut one, Some(&header.key));
            put_field(&mut one, header.value.as_ref());
        }
        varint::put(&mut body, one.len() as i64);
        body.extend_from_slice(&one);
    }
    let body = compress(codec, body)?;
    let mut header = Vec::new();
    header.put_i16(TRANSACTIONAL | codec as i16);
    header.put_i32(records.len() as i32 - 1);
    header.put_i64(base_time);
    header.put_i64(records.iter().map(time).max().unwrap_or(base_time));
    header.put_i64(producer.id);
    header.put_i16(producer.epoch);
    header.put_i32(sequence);
    header.put_i32(records.len() as i32);
    let length = BEFORE_ATTRIBUTES + header.len() + body.len();
    let mut batch = Vec::with_capacity(12 + length);
    batch.put_i64(0);
    batch.put_i32(length as i32);
    batch.put_i32(-1);
    batch.put_i8(2);
    batch.put_u32(crc32c::crc32c_append(crc32c::crc32c(&header), &body));
    batch.extend(header);
    batch.extend(body);
    Ok(batch.into())
}

fn put_field(buffer: &mut Vec<u8>, field: Option<&Bytes>) {
    varint::put(buffer, field.map_or(-1, |bytes| bytes.len() as i64));
    buffer.extend_from_slice(field.map_or(&[], |bytes| bytes));
}

fn compress(codec: Codec, body: Vec<u8>) -> io::Result<Vec<u8>> {
    match codec {
        Codec::None => Ok(body),
        Codec::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(&body).and_then(|()| encoder.finish())
        }
        Codec::Snappy => Ok(snap::raw::Encoder::new().compress_vec(&body)?),
        Codec::Lz4 => {
            let frame =
                lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
            let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, Vec::new());
            encoder.write_all(&body)?;
            Ok(encoder.finish()?)
        }
        Codec::Zstd => zstd::bulk::compress(&body, 0),
    }
}
