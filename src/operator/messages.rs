//! The commands that an instance takes for its sessions, and its answers.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    access::{Action::Administer, Caller, Kind},
    model::{
        LoggedRecord, Pause, PauseChange, Problem, TopicIdPartition, TopicName, TopicPartition,
    },
    session::{RecordStage, Summary},
};

/// The caller's name is cut to this length, because every commit of a paused partition holds it.
const CALLER_BYTES: usize = 100;

#[derive(Clone, Debug)]
pub struct RecordQuery {
    pub group: String,
    pub partition: TopicIdPartition,
    /// Unset to ask for the oldest record that is not settled.
    pub offset: Option<i64>,
    pub logged: Option<LoggedRecord>,
    /// If this is set, the owner also settles the record.
    pub skip_reason: Option<String>,
}

/// The record, or why it is not pending.
pub type RecordAnswer = Result<Box<Pending>, String>;

/// A record that is not settled.
pub struct Pending {
    pub query: RecordQuery,
    pub offset: i64,
    pub stage: RecordStage,
    pub attempts: u32,
    /// Empty if there is none, or if the caller may not read it.
    pub last_nack_reason: String,
    /// The last nack's reason if the caller may not read it. Only a dead letter may hold it.
    pub withheld_reason: String,
    /// Unset if the group is stopped.
    pub owner: Option<FleetSession>,
}

/// A session on any instance, without what the caller may not see.
pub struct FleetSession {
    pub id: String,
    pub dead_letter_topic: Option<TopicName>,
    pub details: Details,
}

pub enum Details {
    /// The session's summary, and the name of this instance.
    Local(Box<Summary>, String),
    /// A peer's encoded description of its session, which is only passed on to the caller.
    Relayed(Vec<u8>),
}

/// Times are in milliseconds since 1970.
#[derive(Debug, Default)]
pub struct PauseCommand {
    pub group: String,
    /// Empty for the whole group.
    pub partitions: BTreeSet<TopicPartition>,
    /// Orders the command among the group's others. [`super::Operator::set_pause`] sets it.
    pub at_ms: i64,
    pub is_resume: bool,
    pub end_ms: Option<i64>,
    pub reason: String,
}

#[derive(Debug)]
pub struct EndCommand {
    pub session_id: String,
    pub dry_run: bool,
}

impl PauseCommand {
    pub fn check_rights(&self, caller: &Caller) -> Result<(), Problem> {
        caller.require(Administer, Kind::Group, &self.group)?;
        (self.partitions.iter())
            .try_for_each(|it| caller.require(Administer, Kind::Topic, &it.topic))
    }

    pub(super) fn change(&self, caller: &Caller) -> Arc<PauseChange> {
        let name = caller.name();
        Arc::new(PauseChange {
            at_ms: self.at_ms,
            is_for_group: self.partitions.is_empty(),
            pause: (!self.is_resume).then(|| Pause {
                caller: name[..name.floor_char_boundary(CALLER_BYTES)].to_owned(),
                reason: self.reason.clone(),
                end_ms: self.end_ms,
            }),
        })
    }
}

/// The words that follow "skipped" in a notice or a dead letter.
pub(super) fn skip_cause(caller: &Caller, reason: &str) -> String {
    match reason {
        "" => format!("by {}", caller.name()),
        _ => format!("by {}: {reason}", caller.name()),
    }
}
