//! Sends requests to brokers, over a bounded number of connections to each.
//!
//! Invariants:
//! - A request fails for a broker's silence, and never for a throttle or for a link that still
//!   moves bytes. Its deadline moves back by the time that those take.
//! - Nothing of a request is sent after that deadline, or after its caller has dropped it.
//! - No request for a leader or a coordinator goes to a broker that the cluster has dropped.
//! - A broker's throttle holds back only the client id and the kind of request that it was given for.

use std::{borrow::Borrow, collections::HashMap, sync::Arc, time::Duration};

use itertools::Itertools;
use kafka_protocol::messages::FetchRequest;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};

use super::{
    brokers::Brokers,
    cache::MetadataCache,
    connection::Connection,
    deadline::{Deadline, Delays, Timer, timed_out},
    pool::{Pool, Purpose},
    sasl::authenticate_if_due,
    throttles::{Quota, Throttles},
};
use crate::{
    kafka::{Error, Fault, Settings, codec::Api, error::ConnectFailure},
    model::Broker,
};

const CONNECTIONS_PER_BROKER: usize = 8;

type ByAddress<T> = Arc<Mutex<HashMap<Arc<str>, T>>>;

/// Clones share everything. All clients of an instance share idle connections and metadata.
#[derive(Clone)]
pub struct Client {
    pub(super) cluster: Arc<Cluster>,
    /// Unset for the one in the settings.
    client_id: Option<Arc<str>>,
    permits: ByAddress<Arc<Semaphore>>,
    connections_per_broker: usize,
    /// Of the requests that share `permits`.
    delays: Delays,
    throttles: Arc<Throttles>,
}

pub(super) struct Cluster {
    pool: Pool,
    pub brokers: Mutex<Brokers>,
    pub metadata: MetadataCache,
    /// Where requests go that any broker can answer. Brokers lag behind each other, so it changes
    /// only when it fails or another knows more.
    preferred: Mutex<Option<Arc<str>>>,
}

/// A connection for one request. It goes back to the pool once the response is read.
pub struct PooledConnection<'a> {
    client: &'a Client,
    connection: Connection,
    timer: Timer,
    _permit: OwnedSemaphorePermit,
}

/// The connection of a request that was held. It goes back to the pool when this is dropped.
pub struct HeldConnection {
    cluster: Arc<Cluster>,
    connection: Option<Connection>,
}

