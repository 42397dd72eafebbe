//! The records that the next commit must hold. Does no I/O.
//!
//! Invariant: a write becomes part of a commit only when the session settles its inputs. An abort
//! drops what is settled, and the session reads those inputs again.

use super::queue::Placed;

#[derive(Default)]
pub struct Ledger {
    /// The writes whose inputs the session has settled since the last commit or abort.
    kept: Vec<Vec<Placed>>,
    /// What the last write has stored, until the session says which units it keeps.
    unsettled: Vec<Placed>,
}

impl Ledger {
    pub fn kept(&self) -> &[Vec<Placed>] {
        &self.kept
    }

    pub fn on_written(&mut self, records: Vec<Placed>) {
        self.unsettled = records;
    }

    /// Returns whether the transaction holds a record that is not kept.
    pub fn keep(&mut self, is_kept: &[bool]) -> bool {
        let mut records = std::mem::take(&mut self.unsettled);
        let count = records.len();
        records.retain(|placed| is_kept[placed.unit]);
        let has_dropped = records.len() < count;
        if !records.is_empty() {
            self.kept.push(records);
        }
        has_dropped
    }

    /// By a commit or an abort.
    pub fn on_ended(&mut self) {
        self.kept.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{NewRecord, TopicPartition};

    /// One unit for each of these partitions.
    fn write(ledger: &mut Ledger, partitions: &[i32]) {
        let placed = |(unit, &index)| Placed {
            unit,
            partition: TopicPartition::new("output", index),
            record: NewRecord {
                key: None,
                value: None,
                headers: Vec::new(),
                partition: None,
                timestamp_ms: None,
            },
        };
        ledger.on_written(partitions.iter().enumerate().map(placed).collect());
    }

    fn kept(ledger: &Ledger) -> Vec<i32> {
        let records = ledger.kept().iter().flatten();
        records.map(|placed| placed.partition.index).collect()
    }

    #[test]
    fn an_abort_drops_only_what_is_settled() {
        let mut ledger = Ledger::default();
        write(&mut ledger, &[0]);
        assert!(!ledger.keep(&[true]));
        write(&mut ledger, &[1, 2]);
        ledger.on_ended();
        assert!(ledger.keep(&[false, true]));
        assert_eq!(kept(&ledger), [2]);
    }

    #[test]
    fn a_write_that_never_began_takes_nothing_from_the_one_before() {
        let mut ledger = Ledger::default();
        write(&mut ledger, &[0, 1]);
        ledger.keep(&[true, true]);
        assert!(!ledger.keep(&[false]));
        assert_eq!(kept(&ledger), [0, 1]);
    }
}
