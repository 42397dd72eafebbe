//! Plays an operator, who skips records and pauses partitions.

use std::{collections::BTreeSet, sync::Arc};

use super::{assignment::Stage, world::World};
use crate::{
    model::{LoggedRecord, Pause, PauseChange, TopicPartition},
    session::{RecordCommand, RecordStage},
};

impl World {
    /// Mostly a record near the commit, and sometimes an offset that has none.
    pub fn skip_some(&mut self, partition: &TopicPartition) {
        let log = &self.model.logs[partition];
        let offset = log.stored + self.rng.i64(0..3) * self.rng.i64(0..5);
        let first_from = |from| {
            log.between(from, log.end)
                .next()
                .map(|record| record.position)
        };
        let position =
            first_from(offset).filter(|found| found.offset == offset && offset >= log.first);
        let gap_start = if first_from(log.stored) == position {
            log.stored
        } else {
            offset
        };
        let command = RecordCommand {
            partition: partition.with_id(None),
            offset: Some(offset),
            logged: position.map(|position| LoggedRecord {
                position,
                gap_start,
            }),
            skip: Some("by an operator".into()),
        };
        let outcome = self.session.on_record_command(self.now, &command);
        let Some(assignment) = self.model.assignments.get_mut(partition) else {
            return assert_eq!(outcome, None);
        };
        let seen = assignment.seen.get_mut(&offset);
        let report = match outcome {
            Some(Ok(report)) => report,
            Some(Err(_)) => {
                self.model.happened.insert("a refused skip");
                return assert!(
                    seen.is_none_or(|seen| seen.stage == Stage::Settled),
                    "{offset} is pending"
                );
            }
            None => return assert!(assignment.answers_until.is_some() || assignment.is_seeking),
        };
        match seen {
            Some(seen) => assert_ne!(
                std::mem::replace(&mut seen.stage, Stage::Settled),
                Stage::Settled
            ),
            None => {
                assert!(
                    offset >= assignment.start && !assignment.inherited.settled.contains(&offset)
                );
                assignment.skipped.insert(offset);
                assignment.inherited.settle(offset..offset + 1);
            }
        }
        self.model.has_abandoned_deliveries |= report.stage == RecordStage::InFlight;
        self.model.log(partition).done.insert(offset);
        self.model.happened.insert(match report.stage {
            RecordStage::Unsent | RecordStage::Blocked => "a skip before sending",
            RecordStage::Waiting => "a skip in the queue",
            RecordStage::InFlight => "a skip in flight",
            RecordStage::Backoff => "a skip in backoff",
            RecordStage::Forwarding => "a skip of a dead letter",
        });
    }

    /// With no partition, the whole group. Some pauses end by themselves.
    pub fn set_operator_pause(&mut self, partition: Option<&TopicPartition>, is_paused: bool) {
        let now_ms = self.model.clock.millis_at(self.now);
        self.model.last_pause_ms = now_ms.max(self.model.last_pause_ms + 1);
        let stored = self
            .model
            .logs
            .values()
            .flat_map(|log| log.pauses.changes());
        let at_ms = stored
            .map(|change| change.at_ms + 1)
            .fold(self.model.last_pause_ms, i64::max);
        self.model.last_pause_ms = at_ms;
        let end_ms = self.rng.bool().then(|| now_ms + self.rng.i64(1..3000));
        let pause = is_paused.then(|| Pause {
            caller: "ops".into(),
            reason: String::new(),
            end_ms,
        });
        let change = Arc::new(PauseChange {
            at_ms,
            is_for_group: partition.is_none(),
            pause,
        });
        let listed = BTreeSet::from_iter(partition.cloned());
        self.session.set_operator_pause(self.now, &change, &listed);
        if change.is_for_group {
            self.model.group_pause = Some(change.clone());
        }
        for (name, assignment) in &mut self.model.assignments {
            if assignment.answers_until.is_none() && partition.is_none_or(|listed| listed == name) {
                assignment.pauses.merge(&change);
            }
        }
    }

    pub fn resume_if_paused(&mut self) {
        let now_ms = self.model.clock.millis_at(self.now);
        if (self.model.assignments.values()).any(|owned| owned.pauses.in_force(now_ms).is_some()) {
            self.set_operator_pause(None, false);
        }
    }
}
