//! Turns a session's events into messages.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use super::batch::{Batch, Form, Response};
use crate::{
    api::v1::{self, subscribe_response::Event as Message},
    model::{
        Assignor, FetchPosition, PauseChange, TopicId, TopicIdPartition, TopicName, TopicPartition,
    },
    session::{Event, Readiness, Summary},
};

const FEATURES: &[&str] = &[
    "progress_map",
    "backoff",
    "retry_topic",
    "extend",
    "ignored_ids",
    "seek_resume",
    "require_topics",
    "catch_up",
    "filter",
    "end",
    "last",
    "decode",
    "queue",
    "transactional",
    "produce",
    "release",
    "peek_group",
    "order",
    "circuit_breaker",
    "as_batch",
    "instance_id",
    "takeover",
    "auto_window",
    "packed",
    "acks",
    "confirm",
    "readiness",
];

pub fn response(event: Event, form: Form) -> Response {
    Response::Other(match event {
        Event::Opened {
            session_id,
            group_id,
            instance,
            assignor,
            lease,
        } => Message::Opened(v1::Opened {
            session_id,
            group_id: group_id.unwrap_or_default(),
            replica: instance,
            lease: lease.and_then(duration),
            assignor: match assignor {
                None => v1::Assignor::Unspecified,
                Some(Assignor::CooperativeSticky) => v1::Assignor::CooperativeSticky,
                Some(Assignor::Range) => v1::Assignor::Range,
                Some(Assignor::RoundRobin) => v1::Assignor::RoundRobin,
                Some(Assignor::Broker) => v1::Assignor::Broker,
            } as i32,
            features: FEATURES.iter().map(ToString::to_string).collect(),
        }),
        Event::TopicsMatched { added, removed } => Message::TopicsMatched(v1::TopicsMatched {
            added: names(&added),
            removed: names(&removed),
        }),
        Event::Assigned(starts, confirm_id) => Message::Assigned(v1::Assigned {
            confirm_id: confirm_id.unwrap_or(0),
            partitions: starts
                .iter()
                .map(|start| position(&start.partition, start.position))
                .collect(),
        }),
        Event::Shared(partitions) => {
            let without_offset = |partition| v1::PartitionOffset {
                offset: None,
                ..position(partition, FetchPosition::at(0))
            };
            let partitions = partitions.iter().map(without_offset).collect();
            Message::Assigned(v1::Assigned {
                partitions,
                confirm_id: 0,
            })
        }
        Event::Batch(batch) => return Response::Batch(Batch { batch, form }),
        Event::Revoking(list, grace) => Message::Revoking(v1::Revoking {
            partitions: partitions(&list),
            grace: duration(grace),
        }),
        Event::Drained(list, confirm_id) => Message::Drained(v1::Drained {
            partitions: partitions(&list),
            confirm_id,
        }),
        Event::Readiness(readiness) => Message::Readiness(match readiness {
            Readiness::Ready => v1::Readiness {
                ready: true,
                problem: None,
            },
            Readiness::NotReady(problem) => v1::Readiness {
                ready: false,
                problem: problem.map(Into::into),
            },
        }),
        Event::Revoked {
            partitions: list,
            lost,
        } => Message::Revoked(v1::Revoked {
            partitions: partitions(&list),
            lost,
        }),
        Event::Committed(offsets) => Message::Committed(v1::Committed {
            offsets: offsets
                .iter()
                .map(|(partition, at)| position(&partition.with_id(None), *at))
                .collect(),
        }),
        Event::Reply {
            command_id,
            problem,
            ignored_ids,
        } => Message::Reply(v1::Reply {
            ignored_ids,
            command_id,
            problem: problem.map(Into::into),
        }),
        Event::Notice(notice) => Message::Notice(v1::Notice {
            problem: Some(notice.problem.into()),
            topic: notice.topic.as_deref().unwrap_or_default().to_owned(),
            partition: notice.partition,
            offset: notice.offset,
        }),
        Event::Checkpoint {
            receipt,
            acked_count,
        } => Message::Checkpoint(v1::Checkpoint {
            receipt,
            acked_count,
        }),
        Event::Move => Message::Move(v1::Move {}),
        Event::CaughtUp => Message::CaughtUp(v1::CaughtUp {}),
        Event::Progress {
            positions,
            remaining,
        } => Message::Progress(v1::Progress {
            positions: positions
                .iter()
                .map(|(partition, &at)| position(partition, at))
                .collect(),
            remaining,
        }),
    })
}

