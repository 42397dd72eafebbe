//! Keeps a member in a group whose coordinator assigns the partitions: a consumer group of KIP-848,
//! or a share group.
//!
//! Invariants:
//! - Every heartbeat is a full one. The coordinator then repeats the assignment in each answer, so
//!   a lost answer loses nothing.
//! - A partition is reported as owned from the moment that it is assigned until the session has
//!   released it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use itertools::Itertools;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ShareGroupHeartbeatRequest,
    consumer_group_heartbeat_request::TopicPartitions,
};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::MemberEvent;
use crate::{
    kafka::{
        Client, Error, Fault, SharedNotify,
        wire::{Coordinator, CoordinatorKind, text},
    },
    model::{Broker, Generation, PartitionId, TopicId, TopicName},
};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(300);
/// An assignment comes only with a heartbeat, so those after a change follow each other closely.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const INTERVAL_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// A coordinator that moves or loads its groups fails for less than this.
const DELAY_WORTH_A_NOTICE: Duration = Duration::from_secs(10);

pub enum GroupType {
    Consumer {
        rebalance_timeout_ms: i32,
        /// Unset for the broker's default.
        assignor: Option<String>,
    },
    Share,
}

pub struct Heartbeats {
    pub id: Arc<str>,
    state: Arc<Mutex<State>>,
    /// Sending makes the task send a heartbeat at once, and dropping makes it leave the group.
    topics: watch::Sender<Vec<TopicName>>,
    pub coordinator: watch::Receiver<Option<Broker>>,
    task: AbortOnDropHandle<()>,
}

/// What the session and the task share.
#[derive(Default)]
struct State {
    epoch: i32,
    /// From the coordinator's latest answer.
    assigned: BTreeSet<PartitionId>,
    /// The assignment that the session last took.
    taken: BTreeSet<PartitionId>,
    /// The session may still be reading or draining these.
    owned: BTreeSet<PartitionId>,
    /// The coordinator has forgotten the member since the session last took an assignment.
    was_fenced: bool,
    delay: Option<Error>,
    failure: Option<Error>,
}

impl Heartbeats {
    /// The member joins once it has a topic.
    pub fn start(
        client: &Client,
        group: &str,
        group_type: GroupType,
        notify: &SharedNotify,
    ) -> Result<Self, Error> {
        client.settings().check_writable()?;
        let id: Arc<str> = (URL_SAFE_NO_PAD.encode(fastrand::u128(1..).to_be_bytes())).into();
        let (topics, subscribed) = watch::channel(Vec::new());
        let (found, coordinator) = watch::channel(None);
        let state = Arc::<Mutex<State>>::default();
        let client = client.with_own_connections();
        let task = Task {
            coordinator: Coordinator::new(client, CoordinatorKind::Group, group.into()),
            found,
            group_type,
            id: id.clone(),
            state: state.clone(),
            notify: notify.clone(),
            changed_at: Instant::now(),
            next_notice: None,
        };
        Ok(Self {
            task: AbortOnDropHandle::new(tokio::spawn(task.run(subscribed))),
            id,
            state,
            topics,
            coordinator,
        })
    }

    /// Call it when the topics' partitions change too.
    pub fn subscribe(&self, topics: Vec<TopicName>) {
        self.topics.send_replace(topics);
    }

    pub fn send_now(&self) {
        self.topics.send_modify(|_| {});
    }

    /// Unset unless the partitions that the session knows of are the member's in this epoch.
    pub fn generation(&self) -> Option<Generation> {
        let state = self.state.lock();
        (state.epoch > JOIN_EPOCH && !state.was_fenced).then(|| Generation {
            member_id: self.id.to_string(),
            id: state.epoch,
        })
    }

