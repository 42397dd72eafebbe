//! Deletes groups.
//!
//! Invariant: just before its DeleteGroups, each group is checked again and found unused.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    ADMIN_TIMEOUT, Groups,
    description::{not_found, require_consumers},
    offset_backup,
    retry::{for_many, retry_until},
    usage::{TransactionCheck, refuse_live_session},
};
use crate::{
    kafka::Fault,
    model::{
        AclFilter, Filter, GroupState, ListedGroup, Problem, Protocol, Reason, StoredOffsets,
        format_duration,
    },
};

const PATTERN_MIN_IDLE: Duration = Duration::from_secs(600);
const WAIT_PAUSE: Duration = Duration::from_millis(500);

pub struct Deletion {
    pub groups: Filter,
    /// The groups that the caller may delete, which can change during the call.
    pub allowed: AclFilter,
    pub dry_run: bool,
    pub wait: Duration,
    pub min_idle: Option<Duration>,
    pub max_groups: Option<usize>,
    /// For the log.
    pub cause: String,
}

/// `Ok` for a group that was deleted, or in a dry run would be.
pub type DeletionResult = Result<(), Problem>;

/// What must hold at the last check, apart from having no members.
#[derive(Clone, Copy)]
pub(super) enum IdleCheck {
    /// The offsets log shows no activity for this long.
    Idle(Duration),
    /// Its offsets still have this [`fingerprint`].
    Unchanged(u64),
}

pub(super) struct Candidate {
    pub id: String,
    /// Set if a listing showed it as a group that commits.
    pub state: Option<GroupState>,
    pub idle_check: IdleCheck,
}

#[derive(Clone, Copy)]
pub(super) enum DeletionMode<'a> {
    DryRun,
    /// First log its offsets, with this cause.
    Logged(&'a str),
    /// For our own broadcasts, whose offsets nobody resumes from.
    Quiet,
}

/// What the deletions of one call have in common.
struct DeletionContext<'a> {
    mode: DeletionMode<'a>,
    allowed: &'a AclFilter,
    transactions: TransactionCheck<'a>,
}

pub(super) fn fingerprint(offsets: &StoredOffsets) -> u64 {
    let mut hasher = DefaultHasher::new();
    offsets.hash(&mut hasher);
    hasher.finish()
}

impl Groups {
    /// A verdict for each group, and the problems of a listing that may have missed some.
    pub async fn delete(
        &self,
        deletion: &Deletion,
        deadline: Instant,
    ) -> Result<(BTreeMap<String, DeletionResult>, Vec<Problem>), Problem> {
        let wait_until = deadline.min(Instant::now() + deletion.wait);
        let list = || self.list(deadline.min(Instant::now() + ADMIN_TIMEOUT));
        let mut listing = list().await?;
        let mut ids: Vec<_> = deletion
            .groups
            .names()
            .iter()
            .map(ToString::to_string)
            .collect();
        // Nothing shows whether a queue is idle, and no backup restores it, so no pattern takes one.
        let commits = |group: &&ListedGroup| group.protocol != Protocol::Share;
        let listed = listing
            .groups
            .iter()
            .filter(commits)
            .map(|group| group.id.as_str());
        ids.extend(
            listed
                .filter(|id| deletion.takes_by_pattern(id))
                .map(str::to_owned),
        );
        if let Some(most) = deletion.max_groups.filter(|&most| ids.len() > most) {
            let message = format!(
                "{} groups match, above the limit of {most}; none was deleted",
                ids.len()
            );
            return Err(Reason::TooManyGroups.because(message));
        }
        let mut problems = std::mem::take(&mut listing.problems);
        problems.retain(|_| deletion.groups.has_pattern());
        let mode = if deletion.dry_run {
            DeletionMode::DryRun
        } else {
            DeletionMode::Logged(&deletion.cause)
        };
        let mut results = BTreeMap::new();
        loop {
            let candidate = |id: String| {
                let state = listing.find(&id).filter(commits).map(|listed| listed.state);
                let idle_check = IdleCheck::Idle(deletion.min_idle_for(&id));
                Candidate {
                    id,
                    state,
                    idle_check,
                }
            };
            let candidates = ids.into_iter().map(candidate).collect();
            results.extend(
                self.delete_all(candidates, mode, &deletion.allowed, deadline)
                    .await,
            );
            let occupied = results
                .iter()
                .filter(|(_, result)| fails_as(result, Reason::GroupHasMembers));
            ids = occupied.map(|(id, _)| id.clone()).collect();
            if ids.is_empty() || deletion.dry_run || Instant::now() + WAIT_PAUSE >= wait_until {
                break;
            }
            sleep(WAIT_PAUSE).await;
            listing = list().await.unwrap_or(listing);
        }
        match results.values().next() {
            Some(Err(problem))
                if results
                    .values()
                    .all(|result| fails_as(result, Reason::KafkaUnavailable)) =>
            {
                Err(problem.clone())
            }
            _ => Ok((results, problems)),
        }
    }

