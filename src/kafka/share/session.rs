//! A member's share session with one broker, on a connection of its own.
//!
//! Invariant: after any request that fails, the next opens a new session. The broker may have
//! released the old one's records, which shows when they are acked or renewed.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use kafka_protocol::ResponseError;
use tokio::time::Instant;

use crate::{
    kafka::{
        Client, Error, Fault,
        codec::{
            Api, DecodeOptions, RecordDecoder, SessionEpoch, ShareAcknowledge, ShareAcks,
            ShareFetch, ShareResponse,
        },
        wire::{Connection, is_retriable},
    },
    model::{Broker, FetchPosition, PartitionId, Record, limits},
};

const OPEN_EPOCH: i32 = 0;
const CLOSE_EPOCH: i32 = -1;
const RESPONSE_BYTES: i32 = 2 << 20;
/// A broker acquires whole batches where it cannot cut one.
const MAX_ACQUIRED: usize = 2 * limits::WINDOW_RECORDS;

pub struct ShareSession {
    client: Client,
    broker: Broker,
    group: Arc<str>,
    member: Arc<str>,
    connection: Option<Connection>,
    epoch: i32,
    partitions: BTreeSet<PartitionId>,
}

pub struct ShareFetched {
    /// Unset if the broker did not say.
    pub lock: Option<Duration>,
    pub acquired: Vec<Acquired>,
    pub errors: Vec<(PartitionId, Error)>,
}

/// One partition's records, still compressed.
pub struct Acquired {
    pub key: PartitionId,
    /// Those that are not yet decoded, ascending, each with its delivery count.
    pub offsets: VecDeque<(i64, u32)>,
    pub bytes: usize,
    decoder: RecordDecoder,
}

#[derive(Clone, Debug)]
pub enum AckOutcome {
    Stored,
    /// One of the partition's records is no longer locked, so none of its acks counts.
    NotLocked,
    Retriable,
    /// None of the partition's records is locked any more.
    Lost(Error),
}

impl Acquired {
    /// The next offsets, each with its record unless it holds none. It stops soon after `budget`
    /// bytes. After an error, the offsets that are left cannot be read.
    pub fn decode(
        &mut self,
        mut budget: usize,
        decoded: &mut Vec<(i64, Option<Record>)>,
    ) -> Result<(), Error> {
        let mut records = Vec::new();
        let outcome = self.decoder.decode(&mut budget, &mut records);
        let mut records = records.into_iter().peekable();
        let end = self.decoder.position().offset;
        while let Some((offset, _)) = self.offsets.pop_front_if(|(offset, _)| *offset < end) {
            while records
                .next_if(|record| record.position.offset < offset)
                .is_some()
            {}
            let record = records.next_if(|record| record.position.offset == offset);
            decoded.push((offset, record.map(|record| record.detached())));
        }
        outcome.map_err(|cause| Fault::Corrupt.because(cause.0))?;
        match self.decoder.is_finished() && !self.offsets.is_empty() {
            true => Err(Fault::Retriable.because("the broker locked records that it did not send")),
            false => Ok(()),
        }
    }
}

impl ShareSession {
    pub fn new(client: Client, broker: Broker, group: Arc<str>, member: Arc<str>) -> Self {
        Self {
            client,
            broker,
            group,
            member,
            connection: None,
            epoch: OPEN_EPOCH,
            partitions: BTreeSet::new(),
        }
    }

