//! What a session may say and commit, worked out from whole histories in the slowest way.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use super::{
    assignment::{ModelAssignment, Seen, Stage},
    log::Log,
};
use crate::{
    model::{PauseChange, Pauses, Problem, Reason, TopicPartition},
    session::{
        Batch, DeliveryConfig, Event, Nack, SessionKind,
        state::{Commit, FailedRecord, WallClock},
    },
};

/// What a Reply of success says has been stored.
enum Owed {
    AtLeast(Vec<(TopicPartition, i64)>),
    Exactly(TopicPartition, i64),
}

pub struct Model {
    pub kind: SessionKind,
    pub config: DeliveryConfig,
    pub clock: WallClock,
    /// The end offsets that the last lookups found.
    pub ends: BTreeMap<TopicPartition, i64>,
    /// The session closed because of an ack timeout.
    timed_out: bool,
    pub logs: BTreeMap<TopicPartition, Log>,
    pub assignments: BTreeMap<TopicPartition, ModelAssignment>,
    pub last_id: u64,
    isolated_id: u64,
    /// A record was taken from the client unanswered.
    pub has_abandoned_deliveries: bool,
    pub is_paused: bool,
    /// The last command for the whole group that the session has had, or has read.
    pub group_pause: Option<Arc<PauseChange>>,
    pub last_pause_ms: i64,
    /// What the last lookups found.
    pub pauses: BTreeMap<TopicPartition, Pauses>,
    asked: BTreeMap<String, Owed>,
    /// The dead letters under way, each while its answer still counts.
    writing: Vec<Option<(TopicPartition, i64)>>,
    /// A partition went, since the close began, with acks that were not stored.
    acks_dropped: bool,
    pub closing: bool,
    is_broken: bool,
    pub end: Option<Result<(), Problem>>,
    pub happened: BTreeSet<&'static str>,
}

impl Model {
    pub fn new(
        kind: SessionKind,
        config: DeliveryConfig,
        clock: WallClock,
        logs: BTreeMap<TopicPartition, Log>,
        happened: BTreeSet<&'static str>,
    ) -> Self {
        Self {
            kind,
            ends: BTreeMap::new(),
            timed_out: false,
            config,
            clock,
            logs,
            assignments: BTreeMap::new(),
            last_id: 0,
            isolated_id: 0,
            has_abandoned_deliveries: false,
            is_paused: false,
            group_pause: None,
            last_pause_ms: 0,
            pauses: BTreeMap::new(),
            asked: BTreeMap::new(),
            writing: Vec::new(),
            acks_dropped: false,
            closing: false,
            is_broken: false,
            end: None,
            happened,
        }
    }

    pub fn log(&mut self, partition: &TopicPartition) -> &mut Log {
        self.logs.get_mut(partition).unwrap()
    }

    fn commits(&self) -> bool {
        self.kind != SessionKind::Groupless
    }

    /// What the client can still answer: the id, the partition and the offset.
    pub fn in_flight(&self, now: Instant) -> Vec<(u64, TopicPartition, i64)> {
        let open = self
            .assignments
            .iter()
            .filter(|(_, assignment)| assignment.is_open(now) && !self.is_broken);
        let in_flight = open.flat_map(|(partition, assignment)| {
            assignment
                .seen
                .iter()
                .filter_map(|(&offset, seen)| match seen.stage {
                    Stage::InFlight(id) => Some((id, partition.clone(), offset)),
                    _ => None,
                })
        });
        in_flight.collect()
    }

    fn seen(&mut self, partition: &TopicPartition, offset: i64) -> &mut Seen {
        let assignment = self.assignments.get_mut(partition).unwrap();
        assignment.seen.get_mut(&offset).unwrap()
    }

    pub fn ack(&mut self, now: Instant, is_acked: impl Fn(u64) -> bool) {
        for (_, partition, offset) in self
            .in_flight(now)
            .into_iter()
            .filter(|delivery| is_acked(delivery.0))
        {
            self.seen(&partition, offset).stage = Stage::Settled;
            self.log(&partition).done.insert(offset);
        }
    }

    pub fn extend(&mut self, now: Instant, ids: &[u64]) {
        for (id, partition, offset) in self.in_flight(now) {
            if ids.contains(&id) {
                self.happened.insert("an extension");
                self.seen(&partition, offset).sent_at = now;
            }
        }
    }

    pub fn nack(&mut self, now: Instant, nack: &Nack) {
        let most = self.config.max_attempts;
        for (_, partition, offset) in self
            .in_flight(now)
            .into_iter()
            .filter(|delivery| nack.ids.contains(&delivery.0))
        {
            let seen = self.fail(&partition, offset);
            seen.disconnects = 0;
            seen.stage = if nack.dead_letter || most.is_some_and(|most| seen.attempts >= most) {
                Stage::DeadLettering
            } else {
                Stage::Nacked(now + nack.delay.unwrap_or_default())
            };
        }
    }

