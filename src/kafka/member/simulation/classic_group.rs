//! Kafka's coordinator of a classic group.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use bytes::Bytes;

use super::network::{CallId, REBALANCE_TIMEOUT, Replies, SESSION_TIMEOUT};
use crate::{
    kafka::{
        Fault,
        member::messages::{Answer, JoinedMember, Request},
    },
    model::Generation,
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Stable,
    /// It waits for joins until then.
    Preparing(Instant),
    /// It waits for the leader's sync until then.
    Completing(Instant),
}

struct Seat {
    instance_id: Option<String>,
    subscription: Bytes,
    assignment: Bytes,
    expires_at: Instant,
    /// A join or a sync, as the stage says.
    held: Option<CallId>,
}

#[derive(Default)]
pub struct ClassicGroup {
    stage: Stage,
    pub generation: i32,
    leader: String,
    seats: BTreeMap<String, Seat>,
    /// Ids that have been given out, and have yet to join.
    pending: BTreeSet<String>,
    last_id: u32,
}

impl ClassicGroup {
    pub fn has(&self, member_id: &str) -> bool {
        self.seats.contains_key(member_id)
    }

    pub fn holder_of(&self, instance_id: Option<&str>) -> Option<String> {
        let has_it =
            |seat: &Seat| instance_id.is_some() && seat.instance_id.as_deref() == instance_id;
        (self.seats.iter()).find_map(|(id, seat)| has_it(seat).then(|| id.clone()))
    }

    pub fn is_stable(&self) -> bool {
        self.stage == Stage::Stable
    }

    pub fn accepts_commit(&self, from: &Generation) -> bool {
        self.has(&from.member_id) && from.id == self.generation
    }

    pub fn handle(
        &mut self,
        now: Instant,
        (call, instance_id): (CallId, Option<&str>),
        request: &Request,
        replies: &mut Replies,
    ) {
        let (id, generation) = match request {
            Request::Join { member_id, .. } | Request::Leave(member_id) => (member_id, None),
            Request::Sync { generation, .. } | Request::Heartbeat(generation) => {
                (&generation.member_id, Some(generation.id))
            }
            Request::FullHeartbeat { .. } => unreachable!("the group is classic"),
        };
        if id.is_empty() {
        } else if self.holder_of(instance_id).is_some_and(|it| it != *id) {
            return replies.refuse(call, Fault::InstanceIdTaken);
        } else if !self.has(id) && !self.pending.contains(id) {
            return replies.refuse(call, Fault::NotMember);
        } else if generation.is_some_and(|it| it != self.generation) {
            return replies.refuse(call, Fault::StaleGeneration);
        }
        if let Some(seat) = self.seats.get_mut(id) {
            seat.expires_at = now + SESSION_TIMEOUT;
        }
        match (request, self.stage) {
            (Request::Join { subscription, .. }, _) => {
                let seat = Seat {
                    instance_id: instance_id.map(String::from),
                    subscription: subscription.clone(),
                    assignment: Bytes::new(),
                    expires_at: now + SESSION_TIMEOUT,
                    held: None,
                };
                self.join(now, call, (id, seat), replies);
            }
            (Request::Leave(_), _) => {
                self.remove(now, id, replies);
                replies.answer(call, Answer::Done);
            }
            (_, Stage::Preparing(_)) => replies.refuse(call, Fault::Rebalancing),
            (Request::Sync { assignments, .. }, _) => {
                self.sync(now, call, id, assignments, replies)
            }
            _ => replies.answer(call, Answer::Done),
        }
        self.advance(now, replies);
    }

