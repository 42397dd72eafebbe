//! What one WatchLag client has been told, and what to tell it next.
//!
//! It walks the newest sample one group at a time, so a slow client holds no queue and no old
//! sample: only a hash for each group.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

use prost::Message;

use super::{View, is_named};
use crate::{
    access::Caller,
    api::v1::{
        self,
        watch_lag_response::{Event, Synced},
    },
    groups::not_found,
    grpc::fields,
    lag::{GroupReport, Lag, Snapshot},
    model::{Filter, Problem, Reason},
};

pub struct LagWatch {
    lag: Arc<Lag>,
    groups: Filter,
    view: View,
    status_changes_only: bool,
    sent: BTreeMap<String, u64>,
    hasher: RandomState,
    /// The last group of the pass that is under way.
    after: Option<String>,
    is_first_pass: bool,
    is_stale: bool,
    owes_synced: bool,
}

impl LagWatch {
    pub fn new(
        caller: &Caller,
        request: &v1::WatchLagRequest,
        lag: Arc<Lag>,
    ) -> Result<Self, Problem> {
        Ok(Self {
            lag,
            groups: fields::visible_groups(caller, request.groups.as_ref())?,
            view: View::new(caller, request.topics.as_ref(), request.totals_only)?,
            status_changes_only: request.status_changes_only,
            sent: BTreeMap::new(),
            hasher: RandomState::new(),
            after: None,
            is_first_pass: true,
            is_stale: false,
            owes_synced: true,
        })
    }

    /// `None` ends a pass.
    pub async fn next(&mut self) -> Option<Event> {
        let snapshot = Some(self.lag.snapshot()).filter(|snapshot| snapshot.has_sample())?;
        if self.is_stale != snapshot.outage.is_some() {
            self.is_stale = !self.is_stale;
            self.owes_synced = true;
            self.after = None;
            if let Some(problem) = &snapshot.outage {
                return Some(Event::Stale(problem.clone().into()));
            }
        }
        while let Some(id) = self.next_id(&snapshot) {
            let event = self.event_for(&id, &snapshot);
            self.after = Some(id);
            if event.is_some() {
                return event;
            }
            tokio::task::consume_budget().await;
        }
        self.after = None;
        if self.is_stale || !std::mem::take(&mut self.owes_synced) {
            return None;
        }
        self.is_first_pass = false;
        Some(Event::Synced(Synced {}))
    }

    fn next_id(&self, snapshot: &Snapshot) -> Option<String> {
        let rest = (self.after.as_deref().map_or(Unbounded, Excluded), Unbounded);
        let named = Some(&self.groups).filter(|_| self.is_first_pass && !self.is_stale);
        let firsts = [
            snapshot
                .groups
                .range::<str, _>(rest)
                .next()
                .map(|(id, _)| id.as_str()),
            self.sent
                .range::<str, _>(rest)
                .next()
                .map(|(id, _)| id.as_str()),
            named
                .and_then(|filter| filter.names().range::<str, _>(rest).next())
                .map(|id| &**id),
        ];
        firsts.into_iter().flatten().min().map(str::to_owned)
    }

    fn event_for(&mut self, id: &str, snapshot: &Snapshot) -> Option<Event> {
        let is_named = is_named(&self.groups, id);
        let report = snapshot.groups.get(id);
        let report = report.filter(|_| self.groups.matches(id));
        let Some(mut group) = report.and_then(|report| self.view.show(report, is_named)) else {
            return match self.sent.remove(id) {
                Some(_) => Some(Event::GroupDeleted(id.to_owned())),
                None => self
                    .view
                    .show(&self.absence(id), true)
                    .filter(|_| is_named)
                    .map(Event::Group),
            };
        };
        let sample_time = group.sample_time.take();
        let hash = match self.status_changes_only {
            true => self.hasher.hash_one(group.status),
            false => self.hasher.hash_one(group.encode_to_vec()),
        };
        let is_new = self.sent.insert(id.to_owned(), hash) != Some(hash);
        group.sample_time = sample_time;
        is_new.then_some(Event::Group(group))
    }

    fn absence(&self, id: &str) -> GroupReport {
        let problem = match self.lag.monitor_config.groups.matches(id) {
            true => not_found(id),
            false => Reason::NotMonitored
                .because("this instance's monitor leaves it out; GetLag can read it"),
        };
        GroupReport::failed(id.to_owned(), problem)
    }
}