    fn fail(&mut self, partition: &TopicPartition, offset: i64) -> &mut Seen {
        *self.log(partition).failures.entry(offset).or_default() += 1;
        let seen = self.seen(partition, offset);
        seen.attempts += 1;
        seen
    }

    /// The client has seen no id above `taken`.
    pub fn on_disconnect(&mut self, now: Instant, taken: u64) {
        let in_flight = Vec::from_iter(
            self.in_flight(now)
                .into_iter()
                .filter(|delivery| delivery.0 <= taken),
        );
        let expired = self
            .assignments
            .values()
            .filter(|assignment| !assignment.is_open(now));
        self.has_abandoned_deliveries |= expired.into_iter().any(has_records_in_flight);
        for (_, partition, offset) in &in_flight {
            let most = 1 + u8::from(self.config.has_retry_policy);
            let seen = self.seen(partition, *offset);
            let was_suspect = seen.disconnects > 0;
            seen.disconnects = most.min(seen.disconnects + 1);
            if in_flight.len() == 1
                && (was_suspect || self.timed_out)
                && self.config.has_retry_policy
                && !self.has_abandoned_deliveries
            {
                self.happened
                    .insert("a disconnect that counts as an attempt");
                self.fail(partition, *offset);
            }
        }
        self.closing = true;
        self.is_broken = true;
    }

    pub fn ask_commit(&mut self, command_id: &str) {
        let owed = (self.assignments.iter())
            .map(|(p, assignment)| (p.clone(), assignment.owed(&self.logs[p])));
        (self.asked).insert(command_id.to_owned(), Owed::AtLeast(owed.collect()));
    }

    pub fn seek(&mut self, command_id: &str, partition: &TopicPartition, start: i64) {
        let old = self.drop_assignment(partition);
        let assignment = ModelAssignment {
            start,
            end: old.end,
            is_paused: old.is_paused,
            pauses: old.pauses.with(self.group_pause.as_ref()),
            is_seeking: true,
            ..ModelAssignment::default()
        };
        self.assignments.insert(partition.clone(), assignment);
        self.log(partition).done.extend(0..start);
        for owed in self.asked.values_mut() {
            if let Owed::AtLeast(offsets) = owed {
                offsets.retain(|(name, _)| name != partition);
            }
        }
        (self.asked).insert(
            command_id.to_owned(),
            Owed::Exactly(partition.clone(), start),
        );
    }

    fn drop_assignment(&mut self, partition: &TopicPartition) -> ModelAssignment {
        for dead_letter in &mut self.writing {
            dead_letter.take_if(|(name, _)| name == partition);
        }
        let assignment = self.assignments.remove(partition).unwrap();
        self.has_abandoned_deliveries |= has_records_in_flight(&assignment);
        assignment
    }

    /// Neither a commit nor its progress map passes a record that was not settled.
    pub fn check_commit(&self, commit: &Commit) {
        let log = &self.logs[&commit.partition.name];
        let assignment = &self.assignments[&commit.partition.name];
        assert!(self.commits() && (assignment.start..=log.end).contains(&commit.position.offset));
        let in_map = log
            .offsets(0, log.end)
            .filter(|offset| commit.progress.settled.contains(offset));
        for offset in log.offsets(0, commit.position.offset).chain(in_map) {
            let is_settled = offset < assignment.start || assignment.is_settled(offset);
            assert!(
                is_settled && log.done.contains(&offset),
                "{commit:?} passes {offset}"
            );
        }
    }

    /// Only a record that has failed for itself is dead-lettered.
    pub fn check_dead_letters(&mut self, dead_letters: &[FailedRecord]) {
        for FailedRecord {
            partition,
            record,
            attempts,
            ..
        } in dead_letters
        {
            let partition = &partition.name;
            let offset = record.position.offset;
            let assignment = &self.assignments[partition];
            let failures = self.logs[partition].failures.get(&offset);
            assert!(*attempts <= failures.map_or(0, |count| *count));
            match assignment.seen.get(&offset) {
                Some(seen) => assert_eq!(
                    (seen.stage, seen.attempts),
                    (Stage::DeadLettering, *attempts)
                ),
                None => assert!(assignment.is_dead_lettered_unsent(&self.config, record)),
            }
        }
        let place = |dead_letter: &FailedRecord| {
            Some((
                dead_letter.partition.name.clone(),
                dead_letter.record.position.offset,
            ))
        };
        self.writing = dead_letters.iter().map(place).collect();
    }

