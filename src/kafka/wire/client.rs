//! Sends requests to brokers, over a bounded number of connections to each.
//!
//! Invariants:
//! - Nothing of a request is sent after its deadline.
//! - A broker's throttle holds back only the client id that it was given for.

use std::{collections::HashMap, sync::Arc, time::Duration};

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    cache::MetadataCache, connection::Connection, failure::ConnectFailure, pool::Pool,
    sasl::authenticate_if_due,
};
use crate::{
    kafka::{Error, Fault, Settings, codec::Api},
    model::Broker,
};

const CONNECTIONS_PER_BROKER: usize = 8;
const MAX_THROTTLE: Duration = Duration::from_secs(300);

type ByAddress<T> = Arc<Mutex<HashMap<Arc<str>, T>>>;

/// Clones share everything. All clients of an instance share idle connections and metadata.
#[derive(Clone)]
pub struct Client {
    pub(super) cluster: Arc<Cluster>,
    /// Unset for the one in the settings.
    client_id: Option<Arc<str>>,
    permits: ByAddress<Arc<Semaphore>>,
    throttled_until: ByAddress<Instant>,
}

pub(super) struct Cluster {
    pool: Pool,
    pub metadata: MetadataCache,
    /// Where requests go that any broker can answer. Brokers lag behind each other, so it changes
    /// only when it fails.
    preferred: Mutex<Option<Arc<str>>>,
}

/// A connection for one request. It goes back to the pool once the response is read.
pub struct PooledConnection<'a> {
    client: &'a Client,
    connection: Connection,
    _permit: OwnedSemaphorePermit,
}

