//! Turns Metadata responses into a catalog.
//!
//! Each listing may come from another broker, and brokers lag behind each other.
//!
//! Invariant: one stale response never deletes a topic, or brings an old id back.

use std::collections::{HashMap, HashSet};

use super::Catalog;
use crate::model::{Topic, TopicId, TopicName};

#[derive(Default)]
pub struct Tracker {
    catalog: Catalog,
    /// Missing from the last listing. A second miss is a deletion.
    missed: HashSet<TopicName>,
    /// The id that a reused name had before.
    former: HashMap<TopicName, TopicId>,
}

impl Tracker {
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn has_unconfirmed_deletions(&self) -> bool {
        !self.missed.is_empty()
    }

    /// The known topics that the listing lacks, or has under another id.
    pub fn missing_from(&self, listing: &[Topic]) -> Vec<Topic> {
        let ids: HashMap<_, _> = listing
            .iter()
            .map(|topic| (&topic.name, topic.id))
            .collect();
        let is_missing =
            |known: &&Topic| (ids.get(&known.name)).is_none_or(|&id| TopicId::differ(known.id, id));
        self.catalog.topics().filter(is_missing).cloned().collect()
    }

    pub fn observe(&mut self, listing: Vec<Topic>) {
        let listed: HashSet<_> = listing.iter().map(|topic| topic.name.clone()).collect();
        let mut topics: Vec<_> = (listing.into_iter())
            .filter_map(|topic| self.merge(topic))
            .collect();
        let absent = self
            .catalog
            .topics()
            .filter(|topic| !listed.contains(&topic.name));
        let unconfirmed: Vec<_> = (absent
            .filter(|topic| !self.missed.contains(&topic.name))
            .cloned())
        .collect();
        self.missed = unconfirmed.iter().map(|topic| topic.name.clone()).collect();
        topics.extend(unconfirmed);
        self.catalog = topics.into_iter().collect();
        self.former
            .retain(|name, _| self.catalog.get(name).is_some());
    }

    fn merge(&mut self, topic: Topic) -> Option<Topic> {
        let known = self.catalog.get(&topic.name);
        let id = topic.id;
        if topic.partition_count == 0 || id.is_some() && id == self.former.get(&topic.name).copied()
        {
            return known.cloned();
        }
        match known {
            Some(known) if TopicId::differ(known.id, id) => {
                self.former
                    .extend(known.id.map(|id| (topic.name.clone(), id)));
            }
            // A topic that keeps its id never loses partitions.
            Some(known) if id.is_some() && known.partition_count > topic.partition_count => {
                return Some(known.clone());
            }
            _ => {}
        }
        Some(topic)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topics::topic;

    fn refresh(tracker: &mut Tracker, topics: &[Topic]) -> Vec<Topic> {
        tracker.observe(topics.into());
        tracker.catalog().topics().cloned().collect()
    }

    #[test]
    fn only_two_misses_in_a_row_are_a_deletion() {
        let mut tracker = Tracker::default();
        let there = [topic("a", 1, 1)];
        refresh(&mut tracker, &there);
        assert_eq!(refresh(&mut tracker, &[]), there);
        refresh(&mut tracker, &there);
        assert_eq!(refresh(&mut tracker, &[]), there);
        assert_eq!(refresh(&mut tracker, &[]), []);
    }

    #[test]
    fn a_lagging_broker_undoes_neither_growth_nor_a_new_id() {
        let mut tracker = Tracker::default();
        refresh(&mut tracker, &[topic("a", 1, 1), topic("b", 2, 3)]);
        let now = [topic("a", 1, 4), topic("b", 3, 1)];
        assert_eq!(refresh(&mut tracker, &now), now);
        assert_eq!(
            refresh(&mut tracker, &[topic("a", 1, 1), topic("b", 2, 3)]),
            now
        );
    }

    #[test]
    fn a_topic_that_cannot_be_described_stays_as_it_was() {
        let mut tracker = Tracker::default();
        let there = [topic("a", 1, 2)];
        refresh(&mut tracker, &there);
        for _ in 0..3 {
            tracker.observe(vec![topic("a", 0, 0), topic("new", 0, 0)]);
        }
        assert_eq!(tracker.catalog(), &there.into_iter().collect());
    }

    #[test]
    fn without_ids_topics_go_by_name() {
        let mut tracker = Tracker::default();
        refresh(&mut tracker, &[topic("a", 0, 3)]);
        assert_eq!(
            refresh(&mut tracker, &[topic("a", 0, 1)]),
            [topic("a", 0, 1)]
        );
    }
}