    /// The session has heard that Kafka stored the dead letter at `index`.
    pub fn on_dead_letter_stored(
        &mut self,
        index: usize,
        is_in_time: impl Fn(&ModelAssignment) -> bool,
    ) {
        let Some((partition, offset)) = self.writing[index].take() else {
            return;
        };
        let assignment = self.assignments.get_mut(&partition).unwrap();
        if is_in_time(assignment) {
            match assignment.seen.get_mut(&offset) {
                Some(seen) => seen.stage = Stage::Settled,
                None => drop(assignment.skipped.insert(offset)),
            }
            self.log(&partition).done.insert(offset);
        }
    }

    pub fn on_event(&mut self, now: Instant, event: Event) {
        assert!(self.end.is_none(), "{event:?} came after the end");
        match event {
            Event::Assigned(starts, _) => {
                for start in starts {
                    let log = &self.logs[&start.partition.name];
                    let inherited = log.progress.within(start.position.offset..log.end);
                    let settled = log
                        .offsets(0, log.end)
                        .filter(|offset| inherited.settled.contains(offset));
                    let skipped = BTreeSet::from_iter(settled);
                    self.happened
                        .extend(skipped.first().map(|_| "an inherited ack"));
                    let pauses = self.pauses[&start.partition.name].clone();
                    let in_force = pauses.in_force(self.clock.millis_at(now));
                    self.happened.extend(in_force.map(|_| "an inherited pause"));
                    self.group_pause = self.group_pause.take().max(pauses.group.clone());
                    let assignment = ModelAssignment {
                        pauses: pauses.with(self.group_pause.as_ref()),
                        start: start.position.offset,
                        end: self.ends[&start.partition.name],
                        skipped,
                        inherited,
                        is_paused: self.is_paused || self.config.start_paused,
                        ..ModelAssignment::default()
                    };
                    assert!(
                        self.assignments
                            .insert(start.partition.name, assignment)
                            .is_none()
                    );
                }
            }
            Event::Batch(batch) => self.receive(now, &batch),
            Event::Revoking(partitions, grace) => {
                for partition in partitions {
                    let assignment = self.assignments.get_mut(&partition).unwrap();
                    assert!(assignment.answers_until.replace(now + grace).is_none());
                }
            }
            Event::Revoked { partitions, lost } => {
                partitions
                    .iter()
                    .for_each(|partition| self.on_revoked(now, partition, lost));
            }
            Event::Committed(offsets) => {
                for (partition, position) in offsets {
                    assert!(self.assignments.contains_key(&partition));
                    assert_eq!(self.logs[&partition].stored, position.offset);
                }
            }
            Event::Reply {
                command_id,
                problem,
                ..
            } => self.replied(&command_id, problem.is_none()),
            Event::Notice(notice) => {
                self.happened.insert(notice.problem.reason.name());
                // No log is ever truncated here.
                assert_ne!(notice.problem.reason, Reason::OffsetOutOfRange);
                if notice.problem.reason == Reason::RecordsExpired {
                    let partition =
                        TopicPartition::new(notice.topic.unwrap(), notice.partition.unwrap());
                    self.skip_to(&partition, notice.offset.unwrap());
                }
            }
            Event::CaughtUp => self.caught_up(),
            _ => {}
        }
    }

    /// Every record that was there when its partition was assigned has been sent.
    fn caught_up(&mut self) {
        for (partition, assignment) in &self.assignments {
            for record in self.logs[partition].between(assignment.start, assignment.end) {
                let offset = record.position.offset;
                assert!(
                    assignment.seen.contains_key(&offset)
                        || assignment.skipped.contains(&offset)
                        || assignment.waits(offset)
                        || assignment.is_dead_lettered_unsent(&self.config, record),
                    "CaughtUp came before {offset}"
                );
            }
        }
        self.happened.insert("CaughtUp");
        self.closing |= self.config.stop_at_end;
    }

    /// Returns whether a record has been in flight for the ack timeout.
    pub fn check_ack_timeout(&mut self, now: Instant) -> bool {
        let in_flight = self.in_flight(now).into_iter();
        let sent = in_flight
            .map(|(_, partition, offset)| self.assignments[&partition].seen[&offset].sent_at);
        let deadline = sent.min().map(|sent| sent + self.config.window.ack_timeout);
        if self.closing || self.config.auto_ack || deadline.is_none_or(|deadline| now < deadline) {
            return false;
        }
        assert_eq!(
            Some(now),
            deadline,
            "the session slept through its ack timeout"
        );
        self.happened.insert("an ack timeout");
        self.timed_out = true;
        self.on_disconnect(now, self.last_id);
        true
    }

