//! The history of a schedule, and one check for each promise in `docs/guarantees.md`.
//!
//! Every check compares the identities of records, because in a count a duplicate can hide a loss.

use std::collections::{BTreeMap, BTreeSet};

/// The identity of an input record. Its copies in the retry topic and its dead letter keep it.
pub type Job = usize;
/// An ack's place in [`History::acks`].
pub type AckId = usize;
/// An error describes the first breach of a promise.
pub type Verdict = Result<(), String>;

#[derive(Clone, Default)]
pub struct Ack {
    pub session: usize,
    pub jobs: Vec<Job>,
    pub output_count: usize,
    /// The session answered that one of the records was no longer in flight.
    pub is_ignored: bool,
    /// The session has counted the outputs as stored, and so will not write them again.
    pub is_confirmed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fact {
    /// The session has taken an ack without outputs.
    Acked(Job),
    Output {
        ack: AckId,
        index: usize,
        partition: i32,
    },
    DeadLetter(Job),
    Retry(Job),
    /// Kafka will not hand out this record again. A job's retries are settled one by one.
    Settled(Job),
}

#[derive(Clone, Default)]
pub struct History {
    /// For each job that has a key: the id of its topic, its partition and that key.
    pub keys: Vec<Option<(u128, i32, u8)>>,
    /// The jobs whose records Kafka has removed from the log.
    pub removed: BTreeSet<Job>,
    pub acks: Vec<Ack>,
    /// The facts of one step took effect together, as those of a transaction do.
    pub steps: Vec<Vec<Fact>>,
}

fn require(holds: bool, breach: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(breach()) }
}

impl History {
    fn facts(&self) -> impl Iterator<Item = Fact> {
        self.steps.iter().flatten().copied()
    }

    /// Pairs each fact with the jobs that it finishes. An ack's last missing output finishes them.
    fn finishing(&self) -> impl Iterator<Item = (Fact, Vec<Job>)> {
        let mut stored = BTreeMap::<AckId, BTreeSet<usize>>::new();
        self.facts().map(move |fact| {
            let jobs = match fact {
                Fact::Acked(job) | Fact::DeadLetter(job) => vec![job],
                Fact::Output { ack, index, .. } => {
                    let indexes = stored.entry(ack).or_default();
                    let is_new = indexes.insert(index);
                    let is_last = is_new && indexes.len() == self.acks[ack].output_count;
                    Vec::from_iter(self.acks[ack].jobs.iter().copied().filter(|_| is_last))
                }
                Fact::Retry(_) | Fact::Settled(_) => Vec::new(),
            };
            (fact, jobs)
        })
    }

    /// The jobs that facts of one kind have finished, in that order and with any repeats.
    fn finished_by(&self, is_wanted: fn(&Fact) -> bool) -> impl Iterator<Item = Job> {
        let wanted = self.finishing().filter(move |(fact, _)| is_wanted(fact));
        wanted.flat_map(|(_, jobs)| jobs)
    }

    /// Every job is acked with all its outputs stored, is a dead letter, or is among `excused`.
    pub fn nothing_is_lost(&self, excused: &BTreeSet<Job>) -> Verdict {
        let finished = BTreeSet::from_iter(self.finished_by(|_| true));
        (0..self.keys.len()).try_for_each(|job| {
            let has_end = [&finished, &self.removed, excused]
                .iter()
                .any(|jobs| jobs.contains(&job));
            require(has_end, || format!("job {job} is lost"))
        })
    }

