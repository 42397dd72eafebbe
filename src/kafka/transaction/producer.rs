//! One transactional id: its epoch, and the requests that open and end its transactions.
//!
//! Invariant: after a request that had no answer, the next transaction has a new epoch. A late
//! copy of that request could otherwise write to it, or commit it halfway.
//!
//! Invariant: a transaction whose commit was asked for counts as aborted only on a definite answer.

use std::{
    collections::{BTreeSet, HashMap},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use kafka_protocol::{
    ResponseError,
    messages::{
        AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse,
        EndTxnRequest, InitProducerIdRequest, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
        add_partitions_to_txn_request::AddPartitionsToTxnTopic,
        txn_offset_commit_request::{TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic},
    },
};
use tokio::time::Instant;

use super::{batch::ProducerEpoch, pace::Pace};
use crate::{
    kafka::{
        Client, Error, Fault,
        wire::{Coordinator, CoordinatorKind, by_topic, text},
    },
    model::{Generation, StoredOffset, TopicName, TopicPartition},
};

const END_TIMEOUT: Duration = Duration::from_secs(20);
/// A coordinator gives these before it logs a commit. They prove nothing of an earlier attempt.
const COMMIT_REFUSALS: [ResponseError; 5] = [
    ResponseError::ProducerFenced,
    ResponseError::InvalidProducerEpoch,
    ResponseError::InvalidProducerIdMapping,
    ResponseError::InvalidTxnState,
    ResponseError::TransactionalIdAuthorizationFailed,
];

pub struct TransactionalProducer {
    pub client: Client,
    transactions: Coordinator,
    group: Coordinator,
    /// Unset while it needs a new one.
    epoch: Option<ProducerEpoch>,
    /// The next of each partition, in this epoch.
    pub sequences: HashMap<TopicPartition, i32>,
    /// Those of the open transaction.
    partitions: BTreeSet<TopicPartition>,
    pub has_unanswered_write: bool,
    /// Of a write. Leaders that were heard of before it are not trusted.
    pub last_failure: Option<Instant>,
    pub pace: Pace,
    /// Of this epoch's transactions.
    timeout: Duration,
}

impl TransactionalProducer {
    pub fn new(client: Client, transactional_id: String, group: String) -> Self {
        Self {
            transactions: Coordinator::new(
                client.clone(),
                CoordinatorKind::Transaction,
                transactional_id,
            ),
            group: Coordinator::new(client.clone(), CoordinatorKind::Group, group),
            client,
            epoch: None,
            sequences: HashMap::new(),
            partitions: BTreeSet::new(),
            has_unanswered_write: false,
            last_failure: None,
            pace: Pace::default(),
            timeout: Duration::ZERO,
        }
    }

    pub fn id(&self) -> &str {
        &self.transactions.key
    }

    pub fn has_written(&self) -> bool {
        !self.partitions.is_empty()
    }

    /// The open transaction is aborted by the next call of [`TransactionalProducer::epoch`].
    pub fn abandon(&mut self) {
        self.epoch = None;
        self.sequences.clear();
        self.partitions.clear();
        self.pace.on_transaction_ended();
    }

    fn configured_timeout(&self) -> Duration {
        let config = self.client.settings().kafka_config();
        Duration::from_millis(config.transaction_timeout_ms())
    }

    fn wanted_timeout(&self) -> Duration {
        self.pace.transaction_timeout(self.configured_timeout())
    }

    pub async fn epoch(&mut self, deadline: Instant) -> Result<ProducerEpoch, Error> {
        if let Some(epoch) = self.epoch {
            return Ok(epoch);
        }
        self.timeout = self.wanted_timeout();
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(self.id())))
            .with_transaction_timeout_ms(self.timeout.as_millis() as i32);
        let response = (self.transactions)
            .call(&request, deadline, |response| response.error_code)
            .await?;
        if response.error_code == ResponseError::InvalidTransactionTimeout.code()
            && self.timeout > self.configured_timeout()
        {
            self.pace.reset_transaction_timeout();
            return Err(Fault::Retriable.because(
                "a transaction needs longer than the broker's transaction.max.timeout.ms",
            ));
        }
        Error::check(response.error_code)?;
        self.transactions.has_unanswered = false;
        self.group.has_unanswered = false;
        self.has_unanswered_write = false;
        Ok(*self.epoch.insert(ProducerEpoch {
            id: *response.producer_id,
            epoch: response.producer_epoch,
        }))
    }

    /// Adds them all to the transaction, apart from the topics that it returns as denied.
    pub async fn add_partitions(
        &mut self,
        partitions: &[&TopicPartition],
        deadline: Instant,
    ) -> Result<BTreeSet<TopicName>, Error> {
        let mut new = Vec::from_iter(
            partitions
                .iter()
                .copied()
                .filter(|name| !self.partitions.contains(name))
                .cloned(),
        );
        let mut denied = BTreeSet::new();
        while !new.is_empty() {
            let producer = self.epoch(deadline).await?;
            let topic = |name: &str, partitions| {
                (AddPartitionsToTxnTopic::default().with_name(text(name)))
                    .with_partitions(partitions)
            };
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(text(self.id()))
                .with_v3_and_below_producer_id(producer.id.into())
                .with_v3_and_below_producer_epoch(producer.epoch)
                .with_v3_and_below_topics(by_topic(
                    new.iter().map(|name| (name, name.index)),
                    topic,
                ));
            let first_code = |response: &_| {
                added_errors(response)
                    .next()
                    .map_or(0, |(_, code)| to_retry(code))
            };
            let response = self
                .transactions
                .call(&request, deadline, first_code)
                .await?;
            let Some((topic, code)) = added_errors(&response).next() else {
                self.partitions.extend(new);
                break;
            };
            let count = new.len();
            new.retain(|name| *name.topic != *topic);
            if code != ResponseError::TopicAuthorizationFailed.code() || new.len() == count {
                Error::check(code)?;
            }
            denied.insert(topic.into());
        }
        Ok(denied)
    }

    /// After an error other than [`Fault::OutcomeUnknown`], the transaction can only abort.
    pub async fn commit(
        &mut self,
        generation: &Generation,
        offsets: &[(TopicPartition, StoredOffset)],
        deadline: Instant,
    ) -> Result<(), Error> {
        let producer = self.epoch(deadline).await?;
        self.add_offsets(producer, generation, offsets, deadline)
            .await?;
        let request = EndTxnRequest::default()
            .with_transactional_id(text(self.id()))
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_committed(true);
        let had_unanswered = std::mem::take(&mut self.transactions.has_unanswered);
        let deadline = Instant::now() + END_TIMEOUT;
        let answers = AtomicUsize::new(0);
        let response = (self.transactions)
            .call(&request, deadline, |response| {
                answers.fetch_add(1, Relaxed);
                response.error_code
            })
            .await;
        let has_unanswered = self.transactions.has_unanswered;
        let code = response.map(|response| response.error_code);
        let is_refused = !has_unanswered
            && answers.into_inner() == 1
            && (COMMIT_REFUSALS.iter()).any(|refusal| code.as_ref().ok() == Some(&refusal.code()));
        match code.and_then(Error::check) {
            Err(error) if !is_refused => {
                return Err(Fault::OutcomeUnknown.because(format!(
                    "a transaction may or may not be committed; open again, to go on from what \
                     Kafka has: {error}"
                )));
            }
            outcome => outcome?,
        }
        self.partitions.clear();
        self.pace.on_transaction_ended();
        if had_unanswered
            || has_unanswered
            || self.group.has_unanswered
            || self.has_unanswered_write
            || self.timeout != self.wanted_timeout()
        {
            self.abandon();
        }
        Ok(())
    }

    async fn add_offsets(
        &mut self,
        producer: ProducerEpoch,
        generation: &Generation,
        offsets: &[(TopicPartition, StoredOffset)],
        deadline: Instant,
    ) -> Result<(), Error> {
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(text(self.id()))
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_group_id(text(&self.group.key));
        let response = (self.transactions)
            .call(&request, deadline, |response| response.error_code)
            .await?;
        Error::check(response.error_code)?;
        let partitions = offsets
            .iter()
            .map(|(name, StoredOffset { position, metadata })| {
                let partition = TxnOffsetCommitRequestPartition::default()
                    .with_partition_index(name.index)
                    .with_committed_offset(position.offset)
                    .with_committed_leader_epoch(position.leader_epoch.unwrap_or(-1))
                    .with_committed_metadata(Some(text(&String::from_utf8_lossy(metadata))));
                (name, partition)
            });
        let topic = |name: &str, partitions| {
            (TxnOffsetCommitRequestTopic::default().with_name(text(name)))
                .with_partitions(partitions)
        };
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(self.id()))
            .with_group_id(text(&self.group.key))
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_generation_id(generation.id)
            .with_member_id(text(&generation.member_id))
            .with_topics(by_topic(partitions, topic));
        let code = |response: &_| to_retry(commit_error(response));
        let response = self.group.call(&request, deadline, code).await?;
        Error::check(commit_error(&response))
    }
}

/// A topic that is deleted does not come back, and waiting for it would hold up all the others.
fn to_retry(code: i16) -> i16 {
    if code == ResponseError::UnknownTopicOrPartition.code() {
        0
    } else {
        code
    }
}

/// Without the partitions that were only held back by another's error.
fn added_errors(response: &AddPartitionsToTxnResponse) -> impl Iterator<Item = (&str, i16)> {
    let results = (response.results_by_topic_v3_and_below.iter()).flat_map(|topic| {
        (topic.results_by_partition.iter())
            .map(|result| (topic.name.as_str(), result.partition_error_code))
    });
    results.filter(|&(_, code)| code != 0 && code != ResponseError::OperationNotAttempted.code())
}

fn commit_error(response: &TxnOffsetCommitResponse) -> i16 {
    let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
    (partitions.map(|partition| partition.error_code))
        .find(|&code| code != 0)
        .unwrap_or(0)
}
