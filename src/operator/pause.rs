//! Pauses and resumes a group, or some of its partitions.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use futures_util::StreamExt;
use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    Operator,
    messages::PauseCommand,
    owners::{Failure, because_of_peers, native, persist},
};
use crate::{
    access::{Action::Describe, Caller, Kind::Topic},
    groups::{GroupSnapshot, Groups, group_pause, has_live_session, is_by_topicwire, pauses_of},
    model::{Filter, GroupState, PauseChange, Problem, Reason, TopicPartition},
};

/// Sessions usually commit a pause at once, so they are told again only after this many checks.
const CHECKS_BEFORE_REPEAT: u32 = 3;

pub struct PausePlan {
    pub change: Arc<PauseChange>,
    /// The affected partitions that the caller may see, each with the pause that it had.
    pub before: BTreeMap<TopicPartition, Option<Arc<PauseChange>>>,
}

impl PauseCommand {
    /// The listed partitions, or else all that the group's sessions own or have committed.
    fn targets(&self, snapshot: &GroupSnapshot) -> Result<BTreeSet<TopicPartition>, Problem> {
        let ours = snapshot
            .commits
            .iter()
            .filter(|(_, stored)| is_by_topicwire(stored));
        let mut known = BTreeSet::from_iter(ours.map(|(partition, _)| partition.clone()));
        for member in &snapshot.description.members {
            match member.session_id() {
                Some(_) => known.extend(member.partitions.iter().cloned()),
                None => known.retain(|partition| !member.partitions.contains(partition)),
            }
        }
        let what = match self.partitions.difference(&known).next() {
            Some(partition) => partition.to_string(),
            None if known.is_empty() => "anything".into(),
            None if self.partitions.is_empty() => return Ok(known),
            None => return Ok(self.partitions.clone()),
        };
        Err(Reason::NoCommittedOffset.because(format!(
            "a pause is stored with a session's commit, and no session has committed {what} for \
             this group; a native consumer cannot be paused"
        )))
    }
}

impl Operator {
    pub async fn set_pause(
        &self,
        caller: &Caller,
        mut command: PauseCommand,
        dry_run: bool,
        deadline: Instant,
    ) -> Result<PausePlan, Problem> {
        let snapshot = persist(deadline, || self.reach_readers(caller, &command, deadline)).await?;
        // The new change must sort last, even if a clock that ran ahead timed an earlier one.
        let now_ms = Timestamp::now().as_millisecond();
        let stored = snapshot
            .commits
            .values()
            .map(|stored| pauses_of(Some(stored), None));
        let last_ms = stored
            .filter_map(|pauses| Some(pauses.changes().max()?.at_ms))
            .max();
        command.at_ms = now_ms.max(last_ms.unwrap_or(0).saturating_add(1));
        let change = command.change(caller);
        let of_group = group_pause(snapshot.commits.values());
        let mut visible = command.targets(&snapshot)?;
        // A dry run is refused too, if the pause would cut a progress map short.
        let stopped = (snapshot.commits.iter())
            .filter(|(partition, _)| visible.contains(partition) && snapshot.is_stopped(partition));
        Groups::commits_of_pause(stopped, &change)?;
        visible.retain(|partition| caller.may(Describe, Topic, &partition.topic));
        let old_pause = |partition: TopicPartition| {
            let pauses = pauses_of(snapshot.commits.get(&partition), of_group.as_ref());
            (partition, pauses.in_force(now_ms).cloned())
        };
        let before = visible.into_iter().map(old_pause).collect();
        if !dry_run {
            (self.store(caller, &command, deadline).await).map_err(|problem| {
                problem.reason.because(format!(
                    "it may be in force for only some partitions, so run it again: {problem}"
                ))
            })?;
        }
        Ok(PausePlan { change, before })
    }

