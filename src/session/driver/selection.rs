//! What filtering and decoding need from outside the session: schemas, and the group's filter.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{Completion, Driver};
use crate::{
    groups::{ADMIN_TIMEOUT, retry_until},
    model::TopicName,
    schemas::{Lookup, Query},
    session::api::Notice,
};

const DELAY_AFTER_OUTAGE: Duration = Duration::from_secs(1);

impl Driver<'_> {
    pub(super) fn look_up_wanted_schema(&mut self) {
        let Some(query) = (self.fetcher.selection.as_mut())
            .and_then(|selection| selection.selector.take_wanted())
        else {
            return;
        };
        let (registry, is_repeated) = (&self.context.services.registry, self.registry_is_down);
        self.spawn(async move {
            if is_repeated {
                sleep(DELAY_AFTER_OUTAGE).await;
            }
            let lookup = registry.lookup(&query).await;
            Completion::Schema(query, lookup)
        });
    }

    pub(super) fn on_schema(&mut self, query: Query, lookup: Lookup) {
        let was_down = std::mem::replace(&mut self.registry_is_down, lookup.outage().is_some());
        if let Some(problem) = lookup.outage().filter(|_| !was_down) {
            let message = format!("the session waits for {query}: {problem}");
            (self.session.actions).notify(Notice::general(problem.reason.because(message)));
        }
        if let Some(selection) = &mut self.fetcher.selection {
            selection.selector.learn(query, lookup);
        }
    }

    /// Sessions with different filters that opened before their topic had commits have seen no
    /// conflict. Each looks again after its first commit there, so at least one sees the other's.
    pub(super) fn check_filter_after_commit(&mut self) {
        let topics: BTreeSet<TopicName> = std::mem::take(&mut self.topics_without_commit);
        let Some(group) = self.resolver.group.clone().filter(|_| !topics.is_empty()) else {
            return;
        };
        let (admin, resolver) = (&self.context.services.admin, self.resolver.clone());
        self.spawn(async move {
            let deadline = (Instant::now() + ADMIN_TIMEOUT).into();
            let commits = retry_until(deadline, |deadline| {
                admin.committed_so_far(&group, deadline)
            })
            .await;
            Completion::FilterChecked(match commits {
                Ok(commits) => {
                    let ours = commits
                        .iter()
                        .filter(|(partition, _)| topics.contains(&partition.topic));
                    resolver
                        .filter
                        .check_after_commit(&group, ours)
                        .map(|()| BTreeSet::new())
                }
                Err(_) => Ok(topics),
            })
        });
    }
}
