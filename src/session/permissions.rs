//! The rights that a session needs.

use crate::{
    access::{
        Action::{Consume, Describe, Produce},
        Caller,
        Kind::{Group, Topic},
        rights_changed,
    },
    model::{AclFilter, Output, Problem, TopicName},
    session::{
        api::{Source, Spec},
        subscription::Subscription,
    },
};

/// What a session writes to, which no command changes.
pub struct SessionPermissions {
    pub caller: Caller,
    /// For a broadcast, its prefix.
    group: Option<String>,
    peeked_group: Option<String>,
    dead_letter_topic: Option<TopicName>,
    retry_topic: Option<TopicName>,
}

impl SessionPermissions {
    pub fn new(caller: Caller, spec: &Spec) -> Self {
        Self {
            caller,
            group: spec.kind.lasting_name().map(str::to_owned),
            peeked_group: spec.peeked_group.clone(),
            // The right to consume as the group covers the topics with the group's reserved names.
            dead_letter_topic: (spec.dead_letter_topic.clone())
                .filter(|topic| !spec.is_reserved_for_group(topic)),
            retry_topic: (spec.retries.topic.clone())
                .filter(|topic| !spec.is_reserved_for_group(topic)),
        }
    }

    pub fn readable(&self) -> AclFilter {
        self.caller.acl_filter(Consume, Topic)
    }

    pub fn check_outputs(&self, outputs: Vec<Output>) -> Result<Vec<Output>, Problem> {
        self.caller.require_writable("`Ack.produce`")?;
        for of_topic in outputs.chunk_by(|a, b| a.topic == b.topic) {
            self.caller.require(Produce, Topic, &of_topic[0].topic)?;
        }
        (outputs.iter()).try_for_each(|output| self.caller.require_origins(&output.record))?;
        Ok(outputs)
    }

    /// Checks every right, and keeps the source's pattern to what the caller may read.
    pub fn restrict(&self, source: Source) -> Result<Source, Problem> {
        let caller = &self.caller;
        caller.require_some(Consume, Topic)?;
        if let Some(group) = &self.group {
            caller.require(Consume, Group, group)?;
            caller.require_writable("a session with a group or a broadcast")?;
        }
        if let Some(group) = &self.peeked_group {
            caller.require(Describe, Group, group)?;
        }
        if let Some(topic) = &self.dead_letter_topic {
            caller.require(Produce, Topic, topic)?;
            caller.require_writable("a dead-letter topic")?;
        }
        if let Some(topic) = &self.retry_topic {
            caller.require(Consume, Topic, topic)?;
            caller.require(Produce, Topic, topic)?;
        }
        match source {
            Source::Topics(filter) => caller.restrict(Consume, Topic, filter).map(Source::Topics),
            Source::Partitions(listed) => {
                listed
                    .iter()
                    .try_for_each(|partition| caller.require(Consume, Topic, &partition.topic))?;
                Ok(Source::Partitions(listed))
            }
        }
    }

    /// A pattern takes up what is newly granted. Fails if the session reads what no longer is.
    pub fn update(
        &mut self,
        caller: Caller,
        subscription: &Subscription,
    ) -> Result<Source, Problem> {
        self.caller = caller;
        let source = self.restrict(subscription.source().clone())?;
        let keeps_all =
            (subscription.sources().iter()).all(|topic| self.caller.may(Consume, Topic, topic));
        keeps_all.then_some(source).ok_or_else(rights_changed)
    }
}
