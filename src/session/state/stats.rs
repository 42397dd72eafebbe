//! What a session reports of its progress.

use std::time::Instant;

use super::{SessionState, operator::nack_reason};
use crate::{
    model::{FetchPosition, TopicPartition},
    session::api::NackReason,
};

/// For ListSessions.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub delivered: u64,
    pub unacked: usize,
    pub oldest_unacked: Option<(TopicPartition, i64, Instant)>,
    /// Why that record last failed.
    pub last_nack_reason: Option<NackReason>,
    pub waiting_retries: usize,
    /// In milliseconds since 1970.
    pub next_retry_ms: Option<i64>,
    /// Since when the circuit is open, likewise.
    pub circuit_open_ms: Option<i64>,
}

/// How far a session has got in a partition.
#[derive(Clone, Copy, Debug)]
pub struct LastProgress {
    /// Every record before it is settled.
    pub position: FetchPosition,
    /// The group's offset at that time.
    pub committed: Option<i64>,
}

impl SessionState {
    pub fn last_progress(&self) -> impl Iterator<Item = (&TopicPartition, LastProgress)> {
        self.partitions.iter().map(|(_, state)| {
            let committed = state.committed.map(|(offset, _)| offset);
            let progress = LastProgress {
                // What a transaction has not committed goes with its partition.
                position: match committed.filter(|_| self.config.is_transactional) {
                    Some(offset) => FetchPosition::at(offset),
                    None => state.commit_position(),
                },
                committed,
            };
            (&state.id.name, progress)
        })
    }

    pub fn stats(&self) -> Stats {
        let index = &self.partitions.index;
        let oldest = self
            .partitions
            .oldest_in_flight()
            .into_iter()
            .chain(index.failed.first().copied())
            .min();
        let oldest =
            oldest.map(|(since, (epoch, offset))| (&self.partitions[epoch], offset, since));
        Stats {
            delivered: index.last_id,
            unacked: match &self.locks {
                Some(locks) => locks.count(),
                None => index.window_records + index.failed_outside_window,
            },
            circuit_open_ms: (self.failures.breaker.open_since())
                .map(|since| self.partitions.clock.millis_at(since)),
            waiting_retries: index.backoffs.len(),
            next_retry_ms: (index.backoffs.first())
                .map(|&(due, _)| self.partitions.clock.millis_at(due)),
            last_nack_reason: oldest.and_then(|(state, offset, _)| nack_reason(state, offset)),
            oldest_unacked: oldest
                .map(|(state, offset, since)| (state.id.name.clone(), offset, since)),
        }
    }
}
