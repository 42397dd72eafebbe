//! PauseGroup and ResumeGroup.

use std::{
    collections::{BTreeSet, HashSet},
    fmt::Debug,
    sync::Arc,
};

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    OperatorApi,
    owners::{Attempts, administered_group, because_of_peers, native},
};
use crate::{
    access::{
        Action::{Administer, Describe},
        Caller,
        Kind::Topic,
    },
    api::{peer, v1},
    groups::{GroupSnapshot, Groups, group_pause, has_live_session, is_by_topicwire, pauses_of},
    grpc::{events, fields, fleet::pause_change},
    model::{GroupState, PauseChange, Problem, Reason, TopicPartition, limits},
};

pub struct Command {
    request: peer::SetPauseRequest,
    listed: BTreeSet<TopicPartition>,
    dry_run: bool,
}

impl Command {
    pub fn pause(caller: &Caller, asked: &v1::PauseGroupRequest) -> Result<Self, Problem> {
        fields::text("reason", &asked.reason, limits::PAUSE_REASON_BYTES)?;
        let duration = asked
            .duration
            .map(|given| fields::duration_up_to("duration", given, limits::PAUSE_DURATION));
        let duration = duration.transpose()?;
        fields::ensure(
            duration.is_none_or(|span| !span.is_zero()),
            "duration",
            "cannot be zero",
        )?;
        let request = peer::SetPauseRequest {
            group_id: asked.group_id.clone(),
            partitions: asked.partitions.clone(),
            end_ms: duration
                .map(|span| Timestamp::now().as_millisecond() + span.as_millis() as i64),
            reason: asked.reason.clone(),
            ..Default::default()
        };
        Self::checked(caller, request, asked, asked.dry_run)
    }

    pub fn resume(caller: &Caller, asked: &v1::ResumeGroupRequest) -> Result<Self, Problem> {
        let request = peer::SetPauseRequest {
            group_id: asked.group_id.clone(),
            partitions: asked.partitions.clone(),
            resume: true,
            ..Default::default()
        };
        Self::checked(caller, request, asked, asked.dry_run)
    }

    fn checked(
        caller: &Caller,
        request: peer::SetPauseRequest,
        asked: &impl Debug,
        dry_run: bool,
    ) -> Result<Self, Problem> {
        administered_group(caller, &request.group_id)?;
        let listed = fields::partitions("partitions", &request.partitions)?;
        (listed.iter())
            .try_for_each(|partition| caller.require(Administer, Topic, &partition.topic))?;
        caller.audit_unless_dry(asked, dry_run)?;
        Ok(Self {
            request,
            listed,
            dry_run,
        })
    }

    /// Those that sessions have committed or own now, or else those that are listed.
    fn partitions(&self, snapshot: &GroupSnapshot) -> Result<BTreeSet<TopicPartition>, Problem> {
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
        let what = match self.listed.difference(&known).next() {
            Some(partition) => partition.to_string(),
            None if known.is_empty() => "anything".into(),
            None if self.listed.is_empty() => return Ok(known),
            None => return Ok(self.listed.clone()),
        };
        Err(Reason::NoCommittedOffset.because(format!(
            "a pause is stored with a session's commit, and no session has committed {what} for \
             this group; a native consumer cannot be paused"
        )))
    }
}

impl OperatorApi {
    pub(super) async fn set_pause(
        &self,
        caller: &Caller,
        mut command: Command,
        deadline: Instant,
    ) -> Result<Vec<v1::PauseChange>, Problem> {
        let group = &command.request.group_id.clone();
        let mut attempts = Attempts::until(deadline);
        let snapshot = loop {
            let snapshot = self.groups.snapshot(group, deadline).await?;
            match self
                .unreachable_reader(caller, &command, &snapshot, deadline)
                .await?
            {
                Some(obstacle) => attempts.wait(obstacle).await?,
                None => break snapshot,
            }
        };
        // It must be the latest change, whatever the clock that timed the others said.
        let now_ms = Timestamp::now().as_millisecond();
        let stored = snapshot
            .commits
            .values()
            .map(|stored| pauses_of(Some(stored), None));
        let last_ms = stored
            .filter_map(|pauses| Some(pauses.changes().max()?.at_ms))
            .max();
        command.request.change_ms = now_ms.max(last_ms.unwrap_or(0).saturating_add(1));
        let change = pause_change(caller, &command.request);
        let of_group = group_pause(snapshot.commits.values());
        let mut visible = command.partitions(&snapshot)?;
        // A dry run is refused too, if the pause would cut a progress map short.
        let stopped = (snapshot.commits.iter())
            .filter(|(partition, _)| visible.contains(partition) && snapshot.is_stopped(partition));
        Groups::commits_of_pause(stopped, &change)?;
        visible.retain(|partition| caller.may(Describe, Topic, &partition.topic));
        let plan = |partition: &TopicPartition| {
            let pauses = pauses_of(snapshot.commits.get(partition), of_group.as_ref());
            v1::PauseChange {
                partition: Some(events::partition(partition)),
                old_pause: pauses.in_force(now_ms).and_then(|old| events::pause(old)),
                new_pause: events::pause(&change),
            }
        };
        let changes = visible.iter().map(plan).collect();
        if !command.dry_run {
            self.store(caller, &command, &change, deadline)
                .await
                .map_err(|problem| {
                    problem.reason.because(format!(
                        "it may be in force for only some partitions, so run it again: {problem}"
                    ))
                })?;
        }
        Ok(changes)
    }

