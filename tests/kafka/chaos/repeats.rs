//! Finds the records that were delivered again without a nack, and why.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    client::DRAIN_MS,
    journal::{Ending, Journal, Log, Role, Spell},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The exception in promise 3.
    AboveUnsettled,
    Unclean(Ending),
    Unexplained,
}

impl std::fmt::Display for Cause {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::AboveUnsettled => out.write_str("acked above a record that was nacked or held"),
            Self::Unclean(ending) => ending.fmt(out),
            Self::Unexplained => out.write_str("unexplained"),
        }
    }
}

pub fn repeats(journal: &Journal) -> Vec<(Log, i64, Cause)> {
    let (mut found, mut holders) = (Vec::new(), BTreeMap::new());
    for ((log, offset), deliveries) in journal.deliveries() {
        for pair in deliveries.windows(2).filter(|it| !it[0].1.is_nacked) {
            let (before, after) = (pair[0].0, pair[1].0);
            let holder = *(holders.entry(std::ptr::from_ref(before)))
                .or_insert_with(|| lowest_nacked_or_held(journal, before));
            let cause = match (ending(journal, before), ending(journal, after)) {
                _ if std::ptr::eq(before, after) => Cause::Unexplained,
                (Ending::Clean, _) if holder.is_some_and(|it| it < offset) => Cause::AboveUnsettled,
                // An owner that has yet to hear of its loss goes on beside its heir.
                (Ending::Clean, late) if late != Ending::Clean && after.began < before.end.1 => {
                    Cause::Unclean(late)
                }
                (Ending::Clean, _) => Cause::Unexplained,
                (unclean, _) => Cause::Unclean(unclean),
            };
            found.push((log.clone(), offset, cause));
        }
    }
    found
}

/// A client cannot see whether its acks arrived in time, so any fault that holds them up counts.
pub fn ending(journal: &Journal, spell: &Spell) -> Ending {
    let (ending, at) = spell.end;
    let mut faults = journal.fired.iter().filter(|it| it.fault.holds_up_acks());
    let was_held_up = faults.any(|it| it.from <= at && at - DRAIN_MS <= it.to);
    let is_unanswered = (spell.deliveries.iter()).any(|it| it.acked.is_none() && !it.is_nacked);
    match ending {
        Ending::Clean if was_held_up || is_unanswered => Ending::Late,
        other => other,
    }
}

/// Where a clean spell may leave its commit, if that is below something that it acked.
fn lowest_nacked_or_held(journal: &Journal, spell: &Spell) -> Option<i64> {
    let offsets = |acked: bool| {
        let deliveries = spell.deliveries.iter();
        BTreeSet::from_iter(
            deliveries.filter_map(|it| (it.acked.is_some() == acked).then_some(it.offset)),
        )
    };
    let (acked, nacked) = (offsets(true), offsets(false));
    let is_settled = |offset: i64| {
        let letter = journal.letter(&spell.log, offset);
        acked.contains(&offset)
            || letter.is_some_and(|it| (spell.began..=spell.end.1).contains(&it.at))
    };
    let records = journal.written.get(&spell.log)?.range(spell.start..);
    let mut unsettled = records.filter(|&(&at, it)| it.kind.stays_readable() && !is_settled(at));
    let (&lowest, _) = unsettled.next()?;
    (nacked.contains(&lowest) || spell.role == Role::KeyedWorker).then_some(lowest)
}
