//! The order of each key's pending records, for `one_per_key`.

use std::collections::{HashMap, VecDeque};

use crate::model::Record;

/// The offsets of each key's pending records, in order.
#[derive(Default)]
pub struct Keys(HashMap<Box<[u8]>, VecDeque<i64>>);

impl Keys {
    #[inline]
    pub fn is_taken(&self, record: &Record) -> bool {
        !self.0.is_empty() && record.key().is_some_and(|key| self.0.contains_key(key))
    }

    pub fn add(&mut self, record: &Record) {
        if let Some(key) = record.key() {
            let offsets = self.0.entry(key.into()).or_default();
            offsets.push_back(record.position.offset);
        }
    }

    /// Returns the offset of the record that is now the oldest with that key.
    #[inline]
    pub fn remove(&mut self, record: &Record) -> Option<i64> {
        if self.0.is_empty() {
            return None;
        }
        let key = record.key()?;
        let offsets = self.0.get_mut(key)?;
        offsets.remove(offsets.binary_search(&record.position.offset).ok()?);
        let next = offsets.front().copied();
        if next.is_none() {
            self.0.remove(key);
        }
        next
    }
}
