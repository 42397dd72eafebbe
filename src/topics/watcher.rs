//! Polls the cluster's metadata in one task, for every session and watch.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, timeout},
};

use super::{Catalog, View, tracker::Tracker};
use crate::{
    background,
    kafka::{self, Client},
    model::{Problem, Reason},
};

const ACTIVE_INTERVAL: Duration = Duration::from_millis(100);
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
/// Listings take a fortieth of the time at most.
const INTERVAL_PER_COST: u32 = 40;
/// Outlasts the reconnect backoff, so that no caller is refused for an outage that is over.
const RECONNECT_WAIT: Duration = Duration::from_millis(1500);
/// One failed listing is not an outage, since only one broker may be down.
const FAILURES_IN_AN_OUTAGE: u32 = 2;

type RefreshRequest = oneshot::Sender<Result<Arc<Catalog>, Problem>>;

/// A handle on the polling task, which ends when the last clone of the handle is dropped.
#[derive(Clone)]
pub struct Watcher {
    requests: mpsc::Sender<RefreshRequest>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    view: watch::Sender<View>,
    last_answer: Mutex<Option<Instant>>,
}

impl Watcher {
    pub fn start(client: &Client) -> Self {
        let (requests, inbox) = mpsc::channel(1024);
        let shared = Arc::<Shared>::default();
        let poller = Poller {
            client: client.with_own_connections(),
            shared: shared.clone(),
            tracker: Tracker::default(),
            failures: 0,
            last_fault: None,
            brokers_disagree: false,
            list_cost: Cost::default(),
        };
        let comparisons = compare_brokers(poller.client.clone());
        let work = async {
            tokio::select! {
                () = poller.run(inbox) => {}
                () = comparisons => {}
            }
        };
        tokio::spawn(background::supervised("topic-watcher", work));
        Self { requests, shared }
    }

    /// Polling is fast while any receiver exists. Call [`Watcher::fresh`] next, to wake the poller.
    pub fn follow(&self) -> watch::Receiver<View> {
        self.shared.view.subscribe()
    }

    pub fn has_answered(&self) -> bool {
        self.shared.last_answer.lock().is_some()
    }

    /// The topics, from a listing that began after this call.
    pub async fn fresh(&self) -> Result<Arc<Catalog>, Problem> {
        let (request, answer) = oneshot::channel();
        self.requests.send(request).await.ok();
        let stopped = |_| Reason::Internal.because("the topic watcher has stopped");
        answer.await.map_err(stopped)?
    }

    /// The topics at the last listing, however long ago.
    pub fn current(&self) -> Arc<Catalog> {
        self.shared.view.borrow().catalog.clone()
    }

    /// The topics, if they were seen in the last second.
    pub fn recent(&self) -> Option<Arc<Catalog>> {
        let age = self.shared.last_answer.lock().as_ref()?.elapsed();
        (age < Duration::from_secs(1)).then(|| self.shared.view.borrow().catalog.clone())
    }
}

/// Compares brokers' metadata apart from the listings, so that a silent broker delays no listing.
async fn compare_brokers(client: Client) {
    loop {
        // The listings report an outage.
        let compared = client
            .compare_brokers(Instant::now() + METADATA_TIMEOUT)
            .await;
        let longest = if compared.is_ok() {
            Duration::MAX
        } else {
            IDLE_INTERVAL
        };
        sleep(client.metadata_max_age().clamp(ACTIVE_INTERVAL, longest)).await;
    }
}

/// The median of the last few timings, so that one slow answer does not delay the next listing.
#[derive(Default)]
struct Cost(VecDeque<Duration>);

impl Cost {
    fn add(&mut self, timing: Duration) {
        self.0.push_front(timing);
        self.0.truncate(5);
    }

    fn typical(&self) -> Duration {
        // The first listings include connecting, so too few timings count as none.
        let median = self.0.iter().sorted().nth(2).filter(|_| self.0.len() == 5);
        median.copied().unwrap_or_default()
    }
}

