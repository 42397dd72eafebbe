//! Finds groups' coordinators, and sends calls to them.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    sync::Arc,
    time::Duration,
};

use kafka_protocol::messages::FindCoordinatorRequest;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Admin,
    batcher::{Batcher, ByGroup, GroupRequest, one_by_one},
};
use crate::{
    backoff::Backoff,
    kafka::{
        Client, Error,
        wire::{
            CoordinatorKind, FIRST_BATCHED_FIND_VERSION, find_coordinator, first_coordinator, text,
        },
    },
    model::Broker,
};

const CACHED_GROUPS: NonZeroUsize = NonZeroUsize::MIN.saturating_add(200_000);
/// Cached coordinators expire, because a former coordinator that missed the change still answers.
const MAX_AGE: Duration = Duration::from_secs(60);
const MOVE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Coordinators {
    /// Each coordinator with the time of its lookup. The key is a hash, since group ids may be long.
    cache: Mutex<LruCache<u64, (Broker, Instant)>>,
    hasher: RandomState,
    lookups: Arc<Batcher<FindCoordinators>>,
}

impl Coordinators {
    pub fn new() -> Self {
        let mut cache = LruCache::unbounded();
        cache.resize(CACHED_GROUPS);
        Self {
            cache: Mutex::new(cache),
            hasher: RandomState::new(),
            lookups: Arc::default(),
        }
    }
}

impl Admin {
    /// Kafka creates the offsets log when it is first asked for a coordinator.
    pub async fn coordinator(&self, group: &str, deadline: Instant) -> Result<Broker, Error> {
        let Coordinators {
            cache,
            hasher,
            lookups,
        } = &*self.coordinators;
        let key = hasher.hash_one(group);
        if let Some((broker, found_at)) = cache.lock().get(&key)
            && found_at.elapsed() < MAX_AGE
        {
            return Ok(broker.clone());
        }
        let broker = retry(deadline, || {
            lookups.call(&self.client, None, group, deadline)
        })
        .await?;
        cache.lock().put(key, (broker.clone(), Instant::now()));
        Ok(broker)
    }

    /// Makes one attempt. After a failure, the next call looks the coordinator up again.
    pub(in crate::kafka) async fn at_coordinator<T, F: Future<Output = Result<T, Error>>>(
        &self,
        group: &str,
        deadline: Instant,
        call: impl FnOnce(Broker) -> F,
    ) -> Result<T, Error> {
        let outcome = call(self.coordinator(group, deadline).await?).await;
        if outcome.as_ref().is_err_and(Error::is_retriable) {
            self.coordinators
                .cache
                .lock()
                .pop(&self.coordinators.hasher.hash_one(group));
        }
        outcome
    }

    /// Completes once other calls have found the group's coordinator elsewhere.
    pub(in crate::kafka) async fn coordinator_moved(&self, group: &str, from: &Broker) {
        loop {
            sleep(MOVE_CHECK_INTERVAL).await;
            let found = Box::pin(self.coordinator(group, Instant::now() + MOVE_CHECK_INTERVAL));
            if found.await.is_ok_and(|broker| broker != *from) {
                return;
            }
        }
    }

    /// Sends a request together with those of other groups. Reads are retried, and writes are not.
    pub(super) async fn batched<R: GroupRequest>(
        &self,
        batcher: &Arc<Batcher<R>>,
        group: &str,
        deadline: Instant,
    ) -> Result<R::Output, Error> {
        let call = |broker| async move {
            batcher
                .call(&self.client, Some(&broker), group, deadline)
                .await
        };
        let attempt = || self.at_coordinator(group, deadline, call);
        if R::IS_WRITE {
            attempt().await
        } else {
            retry(deadline, attempt).await
        }
    }
}

/// Repeats a call while its coordinator is moving, loading or unreachable.
pub async fn retry<T, F: Future<Output = Result<T, Error>>>(
    deadline: Instant,
    attempt: impl Fn() -> F,
) -> Result<T, Error> {
    let backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
    (backoff.retry(|| deadline, Error::is_retriable, attempt)).await
}

struct FindCoordinators;

impl GroupRequest for FindCoordinators {
    type Output = Broker;

    async fn send(
        client: &Client,
        _: Option<&Broker>,
        groups: &[String],
        deadline: Instant,
    ) -> Result<ByGroup<Broker>, Error> {
        // Brokers' versions can differ, so only the response shows whether all were asked for.
        let build = |version| match version {
            FIRST_BATCHED_FIND_VERSION.. => FindCoordinatorRequest::default()
                .with_coordinator_keys(groups.iter().map(|group| text(group)).collect()),
            _ => FindCoordinatorRequest::default().with_key(text(&groups[0])),
        };
        let response = client.send(None, deadline, build).await?;
        if response.coordinators.is_empty() {
            let find = |group: String| async move {
                find_coordinator(client, CoordinatorKind::Group, &group, deadline).await
            };
            let mut found = one_by_one(&groups[1..], find).await;
            found.insert(groups[0].clone(), first_coordinator(&response));
            return Ok(found);
        }
        let brokers = response.coordinators.iter().map(|found| {
            let broker = Error::check(found.error_code)
                .map(|()| Broker::new(*found.node_id, &found.host, found.port));
            (found.key.to_string(), broker)
        });
        Ok(brokers.collect())
    }
}
