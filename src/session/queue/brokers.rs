//! Decides what a queue session asks of each broker next: acks and renewals first, then records.
//!
//! Invariants: a broker has one request at a time. All fetches together ask for no more records
//! than the window has room for.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};

use super::{held::Key, state::QueueState};
use crate::{
    kafka::{self, AckOutcome, AckType, ShareAcks, ShareFetched, ShareSession},
    model::{Broker, PartitionId},
};

/// Acks wait behind a fetch, and so do other brokers that need its share of the window.
const SHORT_WAIT: Duration = Duration::from_millis(100);
const LONG_WAIT: Duration = Duration::from_millis(500);
const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(200);
/// Until a broker says. None allows less by default.
const ASSUMED_LOCK: Duration = Duration::from_secs(15);
/// It leaves time for a renewal to fail, and to be repeated.
const RENEWALS_PER_LOCK: u32 = 3;

/// With how long renewed locks last.
type AckAnswer = Result<(BTreeMap<PartitionId, AckOutcome>, Option<Duration>), kafka::Error>;

pub enum Answer {
    Fetched(BTreeSet<PartitionId>, Result<ShareFetched, kafka::Error>),
    Acknowledged(ShareAcks, AckAnswer),
}

struct Link {
    /// Unset while a request is under way.
    session: Option<ShareSession>,
    acks: ShareAcks,
    is_acknowledging: bool,
    /// Kafka refuses all of a partition's acks for one, so they are sent fewer at a time to find it.
    ack_limits: BTreeMap<PartitionId, usize>,
    lock: Duration,
    renew_at: Option<Instant>,
    not_before: Option<Instant>,
    /// The records that its fetch may bring.
    asked: usize,
    /// Its last fetch brought all that it asked for.
    has_backlog: bool,
    fetched_at: Option<Instant>,
}

pub struct Brokers {
    links: BTreeMap<Broker, Link>,
    /// Of the partitions to fetch. One without a leader is left out.
    pub leaders: BTreeMap<PartitionId, Broker>,
    max_record_bytes: usize,
    /// An ack was refused since the caller last took this, so its record comes again.
    pub has_lost_acks: bool,
    pub requests: FuturesUnordered<BoxFuture<'static, (Broker, ShareSession, Answer)>>,
}

impl Brokers {
    pub fn new(max_record_bytes: usize) -> Self {
        Self {
            links: BTreeMap::new(),
            leaders: BTreeMap::new(),
            max_record_bytes,
            has_lost_acks: false,
            requests: FuturesUnordered::new(),
        }
    }

    /// Locks do not outlast their leader.
    pub fn set_leader(
        &mut self,
        now: Instant,
        key: PartitionId,
        leader: Broker,
        session: ShareSession,
        state: &mut QueueState,
    ) {
        self.take_finished(state);
        self.lose(
            now,
            key,
            |broker| broker != leader.id,
            "the partition has a new leader",
            state,
        );
        self.links.entry(leader.clone()).or_insert_with(|| Link {
            session: Some(session),
            acks: ShareAcks::new(),
            is_acknowledging: false,
            ack_limits: BTreeMap::new(),
            lock: ASSUMED_LOCK,
            renew_at: None,
            not_before: None,
            asked: 0,
            has_backlog: false,
            fetched_at: None,
        });
        self.leaders.insert(key, leader);
    }

    /// Forgets the partition's records and acks at the brokers that `is_lost_at`.
    pub fn lose(
        &mut self,
        now: Instant,
        key: PartitionId,
        is_lost_at: impl Fn(i32) -> bool,
        cause: &str,
        state: &mut QueueState,
    ) {
        let is_lost = |key: &Key| {
            state
                .held
                .get(*key)
                .is_some_and(|held| is_lost_at(held.broker))
        };
        let lost = Vec::from_iter(state.held.of_partition(key).filter(is_lost));
        state.on_locks_lost(now, lost, cause);
        for (_, link) in self
            .links
            .iter_mut()
            .filter(|(broker, _)| is_lost_at(broker.id))
        {
            let mut dropped = link
                .acks
                .extract_if((key, i64::MIN)..=(key, i64::MAX), |_, _| true);
            self.has_lost_acks |= dropped
                .by_ref()
                .filter(|(_, kind)| *kind == AckType::Accept)
                .count()
                > 0;
        }
    }

