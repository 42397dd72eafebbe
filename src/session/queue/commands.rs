//! Passes the client's commands to a queue's state machine, in their order.

use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::{Completion, Queue};
use crate::{
    model::{Problem, Reason},
    session::{
        api::{Command, Nack, Notice, Scope, Source},
        context::Lookup,
    },
    telemetry::spans,
};

const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

fn not_in_queue(field: &str) -> Problem {
    Problem::invalid(
        field,
        "it cannot apply to a queue, whose workers share partitions and have no offsets",
    )
}

impl Queue<'_> {
    pub(super) fn handle_commands(&mut self) {
        while self.has_runnable_command()
            && let Some(request) = self.inbox.pop()
        {
            if matches!(request.command, Ok(Command::Close)) {
                self.close(Ok(()));
                let first =
                    (self.state.closing.as_mut()).filter(|closing| closing.command_id.is_empty());
                if let Some(closing) = first {
                    closing.command_id = request.command_id;
                    continue;
                }
            }
            let outcome = match request.command {
                Ok(Command::Resubscribe(source)) => {
                    self.begin_resubscribe(request.command_id, *source);
                    continue;
                }
                Ok(command) => self.handle_command(command),
                Err(problem) => Err(problem),
            };
            (self.state.actions).reply_with_ignored(request.command_id, outcome);
        }
    }

    pub(super) fn has_runnable_command(&mut self) -> bool {
        let outputs = &self.state.outputs;
        match self.inbox.peek() {
            Some(Ok(Command::Commit)) => {
                let now = Instant::now();
                self.state.on_written(self.outbox.progress().written_id);
                !self.has_unstored_acks()
                    || now >= *self.commit_deadline.get_or_insert(now + COMMIT_TIMEOUT)
            }
            Some(Ok(Command::AckWithOutputs(..))) if outputs.bytes() > self.state.max_bytes() => {
                outputs.failure().is_some() && self.outbox.progress().abandoned
            }
            next => next.is_some(),
        }
    }

    pub(super) fn has_unstored_acks(&self) -> bool {
        self.state.outputs.bytes() > 0 || !self.state.finished.is_empty() || self.brokers.has_acks()
    }

    fn handle_command(&mut self, command: Command) -> Result<Vec<u64>, Problem> {
        let now = Instant::now();
        let state = &mut self.state;
        match command {
            Command::Ack { ids, through } => return state.ack(&ids, through),
            Command::AckWithOutputs(..) if state.config.auto_ack => {
                Err(Command::needs_manual_acks("ack.produce"))?
            }
            // Its client is gone, and Kafka takes nothing. The records come again.
            Command::AckWithOutputs(..) if state.outputs.bytes() > state.max_bytes() => {}
            Command::AckWithOutputs(ids, outputs) => {
                let outputs = outputs.and_then(|outputs| self.permissions.check_outputs(outputs));
                return state.ack_with_outputs(now, ids, outputs);
            }
            Command::Nack(nack) => return self.nack(now, &nack),
            Command::Extend(ids) => return state.extend(now, &ids),
            Command::Release(_) if state.config.auto_ack => {
                Err(Command::needs_manual_acks("release"))?
            }
            Command::Release(ids) => return state.release(&ids),
            Command::Commit => self.commit()?,
            Command::Pause(Scope::All) => state.is_paused = true,
            Command::Resume(Scope::All) => state.is_paused = false,
            Command::Pause(_) => Err(not_in_queue("pause.partitions"))?,
            Command::Resume(_) => Err(not_in_queue("resume.partitions"))?,
            Command::Seek { .. } => Err(not_in_queue("seek"))?,
            Command::CatchUp => Err(not_in_queue("catch_up"))?,
            Command::Resubscribe(_) | Command::Close => {}
            Command::HalfClose if state.config.auto_ack => {}
            Command::HalfClose => {
                (state.actions).notify_all(state.closing.is_none().then(Notice::half_closed));
                state.close(now, Duration::ZERO, Ok(()));
            }
            Command::Malformed(problem) => state.close(now, Duration::ZERO, Err(problem)),
        }
        Ok(Vec::new())
    }

    fn nack(&mut self, now: Instant, nack: &Nack) -> Result<Vec<u64>, Problem> {
        let nacked = self.state.nack(now, nack)?;
        spans::nacked(&nacked.records, Some(&self.group), &self.client_id);
        Ok(nacked.ignored)
    }

    fn commit(&mut self) -> Result<(), Problem> {
        self.commit_deadline = None;
        if self.has_unstored_acks() {
            return Err(Reason::CommitFailed
                .because("Kafka has yet to store the acks, which are being retried"));
        } else if std::mem::take(&mut self.brokers.has_lost_acks) {
            return Err(Reason::LockLost
                .because("a record was no longer locked when it was acked, so it may come again"));
        }
        Ok(())
    }

    fn begin_resubscribe(&mut self, command_id: String, source: Source) {
        let check = match source {
            Source::Partitions(_) => Err(not_in_queue("resubscribe.partitions")),
            source => (self.context).check_source(source, &self.spec, &self.permissions),
        };
        match check {
            Ok(check) => {
                self.inbox.lookup = Some(Lookup::HoldsAllButAnswers);
                self.spawn(check.map(|source| Completion::SourceChecked(command_id, source)));
            }
            Err(problem) => self.state.actions.reply(command_id, Err(problem)),
        }
    }

    pub(super) fn finish_resubscribe(
        &mut self,
        command_id: String,
        source: Result<Box<Source>, Problem>,
    ) {
        self.inbox.lookup = None;
        let outcome = if self.state.closing.is_some() {
            Err(Reason::SessionClosing.because("the session is closing"))
        } else {
            // The caller's rights may have changed during the lookup.
            source.and_then(|source| self.permissions.restrict(*source))
        };
        let outcome = outcome.map(|source| {
            self.subscription.replace(source);
            self.on_cluster_changed();
        });
        self.state.actions.reply(command_id, outcome);
    }
}
