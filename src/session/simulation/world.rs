//! Plays the machine's group and broker, each as late and as faulty as the seed decides.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    assignment::{MESSAGE_BYTES, ModelAssignment},
    coordinator::Group,
    fetchers::Fetchers,
    log::{Log, PARTITIONS, partitions},
    model::Model,
};
use crate::{
    model::{FetchPosition, Record, TopicIdPartition, TopicPartition},
    session::{
        DeliveryConfig, Event, Notice, RetrySchedule, SessionKind,
        state::{
            Action, AssignmentEpoch, Commit, CommitFailure, Destination, FailedRecord,
            ForwardOutcome, RequestId, SessionState, StartOffset, TargetAssignment, WallClock,
        },
    },
};

enum Lookup {
    StartOffsets(RequestId, TargetAssignment),
    LogStartOffset(AssignmentEpoch, TopicPartition),
}

pub struct World {
    pub model: Model,
    pub session: SessionState,
    pub rng: fastrand::Rng,
    pub now: Instant,
    pub commands: u64,
    /// Whether streams break. A session that has ended is then followed by another.
    pub disconnects: bool,
    pub broken_at: Option<Instant>,
    fetchers: Fetchers,
    lookups: Vec<Lookup>,
    pub commit: Option<Vec<Commit>>,
    /// Set if partitions come through a membership, and not straight from the schedule.
    pub group: Option<Group>,
    dead_letters: Option<Vec<FailedRecord>>,
}

impl World {
    pub fn new(kind: SessionKind, config: DeliveryConfig, rng: fastrand::Rng) -> Self {
        let logs = partitions()
            .map(|partition| (partition, Log::default()))
            .collect();
        let clock = WallClock {
            instant: Instant::now(),
            since_1970: Duration::from_secs(1_800_000_000),
        };
        Self::around(
            Model::new(kind, config, clock, logs, BTreeSet::new()),
            rng,
            clock.instant,
        )
    }

    fn around(model: Model, rng: fastrand::Rng, now: Instant) -> Self {
        let clock = WallClock {
            instant: now,
            since_1970: model.clock.since_1970 + (now - model.clock.instant),
        };
        Self {
            session: SessionState::new(
                model.kind.clone(),
                model.config,
                &RetrySchedule::default(),
                clock,
            ),
            fetchers: Fetchers::new(model.kind.joins()),
            model,
            rng,
            now,
            commands: 0,
            disconnects: false,
            broken_at: None,
            lookups: Vec::new(),
            commit: None,
            group: None,
            dead_letters: None,
        }
    }

    /// Returns whether a session is running. Only what Kafka stores outlives one.
    fn reopen_if_ended(&mut self) -> bool {
        if self.model.end.is_some() && self.disconnects {
            let Model {
                kind,
                config,
                clock,
                logs,
                happened,
                ..
            } = &mut self.model;
            let model = Model::new(
                kind.clone(),
                *config,
                *clock,
                std::mem::take(logs),
                std::mem::take(happened),
            );
            *self = Self::around(model, self.rng.fork(), self.now);
            self.disconnects = true;
            self.own_everything();
        }
        self.model.end.is_none()
    }

