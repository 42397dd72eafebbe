//! Encodes Subscribe's responses. A batch goes from Kafka's encoding straight into protobuf's,
//! in one pass, since building `v1::ConsumedRecord`s first would take much of the server's time.
//!
//! Invariant: the bytes are those that prost gives for the same message.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use prost::{Message, encoding::encoded_len_varint};

use crate::{
    api::v1::{self, subscribe_response::Event},
    model::{Decoding, HeaderRef, Origin, Record, SchemaId, varint},
    session::{self, Delivery},
};

/// Shorter parts of a large record are copied.
const SPLICED_BYTES: usize = 4096;
/// gRPC's flag for compression, and the length.
const FRAMING_BYTES: usize = 5;
/// The most that a message takes apart from its records and its topic's name.
const BATCH_FRAMING: usize = 80;
/// [`Record::size`] allows for the longest encoding. A typical one is shorter by this much.
const UNUSED_FRAMING: usize = 40;

/// Parts of large records, each with the index in the buffer at which it belongs.
pub type Splices = Vec<(usize, Bytes)>;

#[derive(Clone, PartialEq)]
pub enum Response {
    Batch(Batch),
    Other(Event),
}

#[derive(Clone, PartialEq)]
pub struct Batch {
    pub batch: session::Batch,
    /// Bytes that are valid UTF-8 are sent as text.
    pub as_text: bool,
}

impl Response {
    /// Appends the message in gRPC's framing, apart from what it returns.
    pub fn encode(self, buffer: &mut Vec<u8>) -> Splices {
        match self {
            Self::Batch(batch) => batch.encode(buffer),
            Self::Other(event) => {
                let message = v1::SubscribeResponse { event: Some(event) };
                buffer.put_u8(0);
                buffer.put_u32(message.encoded_len() as u32);
                message.encode_raw(buffer);
                Splices::new()
            }
        }
    }
}

impl Batch {
    fn encode(&self, buffer: &mut Vec<u8>) -> Splices {
        let batch = &self.batch;
        // A large record always has a part to itself.
        let records = batch.parts.iter().filter_map(|part| part.records.first());
        let large = Vec::from_iter(records.filter(|record| record.is_large()));
        let large_bytes: usize = large.iter().map(|record| record.size()).sum();
        let framing = batch.partition.topic.len() + batch.receipt.len() + BATCH_FRAMING;
        buffer.reserve(batch.bytes - large_bytes + framing);
        buffer.put_bytes(0, FRAMING_BYTES);
        let start = buffer.len();
        let mut writer = Writer {
            buffer,
            large,
            splices: Splices::new(),
            spliced_bytes: 0,
        };
        writer.message(4, batch.bytes, |writer| {
            writer.bytes(1, batch.partition.topic.as_bytes());
            writer.number(2, Some(batch.partition.index.into()));
            let mut epoch = None;
            batch.deliveries().for_each(|delivery| {
                let record = delivery.record;
                epoch = epoch.max(record.position.leader_epoch);
                let likely_length = record.size() - UNUSED_FRAMING;
                writer.message(3, likely_length, |writer| {
                    writer.record(delivery, self.as_text)
                });
            });
            writer.number(4, epoch.map(Into::into));
            writer.number(5, batch.is_isolated.then_some(1));
            writer.number(6, batch.round.map(|round| round as i64));
            writer.number(7, batch.is_urgent.then_some(1));
            if !batch.receipt.is_empty() {
                writer.bytes(8, &batch.receipt);
            }
        });
        let length = (writer.position() - start) as u32;
        writer.buffer[start - size_of::<u32>()..start].copy_from_slice(&length.to_be_bytes());
        writer.splices
    }
}

/// Writes fields. Their numbers are those in `proto/`.
struct Writer<'a> {
    buffer: &'a mut Vec<u8>,
    large: Vec<&'a Record>,
    splices: Splices,
    spliced_bytes: usize,
}

