//! Stays in a share group, on a task of its own.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use kafka_protocol::messages::{ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::ShareSession;
use crate::{
    kafka::{
        Client, Error, Fault,
        codec::ShareKey,
        wire::{Coordinator, CoordinatorKind, text},
    },
    model::{Broker, TopicId, TopicName},
};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// An assignment comes only with a heartbeat, so those after a change follow each other closely.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const INTERVAL_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// An error is for good.
pub type ShareAssignment = Result<BTreeSet<ShareKey>, Error>;

pub struct ShareMember {
    client: Client,
    group: Arc<str>,
    id: Arc<str>,
    topics: watch::Sender<Vec<TopicName>>,
    pub assignment: watch::Receiver<ShareAssignment>,
    task: AbortOnDropHandle<()>,
}

impl ShareMember {
    /// It joins once it has a topic.
    pub fn start(client: Client, group: &str) -> Result<Self, Error> {
        client.settings().check_writable()?;
        let id = URL_SAFE_NO_PAD.encode(fastrand::u128(1..).to_be_bytes());
        let (topics, subscribed) = watch::channel(Vec::new());
        let (assigned, assignment) = watch::channel(Ok(BTreeSet::new()));
        let heartbeats = Heartbeats {
            coordinator: Coordinator::new(
                client.with_own_connections(),
                CoordinatorKind::Group,
                group.into(),
            ),
            id: id.clone(),
            epoch: JOIN_EPOCH,
            assigned,
        };
        Ok(Self {
            task: AbortOnDropHandle::new(tokio::spawn(heartbeats.run(subscribed))),
            client,
            group: group.into(),
            id: id.into(),
            topics,
            assignment,
        })
    }

    /// Call it when their partitions change too.
    pub fn subscribe(&self, topics: Vec<TopicName>) {
        self.topics.send_replace(topics);
    }

    pub fn session(&self, broker: Broker) -> ShareSession {
        ShareSession::new(
            self.client.clone(),
            broker,
            self.group.clone(),
            self.id.clone(),
        )
    }

    pub async fn leave(self) {
        drop(self.topics);
        timeout(LEAVE_TIMEOUT, self.task).await.ok();
    }
}

struct Heartbeats {
    coordinator: Coordinator,
    id: String,
    epoch: i32,
    assigned: watch::Sender<ShareAssignment>,
}

impl Heartbeats {
    async fn run(mut self, mut subscribed: watch::Receiver<Vec<TopicName>>) {
        let mut changed_at = Instant::now();
        // The coordinator may not have the subscription, or we its assignment.
        let mut needs_whole = true;
        loop {
            let topics = subscribed.borrow_and_update().clone();
            let mut interval = Duration::MAX;
            if self.epoch != JOIN_EPOCH || !topics.is_empty() {
                let answer = self.send(needs_whole.then_some(&topics)).await;
                needs_whole =
                    answer.is_err() || std::mem::take(&mut self.coordinator.has_unanswered);
                interval = match answer {
                    Ok(response) => self.on_response(response),
                    Err(error) if error.is_permanent() => {
                        return drop(self.assigned.send(Err(error)));
                    }
                    Err(error)
                        if matches!(error.fault, Fault::NotMember | Fault::UnknownGroup)
                            && self.epoch != JOIN_EPOCH =>
                    {
                        self.epoch = JOIN_EPOCH;
                        changed_at = Instant::now();
                        MIN_INTERVAL
                    }
                    Err(error) if error.fault == Fault::UnknownGroup => {
                        return drop(
                            self.assigned
                                .send(Err(Fault::Refused.because(error.message))),
                        );
                    }
                    Err(_) => INTERVAL_AFTER_FAILURE,
                };
                interval = interval.min(changed_at.elapsed() / 4).max(MIN_INTERVAL);
            }
            tokio::select! {
                change = subscribed.changed() => match change {
                    Ok(()) => (changed_at, needs_whole) = (Instant::now(), true),
                    Err(_) => break,
                },
                () = sleep(interval) => {}
            }
        }
        if std::mem::replace(&mut self.epoch, LEAVE_EPOCH) != JOIN_EPOCH {
            self.send(None).await.ok();
        }
    }

    async fn send(
        &mut self,
        topics: Option<&Vec<TopicName>>,
    ) -> Result<ShareGroupHeartbeatResponse, Error> {
        let request = ShareGroupHeartbeatRequest::default()
            .with_group_id(text(&self.coordinator.key))
            .with_member_id(text(&self.id))
            .with_member_epoch(self.epoch)
            .with_subscribed_topic_names(
                topics.map(|topics| topics.iter().map(|name| text(name)).collect()),
            );
        let deadline = Instant::now() + HEARTBEAT_TIMEOUT;
        let response = (self.coordinator)
            .call(&request, deadline, |response| response.error_code)
            .await?;
        Error::check(response.error_code).map_err(|error| {
            let words = response.error_message.as_deref().unwrap_or(&error.message);
            (error.fault).because(format!(
                "the share group does not take the session: {words}"
            ))
        })?;
        Ok(response)
    }

    /// Returns the interval that the coordinator asks for.
    fn on_response(&mut self, response: ShareGroupHeartbeatResponse) -> Duration {
        self.epoch = response.member_epoch;
        if let Some(assignment) = response.assignment {
            let keys = assignment.topic_partitions.iter().flat_map(|topic| {
                let id = TopicId::new(topic.topic_id.as_u128());
                topic
                    .partitions
                    .iter()
                    .filter_map(move |&index| Some((id?, index)))
            });
            self.assigned.send(Ok(keys.collect())).ok();
        }
        Duration::from_millis(response.heartbeat_interval_ms.try_into().unwrap_or(0))
    }
}
