//! A member of a group whose coordinator assigns the partitions: a consumer group of KIP-848, or a
//! share group. Does no I/O.
//!
//! Invariants:
//! - Every heartbeat is a full one. The coordinator then repeats the assignment in each answer, so
//!   a lost answer loses nothing.
//! - One heartbeat is in flight at most.

use std::time::{Duration, Instant};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use super::{
    messages::{Answer, Request},
    standing::{DELAY_AFTER_FAILURE, Partitions, Predecessor, Standing},
};
use crate::{
    kafka::{Error, Fault},
    model::{AssignedPartition, Generation},
};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// A static member leaves with this, and its partitions wait for the next member with its instance id.
const KEEP_PLACE_EPOCH: i32 = -2;
/// An assignment comes only with a heartbeat, so those after a change follow each other closely.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

pub struct Heartbeats {
    pub id: String,
    epoch: i32,
    /// The member that has the instance id. It must leave before this one can join.
    predecessor: Option<String>,
    /// A join that got no answer may have been stored.
    may_be_member: bool,
    pub is_in_flight: bool,
    pub is_retired: bool,
    /// Set if the next heartbeat does not wait for the interval.
    has_news: bool,
    due: Instant,
    changed_at: Instant,
}

impl Heartbeats {
    pub fn new(now: Instant, predecessor: Option<Predecessor>) -> Self {
        Self {
            id: URL_SAFE_NO_PAD.encode(fastrand::u128(1..).to_be_bytes()),
            epoch: JOIN_EPOCH,
            predecessor: predecessor.map(|it| it.member_id),
            may_be_member: false,
            is_in_flight: false,
            is_retired: false,
            has_news: false,
            due: now,
            changed_at: now,
        }
    }

    pub fn epoch(&self) -> Option<i32> {
        Some(self.epoch).filter(|&epoch| epoch > JOIN_EPOCH)
    }

    pub fn on_change(&mut self, now: Instant) {
        (self.has_news, self.changed_at) = (true, now);
    }

    pub fn next_deadline(&self, standing: &Standing) -> Option<Instant> {
        let wants_place = !self.is_retired && (self.may_be_member || !standing.topics.is_empty());
        (!self.is_in_flight && (wants_place || self.epoch().is_some())).then_some(self.due)
    }

    pub fn next_request(&mut self, now: Instant, standing: &Standing) -> Option<Request> {
        self.next_deadline(standing)
            .filter(|&due| now >= due || self.has_news)?;
        (self.is_in_flight, self.has_news) = (true, false);
        if let Some(predecessor) = &self.predecessor {
            return Some(leave(predecessor, KEEP_PLACE_EPOCH));
        }
        self.may_be_member = true;
        let claimed = standing.claimed().filter(|_| self.epoch != JOIN_EPOCH);
        Some(Request::FullHeartbeat {
            generation: Generation {
                member_id: self.id.clone(),
                id: self.epoch,
            },
            topics: standing.topics.iter().cloned().collect(),
            owned: claimed.filter_map(AssignedPartition::id).collect(),
        })
    }

    pub fn leave(&self, keeps_place: bool) -> Option<Request> {
        let epoch = if keeps_place {
            KEEP_PLACE_EPOCH
        } else {
            LEAVE_EPOCH
        };
        self.may_be_member.then(|| leave(&self.id, epoch))
    }

    pub fn on_answer(
        &mut self,
        now: Instant,
        standing: &mut Standing,
        answer: Result<Answer, Error>,
    ) {
        self.is_in_flight = false;
        self.due = now + DELAY_AFTER_FAILURE;
        // If the predecessor is gone already, the join finds that out.
        if !answer.as_ref().is_err_and(Error::is_retriable) && self.predecessor.take().is_some() {
            return self.on_change(now);
        }
        match answer {
            Ok(Answer::Epoch {
                epoch,
                interval,
                assignment,
            }) => {
                self.epoch = epoch;
                standing.on_success();
                let ids = assignment.map(|ids| ids.into_iter().map(AssignedPartition::ById));
                let new = ids.map(Partitions::from_iter);
                if let Some(new) = new.filter(|new| new != standing.assigned()) {
                    standing.assign(new);
                    self.changed_at = now;
                }
                self.due = now + interval.min((now - self.changed_at) / 4).max(MIN_INTERVAL);
            }
            Ok(_) => {}
            Err(error) => self.on_error(now, standing, error),
        }
    }

    fn on_error(&mut self, now: Instant, standing: &mut Standing, error: Error) {
        let is_member = self.epoch != JOIN_EPOCH;
        let is_share_group = standing.config.assignor.is_none();
        match error.fault {
            _ if error.is_permanent() => standing.fail(error),
            Fault::UnknownGroup if !is_member && is_share_group => {
                standing.fail(Fault::Refused.because(error.message));
            }
            Fault::UnknownGroup if !is_member => standing.fail(Fault::Refused.because(format!(
                "{error} (a classic group cannot move to the broker's assignor while a librdkafka \
                 member has led it with cooperative-sticky, or while the brokers' \
                 group.consumer.migration.policy forbids it)"
            ))),
            // Only a new Open looks up which member has the id now.
            Fault::InstanceIdTaken if !is_member => {
                if standing.on_setback(now, error.clone()) {
                    standing.lose_place(Fault::NotMember.because(error.message));
                }
            }
            Fault::NotMember | Fault::UnknownGroup | Fault::InstanceIdTaken => {
                (self.epoch, self.changed_at) = (JOIN_EPOCH, now);
                if is_member && standing.is_static() {
                    standing.lose_place(error);
                } else if is_member && !is_share_group {
                    // A share group's locks do not depend on membership.
                    standing.lose();
                }
            }
            // No other error, UNKNOWN_SERVER_ERROR included, shows that the member has lost its place.
            _ => drop(standing.on_setback(now, error)),
        }
    }
}

fn leave(member_id: &str, epoch: i32) -> Request {
    Request::FullHeartbeat {
        generation: Generation {
            member_id: member_id.to_owned(),
            id: epoch,
        },
        topics: Vec::new(),
        owned: [].into(),
    }
}
