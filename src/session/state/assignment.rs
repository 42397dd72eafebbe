//! Gaining and losing partitions.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    Action, Machine, Role, Tenure,
    lane::{Flow, Lane},
    unsettled::Unsettled,
};
use crate::{
    model::{FetchPosition, Reason, RetryState, TopicId, TopicPartition},
    session::{Event, Notice, Start},
};

/// Partitions, each with the id of its topic.
pub type Wanted = BTreeMap<TopicPartition, Option<TopicId>>;

/// Where a partition begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub partition: TopicPartition,
    pub start: FetchPosition,
    /// The readable end now.
    pub end: i64,
    /// Whether the group has `start` stored already.
    pub is_committed: bool,
    /// What was stored with it.
    pub retry_state: RetryState,
    pub notice: Option<Notice>,
}

/// How far a session had got in a partition.
#[derive(Clone, Copy, Debug)]
pub struct LastProgress {
    /// Every record before it is settled.
    pub position: FetchPosition,
    /// The group's offset at that time.
    pub committed: Option<i64>,
}

impl Machine {
    pub fn progress_by_partition(&self) -> impl Iterator<Item = (&TopicPartition, LastProgress)> {
        self.lanes.values().map(|lane| {
            let progress = LastProgress {
                position: lane.commit_point(),
                committed: lane.committed.map(|(offset, _)| offset),
            };
            (&lane.partition, progress)
        })
    }

    /// Says what the session should own from now on. Other partitions are drained, except the
    /// `lost` ones, which go at once and are never committed. One that is lost and still wanted
    /// begins again.
    pub fn own(&mut self, now: Instant, wanted: Wanted, lost: impl Fn(&TopicPartition) -> bool) {
        let reborn = |partition: &TopicPartition, id| {
            (wanted.get(partition)).is_some_and(|&wanted| TopicId::differ(wanted, id))
        };
        let before = self.wanted.take().unwrap_or_default();
        self.placing.retain(|partition, _| {
            wanted.get(partition) == before.get(partition) && !lost(partition)
        });
        let gone = (self.lanes.iter())
            .filter(|(_, lane)| lost(&lane.partition) || reborn(&lane.partition, lane.topic_id))
            .map(|(&tenure, _)| tenure)
            .collect();
        self.lose(&gone);
        self.drain(now, self.rules.drain_timeout, |p| !wanted.contains_key(p));
        self.wanted = Some(wanted);
        self.request_placements();
    }

    pub fn owns(&self, partition: &TopicPartition) -> bool {
        self.owned.contains_key(partition)
    }

    pub fn is_placing(&self, partition: &TopicPartition) -> bool {
        self.placing.contains_key(partition)
    }

    /// Answers [`Action::Place`]. Partitions that are left out are asked for again.
    pub fn placed(&mut self, request: Tenure, placements: Vec<Placement>) {
        let (mut starts, mut notices) = (Vec::new(), Vec::new());
        for placement in placements {
            let Placement {
                partition, start, ..
            } = placement;
            if self.placing.get(&partition) != Some(&request) {
                continue;
            }
            self.placing.remove(&partition);
            let topic_id = self.wanted.as_ref().and_then(|w| *w.get(&partition)?);
            let mut lane = Lane::new(partition.clone(), topic_id, start, placement.end);
            let is_committed = placement.is_committed && !self.commits.has_strayed;
            lane.committed = is_committed.then_some(lane.progress());
            lane.unsettled = Unsettled::inheriting(placement.retry_state);
            lane.is_paused = self.is_paused || self.rules.start_paused;
            self.add_lane(lane);
            notices.extend(placement.notice);
            starts.push(Start {
                partition,
                topic_id,
                offset: start.offset,
                end: placement.end,
            });
        }
        if !starts.is_empty() {
            self.ready = true;
            self.emit(Event::Assigned(starts));
        }
        notices.into_iter().for_each(|notice| self.notify(notice));
        self.placing.retain(|_, asked| *asked != request);
        self.request_placements();
    }

    /// The place that was being fetched is not in the log.
    pub fn out_of_range(&mut self, partition: &TopicPartition) {
        if let Some((tenure, _)) = self.fetching(partition) {
            self.steer(tenure, |lane| lane.flow = Flow::Relocating);
            self.actions
                .push(Action::Relocate(tenure, partition.clone()));
        }
    }

