//! What the state machine asks its driver to do, and the answers that it expects.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use super::output_queue::{Missing, OutputOutcome};
use super::{index::AssignmentEpoch, record::Destination};
pub use crate::model::FailedRecord;
use crate::{
    kafka::{FetchPlan, ShareAcks},
    model::{
        FetchPosition, Output, PauseChange, Pauses, Problem, ProgressMap, ResumeOffset,
        SessionNotes, Tenure, TopicId, TopicIdPartition, TopicPartition,
    },
    session::api::{Batch, Event, Notice, Start},
};

/// The partitions that a session should own.
pub type TargetAssignment = BTreeSet<TopicIdPartition>;

/// Matches an answer to its [`Action::ResolveStartOffsets`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestId(pub(super) u64);

#[derive(Debug)]
pub enum Action {
    Deliver(Batch),
    /// With the id of the Confirm that its partitions wait for.
    Assigned(Vec<Start>, Option<u64>),
    Revoked {
        partitions: Vec<TopicPartition>,
        lost: bool,
    },
    Notify(Notice),
    /// Any other event for the client.
    Send(Event),
    /// Fetch from here, or stop. Records that were fetched before must not arrive afterwards.
    Fetch(TopicPartition, Option<FetchStart>),
    /// Answer with `on_start_offsets`.
    ResolveStartOffsets(RequestId, TargetAssignment),
    /// Answer with `on_log_start_offset`.
    FindLogStartOffset(AssignmentEpoch, TopicPartition),
    /// Answer with `on_chosen_starts`, which takes the same id.
    CheckChosenStarts(u64, BTreeMap<TopicIdPartition, ResumeOffset>),
    /// Answer with `on_group_outages`.
    FindGroupOutages,
    /// Answer with `on_commit_result`.
    Commit(Vec<Commit>),
    /// Answer with `on_forwarded`.
    Forward(Destination, Vec<FailedRecord>),
    /// The outputs of each ack. Answer with `on_outputs_written`.
    Produce(Vec<Vec<Output>>),
    /// Drop all that has settled a record since the last commit. A write under way is not dropped.
    AbortTransaction,
    Queue(QueueRequest),
    /// The last action.
    End(Result<(), Problem>),
}

/// Each broker has at most one Fetch or Acknowledge under way. Brokers are named by their ids.
#[derive(Debug)]
pub enum QueueRequest {
    /// Answer with `on_leaders`.
    FindLeaders(Vec<TopicIdPartition>),
    /// Answer with `on_share_fetched`, and then with `on_locked` for each offset that was acquired.
    Fetch(i32, FetchPlan),
    /// Answer with `on_acknowledged`.
    Acknowledge(i32, ShareAcks),
    /// Answer with `on_surveyed`.
    Survey(Vec<TopicPartition>),
}

#[derive(Clone, Copy, Debug)]
pub struct FetchStart {
    pub topic_id: Option<TopicId>,
    pub position: FetchPosition,
    /// Set if it was looked up a moment ago.
    pub end_offset: Option<i64>,
    /// The partition has not been fetched since it was assigned, or moved by a Seek.
    pub is_first: bool,
}

/// Where a newly assigned partition begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StartOffset {
    pub partition: TopicIdPartition,
    pub position: FetchPosition,
    pub end_offset: i64,
    pub high_watermark: i64,
    /// Whether `position` is the group's committed offset.
    pub is_committed: bool,
    pub progress: ProgressMap,
    /// From its own commit.
    pub pauses: Pauses,
    /// From all the group's commits.
    pub group_pause: Option<Arc<PauseChange>>,
    /// Its commit says that the last owner's circuit was open.
    pub was_in_outage: bool,
    /// Set if the handover of the client's last session counts.
    pub tenure: Option<Tenure>,
    pub notice: Option<Notice>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub partition: TopicIdPartition,
    pub position: FetchPosition,
    pub progress: ProgressMap,
    pub notes: SessionNotes,
    pub pauses: Pauses,
    pub tenure: Option<Tenure>,
    /// The session is giving the partition up.
    pub is_final: bool,
}

#[derive(Clone, Debug)]
pub enum CommitFailure {
    Retriable(String),
    Permanent(Problem),
    /// Of a transaction: a progress map does not fit.
    TooManyGaps,
    /// Its outputs cannot be written again.
    TransactionLost(String),
}

#[derive(Clone, Debug)]
pub enum ForwardOutcome {
    Stored,
    /// The record is a dead letter, and was read from its own dead-letter topic.
    AlreadyStored,
    /// With the cause. It may be stored all the same.
    Failed(String),
    /// A transaction has no room for it yet, which is no failure.
    Deferred,
}

/// In the order in which they must be performed.
#[derive(Default)]
pub struct Actions(Vec<Action>);

impl Actions {
    pub fn push(&mut self, action: Action) {
        self.0.push(action);
    }

    pub fn send(&mut self, event: Event) {
        self.push(Action::Send(event));
    }

    pub fn notify(&mut self, notice: Notice) {
        self.push(Action::Notify(notice));
    }

    pub fn notify_all(&mut self, notices: impl IntoIterator<Item = Notice>) {
        self.0.extend(notices.into_iter().map(Action::Notify));
    }

    pub fn append(&mut self, mut later: Self) {
        self.0.append(&mut later.0);
    }

    /// A success is answered only if the command has an id.
    pub fn reply(&mut self, command_id: String, outcome: Result<(), Problem>) {
        self.reply_with_ignored(command_id, outcome.map(|()| Vec::new()));
    }

    pub fn reply_with_ignored(&mut self, command_id: String, outcome: Result<Vec<u64>, Problem>) {
        if !command_id.is_empty() || outcome.is_err() {
            self.send(Event::Reply {
                command_id,
                problem: outcome.as_ref().err().cloned(),
                ignored_ids: outcome.unwrap_or_default(),
            });
        }
    }

    pub fn batches(&mut self) -> impl Iterator<Item = &mut Batch> {
        self.0.iter_mut().filter_map(|action| match action {
            Action::Deliver(batch) => Some(batch),
            _ => None,
        })
    }

    pub fn take(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.0)
    }
}
