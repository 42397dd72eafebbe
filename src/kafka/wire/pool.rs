//! Keeps idle connections, and paces attempts at a broker that cannot be reached.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    connection::Connection, pacer::Pacer, sasl::authenticate_if_due, throttles::MAX_THROTTLE,
};
use crate::{
    backoff::Backoff,
    kafka::{Error, Fault, Settings, error::ConnectFailure},
};

const PRUNE_INTERVAL: Duration = Duration::from_secs(1);
/// A caller whose turn came just before its deadline would only waste it.
const MAX_WAIT_FOR_TURN: Duration = Duration::from_secs(2);

pub struct Pool {
    pub settings: Settings,
    pub pacer: Pacer,
    state: Mutex<State>,
}

struct State {
    /// By address.
    shelves: HashMap<(Arc<str>, Purpose), Shelf>,
    failures: HashMap<Arc<str>, Failure>,
    next_prune: Instant,
}

/// Connections for one purpose are never used for the other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Common,
    /// For joins, which a coordinator may hold for minutes. They would take every idle connection.
    Held,
}

#[derive(Default)]
struct Shelf {
    /// The last one is used first, so that those left from a burst grow old.
    idle: Vec<Idle>,
    /// Wakes a caller that waits for its turn to open one.
    returned: Arc<Notify>,
}

struct Idle {
    connection: Connection,
    /// In the future while the broker throttles it.
    since: Instant,
}

struct Failure {
    error: Error,
    retry_at: Instant,
    backoff: Backoff,
}

impl Pool {
    pub fn new(settings: Settings) -> Self {
        let state = State {
            shelves: HashMap::new(),
            failures: HashMap::new(),
            next_prune: Instant::now(),
        };
        Self {
            pacer: Pacer::new(settings.connection_rate),
            settings,
            state: Mutex::new(state),
        }
    }

    /// Gives an idle connection, or else whichever comes first: one that is put back, or a new one.
    /// Fails at once, with the same error, for a while after an attempt to open one has failed.
    pub async fn take(&self, address: &Arc<str>, purpose: Purpose) -> Result<Connection, Error> {
        let key = (address.clone(), purpose);
        let mut turn = pin!(self.wait_for_turn(purpose));
        loop {
            let returned = match self.take_idle(&key) {
                Ok(mut connection) => {
                    if !connection.config.is_replaced()
                        && !connection.is_closed()
                        && authenticate_if_due(&mut connection).await.is_ok()
                    {
                        return Ok(connection);
                    }
                    continue;
                }
                Err(returned) => returned,
            };
            if let Some(failure) = self.state.lock().failures.get(address)
                && Instant::now() < failure.retry_at
            {
                return Err(failure.error.clone());
            }
            tokio::select! {
                biased;
                () = returned.notified() => {}
                turn = &mut turn => break turn?,
            }
        }
        let config = self.settings.kafka_config();
        let transport = &config.transport;
        let open = async {
            let mut connection = Connection::open(address, config.clone()).await?;
            authenticate_if_due(&mut connection)
                .await
                .map(|()| connection)
        };
        // Most calls find an idle connection, and need not carry the state of a handshake.
        let opened = timeout(transport.setup_timeout, Box::pin(open));
        let opened = opened.await.unwrap_or_else(|_| {
            Err(ConnectFailure::NoResponse.at(address, "the connection was not set up in time"))
        });
        let failures = &mut self.state.lock().failures;
        let before = failures.remove(address);
        if let Err(error) = &opened {
            if error.fault == Fault::Unreachable(ConnectFailure::NoResponse) {
                self.pacer.refund();
            }
            let (first, max) = transport.reconnect_backoff;
            let mut backoff =
                before.map_or_else(|| Backoff::new(first, max), |failure| failure.backoff);
            let retry_at = Instant::now() + backoff.next_delay();
            failures.insert(
                address.clone(),
                Failure {
                    error: error.clone(),
                    retry_at,
                    backoff,
                },
            );
        }
        opened
    }

    async fn wait_for_turn(&self, purpose: Purpose) -> Result<(), Error> {
        if purpose == Purpose::Held {
            self.pacer.acquire_for_session().await;
            return Ok(());
        }
        let turn = timeout(MAX_WAIT_FOR_TURN, self.pacer.acquire()).await;
        turn.map_err(|_| {
            Fault::Retriable.because("new connections wait for --kafka-connection-rate")
        })
    }

    /// If there is none, it gives what tells of the next.
    fn take_idle(&self, key: &(Arc<str>, Purpose)) -> Result<Connection, Arc<Notify>> {
        let now = Instant::now();
        let mut state = self.state.lock();
        if now >= state.next_prune {
            state.prune(now);
        }
        let shelf = state.shelves.entry(key.clone()).or_default();
        let last_usable = shelf.idle.iter().rposition(|idle| idle.since <= now);
        let last_usable = last_usable.ok_or_else(|| shelf.returned.clone())?;
        Ok(shelf.idle.remove(last_usable).connection)
    }

    pub fn put(&self, connection: Connection, purpose: Purpose) {
        let now = Instant::now();
        if connection.muted_until > now + MAX_THROTTLE {
            return;
        }
        let mut state = self.state.lock();
        let key = (connection.address.clone(), purpose);
        let shelf = state.shelves.entry(key).or_default();
        shelf.idle.push(Idle {
            since: connection.muted_until.max(now),
            connection,
        });
        shelf.returned.notify_one();
    }

    /// Whatever broke one connection has probably broken the others, and may not have told them.
    pub fn close_idle(&self, address: &Arc<str>) {
        let shelves = &mut self.state.lock().shelves;
        for purpose in [Purpose::Common, Purpose::Held] {
            (shelves.entry((address.clone(), purpose))).and_modify(|shelf| shelf.idle.clear());
        }
    }
}

impl State {
    fn prune(&mut self, now: Instant) {
        self.next_prune = now + PRUNE_INTERVAL;
        self.shelves.retain(|_, Shelf { idle, returned }| {
            idle.retain(|idle| now < idle.since + idle.connection.config.transport.max_idle);
            !idle.is_empty() || Arc::strong_count(returned) > 1
        });
        self.failures
            .retain(|_, failure| now < failure.retry_at + 60 * PRUNE_INTERVAL);
    }
}
