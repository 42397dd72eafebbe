//! Passes the client's commands to the machine.

use std::time::Instant;

use super::Driver;
use crate::{
    model::{Problem, Reason},
    session::{Command, Notice, Request, Source, subscription::check_exists},
};

impl Driver<'_> {
    pub(super) async fn obey(&mut self, request: Request) {
        let (now, machine, command_id) = (Instant::now(), &mut self.machine, request.command_id);
        match request.command {
            Err(problem) => machine.reply(command_id, Err(problem)),
            Ok(Command::Ack { ids, through }) => {
                let outcome = machine.ack(&ids, through);
                machine.reply(command_id, outcome);
            }
            Ok(Command::Commit) => {
                if self.auto_ack {
                    machine.ack(&[], self.outbox.progress().taken_id).ok();
                }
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
                machine.abort(now, Ok(()));
            }
            Ok(Command::Garbled(cause)) => {
                let message = format!("the request stream broke: {cause}");
                machine.abort(now, Err(Reason::InvalidArgument.because(message)));
            }
            Ok(Command::Resubscribe(source)) => {
                let outcome = self.check_source(&source).await;
                let accepted = outcome.is_ok();
                self.machine.reply(command_id, outcome);
                if accepted {
                    self.subscription.replace(source);
                    self.attempt(Self::follow_cluster);
                }
            }
        }
    }

    async fn check_source(&self, source: &Source) -> Result<(), Problem> {
        if self.machine.is_closing() {
            return Err(Reason::SessionClosing.because("the session is closing"));
        }
        let by_topics = matches!(source, Source::Topics(_));
        if self
            .membership
            .as_ref()
            .is_some_and(|m| m.joins() != by_topics && self.broadcast.is_none())
        {
            let fault = "a session with a group cannot switch between `topics` and `partitions`";
            return Err(Problem::invalid("resubscribe", fault));
        }
        let catalog = self.view.borrow().catalog.clone();
        match check_exists(source, &catalog) {
            Ok(()) => Ok(()),
            // It may have been created a moment ago.
            Err(_) => check_exists(source, &*self.seat.services.watcher.fresh().await?),
        }
    }
}
