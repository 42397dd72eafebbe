//! Tells a group's own retries, and all other retries and dead letters, from new records.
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
    /// Another group's retry, or any dead letter, of a record that the session reads too.
    Copy,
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
        if copy.is_retry && group.is_some() && copy.group == *group {
            Lineage::OwnRetry
        } else if source.matches(&copy.origin) || retry_topics.contains(&*copy.origin) {
            Lineage::Copy
        } else {
            Lineage::New
        }
    }

    /// For a copy that is passed over. Only the session's first one has a notice.
    pub fn notice(&mut self, partition: &TopicPartition, offset: i64) -> Option<Notice> {
        let is_first = !std::mem::replace(&mut self.has_notified, true);
        is_first.then(|| {
            let problem = Reason::ForeignRecord.because(format!(
                "offset {offset} of {partition} is passed over, since it is a retry or \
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
    fn a_copy_is_passed_over_only_where_a_pattern_finds_it_beside_its_origin() {
        use Lineage::*;
        for copy in [("retry", "theirs"), ("dlq", "theirs"), ("dlq", "ours")] {
            assert_eq!(lineage("orders.*", &[], "orders-failed", copy), Copy);
            assert_eq!(
                lineage(".*-failed", &["orders"], "orders-failed", copy),
                Copy
            );
            assert_eq!(lineage("orders.*", &[], "orders", copy), New);
            assert_eq!(
                lineage("orders.*", &["orders-failed"], "orders-failed", copy),
                New
            );
            assert_eq!(lineage(".*-failed", &[], "orders-failed", copy), New);
        }
        assert_eq!(
            lineage("orders.*", &[], "orders-failed", ("retry", "ours")),
            OwnRetry
        );
    }
}
