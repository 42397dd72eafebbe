//! SkipRecord: finds the record, dead-letters it if asked, and settles it.
//!
//! Invariant: a record that is to be dead-lettered is settled only once Kafka has stored the copy.

mod dead_letter;

use std::time::Duration;

use dead_letter::no_dead_letter_topic;
use tokio::time::Instant;

use super::{
    OperatorApi,
    owners::{
        Attempts, FETCH_TIMEOUT, add_stored_reason, administered_group, because_of_peers, native,
    },
};
use crate::{
    access::{Action::Administer, Caller, Kind::Topic},
    api::{peer, v1},
    groups::{CommitMetadata, GroupSnapshot, Groups, progress_map, topics},
    grpc::{events, fields, fleet::Pending},
    kafka::Fault,
    model::{
        FetchPosition, LoggedRecord, Problem, Reason, Record, StoredOffset, TopicId,
        TopicIdPartition, limits,
    },
};

/// Only a session knows the dead-letter topic, and a worker that keeps crashing soon opens another.
const SESSION_WAIT: Duration = Duration::from_secs(5);

struct Target<'a> {
    caller: &'a Caller,
    group: &'a str,
    partition: TopicIdPartition,
    offset: i64,
    reason: &'a str,
    /// An error counts only if no session holds the record.
    logged: Result<Option<LoggedRecord>, Problem>,
    deadline: Instant,
}

enum Attempt {
    Pending(Box<Pending>),
    NotPending(Problem),
    /// Another attempt may do better.
    Obstacle(Problem),
}

impl OperatorApi {
    pub(super) async fn skip(
        &self,
        caller: &Caller,
        request: &v1::SkipRecordRequest,
        deadline: Instant,
    ) -> Result<v1::SkipRecordResponse, Problem> {
        let group = administered_group(caller, &request.group_id)?;
        let asked = fields::offsets("record", request.record.as_slice())?.pop_first();
        let (name, asked) = asked.ok_or_else(|| Problem::invalid("record", "required"))?;
        fields::text("reason", &request.reason, limits::NACK_REASON_BYTES)?;
        caller.require(Administer, Topic, &name.topic)?;
        let cause = caller.audit_unless_dry(request, request.dry_run)?;
        let topic_id = topics(&self.groups.watcher, deadline)
            .await?
            .require(&name)?
            .id;
        if TopicId::differ(asked.topic_id, topic_id) {
            return Err(Reason::TopicRecreated.because(format!(
                "the offset is from an earlier topic {}",
                name.topic
            )));
        }
        let mut target = Target {
            caller,
            group,
            partition: name.with_id(topic_id),
            offset: asked.position.offset,
            reason: &request.reason,
            logged: Ok(None),
            deadline,
        };
        let snapshot = self.groups.snapshot(group, deadline).await?;
        let record = self.locate(&mut target, &snapshot).await;
        let mut attempts = Attempts::until(deadline);
        let needs_session = request.dead_letter && request.dead_letter_topic.is_empty();
        let mut session_wait = Attempts::until(deadline.min(Instant::now() + SESSION_WAIT));
        let mut pending = loop {
            let snapshot = self.groups.snapshot(group, deadline).await?;
            match self.attempt(&target, &snapshot, None).await? {
                Attempt::Pending(pending) if needs_session && pending.shown.session.is_none() => {
                    session_wait
                        .wait(no_dead_letter_topic("the group is stopped"))
                        .await?;
                }
                Attempt::Pending(pending) => break *pending,
                Attempt::NotPending(problem) => return Err(problem),
                Attempt::Obstacle(problem) => attempts.wait(problem).await?,
            }
        };
        if let Some(record) = &record {
            let stored = (&target.partition.name, record);
            add_stored_reason(&mut pending, caller, stored, (group, &snapshot.commits));
        }
        let mut dead_letter_topic = String::new();
        if request.dead_letter || !request.dead_letter_topic.is_empty() {
            let mut failed = target.failed(record, &pending.shown, &snapshot)?;
            let name =
                target.dead_letter_topic(&request.dead_letter_topic, &failed, &pending.shown)?;
            failed.reason = target.dead_letter_reason(&pending, &name).into();
            let topic = self.dead_letters.topic(&name).await?;
            if cause.is_some() {
                self.dead_letters.add(topic, group, &failed).await?;
            }
            dead_letter_topic = name.to_string();
        }
        if let Some(cause) = cause {
            self.settle(&target, &cause)
                .await
                .map_err(|problem| match &*dead_letter_topic {
                    "" => problem,
                    topic => problem
                        .reason
                        .because(format!("{problem}. Its copy is in {topic} all the same")),
                })?;
        }
        Ok(v1::SkipRecordResponse {
            pending: Some(pending.shown),
            dead_letter_topic,
        })
    }

