//! Passes the client's and operators' commands to the state machine.
//!
//! Invariant: commands take effect in their order, so a Resume cannot pass the Seek before it.
//! Only answers pass a Resubscribe or a CatchUp that waits for Kafka.

use std::time::Instant;

use futures_util::FutureExt;

use super::{Completion, Driver};
use crate::{
    model::{Isolation, OffsetSpec, Problem, TopicIdPartition},
    session::{
        api::{Command, Nack, Notice, OperatorCommand, Scope, Seek, Source, ended_by},
        context::Lookup,
        offsets::resolve_seek,
        subscription::check_exists,
    },
    telemetry::spans,
};

impl Driver<'_> {
    pub(super) fn has_runnable_command(&self) -> bool {
        let outputs = self.session.outputs();
        match self.inbox.peek() {
            // Both must come after the earlier acks, which count only once their outputs are stored.
            Some(Ok(Command::Commit | Command::Seek { .. })) if outputs.bytes() > 0 => {
                outputs.failure().is_some()
            }
            Some(Ok(Command::AckWithOutputs(..))) if self.session.is_full_of_outputs() => {
                outputs.failure().is_some() && self.outbox.progress().abandoned
            }
            Some(Ok(Command::Seek { .. })) => !self.session.is_seeking(),
            Some(_) => true,
            None => self.inbox.has_more(),
        }
    }

    pub(super) fn handle_commands(&mut self) {
        while self.has_runnable_command()
            && let Some(request) = self.inbox.pop()
        {
            self.handle_command(request.command_id, request.command);
            drop(request.held);
        }
    }

    fn handle_command(&mut self, command_id: String, command: Result<Command, Problem>) {
        let now = Instant::now();
        let session = &mut self.session;
        if matches!(
            command,
            Ok(Command::Commit | Command::HalfClose | Command::Malformed(_))
        ) {
            session.on_written(now, self.outbox.progress().written_id);
        }
        let command = command.and_then(|command| command.check(&self.spec.kind).and(Ok(command)));
        let outcome = match command {
            Err(problem) => Err(problem),
            Ok(Command::Ack { ids, through }) => session.ack(now, &ids, through),
            Ok(Command::Commit | Command::Seek { .. })
                if let Some(problem) = session.outputs().failure() =>
            {
                Err(problem)
            }
            // Its client is gone, and Kafka takes nothing. The records come again.
            Ok(Command::AckWithOutputs(..)) if session.is_full_of_outputs() => return,
            Ok(Command::AckWithOutputs(..)) if self.spec.delivery.auto_ack => {
                Err(Command::needs_manual_acks("ack.produce"))
            }
            Ok(Command::AckWithOutputs(ids, outputs)) => {
                let outputs = outputs.and_then(|outputs| self.permissions.check_outputs(outputs));
                session.ack_with_outputs(now, ids, outputs)
            }
            Ok(Command::Nack(nack)) => self.nack(now, &nack),
            Ok(Command::Extend(ids)) => session.extend(now, &ids),
            Ok(Command::Release(_)) if self.spec.delivery.auto_ack => {
                Err(Command::needs_manual_acks("release"))
            }
            Ok(Command::Release(ids)) => session.release(now, &ids),
            Ok(Command::Pause(scope)) => session.set_paused(&scope, true).map(|()| Vec::new()),
            Ok(Command::Resume(scope)) => session.set_paused(&scope, false).map(|()| Vec::new()),
            Ok(Command::Seek { seek, resume }) => return self.begin_seek(command_id, seek, resume),
            Ok(Command::CatchUp { until_settled }) => {
                return self.begin_catch_up(command_id, until_settled);
            }
            Ok(Command::Confirm(confirm)) => {
                session.confirm(now, confirm);
                Ok(Vec::new())
            }
            Ok(Command::Commit) => return session.commit(now, command_id),
            Ok(Command::Close) => {
                tracing::info!("closing");
                self.moving.is_closed = true;
                return session.close_command(now, command_id);
            }
            Ok(Command::HalfClose) if self.spec.delivery.auto_ack => return,
            Ok(Command::HalfClose) => {
                if !session.is_closing() {
                    session.actions.notify(Notice::half_closed());
                }
                return session.on_disconnect(now, Ok(()));
            }
            Ok(Command::Malformed(problem)) => return session.on_disconnect(now, Err(problem)),
            Ok(Command::Resubscribe(source)) => return self.begin_resubscribe(command_id, *source),
        };
        self.session.actions.reply_with_ignored(command_id, outcome);
    }

    pub(super) fn on_operator_command(&mut self, command: OperatorCommand) {
        let now = Instant::now();
        match command {
            OperatorCommand::End(caller) => self.session.close(now, Err(ended_by(&caller))),
            // A queue has no offsets to skip, or to store a pause with.
            _ if self.queue.is_some() => {}
            // One whose call has given up is not carried out behind its caller's back.
            OperatorCommand::Record(_, reply) if reply.is_closed() => {}
            OperatorCommand::Record(command, reply) => {
                reply
                    .send(self.session.on_record_command(now, &command))
                    .ok();
            }
            OperatorCommand::SetPause(change, listed) => {
                self.session.set_operator_pause(now, &change, &listed)
            }
        }
    }

    fn nack(&mut self, now: Instant, nack: &Nack) -> Result<Vec<u64>, Problem> {
        let nacked = self.session.nack(now, nack)?;
        spans::nacked(
            &nacked.records,
            self.spec.kind.group_id(),
            &self.fetcher.client_id,
        );
        Ok(nacked.ignored)
    }

    fn begin_catch_up(&mut self, command_id: String, until_settled: bool) {
        let mut targets = match self.session.catch_up_targets(until_settled) {
            Ok(targets) => targets,
            Err(problem) => return self.session.actions.reply(command_id, Err(problem)),
        };
        let services = &*self.context.services;
        // Committed records can lie behind an open transaction, past the last stable offset.
        let isolation = match until_settled {
            true => Isolation::ReadUncommitted,
            false => self.spec.isolation,
        };
        self.inbox.lookup = Some(Lookup::HoldsAllButAnswers);
        let ends = async move {
            // Topics that were created before the command count too.
            let catalog = services.watcher.fresh().await?;
            targets.retain(|id| catalog.has(&id.name.topic, id.topic_id));
            let names = Vec::from_iter(targets.iter().map(|id| id.name.clone()));
            let to_end = Seek::OffsetSpec(OffsetSpec::Latest, Scope::All);
            let ends = resolve_seek(&services.admin, &to_end, &names, isolation).await?;
            let with_end = |id: TopicIdPartition| ends.get(&id.name).map(|end| (id, end.offset));
            Ok(targets.into_iter().filter_map(with_end).collect())
        };
        self.spawn(async move {
            Completion::EndOffsets {
                command_id,
                until_settled,
                ends: ends.await,
            }
        });
    }

    fn begin_seek(&mut self, command_id: String, seek: Seek, resume: bool) {
        let targets = match self.session.seek_targets(&seek) {
            Ok(targets) => targets,
            Err(problem) => return self.session.actions.reply(command_id, Err(problem)),
        };
        if self.group.is_some() {
            self.permissions.caller.audit(&seek);
        }
        let admin = &self.context.services.admin;
        let isolation = self.spec.isolation;
        self.inbox.lookup = Some(Lookup::HoldsAll);
        self.spawn(async move {
            let partitions = Vec::from_iter(targets.keys().cloned());
            let offsets = resolve_seek(admin, &seek, &partitions, isolation).await;
            Completion::SeekOffsets {
                command_id,
                targets,
                offsets,
                resume,
            }
        });
    }

    /// Gives the part of `source` that the caller may read.
    fn check_source(&self, source: Source) -> Result<Source, Problem> {
        self.session.check_open()?;
        let source = self.permissions.restrict(source)?;
        self.spec.check_source(&source, ["resubscribe"; 2])?;
        let kind = &self.spec.kind;
        if kind.resumes_from_commits() && kind.joins() != matches!(source, Source::Topics(_)) {
            let fault = "a session with a group cannot switch between `topics` and `partitions`";
            return Err(Problem::invalid("resubscribe", fault));
        }
        Ok(source)
    }

    fn begin_resubscribe(&mut self, command_id: String, source: Source) {
        let (watcher, spec) = (&self.context.services.watcher, self.spec.clone());
        match self.check_source(source).map(Box::new) {
            // A topic that seems to be missing may have been created a moment ago.
            Ok(source) if check_exists(&source, &spec, &watcher.current()).is_err() => {
                self.inbox.lookup = Some(Lookup::HoldsAllButAnswers);
                self.spawn(watcher.fresh().map(move |catalog| {
                    let found = catalog.and_then(|catalog| check_exists(&source, &spec, &catalog));
                    Completion::SourceChecked(command_id, found.map(|()| source))
                }));
            }
            checked => self.finish_resubscribe(command_id, checked),
        }
    }

    pub(super) fn finish_resubscribe(
        &mut self,
        command_id: String,
        source: Result<Box<Source>, Problem>,
    ) {
        self.inbox.lookup = None;
        // The caller's rights may have changed during the lookup.
        let source = source.and_then(|source| self.permissions.restrict(*source));
        match self.session.check_open().and(source) {
            Ok(source) => {
                self.session.actions.reply(command_id, Ok(()));
                self.subscription.replace(source);
                self.on_cluster_changed();
            }
            Err(problem) => self.session.actions.reply(command_id, Err(problem)),
        }
    }
}
