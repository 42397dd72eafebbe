//! What is known of a group beside its offsets, when it is judged. No I/O.

use std::sync::Arc;

use super::{log_history::Blockage, policy::Rule, timestamps::FirstUnread, trend::STALL_SAMPLES};
use crate::groups::log::{CommitHistory, GroupLog};

pub struct SampleContext {
    /// On a monotonic clock. Wraps.
    pub at_ms: u32,
    pub wall_ms: i64,
    pub interval_ms: i64,
    pub is_broadcast: bool,
    /// The sweeper deletes the group once it is idle.
    pub is_swept: bool,
    pub rule: Arc<Rule>,
    /// Unset if the offsets log cannot be read, or not yet. Its commits are in the rows' evidence.
    pub log: Option<GroupLog>,
    /// The offsets log may soon tell more.
    pub is_log_loading: bool,
}

impl SampleContext {
    /// No commit is overdue sooner.
    pub fn stall_ms(&self) -> i64 {
        i64::from(STALL_SAMPLES - 1) * self.interval_ms
    }
}

/// Of one partition.
#[derive(Clone, Default)]
pub struct Evidence {
    pub first_unread: Option<FirstUnread>,
    /// From the offsets log.
    pub commits: Option<CommitHistory>,
    /// Its commits are far apart only because its records are.
    pub follows_records: bool,
    /// The least and the most time for which its first unread record has been in the log.
    pub age_ms: (i64, Option<i64>),
    pub blockage: Option<Blockage>,
}

/// The records whose times show why commits are far apart: their offsets, and when they were
/// committed. There are none if the commits are too close to matter.
pub fn telling_records(
    commits: &CommitHistory,
    stall_ms: i64,
) -> impl Iterator<Item = (i64, i64)> + use<> {
    let matters = commits
        .interval_ms()
        .is_some_and(|interval| 2 * interval > stall_ms);
    commits.last_moves().filter(move |_| matters)
}

/// Whether each of those was committed soon after it was written.
pub fn follows_records(
    commits: &CommitHistory,
    stall_ms: i64,
    written_ms: impl Fn(i64) -> Option<i64>,
) -> bool {
    let was_prompt = |(offset, committed_ms): (i64, i64)| {
        written_ms(offset)
            .is_some_and(|written| committed_ms.abs_diff(written) <= stall_ms as u64 / 2)
    };
    telling_records(commits, stall_ms)
        .map(was_prompt)
        .reduce(|a, b| a && b)
        .unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hourly_records_are_no_hourly_commits_unless_the_client_repeats_its_offsets() {
        const HOUR: i64 = 3_600_000;
        let mut commits = CommitHistory::new(0, 1);
        (1..4).for_each(|hour| commits.add(hour * HOUR, hour + 1, None));
        let written_before = |commits: &_, wait| {
            follows_records(commits, 100_000, |offset| Some(offset * HOUR - wait))
        };
        assert!(written_before(&commits, 5000) && !written_before(&commits, HOUR / 2));
        assert!(!follows_records(&commits, 100_000, |_| None));
        commits.add(4 * HOUR, 4, None);
        assert!(!written_before(&commits, 5000));
    }
}
