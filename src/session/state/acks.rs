//! What becomes of records in flight: acks, nacks, timeouts and disconnects.
//!
//! Invariant: an answer for a delivery that is no longer in flight changes nothing.

use std::time::Instant;

use super::{index::RecordIndex, partitions::Partitions, record::Transition};
use crate::{
    model::{Problem, Reason},
    session::api::{DeliveryConfig, Nack},
};

pub struct Acks {
    config: DeliveryConfig,
    /// The last delivery id that the client can have received.
    received_id: u64,
}

impl Acks {
    pub fn new(config: DeliveryConfig) -> Self {
        Self {
            config,
            received_id: 0,
        }
    }

    pub fn on_written(&mut self, now: Instant, id: u64, partitions: &mut Partitions) {
        self.received_id = id;
        if self.config.auto_ack {
            ack_through(now, id, partitions);
        }
    }

    pub fn ack(
        now: Instant,
        ids: &[u64],
        through: u64,
        partitions: &mut Partitions,
    ) -> Result<(), Problem> {
        let named = ids.iter().copied().chain((through > 0).then_some(through));
        partitions.index.check_sent("Ack", named)?;
        for &id in ids {
            if let Some(key) = partitions.index.in_flight(id) {
                partitions.settle(now, key);
            }
        }
        ack_through(now, through, partitions);
        Ok(())
    }

    /// Returns how many of its ids were in flight.
    pub fn nack(
        &self,
        now: Instant,
        nack: &Nack,
        partitions: &mut Partitions,
    ) -> Result<u64, Problem> {
        if self.config.auto_ack {
            let fault = "with ACK_MODE_AUTO a record is acked once it is sent";
            return Err(Problem::invalid("nack", fault));
        } else if nack.dead_letter && self.config.max_attempts.is_none() {
            let fault = "the session has no `retry.dead_letter_topic`";
            return Err(Problem::invalid("nack.dead_letter", fault));
        }
        (partitions.index).check_sent("Nack", nack.ids.iter().copied())?;
        let mut count = 0;
        for &id in &nack.ids {
            if let Some(key @ (epoch, offset)) = partitions.index.in_flight(id) {
                count += 1;
                partitions.transition(
                    now,
                    key,
                    Transition::Nacked(nack.reason.clone(), nack.delay),
                );
                let attempts = partitions[epoch].pending[offset].attempts;
                if nack.dead_letter || self.config.is_out_of_attempts(attempts) {
                    partitions.transition(now, key, Transition::DeadLetter(nack.reason.clone()));
                }
            }
        }
        Ok(count)
    }

    /// Handles a client disconnect. Any record that the client had may be the cause, so the
    /// final commit's metadata lists them all. Only one that it had alone loses an attempt.
    pub fn cancel_all(&self, now: Instant, partitions: &mut Partitions) {
        let was_received = |id| id <= self.received_id;
        let received = (partitions.index.in_flight_from(0)).filter(|&(id, _)| was_received(id));
        let is_alone = received.count() == 1 && !partitions.has_abandoned_deliveries;
        while let Some((id, &in_flight)) = partitions.index.oldest_in_flight() {
            let transition = Transition::Disconnected {
                was_received: was_received(id),
                counts_as_attempt: was_received(id) && is_alone && self.config.has_retry_policy,
            };
            partitions.transition(now, in_flight.key, transition);
        }
    }

    /// When the oldest record in flight times out.
    pub fn deadline(&self, partitions: &Partitions) -> Option<Instant> {
        let (_, oldest) = partitions.index.oldest_in_flight()?;
        (!self.config.auto_ack).then(|| oldest.sent_at + self.config.window.ack_timeout)
    }

    pub fn timed_out(&self, now: Instant, partitions: &Partitions) -> Option<Problem> {
        self.deadline(partitions)
            .filter(|&deadline| now >= deadline)?;
        let (epoch, offset) = partitions.index.oldest_in_flight()?.1.key;
        Some(Reason::AckTimeout.because(format!(
            "offset {offset} of {} was not acked in {:?}",
            partitions[epoch].id.name, self.config.window.ack_timeout
        )))
    }
}

fn ack_through(now: Instant, through: u64, partitions: &mut Partitions) {
    let next = |index: &RecordIndex| {
        let (id, in_flight) = index.oldest_in_flight()?;
        (id <= through).then_some(in_flight.key)
    };
    while let Some((epoch, _)) = next(&partitions.index) {
        partitions.update(epoch, |state, index| {
            while let Some((_, offset)) = next(index).filter(|key| key.0 == epoch) {
                state.pending.settle(now, index, offset);
            }
        });
    }
}