    /// Sets `target.logged`, and returns the record if it can be read.
    async fn locate(&self, target: &mut Target<'_>, snapshot: &GroupSnapshot) -> Option<Record> {
        let (name, offset) = (&target.partition.name, target.offset);
        let deadline = target.deadline.min(Instant::now() + FETCH_TIMEOUT);
        let committed = snapshot
            .commits
            .get(name)
            .map_or(offset, |stored| stored.position.offset.min(offset));
        let first_from = |from| self.readers.first_record(name, from, deadline);
        let (first, found) = tokio::join!(first_from(committed), first_from(offset));
        let is_it = |record: &Record| record.position.offset == offset;
        let gap_start = if first.ok().flatten().is_some_and(|first| is_it(&first)) {
            committed
        } else {
            offset
        };
        let found = found.map(|record| record.filter(is_it));
        let logged = |position| LoggedRecord {
            position,
            gap_start,
        };
        target.logged = match &found {
            Ok(record) => Ok(record.as_ref().map(|record| logged(record.position))),
            Err(error) if error.fault == Fault::Corrupt => {
                Ok(Some(logged(FetchPosition::at(offset))))
            }
            Err(error) => Err(error.clone().into()),
        };
        found.ok().flatten()
    }

    async fn settle(&self, target: &Target<'_>, cause: &str) -> Result<(), Problem> {
        let mut attempts = Attempts::until(target.deadline);
        let mut was_applied = false;
        let unconfirmed = |problem: &dyn std::fmt::Display| {
            Reason::CommitFailed.because(format!(
                "the skip is not known to be stored, so the record may come again: {problem}"
            ))
        };
        loop {
            let snapshot = self.groups.snapshot(target.group, target.deadline).await;
            let snapshot = snapshot.map_err(|problem| unconfirmed(&problem))?;
            if was_applied && target.is_settled(&snapshot) {
                return Ok(());
            }
            let obstacle = match self.attempt(target, &snapshot, Some(cause)).await? {
                Attempt::NotPending(problem) if !was_applied => return Err(problem),
                Attempt::Obstacle(problem)
                    if problem.reason != Reason::PeerUnavailable && !was_applied =>
                {
                    problem
                }
                Attempt::Obstacle(problem) => {
                    // A peer that did not answer may have acted.
                    was_applied = true;
                    unconfirmed(&problem)
                }
                _ => {
                    was_applied = true;
                    unconfirmed(&"its session has yet to commit")
                }
            };
            attempts.wait(obstacle).await?;
        }
    }

