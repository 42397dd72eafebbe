//! Writes what a session produces: outputs, retries and dead letters. In a transactional session
//! they go into its transaction.

mod failed;
mod outputs;

use std::{collections::HashMap, sync::Arc};

pub use failed::DeadLetterLog;

use super::context::Services;
use crate::{
    kafka::{Error, Fault, Produced, Transactions, Unit},
    model::{Output, Reason, Topic, TopicName},
    schemas::Encoder,
    topics::Catalog,
};

type Outcomes = Vec<Result<(), Error>>;

#[derive(Clone)]
pub struct Writer<'a> {
    pub services: &'a Services,
    pub transactions: Option<Arc<Transactions>>,
}

impl Writer<'_> {
    /// Encodes the outputs that ask for it, and finds each one's topic. A list that fails becomes an
    /// empty unit.
    async fn resolve(&self, mut lists: Vec<Vec<Output>>) -> (Vec<Unit>, Outcomes) {
        let encoded = self.encode(&mut lists).await;
        let (units, found) = self.find_topics(lists).await;
        let outcomes = encoded.into_iter().zip(found).map(|(a, b)| a.and(b));
        (units, outcomes.collect())
    }

    /// It empties each list that fails.
    async fn encode(&self, lists: &mut [Vec<Output>]) -> Outcomes {
        let mut encoder = Encoder::new(&self.services.registry);
        let mut outcomes = Outcomes::with_capacity(lists.len());
        for list in lists {
            // No list may overtake one that has to wait.
            let waiting = outcomes
                .last()
                .filter(|it| it.as_ref().is_err_and(Error::is_retriable));
            let outcome = match waiting {
                Some(outage) => outage.clone(),
                None => encode_list(&mut encoder, list).await,
            };
            if outcome.is_err() {
                list.clear();
            }
            outcomes.push(outcome);
        }
        outcomes
    }

    async fn find_topics(&self, lists: Vec<Vec<Output>>) -> (Vec<Unit>, Outcomes) {
        let watcher = &self.services.watcher;
        let mut catalog = watcher.current();
        let count = lists.len();
        let mut outage = None;
        let is_unknown = |list: &Vec<_>| list.iter().any(|output| find(&catalog, output).is_err());
        // It may have been created a moment ago.
        if let Some(first) = lists.iter().position(is_unknown) {
            match watcher.fresh().await {
                Ok(fresh) => catalog = fresh,
                Err(problem) => outage = Some((first, Fault::Retriable.because(problem.message))),
            }
        }
        let mut topics = HashMap::<TopicName, Arc<Topic>>::new();
        let mut resolve = |output: Output| {
            let topic = find(&catalog, &output)?;
            let topic = topics
                .entry(output.topic)
                .or_insert_with(|| topic.clone().into());
            Ok((topic.clone(), output.record))
        };
        // No list may overtake one that has to wait.
        let known = outage.as_ref().map_or(count, |(first, _)| *first);
        let (mut units, mut outcomes): (Vec<Unit>, Outcomes) = (lists.into_iter().take(known))
            .map(|list| match list.into_iter().map(&mut resolve).collect() {
                Ok(unit) => (unit, Ok(())),
                Err(error) => (Unit::new(), Err(error)),
            })
            .unzip();
        if let Some((_, error)) = outage {
            units.resize(count, Unit::new());
            outcomes.resize(count, Err(error));
        }
        (units, outcomes)
    }

    /// One outcome for each list of outputs. [`Writer::keep_only`] must follow.
    async fn transact(&self, transactions: &Transactions, lists: Vec<Vec<Output>>) -> Outcomes {
        let (units, found) = self.resolve(lists).await;
        let mut written = transactions.write(units).await;
        let mut has_lost_topic = false;
        // Kafka fails the whole write for one topic. The next finds the lists that name it.
        for error in (written.iter_mut()).filter_map(|written| written.as_mut().err()) {
            if error.fault == Fault::UnknownTopic {
                error.fault = Fault::Retriable;
                has_lost_topic = true;
            }
        }
        if has_lost_topic {
            self.services.watcher.fresh().await.ok();
        }
        let outcomes = found.into_iter().zip(written);
        outcomes
            .map(|(found, written)| found.and(written))
            .collect()
    }

    /// Says which lists of the last write have settled their records. Only those are committed.
    pub fn keep_only(&self, is_kept: Vec<bool>) {
        if let Some(transactions) = &self.transactions {
            transactions.keep_only(is_kept);
        }
    }
}

async fn encode_list(encoder: &mut Encoder<'_>, list: &mut [Output]) -> Result<(), Error> {
    for (index, output) in list.iter_mut().enumerate() {
        if let Some(encode) = output.encode.take() {
            let encoded = encoder
                .encode(&output.topic, index, &encode, &mut output.record)
                .await;
            encoded.map_err(|problem| match problem.reason {
                Reason::RegistryUnavailable => Fault::Retriable.because(problem.message),
                _ => Fault::Corrupt.because(problem.message),
            })?;
        }
    }
    Ok(())
}

fn find<'a>(
    catalog: &'a Catalog,
    Output {
        topic: name,
        record,
        ..
    }: &Output,
) -> Result<&'a Topic, Error> {
    let topic = (catalog.get(name))
        .ok_or_else(|| Fault::UnknownTopic.because(format!("topic {name} does not exist")))?;
    match record
        .partition
        .filter(|&index| index >= topic.partition_count)
    {
        Some(index) => Err(Fault::UnknownPartition.because(topic.lacks(index).message)),
        None => Ok(topic),
    }
}

/// `at` has each record's place among `outcomes`.
fn note_failures(outcomes: &mut Outcomes, at: &[usize], produced: Result<Vec<Produced>, Error>) {
    for (index, &at) in at.iter().enumerate() {
        let error = produced
            .as_ref()
            .map_or_else(Some, |produced| produced[index].error());
        if let Some(error) = error.filter(|_| outcomes[at].is_ok()) {
            outcomes[at] = Err(error.clone());
        }
    }
}
