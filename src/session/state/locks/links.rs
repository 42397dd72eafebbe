//! Decides what a queue asks of each broker next: acks and renewals first, and then records.
//!
//! Invariants: a broker has one request at a time. All fetches together ask for no more records
//! than the window has room for.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use super::{Context, Lock, LockKey, QueueRequest};
use crate::{
    kafka::{AckOutcome, AckType, Acknowledged, FetchPace, FetchPlan, ShareAcks, ShareFetched},
    model::{PartitionId, TopicIdPartition},
};

/// Acks wait behind a fetch, and so do other brokers that need its share of the window.
const SHORT_WAIT: Duration = Duration::from_millis(100);
const LONG_WAIT: Duration = Duration::from_millis(500);
const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(200);
/// How long a lock is taken to last until a broker says. By default, no broker allows less.
const ASSUMED_LOCK: Duration = Duration::from_secs(15);
/// This leaves time for a renewal to fail, and to be repeated.
const RENEWALS_PER_LOCK: u32 = 3;

pub fn all_of(id: PartitionId) -> RangeInclusive<LockKey> {
    (id, i64::MIN)..=(id, i64::MAX)
}

#[derive(Default)]
struct Link {
    /// Not yet sent.
    acks: ShareAcks,
    /// The lowest [`Links::mark`] among those acks and the ones that are under way.
    oldest_mark: Option<u64>,
    /// The same among the acks that were added since the last request.
    unsent_mark: Option<u64>,
    acknowledging: Option<ShareAcks>,
    fetching: Option<FetchPlan>,
    /// Kafka refuses all of a partition's acks for one, so they are sent fewer at a time to find it.
    ack_limits: BTreeMap<PartitionId, usize>,
    lock: Option<Duration>,
    renew_at: Option<Instant>,
    /// Set after a failure, until the time has come.
    retry_at: Option<Instant>,
    has_failed: bool,
    /// Its last fetch brought all that it asked for.
    has_backlog: bool,
    fetched_at: Option<Instant>,
    pace: FetchPace,
}

pub struct Links {
    by_broker: BTreeMap<i32, Link>,
    /// Of the partitions to fetch. One whose leader is unknown is left out.
    pub leaders: BTreeMap<PartitionId, i32>,
    /// Unset while a lookup of leaders is under way.
    next_lookup: Option<Instant>,
    /// Counts Commit commands, each of which waits only for the acks that came before it.
    pub mark: u64,
    /// An ack was refused since the last Commit command was answered, so its record comes again.
    pub has_lost_acks: bool,
}

/// What decides the size of the next fetches, and how long they wait for records.
pub struct Demand {
    /// How many more records the session would take.
    pub free: usize,
    pub window: usize,
    pub holds_locks: bool,
}

/// What an answer to acks shows to be no longer locked.
#[derive(Default)]
pub struct Losses {
    pub locks: Vec<LockKey>,
    /// Each with the cause.
    pub partitions: Vec<(PartitionId, String)>,
}

impl Link {
    fn is_idle(&self) -> bool {
        self.acknowledging.is_none() && self.fetching.is_none()
    }

    fn renewal_interval(&self) -> Duration {
        self.lock.unwrap_or(ASSUMED_LOCK) / RENEWALS_PER_LOCK
    }

    fn next_acks(&mut self) -> ShareAcks {
        let mut room = self.ack_limits.clone();
        let fits = |(id, _): &LockKey, _: &mut _| {
            (room.get_mut(id))
                .is_none_or(|room| std::mem::replace(room, room.saturating_sub(1)) > 0)
        };
        let acks = ShareAcks::from_iter(self.acks.extract_if(.., fits));
        self.unsent_mark = self.oldest_mark.filter(|_| !self.acks.is_empty());
        self.acknowledging.insert(acks).clone()
    }
}

impl Links {
    pub fn new(now: Instant) -> Self {
        Self {
            by_broker: BTreeMap::new(),
            leaders: BTreeMap::new(),
            next_lookup: Some(now),
            mark: 0,
            has_lost_acks: false,
        }
    }

    fn link(&mut self, broker: i32) -> &mut Link {
        self.by_broker.entry(broker).or_default()
    }

    /// It takes the place of a renewal that has yet to be sent.
    pub fn add_ack(&mut self, broker: i32, key: LockKey, kind: AckType) {
        let mark = self.mark;
        let link = self.link(broker);
        link.acks.insert(key, kind);
        link.oldest_mark.get_or_insert(mark);
        link.unsent_mark.get_or_insert(mark);
    }

