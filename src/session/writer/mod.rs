//! Writes what a session produces: outputs, retries and dead letters. In a transactional session
//! they go into its transaction.

mod failed;

use std::{collections::HashMap, sync::Arc};

pub use failed::DeadLetterLog;
use futures_util::future::join_all;

use super::context::Services;
use crate::{
    kafka::{Error, Fault, Produced, Transactions, Unit},
    model::{Output, Topic, TopicName},
    topics::Catalog,
};

type Outcomes = Vec<Result<(), Error>>;

#[derive(Clone)]
pub struct Writer<'a> {
    pub services: &'a Services,
    pub transactions: Option<Arc<Transactions>>,
}

impl Writer<'_> {
    /// One outcome for each list of outputs.
    pub async fn produce(self, lists: Vec<Vec<Output>>) -> Outcomes {
        let watcher = &self.services.watcher;
        let mut catalog = watcher.current();
        let mut is_fresh = Ok(());
        if lists
            .iter()
            .flatten()
            .any(|output| find(&catalog, output).is_err())
        {
            // It may have been created a moment ago.
            is_fresh = watcher.fresh().await.map(|fresh| catalog = fresh);
        }
        let mut topics = HashMap::<TopicName, Arc<Topic>>::new();
        let mut resolve = |output: Output| {
            let topic = find(&catalog, &output).map_err(|error| match &is_fresh {
                Ok(()) => error,
                Err(outage) => Fault::Retriable.because(&outage.message),
            })?;
            let topic = topics
                .entry(output.topic)
                .or_insert_with(|| topic.clone().into());
            Ok((topic.clone(), output.record))
        };
        let (units, mut outcomes): (Vec<Unit>, Outcomes) = (lists.into_iter())
            .map(|list| match list.into_iter().map(&mut resolve).collect() {
                Ok(unit) => (unit, Ok(())),
                Err(error) => (Unit::new(), Err(error)),
            })
            .unzip();
        if let Some(transactions) = &self.transactions {
            let written = transactions.write(units).await;
            return outcomes
                .into_iter()
                .zip(written)
                .map(|(found, written)| found.and(written))
                .collect();
        }
        let mut by_topic = HashMap::<TopicName, (Vec<usize>, Vec<_>)>::new();
        for (at, unit) in units.into_iter().enumerate() {
            for (topic, record) in unit {
                by_topic
                    .entry(topic.name.clone())
                    .or_default()
                    .extend([(at, record)]);
            }
        }
        let mut writes = Vec::new();
        for (name, (at, records)) in by_topic {
            let write = self
                .services
                .producer
                .produce(Topic::clone(&topics[&name]), records);
            writes.push(async { (at, write.await) });
        }
        for (at, produced) in join_all(writes).await {
            note_failures(&mut outcomes, &at, produced);
        }
        outcomes
    }

    /// In a transaction, takes out what the last write has stored in vain.
    pub fn keep_only(&self, is_kept: Vec<bool>) {
        if let Some(transactions) = &self.transactions {
            transactions.keep_only(is_kept);
        }
    }
}

fn find<'a>(
    catalog: &'a Catalog,
    Output {
        topic: name,
        record,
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
