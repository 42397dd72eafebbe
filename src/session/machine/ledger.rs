//! The records that are out with the client, by id.

use std::{collections::BTreeMap, time::Instant};

use super::Tenure;

pub struct Sent {
    pub tenure: Tenure,
    pub offset: i64,
    pub bytes: usize,
    pub at: Instant,
}

#[derive(Default)]
pub struct Ledger {
    /// Holds only what an ack can still settle, so the window bounds it.
    out: BTreeMap<u64, Sent>,
    /// The sum over `out`.
    bytes: usize,
    last_id: u64,
}

impl Ledger {
    pub fn len(&self) -> usize {
        self.out.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    pub fn oldest(&self) -> Option<&Sent> {
        self.out.values().next()
    }

    /// Returns the record's id.
    pub fn enter(&mut self, sent: Sent) -> u64 {
        self.last_id += 1;
        self.bytes += sent.bytes;
        self.out.insert(self.last_id, sent);
        self.last_id
    }

    pub fn take(&mut self, id: u64) -> Option<Sent> {
        self.out
            .remove(&id)
            .inspect(|sent| self.bytes -= sent.bytes)
    }

    /// Takes the oldest record, if its id is at most `id`.
    pub fn take_through(&mut self, id: u64) -> Option<Sent> {
        let oldest = self.out.first_entry().filter(|entry| *entry.key() <= id)?;
        Some(oldest.remove()).inspect(|sent| self.bytes -= sent.bytes)
    }

    /// After this, acks of these partitions move nothing.
    pub fn forget(&mut self, is_gone: impl Fn(Tenure) -> bool) {
        self.out.retain(|_, sent| !is_gone(sent.tenure));
        self.bytes = self.out.values().map(|sent| sent.bytes).sum();
    }
}
