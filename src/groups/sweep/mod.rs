//! Deletes groups that were left behind.
//!
//! Invariant: time in which a group could not be observed never counts as idle.

mod rule;

use std::{collections::HashMap, time::Duration};

use futures_util::{StreamExt, stream};
pub use rule::{Rule, SweepConfig};
use tokio::time::{Instant, sleep};

use super::{
    ADMIN_TIMEOUT, CommitMetadata, Groups, broadcast,
    deletion::{Candidate, DeletionMode, IdleCheck, fingerprint},
    retry::MAX_CONCURRENT_GROUPS,
};
use crate::{
    model::{AclFilter, GroupState, Protocol, Reason, StoredOffsets},
    telemetry,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(3);
/// Two liveness commits of a broadcast. It is checked only this often, so a dead one goes within
/// twice that.
const BROADCAST_IDLE_TIME: Duration = Duration::from_secs(20);
/// After an outage, consumers that could not commit get this long to show that they are alive.
const MAX_GRACE_PERIOD: Duration = Duration::from_secs(60);
const SWEEP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Sweeper {
    groups: Groups,
    /// The groups that we might sweep, and that the last listing showed without members.
    empty_groups: HashMap<String, EmptyGroup>,
    /// The last listing failed, or missed a broker.
    listing_was_incomplete: bool,
    /// The offsets log cannot be read, and that has been logged.
    log_is_unreadable: bool,
}

#[derive(Default)]
struct EmptyGroup {
    /// When an outage stopped hiding it.
    reappeared: Option<Instant>,
    /// The fingerprint of its offsets, and when they were first seen so.
    unchanged_since: Option<(u64, Instant)>,
    /// A dry run or a failure has been logged for it.
    reported: bool,
}

impl EmptyGroup {
    /// The proof, once its offsets have not changed for `least`.
    fn idle_check_after(&self, least: Duration) -> Option<IdleCheck> {
        let (hash, since) = self.unchanged_since?;
        (since.elapsed() >= least).then_some(IdleCheck::Unchanged(hash))
    }
}

impl Sweeper {
    pub fn new(groups: Groups) -> Self {
        Self {
            groups,
            empty_groups: HashMap::new(),
            listing_was_incomplete: false,
            log_is_unreadable: false,
        }
    }

    /// Runs until it is dropped.
    pub async fn run(mut self) {
        loop {
            self.find_empty_groups().await;
            if !self.groups.sweep_config.read_only {
                self.sweep_broadcasts().await;
            }
            self.apply_rules().await;
            sleep(SWEEP_INTERVAL).await;
        }
    }

    async fn find_empty_groups(&mut self) {
        let listing = self.groups.list(Instant::now() + ADMIN_TIMEOUT).await;
        let is_incomplete = !listing
            .as_ref()
            .is_ok_and(|listing| listing.problems.is_empty());
        let reappeared =
            std::mem::replace(&mut self.listing_was_incomplete, is_incomplete).then(Instant::now);
        let mut before = std::mem::take(&mut self.empty_groups);
        for group in listing.into_iter().flat_map(|listing| listing.groups) {
            let is_ours = broadcast::is_generated(&group.id)
                || self.groups.sweep_config.rule_for(&group.id).is_some();
            if is_ours && group.state == GroupState::Empty && group.protocol != Protocol::Share {
                let new = EmptyGroup {
                    reappeared,
                    ..EmptyGroup::default()
                };
                let empty_group = before.remove(&group.id).unwrap_or(new);
                self.empty_groups.insert(group.id, empty_group);
            }
        }
    }

    /// Fetches these groups' offsets. Any change, or a failed fetch, restarts the idle time.
    async fn observe(&mut self, ids: Vec<String>, counts: impl Fn(&StoredOffsets) -> bool) {
        let deadline = Instant::now() + ADMIN_TIMEOUT;
        let admin = &self.groups.admin;
        let look = |id: String| async move { (admin.committed(&id, None, deadline).await, id) };
        let mut looks = stream::iter(ids)
            .map(look)
            .buffer_unordered(MAX_CONCURRENT_GROUPS);
        while let Some((offsets, id)) = looks.next().await {
            let hash = offsets
                .ok()
                .filter(&counts)
                .map(|offsets| fingerprint(&offsets));
            if let Some(empty_group) = self.empty_groups.get_mut(&id)
                && empty_group.unchanged_since.map(|(before, _)| before) != hash
            {
                empty_group.unchanged_since = hash.map(|hash| (hash, Instant::now()));
            }
        }
    }

    async fn sweep_broadcasts(&mut self) {
        let is_due = |group: &EmptyGroup| {
            group.unchanged_since.is_none() || group.idle_check_after(BROADCAST_IDLE_TIME).is_some()
        };
        let due = (self.empty_groups.iter())
            .filter(|(id, group)| broadcast::is_generated(id) && is_due(group));
        let due: Vec<_> = due.map(|(id, _)| id.clone()).collect();
        let all_are_ours = |offsets: &StoredOffsets| {
            (offsets.values()).all(|offset| CommitMetadata::read(&offset.metadata).broadcast)
        };
        self.observe(due.clone(), all_are_ours).await;
        let dead = due.into_iter().filter_map(|id| {
            let idle_check = self
                .empty_groups
                .get(&id)?
                .idle_check_after(BROADCAST_IDLE_TIME)?;
            Some((id, idle_check))
        });
        self.delete(dead.collect(), DeletionMode::Quiet, "a dead broadcast")
            .await;
    }

    async fn apply_rules(&mut self) {
        let sweep_config = self.groups.sweep_config.clone();
        if sweep_config.rules.is_empty() {
            return;
        }
        self.check_log().await;
        let watches_offsets = self.log_is_unreadable && sweep_config.unverified;
        let ruled = |id: &&String| sweep_config.rule_for(id).is_some();
        let watched = self
            .empty_groups
            .keys()
            .filter(ruled)
            .filter(|_| watches_offsets);
        self.observe(watched.cloned().collect(), |_| true).await;

        let mut due = HashMap::<_, Vec<_>>::new();
        for (id, empty_group) in &self.empty_groups {
            let Some(rule) = sweep_config.rule_for(id) else {
                continue;
            };
            let idle_check = if watches_offsets {
                empty_group.idle_check_after(rule.idle)
            } else {
                let last = self.groups.activity.last_known(id).ok().flatten();
                last.filter(|last| last.idle >= rule.idle)
                    .map(|_| IdleCheck::Idle(rule.idle))
            };
            let grace_period = rule.idle.min(MAX_GRACE_PERIOD);
            let is_exempt = empty_group
                .reappeared
                .is_some_and(|at| at.elapsed() < grace_period)
                || sweep_config.dry_run && empty_group.reported;
            if let Some(idle_check) = idle_check.filter(|_| !is_exempt) {
                let cause = format!("the rule {rule}");
                due.entry(cause).or_default().push((id.clone(), idle_check));
            }
        }
        for (cause, groups) in due {
            let mode = if sweep_config.dry_run {
                DeletionMode::DryRun
            } else {
                DeletionMode::Logged(&cause)
            };
            self.delete(groups, mode, &cause).await;
        }
    }

    async fn check_log(&mut self) {
        match self
            .groups
            .activity
            .catch_up(None, Instant::now() + SWEEP_INTERVAL)
            .await
        {
            Ok(()) => self.log_is_unreadable = false,
            Err(problem)
                if problem.reason == Reason::KafkaUnavailable || self.log_is_unreadable => {}
            Err(problem) => {
                self.log_is_unreadable = true;
                let cause = problem.message;
                if self.groups.sweep_config.unverified {
                    tracing::warn!(cause, "the sweep rules go by offsets that do not change");
                } else {
                    tracing::warn!(cause, "the sweep rules do nothing; see --sweep-unverified");
                }
            }
        }
    }

    async fn delete(&mut self, due: Vec<(String, IdleCheck)>, mode: DeletionMode<'_>, cause: &str) {
        let state = Some(GroupState::Empty);
        let candidates = due.into_iter().map(|(id, idle_check)| Candidate {
            id,
            state,
            idle_check,
        });
        let deadline = Instant::now() + SWEEP_TIMEOUT;
        for (group, result) in self
            .groups
            .delete_all(candidates.collect(), mode, &AclFilter::default(), deadline)
            .await
        {
            let mut is_new = || {
                let empty_group = self.empty_groups.get_mut(&group);
                empty_group.is_some_and(|group| !std::mem::replace(&mut group.reported, true))
            };
            match (result, mode) {
                (Ok(()), DeletionMode::DryRun) => {
                    is_new();
                    tracing::info!(group, cause, "would sweep a group");
                }
                (Ok(()), _) => {
                    let kind = if broadcast::is_generated(&group) {
                        "broadcast"
                    } else {
                        "rule"
                    };
                    telemetry::SWEPT.add_to(kind, 1);
                    tracing::info!(group, cause, "swept a group");
                }
                (Err(problem), DeletionMode::Logged(_) | DeletionMode::Quiet)
                    if matches!(problem.reason, Reason::KafkaDenied | Reason::KafkaRefused)
                        && is_new() =>
                {
                    tracing::warn!(group, cause = problem.message, "cannot sweep a group");
                }
                // It is in use again, another instance was first, or the next round tries again.
                (Err(problem), _) => {
                    tracing::debug!(group, cause = problem.message, "skipped a group")
                }
            }
        }
    }
}
