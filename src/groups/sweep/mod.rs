//! Deletes groups that were left behind. Whatever was not observed is not idle.

mod rule;

use std::{collections::HashMap, time::Duration};

use futures_util::{StreamExt, stream};
pub use rule::{Rule, Sweeping};
use tokio::time::{Instant, sleep};

use super::{
    CommitMetadata, Groups, PATIENCE, broadcast,
    deletion::{Candidate, Manner, Proof, fingerprint},
    patience::AT_ONCE,
};
use crate::{
    model::{Fence, GroupState, Reason, StoredOffsets},
    telemetry,
};

const PAUSE: Duration = Duration::from_secs(3);
/// Two beats of a broadcast. It is looked at only this often, so a dead one goes within twice that.
const BROADCAST_STILLNESS: Duration = Duration::from_secs(20);
/// After an outage, consumers that could not commit get this long to show that they are alive.
const LONGEST_RESPITE: Duration = Duration::from_secs(60);
const ROUND_PATIENCE: Duration = Duration::from_secs(60);

pub struct Sweeper {
    groups: Groups,
    /// The groups that we might sweep, and that the last listing showed without members.
    suspects: HashMap<String, Suspect>,
    /// The last listing failed, or missed a broker.
    was_blind: bool,
    /// The offsets log cannot be read, and that has been logged.
    log_is_closed: bool,
}

#[derive(Default)]
struct Suspect {
    /// When an outage stopped hiding it.
    reappeared: Option<Instant>,
    /// The fingerprint of its offsets, and when they were first seen so.
    still: Option<(u64, Instant)>,
    /// A dry run or a failure has been logged for it.
    reported: bool,
}

impl Suspect {
    /// The proof, once its offsets have stood still for `least`.
    fn stillness(&self, least: Duration) -> Option<Proof> {
        let (print, since) = self.still?;
        (since.elapsed() >= least).then_some(Proof::Unchanged(print))
    }
}

impl Sweeper {
    pub fn new(groups: Groups) -> Self {
        Self {
            groups,
            suspects: HashMap::new(),
            was_blind: false,
            log_is_closed: false,
        }
    }

    /// Runs until it is dropped.
    pub async fn run(mut self) {
        loop {
            self.find_suspects().await;
            if !self.groups.sweeping.read_only {
                self.sweep_broadcasts().await;
            }
            self.apply_rules().await;
            sleep(PAUSE).await;
        }
    }

    async fn find_suspects(&mut self) {
        let listing = self.groups.list(Instant::now() + PATIENCE).await;
        let is_blind = !listing.as_ref().is_ok_and(|it| it.problems.is_empty());
        let reappeared = std::mem::replace(&mut self.was_blind, is_blind).then(Instant::now);
        let mut before = std::mem::take(&mut self.suspects);
        for group in listing.into_iter().flat_map(|it| it.groups) {
            let is_ours = broadcast::is_generated(&group.id)
                || self.groups.sweeping.rule_for(&group.id).is_some();
            if is_ours && group.state == GroupState::Empty {
                let new = Suspect {
                    reappeared,
                    ..Suspect::default()
                };
                let suspect = before.remove(&group.id).unwrap_or(new);
                self.suspects.insert(group.id, suspect);
            }
        }
    }

    /// Looks at these suspects' offsets. Any change, or a look that fails, starts the count anew.
    async fn observe(&mut self, ids: Vec<String>, counts: impl Fn(&StoredOffsets) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        let admin = &self.groups.admin.routed(ids.len(), deadline).await;
        let look = |id: String| async move { (admin.committed(&id, None, deadline).await, id) };
        let mut looks = stream::iter(ids).map(look).buffer_unordered(AT_ONCE);
        while let Some((offsets, id)) = looks.next().await {
            let print = offsets.ok().filter(&counts).map(|it| fingerprint(&it));
            if let Some(suspect) = self.suspects.get_mut(&id)
                && suspect.still.map(|(before, _)| before) != print
            {
                suspect.still = print.map(|print| (print, Instant::now()));
            }
        }
    }

