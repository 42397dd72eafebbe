//! Closes a session's circuit when its breaker allows that, and tells the client of each change.

use std::time::{Duration, Instant};

use super::{
    SessionState,
    breaker::Closing,
    outage::Waiting,
    partitions::Partitions,
    record::{RecordState, Transition},
};
use crate::{model::Reason, session::api::Notice};

/// When only new records have succeeded, those that have failed wait this long. If the circuit has
/// closed by mistake, new records open it again before the others lose attempts.
const CONFIRMATION_TIME: Duration = Duration::from_secs(1);

impl SessionState {
    pub(super) fn review_circuit(&mut self, now: Instant) {
        // A drain removes failed records, and its last commit must still say that the circuit is open.
        if self.failures.breaker.open_since().is_some() && !self.has_drains() && !self.is_closing()
        {
            self.close_circuit_if_well(now);
        }
        let is_open = self.failures.breaker.open_since().is_some();
        if is_open && !std::mem::replace(&mut self.has_announced_outage, true) {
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
            Some(Closing::OthersSucceed) => {
                postpone_failed(now, partitions);
                "new records succeed, so those that keep failing lose attempts again"
            }
        };
        partitions.has_changed = true;
        if std::mem::take(&mut self.has_announced_outage) {
            let problem = Reason::CircuitClosed.because(format!("the outage is over: {cause}"));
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
