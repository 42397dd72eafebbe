//! Brings records to a session's state machine: from the shared reader for partitions that are at
//! their end, and from a reader of the session's own for those that are behind.

mod fanout;
mod routes;
mod shared;

use std::time::Instant;

#[cfg(test)]
pub use fanout::FanoutBuffer;
pub use fanout::SubscriberId;
pub use routes::Routes;
pub use shared::{SharedFetcher, SharedFetchers};

use super::{api::Spec, context::SessionContext, state::SessionState};
use crate::{
    kafka::{self, FetchMode, Reader, ReaderEvent},
    model::Isolation,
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
    /// Its requests take effect at [`Fetcher::flush`].
    pub routes: Routes,
    shared: SharedFetcher,
    id: SubscriberId,
    /// Set while a partition is behind.
    own: Option<Box<Reader>>,
    /// The two readers take turns at going first.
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
        Self {
            context,
            client_id,
            isolation: spec.isolation,
            is_member,
            routes: Routes::default(),
            id: shared.with(|buffer| buffer.add_subscriber(context.notify.clone(), is_member)),
            shared,
            own: None,
            shared_is_first: false,
        }
    }

    /// For the metric of groupless sessions that are behind.
    pub fn is_groupless_and_behind(&self) -> bool {
        !self.is_member && self.own.is_some()
    }

    pub fn flush(&mut self) {
        if self.routes.has_requests() {
            self.shared
                .with(|buffer| self.routes.apply_requests(buffer, self.id));
        }
        let changes = self.routes.take_changes();
        if !self.routes.uses_own() {
            self.own = None;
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
        self.own
            .get_or_insert_with(|| Box::new(open()))
            .set_positions(changes);
    }

    /// Call it after each step, since that is what makes room.
    pub fn resume_if_wanted(&mut self, session: &SessionState) {
        if let Some(reader) = &mut self.own
            && session.queue_room() >= MIN_FREE_BYTES
            && !session.is_throttled()
        {
            reader.resume();
        }
    }

    pub fn has_more(&self) -> bool {
        self.own.as_ref().is_some_and(|reader| !reader.is_drained())
            || self.routes.uses_shared() && self.shared.with(|buffer| buffer.has_events(self.id))
    }

    /// Passes on as many records as the state machine has room for.
    pub fn poll(&mut self, now: Instant, session: &mut SessionState) -> Result<(), kafka::Error> {
        self.shared_is_first ^= true;
        let mut outcome = Ok(());
        for is_shared in [self.shared_is_first, !self.shared_is_first] {
            let budget = session.free_capacity();
            let events = if is_shared {
                self.read_shared(budget)
            } else {
                self.read_own(budget)
            };
            for event in events {
                outcome = outcome.and(session.on_fetched(now, event));
            }
        }
        self.flush();
        outcome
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
