//! The figures of one run, or of several.

use std::{collections::BTreeMap, fmt};

use super::{
    breaker::outage_losses,
    checks::losses,
    commits::early_commits,
    faults::Fault,
    journal::{Assignment, Journal, Kind, Millis},
    repeats::{Cause, repeats},
};

#[derive(Default)]
pub struct Report {
    pub records: usize,
    pub faults: BTreeMap<Fault, usize>,
    /// Deliveries that a client dropped for their round.
    pub taken_back: usize,
    pub excused_failures: usize,
    takeovers: usize,
    repeats_of_movers: usize,
    openings: usize,
    probes: usize,
    outage_losses: usize,
    commits: usize,
    early_commits: usize,
    losses: usize,
    dead_letters: usize,
    retries: usize,
    crashes: usize,
    duplicates: BTreeMap<Cause, usize>,
    /// The longest that a record waited for its first delivery.
    longest_stall: Millis,
    peak_mebibytes: u64,
}

impl Report {
    pub fn add(&mut self, journal: &Journal) {
        let deliveries = journal.deliveries();
        for (log, offset, record) in journal
            .records()
            .filter(|record| record.2.kind != Kind::Aborted && !journal.is_retry_topic(record.0))
        {
            self.records += 1;
            if let Some(all) = deliveries.get(&(log, offset)) {
                self.longest_stall = self.longest_stall.max(all[0].1.at - record.at);
            }
        }
        for fired in journal.fired.iter().filter(|fired| fired.took_effect) {
            *self.faults.entry(fired.fault).or_default() += 1;
        }
        for (.., cause) in repeats(journal) {
            *self.duplicates.entry(cause).or_default() += 1;
        }
        for (_, delivery) in deliveries.values().flatten() {
            self.taken_back += usize::from(delivery.is_dropped);
            self.probes += usize::from(delivery.attempt.probe_of.is_some());
            self.excused_failures += usize::from(delivery.attempt.excused_in.is_some());
        }
        self.takeovers += journal.moves.takeovers;
        self.repeats_of_movers += journal.moves.repeats().count();
        self.openings += journal.openings.len();
        self.outage_losses += outage_losses(journal, &deliveries).len();
        self.commits += journal.stored.len();
        self.early_commits += early_commits(journal).len();
        self.losses += losses(journal).len();
        self.dead_letters += journal.dead_letters.len();
        self.retries += journal.retries.values().flatten().count();
        self.crashes += journal.crashes.len();
        self.peak_mebibytes = self.peak_mebibytes.max(journal.peak_mebibytes);
    }
}

/// The journal without its records, one event on each line and in the order of time.
pub fn outline(journal: &Journal) -> String {
    let mut lines = Vec::new();
    lines.extend(
        journal
            .fired
            .iter()
            .map(|fired| format!("{} {fired:?}\n", fired.from)),
    );
    lines.extend(
        journal
            .seeks
            .iter()
            .map(|seek| format!("{} {seek:?}\n", seek.sent)),
    );
    lines.extend(
        journal
            .stored
            .iter()
            .map(|commit| format!("{} {commit:?}\n", commit.at)),
    );
    lines.extend(
        journal
            .notices
            .iter()
            .map(|notice| format!("{} {notice:?}\n", notice.at)),
    );
    for assignment in &journal.assignments {
        let last = assignment
            .deliveries
            .iter()
            .map(|delivery| delivery.offset)
            .max();
        let brief = Assignment {
            deliveries: Vec::new(),
            ..assignment.clone()
        };
        lines.push(format!(
            "{} {brief:?}, delivered up to {last:?}\n",
            assignment.began
        ));
    }
    lines.sort();
    lines.concat()
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            out,
            "{:>9} records, {} of them dead letters; {} writes to a retry topic",
            self.records, self.dead_letters, self.retries
        )?;
        writeln!(
            out,
            "{:>9} faults fired",
            self.faults.values().sum::<usize>()
        )?;
        for (fault, count) in &self.faults {
            writeln!(out, "{count:>14} {fault:?}")?;
        }
        writeln!(out, "{:>9} deliveries taken back", self.taken_back)?;
        writeln!(
            out,
            "{:>9} circuits opened, with {} probes and {} failures that did not count",
            self.openings, self.probes, self.excused_failures
        )?;
        writeln!(out, "{:>9} dead letters for an outage", self.outage_losses)?;
        writeln!(
            out,
            "{:>9} takeovers, in a group that had {} duplicates",
            self.takeovers, self.repeats_of_movers
        )?;
        writeln!(out, "{:>9} losses", self.losses)?;
        writeln!(
            out,
            "{:>9} early commits, of {}",
            self.early_commits, self.commits
        )?;
        writeln!(out, "{:>9} crashes", self.crashes)?;
        writeln!(
            out,
            "{:>9} duplicates",
            self.duplicates.values().sum::<usize>()
        )?;
        for (cause, count) in &self.duplicates {
            writeln!(out, "{count:>14} {cause}")?;
        }
        writeln!(out, "{:>9} ms, the longest stall", self.longest_stall)?;
        write!(
            out,
            "{:>9} MiB, an instance's peak memory",
            self.peak_mebibytes
        )
    }
}
