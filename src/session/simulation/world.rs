//! Plays the machine's group and broker, each as late and as faulty as the dice say.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    log::Log,
    model::Model,
    sources::Sources,
    spell::{MESSAGE_BYTES, Spell},
};
use crate::{
    model::{FetchPosition, Record, TopicPartition},
    session::{
        Event, Notice,
        feed::tell,
        machine::{
            Action, Commit, CommitFailure, DeadLetter, DeadLetterOutcome, Machine, Placement, Role,
            Rules, Tenure, Wanted,
        },
    },
};

const PARTITIONS: i32 = 3;

enum Errand {
    Place(Tenure, Wanted),
    Relocate(Tenure, TopicPartition),
}

pub struct World {
    pub model: Model,
    pub machine: Machine,
    pub dice: fastrand::Rng,
    pub now: Instant,
    pub commands: u64,
    /// Whether streams break. A session that has ended is then followed by another.
    pub is_fragile: bool,
    pub broken_at: Option<Instant>,
    sources: Sources,
    errands: Vec<Errand>,
    commit: Option<Vec<Commit>>,
    letters: Option<Vec<DeadLetter>>,
}

pub fn partitions() -> impl Iterator<Item = TopicPartition> {
    (0..PARTITIONS).map(|index| TopicPartition::new("topic", index))
}

impl World {
    pub fn new(rules: Rules, dice: fastrand::Rng) -> Self {
        let logs = partitions().map(|it| (it, Log::default())).collect();
        Self::around(
            Model::new(rules, logs, BTreeSet::new()),
            dice,
            Instant::now(),
        )
    }

    fn around(model: Model, dice: fastrand::Rng, now: Instant) -> Self {
        Self {
            machine: Machine::new(model.rules, now),
            sources: Sources::new(model.rules.role != Role::Member),
            model,
            dice,
            now,
            commands: 0,
            is_fragile: false,
            broken_at: None,
            errands: Vec::new(),
            commit: None,
            letters: None,
        }
    }

    /// Returns whether a session is running. Only what Kafka stores outlives one.
    fn reopen_if_ended(&mut self) -> bool {
        if self.model.end.is_some() && self.is_fragile {
            let Model {
                rules,
                logs,
                happened,
                ..
            } = &mut self.model;
            let model = Model::new(*rules, std::mem::take(logs), std::mem::take(happened));
            *self = Self::around(model, self.dice.fork(), self.now);
            self.is_fragile = true;
            self.own_everything();
        }
        self.model.end.is_none()
    }

    /// One thing happens, good or bad.
    pub fn stumble(&mut self) {
        if !self.reopen_if_ended() {
            return;
        }
        let partition = TopicPartition::new("topic", self.dice.i32(0..PARTITIONS));
        let some = self.dice.bool().then_some(&partition);
        match self.dice.u8(..160) {
            0..10 => self.produce(&partition),
            10..38 => self.fetch(&partition),
            38..55 => self.ack_some(),
            55..65 => self.nack_some(),
            65..80 => self.answer_commit(true),
            80..87 => self.answer_burial(true),
            87..100 => self.finish_errand(true),
            100..112 => self.now += Duration::from_millis(self.dice.u64(..1500)),
            112..118 => self.rebalance(),
            118..121 => self.ask_commit(),
            121 => self.sources.lose_own_reader(),
            122..124 => self.seek(&partition),
            124 => self.set_paused(some, true),
            125..133 => self.set_paused(some, false),
            133..136 => {
                // Records from before the pause arrive, since the source has not heard of it yet.
                self.set_paused(some, true);
                self.set_paused(some, false);
                self.fetch(&partition);
            }
            136..139 if self.is_fragile => {
                let unseen = self.dice.u64(..2);
                self.vanish(unseen);
            }
            136..139 => {}
            139..159 => {
                self.sources
                    .churn(&partition, &self.model.logs[&partition], &mut self.dice)
            }
            _ => {
                let log = self.model.logs.get_mut(&partition).unwrap();
                log.first = self.dice.i64(log.first..=log.end);
            }
        }
        let room = [0, 1, usize::MAX][self.dice.usize(..3)];
        self.carry_out(room);
    }

    fn own_everything(&mut self) {
        let all = partitions().map(|it| (it, None)).collect();
        self.machine.own(self.now, all, |_| false);
        self.carry_out(usize::MAX);
    }

    /// The session owns everything, and everybody does their part until nothing is left to do.
    pub fn recover(&mut self, is_poison: impl Fn(&TopicPartition, i64) -> bool) {
        if self.model.end.is_none() {
            self.own_everything();
        }
        let records: usize = self.model.logs.values().map(|it| it.records.len()).sum();
        for _ in 0..records * 10 + 200 {
            self.behave(&is_poison);
            let is_quiet = self.model.spells.len() == 3 && self.model.out(self.now).is_empty();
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
        (0..10).for_each(|_| self.behave(|_, _| false));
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
            self.stumble();
        }
    }

    fn begin_close(&mut self) {
        self.model.closing = true;
        self.machine.close(self.now, Ok(()));
        self.carry_out(usize::MAX);
    }

    fn behave(&mut self, is_poison: impl Fn(&TopicPartition, i64) -> bool) {
        let turns: [&dyn Fn(&mut Self); 7] = [
            &|it| it.finish_errand(false),
            &|it| it.set_paused(None, false),
            &|it| partitions().for_each(|p| it.fetch(&p)),
            &|it| it.work(&is_poison),
            &|it| it.answer_burial(false),
            &|it| it.answer_commit(false),
            &|it| it.now += Duration::from_millis(500),
        ];
        for turn in turns {
            if self.model.end.is_none() {
                turn(self);
                self.carry_out(usize::MAX);
            }
        }
    }

