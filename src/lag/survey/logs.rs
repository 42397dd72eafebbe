//! Where the logs of many topics begin and end.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    kafka::{Admin, Layouts},
    model::{Isolation, Partition, Position, Problem, Reason, TopicId, TopicName},
};

/// A leader that is away must not hold up the other partitions for longer.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub topic_id: Option<TopicId>,
    pub first: i64,
    /// Before any open transaction.
    pub stable_end: i64,
    /// The high watermark.
    pub end: i64,
}

pub(super) struct Logs {
    layouts: Layouts,
    spans: HashMap<Partition, Span>,
}

pub(super) async fn read(admin: &Admin, topics: BTreeSet<TopicName>, deadline: Instant) -> Logs {
    let soon = || deadline.min(Instant::now() + PATIENCE);
    let layouts = admin.layouts(topics, soon()).await;
    let led = layouts
        .iter()
        .filter_map(|(name, it)| Some((name, it.as_ref().ok()?)));
    let led: Vec<_> = led.flat_map(|(name, layout)| layout.led(name)).collect();
    let deadline = soon();
    let at = async |position, isolation| {
        let found = admin
            .offsets_of_led(&led, position, isolation, deadline)
            .await;
        let found = found
            .into_iter()
            .filter_map(|(at, it)| Some((at, it.ok()??)));
        found.collect::<HashMap<_, _>>()
    };
    let (firsts, stable_ends, ends) = tokio::join!(
        at(Position::Earliest, Isolation::ReadUncommitted),
        at(Position::Latest, Isolation::ReadCommitted),
        at(Position::Latest, Isolation::ReadUncommitted),
    );
    let span = |partition: &Partition| {
        let (first, end) = (*firsts.get(partition)?, *ends.get(partition)?);
        // The three answers are from slightly different moments.
        let end = end.max(first);
        let span = Span {
            topic_id: layouts.get(&partition.topic)?.as_ref().ok()?.id,
            stable_end: (*stable_ends.get(partition)?).clamp(first, end),
            first,
            end,
        };
        Some((partition.clone(), span))
    };
    let spans = led.iter().filter_map(span).collect();
    Logs { layouts, spans }
}

impl Logs {
    pub fn partitions(&self, topic: &TopicName) -> impl Iterator<Item = Partition> {
        let layout = self.layouts.get(topic).and_then(|it| it.as_ref().ok());
        let count = layout.map_or(0, |it| it.leaders.len() as i32);
        (0..count).map(|index| Partition::new(topic.clone(), index))
    }

    pub fn span(&self, partition: &Partition) -> Result<Span, Problem> {
        let problem = || match self.layouts.get(&partition.topic) {
            Some(Err(error)) => error.fault.because(format!("{partition}: {error}")).into(),
            _ => Reason::KafkaUnavailable.because(format!("no leader answered for {partition}")),
        };
        self.spans.get(partition).copied().ok_or_else(problem)
    }
}
