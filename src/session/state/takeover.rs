//! Takes over from the client's last session: the records that it finished, and those that it holds.
//!
//! A held record becomes pending, under its old delivery id, once it has been fetched again. An ack
//! that comes before then counts too. After any other answer it is simply sent again.
//!
//! Invariant: nothing counts unless the partition's commit still names the tenure that it came from.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    SessionState,
    actions::{Action, StartOffset, TargetAssignment},
    deliveries::IgnoredIds,
    partitions::Epochs,
    receipts::Receipts,
};
use crate::{
    model::{Assignor, Disconnects, ProgressMap, RetryState, TopicPartition},
    session::api::{Handover, HeldRecords, Order, Takeover},
};

#[derive(Default)]
pub struct Inheritance {
    /// Until each partition is assigned, or turns out to be another member's.
    pub handovers: BTreeMap<TopicPartition, Handover>,
    /// Those of `handovers` that the client regards as its own, and so need not confirm.
    pub claimed: BTreeSet<TopicPartition>,
    /// The partitions with held records that have yet to be fetched.
    adopting: Epochs,
    /// The id of a Close that waits for `handovers`, and until when it does.
    pub close: Option<(String, Instant)>,
}

impl SessionState {
    /// From here on the session writes receipts. Without `has_place`, the group has forgotten the last
    /// session, and anything may have happened to its partitions.
    pub fn take_over(
        &mut self,
        now: Instant,
        takeover: Takeover,
        member: (String, Assignor),
        has_place: bool,
    ) {
        let index = &mut self.partitions.index;
        (index.last_id, index.last_round) = (takeover.last_id, takeover.last_round);
        index.settled = (!self.config.is_transactional).then(Vec::new);
        self.dispatcher.count_limit_from(takeover.last_id);
        self.receipts = Some(Receipts::new(now, member, takeover.acked_count).into());
        let (claimed, lost) =
            (takeover.claimed.into_iter()).partition(|name| takeover.partitions.contains_key(name));
        (self.inheritance.handovers, self.inheritance.claimed) = (takeover.partitions, claimed);
        self.report_lost(lost.into_iter().collect());
        self.drop_handovers(|_| !has_place);
    }

    pub fn handover(&self, partition: &TopicPartition) -> Option<&Handover> {
        self.inheritance.handovers.get(partition)
    }

    pub(super) fn keep_handovers_in(&mut self, target: &TargetAssignment) {
        let names = Vec::from_iter(target.iter().map(|id| &id.name));
        self.drop_handovers(|name| names.binary_search(&name).is_err());
    }

    /// The client must stop its work on those partitions.
    pub(super) fn drop_handovers(&mut self, is_lost: impl Fn(&TopicPartition) -> bool) {
        let lost = (self.inheritance.handovers).extract_if(.., |name, _| is_lost(name));
        let mut partitions = Vec::new();
        for (name, handover) in lost {
            if self.inheritance.claimed.remove(&name) || !handover.held.is_empty() {
                partitions.push(name);
            }
        }
        self.report_lost(partitions);
    }

    fn report_lost(&mut self, partitions: Vec<TopicPartition>) {
        if !partitions.is_empty() {
            let lost = true;
            self.actions.push(Action::Revoked { partitions, lost });
        }
    }

    /// Adds the finished records to `start`, and returns the held ones.
    pub(super) fn inherit(&mut self, start: &mut StartOffset) -> HeldRecords {
        let Some(mut handover) = self.inheritance.handovers.remove(&start.partition.name) else {
            return HeldRecords::default();
        };
        let unread = start.position.offset..i64::MAX;
        let map = &mut start.progress;
        map.copy_from(&handover.finished, unread.clone());
        // The client has survived the broken stream, so none of these records has killed it.
        for (offsets, state) in std::mem::take(&mut map.retries) {
            let disconnects = Disconnects::None;
            let state = RetryState {
                disconnects,
                ..state
            };
            let open = map.settled.gaps(&offsets);
            (map.retries).extend(
                open.map(|gap| (gap, state))
                    .filter(|_| state != RetryState::default()),
            );
        }
        handover.held.0.retain(|offset, _| unread.contains(offset));
        // The client may be handling a repeat, which the next record of its key must wait for.
        for &offset in handover.held.0.keys() {
            map.settled.remove(offset..offset + 1);
        }
        handover.held
    }