    /// An error is final.
    pub fn poll(&self) -> Result<Option<MemberEvent>, Error> {
        let state = &mut *self.state.lock();
        if let Some(error) = state.failure.take() {
            return Err(error);
        }
        if state.taken == state.assigned && !state.was_fenced {
            return Ok(state.delay.take().map(MemberEvent::Delayed));
        }
        state.taken = state.assigned.clone();
        state.owned.extend(&state.taken);
        Ok(Some(MemberEvent::Reassigned {
            partitions: state.taken.clone(),
            lost: std::mem::take(&mut state.was_fenced),
        }))
    }

    /// The session has given up every partition outside the last assignment that it took.
    pub fn release(&self) {
        let state = &mut *self.state.lock();
        if state.owned != state.taken {
            state.owned = state.taken.clone();
            self.send_now();
        }
    }

    pub async fn leave(self) {
        drop(self.topics);
        self.task.await.ok();
    }
}

struct Task {
    coordinator: Coordinator,
    found: watch::Sender<Option<Broker>>,
    group_type: GroupType,
    id: Arc<str>,
    state: Arc<Mutex<State>>,
    notify: SharedNotify,
    changed_at: Instant,
    /// Set while heartbeats fail.
    next_notice: Option<Instant>,
}

/// What the two types of response have in common.
struct Answer {
    epoch: i32,
    interval: Duration,
    assignment: Option<BTreeSet<PartitionId>>,
}

/// The two types of response have the same fields, but no trait.
macro_rules! call {
    ($coordinator:expr, $request:expr) => {{
        let deadline = Instant::now() + HEARTBEAT_TIMEOUT;
        let response = ($coordinator.call(&$request, deadline, |it| it.error_code)).await?;
        Error::check(response.error_code).map_err(|error| {
            let words = response.error_message.as_deref().unwrap_or(&error.message);
            (error.fault).because(format!("the group does not take the session: {words}"))
        })?;
        let topics = response.assignment.map(|it| it.topic_partitions);
        Ok(Answer {
            epoch: response.member_epoch,
            interval: Duration::from_millis(response.heartbeat_interval_ms.max(0) as u64),
            assignment: topics.map(|topics| {
                (topics.into_iter())
                    .flat_map(|topic| partition_ids(topic.topic_id, topic.partitions))
                    .collect()
            }),
        })
    }};
}

impl Task {
    async fn run(mut self, mut subscribed: watch::Receiver<Vec<TopicName>>) {
        // A join that got no answer may have been stored.
        let mut may_be_member = false;
        loop {
            let topics = subscribed.borrow_and_update().clone();
            may_be_member |= !topics.is_empty();
            let mut interval = Duration::MAX;
            if may_be_member {
                let (began, epoch) = (Instant::now(), self.state.lock().epoch);
                let answer = self.send(epoch, &topics).await;
                match self.on_answer(began, answer) {
                    Ok(next) => interval = next.min(self.changed_at.elapsed() / 4),
                    Err(error) => {
                        self.state.lock().failure = Some(error);
                        self.notify.notify_one();
                        while subscribed.changed().await.is_ok() {}
                    }
                }
            }
            tokio::select! {
                biased;
                change = subscribed.changed() => match change {
                    Ok(()) => self.changed_at = Instant::now(),
                    Err(_) => break,
                },
                () = sleep(interval.max(MIN_INTERVAL)) => {}
            }
        }
        if may_be_member {
            self.leave().await;
        }
    }

    /// A coordinator that fails to store a leave has already stopped the member's session timer. The
    /// member would then keep its partitions for good, so the leave is repeated until it is stored.
    async fn leave(&mut self) {
        let deadline = Instant::now() + LEAVE_TIMEOUT;
        let mut was_refused = false;
        while let Err(error) = self.send(LEAVE_EPOCH, &[]).await
            && error.is_retriable()
        {
            was_refused |= self.coordinator.broker.is_some();
            if !was_refused {
                return;
            } else if Instant::now() >= deadline {
                return tracing::warn!(
                    group = self.coordinator.key,
                    cause = error.message,
                    "a member could not leave, and may keep its partitions until the coordinator moves"
                );
            }
            sleep(INTERVAL_AFTER_FAILURE).await;
        }
    }

