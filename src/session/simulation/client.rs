//! Plays the machine's client.

use std::{collections::BTreeMap, time::Duration};

use super::world::World;
use crate::{
    model::{ResumeOffset, TopicPartition},
    session::{Blame, Nack, Scope, Seek},
};

impl World {
    /// Some of the ids that are in flight, and sometimes one that is stale or invented.
    fn some_ids(&mut self, one_in: u8) -> Vec<u64> {
        let in_flight = Vec::from_iter(
            self.model
                .in_flight(self.now)
                .into_iter()
                .map(|delivery| delivery.0),
        );
        let mut ids = in_flight.clone();
        ids.retain(|_| self.rng.u8(..one_in) == 0);
        self.rng.shuffle(&mut ids);
        if self.rng.u8(..4) == 0 {
            let any = self.rng.u64(1..=self.model.last_id + 2);
            if any <= self.model.last_id && !in_flight.contains(&any) {
                self.model.happened.insert("a stale answer");
            }
            ids.push(any);
        }
        ids
    }

    pub fn ack_some(&mut self) {
        if self.model.config.auto_ack {
            let id = self.rng.u64(..=self.model.last_id);
            return self.write_through(id);
        }
        if self.rng.u8(..4) == 0 {
            let through = self.rng.u64(1..=self.model.last_id + 2);
            return self.ack(&[], through);
        }
        let ids = self.some_ids(2);
        self.ack(&ids, 0);
    }

    pub fn ack(&mut self, ids: &[u64], through: u64) {
        let all_sent = (ids.iter().chain([&through])).all(|&id| id <= self.model.last_id);
        let outcome = self.session.ack(self.now, ids, through);
        assert_eq!(outcome.is_ok(), all_sent);
        if let Ok(ignored) = outcome {
            let in_flight = self.model.in_flight(self.now);
            for id in ids {
                assert!(ignored.contains(id) || in_flight.iter().any(|delivery| delivery.0 == *id));
            }
            (self.model).ack(self.now, |id| id <= through || ids.contains(&id));
        } else {
            self.model.happened.insert("an invented answer");
        }
    }

    pub fn extend_some(&mut self) {
        let ids = self.some_ids(2);
        if self.session.extend(self.now, &ids).is_ok() {
            self.model.extend(self.now, &ids);
        }
    }

    /// The stream takes the records up to this delivery id.
    pub fn write_through(&mut self, id: u64) {
        self.session.on_written(self.now, id);
        if self.model.config.auto_ack {
            self.model.happened.insert("an auto ack");
            self.model.ack(self.now, |sent| sent <= id);
        }
    }

    pub fn nack_some(&mut self) {
        let delay = Duration::from_millis(self.rng.u64(..3000));
        let one_in = self.rng.u8(1..4);
        let nack = Nack {
            blame: Blame::Each,
            ids: self.some_ids(one_in),
            delay: self.rng.bool().then_some(delay),
            reason: "no".into(),
            dead_letter: self.rng.u8(..8) == 0,
        };
        let is_valid = !self.model.config.auto_ack
            && nack.ids.iter().all(|&id| id <= self.model.last_id)
            && (!nack.dead_letter || self.model.config.max_attempts.is_some());
        assert_eq!(self.session.nack(self.now, &nack).is_ok(), is_valid);
        if is_valid {
            self.model.nack(self.now, &nack);
        }
    }

    fn command_id(&mut self) -> String {
        self.commands += 1;
        self.commands.to_string()
    }

    pub fn ask_commit(&mut self) {
        let command_id = self.command_id();
        self.model.ask_commit(&command_id);
        self.session.commit(self.now, command_id);
    }

    pub fn seek(&mut self, partition: &TopicPartition) {
        let log = &self.model.logs[partition];
        let offset = self.rng.i64(log.first..=log.end);
        let topic_id = None;
        let seek = Seek::Offsets(
            [(
                partition.clone(),
                ResumeOffset {
                    position: crate::model::FetchPosition::at(offset),
                    topic_id,
                },
            )]
            .into(),
        );
        let stays = (self.model.assignments.get(partition))
            .is_some_and(|assignment| assignment.answers_until.is_none());
        let targets = self.session.seek_targets(&seek);
        assert_eq!(targets.is_ok(), stays);
        if let Some(targets) = targets.ok().filter(|_| !self.session.is_seeking()) {
            let command_id = self.command_id();
            self.model.seek(&command_id, partition, offset);
            let offsets =
                BTreeMap::from([(partition.clone(), crate::model::FetchPosition::at(offset))]);
            self.session
                .seek(self.now, command_id, &targets, &offsets, false);
        }
    }

    /// With no partition, the whole session.
    pub fn set_paused(&mut self, partition: Option<&TopicPartition>, is_paused: bool) {
        let scope = partition.map_or(Scope::All, |partition| {
            Scope::Listed([partition.clone()].into())
        });
        let is_owned =
            partition.is_none_or(|partition| self.model.assignments.contains_key(partition));
        assert_eq!(self.session.set_paused(&scope, is_paused).is_ok(), is_owned);
        for (_, assignment) in (self.model.assignments.iter_mut())
            .filter(|(name, _)| partition.is_none_or(|p| p == *name))
        {
            assignment.is_paused = is_paused;
        }
        if partition.is_none() {
            self.model.is_paused = is_paused;
        }
    }

    /// The stream breaks, with its last `unseen` records not yet taken.
    pub fn disconnect(&mut self, unseen: u64) {
        let taken = self.model.last_id.saturating_sub(unseen);
        self.write_through(taken);
        self.model.on_disconnect(self.now, taken);
        self.session.on_disconnect(self.now, Ok(()));
        self.broken_at.get_or_insert(self.now);
    }

    /// Works on what is out, in any order, and dies at a record that is poison.
    pub fn work(&mut self, is_poison: impl Fn(&TopicPartition, i64) -> bool) {
        let mut in_flight = self.model.in_flight(self.now);
        self.rng.shuffle(&mut in_flight);
        for (id, partition, offset) in in_flight {
            if is_poison(&partition, offset) {
                return self.disconnect(0);
            }
            match self.model.config.auto_ack {
                true => self.write_through(id),
                false => self.ack(&[id], 0),
            }
        }
    }
}
