//! What a session needs from a group before it reads: the assignor, and the first offsets.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    description::{describe_existing, refuse_share_group, require_consumers},
    metadata::{CommitMetadata, set_offsets},
    usage::has_open_commit,
};
use crate::{
    kafka::{self, Admin, Fault, require_all},
    model::{
        Assignor, FilterHash, GroupDescription, Isolation, OffsetSpec, Problem, Protocol, Reason,
        RetryBacklog, Topic, TopicPartition,
    },
    topics::Catalog,
};

/// A late commit of initial offsets could overwrite a real one, so it shares this with its check.
const INITIAL_COMMIT_TIMEOUT: Duration = Duration::from_secs(3);
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Refuses a group that a consumer cannot join or commit for.
pub async fn describe_usable(admin: &Admin, group: &str) -> Result<GroupDescription, Problem> {
    let description = admin
        .describe_group(group, Instant::now() + DESCRIBE_TIMEOUT)
        .await?;
    let kind = match description.protocol {
        Protocol::Streams => "a Kafka Streams group",
        Protocol::Share => "a share group",
        Protocol::Classic | Protocol::Consumer => {
            let problem = require_consumers(group, &description).err();
            return problem.map_or(Ok(description), |problem| {
                Err(Reason::KafkaRefused.because(problem.message))
            });
        }
    };
    Err(Reason::WrongGroupType.because(format!(
        "group {group:?} is {kind}, in which a consumer cannot take part; use another group id"
    )))
}

/// Refuses a group that has no offsets to peek from. A misspelt name would show whole topics as unread.
pub async fn check_peeked(admin: &Admin, group: &str, deadline: Instant) -> Result<(), Problem> {
    let description = describe_existing(admin, group, deadline).await?;
    refuse_share_group(group, description.protocol)
}

/// The assignor that the group's members use. Fails as unavailable while a rebalance hides it.
/// `of_own_member` gives the assignor of one of this instance's sessions, by its client id.
pub fn choose_assignor(
    group: &str,
    description: GroupDescription,
    of_own_member: impl Fn(&str) -> Option<Assignor>,
) -> Result<Assignor, Problem> {
    let assignor = description.assignor;
    if description.state.has_no_members() {
        Ok(Assignor::CooperativeSticky)
    } else if description.protocol == Protocol::Consumer {
        Ok(Assignor::Broker)
    } else if assignor.is_empty() {
        // A session offers one assignor, so a group that has it as a member can use no other.
        let known =
            (description.members.iter()).find_map(|member| of_own_member(&member.client_id));
        let message = format!("group {group:?} is rebalancing, which hides its assignor");
        known.ok_or(Reason::KafkaUnavailable.because(message))
    } else {
        assignor.parse().map_err(|_| {
            Reason::AssignorConflict.because(format!(
                "the members of group {group:?} use the assignor {assignor:?}; topicwire has \
                 cooperative-sticky, range, roundrobin and the broker's"
            ))
        })
    }
}

/// Explains why the group would not take a member with this assignor.
pub async fn assignor_conflict(admin: &Admin, group: &str, ours: Assignor) -> Problem {
    let theirs = match admin
        .describe_group(group, Instant::now() + DESCRIBE_TIMEOUT)
        .await
    {
        Ok(described) if !described.assignor.is_empty() => format!("{:?}", described.assignor),
        _ => "another assignor".into(),
    };
    Reason::AssignorConflict.because(format!(
        "the members of group {group:?} use {theirs}, and do not offer {ours}; leave `assignor` unset \
         to follow them"
    ))
}

pub fn has_members(group: &str) -> Problem {
    Reason::GroupHasMembers.because(format!(
        "group {group:?} has members, so Kafka takes no commits for manually assigned \
         partitions; subscribe with `topics`, or use another group"
    ))
}

