//! Gives partitions up gracefully: stop sending, wait for acks, store them, and then release. A client
//! that asks for it is also given time to store its own state.
//!
//! A rebalance, Close and shutdown all come through here.
//!
//! Invariant: every drain ends by its commit deadline.

use std::time::{Duration, Instant};

use super::{
    actions::Actions,
    committer::Committer,
    confirmations,
    locks::Locks,
    partition::Status,
    partitions::{Epochs, Partitions},
};
use crate::{
    model::{Reason, limits},
    session::api::{Event, Notice},
};

/// How long the last commit may take. One that has acks to store also gets as long as the longest
/// drain, which outlasts a coordinator's move.
const FINAL_COMMIT_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a drain without acks waits for forwarded records, which would otherwise repeat.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(2);
/// How much longer than its grace a queue may wait for a dead letter. Kafka drops a record that is
/// given back during its last delivery.
const QUEUE_FORWARD_TIMEOUT: Duration = Duration::from_secs(5);
/// The client has at least this long to confirm Drained. It fits into the last commit's time.
const CONFIRM_TIMEOUT: Duration = FINAL_COMMIT_TIMEOUT;

pub struct Drains {
    active: Vec<Drain>,
    /// The longest that any member of a classic group may wait for acks.
    max_drain_timeout: Duration,
    /// Whether a drain commits even if nothing has moved, which restarts Kafka's offset retention.
    recommits: bool,
    /// Whether a drain sends Drained, and waits for its Confirm.
    confirms: bool,
}

struct Drain {
    epochs: Epochs,
    phase: Phase,
    deadline: Instant,
    /// How long a queue waits for the dead letters of records that are on their last delivery.
    last_letter_deadline: Instant,
    /// When partitions whose acks are not stored are given up as lost.
    commit_deadline: Instant,
    /// Unset once the client has confirmed the drain, or if it need not.
    confirmation: Option<Confirmation>,
}

struct Confirmation {
    /// Set once Drained has been sent.
    id: Option<u64>,
    /// Drained is not sent before this.
    not_before: Option<Instant>,
    deadline: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    WaitingForAcks,
    /// No ack can come.
    WaitingForWrites,
    /// It waits for one attempt at a commit, which begins after this many others.
    Recommitting(u64),
    Committing,
}

