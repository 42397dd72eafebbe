//! Writes protobuf's fields, and leaves the parts of large records where they are.

use std::ops::Range;

use prost::{Message, encoding::encoded_len_varint};

use super::Splices;
use crate::{
    api::v1,
    model::{Decoding, HeaderRef, Origin, Record, SchemaId, varint},
    session::Delivery,
};

/// Shorter parts of a large record are copied.
const SPLICED_BYTES: usize = 4096;

/// What is sent in place of a key or a value that was decoded.
pub fn json(decoding: Option<&Decoding>) -> Option<&[u8]> {
    Some(decoding?.json.as_ref().ok()?.as_bytes())
}

/// Writes fields. Their numbers are those in `proto/`.
pub struct Writer<'a> {
    pub buffer: &'a mut Vec<u8>,
    large: Vec<&'a Record>,
    pub splices: Splices,
    spliced_bytes: usize,
}

impl<'a> Writer<'a> {
    pub fn new(buffer: &'a mut Vec<u8>, large: Vec<&'a Record>) -> Self {
        Self {
            buffer,
            large,
            splices: Splices::new(),
            spliced_bytes: 0,
        }
    }

    /// How much has been written, including the parts that are left out of the buffer.
    #[inline]
    pub fn position(&self) -> usize {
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
    pub fn message(&mut self, field: u8, likely_length: usize, content: impl FnOnce(&mut Self)) {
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
    pub fn number(&mut self, field: u8, number: Option<i64>) {
        if let Some(number) = number {
            self.tagged(field << 3, number.cast_unsigned());
        }
    }

    #[inline(always)]
    pub fn bytes(&mut self, field: u8, bytes: &[u8]) {
        self.tagged(field << 3 | 2, bytes.len() as u64);
        self.raw(bytes);
    }

    #[inline(always)]
    pub fn raw(&mut self, bytes: &[u8]) {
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
    pub fn record(&mut self, delivery: Delivery, as_text: bool) {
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
        self.details(delivery);
    }

    /// The fields that few records have.
    #[inline]
    pub fn details(&mut self, delivery: Delivery) {
        if let Some(origin) = delivery.origin {
            self.origin(origin);
        }
        if let Some(decoded) = delivery.record.decoded() {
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
        match json(decoding) {
            Some(json) => self.bytes(field + 1, json),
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
