//! The commands on their way to a session's loop, from its client and from operators.

use std::collections::VecDeque;

use tokio::sync::mpsc;

use super::outbox::{self, WriteProgress};
use crate::{
    memory::MemoryBudget,
    model::{Problem, limits},
    session::api::{OperatorCommand, Request},
};

const COMMANDS_PER_STEP: usize = 256;
/// The limit on unread replies and other events while the memory budget is short.
const UNREAD_BYTES_WHEN_SHORT: usize = 2 * limits::MIB;

pub struct Inbox {
    pub requests: mpsc::Receiver<Request>,
    pub operator_commands: mpsc::Receiver<Box<OperatorCommand>>,
    /// Received, and not yet handled.
    pub backlog: VecDeque<Request>,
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
            has_ended: false,
        }
    }

    /// Waits for an operator's command, or fills an empty backlog. Safe to cancel.
    pub async fn receive(&mut self) -> Option<OperatorCommand> {
        let mut requests = Vec::new();
        tokio::select! {
            count = self.requests.recv_many(&mut requests, COMMANDS_PER_STEP),
                if self.backlog.is_empty() && !self.has_ended => {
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