    /// Gives up once Kafka has answered for none of them in [`ADMIN_TIMEOUT`].
    pub(super) async fn delete_all(
        &self,
        candidates: Vec<Candidate>,
        mode: DeletionMode<'_>,
        allowed: &AclFilter,
        deadline: Instant,
    ) -> Vec<(String, DeletionResult)> {
        let context = &DeletionContext {
            mode,
            allowed,
            transactions: TransactionCheck::new(self),
        };
        let ids = Vec::from_iter(candidates.iter().map(|candidate| candidate.id.clone()));
        let delete_one = |candidate: Candidate, deadline| async move {
            let was_sent = AtomicBool::new(false);
            let attempt = |deadline| self.attempt(context, &candidate, &was_sent, deadline);
            retry_until(deadline, attempt).await
        };
        let results = for_many(candidates, (ADMIN_TIMEOUT, deadline), delete_one).await;
        ids.into_iter().zip(results).collect()
    }

    async fn attempt(
        &self,
        context: &DeletionContext<'_>,
        candidate: &Candidate,
        was_sent: &AtomicBool,
        deadline: Instant,
    ) -> DeletionResult {
        let id = candidate.id.as_str();
        let admin = &self.admin;
        let mode = context.mode;
        let check_rights = || match context.allowed.admits(id) {
            true => Ok(()),
            false => Err(Reason::AccessDenied.because(format!(
                "the caller's credentials or rights no longer cover group {id:?}"
            ))),
        };
        check_rights()?;
        let in_transaction = || not_idle(id, "has a commit in an open transaction");
        let occupied = || Reason::GroupHasMembers.because(format!("group {id:?} has members"));
        // After a request whose answer was lost, the group may be gone by our own doing.
        let is_repeat = was_sent.load(Relaxed);
        let mut is_queue = false;
        let state = match candidate.state {
            Some(state) if state != GroupState::Unknown && !is_repeat => state,
            _ => {
                let description = admin.describe_group(id, deadline).await?;
                // GROUP_NOT_FOUND would tell the caller that it is gone.
                require_consumers(id, &description)
                    .map_err(|problem| Reason::WrongGroupType.because(problem.message))?;
                is_queue = description.protocol == Protocol::Share;
                match description.state {
                    GroupState::Dead if is_repeat => return Ok(()),
                    GroupState::Dead => return Err(not_found(id)),
                    state => state,
                }
            }
        };
        if !state.has_no_members() {
            return Err(occupied());
        }
        let offsets = match is_queue {
            true => self.offsets_of(id, Protocol::Share, deadline).await?,
            false => match admin.committed(id, None, deadline).await {
                Err(error) if error.fault == Fault::OpenTransaction => return Err(in_transaction()),
                offsets => offsets?,
            },
        };
        self.check(id, candidate.idle_check, &offsets, deadline)
            .await?;
        refuse_live_session(id, &offsets)?;
        let is_broadcast = matches!(mode, DeletionMode::Quiet);
        if !is_broadcast && context.transactions.has_open_commit(id, deadline).await? {
            return Err(in_transaction());
        }
        check_rights()?;
        match mode {
            DeletionMode::DryRun => return Ok(()),
            DeletionMode::Logged(cause) => {
                offset_backup::log("deleting a group", id, &offsets, cause)
            }
            DeletionMode::Quiet => {}
        }
        was_sent.store(true, Relaxed);
        admin
            .delete_group(id, deadline)
            .await
            .map_err(|error| match error.fault {
                Fault::HasMembers => occupied(),
                Fault::UnknownGroup => not_found(id),
                _ => error.into(),
            })
    }

    async fn check(
        &self,
        id: &str,
        idle_check: IdleCheck,
        offsets: &StoredOffsets,
        deadline: Instant,
    ) -> DeletionResult {
        let unknown = |cause: &str| {
            Reason::IdlenessUnknown
                .because(format!("cannot tell whether group {id:?} is idle: {cause}"))
        };
        let least = match idle_check {
            IdleCheck::Idle(Duration::ZERO) => return Ok(()),
            IdleCheck::Idle(least) => least,
            IdleCheck::Unchanged(hash) if hash == fingerprint(offsets) => return Ok(()),
            IdleCheck::Unchanged(_) => return Err(not_idle(id, "has committed")),
        };
        match self.activity.catch_up(Some(id), deadline).await {
            Err(problem) if problem.reason == Reason::KafkaUnavailable => return Err(problem),
            caught_up => caught_up.map_err(|problem| unknown(&problem.message))?,
        }
        match self
            .activity
            .last_known(id)
            .map_err(|problem| unknown(&problem.message))?
        {
            Some(last) if last.idle >= least => Ok(()),
            Some(last) => {
                let idle = format_duration(last.idle);
                let least = format_duration(least);
                Err(not_idle(
                    id,
                    &format!("was active {idle} ago, which is less than {least}"),
                ))
            }
            None => Err(unknown("the offsets log has no record of it")),
        }
    }
}

impl Deletion {
    fn takes_by_pattern(&self, id: &str) -> bool {
        !self.groups.names().contains(id) && self.groups.matches(id)
    }

    fn min_idle_for(&self, id: &str) -> Duration {
        let by_default = self.takes_by_pattern(id).then_some(PATTERN_MIN_IDLE);
        self.min_idle.or(by_default).unwrap_or_default()
    }
}

fn not_idle(id: &str, why: &str) -> Problem {
    Reason::GroupNotIdle.because(format!("group {id:?} {why}"))
}

fn fails_as(result: &DeletionResult, reason: Reason) -> bool {
    result
        .as_ref()
        .is_err_and(|problem| problem.reason == reason)
}
