//! Brings records to a session's state machine: from the shared reader for partitions that are at
//! their end, and from a reader of the session's own for those that are behind.

mod fanout;
mod routes;
mod selection;
mod selector;
mod shared;

use std::time::Instant;

#[cfg(test)]
pub use fanout::FanoutBuffer;
pub use fanout::SubscriberId;
pub use routes::Routes;
use selection::RecordSelection;
pub use shared::{SharedFetcher, SharedFetchers};

use super::{
    api::Spec,
    context::SessionContext,
    state::{FetchStart, SessionState},
};
use crate::{
    kafka::{self, FetchMode, Reader, ReaderEvent},
    model::{Isolation, TopicPartition},
    telemetry::HANDOVERS,
};

/// A reader that holds nothing fetches only once the session has room for this much.
const MIN_FREE_BYTES: usize = 256 * 1024;

pub struct Fetcher<'a> {
    context: &'a SessionContext,
    /// The session's, in Kafka.
    pub client_id: String,
    isolation: Isolation,
    /// Whether it belongs to a group, or commits for one, under its own name.
    is_member: bool,
    routes: Routes,
    /// Set if the session filters or decodes.
    pub selection: Option<Box<RecordSelection>>,
    /// As the shared reader was last told.
    uses_index: bool,
    shared: SharedFetcher,
    id: SubscriberId,
    /// Set while a partition is behind, or has stopped and keeps its batches.
    own: Option<Box<Reader>>,
    /// The reader that has given records last goes second, since the first may use all the room.
    shared_is_first: bool,
}

impl<'a> Fetcher<'a> {
    pub fn new(
        context: &'a SessionContext,
        spec: &Spec,
        client_id: String,
        shared: SharedFetcher,
    ) -> Self {
        let is_member = spec.kind.resumes_from_commits();
        let id = shared.with(|buffer| {
            let id = buffer.add_subscriber(context.notify.clone(), is_member);
            spec.filter
                .iter()
                .for_each(|filter| buffer.set_filter(id, filter));
            id
        });
        Self {
            context,
            client_id,
            isolation: spec.isolation,
            is_member,
            routes: Routes::default(),
            selection: RecordSelection::of(spec, &context.services.budget).map(Box::new),
            uses_index: false,
            id,
            shared,
            own: None,
            shared_is_first: false,
        }
    }

    /// For the metric of groupless sessions that are behind.
    pub fn is_groupless_and_behind(&self) -> bool {
        !self.is_member && self.routes.uses_own()
    }

    /// Takes effect at [`Fetcher::flush`].
    pub fn request(&mut self, partition: TopicPartition, start: Option<FetchStart>) {
        if let Some(selection) = &mut self.selection {
            selection.forget(&partition);
        }
        // What an earlier assignment has fetched may be from another log.
        if let Some(own) = &mut self.own
            && start.is_some_and(|start| start.is_first)
        {
            own.set_positions([(partition.clone(), None)].into());
        }
        self.routes.request(partition, start);
    }

    /// Set while records wait to be filtered or decoded.
    fn waiting(&self) -> Option<&RecordSelection> {
        (self.selection.as_deref()).filter(|selection| !selection.is_empty())
    }

    pub fn flush(&mut self) {
        if self.routes.has_requests() {
            self.shared
                .with(|buffer| self.routes.apply_requests(buffer, self.id));
        }
        let changes = self.routes.take_changes();
        if !self.routes.uses_own() && self.own.is_none() {
            return;
        }
        let readers = &self.context.services.readers;
        let open = || {
            readers.open(
                &self.client_id,
                self.isolation,
                FetchMode::Backlog,
                self.context.notify.clone(),
            )
        };
        let own = self.own.get_or_insert_with(|| Box::new(open()));
        own.pause_or_move(changes);
        own.drop_paused(|partition| self.routes.is_shared(partition));
        if !self.routes.uses_own() && !own.has_paused() {
            self.own = None;
        }
    }

