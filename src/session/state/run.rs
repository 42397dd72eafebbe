//! A run is a series of records of one partition that were sent together, each for the first time.
//!
//! Most records are simply acked, so a run keeps one flag for each and nothing more. A record that
//! needs more, because it is nacked, extended or slow, leaves its run for a state of its own.

use std::{sync::Arc, time::Instant};

use crate::model::Record;

pub struct Run {
    /// The batch on its way to the client shares these.
    pub records: Arc<[Record]>,
    pub first_id: u64,
    /// How many records of the partition left its queue before the first of these.
    pub first_sequence: u64,
    pub sent_at: Instant,
    /// Whether each record is still in flight as part of the run.
    is_open: Vec<bool>,
    /// Every record before this place has left the run.
    first_open: usize,
}

impl Run {
    pub fn new(now: Instant, records: Arc<[Record]>, first_id: u64, first_sequence: u64) -> Self {
        Self {
            is_open: vec![true; records.len()],
            records,
            first_id,
            first_sequence,
            sent_at: now,
            first_open: 0,
        }
    }

    /// The place of the first record that is still in the run.
    #[inline]
    pub fn first(&self) -> Option<usize> {
        (self.first_open < self.is_open.len()).then_some(self.first_open)
    }

    pub fn places(&self) -> impl Iterator<Item = usize> {
        (self.first_open..self.is_open.len()).filter(|&place| self.is_open[place])
    }

    pub fn offset(&self, place: usize) -> i64 {
        self.records[place].position.offset
    }

    #[inline]
    pub fn id(&self, place: usize) -> u64 {
        self.first_id + place as u64
    }

    /// Unset unless the delivery is still in the run.
    #[inline]
    pub fn place_of_id(&self, id: u64) -> Option<usize> {
        let place = id.checked_sub(self.first_id)? as usize;
        self.is_open.get(place)?.then_some(place)
    }

    /// Unset unless the record is still in the run.
    pub fn place_of_offset(&self, offset: i64) -> Option<usize> {
        let place = (self.records).binary_search_by_key(&offset, |record| record.position.offset);
        place.ok().filter(|&place| self.is_open[place])
    }

    #[inline]
    pub fn remove(&mut self, place: usize) -> &Record {
        self.is_open[place] = false;
        while self.is_open.get(self.first_open) == Some(&false) {
            self.first_open += 1;
        }
        &self.records[place]
    }
}
