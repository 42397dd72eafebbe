//! Opens sessions, bounds their number, lists them, and drains them at shutdown.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use tokio::{
    runtime,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinHandle,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Event, Events, Request, Spec,
    driver::Driver,
    machine::{Action, Figures, Machine},
    opening::prepare,
    outbox::{Outbox, outbox},
    subscription::Subscription,
};
use crate::{
    kafka::{Admin, Bell, Producer, Settings},
    model::{Partition, Problem, Reason, TopicName},
    topics::Watcher,
};

/// Commands wait here while the session is busy. Beyond this, gRPC's flow control holds them.
const WAITING_REQUESTS: usize = 16;

/// What all sessions share.
pub struct Services {
    pub settings: Settings,
    pub admin: Admin,
    pub watcher: Watcher,
    /// For dead letters.
    pub producer: Producer,
    pub replica: String,
    /// Cancelled when the server starts to drain.
    pub shutdown: CancellationToken,
    /// Has a token for each session's thread, and for each handle that is being destroyed.
    pub tasks: TaskTracker,
}

/// A session as ListSessions shows it.
#[derive(Clone, Debug)]
pub struct Summary {
    pub id: String,
    pub client_id: String,
    pub peer: String,
    pub group_id: Option<String>,
    pub open_time: SystemTime,
    pub topics: Vec<TopicName>,
    pub partitions: Vec<Partition>,
    pub figures: Figures,
}

type Listing = Arc<Mutex<BTreeMap<String, Arc<Mutex<Summary>>>>>;

#[derive(Clone)]
pub struct Sessions {
    services: Arc<Services>,
    most: usize,
    slots: Arc<Semaphore>,
    listing: Listing,
}

pub fn shutting_down() -> Problem {
    Reason::ShuttingDown.because("this replica is shutting down; open again")
}

impl Sessions {
    pub fn new(services: Services, most: usize) -> Self {
        Self {
            services: Arc::new(services),
            most,
            slots: Arc::new(Semaphore::new(most)),
            listing: Listing::default(),
        }
    }

    pub fn replica(&self) -> &str {
        &self.services.replica
    }

    /// How many sessions are open, and how many records they have out.
    pub fn load(&self) -> (usize, usize) {
        let listing = lock(&self.listing);
        let unacked = listing.values().map(|it| lock(it).figures.unacked).sum();
        (listing.len(), unacked)
    }

    /// Sorted by id.
    pub fn list(&self) -> Vec<Summary> {
        (lock(&self.listing)
            .values()
            .map(|summary| lock(summary).clone()))
        .collect()
    }

    /// Starts a session's thread. What Kafka refuses arrives as the end of its events.
    pub fn open(
        &self,
        spec: Spec,
        command_id: String,
        peer: String,
    ) -> Result<(mpsc::Sender<Request>, Events), Problem> {
        let running = self.services.tasks.token();
        if self.services.shutdown.is_cancelled() {
            return Err(shutting_down());
        }
        let full = |cause| Reason::TooManySessions.because(format!("this replica {cause}"));
        let slot = (self.slots.clone().try_acquire_owned())
            .map_err(|_| full(format!("has its limit of {} sessions", self.most)))?;
        let id = format!("{:016x}", fastrand::u64(..));
        let seat = Seat {
            services: self.services.clone(),
            bell: Bell::default(),
            slot: Arc::new(slot),
            listing: self.listing.clone(),
            summary: Arc::new(Mutex::new(Summary {
                id: id.clone(),
                client_id: spec.client_id.clone(),
                peer,
                group_id: spec.group_id().map(str::to_owned),
                open_time: SystemTime::now(),
                topics: Vec::new(),
                partitions: Vec::new(),
                figures: Figures::default(),
            })),
            id,
        };
        let (outbox, events) = outbox(seat.bell.clone(), seat.slot.clone());
        let (requests, inbox) = mpsc::channel(WAITING_REQUESTS);
        let runtime = runtime::Handle::current();
        let session = move || {
            let (id, client, group) = (&seat.id, &spec.client_id, spec.group_id());
            let span = tracing::info_span!("session", id, client, group).entered();
            let outcome = runtime.block_on(seat.serve(&outbox, inbox, spec, command_id));
            match &outcome {
                Ok(()) => tracing::info!("closed"),
                Err(problem) => {
                    tracing::info!(
                        reason = problem.reason.name(),
                        cause = problem.message,
                        "ended"
                    );
                }
            }
            drop((seat, span));
            outbox.end(outcome);
            drop(running);
        };
        (std::thread::Builder::new()
            .name("session".into())
            .spawn(session))
        .map_err(|error| full(format!("cannot start another thread: {error}")))?;
        Ok((requests, events))
    }
}

/// One session's place in the replica.
pub struct Seat {
    pub services: Arc<Services>,
    pub bell: Bell,
    id: String,
    slot: Arc<OwnedSemaphorePermit>,
    listing: Listing,
    summary: Arc<Mutex<Summary>>,
}

impl Seat {
    async fn serve(
        &self,
        outbox: &Outbox,
        requests: mpsc::Receiver<Request>,
        spec: Spec,
        command_id: String,
    ) -> Result<(), Problem> {
        let _polls_fast = self.services.watcher.follow();
        let abandoned = async {
            while !outbox.progress().abandoned {
                self.bell.notified().await;
            }
        };
        let mut opening = tokio::select! {
            opening = prepare(&self.services, &spec) => opening?,
            () = self.services.shutdown.cancelled() => return Err(shutting_down()),
            () = abandoned => return Ok(()),
        };
        let opened = Event::Opened {
            session_id: self.id.clone(),
            group_id: spec.group_id().map(str::to_owned),
            replica: self.services.replica.clone(),
            assignor: opening.assignor,
        };
        let notices = std::mem::take(&mut opening.notices);
        let driver = Driver::new(self, outbox, requests, spec, opening)?;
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
        format!("{client}.{}.{}", self.services.replica, self.id).replace(|c| !plain(c), "_")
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
    pub fn dispose(&self, work: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
        let slot = self.slot.clone();
        self.services.tasks.spawn_blocking(move || {
            work();
            drop(slot);
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.listing).remove(&self.id);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
