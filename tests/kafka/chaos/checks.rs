//! One check for each promise. Each returns the breaches that it finds in a journal.

use super::{
    breaker::{broken_breaker_rules, outage_losses},
    causes::{stream_faults, unexplained_endings},
    client::{DRAIN_MS, WINDOW},
    commits::{
        descending_commits, early_commits, false_commits, wrong_auto_handovers, wrong_starts,
    },
    cut_off::stalls_at_former_leaders,
    journal::{Journal, Kind, Log, Millis, Retry, name},
    limits::failures_under_limits,
    movers::broken_takeovers,
    operator::ignored_commands,
    order::{keys_out_of_order, out_of_order, partitions_out_of_order},
    repeats::needless_repeats,
};

const MOST_MEBIBYTES: u64 = 300;

pub type Check = fn(&Journal) -> Vec<String>;

pub const CHECKS: [(&str, Check); 25] = [
    ("1: no early commit", early_commits),
    ("2: every record arrives intact", losses),
    ("3: each repeat has its cause", needless_repeats),
    ("each unclean end has its cause", unexplained_endings),
    ("commits ascend", descending_commits),
    ("a new owner begins at the last commit", wrong_starts),
    ("auto acks hand over exactly", wrong_auto_handovers),
    ("records come in order", out_of_order),
    ("keys stay in order", keys_out_of_order),
    ("partitions take effect in order", partitions_out_of_order),
    ("4: Committed is true", false_commits),
    ("5: no silent jump", silent_jumps),
    ("a truncation skips nothing", |journal| {
        journal.elections.breaches()
    }),
    ("6: bounds hold", broken_bounds),
    ("7: nothing is left behind", |journal| {
        journal.leftovers.clone()
    }),
    ("8: watches converge", wrong_watches),
    ("only bad records are dead letters", wrong_dead_letters),
    ("the circuit breaker keeps its rules", broken_breaker_rules),
    ("skips and pauses hold", ignored_commands),
    ("no retry is early", early_retries),
    ("quotas and slow links fail nothing", failures_under_limits),
    ("a former leader holds nobody up", stalls_at_former_leaders),
    ("takeovers lose and repeat nothing", broken_takeovers),
    ("no crash", |journal| journal.crashes.clone()),
    ("all flows again", |journal| {
        journal
            .stuck
            .iter()
            .map(|log| format!("{log:?} is stuck"))
            .collect()
    }),
];

pub fn losses(journal: &Journal) -> Vec<String> {
    let deliveries = journal.deliveries();
    let mut breaches = Vec::new();
    for (log, offset, record) in journal.records() {
        let is_dead_lettered =
            record.kind == Kind::Oversize && journal.dead_letter(log, offset).is_some();
        if record.kind.is_owed_to_the_group()
            && !is_dead_lettered
            && !deliveries.contains_key(&(log, offset))
        {
            breaches.push(format!("{} was lost", name(log, offset)));
        }
    }
    for assignment in &journal.assignments {
        for delivery in &assignment.deliveries {
            let record = journal.record(&assignment.log, delivery.offset);
            if record.is_none_or(|record| {
                record.digest != delivery.digest || record.kind == Kind::Aborted
            }) {
                let name = name(&assignment.log, delivery.offset);
                breaches.push(format!("{name} is not what was written: {record:?}"));
            }
        }
    }
    breaches
}

fn silent_jumps(journal: &Journal) -> Vec<String> {
    let deliveries = journal.deliveries();
    let is_silent = |log: &Log, offset: i64, kind: Kind, written_at: Millis| {
        let mut notices = (journal.notices.iter())
            .filter(|notice| *notice.topic == *log.topic && notice.at >= written_at);
        !notices.any(|notice| {
            let is_here = notice.partition == Some(log.partition);
            match (kind, &*notice.reason) {
                (Kind::Expired, "RECORDS_EXPIRED") => is_here && notice.offset > Some(offset),
                (Kind::Oversize, "RECORD_TOO_LARGE") => is_here && notice.offset == Some(offset),
                (Kind::Deleted, "TOPIC_RECREATED") => true,
                // Records that expired may go with their topic before the group has passed them.
                (Kind::Expired, "TOPIC_RECREATED") => {
                    journal.deleted.contains_key(&*log.topic_id)
                        && journal
                            .commits_of(log)
                            .all(|commit| commit.offset <= offset)
                }
                _ => false,
            }
        })
    };
    (journal.records())
        .filter(|(_, _, record)| {
            matches!(record.kind, Kind::Expired | Kind::Oversize | Kind::Deleted)
        })
        .filter(|&(log, offset, _)| !deliveries.contains_key(&(log, offset)))
        .filter(|&(log, offset, record)| is_silent(log, offset, record.kind, record.at))
        .map(|(log, offset, record)| format!("{} was passed: {}", name(log, offset), record.kind))
        .collect()
}

fn broken_bounds(journal: &Journal) -> Vec<String> {
    let bounds = [
        (
            "records in flight",
            journal.max_in_flight as u64,
            WINDOW.into(),
        ),
        ("MiB", journal.peak_mebibytes, MOST_MEBIBYTES),
        ("stalls of others", journal.stalls_of_others as u64, 0),
    ];
    // Only the end of a drain's grace frees its room. A client that is held up hears of both at once.
    let early_reuses = journal
        .window_reuses
        .iter()
        .filter_map(|&(assignment, at)| {
            let assignment = &journal.assignments[assignment];
            let revoking = assignment.revoking.unwrap_or(at);
            let is_held_up = stream_faults(journal, assignment, (revoking, at)).count() > 0;
            (at - revoking < DRAIN_MS && !is_held_up).then(|| {
                format!(
                    "client {} got more than its window at {at}",
                    assignment.client
                )
            })
        });
    (bounds.into_iter())
        .filter(|(_, seen, bound)| seen > bound)
        .map(|(what, seen, bound)| format!("{seen} {what}, where {bound} is the bound"))
        .chain(early_reuses)
        .collect()
}

fn wrong_watches(journal: &Journal) -> Vec<String> {
    let astray = journal
        .watches
        .values()
        .filter(|&watch| *watch != journal.topics);
    let invented = (journal.reported_deleted.iter())
        .filter(|(id, heard)| journal.deleted.get(id).is_none_or(|at| at > heard));
    (astray.map(|believed| format!("a watch has {believed:?}, not {:?}", journal.topics)))
        .chain(invented.map(|(id, _)| format!("topic {id} was not deleted")))
        .collect()
}

fn early_retries(journal: &Journal) -> Vec<String> {
    let deliveries = journal.deliveries();
    let is_early = |retry: &&Retry| {
        let first = deliveries.get(&(&retry.log, retry.offset));
        first.is_some_and(|all| all[0].1.at < retry.due)
    };
    let early = journal.retries.values().flatten().filter(is_early);
    early.map(|retry| format!("{retry:?} came early")).collect()
}

fn wrong_dead_letters(journal: &Journal) -> Vec<String> {
    // The check of the breaker judges how many of these there may be.
    let losses = outage_losses(journal, &journal.deliveries());
    let mut breaches = Vec::new();
    for ((log, offset), dead_letter) in &journal.dead_letters {
        let record = journal.record(log, *offset);
        let is_bad = |kind: Kind| kind.is_bad() || losses.contains(&(log, *offset));
        if record.is_none_or(|record| !is_bad(record.kind) || record.digest != dead_letter.digest) {
            breaches.push(format!(
                "the dead letter of {}: {record:?}",
                name(log, *offset)
            ));
        }
    }
    breaches
}