impl Drains {
    pub fn new(max_drain_timeout: Duration, recommits: bool, confirms: bool) -> Self {
        Self {
            active: Vec::new(),
            max_drain_timeout: max_drain_timeout.min(limits::CLASSIC_DRAIN_TIMEOUT),
            recommits,
            confirms,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let confirmations = self.active.iter().flat_map(|drain| &drain.confirmation);
        let awaited = confirmations.filter_map(|it| it.id.map(|_| it.deadline).or(it.not_before));
        (self.active.iter().map(|drain| drain.deadline))
            .chain(awaited)
            .min()
    }

    /// Skips partitions that are being drained already.
    pub fn begin(
        &mut self,
        now: Instant,
        grace: Duration,
        mut epochs: Epochs,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        epochs.retain(|&epoch| partitions[epoch].status != Status::Revoking);
        if epochs.is_empty() {
            return;
        }
        let stop = |&epoch| {
            partitions.update(epoch, |state, _| state.stop(Status::Revoking));
            partitions[epoch].id.name.clone()
        };
        actions.send(Event::Revoking(epochs.iter().map(stop).collect(), grace));
        self.active.push(Drain {
            epochs,
            phase: Phase::WaitingForAcks,
            deadline: now + grace,
            last_letter_deadline: now + grace + QUEUE_FORWARD_TIMEOUT,
            commit_deadline: now + grace.max(self.max_drain_timeout) + FINAL_COMMIT_TIMEOUT,
            confirmation: self.confirms.then_some(Confirmation {
                id: None,
                not_before: None,
                deadline: now + grace,
            }),
        });
    }

    /// A client that moves to another instance by then keeps its partitions, and so its state.
    pub fn delay_confirmations(&mut self, until: Instant) {
        for confirmation in self.active.iter_mut().flat_map(|it| &mut it.confirmation) {
            confirmation.not_before = Some(until);
        }
    }

    pub fn on_confirmed(&mut self, id: u64) {
        for drain in &mut self.active {
            drain.confirmation.take_if(|it| it.id == Some(id));
        }
    }

    /// Call it after [`Drains::advance`].
    pub fn advance_confirmations(
        &mut self,
        now: Instant,
        partitions: &Partitions,
        actions: &mut Actions,
    ) {
        for drain in &mut self.active {
            let Some(confirmation) = &mut drain.confirmation else {
                continue;
            };
            confirmation.not_before.take_if(|start| now >= *start);
            let is_answered = matches!(drain.phase, Phase::Recommitting(_) | Phase::Committing);
            if confirmation.id.is_some() && now >= confirmation.deadline {
                drain.confirmation = None;
                actions.notify(Notice::general(Reason::ConfirmOverdue.because(
                    "partitions move before the client has stored its state for them; a longer \
                     `drain_timeout` gives it more time",
                )));
            } else if confirmation.id.is_none() && confirmation.not_before.is_none() && is_answered
            {
                let id = *confirmation.id.insert(confirmations::new_id());
                confirmation.deadline = confirmation.deadline.max(now + CONFIRM_TIMEOUT);
                let names = drain
                    .epochs
                    .iter()
                    .map(|&it| partitions[it].id.name.clone());
                actions.send(Event::Drained(names.collect(), id));
            }
        }
    }

    pub fn stop_waiting_for_acks(&mut self, now: Instant) {
        for drain in &mut self.active {
            drain.confirmation = None;
            if drain.phase == Phase::WaitingForAcks {
                drain.phase = Phase::WaitingForWrites;
                drain.deadline = now + FORWARD_TIMEOUT;
            }
        }
    }

    pub fn on_removed(&mut self, epochs: &Epochs) {
        self.active.retain_mut(|drain| {
            drain.epochs.retain(|epoch| !epochs.contains(epoch));
            !drain.epochs.is_empty()
        });
    }

    pub fn advance(
        &mut self,
        now: Instant,
        partitions: &mut Partitions,
        committer: &mut Committer,
        locks: Option<&Locks>,
    ) {
        for drain in &mut self.active {
            let is_overdue = now >= drain.deadline;
            let is_answered = |&epoch| {
                let pending = &partitions[epoch].pending;
                pending.by_state.awaited == 0 && pending.held.is_empty()
            };
            let needs_time = |&epoch| locks.is_some_and(|it| it.needs_time(&partitions[epoch].id));
            let must_wait = matches!(drain.phase, Phase::WaitingForAcks | Phase::WaitingForWrites)
                && now < drain.last_letter_deadline
                && drain.epochs.iter().any(needs_time);
            match drain.phase {
                _ if must_wait && is_overdue => drain.deadline = drain.last_letter_deadline,
                _ if must_wait => {}
                Phase::Recommitting(_) | Phase::Committing if is_overdue => {
                    drain.phase = Phase::Committing;
                    drain.deadline = drain.deadline.max(drain.commit_deadline);
                }
                Phase::WaitingForAcks | Phase::WaitingForWrites
                    if is_overdue || drain.epochs.iter().all(is_answered) =>
                {
                    for &epoch in &drain.epochs {
                        partitions.freeze(now, epoch);
                        partitions.update(epoch, |state, _| state.needs_recommit = self.recommits);
                    }
                    committer.is_urgent = true;
                    drain.deadline = now + FINAL_COMMIT_TIMEOUT;
                    drain.phase = match self.recommits {
                        true => Phase::Recommitting(committer.count),
                        false => Phase::Committing,
                    };
                }
                _ => {}
            }
        }
    }

    /// The partitions of a drain that is over, and whether its last commit was stored.
    pub fn finished(
        &self,
        now: Instant,
        partitions: &Partitions,
        committer: &Committer,
        locks: Option<&Locks>,
    ) -> Option<(Epochs, bool)> {
        self.active.iter().find_map(|drain| {
            let has_tried = match drain.phase {
                Phase::Recommitting(count) => committer.has_result_after(count),
                Phase::Committing => true,
                _ => return None,
            };
            let has_locks = |&epoch| locks.is_some_and(|it| it.has_unstored(&partitions[epoch].id));
            let is_stored = committer.uncommitted(partitions, &drain.epochs).is_none()
                && !drain.epochs.iter().any(has_locks);
            (is_stored && has_tried && drain.confirmation.is_none() || now >= drain.deadline)
                .then(|| (drain.epochs.clone(), is_stored))
        })
    }
}
