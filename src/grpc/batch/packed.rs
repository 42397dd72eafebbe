//! Writes a batch's records as `Batch.packed`, whose layout is in `docs/writing-a-client.md`.

use bytes::BufMut;

use super::writer::{Writer, json};
use crate::{
    model::packed::{BATCH_HEAD_BYTES, NULL},
    session::{Batch, Delivery},
};

const RECORD_HEAD_BYTES: usize = 32;

fn length(bytes: Option<&[u8]>) -> [u8; 4] {
    bytes.map_or(NULL, |it| it.len() as i32).to_le_bytes()
}

impl Writer<'_> {
    /// A batch's delivery ids are consecutive.
    pub fn packed(&mut self, batch: &Batch) {
        let (at, start) = (self.buffer.len(), self.position());
        let count: usize = batch.parts.iter().map(|part| part.records.len()).sum();
        self.buffer.put_u32_le(0);
        self.buffer.put_u32_le(count as u32);
        let first_id = batch.parts.first().map_or(0, |part| part.first_id);
        debug_assert!((batch.deliveries().zip(first_id..)).all(|(it, id)| it.id == id));
        self.buffer.put_u64_le(first_id);
        self.buffer.put_bytes(0, count * size_of::<u32>());
        let mut entry = at + BATCH_HEAD_BYTES;
        batch.deliveries().for_each(|delivery| {
            self.packed_record(delivery);
            self.set(entry, self.position() - start);
            entry += size_of::<u32>();
        });
        self.set(at, self.checksum(at + size_of::<u32>()) as usize);
    }

    #[inline]
    fn packed_record(&mut self, delivery: Delivery) {
        let record = delivery.record;
        let (mut key, mut value, headers) = record.parts();
        if let Some(decoded) = record.decoded() {
            key = json(decoded.key.as_ref()).or(key);
            value = json(decoded.value.as_ref()).or(value);
        }
        let mut head = [0; RECORD_HEAD_BYTES];
        head[..8].copy_from_slice(&record.position.offset.to_le_bytes());
        head[8..16].copy_from_slice(&record.timestamp_ms.unwrap_or(NULL.into()).to_le_bytes());
        head[16..20].copy_from_slice(&delivery.retries.to_le_bytes());
        head[20..24].copy_from_slice(&length(key));
        head[24..28].copy_from_slice(&length(value));
        self.buffer.extend_from_slice(&head);
        let details_length_at = self.buffer.len() - size_of::<u32>();
        self.raw(key.unwrap_or_default());
        self.raw(value.unwrap_or_default());
        let details_start = self.position();
        self.details(delivery);
        self.set(details_length_at, self.position() - details_start);
        for (name, value) in headers {
            (self.buffer).extend_from_slice([length(Some(name)), length(value)].as_flattened());
            self.raw(name);
            self.raw(value.unwrap_or_default());
        }
    }

    #[inline]
    fn set(&mut self, at: usize, number: usize) {
        self.buffer[at..][..size_of::<u32>()].copy_from_slice(&(number as u32).to_le_bytes());
    }

    /// Of all that was written from `at` on. The parts of large records all lie there.
    fn checksum(&self, mut at: usize) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for (splice_at, part) in &self.splices {
            hasher.update(&self.buffer[at..*splice_at]);
            hasher.update(part);
            at = *splice_at;
        }
        hasher.update(&self.buffer[at..]);
        hasher.finalize()
    }
}
