//! The states of one pending record. `docs/architecture.md` has the diagram.
//!
//! A record is pending from when it leaves its partition's queue until it is settled, which means
//! acked or stored in the dead-letter topic.
//!
//! Invariant: its state changes only in [`PendingRecord::apply`].

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::model::{Record, RetryState};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// Keeps a client that nacks at once from spinning with the server.
const MIN_NACK_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordState {
    /// An earlier record with the same key is pending.
    WaitingForKey,
    /// It is sent as soon as the window allows.
    Due,
    /// The client has it under this delivery id, and has not answered.
    InFlight(u64),
    /// It was nacked, and is due again at this time.
    Backoff(Instant),
    /// With the number of writes to the dead-letter topic that have failed.
    DeadLettering(u32, WriteStep),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteStep {
    Queued,
    Writing,
    Backoff(Instant),
}

#[derive(Debug)]
pub enum Transition {
    KeyTaken,
    KeyFreed,
    Sent(u64),
    /// With the reason, and the delay if the client chose one.
    Nacked(Arc<str>, Option<Duration>),
    /// No answer can come. The client may have received the record, and failed because of it.
    Disconnected {
        was_received: bool,
        counts_as_attempt: bool,
    },
    BackoffEnded,
    /// With the reason.
    DeadLetter(Arc<str>),
    WriteStarted,
    WriteFailed,
}

pub struct PendingRecord {
    pub record: Record,
    /// How many records of its partition became pending before it.
    pub sequence: u64,
    state: RecordState,
    /// When it was first sent, or else when it became pending.
    pub since: Instant,
    /// From its first delivery on, a record takes room in the window.
    pub was_sent: bool,
    /// Failed attempts, in this session and earlier ones.
    pub attempts: u32,
    /// It was in flight at a disconnect, and has had no answer since.
    pub was_in_flight_at_disconnect: bool,
    /// Why it last failed in this session.
    pub failure: Option<Arc<str>>,
}

impl PendingRecord {
    pub fn new(now: Instant, record: Record, sequence: u64, inherited: &RetryState) -> Self {
        let offset = record.position.offset;
        Self {
            record,
            sequence,
            state: RecordState::Due,
            since: now,
            was_sent: false,
            attempts: inherited.attempts_of(offset),
            was_in_flight_at_disconnect: inherited.was_in_flight_at_disconnect(offset),
            failure: None,
        }
    }

    pub fn state(&self) -> RecordState {
        self.state
    }

    pub fn offset(&self) -> i64 {
        self.record.position.offset
    }

    /// What a commit's metadata says about this record.
    pub fn retry_state(&self) -> (u32, bool) {
        (self.attempts, self.was_in_flight_at_disconnect)
    }

    /// Panics on a transition that the state does not have, which is a bug in the caller.
    pub fn apply(&mut self, now: Instant, transition: Transition) {
        use RecordState::*;
        use Transition::*;
        self.state = match (self.state, transition) {
            (Due, KeyTaken) => {
                self.record = self.record.detached();
                WaitingForKey
            }
            (WaitingForKey, KeyFreed) | (Backoff(_), BackoffEnded) => Due,
            (Due, Sent(id)) => {
                if !std::mem::replace(&mut self.was_sent, true) {
                    self.since = now;
                }
                InFlight(id)
            }
            (InFlight(_), Nacked(reason, delay)) => {
                self.attempts = self.attempts.saturating_add(1);
                self.was_in_flight_at_disconnect = false;
                self.fail(reason);
                let delay = delay.unwrap_or(retry_delay(self.attempts));
                Backoff(now + delay.max(MIN_NACK_DELAY))
            }
            (
                InFlight(_),
                Disconnected {
                    was_received,
                    counts_as_attempt,
                },
            ) => {
                self.was_in_flight_at_disconnect |= was_received;
                self.attempts = self.attempts.saturating_add(counts_as_attempt.into());
                Due
            }
            (WaitingForKey | Due | InFlight(_) | Backoff(_), DeadLetter(reason)) => {
                self.fail(reason);
                DeadLettering(0, WriteStep::Queued)
            }
            (DeadLettering(failures, WriteStep::Queued), WriteStarted) => {
                DeadLettering(failures, WriteStep::Writing)
            }
            (DeadLettering(failures, WriteStep::Writing), WriteFailed) => {
                let failures = failures.saturating_add(1);
                DeadLettering(failures, WriteStep::Backoff(now + retry_delay(failures)))
            }
            (DeadLettering(failures, WriteStep::Backoff(_)), BackoffEnded) => {
                DeadLettering(failures, WriteStep::Queued)
            }
            (state, transition) => unreachable!("{transition:?} of a record that is {state:?}"),
        };
    }

    /// A record that has failed may stay long, so it stops sharing a buffer with others.
    fn fail(&mut self, reason: Arc<str>) {
        if self.failure.replace(reason).is_none() {
            self.record = self.record.detached();
        }
    }
}

/// The documented retry schedule. It has no jitter, so records that fail together stay in order.
fn retry_delay(failures: u32) -> Duration {
    let factor = 2_u32.saturating_pow(failures.saturating_sub(1));
    FIRST_RETRY_DELAY
        .saturating_mul(factor)
        .min(MAX_RETRY_DELAY)
}
