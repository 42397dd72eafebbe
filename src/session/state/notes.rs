//! What each commit tells the lag monitor of why a partition's offset stays, and of its failures.

use std::time::Instant;

use super::{
    clock::WallClock, index::RecordIndex, partition::PartitionState, partitions::Partitions,
    pending::Pending, record::RecordState,
};
use crate::{
    model::SessionNotes,
    session::api::{DeliveryConfig, RetrySchedule},
};

/// Without `max_attempts`, a record that fails more often than this and its `backoff` is stuck.
const EXPECTED_ATTEMPTS: u32 = 10;
const DEAD_LETTERS_SHOWN_MS: i64 = 3_600_000;

pub struct NoteWriter {
    config: DeliveryConfig,
    expected_attempts: u32,
}

impl NoteWriter {
    pub fn new(config: DeliveryConfig, schedule: &RetrySchedule) -> Self {
        let steps = schedule.0.len() as u32;
        Self {
            config,
            expected_attempts: config.max_attempts.unwrap_or(EXPECTED_ATTEMPTS.max(steps)),
        }
    }

    /// For every partition, in order.
    pub fn notes(
        &self,
        now: Instant,
        outage_since: Option<Instant>,
        partitions: &Partitions,
    ) -> Vec<SessionNotes> {
        let (index, clock) = (&partitions.index, partitions.clock);
        let own = |state| self.busy_until(state, index);
        // A partition that waits for room is as busy as those that fill the window.
        let is_full = partitions.is_window_full();
        let shared = partitions
            .iter()
            .filter(|_| is_full)
            .filter_map(|(_, state)| own(state))
            .max();
        let notes = |(_, state): (_, &PartitionState)| {
            let has_window = state.pending.oldest().is_some_and(Pending::is_in_window);
            let busy_until = self
                .busy_until(state, index)
                .or(shared.filter(|_| !has_window && state.may_send()));
            let is_affected = state.pending.count() > 0 || state.is_final && state.has_outage_mark;
            SessionNotes {
                circuit_open_ms: outage_since
                    .filter(|_| is_affected)
                    .map(|since| clock.millis_at(since)),
                ..of_partition(
                    now,
                    clock,
                    state,
                    busy_until.filter(|_| outage_since.is_none()),
                )
            }
        };
        partitions.iter().map(notes).collect()
    }

    fn busy_until(&self, state: &PartitionState, index: &RecordIndex) -> Option<Instant> {
        let window = self.config.window;
        let oldest = match state.pending.oldest()? {
            Pending::InRun(run, _) => {
                return (window.has_own_ack_timeout).then(|| run.sent_at + window.ack_timeout);
            }
            Pending::Own(oldest) => oldest,
        };
        match oldest.state() {
            _ if oldest.retry.attempts > self.expected_attempts => None,
            RecordState::Backoff(due) => oldest.failure.as_ref().and(Some(due)),
            RecordState::InFlight(id) => {
                let sent = index.in_flight().get(&id)?;
                // A record that has broken a stream before may be hanging its worker again.
                let is_expected =
                    window.has_own_ack_timeout && oldest.retry.disconnects == Default::default();
                (is_expected || sent.timer_start > sent.sent_at)
                    .then(|| sent.timer_start + window.ack_timeout)
            }
            _ => None,
        }
    }
}

fn of_partition(
    now: Instant,
    clock: WallClock,
    state: &PartitionState,
    busy_until: Option<Instant>,
) -> SessionNotes {
    let now_ms = clock.millis_at(now);
    SessionNotes {
        circuit_open_ms: None,
        retry_backlog: state.is_retry.then(|| state.retry_backlog(clock)),
        // In whole seconds, so that the clocks' drift causes no commit.
        busy_until_ms: busy_until.map(|until| (clock.millis_at(until) / 1000 + 1) * 1000),
        dead_letters: Some(state.dead_letters)
            .filter(|dead| dead.count > 0 && now_ms - dead.last_ms < DEAD_LETTERS_SHOWN_MS),
    }
}
