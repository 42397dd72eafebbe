//! Writes failed records to the dead-letter topic and the retry topic.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{Writer, note_failures};
use crate::{
    kafka::{self, Fault},
    model::{NewRecord, Output, Provenance, config_command, dead_letter, retry_record},
    session::{
        api::Spec,
        state::{Destination, FailedRecord, ForwardOutcome},
        subscription::Subscription,
    },
    telemetry::{DEAD_LETTERS, RETRY_WRITES, spans},
};

const LOG_INTERVAL: Duration = Duration::from_secs(1);

/// Logs one dead letter a second, and counts the others. A nack's reason is left out, since it can
/// hold the record's contents.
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
            not_logged = std::mem::take(&mut self.not_logged),
            "dead letter"
        );
    }
}

impl<'a> Writer<'a> {
    /// One outcome for each record.
    pub fn forward(
        &self,
        (spec, subscription): (&Spec, &Subscription),
        to: Destination,
        records: &[FailedRecord],
    ) -> impl Future<Output = Vec<ForwardOutcome>> + Send + use<'a> {
        let name = match to {
            Destination::DeadLetters => spec.dead_letter_topic.as_ref(),
            Destination::Retries => spec.retries.topic.as_ref(),
        };
        let Some(name) = name.cloned() else {
            unreachable!("the session has no topic for {to:?}");
        };
        let services = self.services;
        let topic = services.watcher.current().get(&name).cloned();
        let partition_count = topic.as_ref().map_or(0, |topic| topic.partition_count);
        let classes = spec.retries.schedule.classes(partition_count);
        let now_ms = Timestamp::now().as_millisecond();
        let needs_copy = Vec::from_iter(records.iter().map(|failed| {
            to == Destination::Retries
                || subscription.names(&failed.partition.name.topic)
                || !Provenance::is_dead_letter_in_place(failed)
        }));
        let copy = |failed: &FailedRecord| {
            let partition = failed.due_ms.map(|due_ms| {
                let delay = Duration::from_millis((due_ms - now_ms - 1).try_into().unwrap_or(0));
                classes.partition_for(delay, failed.partition.name.index)
            });
            let group = spec.kind.group_id();
            let copy = match to {
                Destination::DeadLetters => dead_letter::write(failed, group, &name),
                Destination::Retries => retry_record::write(failed, group, &name),
            };
            NewRecord { partition, ..copy }
        };
        let copies =
            (records.iter().zip(&needs_copy)).map(|(failed, needed)| needed.then(|| copy(failed)));
        let copies = Vec::from_iter(copies);
        let writer = self.clone();
        async move {
            let topic = match topic {
                Some(topic) => (services.producer.check_keeps_copies(&topic).await).map(|()| topic),
                None => Err(Fault::UnknownTopic.because("it does not exist")),
            };
            let outcomes = match (&writer.transactions, topic) {
                (_, Err(error)) => vec![Err(error); copies.len()],
                (Some(transactions), Ok(_)) => {
                    let output = |record| Output {
                        encode: None,
                        topic: name.clone(),
                        record,
                    };
                    let units = copies
                        .into_iter()
                        .map(|copy| Vec::from_iter(copy.map(output)));
                    writer.transact(transactions, units.collect()).await
                }
                (None, Ok(topic)) => {
                    let count = copies.len();
                    let (at, copies): (Vec<_>, _) = (copies.into_iter().enumerate())
                        .filter_map(|(at, copy)| Some((at, copy?)))
                        .unzip();
                    let mut outcomes = vec![Ok(()); count];
                    note_failures(
                        &mut outcomes,
                        &at,
                        services.producer.produce_compressing(topic, copies).await,
                    );
                    outcomes
                }
            };
            let outcome = |(outcome, was_needed): (Result<(), kafka::Error>, bool)| match outcome {
                _ if !was_needed => ForwardOutcome::AlreadyStored,
                Ok(()) => ForwardOutcome::Stored,
                Err(error) if error.fault == Fault::Deferred => ForwardOutcome::Deferred,
                Err(error) if error.fault == Fault::TooLarge => ForwardOutcome::Failed(format!(
                    "topic {name}: {error}; to mend it: {}",
                    config_command(&name, "max.message.bytes=BYTES")
                )),
                Err(error) => ForwardOutcome::Failed(format!("topic {name}: {error}")),
            };
            outcomes.into_iter().zip(needs_copy).map(outcome).collect()
        }
    }
}

impl DeadLetterLog {
    /// Counts, logs and traces what a write has come to.
    pub fn on_forwarded(
        &mut self,
        now: Instant,
        (spec, client_id): (&Spec, &str),
        to: Destination,
        records: &[FailedRecord],
        outcomes: &[ForwardOutcome],
    ) {
        let counter = match to {
            Destination::Retries => &RETRY_WRITES,
            Destination::DeadLetters => &DEAD_LETTERS,
        };
        for (failed, outcome) in records.iter().zip(outcomes) {
            match outcome {
                ForwardOutcome::AlreadyStored | ForwardOutcome::Deferred => {}
                ForwardOutcome::Failed(_) => counter.add_to("failed", 1),
                ForwardOutcome::Stored => counter.add_to("stored", 1),
            }
            if to == Destination::DeadLetters && matches!(outcome, ForwardOutcome::Stored) {
                self.add(now, failed);
                let batch = spans::Consumed {
                    partition: &failed.partition.name,
                    group: spec.kind.group_id(),
                    client_id,
                    records: [(failed.offset, &failed.record)].into_iter(),
                };
                spans::dead_lettered(batch, spec.kind.lasting_name());
            }
        }
    }
}
