//! The states of a pending record that is not part of a run. `docs/architecture.md` has the diagram.
//!
//! A record is pending from when it leaves its partition's queue until it is settled, which means
//! acked, or stored in the dead-letter topic or the retry topic.
//!
//! Invariant: its state changes only in [`PendingRecord::apply`].

use std::{sync::Arc, time::Instant};

use super::clock::WallClock;
use crate::{
    model::{Disconnects, Origin, Record, RetryState},
    session::api::RetrySchedule,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordState {
    /// An earlier record with the same key is pending.
    WaitingForKey,
    /// It is sent as soon as the window allows.
    Due,
    /// The client has it under this delivery id, and has not answered.
    InFlight(u64),
    /// It is acked under this delivery id, and its outputs are not yet stored.
    Producing(u64),
    /// It is acked, and waits for earlier records of its partition, which may still fail.
    Acked,
    /// It has failed, and is due again at this time.
    Backoff(Instant),
    /// With the number of writes that have failed.
    Forwarding(Destination, u32, WriteStep),
}

/// A topic that failed records are written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    DeadLetters,
    Retries,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteStep {
    Queued,
    Writing,
    Backoff(Instant),
}

#[derive(Debug)]
pub enum Transition {
    Admitted,
    KeyTaken,
    KeyFreed,
    /// Its stored due time has not come.
    NotDue(Instant),
    Sent(u64),
    /// The client gives it back untried.
    Released,
    /// An earlier record of its partition has failed, or was released.
    TakenBack,
    AckedEarly,
    AckedWithOutputs,
    /// Its ack also named a record that was no longer in flight.
    AckVoided,
    Nacked {
        reason: Arc<str>,
        due: Instant,
        due_ms: i64,
    },
    /// It has failed while the circuit is open. It waits only if the client has chosen a delay.
    Excused {
        reason: Arc<str>,
        due: Option<Instant>,
    },
    /// The batch that it was in has failed.
    Split {
        batch_limit: u32,
        due: Option<Instant>,
    },
    /// It is the one record at fault, and its client handles batches.
    FailedAlone,
    /// The breaker has counted the failure of its batch as this record's.
    ShownToBreaker,
    Postponed(Instant),
    /// No answer can come.
    Disconnected {
        disconnects: Disconnects,
        counts_as_attempt: bool,
    },
    /// In a queue, a record that has failed makes room for another.
    LeftWindow,
    BackoffEnded,
    /// With the reason.
    DeadLetter(Arc<str>),
    ToRetryTopic,
    WriteStarted,
    WriteDeferred,
    WriteFailed,
}

pub struct PendingRecord {
    pub record: Record,
    /// Set for a record from the retry topic.
    pub origin: Option<Arc<Origin>>,
    /// How many records of its partition left the queue before it.
    pub sequence: u64,
    state: RecordState,
    /// When it entered the window, or else when it became pending. It stays once the record has failed.
    pub since: Instant,
    /// From its first delivery on, or while it waits in place.
    pub is_in_window: bool,
    /// Covers this session and earlier ones.
    pub retry: RetryState,
    /// Why it last failed. Empty if that was in an earlier session.
    pub failure: Option<Arc<str>>,
    /// Its failures while the circuit was open, which are not among its attempts.
    pub excused_failures: u32,
    pub is_known_to_breaker: bool,
    /// Set once a batch with it has failed: it is isolated, with at most this many records.
    pub batch_limit: Option<u32>,
}

impl RecordState {
    /// Whether the client has the record, or has acked it without settling it yet.
    pub fn is_sent(self) -> bool {
        matches!(self, Self::InFlight(_) | Self::Producing(_) | Self::Acked)
    }
}

impl PendingRecord {
    /// The record may stay long, so it is copied out of the buffer that it shares with others.
    pub fn new(now: Instant, record: &Record) -> Self {
        Self {
            record: record.detached(),
            origin: None,
            sequence: 0,
            state: RecordState::Due,
            since: now,
            is_in_window: false,
            retry: RetryState::default(),
            failure: None,
            excused_failures: 0,
            is_known_to_breaker: false,
            batch_limit: None,
        }
    }

    pub fn state(&self) -> RecordState {
        self.state
    }

    pub fn offset(&self) -> i64 {
        self.record.position.offset
    }

    /// No encoding of its delivery is longer than this.
    pub fn size(&self) -> usize {
        self.record.size() + self.origin.as_deref().map_or(0, Origin::size)
    }

    /// Set if its stored due time has not come.
    pub fn later_due_time(&self, now: Instant, clock: WallClock) -> Option<Instant> {
        let due = self.retry.due_ms.map(|millis| clock.instant_at(millis));
        due.filter(|&due| now < due)
    }

    /// What the progress map must say of it. Unset if the record itself says as much.
    pub fn stored_state(&self) -> Option<RetryState> {
        let known_attempts = self.origin.as_ref().map_or(0, |origin| origin.attempts);
        let retry = self.retry;
        (retry.attempts != known_attempts || retry.disconnects != Disconnects::None).then(|| {
            // Neighbours that are due in the same second then share one entry.
            let due_ms = (retry.due_ms).map(|millis| millis.saturating_add(999) / 1000 * 1000);
            RetryState { due_ms, ..retry }
        })
    }

    /// Panics on a transition that the state does not have, which is a bug in the caller.
    pub fn apply(&mut self, now: Instant, transition: Transition) {
        use RecordState::*;
        use Transition::*;
        self.state = match (self.state, transition) {
            (Due, KeyTaken) => WaitingForKey,
            (Due, Admitted) | (WaitingForKey, KeyFreed) => Due,
            (Backoff(_), BackoffEnded) => {
                self.retry.due_ms = None;
                Due
            }
            (Due, NotDue(due)) => {
                if self.origin.is_none() {
                    self.is_in_window = true;
                    self.failure = Some("".into());
                }
                Backoff(due)
            }
            (Forwarding(Destination::Retries, _, WriteStep::Writing), NotDue(due)) => Backoff(due),
            (Due, Sent(id)) => {
                if !self.is_in_window && self.failure.is_none() {
                    self.since = now;
                }
                self.is_in_window = true;
                self.retry.due_ms = None;
                InFlight(id)
            }
            (
                InFlight(_) | Producing(_),
                Nacked {
                    reason,
                    due,
                    due_ms,
                },
            ) => {
                self.retry = RetryState {
                    attempts: self.retry.attempts.saturating_add(1),
                    due_ms: Some(due_ms),
                    disconnects: Disconnects::None,
                };
                self.failure = Some(reason);
                self.is_known_to_breaker = true;
                Backoff(due)
            }
            (InFlight(_) | Producing(_), Excused { reason, due }) => {
                self.retry.disconnects = Disconnects::None;
                self.excused_failures = self.excused_failures.saturating_add(1);
                self.failure = Some(reason);
                self.is_known_to_breaker = true;
                self.is_in_window = false;
                due.map_or(Due, Backoff)
            }
            (InFlight(_) | Producing(_), Split { batch_limit, due }) => {
                self.retry.disconnects = Disconnects::None;
                self.batch_limit = Some(batch_limit);
                self.is_in_window = false;
                due.map_or(Due, Backoff)
            }
            (state @ (InFlight(_) | Producing(_)), FailedAlone) => {
                self.batch_limit = Some(1);
                state
            }
            (state @ (InFlight(_) | Producing(_)), ShownToBreaker) => {
                self.is_known_to_breaker = true;
                state
            }
            (Due, Postponed(due)) => Backoff(due),
            (
                InFlight(_),
                Disconnected {
                    disconnects,
                    counts_as_attempt,
                },
            ) => {
                self.retry.disconnects = disconnects;
                self.retry.attempts = self.retry.attempts.saturating_add(counts_as_attempt.into());
                Due
            }
            (WaitingForKey | Due | InFlight(_) | Producing(_) | Backoff(_), DeadLetter(reason)) => {
                self.retry.due_ms = None;
                self.failure = Some(reason);
                Forwarding(Destination::DeadLetters, 0, WriteStep::Queued)
            }
            (state, LeftWindow) => {
                self.is_in_window = false;
                state
            }
            (InFlight(id), AckedWithOutputs) => Producing(id),
            (InFlight(_) | Producing(_), AckedEarly) => Acked,
            (InFlight(_), Released) | (Producing(_), AckVoided) => Due,
            (InFlight(_) | Producing(_) | Acked, TakenBack) => Due,
            (Backoff(_), ToRetryTopic) => Forwarding(Destination::Retries, 0, WriteStep::Queued),
            (Forwarding(to, failures, WriteStep::Queued), WriteStarted) => {
                Forwarding(to, failures, WriteStep::Writing)
            }
            (Forwarding(to, failures, WriteStep::Writing), WriteFailed) => {
                let failures = failures.saturating_add(1);
                let delay = RetrySchedule::default_delay(failures);
                Forwarding(to, failures, WriteStep::Backoff(now + delay))
            }
            (Forwarding(to, failures, WriteStep::Writing), WriteDeferred)
            | (Forwarding(to, failures, WriteStep::Backoff(_)), BackoffEnded) => {
                Forwarding(to, failures, WriteStep::Queued)
            }
            (state, transition) => unreachable!("{transition:?} of a record that is {state:?}"),
        };
    }
}
