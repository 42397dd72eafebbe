//! The dead letter of a skipped record: what it holds, and where the caller may have it written.

use super::Target;
use crate::{
    access::{
        Action::{Consume, Produce},
        Kind::Topic,
    },
    groups::{GroupSnapshot, is_of_retry_topic},
    model::{
        FailedRecord, Problem, Reason, Record, TopicName, reserved_topic, retry_record, topic_name,
    },
    operator::messages::{Pending, skip_cause},
};

impl Target<'_> {
    /// A record of the retry topic is dead-lettered as it was first read.
    pub(super) fn failed(
        &self,
        record: Option<Record>,
        pending: &Pending,
        snapshot: &GroupSnapshot,
    ) -> Result<FailedRecord, Problem> {
        self.logged.clone()?;
        let record = record.ok_or_else(|| {
            Problem::invalid(
                "dead_letter",
                "the log has no record there that can be copied",
            )
        })?;
        let commit = snapshot.commits.get(&self.partition.name);
        let of_retry_topic = commit.filter(|stored| is_of_retry_topic(stored));
        let (partition, offset, record) =
            match of_retry_topic.and_then(|_| retry_record::read(&record, self.group).ok()) {
                Some(retry) => (retry.origin.partition, retry.origin.offset, retry.record),
                None => (self.partition.clone(), self.offset, record),
            };
        Ok(FailedRecord {
            partition,
            offset,
            record,
            attempts: pending.attempts,
            reason: Default::default(),
            due_ms: None,
        })
    }

    /// A reason that is withheld from the caller goes only to the session's own dead-letter topic,
    /// and only if the caller cannot read it there.
    pub(super) fn dead_letter_reason(&self, pending: &Pending, topic: &str) -> String {
        let is_withheld = !pending.withheld_reason.is_empty();
        let is_own = own_topic(pending) == topic;
        let last_nack = if is_withheld && is_own && !self.caller.may(Consume, Topic, topic) {
            &pending.withheld_reason
        } else {
            &pending.last_nack_reason
        };
        let skipped = format!("skipped {}", skip_cause(self.caller, self.reason));
        if last_nack.is_empty() {
            skipped
        } else {
            format!("{skipped}\n{last_nack}")
        }
    }

    /// A copy must not let the caller read a record that it could not read before.
    pub(super) fn dead_letter_topic(
        &self,
        named: &str,
        failed: &FailedRecord,
        pending: &Pending,
    ) -> Result<TopicName, Problem> {
        let own = own_topic(pending);
        let is_own = named.is_empty() || named == own;
        if is_own && own.is_empty() {
            return Err(no_dead_letter_topic(
                "its session has none that the caller may see",
            ));
        }
        let name = topic_name("dead_letter_topic", if is_own { own } else { named })?;
        let sources = [&self.partition.name.topic, &failed.partition.name.topic];
        if sources.contains(&&name) {
            return Err(Problem::invalid(
                "dead_letter_topic",
                "the record is from that topic",
            ));
        }
        if !is_own {
            self.caller.require(Produce, Topic, &name)?;
        }
        if !is_own || self.caller.may(Consume, Topic, &name) {
            self.caller.require_all_topics(
                Consume,
                // No grant's pattern takes a reserved topic, and the record's origin is in the list.
                (sources.into_iter())
                    .filter(|&topic| topic == sources[1] || !reserved_topic::is_reserved(topic)),
                "the record has been in",
            )?;
        }
        Ok(name)
    }
}

/// The dead-letter topic of the record's session. Empty if there is none that the caller may see.
fn own_topic(pending: &Pending) -> &str {
    let owner = pending.owner.as_ref();
    (owner.and_then(|owner| owner.dead_letter_topic.as_deref())).unwrap_or_default()
}

pub(super) fn no_dead_letter_topic(cause: &str) -> Problem {
    Reason::NoDeadLetterTopic.because(format!("name a dead-letter topic, since {cause}"))
}
