//! How a client answers its records.

use super::{Asked, ClientSession, Job};
use crate::{
    chaos::{
        client::Behavior,
        journal::{Journal, Kind, Millis, Role, now},
    },
    support::{Command, millis, v1},
};

/// Well within the ack timeout.
const STUCK_MS: Millis = 4000;

impl ClientSession<'_> {
    /// Whether the job cannot be finished yet.
    pub(super) fn is_held(&self, journal: &Journal, job: &Job) -> bool {
        let assignment = &journal.assignments[job.assignment];
        Some(job.assignment) == self.seeking
            || job.kind == Kind::Stuck
                && self.role.is_worker()
                && assignment.revoking.is_none()
                && now() < assignment.deliveries[job.delivery].at + STUCK_MS
    }

    pub(super) fn fails(&mut self, journal: &Journal, job: &Job, behavior: Behavior) -> bool {
        let delivery = &journal.assignments[job.assignment].deliveries[job.delivery];
        let retries = delivery.attempt.retries;
        match job.kind {
            _ if !self.role.is_worker() => false,
            Kind::Poison => true,
            _ if behavior == Behavior::Failing => true,
            _ if behavior == Behavior::Nacking => retries < 2,
            Kind::Flaky => {
                retries == 0
                    && self
                        .flaky_failures
                        .insert((job.assignment, delivery.offset))
            }
            _ => false,
        }
    }

    /// Handles most of its jobs, as a pool of workers finishes them. Returns them, each with whether
    /// it has failed.
    fn handle_in_any_order(&mut self, journal: &Journal, behavior: Behavior) -> Vec<(Job, bool)> {
        self.random.shuffle(&mut self.jobs);
        let mut done = Vec::new();
        for job in self.jobs.split_off(self.jobs.len() / 3) {
            if self.is_held(journal, &job) {
                self.jobs.push(job);
            } else {
                let fails = self.fails(journal, &job, behavior);
                done.push((job, fails));
            }
        }
        done
    }

    pub(super) fn answer(&mut self, behavior: Behavior) {
        let mut journal = self.journal.lock();
        let done = match self.role {
            Role::OrderedWorker => self.handle_in_order(&mut journal, behavior),
            _ => self.handle_in_any_order(&journal, behavior),
        };
        let mut acked = Vec::new();
        let mut nacked = Vec::new();
        for (job, fails) in done {
            let delivery = &mut journal.assignments[job.assignment].deliveries[job.delivery];
            delivery.acked = (!fails).then(now);
            delivery.is_nacked = fails;
            delivery.attempt.met_outage = behavior == Behavior::Failing;
            match fails {
                true => nacked.push(job),
                false => acked.push(job),
            }
        }
        drop(journal);
        let mut ids = Vec::from_iter(acked.iter().map(|job| job.id));
        let nacks = Vec::from_iter(nacked.iter().map(|job| job.id));
        self.stale.drain(..self.stale.len().saturating_sub(200));
        self.stale.extend(ids.iter().chain(&nacks));
        let delay = millis(0).filter(|_| behavior == Behavior::Nacking);
        let nack = |ids| {
            Command::Nack(v1::Nack {
                ids,
                delay,
                ..Default::default()
            })
        };
        // A library answers in the order of its work. Otherwise the nacks go first, so that `through`
        // passes over them.
        let acks_first = self.role == Role::OrderedWorker && self.random.bool();
        let answered_up_to = self.jobs.iter().map(|job| job.id - 1).min();
        let through = match !acks_first && self.random.bool() {
            true => answered_up_to.unwrap_or(self.last_id),
            false => 0,
        };
        ids.retain(|&id| id > through);
        let ack = Command::Ack(v1::Ack {
            ids,
            through,
            produce: Vec::new(),
        });
        let mut answers = [(nack(nacks), Asked::Nack(nacked)), (ack, Asked::Ack(acked))];
        answers.rotate_left(acks_first.into());
        for (command, asked) in answers {
            self.ask(command, asked);
        }
        if self.role.is_worker() && self.random.u8(..50) == 0 {
            let assignments = self.assignments.values().copied().collect();
            let sent = now();
            self.ask(
                Command::Commit(v1::Commit {}),
                Asked::Commit { assignments, sent },
            );
        }
        if behavior == Behavior::Confusing {
            let ack = |ids| {
                Command::Ack(v1::Ack {
                    ids,
                    through: 0,
                    produce: Vec::new(),
                })
            };
            self.send(ack(self.stale.clone()), "");
            self.send(nack(self.stale.clone()), "");
            // One invented id voids the whole Ack, so the jobs beside it stay unanswered.
            let unanswered = self.jobs.iter().map(|job| job.id);
            self.send(ack(unanswered.chain([u64::MAX]).collect()), "");
        }
    }
}
