//! A client that answers its deliveries at random, with outputs, and notes its acks in the history.

use std::{collections::BTreeMap, time::Duration};

use super::{
    cluster::{Cluster, job_of, output},
    history::{Ack, Fact, Job},
};
use crate::{
    model::TopicPartition,
    session::{Batch, Blame, Nack, state::SessionState},
};

type Round = (TopicPartition, u64);

pub struct Handler {
    session: usize,
    has_dead_letters: bool,
    /// The delivery ids that are not answered. Those of revoked partitions stay, and are answered late.
    in_hand: Vec<(u64, Job, Option<Round>)>,
    /// Under partition order: the lowest valid round of each partition.
    rounds: BTreeMap<TopicPartition, u64>,
    /// How many more calls fail in a row.
    outage: u8,
    /// The jobs whose acks without outputs the session has taken.
    pub acked: Vec<Job>,
}

/// The other jobs are only ever acked with outputs, so that a plain ack cannot explain their commit.
fn needs_no_outputs(job: Job) -> bool {
    job.is_multiple_of(4)
}

impl Handler {
    pub fn new(session: usize, has_dead_letters: bool) -> Self {
        Self {
            session,
            has_dead_letters,
            in_hand: Vec::new(),
            rounds: BTreeMap::new(),
            outage: 0,
            acked: Vec::new(),
        }
    }

    pub fn receive(&mut self, cluster: &mut Cluster, batch: &Batch) {
        let round = batch.round.map(|round| (batch.partition.clone(), round));
        if let Some((partition, round)) = &round
            && self.raise_round(partition, *round) > *round
        {
            cluster.happened.insert("a batch of an old round");
            return;
        }
        for delivery in batch.deliveries() {
            if delivery.origin.is_some() {
                cluster.happened.insert("a record from the retry topic");
            }
            (self.in_hand).push((delivery.id, job_of(delivery.record), round.clone()));
        }
    }

    /// Drops the records of lower rounds. Returns the partition's lowest valid round.
    fn raise_round(&mut self, partition: &TopicPartition, round: u64) -> u64 {
        let lowest = self.rounds.entry(partition.clone()).or_default();
        *lowest = round.max(*lowest);
        let is_old = |(name, round): &Round| name == partition && round < lowest;
        (self.in_hand).retain(|(.., round)| !round.as_ref().is_some_and(is_old));
        *lowest
    }

    fn drop_rounds(&mut self, rounds: Vec<Option<Round>>) {
        for (partition, round) in rounds.into_iter().flatten() {
            self.raise_round(&partition, round + 1);
        }
    }

    /// Answers for up to three deliveries in one command.
    pub fn answer(&mut self, cluster: &mut Cluster, session: &mut SessionState) {
        if self.rounds.is_empty() {
            cluster.rng.shuffle(&mut self.in_hand);
        }
        let Some(&(_, first, _)) = self.in_hand.first() else {
            return;
        };
        let alike = (self.in_hand.iter().take(cluster.rng.usize(1..4)))
            .take_while(|(_, job, _)| needs_no_outputs(*job) == needs_no_outputs(first));
        let chosen = self.in_hand.drain(..alike.count());
        let (ids, jobs, rounds): (Vec<_>, Vec<_>, Vec<_>) = chosen.collect();
        let now = cluster.now();
        self.outage = self.outage.saturating_sub(1);
        if cluster.strikes("an outage of the handler", 60) {
            self.outage = 12;
        }
        if self.outage > 0 || cluster.strikes("a nack", 4) {
            let blames = [
                Blame::Each,
                Blame::Batch,
                Blame::Culprit(ids[ids.len() / 2]),
            ];
            let nack = Nack {
                blame: blames[cluster.rng.usize(..blames.len())],
                ids,
                delay: Some(Duration::from_millis(cluster.rng.u64(..2000))),
                reason: "no".into(),
                dead_letter: self.has_dead_letters && cluster.rng.u8(..5) == 0,
            };
            session.nack(now, &nack).unwrap();
            self.drop_rounds(rounds);
        } else if cluster.strikes("a release", 15) {
            session.release(now, &ids).unwrap();
            self.drop_rounds(rounds);
        } else if needs_no_outputs(first) {
            let ignored = session.ack(now, &ids, 0).unwrap();
            let taken = (ids.iter().zip(jobs)).filter(|(id, _)| !ignored.contains(id));
            for (_, job) in taken {
                cluster.history.steps.push(vec![Fact::Acked(job)]);
                self.acked.push(job);
            }
        } else {
            self.ack_with_outputs(cluster, session, ids, jobs);
        }
    }

    fn ack_with_outputs(
        &self,
        cluster: &mut Cluster,
        session: &mut SessionState,
        ids: Vec<u64>,
        jobs: Vec<Job>,
    ) {
        let (now, ack) = (cluster.now(), cluster.history.acks.len());
        let output_count = cluster.rng.usize(1..4);
        let outputs = (0..output_count).map(|index| {
            let is_too_large = cluster.is_faulty && cluster.rng.u8(..25) == 0;
            output(ack, index, cluster.rng.u8(..), is_too_large)
        });
        let ignored = session.ack_with_outputs(now, ids, Ok(outputs.collect()));
        let is_ignored = !ignored.unwrap().is_empty();
        cluster.happened.extend(is_ignored.then_some("a late ack"));
        cluster.history.acks.push(Ack {
            session: self.session,
            jobs,
            output_count,
            is_ignored,
            is_confirmed: false,
        });
    }
}