    async fn sweep_broadcasts(&mut self) {
        let is_due =
            |it: &Suspect| it.still.is_none() || it.stillness(BROADCAST_STILLNESS).is_some();
        let due =
            (self.suspects.iter()).filter(|(id, it)| broadcast::is_generated(id) && is_due(it));
        let due: Vec<_> = due.map(|(id, _)| id.clone()).collect();
        let all_are_ours = |offsets: &StoredOffsets| {
            (offsets.values()).all(|it| CommitMetadata::read(&it.metadata).broadcast)
        };
        self.observe(due.clone(), all_are_ours).await;
        let dead = due.into_iter().filter_map(|id| {
            let proof = self.suspects.get(&id)?.stillness(BROADCAST_STILLNESS)?;
            Some((id, proof))
        });
        self.delete(dead.collect(), Manner::Quiet, "a dead broadcast")
            .await;
    }

    async fn apply_rules(&mut self) {
        let sweeping = self.groups.sweeping.clone();
        if sweeping.rules.is_empty() {
            return;
        }
        self.check_log().await;
        let watches_offsets = self.log_is_closed && sweeping.unverified;
        let ruled = |id: &&String| sweeping.rule_for(id).is_some();
        let watched = self
            .suspects
            .keys()
            .filter(ruled)
            .filter(|_| watches_offsets);
        self.observe(watched.cloned().collect(), |_| true).await;

        let mut due = HashMap::<_, Vec<_>>::new();
        for (id, suspect) in &self.suspects {
            let Some(rule) = sweeping.rule_for(id) else {
                continue;
            };
            let proof = if watches_offsets {
                suspect.stillness(rule.idle)
            } else {
                let last = self.groups.activity.last_known(id).ok().flatten();
                last.filter(|it| it.idle >= rule.idle)
                    .map(|_| Proof::Idle(rule.idle))
            };
            let respite = rule.idle.min(LONGEST_RESPITE);
            let is_spared = suspect.reappeared.is_some_and(|at| at.elapsed() < respite)
                || sweeping.dry_run && suspect.reported;
            if let Some(proof) = proof.filter(|_| !is_spared) {
                let cause = format!("the rule {rule}");
                due.entry(cause).or_default().push((id.clone(), proof));
            }
        }
        for (cause, groups) in due {
            let manner = if sweeping.dry_run {
                Manner::DryRun
            } else {
                Manner::Logged(&cause)
            };
            self.delete(groups, manner, &cause).await;
        }
    }

    async fn check_log(&mut self) {
        match self
            .groups
            .activity
            .catch_up(None, Instant::now() + PAUSE)
            .await
        {
            Ok(()) => self.log_is_closed = false,
            Err(problem) if problem.reason == Reason::KafkaUnavailable || self.log_is_closed => {}
            Err(problem) => {
                self.log_is_closed = true;
                let cause = problem.message;
                if self.groups.sweeping.unverified {
                    tracing::warn!(cause, "the sweep rules go by offsets that stand still");
                } else {
                    tracing::warn!(cause, "the sweep rules do nothing; see --sweep-unverified");
                }
            }
        }
    }

    async fn delete(&mut self, due: Vec<(String, Proof)>, manner: Manner<'_>, cause: &str) {
        let state = Some(GroupState::Empty);
        let candidates = due
            .into_iter()
            .map(|(id, proof)| Candidate { id, state, proof });
        let deadline = Instant::now() + ROUND_PATIENCE;
        for (group, verdict) in self
            .groups
            .delete_all(candidates.collect(), manner, &Fence::default(), deadline)
            .await
        {
            let mut is_news = || {
                let suspect = self.suspects.get_mut(&group);
                suspect.is_some_and(|it| !std::mem::replace(&mut it.reported, true))
            };
            match (verdict, manner) {
                (Ok(()), Manner::DryRun) => {
                    is_news();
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
                (Err(it), Manner::Logged(_) | Manner::Quiet)
                    if matches!(it.reason, Reason::KafkaDenied | Reason::KafkaRefused)
                        && is_news() =>
                {
                    tracing::warn!(group, cause = it.message, "cannot sweep a group");
                }
                // It came back to life, another replica was first, or the next round tries again.
                (Err(it), _) => tracing::debug!(group, cause = it.message, "spared a group"),
            }
        }
    }
}
