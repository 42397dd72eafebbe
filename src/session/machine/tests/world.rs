//! Plays the machine's client, group and broker, each as late and as faulty as the dice say.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::model::Model;
use crate::{
    model::{Cursor, Partition, Record},
    session::{
        Notice,
        machine::{Action, Commit, CommitFailure, Machine, Placement, Rules, Tenure, Wanted},
    },
};

const PARTITIONS: i32 = 3;

enum Errand {
    Place(Tenure, Wanted),
    Relocate(Tenure, Partition),
}

pub struct World {
    pub model: Model,
    machine: Machine,
    dice: fastrand::Rng,
    now: Instant,
    fetching: BTreeMap<Partition, i64>,
    errands: Vec<Errand>,
    commit: Option<Vec<Commit>>,
    commands: u64,
}

fn partitions() -> impl Iterator<Item = Partition> {
    (0..PARTITIONS).map(|index| Partition::new("topic", index))
}

impl World {
    pub fn new(rules: Rules, dice: fastrand::Rng) -> Self {
        let now = Instant::now();
        Self {
            model: Model::new(rules, partitions()),
            machine: Machine::new(rules, now),
            dice,
            now,
            fetching: BTreeMap::new(),
            errands: Vec::new(),
            commit: None,
            commands: 0,
        }
    }

    /// One thing happens, good or bad.
    pub fn stumble(&mut self) {
        if self.model.end.is_some() {
            return;
        }
        let partition = Partition::new("topic", self.dice.i32(0..PARTITIONS));
        match self.dice.u8(..100) {
            0..12 => self.produce(&partition),
            12..35 => self.fetch(&partition),
            35..55 => self.ack_some(),
            55..67 => self.answer_commit(true),
            67..78 => self.finish_errand(true),
            78..88 => self.now += Duration::from_millis(self.dice.u64(..1500)),
            88..94 => self.rebalance(),
            94..98 => self.ask_commit(),
            98 => self.machine.fetch_again(),
            _ => {
                let log = self.model.logs.get_mut(&partition).unwrap();
                log.first = self.dice.i64(log.first..=log.end);
            }
        }
        let room = [0, 1, usize::MAX][self.dice.usize(..3)];
        self.carry_out(room);
    }

    /// The session owns everything, and everybody does their part until nothing is left to do.
    pub fn recover(&mut self) {
        if self.model.end.is_none() {
            let all = partitions().map(|it| (it, None)).collect();
            self.machine.own(self.now, all, |_| false);
        }
        let records: usize = self.model.logs.values().map(|it| it.records.len()).sum();
        (0..records + 30).for_each(|_| self.behave());
    }

    pub fn close(&mut self) {
        self.begin_close();
        (0..10).for_each(|_| self.behave());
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

    fn behave(&mut self) {
        let turns: [fn(&mut Self); 5] = [
            |it| it.finish_errand(false),
            |it| partitions().for_each(|p| it.fetch(&p)),
            |it| it.ack(&[], it.model.last_id),
            |it| it.answer_commit(false),
            |it| it.now += Duration::from_millis(500),
        ];
        for turn in turns {
            if self.model.end.is_none() {
                self.carry_out(usize::MAX);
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
            if self.model.end.is_some() {
                return;
            }
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Emit(event) => self.model.hear(self.now, event),
            Action::Place(request, wanted) => self.errands.push(Errand::Place(request, wanted)),
            Action::Relocate(tenure, p) => self.errands.push(Errand::Relocate(tenure, p)),
            Action::Fetch(p, Some(cursor)) => drop(self.fetching.insert(p, cursor.offset)),
            Action::Fetch(p, None) => drop(self.fetching.remove(&p)),
            Action::Commit(commits) => {
                commits.iter().for_each(|it| self.model.check_commit(it));
                assert!(self.commit.replace(commits).is_none(), "two in flight");
            }
            Action::End(outcome) => self.model.ended(outcome),
        }
    }

    fn produce(&mut self, partition: &Partition) {
        let log = self.model.log(partition);
        for _ in 0..self.dice.usize(1..6) {
            log.records.push(Record {
                cursor: Cursor::at(log.end),
                timestamp_ms: None,
                key: None,
                value: Some(vec![0; self.dice.usize(..400)].into()),
                headers: Vec::new(),
            });
            // Markers and compaction leave gaps.
            log.end += [1, 1, 1, 3][self.dice.usize(..4)];
        }
    }

    fn fetch(&mut self, partition: &Partition) {
        let Some(next) = self.fetching.get_mut(partition) else {
            return;
        };
        let log = &self.model.logs[partition];
        if *next < log.first {
            return self.machine.out_of_range(partition);
        }
        let some = log.between(*next, log.end).take(self.dice.usize(1..12));
        let records: Vec<_> = some.cloned().collect();
        *next = records.last().map_or(log.end, |it| it.next().offset);
        if records.is_empty() {
            self.machine.reached(partition, log.end);
        } else {
            self.machine.fetched(partition, records);
        }
    }

    fn ack_some(&mut self) {
        let (out, last) = (self.model.ids_out(self.now), self.model.last_id);
        let mut ids: Vec<_> = out.iter().copied().filter(|_| self.dice.bool()).collect();
        self.dice.shuffle(&mut ids);
        let any = self.dice.u64(1..=last + 2);
        match self.dice.u8(..4) {
            0 => self.ack(&[], any),
            1 => {
                if any <= last && !out.contains(&any) {
                    self.model.happened.insert("a stale ack");
                }
                self.ack(&[ids, vec![any]].concat(), 0);
            }
            _ => self.ack(&ids, 0),
        }
    }

    fn ack(&mut self, ids: &[u64], through: u64) {
        let all_sent = (ids.iter().chain([&through])).all(|&id| id <= self.model.last_id);
        assert_eq!(self.machine.ack(ids, through).is_ok(), all_sent);
        if all_sent {
            (self.model).ack(self.now, |id| id <= through || ids.contains(&id));
        } else {
            self.model.happened.insert("an invented ack");
        }
    }

    fn ask_commit(&mut self) {
        self.commands += 1;
        self.model.ask_commit(&self.commands.to_string());
        self.machine.commit(self.now, self.commands.to_string());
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
            self.model.log(&commit.partition).stored = commit.cursor.offset;
        }
        let outcome = fault.map_or(Ok(()), |it| Err(CommitFailure::Passing(it.into())));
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
                let place = |partition: Partition| {
                    let log = &self.model.logs[&partition];
                    let expired = log.stored < log.first;
                    Placement {
                        start: Cursor::at(log.stored.max(log.first)),
                        end: log.end,
                        is_committed: !expired,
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
