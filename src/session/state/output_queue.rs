//! Acks whose outputs wait to be written. `K` names a record.
//!
//! Invariant: one write is under way at most, so outputs keep the order of their acks.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{
    kafka,
    model::{Output, Problem, Reason, limits::MIB},
};

const WRITE_BYTES: usize = 4 * MIB;
const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(200);

struct Ack<K> {
    records: Vec<K>,
    outputs: Vec<Output>,
    bytes: usize,
}

pub struct OutputQueue<K> {
    waiting: VecDeque<Ack<K>>,
    writing: Vec<Ack<K>>,
    /// Of both.
    bytes: usize,
    /// After a write that will be repeated: when, and why it failed.
    failure: Option<(Instant, String)>,
}

impl<K> Default for OutputQueue<K> {
    fn default() -> Self {
        Self {
            waiting: VecDeque::new(),
            writing: Vec::new(),
            bytes: 0,
            failure: None,
        }
    }
}

impl<K> OutputQueue<K> {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_writing(&self) -> bool {
        !self.writing.is_empty()
    }

    /// Set while Kafka does not take them.
    pub fn failure(&self) -> Option<Problem> {
        let (_, cause) = self.failure.as_ref().filter(|_| self.bytes > 0)?;
        Some(Reason::OutputFailed.because(format!(
            "the outputs of an ack are not stored yet, and are being retried: {cause}"
        )))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let (due, _) = self.failure.as_ref()?;
        (!self.is_writing() && !self.waiting.is_empty()).then_some(*due)
    }

    pub fn push(&mut self, records: Vec<K>, outputs: Vec<Output>) {
        let bytes = size_of::<Ack<K>>() + outputs.iter().map(Output::size).sum::<usize>();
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
        mut is_current: impl FnMut(&[K]) -> bool,
    ) -> Option<Vec<Vec<Output>>> {
        if self.is_writing() || self.failure.as_ref().is_some_and(|(due, _)| now < *due) {
            return None;
        }
        let mut bytes = 0;
        while let Some(ack) = self.waiting.pop_front_if(|_| bytes < WRITE_BYTES) {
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
        outcomes: Vec<Result<(), kafka::Error>>,
    ) -> Vec<Option<Finished<K>>> {
        self.failure = None;
        let mut again = Vec::new();
        let finish = |(ack, outcome): (Ack<K>, Result<(), kafka::Error>)| match outcome {
            Err(error) if !error.refuses_record() => {
                self.failure = Some((now + DELAY_AFTER_FAILURE, error.message));
                again.push(ack);
                None
            }
            outcome => {
                self.bytes -= ack.bytes;
                Some((ack.records, outcome.map_err(|error| error.message)))
            }
        };
        let finished = std::mem::take(&mut self.writing)
            .into_iter()
            .zip(outcomes)
            .map(finish)
            .collect();
        again
            .into_iter()
            .rev()
            .for_each(|ack| self.waiting.push_front(ack));
        finished
    }
}

/// An ack's records, and why its outputs can never be written.
pub type Finished<K> = (Vec<K>, Result<(), String>);
