//! Encodes Subscribe's responses. A batch goes from Kafka's encoding straight into protobuf's,
//! in one pass, since building `v1::ConsumedRecord`s first would take much of the server's time.
//!
//! Invariant: the bytes are those that prost gives for the same message.

mod packed;
#[cfg(test)]
mod tests;
mod writer;

use bytes::{BufMut, Bytes};
use prost::Message;
use writer::Writer;

use crate::{
    api::v1::{self, subscribe_response::Event},
    session,
};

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
    pub form: Form,
}

/// How a session's records are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Bytes,
    /// Bytes that are valid UTF-8 are sent as text.
    Text,
    Packed,
}

impl Form {
    pub fn of(open: &v1::Open) -> Self {
        match (open.packed, open.text) {
            (true, _) => Self::Packed,
            (false, true) => Self::Text,
            (false, false) => Self::Bytes,
        }
    }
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
        let mut writer = Writer::new(buffer, large);
        writer.message(4, batch.bytes, |writer| {
            writer.bytes(1, batch.partition.topic.as_bytes());
            writer.number(2, Some(batch.partition.index.into()));
            let mut epoch = None;
            batch.deliveries().for_each(|delivery| {
                let record = delivery.record;
                epoch = epoch.max(record.position.leader_epoch);
                if self.form != Form::Packed {
                    let likely_length = record.size() - UNUSED_FRAMING;
                    writer.message(3, likely_length, |writer| {
                        writer.record(delivery, self.form == Form::Text)
                    });
                }
            });
            writer.number(4, epoch.map(Into::into));
            writer.number(5, batch.is_isolated.then_some(1));
            writer.number(6, batch.round.map(|round| round as i64));
            writer.number(7, batch.is_urgent.then_some(1));
            if !batch.receipt.is_empty() {
                writer.bytes(8, &batch.receipt);
            }
            if self.form == Form::Packed {
                writer.message(9, batch.bytes, |writer| writer.packed(batch));
            }
            writer.number(10, batch.overtakes.then_some(1));
        });
        let length = (writer.position() - start) as u32;
        writer.buffer[start - size_of::<u32>()..start].copy_from_slice(&length.to_be_bytes());
        writer.splices
    }
}
