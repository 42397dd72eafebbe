//! Polls the cluster's metadata on one thread, for every session and watch.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, timeout},
};

use super::{Catalog, View, tracker::Tracker};
use crate::{
    background,
    kafka::{self, Cluster, Settings},
    model::{Problem, Reason, Topic, TopicId},
};

const ACTIVE_INTERVAL: Duration = Duration::from_millis(100);
const OUTAGE_INTERVAL: Duration = Duration::from_millis(500);
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
/// Ids cost a second request, and change only when a name is reused.
const IDS_INTERVAL: Duration = Duration::from_millis(500);
/// Lists and ids each take a fortieth of the time at most: 5% together.
const INTERVAL_PER_COST: u32 = 40;
/// The reader's broker may be the one that lags, so a wait for agreement must end.
const METADATA_LAG_TIMEOUT: Duration = Duration::from_secs(10);
/// One failure may be a single broker's.
const FAILURES_IN_AN_OUTAGE: u32 = 2;

type RefreshRequest = oneshot::Sender<Result<Arc<Catalog>, Problem>>;

/// Its thread ends when the last clone is dropped.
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
    pub fn start(settings: Settings) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel(1024);
        let shared = Arc::<Shared>::default();
        let poller = Poller {
            settings,
            shared: shared.clone(),
            cluster: None,
            tracker: Tracker::default(),
            failures: 0,
            list_cost: Cost::default(),
            ids_cost: Cost::default(),
            ids_due: Instant::now(),
        };
        background::spawn_thread("topic-watcher", || poller.run(inbox))?;
        Ok(Self { requests, shared })
    }

    /// Polling is fast while one of these lives. Call [`Watcher::fresh`] next, to wake it.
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

    /// Waits out an outage, until a refresh that began after this call has succeeded.
    ///
    /// A reader's broker may have said that the topics with the `replaced` ids are gone. The
    /// watcher's broker can lag behind that one, so this also waits for it to agree.
    pub async fn eventually_fresh(&self, replaced: &[TopicId]) {
        let deadline = Instant::now() + METADATA_LAG_TIMEOUT;
        let is_replaced = |topic: &Topic| topic.id.is_some_and(|id| replaced.contains(&id));
        loop {
            match self.fresh().await {
                Err(_) => sleep(OUTAGE_INTERVAL).await,
                Ok(catalog)
                    if Instant::now() < deadline
                        && !replaced.is_empty()
                        && catalog.topics().any(is_replaced) =>
                {
                    sleep(ACTIVE_INTERVAL).await
                }
                Ok(_) => return,
            }
        }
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

/// The median of the last few timings, so that one slow answer does not delay the next listing.
#[derive(Default)]
struct Cost(VecDeque<Duration>);

impl Cost {
    fn time<T, E>(&mut self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let began = Instant::now();
        let result = work()?;
        self.0.push_front(began.elapsed());
        self.0.truncate(5);
        Ok(result)
    }

    fn typical(&self) -> Duration {
        // The first listings include connecting, so too few timings count as none.
        let median = self.0.iter().sorted().nth(2).filter(|_| self.0.len() == 5);
        median.copied().unwrap_or_default()
    }
}

struct Poller {
    settings: Settings,
    shared: Arc<Shared>,
    cluster: Option<Cluster>,
    tracker: Tracker,
    failures: u32,
    list_cost: Cost,
    ids_cost: Cost,
    ids_due: Instant,
}

impl Poller {
    async fn run(mut self, mut inbox: mpsc::Receiver<RefreshRequest>) {
        let mut requests: Vec<RefreshRequest> = Vec::new();
        loop {
            let mut outcome = self.refresh(!requests.is_empty());
            if outcome.is_err() && self.failures < FAILURES_IN_AN_OUTAGE
                || outcome.is_ok() && self.tracker.has_unconfirmed_deletions()
            {
                sleep(ACTIVE_INTERVAL).await;
                outcome = self.refresh(!requests.is_empty());
            }
            let view = self.publish(outcome);
            for request in requests.drain(..) {
                let answer = view.outage.clone().map_or(Ok(view.catalog.clone()), Err);
                request.send(answer).ok();
            }
            // However many ask, the watcher rests as long as it works.
            sleep(self.list_cost.typical() + self.ids_cost.typical()).await;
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

    fn refresh(&mut self, with_all_ids: bool) -> Result<(), kafka::Error> {
        self.failures = self.failures.saturating_add(1);
        let cluster = match &mut self.cluster {
            Some(cluster) => cluster,
            none => none.insert(Cluster::new(&self.settings)?),
        };
        let listing = self.list_cost.time(|| cluster.topics())?;
        let all = with_all_ids || Instant::now() >= self.ids_due;
        let names: Vec<_> = (listing.iter())
            .filter(|topic| all || self.tracker.needs_id(topic))
            .map(|topic| topic.name.clone())
            .collect();
        let ids = if all {
            let ids = self.ids_cost.time(|| cluster.ids(&names))?;
            self.ids_due =
                Instant::now() + IDS_INTERVAL.max(self.ids_cost.typical() * INTERVAL_PER_COST);
            ids
        } else {
            cluster.ids(&names)?
        };
        self.tracker.observe(listing, &ids);
        self.failures = 0;
        Ok(())
    }

    fn publish(&self, outcome: Result<(), kafka::Error>) -> View {
        let bootstrap = self.settings.bootstrap();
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
            Err(error) => {
                // A broker that was unavailable may come back to refuse the password.
                let kind = error.message.split(':').next().unwrap_or_default();
                if (view.outage.as_ref()).is_none_or(|outage| !outage.message.contains(kind)) {
                    tracing::warn!(bootstrap, cause = error.message, "waiting for Kafka");
                    let message = format!("Kafka cannot be reached at {bootstrap}: {error}");
                    view.outage = Some(Reason::KafkaUnavailable.because(message));
                    changed = true;
                }
            }
            _ => {}
        }
        if changed {
            self.shared.view.send_replace(view.clone());
        }
        if outcome.is_ok() {
            *self.shared.last_answer.lock() = Some(Instant::now());
        }
        view
    }
}
