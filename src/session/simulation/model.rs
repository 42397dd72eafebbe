//! What a session may say and commit, worked out from whole histories in the slowest way.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    log::Log,
    spell::{Seen, Spell, Stage},
};
use crate::{
    model::{Problem, Reason, TopicPartition},
    session::{
        Delivery, Event, Nack,
        machine::{Commit, DeadLetter, Role, Rules},
    },
};

/// What a Reply of success says has been stored.
enum Owed {
    AtLeast(Vec<(TopicPartition, i64)>),
    Exactly(TopicPartition, i64),
}

pub struct Model {
    pub rules: Rules,
    pub logs: BTreeMap<TopicPartition, Log>,
    pub spells: BTreeMap<TopicPartition, Spell>,
    pub last_id: u64,
    on_trial: u64,
    /// A record was taken from the client unanswered.
    has_strays: bool,
    pub is_paused: bool,
    asked: BTreeMap<String, Owed>,
    /// The letters under way, each while its answer still counts.
    burying: Vec<Option<(TopicPartition, i64)>>,
    /// A partition went, since the close began, with acks that were not stored.
    acks_dropped: bool,
    pub closing: bool,
    is_broken: bool,
    pub end: Option<Result<(), Problem>>,
    pub happened: BTreeSet<&'static str>,
}