    pub async fn fetch(
        &mut self,
        partitions: BTreeSet<PartitionId>,
        max_records: usize,
        max_wait: Duration,
        max_record_bytes: usize,
    ) -> Result<ShareFetched, Error> {
        let (group, member) = (self.group.clone(), self.member.clone());
        let request = ShareFetch {
            session: SessionEpoch {
                group: &group,
                member: &member,
                epoch: self.epoch,
            },
            max_wait_ms: max_wait.as_millis() as i32,
            max_bytes: RESPONSE_BYTES,
            max_records: max_records as i32,
            added: partitions.difference(&self.partitions).copied().collect(),
            forgotten: self.partitions.difference(&partitions).copied().collect(),
        };
        self.partitions = partitions;
        let response = self.send(&request, max_wait).await?;
        let options = DecodeOptions {
            checks_crcs: self
                .client
                .settings()
                .kafka_config()
                .transport
                .fetch
                .checks_crcs,
            max_record_bytes,
        };
        let mut fetched = ShareFetched {
            lock: lock(&response),
            acquired: Vec::new(),
            errors: Vec::new(),
        };
        for mut partition in response.partitions {
            (fetched.errors).extend(
                Error::check(partition.error_code)
                    .err()
                    .map(|error| (partition.key, error)),
            );
            partition
                .acquired
                .sort_by_key(|(offsets, _)| *offsets.start());
            let offsets = (partition.acquired.into_iter()).flat_map(|(offsets, count)| {
                offsets.map(move |offset| (offset, count.unsigned_abs().into()))
            });
            let offsets = VecDeque::from_iter(offsets.take(MAX_ACQUIRED));
            if let Some(&(first, _)) = offsets.front() {
                fetched.acquired.push(Acquired {
                    key: partition.key,
                    offsets,
                    bytes: partition.records.len(),
                    // The broker acquires no aborted record for a group that reads committed ones.
                    decoder: RecordDecoder::new(
                        partition.records,
                        FetchPosition::at(first),
                        Vec::new(),
                        options,
                    ),
                });
            }
        }
        Ok(fetched)
    }

    /// Also returns how long renewed locks last.
    pub async fn acknowledge(
        &mut self,
        acks: &ShareAcks,
    ) -> Result<(BTreeMap<PartitionId, AckOutcome>, Option<Duration>), Error> {
        if self.epoch == OPEN_EPOCH {
            self.fetch(BTreeSet::new(), 1, Duration::ZERO, 0).await?;
        }
        let response = self.send_acks(acks).await?;
        let outcome = |code| match (Error::check(code), ResponseError::try_from_code(code)) {
            (Ok(()), _) => AckOutcome::Stored,
            (_, Some(ResponseError::InvalidRecordState | ResponseError::InvalidRequest)) => {
                AckOutcome::NotLocked
            }
            (
                Err(error),
                Some(ResponseError::NotLeaderOrFollower | ResponseError::FencedLeaderEpoch),
            ) => AckOutcome::Lost(error),
            (Err(error), _) if error.fault == Fault::UnknownTopic || !is_retriable(code) => {
                AckOutcome::Lost(error)
            }
            _ => AckOutcome::Retriable,
        };
        let outcomes = (response.partitions.iter())
            .map(|partition| (partition.key, outcome(partition.error_code)));
        Ok((outcomes.collect(), lock(&response)))
    }

    /// The broker releases what is still locked.
    pub async fn close(mut self) {
        if std::mem::replace(&mut self.epoch, CLOSE_EPOCH) != OPEN_EPOCH {
            self.send_acks(&ShareAcks::new()).await.ok();
        }
    }

    async fn send_acks(&mut self, acks: &ShareAcks) -> Result<ShareResponse, Error> {
        let (group, member) = (self.group.clone(), self.member.clone());
        let session = SessionEpoch {
            group: &group,
            member: &member,
            epoch: self.epoch,
        };
        self.send(&ShareAcknowledge { session, acks }, Duration::ZERO)
            .await
    }

    async fn send(
        &mut self,
        request: &impl Api<Response = ShareResponse>,
        wait: Duration,
    ) -> Result<ShareResponse, Error> {
        let deadline = Instant::now()
            + wait
            + self
                .client
                .settings()
                .kafka_config()
                .transport
                .fetch
                .timeout;
        let response = (self.client)
            .send_on(&mut self.connection, &self.broker, deadline, request)
            .await;
        let response =
            response.and_then(|response| Error::check(response.error_code).map(|()| response));
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        if response.is_err() {
            self.epoch = OPEN_EPOCH;
            self.partitions.clear();
        }
        response
    }
}

fn lock(response: &ShareResponse) -> Option<Duration> {
    let millis = u64::try_from(response.lock_ms).ok()?;
    (millis > 0).then(|| Duration::from_millis(millis))
}
