//! How many records a group could read with more members. No I/O.

use std::collections::BTreeSet;

use super::{Row, Status, Totals, policy::Rule};
use crate::model::{Problem, Reason};

pub struct Scaling {
    pub records_per_member: i64,
    /// Where a member begins in a partition that has no commit.
    pub starts_at_latest: bool,
}

/// Fails rather than say zero for a group that may have records to read.
pub fn demand(totals: &Totals, rule: &Rule, scaling: &Scaling) -> Result<i64, Problem> {
    let has_commits = totals
        .rows
        .iter()
        .any(|row| row.reading.committed.is_some());
    let left = (totals.rows.iter()).filter(|row| row.is_ignored && row.reading.committed.is_some());
    let left = BTreeSet::from_iter(left.map(|row| &row.reading.partition.topic));
    let is_excluded = |row: &Row| {
        let topic = &row.reading.partition.topic;
        left.contains(topic) || rule.ignored_topics.has(topic, true)
    };
    // A partition that nothing shows the group to read counts too: it may have no members yet.
    let is_wanted =
        |row: &&Row| !row.is_ignored || row.reading.committed.is_none() && !is_excluded(row);
    let rows = Vec::from_iter(totals.rows.iter().copied().filter(is_wanted));
    let readable = |row: &&Row| match readable(row) {
        _ if row.reading.pause.is_some() => 0,
        // One member must go on trying, and more would not help.
        count if row.status == Status::Stalled => count.min(1),
        _ if row.reading.committed.is_none() && scaling.starts_at_latest => 0,
        count => count,
    };
    let count = rows.iter().map(readable).fold(0, i64::saturating_add);
    if let Some(problem) = rows
        .iter()
        .find_map(|row| row.reading.log.as_ref().err())
        .filter(|_| count == 0)
    {
        return Err(Problem::clone(problem));
    } else if totals.rows.is_empty() {
        return Err(Reason::NoCommittedOffset
            .because("the group has no offsets for these topics; name them in `topics`"));
    }
    // One member must run before the group has any offset.
    let count = count.max((!has_commits && scaling.starts_at_latest).into());
    let shares_partitions = rows.iter().any(|row| row.reading.share_lag.is_some());
    Ok(match shares_partitions {
        true => count,
        false => count.min(scaling.records_per_member.saturating_mul(rows.len() as i64)),
    })
}

/// Leaves out markers at the end, open transactions, and retries that are not due.
fn readable(row: &Row) -> i64 {
    let (Ok(log), Some(unread)) = (&row.reading.log, row.unread()) else {
        return 0;
    };
    let progress = row.reading.progress();
    let unstable = log.high_watermark - log.last_stable_offset;
    match row.has_nothing_to_read {
        true => 0,
        false => (unread - unstable - (progress.waiting - progress.not_due())).max(0),
    }
}
