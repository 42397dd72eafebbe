//! Finds a group's last reset or deletion in the offsets log, and what came before it. No I/O.
//!
//! Compaction removes a key's records oldest first. So the record that is left before another is
//! the one that came just before it, and a key's first record hides others only after a gap in the
//! log's offsets.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::decode::{Commit, LogEntry};
use crate::{
    groups::metadata::{CommitMetadata, is_by_topicwire},
    model::{FetchPosition, StoredOffset, TopicPartition},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationKind {
    /// With the number of its partitions.
    Reset(usize),
    OutsideCommit,
    Deletion,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    pub kind: OperationKind,
    pub time_ms: i64,
    pub before: BTreeMap<TopicPartition, Before>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Before {
    Commit(StoredOffset),
    NoCommit,
    /// Compaction may have removed it.
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
pub enum LastOperation {
    Found(Operation),
    Never,
    Unknown,
}

#[derive(Default)]
pub struct OperationFinder {
    next_offset: i64,
    /// Where the log's last gap ends.
    gap_end: Option<i64>,
    /// Unset for an offset that is deleted.
    commits: HashMap<TopicPartition, Option<StoredOffset>>,
    /// The members of a classic group, once the log shows that it has had any.
    classic_members: Option<usize>,
    consumer_members: HashSet<String>,
    /// With the log offset of its last record.
    last: Option<(Operation, i64)>,
    /// A later operation may be among the removed records.
    is_doubtful: bool,
}

impl OperationFinder {
    /// Call it for every record of the log's partition, with its entry if it is of the group.
    pub fn add(&mut self, offset: i64, time_ms: i64, entry: Option<LogEntry>) {
        if std::mem::replace(&mut self.next_offset, offset + 1) != offset {
            self.gap_end = Some(offset);
        }
        match entry {
            Some(LogEntry::Commit(commit)) => self.on_commit(offset, commit),
            Some(LogEntry::OffsetDeleted(partition)) => {
                let before = self.replace(&partition, None);
                self.note(
                    OperationKind::Deletion,
                    (offset, time_ms),
                    partition,
                    before,
                );
            }
            Some(LogEntry::Generation(generation)) => {
                self.classic_members = (generation.number > 0).then_some(generation.members.len());
            }
            Some(LogEntry::GroupDeleted(_)) => self.classic_members = None,
            Some(LogEntry::MemberChanged(member)) => drop(self.consumer_members.insert(member.id)),
            Some(LogEntry::MemberLeft(id)) => drop(self.consumer_members.remove(&id)),
            Some(LogEntry::Undecoded { .. }) | None => {}
        }
    }

    pub fn finish(self) -> LastOperation {
        let is_whole = |operation: &Operation| {
            !matches!(operation.kind, OperationKind::Reset(count) if operation.before.len() < count)
                && !operation
                    .before
                    .values()
                    .any(|before| *before == Before::Unknown)
        };
        match self.last {
            Some((operation, _)) if is_whole(&operation) && !self.is_doubtful => {
                LastOperation::Found(operation)
            }
            None if self.gap_end.is_none() => LastOperation::Never,
            _ => LastOperation::Unknown,
        }
    }

    fn replace(&mut self, partition: &TopicPartition, new: Option<StoredOffset>) -> Before {
        match self.commits.insert(partition.clone(), new) {
            Some(old) => old.map_or(Before::NoCommit, Before::Commit),
            None if self.gap_end.is_none() => Before::NoCommit,
            None => {
                self.is_doubtful |=
                    (self.last.as_ref()).is_some_and(|&(_, end)| self.gap_end > Some(end));
                Before::Unknown
            }
        }
    }

    fn on_commit(&mut self, offset: i64, commit: Commit) {
        let stored = StoredOffset {
            position: commit.position,
            metadata: commit.metadata.into_bytes(),
        };
        let metadata = CommitMetadata::read(&stored.metadata);
        let is_ours = is_by_topicwire(&stored);
        let before = self.replace(&commit.partition, Some(stored));
        let earlier = match &before {
            Before::Commit(earlier) => Some(earlier),
            _ => None,
        };
        let Some(mark) = metadata.reset else {
            let is_empty = self.classic_members == Some(0) && self.consumer_members.is_empty();
            // Ours that move nothing are pauses, or the first offsets of a session that is opening.
            let has_moved =
                earlier.is_some_and(|earlier| earlier.position.offset != commit.position.offset);
            if is_empty && metadata.liveness_sequence.is_none() && (!is_ours || has_moved) {
                self.note(
                    OperationKind::OutsideCommit,
                    (offset, commit.commit_ms),
                    commit.partition,
                    before,
                );
            }
            return;
        };
        // A pause writes a stopped group's commits again, with their marks.
        let is_repeated = match earlier {
            Some(earlier) => CommitMetadata::read(&earlier.metadata).reset == Some(mark),
            None => (self.last.as_ref())
                .is_some_and(|(last, _)| before == Before::Unknown && last.time_ms > mark.at_ms),
        };
        let before = match (before, mark.old_offset) {
            _ if is_repeated => return,
            (Before::Unknown, None) => Before::NoCommit,
            (Before::Unknown, Some(old)) => Before::Commit(
                CommitMetadata::of_topic(metadata.topic_id)
                    .into_stored_offset(FetchPosition::at(old)),
            ),
            (known, _) => known,
        };
        self.note(
            OperationKind::Reset(mark.count),
            (offset, mark.at_ms),
            commit.partition,
            before,
        );
    }

    fn note(
        &mut self,
        kind: OperationKind,
        (offset, time_ms): (i64, i64),
        partition: TopicPartition,
        before: Before,
    ) {
        // Kafka writes the records of one request together.
        let is_same = |(last, end): &(Operation, i64)| {
            let is_next = offset == end + 1 && !last.before.contains_key(&partition);
            last.kind == kind
                && (last.time_ms == time_ms
                    || is_next
                        && last.time_ms.abs_diff(time_ms) < 100
                        && !matches!(kind, OperationKind::Reset(_)))
        };
        let mut operation = match self.last.take().filter(is_same) {
            Some((operation, _)) => operation,
            None => {
                self.is_doubtful = false;
                Operation {
                    kind,
                    time_ms,
                    before: BTreeMap::new(),
                }
            }
        };
        operation.before.entry(partition).or_insert(before);
        self.last = Some((operation, offset));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each record is a partition, and a commit's offset and metadata or else a tombstone.
    type Log = [(i32, Option<(i64, &'static str)>)];

    /// The offsets to restore, after compaction has cleaned the first `cleaned` records.
    fn undone(log: &Log, cleaned: usize) -> Option<Vec<(i32, i64)>> {
        let mut finder = OperationFinder::default();
        for (at, &(index, commit)) in log.iter().enumerate() {
            if log[..cleaned]
                .iter()
                .skip(at + 1)
                .any(|later| later.0 == index)
            {
                continue;
            }
            let partition = TopicPartition::new("t", index);
            let entry = commit.map_or(
                LogEntry::OffsetDeleted(partition.clone()),
                |(offset, metadata)| {
                    let position = FetchPosition::at(offset);
                    LogEntry::Commit(Commit {
                        partition,
                        position,
                        metadata: metadata.into(),
                        commit_ms: 0,
                        expire_ms: None,
                    })
                },
            );
            finder.add(at as i64, 900, Some(entry));
        }
        let LastOperation::Found(operation) = finder.finish() else {
            return None;
        };
        let offset = |(partition, before): (TopicPartition, _)| match before {
            Before::Commit(stored) => (partition.index, stored.position.offset),
            other => panic!("{other:?}"),
        };
        Some(operation.before.into_iter().map(offset).collect())
    }

    #[test]
    fn however_far_compaction_has_got_the_answer_is_right_or_unknown() {
        let start = [(0, Some((5, ""))), (1, Some((6, ""))), (0, Some((7, "")))];
        let reset = |index, metadata| (index, Some((0, metadata)));
        let both = [
            reset(0, "topicwire/1 reset=100:2:7"),
            reset(1, "topicwire/1 reset=100:2:6"),
        ];
        let one_by_one = [
            reset(0, "topicwire/1 reset=100:1:7"),
            reset(1, "topicwire/1 reset=200:1:6"),
        ];
        let goes_on = [(1, Some((3, "")))];
        for (rest, right, survives) in [
            (vec![(0, None), (1, None)], vec![(0, 7), (1, 6)], 3),
            (both.to_vec(), vec![(0, 7), (1, 6)], 5),
            ([&both[..], &goes_on].concat(), vec![(0, 7), (1, 6)], 5),
            ([&one_by_one[..], &goes_on].concat(), vec![(1, 6)], 5),
            (
                [&one_by_one[..], &[one_by_one[1], one_by_one[0]]].concat(),
                vec![(1, 6)],
                6,
            ),
        ] {
            let log = [&start[..], &rest].concat();
            for cleaned in 0..=log.len() {
                let found = undone(&log, cleaned);
                assert!(
                    found == Some(right.clone()) || found.is_none() && cleaned > survives,
                    "{log:?} {cleaned} {found:?}"
                );
            }
        }
    }
}
