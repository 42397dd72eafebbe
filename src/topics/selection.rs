//! The topics that a filter matches, kept current at the cost of what changed.
//!
//! Thousands of sessions follow a cluster of thousands of topics, so a new topic must not make
//! each of them match every name again.

use std::collections::BTreeSet;

use super::{Catalog, Change, View};
use crate::model::{Filter, Topic, TopicName};

pub struct TopicSelection {
    filter: Filter,
    /// Never matched, whatever the filter says.
    except: Option<TopicName>,
    /// Matched whatever the filter says.
    always: BTreeSet<TopicName>,
    matched: Catalog,
    /// Of the view that `matched` is from. Unset if the filter is newer.
    version: Option<u64>,
}

impl TopicSelection {
    pub fn new(filter: Filter, except: Option<TopicName>) -> Self {
        Self {
            filter,
            except,
            always: BTreeSet::new(),
            matched: Catalog::default(),
            version: None,
        }
    }

    /// Takes effect at the next [`TopicSelection::update`].
    pub fn set_always(&mut self, always: BTreeSet<TopicName>) {
        self.always = always;
        self.version = None;
    }

    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Takes effect at the next [`TopicSelection::update`].
    pub fn set_filter(&mut self, filter: Filter) {
        self.filter = filter;
        self.version = None;
    }

    pub fn matched(&self) -> &Catalog {
        &self.matched
    }

    /// The topics that the next [`TopicSelection::update`] with this view looks at.
    pub fn candidates<'a>(&self, view: &'a View) -> Vec<&'a Topic> {
        let catalog = &view.catalog;
        match self.version.and_then(|version| view.changed_since(version)) {
            Some(names) => names
                .into_iter()
                .filter_map(|name| catalog.get(name))
                .collect(),
            None if self.filter.has_pattern() => catalog.topics().collect(),
            None => (self.filter.names().union(&self.always))
                .filter_map(|name| catalog.get(name))
                .collect(),
        }
    }

    pub fn update(&mut self, view: &View) -> Vec<Change> {
        let is_wanted = |topic: &&Topic| {
            self.filter.matches(&topic.name) && self.except.as_ref() != Some(&topic.name)
                || self.always.contains(&topic.name)
        };
        let after: Catalog = self
            .candidates(view)
            .into_iter()
            .filter(is_wanted)
            .cloned()
            .collect();
        let changed = self.version.replace(view.version);
        let before = match changed.and_then(|version| view.changed_since(version)) {
            Some(names) => names
                .into_iter()
                .filter_map(|name| self.matched.remove(name))
                .collect(),
            None => std::mem::take(&mut self.matched),
        };
        self.matched.extend(after.topics().cloned());
        before.changes_to(&after)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use super::*;
    use crate::{model::AclFilter, topics::topic};

    fn pattern(source: &str) -> Filter {
        Filter::new("topics", [].into(), source, "", false).unwrap()
    }

    #[test]
    fn a_new_topic_is_the_only_one_that_is_matched_again() {
        let matches = Arc::new(AtomicUsize::new(0));
        let counter = matches.clone();
        let counting = AclFilter::new(move |_| counter.fetch_add(1, Relaxed) < usize::MAX);
        let mut selection = TopicSelection::new(pattern("t.*").within(counting), None);
        let topics = |count| {
            (1..=count)
                .map(|id| topic(&format!("t{id}"), id, 1))
                .collect()
        };
        let mut view = View::default();
        view.set_catalog(topics(5000));
        assert_eq!(selection.update(&view).len(), 5000);
        view.set_catalog(topics(5001));
        assert_eq!(
            selection.update(&view),
            [Change::Created(topic("t5001", 5001, 1))]
        );
        assert_eq!(matches.load(Relaxed), 5001);
    }

    #[test]
    fn it_agrees_with_matching_every_topic_however_many_views_it_skips() {
        let filter = pattern("t[0-4].*");
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut selection = TopicSelection::new(filter.clone(), Some("t1".into()));
            let mut view = View::default();
            for _ in 0..20 {
                for _ in 0..random.usize(..4) {
                    // Now and then more changes than the view remembers.
                    let count = if random.u8(..20) == 0 { 5000 } else { 10 };
                    let mut some_topic = |_| {
                        let name = format!("t{}", random.u32(..count * 2));
                        topic(&name, random.u128(1..3), random.i32(1..3))
                    };
                    view.set_catalog((0..count).map(&mut some_topic).collect());
                }
                let expected = view
                    .catalog
                    .select(|topic| filter.matches(&topic.name) && &*topic.name != "t1");
                let changes = selection.matched().changes_to(&expected);
                assert_eq!(selection.update(&view), changes, "seed {seed}");
                assert_eq!(selection.matched(), &expected, "seed {seed}");
            }
        }
    }
}