    pub fn has_acks(&self) -> bool {
        (self.links.values()).any(|link| link.is_acknowledging || !link.acks.is_empty())
    }

    pub fn is_finished(&self, key: Key) -> bool {
        (self.links.values()).any(|link| {
            link.acks
                .get(&key)
                .is_some_and(|&kind| kind != AckType::Renew)
        })
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let idle = self.links.values().filter(|link| link.session.is_some());
        idle.filter_map(|link| link.not_before.filter(|&due| now < due).or(link.renew_at))
            .min()
    }

    pub fn take_finished(&mut self, state: &mut QueueState) {
        for (id, key, kind) in state.finished.drain(..) {
            // A broker that has moved has a link for each address, of which one is in use.
            let links = self.links.iter_mut().filter(|(broker, _)| broker.id == id);
            if let Some((_, link)) = links.max_by_key(|(_, link)| link.fetched_at) {
                link.acks.insert(key, kind);
            }
        }
    }

    pub fn advance(&mut self, now: Instant, state: &mut QueueState) {
        self.take_finished(state);
        for (broker, link) in &mut self.links {
            if link.session.is_none() || link.not_before.is_some_and(|due| now < due) {
                continue;
            }
            if link.renew_at.take_if(|due| now >= *due).is_some() {
                let held = state.held.select(|held| held.broker == broker.id);
                link.renew_at = (!held.is_empty()).then(|| now + link.lock / RENEWALS_PER_LOCK);
                link.acks
                    .extend(held.into_iter().map(|key| (key, AckType::Renew)));
            }
            if let Some(mut session) = link.session.take_if(|_| !link.acks.is_empty()) {
                let (broker, acks) = (broker.clone(), link.next_acks());
                self.requests.push(Box::pin(async move {
                    let outcome = session.acknowledge(&acks).await;
                    (broker, session, Answer::Acknowledged(acks, outcome))
                }));
            }
        }
        self.fetch(now, state);
    }

    fn fetch(&mut self, now: Instant, state: &QueueState) {
        let asked: usize = self.links.values().map(|link| link.asked).sum();
        let mut free = state.free_records().saturating_sub(asked);
        if free == 0 || self.links.values().all(|link| link.session.is_none()) {
            return;
        }
        let mut by_leader = BTreeMap::<_, BTreeSet<_>>::new();
        for (&key, leader) in &self.leaders {
            by_leader.entry(leader).or_default().insert(key);
        }
        let count = by_leader.len();
        let in_use = || {
            by_leader
                .keys()
                .filter_map(|&broker| self.links.get(broker))
        };
        let wait = if count > 1 && in_use().any(|link| link.has_backlog) {
            Duration::ZERO
        } else if count > 1 && state.config.window.max_records < count || state.held.len() > 0 {
            SHORT_WAIT
        } else {
            LONG_WAIT
        };
        let share = state.config.window.max_records.div_ceil(count.max(1));
        let mut order = Vec::from_iter(by_leader);
        order.sort_by_key(|(broker, _)| self.links.get(broker).map(|link| link.fetched_at));
        for (broker, partitions) in order {
            let Some(link) = (self.links.get_mut(broker))
                .filter(|link| link.not_before.is_none_or(|due| now >= due))
            else {
                continue;
            };
            let Some(mut session) = link.session.take_if(|_| free > 0) else {
                continue;
            };
            // Only a broker that has a backlog may take the others' share.
            link.asked = if link.has_backlog {
                free
            } else {
                free.min(share)
            };
            link.fetched_at = Some(now);
            free -= link.asked;
            let wait = if link.has_backlog { SHORT_WAIT } else { wait };
            let (broker, count, max_bytes) = (broker.clone(), link.asked, self.max_record_bytes);
            let fetch = async move {
                let outcome = session
                    .fetch(partitions.clone(), count, wait, max_bytes)
                    .await;
                (broker, session, Answer::Fetched(partitions, outcome))
            };
            self.requests.push(fetch.boxed());
        }
    }

