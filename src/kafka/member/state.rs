//! One member of a group, under any protocol. It does no I/O and reads no clock: send what
//! [`MemberState::next_request`] gives, and pass every outcome to [`MemberState::on_answer`].

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    classic::Classic,
    heartbeats::Heartbeats,
    messages::{Answer, Request},
    standing::{DELAY_AFTER_FAILURE, MemberConfig, PartitionCounts, Predecessor, Standing},
};
use crate::{
    kafka::{Error, Fault},
    model::{Assignor, Generation, TopicName},
};

/// A coordinator that fails to store a leave has already stopped the member's session timer. The
/// member would then keep its partitions for good, so the leave is repeated until it is stored.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(300);
/// A coordinator that cannot be reached removes the member by itself.
const UNREACHABLE_LEAVE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct MemberState {
    pub standing: Standing,
    protocol: Protocol,
    exit: Option<Exit>,
}

enum Protocol {
    Classic(Box<Classic>),
    /// The coordinator assigns.
    Heartbeats(Heartbeats),
}

struct Exit {
    began: Instant,
    keeps_place: bool,
    /// Unset while the leave is in flight.
    due: Option<Instant>,
    was_refused: bool,
    is_over: bool,
}

impl MemberState {
    /// The member joins once it has a topic.
    pub fn new(now: Instant, config: MemberConfig, predecessor: Option<Predecessor>) -> Self {
        let protocol = match config.assignor {
            None | Some(Assignor::Broker) => {
                Protocol::Heartbeats(Heartbeats::new(now, predecessor))
            }
            Some(assignor) => Protocol::Classic(Classic::new(now, assignor, predecessor).into()),
        };
        Self {
            standing: Standing::new(config),
            protocol,
            exit: None,
        }
    }

    /// Empty until a classic group has given it one.
    pub fn id(&self) -> &str {
        match &self.protocol {
            Protocol::Classic(member) => &member.id,
            Protocol::Heartbeats(member) => &member.id,
        }
    }

    /// Unset unless the partitions that the session knows of are the member's in this generation.
    /// Kafka fences no commit that names no member, and does not check who owns a partition.
    pub fn generation(&self) -> Option<Generation> {
        let id = match &self.protocol {
            Protocol::Classic(member) => member.synced,
            Protocol::Heartbeats(member) => member.epoch(),
        };
        id.filter(|_| !self.standing.was_lost).map(|id| Generation {
            member_id: self.id().to_owned(),
            id,
        })
    }

    /// With `has_grown`, a classic member asks for a rebalance even if its topics are the same.
    pub fn subscribe(&mut self, now: Instant, topics: BTreeSet<TopicName>, has_grown: bool) {
        let is_change = has_grown || topics != self.standing.topics;
        self.standing.topics = topics;
        match &mut self.protocol {
            Protocol::Classic(member) => member.wants_round |= is_change,
            Protocol::Heartbeats(member) => member.on_change(now),
        }
    }

    /// A classic group's leader assigns from these, and begins a rebalance when they change.
    pub fn set_partition_counts(&mut self, counts: PartitionCounts) {
        if let Protocol::Classic(member) = &mut self.protocol {
            member.set_partition_counts(counts);
        }
    }

    /// The session has given up every partition outside the last assignment that it heard of.
    pub fn release(&mut self, now: Instant) {
        if let (true, Protocol::Heartbeats(member)) = (self.standing.release(), &mut self.protocol)
        {
            member.on_change(now);
        }
    }

    /// Sends a heartbeat soon, which finds out whether the member is fenced or its coordinator has moved.
    pub fn check_place(&mut self, now: Instant) {
        match &mut self.protocol {
            Protocol::Classic(member) => member.next_heartbeat = now,
            Protocol::Heartbeats(member) => member.on_change(now),
        }
    }

    /// From here on, a static member that has no place does not ask for one.
    pub fn retire(&mut self) {
        match &mut self.protocol {
            Protocol::Classic(member) => member.is_retired = true,
            Protocol::Heartbeats(member) => member.is_retired = true,
        }
    }

    /// With `keeps_place`, a static member's partitions wait for its successor, for a session timeout.
    pub fn leave(&mut self, now: Instant, keeps_place: bool) {
        self.exit.get_or_insert(Exit {
            began: now,
            keeps_place,
            due: Some(now),
            was_refused: false,
            is_over: false,
        });
    }

    pub fn has_left(&self) -> bool {
        self.exit.as_ref().is_some_and(|exit| exit.is_over)
    }

    pub fn next_request(&mut self, now: Instant) -> Option<Request> {
        let standing = &mut self.standing;
        let Some(exit) = &mut self.exit else {
            return match &mut self.protocol {
                _ if standing.has_failed => None,
                Protocol::Classic(member) => member.next_request(now, standing),
                Protocol::Heartbeats(member) => member.next_request(now, standing),
            };
        };
        let request = match &mut self.protocol {
            _ if exit.is_over || exit.due.is_none_or(|due| now < due) => return None,
            Protocol::Classic(member) if !exit.keeps_place && member.awaits_id() => return None,
            // A leave that overtook a join would be undone by it.
            Protocol::Heartbeats(member) if member.is_in_flight => return None,
            Protocol::Classic(member) => member.leave(exit.keeps_place),
            Protocol::Heartbeats(member) => member.leave(exit.keeps_place),
        };
        (exit.due, exit.is_over) = (None, request.is_none());
        request
    }

    /// When to call [`MemberState::next_request`] if nothing happens before.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        match (&self.exit, &self.protocol) {
            (Some(exit), _) => exit.due.filter(|&due| now < due),
            _ if self.standing.has_failed => None,
            (_, Protocol::Classic(member)) => member.next_deadline(now, &self.standing),
            (_, Protocol::Heartbeats(member)) => member.next_deadline(&self.standing),
        }
    }

    pub fn on_answer(&mut self, now: Instant, request: &Request, answer: Result<Answer, Error>) {
        let leaving = self.exit.as_mut().filter(|exit| exit.due.is_none());
        match (leaving, &mut self.protocol) {
            (Some(exit), _)
                if matches!(request, Request::Leave(_) | Request::FullHeartbeat { .. }) =>
            {
                exit.on_answer(now, answer.err());
            }
            (Some(_), _) => {}
            (_, Protocol::Classic(member)) => {
                member.on_answer(now, &mut self.standing, request, answer);
            }
            (_, Protocol::Heartbeats(member)) => member.on_answer(now, &mut self.standing, answer),
        }
    }
}

impl Exit {
    fn on_answer(&mut self, now: Instant, error: Option<Error>) {
        let Some(error) = error.filter(Error::is_retriable) else {
            self.is_over = true;
            return;
        };
        self.was_refused |= error.fault == Fault::Retriable;
        let time_limit = match self.was_refused {
            true => LEAVE_TIMEOUT,
            false => UNREACHABLE_LEAVE_TIMEOUT,
        };
        self.due = Some(now + DELAY_AFTER_FAILURE);
        self.is_over = now >= self.began + time_limit;
        if self.is_over && self.was_refused {
            tracing::warn!(
                cause = error.message,
                "a member could not leave, and may keep its partitions until the coordinator moves"
            );
        }
    }
}
