//! Kafka's coordinator of a consumer group of KIP-848, which deals the partitions out in turn.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::network::SESSION_TIMEOUT;
use crate::{
    kafka::{Fault, member::messages::Answer},
    model::{Generation, PartitionId, TopicId},
};

const KEEPS_PLACE: i32 = -2;

struct Seat {
    member_id: String,
    epoch: i32,
    previous_epoch: i32,
    assigned: BTreeSet<PartitionId>,
    /// Nobody else gets these until the member says that it has let them go.
    revoking: BTreeSet<PartitionId>,
    expires_at: Instant,
}

#[derive(Default)]
pub struct ConsumerGroup {
    pub epoch: i32,
    partition_count: i32,
    /// By instance id, or for a dynamic member by its own.
    seats: BTreeMap<String, Seat>,
}

impl ConsumerGroup {
    pub fn has(&self, member_id: &str) -> bool {
        let is_it = |seat: &Seat| seat.member_id == member_id && seat.epoch != KEEPS_PLACE;
        self.seats.values().any(is_it)
    }

    pub fn holder_of(&self, instance_id: Option<&str>) -> Option<String> {
        Some(self.seats.get(instance_id?)?.member_id.clone())
    }

    pub fn accepts_commit(&self, from: &Generation) -> bool {
        (self.seats.values()).any(|it| it.member_id == from.member_id && it.epoch == from.id)
    }

    pub fn advance(&mut self, now: Instant, partition_count: i32) {
        let before = (self.seats.len(), self.partition_count);
        self.seats.retain(|_, seat| now < seat.expires_at);
        self.partition_count = partition_count;
        self.epoch += i32::from(before != (self.seats.len(), partition_count));
    }

    pub fn heartbeat(
        &mut self,
        now: Instant,
        instance_id: Option<&str>,
        from: &Generation,
        owned: &BTreeSet<PartitionId>,
    ) -> Result<Answer, Fault> {
        let key = instance_id.unwrap_or(&from.member_id);
        if from.id == 0 && !self.seats.contains_key(key) {
            let seat = Seat {
                member_id: from.member_id.clone(),
                epoch: 0,
                previous_epoch: 0,
                assigned: BTreeSet::new(),
                revoking: BTreeSet::new(),
                expires_at: now,
            };
            self.seats.insert(key.to_owned(), seat);
            self.epoch += 1;
        }
        let seat = self.seats.get_mut(key).ok_or(Fault::NotMember)?;
        if from.id == 0 && seat.epoch == KEEPS_PLACE {
            (seat.member_id, seat.epoch) = (from.member_id.clone(), 0);
        } else if seat.member_id != from.member_id {
            return Err(Fault::InstanceIdTaken);
        }
        let is_previous = from.id == seat.previous_epoch && owned.is_subset(&seat.assigned);
        match from.id {
            KEEPS_PLACE => (seat.epoch, seat.revoking) = (KEEPS_PLACE, BTreeSet::new()),
            -1 => {
                self.seats.remove(key);
                self.epoch += 1;
            }
            epoch if epoch == 0 || epoch == seat.epoch || is_previous && seat.epoch > 0 => {
                seat.expires_at = now + SESSION_TIMEOUT;
                return Ok(self.reconcile(key, owned));
            }
            _ => return Err(Fault::NotMember),
        }
        Ok(Answer::Done)
    }

    fn reconcile(&mut self, key: &str, owned: &BTreeSet<PartitionId>) -> Answer {
        let place = self.seats.keys().position(|it| it == key).unwrap() as i32;
        let indexes = (place..self.partition_count).step_by(self.seats.len());
        let mut target = BTreeSet::from_iter(indexes.map(|it| (TopicId::new(1).unwrap(), it)));
        for (_, other) in self.seats.iter().filter(|(it, _)| *it != key) {
            target.retain(|it| !other.assigned.contains(it) && !other.revoking.contains(it));
        }
        let seat = self.seats.get_mut(key).unwrap();
        if seat.revoking.is_disjoint(owned) {
            seat.revoking = &(&seat.assigned - &target) & owned;
            seat.assigned.retain(|it| target.contains(it));
        }
        if seat.revoking.is_empty() {
            seat.assigned = target;
            if seat.epoch != self.epoch {
                seat.previous_epoch = std::mem::replace(&mut seat.epoch, self.epoch);
            }
        }
        Answer::Epoch {
            epoch: seat.epoch,
            interval: Duration::from_secs(1),
            assignment: Some(seat.assigned.clone()),
        }
    }
}