struct Poller {
    client: Client,
    shared: Arc<Shared>,
    tracker: Tracker,
    failures: u32,
    /// The kind of the outage that has been published. Unset while Kafka answers.
    last_fault: Option<kafka::Fault>,
    /// The last listing lacked a topic that another broker still has.
    brokers_disagree: bool,
    list_cost: Cost,
}

impl Poller {
    async fn run(mut self, mut inbox: mpsc::Receiver<RefreshRequest>) {
        let mut requests: Vec<RefreshRequest> = Vec::new();
        loop {
            let retry_until = Instant::now() + RECONNECT_WAIT;
            let mut outcome = self.refresh().await;
            if outcome.is_err() && self.failures < FAILURES_IN_AN_OUTAGE
                || outcome.is_ok()
                    && (self.tracker.has_unconfirmed_deletions() || self.brokers_disagree)
            {
                sleep(ACTIVE_INTERVAL).await;
                outcome = self.refresh().await;
            }
            while outcome.is_err() && !requests.is_empty() && Instant::now() < retry_until {
                sleep(ACTIVE_INTERVAL).await;
                outcome = self.refresh().await;
            }
            let view = self.publish(outcome);
            for request in requests.drain(..) {
                let answer = view.outage.clone().map_or(Ok(view.catalog.clone()), Err);
                request.send(answer).ok();
            }
            // However many ask, the watcher rests as long as it works.
            sleep(self.list_cost.typical()).await;
            let asked = inbox.recv_many(&mut requests, usize::MAX);
            if timeout(self.pause(), asked).await == Ok(0) {
                return;
            }
        }
    }

    fn pause(&self) -> Duration {
        let followed = self.shared.view.receiver_count() > 0 || self.failures > 0;
        let shortest = if followed {
            ACTIVE_INTERVAL
        } else {
            IDLE_INTERVAL
        };
        shortest.max(self.list_cost.typical() * INTERVAL_PER_COST)
    }

    async fn refresh(&mut self) -> Result<(), kafka::Error> {
        self.failures = self.failures.saturating_add(1);
        let began = Instant::now();
        let mut listing = self.client.list_topics(began + METADATA_TIMEOUT).await?;
        // The pause grows with the cost, so a throttle or a slow link counts only up to a limit.
        self.list_cost.add(began.elapsed().min(METADATA_TIMEOUT));
        let mut held = self.tracker.missing_from(&listing);
        if !held.is_empty() {
            // The listing may be from a broker that has yet to hear of them.
            let deadline = Instant::now() + METADATA_TIMEOUT;
            held = self.client.held_by_others(held, deadline).await;
        }
        self.brokers_disagree = !held.is_empty();
        let held = Catalog::from_iter(held);
        listing.retain(|topic| held.get(&topic.name).is_none());
        listing.extend(held.topics().cloned());
        self.tracker.observe(listing);
        self.failures = 0;
        Ok(())
    }

    fn publish(&mut self, outcome: Result<(), kafka::Error>) -> View {
        let bootstrap = self.client.settings().bootstrap();
        let mut view = self.shared.view.borrow().clone();
        let mut changed = *view.catalog != *self.tracker.catalog();
        if changed {
            view.set_catalog(self.tracker.catalog().clone());
        }
        let first_answer = outcome.is_ok() && self.shared.last_answer.lock().is_none();
        match &outcome {
            Ok(()) if view.outage.take().is_some() || first_answer => {
                tracing::info!(bootstrap, "Kafka answers");
                changed = true;
            }
            // A new kind of failure is reported too: a broker may come back to refuse the password.
            Err(error) if self.last_fault != Some(error.fault) => {
                tracing::warn!(bootstrap, cause = error.message, "waiting for Kafka");
                let message = format!("Kafka cannot be reached at {bootstrap}: {error}");
                view.outage = Some(Reason::KafkaUnavailable.because(message));
                changed = true;
            }
            _ => {}
        }
        if changed {
            self.shared.view.send_replace(view.clone());
        }
        if outcome.is_ok() {
            *self.shared.last_answer.lock() = Some(Instant::now());
        }
        self.last_fault = outcome.err().map(|error| error.fault);
        view
    }
}
