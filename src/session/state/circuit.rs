//! Closes a session's circuit when its breaker allows that, and tells the client of each change.

use std::time::{Duration, Instant};

use super::{
    SessionState,
    actions::Action,
    breaker::Closing,
    outage::Waiting,
    pace::LONGEST_PROBE_INTERVAL,
    partitions::Partitions,
    record::{RecordState, Transition},
};
use crate::{
    model::{Reason, TopicPartition},
    session::api::Notice,
};

/// When only new records have succeeded, those that have failed wait this long. If the circuit has
/// closed by mistake, new records open it again before the others lose attempts.
const CONFIRMATION_TIME: Duration = Duration::from_secs(1);

/// The least time between two lookups of the group's commits.
const GROUP_LOOKUP_INTERVAL: Duration = Duration::from_millis(200);

impl SessionState {
    /// `marked` has the source partitions whose commits say that a circuit is open. It is unset if
    /// Kafka did not answer.
    pub fn on_group_outages(&mut self, now: Instant, marked: Option<Vec<TopicPartition>>) {
        if let Some(marked) = marked {
            let is_open = marked.iter().any(|partition| !self.owns(partition));
            (self.failures.breaker).on_group_outage(now, is_open, self.partitions.index.last_id);
        }
        let interval = match self.failures.breaker.open_since() {
            Some(_) => LONGEST_PROBE_INTERVAL,
            None => GROUP_LOOKUP_INTERVAL,
        };
        self.next_group_lookup = Some(now + interval);
    }

    pub(super) fn circuit_deadline(&self) -> Option<Instant> {
        let breaker = &self.failures.breaker;
        let lookup = self.next_group_lookup.filter(|_| breaker.follows_group());
        lookup.into_iter().chain(breaker.deadline()).min()
    }

    pub(super) fn review_circuit(&mut self, now: Instant) {
        // A drain removes failed records, and its last commit must still say that the circuit is open.
        if self.failures.breaker.open_since().is_some() && !self.has_drains() && !self.is_closing()
        {
            self.close_circuit_if_well(now);
        }
        let is_open = self.failures.breaker.open_since().is_some();
        if self.next_group_lookup.is_some_and(|due| now >= due)
            && self.failures.breaker.take_question()
        {
            self.next_group_lookup = None;
            self.actions.push(Action::FindGroupOutages);
        }
        if is_open && !std::mem::replace(&mut self.has_announced_outage, true) {
            // Members that have only retries learn of the outage from this commit.
            self.committer.is_urgent = true;
            self.partitions.end_old_runs(0);
            self.actions
                .notify(Notice::general(Reason::CircuitOpened.because(
                "most records fail, so this counts as an outage: records are now tried one at a \
                 time, and lose no attempts",
            )));
        }
    }

    fn close_circuit_if_well(&mut self, now: Instant) {
        let partitions = &mut self.partitions;
        let is_idle =
            partitions.index.window_records + partitions.held_bytes + partitions.queued_bytes == 0;
        let waiting = Waiting {
            failed: partitions.index.failed.len(),
            oldest_id: partitions.index.in_flight().keys().next().copied(),
            untried: partitions.index.untried_due,
            held_back: partitions.iter().map(|(_, state)| state.held_back()).sum(),
        };
        let cause = match self.failures.breaker.close_if_well(waiting, is_idle) {
            None => return,
            Some(Closing::Recovered) => "records that had failed now succeed",
            Some(Closing::NoFailedRecord) => "no record that has failed is left",
            Some(Closing::GroupIsWell) => "no other member of the group reports an outage",
            Some(Closing::OthersSucceed) => {
                postpone_failed(now, partitions);
                "other records succeed"
            }
        };
        partitions.has_changed = true;
        if std::mem::take(&mut self.has_announced_outage) {
            let problem = Reason::CircuitClosed
                .because(format!("failures count as attempts again, since {cause}"));
            self.actions.notify(Notice::general(problem));
        }
    }
}

fn postpone_failed(now: Instant, partitions: &mut Partitions) {
    for (_, key @ (epoch, offset)) in partitions.index.failed.clone() {
        if partitions[epoch].pending[offset].state() == RecordState::Due {
            partitions.transition(now, key, Transition::Postponed(now + CONFIRMATION_TIME));
        }
    }
}
