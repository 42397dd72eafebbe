//! The Commit commands that wait for Kafka to store the acks that came before them.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::actions::Actions;
use crate::model::{Problem, Reason, limits};

/// How long a Commit or a Seek command waits for the broker.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct CommitCommands(VecDeque<Waiting>);

struct Waiting {
    command_id: String,
    /// The owner's count of its writes when the command came. It never falls.
    mark: u64,
    deadline: Instant,
}

impl CommitCommands {
    pub fn push(&mut self, now: Instant, command_id: String, mark: u64, actions: &mut Actions) {
        if self.0.len() >= limits::WAITING_COMMITS {
            let cause = "too many Commit commands wait for the broker";
            return actions.reply(command_id, Err(Reason::TooManyCommits.because(cause)));
        }
        self.0.push_back(Waiting {
            command_id,
            mark,
            deadline: now + REPLY_TIMEOUT,
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.front().map(|command| command.deadline)
    }

    /// Answers the commands whose mark is below `bound`, and says whether there were any.
    pub fn reply_below(
        &mut self,
        bound: u64,
        outcome: Result<(), Problem>,
        actions: &mut Actions,
    ) -> bool {
        let count = self.0.len();
        while let Some(command) = self.0.pop_front_if(|command| command.mark < bound) {
            actions.reply(command.command_id, outcome.clone());
        }
        self.0.len() < count
    }

    pub fn fail_overdue(&mut self, now: Instant, cause: &str, actions: &mut Actions) {
        while let Some(command) = self.0.pop_front_if(|command| now >= command.deadline) {
            let message = format!("the commit is still being retried: {cause}");
            actions.reply(
                command.command_id,
                Err(Reason::CommitFailed.because(message)),
            );
        }
    }
}
