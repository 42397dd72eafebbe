//! A member of a classic group: it joins, syncs and sends heartbeats. Does no I/O.
//!
//! Invariants:
//! - It joins only while no partition is draining, and then claims all that it has. An eager member
//!   has none by then.
//! - Heartbeats go on beside a join or a sync, so that it tells a long rebalance from being cut off.
//! - A static member asks for its place only once. Joining afresh later could fence its successor.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    leader::Leadership,
    messages::{Answer, Request},
    standing::{DELAY_AFTER_FAILURE, PartitionCounts, Partitions, Predecessor, Standing},
};
use crate::{
    kafka::{
        Error, Fault,
        codec::{MemberSubscription, decode_assignment},
    },
    model::{AssignedPartition, Assignor, Generation, TopicPartition, topics_hash},
};

/// A static member that waits for its place looks at the clock this often. If it finds that several
/// times as long has passed, its process was frozen, and its client may have gone elsewhere.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const STALL: Duration = Duration::from_secs(3);

pub struct Classic {
    assignor: Assignor,
    pub id: String,
    phase: Phase,
    /// Something has changed since its last join was sent.
    pub wants_round: bool,
    pub is_retired: bool,
    /// The generation of the last join, for heartbeats.
    joined: Option<i32>,
    /// The generation in which it got its partitions, for commits and claims.
    pub synced: Option<i32>,
    /// Set until the first sync.
    predecessor: Option<Predecessor>,
    join_not_before: Instant,
    /// Each join or sync in a row that had no answer gives the next twice the time.
    unanswered: u32,
    /// Counts joins, so that a heartbeat from before one is not taken for news.
    round: u64,
    heartbeat: Option<SentHeartbeat>,
    pub next_heartbeat: Instant,
    /// The coordinator's session timer for this member began no earlier.
    confirmed_at: Instant,
    clock_checked_at: Option<Instant>,
    counts: PartitionCounts,
    leadership: Option<Leadership>,
}

enum Phase {
    /// It has no join or sync under way.
    Resting,
    Joining,
    /// With the assignments to send.
    Joined(Vec<(String, Bytes)>),
    Syncing,
}

struct SentHeartbeat {
    at: Instant,
    /// Unset if it was sent in the midst of a round.
    after_round: Option<u64>,
}

impl Classic {
    pub fn new(now: Instant, assignor: Assignor, predecessor: Option<Predecessor>) -> Self {
        Self {
            assignor,
            id: String::new(),
            phase: Phase::Resting,
            wants_round: false,
            is_retired: false,
            joined: None,
            synced: None,
            predecessor,
            join_not_before: now,
            unanswered: 0,
            round: 0,
            heartbeat: None,
            next_heartbeat: now,
            confirmed_at: now,
            clock_checked_at: None,
            counts: Arc::new(|_| 0),
            leadership: None,
        }
    }

    pub fn set_partition_counts(&mut self, counts: PartitionCounts) {
        let is_outdated = |it: &mut Leadership| it.is_outdated(&counts);
        self.wants_round |= self.leadership.take_if(is_outdated).is_some();
        self.counts = counts;
    }

    /// Kafka counts its join already, but without an id the member cannot withdraw it.
    pub fn awaits_id(&self) -> bool {
        self.id.is_empty() && matches!(self.phase, Phase::Joining)
    }

    /// It names the member's id. An instance id alone could remove its successor.
    pub fn leave(&self, keeps_place: bool) -> Option<Request> {
        (!keeps_place && !self.id.is_empty()).then(|| Request::Leave(self.id.clone()))
    }

    fn is_cooperative(&self) -> bool {
        self.assignor == Assignor::CooperativeSticky
    }

    fn generation(&self) -> Option<Generation> {
        let member_id = self.id.clone();
        self.joined.map(|id| Generation { member_id, id })
    }

    fn wants_to_join(&self, standing: &Standing) -> bool {
        self.wants_round
            && matches!(self.phase, Phase::Resting)
            && !standing.topics.is_empty()
            && !(self.is_retired && self.id.is_empty())
    }

