//! What becomes of a queue's records in flight: acks, nacks, outputs and dead letters. Does no I/O.

use std::{sync::Arc, time::Instant};

use super::{
    held::{Key, State},
    state::QueueState,
};
use crate::{
    kafka::AckType,
    model::{Output, Problem, Reason, limits},
    session::{
        api::{Nack, NackReason, Notice, RetrySchedule},
        state::{
            Action, Destination, FailedRecord, ForwardOutcome, IgnoredIds, MIN_NACK_DELAY, Nacked,
            OutputOutcome, Stats, WallClock, check_sent,
        },
    },
};

const DEAD_LETTERS_PER_WRITE: usize = 500;

impl QueueState {
    /// The stream has taken every record up to this delivery id.
    pub fn on_written(&mut self, id: u64) {
        if self.config.auto_ack {
            self.accept_through(id);
        }
    }

    pub fn ack(&mut self, ids: &[u64], through: u64) -> Result<IgnoredIds, Problem> {
        check_sent(
            "Ack",
            (through > 0).then_some(through).into_iter(),
            self.last_id,
        )?;
        let ignored = self.answer("Ack", ids, |state, _, key| {
            state.finish(key, AckType::Accept)
        })?;
        self.accept_through(through);
        Ok(ignored)
    }

    pub fn nack(&mut self, now: Instant, nack: &Nack) -> Result<Nacked, Problem> {
        nack.check(&self.config)?;
        let mut records = Vec::new();
        let ignored = self.answer("Nack", &nack.ids, |state, _, key| {
            let held = state.held.get(key);
            records.extend(
                held.and_then(|held| Some((held.partition.name.clone(), held.record()?.clone()))),
            );
            state.fail(now, key, nack)
        })?;
        Ok(Nacked { records, ignored })
    }

    pub fn extend(&mut self, now: Instant, ids: &[u64]) -> Result<IgnoredIds, Problem> {
        let deadline = now + self.config.window.ack_timeout;
        self.answer("Extend", ids, |state, id, key| {
            state.held.set(key, State::InFlight(id, deadline))
        })
    }

    /// They stay locked, since the broker would count a release as a delivery.
    pub fn release(&mut self, ids: &[u64]) -> Result<IgnoredIds, Problem> {
        self.answer("Release", ids, |state, _, key| {
            state.held.set(key, State::Ready)
        })
    }

    pub fn ack_with_outputs(
        &mut self,
        now: Instant,
        mut ids: Vec<u64>,
        outputs: Result<Vec<Output>, Problem>,
    ) -> Result<IgnoredIds, Problem> {
        ids.sort_unstable();
        ids.dedup();
        let mut keys = Vec::new();
        let stale = self.answer("Ack", &ids, |state, _, key| {
            state.held.set(key, State::Producing);
            keys.push(key);
        })?;
        match outputs {
            _ if !stale.is_empty() => {
                keys.into_iter()
                    .for_each(|key| self.held.set(key, State::Ready));
                ids.truncate(limits::IGNORED_IDS);
                return Ok(ids);
            }
            Ok(outputs) => self.outputs.push(keys, outputs),
            Err(problem) => {
                self.fail_outputs(now, keys, &problem.message);
                return Err(problem);
            }
        }
        Ok(Vec::new())
    }

    fn answer(
        &mut self,
        command: &str,
        ids: &[u64],
        mut answer: impl FnMut(&mut Self, u64, Key),
    ) -> Result<IgnoredIds, Problem> {
        check_sent(command, ids.iter().copied(), self.last_id)?;
        let mut ignored = Vec::new();
        for &id in ids {
            match self.held.in_flight.get(&id) {
                Some(&key) => answer(self, id, key),
                None => ignored.extend((ignored.len() < limits::IGNORED_IDS).then_some(id)),
            }
        }
        Ok(ignored)
    }

    fn accept_through(&mut self, through: u64) {
        while let Some((_, &key)) = self.held.in_flight.range(..=through).next() {
            self.finish(key, AckType::Accept);
        }
    }

    fn fail(&mut self, now: Instant, key: Key, nack: &Nack) {
        let Some(held) = self.held.get_mut(key) else {
            return;
        };
        held.attempts = held.attempts.saturating_add(1);
        held.failure = Some(nack.reason.clone());
        let delay = nack
            .delay
            .unwrap_or_else(|| self.schedule.delay(held.attempts));
        let state = match nack.dead_letter || self.config.is_out_of_attempts(held.attempts) {
            true => State::DeadLetter(now),
            false => State::Backoff(now + delay.clamp(MIN_NACK_DELAY, limits::QUEUE_DELAY)),
        };
        self.held.set(key, state);
    }

