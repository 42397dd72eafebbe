//! Brings records to a session's machine: from the shared reader where it can, and else from a
//! reader of the session's own.

mod hub;
mod pacer;
mod routes;
mod tails;

use std::time::{Duration, Instant};

use hub::Hub;
pub use hub::Hubs;
use pacer::Pacer;
pub use routes::Routes;
use routes::Sharing;
pub use tails::{ListenerId, Tails};
use tokio::task::block_in_place;

use super::{Spec, Start, machine::Machine, registry::Seat, slots::Lease};
use crate::{
    kafka::{self, Reader, ReaderEvent},
    model::{FetchPosition, Isolation, TopicPartition},
    telemetry::HANDOVERS,
    topics::Catalog,
};

/// While others wait for a reader, a listener keeps its own for this long.
const TURN: Duration = Duration::from_secs(5);
/// A session asks for a new reader only once its client has made room for this much.
const HUNGER_BYTES: usize = 256 * 1024;
/// librdkafka does not say how much it holds. This is a full prefetch and one fetch response.
const PREFETCH_BYTES: usize = 8 << 20;

pub struct Feed<'a> {
    seat: &'a Seat,
    group: Option<String>,
    client_id: String,
    isolation: Isolation,
    routes: Routes,
    /// Unset for a session with a group.
    hub: Option<(Hub, ListenerId)>,
    own: Option<OwnReader>,
    pacer: Pacer,
    is_preparing: bool,
    /// The two readers take turns at going first.
    shared_is_first: bool,
}

struct OwnReader {
    reader: Reader,
    lease: Option<Lease>,
    review_at: Instant,
}

impl<'a> Feed<'a> {
    pub fn new(seat: &'a Seat, spec: &Spec, client_id: String) -> Result<Self, kafka::Error> {
        let hub = spec
            .group
            .is_none()
            .then(|| seat.services.hubs.of(spec.isolation));
        let mut feed = Self {
            seat,
            group: spec.group_id().map(str::to_owned),
            client_id,
            isolation: spec.isolation,
            routes: Routes::default(),
            hub: hub.map(|hub| (hub.clone(), hub.with(|it| it.enrol(seat.notify.clone())))),
            own: None,
            pacer: Pacer::default(),
            is_preparing: false,
            shared_is_first: false,
        };
        if feed.hub.is_none() {
            feed.attach(None)?;
        }
        Ok(feed)
    }

    /// The session's group, and its client id in Kafka.
    pub fn names(&self) -> (Option<&str>, &str) {
        (self.group.as_deref(), &self.client_id)
    }

    pub fn assigned(&mut self, starts: &[Start]) {
        self.routes.assigned(starts);
    }

    /// Takes effect at [`Feed::flush`].
    pub fn steer(&mut self, partition: TopicPartition, position: Option<FetchPosition>) {
        self.routes.steer(partition, position);
    }