    /// One thing happens, good or bad.
    pub fn random_event(&mut self) {
        if !self.reopen_if_ended() {
            return;
        }
        let partition = TopicPartition::new("topic", self.rng.i32(0..PARTITIONS));
        let some = self.rng.bool().then_some(&partition);
        match self.rng.u8(..170) {
            0..10 => self.produce(&partition),
            10..38 => self.fetch(&partition),
            38..53 => self.ack_some(),
            53..55 => self.extend_some(),
            55..65 => self.nack_some(),
            65..80 => self.answer_commit(true),
            80..87 => self.answer_dead_letters(true),
            87..100 => self.finish_lookup(true),
            100..112 => {
                let millis = self.rng.u64(..1500);
                self.wait(Duration::from_millis(millis));
            }
            112..118 | 139..159 if self.group.is_some() => self.random_group_event(),
            112..118 => self.rebalance(),
            118..121 => self.ask_commit(),
            121..124 => self.seek(&partition),
            124 => self.set_paused(some, true),
            125..133 => self.set_paused(some, false),
            133..136 => {
                // Records from before the pause arrive, since the source has not heard of it yet.
                self.set_paused(some, true);
                self.set_paused(some, false);
                self.fetch(&partition);
            }
            136..139 if self.disconnects => {
                let unseen = self.rng.u64(..2);
                self.disconnect(unseen);
            }
            136..139 => {}
            139..159 => {
                self.fetchers
                    .churn(&partition, &self.model.logs[&partition], &mut self.rng)
            }
            159..165 => self.skip_some(&partition),
            165 => self.set_operator_pause(some, true),
            166..169 => self.set_operator_pause(some, false),
            _ => {
                let log = self.model.logs.get_mut(&partition).unwrap();
                log.first = self.rng.i64(log.first..=log.end);
            }
        }
        let room = [0, 1, usize::MAX][self.rng.usize(..3)];
        self.step(room);
    }

    /// With a short ack timeout, the session wakes at each of its deadlines on the way.
    fn wait(&mut self, duration: Duration) {
        let until = self.now + duration;
        while self.model.config.window.ack_timeout < Duration::from_secs(60)
            && self.model.end.is_none()
            && let Some(deadline) = self
                .session
                .next_deadline()
                .filter(|&deadline| deadline <= until)
        {
            self.now = deadline.max(self.now);
            self.step(0);
        }
        self.now = until;
    }

    pub fn own_everything(&mut self) {
        if self.group.is_none() {
            let all = partitions()
                .map(|partition| partition.with_id(None))
                .collect();
            self.session.set_target(self.now, all, |_| false);
        }
        self.step(usize::MAX);
    }

    /// The session owns everything, and everybody does their part until nothing is left to do.
    pub fn recover(&mut self, is_poison: impl Fn(&TopicPartition, i64) -> bool) {
        if self.model.end.is_none() {
            self.own_everything();
        }
        let records: usize = self.model.logs.values().map(|log| log.records.len()).sum();
        for _ in 0..records * 10 + 200 {
            self.healthy_round(&is_poison);
            let is_quiet =
                self.model.assignments.len() == 3 && self.model.in_flight(self.now).is_empty();
            if !self.reopen_if_ended()
                || is_quiet && !self.model.closing && self.model.is_complete()
            {
                return;
            }
        }
        panic!("it stalls");
    }

    pub fn close(&mut self) {
        self.begin_close();
        (0..10).for_each(|_| self.healthy_round(|_, _| false));
    }

    pub fn close_among_faults(&mut self) {
        self.begin_close();
        // The drain's grace, and the last commit's.
        let deadline = self.now + Duration::from_secs(2 + 4 + 2);
        while self.model.end.is_none() {
            assert!(
                self.now < deadline + Duration::from_secs(2),
                "it never ends"
            );
            self.random_event();
        }
    }

    fn begin_close(&mut self) {
        self.model.closing = true;
        self.session.close(self.now, Ok(()));
        self.step(usize::MAX);
    }

    pub fn healthy_round(&mut self, is_poison: impl Fn(&TopicPartition, i64) -> bool) {
        let steps: [&dyn Fn(&mut Self); 9] = [
            &Self::resume_if_paused,
            &Self::assign_everything,
            &|world| world.finish_lookup(false),
            &|world| world.set_paused(None, false),
            &|world| partitions().for_each(|p| world.fetch(&p)),
            &|world| world.work(&is_poison),
            &|world| world.answer_dead_letters(false),
            &|world| world.answer_commit(false),
            &|world| world.wait(Duration::from_millis(500)),
        ];
        for step in steps {
            if self.model.end.is_none() {
                step(self);
                self.step(usize::MAX);
            }
        }
    }

