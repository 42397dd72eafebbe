//! Skips a record: finds it, dead-letters it if asked, and settles it.
//!
//! Invariant: a record that is to be dead-lettered is settled only once Kafka has stored the copy.

mod dead_letter;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use dead_letter::no_dead_letter_topic;
use tokio::time::Instant;

use super::{
    Operator,
    messages::{Pending, RecordQuery},
    owners::{
        FETCH_TIMEOUT, Failure, LAST_ATTEMPT, add_stored_reason, because_of_peers, native, persist,
    },
};
use crate::{
    access::Caller,
    groups::{CommitMetadata, GroupSnapshot, Groups, progress_map, topics},
    kafka::Fault,
    model::{
        FetchPosition, LoggedRecord, Problem, Reason, Record, ResumeOffset, StoredOffset, TopicId,
        TopicIdPartition, TopicName, TopicPartition,
    },
    session::RecordStage,
};

/// How long a skip waits for a session, which alone knows the group's dead-letter topic. A worker that
/// keeps crashing soon opens another.
const SESSION_WAIT: Duration = Duration::from_secs(5);

pub struct SkipCommand<'a> {
    pub group: &'a str,
    pub partition: TopicPartition,
    pub at: ResumeOffset,
    pub reason: &'a str,
    /// Set to dead-letter the record first. An empty name stands for its session's dead-letter topic.
    pub dead_letter_topic: Option<&'a str>,
    /// Who asked, for the log. Unset for a dry run.
    pub cause: Option<String>,
}

struct Target<'a> {
    caller: &'a Caller,
    group: &'a str,
    partition: TopicIdPartition,
    offset: i64,
    reason: &'a str,
    /// The record as the log has it. An error matters only if no session holds the record.
    logged: Result<Option<LoggedRecord>, Problem>,
    deadline: Instant,
}

enum Attempt {
    Pending(Box<Pending>),
    NotPending(Problem),
    /// Another attempt may do better.
    Obstacle(Problem),
}

impl Operator {
    /// Returns the record as it was before the skip, and the topic that takes its dead letter.
    pub async fn skip(
        &self,
        caller: &Caller,
        command: SkipCommand<'_>,
        deadline: Instant,
    ) -> Result<(Pending, Option<TopicName>), Problem> {
        let (group, name, asked) = (command.group, command.partition, command.at);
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
            reason: command.reason,
            logged: Ok(None),
            deadline,
        };
        let snapshot = self.groups.snapshot(group, deadline).await?;
        let record = self.locate(&mut target, &snapshot).await;
        let needs_session = command.dead_letter_topic == Some("");
        let session_by = needs_session.then(|| Instant::now() + SESSION_WAIT - LAST_ATTEMPT);
        let mut pending = persist(deadline, || self.find_pending(&target, session_by)).await?;
        if let Some(record) = &record {
            add_stored_reason(&mut pending, caller, record, &snapshot.commits);
        }
        let mut copied_to = None;
        if let Some(named) = command.dead_letter_topic {
            let mut failed = target.failed(record, &pending, &snapshot)?;
            let name = target.dead_letter_topic(named, &failed, &pending)?;
            failed.reason = target.dead_letter_reason(&pending, &name).into();
            let topic = self.dead_letters.topic(&name).await?;
            if command.cause.is_some() {
                self.dead_letters.add(topic, group, &failed).await?;
            }
            copied_to = Some(name);
        }
        if let Some(cause) = &command.cause {
            let was_applied = AtomicBool::new(false);
            let settled = persist(deadline, || self.settle(&target, cause, &was_applied)).await;
            settled.map_err(|problem| match &copied_to {
                None => problem,
                Some(topic) => (problem.reason)
                    .because(format!("{problem}. Its copy is in {topic} all the same")),
            })?;
        }
        Ok((pending, copied_to))
    }

    /// With `session_by`, a stopped group is not enough, and a session is awaited until that time.
    async fn find_pending(
        &self,
        target: &Target<'_>,
        session_by: Option<Instant>,
    ) -> Result<Pending, Failure> {
        let snapshot = self.groups.snapshot(target.group, target.deadline).await?;
        let stopped = || no_dead_letter_topic("the group is stopped");
        match self.attempt(target, &snapshot, None).await? {
            Attempt::Pending(pending) => match session_by.filter(|_| pending.owner.is_none()) {
                None => Ok(*pending),
                Some(time) if Instant::now() < time => Err(Failure::Obstacle(stopped())),
                Some(_) => Err(Failure::Final(stopped())),
            },
            Attempt::NotPending(problem) => Err(Failure::Final(problem)),
            Attempt::Obstacle(problem) => Err(Failure::Obstacle(problem)),
        }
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

    /// Succeeds once the commit shows the skip. `was_applied` is set when an attempt may have acted.
    async fn settle(
        &self,
        target: &Target<'_>,
        cause: &str,
        was_applied: &AtomicBool,
    ) -> Result<(), Failure> {
        let unconfirmed = |problem: &str| {
            Reason::CommitFailed.because(format!(
                "the skip is not known to be stored, so the record may come again: {problem}"
            ))
        };
        let snapshot = self.groups.snapshot(target.group, target.deadline).await;
        let snapshot = snapshot.map_err(|problem| unconfirmed(&problem.message))?;
        let is_untouched = !was_applied.load(Relaxed);
        if !is_untouched && target.is_settled(&snapshot) {
            return Ok(());
        }
        let why = match self.attempt(target, &snapshot, Some(cause)).await? {
            Attempt::NotPending(problem) if is_untouched => return Err(Failure::Final(problem)),
            // A peer that did not answer may have acted.
            Attempt::Obstacle(problem)
                if is_untouched && problem.reason != Reason::PeerUnavailable =>
            {
                return Err(Failure::Obstacle(problem));
            }
            Attempt::Obstacle(problem) => problem.message,
            _ => "its session has yet to commit".into(),
        };
        was_applied.store(true, Relaxed);
        Err(Failure::Obstacle(unconfirmed(&why)))
    }

    /// Skips the record once. Without a `cause` for the log, the attempt only looks the record up.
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
        let query = target.query(cause.is_some());
        let found = (self.ask_owner(target.caller, &query, target.deadline)).await?;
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
        // A commit that does not fit must fail before a plan is shown or a dead letter is written.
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
                // The commit may be stored all the same, and the next snapshot shows whether it is.
                Err(problem) if problem.reason == Reason::KafkaUnavailable => {}
                outcome => outcome?,
            }
        }
        Ok(Attempt::Pending(Box::new(Pending {
            query: target.query(false),
            offset: *offset,
            stage: RecordStage::Unsent,
            attempts: map.retry_state(*offset).attempts,
            last_nack_reason: String::new(),
            withheld_reason: String::new(),
            owner: None,
        })))
    }
}

impl Target<'_> {
    fn logged(&self) -> Option<LoggedRecord> {
        self.logged.as_ref().ok().copied().flatten()
    }

    fn query(&self, skips: bool) -> RecordQuery {
        RecordQuery {
            group: self.group.to_owned(),
            partition: self.partition.clone(),
            offset: Some(self.offset),
            logged: self.logged(),
            skip_reason: skips.then(|| self.reason.to_owned()),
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
