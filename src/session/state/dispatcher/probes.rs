//! Chooses what a session sends while its circuit is open.
//!
//! Invariant: a probe is one record in an isolated batch, which the session's order allows and
//! whose due time has come. Records that wait take no room from it.

use std::{ops::Bound, time::Instant};

use super::Dispatcher;
use crate::session::state::{
    actions::Actions,
    index::{AssignmentEpoch, RecordKey},
    pace::{Lane, Pace},
    partition::PartitionState,
    partitions::Partitions,
    record::Transition,
};

impl Dispatcher {
    /// Starts no probe once `room` bytes of them are made.
    pub fn probe(
        &mut self,
        now: Instant,
        mut room: usize,
        pace: &mut Pace,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        self.read_ahead(now, partitions, actions);
        while self.may_send(room, &partitions.index)
            && partitions.index.in_flight_count() < self.config.window.max_records
            && let Some((lane, key @ (epoch, offset))) = next_probe(now, pace, partitions)
        {
            let (pending, index) = (&partitions[epoch].pending[offset], &partitions.index);
            if let Some(due) = pending.later_due_time(now, partitions.clock) {
                partitions.transition(now, key, Transition::NotDue(due));
                continue;
            } else if index.in_flight_count() > 0 && !self.fits_window(index, 0, pending.size()) {
                break;
            }
            pace.on_sent(now, lane, key);
            partitions.update(epoch, |state, index| {
                let mut batch = self.new_batch(state, false);
                batch.limit = Some(1);
                batch.add(now, state, index, offset);
                batch.send(state, &mut room, actions);
            });
        }
        pace.sleep(now);
    }

    /// Takes in as many records as may wait outside the window, to find the end of a run of bad ones.
    fn read_ahead(&mut self, now: Instant, partitions: &mut Partitions, actions: &mut Actions) {
        let limits = partitions.hold_limits();
        for epoch in partitions.select(PartitionState::may_send_queued) {
            partitions.update(epoch, |state, index| {
                while state.may_send_queued() {
                    (self.admission).admit(now, (state, index), limits, true, actions);
                }
            });
        }
    }
}

fn next_probe(now: Instant, pace: &Pace, partitions: &Partitions) -> Option<(Lane, RecordKey)> {
    pace.lanes(now).find_map(|lane| {
        let last = pace.last_sent[lane as usize];
        let key = match lane {
            Lane::Untried => newest_untried(last.0, pace, partitions),
            Lane::Failed => next_failed(last, partitions),
        };
        key.map(|key| (lane, key))
    })
}

/// The partitions take turns. What successes have earned goes first to those that are not failing,
/// so that one partition's bad records do not slow the others.
fn newest_untried(
    last: AssignmentEpoch,
    pace: &Pace,
    partitions: &Partitions,
) -> Option<RecordKey> {
    let mut newest = in_turn_after(last, partitions).filter_map(|(epoch, state)| {
        let pending = &state.pending;
        let untried = &pending.by_state.untried_due;
        let offset = match pending.round {
            Some(_) => pending.next_due().filter(|next| untried.contains(next)),
            None => untried.last().copied(),
        };
        Some((epoch, offset?))
    });
    let first = newest.next()?;
    let is_fit =
        |(epoch, _): &RecordKey| pace.credit(Lane::Untried) == 0 || !pace.failing.contains(epoch);
    std::iter::once(first)
        .chain(newest)
        .find(is_fit)
        .or(Some(first))
}

/// The records take turns, so that a bad one cannot hide the end of an outage.
fn next_failed((last_epoch, last_offset): RecordKey, partitions: &Partitions) -> Option<RecordKey> {
    let first_after = |(epoch, state): (AssignmentEpoch, &PartitionState), after: i64| {
        let pending = &state.pending;
        let later = (Bound::Excluded(after), Bound::Unbounded);
        let lists = [&pending.by_state.failed_due, &pending.by_state.retry_due];
        let offset = *lists.iter().filter_map(|it| it.range(later).next()).min()?;
        (pending.round.is_none() || pending.next_due() == Some(offset)).then_some((epoch, offset))
    };
    let last = (partitions.get(last_epoch)).filter(|state| state.may_send());
    let rest_of_last = last.and_then(|state| first_after((last_epoch, state), last_offset));
    rest_of_last
        .or_else(|| in_turn_after(last_epoch, partitions).find_map(|it| first_after(it, -1)))
}

/// The partitions that may send, after `last` and then from the beginning.
fn in_turn_after(
    last: AssignmentEpoch,
    partitions: &Partitions,
) -> impl Iterator<Item = (AssignmentEpoch, &PartitionState)> {
    let first = AssignmentEpoch(last.0 + 1);
    (partitions.range(first..).chain(partitions.range(..first)))
        .filter(|(_, state)| state.may_send())
}
