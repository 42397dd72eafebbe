//! What the watcher publishes: the cluster's topics, and the names that changed lately.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use super::{Catalog, Change};
use crate::model::{Problem, TopicName};

/// A follower that has missed more changes than this looks at every topic again.
const REMEMBERED_CHANGES: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct View {
    pub catalog: Arc<Catalog>,
    /// Set while Kafka cannot be reached. The catalog is then the last one seen.
    pub outage: Option<Problem>,
    /// How many changes there have been.
    pub(super) version: u64,
    /// The topics of the last changes, oldest first.
    changed: Arc<VecDeque<TopicName>>,
}

impl View {
    pub fn of(catalog: Arc<Catalog>) -> Self {
        Self {
            catalog,
            ..Self::default()
        }
    }

    pub(super) fn set_catalog(&mut self, catalog: Catalog) {
        let changed = Arc::make_mut(&mut self.changed);
        for change in self.catalog.changes_to(&catalog) {
            let (Change::Created(topic) | Change::Changed(topic) | Change::Deleted(topic)) = change;
            changed.push_back(topic.name);
            self.version += 1;
        }
        changed.drain(..changed.len().saturating_sub(REMEMBERED_CHANGES));
        self.catalog = catalog.into();
    }

    /// Unset if `version` is too long ago.
    pub(super) fn changed_since(&self, version: u64) -> Option<BTreeSet<&TopicName>> {
        let count = usize::try_from(self.version.checked_sub(version)?).ok()?;
        Some(
            self.changed
                .range(self.changed.len().checked_sub(count)?..)
                .collect(),
        )
    }
}
