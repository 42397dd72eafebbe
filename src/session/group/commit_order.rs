//! Keeps a commit that had no answer from being stored after a later one. Does no I/O.
//!
//! A coordinator that stalls still has the requests that were given up, each from a connection of
//! its own, and takes them in any order.
//!
//! Invariant: offsets whose commit had no answer are sent again, and stored, before newer ones.

use std::collections::BTreeSet;

use crate::model::{StoredOffset, StoredOffsets, TopicPartition};

pub type Offsets = Vec<(TopicPartition, StoredOffset)>;

#[derive(Default)]
pub struct CommitOrder {
    /// What was sent since the coordinator last answered.
    unanswered: StoredOffsets,
    /// Waits while those are sent again.
    waiting: Offsets,
}

impl CommitOrder {
    /// Returns what to send first.
    pub fn begin(&mut self, offsets: Offsets) -> Offsets {
        let earlier = |(partition, new): &(TopicPartition, StoredOffset)| {
            let old = self.unanswered.get(partition)?;
            (old.position.offset <= new.position.offset && old != new)
                .then(|| (partition.clone(), old.clone()))
        };
        let earlier = Offsets::from_iter(offsets.iter().filter_map(earlier));
        if earlier.is_empty() {
            self.waiting.clear();
            self.unanswered.extend(offsets.iter().cloned());
            return offsets;
        }
        self.waiting = offsets;
        earlier
    }

    /// Returns what is left to send, if the request was stored.
    pub fn on_answer(&mut self, is_stored: bool) -> Option<Offsets> {
        self.unanswered.clear();
        let waiting = std::mem::take(&mut self.waiting);
        (is_stored && !waiting.is_empty()).then(|| self.begin(waiting))
    }

    /// Another member may commit these next.
    pub fn on_revoked(&mut self, partitions: &[TopicPartition]) {
        let revoked = BTreeSet::from_iter(partitions);
        self.unanswered
            .retain(|partition, _| !revoked.contains(partition));
        self.waiting
            .retain(|(partition, _)| !revoked.contains(partition));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::FetchPosition;

    fn at(offsets: &[i64]) -> Offsets {
        let stored = |(index, &offset)| {
            let position = FetchPosition::at(offset);
            let metadata = Vec::new();
            (
                TopicPartition::new("orders", index),
                StoredOffset { position, metadata },
            )
        };
        (0..).zip(offsets).map(stored).collect()
    }

    #[test]
    fn higher_offsets_wait_until_the_unanswered_ones_are_stored() {
        let mut order = CommitOrder::default();
        assert_eq!(order.begin(at(&[10, 10])), at(&[10, 10]));
        // The second partition has had a Seek back.
        assert_eq!(order.begin(at(&[20, 5])), at(&[10]));
        assert_eq!(order.begin(at(&[30, 6])), at(&[10]));
        assert_eq!(order.on_answer(true), Some(at(&[30, 6])));
        assert_eq!(order.on_answer(true), None);
        assert_eq!(order.begin(at(&[40, 7])), at(&[40, 7]));
    }

    #[test]
    fn nothing_is_sent_for_a_revoked_partition_or_after_a_refusal() {
        for is_stored in [true, false] {
            let mut order = CommitOrder::default();
            order.begin(at(&[10, 10]));
            order.begin(at(&[20, 20]));
            order.on_revoked(&[TopicPartition::new("orders", 1)]);
            assert_eq!(order.on_answer(is_stored), is_stored.then(|| at(&[20])));
        }
    }
}
