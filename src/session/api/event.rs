//! What a session tells its client.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;

use super::spec::SessionKind;
use crate::model::{
    Assignor, FetchPosition, Origin, Problem, Reason, Record, TopicIdPartition, TopicName,
    TopicPartition,
};
use crate::telemetry::spans;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Opened {
        session_id: String,
        group_id: Option<String>,
        instance: String,
        assignor: Option<Assignor>,
        lease: Option<Duration>,
    },
    TopicsMatched {
        added: Vec<TopicName>,
        removed: Vec<TopicName>,
    },
    /// With the id of the Confirm that its partitions wait for.
    Assigned(Vec<Start>, Option<u64>),
    /// What Assigned is in a queue, which has no offsets.
    Shared(Vec<TopicIdPartition>),
    Batch(Batch),
    Revoking(Vec<TopicPartition>, Duration),
    /// With the id of the Confirm that its partitions wait for.
    Drained(Vec<TopicPartition>, u64),
    Revoked {
        partitions: Vec<TopicPartition>,
        lost: bool,
    },
    Committed(Vec<(TopicPartition, FetchPosition)>),
    Reply {
        command_id: String,
        problem: Option<Problem>,
        ignored_ids: Vec<u64>,
    },
    Notice(Notice),
    CaughtUp,
    Progress {
        positions: BTreeMap<TopicIdPartition, FetchPosition>,
        remaining: i64,
    },
    Checkpoint {
        receipt: Bytes,
        acked_count: u64,
    },
    Move,
    Readiness(Readiness),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// With the fault, unless there is none or the client has reported it.
    NotReady(Option<Problem>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Start {
    pub partition: TopicIdPartition,
    pub position: FetchPosition,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub partition: TopicPartition,
    pub parts: Vec<Deliveries>,
    /// No encoding of its records is longer than this.
    pub bytes: usize,
    /// The client handles its records apart from all others.
    pub is_isolated: bool,
    /// Set under partition order.
    pub round: Option<u64>,
    /// More records wait until these are answered.
    pub is_urgent: bool,
    /// The client handles its records before those that already wait.
    pub overtakes: bool,
    /// Empty unless the session can be taken over.
    pub receipt: Bytes,
}

/// Records with consecutive delivery ids and the same history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deliveries {
    pub first_id: u64,
    pub records: Arc<[Record]>,
    /// Failed attempts before this one.
    pub retries: u32,
    /// Set for a record from the retry topic.
    pub origin: Option<Arc<Origin>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Delivery<'a> {
    pub id: u64,
    pub retries: u32,
    pub record: &'a Record,
    pub origin: Option<&'a Origin>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub problem: Problem,
    pub topic: Option<TopicName>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
}

impl Batch {
    #[inline]
    pub fn deliveries(&self) -> impl Iterator<Item = Delivery<'_>> + Clone {
        self.parts.iter().flat_map(|part| {
            (part.records.iter().enumerate()).map(|(place, record)| Delivery {
                id: part.first_id + place as u64,
                retries: part.retries,
                record,
                origin: part.origin.as_deref(),
            })
        })
    }

    pub fn last_id(&self) -> Option<u64> {
        let part = self.parts.last()?;
        Some(part.first_id + part.records.len() as u64 - 1)
    }

    /// Counts and traces it, as it goes to the client.
    pub fn trace(&self, kind: &SessionKind, client_id: &str) {
        let records = self.parts.iter().flat_map(|part| &*part.records);
        let batch = spans::Consumed {
            partition: &self.partition,
            group: kind.group_id(),
            client_id,
            records: records.map(|record| (record.position.offset, record)),
        };
        spans::delivered(batch, kind.lasting_name());
    }
}

impl Notice {
    pub fn general(problem: Problem) -> Self {
        Self {
            problem,
            topic: None,
            partition: None,
            offset: None,
        }
    }

    pub fn on_topic(topic: &TopicName, problem: Problem) -> Self {
        Self {
            topic: Some(topic.clone()),
            ..Self::general(problem)
        }
    }

    pub fn on_partition(partition: &TopicPartition, offset: Option<i64>, problem: Problem) -> Self {
        Self {
            partition: Some(partition.index),
            offset,
            ..Self::on_topic(&partition.topic, problem)
        }
    }

    /// A client may be gone before it hears of records that it will never get.
    pub fn log(&self) {
        use Reason::*;
        let Problem {
            reason, message, ..
        } = &self.problem;
        if matches!(
            reason,
            RecordsExpired
                | OffsetOutOfRange
                | TopicRecreated
                | RecordSkipped
                | RecordTooLarge
                | DeadLetterFailed
                | AlreadyDeadLettered
                | RetryTopicFailed
                | RetryTopicUnfit
                | NativeConsumer
                | ForeignRecord
                | ProgressNotStored
                | RegistryUnavailable
                | OutputFailed
                | TransactionAborted
                | ConfirmOverdue
                | CircuitOpened
                | CircuitClosed
                | LockLost
                | QueueMayDrop
        ) {
            tracing::warn!(reason = reason.name(), cause = message, "notice");
        }
    }

    pub fn coordinator_delay(cause: &str) -> Self {
        let message = format!("the session waits for its group's coordinator: {cause}");
        Self::general(Reason::KafkaUnavailable.because(message))
    }

    pub fn half_closed() -> Self {
        Self::general(Reason::HalfClosed.because(
            "the request stream has ended, so no ack can come and the session closes; keep it open, \
             or set `ack_mode` to ACK_MODE_AUTO",
        ))
    }

    pub fn recreated(topic: &TopicName) -> Self {
        let message = format!("topic {topic} was created again, and is read from its first record");
        Self::on_topic(topic, Reason::TopicRecreated.because(message))
    }

    /// The log has lost its records from `point` on, of which those before `was` had been read.
    pub fn truncated(partition: &TopicPartition, was: i64, point: i64, resumes_at: i64) -> Self {
        let problem = Reason::OffsetOutOfRange.because(format!(
            "{partition} was truncated at offset {point}, after it had been read up to {was}; the \
             offsets from {point} on now name other records, and reading goes on at {resumes_at}"
        ));
        Self::on_partition(partition, Some(resumes_at), problem)
    }

    /// The offset `was` is not in the log, so reading goes on at its `first` record.
    pub fn offset_reset(partition: &TopicPartition, was: i64, first: i64) -> Self {
        let problem = if was < first {
            Reason::RecordsExpired.because(format!(
                "offsets {was} to {} of {partition} were deleted before they were read; reading \
                 goes on at {first}",
                first - 1
            ))
        } else {
            Reason::OffsetOutOfRange.because(format!(
                "offset {was} of {partition} is not in the log, which may have been truncated, or the offset mistyped; \
                 reading begins again at {first}"
            ))
        };
        Self::on_partition(partition, Some(first), problem)
    }
}
