//! Ends a session: it drains every partition, and reports whether its last commit was stored.

use std::time::{Duration, Instant};

use super::{Lifecycle, SessionState, actions::Action};
use crate::model::{Problem, Reason};

impl SessionState {
    /// The Close command, which is answered when the drain is over.
    pub fn close_command(&mut self, now: Instant, command_id: String) {
        let inheritance = &mut self.inheritance;
        if !inheritance.handovers.is_empty() && inheritance.close.is_none() {
            inheritance.close = Some((command_id, now + self.config.drain_timeout));
        } else if inheritance.close.is_none() {
            self.close_at_once(now, command_id);
        } else {
            self.actions.reply(command_id, Ok(()));
        }
    }

    /// A Close that came before the last session's partitions waits for them, to commit their acks.
    pub(super) fn close_if_inherited(&mut self, now: Instant) {
        let is_ready = self.inheritance.handovers.is_empty() || self.is_closing();
        let due = (self.inheritance.close).take_if(|(_, deadline)| is_ready || now >= *deadline);
        if let Some((command_id, _)) = due {
            self.close_at_once(now, command_id);
        }
    }

    fn close_at_once(&mut self, now: Instant, command_id: String) {
        self.close(now, Ok(()));
        match &mut self.lifecycle {
            Lifecycle::Closing(_, first_id) if first_id.is_empty() => *first_id = command_id,
            _ => self.actions.reply(command_id, Ok(())),
        }
    }

    /// Drains every partition, and then ends with `outcome` unless it is closing already.
    pub fn close(&mut self, now: Instant, outcome: Result<(), Problem>) {
        self.close_within(now, self.config.drain_timeout, outcome);
    }

    /// Closes without waiting for acks, since none can come. What is acked is still committed.
    pub fn on_disconnect(&mut self, now: Instant, outcome: Result<(), Problem>) {
        let is_timeout =
            (outcome.as_ref()).is_err_and(|problem| problem.reason == Reason::AckTimeout);
        self.close_within(now, Duration::ZERO, outcome);
        self.acks.cancel_all(now, is_timeout, &mut self.partitions);
        self.drains.stop_waiting_for_acks(now);
    }

    /// Gives every partition up at once, as lost.
    pub fn close_without_commit(&mut self, now: Instant, problem: Problem) {
        self.close_within(now, Duration::ZERO, Err(problem));
        self.lose(now, &self.partitions.select(|_| true));
    }

    pub fn close_within(&mut self, now: Instant, grace: Duration, outcome: Result<(), Problem>) {
        if !self.is_closing() {
            self.lifecycle = Lifecycle::Closing(outcome, String::new());
            self.assignment.clear();
            if let Some(command_id) = self.settling_catch_up.take() {
                self.actions.reply(command_id, self.check_open());
            }
            self.with_locks(now, |locks, _| locks.stop_fetching());
            self.progress
                .report(now, &mut self.partitions, &mut self.actions);
            let all = self.partitions.select(|_| true);
            (self.drains).begin(now, grace, all, &mut self.partitions, &mut self.actions);
        }
    }

    /// A batch job's last records may take longer than a drain.
    pub(super) fn close_if_finished(&mut self, now: Instant) {
        if self.config.has_end
            && matches!(self.lifecycle, Lifecycle::CaughtUp)
            && self
                .partitions
                .iter()
                .all(|(_, state)| state.pending.count() == 0)
        {
            self.close(now, Ok(()));
        }
    }

    /// A close that would have ended well, or only for a shutdown, ends with this problem instead.
    pub(super) fn fail_close(&mut self, problem: Problem) {
        if let Lifecycle::Closing(outcome, _) = &mut self.lifecycle
            && (outcome.as_ref().err()).is_none_or(|first| first.reason == Reason::ShuttingDown)
        {
            *outcome = Err(problem);
        }
    }

    pub(super) fn end_if_closed(&mut self) {
        if let Lifecycle::Closing(outcome, command_id) = &self.lifecycle
            && self.partitions.is_empty()
        {
            self.committer.reply_to_all(Ok(()), &mut self.actions);
            if !command_id.is_empty() {
                self.actions.reply(command_id.clone(), outcome.clone());
            }
            self.actions.push(Action::End(outcome.clone()));
            self.lifecycle = Lifecycle::Ended;
        }
    }
}
