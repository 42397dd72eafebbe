//! Tells the client when it has reached the ends that its partitions had.

use std::{collections::BTreeMap, time::Instant};

use super::{Lifecycle, SessionState, partition::PartitionState};
use crate::{
    model::{Problem, TopicIdPartition},
    session::api::Event,
};

impl SessionState {
    /// The partitions whose ends [`SessionState::catch_up`] needs.
    pub fn catch_up_targets(&self, until_settled: bool) -> Result<Vec<TopicIdPartition>, Problem> {
        self.check_open()?;
        if self.settling_catch_up.is_some() {
            let fault = "an earlier one with `until_settled` still waits";
            return Err(Problem::invalid("catch_up", fault));
        }
        if self.config.has_end {
            let refusal = || Problem::invalid("catch_up", "the session stops at its `end`");
            return until_settled.then(Vec::new).ok_or_else(refusal);
        }
        let owned = self.partitions.iter().map(|(_, state)| &state.id);
        Ok(owned.chain(self.assignment.resolving()).cloned().collect())
    }

    pub fn catch_up(
        &mut self,
        command_id: String,
        until_settled: bool,
        ends: Result<BTreeMap<TopicIdPartition, i64>, Problem>,
    ) {
        let mut ends = match self.check_open().and(ends) {
            Ok(ends) => ends,
            Err(problem) => return self.actions.reply(command_id, Err(problem)),
        };
        for epoch in self.partitions.select(|_| true) {
            if let Some(end) = ends.remove(&self.partitions[epoch].id) {
                self.partitions.set_end_offset(epoch, end);
            }
        }
        self.assignment.end_offsets = ends;
        self.lifecycle = Lifecycle::CatchingUp;
        if until_settled {
            self.settling_catch_up = Some(command_id);
        } else {
            self.actions.reply(command_id, Ok(()));
        }
    }

    /// Whether CaughtUp waits only for [`SessionState::on_group_stable`].
    pub fn is_at_the_end(&self) -> bool {
        let is_settled = |state: &PartitionState| {
            let end = match state.stops_at_end {
                true => state.end_offset,
                false => state.end_offset.max(state.high_watermark),
            };
            state.is_retry || state.commit_position().offset >= end
        };
        matches!(self.lifecycle, Lifecycle::CatchingUp)
            && self.assignment.is_complete()
            && self.partitions.behind.is_empty()
            && self.drains.is_empty()
            && (self.settling_catch_up.is_none()
                || self.partitions.iter().all(|(_, state)| is_settled(state)))
    }

    /// Every partition has an owner, and no rebalance is under way.
    pub fn on_group_stable(&mut self, now: Instant) {
        if !self.is_at_the_end() {
            return;
        }
        self.lifecycle = Lifecycle::CaughtUp;
        (self.progress).report(now, &mut self.partitions, &mut self.actions);
        self.actions.send(Event::CaughtUp);
        match self.settling_catch_up.take() {
            // Only the commit makes a transaction's outputs visible, and the group's lag zero.
            Some(command_id) if self.kind.resumes_from_commits() => self.commit(now, command_id),
            Some(command_id) => self.actions.reply(command_id, Ok(())),
            None => {}
        }
        if self.config.stop_at_end && !self.config.has_end {
            self.close(now, Ok(()));
        }
    }
}
