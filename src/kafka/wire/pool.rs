//! Keeps idle connections, and paces attempts at a broker that cannot be reached.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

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
    /// By address. The last one is used first, so that those left from a burst grow old.
    idle: HashMap<Arc<str>, Vec<Idle>>,
    failures: HashMap<Arc<str>, Failure>,
    next_prune: Instant,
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
            idle: HashMap::new(),
            failures: HashMap::new(),
            next_prune: Instant::now(),
        };
        Self {
            pacer: Pacer::new(settings.connection_rate),
            settings,
            state: Mutex::new(state),
        }
    }

    /// Fails at once, with the same error, for a while after an attempt has failed.
    pub async fn take(&self, address: &Arc<str>) -> Result<Connection, Error> {
        while let Some(mut connection) = self.take_idle(address) {
            if !connection.config.is_replaced()
                && !connection.is_closed()
                && authenticate_if_due(&mut connection).await.is_ok()
            {
                return Ok(connection);
            }
        }
        if let Some(failure) = self.state.lock().failures.get(address)
            && Instant::now() < failure.retry_at
        {
            return Err(failure.error.clone());
        }
        if timeout(MAX_WAIT_FOR_TURN, self.pacer.acquire(1.0))
            .await
            .is_err()
        {
            return Err(
                Fault::Retriable.because("new connections wait for --kafka-connection-rate")
            );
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

    fn take_idle(&self, address: &str) -> Option<Connection> {
        let now = Instant::now();
        let mut state = self.state.lock();
        if now >= state.next_prune {
            state.prune(now);
        }
        let idle = state.idle.get_mut(address)?;
        let last_usable = idle.iter().rposition(|idle| idle.since <= now)?;
        Some(idle.remove(last_usable).connection)
    }

    pub fn put(&self, connection: Connection) {
        let now = Instant::now();
        if connection.muted_until > now + MAX_THROTTLE {
            return;
        }
        let mut state = self.state.lock();
        let idle = state.idle.entry(connection.address.clone()).or_default();
        idle.push(Idle {
            since: connection.muted_until.max(now),
            connection,
        });
    }

    /// Whatever broke one connection has probably broken the others, and may not have told them.
    pub fn close_idle(&self, address: &str) {
        self.state.lock().idle.remove(address);
    }
}

impl State {
    fn prune(&mut self, now: Instant) {
        self.next_prune = now + PRUNE_INTERVAL;
        self.idle.retain(|_, idle| {
            idle.retain(|idle| now < idle.since + idle.connection.config.transport.max_idle);
            !idle.is_empty()
        });
        self.failures
            .retain(|_, failure| now < failure.retry_at + 60 * PRUNE_INTERVAL);
    }
}
