//! Keeps sessions with different filters out of one group, where each would commit past records
//! that the other wants.
//!
//! Another client's commit cannot show a filter. A filtered session goes on from one only where the
//! group is known to have had its filter for that topic.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{
    ADMIN_TIMEOUT, CommitMetadata, is_by_topicwire,
    log::{self, LogEntry},
};
use crate::{
    kafka::{Admin, Readers},
    model::{FilterHash, Problem, Reason, StoredOffset, StoredOffsets, TopicName, TopicPartition},
};

/// A session's filter, as its group sees it.
pub struct GroupFilter {
    pub hash: Option<FilterHash>,
    replaces: bool,
    admin: Admin,
    readers: Readers,
    /// The topics for which the session has seen that the group has its filter.
    confirmed: Mutex<BTreeSet<TopicName>>,
}

/// What a commit says of its group's filter.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shown {
    Filter(Option<FilterHash>),
    /// Another client made it, or a reset that had no filter to keep.
    Unknown,
    /// A retry topic is not filtered.
    RetryTopic,
}

impl Shown {
    fn by(stored: &StoredOffset) -> Self {
        let metadata = CommitMetadata::read(&stored.metadata);
        if metadata.notes.retry_backlog.is_some() {
            Self::RetryTopic
        } else if !is_by_topicwire(stored) || metadata.filter.is_none() && metadata.reset.is_some()
        {
            Self::Unknown
        } else {
            Self::Filter(metadata.filter)
        }
    }
}

impl GroupFilter {
    pub fn new(hash: Option<FilterHash>, replaces: bool, admin: &Admin, readers: &Readers) -> Self {
        Self {
            hash,
            replaces,
            admin: admin.clone(),
            readers: readers.clone(),
            confirmed: Mutex::default(),
        }
    }

    /// Whether a session that goes on from this commit must replace it at once, to store its filter.
    pub fn is_missing_from(&self, stored: &StoredOffset) -> bool {
        match Shown::by(stored) {
            Shown::Filter(theirs) => theirs != self.hash,
            Shown::Unknown => self.hash.is_some(),
            Shown::RetryTopic => false,
        }
    }

    /// What a session that goes on from this commit is told.
    pub fn notice(&self, partition: &TopicPartition, stored: &StoredOffset) -> Option<Problem> {
        (!self.replaces && self.is_missing_from(stored)).then(|| {
            Reason::NativeConsumer.because(format!(
                "another client has committed {partition} for this filtered group; the session \
                 goes on from its offset of {}, and does not get what that client has passed",
                stored.position.offset
            ))
        })
    }

    /// Refuses a session that must not read `partitions`. `commits` are all of the group's.
    pub async fn check(
        &self,
        group: &str,
        commits: &StoredOffsets,
        partitions: &[TopicPartition],
    ) -> Result<(), Problem> {
        if self.replaces {
            return Ok(());
        }
        let own = partitions.iter();
        self.refuse_other_filters(group, own.filter_map(|name| commits.get_key_value(name)))?;
        if self.hash.is_none() {
            return Ok(());
        }
        let topics = BTreeSet::from_iter(partitions.iter().map(|partition| &partition.topic));
        let of_topics = || (commits.iter()).filter(|(name, _)| topics.contains(&name.topic));
        let ours = of_topics().filter(|(_, stored)| self.is_confirmed_by(Shown::by(stored)));
        (self.confirmed.lock()).extend(ours.map(|(partition, _)| partition.topic.clone()));
        let doubtful = self.unconfirmed(of_topics());
        if !doubtful.is_empty() {
            let logged = self.confirmed_by_log(group, doubtful.into_keys().collect());
            let logged = logged.await?;
            self.confirmed.lock().extend(logged);
        }
        self.refuse_unconfirmed(group, of_topics())
    }

