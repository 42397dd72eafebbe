//! Holds newly assigned partitions back until the client has confirmed them, and chosen where they begin.
//!
//! Invariant: a Confirm counts only for the assignment that it answers. A partition that was revoked and
//! assigned again meanwhile waits for another.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    SessionState,
    actions::{Action, StartOffset},
    index::AssignmentEpoch,
    partition::Status,
    partitions::Epochs,
};
use crate::{
    model::{Problem, Reason, ResumeOffset, TopicIdPartition},
    session::api::{Confirm, Notice, Readiness, Start},
};

const ASK_AGAIN_DELAY: Duration = Duration::from_secs(2);
const OVERDUE_AFTER: Duration = Duration::from_secs(30);

/// It is random, so that a late Confirm for the client's last session means nothing in this one.
pub fn new_id() -> u64 {
    fastrand::u64(1..)
}

#[derive(Default)]
pub struct Confirmations(BTreeMap<u64, Awaited>);

struct Awaited {
    epochs: Epochs,
    phase: Phase,
    /// An earlier Confirm for these partitions has failed.
    has_failed: bool,
}

enum Phase {
    /// With the time when it is overdue.
    Asked(Instant),
    Overdue,
    /// With the time when the client is asked again.
    Failed(Instant),
    /// Kafka is being asked about the offsets that the client chose.
    Checking(BTreeMap<TopicIdPartition, ResumeOffset>),
}

impl Confirmations {
    pub fn expect(&mut self, now: Instant, id: u64, epochs: Epochs) {
        let awaited = Awaited {
            epochs,
            phase: Phase::Asked(now + OVERDUE_AFTER),
            has_failed: false,
        };
        self.0.insert(id, awaited);
    }

    pub fn on_removed(&mut self, epochs: &Epochs) {
        self.0.retain(|_, awaited| {
            awaited.epochs.retain(|epoch| !epochs.contains(epoch));
            !awaited.epochs.is_empty()
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        let deadline = |awaited: &Awaited| match awaited.phase {
            Phase::Asked(due) | Phase::Failed(due) => Some(due),
            Phase::Overdue | Phase::Checking(_) => None,
        };
        self.0.values().filter_map(deadline).min()
    }
}

fn overdue() -> Problem {
    Reason::ConfirmOverdue.because(format!(
        "partitions have waited {OVERDUE_AFTER:?} for the client to confirm their assignment, and \
         nobody reads them meanwhile"
    ))
}

impl SessionState {
    pub fn confirm(&mut self, now: Instant, mut confirm: Confirm) {
        self.drains.on_confirmed(confirm.id);
        let awaited = self.confirmations.0.get_mut(&confirm.id);
        let Some(awaited) =
            awaited.filter(|it| matches!(it.phase, Phase::Asked(_) | Phase::Overdue))
        else {
            return;
        };
        if confirm.has_failed {
            (awaited.phase, awaited.has_failed) = (Phase::Failed(now + ASK_AGAIN_DELAY), true);
            return;
        }
        let states = awaited.epochs.iter().map(|&epoch| &self.partitions[epoch]);
        let chosen = states
            .filter_map(|state| Some((state.id.clone(), confirm.offsets.remove(&state.id.name)?)));
        awaited.phase = Phase::Checking(chosen.collect());
        self.on_chosen_starts(now, confirm.id, Vec::new());
    }

    /// Lets every partition begin that needs no more answers, and asks Kafka about the others.
    pub fn on_chosen_starts(&mut self, now: Instant, id: u64, starts: Vec<StartOffset>) {
        let Some(mut awaited) = self.confirmations.0.remove(&id) else {
            return;
        };
        let Phase::Checking(mut chosen) = awaited.phase else {
            unreachable!("no offsets were chosen in {id}");
        };
        let mut starts =
            BTreeMap::from_iter(starts.into_iter().map(|it| (it.partition.clone(), it)));
        let mut unchecked = BTreeMap::new();
        let mut moved = BTreeMap::new();
        for epoch in std::mem::take(&mut awaited.epochs) {
            let state = &self.partitions[epoch];
            match (chosen.remove(&state.id), starts.remove(&state.id)) {
                _ if state.status == Status::Revoking => {}
                (_, Some(start)) => moved.extend([(epoch, start)]),
                (Some(offset), None) => {
                    unchecked.insert(state.id.clone(), offset);
                    awaited.epochs.insert(epoch);
                }
                (None, None) => {
                    (self.partitions).update(epoch, |state, _| state.is_unconfirmed = false)
                }
            }
        }
        self.move_to_chosen_starts(now, moved);
        if let Some(receipts) = &mut self.receipts {
            receipts.on_assignment_changed();
        }
        if !unchecked.is_empty() {
            (self.actions).push(Action::CheckChosenStarts(id, unchecked.clone()));
            awaited.phase = Phase::Checking(unchecked);
            self.confirmations.0.insert(id, awaited);
        }
    }

    fn move_to_chosen_starts(
        &mut self,
        now: Instant,
        starts: BTreeMap<AssignmentEpoch, StartOffset>,
    ) {
        let epochs = starts.keys().copied().collect();
        let mut states = Vec::new();
        for (epoch, start) in starts {
            let old = &self.partitions[epoch];
            let mut state = old.moved_to(start.position);
            // The client's offset says what it has, so nothing after it counts as settled. A record
            // that kills its worker keeps its attempts, or it would never become a dead letter.
            (state.inherited).copy_from(&old.inherited, start.position.offset..i64::MAX);
            state.inherited.settled.clear();
            state.has_outage_mark = old.has_outage_mark;
            self.actions.notify_all(start.notice);
            states.push(state);
        }
        self.remove(now, &epochs);
        for state in states {
            self.add(now, state);
        }
    }

    pub(super) fn advance_confirmations(&mut self, now: Instant) {
        for (&id, awaited) in &mut self.confirmations.0 {
            match awaited.phase {
                Phase::Asked(due) if now >= due => {
                    awaited.phase = Phase::Overdue;
                    self.actions.notify(Notice::general(overdue()));
                }
                Phase::Failed(due) if now >= due => {
                    awaited.phase = Phase::Asked(now + OVERDUE_AFTER);
                    let states = awaited.epochs.iter().map(|&epoch| &self.partitions[epoch]);
                    let starts =
                        (states.filter(|state| state.status != Status::Revoking)).map(|state| {
                            Start {
                                partition: state.id.clone(),
                                position: state.commit_position(),
                            }
                        });
                    self.actions
                        .push(Action::Assigned(starts.collect(), Some(id)));
                }
                _ => {}
            }
        }
    }

    /// A session that was ready stays so while it waits for a Confirm, unless that fails or is late.
    pub fn readiness_of_partitions(&self, was_ready: bool) -> Readiness {
        let mut awaited = self.confirmations.0.values();
        if awaited.clone().any(|it| matches!(it.phase, Phase::Overdue)) {
            Readiness::NotReady(Some(overdue()))
        } else if awaited.any(|it| it.has_failed || !was_ready) {
            Readiness::NotReady(None)
        } else {
            Readiness::Ready
        }
    }

    /// For the drains that are under way.
    pub fn delay_drained(&mut self, until: Instant) {
        self.drains.delay_confirmations(until);
    }
}
