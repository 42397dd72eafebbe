//! Where the logs of many topics begin and end.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    kafka::{Admin, MetadataByTopic, Watermarks},
    model::{Problem, Reason, TopicId, TopicName, TopicPartition},
};

/// A leader that is unavailable must not hold up the other partitions for longer.
const LIST_OFFSETS_TIMEOUT: Duration = Duration::from_secs(3);

/// A partition's log at one moment. All groups that read it share this.
#[derive(Debug)]
pub struct LogState {
    pub topic_id: Option<TopicId>,
    pub bounds: Watermarks,
}

impl std::ops::Deref for LogState {
    type Target = Watermarks;

    fn deref(&self) -> &Watermarks {
        &self.bounds
    }
}

pub(super) struct Logs {
    topic_metadata: MetadataByTopic,
    by_partition: HashMap<TopicPartition, Arc<LogState>>,
}

pub(super) async fn read(admin: &Admin, topics: BTreeSet<TopicName>, deadline: Instant) -> Logs {
    let soon = || deadline.min(Instant::now() + LIST_OFFSETS_TIMEOUT);
    let topic_metadata = admin.topic_metadata(topics, soon()).await;
    let mut led = Vec::new();
    for (name, metadata) in &topic_metadata {
        let leaders = (0..).zip(metadata.iter().flat_map(|metadata| &metadata.leaders));
        led.extend(
            leaders
                .filter(|(_, leader)| leader.is_some())
                .map(|(index, _)| TopicPartition::new(name.clone(), index)),
        );
    }
    let deadline = soon();
    let led = &led;
    let list = |offset_spec, isolation| async move {
        let found = admin
            .list_offsets(led, offset_spec, isolation, deadline)
            .await
            .into_iter();
        Ok(found
            .filter_map(|(partition, offset)| Some((partition, offset.ok()??)))
            .collect())
    };
    let with_id = |(partition, bounds): (TopicPartition, _)| {
        let topic_id = topic_metadata.get(&partition.topic)?.as_ref().ok()?.id;
        Some((partition, Arc::new(LogState { topic_id, bounds })))
    };
    let found = Watermarks::collect(list).await.unwrap_or_default();
    let by_partition = found.into_iter().filter_map(with_id).collect();
    Logs {
        topic_metadata,
        by_partition,
    }
}

impl Logs {
    pub fn partitions(&self, topic: &TopicName) -> impl Iterator<Item = TopicPartition> {
        let metadata = self
            .topic_metadata
            .get(topic)
            .and_then(|result| result.as_ref().ok());
        let count = metadata.map_or(0, |metadata| metadata.leaders.len() as i32);
        (0..count).map(|index| TopicPartition::new(topic.clone(), index))
    }

    pub fn log(&self, partition: &TopicPartition) -> Result<Arc<LogState>, Box<Problem>> {
        let problem = || match self.topic_metadata.get(&partition.topic) {
            Some(Err(error)) => error.fault.because(format!("{partition}: {error}")).into(),
            Some(Ok(topic)) if partition.index as usize >= topic.leaders.len() => {
                Reason::PartitionNotFound.because(format!("{partition} does not exist"))
            }
            _ => Reason::KafkaUnavailable.because(format!("no leader answered for {partition}")),
        };
        self.by_partition
            .get(partition)
            .cloned()
            .ok_or_else(|| problem().into())
    }
}
