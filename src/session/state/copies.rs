//! Tells a session's own retries, and other groups' retries and dead letters, from new records.
//!
//! Invariant: a copy is passed over only if the session also reads the record that it is a copy of.

use std::collections::BTreeSet;

use crate::{
    model::{Filter, Provenance, Reason, Record, TopicName, TopicPartition},
    session::api::Notice,
};

/// What a session reads, and why.
#[derive(Clone, Debug, Default)]
pub struct ReadScope {
    pub group: Option<String>,
    pub source: Filter,
    /// The retry topic that the session names, which its pattern never takes.
    pub named_retry_topic: Option<TopicName>,
    /// All of the group's, including that one.
    pub retry_topics: BTreeSet<TopicName>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Lineage {
    New,
    /// It is in a topic that the session has yet to learn is its group's retry topic.
    OwnRetry,
    OtherGroupsCopy,
}

#[derive(Default)]
pub struct Copies {
    pub scope: ReadScope,
    has_notified: bool,
}

impl Copies {
    /// A quick test. If it is false, the record's lineage is [`Lineage::New`].
    #[inline]
    pub fn may_be_copy(&self, record: &Record) -> bool {
        self.scope.source.has_pattern() && Provenance::is_possible(record)
    }

    /// Whether the client asked for the topic's records, and not only for its group's retries.
    pub fn is_source(&self, topic: &TopicName) -> bool {
        self.scope.source.matches(topic) && self.scope.named_retry_topic.as_ref() != Some(topic)
    }

    pub fn lineage(&self, topic: &str, record: &Record) -> Lineage {
        let ReadScope {
            group,
            source,
            retry_topics,
            ..
        } = &self.scope;
        if !self.may_be_copy(record) || source.names().contains(topic) {
            return Lineage::New;
        }
        let Some(copy) = Provenance::of(record, topic) else {
            return Lineage::New;
        };
        let is_own = group.is_some() && copy.group == *group;
        if is_own && copy.is_retry {
            Lineage::OwnRetry
        } else if !is_own && (source.matches(&copy.origin) || retry_topics.contains(&*copy.origin))
        {
            Lineage::OtherGroupsCopy
        } else {
            Lineage::New
        }
    }

    /// For another group's copy that is passed over. Only the session's first one has a notice.
    pub fn notice(&mut self, partition: &TopicPartition, offset: i64) -> Option<Notice> {
        let is_first = !std::mem::replace(&mut self.has_notified, true);
        is_first.then(|| {
            let problem = Reason::ForeignRecord.because(format!(
                "offset {offset} of {partition} is passed over, since it is another group's retry or \
                 dead letter of a record that this session reads too; others like it get no notice. \
                 To receive them, name their topic"
            ));
            Notice::on_partition(partition, Some(offset), problem)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::FetchPosition;

    fn lineage(pattern: &str, names: &[&str], topic: &str, (kind, group): (&str, &str)) -> Lineage {
        let names = names.iter().map(|&name| name.into()).collect();
        let mut copies = Copies::default();
        copies.scope.group = Some("ours".into());
        copies.scope.source = Filter::new("", names, pattern, "", false).unwrap();
        let headers = [
            ("format", "1"),
            ("topic", "orders"),
            ("group", group),
            ("destination", "orders-failed"),
        ];
        let headers = headers.map(|(name, value)| (format!("topicwire.{kind}.{name}"), value));
        let headers = headers
            .each_ref()
            .map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
        copies.lineage(
            topic,
            &Record::new(FetchPosition::at(0), None, None, None, &headers),
        )
    }

    #[test]
    fn a_copy_is_passed_over_only_if_all_four_conditions_hold() {
        use Lineage::*;
        for theirs in [("retry", "theirs"), ("dlq", "theirs")] {
            assert_eq!(
                lineage("orders.*", &[], "orders-failed", theirs),
                OtherGroupsCopy
            );
            assert_eq!(
                lineage(".*-failed", &["orders"], "orders-failed", theirs),
                OtherGroupsCopy
            );
            assert_eq!(lineage("orders.*", &[], "orders", theirs), New);
            assert_eq!(
                lineage("orders.*", &["orders-failed"], "orders-failed", theirs),
                New
            );
            assert_eq!(lineage(".*-failed", &[], "orders-failed", theirs), New);
        }
        assert_eq!(
            lineage("orders.*", &[], "orders-failed", ("dlq", "ours")),
            New
        );
        assert_eq!(
            lineage("orders.*", &[], "orders-failed", ("retry", "ours")),
            OwnRetry
        );
    }
}
