//! The partitions that a session should own, and the lookups of their start offsets.
//!
//! Partitions are keyed by topic id, so a recreated topic's are simply other partitions: the old
//! ones are lost, and the new ones are assigned.
//!
//! Invariant: a partition is owned only after its start offset has been resolved.

use std::collections::BTreeMap;

use super::{
    actions::{Action, Actions, RequestId, StartOffset, TargetAssignment},
    partition::PartitionState,
    partitions::{Epochs, Partitions},
};
use crate::{
    model::{TopicId, TopicIdPartition, TopicPartition},
    session::api::Start,
};

#[derive(Default)]
pub struct Assignment {
    /// Unset until the first assignment, and again once the session is closing.
    target: Option<TargetAssignment>,
    /// In the target, and waiting for their start offsets.
    resolving: BTreeMap<TopicIdPartition, RequestId>,
    last_request: RequestId,
    /// From a CatchUp that came while these were being resolved.
    pub end_offsets: BTreeMap<TopicIdPartition, i64>,
    /// The first Assigned has been sent.
    is_announced: bool,
    /// Partitions that are assigned from now on begin paused.
    pub starts_paused: bool,
}

impl Assignment {
    /// Whether the session has been told of every partition that it should own.
    pub fn is_complete(&self) -> bool {
        self.is_announced && self.resolving.is_empty()
    }

    pub fn is_resolving(&self, partition: &TopicIdPartition) -> bool {
        self.resolving.contains_key(partition)
    }

    pub fn resolving(&self) -> impl Iterator<Item = &TopicIdPartition> {
        self.resolving.keys()
    }

    pub fn clear(&mut self) {
        self.target = None;
        self.resolving.clear();
    }

    /// Returns the owned partitions that are lost, and those that must be drained.
    pub fn compare(
        partitions: &Partitions,
        target: &TargetAssignment,
        is_lost: impl Fn(&TopicPartition) -> bool,
    ) -> (Epochs, Epochs) {
        let by_name = BTreeMap::from_iter(target.iter().map(|id| (&id.name, id.topic_id)));
        let is_gone = |state: &PartitionState| {
            let topic_id = by_name.get(&state.id.name).copied().flatten();
            is_lost(&state.id.name) || TopicId::differ(topic_id, state.id.topic_id)
        };
        let is_revoked =
            |state: &PartitionState| !is_gone(state) && !by_name.contains_key(&state.id.name);
        (partitions.select(is_gone), partitions.select(is_revoked))
    }

    pub fn set_target(
        &mut self,
        target: TargetAssignment,
        is_lost: impl Fn(&TopicPartition) -> bool,
    ) {
        (self.resolving).retain(|id, _| target.contains(id) && !is_lost(&id.name));
        self.target = Some(target);
    }

    /// Asks for the start offsets of the partitions that are neither owned nor being resolved.
    pub fn resolve_missing(&mut self, partitions: &Partitions, actions: &mut Actions) {
        let Some(target) = &self.target else {
            return;
        };
        let is_missing = |id: &&TopicIdPartition| {
            partitions.epoch_of(&id.name).is_none() && !self.is_resolving(id)
        };
        let missing: TargetAssignment = target.iter().filter(is_missing).cloned().collect();
        if !missing.is_empty() {
            self.last_request.0 += 1;
            let request = self.last_request;
            (self.resolving).extend(missing.iter().map(|id| (id.clone(), request)));
            actions.push(Action::ResolveStartOffsets(request, missing));
        } else if !self.is_announced && self.resolving.is_empty() {
            self.is_announced = true;
            actions.push(Action::Assigned(Vec::new(), None));
        }
    }

    /// Drops the answers that are no longer wanted, and ends the request.
    pub fn finish_request(&mut self, request: RequestId, starts: &mut Vec<StartOffset>) {
        starts.retain(|start| self.resolving.get(&start.partition) == Some(&request));
        self.resolving.retain(|_, asked| *asked != request);
        for start in starts {
            let later = self.end_offsets.get(&start.partition);
            start.end_offset = start.end_offset.max(later.copied().unwrap_or(0));
        }
        (self.end_offsets).retain(|id, _| self.resolving.contains_key(id));
    }

    /// Tells the client of its new partitions.
    pub fn announce(
        &mut self,
        starts: &[StartOffset],
        confirm_id: Option<u64>,
        actions: &mut Actions,
    ) {
        let event = |start: &StartOffset| Start {
            partition: start.partition.clone(),
            position: start.position,
        };
        if !starts.is_empty() {
            self.is_announced = true;
            actions.push(Action::Assigned(
                starts.iter().map(event).collect(),
                confirm_id,
            ));
        }
        actions.notify_all(starts.iter().filter_map(|start| start.notice.clone()));
    }
}
