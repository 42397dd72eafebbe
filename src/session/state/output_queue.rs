//! Acks whose outputs wait to be written.
//!
//! Invariant: one write is under way at most, so outputs keep the order of their acks.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::index::Sent;
use crate::{
    kafka::{self, Fault},
    model::{Output, Problem, Reason, limits::MIB},
};

const MIN_WRITE_BYTES: usize = 16 * 1024;
const MAX_WRITE_BYTES: usize = 4 * MIB;
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// What a write has done with one ack's outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OutputOutcome {
    Stored,
    /// One can never be written, for this cause.
    Refused(String),
    /// With the cause, and those that must be written again unless all must.
    Failed(String, Option<Vec<Missing>>),
    /// A transaction has no room for them yet, which is no failure.
    Deferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Missing {
    /// Among its ack's outputs.
    pub index: usize,
    /// Where it was sent, and so where no later output is left ahead of it.
    pub partition: Option<i32>,
}

impl From<Result<(), kafka::Error>> for OutputOutcome {
    fn from(outcome: Result<(), kafka::Error>) -> Self {
        match outcome {
            Ok(()) => Self::Stored,
            Err(error) if error.fault == Fault::Deferred => Self::Deferred,
            Err(error) if error.refuses_record() => Self::Refused(error.message),
            Err(error) => Self::Failed(error.message, None),
        }
    }
}

struct Ack {
    records: Vec<Sent>,
    outputs: Vec<Output>,
    bytes: usize,
}

impl Ack {
    fn keep_only(&mut self, mut missing: Vec<Missing>) {
        missing.sort_unstable_by_key(|missing| missing.index);
        let pinned = missing.into_iter().map(|Missing { index, partition }| {
            let mut output = self.outputs[index].clone();
            output.record.partition = partition.or(output.record.partition);
            output
        });
        self.outputs = pinned.collect();
    }
}

pub struct OutputQueue {
    waiting: VecDeque<Ack>,
    writing: Vec<Ack>,
    /// Of both.
    bytes: usize,
    /// It shrinks while writes fail, so that one fits in its time limit on a slow link.
    write_bytes: usize,
    /// Set after a write that has left something to write again.
    retry_at: Option<Instant>,
    /// Why the last write failed.
    failure: Option<String>,
    pub was_used: bool,
}

impl Default for OutputQueue {
    fn default() -> Self {
        Self {
            waiting: VecDeque::new(),
            writing: Vec::new(),
            bytes: 0,
            write_bytes: MAX_WRITE_BYTES,
            retry_at: None,
            failure: None,
            was_used: false,
        }
    }
}

impl OutputQueue {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_writing(&self) -> bool {
        !self.writing.is_empty()
    }

    /// Set while Kafka does not take them.
    pub fn failure(&self) -> Option<Problem> {
        let cause = self.failure.as_ref().filter(|_| self.bytes > 0)?;
        Some(Reason::OutputFailed.because(format!(
            "the outputs of an ack are not stored yet, and are being retried: {cause}"
        )))
    }

    pub fn deadline(&self) -> Option<Instant> {
        (self.retry_at).filter(|_| !self.is_writing() && !self.waiting.is_empty())
    }

    pub fn push(&mut self, records: Vec<Sent>, outputs: Vec<Output>) {
        self.was_used = true;
        let bytes = size_of::<Ack>() + outputs.iter().map(Output::size).sum::<usize>();
        self.bytes += bytes;
        self.waiting.push_back(Ack {
            records,
            outputs,
            bytes,
        });
    }

    /// The outputs of the next write, by ack. An ack is dropped unless `is_current` for its records.
    pub fn begin_write(
        &mut self,
        now: Instant,
        mut is_current: impl FnMut(&[Sent]) -> bool,
    ) -> Option<Vec<Vec<Output>>> {
        if self.is_writing() || self.retry_at.is_some_and(|due| now < due) {
            return None;
        }
        let mut bytes = 0;
        while let Some(ack) = self.waiting.pop_front_if(|_| bytes < self.write_bytes) {
            if is_current(&ack.records) {
                bytes += ack.bytes;
                self.writing.push(ack);
            } else {
                self.bytes -= ack.bytes;
            }
        }
        (self.is_writing()).then(|| self.writing.iter().map(|ack| ack.outputs.clone()).collect())
    }

    /// For each ack of the write: its records and how it has ended, unless it is written again.
    pub fn finish_write(
        &mut self,
        now: Instant,
        outcomes: Vec<OutputOutcome>,
    ) -> Vec<Option<Finished>> {
        self.failure = None;
        let mut again = Vec::new();
        let mut written_bytes = 0;
        let finish = |(mut ack, outcome): (Ack, OutputOutcome)| {
            written_bytes += ack.bytes;
            let end = match outcome {
                OutputOutcome::Stored => Some(Ok(())),
                OutputOutcome::Refused(cause) => Some(Err(cause)),
                OutputOutcome::Deferred => None,
                OutputOutcome::Failed(cause, missing) => {
                    self.failure = Some(cause);
                    missing.into_iter().for_each(|some| ack.keep_only(some));
                    None
                }
            };
            let Some(end) = end else {
                again.push(ack);
                return None;
            };
            self.bytes -= ack.bytes;
            Some((ack.records, end))
        };
        let finished = std::mem::take(&mut self.writing)
            .into_iter()
            .zip(outcomes)
            .map(finish)
            .collect();
        let next_bytes = match self.failure {
            Some(_) => written_bytes / 4,
            None => self.write_bytes.max(2 * written_bytes),
        };
        self.write_bytes = next_bytes.clamp(MIN_WRITE_BYTES, MAX_WRITE_BYTES);
        self.retry_at = (!again.is_empty()).then(|| now + RETRY_DELAY);
        again
            .into_iter()
            .rev()
            .for_each(|ack| self.waiting.push_front(ack));
        finished
    }
}

/// An ack's records, and why its outputs can never be written.
pub type Finished = (Vec<Sent>, Result<(), String>);