    async fn send(&mut self, epoch: i32, topics: &[TopicName]) -> Result<Answer, Error> {
        let group = text(&self.coordinator.key);
        let topics = (epoch != LEAVE_EPOCH).then(|| topics.iter().map(|name| text(name)).collect());
        let GroupType::Consumer {
            rebalance_timeout_ms,
            assignor,
        } = &self.group_type
        else {
            let request = ShareGroupHeartbeatRequest::default()
                .with_group_id(group)
                .with_member_id(text(&self.id))
                .with_member_epoch(epoch)
                .with_subscribed_topic_names(topics);
            return call!(self.coordinator, request);
        };
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(group)
            .with_member_id(text(&self.id))
            .with_member_epoch(epoch)
            .with_rebalance_timeout_ms(*rebalance_timeout_ms)
            .with_server_assignor(assignor.as_deref().map(text))
            .with_subscribed_topic_names(topics)
            .with_topic_partitions(Some(self.owned()));
        call!(self.coordinator, request)
    }

    fn owned(&self) -> Vec<TopicPartitions> {
        let state = self.state.lock();
        let by_topic = (state.owned.union(&state.assigned)).chunk_by(|(topic_id, _)| *topic_id);
        let topics = by_topic.into_iter().map(|(topic_id, partitions)| {
            TopicPartitions::default()
                .with_topic_id(Uuid::from_u128(topic_id.bits()))
                .with_partitions(partitions.map(|&(_, index)| index).collect())
        });
        topics.collect()
    }

    /// Returns the longest time until the next heartbeat. An error is final.
    fn on_answer(
        &mut self,
        began: Instant,
        answer: Result<Answer, Error>,
    ) -> Result<Duration, Error> {
        let state = &mut *self.state.lock();
        let is_member = state.epoch != JOIN_EPOCH;
        let mut interval = INTERVAL_AFTER_FAILURE;
        match answer {
            Ok(answer) => {
                (state.epoch, interval) = (answer.epoch, answer.interval);
                self.next_notice = None;
                let coordinator = &self.coordinator.broker;
                if *self.found.borrow() != *coordinator {
                    self.found.send_replace(coordinator.clone());
                }
                match answer.assignment {
                    Some(assignment) if assignment != state.assigned => state.assigned = assignment,
                    _ => return Ok(interval),
                }
                self.changed_at = Instant::now();
            }
            Err(error) if error.is_permanent() => return Err(error),
            Err(error) if error.fault == Fault::UnknownGroup && !is_member => {
                return Err(Fault::Refused.because(error.message));
            }
            Err(error) if matches!(error.fault, Fault::NotMember | Fault::UnknownGroup) => {
                state.epoch = JOIN_EPOCH;
                self.changed_at = Instant::now();
                // A share group's locks do not depend on membership.
                if matches!(self.group_type, GroupType::Consumer { .. }) {
                    state.was_fenced |= is_member;
                    state.assigned.clear();
                    state.owned.clear();
                }
            }
            // No other error, UNKNOWN_SERVER_ERROR included, shows that the member has lost its place.
            Err(error) => {
                tracing::debug!(cause = error.message, "a heartbeat failed");
                let due = self.next_notice.get_or_insert(began + DELAY_WORTH_A_NOTICE);
                if Instant::now() < *due {
                    return Ok(interval);
                }
                *due += Duration::from_secs(60);
                state.delay = Some(error);
            }
        }
        self.notify.notify_one();
        Ok(interval)
    }
}

fn partition_ids(topic_id: Uuid, indexes: Vec<i32>) -> impl Iterator<Item = PartitionId> {
    let topic_id = TopicId::new(topic_id.as_u128());
    (indexes.into_iter()).filter_map(move |index| Some((topic_id?, index)))
}
