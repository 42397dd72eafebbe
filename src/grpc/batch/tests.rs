use fastrand::Rng;

use super::*;
use crate::{
    api::v1::{
        consumed_record::{Key, Value},
        header,
    },
    model::{
        Decoded, Decoding, FetchPosition, HeaderRef, Origin, Reason, Record, SchemaId, TopicId,
        TopicPartition,
        packed::{PackedBatch, PackedRecord},
    },
    session::Delivery,
};

fn field(rng: &mut Rng) -> Option<Vec<u8>> {
    let unit = rng.choice([&b"a"[..], "é".as_bytes(), b"\xff"])?;
    let count = rng.choice([None, Some(0), Some(1), Some(100), Some(125), Some(20_000)])??;
    Some(unit.repeat(count))
}

fn payload<T>(
    bytes: Option<&[u8]>,
    as_text: bool,
    raw: fn(Bytes) -> T,
    text: fn(String) -> T,
) -> Option<T> {
    Some(match str::from_utf8(bytes?) {
        Ok(valid) if as_text => text(valid.into()),
        _ => raw(Bytes::copy_from_slice(bytes?)),
    })
}

fn header((key, value): HeaderRef, as_text: bool) -> v1::Header {
    v1::Header {
        key: String::from_utf8_lossy(key).into(),
        raw_key: str::from_utf8(key).map_or(key.to_vec().into(), |_| Bytes::new()),
        value: payload(
            value,
            as_text,
            header::Value::ValueBytes,
            header::Value::ValueText,
        ),
    }
}

fn by_prost(
    Delivery {
        id,
        retries,
        record,
        origin,
    }: Delivery,
    as_text: bool,
) -> v1::ConsumedRecord {
    v1::ConsumedRecord {
        id,
        retries,
        origin: origin.map(|origin| v1::PartitionOffset {
            topic: origin.partition.name.topic.to_string(),
            partition: Some(origin.partition.name.index),
            offset: Some(origin.offset),
            topic_id: origin
                .partition
                .topic_id
                .iter()
                .map(TopicId::to_string)
                .collect(),
            leader_epoch: None,
        }),
        offset: Some(record.position.offset),
        timestamp_ms: record.timestamp_ms,
        key: payload(record.key(), as_text, Key::KeyBytes, Key::KeyText),
        value: payload(record.value(), as_text, Value::ValueBytes, Value::ValueText),
        headers: record.headers().map(|it| header(it, as_text)).collect(),
        ..Default::default()
    }
}

fn size(delivery: Delivery) -> usize {
    delivery.record.size() + delivery.origin.map_or(0, Origin::size)
}

fn decoding(rng: &mut Rng) -> Option<Decoding> {
    rng.bool().then(|| Decoding {
        schema_id: rng.bool().then(|| SchemaId::Number(rng.i32(0..))),
        type_name: rng.bool().then(|| "shop.Order".into()),
        json: match rng.bool() {
            true => Ok(format!("\"{}\"", "é".repeat(rng.usize(..200)))),
            false => Err(Reason::RecordUnreadable.because("x".repeat(rng.usize(..200)))),
        },
    })
}

fn random_batch(rng: &mut Rng, decodes: bool) -> session::Batch {
    let first_id = rng.u64(1..u64::MAX - 100);
    let leader_epoch = rng.bool().then(|| rng.i32(0..) >> rng.u8(..32));
    let parts = Vec::from_iter((0..rng.u64(1..8)).map(|index| {
        let [key, value, name, content] = [(); 4].map(|()| field(rng));
        let headers =
            vec![(name.as_deref().unwrap_or_default(), content.as_deref()); rng.usize(..3)];
        let position = FetchPosition {
            offset: rng.i64(0..) >> rng.u8(..64),
            leader_epoch,
        };
        let timestamp_ms = rng.bool().then(|| rng.i64(..));
        let mut record = Record::new(
            position,
            timestamp_ms,
            key.as_deref(),
            value.as_deref(),
            &headers,
        );
        if decodes && rng.bool() {
            let [key, value] = [key, value].map(|bytes| bytes.and_then(|_| decoding(rng)));
            record = record.with_decoded(Decoded { key, value }.into());
        }
        session::Deliveries {
            first_id: first_id + index,
            retries: rng.u32(..3),
            origin: rng.bool().then(|| {
                let partition = TopicPartition::new("first", rng.i32(0..));
                let partition = partition.with_id(TopicId::new(rng.u128(..)));
                let offset = rng.i64(0..);
                Origin {
                    partition,
                    offset,
                    attempts: 1,
                }
                .into()
            }),
            records: [record].into(),
        }
    }));
    let mut batch = session::Batch {
        partition: TopicPartition::new("orders", rng.i32(0..3)),
        parts,
        bytes: 0,
        is_isolated: rng.bool(),
        round: rng.bool().then(|| rng.u64(1..)),
        is_urgent: rng.bool(),
        overtakes: rng.bool(),
        receipt: vec![7; rng.usize(..3) * 100].into(),
    };
    batch.bytes = batch.deliveries().map(size).sum();
    batch
}

