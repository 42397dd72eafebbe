//! What a client does under partition order: it takes each partition's records one after another,
//! and obeys `Batch.round`.

use std::collections::BTreeSet;

use super::{ClientSession, Job};
use crate::chaos::{client::Behavior, journal::Journal};

impl ClientSession<'_> {
    /// For a batch whose records are among the jobs already.
    pub(super) fn enter_round(&mut self, journal: &mut Journal, assignment: usize, round: u64) {
        let lowest = self.raise_round(assignment, round);
        self.drop_jobs(journal, |job| {
            job.assignment == assignment && job.round < lowest
        });
    }

    /// Drops the rest of the job's round, which may yet arrive. Earlier jobs stay.
    pub(super) fn end_round(&mut self, journal: &mut Journal, last: &Job) {
        self.raise_round(last.assignment, last.round + 1);
        self.drop_jobs(journal, |job| {
            (job.assignment, job.round) == (last.assignment, last.round) && job.id > last.id
        });
    }

    fn raise_round(&mut self, assignment: usize, round: u64) -> u64 {
        let lowest = self.lowest_rounds.entry(assignment).or_default();
        *lowest = round.max(*lowest);
        *lowest
    }

    fn drop_jobs(&mut self, journal: &mut Journal, is_dropped: impl Fn(&Job) -> bool) {
        for job in self.jobs.extract_if(.., |job| is_dropped(job)) {
            journal.assignments[job.assignment].deliveries[job.delivery].is_dropped = true;
            self.stale.push(job.id);
        }
    }

    /// Handles most of its jobs, oldest first. Returns them, each with whether it has failed.
    pub(super) fn handle_in_order(
        &mut self,
        journal: &mut Journal,
        behavior: Behavior,
    ) -> Vec<(Job, bool)> {
        let mut done = Vec::new();
        let mut stopped = BTreeSet::new();
        let most = self.jobs.len() - self.jobs.len() / 3;
        for job in std::mem::take(&mut self.jobs) {
            if done.len() == most
                || stopped.contains(&job.assignment)
                || self.is_held(journal, &job)
            {
                stopped.insert(job.assignment);
                self.jobs.push(job);
                continue;
            }
            let fails = self.fails(journal, &job, behavior);
            stopped.extend(fails.then_some(job.assignment));
            done.push((job, fails));
        }
        for (job, _) in done.iter().filter(|(_, fails)| *fails) {
            self.end_round(journal, job);
        }
        done
    }
}