pub fn session(summary: Summary, instance: &str) -> v1::Session {
    let topics = summary.topic_names().map(ToString::to_string).collect();
    let oldest = summary.stats.oldest_unacked.as_ref();
    v1::Session {
        replica: instance.to_owned(),
        dead_letter_topic: summary
            .dead_letter_topic
            .as_deref()
            .unwrap_or_default()
            .to_owned(),
        session_id: summary.id,
        client_id: summary.client_id,
        principal: summary.caller,
        peer: summary.peer,
        group_id: summary.group_id.unwrap_or_default(),
        open_time: Some(summary.open_time.into()),
        topics,
        partitions: partitions(&summary.partitions),
        delivered_records: summary.stats.delivered,
        unacked_records: summary.stats.unacked as u64,
        oldest_unacked_age: oldest.and_then(|(_, _, sent)| duration(sent.elapsed())),
        oldest_unacked: oldest.map(|(partition, at, _)| offset(partition, *at)),
        waiting_retries: summary.stats.waiting_retries as u64,
        circuit_open_time: summary.stats.circuit_open_ms.and_then(time),
        next_retry_time: summary.stats.next_retry_ms.and_then(time),
        last_nack_reason: summary
            .stats
            .last_nack_reason
            .map(|reason| reason.text.to_string())
            .unwrap_or_default(),
    }
}

/// Unset for a resume.
pub fn pause(change: &PauseChange) -> Option<v1::OperatorPause> {
    let pause = change.pause.as_ref()?;
    Some(v1::OperatorPause {
        principal: pause.caller.clone(),
        reason: pause.reason.clone(),
        start_time: time(change.at_ms),
        end_time: pause.end_ms.and_then(time),
        whole_group: change.is_for_group,
    })
}

fn names(names: &[TopicName]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

pub fn partition(partition: &TopicPartition) -> v1::TopicPartition {
    v1::TopicPartition {
        topic: partition.topic.to_string(),
        partition: Some(partition.index),
    }
}

fn partitions(partitions: &[TopicPartition]) -> Vec<v1::TopicPartition> {
    partitions.iter().map(partition).collect()
}

pub fn offset_with_topic_id(
    partition: &TopicPartition,
    offset: i64,
    id: Option<TopicId>,
) -> v1::PartitionOffset {
    v1::PartitionOffset {
        topic: partition.topic.to_string(),
        partition: Some(partition.index),
        offset: Some(offset),
        topic_id: id.map(|id| id.to_string()).unwrap_or_default(),
        leader_epoch: None,
    }
}

pub fn offset(partition: &TopicPartition, offset: i64) -> v1::PartitionOffset {
    offset_with_topic_id(partition, offset, None)
}

fn position(partition: &TopicIdPartition, position: FetchPosition) -> v1::PartitionOffset {
    v1::PartitionOffset {
        leader_epoch: position.leader_epoch,
        ..offset_with_topic_id(&partition.name, position.offset, partition.topic_id)
    }
}

pub fn duration(duration: Duration) -> Option<prost_types::Duration> {
    duration.try_into().ok()
}

/// Unset for a time that the message cannot carry: a client may commit with any.
pub fn time(millis: i64) -> Option<prost_types::Timestamp> {
    let time = SystemTime::try_from(Timestamp::from_millisecond(millis).ok()?).ok()?;
    (millis >= 0).then(|| time.into())
}