    /// The acks that the broker has yet to be sent.
    pub fn unsent(&mut self, broker: i32) -> &mut ShareAcks {
        &mut self.link(broker).acks
    }

    pub fn drop_acks(&mut self, id: PartitionId, is_lost_at: impl Fn(i32) -> bool) {
        for (_, link) in (self.by_broker.iter_mut()).filter(|(broker, _)| is_lost_at(**broker)) {
            for (_, kind) in link.acks.extract_if(all_of(id), |_, _| true) {
                self.has_lost_acks |= kind == AckType::Accept;
            }
        }
    }

    pub fn has_acks(&self, id: PartitionId) -> bool {
        let mut lists = (self.by_broker.values())
            .flat_map(|link| link.acknowledging.iter().chain([&link.acks]));
        lists.any(|acks| acks.range(all_of(id)).next().is_some())
    }

    /// The brokers have stored or refused every ack with a lower mark.
    pub fn oldest_unstored(&self) -> u64 {
        let busy = (self.by_broker.values())
            .filter(|link| link.acknowledging.is_some() || !link.acks.is_empty());
        busy.filter_map(|link| link.oldest_mark)
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Whether a fetch under way may bring records of the partition.
    pub fn is_fetching(&self, id: PartitionId) -> bool {
        (self
            .by_broker
            .values()
            .filter_map(|link| link.fetching.as_ref()))
        .any(|plan| plan.partitions.contains(&id))
    }

    /// Whether the last fetch from each leader has succeeded.
    pub fn all_work(&self) -> bool {
        let mut failed = self.by_broker.iter().filter(|(_, link)| link.has_failed);
        failed.all(|(broker, _)| !self.leaders.values().any(|leader| leader == broker))
    }

    pub fn throttles_in_a_row(&mut self, broker: i32) -> u32 {
        self.link(broker).pace.throttles_in_a_row
    }

    /// `wanted` is the number of partitions to fetch.
    pub fn deadline(&self, wanted: usize) -> Option<Instant> {
        let idle = self.by_broker.values().filter(|link| link.is_idle());
        let timers = idle.flat_map(|link| match link.retry_at {
            Some(due) => [Some(due), None],
            None => [link.renew_at, link.pace.wait_until],
        });
        (timers
            .chain([self.next_lookup.filter(|_| self.leaders.len() < wanted)])
            .flatten())
        .min()
    }

    pub fn find_leaders(
        &mut self,
        wanted: &BTreeMap<PartitionId, TopicIdPartition>,
        context: &mut Context,
    ) {
        if self.leaders.len() < wanted.len()
            && self
                .next_lookup
                .take_if(|due| context.now >= *due)
                .is_some()
        {
            let unknown = wanted
                .iter()
                .filter(|(id, _)| !self.leaders.contains_key(id));
            context.request(QueueRequest::FindLeaders(
                unknown.map(|(_, it)| it.clone()).collect(),
            ));
        }
    }

    pub fn on_lookup_ended(&mut self, now: Instant) {
        self.next_lookup = Some(now + DELAY_AFTER_FAILURE);
    }

    pub fn send_acks(&mut self, held: &BTreeMap<LockKey, Lock>, context: &mut Context) {
        let now = context.now;
        for (&broker, link) in &mut self.by_broker {
            link.retry_at.take_if(|due| now >= *due);
            link.pace.wait_until.take_if(|due| now >= *due);
            if !link.is_idle() || link.retry_at.is_some() {
                continue;
            }
            if link.renew_at.take_if(|due| now >= *due).is_some() {
                for (&key, _) in held.iter().filter(|(_, lock)| lock.broker == broker) {
                    link.acks.insert(key, AckType::Renew);
                    link.renew_at = Some(now + link.renewal_interval());
                }
            }
            if !link.acks.is_empty() {
                context.request(QueueRequest::Acknowledge(broker, link.next_acks()));
            }
        }
    }

    /// A partition is fetched only if it `is_ready`.
    pub fn fetch(
        &mut self,
        demand: Demand,
        is_ready: impl Fn(&Context, PartitionId) -> bool,
        context: &mut Context,
    ) {
        let plans = self
            .by_broker
            .values()
            .filter_map(|link| link.fetching.as_ref());
        let mut free = (demand.free).saturating_sub(plans.map(|plan| plan.max_records).sum());
        if free == 0 {
            return;
        }
        let mut by_leader = BTreeMap::<_, BTreeSet<_>>::new();
        for (&id, &leader) in self
            .leaders
            .iter()
            .filter(|(id, _)| is_ready(context, **id))
        {
            by_leader.entry(leader).or_default().insert(id);
        }
        let count = by_leader.len();
        let wait = if count > 1
            && by_leader
                .keys()
                .any(|&broker| self.link(broker).has_backlog)
        {
            Duration::ZERO
        } else if count > 1 && demand.window < count || demand.holds_locks {
            SHORT_WAIT
        } else {
            LONG_WAIT
        };
        let mut order = Vec::from_iter(by_leader);
        order.sort_by_cached_key(|&(broker, _)| self.link(broker).fetched_at);
        for (broker, partitions) in order {
            let link = self.link(broker);
            if free == 0 || !link.is_idle() || link.retry_at.is_some() {
                continue;
            }
            let Some((most_records, max_bytes)) = link.pace.allowance(context.now) else {
                continue;
            };
            let (max_records, max_wait) = if link.has_backlog {
                // Only a broker that has a backlog may take the other brokers' share.
                (free, SHORT_WAIT)
            } else {
                (free.min(demand.window.div_ceil(count)), wait)
            };
            let plan = FetchPlan {
                partitions,
                max_records: max_records.min(most_records),
                max_bytes,
                max_wait,
            };
            free -= plan.max_records;
            link.fetched_at = Some(context.now);
            context.request(QueueRequest::Fetch(
                broker,
                link.fetching.insert(plan).clone(),
            ));
        }
    }

    /// `fetched` is unset if it failed.
    pub fn on_fetched(&mut self, now: Instant, broker: i32, fetched: Option<&ShareFetched>) {
        let link = self.link(broker);
        let plan = link.fetching.take().unwrap_or_default();
        if let Some(fetched) = fetched {
            link.has_failed = !fetched.errors.is_empty();
            link.has_backlog = fetched.acquired.len() >= plan.max_records;
            link.lock = fetched.lock.or(link.lock);
            (link.pace).on_fetched(now, fetched, link.lock.unwrap_or(ASSUMED_LOCK));
            if !fetched.acquired.is_empty() && link.renew_at.is_none() {
                link.renew_at = Some(now + link.renewal_interval());
            }
        }
    }

    /// `answer` is unset if the request failed.
    pub fn on_acknowledged(
        &mut self,
        now: Instant,
        broker: i32,
        answer: Option<&Acknowledged>,
    ) -> Losses {
        let link = self.by_broker.entry(broker).or_default();
        link.lock = answer.and_then(|answer| answer.lock).or(link.lock);
        let sent = Vec::from_iter(link.acknowledging.take().unwrap_or_default());
        let mut losses = Losses::default();
        for acks in sent.chunk_by(|a, b| a.0.0 == b.0.0) {
            let (key @ (id, _), kind) = acks[0];
            match answer.and_then(|answer| answer.outcomes.get(&id)) {
                Some(AckOutcome::Stored) => {
                    // Locks would run out while the remaining acks and renewals went one by one.
                    (link.ack_limits.entry(id)).and_modify(|limit| *limit = 2 * acks.len());
                    continue;
                }
                Some(AckOutcome::NotLocked) if acks.len() == 1 => {
                    self.has_lost_acks |= kind == AckType::Accept;
                    losses.locks.extend((kind == AckType::Renew).then_some(key));
                    continue;
                }
                Some(AckOutcome::NotLocked) => _ = link.ack_limits.insert(id, acks.len() / 2),
                Some(AckOutcome::Lost(error)) => {
                    self.leaders.remove(&id);
                    losses.partitions.push((id, error.message.clone()));
                }
                Some(AckOutcome::Retriable) | None => {
                    link.retry_at = Some(now + DELAY_AFTER_FAILURE)
                }
            }
            if self
                .leaders
                .get(&id)
                .is_some_and(|&leader| leader != broker)
            {
                losses
                    .partitions
                    .push((id, "the partition has a new leader".into()));
            }
            link.unsent_mark = link.oldest_mark;
            // An answer that has come since takes the place of a renewal.
            for &(key, kind) in acks {
                link.acks.entry(key).or_insert(kind);
            }
        }
        link.oldest_mark = link.unsent_mark;
        (link.ack_limits).retain(|&id, _| link.acks.range(all_of(id)).next().is_some());
        losses
    }

    pub fn on_failure(&mut self, now: Instant, broker: i32) {
        self.leaders.retain(|_, leader| *leader != broker);
        let link = self.link(broker);
        link.retry_at = Some(now + DELAY_AFTER_FAILURE);
        (link.has_failed, link.has_backlog) = (true, false);
        // Its locks may have gone with the connection, and the client should hear of that soon.
        link.renew_at = link.renew_at.and(Some(now));
    }
}
