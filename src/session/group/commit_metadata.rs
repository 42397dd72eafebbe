//! Fits the metadata of a session's commits into what the brokers take. Does no I/O.
//!
//! Invariant: no commit fails for good because of its metadata.

use std::time::Instant;

use super::commit_order::Offsets;
use crate::{
    groups::CommitMetadata,
    model::{Reason, limits},
    session::{
        api::Notice,
        state::{Actions, Commit, NoticeLimiter},
    },
};

pub struct MetadataEncoder {
    /// Kafka does not tell a client its `offset.metadata.max.bytes`, so each refusal lowers this.
    max_bytes: usize,
    /// In the last commit.
    largest: usize,
    notices: NoticeLimiter,
}

impl MetadataEncoder {
    pub fn new() -> Self {
        Self {
            max_bytes: limits::COMMIT_METADATA_BYTES,
            largest: 0,
            notices: NoticeLimiter::default(),
        }
    }

    /// `common` has what is the same for every partition.
    pub fn encode(
        &mut self,
        now: Instant,
        commits: Vec<Commit>,
        common: &CommitMetadata,
        actions: &mut Actions,
    ) -> Offsets {
        self.largest = 0;
        let encode = |commit: Commit| {
            let metadata = CommitMetadata {
                topic_id: commit.partition.topic_id,
                alive_ms: common.alive_ms.filter(|_| !commit.is_final),
                notes: commit.notes,
                pauses: commit.pauses,
                ..*common
            };
            let (stored, left_out) =
                metadata.with_map(commit.position, &commit.progress, self.max_bytes);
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
            (partition, stored)
        };
        commits.into_iter().map(encode).collect()
    }

    /// Kafka has refused the last commit for its size. Returns whether a smaller one can be made.
    pub fn shrink(&mut self) -> bool {
        self.max_bytes = self.largest * 3 / 4;
        self.largest > 0
    }
}