    /// Takes a snapshot of the group. A pause fails here unless every reader of the group can be told.
    async fn reach_readers(
        &self,
        caller: &Caller,
        command: &PauseCommand,
        deadline: Instant,
    ) -> Result<GroupSnapshot, Failure> {
        let group = command.group.as_str();
        let snapshot = self.groups.snapshot(group, deadline).await?;
        if command.is_resume {
            return Ok(snapshot);
        }
        let members = &snapshot.description.members;
        if let Some(member) = members.iter().find(|member| member.session_id().is_none()) {
            return Err(native(member, "which would ignore a pause").into());
        }
        let local = (self.local).list(caller, Some(Filter::of_names([group.into()].into())))?;
        let mut ids = HashSet::<_>::from_iter(local.into_iter().map(|session| session.id));
        let mut peers = Vec::new();
        let mut answers = self.peers.session_ids(caller, group, deadline);
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(more) => ids.extend(more),
                Err(problem) => peers.push(Reason::PeerUnavailable.because(problem.message)),
            }
        }
        let absent =
            (members.iter()).find(|it| !it.session_id().is_some_and(|id| ids.contains(id)));
        let has_unjoined = snapshot.commits.values().any(has_live_session);
        let reader = match absent {
            Some(member) => format!("the member {:?}", member.client_id),
            None if has_unjoined && ids.is_empty() => {
                "a session that commits without joining".into()
            }
            None => return Ok(snapshot),
        };
        let message =
            format!("{reader} could not honour a pause: its instance is not a --peer that answers");
        let problem = Reason::PeerUnavailable.because(message);
        Err(Failure::Obstacle(because_of_peers(peers, problem)))
    }

    async fn store(
        &self,
        caller: &Caller,
        command: &PauseCommand,
        deadline: Instant,
    ) -> Result<(), Problem> {
        let silent = self.tell_sessions(caller, command, deadline).await?;
        let mut checks = 0;
        let check = || {
            checks += 1;
            let (repeats, mut silent) = (checks > CHECKS_BEFORE_REPEAT, silent.clone());
            async move {
                let Some(problem) = self.check_commits(caller, command, deadline).await? else {
                    return Ok(());
                };
                // A session that has taken over a partition since has not been told yet.
                if repeats {
                    silent = self.tell_sessions(caller, command, deadline).await?;
                }
                Err(Failure::Obstacle(because_of_peers(silent, problem)))
            }
        };
        persist(deadline, check).await
    }

    /// Writes the change for partitions that nobody reads. Returns a problem if any commit lacked it.
    async fn check_commits(
        &self,
        caller: &Caller,
        command: &PauseCommand,
        deadline: Instant,
    ) -> Result<Option<Problem>, Problem> {
        let (group, change) = (&command.group, &command.change(caller));
        let snapshot = self.groups.snapshot(group, deadline).await?;
        let targets = command.targets(&snapshot)?;
        // A commit that shows a later change needs this one no more.
        let lacks = |partition: &&TopicPartition| {
            pauses_of(snapshot.commits.get(partition), None).merge(change)
        };
        let lacking = Vec::from_iter(targets.iter().filter(lacks));
        // Kafka takes no commit for a topic that the members have left, but a pause of the whole group
        // holds there too once any other commit shows it.
        let is_covered = |partition: &&TopicPartition| {
            change.is_for_group
                && lacking.len() < targets.len()
                && snapshot.description.state == GroupState::Stable
                && snapshot.owner(partition).is_none()
        };
        if lacking.iter().all(is_covered) {
            return Ok(None);
        }
        let stopped = (lacking.iter()).filter(|partition| snapshot.is_stopped(partition));
        let stopped = Vec::from_iter(
            stopped.filter_map(|partition| snapshot.commits.get_key_value(partition)),
        );
        if !stopped.is_empty()
            && let Err(problem) =
                (self.groups.pause_stopped(group, stopped, change, deadline)).await
        {
            // A member may have joined just before the write.
            return match problem.reason {
                Reason::GroupHasMembers | Reason::KafkaUnavailable => Ok(Some(problem)),
                _ => Err(problem),
            };
        }
        let (lacking, all) = (lacking.len(), targets.len());
        let message = format!("{lacking} of {all} commits do not show it yet");
        Ok(Some(Reason::CommitFailed.because(message)))
    }
}
