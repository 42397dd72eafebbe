//! Opens sessions, bounds their number, lists them, and drains them at shutdown.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use tokio::{runtime, sync::mpsc};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use super::{
    Event, Events, Hubs, Request, Spec, Summary,
    driver::Driver,
    machine::{Action, Figures, Machine},
    opening::prepare,
    outbox::{Outbox, outbox},
    slots::{Slot, Slots},
    subscription::Subscription,
    warrant::Warrant,
};
use crate::{
    access::Caller,
    background,
    kafka::{Admin, Producer, Settings, SharedNotify},
    memory::MemoryBudget,
    model::{Assignor, Problem, Reason},
    sync::lock,
    topics::Watcher,
};

/// Commands wait here while the session is busy. Their sender bounds their size.
const WAITING_REQUESTS: usize = 256;

/// What all sessions share.
pub struct Services {
    pub settings: Settings,
    pub admin: Admin,
    /// For the commits of broadcasts and the producer's lookups, which should not queue behind other calls.
    pub committer: Admin,
    pub hubs: Hubs,
    pub slots: Slots,
    pub budget: MemoryBudget,
    pub watcher: Watcher,
    /// For dead letters.
    pub producer: Producer,
    pub instance: String,
    /// Cancelled when the server starts to drain.
    pub shutdown: CancellationToken,
    /// Has a token for each session, and for each handle that is being destroyed.
    pub tasks: TaskTracker,
}

type Listing = Arc<Mutex<BTreeMap<String, Arc<Mutex<Summary>>>>>;

#[derive(Clone)]
pub struct Sessions {
    services: Arc<Services>,
    listing: Listing,
}

pub fn shutting_down() -> Problem {
    Reason::ShuttingDown.because("this replica is shutting down; open again")
}

impl Sessions {
    pub fn new(services: Services) -> Self {
        Self {
            services: Arc::new(services),
            listing: Listing::default(),
        }
    }

    pub fn instance(&self) -> &str {
        &self.services.instance
    }

    /// How many sessions are open, and how many records they have out.
    pub fn load(&self) -> (usize, usize) {
        let listing = lock(&self.listing);
        let unacked = listing.values().map(|it| lock(it).figures.unacked).sum();
        (listing.len(), unacked)
    }

    pub fn own_readers(&self) -> usize {
        self.services.slots.leases()
    }

    /// Sorted by id.
    pub fn list(&self) -> Vec<Summary> {
        (lock(&self.listing)
            .values()
            .map(|summary| lock(summary).clone()))
        .collect()
    }

    /// Starts a session. What Kafka refuses arrives as the end of its events.
    pub fn open(
        &self,
        mut spec: Spec,
        command_id: String,
        caller: Caller,
    ) -> Result<(mpsc::Sender<Request>, Events), Problem> {
        let running = self.services.tasks.token();
        if self.services.shutdown.is_cancelled() {
            return Err(shutting_down());
        }
        let warrant = Warrant::new(caller.clone(), &spec);
        spec.source = warrant.restrict(spec.source)?;
        let slot = self.services.slots.take(&caller, spec.group.is_some())?;
        let id = format!("{:016x}", fastrand::u64(..));
        let seat = Seat {
            services: self.services.clone(),
            notify: SharedNotify::default(),
            slot: Arc::new(slot),
            listing: self.listing.clone(),
            summary: Arc::new(Mutex::new(Summary {
                id: id.clone(),
                client_id: spec.client_id.clone(),
                caller: caller.name().to_owned(),
                peer: caller.peer(),
                group_id: spec.group_id().map(str::to_owned),
                assignor: None,
                open_time: SystemTime::now(),
                topics: Vec::new(),
                partitions: Vec::new(),
                figures: Figures::default(),
            })),
            id,
        };
        let (outbox, events) = outbox(seat.notify.clone(), seat.slot.clone());
        let (requests, inbox) = mpsc::channel(WAITING_REQUESTS);
        let (id, client, group) = (&seat.id, &spec.client_id, spec.group_id());
        let span = tracing::info_span!("session", id, client, group, caller = caller.name());
        let needs_thread = spec.group.is_some();
        let session = async move {
            let outcome = seat.serve(&outbox, inbox, spec, warrant, command_id).await;
            match &outcome {
                Ok(()) => tracing::info!("closed"),
                Err(problem) => tracing::info!(
                    reason = problem.reason.name(),
                    cause = problem.message,
                    "ended"
                ),
            }
            drop(seat);
            outbox.end(outcome);
            drop(running);
        };
        let (session, runtime) = (session.instrument(span), runtime::Handle::current());
        if needs_thread {
            // A member's calls to librdkafka block.
            let thread = std::thread::Builder::new().name("session".into());
            (thread.spawn(move || runtime.block_on(session))).map_err(|error| {
                Reason::TooManySessions
                    .because(format!("this replica cannot start another thread: {error}"))
            })?;
        } else {
            runtime.spawn(session);
        }
        Ok((requests, events))
    }
}

