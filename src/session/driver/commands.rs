//! Passes the client's commands to the machine.

use std::time::Instant;

use futures_util::FutureExt;

use super::{Driver, Errand};
use crate::{
    model::{Problem, Reason},
    session::{Command, Notice, Request, Seek, Source, seek::locate, subscription::check_exists},
    telemetry::NACKED,
};

impl Driver<'_> {
    /// Commands take effect in their order, so a Resume cannot pass the Seek before it.
    pub(super) fn can_obey(&self) -> bool {
        match self.backlog.front().map(|next| &next.command) {
            _ if self.is_locating => false,
            Some(Ok(Command::Seek(_))) => !self.machine.is_seeking(),
            Some(_) => true,
            None => !self.requests.is_empty(),
        }
    }

    pub(super) async fn obey_backlog(&mut self) {
        while self.can_obey()
            && let Some(request) = self.backlog.pop_front()
        {
            let Request {
                command_id,
                command,
                held,
            } = request;
            self.obey(command_id, command).await;
            drop(held);
        }
    }

    /// Whether every command that the client will ever send has been handled.
    pub(super) fn has_handled_all_commands(&self) -> bool {
        self.requests_have_ended && self.backlog.is_empty()
    }

    async fn obey(&mut self, command_id: String, command: Result<Command, Problem>) {
        let (now, machine) = (Instant::now(), &mut self.machine);
        match command {
            Err(problem) => machine.reply(command_id, Err(problem)),
            Ok(Command::Ack { ids, through }) => {
                let outcome = machine.ack(&ids, through);
                machine.reply(command_id, outcome);
            }
            Ok(Command::Nack(nack)) => {
                let outcome = machine.nack(now, &nack).map(|count| NACKED.add(count));
                machine.reply(command_id, outcome);
            }
            Ok(Command::Pause(scope)) => {
                let outcome = machine.set_paused(&scope, true);
                machine.reply(command_id, outcome);
            }
            Ok(Command::Resume(scope)) => {
                let outcome = machine.set_paused(&scope, false);
                machine.reply(command_id, outcome);
            }
            Ok(Command::Seek(seek)) => self.begin_seek(command_id, seek),
            Ok(Command::Commit) => {
                machine.taken(self.outbox.progress().taken_id);
                machine.commit(now, command_id);
            }
            Ok(Command::Close) => machine.close_command(now, command_id),
            Ok(Command::HalfClose) if self.auto_ack => {}
            Ok(Command::HalfClose) => {
                if !machine.is_closing() {
                    machine.notify(Notice::general(Reason::HalfClosed.because(
                        "the request stream has ended, so no ack can come and the session \
                         closes; keep it open, or set `ack_mode` to ACK_MODE_AUTO",
                    )));
                }
                machine.taken(self.outbox.progress().taken_id);
                machine.broke(now, Ok(()));
            }
            Ok(Command::Malformed(problem)) => {
                machine.taken(self.outbox.progress().taken_id);
                machine.broke(now, Err(problem));
            }
            Ok(Command::Resubscribe(source)) => {
                let outcome = self.check_source(source).await;
                self.machine.reply(command_id, outcome.clone().map(drop));
                if let Ok(source) = outcome {
                    self.subscription.replace(source);
                    self.attempt(Self::follow_cluster);
                }
            }
        }
    }

    fn begin_seek(&mut self, command_id: String, seek: Seek) {
        let sought = match self.machine.sought(&seek) {
            Ok(sought) => sought,
            Err(problem) => return self.machine.reply(command_id, Err(problem)),
        };
        if self.warrant.commits() {
            self.warrant.caller.audit(&seek);
        }
        let placer = self.placer.clone();
        let errand = async move {
            let partitions = Vec::from_iter(sought.keys().cloned());
            let offsets = locate(&placer.admin, &seek, &partitions, placer.isolation).await;
            Errand::Located(command_id, sought, offsets)
        };
        self.is_locating = true;
        self.errands.push(errand.boxed());
    }

    async fn check_source(&mut self, source: Source) -> Result<Source, Problem> {
        if self.machine.is_closing() {
            return Err(Reason::SessionClosing.because("the session is closing"));
        }
        let source = self.warrant.restrict(source)?;
        source.check_spares(
            "resubscribe",
            self.dead_letters.as_ref().map(|it| &it.topic),
        )?;
        let by_topics = matches!(source, Source::Topics(_));
        if self
            .membership
            .as_ref()
            .is_some_and(|m| m.joins() != by_topics)
        {
            let fault = "a session with a group cannot switch between `topics` and `partitions`";
            return Err(Problem::invalid("resubscribe", fault));
        }
        let catalog = self.view.borrow().catalog.clone();
        if check_exists(&source, &catalog).is_err() {
            // It may have been created a moment ago.
            check_exists(&source, &*self.seat.services.watcher.fresh().await?)?;
        }
        Ok(source)
    }
}
