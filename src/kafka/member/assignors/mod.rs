//! Divides partitions among the members of a classic group, which is the leader's job. No I/O.
//!
//! Invariant: whatever the members claim, a partition goes to one of its subscribers at most.

mod balance;
mod sticky;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    kafka::codec::MemberSubscription,
    model::{Assignor, TopicName, TopicPartition},
};

#[derive(Clone, Debug)]
pub struct Candidate {
    pub member_id: String,
    pub instance_id: Option<String>,
    pub subscription: MemberSubscription,
}

/// A topic that exists and that somebody reads.
struct Topic<'a> {
    name: &'a TopicName,
    partition_count: i32,
    /// Places in the order of members, ascending. Never empty.
    subscribers: Vec<usize>,
}

impl Topic<'_> {
    fn partitions(&self) -> impl Iterator<Item = TopicPartition> {
        (0..self.partition_count).map(|index| TopicPartition::new(self.name.clone(), index))
    }
}

/// One result for each candidate, in the same order. `partition_count` gives 0 for a missing topic.
pub fn assign(
    assignor: Assignor,
    candidates: &[Candidate],
    partition_count: &dyn Fn(&str) -> i32,
) -> Vec<BTreeSet<TopicPartition>> {
    let order = javas_order(candidates);
    let members = Vec::from_iter(order.iter().map(|&at| &candidates[at].subscription));
    let topics = topics(&members, partition_count);
    let owners = match assignor {
        Assignor::Range => range(&topics),
        Assignor::RoundRobin => round_robin(&topics),
        // No member leads a group of KIP-848, so any valid result will do for that.
        Assignor::CooperativeSticky | Assignor::Broker => sticky::assign(&members, &topics),
    };
    let mut results = vec![BTreeSet::new(); candidates.len()];
    for (member, partition) in owners {
        results[order[member]].insert(partition);
    }
    results
}

/// Static members come first, by instance id, so that a restart moves none of their partitions.
fn javas_order(candidates: &[Candidate]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..candidates.len());
    order.sort_by_cached_key(|&at| {
        let candidate = &candidates[at];
        let instance_id = candidate.instance_id.as_ref();
        let id = instance_id.unwrap_or(&candidate.member_id);
        (instance_id.is_none(), Vec::from_iter(id.encode_utf16()))
    });
    order
}

/// Sorted by name.
fn topics<'a>(
    members: &[&'a MemberSubscription],
    partition_count: &dyn Fn(&str) -> i32,
) -> Vec<Topic<'a>> {
    let mut subscribers = BTreeMap::<_, Vec<_>>::new();
    for (member, subscription) in members.iter().enumerate() {
        for name in &subscription.topics {
            subscribers.entry(name).or_default().push(member);
        }
    }
    let topics = subscribers.into_iter().map(|(name, subscribers)| Topic {
        name,
        partition_count: partition_count(name),
        subscribers,
    });
    topics.filter(|topic| topic.partition_count > 0).collect()
}

/// Cuts each topic into consecutive runs, of which the first are longer by one.
fn range(topics: &[Topic]) -> Vec<(usize, TopicPartition)> {
    let mut owners = Vec::new();
    for topic in topics {
        let count = usize::try_from(topic.partition_count).unwrap_or(0);
        let readers = topic.subscribers.len();
        let runs = topic
            .subscribers
            .iter()
            .enumerate()
            .flat_map(|(at, &member)| {
                std::iter::repeat_n(member, count / readers + usize::from(at < count % readers))
            });
        owners.extend(runs.zip(topic.partitions()));
    }
    owners
}

/// Deals all partitions in turn, passing over the members that do not read the topic.
fn round_robin(topics: &[Topic]) -> Vec<(usize, TopicPartition)> {
    let mut owners = Vec::<(usize, _)>::new();
    for topic in topics {
        let next = owners.last().map_or(0, |&(member, _)| member + 1);
        let passed = topic.subscribers.partition_point(|&member| member < next);
        let turns = topic.subscribers.iter().copied().cycle().skip(passed);
        owners.extend(turns.zip(topic.partitions()));
    }
    owners
}
