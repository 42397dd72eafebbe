//! Runs each member on a task, so that its heartbeats do not wait for its session's work.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    link::Link,
    standing::{MemberConfig, MemberEvent, Predecessor},
    state::MemberState,
};
use crate::{
    kafka::{Admin, Client, Error, Fault, SharedNotify, admin::send_commit},
    model::{Assignor, Generation, StoredOffset, TopicPartition},
};

/// To each broker, for each kind of request. They open only as requests overlap.
const CONNECTIONS: usize = 64;
/// A commit that is given up may still arrive, and overwrite a newer one. So a KIP-848 member waits
/// for as long as Kafka's default session timeout, and a classic one for its own.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(45);
/// The partitions of a worker that has died wait this long for their next owner.
const MAX_LEASE: Duration = Duration::from_secs(5);

/// The connections that an instance's members share. A broker answers a connection's requests one at
/// a time, so those that wait for the offsets log are kept apart from those that do not.
#[derive(Clone)]
pub struct Members {
    admin: Admin,
    classic_heartbeats: Client,
    full_heartbeats: Client,
    commits: Client,
    /// Each running member holds a clone.
    running: Arc<()>,
}

/// Who a member is.
#[derive(Clone)]
pub struct Identity {
    pub group: Arc<str>,
    pub client_id: String,
    /// Unset in a share group.
    pub assignor: Option<Assignor>,
    pub instance_id: Option<String>,
    pub drain_timeout: Duration,
}

/// Dropping it stops its heartbeats, and tells the group nothing.
pub struct Member {
    shared: Arc<Shared>,
    commits: Client,
    task: AbortOnDropHandle<()>,
}

struct Shared {
    state: Mutex<MemberState>,
    link: Link,
    /// Wakes the task.
    changed: Notify,
    /// Says whether the member has failed, as it does when a successor has fenced it.
    is_out: watch::Sender<bool>,
}

impl Members {
    pub fn new(admin: &Admin) -> Self {
        let lane = || admin.client.with_connections(CONNECTIONS);
        Self {
            admin: admin.clone(),
            classic_heartbeats: lane(),
            full_heartbeats: lane(),
            commits: lane(),
            running: Arc::default(),
        }
    }

    /// How long a client may go on working without a session. The group outwaits it, even if the
    /// instance dies just before a heartbeat.
    pub fn lease(&self) -> Duration {
        let settings = self
            .commits
            .settings()
            .kafka_config()
            .member(Duration::ZERO);
        MAX_LEASE.min(settings.session_timeout / 2)
    }

    /// The member joins once it has a topic. It wakes `notify` when it has an event.
    pub fn start(
        &self,
        identity: &Identity,
        predecessor: Option<Predecessor>,
        notify: &SharedNotify,
    ) -> Result<Member, Error> {
        let settings = self.commits.settings();
        settings.check_writable()?;
        let config = MemberConfig {
            assignor: identity.assignor,
            instance_id: identity.instance_id.clone(),
            settings: settings.kafka_config().member(identity.drain_timeout),
        };
        let heartbeats = match identity.assignor {
            None | Some(Assignor::Broker) => &self.full_heartbeats,
            Some(_) => &self.classic_heartbeats,
        };
        let shared = Arc::new(Shared {
            state: MemberState::new(Instant::now(), config.clone(), predecessor).into(),
            link: Link {
                admin: self.admin.clone(),
                client: heartbeats.with_client_id(&identity.client_id),
                group: identity.group.clone(),
                config,
            },
            changed: Notify::new(),
            is_out: watch::Sender::new(false),
        });
        let task = run(shared.clone(), self.running.clone(), notify.clone());
        Ok(Member {
            task: AbortOnDropHandle::new(tokio::spawn(task.in_current_span())),
            commits: self.commits.with_client_id(&identity.client_id),
            shared,
        })
    }
}

async fn run(shared: Arc<Shared>, running: Arc<()>, notify: SharedNotify) {
    let link = &shared.link;
    let mut calls = FuturesUnordered::new();
    // A sync goes over its join's connection, since waiting for a new one could outlast the session.
    let mut connection = None;
    loop {
        let now = Instant::now();
        let deadline = {
            let state = &mut *shared.state.lock();
            state.standing.config.settings.heartbeat_interval =
                (link.config.settings).heartbeat_interval_among(Arc::strong_count(&running));
            while let Some(request) = state.next_request(now) {
                let mut held = connection.take_if(|_| request.held_for().is_some());
                calls.push(Box::pin(async move {
                    let answer = link.send(&request, &mut held).await;
                    (request, answer, held)
                }));
            }
            drop(connection);
            if state.has_left() {
                return;
            } else if state.standing.has_failed {
                shared.is_out.send_replace(true);
            }
            if state.standing.has_event() {
                notify.notify_one();
            }
            state.next_deadline(now)
        };
        let timer = OptionFuture::from(deadline.map(|deadline| sleep_until(deadline.into())));
        connection = tokio::select! {
            Some((request, answer, held)) = calls.next() => {
                shared.state.lock().on_answer(Instant::now(), &request, answer);
                held
            }
            () = shared.changed.notified() => None,
            Some(()) = timer => None,
        };
    }
}

impl Member {
    pub fn id(&self) -> String {
        self.shared.state.lock().id().to_owned()
    }

    pub fn generation(&self) -> Option<Generation> {
        self.shared.state.lock().generation()
    }

    /// An error is final.
    pub fn poll(&self) -> Result<Option<MemberEvent>, Error> {
        self.shared.state.lock().standing.poll()
    }

    pub fn update(&self, change: impl FnOnce(&mut MemberState, Instant)) {
        change(&mut self.shared.state.lock(), Instant::now());
        self.shared.changed.notify_one();
    }

    /// Keep one in flight, since two could be stored in either order.
    pub fn commit(
        &self,
        generation: Generation,
        offsets: Vec<(TopicPartition, StoredOffset)>,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let (shared, client) = (self.shared.clone(), self.commits.clone());
        async move {
            let Link {
                admin,
                group,
                config,
                ..
            } = &shared.link;
            let deadline = tokio::time::Instant::now()
                + match config.assignor {
                    Some(Assignor::Broker) => COMMIT_TIMEOUT,
                    _ => config.settings.session_timeout,
                };
            let commit = |broker| async move {
                let from = (&**group, Some(&generation));
                tokio::select! {
                    outcomes = send_commit(&client, &broker, from, &offsets, deadline) => outcomes,
                    () = admin.coordinator_moved(group, &broker) => {
                        Err(Fault::Retriable.because("the coordinator has moved"))
                    }
                }
            };
            let outcomes = admin.at_coordinator(group, deadline, commit).await?;
            Error::check_all(outcomes.into_iter().filter_map(|(_, it)| it.err()))
        }
    }

    /// Stays in the group for `lease`, with all its partitions, unless a successor takes its place.
    pub async fn linger(&self, lease: Duration) {
        self.update(|state, _| state.retire());
        let mut is_out = self.shared.is_out.subscribe();
        tokio::select! {
            _ = is_out.wait_for(|&is_out| is_out) => {}
            () = sleep(lease) => {}
        }
    }

    /// With `keeps_place`, a static member's partitions wait for its successor, for a session timeout.
    pub async fn leave(self, keeps_place: bool) {
        self.update(|state, now| state.leave(now, keeps_place));
        self.task.await.ok();
    }
}
