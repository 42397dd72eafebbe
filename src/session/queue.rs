//! Makes a queue's requests: to its share group's coordinator, and to its partitions' leaders.
//!
//! Kafka gives each partition to only a few members, so an idle worker would not get the jobs that
//! wait behind a busy one. A broker lets a member fetch any of its group's partitions, so a session
//! fetches them all, and takes its assignment only as the sign that the group is ready.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};
use tokio::time::timeout;

use super::{
    api::Notice,
    context::SessionContext,
    fetch::Fetcher,
    state::{Content, QueueRequest, Sample, SessionState},
};
use crate::{
    kafka::{
        self, Acknowledged, Acquired, Client, Fault, Identity, Member, MemberEvent, ReaderEvent,
        ShareConfig, ShareFetched, ShareSession,
    },
    model::{Broker, PartitionId, TopicId, TopicIdPartition, TopicName, TopicPartition},
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Leaving goes on after this, but the session's client no longer waits for it.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// One turn of the loop decodes no more than this.
const DECODE_BYTES: usize = 256 * 1024;

pub enum QueueResult {
    Leaders(BTreeMap<PartitionId, Broker>),
    Fetched(
        Box<ShareSession>,
        Result<(ShareFetched, Vec<Acquired>), kafka::Error>,
    ),
    Acknowledged(Box<ShareSession>, Result<Acknowledged, kafka::Error>),
    Surveyed(BTreeMap<TopicPartition, Sample>),
}

pub struct QueueClient<'a> {
    context: &'a SessionContext,
    client: Client,
    group: Arc<str>,
    /// The settings that a leader must have before it is fetched from.
    config: ShareConfig,
    member: Member,
    member_id: Arc<str>,
    brokers: HashMap<i32, Broker>,
    /// The share sessions that have no request under way, by broker.
    idle: HashMap<i32, Box<ShareSession>>,
    undecoded: VecDeque<Acquired>,
    pub requests: FuturesUnordered<BoxFuture<'a, QueueResult>>,
}

impl<'a> QueueClient<'a> {
    pub fn new(
        context: &'a SessionContext,
        group: &str,
        client_id: &str,
        config: ShareConfig,
    ) -> Result<Self, kafka::Error> {
        let client = context.services.client.with_client_id(client_id);
        let identity = Identity {
            group: group.into(),
            client_id: client_id.to_owned(),
            assignor: None,
            instance_id: None,
            drain_timeout: Duration::ZERO,
        };
        let member = (context.services.members).start(&identity, None, &context.notify)?;
        Ok(Self {
            member_id: member.id().into(),
            member,
            context,
            client,
            group: identity.group,
            config,
            brokers: HashMap::new(),
            idle: HashMap::new(),
            undecoded: VecDeque::new(),
            requests: FuturesUnordered::new(),
        })
    }

    /// Call it when the topics' partitions change too.
    pub fn subscribe(&self, topics: Vec<TopicName>) {
        (self.member)
            .update(|member, now| member.subscribe(now, topics.into_iter().collect(), true));
    }

    /// The memory of the batches that are still compressed.
    pub fn memory(&self) -> usize {
        self.undecoded.iter().map(|acquired| acquired.bytes).sum()
    }

    pub fn perform(&mut self, now: Instant, request: QueueRequest) {
        let admin = &self.context.services.admin;
        let deadline = (now + LOOKUP_TIMEOUT).into();
        let request = match request {
            QueueRequest::FindLeaders(partitions) => async move {
                let topics = partitions.iter().map(|id| id.name.topic.clone()).collect();
                let metadata = admin.topic_metadata(topics, deadline).await;
                let leader = |id: &TopicIdPartition| {
                    let topic = metadata.get(&id.name.topic)?.as_ref().ok()?;
                    let leader = (topic.leader(id.name.index))
                        .filter(|_| !TopicId::differ(topic.id, id.topic_id));
                    Some((id.id()?, leader?.broker.clone()))
                };
                QueueResult::Leaders(partitions.iter().filter_map(leader).collect())
            }
            .boxed(),
            QueueRequest::Fetch(broker, plan) => {
                let (mut session, config) = (self.take_session(broker), self.config.clone());
                let max_record_bytes = self.context.services.budget.total() / 2;
                async move {
                    let fetched = session.fetch(admin, &config, plan, max_record_bytes).await;
                    QueueResult::Fetched(session, fetched)
                }
                .boxed()
            }
            QueueRequest::Acknowledge(broker, acks) => {
                let mut session = self.take_session(broker);
                async move {
                    let answer = session.acknowledge(&acks).await;
                    QueueResult::Acknowledged(session, answer)
                }
                .boxed()
            }
            QueueRequest::Survey(partitions) => {
                let group = self.group.clone();
                async move {
                    // In this order, records that arrive meanwhile do not look like ones that were deleted.
                    let offsets = admin.share_offsets(&group, deadline).await;
                    let logs = admin.watermarks(&partitions, deadline).await;
                    let (offsets, logs) = (offsets.unwrap_or_default(), logs.unwrap_or_default());
                    let sample =
                        |(name, log)| Some((*offsets.get(&name)?, log)).map(|it| (name, it));
                    QueueResult::Surveyed(logs.into_iter().filter_map(sample).collect())
                }
                .boxed()
            }
        };
        self.requests.push(request);
    }

