//! One check for each promise. Each returns the breaches that it finds in a journal.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    client::WINDOW,
    journal::{Ending, Journal, Kind, Log, Millis, Role},
    repeats::{Cause, ending, repeats},
};

const MOST_MEBIBYTES: u64 = 300;

pub type Check = fn(&Journal) -> Vec<String>;

pub const CHECKS: [(&str, Check); 11] = [
    ("1: no early commit", early_commits),
    ("2: every record arrives intact", losses),
    ("3: a clean end repeats nothing", needless_repeats),
    ("4: Committed is true", false_commits),
    ("5: no silent jump", silent_jumps),
    ("6: bounds hold", broken_bounds),
    ("7: nothing is left behind", |it| it.leftovers.clone()),
    ("8: watches converge", wrong_watches),
    ("only bad records are dead letters", wrong_letters),
    ("no crash", |it| it.crashes.clone()),
    ("all flows again", |it| {
        it.stuck
            .iter()
            .map(|log| format!("{log:?} is stuck"))
            .collect()
    }),
];

fn name(log: &Log, offset: i64) -> String {
    format!("offset {offset} of {}-{}", log.topic, log.partition)
}

pub fn early_commits(journal: &Journal) -> Vec<String> {
    let (deliveries, mut breaches) = (journal.deliveries(), Vec::new());
    for (log, records) in &journal.written {
        let settled_at = |offset: i64| {
            let deliveries = deliveries.get(&(log, offset)).into_iter().flatten();
            let letter = journal.letter(log, offset).map(|it| it.at);
            let times = deliveries.filter_map(|(_, it)| it.acked).chain(letter);
            times.min().unwrap_or(Millis::MAX)
        };
        // For each offset, the last to be settled of the records up to it.
        let readable = records.iter().filter(|(_, it)| it.kind.stays_readable());
        let slowest = readable.scan((Millis::MIN, 0), |slowest, (&offset, _)| {
            *slowest = (*slowest).max((settled_at(offset), offset));
            Some((offset, *slowest))
        });
        let slowest = BTreeMap::from_iter(slowest);
        let commits = journal.stored.iter();
        for commit in
            commits.filter(|it| *it.topic_id == *log.topic_id && it.partition == log.partition)
        {
            if let Some((_, &(at, offset))) = slowest.range(..commit.offset).next_back()
                && at > commit.at
            {
                breaches.push(format!("{commit:?} passed {}", name(log, offset)));
            }
        }
    }
    breaches
}

pub fn losses(journal: &Journal) -> Vec<String> {
    let (deliveries, mut breaches) = (journal.deliveries(), Vec::new());
    for (log, offset, record) in journal.records() {
        let is_buried = record.kind == Kind::Oversize && journal.letter(log, offset).is_some();
        if record.kind.stays_readable() && !is_buried && !deliveries.contains_key(&(log, offset)) {
            breaches.push(format!("{} was lost", name(log, offset)));
        }
    }
    for spell in &journal.spells {
        for delivery in &spell.deliveries {
            let record = journal.record(&spell.log, delivery.offset);
            if record.is_none_or(|it| it.digest != delivery.digest || it.kind == Kind::Aborted) {
                let name = name(&spell.log, delivery.offset);
                breaches.push(format!("{name} is not what was written: {record:?}"));
            }
        }
    }
    // Nobody else makes up for what a listener misses.
    for spell in journal.spells.iter().filter(|it| it.role == Role::Listener) {
        let heard = BTreeSet::from_iter(spell.deliveries.iter().map(|it| it.offset));
        let span = spell.start..heard.last().map_or(spell.start, |&it| it.max(spell.start));
        let records = journal.written.get(&spell.log).into_iter();
        for (&offset, record) in records.flat_map(|it| it.range(span.clone())) {
            if record.kind.stays_readable() && !heard.contains(&offset) {
                breaches.push(format!("a listener missed {}", name(&spell.log, offset)));
            }
        }
    }
    breaches
}