/// With gRPC's framing.
fn encode(batch: &session::Batch, form: Form, splice_count: &mut usize) -> Vec<u8> {
    let (batch, mut encoded) = (batch.clone(), Vec::new());
    let splices = Batch { batch, form }.encode(&mut encoded);
    for (at, part) in splices.into_iter().rev() {
        encoded.splice(at..at, part);
        *splice_count += 1;
    }
    encoded
}

fn unpack(packed: &[u8]) -> Vec<v1::ConsumedRecord> {
    let PackedBatch { ids, records } = PackedBatch::read(packed).unwrap();
    let message = |(id, record): (u64, PackedRecord)| v1::ConsumedRecord {
        id,
        offset: Some(record.offset),
        timestamp_ms: record.timestamp_ms,
        retries: record.retries,
        key: payload(record.key, false, Key::KeyBytes, Key::KeyText),
        value: payload(record.value, false, Value::ValueBytes, Value::ValueText),
        headers: record.headers().map(|it| header(it, false)).collect(),
        ..v1::ConsumedRecord::decode(record.details).unwrap()
    };
    ids.zip(records).map(message).collect()
}

#[test]
fn a_packed_batch_has_the_same_records_as_a_plain_one_and_keeps_within_their_sizes() {
    let mut splice_count = 0;
    for seed in 0..300 {
        let batch = random_batch(&mut Rng::with_seed(seed), true);
        let [mut plain, mut packed] = [Form::Bytes, Form::Packed].map(|form| {
            let encoded = encode(&batch, form, &mut splice_count);
            let Ok(v1::SubscribeResponse {
                event: Some(Event::Batch(batch)),
            }) = Message::decode(&encoded[FRAMING_BYTES..])
            else {
                panic!("seed {seed}");
            };
            batch
        });
        let bytes = std::mem::take(&mut packed.packed);
        assert!(prost::encoding::bytes::encoded_len(9, &bytes) <= batch.bytes);
        assert!(packed.records.is_empty());
        packed.records = unpack(&bytes);
        let (at, mut damaged) = (Rng::with_seed(seed).usize(..bytes.len()), bytes.to_vec());
        damaged[at] ^= 1;
        assert!(PackedBatch::read(&damaged).is_none() && PackedBatch::read(&bytes[..at]).is_none());
        // A plain batch has decoded JSON as text, and a packed one has only bytes.
        for record in &mut plain.records {
            if let Some(Key::KeyText(text)) = &record.key {
                record.key = Some(Key::KeyBytes(text.clone().into()));
            }
            if let Some(Value::ValueText(text)) = &record.value {
                record.value = Some(Value::ValueBytes(text.clone().into()));
            }
        }
        assert!(packed == plain, "seed {seed}");
    }
    assert!(splice_count > 0);
}

#[test]
fn a_batch_has_prosts_bytes_and_no_record_passes_its_size() {
    let mut splice_count = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (batch, as_text) = (random_batch(rng, false), rng.bool());
        let records = Vec::from_iter(batch.deliveries().map(|it| by_prost(it, as_text)));
        for (record, delivery) in records.iter().zip(batch.deliveries()) {
            assert!(prost::encoding::message::encoded_len(3, record) <= size(delivery));
        }
        let expected = v1::Batch {
            isolated: batch.is_isolated,
            round: batch.round.unwrap_or(0),
            urgent: batch.is_urgent,
            overtakes: batch.overtakes,
            receipt: batch.receipt.clone(),
            topic: "orders".into(),
            partition: Some(batch.partition.index),
            records,
            leader_epoch: batch.parts[0].records[0].position.leader_epoch,
            packed: Bytes::new(),
        };
        let expected = v1::SubscribeResponse {
            event: Some(Event::Batch(expected)),
        }
        .encode_to_vec();
        let form = if as_text { Form::Text } else { Form::Bytes };
        let ours = encode(&batch, form, &mut splice_count);
        let length = (expected.len() as u32).to_be_bytes();
        assert!(
            ours == [&[0], &length[..], &expected].concat(),
            "seed {seed}"
        );
    }
    assert!(splice_count > 0);
}
