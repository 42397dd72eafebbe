//! The rights that a session needs.

use super::{Source, Spec};
use crate::{
    access::{
        Action::{Consume, Produce},
        Caller,
        Kind::{Group, Topic},
    },
    groups::broadcast,
    model::{Problem, TopicName},
};

/// What a session writes to, which no command changes.
pub struct Warrant {
    pub caller: Caller,
    /// For a broadcast, its prefix.
    group: Option<String>,
    dead_letter_topic: Option<TopicName>,
}

impl Warrant {
    pub fn new(caller: Caller, spec: &Spec) -> Self {
        let prefix = spec.broadcast.as_deref().and_then(broadcast::prefix_of);
        Self {
            caller,
            group: prefix.or(spec.group_id()).map(str::to_owned),
            dead_letter_topic: spec.dead_letter_topic().cloned(),
        }
    }

    /// Checks every right, and keeps the source's pattern to what the caller may read.
    pub fn restrict(&self, source: Source) -> Result<Source, Problem> {
        let caller = &self.caller;
        caller.require_some(Consume, Topic)?;
        if let Some(group) = &self.group {
            caller.require(Consume, Group, group)?;
            caller.require_writable("a session with a group or a broadcast")?;
        }
        if let Some(topic) = &self.dead_letter_topic {
            caller.require(Produce, Topic, topic)?;
            caller.require_writable("a dead-letter topic")?;
        }
        match source {
            Source::Topics(filter) => caller.restrict(Consume, Topic, filter).map(Source::Topics),
            Source::Partitions(listed) => {
                listed
                    .iter()
                    .try_for_each(|it| caller.require(Consume, Topic, &it.topic))?;
                Ok(Source::Partitions(listed))
            }
        }
    }

    pub fn may_read(&self, topic: &str) -> bool {
        self.caller.may(Consume, Topic, topic)
    }

    pub fn commits(&self) -> bool {
        self.group.is_some()
    }
}