    pub fn next_deadline(&self, now: Instant, standing: &Standing) -> Option<Instant> {
        let session_timeout = standing.config.settings.session_timeout;
        let deadlines = [
            Some(self.join_not_before).filter(|&at| now < at && self.wants_to_join(standing)),
            (self.joined.filter(|_| self.heartbeat.is_none())).and(Some(self.next_heartbeat)),
            self.synced.and(Some(self.confirmed_at + session_timeout)),
            self.clock_checked_at.map(|at| at + CLOCK_CHECK_INTERVAL),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn next_request(&mut self, now: Instant, standing: &mut Standing) -> Option<Request> {
        let claims_place = standing.is_static() && self.id.is_empty() && self.round > 0;
        let checked_at = std::mem::replace(&mut self.clock_checked_at, claims_place.then_some(now));
        if claims_place && checked_at.is_some_and(|at| now - at > STALL) {
            standing.fail(Fault::Fatal.because("the instance stalled while joining; open again"));
            return None;
        }
        // Nobody tells a member that is cut off that its partitions have gone to others.
        let expires_at = self.confirmed_at + standing.config.settings.session_timeout;
        if self.synced.is_some() && now >= expires_at {
            self.lose(standing);
        }
        self.round_request(now, standing)
            .or_else(|| self.heartbeat_request(now))
    }

    fn round_request(&mut self, now: Instant, standing: &mut Standing) -> Option<Request> {
        let settings = &standing.config.settings;
        let time_limit = (settings.session_timeout * (1 << self.unanswered.min(8)))
            .min(settings.rebalance_timeout + settings.session_timeout);
        if let Phase::Joined(assignments) = &mut self.phase {
            let assignments = std::mem::take(assignments);
            self.phase = Phase::Syncing;
            return Some(Request::Sync {
                generation: self.generation()?,
                assignments,
                time_limit,
            });
        } else if !self.wants_to_join(standing) {
            return None;
        }
        let mut owned = names(standing.assigned());
        owned.retain(|it| self.is_cooperative() && standing.topics.contains(&it.topic));
        if owned.len() < standing.assigned().len() {
            standing.assign(
                owned
                    .iter()
                    .cloned()
                    .map(AssignedPartition::Named)
                    .collect(),
            );
        }
        if standing.is_draining() || now < self.join_not_before {
            return None;
        }
        let inherited = self.predecessor.iter().filter(|_| self.is_cooperative());
        owned.extend(inherited.flat_map(|it| it.partitions.iter().cloned()));
        // The generation makes the bytes differ from the last join's, or a follower's would change nothing.
        let subscription = MemberSubscription {
            topics: standing.topics.clone(),
            owned,
            generation: self.synced.unwrap_or(-1),
        };
        (self.phase, self.wants_round, self.leadership) = (Phase::Joining, false, None);
        self.round += 1;
        Some(Request::Join {
            member_id: self.id.clone(),
            subscription: subscription.encode(self.assignor, &standing.config.settings.rack),
            time_limit,
        })
    }

    fn heartbeat_request(&mut self, now: Instant) -> Option<Request> {
        let is_due = self.heartbeat.is_none() && now >= self.next_heartbeat;
        let generation = is_due.then(|| self.generation()).flatten()?;
        self.heartbeat = Some(SentHeartbeat {
            at: now,
            after_round: matches!(self.phase, Phase::Resting).then_some(self.round),
        });
        Some(Request::Heartbeat(generation))
    }

    pub fn on_answer(
        &mut self,
        now: Instant,
        standing: &mut Standing,
        request: &Request,
        answer: Result<Answer, Error>,
    ) {
        if let Request::Heartbeat(_) = request {
            return self.on_heartbeat(now, standing, answer.err());
        }
        self.phase = Phase::Resting;
        self.unanswered = match &answer {
            Err(error) if error.is_retriable() => self.unanswered + 1,
            _ => 0,
        };
        match answer {
            Ok(Answer::MemberId(id)) => (self.id, self.wants_round) = (id, true),
            Ok(Answer::Joined {
                generation,
                members,
                skips_assignment,
            }) => {
                (self.id, self.joined) = (generation.member_id, Some(generation.id));
                let led = members.map(|it| Leadership::begin(self.assignor, it, &self.counts));
                let (leadership, assignments) = led.unzip();
                self.leadership = leadership;
                self.phase = Phase::Joined(
                    assignments
                        .filter(|_| !skips_assignment)
                        .unwrap_or_default(),
                );
                self.on_round_answer(now, standing);
            }
            Ok(Answer::Synced(bytes)) => self.on_synced(now, standing, &bytes),
            Ok(_) => {}
            Err(error) => {
                self.wants_round = true;
                if error.fault != Fault::Rebalancing {
                    self.join_not_before = now + DELAY_AFTER_FAILURE;
                }
                self.on_error(now, standing, error);
            }
        }
    }

    fn on_round_answer(&mut self, now: Instant, standing: &mut Standing) {
        self.confirmed_at = now;
        self.next_heartbeat = now + standing.config.settings.heartbeat_interval;
        standing.on_success();
    }

    fn on_synced(&mut self, now: Instant, standing: &mut Standing, bytes: &[u8]) {
        let Some(mut partitions) = decode_assignment(bytes) else {
            let cause = "the group's leader has sent an assignment that is unreadable";
            standing.lose();
            return standing.fail(Fault::Fatal.because(cause));
        };
        partitions.retain(|partition| standing.topics.contains(&partition.topic));
        let mut claimed = names(standing.assigned());
        if let Some(predecessor) = self.predecessor.take() {
            // A stable group gives a static member its old assignment, whatever its topics are now.
            self.wants_round |= predecessor.topics_hash != Some(topics_hash(&standing.topics));
            claimed.extend(predecessor.partitions);
        }
        // What it gives up goes to its new owner only in another round.
        self.wants_round |= self.is_cooperative() && !claimed.is_subset(&partitions);
        self.synced = self.joined;
        self.on_round_answer(now, standing);
        standing.assign(
            partitions
                .into_iter()
                .map(AssignedPartition::Named)
                .collect(),
        );
    }

    fn on_heartbeat(&mut self, now: Instant, standing: &mut Standing, error: Option<Error>) {
        let Some(sent) = self.heartbeat.take() else {
            return;
        };
        let interval = standing.config.settings.heartbeat_interval;
        self.next_heartbeat = now + interval;
        let is_current = sent.after_round == Some(self.round);
        match error {
            Some(error) if error.is_retriable() => {
                self.next_heartbeat = now + interval.min(DELAY_AFTER_FAILURE);
                standing.on_setback(now, error);
            }
            Some(error) if error.fault != Fault::Rebalancing => {
                if is_current || error.fault == Fault::InstanceIdTaken {
                    self.on_error(now, standing, error);
                }
            }
            rebalancing => {
                self.wants_round |= is_current && rebalancing.is_some();
                self.confirmed_at = self.confirmed_at.max(sent.at);
                standing.on_success();
            }
        }
    }

    fn on_error(&mut self, now: Instant, standing: &mut Standing, error: Error) {
        match error.fault {
            Fault::Rebalancing => {}
            Fault::StaleGeneration => self.lose(standing),
            Fault::NotMember | Fault::UnknownGroup | Fault::InstanceIdTaken => {
                let was_member = !std::mem::take(&mut self.id).is_empty();
                self.lose(standing);
                if standing.is_static() && (was_member || error.fault == Fault::InstanceIdTaken) {
                    standing.lose_place(error);
                } else if !was_member {
                    standing.fail(
                        Fault::Refused
                            .because(format!("the group does not take the session: {error}")),
                    );
                }
            }
            Fault::AssignorConflict => standing.fail(error),
            _ if error.is_permanent() => standing.fail(error),
            _ => drop(standing.on_setback(now, error)),
        }
    }

    fn lose(&mut self, standing: &mut Standing) {
        if self.synced.take().is_some() {
            standing.lose();
        }
        // A round that is under way still has its answer, and a sync needs the generation.
        if matches!(self.phase, Phase::Resting) {
            (self.joined, self.wants_round) = (None, true);
        }
    }
}

fn names(partitions: &Partitions) -> BTreeSet<TopicPartition> {
    let names = partitions.iter().filter_map(AssignedPartition::name);
    names.cloned().collect()
}
