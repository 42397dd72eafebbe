//! Writes failed records to the dead-letter topic and the retry topic.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{Completion, Driver};
use crate::{
    groups::broadcast,
    kafka::Fault,
    model::{NewRecord, TopicName, dead_letter, retry_record},
    session::{
        api::{SessionKind, Spec},
        state::{Destination, FailedRecord, ForwardOutcome},
    },
    telemetry::{self, DEAD_LETTERS, RETRY_WRITES},
};

const LOG_INTERVAL: Duration = Duration::from_secs(1);

/// Logs one dead letter a second, and counts the others.
#[derive(Default)]
pub struct DeadLetterLog {
    last: Option<Instant>,
    not_logged: u64,
}

impl DeadLetterLog {
    fn add(&mut self, now: Instant, failed: &FailedRecord) {
        if self.last.is_some_and(|last| now - last < LOG_INTERVAL) {
            self.not_logged += 1;
            return;
        }
        self.last = Some(now);
        tracing::warn!(
            topic = &*failed.partition.name.topic,
            partition = failed.partition.name.index,
            offset = failed.offset,
            attempts = failed.attempts,
            cause = &*failed.reason,
            not_logged = std::mem::take(&mut self.not_logged),
            "dead letter"
        );
    }
}

impl Driver<'_> {
    pub(super) fn forward(&self, to: Destination, records: Vec<FailedRecord>) {
        let Some(name) = topic_of(&self.spec, to).cloned() else {
            unreachable!("the session has no topic for {to:?}");
        };
        let services = &*self.context.services;
        let topic = services.watcher.current().get(&name).cloned();
        let partition_count = topic.as_ref().map_or(0, |topic| topic.partition_count);
        let classes = self.spec.retries.schedule.classes(partition_count);
        let now_ms = Timestamp::now().as_millisecond();
        let needs_copy = Vec::from_iter(records.iter().map(|failed| {
            to == Destination::Retries
                || self.subscription.names(&failed.partition.name.topic)
                || !dead_letter::is_in_own_topic(failed)
        }));
        let copy = |failed: &FailedRecord| {
            let partition = failed.due_ms.map(|due_ms| {
                let delay = Duration::from_millis((due_ms - now_ms - 1).try_into().unwrap_or(0));
                classes.partition_for(delay, failed.partition.name.index)
            });
            let group = self.spec.kind.group_id();
            let copy = match to {
                Destination::DeadLetters => dead_letter::write(failed, group, &name),
                Destination::Retries => retry_record::write(failed, group),
            };
            NewRecord { partition, ..copy }
        };
        let wanted = records
            .iter()
            .zip(&needs_copy)
            .filter(|(_, needed)| **needed);
        let copies = Vec::from_iter(wanted.map(|(failed, _)| copy(failed)));
        self.spawn(async move {
            let count = copies.len();
            let produced = match topic {
                Some(topic) => services.producer.produce_compressing(topic, copies).await,
                None => Err(Fault::UnknownTopic.because("it does not exist")),
            };
            let errors = match produced {
                Ok(produced) => produced.iter().map(|one| one.error().cloned()).collect(),
                Err(error) => vec![Some(error); count],
            };
            let mut errors = errors.into_iter();
            let outcome = |was_written: bool| match was_written.then(|| errors.next()) {
                None => ForwardOutcome::AlreadyStored,
                Some(Some(None)) => ForwardOutcome::Stored,
                Some(Some(Some(error))) => ForwardOutcome::Failed(format!("topic {name}: {error}")),
                Some(None) => unreachable!("each record that is written has an outcome"),
            };
            Completion::Forwarded(to, records, needs_copy.into_iter().map(outcome).collect())
        });
    }

    pub(super) fn on_forwarded(
        &mut self,
        now: Instant,
        to: Destination,
        records: &[FailedRecord],
        outcomes: Vec<ForwardOutcome>,
    ) {
        let group = match &self.spec.kind {
            SessionKind::Broadcast(id) => broadcast::prefix_of(id),
            kind => kind.group_id(),
        };
        for (failed, outcome) in records.iter().zip(&outcomes) {
            match (to, outcome) {
                (_, ForwardOutcome::AlreadyStored) => {}
                (Destination::Retries, ForwardOutcome::Stored) => RETRY_WRITES.add_to("stored", 1),
                (Destination::Retries, ForwardOutcome::Failed(_)) => {
                    RETRY_WRITES.add_to("failed", 1)
                }
                (Destination::DeadLetters, ForwardOutcome::Failed(_)) => {
                    DEAD_LETTERS.add_to("failed", 1)
                }
                (Destination::DeadLetters, ForwardOutcome::Stored) => {
                    DEAD_LETTERS.add_to("stored", 1);
                    self.dead_letter_log.add(now, failed);
                    let records = [(failed.offset, &failed.record)].into_iter();
                    let batch = self.traced(&failed.partition.name, records);
                    telemetry::spans::dead_lettered(batch, group, &failed.reason);
                }
            }
        }
        self.session.on_forwarded(now, to, outcomes);
    }
}

fn topic_of(spec: &Spec, to: Destination) -> Option<&TopicName> {
    match to {
        Destination::DeadLetters => spec.dead_letter_topic.as_ref(),
        Destination::Retries => spec.retries.topic_name(),
    }
}