    fn replied(&mut self, command_id: &str, succeeded: bool) {
        let is_stored = match self.asked.remove(command_id).unwrap() {
            Owed::AtLeast(owed) => owed.iter().all(|(p, owed)| self.logs[p].stored >= *owed),
            Owed::Exactly(partition, offset) => {
                self.happened.insert("a seek");
                self.assignments
                    .values_mut()
                    .for_each(|assignment| assignment.is_seeking = false);
                !self.commits() || self.logs[&partition].stored == offset
            }
        };
        assert!(is_stored || !succeeded);
    }

    /// Unsent records before `first` may now be passed.
    fn skip_to(&mut self, partition: &TopicPartition, first: i64) {
        let log = self.logs.get_mut(partition).unwrap();
        assert!(first <= log.first);
        log.done.extend(0..first);
        let assignment = self.assignments.get_mut(partition).unwrap();
        assignment.skipped.extend(assignment.start..first);
    }

    fn receive(&mut self, now: Instant, batch: &Batch) {
        let Batch {
            partition,
            is_isolated,
            ..
        } = batch;
        let deliveries = Vec::from_iter(batch.deliveries());
        let window = self.config.window;
        let bytes: usize = deliveries
            .iter()
            .map(|delivery| delivery.record.size())
            .sum();
        assert!((1..=window.max_message_bytes).contains(&bytes));
        for &delivery in &deliveries {
            self.last_id += 1;
            assert_eq!(delivery.id, self.last_id);
            let assignment = self.assignments.get_mut(partition).unwrap();
            let offset = delivery.record.position.offset;
            if assignment.seen.contains_key(&offset) {
                self.happened.insert("a retry");
            } else if assignment.waits(offset) {
                self.happened.insert("an inherited due time");
            } else if assignment.seen.range(offset..).next().is_some() {
                self.happened.insert("a record held for its key");
            }
            let log = &self.logs[partition];
            assert_eq!(
                assignment.receive(now, self.clock, &self.config, log, delivery),
                *is_isolated
            );
        }
        if *is_isolated {
            self.happened.insert("an isolated redelivery");
            self.isolated_id = self.last_id;
        }
        let earlier = self.in_flight(now).into_iter().map(|delivery| delivery.0);
        let mut earlier = earlier.filter(|&id| id < deliveries[0].id);
        assert!(earlier.all(|id| id > self.isolated_id));
        let staying = self.assignments.values().filter(|assignment| {
            assignment.answers_until.is_none()
                || assignment.is_open(now) && has_records_in_flight(assignment)
        });
        let unsettled = staying
            .flat_map(|assignment| assignment.seen.values())
            .filter(|seen| seen.stage != Stage::Settled);
        let sizes: Vec<_> = unsettled.map(|seen| seen.size).collect();
        assert!(sizes.len() <= window.max_records);
        assert!(sizes.len() == 1 || sizes.iter().sum::<usize>() <= window.max_bytes);
        assert!(self.config.limit.is_none_or(|limit| self.last_id <= limit));
        self.closing |= self.config.limit == Some(self.last_id);
    }

    fn on_revoked(&mut self, now: Instant, partition: &TopicPartition, lost: bool) {
        let assignment = self.drop_assignment(partition);
        let log = &self.logs[partition];
        let is_stored = !self.commits() || log.stored >= assignment.owed(log);
        self.acks_dropped |= self.closing && !is_stored;
        if !lost && self.kind.resumes_from_commits() {
            assignment.check_final_commit(now, self.clock, log);
        }
        self.happened.insert(if lost {
            "a loss"
        } else if has_records_in_flight(&assignment) && !self.is_broken {
            assert!(!assignment.is_open(now), "the grace was cut short");
            "a drain that ran out of time"
        } else {
            "a drain"
        });
        assert!(lost || is_stored && assignment.answers_until.is_some());
    }

    pub fn ended(&mut self, outcome: Result<(), Problem>) {
        assert!(self.closing && self.assignments.is_empty() && self.asked.is_empty());
        assert!(outcome.is_err() || !self.acks_dropped);
        let reason = outcome.as_ref().err().map(|problem| problem.reason);
        assert_eq!(reason == Some(Reason::AckTimeout), self.timed_out);
        let how = (outcome.as_ref()).map_or("a failed end", |()| "a clean end");
        self.happened.insert(how);
        assert!(self.end.replace(outcome).is_none());
    }

    pub fn is_complete(&self) -> bool {
        self.logs.values().all(|log| {
            let all_done = log
                .offsets(0, log.end)
                .all(|offset| log.done.contains(&offset));
            all_done && (!self.commits() || log.stored == log.end)
        })
    }
}

fn has_records_in_flight(assignment: &ModelAssignment) -> bool {
    (assignment.seen.values()).any(|seen| matches!(seen.stage, Stage::InFlight(_)))
}
