//! Writes the outputs of acks.
//!
//! Invariant: the last copies of a partition's outputs are in the order of their acks. An output
//! that is stored is written again only if it has overtaken one of its partition that failed.

use std::collections::HashMap;

use futures_util::future::join_all;

use super::Writer;
use crate::{
    kafka::{Produced, Unit},
    model::{Output, Topic},
    session::state::{Missing, OutputOutcome},
};

/// An ack's place in the write, and an output's place in that ack.
type Place = (usize, usize);

impl Writer<'_> {
    /// One outcome for each ack's outputs.
    pub async fn produce(self, lists: Vec<Vec<Output>>) -> Vec<OutputOutcome> {
        if let Some(transactions) = &self.transactions {
            let outcomes = self.transact(transactions, lists).await;
            return outcomes.into_iter().map(OutputOutcome::from).collect();
        }
        let (units, found) = self.resolve(lists).await;
        let mut outcomes = Vec::from_iter(found.into_iter().map(OutputOutcome::from));
        for (places, produced) in self.produce_by_topic(units).await {
            note_outcomes(&mut outcomes, &places, &produced);
        }
        outcomes
    }

    async fn produce_by_topic(&self, units: Vec<Unit>) -> Vec<(Vec<Place>, Vec<Produced>)> {
        let mut by_topic = HashMap::new();
        for (ack, unit) in units.into_iter().enumerate() {
            for (index, (topic, record)) in unit.into_iter().enumerate() {
                let (_, places, records) = (by_topic.entry(topic.name.clone()))
                    .or_insert_with(|| (Topic::clone(&topic), Vec::new(), Vec::new()));
                places.push((ack, index));
                records.push(record);
            }
        }
        let mut writes = Vec::new();
        for (topic, places, records) in by_topic.into_values() {
            let write = self.services.producer.produce(topic, records);
            writes.push(async move {
                let produced = write.await.unwrap_or_else(|error| {
                    let refused = |_| Produced::refused(error.clone());
                    (0..places.len()).map(refused).collect()
                });
                (places, produced)
            });
        }
        join_all(writes).await
    }
}

/// For the outputs of one topic, in order.
fn note_outcomes(outcomes: &mut [OutputOutcome], places: &[Place], produced: &[Produced]) {
    // The first failure of each partition. An output that has no partition yet may belong to any.
    let mut failures = HashMap::new();
    for (&(ack, index), produced) in places.iter().zip(produced) {
        let (outcome, partition) = (&mut outcomes[ack], produced.partition());
        let failure = match produced.error() {
            Some(error) if error.refuses_record() => {
                if !matches!(outcome, OutputOutcome::Refused(_)) {
                    *outcome = OutputOutcome::Refused(error.message.clone());
                }
                continue;
            }
            Some(error) => Some(*failures.entry(partition).or_insert(error)),
            None => failures.get(&partition).or(failures.get(&None)).copied(),
        };
        let this = Missing { index, partition };
        match (failure, outcome) {
            (Some(_), OutputOutcome::Failed(_, Some(missing))) => missing.push(this),
            (Some(error), outcome @ OutputOutcome::Stored) => {
                *outcome = OutputOutcome::Failed(error.message.clone(), Some(vec![this]));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::Fault;

    #[test]
    fn only_what_failed_or_overtook_a_failure_is_written_again() {
        let written = |partition| Produced::Written {
            partition,
            offset: None,
        };
        let failed = |partition, fault: Fault| Produced::Failed {
            error: fault.because("why"),
            maybe_written: true,
            partition: Some(partition),
        };
        let (places, produced): (Vec<_>, Vec<_>) = [
            ((0, 0), written(0)),
            ((0, 1), failed(1, Fault::Retriable)),
            ((1, 0), written(0)),
            ((2, 0), written(1)),
            ((3, 0), failed(1, Fault::Retriable)),
            ((3, 1), failed(0, Fault::TooLarge)),
            ((4, 0), written(0)),
        ]
        .into_iter()
        .unzip();
        let mut outcomes = vec![OutputOutcome::Stored; 5];
        note_outcomes(&mut outcomes, &places, &produced);
        let again = |index| {
            let partition = Some(1);
            OutputOutcome::Failed("why".into(), Some(vec![Missing { index, partition }]))
        };
        let expected = [
            again(1),
            OutputOutcome::Stored,
            again(0),
            OutputOutcome::Refused("why".into()),
            OutputOutcome::Stored,
        ];
        assert_eq!(outcomes, expected);
    }
}
