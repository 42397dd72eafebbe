//! How a client answers its records.

use super::{Asked, ClientSession, Job};
use crate::{
    chaos::{
        client::Behavior,
        journal::{Kind, Millis, now},
    },
    support::{Command, millis, v1},
};

/// Well within the ack timeout.
const STUCK_MS: Millis = 4000;

impl ClientSession<'_> {
    /// Most of its jobs, in any order, as a pool of workers finishes them.
    pub(super) fn answer(&mut self, behavior: Behavior) {
        self.random.shuffle(&mut self.jobs);
        let mut done = self.jobs.split_off(self.jobs.len() / 3);
        self.jobs
            .extend(done.extract_if(.., |job| Some(job.assignment) == self.seeking));
        let journal = self.journal.lock();
        let is_held = |job: &mut Job| {
            let assignment = &journal.assignments[job.assignment];
            job.kind == Kind::Stuck
                && self.role.is_worker()
                && assignment.revoking.is_none()
                && now() < assignment.deliveries[job.delivery].at + STUCK_MS
        };
        self.jobs.extend(done.extract_if(.., is_held));
        drop(journal);
        let mut acked = Vec::new();
        let mut nacks = Vec::new();
        let mut journal = self.journal.lock();
        for job in done {
            let fails = match job.kind {
                _ if !self.role.is_worker() => false,
                Kind::Poison => true,
                _ if behavior == Behavior::Nacking => job.retries < 2,
                kind => kind == Kind::Flaky && job.retries == 0,
            };
            let delivery = &mut journal.assignments[job.assignment].deliveries[job.delivery];
            delivery.acked = (!fails).then(now);
            delivery.is_nacked = fails;
            match fails {
                true => nacks.push(job.id),
                false => acked.push(job),
            }
        }
        drop(journal);
        let mut ids = Vec::from_iter(acked.iter().map(|job| job.id));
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
        // The nacks go first, so `through` passes over them.
        self.send(nack(nacks), "");
        let answered_up_to = self.jobs.iter().map(|job| job.id - 1).min();
        let through = match self.random.bool() {
            true => answered_up_to.unwrap_or(self.last_id),
            false => 0,
        };
        ids.retain(|&id| id > through);
        self.ask(
            Command::Ack(v1::Ack {
                ids,
                through,
                produce: Vec::new(),
            }),
            Asked::Ack(acked),
        );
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
