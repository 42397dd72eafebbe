//! Seeded properties of the decoders. `tests/kafka/fetching/formats.rs` compares them with Java's.

use std::io::Write;

use bytes::BufMut;
use fastrand::Rng;

use super::{DecodeOptions, RecordDecoder, harness, largest_block};
use crate::model::{FetchPosition, Record, limits::MIB, varint};

const EPOCH: i32 = 5;

fn put_field(buffer: &mut Vec<u8>, field: Option<&[u8]>) {
    varint::put(buffer, field.map_or(-1, |bytes| bytes.len() as i64));
    buffer.extend_from_slice(field.unwrap_or_default());
}

fn compress(codec: i16, body: Vec<u8>) -> Vec<u8> {
    match codec {
        0 => body,
        1 => {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(&body).unwrap();
            encoder.finish().unwrap()
        }
        // One raw block, as librdkafka writes it.
        2 => snap::raw::Encoder::new().compress_vec(&body).unwrap(),
        3 => {
            let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
            encoder.write_all(&body).unwrap();
            encoder.finish().unwrap()
        }
        _ => zstd::encode_all(&body[..], 1).unwrap(),
    }
}

/// A batch of format 2, whose header claims these offsets and this count.
fn batch(codec: i16, (first, last): (i64, i64), count: i32, body: Vec<u8>) -> Vec<u8> {
    let mut checked = Vec::new();
    checked.put_i16(codec);
    checked.put_i32((last - first) as i32);
    // Two timestamps, and then no producer.
    checked.put_bytes(0, 16);
    checked.put_bytes(0xff, 14);
    checked.put_i32(count);
    checked.extend(compress(codec, body));
    let mut batch = Vec::new();
    batch.put_i64(first);
    batch.put_i32(checked.len() as i32 + 9);
    batch.put_i32(EPOCH);
    batch.put_i8(2);
    batch.put_u32(crc32c::crc32c(&checked));
    [batch, checked].concat()
}

pub fn encode(codec: i16, records: &[Record]) -> Vec<u8> {
    let first = records[0].position.offset;
    let mut body = Vec::new();
    for record in records {
        let mut encoded = vec![0];
        varint::put(&mut encoded, record.timestamp_ms.unwrap_or(-1));
        varint::put(&mut encoded, record.position.offset - first);
        put_field(&mut encoded, record.key());
        put_field(&mut encoded, record.value());
        varint::put(&mut encoded, record.headers().count() as i64);
        for (key, value) in record.headers() {
            put_field(&mut encoded, Some(key));
            put_field(&mut encoded, value);
        }
        put_field(&mut body, Some(&encoded));
    }
    let last = records[records.len() - 1].position.offset;
    batch(codec, (first, last), records.len() as i32, body)
}

fn field(rng: &mut Rng) -> Option<Vec<u8>> {
    let size = match rng.u8(..200) {
        0 => rng.usize(60_000..140_000),
        1..20 => return None,
        _ => rng.usize(..20),
    };
    Some(vec![rng.u8(..); size])
}

/// Records, and their batches.
fn log(rng: &mut Rng) -> (Vec<Record>, Vec<Vec<u8>>) {
    let mut offset = 0;
    let records = Vec::from_iter((0..rng.usize(1..30)).map(|_| {
        offset += rng.i64(1..3);
        let [key, value, name, content] = [(); 4].map(|()| field(rng));
        let headers =
            vec![(name.as_deref().unwrap_or_default(), content.as_deref()); rng.usize(..3)];
        let position = FetchPosition {
            offset,
            leader_epoch: Some(EPOCH),
        };
        let timestamp_ms = rng.bool().then(|| rng.i64(0..));
        Record::new(
            position,
            timestamp_ms,
            key.as_deref(),
            value.as_deref(),
            &headers,
        )
    }));
    let batches = records
        .chunks(rng.usize(1..12))
        .map(|chunk| encode(rng.i16(0..5), chunk))
        .collect();
    (records, batches)
}

#[test]
fn records_are_the_same_from_any_start_and_in_steps_of_any_size() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (records, batches) = log(rng);
        let start = rng.i64(0..30);
        let (decoded, outcome) =
            harness::records(&batches.concat(), start, rng.usize(1..500), true);
        let expected = records
            .iter()
            .filter(|record| record.position.offset >= start);
        assert!(
            outcome.is_ok() && decoded.iter().eq(expected),
            "seed {seed}"
        );
    }
}

