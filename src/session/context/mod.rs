//! What a session holds of its instance: the shared services, a permit, its queue of events, and
//! its entry in ListSessions.
//!
//! Invariant: the permit is held until the session's last event is read and its member has
//! left, so neither can pile up outside the limits.

mod inbox;
pub mod outbox;
mod permits;
mod summary;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use inbox::{Inbox, Lookup};
pub use outbox::Events;
use outbox::Outbox;
use parking_lot::Mutex;
pub use permits::{Capacity, Permits, SessionPermit};
pub use summary::{ReadTopic, Summary};
use tokio::task::JoinHandle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    kafka::{Admin, Client, Members, Producer, Readers, SharedNotify},
    memory::MemoryBudget,
    model::{Assignor, Problem, Reason},
    schemas::Registry,
    session::api::Event,
    topics::Watcher,
};

/// Long enough to wait out a rebalance that has a dead member in it.
pub const OPEN_TIMEOUT: Duration = Duration::from_secs(20);

/// What all sessions share.
pub struct Services {
    pub client: Client,
    pub transactional_id_prefix: String,
    pub admin: Admin,
    /// For the commits of sessions that join no group, which should not queue behind other calls.
    pub committer: Admin,
    pub members: Members,
    pub readers: Readers,
    pub permits: Arc<Permits>,
    pub budget: MemoryBudget,
    pub watcher: Watcher,
    pub registry: Arc<Registry>,
    /// For outputs, dead letters and retries outside transactions.
    pub producer: Producer,
    pub instance: String,
    /// Cancelled when the server starts to drain.
    pub shutdown: CancellationToken,
    /// Has a token for each session, and for each member that is leaving.
    pub tasks: TaskTracker,
    /// The open sessions, by id.
    pub summaries: Mutex<BTreeMap<String, Arc<Mutex<Summary>>>>,
}

pub struct SessionContext {
    pub id: String,
    pub services: Arc<Services>,
    /// Wakes the session's loop.
    pub notify: SharedNotify,
    pub permit: Arc<SessionPermit>,
    pub summary: Arc<Mutex<Summary>>,
}

pub fn shutting_down() -> Problem {
    Reason::ShuttingDown.because("this instance is shutting down; open again")
}

impl SessionContext {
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

    /// The assignor of the session that has this Kafka client id, if it is open on this instance.
    pub fn assignor_of(&self, kafka_client_id: &str) -> Option<Assignor> {
        let (_, session_id) = kafka_client_id.rsplit_once('.')?;
        self.services
            .summaries
            .lock()
            .get(session_id)?
            .lock()
            .assignor
    }

    /// Lists the session, and sends Opened.
    pub fn announce(&self, outbox: &Outbox, assignor: Option<Assignor>, lease: Option<Duration>) {
        self.summary.lock().assignor = assignor;
        (self.services.summaries.lock()).insert(self.id.clone(), self.summary.clone());
        tracing::info!("opened");
        let group_id = self.summary.lock().group_id.clone();
        outbox.push(Event::Opened {
            session_id: self.id.clone(),
            group_id,
            instance: self.services.instance.clone(),
            assignor,
            lease,
        });
    }

    /// For work that may outlast the session, such as leaving its group. The work keeps the session's
    /// permit, and a shutdown waits for it.
    pub fn finish_in_background(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        let permit = self.permit.clone();
        self.services.tasks.spawn(async move {
            work.await;
            drop(permit);
        })
    }
}

impl Drop for SessionContext {
    fn drop(&mut self) {
        self.services.summaries.lock().remove(&self.id);
    }
}