    fn join(
        &mut self,
        now: Instant,
        call: CallId,
        (id, mut seat): (&str, Seat),
        replies: &mut Replies,
    ) {
        let is_new = id.is_empty();
        self.last_id += u32::from(is_new);
        let id = match is_new {
            true => format!("member{}", self.last_id),
            false => id.to_owned(),
        };
        if is_new && seat.instance_id.is_none() {
            self.pending.insert(id.clone());
            return replies.answer(call, Answer::MemberId(id));
        }
        self.pending.remove(&id);
        let former_id = (self.holder_of(seat.instance_id.as_deref())).unwrap_or(id.clone());
        let mut is_same = false;
        if let Some(former) = self.seats.remove(&former_id) {
            if let Some(held) = former.held.filter(|_| is_new) {
                replies.refuse(held, Fault::InstanceIdTaken);
            }
            let leads = former_id == self.leader;
            is_same = match self.stage {
                Stage::Preparing(_) => false,
                Stage::Stable if is_new => true,
                Stage::Stable => !leads && former.subscription == seat.subscription,
                Stage::Completing(_) => !is_new && former.subscription == seat.subscription,
            };
            seat.assignment = former.assignment;
            if leads {
                self.leader = id.clone();
            }
        }
        if is_same {
            self.seats.insert(id.clone(), seat);
            replies.answer(call, self.joined(&id));
        } else {
            self.begin_rebalance(now, replies);
            seat.held = Some(call);
            self.seats.insert(id, seat);
        }
    }

    fn joined(&self, id: &str) -> Answer {
        let member = |(id, seat): (&String, &Seat)| JoinedMember {
            member_id: id.clone(),
            instance_id: seat.instance_id.clone(),
            subscription: seat.subscription.clone(),
        };
        Answer::Joined {
            generation: Generation {
                member_id: id.to_owned(),
                id: self.generation,
            },
            members: (id == self.leader).then(|| self.seats.iter().map(member).collect()),
            skips_assignment: id == self.leader && self.is_stable(),
        }
    }

    fn sync(
        &mut self,
        now: Instant,
        call: CallId,
        id: &str,
        assignments: &[(String, Bytes)],
        replies: &mut Replies,
    ) {
        self.seats.get_mut(id).unwrap().held = Some(call);
        if id == self.leader && !self.is_stable() {
            self.stage = Stage::Stable;
            for (id, seat) in &mut self.seats {
                let given = assignments.iter().find(|(to, _)| to == id);
                seat.assignment = given.map(|it| it.1.clone()).unwrap_or_default();
            }
        }
        for seat in self
            .seats
            .values_mut()
            .filter(|_| self.stage == Stage::Stable)
        {
            if let Some(call) = seat.held.take() {
                seat.expires_at = now + SESSION_TIMEOUT;
                replies.answer(call, Answer::Synced(seat.assignment.clone()));
            }
        }
    }

    fn begin_rebalance(&mut self, now: Instant, replies: &mut Replies) {
        if !matches!(self.stage, Stage::Preparing(_)) {
            let syncs = self.seats.values_mut().filter_map(|it| it.held.take());
            syncs.for_each(|call| replies.refuse(call, Fault::Rebalancing));
            self.stage = Stage::Preparing(now + REBALANCE_TIMEOUT);
        }
    }

    fn remove(&mut self, now: Instant, id: &str, replies: &mut Replies) {
        self.pending.remove(id);
        if let Some(seat) = self.seats.remove(id) {
            (seat.held.iter()).for_each(|&call| replies.refuse(call, Fault::NotMember));
            self.begin_rebalance(now, replies);
        }
    }

    pub fn advance(&mut self, now: Instant, replies: &mut Replies) {
        let is_overdue =
            matches!(self.stage, Stage::Preparing(at) | Stage::Completing(at) if now >= at);
        let gone = (self.seats.iter())
            .filter(|(_, seat)| seat.held.is_none() && (is_overdue || now >= seat.expires_at));
        for id in Vec::from_iter(gone.map(|(id, _)| id.clone())) {
            self.remove(now, &id, replies);
        }
        let have_joined = self.seats.values().all(|seat| seat.held.is_some());
        if !matches!(self.stage, Stage::Preparing(_)) || !have_joined {
            return;
        }
        self.generation += 1;
        let Some(first) = self.seats.keys().next().cloned() else {
            return self.stage = Stage::Stable;
        };
        self.stage = Stage::Completing(now + REBALANCE_TIMEOUT);
        if !self.has(&self.leader) {
            self.leader = first;
        }
        for id in Vec::from_iter(self.seats.keys().cloned()) {
            let answer = self.joined(&id);
            let seat = self.seats.get_mut(&id).unwrap();
            seat.expires_at = now + SESSION_TIMEOUT;
            replies.answer(seat.held.take().unwrap(), answer);
        }
    }
}