pub fn timed_out() -> Error {
    Fault::Retriable.because("Kafka did not answer in time")
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let cluster = Cluster {
            pool: Pool::new(settings),
            metadata: MetadataCache::new(),
            preferred: Mutex::default(),
        };
        Self {
            cluster: Arc::new(cluster),
            client_id: None,
            permits: Arc::default(),
            throttled_until: Arc::default(),
        }
    }

    /// One whose requests do not queue behind this one's.
    pub fn with_own_connections(&self) -> Self {
        Self {
            permits: Arc::default(),
            ..self.clone()
        }
    }

    /// Waits until a session may begin, which costs a broker so many connections.
    pub async fn wait_for_turn(&self, connections: f64) {
        (self.cluster.pool.pacer.acquire_for_session(connections)).await;
    }

    /// Brokers apply quotas by client id.
    pub fn with_client_id(&self, client_id: &str) -> Self {
        Self {
            client_id: Some(client_id.into()),
            throttled_until: Arc::default(),
            ..self.clone()
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.cluster.pool.settings
    }

    pub fn is_throttled(&self) -> bool {
        self.throttled_until
            .lock()
            .values()
            .any(|&until| Instant::now() < until)
    }

    /// Sends the request that `build` makes for the broker's version. With no `broker`, any will do.
    pub async fn send<A: Api>(
        &self,
        broker: Option<&Broker>,
        deadline: Instant,
        build: impl Fn(i16) -> A,
    ) -> Result<A::Response, Error> {
        let call = async |mut connection: PooledConnection<'_>| {
            let version = connection.version::<A>()?;
            let size = connection.send(&build(version), version).await?;
            connection.receive::<A>(size, version).await
        };
        self.with_connection(broker, deadline, call).await
    }

    /// For requests that the broker ties to one connection. `own` is that, until a request fails.
    pub async fn send_on<A: Api>(
        &self,
        own: &mut Option<Connection>,
        broker: &Broker,
        deadline: Instant,
        request: &A,
    ) -> Result<A::Response, Error> {
        let call = async {
            let mut connection = match own.take() {
                Some(connection) => connection,
                None => self.cluster.pool.take(&broker.address).await?,
            };
            authenticate_if_due(&mut connection).await?;
            let version = connection.version::<A>()?;
            let configured = &connection.config.transport.client_id;
            let client_id = self.client_id.as_ref().unwrap_or(configured).clone();
            let size = connection.send(request, version, &client_id).await?;
            let decoded = connection.receive::<A>(size, version).await?;
            *own = Some(connection);
            Ok(decoded.response)
        };
        timeout_at(deadline, call)
            .await
            .unwrap_or_else(|_| Err(timed_out()))
    }

    /// The version in which [`Client::send`] would send this request now.
    pub async fn version<A: Api>(
        &self,
        broker: Option<&Broker>,
        deadline: Instant,
    ) -> Result<i16, Error> {
        let look = async |connection: PooledConnection<'_>| {
            let version = connection.version::<A>();
            connection.release(Instant::now());
            Ok(version)
        };
        self.with_connection(broker, deadline, look).await?
    }

    async fn with_connection<'a, T, F: Future<Output = Result<T, Error>>>(
        &'a self,
        broker: Option<&Broker>,
        deadline: Instant,
        work: impl Fn(PooledConnection<'a>) -> F,
    ) -> Result<T, Error> {
        let candidates = match broker {
            Some(broker) => vec![broker.address.clone()],
            None => self.candidates(),
        };
        let mut cause = None;
        for (address, next) in candidates.iter().zip(candidates.iter().cycle().skip(1)) {
            // A timeout polls its future once even if it is overdue.
            if Instant::now() >= deadline {
                break;
            }
            let attempt = timeout_at(deadline, async { work(self.acquire(address).await?).await });
            let silence =
                |_| Err(ConnectFailure::NoResponse.at(address, "it did not answer in time"));
            let error = match attempt.await.unwrap_or_else(silence) {
                Err(error) if !error.is_permanent() => error,
                outcome => return outcome,
            };
            self.on_failure(address, Some(next).filter(|_| broker.is_none()));
            // A broker that refuses the password says more than one that is down.
            if cause.is_none() || !ConnectFailure::NoResponse.is_cause_of(&error) {
                cause = Some(error);
            }
        }
        Err(cause.unwrap_or_else(timed_out))
    }

    /// The known brokers and the bootstrap list, beginning with the preferred one.
    fn candidates(&self) -> Vec<Arc<str>> {
        let known = self.brokers().into_iter().map(|broker| broker.address);
        let bootstrap = self.settings().kafka_config().transport.bootstrap.clone();
        let mut all = known.chain(bootstrap).unique().collect_vec();
        let mut preferred = self.cluster.preferred.lock();
        let at = all
            .iter()
            .position(|address| Some(address) == preferred.as_ref());
        let at = at.unwrap_or_else(|| fastrand::usize(..all.len()));
        all.rotate_left(at);
        *preferred = Some(all[0].clone());
        all
    }

    /// `next` takes over if the failed broker was the preferred one.
    pub fn on_failure(&self, address: &Arc<str>, next: Option<&Arc<str>>) {
        self.cluster.pool.close_idle(address);
        let mut preferred = self.cluster.preferred.lock();
        if preferred.as_ref() == Some(address) && next.is_some() {
            *preferred = next.cloned();
        }
    }

    /// Waits for the broker's throttle to end.
    pub async fn wait_out_throttle(&self, address: &str) {
        let until = self.throttled_until.lock().get(address).copied();
        if let Some(until) = until.filter(|&until| Instant::now() < until) {
            sleep_until(until).await;
        }
    }

    pub async fn acquire(&self, address: &Arc<str>) -> Result<PooledConnection<'_>, Error> {
        self.wait_out_throttle(address).await;
        let permits = {
            let mut all = self.permits.lock();
            if !all.contains_key(address) {
                all.retain(|_, permits| Arc::strong_count(permits) > 1);
            }
            let new = || Arc::new(Semaphore::new(CONNECTIONS_PER_BROKER));
            all.entry(address.clone()).or_insert_with(new).clone()
        };
        let permit = permits.acquire_owned().await.map_err(|_| timed_out())?;
        let connection = self.cluster.pool.take(address).await?;
        Ok(PooledConnection {
            client: self,
            connection,
            _permit: permit,
        })
    }
}

impl PooledConnection<'_> {
    pub fn version<A: Api>(&self) -> Result<i16, Error> {
        self.connection.version::<A>()
    }

    /// Waits until the response begins, and returns its size.
    pub async fn send<A: Api>(&mut self, request: &A, version: i16) -> Result<usize, Error> {
        let configured = &self.connection.config.transport.client_id;
        let client_id = self.client.client_id.as_ref().unwrap_or(configured).clone();
        self.connection.send(request, version, &client_id).await
    }

    pub async fn receive<A: Api>(
        mut self,
        size: usize,
        version: i16,
    ) -> Result<A::Response, Error> {
        let decoded = self.connection.receive::<A>(size, version).await?;
        let throttle = Duration::from_millis(decoded.throttle_ms.try_into().unwrap_or(0));
        let now = Instant::now();
        let usable_at = now + throttle.min(MAX_THROTTLE);
        if usable_at > now {
            let mut throttled = self.client.throttled_until.lock();
            throttled.retain(|_, until| now < *until);
            throttled.insert(self.connection.address.clone(), usable_at);
        }
        self.release(usable_at);
        Ok(decoded.response)
    }

    fn release(self, usable_at: Instant) {
        self.client.cluster.pool.put(self.connection, usable_at);
    }
}