    fn fail_outputs(&mut self, now: Instant, keys: Vec<Key>, cause: &str) {
        let nack = Nack::for_outputs(cause);
        if let Some((key, held)) = keys
            .first()
            .and_then(|&key| Some((key, self.held.get(key)?)))
        {
            let problem = Reason::OutputFailed.because(&*nack.reason);
            (self.actions).notify(Notice::on_partition(
                &held.partition.name,
                Some(key.1),
                problem,
            ));
        }
        keys.into_iter().for_each(|key| self.fail(now, key, &nack));
    }

    pub(super) fn dead_letter(&mut self, now: Instant, key: Key, reason: Arc<str>) {
        if let Some(held) = self.held.get_mut(key) {
            held.failure = Some(reason);
        }
        self.held.set(key, State::DeadLetter(now));
    }

    pub(super) fn advance_writes(&mut self, now: Instant) {
        let held = &mut self.held;
        let write = self.outputs.begin_write(now, |keys| {
            let current =
                Vec::from_iter(keys.iter().filter(|&&key| held.is(key, State::Producing)));
            let is_whole = current.len() == keys.len();
            (current.into_iter().filter(|_| !is_whole))
                .for_each(|&key| held.set(key, State::Ready));
            is_whole
        });
        write
            .into_iter()
            .for_each(|outputs| self.actions.push(Action::Produce(outputs)));
        if !self.writing.is_empty() {
            return;
        }
        let mut records = Vec::new();
        // Kafka refuses a whole batch for one bad record.
        let most = if self.write_failures > 0 {
            1
        } else {
            DEAD_LETTERS_PER_WRITE
        };
        while let Some(&(_, key)) =
            (self.held.dead_letters.first()).filter(|(due, _)| now >= *due && records.len() < most)
        {
            self.held.set(key, State::WritingDeadLetter);
            let Some((held, record)) = self
                .held
                .get(key)
                .and_then(|held| Some((held, held.record()?)))
            else {
                unreachable!("a dead letter is decoded");
            };
            self.writing.push(key);
            records.push(FailedRecord {
                partition: held.partition.clone(),
                offset: key.1,
                record: record.clone(),
                attempts: held.attempts,
                reason: held.failure.clone().unwrap_or_default(),
                due_ms: None,
            });
        }
        if !records.is_empty() {
            self.actions
                .push(Action::Forward(Destination::DeadLetters, records));
        }
    }

    pub fn on_outputs_written(&mut self, now: Instant, outcomes: Vec<OutputOutcome>) {
        for (mut keys, outcome) in self
            .outputs
            .finish_write(now, outcomes)
            .into_iter()
            .flatten()
        {
            keys.retain(|&key| self.held.is(key, State::Producing));
            match outcome {
                Ok(()) => keys
                    .into_iter()
                    .for_each(|key| self.finish(key, AckType::Accept)),
                Err(cause) => self.fail_outputs(now, keys, &cause),
            }
        }
        let failure =
            (self.outputs.failure()).filter(|problem| self.notices.allow(now, problem.reason));
        self.actions.notify_all(failure.map(Notice::general));
    }

    pub fn on_dead_letters_written(&mut self, now: Instant, outcomes: Vec<ForwardOutcome>) {
        let has_failed =
            (outcomes.iter()).any(|outcome| matches!(outcome, ForwardOutcome::Failed(_)));
        self.write_failures = if has_failed {
            self.write_failures.saturating_add(1)
        } else {
            0
        };
        for (key, outcome) in std::mem::take(&mut self.writing).into_iter().zip(outcomes) {
            if !self.held.is(key, State::WritingDeadLetter) {
                continue;
            }
            let ForwardOutcome::Failed(cause) = outcome else {
                self.finish(key, AckType::Accept);
                continue;
            };
            let fault =
                format_args!("is not in the dead-letter topic yet, so it stays locked: {cause}");
            self.notify_about(now, key, Reason::DeadLetterFailed, fault);
            // It stays short, so that a session that closes can still try again.
            let delay = RetrySchedule::default_delay(self.write_failures.min(4));
            self.held.set(key, State::DeadLetter(now + delay));
        }
    }

    pub fn stats(&self, clock: WallClock) -> Stats {
        let oldest =
            (self.held.by_age.first()).and_then(|&(_, key)| Some((self.held.get(key)?, key.1)));
        Stats {
            delivered: self.last_id,
            unacked: self.held.len(),
            oldest_unacked: oldest
                .map(|(held, offset)| (held.partition.name.clone(), offset, held.since)),
            last_nack_reason: oldest.and_then(|(held, _)| {
                Some(NackReason {
                    text: held.failure.clone()?,
                    origin: held.partition.name.topic.clone(),
                })
            }),
            waiting_retries: self.held.backoffs.len(),
            next_retry_ms: (self.held.backoffs.first()).map(|&(due, _)| clock.millis_at(due)),
        }
    }
}