    /// Partitions that have failed are left without a leader. Fails if the session cannot go on.
    pub fn on_fetched(
        &mut self,
        now: Instant,
        (broker, session): (&Broker, ShareSession),
        fetched: &Result<ShareFetched, kafka::Error>,
    ) -> Result<(), kafka::Error> {
        let Some(link) = self.links.get_mut(broker) else {
            return Ok(());
        };
        link.session = Some(session);
        let asked = std::mem::take(&mut link.asked);
        let fetched = match fetched {
            Ok(fetched) => fetched,
            Err(error) => return self.on_failure(now, broker, error),
        };
        let count: usize = fetched
            .acquired
            .iter()
            .map(|acquired| acquired.offsets.len())
            .sum();
        link.has_backlog = count >= asked;
        link.lock = fetched.lock.unwrap_or(link.lock);
        if count > 0 {
            link.renew_at
                .get_or_insert(now + link.lock / RENEWALS_PER_LOCK);
        }
        for (key, _) in &fetched.errors {
            self.leaders.remove(key);
        }
        let mut errors = fetched.errors.iter().map(|(_, error)| error);
        errors
            .find(|error| error.is_permanent())
            .cloned()
            .map_or(Ok(()), Err)
    }

    pub fn on_acknowledged(
        &mut self,
        now: Instant,
        (broker, session): (&Broker, ShareSession),
        sent: ShareAcks,
        outcome: AckAnswer,
        state: &mut QueueState,
    ) -> Result<(), kafka::Error> {
        self.take_finished(state);
        let Some(link) = self.links.get_mut(broker) else {
            return Ok(());
        };
        link.session = Some(session);
        link.is_acknowledging = false;
        let (outcomes, lock) = outcome.as_ref().cloned().unwrap_or_default();
        link.lock = lock.unwrap_or(link.lock);
        let mut lost = Vec::new();
        for acks in Vec::from_iter(sent).chunk_by(|a, b| a.0.0 == b.0.0) {
            let ((partition, _), kind) = acks[0];
            match outcomes.get(&partition).unwrap_or(&AckOutcome::Retriable) {
                AckOutcome::Stored => continue,
                AckOutcome::NotLocked if acks.len() == 1 => {
                    self.has_lost_acks |= kind == AckType::Accept;
                    state.on_locks_lost(
                        now,
                        [acks[0].0],
                        "its lock ran out, or its connection broke",
                    );
                    continue;
                }
                AckOutcome::NotLocked => _ = link.ack_limits.insert(partition, acks.len() / 2),
                AckOutcome::Retriable => link.not_before = Some(now + DELAY_AFTER_FAILURE),
                AckOutcome::Lost(error) => lost.push((partition, error.message.clone())),
            }
            let is_moved =
                (self.leaders.get(&partition)).is_some_and(|leader| leader.id != broker.id);
            lost.extend(is_moved.then(|| (partition, "the partition has a new leader".into())));
            // An answer that has come since takes the place of a renewal.
            for &(key, kind) in acks {
                link.acks.entry(key).or_insert(kind);
            }
        }
        (link.ack_limits).retain(|&key, _| {
            link.acks
                .range((key, i64::MIN)..=(key, i64::MAX))
                .next()
                .is_some()
        });
        for (partition, cause) in lost {
            self.leaders.remove(&partition);
            self.lose(now, partition, |id| id == broker.id, &cause, state);
        }
        outcome
            .map(drop)
            .or_else(|error| self.on_failure(now, broker, &error))
    }

    fn on_failure(
        &mut self,
        now: Instant,
        broker: &Broker,
        error: &kafka::Error,
    ) -> Result<(), kafka::Error> {
        tracing::debug!(
            broker = broker.id,
            cause = error.message,
            "a share request failed"
        );
        self.leaders.retain(|_, leader| leader != broker);
        if let Some(link) = self.links.get_mut(broker) {
            link.not_before = Some(now + DELAY_AFTER_FAILURE);
            link.has_backlog = false;
            // Its locks may have gone with the connection, and the client should hear soon.
            link.renew_at = link.renew_at.and(Some(now));
        }
        if error.is_permanent() {
            Err(error.clone())
        } else {
            Ok(())
        }
    }

    pub async fn close(self) {
        let sessions = self.links.into_values().filter_map(|link| link.session);
        join_all(sessions.map(ShareSession::close)).await;
    }
}

impl Link {
    fn next_acks(&mut self) -> ShareAcks {
        self.is_acknowledging = true;
        let mut room = self.ack_limits.clone();
        let fits = |(partition, _): &Key, _: &mut _| {
            (room.get_mut(partition))
                .is_none_or(|room| std::mem::replace(room, room.saturating_sub(1)) > 0)
        };
        self.acks.extract_if(.., fits).collect()
    }
}