    /// For topics in which the session began where there was no commit. Its own commits are among
    /// these by now, so they prove nothing.
    pub fn check_after_commit<'a>(
        &self,
        group: &str,
        commits: impl Iterator<Item = (&'a TopicPartition, &'a StoredOffset)> + Clone,
    ) -> Result<(), Problem> {
        if self.replaces {
            return Ok(());
        }
        self.refuse_other_filters(group, commits.clone())?;
        self.refuse_unconfirmed(group, commits.clone())?;
        (self.confirmed.lock()).extend(commits.map(|(partition, _)| partition.topic.clone()));
        Ok(())
    }

    fn is_confirmed_by(&self, shown: Shown) -> bool {
        shown == Shown::Filter(self.hash) || shown == Shown::RetryTopic
    }

    fn refuse_other_filters<'a>(
        &self,
        group: &str,
        commits: impl Iterator<Item = (&'a TopicPartition, &'a StoredOffset)>,
    ) -> Result<(), Problem> {
        for (partition, stored) in commits {
            let difference = match (Shown::by(stored), self.hash) {
                (Shown::Filter(None), Some(_)) => "without a filter, and this session has one",
                (Shown::Filter(Some(_)), None) => "with a filter, and this session has none",
                (Shown::Filter(theirs), ours) if theirs != ours => {
                    "with another filter than this session's"
                }
                _ => continue,
            };
            return Err(conflict(group, partition, difference));
        }
        Ok(())
    }

    fn refuse_unconfirmed<'a>(
        &self,
        group: &str,
        commits: impl Iterator<Item = (&'a TopicPartition, &'a StoredOffset)>,
    ) -> Result<(), Problem> {
        let difference = "without a filter, and is not known to have had this session's";
        (self.unconfirmed(commits).pop_first()).map_or(Ok(()), |(_, partition)| {
            Err(conflict(group, partition, difference))
        })
    }

    /// The topics where another client's commit keeps a filtered session out, each with a partition
    /// that has one.
    fn unconfirmed<'a>(
        &self,
        commits: impl Iterator<Item = (&'a TopicPartition, &'a StoredOffset)>,
    ) -> BTreeMap<TopicName, &'a TopicPartition> {
        let confirmed = self.confirmed.lock();
        commits
            .filter(|(_, stored)| self.hash.is_some() && Shown::by(stored) == Shown::Unknown)
            .filter(|(partition, _)| !confirmed.contains(&partition.topic))
            .map(|(partition, _)| (partition.topic.clone(), partition))
            .collect()
    }

    /// Those of `topics` whose last commit by a session had this filter, with no deletion since.
    async fn confirmed_by_log(
        &self,
        group: &str,
        topics: BTreeSet<TopicName>,
    ) -> Result<Vec<TopicName>, Problem> {
        let verdict = |entry| match entry {
            LogEntry::OffsetDeleted(partition) => Some((partition.topic, false)),
            LogEntry::Commit(commit) => {
                let shown = Shown::by(&StoredOffset {
                    position: commit.position,
                    metadata: commit.metadata.into_bytes(),
                });
                (shown != Shown::Unknown)
                    .then(|| (commit.partition.topic, self.is_confirmed_by(shown)))
            }
            _ => None,
        };
        let deadline = Instant::now() + ADMIN_TIMEOUT;
        let (admin, readers) = (&self.admin, &self.readers);
        let search = log::find_last(admin, readers, group, topics, verdict, deadline);
        let found = timeout_at(deadline, search).await;
        let slow = |_| Err(Reason::KafkaUnavailable.because("it was not read in time"));
        match found.unwrap_or_else(slow) {
            Ok(found) => Ok((found.into_iter())
                .filter_map(|(topic, is_confirmed)| is_confirmed.then_some(topic))
                .collect()),
            Err(problem) if problem.reason == Reason::KafkaUnavailable => {
                Err(problem.reason.because(format!(
                    "only the offsets log can show whether group {group:?} had this filter, and \
                     `replace_filter` does without it: {problem}"
                )))
            }
            // Some clusters hide the log.
            Err(_) => Ok(Vec::new()),
        }
    }
}

fn conflict(group: &str, partition: &TopicPartition, difference: &str) -> Problem {
    Reason::FilterConflict.because(format!(
        "group {group:?} reads {partition} {difference}, so they would lose each other's records; \
         use another group, or set `replace_filter` to change the group's"
    ))
}