fn needless_repeats(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for spell in &journal.spells {
        let (log, ending) = (&spell.log, ending(journal, spell));
        if spell.end.1 < journal.gentle_until && ending != Ending::Clean {
            breaches.push(format!(
                "with no fault, at {} of {log:?}, {ending}",
                spell.end.1
            ));
        }
        let ascends = (spell.deliveries).is_sorted_by(|one, next| one.offset < next.offset);
        if spell.role == Role::Listener && !ascends {
            breaches.push(format!("a listener went back in {log:?}"));
        }
    }
    for (log, offset, cause) in repeats(journal) {
        if cause == Cause::Unexplained {
            breaches.push(format!("{} came again", name(&log, offset)));
        }
    }
    breaches
}

fn false_commits(journal: &Journal) -> Vec<String> {
    let mut first_stored = BTreeMap::new();
    for it in &journal.stored {
        let at = first_stored.entry((&*it.topic_id, it.partition, it.offset));
        let at = at.or_insert(it.at);
        *at = it.at.min(*at);
    }
    let mut breaches = Vec::new();
    for spell in journal.group_spells() {
        for &(offset, heard) in &spell.committed {
            let stored = first_stored.get(&(&*spell.log.topic_id, spell.log.partition, offset));
            if stored.is_none_or(|&at| at > heard) {
                breaches.push(format!("{} was not stored", name(&spell.log, offset)));
            }
        }
    }
    breaches
}

fn silent_jumps(journal: &Journal) -> Vec<String> {
    let deliveries = journal.deliveries();
    let is_silent = |log: &Log, offset: i64, kind: Kind, written_at: Millis| {
        let mut notices =
            (journal.notices.iter()).filter(|it| *it.topic == *log.topic && it.at >= written_at);
        !notices.any(|it| {
            let is_here = it.partition == Some(log.partition);
            match (kind, &*it.reason) {
                (Kind::Expired, "RECORDS_EXPIRED") => is_here && it.offset > Some(offset),
                (Kind::Oversize, "RECORD_TOO_LARGE") => is_here && it.offset == Some(offset),
                (Kind::Deleted, "TOPIC_RECREATED") => true,
                _ => false,
            }
        })
    };
    (journal.records())
        .filter(|(_, _, it)| matches!(it.kind, Kind::Expired | Kind::Oversize | Kind::Deleted))
        .filter(|&(log, offset, _)| !deliveries.contains_key(&(log, offset)))
        .filter(|&(log, offset, it)| is_silent(log, offset, it.kind, it.at))
        .map(|(log, offset, it)| format!("{} was passed: {}", name(log, offset), it.kind))
        .collect()
}

fn broken_bounds(journal: &Journal) -> Vec<String> {
    let bounds = [
        ("records out", journal.most_out as u64, WINDOW.into()),
        ("MiB", journal.peak_mebibytes, MOST_MEBIBYTES),
        ("stalls of others", journal.stalls_of_others as u64, 0),
    ];
    (bounds.into_iter())
        .filter(|(_, seen, bound)| seen > bound)
        .map(|(what, seen, bound)| format!("{seen} {what}, where {bound} is the bound"))
        .collect()
}

fn wrong_watches(journal: &Journal) -> Vec<String> {
    let astray = journal.watches.values().filter(|&it| *it != journal.topics);
    let invented = (journal.reported_deleted.iter())
        .filter(|(id, heard)| journal.deleted.get(id).is_none_or(|at| at > heard));
    (astray.map(|it| format!("a watch has {it:?}, not {:?}", journal.topics)))
        .chain(invented.map(|(id, _)| format!("topic {id} was not deleted")))
        .collect()
}

fn wrong_letters(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for ((log, offset), letter) in &journal.letters {
        let record = journal.record(log, *offset);
        let is_bad = |kind| matches!(kind, Kind::Poison | Kind::Killer | Kind::Oversize);
        if record.is_none_or(|it| !is_bad(it.kind) || it.digest != letter.digest) {
            breaches.push(format!("the letter of {}: {record:?}", name(log, *offset)));
        }
    }
    breaches
}
