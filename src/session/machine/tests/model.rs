//! What a session may say and commit, worked out from whole histories in the slowest way.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use crate::{
    model::{Partition, Problem, Reason, Record},
    session::{
        Delivery, Event,
        machine::{Commit, Role, Rules},
    },
};

#[derive(Default)]
pub struct Log {
    /// Offsets have gaps. Records stay here after they have expired.
    pub records: Vec<Record>,
    pub first: i64,
    pub end: i64,
    /// The group's offset.
    pub stored: i64,
    /// Acked in time, or passed with a notice.
    done: BTreeSet<i64>,
}

impl Log {
    pub fn between(&self, from: i64, to: i64) -> impl Iterator<Item = &Record> {
        (self.records.iter()).filter(move |it| (from..to).contains(&it.cursor.offset))
    }
}

/// One spell of owning a partition.
struct Spell {
    /// Delivery goes on from here.
    next: i64,
    sent: Vec<Sent>,
    /// Offsets that retention passed, as the session has said.
    skipped: BTreeSet<i64>,
    /// Set once it is being revoked. Later acks do not count.
    acks_until: Option<Instant>,
}

struct Sent {
    id: u64,
    offset: i64,
    size: usize,
    acked: bool,
}

impl Spell {
    fn unacked(&self) -> impl Iterator<Item = &Sent> {
        self.sent.iter().filter(|it| !it.acked)
    }

    /// The least that a commit of all its acks must store.
    fn owed(&self) -> i64 {
        let acked = self.sent.iter().take_while(|it| it.acked);
        acked.last().map_or(0, |it| it.offset + 1)
    }
}

pub struct Model {
    pub rules: Rules,
    pub logs: BTreeMap<Partition, Log>,
    spells: BTreeMap<Partition, Spell>,
    pub last_id: u64,
    /// For each Commit command without a Reply, what it must store.
    asked: BTreeMap<String, Vec<(Partition, i64)>>,
    /// A partition went, since the close began, with acks that were not stored.
    acks_dropped: bool,
    pub closing: bool,
    pub end: Option<Result<(), Problem>>,
    pub happened: BTreeSet<&'static str>,
}

impl Model {
    pub fn new(rules: Rules, partitions: impl Iterator<Item = Partition>) -> Self {
        Self {
            rules,
            logs: partitions.map(|it| (it, Log::default())).collect(),
            spells: BTreeMap::new(),
            last_id: 0,
            asked: BTreeMap::new(),
            acks_dropped: false,
            closing: false,
            end: None,
            happened: BTreeSet::new(),
        }
    }

    pub fn log(&mut self, partition: &Partition) -> &mut Log {
        self.logs.get_mut(partition).unwrap()
    }

    fn commits(&self) -> bool {
        self.rules.role != Role::Groupless
    }

    fn out(&self, now: Instant) -> impl Iterator<Item = &Sent> {
        let open = move |it: &&Spell| it.acks_until.is_none_or(|until| now < until);
        self.spells.values().filter(open).flat_map(Spell::unacked)
    }

    pub fn ids_out(&self, now: Instant) -> Vec<u64> {
        self.out(now).map(|it| it.id).collect()
    }

    pub fn ack(&mut self, now: Instant, is_acked: impl Fn(u64) -> bool) {
        let out = self.ids_out(now);
        for (partition, spell) in &mut self.spells {
            for sent in (spell.sent.iter_mut()).filter(|it| is_acked(it.id) && out.contains(&it.id))
            {
                sent.acked = true;
                let log = self.logs.get_mut(partition).unwrap();
                log.done.insert(sent.offset);
            }
        }
    }

    pub fn ask_commit(&mut self, command_id: &str) {
        let owed = self.spells.iter().map(|(p, it)| (p.clone(), it.owed()));
        self.asked.insert(command_id.to_owned(), owed.collect());
    }

    /// No commit passes a record that was not acked.
    pub fn check_commit(&self, commit: &Commit) {
        assert!(self.commits());
        let (log, spell) = (
            &self.logs[&commit.partition],
            &self.spells[&commit.partition],
        );
        assert!(commit.cursor.offset <= log.end);
        assert!(spell.unacked().all(|it| it.offset >= commit.cursor.offset));
        for offset in (log.between(0, commit.cursor.offset)).map(|it| it.cursor.offset) {
            assert!(log.done.contains(&offset), "{commit:?} passes {offset}");
        }
    }