#[test]
fn a_large_record_is_read_only_if_it_is_wanted_has_room_and_is_not_at_hand() {
    let sizes = [100_000, 10, 100_000, 200_000, 10, 70_000];
    let records = Vec::from_iter((0..).zip(sizes).map(|(offset, size)| {
        let position = FetchPosition {
            offset,
            leader_epoch: Some(EPOCH),
        };
        Record::new(
            position,
            Some(1),
            None,
            Some(&vec![offset as u8; size]),
            &[],
        )
    }));
    let options = DecodeOptions {
        checks_crcs: true,
        max_record_bytes: 1 << 20,
    };
    for codec in 0..5 {
        let batch = encode(codec, &records).into();
        let mut decoder = RecordDecoder::new(batch, FetchPosition::at(1), Vec::new(), options);
        let mut decoded = Vec::new();
        // The last record uses the budget up, and its batch is closed all the same.
        let mut budget = records[1..].iter().map(Record::size).sum();

        let stop = decoder.decode_with(&mut budget, &mut decoded, &mut |_, _| Ok(None));
        assert!(stop.unwrap().is_some());
        assert_eq!((decoded.len(), decoder.position().offset), (1, 2));

        let mut read_offsets = Vec::new();
        let stop = decoder.decode_with(&mut budget, &mut decoded, &mut |large, read| {
            if large.bytes > 200_000 {
                return Ok(Some(records[3].clone()));
            }
            let record = read()?;
            read_offsets.push(record.position.offset);
            Ok(Some(record))
        });
        assert_eq!((stop, read_offsets), (Ok(None), vec![2, 5]));
        assert!(
            decoded == records[1..] && decoder.is_finished(),
            "codec {codec}"
        );
    }
}

#[test]
fn only_a_raw_block_of_snappy_is_decompressed_at_once() {
    let of = |codec, size| batch(codec, (0, 0), 1, vec![0; size]);
    let batches = [of(2, 100), of(2, MIB), of(4, 2 * MIB), of(0, 2 * MIB)];
    assert_eq!(largest_block(&batches.concat()), MIB);
}

#[test]
fn a_cut_off_or_damaged_log_gives_the_records_before_the_damage_and_no_others() {
    /// No CRC covers the offset, the length, the epoch and the format.
    const FIRST_CHECKED_BYTE: usize = 17;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (records, mut batches) = log(rng);
        let chosen = rng.usize(..batches.len());
        let (before, _) = harness::records(&batches[..chosen].concat(), 0, MIB, true);
        assert!(records.starts_with(&before));
        let place = rng.usize(FIRST_CHECKED_BYTE..batches[chosen].len());
        let is_cut = rng.bool();
        if is_cut {
            batches.truncate(chosen + 1);
            batches[chosen].truncate(place);
        } else {
            batches[chosen][place] ^= rng.u8(1..);
        }
        let (decoded, outcome) = harness::records(&batches.concat(), 0, MIB, true);
        assert!(
            decoded == before && outcome.is_ok() == is_cut,
            "seed {seed}"
        );
    }
}

/// Mostly the bytes that make counts and lengths small or huge.
fn noise(rng: &mut Rng) -> u8 {
    let any = rng.u8(..);
    rng.choice([0, 0, 0, 0, 0, 1, 1, 2, 0x7f, 0x80, 0xff, any])
        .unwrap()
}

#[test]
fn damage_that_no_crc_catches_is_decoded_in_bounded_memory() {
    let mut errors = 0;
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let mut bytes = log(rng).1.concat();
        for _ in 0..rng.usize(1..6) {
            let place = rng.usize(..bytes.len().min(400));
            bytes[place] = noise(rng);
        }
        let decode = || errors += usize::from(harness::records(&bytes, 0, 1000, false).1.is_err());
        let peak = allocation_counter::measure(decode).bytes_max;
        assert!(peak < 20 * MIB as u64, "seed {seed}: {peak}");
    }
    assert!((100..600).contains(&errors), "{errors}");
}

#[test]
fn absurd_counts_and_lengths_in_a_batch_are_named() {
    let varints = |numbers: &[i64]| {
        let mut body = Vec::new();
        numbers
            .iter()
            .for_each(|&number| varint::put(&mut body, number));
        body
    };
    let most = i64::from(i32::MAX);
    for (count, body, cause) in [
        (
            i32::MAX,
            varints(&[6, 0, 0, 0, -1, -1, 0]),
            "count of records",
        ),
        (1, varints(&[most, 0, 0]), "claims 2147483647 bytes"),
        (1, varints(&[-5, 0, 0]), "damaged"),
        (1, varints(&[10, 0, 0, 0, most, -1, 0]), "damaged"),
        (1, varints(&[10, 0, 0, 0, -1, -1, most]), "damaged"),
        (1, varints(&[6, 0, 0, 9, -1, -1, 0]), "beyond its batch"),
    ] {
        for codec in 0..5 {
            let bytes = batch(codec, (0, 0), count, body.clone());
            let decode = || {
                let error = harness::records(&bytes, 0, MIB, true).1.unwrap_err();
                assert!(error.0.contains(cause), "{cause}: {error}");
            };
            assert!(allocation_counter::measure(decode).bytes_max < MIB as u64);
        }
    }
}

#[test]
fn any_response_is_decoded_or_refused_in_bounded_memory() {
    let mut decoded = 0;
    for seed in 0..30_000 {
        let rng = &mut Rng::with_seed(seed);
        let mut bytes = vec![rng.u8(..), rng.u8(..)];
        bytes.extend((0..rng.usize(..120)).map(|_| noise(rng)));
        let peak =
            allocation_counter::measure(|| decoded += usize::from(harness::response(&bytes)))
                .bytes_max;
        // A count that might be a broker's id reserves this much at most, and touches none of it.
        assert!(peak < 400 * MIB as u64, "seed {seed}: {peak}");
    }
    assert!(decoded > 300, "{decoded}");
}
