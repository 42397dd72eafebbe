//! A client that does what the libraries do: it keeps a journal, and its handlers outlive a stream.

use std::collections::{BTreeMap, VecDeque};

use crate::{
    model::TopicPartition,
    session::{Batch, DeliveryConfig, Event, Takeover},
};

#[derive(Clone, Debug)]
pub struct Item {
    pub id: u64,
    pub job: usize,
    pub partition: TopicPartition,
    round: Option<u64>,
}

pub enum Answer {
    Ack(u64),
    /// With the job.
    AckWithOutputs(u64, usize),
    Nack(u64),
    Release(Vec<u64>),
}

/// What the client would send in its next Open.
#[derive(Clone, Default)]
pub struct Journal {
    pub receipts: Vec<u8>,
    pub acked_ids: Vec<u64>,
}

#[derive(Default)]
pub struct Client {
    pub journal: Journal,
    waiting: VecDeque<Item>,
    pub running: Vec<Item>,
    /// The lowest valid round of each partition.
    rounds: BTreeMap<TopicPartition, u64>,
    /// On their way to the session.
    pub answers: VecDeque<Answer>,
}

pub fn job_in(value: Option<&[u8]>) -> usize {
    usize::from_be_bytes(value.unwrap().try_into().unwrap())
}

impl Client {
    pub fn on_event(&mut self, event: Event) {
        match event {
            Event::Batch(batch) => self.receive(&batch),
            Event::Checkpoint {
                receipt,
                acked_count,
            } => {
                self.journal.receipts = receipt.to_vec();
                self.journal.acked_ids.drain(..acked_count as usize);
            }
            Event::Revoking(partitions, _) => {
                let is_revoked = |item: &Item| partitions.contains(&item.partition);
                let ids = self.waiting.iter().filter(|it| is_revoked(it));
                (self.answers).push_back(Answer::Release(ids.map(|it| it.id).collect()));
                self.waiting.retain(|item| !is_revoked(item));
            }
            Event::Revoked { partitions, .. } => {
                let stays = |item: &Item| !partitions.contains(&item.partition);
                self.waiting.retain(stays);
                self.running.retain(stays);
                self.rounds.retain(|name, _| !partitions.contains(name));
            }
            _ => {}
        }
    }

    fn receive(&mut self, batch: &Batch) {
        self.journal.receipts.extend(&batch.receipt);
        if let Some(round) = batch.round
            && self.raise_round(&batch.partition, round) > round
        {
            return;
        }
        self.waiting.extend(batch.deliveries().map(|delivery| Item {
            id: delivery.id,
            job: job_in(delivery.record.value()),
            partition: batch.partition.clone(),
            round: batch.round,
        }));
    }

    /// Returns the partition's lowest valid round.
    fn raise_round(&mut self, partition: &TopicPartition, round: u64) -> u64 {
        let lowest = self.rounds.entry(partition.clone()).or_default();
        if round > *lowest {
            *lowest = round;
            self.waiting.retain(|item| item.partition != *partition);
        }
        *lowest
    }

    fn is_busy_with(&self, partition: &TopicPartition) -> bool {
        self.running.iter().any(|it| it.partition == *partition)
    }

    /// Starts a handler, and returns its job.
    pub fn begin(&mut self) -> Option<usize> {
        let is_free = |item: &Item| item.round.is_none() || !self.is_busy_with(&item.partition);
        let place = self.waiting.iter().position(is_free)?;
        self.running.extend(self.waiting.remove(place));
        self.running.last().map(|item| item.job)
    }

    pub fn ack(&mut self, item: &Item, has_outputs: bool) {
        self.answers.push_back(match has_outputs {
            true => Answer::AckWithOutputs(item.id, item.job),
            false => Answer::Ack(item.id),
        });
        (self.journal.acked_ids).extend((!has_outputs).then_some(item.id));
    }

    pub fn nack(&mut self, item: &Item) {
        self.answers.push_back(Answer::Nack(item.id));
        if let Some(round) = item.round {
            self.raise_round(&item.partition, round + 1);
        }
    }

    pub fn on_stream_ended(&mut self) {
        self.waiting.clear();
    }

    pub fn open(&mut self, config: &DeliveryConfig) -> Takeover {
        self.answers.clear();
        let rounds = std::mem::take(&mut self.rounds).into_iter();
        self.rounds = rounds.filter(|it| self.is_busy_with(&it.0)).collect();
        let held = Vec::from_iter(self.running.iter().map(|item| item.id));
        let answers = (&self.journal.acked_ids[..], &held[..]);
        Takeover::read(&self.journal.receipts, answers, config).unwrap()
    }
}