/// One session's place in the replica.
pub struct Seat {
    pub services: Arc<Services>,
    pub notify: SharedNotify,
    id: String,
    slot: Arc<Slot>,
    listing: Listing,
    summary: Arc<Mutex<Summary>>,
}

impl Seat {
    async fn serve(
        &self,
        outbox: &Outbox,
        requests: mpsc::Receiver<Request>,
        spec: Spec,
        warrant: Warrant,
        command_id: String,
    ) -> Result<(), Problem> {
        let _polls_fast = self.services.watcher.follow();
        let abandoned = async {
            while !outbox.progress().abandoned {
                self.notify.notified().await;
            }
        };
        let mut opening = tokio::select! {
            opening = Box::pin(prepare(self, &spec)) => opening?,
            () = self.services.shutdown.cancelled() => return Err(shutting_down()),
            () = abandoned => return Ok(()),
        };
        let opened = Event::Opened {
            session_id: self.id.clone(),
            group_id: spec.group_id().map(str::to_owned),
            instance: self.services.instance.clone(),
            assignor: opening.assignor,
        };
        lock(&self.summary).assignor = opening.assignor;
        let notices = std::mem::take(&mut opening.notices);
        let driver = Driver::new(self, outbox, requests, spec, warrant, opening)?;
        lock(&self.listing).insert(self.id.clone(), self.summary.clone());
        tracing::info!("opened");
        outbox.push(opened);
        driver.run(command_id, notices).await
    }

    /// How the session shows in Kafka's description of its group.
    pub fn kafka_client_id(&self, client_id: &str) -> String {
        let client = if client_id.is_empty() {
            "topicwire"
        } else {
            client_id
        };
        // Kafka's tools print it as it is, in columns.
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        format!("{client}.{}.{}", self.services.instance, self.id).replace(|c| !plain(c), "_")
    }

    /// The assignor of the session that has this [`Seat::kafka_client_id`], if it is open here.
    pub fn assignor_of(&self, kafka_client_id: &str) -> Option<Assignor> {
        let (_, session_id) = kafka_client_id.rsplit_once('.')?;
        lock(lock(&self.listing).get(session_id)?).assignor
    }

    /// Brings the summary up to date. `actions` show whether its lists have changed.
    pub fn report(&self, machine: &Machine, subscription: &Subscription, actions: &[Action]) {
        use Event::{Assigned, Revoked, TopicsMatched};
        let relists = |a: &Action| {
            matches!(
                a,
                Action::Emit(Assigned(_) | Revoked { .. } | TopicsMatched { .. })
            )
        };
        let mut summary = lock(&self.summary);
        summary.figures = machine.figures();
        if actions.iter().any(relists) {
            summary.topics = subscription.topics();
            summary.partitions = machine.partitions().cloned().collect();
        }
    }

    /// Gets rid of Kafka handles beside the session, since that can block for a long time. They
    /// count against the limit on sessions until they are gone.
    pub fn dispose<W: FnOnce() + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = ()> + use<W> {
        let held = (self.slot.clone(), self.services.tasks.token());
        background::run_detached(move || {
            work();
            drop(held);
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.listing).remove(&self.id);
    }
}
