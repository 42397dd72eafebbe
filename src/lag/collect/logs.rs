//! Where the logs of many topics begin and end.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    kafka::{Admin, MetadataByTopic},
    model::{Isolation, OffsetSpec, Problem, Reason, TopicId, TopicName, TopicPartition},
};

/// A leader that is away must not hold up the other partitions for longer.
const LIST_OFFSETS_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub struct Watermarks {
    pub topic_id: Option<TopicId>,
    pub log_start_offset: i64,
    /// Before any open transaction.
    pub last_stable_offset: i64,
    /// The high watermark.
    pub high_watermark: i64,
}

pub(super) struct Logs {
    topic_metadata: MetadataByTopic,
    by_partition: HashMap<TopicPartition, Watermarks>,
}

pub(super) async fn read(admin: &Admin, topics: BTreeSet<TopicName>, deadline: Instant) -> Logs {
    let soon = || deadline.min(Instant::now() + LIST_OFFSETS_TIMEOUT);
    let topic_metadata = admin.topic_metadata(topics, soon()).await;
    let led = topic_metadata
        .iter()
        .filter_map(|(name, it)| Some((name, it.as_ref().ok()?)));
    let led: Vec<_> = led
        .flat_map(|(name, metadata)| metadata.led(name))
        .collect();
    let deadline = soon();
    let at = async |offset_spec, isolation| {
        let found = admin
            .offsets_of_led(&led, offset_spec, isolation, deadline)
            .await;
        let found = found
            .into_iter()
            .filter_map(|(at, it)| Some((at, it.ok()??)));
        found.collect::<HashMap<_, _>>()
    };
    let (firsts, last_stable_offsets, ends) = tokio::join!(
        at(OffsetSpec::Earliest, Isolation::ReadUncommitted),
        at(OffsetSpec::Latest, Isolation::ReadCommitted),
        at(OffsetSpec::Latest, Isolation::ReadUncommitted),
    );
    let watermarks = |partition: &TopicPartition| {
        let (log_start_offset, high_watermark) = (*firsts.get(partition)?, *ends.get(partition)?);
        // The three answers are from slightly different moments.
        let high_watermark = high_watermark.max(log_start_offset);
        let watermarks = Watermarks {
            topic_id: topic_metadata.get(&partition.topic)?.as_ref().ok()?.id,
            last_stable_offset: (*last_stable_offsets.get(partition)?)
                .clamp(log_start_offset, high_watermark),
            log_start_offset,
            high_watermark,
        };
        Some((partition.clone(), watermarks))
    };
    let by_partition = led.iter().filter_map(watermarks).collect();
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
            .and_then(|it| it.as_ref().ok());
        let count = metadata.map_or(0, |it| it.leaders.len() as i32);
        (0..count).map(|index| TopicPartition::new(topic.clone(), index))
    }

    pub fn watermarks(&self, partition: &TopicPartition) -> Result<Watermarks, Problem> {
        let problem = || match self.topic_metadata.get(&partition.topic) {
            Some(Err(error)) => error.fault.because(format!("{partition}: {error}")).into(),
            _ => Reason::KafkaUnavailable.because(format!("no leader answered for {partition}")),
        };
        self.by_partition
            .get(partition)
            .copied()
            .ok_or_else(problem)
    }
}
