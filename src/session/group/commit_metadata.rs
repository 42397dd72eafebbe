//! Fits the metadata of a session's commits into what the brokers take. Does no I/O.
//!
//! Invariant: no commit fails for good because of its metadata.

use std::time::Instant;

use super::commit_order::Offsets;
use crate::{
    groups::CommitMetadata,
    model::{ProgressMap, Reason, limits},
    session::{
        api::Notice,
        state::{Actions, Commit, NoticeLimiter},
    },
};

pub struct MetadataEncoder {
    /// In a transaction: the next owner would repeat the outputs of what a map leaves out.
    needs_whole_maps: bool,
    /// Kafka does not tell a client its `offset.metadata.max.bytes`, so each refusal lowers this.
    max_bytes: usize,
    /// In the last commit.
    largest: usize,
    notices: NoticeLimiter,
}

impl MetadataEncoder {
    pub fn new(needs_whole_maps: bool) -> Self {
        Self {
            needs_whole_maps,
            max_bytes: limits::COMMIT_METADATA_BYTES,
            largest: 0,
            notices: NoticeLimiter::default(),
        }
    }

    /// `common` has what is the same for every partition. Unset if a map must be whole, and is not.
    pub fn encode(
        &mut self,
        now: Instant,
        commits: Vec<Commit>,
        common: &CommitMetadata,
        actions: &mut Actions,
    ) -> Option<Offsets> {
        self.largest = 0;
        let encode = |commit: Commit| {
            let metadata = CommitMetadata {
                topic_id: commit.partition.topic_id,
                alive_ms: common.alive_ms.filter(|_| !commit.is_final),
                notes: commit.notes,
                pauses: commit.pauses,
                tenure: commit.tenure,
                ..*common
            };
            let with_map = |map: &ProgressMap| {
                metadata
                    .clone()
                    .with_map(commit.position, map, self.max_bytes)
            };
            let (mut stored, mut left_out) = with_map(&commit.progress);
            if self.needs_whole_maps && !commit.progress.is_verifiable(commit.partition.topic_id) {
                return None;
            } else if self.needs_whole_maps && !left_out.settled.is_empty() {
                let mut settled = commit.progress;
                let retries = std::mem::take(&mut settled.retries);
                (stored, left_out) =
                    Some(with_map(&settled)).filter(|(_, left_out)| left_out.is_empty())?;
                left_out.retries = retries;
            }
            self.largest = self.largest.max(stored.metadata.len());
            let partition = commit.partition.name;
            let reason = Reason::ProgressNotStored;
            if !left_out.is_empty() && (commit.is_final || self.notices.allow(now, reason)) {
                let retries: i64 = left_out
                    .retries
                    .iter()
                    .map(|(run, _)| run.end - run.start)
                    .sum();
                let problem = reason.because(format!(
                    "the progress of {partition} does not fit in {} bytes of commit metadata, so \
                     its next owner may repeat {} records, and forget the attempts and due times \
                     of {retries}",
                    self.max_bytes,
                    left_out.settled_count(),
                ));
                actions.notify(Notice::on_partition(
                    &partition,
                    Some(commit.position.offset),
                    problem,
                ));
            }
            Some((partition, stored))
        };
        commits.into_iter().map(encode).collect()
    }

    /// Kafka has refused the last commit for its size. Returns whether a smaller one can be made.
    pub fn shrink(&mut self) -> bool {
        self.max_bytes = self.largest * 3 / 4;
        self.largest > 0
    }
}
