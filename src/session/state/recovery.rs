//! Gives the window first to the records that the last owner left unsettled.
//!
//! Otherwise a partition with a backlog would fill it, and those records would be late.

use std::time::{Duration, Instant};

use super::{
    partition::{PartitionState, Status},
    partitions::{Epochs, Partitions},
};

/// The longest that partitions wait for others, whose leaders may be down.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Recovery {
    epochs: Epochs,
    pub deadline: Option<Instant>,
}

impl Recovery {
    /// For partitions that were assigned together.
    pub fn begin(&mut self, now: Instant, mut epochs: Epochs, partitions: &mut Partitions) {
        epochs.retain(|&epoch| !partitions[epoch].is_retry);
        if epochs.len() < 2
            || !epochs
                .iter()
                .any(|&epoch| has_retries_ahead(&partitions[epoch]))
        {
            return;
        }
        for &epoch in &epochs {
            partitions.update(epoch, |state, _| match has_retries_ahead(state) {
                true => state.is_recovering = true,
                false => state.status = Status::Deferred,
            });
        }
        self.epochs.extend(epochs);
        self.deadline.get_or_insert(now + TIMEOUT);
    }

    pub fn advance(&mut self, now: Instant, partitions: &mut Partitions) {
        let mut states = self
            .epochs
            .iter()
            .filter_map(|&epoch| partitions.get(epoch));
        let is_over = |deadline: &mut Instant| now >= *deadline || !states.any(has_retries_ahead);
        if self.deadline.take_if(is_over).is_none() {
            return;
        }
        for epoch in std::mem::take(&mut self.epochs) {
            if partitions.get(epoch).is_some() {
                partitions.update(epoch, |state, _| {
                    state.is_recovering = false;
                    if state.status == Status::Deferred {
                        state.status = Status::Fetching;
                    }
                });
            }
        }
    }
}

fn has_retries_ahead(state: &PartitionState) -> bool {
    state.is_fetching() && state.next_queued().offset < state.inherited.retries_end()
}