    /// Why somebody who reads for the group could not be told. Fails if that is for good.
    async fn unreachable_reader(
        &self,
        caller: &Caller,
        command: &Command,
        snapshot: &GroupSnapshot,
        deadline: Instant,
    ) -> Result<Option<Problem>, Problem> {
        if command.request.resume {
            return Ok(None);
        }
        let members = &snapshot.description.members;
        if let Some(member) = members.iter().find(|member| member.session_id().is_none()) {
            return Err(native(member, "which would ignore a pause"));
        }
        let mut request = v1::ListSessionsRequest {
            groups: Some(v1::GroupFilter {
                ids: vec![command.request.group_id.clone()],
                ..Default::default()
            }),
            all_replicas: true,
            ..Default::default()
        };
        let (mut sessions, mut peers) = (Vec::new(), Vec::new());
        loop {
            let page = self.fleet.list_sessions(caller, &request, deadline).await?;
            sessions.extend(page.sessions);
            peers.extend(
                page.problems
                    .into_iter()
                    .map(|problem| Reason::PeerUnavailable.because(problem.message)),
            );
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        let ids =
            HashSet::<_>::from_iter(sessions.iter().map(|session| Some(&*session.session_id)));
        let absent = members
            .iter()
            .find(|member| !ids.contains(&member.session_id()));
        let has_unjoined = snapshot.commits.values().any(has_live_session);
        let reader = match absent {
            Some(member) => format!("the member {:?}", member.client_id),
            None if has_unjoined && sessions.is_empty() => {
                "a session that commits without joining".into()
            }
            None => return Ok(None),
        };
        let message =
            format!("{reader} could not honour a pause: its instance is not a --peer that answers");
        Ok(Some(because_of_peers(
            peers,
            Reason::PeerUnavailable.because(message),
        )))
    }

    async fn store(
        &self,
        caller: &Caller,
        command: &Command,
        change: &Arc<PauseChange>,
        deadline: Instant,
    ) -> Result<(), Problem> {
        let group = &command.request.group_id;
        let mut attempts = Attempts::until(deadline);
        let mut peers = self
            .fleet
            .set_pause(caller, &command.request, deadline)
            .await?;
        for attempt in 0.. {
            let snapshot = self.groups.snapshot(group, deadline).await?;
            let targets = command.partitions(&snapshot)?;
            // A later change counts too.
            let lacks = |partition: &&TopicPartition| {
                pauses_of(snapshot.commits.get(partition), None).merge(change)
            };
            let lacking = Vec::from_iter(targets.iter().filter(lacks));
            // Kafka takes no commit for a topic that the members have left. The others' cover it.
            let is_covered = |partition: &&TopicPartition| {
                change.is_for_group
                    && lacking.len() < targets.len()
                    && snapshot.description.state == GroupState::Stable
                    && snapshot.owner(partition).is_none()
            };
            if lacking.iter().all(is_covered) {
                break;
            }
            let stopped = lacking
                .iter()
                .filter(|partition| snapshot.is_stopped(partition));
            let stopped = Vec::from_iter(
                stopped.filter_map(|partition| snapshot.commits.get_key_value(partition)),
            );
            if !stopped.is_empty()
                && let Err(problem) = self
                    .groups
                    .pause_stopped(group, stopped, change, deadline)
                    .await
            {
                attempts.wait_after(problem).await?;
            }
            // Sessions mostly commit it at once. One that has taken over since is told here.
            if attempt >= 3 {
                peers = self
                    .fleet
                    .set_pause(caller, &command.request, deadline)
                    .await?;
            }
            let message = format!(
                "{} of {} commits do not show it yet",
                lacking.len(),
                targets.len()
            );
            attempts
                .wait(because_of_peers(
                    peers.clone(),
                    Reason::CommitFailed.because(message),
                ))
                .await?;
        }
        Ok(())
    }
}
