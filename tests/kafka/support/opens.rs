//! Short ways to write requests.

use std::time::Duration;

use super::{
    Command,
    v1::{self, open::Membership, position::At},
};

pub fn names(topics: &[&str]) -> v1::TopicFilter {
    v1::TopicFilter {
        names: topics.iter().map(|topic| topic.to_string()).collect(),
        ..Default::default()
    }
}

pub fn matching(pattern: &str) -> v1::TopicFilter {
    v1::TopicFilter {
        pattern: pattern.into(),
        ..Default::default()
    }
}

pub fn listed(topic: &str, partitions: &[i32]) -> Vec<v1::TopicPartition> {
    let one = |&index| v1::TopicPartition {
        topic: topic.into(),
        partition: Some(index),
    };
    partitions.iter().map(one).collect()
}

pub fn offset_in(topic: &str, partition: i32, offset: i64) -> v1::PartitionOffset {
    v1::PartitionOffset {
        topic: topic.into(),
        partition: Some(partition),
        offset: Some(offset),
        ..Default::default()
    }
}

pub fn of_topic(topic: &str) -> v1::Open {
    v1::Open::default().with(|open| open.topics = Some(names(&[topic])))
}

/// Every topic whose name starts so.
pub fn of_prefix(prefix: &str) -> v1::Open {
    v1::Open::default().with(|open| open.topics = Some(matching(&format!("{prefix}.*"))))
}

pub fn of_partitions(topic: &str, partitions: &[i32]) -> v1::Open {
    v1::Open::default().with(|open| open.partitions = listed(topic, partitions))
}

pub fn millis(millis: u64) -> Option<prost_types::Duration> {
    Duration::from_millis(millis).try_into().ok()
}

/// With no partitions, all.
pub fn pause(partitions: Vec<v1::TopicPartition>) -> Command {
    let all = partitions.is_empty();
    Command::Pause(v1::Pause { partitions, all })
}

pub fn resume(partitions: Vec<v1::TopicPartition>) -> Command {
    let all = partitions.is_empty();
    Command::Resume(v1::Resume { partitions, all })
}

pub trait OpenExt: Sized {
    fn with(self, change: impl FnOnce(&mut v1::Open)) -> v1::Open;

    fn in_group(self, id: &str) -> v1::Open {
        self.in_group_by(id, v1::Assignor::Unspecified)
    }

    fn in_group_by(self, id: &str, assignor: v1::Assignor) -> v1::Open {
        let id = id.into();
        let assignor = assignor.into();
        self.with(|open| {
            open.membership = Some(Membership::Group(v1::GroupMembership {
                id,
                assignor,
                instance_id: String::new(),
            }))
        })
    }

    /// For a session with a group.
    fn with_instance_id(self, instance_id: &str) -> v1::Open {
        self.with(|open| match &mut open.membership {
            Some(Membership::Group(group)) => group.instance_id = instance_id.into(),
            _ => panic!("only a group has static members"),
        })
    }

    /// An empty one is a client's first.
    fn taking_over(self, takeover: v1::Takeover) -> v1::Open {
        self.with(|open| open.takeover = Some(takeover))
    }

    fn broadcast(self, prefix: &str) -> v1::Open {
        let prefix = prefix.into();
        self.with(|open| open.membership = Some(Membership::Broadcast(v1::Broadcast { prefix })))
    }

    fn in_queue(self, id: &str) -> v1::Open {
        let id = id.into();
        self.with(|open| open.membership = Some(Membership::Queue(v1::Queue { id })))
    }

    fn transactional(self) -> v1::Open {
        self.with(|open| open.transactional = true)
    }

    fn with_dead_letters(self, max_attempts: u32, topic: &str) -> v1::Open {
        self.with_retries(|policy| {
            policy.max_attempts = max_attempts;
            policy.dead_letter_topic = topic.into();
        })
    }

    /// In milliseconds.
    fn with_backoff(self, steps: &[u64]) -> v1::Open {
        self.with_retries(|policy| {
            policy.backoff = steps.iter().copied().flat_map(millis).collect()
        })
    }

    fn with_retry_topic(self, topic: &str) -> v1::Open {
        self.with_retries(|policy| policy.retry_topic = topic.into())
    }

    fn with_retries(self, change: impl FnOnce(&mut v1::RetryPolicy)) -> v1::Open {
        self.with(|open| change(open.retry.get_or_insert_default()))
    }

    fn starting(self, at: At) -> v1::Open {
        self.with(|open| open.start = Some(v1::Position { at: Some(at) }))
    }

    fn at_earliest(self) -> v1::Open {
        self.starting(At::Earliest(true))
    }

    fn at_latest(self) -> v1::Open {
        self.starting(At::Latest(true))
    }

    fn filtered(self, change: impl FnOnce(&mut v1::RecordFilter)) -> v1::Open {
        self.with(|open| change(open.filter.get_or_insert_default()))
    }

    fn for_key(self, key: &str) -> v1::Open {
        self.filtered(|filter| filter.keys.push(key.into()))
    }

    fn where_field(self, pointer: &str, value: &str) -> v1::Open {
        let (pointer, values) = (pointer.into(), vec![value.into()]);
        self.filtered(|filter| filter.fields.push(v1::FieldCondition { pointer, values }))
    }

    fn decoded(self) -> v1::Open {
        self.with(|open| open.decode = true)
    }

    fn to_the_end(self) -> v1::Open {
        self.with(|open| open.stop_at_end = true)
    }

    fn windowed(self, change: impl FnOnce(&mut v1::Window)) -> v1::Open {
        self.with(|open| change(open.window.get_or_insert_default()))
    }
}

impl OpenExt for v1::Open {
    fn with(mut self, change: impl FnOnce(&mut v1::Open)) -> v1::Open {
        change(&mut self);
        self
    }
}