    fn carry_out(&mut self, room: usize) {
        loop {
            let actions = self.machine.step(self.now, room);
            if actions.is_empty() {
                let deadline = self.machine.next_deadline();
                let rests = deadline.is_none_or(|it| it > self.now);
                return assert!(rests || self.model.end.is_some(), "it would spin");
            }
            for action in actions {
                self.perform(action);
            }
            self.sources.flush();
            if self.model.end.is_some() {
                return;
            }
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Emit(event) => {
                if let Event::Assigned(starts) = &event {
                    self.sources.routes.assigned(starts);
                }
                self.model.hear(self.now, event);
            }
            Action::Place(request, wanted) => self.errands.push(Errand::Place(request, wanted)),
            Action::Relocate(tenure, p) => self.errands.push(Errand::Relocate(tenure, p)),
            Action::Fetch(p, position) => self.sources.routes.steer(p, position),
            Action::Commit(commits) => {
                commits.iter().for_each(|it| self.model.check_commit(it));
                assert!(self.commit.replace(commits).is_none(), "two in flight");
            }
            Action::Bury(letters) => {
                self.model.check_burial(&letters);
                assert!(self.letters.replace(letters).is_none(), "two in flight");
            }
            Action::End(outcome) => self.model.ended(outcome),
        }
    }

    pub fn produce(&mut self, partition: &TopicPartition) {
        let has_dead_letters = self.model.rules.max_attempts().is_some();
        let log = self.model.log(partition);
        for _ in 0..self.dice.usize(1..6) {
            let is_huge = has_dead_letters && self.dice.u8(..40) == 0;
            let size = if is_huge {
                MESSAGE_BYTES
            } else {
                self.dice.usize(..400)
            };
            log.records.push(Record {
                position: FetchPosition::at(log.end),
                timestamp_ms: None,
                key: Some(self.dice.u8(..5))
                    .filter(|&it| it > 0)
                    .map(|it| vec![it].into()),
                value: Some(vec![0; size].into()),
                headers: Vec::new(),
            });
            // Markers and compaction leave gaps.
            log.end += [1, 1, 1, 3][self.dice.usize(..4)];
        }
    }

    fn fetch(&mut self, partition: &TopicPartition) {
        for event in self
            .sources
            .fetch(partition, &self.model.logs[partition], &mut self.dice)
        {
            tell(&mut self.machine, self.now, event).unwrap();
        }
        self.model.happened.append(&mut self.sources.happened);
    }

    fn answer_burial(&mut self, faulty: bool) {
        let Some(letters) = self.letters.take() else {
            return;
        };
        // After a break, a drain waits two seconds more for dead letters.
        let (now, broken_at) = (self.now, self.broken_at);
        let is_in_time =
            |spell: &Spell| match broken_at.filter(|&at| spell.answers_until >= Some(at)) {
                Some(at) => now < at + Duration::from_secs(2),
                None => spell.is_open(now),
            };
        let mut outcomes = Vec::new();
        for (index, letter) in letters.iter().enumerate() {
            let is_stored = !faulty || self.dice.u8(..3) > 0;
            if is_stored {
                self.model.happened.insert("a dead letter");
                (self.model.log(&letter.partition).dead_letters)
                    .insert(letter.record.position.offset);
                self.model.buried(index, is_in_time);
            }
            outcomes.push(match is_stored {
                true => DeadLetterOutcome::Stored,
                false => DeadLetterOutcome::Failed("refused".to_owned()),
            });
        }
        self.machine.buried(now, outcomes);
    }

    fn answer_commit(&mut self, faulty: bool) {
        let Some(commits) = self.commit.take() else {
            return;
        };
        let fault = match self.dice.u8(..6) {
            0 if faulty => Some("a refused commit"),
            1 if faulty => Some("a commit whose answer was lost"),
            _ => None,
        };
        self.model.happened.extend(fault);
        for commit in commits.iter().filter(|_| fault != Some("a refused commit")) {
            let log = self.model.log(&commit.partition);
            (log.stored, log.retry_state) = (commit.position.offset, commit.retry_state.clone());
        }
        let outcome = fault.map_or(Ok(()), |it| Err(CommitFailure::Retriable(it.into())));
        self.machine.committed(self.now, outcome);
    }

    fn rebalance(&mut self) {
        let wanted = partitions().filter(|_| self.dice.u8(..4) > 0);
        let wanted = wanted.map(|it| (it, None)).collect();
        let lost = self.dice.i32(0..PARTITIONS * 3);
        self.machine.own(self.now, wanted, |it| it.index == lost);
    }

    fn finish_errand(&mut self, faulty: bool) {
        if self.errands.is_empty() {
            return;
        }
        let errand = self.errands.remove(self.dice.usize(..self.errands.len()));
        let mut answers = || !faulty || self.dice.u8(..5) > 0;
        match errand {
            Errand::Relocate(tenure, partition) => {
                let first = answers().then(|| self.model.logs[&partition].first);
                self.machine.relocated(tenure, first);
            }
            Errand::Place(request, wanted) => {
                let place = |partition: TopicPartition| {
                    let log = &self.model.logs[&partition];
                    let expired = log.stored < log.first;
                    Placement {
                        start: FetchPosition::at(log.stored.max(log.first)),
                        end: log.end,
                        is_committed: !expired,
                        retry_state: if expired {
                            Default::default()
                        } else {
                            log.retry_state.clone()
                        },
                        notice: expired.then(|| Notice::jump(&partition, log.stored, log.first)),
                        partition,
                    }
                };
                let placed = wanted.into_keys().filter(|_| answers()).map(place);
                self.machine.placed(request, placed.collect());
            }
        }
    }
}
