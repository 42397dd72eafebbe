//! Which topics and partitions a session's source matches, as the cluster changes. Does no I/O.

use std::collections::{BTreeSet, HashSet};

use super::{Event, Notice, Source, Spec, machine::Wanted};
use crate::{
    model::{Filter, Partition, Problem, Reason, Topic, TopicName, limits},
    topics::{Catalog, Change},
};

pub struct Subscription {
    source: Source,
    filter: Filter,
    /// No pattern takes it.
    dead_letter_topic: Option<TopicName>,
    matched: Catalog,
    announced: bool,
    reported_missing: HashSet<TopicName>,
    gave_glob_advice: bool,
    /// Matched topics that were deleted, and have not come back.
    deleted: HashSet<TopicName>,
    /// Partitions of topics that came back, until each is placed.
    reborn: BTreeSet<Partition>,
}

/// What one look at the cluster changed.
#[derive(Default)]
pub struct Update {
    pub events: Vec<Event>,
    /// Whether anything below is set, or a topic is no longer matched.
    pub changed: bool,
    /// Topics that are new or have more partitions.
    pub grown: Vec<TopicName>,
    /// Topics that were deleted, even if their names are in use again.
    pub deleted: HashSet<TopicName>,
}

/// Refuses a manual assignment of a partition that does not exist.
pub fn check_exists(source: &Source, catalog: &Catalog) -> Result<(), Problem> {
    let Source::Partitions(partitions) = source else {
        return Ok(());
    };
    partitions
        .iter()
        .try_for_each(|it| catalog.require(it).map(drop))
}

impl Subscription {
    pub fn new(spec: &Spec) -> Self {
        Self {
            filter: filter_of(&spec.source),
            source: spec.source.clone(),
            dead_letter_topic: spec.dead_letter_topic().cloned(),
            matched: Catalog::default(),
            announced: false,
            reported_missing: HashSet::new(),
            gave_glob_advice: false,
            deleted: HashSet::new(),
            reborn: BTreeSet::new(),
        }
    }

    /// Takes effect at the next [`Subscription::update`].
    pub fn replace(&mut self, source: Source) {
        self.filter = filter_of(&source);
        self.source = source;
        self.reported_missing.clear();
        self.gave_glob_advice = false;
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn topics(&self) -> Vec<TopicName> {
        self.matched.topics().map(|t| t.name.clone()).collect()
    }

    pub fn partitions(&self) -> Wanted {
        match &self.source {
            Source::Partitions(listed) => self.among(listed),
            Source::Topics(_) => (self.matched.topics())
                .flat_map(|topic| topic.partitions().map(|partition| (partition, topic.id)))
                .collect(),
        }
    }

    /// Those of `partitions` that exist in a matched topic.
    pub fn among(&self, partitions: &BTreeSet<Partition>) -> Wanted {
        (partitions.iter())
            .filter_map(|partition| Some((partition.clone(), self.matched.topic_of(partition)?.id)))
            .collect()
    }

    pub fn is_reborn(&self, partition: &Partition) -> bool {
        self.reborn.contains(partition)
    }

    pub fn placed(&mut self, partition: &Partition) {
        self.reborn.remove(partition);
    }

    pub fn update(&mut self, catalog: &Catalog) -> Update {
        let is_spared = |name: &TopicName| self.dead_letter_topic.as_ref() == Some(name);
        let is_wanted = |it: &&Topic| self.filter.matches(&it.name) && !is_spared(&it.name);
        let matched: Catalog = match self.filter.has_pattern() {
            true => catalog.topics().filter(is_wanted).cloned().collect(),
            // Thousands of sessions do this at each change, on a cluster of thousands of topics.
            false => (self.filter.names().iter())
                .filter_map(|it| catalog.get(it))
                .filter(is_wanted)
                .cloned()
                .collect(),
        };
        let (mut update, mut notices) = (Update::default(), Vec::new());
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        for change in self.matched.changes_to(&matched) {
            update.changed = true;
            match change {
                Change::Deleted(topic) => {
                    if !catalog.has(&topic.name, topic.id) {
                        self.remember_deleted(&topic.name);
                        update.deleted.insert(topic.name.clone());
                    }
                    removed.push(topic.name);
                }
                Change::Created(topic) => {
                    if self.deleted.remove(&topic.name) {
                        self.reborn.extend(topic.partitions());
                        notices.push(Notice::recreated(&topic.name));
                    }
                    update.grown.push(topic.name.clone());
                    added.push(topic.name);
                }
                Change::Changed(topic) => update.grown.push(topic.name),
            }
        }
        self.matched = matched;
        self.reborn.retain(|p| self.matched.topic_of(p).is_some());
        let is_first = !std::mem::replace(&mut self.announced, true);
        if is_first || !added.is_empty() || !removed.is_empty() {
            update.events.push(Event::TopicsMatched { added, removed });
        }
        notices.extend(self.advice(catalog));
        update.events.extend(notices.into_iter().map(Event::Notice));
        update
    }

    fn remember_deleted(&mut self, name: &TopicName) {
        // Forgetting costs a notice at most: topic ids still place a new life correctly.
        if self.deleted.len() >= limits::LIST_ITEMS {
            self.deleted.clear();
        }
        self.deleted.insert(name.clone());
    }

    fn advice(&mut self, catalog: &Catalog) -> Vec<Notice> {
        self.reported_missing
            .retain(|name| catalog.get(name).is_none());
        let missing = (self.filter.names().iter())
            .filter(|&name| catalog.get(name).is_none())
            .filter(|&name| self.reported_missing.insert(name.clone()));
        let not_found = |name: &TopicName| {
            let message = format!("topic {name} does not exist; it is read once it is created");
            Notice::on_topic(name, Reason::TopicNotFound.because(message))
        };
        let mut notices: Vec<_> = missing.map(not_found).collect();
        if !self.gave_glob_advice
            && let Some(advice) = self.filter.glob_advice(catalog.topics().map(|t| &*t.name))
        {
            self.gave_glob_advice = true;
            notices.push(Notice::general(
                Reason::PatternLooksLikeGlob.because(advice),
            ));
        }
        notices
    }
}

fn filter_of(source: &Source) -> Filter {
    match source {
        Source::Topics(filter) => filter.clone(),
        Source::Partitions(listed) => {
            Filter::of_names(listed.iter().map(|p| p.topic.clone()).collect())
        }
    }
}
