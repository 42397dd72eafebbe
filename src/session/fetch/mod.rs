//! Brings records to a session's state machine: from the shared reader where it can, and else from
//! a reader of the session's own.

mod fanout;
mod pacer;
mod routes;
mod shared;

use std::time::{Duration, Instant};

pub use fanout::{FanoutBuffer, SubscriberId};
use pacer::Pacer;
pub use routes::Routes;
use routes::Sharing;
pub use shared::{SharedFetcher, SharedFetchers};
use tokio::task::block_in_place;

use super::{
    api::Spec,
    context::{FetcherPermit, SessionContext},
    state::{FetchStart, SessionState},
};
use crate::{
    kafka::{self, Reader, ReaderEvent},
    model::{Isolation, TopicId, TopicPartition},
    telemetry::HANDOVERS,
    topics::Catalog,
};

/// While others wait for a reader, a groupless session keeps its own for this long.
const PERMIT_TIME: Duration = Duration::from_secs(5);
/// A session asks for a new reader only once its client has made room for this much.
const MIN_FREE_BYTES: usize = 256 * 1024;
/// librdkafka does not say how much it holds. This is a full prefetch and one fetch response.
const PREFETCH_BYTES: usize = 8 << 20;

pub struct Fetcher<'a> {
    context: &'a SessionContext,
    group: Option<String>,
    client_id: String,
    isolation: Isolation,
    routes: Routes,
    /// Unset for a session with a group.
    shared: Option<(SharedFetcher, SubscriberId)>,
    own: Option<OwnReader>,
    pacer: Pacer,
    is_preparing: bool,
    /// The old ids of topics that the last reader saw recreated.
    replaced_topics: Vec<TopicId>,
    /// The two readers take turns at going first.
    shared_is_first: bool,
}

struct OwnReader {
    reader: Reader,
    permit: Option<FetcherPermit>,
    review_at: Instant,
}

impl<'a> Fetcher<'a> {
    pub fn new(
        context: &'a SessionContext,
        spec: &Spec,
        client_id: String,
        shared: Option<SharedFetcher>,
    ) -> Result<Self, kafka::Error> {
        let mut fetcher = Self {
            context,
            group: spec.kind.group_id().map(str::to_owned),
            client_id,
            isolation: spec.isolation,
            routes: Routes::default(),
            shared: shared.map(|shared| {
                (
                    shared.clone(),
                    shared.with(|buffer| buffer.add_subscriber(context.notify.clone())),
                )
            }),
            own: None,
            pacer: Pacer::default(),
            is_preparing: false,
            replaced_topics: Vec::new(),
            shared_is_first: false,
        };
        if fetcher.shared.is_none() {
            fetcher.attach(None)?;
        }
        Ok(fetcher)
    }

    /// The session's group, and its client id in Kafka.
    pub fn names(&self) -> (Option<&str>, &str) {
        (self.group.as_deref(), &self.client_id)
    }

    /// Takes effect at [`Fetcher::flush`].
    pub fn request(&mut self, partition: TopicPartition, start: Option<FetchStart>) {
        self.routes.request(partition, start);
    }

    pub fn flush(&mut self) -> Result<(), kafka::Error> {
        if !self.routes.has_no_requests() {
            self.with_sharing(Routes::apply_requests);
        }
        if self.shared.is_some() && !self.routes.uses_own() {
            self.detach();
        }
        let changes = self.routes.take_changes();
        match self.own.as_mut().filter(|_| !changes.is_empty()) {
            Some(own) => block_in_place(|| own.reader.set_positions(&changes)),
            None => Ok(()),
        }
    }

    /// Drops the session's reader if a topic that it may know is gone. Its leader epochs could
    /// stall a new topic of the same name.
    pub fn follow(&mut self, catalog: &Catalog) {
        if self
            .routes
            .forget_topics_unless(|name, id| catalog.has(name, id))
        {
            self.detach();
        }
    }