    pub(super) fn expect_held(&mut self, epoch: super::AssignmentEpoch, held: HeldRecords) {
        if !held.is_empty() {
            (self.partitions).update(epoch, |state, _| state.pending.expect_held(held));
            self.inheritance.adopting.insert(epoch);
        }
    }

    /// Makes the fetched records pending, up to the last held one, whether or not the window has room.
    pub(super) fn adopt_held(&mut self, now: Instant) {
        let (partitions, admission) = (&mut self.partitions, &mut self.dispatcher.admission);
        let limits = partitions.hold_limits();
        self.inheritance.adopting.retain(|&epoch| {
            partitions.get(epoch).is_some()
                && partitions.update(epoch, |state, index| {
                    loop {
                        let next = state.next_queued().offset;
                        let held = &mut state.pending.held.0;
                        while held
                            .first_entry()
                            .filter(|it| *it.key() < next)
                            .map(|it| it.remove())
                            .is_some()
                        {}
                        if held.is_empty()
                            || state.peek().is_none()
                            || state.status.waits_for_acks()
                        {
                            break !state.pending.held.is_empty();
                        }
                        admission.admit(now, (state, index), limits, true, &mut self.actions);
                    }
                })
        });
    }

    /// For the ids of an answer that no pending record has. Those that count leave `ignored`.
    pub(super) fn answer_held(
        &mut self,
        (ids, through): (&[u64], u64),
        is_ack: bool,
        ignored: &mut IgnoredIds,
    ) {
        let Inheritance {
            handovers,
            adopting,
            ..
        } = &mut self.inheritance;
        if handovers.is_empty() && adopting.is_empty() {
            return;
        }
        let mut answer = HeldAnswer {
            ids: ids.to_vec(),
            through,
            settles: is_ack && !self.config.is_transactional,
            is_ordered: self.config.order == Order::Partition,
            settled: Vec::new(),
        };
        answer.ids.sort_unstable();
        for handover in handovers.values_mut() {
            answer.apply(&mut handover.held, &mut handover.finished, true);
        }
        adopting.retain(|&epoch| self.partitions.get(epoch).is_some());
        for &epoch in &*adopting {
            self.partitions.update(epoch, |state, _| {
                let (count, is_first) = (answer.settled.len(), state.pending.count() == 0);
                answer.apply(&mut state.pending.held, &mut state.inherited, is_first);
                state.pending.revision += (answer.settled.len() - count) as u64;
            });
        }
        answer.settled.sort_unstable();
        ignored.retain(|id| answer.settled.binary_search(id).is_err());
    }
}

struct HeldAnswer {
    /// Sorted.
    ids: Vec<u64>,
    through: u64,
    settles: bool,
    is_ordered: bool,
    settled: Vec<u64>,
}

impl HeldAnswer {
    /// `is_first` says that no earlier record of the partition is pending.
    fn apply(&mut self, held: &mut HeldRecords, finished: &mut ProgressMap, mut is_first: bool) {
        let mut is_taken_back = false;
        held.0.retain(|&offset, &mut (id, epoch)| {
            if is_taken_back || id > self.through && self.ids.binary_search(&id).is_err() {
                is_first = false;
                return !is_taken_back;
            }
            match epoch.filter(|_| self.settles && (is_first || !self.is_ordered)) {
                Some(epoch) => {
                    finished.mark_settled(offset..offset + 1, epoch);
                    self.settled.push(id);
                }
                None => is_taken_back = self.is_ordered,
            }
            false
        });
    }
}
