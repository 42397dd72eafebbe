//! One Fetch request to one broker.
//!
//! A long poll may cover thousands of partitions, of which few have news. It uses a fetch session
//! (KIP-227), in which each request names only the partitions that have changed.

use std::{collections::HashMap, time::Duration};

use itertools::Itertools;
use kafka_protocol::messages::{
    FetchRequest,
    fetch_request::{FetchPartition, FetchTopic, ForgottenTopic},
};
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    FetchMode, PEEK_BYTES,
    memory::{FetchMemory, ResponseMemory},
    probes,
};
use crate::{
    kafka::{
        Client, Error,
        codec::{FetchedPartition, TopicKey, largest_block},
        wire::text,
    },
    model::{Broker, FetchPosition, Isolation, TopicId, TopicName, TopicPartition},
};

const FIRST_WITH_SESSIONS: i16 = 7;
const FIRST_WITH_LAST_EPOCH: i16 = 12;
const FIRST_WITH_TOPIC_IDS: i16 = 13;
const NO_SESSION_EPOCH: i32 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub topic_id: Option<TopicId>,
    /// The broker checks its epoch, if it has one, against the log.
    pub position: FetchPosition,
    pub current_leader_epoch: Option<i32>,
    /// This leader has checked the position, or it has no epoch to check.
    pub is_validated: bool,
}

/// What the broker remembers of earlier requests.
#[derive(Default)]
pub struct FetchSession {
    /// Zero if there is none.
    id: i32,
    epoch: i32,
    version: i16,
    partitions: HashMap<TopicPartition, Wanted>,
}

impl FetchSession {
    pub fn is_open(&self) -> bool {
        self.epoch > 0
    }

    /// The next request closes this session, and names every partition for a new one.
    pub fn to_restart(&self) -> Self {
        Self {
            id: self.id,
            ..Self::default()
        }
    }
}

pub struct Fetch {
    pub client: Client,
    pub memory: FetchMemory,
    pub broker: Broker,
    pub isolation: Isolation,
    pub mode: FetchMode,
    pub max_wait: Duration,
    pub max_bytes: usize,
    /// Whether the leader may send the reader to a follower.
    pub names_rack: bool,
    /// The first has its first batch returned whatever its size.
    pub partitions: Vec<(TopicPartition, Wanted)>,
    pub session: FetchSession,
}

pub struct Fetched {
    /// Within a session, only those that have news.
    pub partitions: HashMap<TopicPartition, FetchedPartition>,
    pub is_throttled: bool,
    pub memory: ResponseMemory,
    pub session: FetchSession,
}

impl Fetch {
    pub async fn run(self) -> Result<Fetched, Error> {
        let client = self.client.clone();
        let address = self.broker.address.clone();
        self.exchange(&client)
            .await
            .inspect_err(|_| client.on_failure(&address, None))
    }

    fn deadline(&self) -> Instant {
        let config = self.client.settings().kafka_config();
        Instant::now() + config.transport.fetch.timeout + self.max_wait
    }

    /// Has the leader check new positions, if its Fetch cannot. Those that fail leave the request,
    /// and have their answers here. The leader's epoch in the request fences any later change.
    async fn validate(&mut self) -> Result<HashMap<TopicPartition, FetchedPartition>, Error> {
        let (client, broker, deadline) = (&self.client, &self.broker, self.deadline());
        if self
            .partitions
            .iter()
            .all(|(_, wanted)| wanted.is_validated)
            || client
                .version::<FetchRequest>(Some(broker), deadline)
                .await?
                >= FIRST_WITH_LAST_EPOCH
        {
            return Ok(HashMap::new());
        }
        let positions = (self.partitions.iter())
            .filter(|(_, wanted)| !wanted.is_validated)
            .map(|(name, wanted)| (name, (wanted.position, wanted.current_leader_epoch)))
            .collect();
        let objections = probes::validate(client, broker, positions, deadline).await?;
        self.partitions
            .retain(|(name, _)| !objections.contains_key(name));
        Ok(objections)
    }