    pub fn hear(&mut self, now: Instant, event: Event) {
        assert!(self.end.is_none(), "{event:?} came after the end");
        match event {
            Event::Assigned(starts) => {
                for start in starts {
                    let spell = Spell {
                        next: start.offset,
                        sent: Vec::new(),
                        skipped: BTreeSet::new(),
                        acks_until: None,
                    };
                    assert!(self.spells.insert(start.partition, spell).is_none());
                }
            }
            Event::Batch(partition, deliveries) => self.receive(now, &partition, deliveries),
            Event::Revoking(partitions, grace) => {
                for partition in partitions {
                    let spell = self.spells.get_mut(&partition).unwrap();
                    assert!(spell.acks_until.replace(now + grace).is_none());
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
            } => {
                let owed = self.asked.remove(&command_id).unwrap();
                let is_stored = |(partition, owed): &(_, _)| self.logs[partition].stored >= *owed;
                assert!(problem.is_some() || owed.iter().all(is_stored));
            }
            Event::Notice(notice) => {
                self.happened.insert(notice.problem.reason.name());
                if notice.problem.reason == Reason::RecordsExpired {
                    let partition =
                        Partition::new(notice.topic.unwrap(), notice.partition.unwrap());
                    self.skip_to(&partition, notice.offset.unwrap());
                }
            }
            _ => {}
        }
    }

    /// Unsent records before `first` may now be passed.
    fn skip_to(&mut self, partition: &Partition, first: i64) {
        let log = self.logs.get_mut(partition).unwrap();
        assert!(first <= log.first);
        log.done.extend(0..first);
        let spell = self.spells.get_mut(partition).unwrap();
        spell.skipped.extend(spell.next..first);
    }

    fn receive(&mut self, now: Instant, partition: &Partition, deliveries: Vec<Delivery>) {
        let (window, log) = (self.rules.window, &self.logs[partition]);
        let spell = self.spells.get_mut(partition).unwrap();
        assert!(spell.acks_until.is_none() && !deliveries.is_empty());
        let bytes: usize = deliveries.iter().map(|it| it.record.size()).sum();
        assert!(bytes <= window.max_message_bytes);
        for Delivery { id, record } in deliveries {
            let (offset, size) = (record.cursor.offset, record.size());
            let mut due = (log.between(spell.next, log.end)).filter(|it| {
                it.cursor.offset >= offset || !spell.skipped.contains(&it.cursor.offset)
            });
            assert_eq!(due.next(), Some(&record));
            drop(due);
            self.last_id += 1;
            assert_eq!(id, self.last_id);
            spell.next = offset + 1;
            let acked = false;
            spell.sent.push(Sent {
                id,
                offset,
                size,
                acked,
            });
        }
        let ahead = spell.sent.iter().skip_while(|it| it.acked).count();
        assert!(ahead as u64 <= window.max_ahead);
        let sizes: Vec<_> = self.out(now).map(|it| it.size).collect();
        assert!(sizes.len() <= window.max_records);
        assert!(sizes.len() == 1 || sizes.iter().sum::<usize>() <= window.max_bytes);
        assert!(self.rules.limit.is_none_or(|limit| self.last_id <= limit));
        self.closing |= self.rules.limit == Some(self.last_id);
    }

    fn let_go(&mut self, now: Instant, partition: &Partition, lost: bool) {
        let spell = self.spells.remove(partition).unwrap();
        let is_stored = !self.commits() || self.logs[partition].stored >= spell.owed();
        self.acks_dropped |= self.closing && !is_stored;
        self.happened.insert(if lost {
            "a loss"
        } else if spell.unacked().next().is_some() {
            assert!(now >= spell.acks_until.unwrap(), "the grace was cut short");
            "a drain that ran out of time"
        } else {
            "a drain"
        });
        assert!(lost || is_stored && spell.acks_until.is_some());
    }

    pub fn ended(&mut self, outcome: Result<(), Problem>) {
        assert!(self.closing && self.spells.is_empty() && self.asked.is_empty());
        assert!(outcome.is_err() || !self.acks_dropped);
        let how = (outcome.as_ref()).map_or("a failed end", |()| "a clean end");
        self.happened.insert(how);
        assert!(self.end.replace(outcome).is_none());
    }

    pub fn assert_complete(&self) {
        for log in self.logs.values() {
            let is_done = |it: &Record| log.done.contains(&it.cursor.offset);
            assert!(log.records.iter().all(is_done));
            assert!(!self.commits() || log.stored == log.end);
        }
    }
}