impl Drop for HeldConnection {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.cluster.pool.put(connection, Purpose::Held);
        }
    }
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let cluster = Cluster {
            pool: Pool::new(settings),
            brokers: Mutex::default(),
            metadata: MetadataCache::new(),
            preferred: Mutex::default(),
        };
        Self {
            cluster: Arc::new(cluster),
            client_id: None,
            connections_per_broker: CONNECTIONS_PER_BROKER,
            permits: Arc::default(),
            delays: Delays::default(),
            throttles: Arc::default(),
        }
    }

    /// One whose requests do not queue behind this one's, and whose deadlines they do not move.
    pub fn with_own_connections(&self) -> Self {
        self.with_connections(CONNECTIONS_PER_BROKER)
    }

    /// The same, with up to this many to each broker.
    pub fn with_connections(&self, connections_per_broker: usize) -> Self {
        Self {
            connections_per_broker,
            permits: Arc::default(),
            delays: Delays::default(),
            ..self.clone()
        }
    }

    /// Waits until a session may begin, which costs a broker a connection.
    pub async fn wait_for_turn(&self) {
        self.cluster.pool.pacer.acquire_for_session().await;
    }

    /// Brokers apply quotas by client id.
    pub fn with_client_id(&self, client_id: &str) -> Self {
        Self {
            client_id: Some(client_id.into()),
            throttles: Arc::default(),
            ..self.clone()
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.cluster.pool.settings
    }

    /// Whether a broker throttles its fetches.
    pub fn is_throttled(&self) -> bool {
        self.throttled_until::<FetchRequest>().is_some()
    }

    /// When the last broker ends its throttle on requests of this kind. Unset if none has one.
    pub fn throttled_until<A: Api>(&self) -> Option<Instant> {
        self.throttles.last_end(Quota::of::<A>())
    }

    pub fn deadline(&self, at: Instant) -> Deadline {
        Deadline::new(at, &self.delays)
    }

    fn timer(&self, deadline: Instant) -> Timer {
        let stall_timeout = self.settings().kafka_config().transport.stall_timeout;
        Timer::new(deadline, stall_timeout, self.delays.clone())
    }

    fn client_id(&self, connection: &Connection) -> Arc<str> {
        let configured = &connection.config.transport.client_id;
        self.client_id.as_ref().unwrap_or(configured).clone()
    }

    /// Sends the request that `build` makes for the broker's version. With no `broker`, any will do.
    pub async fn send<A: Api>(
        &self,
        broker: Option<&Broker>,
        deadline: Instant,
        build: impl Fn(i16) -> A,
    ) -> Result<A::Response, Error> {
        let address = broker.map(|broker| &broker.address);
        if let Some(address) = address {
            self.check_listed(address, deadline).await?;
        }
        let call = async |mut connection: PooledConnection<'_>| {
            let version = connection.version::<A>()?;
            let size = connection.send(&build(version), version).await?;
            connection.receive::<A>(size, version).await
        };
        self.with_connection::<A, _, _>(address, deadline, call)
            .await
    }

    /// For requests that the broker ties to one connection. `own` is that, until a request fails.
    pub async fn send_on<A: Api>(
        &self,
        own: &mut Option<Connection>,
        broker: &Broker,
        deadline: Instant,
        request: &A,
    ) -> Result<A::Response, Error> {
        (self.send_alone::<A, _>((own, Purpose::Common), broker, deadline, |_| request)).await
    }

    /// For a request that the broker may hold for `time_limit`. It leaves its connection in `held`.
    pub async fn send_held<A: Api>(
        &self,
        held: &mut Option<HeldConnection>,
        broker: &Broker,
        time_limit: Duration,
        build: impl Fn(i16) -> A,
    ) -> Result<A::Response, Error> {
        let held = held.get_or_insert_with(|| HeldConnection {
            cluster: self.cluster.clone(),
            connection: None,
        });
        (held.connection).take_if(|connection| connection.address != broker.address);
        let own = (&mut held.connection, Purpose::Held);
        (self.send_alone::<A, _>(own, broker, Instant::now() + time_limit, build)).await
    }

    async fn send_alone<A: Api, R: Borrow<A>>(
        &self,
        (own, purpose): (&mut Option<Connection>, Purpose),
        broker: &Broker,
        deadline: Instant,
        build: impl Fn(i16) -> R,
    ) -> Result<A::Response, Error> {
        let listed = self.check_listed(&broker.address, deadline).await;
        listed.inspect_err(|_| *own = None)?;
        let timer = &mut self.timer(deadline);
        if let Some(connection) = own {
            timer.wait_out(connection.muted_until).await;
        }
        let connect = async {
            let mut connection = match own.take() {
                Some(connection) => connection,
                None => self.cluster.pool.take(&broker.address, purpose).await?,
            };
            authenticate_if_due(&mut connection).await?;
            Ok(connection)
        };
        let connected = timeout_at(timer.deadline, connect).await;
        let mut connection = connected.unwrap_or_else(|_| Err(timed_out()))?;
        let version = connection.version::<A>()?;
        let client_id = self.client_id(&connection);
        let request = build(version);
        let size = (connection.send(request.borrow(), version, &client_id, timer)).await?;
        let response = connection.receive::<A>(size, version, timer).await?;
        *own = Some(connection);
        Ok(response)
    }

    /// The version in which [`Client::send`] would send this request now.
    pub async fn version<A: Api>(
        &self,
        broker: Option<&Broker>,
        deadline: Instant,
    ) -> Result<i16, Error> {
        let address = broker.map(|broker| &broker.address);
        let look = async |connection: PooledConnection<'_>| {
            let version = connection.version::<A>();
            connection.release();
            Ok(version)
        };
        self.with_connection::<A, _, _>(address, deadline, look)
            .await?
    }

    pub(super) async fn with_connection<'a, A: Api, T, F: Future<Output = Result<T, Error>>>(
        &'a self,
        broker: Option<&Arc<str>>,
        deadline: Instant,
        work: impl Fn(PooledConnection<'a>) -> F,
    ) -> Result<T, Error> {
        let candidates = match broker {
            Some(address) => vec![address.clone()],
            None => self.candidates(),
        };
        let deadline = self.deadline(deadline);
        let mut cause = None;
        for (address, next) in candidates.iter().zip(candidates.iter().cycle().skip(1)) {
            // A timeout polls its future once even if it is overdue.
            if deadline.has_passed() {
                break;
            }
            let attempt =
                async { work(self.take_connection::<A>(address, deadline.at()).await?).await };
            // The state of a request would otherwise be part of every future above this one.
            let error = match Box::pin(attempt).await {
                Err(error) if !error.is_permanent() => error,
                outcome => return outcome,
            };
            self.on_failure(address, Some(next).filter(|_| broker.is_none()));
            // A broker that refuses the password says more than one that is down.
            if cause.is_none() || error.fault != Fault::Unreachable(ConnectFailure::NoResponse) {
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

    pub(super) fn preferred(&self) -> Option<Arc<str>> {
        self.cluster.preferred.lock().clone()
    }

    pub(super) fn prefer(&self, address: &Arc<str>) {
        *self.cluster.preferred.lock() = Some(address.clone());
    }

    /// `next` takes over if the failed broker was the preferred one.
    pub fn on_failure(&self, address: &Arc<str>, next: Option<&Arc<str>>) {
        self.cluster.pool.close_idle(address);
        let mut preferred = self.cluster.preferred.lock();
        if preferred.as_ref() == Some(address) && next.is_some() {
            *preferred = next.cloned();
        }
    }

    /// A connection for one request of this kind, whose response must begin by `deadline`.
    pub async fn connect<A: Api>(
        &self,
        address: &Arc<str>,
        deadline: Instant,
    ) -> Result<PooledConnection<'_>, Error> {
        self.check_listed(address, deadline).await?;
        self.take_connection::<A>(address, deadline).await
    }

    async fn take_connection<A: Api>(
        &self,
        address: &Arc<str>,
        deadline: Instant,
    ) -> Result<PooledConnection<'_>, Error> {
        let mut timer = self.timer(deadline);
        if let Some(until) = self.throttles.end(address, Quota::of::<A>()) {
            timer.wait_out(until).await;
        }
        let permits = {
            let mut all = self.permits.lock();
            if !all.contains_key(address) {
                all.retain(|_, permits| Arc::strong_count(permits) > 1);
            }
            let new = || Arc::new(Semaphore::new(self.connections_per_broker));
            all.entry(address.clone()).or_insert_with(new).clone()
        };
        let silent = || ConnectFailure::silent(address);
        // The requests that have the connections may be on a slow link.
        let in_queue = self.deadline(timer.deadline);
        let permit = in_queue.limit(permits.acquire_owned()).await;
        let permit = permit.ok().and_then(Result::ok).ok_or_else(silent)?;
        timer.deadline = in_queue.at();
        let connection = timeout_at(
            timer.deadline,
            self.cluster.pool.take(address, Purpose::Common),
        )
        .await;
        Ok(PooledConnection {
            client: self,
            connection: connection.map_err(|_| silent())??,
            timer,
            _permit: permit,
        })
    }
}

impl PooledConnection<'_> {
    pub(super) fn address(&self) -> &Arc<str> {
        &self.connection.address
    }

    pub fn version<A: Api>(&self) -> Result<i16, Error> {
        self.connection.version::<A>()
    }

    /// Waits until the response begins, and returns its size.
    pub async fn send<A: Api>(&mut self, request: &A, version: i16) -> Result<usize, Error> {
        let client_id = self.client.client_id(&self.connection);
        (self.connection)
            .send(request, version, &client_id, &mut self.timer)
            .await
    }

    /// The time since [`PooledConnection::send`] returned does not count.
    pub async fn receive<A: Api>(
        mut self,
        size: usize,
        version: i16,
    ) -> Result<A::Response, Error> {
        let connection = &mut self.connection;
        let response = (connection.receive::<A>(size, version, &mut self.timer)).await?;
        let throttles = &self.client.throttles;
        throttles.add(
            &connection.address,
            Quota::of::<A>(),
            connection.muted_until,
        );
        self.release();
        Ok(response)
    }

    fn release(self) {
        self.client
            .cluster
            .pool
            .put(self.connection, Purpose::Common);
    }
}
