//! What passes between the members and their coordinator.

use std::time::Duration;

use crate::kafka::{Error, Fault, member::messages::Answer};

pub const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
pub const REBALANCE_TIMEOUT: Duration = Duration::from_secs(30);

pub type CallId = u64;

/// On their way to the members.
#[derive(Default)]
pub struct Replies(pub Vec<(CallId, Result<Answer, Error>)>);

impl Replies {
    pub fn answer(&mut self, call: CallId, answer: Answer) {
        self.0.push((call, Ok(answer)));
    }

    pub fn refuse(&mut self, call: CallId, fault: Fault) {
        self.0.push((call, Err(fault.because("it is refused"))));
    }
}
