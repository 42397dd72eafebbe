//! Checks of the group's commits, against Kafka's offsets log. Each returns its breaches.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    causes::{interruption, server_faults, settled_prefix, stream_faults},
    journal::{Assignment, Ending, Journal, Kind, Millis, Role, Stored, name},
};

/// From an instance's OffsetFetch to its client's reading of Assigned, without a fault.
const ASSIGNMENT_DELAY_MS: Millis = 1000;
/// How long a session goes on trying to commit a Seek.
const SEEK_COMMIT_MS: Millis = 30_000;

pub fn early_commits(journal: &Journal) -> Vec<String> {
    let deliveries = journal.deliveries();
    let forwarded = journal.forwarding_times();
    let mut breaches = Vec::new();
    for (log, records) in &journal.written {
        let settled_at = |offset: i64| {
            let deliveries = deliveries.get(&(log, offset)).into_iter().flatten();
            let times = deliveries
                .filter_map(|(_, delivery)| delivery.acked)
                .chain(forwarded.get(&(log, offset)).copied());
            times.min().unwrap_or(Millis::MAX)
        };
        // For each offset, the last to be settled of the records up to it.
        let readable = records
            .iter()
            .filter(|(_, record)| record.kind.is_owed_to_the_group());
        let slowest = readable.scan((Millis::MIN, 0), |slowest, (&offset, _)| {
            *slowest = (*slowest).max((settled_at(offset), offset));
            Some((offset, *slowest))
        });
        let slowest = BTreeMap::from_iter(slowest);
        for commit in journal.commits_of(log) {
            if let Some((_, &(at, offset))) = slowest.range(..commit.offset).next_back()
                && at > commit.at
            {
                breaches.push(format!("{commit:?} passed {}", name(log, offset)));
            }
        }
    }
    breaches
}

/// Committed events, and the Replies to Commit commands.
pub fn false_commits(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for assignment in journal.group_assignments() {
        let log = &assignment.log;
        for &(offset, heard) in &assignment.committed {
            if !(journal.commits_of(log))
                .any(|commit| commit.offset == offset && commit.at <= heard)
            {
                breaches.push(format!("{} was not stored", name(log, offset)));
            }
        }
        for &(sent, answered) in &assignment.commit_commands {
            let is_before = |acked: Option<Millis>| acked.is_some_and(|at| at < sent);
            let due = settled_prefix(
                journal,
                assignment,
                |delivery| is_before(delivery.acked),
                Millis::MIN,
            );
            let is_stored = |commit: &Stored| {
                commit.offset >= due && (assignment.began..=answered).contains(&commit.at)
            };
            if due > assignment.start && !journal.commits_of(log).any(is_stored) {
                breaches.push(format!("a Commit succeeded without {}", name(log, due)));
            }
        }
    }
    breaches
}

/// Only a Seek may take the group's offset back, and only to its own target.
pub fn descending_commits(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for log in journal.written.keys() {
        for (before, after) in journal.commits_of(log).tuple_windows() {
            let is_sought = journal.seeks.iter().any(|seek| {
                let is_in_time = (seek.sent..=seek.ended + SEEK_COMMIT_MS).contains(&after.at);
                seek.log == *log && seek.offset == after.offset && is_in_time
            });
            if after.offset < before.offset && !is_sought {
                breaches.push(format!("{after:?} followed {before:?}"));
            }
        }
    }
    breaches
}

/// A new owner begins at the last commit, or where retention has moved the log's start.
pub fn wrong_starts(journal: &Journal) -> Vec<String> {
    let is_wrong = |assignment: &&Assignment| {
        let at = (assignment.began, assignment.began);
        let faults =
            stream_faults(journal, assignment, at).chain(server_faults(journal, assignment, at));
        let asked = faults
            .map(|fault| fault.from)
            .fold(assignment.began, Millis::min)
            - ASSIGNMENT_DELAY_MS;
        let commits = Vec::from_iter(journal.commits_of(&assignment.log));
        let before = commits
            .iter()
            .rfind(|commit| commit.at < asked)
            .map_or(0, |commit| commit.offset);
        let meanwhile = commits
            .iter()
            .filter(|commit| (asked..=assignment.began).contains(&commit.at));
        let is_reached_from = |commit: i64| {
            let records = journal.written.get(&assignment.log).into_iter();
            let mut passed =
                records.flat_map(|all| all.range(commit..assignment.start.max(commit)));
            commit <= assignment.start
                && passed.all(|(_, record)| matches!(record.kind, Kind::Expired | Kind::Consumed))
        };
        !meanwhile
            .map(|commit| commit.offset)
            .chain([before])
            .any(is_reached_from)
    };
    let assigned = journal
        .group_assignments()
        .filter(|assignment| !assignment.began_with_seek);
    let describe = |assignment: &Assignment| {
        let start = name(&assignment.log, assignment.start);
        format!(
            "client {} began at {start} at {}",
            assignment.client, assignment.began
        )
    };
    assigned.filter(is_wrong).map(describe).collect()
}

/// With auto acks, a clean end commits exactly what was sent.
pub fn wrong_auto_handovers(journal: &Journal) -> Vec<String> {
    let assignments = journal
        .assignments
        .iter()
        .filter(|assignment| assignment.role == Role::AutoWorker);
    let mut breaches = Vec::new();
    for (log, assignments) in assignments.into_group_map_by(|assignment| &assignment.log) {
        for (before, after) in assignments.into_iter().tuple_windows() {
            let next = before
                .deliveries
                .last()
                .map_or(before.start, |delivery| delivery.offset + 1);
            let records = journal.written.get(log).into_iter();
            let mut passed = records.flat_map(|all| all.range(next..after.start.max(next)));
            let is_exact =
                after.start >= next && !passed.any(|(_, record)| record.kind.stays_readable());
            if before.end.0 == Ending::Clean
                && interruption(journal, before) == Ok(None)
                && !is_exact
            {
                breaches.push(format!("{} followed {next}", name(log, after.start)));
            }
        }
    }
    breaches
}
