//! Tells a client how far its session has got, where batches alone would not.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{actions::Actions, partition::Status, partitions::Partitions};
use crate::session::api::Event;

const INTERVAL: Duration = Duration::from_millis(250);

pub struct ProgressReporter {
    is_enabled: bool,
    /// A position may have moved since the last report.
    pub has_moved: bool,
    last_id_seen: u64,
    not_before: Instant,
}

impl ProgressReporter {
    pub fn new(now: Instant, is_enabled: bool) -> Self {
        Self {
            is_enabled,
            has_moved: false,
            last_id_seen: 0,
            not_before: now,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        (self.is_enabled && self.has_moved).then_some(self.not_before)
    }

    pub fn advance(&mut self, now: Instant, partitions: &mut Partitions, actions: &mut Actions) {
        let last_id = partitions.index.last_id;
        self.has_moved |= std::mem::replace(&mut self.last_id_seen, last_id) != last_id;
        if self.deadline().is_some_and(|due| now >= due) {
            self.report(now, partitions, actions);
        }
    }

    pub fn report(&mut self, now: Instant, partitions: &mut Partitions, actions: &mut Actions) {
        if !self.is_enabled {
            return;
        }
        self.has_moved = false;
        self.not_before = now + INTERVAL;
        let mut positions = BTreeMap::new();
        let mut remaining = 0;
        for state in partitions.commit_states().values_mut() {
            if state.is_retry || state.is_seeking || state.status == Status::Revoking {
                continue;
            }
            let position = state.first_unsent();
            remaining += (state.end_offset - position.offset).max(0);
            if std::mem::replace(&mut state.reported_offset, position.offset) != position.offset {
                positions.insert(state.id.clone(), position);
            }
        }
        if !positions.is_empty() {
            actions.send(Event::Progress {
                positions,
                remaining,
            });
        }
    }
}