    pub fn step(&mut self, room: usize) {
        while self.model.end.is_none() {
            if self.model.check_ack_timeout(self.now) {
                self.session.on_written(self.now, self.model.last_id);
                self.broken_at.get_or_insert(self.now);
            }
            self.step_group();
            let actions = self.session.step(self.now, room);
            if actions.is_empty() {
                let deadline = self.session.next_deadline();
                let rests = deadline.is_none_or(|deadline| deadline > self.now);
                return assert!(rests || self.model.end.is_some(), "it would spin");
            }
            for action in actions {
                self.perform(action);
            }
            self.fetchers.flush();
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Produce(_) | Action::AbortTransaction => unreachable!("no ack has outputs"),
            Action::FindGroupOutages => unreachable!("the session has no retry topic"),
            Action::CheckChosenStarts(..) => unreachable!("the client confirms nothing"),
            Action::Queue(_) => unreachable!("the session is not a queue's"),
            Action::Send(event) => self.model.on_event(self.now, event),
            Action::Notify(notice) => self.model.on_event(self.now, Event::Notice(notice)),
            Action::Deliver(batch) => self.model.on_event(self.now, Event::Batch(batch)),
            Action::Assigned(starts, confirm_id) => {
                self.check_assigned(&starts);
                self.model
                    .on_event(self.now, Event::Assigned(starts, confirm_id));
            }
            Action::Revoked { partitions, lost } => self
                .model
                .on_event(self.now, Event::Revoked { partitions, lost }),
            Action::ResolveStartOffsets(request, target) => {
                self.lookups.push(Lookup::StartOffsets(request, target))
            }
            Action::FindLogStartOffset(epoch, partition) => {
                self.lookups.push(Lookup::LogStartOffset(epoch, partition))
            }
            Action::Fetch(partition, start) => self.fetchers.routes.request(partition, start),
            Action::Commit(commits) => {
                commits
                    .iter()
                    .for_each(|commit| self.model.check_commit(commit));
                assert!(self.commit.replace(commits).is_none(), "two in flight");
            }
            Action::Forward(to, dead_letters) => {
                assert_eq!(to, Destination::DeadLetters);
                self.model.check_dead_letters(&dead_letters);
                assert!(
                    self.dead_letters.replace(dead_letters).is_none(),
                    "two in flight"
                );
            }
            Action::End(outcome) => self.model.ended(outcome),
        }
    }

    pub fn produce(&mut self, partition: &TopicPartition) {
        let has_dead_letters = self.model.config.max_attempts.is_some();
        let log = self.model.log(partition);
        for _ in 0..self.rng.usize(1..6) {
            let is_huge = has_dead_letters && self.rng.u8(..40) == 0;
            let size = if is_huge {
                MESSAGE_BYTES
            } else {
                self.rng.usize(..400)
            };
            let key = [self.rng.u8(..5)];
            let key = (key != [0]).then_some(&key[..]);
            let position = FetchPosition {
                offset: log.end,
                leader_epoch: Some((log.end / 16) as i32),
            };
            log.records
                .push(Record::new(position, None, key, Some(&vec![0; size]), &[]));
            // Markers and compaction leave gaps.
            log.end += [1, 1, 1, 3][self.rng.usize(..4)];
        }
    }

    fn fetch(&mut self, partition: &TopicPartition) {
        for event in self
            .fetchers
            .fetch(partition, &self.model.logs[partition], &mut self.rng)
        {
            self.session.on_fetched(self.now, event).unwrap();
        }
        self.model.happened.append(&mut self.fetchers.happened);
    }

