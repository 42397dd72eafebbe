//! Finds the transaction that holds a partition's last stable offset back.

use futures_util::future::join_all;
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeTransactionsRequest, ListTransactionsRequest, ProducerId,
    describe_producers_request::TopicRequest,
};
use tokio::time::Instant;

use super::Admin;
use crate::{
    kafka::{Error, Fault, wire::text},
    model::{Broker, TopicPartition},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenTransaction {
    pub producer_id: i64,
    /// Unset if no coordinator knows the producer, or the account may not see its id.
    pub transactional_id: Option<String>,
    /// By its coordinator, or else the time of its producer's last record.
    pub started_ms: Option<i64>,
}

impl Admin {
    /// The oldest of the partition's. Needs Kafka 3.0, and the right to read the topic.
    pub async fn open_transaction(
        &self,
        partition: &TopicPartition,
        deadline: Instant,
    ) -> Result<Option<OpenTransaction>, Error> {
        let topics = [partition.topic.clone()].into();
        let metadata = self
            .client
            .metadata(topics, None, deadline)
            .await
            .remove(&partition.topic)
            .transpose()?;
        let leader = metadata.and_then(|metadata| metadata.leader(partition.index).cloned());
        let leader = leader.ok_or_else(|| Fault::Retriable.because("it has no leader"))?;
        let topic = TopicRequest::default()
            .with_name(text(&partition.topic))
            .with_partition_indexes(vec![partition.index]);
        let build = |_| DescribeProducersRequest::default().with_topics(vec![topic.clone()]);
        let response = self
            .client
            .send(Some(&leader.broker), deadline, build)
            .await?;
        let Some(found) = response
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .next()
        else {
            return Err(Fault::Retriable.because("Kafka's answer was empty"));
        };
        Error::check(found.error_code)?;
        let open = (found.active_producers.iter())
            .filter(|producer| producer.current_txn_start_offset >= 0);
        let Some(producer) = open.min_by_key(|producer| producer.current_txn_start_offset) else {
            return Ok(None);
        };
        let brokers = self.client.brokers();
        let ask = |broker| self.transaction_of(producer.producer_id, broker, deadline);
        let known = join_all(brokers.iter().map(ask))
            .await
            .into_iter()
            .flatten()
            .next();
        let (transactional_id, started_ms) = known.unzip();
        let started_ms = started_ms
            .filter(|&millis| millis > 0)
            .unwrap_or(producer.last_timestamp);
        Ok(Some(OpenTransaction {
            producer_id: producer.producer_id.0,
            transactional_id,
            started_ms: (started_ms > 0).then_some(started_ms),
        }))
    }

    /// Its id and its start, if this broker is its coordinator.
    async fn transaction_of(
        &self,
        producer: ProducerId,
        broker: &Broker,
        deadline: Instant,
    ) -> Option<(String, i64)> {
        let build = |_| ListTransactionsRequest::default().with_producer_id_filters(vec![producer]);
        let mut listed = self.client.send(Some(broker), deadline, build).await.ok()?;
        let id = listed.transaction_states.pop()?.transactional_id;
        let build =
            |_| DescribeTransactionsRequest::default().with_transactional_ids(vec![id.clone()]);
        let mut described = self.client.send(Some(broker), deadline, build).await.ok()?;
        Some((
            id.to_string(),
            described
                .transaction_states
                .pop()?
                .transaction_start_time_ms,
        ))
    }
}
