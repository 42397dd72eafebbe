//! A set of topics, and the difference between two.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{EitherOrBoth, Itertools};

use crate::model::{Problem, Reason, Topic, TopicId, TopicName, TopicPartition};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog(BTreeMap<TopicName, Topic>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Created(Topic),
    Changed(Topic),
    Deleted(Topic),
}

impl Catalog {
    pub fn get(&self, name: &str) -> Option<&Topic> {
        self.0.get(name)
    }

    /// The topic, if it has this partition.
    pub fn topic_of(&self, partition: &TopicPartition) -> Option<&Topic> {
        (self.get(&partition.topic)).filter(|topic| partition.index < topic.partition_count)
    }

    /// The topic, or what to tell a caller who names a partition that does not exist.
    pub fn require(&self, partition: &TopicPartition) -> Result<&Topic, Problem> {
        let TopicPartition { topic: name, index } = partition;
        match self.get(name) {
            Some(topic) if *index < topic.partition_count => Ok(topic),
            Some(topic) => Err(topic.lacks(*index)),
            None => Err(Reason::TopicNotFound.because(format!("topic {name} does not exist"))),
        }
    }

    pub fn require_all(&self, partitions: &BTreeSet<TopicPartition>) -> Result<(), Problem> {
        (partitions.iter()).try_for_each(|partition| self.require(partition).map(drop))
    }

    /// Whether the topic is here, and has not been recreated since it had `id`.
    pub fn has(&self, name: &str, id: Option<TopicId>) -> bool {
        (self.get(name)).is_some_and(|topic| !TopicId::differ(topic.id, id))
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Topic> {
        self.0.remove(name)
    }

    /// Sorted by name.
    pub fn topics(&self) -> impl Iterator<Item = &Topic> + Clone {
        self.0.values()
    }

    pub fn partitions(&self) -> impl Iterator<Item = TopicPartition> {
        self.topics().flat_map(Topic::partitions)
    }

    pub fn select(&self, wanted: impl Fn(&Topic) -> bool) -> Self {
        self.topics()
            .filter(|topic| wanted(topic))
            .cloned()
            .collect()
    }

    /// What turns this into `next`. A reused name is deleted, then created.
    pub fn changes_to(&self, next: &Self) -> Vec<Change> {
        let mut changes = Vec::new();
        for pair in (self.topics()).merge_join_by(next.topics(), |a, b| a.name.cmp(&b.name)) {
            match pair {
                EitherOrBoth::Both(old, new) if old == new => {}
                EitherOrBoth::Both(old, new) if !TopicId::differ(old.id, new.id) => {
                    changes.push(Change::Changed(new.clone()));
                }
                gone_or_new => {
                    let (old, new) = gone_or_new.left_and_right();
                    changes.extend(old.cloned().map(Change::Deleted));
                    changes.extend(new.cloned().map(Change::Created));
                }
            }
        }
        changes
    }
}

impl FromIterator<Topic> for Catalog {
    fn from_iter<I: IntoIterator<Item = Topic>>(topics: I) -> Self {
        Self(
            topics
                .into_iter()
                .map(|topic| (topic.name.clone(), topic))
                .collect(),
        )
    }
}

impl Extend<Topic> for Catalog {
    fn extend<I: IntoIterator<Item = Topic>>(&mut self, topics: I) {
        self.0
            .extend(topics.into_iter().map(|topic| (topic.name.clone(), topic)));
    }
}

#[cfg(test)]
pub(crate) fn topic(name: &str, id: u128, partition_count: i32) -> Topic {
    Topic {
        name: name.into(),
        id: TopicId::new(id),
        partition_count,
        replication_factor: 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_tell_growth_from_a_reused_name() {
        let old = [
            topic("gone", 1, 1),
            topic("grown", 2, 1),
            topic("reused", 3, 1),
        ];
        let new = [
            topic("grown", 2, 4),
            topic("new", 4, 1),
            topic("reused", 5, 1),
        ];
        let same = [topic("same", 6, 1)];
        let catalog = |topics: &[Topic]| topics.iter().chain(&same).cloned().collect::<Catalog>();
        assert_eq!(
            catalog(&old).changes_to(&catalog(&new)),
            [
                Change::Deleted(old[0].clone()),
                Change::Changed(new[0].clone()),
                Change::Created(new[1].clone()),
                Change::Deleted(old[2].clone()),
                Change::Created(new[2].clone()),
            ]
        );
    }
}