    fn answer_dead_letters(&mut self, faulty: bool) {
        let Some(dead_letters) = self.dead_letters.take() else {
            return;
        };
        // After a break, a drain waits two seconds more for dead letters.
        let now = self.now;
        let broken_at = self.broken_at;
        let is_in_time = |assignment: &ModelAssignment| match broken_at
            .filter(|&at| assignment.answers_until >= Some(at))
        {
            Some(at) => now < at + Duration::from_secs(2),
            None => assignment.is_open(now),
        };
        let mut outcomes = Vec::new();
        for (index, dead_letter) in dead_letters.iter().enumerate() {
            let is_stored = !faulty || self.rng.u8(..3) > 0;
            if is_stored {
                self.model.happened.insert("a dead letter");
                (self.model.log(&dead_letter.partition.name).dead_letters)
                    .insert(dead_letter.record.position.offset);
                self.model.on_dead_letter_stored(index, is_in_time);
            }
            outcomes.push(match is_stored {
                true => ForwardOutcome::Stored,
                false => ForwardOutcome::Failed("refused".to_owned()),
            });
        }
        self.session
            .on_forwarded(now, Destination::DeadLetters, outcomes);
    }

    fn answer_commit(&mut self, faulty: bool) {
        let Some(commits) = self.commit.take() else {
            return;
        };
        let fault = match self.rng.u8(..6) {
            0 if faulty => Some("a refused commit"),
            1 if faulty => Some("a commit whose answer was lost"),
            _ => None,
        };
        self.model.happened.extend(fault);
        for commit in commits.iter().filter(|_| fault != Some("a refused commit")) {
            let log = self.model.log(&commit.partition.name);
            log.stored = commit.position.offset;
            log.progress = commit.progress.clone();
            log.pauses = commit.pauses.clone();
        }
        let outcome = fault.map_or(Ok(()), |fault| Err(CommitFailure::Retriable(fault.into())));
        self.session.on_commit_result(self.now, outcome);
    }

    fn rebalance(&mut self) {
        let target = partitions().filter(|_| self.rng.u8(..4) > 0);
        let target = target.map(|partition| partition.with_id(None)).collect();
        let lost = self.rng.i32(0..PARTITIONS * 3);
        self.session
            .set_target(self.now, target, |partition| partition.index == lost);
    }

    fn finish_lookup(&mut self, faulty: bool) {
        if self.lookups.is_empty() {
            return;
        }
        let lookup = self.lookups.remove(self.rng.usize(..self.lookups.len()));
        let mut answers = || !faulty || self.rng.u8(..5) > 0;
        match lookup {
            Lookup::LogStartOffset(epoch, partition) => {
                let first = answers().then(|| FetchPosition::at(self.model.logs[&partition].first));
                self.session.on_log_start_offset(self.now, epoch, first);
            }
            Lookup::StartOffsets(request, target) => {
                let resolve = |partition: TopicIdPartition| {
                    let log = &self.model.logs[&partition.name];
                    let expired = log.stored < log.first;
                    StartOffset {
                        high_watermark: 0,
                        was_in_outage: false,
                        tenure: None,
                        position: FetchPosition::at(log.stored.max(log.first)),
                        end_offset: log.end,
                        is_committed: !expired,
                        pauses: log.pauses.clone(),
                        group_pause: self
                            .model
                            .logs
                            .values()
                            .filter_map(|log| log.pauses.group.clone())
                            .max(),
                        progress: log.progress.within(log.stored.max(log.first)..log.end),
                        notice: expired
                            .then(|| Notice::offset_reset(&partition.name, log.stored, log.first)),
                        partition,
                    }
                };
                let starts = Vec::from_iter(target.into_iter().filter(|_| answers()).map(resolve));
                let ends = starts
                    .iter()
                    .map(|start| (start.partition.name.clone(), start.end_offset));
                self.model.ends.extend(ends);
                let is_wanted = |start: &&StartOffset| self.session.is_resolving(&start.partition);
                let pauses = starts.iter().filter(is_wanted).map(|start| {
                    (
                        start.partition.name.clone(),
                        start.pauses.clone().with(start.group_pause.as_ref()),
                    )
                });
                self.model.pauses.extend(pauses);
                self.session.on_start_offsets(self.now, request, starts);
            }
        }
    }
}
