//! The commands on their way to a session's loop, from its client and from operators.

use std::collections::VecDeque;

use tokio::sync::mpsc;

use super::outbox::{self, WriteProgress};
use crate::{
    memory::MemoryBudget,
    model::{Problem, limits},
    session::api::{Command, OperatorCommand, Request},
};

const COMMANDS_PER_STEP: usize = 256;
/// The limit on unread replies and other events while the memory budget is short.
const UNREAD_BYTES_WHEN_SHORT: usize = 2 * limits::MIB;

/// Which of the later commands wait for a command that has asked Kafka something.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    /// The command changes what an answer means, as a Seek does.
    HoldsAll,
    /// Acks and other answers go ahead, in their own order, so that a slow broker times none out.
    HoldsAllButAnswers,
}

pub struct Inbox {
    requests: mpsc::Receiver<Request>,
    pub operator_commands: mpsc::Receiver<Box<OperatorCommand>>,
    /// Received, and not yet handled.
    backlog: VecDeque<Request>,
    /// Set while a command waits for an answer from Kafka.
    pub lookup: Option<Lookup>,
    has_ended: bool,
}

impl Inbox {
    pub fn new(
        requests: mpsc::Receiver<Request>,
        operator_commands: mpsc::Receiver<Box<OperatorCommand>>,
    ) -> Self {
        Self {
            requests,
            operator_commands,
            backlog: VecDeque::new(),
            lookup: None,
            has_ended: false,
        }
    }

    fn next_index(&self) -> Option<usize> {
        let is_answer = |request: &Request| request.command.as_ref().is_ok_and(Command::is_answer);
        match self.lookup {
            None => (!self.backlog.is_empty()).then_some(0),
            Some(Lookup::HoldsAll) => None,
            Some(Lookup::HoldsAllButAnswers) => self.backlog.iter().position(is_answer),
        }
    }

    /// The command whose turn it is.
    pub fn peek(&self) -> Option<&Result<Command, Problem>> {
        Some(&self.backlog[self.next_index()?].command)
    }

    pub fn pop(&mut self) -> Option<Request> {
        self.backlog.remove(self.next_index()?)
    }

    /// For a session that has ended: drops the commands that wait, and says whether one was Close.
    pub fn skip_to_close(&mut self) -> bool {
        (self.backlog.drain(..)).any(|request| matches!(request.command, Ok(Command::Close)))
    }

    /// Whether [`Inbox::receive`] has commands to take at once.
    pub fn has_more(&self) -> bool {
        self.takes_more() && !self.requests.is_empty()
    }

    fn takes_more(&self) -> bool {
        let looks_for_answers = self.lookup == Some(Lookup::HoldsAllButAnswers)
            && self.backlog.len() < COMMANDS_PER_STEP
            && self.next_index().is_none();
        !self.has_ended && (self.backlog.is_empty() || looks_for_answers)
    }

    /// Waits for an operator's command, or for more of the client's. Safe to cancel.
    pub async fn receive(&mut self) -> Option<OperatorCommand> {
        let mut requests = Vec::new();
        let takes_more = self.takes_more();
        tokio::select! {
            count = self.requests.recv_many(&mut requests, COMMANDS_PER_STEP), if takes_more => {
                self.has_ended = count == 0;
                self.backlog.extend(requests);
                None
            }
            Some(command) = self.operator_commands.recv() => Some(*command),
            else => std::future::pending().await,
        }
    }

    /// Set once no more answers can come, with how the session ends.
    pub fn disconnect(
        &self,
        progress: &WriteProgress,
        budget: &MemoryBudget,
    ) -> Option<Result<(), Problem>> {
        // Acks that were sent before a cancel may still be on their way here.
        if progress.abandoned && self.has_ended && self.backlog.is_empty() {
            Some(Ok(()))
        } else if progress.overflowing {
            Some(Err(outbox::unread(limits::UNREAD_EVENT_BYTES)))
        } else {
            let is_too_much = progress.unread_bytes > UNREAD_BYTES_WHEN_SHORT && budget.is_short();
            is_too_much.then(|| Err(outbox::unread(UNREAD_BYTES_WHEN_SHORT)))
        }
    }
}