pub struct InitialOffsets<'a> {
    pub group: &'a str,
    pub partitions: &'a [TopicPartition],
    pub catalog: &'a Catalog,
    pub start: OffsetSpec,
    pub isolation: Isolation,
    pub filter: Option<FilterHash>,
    /// Whether the session will join the group, or commit from outside.
    pub joins: bool,
    /// Also commit for the partitions that a known group has no offset for.
    pub fill_gaps: bool,
}

/// Marks a retry topic in the commits of a group that has no members, and says whether it did. In any
/// other group, the member that is assigned the topic marks it.
pub async fn mark_retry_topic(admin: &Admin, group: &str, topic: &Topic) -> bool {
    let deadline = Instant::now() + INITIAL_COMMIT_TIMEOUT;
    let first = [TopicPartition::new(topic.name.clone(), 0)];
    let mark = async {
        if !admin
            .committed(group, Some(&first), deadline)
            .await?
            .is_empty()
        {
            return Ok(false);
        }
        let starts = admin.offsets_at(
            &first,
            OffsetSpec::Earliest,
            Isolation::ReadCommitted,
            deadline,
        );
        let mut metadata = CommitMetadata::of_topic(topic.id);
        metadata.notes.retry_backlog = Some(RetryBacklog::default());
        let stored =
            |(partition, position)| (partition, metadata.clone().into_stored_offset(position));
        let offsets = require_all(&first, starts.await)?.into_iter().map(stored);
        let outcomes = admin
            .set_offsets(group, offsets.collect(), deadline)
            .await?;
        Ok::<_, kafka::Error>(outcomes.iter().all(|(_, outcome)| outcome.is_ok()))
    };
    mark.await.unwrap_or(false)
}

/// Commits `start` for a group that Kafka does not know, and says whether it was such a group.
/// It checks first, so it is safe to call again after a failure.
pub async fn commit_initial_offsets(
    admin: &Admin,
    initial: InitialOffsets<'_>,
) -> Result<bool, Problem> {
    let InitialOffsets { group, joins, .. } = initial;
    let occupied = || joins.then_some(false).ok_or_else(|| has_members(group));
    let deadline = Instant::now() + INITIAL_COMMIT_TIMEOUT;
    if !admin
        .describe_group(group, deadline)
        .await?
        .state
        .has_no_members()
    {
        return occupied();
    }
    // A commit in an open transaction shows a group in use. Its partitions wait once assigned.
    let committed = match admin.committed(group, None, deadline).await {
        Err(error) if error.fault == Fault::OpenTransaction => return Ok(false),
        committed => committed?,
    };
    let is_new = committed.is_empty();
    let lacking: Vec<_> = (initial.partitions.iter())
        .filter(|partition| (is_new || initial.fill_gaps) && !committed.contains_key(partition))
        .cloned()
        .collect();
    if lacking.is_empty() {
        return Ok(is_new);
    } else if has_open_commit(admin, group, &lacking, deadline).await? {
        return Ok(false);
    }
    let starts = admin.offsets_at(&lacking, initial.start, initial.isolation, deadline);
    let starts = require_all(&lacking, starts.await)?.into_iter();
    let stored = |(partition, position): (TopicPartition, _)| {
        let topic = initial.catalog.get(&partition.topic);
        let metadata = CommitMetadata {
            filter: initial.filter,
            ..CommitMetadata::of_topic(topic.and_then(|topic| topic.id))
        };
        (partition, metadata.into_stored_offset(position))
    };
    let offsets = starts.map(stored).collect();
    let outcomes = set_offsets(admin, group, offsets, deadline).await;
    match outcomes.and_then(|outcomes| outcomes.into_iter().try_for_each(|(_, outcome)| outcome)) {
        Ok(()) => Ok(is_new),
        Err(error) if error.fault == Fault::HasMembers => occupied(),
        Err(error) if error.is_permanent() => Err(error.into()),
        Err(error) => Err(Reason::KafkaUnavailable.because(error.message)),
    }
}
