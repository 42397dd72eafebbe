//! Seek, Pause and Resume.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    Machine, Tenure,
    commits::REPLY_PATIENCE,
    lane::{Flow, Lane},
};
use crate::{
    model::{FetchPosition, Problem, Reason, TopicId, TopicPartition},
    session::{Scope, Seek},
};

/// The lanes that a Seek is about to move.
pub type Sought = BTreeMap<TopicPartition, Tenure>;

/// A Seek that has moved its lanes, which send nothing until their new places are committed.
pub struct Seeking {
    command_id: String,
    tenures: BTreeSet<Tenure>,
    pub deadline: Instant,
}

fn not_owned(partition: &TopicPartition) -> Problem {
    let message = format!("{partition} is not assigned to this session, or is being revoked");
    Reason::PartitionNotOwned.because(message)
}

impl Machine {
    pub fn set_paused(&mut self, scope: &Scope, is_paused: bool) -> Result<(), Problem> {
        let tenures: Vec<_> = match scope {
            Scope::All => {
                self.is_paused = is_paused;
                self.lanes.keys().copied().collect()
            }
            Scope::Listed(partitions) => (partitions.iter())
                .map(|it| self.owned.get(it).copied().ok_or_else(|| not_owned(it)))
                .collect::<Result<_, _>>()?,
        };
        for tenure in tenures {
            if is_paused {
                self.halt(tenure, |lane| {
                    lane.is_paused = true;
                    // The queue is fetched again, and whatever stood behind it is met again.
                    if !lane.queue.is_empty() {
                        lane.flow = Flow::Open;
                    }
                });
            } else {
                self.steer(tenure, |lane| lane.is_paused = false);
                self.retries.turns.insert(tenure);
                self.moved(tenure);
            }
        }
        Ok(())
    }

    /// Whether a Seek waits for its commit. The next must not begin before.
    pub fn is_seeking(&self) -> bool {
        self.seeking.is_some()
    }

    /// Checks a Seek as far as that needs no look at the log.
    pub fn sought(&self, seek: &Seek) -> Result<Sought, Problem> {
        if self.is_closing() {
            return Err(Reason::SessionClosing.because("the session is closing"));
        }
        let staying = |partition: &TopicPartition, id: Option<TopicId>| {
            let tenure = *self
                .owned
                .get(partition)
                .ok_or_else(|| not_owned(partition))?;
            if TopicId::differ(self.staying(partition, tenure)?.topic_id, id) {
                let message =
                    format!("the offset for {partition} is from another topic of that name");
                return Err(Reason::TopicRecreated.because(message));
            }
            Ok((partition.clone(), tenure))
        };
        match seek {
            Seek::Offsets(offsets) => offsets
                .iter()
                .map(|(p, it)| staying(p, it.topic_id))
                .collect(),
            Seek::OffsetSpec(_, Scope::Listed(all)) => {
                all.iter().map(|p| staying(p, None)).collect()
            }
            Seek::OffsetSpec(_, Scope::All) => {
                Ok(self.owned.keys().flat_map(|p| staying(p, None)).collect())
            }
        }
    }

    fn staying(&self, partition: &TopicPartition, tenure: Tenure) -> Result<&Lane, Problem> {
        let lane = self
            .lanes
            .get(&tenure)
            .filter(|it| it.flow != Flow::Leaving);
        lane.ok_or_else(|| not_owned(partition))
    }

    /// Moves every lane of `sought` to its offset, or none.
    pub fn seek(
        &mut self,
        now: Instant,
        command_id: String,
        sought: &Sought,
        offsets: &BTreeMap<TopicPartition, i64>,
    ) {
        let moved = |(partition, &tenure): (&TopicPartition, &Tenure)| {
            let old = self.staying(partition, tenure)?;
            let start =
                FetchPosition::at(*offsets.get(partition).ok_or_else(|| not_owned(partition))?);
            let mut lane = Lane::new(partition.clone(), old.topic_id, start, old.end);
            (lane.is_paused, lane.is_seeking) = (old.is_paused, true);
            Ok(lane)
        };
        let lanes = match sought.iter().map(moved).collect::<Result<Vec<_>, _>>() {
            Ok(lanes) => lanes,
            Err(problem) => return self.reply(command_id, Err(problem)),
        };
        self.remove_lanes(&sought.values().copied().collect());
        self.seeking = Some(Seeking {
            command_id,
            tenures: lanes.into_iter().map(|it| self.add_lane(it)).collect(),
            deadline: now + REPLY_PATIENCE,
        });
    }

    pub(super) fn advance_seek(&mut self, now: Instant) {
        let Some(seeking) = &self.seeking else {
            return;
        };
        let mut lanes = seeking.tenures.iter().filter_map(|it| self.lanes.get(it));
        if !lanes.any(|lane| self.must_commit(lane)) {
            self.end_seek(Ok(()));
        } else if now >= seeking.deadline {
            let cause = self.commits.last_failure.as_deref().unwrap_or("no answer");
            self.end_seek(Err(Reason::CommitFailed.because(format!(
                "reading goes on from the new place, but its commit is still being retried: {cause}"
            ))));
        }
    }

    pub(super) fn fail_seek_of(&mut self, lost: &BTreeSet<Tenure>) {
        if (self.seeking.as_ref()).is_some_and(|it| !it.tenures.is_disjoint(lost)) {
            let message = "a partition was taken away before its new place was committed";
            self.end_seek(Err(Reason::PartitionsLost.because(message)));
        }
    }

    fn end_seek(&mut self, outcome: Result<(), Problem>) {
        if let Some(seeking) = self.seeking.take() {
            self.reply(seeking.command_id, outcome);
            for tenure in seeking.tenures {
                self.steer(tenure, |lane| lane.is_seeking = false);
            }
        }
    }
}