    /// Call it after each step, since that is what makes room.
    pub fn after_step(&mut self, session: &SessionState) {
        let uses_index = self.selection.is_some() && !session.is_behind();
        if std::mem::replace(&mut self.uses_index, uses_index) != uses_index {
            let partitions = self.routes.shared_partitions();
            (self.shared).with(|buffer| buffer.use_index(self.id, uses_index, partitions));
        }
        if let Some(own) = &mut self.own {
            own.drop_paused(|it| !session.owns(it) || session.is_draining(it));
        }
        if self.waiting().is_none()
            && let Some(reader) = &mut self.own
            && session.queue_room() >= MIN_FREE_BYTES
            && !session.is_throttled()
        {
            reader.resume();
        }
    }

    pub fn has_more(&self) -> bool {
        if let Some(selection) = self.waiting() {
            return !selection.selector.awaits_schema();
        }
        self.own.as_ref().is_some_and(|reader| !reader.is_drained())
            || self.routes.uses_shared() && self.shared.with(|buffer| buffer.has_events(self.id))
    }

    /// Passes on as many records as the state machine has room for.
    pub fn poll(&mut self, now: Instant, session: &mut SessionState) -> Result<(), kafka::Error> {
        let mut outcome = Ok(());
        for is_shared in [self.shared_is_first, !self.shared_is_first] {
            let budget = self.budget(session);
            let mut events = if is_shared {
                self.read_shared(budget)
            } else {
                self.read_own(budget)
            };
            if (events.iter()).any(|event| matches!(event, ReaderEvent::Records(..))) {
                self.shared_is_first = !is_shared;
            }
            self.lease_large_records(&mut events);
            outcome = outcome.and(self.pass_on(now, events, session));
        }
        self.flush();
        session.set_large_bytes(self.context.permit.holder.bytes());
        if let Some(partition) = self
            .own
            .as_ref()
            .and_then(|own| own.long_wait_for_room(now))
        {
            session.on_wait_for_room(now, partition);
        }
        outcome
    }

    /// How many bytes of records [`Fetcher::pass_on`] would take now.
    pub fn budget(&self, session: &SessionState) -> usize {
        if self.waiting().is_some() {
            0
        } else {
            session.free_capacity()
        }
    }

    /// Takes events through the session's filter and decoder, if it has any, to its state machine.
    pub fn pass_on(
        &mut self,
        now: Instant,
        events: Vec<ReaderEvent>,
        session: &mut SessionState,
    ) -> Result<(), kafka::Error> {
        if let Some(selection) = &mut self.selection {
            selection.extend(events);
            return selection.pass_on(now, session);
        }
        let outcomes = events
            .into_iter()
            .map(|event| session.on_fetched(now, event));
        outcomes.fold(Ok(()), Result::and)
    }

    fn lease_large_records(&self, events: &mut [ReaderEvent]) {
        for event in events {
            if let ReaderEvent::Records(_, records) = event {
                for record in records.iter_mut().filter(|record| record.is_large()) {
                    let lease = self.context.permit.holder.lease(record.size());
                    *record = record.clone().holding(lease);
                }
            }
        }
    }

    fn read_shared(&mut self, budget: usize) -> Vec<ReaderEvent> {
        if !self.routes.uses_shared() {
            return Vec::new();
        }
        let (events, evicted) = self
            .shared
            .with(|buffer| self.routes.read_shared(buffer, self.id, budget));
        self.count("own", evicted);
        events
    }

    fn read_own(&mut self, budget: usize) -> Vec<ReaderEvent> {
        let events = self
            .own
            .as_mut()
            .map_or_else(Vec::new, |reader| reader.poll(budget));
        if events
            .iter()
            .any(|event| matches!(event, ReaderEvent::Reached(..)))
        {
            let joined = self
                .shared
                .with(|buffer| self.routes.rejoin(buffer, self.id, &events));
            self.count("shared", joined);
        }
        events
    }

    fn count(&self, to: &'static str, partitions: u64) {
        if partitions > 0 && !self.is_member {
            HANDOVERS.add_to(to, partitions);
        }
    }
}

impl Drop for Fetcher<'_> {
    fn drop(&mut self) {
        self.shared.with(|buffer| {
            self.routes.leave_all(buffer, self.id);
            buffer.remove_subscriber(self.id);
        });
    }
}