impl Model {
    pub fn new(
        rules: Rules,
        logs: BTreeMap<TopicPartition, Log>,
        happened: BTreeSet<&'static str>,
    ) -> Self {
        Self {
            rules,
            logs,
            spells: BTreeMap::new(),
            last_id: 0,
            on_trial: 0,
            has_strays: false,
            is_paused: false,
            asked: BTreeMap::new(),
            burying: Vec::new(),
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
        self.rules.role != Role::Groupless
    }

    /// What the client can still answer: the id, the partition and the offset.
    pub fn out(&self, now: Instant) -> Vec<(u64, TopicPartition, i64)> {
        let open = self
            .spells
            .iter()
            .filter(|(_, it)| it.is_open(now) && !self.is_broken);
        let out = open.flat_map(|(partition, spell)| {
            spell
                .seen
                .iter()
                .filter_map(|(&offset, seen)| match seen.stage {
                    Stage::Out(id) => Some((id, partition.clone(), offset)),
                    _ => None,
                })
        });
        out.collect()
    }

    fn seen(&mut self, partition: &TopicPartition, offset: i64) -> &mut Seen {
        let spell = self.spells.get_mut(partition).unwrap();
        spell.seen.get_mut(&offset).unwrap()
    }

    pub fn ack(&mut self, now: Instant, is_acked: impl Fn(u64) -> bool) {
        for (_, partition, offset) in self.out(now).into_iter().filter(|it| is_acked(it.0)) {
            self.seen(&partition, offset).stage = Stage::Settled;
            self.log(&partition).done.insert(offset);
        }
    }

    pub fn nack(&mut self, now: Instant, nack: &Nack) {
        let most = self.rules.max_attempts();
        for (_, partition, offset) in self
            .out(now)
            .into_iter()
            .filter(|it| nack.ids.contains(&it.0))
        {
            let seen = self.fail(&partition, offset);
            seen.stage = if nack.dead_letter || most.is_some_and(|most| seen.attempts >= most) {
                Stage::Doomed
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
    pub fn broke(&mut self, now: Instant, taken: u64) {
        let out = Vec::from_iter(self.out(now).into_iter().filter(|it| it.0 <= taken));
        let expired = self.spells.values().filter(|it| !it.is_open(now));
        self.has_strays |= expired.into_iter().any(has_records_out);
        for (_, partition, offset) in &out {
            self.seen(partition, *offset).is_suspect = true;
            if out.len() == 1 && self.rules.retry.is_some() && !self.has_strays {
                self.happened.insert("a break that is charged to a record");
                self.fail(partition, *offset);
            }
        }
        (self.closing, self.is_broken) = (true, true);
    }

    pub fn ask_commit(&mut self, command_id: &str) {
        let owed = (self.spells.iter()).map(|(p, it)| (p.clone(), it.owed(&self.logs[p])));
        (self.asked).insert(command_id.to_owned(), Owed::AtLeast(owed.collect()));
    }

    pub fn seek(&mut self, command_id: &str, partition: &TopicPartition, start: i64) {
        let old = self.drop_spell(partition);
        let spell = Spell {
            start,
            is_paused: old.is_paused,
            is_seeking: true,
            ..Spell::default()
        };
        self.spells.insert(partition.clone(), spell);
        self.log(partition).done.extend(0..start);
        for owed in self.asked.values_mut() {
            if let Owed::AtLeast(offsets) = owed {
                offsets.retain(|(it, _)| it != partition);
            }
        }
        (self.asked).insert(
            command_id.to_owned(),
            Owed::Exactly(partition.clone(), start),
        );
    }

    fn drop_spell(&mut self, partition: &TopicPartition) -> Spell {
        for letter in &mut self.burying {
            letter.take_if(|(it, _)| it == partition);
        }
        let spell = self.spells.remove(partition).unwrap();
        self.has_strays |= has_records_out(&spell);
        spell
    }

    /// No commit passes a record that was not acked or dead-lettered.
    pub fn check_commit(&self, commit: &Commit) {
        let (log, spell) = (
            &self.logs[&commit.partition],
            &self.spells[&commit.partition],
        );
        assert!(self.commits() && (spell.start..=log.end).contains(&commit.position.offset));
        for offset in log.offsets(0, commit.position.offset) {
            let is_settled = offset < spell.start || spell.is_settled(offset);
            assert!(
                is_settled && log.done.contains(&offset),
                "{commit:?} passes {offset}"
            );
        }
    }

    /// Only a record that has failed for itself is dead-lettered.
    pub fn check_burial(&mut self, letters: &[DeadLetter]) {
        for DeadLetter {
            partition,
            record,
            attempts,
            ..
        } in letters
        {
            let (offset, spell) = (record.position.offset, &self.spells[partition]);
            let failures = self.logs[partition].failures.get(&offset);
            assert!(*attempts <= failures.map_or(0, |it| *it));
            match spell.seen.get(&offset) {
                Some(seen) => assert_eq!((seen.stage, seen.attempts), (Stage::Doomed, *attempts)),
                None => assert!(spell.is_set_aside(&self.rules, record)),
            }
        }
        let place = |it: &DeadLetter| Some((it.partition.clone(), it.record.position.offset));
        self.burying = letters.iter().map(place).collect();
    }

    /// The session has heard that Kafka stored the letter at `index`.
    pub fn buried(&mut self, index: usize, is_in_time: impl Fn(&Spell) -> bool) {
        let Some((partition, offset)) = self.burying[index].take() else {
            return;
        };
        let spell = self.spells.get_mut(&partition).unwrap();
        if is_in_time(spell) {
            match spell.seen.get_mut(&offset) {
                Some(seen) => seen.stage = Stage::Settled,
                None => drop(spell.skipped.insert(offset)),
            }
            self.log(&partition).done.insert(offset);
        }
    }

    pub fn hear(&mut self, now: Instant, event: Event) {
        assert!(self.end.is_none(), "{event:?} came after the end");
        match event {
            Event::Assigned(starts) => {
                for start in starts {
                    let log = &self.logs[&start.partition];
                    let spell = Spell {
                        start: start.offset,
                        inherited: if log.stored == start.offset {
                            log.retry_state.clone()
                        } else {
                            Default::default()
                        },
                        is_paused: self.is_paused || self.rules.start_paused,
                        ..Spell::default()
                    };
                    assert!(self.spells.insert(start.partition, spell).is_none());
                }
            }
            Event::Batch(partition, deliveries) => self.receive(now, &partition, &deliveries),
            Event::Revoking(partitions, grace) => {
                for partition in partitions {
                    let spell = self.spells.get_mut(&partition).unwrap();
                    assert!(spell.answers_until.replace(now + grace).is_none());
                }
            }
            Event::Revoked { partitions, lost } => {
                partitions.iter().for_each(|it| self.let_go(now, it, lost));
            }
            Event::Committed(offsets) => {
                for (partition, offset) in offsets {
                    assert!(self.spells.contains_key(&partition));
                    assert_eq!(self.logs[&partition].stored, offset);
                }
            }
            Event::Reply {
                command_id,
                problem,
            } => self.replied(&command_id, problem.is_none()),
            Event::Notice(notice) => {
                self.happened.insert(notice.problem.reason.name());
                if notice.problem.reason == Reason::RecordsExpired {
                    let partition =
                        TopicPartition::new(notice.topic.unwrap(), notice.partition.unwrap());
                    self.skip_to(&partition, notice.offset.unwrap());
                }
            }
            _ => {}
        }
    }

    fn replied(&mut self, command_id: &str, succeeded: bool) {
        let is_stored = match self.asked.remove(command_id).unwrap() {
            Owed::AtLeast(owed) => owed.iter().all(|(p, owed)| self.logs[p].stored >= *owed),
            Owed::Exactly(partition, offset) => {
                self.happened.insert("a seek");
                self.spells
                    .values_mut()
                    .for_each(|it| it.is_seeking = false);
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
        let spell = self.spells.get_mut(partition).unwrap();
        spell.skipped.extend(spell.start..first);
    }

    fn receive(&mut self, now: Instant, partition: &TopicPartition, deliveries: &[Delivery]) {
        let window = self.rules.window;
        let bytes: usize = deliveries.iter().map(|it| it.record.size()).sum();
        assert!((1..=window.max_message_bytes).contains(&bytes));
        for delivery in deliveries {
            self.last_id += 1;
            assert_eq!(delivery.id, self.last_id);
            let spell = self.spells.get_mut(partition).unwrap();
            let offset = delivery.record.position.offset;
            if spell.seen.contains_key(&offset) {
                self.happened.insert("a retry");
            } else if spell.seen.range(offset..).next().is_some() {
                self.happened.insert("a record held for its key");
            }
            if spell.receive(now, &self.rules, &self.logs[partition], delivery) {
                self.happened.insert("a trial");
                self.on_trial = delivery.id;
            }
        }
        let out = self.out(now);
        assert!(out.len() == 1 || out.iter().all(|it| it.0 != self.on_trial));
        let staying = self
            .spells
            .values()
            .filter(|it| it.answers_until.is_none() || it.is_open(now) && has_records_out(it));
        let unsettled = staying
            .flat_map(|it| it.seen.values())
            .filter(|it| it.stage != Stage::Settled);
        let sizes: Vec<_> = unsettled.map(|it| it.size).collect();
        assert!(sizes.len() <= window.max_records);
        assert!(sizes.len() == 1 || sizes.iter().sum::<usize>() <= window.max_bytes);
        assert!(self.rules.limit.is_none_or(|limit| self.last_id <= limit));
        self.closing |= self.rules.limit == Some(self.last_id);
    }

    fn let_go(&mut self, now: Instant, partition: &TopicPartition, lost: bool) {
        let spell = self.drop_spell(partition);
        let log = &self.logs[partition];
        let is_stored = !self.commits() || log.stored >= spell.owed(log);
        self.acks_dropped |= self.closing && !is_stored;
        if !lost && self.commits() {
            spell.check_handed_on(log);
        }
        self.happened.insert(if lost {
            "a loss"
        } else if has_records_out(&spell) && !self.is_broken {
            assert!(!spell.is_open(now), "the grace was cut short");
            "a drain that ran out of time"
        } else {
            "a drain"
        });
        assert!(lost || is_stored && spell.answers_until.is_some());
    }

    pub fn ended(&mut self, outcome: Result<(), Problem>) {
        assert!(self.closing && self.spells.is_empty() && self.asked.is_empty());
        assert!(outcome.is_err() || !self.acks_dropped);
        let how = (outcome.as_ref()).map_or("a failed end", |()| "a clean end");
        self.happened.insert(how);
        assert!(self.end.replace(outcome).is_none());
    }

    pub fn is_complete(&self) -> bool {
        self.logs.values().all(|log| {
            let all_done = log.offsets(0, log.end).all(|it| log.done.contains(&it));
            all_done && (!self.commits() || log.stored == log.end)
        })
    }
}

fn has_records_out(spell: &Spell) -> bool {
    (spell.seen.values()).any(|it| matches!(it.stage, Stage::Out(_)))
}
