//! Finds the subscribers whose filters a record may match, without looking at the others.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use super::SubscriberId;
use crate::model::{IndexTerm, Record, RecordFilter};

#[derive(Default)]
pub struct FilterIndex {
    filters: HashMap<SubscriberId, Arc<RecordFilter>>,
    /// By a term's hash. A collision only wakes a session, whose filter then drops the record.
    by_term: HashMap<u64, BTreeSet<SubscriberId>>,
    hasher: RandomState,
    /// How many key prefixes have each length.
    prefix_lengths: BTreeMap<usize, usize>,
}

impl FilterIndex {
    pub fn len(&self) -> usize {
        self.filters.len()
    }

    pub fn has(&self, id: SubscriberId) -> bool {
        self.filters.contains_key(&id)
    }

    /// Leaves out a filter that has no terms.
    pub fn add(&mut self, id: SubscriberId, filter: &Arc<RecordFilter>) {
        for term in filter.index_terms() {
            self.filters.entry(id).or_insert_with(|| filter.clone());
            (self.by_term.entry(self.hasher.hash_one(term)).or_default()).insert(id);
            if let IndexTerm::KeyPrefix(prefix) = term {
                *self.prefix_lengths.entry(prefix.len()).or_default() += 1;
            }
        }
    }

    pub fn remove(&mut self, id: SubscriberId) {
        let Some(filter) = self.filters.remove(&id) else {
            return;
        };
        for term in filter.index_terms() {
            let hash = self.hasher.hash_one(term);
            if (self.by_term.get_mut(&hash)).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.by_term.remove(&hash);
            }
            if let IndexTerm::KeyPrefix(prefix) = term {
                (self.prefix_lengths.entry(prefix.len())).and_modify(|count| *count -= 1);
            }
        }
        self.prefix_lengths.retain(|_, count| *count > 0);
    }

    /// One may come more than once.
    pub fn subscribers_of(&self, record: &Record) -> impl Iterator<Item = SubscriberId> {
        IndexTerm::of(record, self.prefix_lengths.keys().copied())
            .filter_map(|term| self.by_term.get(&self.hasher.hash_one(term)))
            .flatten()
            .copied()
    }
}
