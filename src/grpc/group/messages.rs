//! Turns what is known of groups into messages.

use crate::{
    api::v1::{
        self,
        delete_groups_response::{self as deleted, Outcome},
        reset_offsets_response as reset,
        watch_offsets_log_response::{self as log, Entry as Message},
    },
    groups::{
        Change, CommitMetadata, DeletionResult, Details, RecordProgress, Summary,
        log::{LogEntry, LogRecord},
    },
    grpc::events::{self, time},
    model::{GroupMember, GroupState, Problem, Protocol, Reason, StoredOffsets},
};

pub fn problems(problems: Vec<Problem>) -> Vec<v1::Problem> {
    problems.into_iter().map(Into::into).collect()
}

pub fn state(state: GroupState) -> v1::GroupState {
    match state {
        GroupState::Stable => v1::GroupState::Stable,
        GroupState::Rebalancing => v1::GroupState::Rebalancing,
        GroupState::Empty => v1::GroupState::Empty,
        GroupState::Dead => v1::GroupState::Dead,
        GroupState::Unknown => v1::GroupState::Unspecified,
    }
}

fn protocol(protocol: Protocol) -> i32 {
    match protocol {
        Protocol::Classic => v1::GroupProtocol::Classic.into(),
        Protocol::Consumer => v1::GroupProtocol::Consumer.into(),
        Protocol::Streams => v1::GroupProtocol::Streams.into(),
        Protocol::Share => v1::GroupProtocol::Share.into(),
    }
}

pub fn record_progress(progress: Option<RecordProgress>) -> v1::RecordProgress {
    match progress {
        None => v1::RecordProgress::Unspecified,
        Some(RecordProgress::Passed) => v1::RecordProgress::Passed,
        Some(RecordProgress::Retrying) => v1::RecordProgress::Retrying,
        Some(RecordProgress::NotPassed) => v1::RecordProgress::NotPassed,
        Some(RecordProgress::NoOffset) => v1::RecordProgress::NoOffset,
    }
}

pub fn summary(summary: Summary) -> v1::GroupSummary {
    v1::GroupSummary {
        group_id: summary.group.id,
        state: state(summary.group.state).into(),
        protocol: protocol(summary.group.protocol),
        broadcast: summary.broadcast,
        last_active_time: summary.last_active_ms.and_then(time),
        sweep_rule: summary.sweep_rule.unwrap_or_default(),
    }
}

fn member(member: GroupMember) -> v1::Member {
    v1::Member {
        member_id: member.id,
        instance_id: member.instance_id,
        client_id: member.client_id,
        host: member.host,
        partitions: member.partitions.iter().map(events::partition).collect(),
    }
}

pub fn offsets(offsets: &StoredOffsets) -> Vec<v1::PartitionOffset> {
    let offsets = offsets.iter().map(|(partition, stored)| {
        let topic_id = CommitMetadata::read(&stored.metadata).topic_id;
        events::offset_with_topic_id(partition, stored.position.offset, topic_id)
    });
    offsets.collect()
}

pub fn details(details: Details) -> v1::DescribeGroupResponse {
    let mut members: Vec<_> = details
        .description
        .members
        .into_iter()
        .map(member)
        .collect();
    members.sort_by(|a, b| a.member_id.cmp(&b.member_id));
    let retries = details
        .retries
        .iter()
        .map(|(partition, progress)| v1::WaitingRetries {
            topic: partition.topic.to_string(),
            partition: Some(partition.index),
            count: progress.waiting,
            next_retry_time: progress.next_due_ms.and_then(time),
        });
    let paused = details
        .pauses
        .iter()
        .map(|(partition, change)| v1::PausedPartition {
            partition: Some(events::partition(partition)),
            pause: events::pause(change),
        });
    v1::DescribeGroupResponse {
        pauses: paused.collect(),
        retries: retries.collect(),
        group: Some(summary(details.summary)),
        assignor: details.description.assignor,
        members,
        committed: offsets(&details.committed),
        problems: problems(details.problems),
    }
}

pub fn deletion_result(group_id: String, result: DeletionResult, dry_run: bool) -> deleted::Result {
    let outcome = match result.as_ref().map_err(|problem| problem.reason) {
        Ok(()) if dry_run => Outcome::WouldDelete,
        Ok(()) => Outcome::Deleted,
        Err(Reason::GroupNotFound) => Outcome::NotFound,
        Err(Reason::GroupHasMembers | Reason::GroupNotIdle) => Outcome::InUse,
        Err(_) => Outcome::Failed,
    };
    deleted::Result {
        group_id,
        outcome: outcome.into(),
        problem: result.err().map(Into::into),
    }
}

pub fn change(change: Change) -> reset::Change {
    reset::Change {
        topic: change.partition.topic.to_string(),
        partition: Some(change.partition.index),
        old_offset: change.old,
        new_offset: change.new.as_ref().ok().map(|position| position.offset),
        problem: change.new.err().map(Into::into),
        clamped: change.clamped,
    }
}

pub fn heartbeat() -> v1::WatchOffsetsLogResponse {
    v1::WatchOffsetsLogResponse {
        entry: Some(Message::Heartbeat(v1::Heartbeat {})),
        ..Default::default()
    }
}

pub fn logged(logged: LogRecord) -> v1::WatchOffsetsLogResponse {
    v1::WatchOffsetsLogResponse {
        group_id: logged.group,
        log_partition: Some(logged.partition),
        log_offset: Some(logged.offset),
        log_time: logged.time_ms.and_then(time),
        entry: Some(entry(logged.entry)),
    }
}

fn entry(entry: LogEntry) -> Message {
    match entry {
        LogEntry::Commit(commit) => Message::OffsetCommit(log::OffsetCommit {
            topic: commit.partition.topic.to_string(),
            partition: Some(commit.partition.index),
            offset: Some(commit.position.offset),
            leader_epoch: commit.position.leader_epoch,
            metadata: commit.metadata,
            commit_time: time(commit.commit_ms),
            expire_time: commit.expire_ms.and_then(time),
        }),
        LogEntry::OffsetDeleted(partition) => Message::OffsetDeleted(events::partition(&partition)),
        LogEntry::Generation(generation) => Message::GroupMetadata(log::GroupMetadata {
            protocol: protocol(generation.protocol),
            protocol_type: generation.protocol_type,
            generation: generation.number,
            assignor: generation.assignor,
            leader_id: generation.leader,
            members: generation.members.into_iter().map(member).collect(),
        }),
        LogEntry::GroupDeleted(deleted_protocol) => {
            Message::MetadataDeleted(protocol(deleted_protocol))
        }
        LogEntry::MemberChanged(changed) => Message::MemberChanged(member(changed)),
        LogEntry::MemberLeft(id) => Message::MemberLeft(id),
        LogEntry::Undecoded { kind, key, value } => Message::Undecoded(log::Undecoded {
            record_type: kind.map_or(-1, Into::into),
            key,
            value,
        }),
    }
}