impl Writer<'_> {
    /// How much has been written, including the parts that are left out of the buffer.
    #[inline]
    fn position(&self) -> usize {
        self.buffer.len() + self.spliced_bytes
    }

    /// Writes a field's tag, and the number or the length that follows it. Making room once is much
    /// faster than doing so for each byte.
    #[inline(always)]
    fn tagged(&mut self, tag: u8, number: u64) {
        let start = self.buffer.len() + 1;
        self.buffer.extend_from_slice(&[tag; 1 + varint::MAX_BYTES]);
        let length =
            varint::write_unsigned(&mut self.buffer[start..start + varint::MAX_BYTES], number);
        self.buffer.truncate(start + length);
    }

    /// A message's length precedes it, and is known only afterwards. So this leaves room for
    /// `likely_length`, and moves the content if the real length needs more or fewer bytes.
    #[inline]
    fn message(&mut self, field: u8, likely_length: usize, content: impl FnOnce(&mut Self)) {
        let at = self.buffer.len() + 1;
        self.tagged(field << 3 | 2, likely_length as u64);
        let (room, start) = (at..self.buffer.len(), self.position());
        content(self);
        let length = (self.position() - start) as u64;
        let needed = encoded_len_varint(length);
        if needed != room.len() {
            self.resize(room, needed);
        }
        varint::write_unsigned(&mut self.buffer[at..], length);
    }

    fn resize(&mut self, room: Range<usize>, needed: usize) {
        let later = self.splices.iter_mut().rev();
        for (at, _) in later.take_while(|(at, _)| *at >= room.end) {
            *at = *at + needed - room.len();
        }
        self.buffer.splice(room, std::iter::repeat_n(0, needed));
    }

    #[inline]
    fn number(&mut self, field: u8, number: Option<i64>) {
        if let Some(number) = number {
            self.tagged(field << 3, number.cast_unsigned());
        }
    }

    #[inline(always)]
    fn bytes(&mut self, field: u8, bytes: &[u8]) {
        self.tagged(field << 3 | 2, bytes.len() as u64);
        if bytes.len() >= SPLICED_BYTES
            && let Some(part) = self.large.iter().find_map(|record| record.share(bytes))
        {
            self.spliced_bytes += part.len();
            self.splices.push((self.buffer.len(), part));
        } else {
            self.buffer.extend_from_slice(bytes);
        }
    }

    /// The field for text follows the one for bytes, and is as long.
    #[inline]
    fn payload(&mut self, field: u8, bytes: Option<&[u8]>, as_text: bool) {
        if let Some(bytes) = bytes {
            self.bytes(
                field + u8::from(as_text && str::from_utf8(bytes).is_ok()),
                bytes,
            );
        }
    }

    #[inline]
    fn record(&mut self, delivery: Delivery, as_text: bool) {
        let record = delivery.record;
        let (key, value, headers) = record.parts();
        self.number(1, Some(delivery.id.cast_signed()));
        self.number(2, Some(record.position.offset));
        self.number(3, record.timestamp_ms);
        match record.decoded() {
            None => {
                self.payload(4, key, as_text);
                self.payload(6, value, as_text);
            }
            Some(decoded) => {
                self.decoded_payload(4, key, decoded.key.as_ref(), as_text);
                self.decoded_payload(6, value, decoded.value.as_ref(), as_text);
            }
        }
        for header in headers {
            let likely_length = header.0.len() + header.1.map_or(0, <[u8]>::len);
            self.message(8, likely_length, |writer| writer.header(header, as_text));
        }
        self.number(9, (delivery.retries > 0).then_some(delivery.retries.into()));
        if let Some(origin) = delivery.origin {
            self.origin(origin);
        }
        if let Some(decoded) = record.decoded() {
            self.decoding(11, decoded.key.as_ref());
            self.decoding(12, decoded.value.as_ref());
        }
    }

    fn decoded_payload(
        &mut self,
        field: u8,
        bytes: Option<&[u8]>,
        decoding: Option<&Decoding>,
        as_text: bool,
    ) {
        match decoding.and_then(|decoding| decoding.json.as_ref().ok()) {
            Some(json) => self.bytes(field + 1, json.as_bytes()),
            None => self.payload(field, bytes, as_text),
        }
    }

    fn decoding(&mut self, field: u8, decoding: Option<&Decoding>) {
        if let Some(decoding) = decoding {
            self.message(field, 0, |writer| writer.decoding_fields(decoding));
        }
    }

    fn decoding_fields(&mut self, decoding: &Decoding) {
        match decoding.schema_id {
            Some(SchemaId::Number(id)) => self.number(1, Some(id.into())),
            Some(SchemaId::Guid(guid)) => self.bytes(2, guid.to_string().as_bytes()),
            None => {}
        }
        if let Some(name) = &decoding.type_name {
            self.bytes(3, name.as_bytes());
        }
        if let Err(problem) = &decoding.json {
            self.bytes(4, &v1::Problem::from(problem.clone()).encode_to_vec());
        }
    }

    #[cold]
    fn origin(&mut self, origin: &Origin) {
        let partition = &origin.partition;
        let message = v1::PartitionOffset {
            topic: partition.name.topic.to_string(),
            partition: Some(partition.name.index),
            offset: Some(origin.offset),
            topic_id: partition
                .topic_id
                .map(|id| id.to_string())
                .unwrap_or_default(),
            leader_epoch: None,
        };
        self.bytes(10, &message.encode_to_vec());
    }

    #[inline]
    fn header(&mut self, (key, value): HeaderRef, as_text: bool) {
        let is_text = key.is_ascii() || str::from_utf8(key).is_ok();
        if !is_text {
            self.bytes(1, String::from_utf8_lossy(key).as_bytes());
        } else if !key.is_empty() {
            self.bytes(1, key);
        }
        self.payload(2, value, as_text);
        if !is_text {
            self.bytes(4, key);
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::{
        api::v1::{
            consumed_record::{Key, Value},
            header,
        },
        grpc::events::offset_with_topic_id,
        model::{FetchPosition, TopicId, TopicPartition},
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

    fn by_prost(
        Delivery {
            id,
            retries,
            record,
            origin,
        }: Delivery,
        as_text: bool,
    ) -> v1::ConsumedRecord {
        let header = |(key, value): HeaderRef| v1::Header {
            key: String::from_utf8_lossy(key).into(),
            raw_key: str::from_utf8(key).map_or(key.to_vec().into(), |_| Bytes::new()),
            value: payload(
                value,
                as_text,
                header::Value::ValueBytes,
                header::Value::ValueText,
            ),
        };
        v1::ConsumedRecord {
            id,
            retries,
            origin: origin.map(
                |Origin {
                     partition, offset, ..
                 }| {
                    offset_with_topic_id(&partition.name, *offset, partition.topic_id)
                },
            ),
            offset: Some(record.position.offset),
            timestamp_ms: record.timestamp_ms,
            key: payload(record.key(), as_text, Key::KeyBytes, Key::KeyText),
            value: payload(record.value(), as_text, Value::ValueBytes, Value::ValueText),
            headers: record.headers().map(header).collect(),
            ..Default::default()
        }
    }

    #[test]
    fn a_batch_has_prosts_bytes_and_no_record_passes_its_size() {
        let mut splice_count = 0;
        for seed in 0..300 {
            let rng = &mut Rng::with_seed(seed);
            let leader_epoch = rng.bool().then(|| rng.i32(0..) >> rng.u8(..32));
            let parts = Vec::from_iter((0..rng.usize(1..8)).map(|_| {
                let [key, value, name, content] = [(); 4].map(|()| field(rng));
                let headers =
                    vec![(name.as_deref().unwrap_or_default(), content.as_deref()); rng.usize(..3)];
                let position = FetchPosition {
                    offset: rng.i64(0..) >> rng.u8(..64),
                    leader_epoch,
                };
                let timestamp_ms = rng.bool().then(|| rng.i64(..));
                session::Deliveries {
                    first_id: rng.u64(1..u64::MAX),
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
                    records: [Record::new(
                        position,
                        timestamp_ms,
                        key.as_deref(),
                        value.as_deref(),
                        &headers,
                    )]
                    .into(),
                }
            }));
            let as_text = rng.bool();
            let mut batch = session::Batch {
                partition: TopicPartition::new("orders", rng.i32(0..3)),
                parts,
                bytes: 0,
                is_isolated: rng.bool(),
                round: rng.bool().then(|| rng.u64(1..)),
                is_urgent: rng.bool(),
                receipt: vec![7; rng.usize(..3) * 100].into(),
            };
            let records = Vec::from_iter(batch.deliveries().map(|it| by_prost(it, as_text)));
            let size = |it: Delivery| it.record.size() + it.origin.map_or(0, Origin::size);
            for (record, delivery) in records.iter().zip(batch.deliveries()) {
                assert!(prost::encoding::message::encoded_len(3, record) <= size(delivery));
            }
            batch.bytes = batch.deliveries().map(size).sum();
            let expected = v1::Batch {
                isolated: batch.is_isolated,
                round: batch.round.unwrap_or(0),
                urgent: batch.is_urgent,
                receipt: batch.receipt.clone(),
                topic: "orders".into(),
                partition: Some(batch.partition.index),
                records,
                leader_epoch,
            };
            let expected = v1::SubscribeResponse {
                event: Some(Event::Batch(expected)),
            }
            .encode_to_vec();
            let mut ours = Vec::new();
            let splices = Batch { batch, as_text }.encode(&mut ours);
            for (at, part) in splices.into_iter().rev() {
                ours.splice(at..at, part);
                splice_count += 1;
            }
            let length = (expected.len() as u32).to_be_bytes();
            assert!(
                ours == [&[0], &length[..], &expected].concat(),
                "seed {seed}"
            );
        }
        assert!(splice_count > 0);
    }
}
