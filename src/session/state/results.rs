//! Applies Kafka's answers to commits, retries and dead letters.

use std::time::Instant;

use super::{
    Destination, SessionState,
    actions::{CommitFailure, ForwardOutcome},
};

impl SessionState {
    /// Does nothing if no commit is in flight.
    pub fn on_commit_result(&mut self, now: Instant, result: Result<(), CommitFailure>) {
        self.committer.has_too_many_gaps = matches!(result, Err(CommitFailure::TooManyGaps));
        match result {
            _ if !self.is_committing() => {}
            Err(CommitFailure::TooManyGaps) => {
                self.committer
                    .on_failed(now, "its progress map did not fit".into());
                self.wait_for_gaps(now);
            }
            Err(CommitFailure::TransactionLost(cause)) => {
                self.committer.on_failed(now, cause.clone());
                self.on_transaction_lost(now, &cause);
            }
            Ok(()) => {
                (self.committer).on_stored(now, &mut self.partitions, &mut self.actions);
                if self.config.is_transactional {
                    self.resume_after_commit();
                }
                self.advance_seek(now);
                self.committer.confirm_commands(&mut self.actions);
            }
            Err(CommitFailure::Retriable(cause)) => self.committer.on_failed(now, cause),
            Err(CommitFailure::Permanent(problem)) => {
                self.committer.on_failed(now, problem.message.clone());
                (self.committer).reply_to_all(Err(problem.clone()), &mut self.actions);
                self.fail_close(problem.clone());
                self.close_without_commit(now, problem);
            }
        }
    }

    /// With one outcome for each record, in order. Returns for each whether it was still pending.
    pub fn on_forwarded(
        &mut self,
        now: Instant,
        to: Destination,
        outcomes: Vec<ForwardOutcome>,
    ) -> Vec<bool> {
        self.forwarders[to as usize].on_results(
            now,
            outcomes,
            &mut self.partitions,
            &mut self.actions,
        )
    }
}