    /// With no `cause` for the log, it only looks.
    async fn attempt(
        &self,
        target: &Target<'_>,
        snapshot: &GroupSnapshot,
        cause: Option<&str>,
    ) -> Result<Attempt, Problem> {
        let name = &target.partition.name;
        if snapshot.is_stopped(name) {
            return self.attempt_stopped(target, snapshot, cause).await;
        } else if let Some(member) = snapshot
            .owner(name)
            .filter(|member| member.session_id().is_none())
        {
            return Err(native(
                member,
                &format!("and owns {name}; stop the group first"),
            ));
        }
        let request = peer::RecordRequest {
            group_id: target.group.to_owned(),
            record: Some(target.message()),
            gap_start: target.logged().map(|logged| logged.gap_start),
            reason: target.reason.to_owned(),
        };
        let found = self
            .fleet
            .record(target.caller, &request, cause.is_some(), target.deadline)
            .await?;
        Ok(match found {
            Ok(Ok(pending)) => Attempt::Pending(pending),
            Ok(Err(why)) => target.not_pending(why),
            Err(peers) => {
                let message =
                    format!("no session that this instance or its --peer reaches owns {name}");
                Attempt::Obstacle(because_of_peers(
                    peers,
                    Reason::PartitionNotOwned.because(message),
                ))
            }
        })
    }

    async fn attempt_stopped(
        &self,
        target: &Target<'_>,
        snapshot: &GroupSnapshot,
        cause: Option<&str>,
    ) -> Result<Attempt, Problem> {
        let Target {
            partition, offset, ..
        } = target;
        let is_of_topic = |stored: &&StoredOffset| {
            !TopicId::differ(
                CommitMetadata::read(&stored.metadata).topic_id,
                partition.topic_id,
            )
        };
        let stored = snapshot
            .commits
            .get(&partition.name)
            .filter(is_of_topic)
            .ok_or_else(|| {
                Reason::NoCommittedOffset
                    .because(format!("the group has no offset for {}", partition.name))
            })?;
        let map = progress_map(stored, partition.topic_id);
        let skip = match map.plan_skip(stored.position.offset, *offset, target.logged()) {
            Ok(skip) => skip,
            Err(why) => return Ok(target.not_pending(why)),
        };
        // Before the plan is shown, or a dead letter is written.
        Groups::commit_of_skip((partition, stored), (*offset, skip))?;
        if let Some(cause) = cause {
            let written = self.groups.skip_stopped(
                target.group,
                (partition, stored),
                (*offset, skip),
                cause,
                target.deadline,
            );
            match written.await {
                Err(problem) if problem.reason == Reason::GroupHasMembers => {
                    return Ok(Attempt::Obstacle(problem));
                }
                // It may be stored all the same, which the next look at the commit shows.
                Err(problem) if problem.reason == Reason::KafkaUnavailable => {}
                outcome => outcome?,
            }
        }
        let shown = v1::PendingRecord {
            record: Some(target.message()),
            state: v1::RecordState::Unsent.into(),
            attempts: map.retry_state(*offset).attempts,
            ..Default::default()
        };
        Ok(Attempt::Pending(Box::new(Pending {
            shown,
            withheld_reason: String::new(),
        })))
    }
}

impl Target<'_> {
    fn logged(&self) -> Option<LoggedRecord> {
        self.logged.as_ref().ok().copied().flatten()
    }

    fn message(&self) -> v1::PartitionOffset {
        v1::PartitionOffset {
            leader_epoch: self
                .logged()
                .and_then(|logged| logged.position.leader_epoch),
            ..events::offset_with_topic_id(
                &self.partition.name,
                self.offset,
                self.partition.topic_id,
            )
        }
    }

    fn not_pending(&self, why: impl std::fmt::Display) -> Attempt {
        let (offset, name) = (self.offset, &self.partition.name);
        let problem =
            Reason::NotPending.because(format!("offset {offset} of {name} is not pending: {why}"));
        Attempt::NotPending(self.logged.clone().err().unwrap_or(problem))
    }

    fn is_settled(&self, snapshot: &GroupSnapshot) -> bool {
        snapshot
            .commits
            .get(&self.partition.name)
            .is_some_and(|stored| {
                self.offset < stored.position.offset
                    || progress_map(stored, self.partition.topic_id)
                        .settled
                        .contains(&self.offset)
            })
    }
}
