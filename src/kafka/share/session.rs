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

use super::ShareConfig;
use crate::{
    kafka::{
        Admin, Client, Error, Fault,
        codec::{
            Api, BatchHeader, DecodeOptions, RecordDecoder, SessionEpoch, ShareAcknowledge,
            ShareAcks, ShareFetch, ShareResponse,
        },
        wire::{Connection, is_retriable},
    },
    model::{Broker, FetchPosition, PartitionId, Record, limits},
};

const OPEN_EPOCH: i32 = 0;
const CLOSE_EPOCH: i32 = -1;
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(3);
/// A broker acquires whole batches where it cannot cut one.
const MAX_ACQUIRED: usize = 2 * limits::WINDOW_RECORDS;

pub struct ShareSession {
    client: Client,
    pub broker: Broker,
    group: Arc<str>,
    member: Arc<str>,
    connection: Option<Connection>,
    epoch: i32,
    partitions: BTreeSet<PartitionId>,
    /// The broker has been seen to have the group's settings.
    has_settings: bool,
}

#[derive(Clone, Debug, Default)]
pub struct FetchPlan {
    pub partitions: BTreeSet<PartitionId>,
    pub max_records: usize,
    pub max_bytes: usize,
    pub max_wait: Duration,
}

#[derive(Debug, Default)]
pub struct ShareFetched {
    /// How long locks last. Unset if the broker did not say.
    pub lock: Option<Duration>,
    /// Unless it is zero, the broker has left out all that it acquired.
    pub throttle: Duration,
    pub bytes: usize,
    /// Each offset with its delivery count, ascending within a partition.
    pub acquired: Vec<((PartitionId, i64), u32)>,
    pub errors: Vec<(PartitionId, Error)>,
}

#[derive(Debug, Default)]
pub struct Acknowledged {
    pub outcomes: BTreeMap<PartitionId, AckOutcome>,
    /// How long renewed locks last.
    pub lock: Option<Duration>,
}

/// One partition's records, still compressed.
pub struct Acquired {
    pub partition: PartitionId,
    /// Those that are not yet decoded, ascending.
    pub offsets: VecDeque<i64>,
    pub bytes: usize,
    /// The response has some batches, and none is cut off. So an offset that they lack holds no record.
    is_whole: bool,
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
        let has_all = self.is_whole && outcome.is_ok() && self.decoder.is_finished();
        let end = self.decoder.position().offset;
        while let Some(offset) = self.offsets.pop_front_if(|offset| has_all || *offset < end) {
            while records
                .next_if(|record| record.position.offset < offset)
                .is_some()
            {}
            let record = records.next_if(|record| record.position.offset == offset);
            decoded.push((offset, record));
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
            has_settings: false,
        }
    }

    /// Fails until the broker has heard of the group's settings. It fixes where the group begins in a
    /// partition at the first fetch, by the settings that it has then.
    async fn check_settings(&mut self, admin: &Admin, needed: &ShareConfig) -> Result<(), Error> {
        if !self.has_settings {
            let deadline = Instant::now() + SETTINGS_TIMEOUT;
            let (settings, _) = admin
                .group_settings(&self.broker, &self.group, deadline)
                .await?;
            if !needed.is_met_by(&settings) {
                let id = self.broker.id;
                return Err(Fault::Retriable.because(format!(
                    "broker {id} has other settings for the share group than this session needs"
                )));
            }
            self.has_settings = true;
        }
        Ok(())
    }

    pub async fn fetch(
        &mut self,
        admin: &Admin,
        needed: &ShareConfig,
        plan: FetchPlan,
        max_record_bytes: usize,
    ) -> Result<(ShareFetched, Vec<Acquired>), Error> {
        self.check_settings(admin, needed).await?;
        self.send_fetch(plan, max_record_bytes).await
    }

    async fn send_fetch(
        &mut self,
        plan: FetchPlan,
        max_record_bytes: usize,
    ) -> Result<(ShareFetched, Vec<Acquired>), Error> {
        let FetchPlan {
            partitions,
            max_wait,
            ..
        } = plan;
        let (group, member) = (self.group.clone(), self.member.clone());
        let request = ShareFetch {
            session: SessionEpoch {
                group: &group,
                member: &member,
                epoch: self.epoch,
            },
            max_wait_ms: max_wait.as_millis() as i32,
            max_bytes: plan.max_bytes as i32,
            max_records: plan.max_records as i32,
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
            throttle: Duration::from_millis(response.throttle_ms.max(0) as u64),
            ..ShareFetched::default()
        };
        let mut batches = Vec::new();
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
                offsets.map(move |offset| ((partition.key, offset), count.unsigned_abs().into()))
            });
            let acquired = Vec::from_iter(offsets.take(MAX_ACQUIRED));
            let offsets = VecDeque::from_iter(acquired.iter().map(|((_, offset), _)| *offset));
            fetched.acquired.extend(acquired);
            fetched.bytes += partition.records.len();
            if let Some(&first) = offsets.front() {
                batches.push(Acquired {
                    partition: partition.key,
                    is_whole: has_only_whole_batches(&partition.records),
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
        Ok((fetched, batches))
    }

    pub async fn acknowledge(&mut self, acks: &ShareAcks) -> Result<Acknowledged, Error> {
        if self.epoch == OPEN_EPOCH {
            self.send_fetch(FetchPlan::default(), 0).await?;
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
        Ok(Acknowledged {
            outcomes: outcomes.collect(),
            lock: lock(&response),
        })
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

fn has_only_whole_batches(mut records: &[u8]) -> bool {
    while let Ok(Some(header)) = BatchHeader::read(records) {
        records = &records[header.size..];
        if records.is_empty() {
            return true;
        }
    }
    false
}

fn lock(response: &ShareResponse) -> Option<Duration> {
    let millis = u64::try_from(response.lock_ms).ok()?;
    (millis > 0).then(|| Duration::from_millis(millis))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{kafka::codec::tests::encode, model::TopicId};

    /// Offsets 5 to 8 are acquired. Gives whether each that is decoded has a record, and the others.
    fn decode(batches: Vec<u8>) -> (Vec<(i64, bool)>, Vec<i64>) {
        let options = DecodeOptions {
            checks_crcs: true,
            max_record_bytes: usize::MAX,
        };
        let mut acquired = Acquired {
            partition: (TopicId::new(1).unwrap(), 0),
            offsets: (5..=8).collect(),
            bytes: batches.len(),
            is_whole: has_only_whole_batches(&batches),
            decoder: RecordDecoder::new(batches.into(), FetchPosition::at(5), Vec::new(), options),
        };
        let mut decoded = Vec::new();
        let outcome = acquired.decode(usize::MAX, &mut decoded);
        assert_eq!(outcome.is_ok(), acquired.offsets.is_empty());
        let decoded = decoded
            .into_iter()
            .map(|(offset, record)| (offset, record.is_some()));
        (decoded.collect(), acquired.offsets.into())
    }

    #[test]
    fn offsets_after_the_last_batch_are_a_gap_unless_a_batch_was_cut_off() {
        let batch = |offset| {
            encode(
                0,
                &[Record::new(
                    FetchPosition::at(offset),
                    Some(1),
                    None,
                    None,
                    &[],
                )],
            )
        };
        let with_gap = vec![(5, false), (6, true), (7, false), (8, false)];
        assert_eq!(decode(batch(6)), (with_gap.clone(), vec![]));
        let cut_off = [&batch(6), &batch(8)[..30]].concat();
        assert_eq!(decode(cut_off), (with_gap[..2].into(), vec![7, 8]));
    }
}