    /// A record is settled only once its job is finished, or lives on in the retry topic.
    pub fn records_are_settled_only_after_their_writes(&self) -> Verdict {
        let mut finished = BTreeSet::new();
        let mut retries = vec![0; self.keys.len()];
        for (fact, jobs) in self.finishing() {
            finished.extend(jobs);
            match fact {
                Fact::Retry(job) => retries[job] += 1,
                Fact::Settled(job) if !finished.contains(&job) => {
                    require(retries[job] > 0, || format!("job {job} is settled early"))?;
                    retries[job] -= 1;
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn ignored_acks_write_nothing(&self) -> Verdict {
        self.facts().try_for_each(|fact| match fact {
            Fact::Output { ack, .. } if self.acks[ack].is_ignored => {
                Err(format!("ack {ack} was ignored, and has an output"))
            }
            _ => Ok(()),
        })
    }

    /// In each partition, the last copies of a session's outputs are in the order of their acks.
    pub fn outputs_keep_the_order_of_their_acks(&self) -> Verdict {
        let mut last_copies = BTreeMap::new();
        for (at, fact) in self.facts().enumerate() {
            if let Fact::Output {
                ack,
                index,
                partition,
            } = fact
                && self.acks[ack].is_confirmed
            {
                last_copies.insert((self.acks[ack].session, partition, ack, index), at);
            }
        }
        let mut pairs = last_copies.iter().zip(last_copies.iter().skip(1));
        pairs.try_for_each(|((first, first_at), (second, second_at))| {
            let is_same_log = (first.0, first.1) == (second.0, second.1);
            require(!is_same_log || first_at < second_at, || {
                format!(
                    "an output of ack {} has overtaken ack {}",
                    second.2, first.2
                )
            })
        })
    }

    /// A transaction holds each of an ack's outputs once, or none of them. It also settles the
    /// record behind each of its writes, unless that record has left the log.
    pub fn writes_and_acks_take_effect_together(&self) -> Verdict {
        for step in &self.steps {
            let mut outputs = BTreeMap::<AckId, Vec<usize>>::new();
            let (mut written, mut settled) = (Vec::new(), Vec::new());
            for &fact in step {
                match fact {
                    Fact::Output { ack, index, .. } => outputs.entry(ack).or_default().push(index),
                    Fact::DeadLetter(job) | Fact::Retry(job) => written.push(job),
                    Fact::Settled(job) => settled.push(job),
                    Fact::Acked(_) => {}
                }
            }
            for (ack, mut indexes) in outputs {
                indexes.sort_unstable();
                let is_whole = indexes.iter().copied().eq(0..self.acks[ack].output_count);
                require(is_whole, || format!("ack {ack} has outputs {indexes:?}"))?;
                written.extend(&self.acks[ack].jobs);
            }
            for job in written {
                let record = settled.iter().position(|&other| other == job);
                let record = record.map(|at| settled.swap_remove(at));
                require(record.is_some() || self.removed.contains(&job), || {
                    format!("a write for job {job} is committed without its ack")
                })?;
            }
        }
        Ok(())
    }

    /// No job has the outputs of two acks, two dead letters, or one of each.
    pub fn jobs_take_effect_once(&self) -> Verdict {
        let mut seen = BTreeSet::new();
        self.finished_by(|fact| !matches!(fact, Fact::Acked(_)))
            .try_for_each(|job| require(seen.insert(job), || format!("job {job} is repeated")))
    }

    /// The outputs of the jobs that share a key are in the order of those jobs.
    pub fn keys_keep_their_order(&self) -> Verdict {
        let mut latest = BTreeMap::new();
        self.finished_by(|fact| matches!(fact, Fact::Output { .. }))
            .try_for_each(|job| {
                let before = self.keys[job].and_then(|key| latest.insert(key, job));
                require(before < Some(job), || format!("job {job} is out of order"))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::{Fact::*, *};

    const fn output(ack: AckId, index: usize) -> Fact {
        Output {
            ack,
            index,
            partition: 0,
        }
    }

    /// Jobs 0 and 1 share a key. Ack 0 has two outputs for job 0, and ack 1 has one for job 1.
    fn history(steps: &[&[Fact]]) -> History {
        let ack = |(job, output_count)| Ack {
            jobs: vec![job],
            output_count,
            is_confirmed: true,
            ..Ack::default()
        };
        History {
            keys: vec![Some((1, 0, 0)); 2],
            acks: [(0, 2), (1, 1)].map(ack).into(),
            steps: steps.iter().map(|step| step.to_vec()).collect(),
            ..History::default()
        }
    }

    #[test]
    fn each_check_accepts_a_good_history_and_rejects_a_bad_one() {
        const FIRST: &[Fact] = &[output(0, 0), output(0, 1), Settled(0)];
        const SECOND: &[Fact] = &[output(1, 0), Settled(1)];
        type Case = (fn(&History) -> Verdict, &'static [&'static [Fact]]);
        const CASES: [Case; 9] = [
            (
                |history| history.nothing_is_lost(&BTreeSet::new()),
                &[&[output(0, 0), output(0, 0)], SECOND],
            ),
            (
                History::records_are_settled_only_after_their_writes,
                &[&[output(0, 0), Settled(0)], &[output(0, 1)]],
            ),
            (
                History::records_are_settled_only_after_their_writes,
                &[&[Retry(0), Settled(0)], &[Settled(0)]],
            ),
            (
                History::outputs_keep_the_order_of_their_acks,
                &[FIRST, SECOND, &[output(0, 1)]],
            ),
            (
                History::writes_and_acks_take_effect_together,
                &[&[output(1, 0)], &[Settled(1)]],
            ),
            (
                History::writes_and_acks_take_effect_together,
                &[&[output(1, 0), output(1, 0), Settled(1)]],
            ),
            (
                History::writes_and_acks_take_effect_together,
                &[&[Retry(1), DeadLetter(1), Settled(1)]],
            ),
            (History::jobs_take_effect_once, &[SECOND, &[DeadLetter(1)]]),
            (History::keys_keep_their_order, &[SECOND, FIRST]),
        ];
        let mut good = history(&[FIRST, SECOND]);
        for (check, bad) in CASES {
            assert_eq!(check(&good), Ok(()));
            assert!(check(&history(bad)).is_err(), "{bad:?}");
        }
        assert_eq!(good.ignored_acks_write_nothing(), Ok(()));
        good.acks[1].is_ignored = true;
        assert!(good.ignored_acks_write_nothing().is_err());
    }
}