    /// A broker that has moved to another address gets a new share session.
    fn take_session(&mut self, broker: i32) -> Box<ShareSession> {
        let broker = &self.brokers[&broker];
        let idle = (self.idle.remove(&broker.id)).filter(|session| session.broker == *broker);
        idle.unwrap_or_else(|| {
            let (group, member) = (self.group.clone(), self.member_id.clone());
            ShareSession::new(self.client.clone(), broker.clone(), group, member).into()
        })
    }

    /// Fails if the session cannot go on.
    pub fn on_result(
        &mut self,
        now: Instant,
        result: QueueResult,
        state: &mut SessionState,
    ) -> Result<(), kafka::Error> {
        match result {
            QueueResult::Leaders(leaders) => {
                (self.brokers).extend(leaders.values().map(|broker| (broker.id, broker.clone())));
                let ids = leaders.into_iter().map(|(id, broker)| (id, broker.id));
                state.on_leaders(now, ids.collect());
            }
            QueueResult::Fetched(session, fetched) => {
                let broker = session.broker.id;
                self.idle.insert(broker, session);
                let fetched = fetched.map(|(fetched, batches)| {
                    self.undecoded.extend(batches);
                    fetched
                });
                state.on_share_fetched(now, broker, fetched)?;
            }
            QueueResult::Acknowledged(session, answer) => {
                let broker = session.broker.id;
                self.idle.insert(broker, session);
                state.on_acknowledged(now, broker, answer)?;
            }
            QueueResult::Surveyed(samples) => state.on_surveyed(now, samples),
        }
        Ok(())
    }

    /// How many bytes of records to decode now. A partition that drains may have a record on its last
    /// delivery, which must get past the others.
    pub fn decodable_bytes(&self, state: &SessionState, fetcher: &Fetcher) -> usize {
        if self.undecoded.is_empty() {
            0
        } else if state.has_drains() {
            DECODE_BYTES
        } else {
            fetcher.budget(state).min(DECODE_BYTES)
        }
    }

    /// Passes on what the coordinator has said, and as many records as the session has room for.
    pub fn poll(
        &mut self,
        now: Instant,
        state: &mut SessionState,
        fetcher: &mut Fetcher,
    ) -> Result<(), kafka::Error> {
        while let Some(event) = self.member.poll()? {
            self.member.update(|member, now| member.release(now));
            match event {
                MemberEvent::Delayed(error) => {
                    (state.actions).notify(Notice::coordinator_delay(&error.message))
                }
                _ => state.on_queue_joined(now),
            }
        }
        let budget = self.decodable_bytes(state, fetcher);
        let Some(mut acquired) = self.undecoded.pop_front_if(|_| budget > 0) else {
            return Ok(());
        };
        let id = acquired.partition;
        let mut decoded = Vec::new();
        let outcome = acquired.decode(budget, &mut decoded);
        let mut records = Vec::new();
        for (offset, record) in decoded {
            match (record, state.awaits_content((id, offset))) {
                (_, None) => {}
                (Some(record), Some(false)) => records.push(record),
                (record, _) => state.on_locked(
                    now,
                    (id, offset),
                    record.map_or(Content::Gap, Content::Record),
                ),
            }
        }
        match outcome {
            Ok(()) if acquired.offsets.is_empty() => {}
            Ok(()) => self.undecoded.push_front(acquired),
            Err(error) => {
                for offset in acquired.offsets {
                    let content = match error.fault {
                        Fault::Corrupt => Content::Unreadable(error.message.clone()),
                        _ => Content::NotSent,
                    };
                    state.on_locked(now, (id, offset), content);
                }
            }
        }
        let events =
            (state.locked_partition(id)).map(|name| ReaderEvent::Records(name.clone(), records));
        fetcher.pass_on(now, events.into_iter().collect(), state)
    }

    /// The brokers release whatever is still locked.
    pub async fn close(self) {
        let sessions = self.idle.into_values().map(|session| session.close());
        timeout(CLOSE_TIMEOUT, join_all(sessions)).await.ok();
        let left = self.context.finish_in_background(self.member.leave(false));
        timeout(LEAVE_TIMEOUT, left).await.ok();
    }
}