    async fn exchange(mut self, client: &Client) -> Result<Fetched, Error> {
        let mut partitions = self.validate().await?;
        if self.partitions.is_empty() {
            return Ok(Fetched {
                partitions,
                is_throttled: false,
                memory: self.memory.acquire(self.mode, 0).await,
                session: self.session,
            });
        }
        let connection = client.connect::<FetchRequest>(&self.broker.address, self.deadline());
        let mut connection = connection.await?;
        let has_ids = self
            .partitions
            .iter()
            .all(|(_, wanted)| wanted.topic_id.is_some());
        let version = connection.version::<FetchRequest>()?.min(if has_ids {
            i16::MAX
        } else {
            FIRST_WITH_TOPIC_IDS - 1
        });
        let request = self.request(version);
        let size = connection.send(&request, version).await?;
        let mut memory = self.memory.acquire(self.mode, size).await;
        let response = connection.receive::<FetchRequest>(size, version).await?;
        Error::check(response.error_code)?;

        let topics = self
            .partitions
            .iter()
            .map(|(partition, wanted)| (wanted.topic_id, &partition.topic));
        let names: HashMap<_, _> = topics
            .dedup()
            .filter(|_| !response.topics.is_empty())
            .collect();
        for (key, answers) in response.topics {
            let name = match key {
                TopicKey::Name(name) => Some(name),
                TopicKey::Id(id) => names.get(&id).map(|&name| name.clone()),
            };
            let named = |answer: FetchedPartition| {
                Some((TopicPartition::new(name.clone()?, answer.index), answer))
            };
            partitions.extend(answers.into_iter().filter_map(named));
        }
        let blocks = partitions
            .values()
            .map(|answer| largest_block(&answer.records));
        let block = blocks.max().unwrap_or(0);
        self.memory.add_block(self.mode, &mut memory, block).await;
        let session = match response.session_id {
            0 => FetchSession::default(),
            id => FetchSession {
                id,
                epoch: request.session_epoch % i32::MAX + 1,
                version,
                partitions: self.partitions.into_iter().collect(),
            },
        };
        Ok(Fetched {
            partitions,
            is_throttled: response.is_throttled,
            memory,
            session,
        })
    }

    fn request(&mut self, version: i16) -> FetchRequest {
        let config = self.client.settings().kafka_config();
        let settings = &config.transport.fetch;
        let mut session = std::mem::take(&mut self.session);
        let is_recreated = |(partition, wanted): &(TopicPartition, Wanted)| {
            session
                .partitions
                .get(partition)
                .is_some_and(|known| known.topic_id != wanted.topic_id)
        };
        if session.version != version || self.partitions.iter().any(is_recreated) {
            session = session.to_restart();
        }
        let partition_max_bytes = match self.mode {
            FetchMode::Peek => PEEK_BYTES as i32,
            _ => settings.partition_max_bytes,
        };
        let partition = |partition: &TopicPartition, wanted: &Wanted| {
            let last_epoch = wanted
                .position
                .leader_epoch
                .filter(|_| version >= FIRST_WITH_LAST_EPOCH);
            FetchPartition::default()
                .with_partition(partition.index)
                .with_fetch_offset(wanted.position.offset)
                .with_last_fetched_epoch(last_epoch.unwrap_or(-1))
                .with_current_leader_epoch(wanted.current_leader_epoch.unwrap_or(-1))
                .with_partition_max_bytes(partition_max_bytes)
        };
        let changed = self
            .partitions
            .iter()
            .filter(|(name, wanted)| session.partitions.remove(name) != Some(*wanted));
        let topics = runs(
            changed.map(|(name, wanted)| (name, wanted.topic_id, partition(name, wanted))),
            |name, id, partitions| {
                FetchTopic::default()
                    .with_topic(text(name))
                    .with_topic_id(id)
                    .with_partitions(partitions)
            },
        );
        let forgotten = session
            .partitions
            .iter()
            .map(|(name, known)| (name, known.topic_id, name.index));
        let forgotten = runs(forgotten, |name, id, indexes| {
            ForgottenTopic::default()
                .with_topic(text(name))
                .with_topic_id(id)
                .with_partitions(indexes)
        });
        let uses_session = self.mode.waits_in_broker() && version >= FIRST_WITH_SESSIONS;
        FetchRequest::default()
            .with_max_wait_ms(self.max_wait.as_millis() as i32)
            .with_min_bytes(if self.mode.waits_in_broker() {
                settings.min_bytes
            } else {
                1
            })
            .with_max_bytes(settings.max_bytes.min(self.max_bytes as i32))
            .with_isolation_level((self.isolation == Isolation::ReadCommitted).into())
            .with_session_id(session.id)
            .with_session_epoch(if uses_session {
                session.epoch
            } else {
                NO_SESSION_EPOCH
            })
            .with_topics(topics)
            .with_forgotten_topics_data(forgotten)
            .with_rack_id(text(if self.names_rack { &settings.rack } else { "" }))
    }
}

/// Nests each run of partitions under its topic, and so keeps their order.
fn runs<'a, P, T>(
    partitions: impl Iterator<Item = (&'a TopicPartition, Option<TopicId>, P)>,
    topic: impl Fn(&TopicName, Uuid, Vec<P>) -> T,
) -> Vec<T> {
    let runs = partitions.chunk_by(|&(partition, id, _)| (&partition.topic, id));
    let nest = |((name, id), run): ((_, Option<TopicId>), itertools::Group<_, _, _>)| {
        topic(
            name,
            Uuid::from_u128(id.map_or(0, TopicId::bits)),
            run.map(|(_, _, item)| item).collect(),
        )
    };
    runs.into_iter().map(nest).collect()
}