    /// The work that must come before [`Fetcher::prepared`], if partitions wait for a reader. It
    /// refreshes the topics, since a new reader would take a recreated topic for the old one.
    pub fn prepare(
        &mut self,
        session: &SessionState,
    ) -> Option<impl Future<Output = Option<FetcherPermit>> + use<'a>> {
        let can_share = self.shared.is_some();
        let is_full = session.queue_room() < MIN_FREE_BYTES || session.is_throttled();
        let can_wait = (can_share || self.own.is_none()) && is_full;
        if self.is_preparing || !self.routes.is_waiting() || can_wait {
            return None;
        }
        self.is_preparing = true;
        let replaced = std::mem::take(&mut self.replaced_topics);
        let services = &*self.context.services;
        let needs_permit = can_share && self.own.is_none();
        Some(async move {
            let permit = match needs_permit {
                true => Some(services.permits.acquire_fetcher().await),
                false => None,
            };
            services.watcher.eventually_fresh(&replaced).await;
            permit
        })
    }

    pub fn prepared(&mut self, permit: Option<FetcherPermit>) -> Result<(), kafka::Error> {
        self.is_preparing = false;
        self.flush()?;
        let may_read = self.own.is_some() || self.shared.is_none() || permit.is_some();
        if self.routes.is_waiting() && may_read {
            self.attach(permit)?;
        }
        self.flush()
    }

    pub fn prefetch_bytes(&self) -> usize {
        match self
            .own
            .as_ref()
            .is_some_and(|own| !own.reader.is_drained())
        {
            true => PREFETCH_BYTES,
            false => 0,
        }
    }

    pub fn has_more(&self) -> bool {
        self.own
            .as_ref()
            .is_some_and(|own| !own.reader.is_drained())
            || self
                .shared
                .as_ref()
                .is_some_and(|(shared, id)| shared.with(|buffer| buffer.has_events(*id)))
    }

    /// When to call [`Fetcher::poll`] if nothing happens before.
    pub fn next_deadline(&self) -> Option<Instant> {
        let own = self.own.as_ref()?;
        let review = own.permit.as_ref().map(|_| own.review_at);
        review.into_iter().chain(self.pacer.next_deadline()).min()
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
                self.read_own(now, budget)
            };
            for event in events {
                outcome = outcome.and(session.on_fetched(now, event));
            }
        }
        outcome.and(self.flush())
    }

    fn read_shared(&mut self, budget: usize) -> Vec<ReaderEvent> {
        let Some((shared, id)) = &self.shared else {
            return Vec::new();
        };
        let (events, evicted) = shared.with(|buffer| self.routes.read_shared(buffer, *id, budget));
        count("own", evicted);
        events
    }

    fn read_own(&mut self, now: Instant, budget: usize) -> Vec<ReaderEvent> {
        let Some(own) = &mut self.own else {
            return Vec::new();
        };
        let events = own.reader.poll(budget);
        let bytes = events.iter().map(ReaderEvent::size).sum();
        let is_held_up = bytes >= budget && !own.reader.is_drained();
        let mut must_replace = own.reader.needs_replacement();
        if self.pacer.took(now, bytes, is_held_up) {
            tracing::debug!(pace = ?self.pacer.pace(), "changing the reader");
            must_replace = true;
        }
        if own.permit.is_some() && now >= own.review_at {
            own.review_at = now + PERMIT_TIME;
            must_replace |= self.context.services.permits.are_fetchers_short();
        }
        if must_replace {
            self.detach();
            return Vec::new();
        }
        let at_end = self.routes.on_own_events(&events);
        if !at_end.is_empty() {
            count(
                "shared",
                self.with_sharing(|routes, sharing| routes.rejoin(sharing, &at_end)),
            );
        }
        events
    }

    fn with_sharing<T>(&mut self, work: impl FnOnce(&mut Routes, Sharing) -> T) -> T {
        match &self.shared {
            Some((shared, id)) => {
                shared.with(|buffer: &mut FanoutBuffer| work(&mut self.routes, Some((buffer, *id))))
            }
            None => work(&mut self.routes, None),
        }
    }

    fn attach(&mut self, permit: Option<FetcherPermit>) -> Result<(), kafka::Error> {
        if self.own.is_none() {
            let settings = &self.context.services.settings;
            let notify = self.context.notify.clone();
            let open = || {
                Reader::new(
                    settings,
                    self.group.as_deref(),
                    &self.client_id,
                    self.isolation,
                    self.pacer.pace(),
                    notify,
                )
            };
            self.own = Some(OwnReader {
                reader: block_in_place(open)?,
                permit,
                review_at: Instant::now() + PERMIT_TIME,
            });
        }
        self.routes.attach();
        Ok(())
    }

    /// Returns the work of destroying the session's reader, which goes on even if it is dropped.
    pub fn detach(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let own = self.own.take()?;
        self.routes.detach();
        self.replaced_topics = own.reader.replaced_topics();
        Some(self.context.close_in_background(move || drop(own)))
    }
}

impl Drop for Fetcher<'_> {
    fn drop(&mut self) {
        self.detach();
        if let Some((shared, id)) = &self.shared {
            shared.with(|buffer| {
                self.routes.leave_all(buffer, *id);
                buffer.remove_subscriber(*id);
            });
        }
    }
}

fn count(to: &'static str, partitions: u64) {
    if partitions > 0 {
        HANDOVERS.add_to(to, partitions);
    }
}
