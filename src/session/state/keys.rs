//! The order of each key's pending records, for `one_per_key`.

use std::collections::{HashMap, VecDeque, hash_map::Entry};

use twox_hash::XxHash64;

use crate::model::Record;

/// By a hash of the key, which saves a copy. Keys that collide only wait for each other.
#[derive(Default)]
pub struct Keys(HashMap<u64, Offsets>);

/// Of one key's pending records, in order. Most keys have one, which then takes no allocation.
struct Offsets {
    oldest: i64,
    later: VecDeque<i64>,
}

fn hash(record: &Record) -> Option<u64> {
    Some(XxHash64::oneshot(0, record.key()?))
}

impl Keys {
    #[inline]
    pub fn is_taken(&self, record: &Record) -> bool {
        !self.0.is_empty() && hash(record).is_some_and(|hash| self.0.contains_key(&hash))
    }

    pub fn add(&mut self, record: &Record) {
        let offset = record.position.offset;
        if let Some(hash) = hash(record) {
            (self.0.entry(hash))
                .and_modify(|offsets| offsets.later.push_back(offset))
                .or_insert(Offsets {
                    oldest: offset,
                    later: VecDeque::new(),
                });
        }
    }

    /// Returns the offset of the record that is now the oldest with that key.
    #[inline]
    pub fn remove(&mut self, record: &Record) -> Option<i64> {
        if self.0.is_empty() {
            return None;
        }
        let Entry::Occupied(mut entry) = self.0.entry(hash(record)?) else {
            return None;
        };
        let Offsets { oldest, later } = entry.get_mut();
        if *oldest != record.position.offset {
            later.remove(later.binary_search(&record.position.offset).ok()?);
        } else if let Some(next) = later.pop_front() {
            *oldest = next;
        } else {
            entry.remove();
            return None;
        }
        Some(*oldest)
    }
}