    /// Answers [`Action::Relocate`], with `None` if Kafka did not say.
    pub fn relocated(&mut self, tenure: Tenure, first: Option<i64>) {
        let Some(lane) = (self.lanes.get_mut(&tenure)).filter(|l| l.flow == Flow::Relocating)
        else {
            return;
        };
        let (partition, was) = (lane.partition.clone(), lane.fetched.offset);
        let Some(first) = first else {
            return self.actions.push(Action::Relocate(tenure, partition));
        };
        let notice = Notice::jump(&partition, was, first);
        if first > was {
            lane.fetched = FetchPosition::at(first);
            self.steer(tenure, |lane| lane.flow = Flow::Open);
            self.moved(tenure);
            return self.notify(notice);
        }
        // The log was cut back. Its offsets may now name other records, so none of them counts.
        let end = lane.end.min(first);
        self.lose(&BTreeSet::from([tenure]));
        self.placing.insert(partition.clone(), tenure);
        let placement = Placement {
            partition,
            start: FetchPosition::at(first),
            end,
            is_committed: false,
            retry_state: RetryState::default(),
            notice: Some(notice),
        };
        self.placed(tenure, vec![placement]);
    }

    pub(super) fn request_placements(&mut self) {
        let Some(wanted) = self.wanted.as_ref().filter(|_| self.closing.is_none()) else {
            return;
        };
        let new: Wanted = (wanted.iter())
            .filter(|(p, _)| !self.owned.contains_key(p) && !self.placing.contains_key(p))
            .map(|(partition, &id)| (partition.clone(), id))
            .collect();
        if !new.is_empty() {
            let request = self.last_tenure.advance();
            self.placing
                .extend(new.keys().map(|p| (p.clone(), request)));
            self.actions.push(Action::Place(request, new));
        } else if !self.ready && self.placing.is_empty() {
            self.ready = true;
            self.emit(Event::Assigned(Vec::new()));
        }
    }

    /// Lets go of lanes whose progress may not have been stored.
    pub(super) fn lose(&mut self, tenures: &BTreeSet<Tenure>) {
        self.fail_seek_of(tenures);
        let mut lanes = tenures.iter().filter_map(|tenure| self.lanes.get(tenure));
        if let Some(lane) = lanes.find(|lane| self.must_commit(lane)) {
            let what = format!(
                "{} was given up before its acks were committed",
                lane.partition
            );
            self.fail_waiting_commits(&Reason::PartitionsLost.because(&what));
            self.spoil_close(Reason::CommitFailed.because(what));
        }
        self.release(tenures, true);
    }

    pub(super) fn release(&mut self, tenures: &BTreeSet<Tenure>, lost: bool) {
        if tenures.is_empty() {
            return;
        }
        let partitions = self.remove_lanes(tenures);
        self.drains
            .retain_mut(|drain| drain.remains_without(tenures));
        self.emit(Event::Revoked { partitions, lost });
    }

    pub(super) fn add_lane(&mut self, mut lane: Lane) -> Tenure {
        let tenure = self.last_tenure.advance();
        // Stored at once, so that the next owner does not work out a later place.
        // Nothing else shows that an outsider has the partition.
        lane.wants_recommit = self.rules.role == Role::Outsider;
        self.commits.urgent |= lane.is_dirty() || lane.wants_recommit;
        if lane.is_behind() {
            self.behind.insert(tenure);
        }
        if lane.is_fetching() {
            lane.steered_in = self.steps;
            (self.actions).push(Action::Fetch(lane.partition.clone(), Some(lane.fetched)));
        }
        self.owned.insert(lane.partition.clone(), tenure);
        self.lanes.insert(tenure, lane);
        tenure
    }

    pub(super) fn remove_lanes(&mut self, tenures: &BTreeSet<Tenure>) -> Vec<TopicPartition> {
        self.freeze(tenures);
        self.commits.outlive(tenures);
        self.turns.retain(|tenure| !tenures.contains(tenure));
        let mut partitions = Vec::new();
        for &tenure in tenures {
            self.halt(tenure, |lane| lane.flow = Flow::Leaving);
            self.behind.remove(&tenure);
            if let Some(lane) = self.lanes.remove(&tenure) {
                self.held_bytes -= lane.counted_held_bytes;
                self.owned.remove(&lane.partition);
                partitions.push(lane.partition);
            }
        }
        partitions
    }

    /// From here on no answer settles a record of these lanes, and they take no room in the window.
    pub(super) fn freeze(&mut self, tenures: &BTreeSet<Tenure>) {
        self.ledger.forget(|tenure| tenures.contains(&tenure));
        self.retries.forget(tenures);
        self.burials.forget(tenures);
        for tenure in tenures {
            let sizes =
                (self.lanes.get_mut(tenure).into_iter()).flat_map(|it| it.unsettled.leave_window());
            sizes.for_each(|size| self.ledger.vacate(size));
        }
    }
}
