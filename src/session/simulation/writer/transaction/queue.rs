//! What the worker and the ledger import from `kafka/transaction/queue.rs`, which encodes batches.

use std::collections::BTreeMap;

use crate::{
    kafka::Error,
    model::{NewRecord, TopicPartition},
};

pub struct Placed {
    pub unit: usize,
    pub partition: TopicPartition,
    pub record: NewRecord,
}

pub type Refusals = BTreeMap<usize, Error>;

/// The simulated link measures its room in units, so that a write of a few records takes several rounds.
pub fn count_fitting(records: &[Placed], room: usize) -> usize {
    let units = records.chunk_by(|a, b| a.unit == b.unit);
    units.take(room).map(<[Placed]>::len).sum()
}