    pub fn flush(&mut self) -> Result<(), kafka::Error> {
        if !self.routes.is_settled() {
            self.with_sharing(Routes::settle);
        }
        if self.hub.is_some() && !self.routes.uses_own() {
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

    /// The work that must come before [`Feed::prepared`], if partitions wait for a reader. It looks
    /// at the cluster, since a new reader would take a re-created topic for the old one.
    pub fn prepare(
        &mut self,
        machine: &Machine,
    ) -> Option<impl Future<Output = Option<Lease>> + use<'a>> {
        let is_listener = self.hub.is_some();
        let is_full = machine.queue_room() < HUNGER_BYTES || machine.is_throttled();
        let is_sated = (is_listener || self.own.is_none()) && is_full;
        if self.is_preparing || !self.routes.is_waiting() || is_sated {
            return None;
        }
        self.is_preparing = true;
        let (services, needs_lease) = (&*self.seat.services, is_listener && self.own.is_none());
        Some(async move {
            let lease = match needs_lease {
                true => Some(services.slots.lease_reader().await),
                false => None,
            };
            services.watcher.eventually_fresh().await;
            lease
        })
    }

    pub fn prepared(&mut self, lease: Option<Lease>) -> Result<(), kafka::Error> {
        self.is_preparing = false;
        self.flush()?;
        let may_read = self.own.is_some() || self.hub.is_none() || lease.is_some();
        if self.routes.is_waiting() && may_read {
            self.attach(lease)?;
        }
        self.flush()
    }

    pub fn prefetch_bytes(&self) -> usize {
        match self.own.as_ref().is_some_and(|it| !it.reader.is_drained()) {
            true => PREFETCH_BYTES,
            false => 0,
        }
    }

    pub fn has_more(&self) -> bool {
        self.own.as_ref().is_some_and(|it| !it.reader.is_drained())
            || self
                .hub
                .as_ref()
                .is_some_and(|(hub, id)| hub.with(|it| it.has_news(*id)))
    }

    /// When to call [`Feed::pour`] if nothing happens before.
    pub fn next_deadline(&self) -> Option<Instant> {
        let own = self.own.as_ref()?;
        let review = own.lease.as_ref().map(|_| own.review_at);
        review.into_iter().chain(self.pacer.next_deadline()).min()
    }

    /// Hands over what the machine has room for.
    pub fn pour(&mut self, now: Instant, machine: &mut Machine) -> Result<(), kafka::Error> {
        self.shared_is_first ^= true;
        let mut outcome = Ok(());
        for is_shared in [self.shared_is_first, !self.shared_is_first] {
            let budget = machine.appetite();
            let events = if is_shared {
                self.read_shared(budget)
            } else {
                self.read_own(now, budget)
            };
            for event in events {
                outcome = outcome.and(tell(machine, now, event));
            }
        }
        outcome.and(self.flush())
    }

    fn read_shared(&mut self, budget: usize) -> Vec<ReaderEvent> {
        let Some((hub, id)) = &self.hub else {
            return Vec::new();
        };
        let (events, ousted) = hub.with(|tails| self.routes.read_shared(tails, *id, budget));
        count("own", ousted);
        events
    }

    fn read_own(&mut self, now: Instant, budget: usize) -> Vec<ReaderEvent> {
        let Some(own) = &mut self.own else {
            return Vec::new();
        };
        let events = own.reader.poll(budget);
        let bytes = events.iter().map(ReaderEvent::size).sum();
        let is_held_up = bytes >= budget && !own.reader.is_drained();
        let mut must_go = own.reader.needs_replacement();
        if self.pacer.took(now, bytes, is_held_up) {
            tracing::debug!(pace = ?self.pacer.pace(), "changing the reader");
            must_go = true;
        }
        if own.lease.is_some() && now >= own.review_at {
            own.review_at = now + TURN;
            must_go |= self.seat.services.slots.are_readers_short();
        }
        if must_go {
            self.detach();
            return Vec::new();
        }
        let at_end = self.routes.passed(&events);
        if !at_end.is_empty() {
            count(
                "shared",
                self.with_sharing(|routes, sharing| routes.rejoin(sharing, &at_end)),
            );
        }
        events
    }

    fn with_sharing<T>(&mut self, work: impl FnOnce(&mut Routes, Sharing) -> T) -> T {
        match &self.hub {
            Some((hub, id)) => {
                hub.with(|tails: &mut Tails| work(&mut self.routes, Some((tails, *id))))
            }
            None => work(&mut self.routes, None),
        }
    }

    fn attach(&mut self, lease: Option<Lease>) -> Result<(), kafka::Error> {
        if self.own.is_none() {
            let (settings, notify) = (&self.seat.services.settings, self.seat.notify.clone());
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
                lease,
                review_at: Instant::now() + TURN,
            });
        }
        self.routes.attach();
        Ok(())
    }

    /// Returns the work of destroying the session's reader, which goes on even if it is dropped.
    pub fn detach(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let own = self.own.take()?;
        self.routes.detach();
        Some(self.seat.dispose(move || drop(own)))
    }
}

impl Drop for Feed<'_> {
    fn drop(&mut self) {
        self.detach();
        if let Some((hub, id)) = &self.hub {
            hub.with(|tails| {
                self.routes.leave_all(tails, *id);
                tails.dismiss(*id);
            });
        }
    }
}

/// Fails if the session cannot go on.
pub fn tell(machine: &mut Machine, now: Instant, event: ReaderEvent) -> Result<(), kafka::Error> {
    match event {
        ReaderEvent::Records(partition, records) => machine.fetched(&partition, records),
        ReaderEvent::Reached(partition, offset) => machine.reached(&partition, offset),
        ReaderEvent::OutOfRange(partition) => machine.out_of_range(&partition),
        ReaderEvent::Unreadable(partition, error) => machine.unreadable(&partition, &error.message),
        ReaderEvent::Failed(_, error) if error.is_permanent() => return Err(error),
        ReaderEvent::Failed(partition, error) => {
            machine.fetch_failed(now, &partition, &error.message)
        }
    }
    Ok(())
}

fn count(to: &'static str, partitions: u64) {
    if partitions > 0 {
        HANDOVERS.add_to(to, partitions);
    }
}
