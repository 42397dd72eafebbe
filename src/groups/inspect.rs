//! Listing, describing and locating groups.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    CommitMetadata, Groups, Progress, broadcast,
    description::{describe_existing, unreadable_members},
    group_pause, is_by_topicwire, log, pauses_of,
    retry::retry_until,
};
use crate::kafka::require_all;
use crate::model::{
    AclFilter, Broker, GroupDescription, ListedGroup, PauseChange, Problem, Protocol, Reason,
    StoredOffsets, TopicPartition, offsets_partition,
};

/// A long offsets log is read in the background, and its times are unknown meanwhile.
const ACTIVITY_TIMEOUT: Duration = Duration::from_secs(2);
const WATERMARKS_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Listing {
    /// Sorted by id.
    pub groups: Vec<ListedGroup>,
    /// One for each broker whose groups are missing.
    pub problems: Vec<Problem>,
}

impl Listing {
    pub fn find(&self, id: &str) -> Option<&ListedGroup> {
        let at = self
            .groups
            .binary_search_by(|group| group.id.as_str().cmp(id));
        self.groups.get(at.ok()?)
    }

    /// Set if a broker's groups are missing.
    pub fn gap(&self) -> Option<&Problem> {
        self.problems.last()
    }
}

pub struct Summary {
    pub group: ListedGroup,
    pub broadcast: bool,
    pub last_active_ms: Option<i64>,
    pub sweep_rule: Option<String>,
}

pub struct Details {
    pub summary: Summary,
    pub description: GroupDescription,
    pub committed: StoredOffsets,
    /// The partitions that have waiting retries.
    pub retries: Vec<(TopicPartition, Progress)>,
    pub pauses: Vec<(TopicPartition, Arc<PauseChange>)>,
    pub problems: Vec<Problem>,
}

impl Details {
    pub fn restrict(&mut self, topics: &AclFilter) {
        self.committed
            .retain(|partition, _| topics.admits(&partition.topic));
        self.retries
            .retain(|(partition, _)| topics.admits(&partition.topic));
        self.pauses
            .retain(|(partition, _)| topics.admits(&partition.topic));
        self.description
            .members
            .iter_mut()
            .for_each(|member| member.restrict(topics));
    }
}

pub struct Location {
    pub partition: i32,
    pub partition_count: i32,
    pub coordinator: Option<Broker>,
}

impl Groups {
    pub async fn list(&self, deadline: Instant) -> Result<Listing, Problem> {
        let attempt = |deadline| async move {
            let (mut groups, errors) = self.admin.list_groups(deadline).await?;
            let problems = Vec::from_iter(errors.into_iter().map(|error| {
                let message = format!("a broker did not list its groups: {error}");
                Problem::from(error.fault.because(message))
            }));
            if let Some(problem) = problems.first().filter(|_| groups.is_empty()) {
                return Err(problem.clone());
            }
            // Two brokers list a group while it moves. Believe the one that shows it in use.
            groups.sort_by(|a, b| {
                (&a.id, a.state.has_no_members()).cmp(&(&b.id, b.state.has_no_members()))
            });
            groups.dedup_by(|a, b| a.id == b.id);
            Ok(Listing { groups, problems })
        };
        retry_until(deadline, attempt).await
    }

    /// Brings the times in the next summaries up to date, if that is quick.
    pub async fn refresh_times(&self, deadline: Instant) {
        let deadline = deadline.min(Instant::now() + ACTIVITY_TIMEOUT);
        self.activity.catch_up(None, deadline).await.ok();
    }

    pub fn summarize(&self, group: ListedGroup) -> Summary {
        let last = self.activity.last_known(&group.id).ok().flatten();
        Summary {
            broadcast: broadcast::is_generated(&group.id),
            last_active_ms: last.map(|last| last.time_ms),
            sweep_rule: self
                .sweep_config
                .rule_for(&group.id)
                .map(ToString::to_string),
            group,
        }
    }

    pub async fn describe(&self, id: &str, deadline: Instant) -> Result<Details, Problem> {
        let description = describe_existing(&self.admin, id, deadline).await?;
        let mut problems = unreadable_members(&description);
        let committed = self.offsets_of(id, description.protocol, deadline).await?;
        let (retries, ()) = tokio::join!(
            self.waiting_retries(&committed, deadline),
            self.refresh_times(deadline)
        );
        let retries = retries
            .map_err(|problem| problems.push(problem))
            .unwrap_or_default();
        let summary = self.summarize(ListedGroup {
            id: id.to_owned(),
            state: description.state,
            protocol: description.protocol,
        });
        let (of_group, now_ms) = (
            group_pause(committed.values()),
            Timestamp::now().as_millisecond(),
        );
        let ours = committed
            .iter()
            .filter(|(_, stored)| is_by_topicwire(stored));
        let pauses = ours.filter_map(|(partition, stored)| {
            let pauses = pauses_of(Some(stored), of_group.as_ref());
            Some((partition.clone(), pauses.in_force(now_ms)?.clone()))
        });
        Ok(Details {
            pauses: pauses.collect(),
            summary,
            description,
            committed,
            retries,
            problems,
        })
    }

    async fn waiting_retries(
        &self,
        committed: &StoredOffsets,
        deadline: Instant,
    ) -> Result<Vec<(TopicPartition, Progress)>, Problem> {
        let of_retry_topic = committed.iter().filter_map(|(partition, stored)| {
            let backlog = CommitMetadata::read(&stored.metadata).notes.retry_backlog?;
            backlog.next_due_ms.map(|_| partition.clone())
        });
        let of_retry_topic = Vec::from_iter(of_retry_topic);
        let deadline = deadline.min(Instant::now() + WATERMARKS_TIMEOUT);
        let logs = self.admin.watermarks(&of_retry_topic, deadline).await;
        let logs = require_all(&of_retry_topic, logs).map_err(|error| {
            Reason::KafkaUnavailable.because(format!("the waiting retries are unknown: {error}"))
        })?;
        let now_ms = Timestamp::now().as_millisecond();
        let waiting = committed.iter().filter_map(|(partition, stored)| {
            let high_watermark = logs.get(partition).map(|log| log.high_watermark);
            let progress = Progress::of(stored, high_watermark, now_ms);
            (progress.waiting > 0).then(|| (partition.clone(), progress))
        });
        Ok(waiting.collect())
    }

    /// A share group's start offsets stand for its commits.
    pub(super) async fn offsets_of(
        &self,
        id: &str,
        protocol: Protocol,
        deadline: Instant,
    ) -> Result<StoredOffsets, Problem> {
        if protocol != Protocol::Share {
            return self.committed(id, deadline).await;
        }
        let offsets = retry_until(deadline, |deadline| self.admin.share_offsets(id, deadline));
        let offsets = offsets.await?.into_iter();
        Ok(offsets
            .map(|(partition, offset)| (partition, offset.into()))
            .collect())
    }

    pub async fn committed(&self, id: &str, deadline: Instant) -> Result<StoredOffsets, Problem> {
        retry_until(deadline, |deadline| {
            self.admin.committed_so_far(id, deadline)
        })
        .await
    }

    pub async fn locate(&self, id: &str, deadline: Instant) -> Result<Location, Problem> {
        let mut leaders = self.log_leaders(deadline).await?;
        let partition_count = leaders.len() as i32;
        let partition = offsets_partition(id, partition_count);
        let coordinator = leaders.swap_remove(partition as usize);
        Ok(Location {
            partition,
            partition_count,
            coordinator,
        })
    }

    pub(super) async fn log_leaders(
        &self,
        deadline: Instant,
    ) -> Result<Vec<Option<Broker>>, Problem> {
        let attempt = |deadline| async move {
            match log::leaders(&self.admin, deadline).await {
                Err(problem) if problem.reason == Reason::TopicNotFound => {
                    // Kafka creates the log when it is first asked for any group's coordinator.
                    self.admin.coordinator("topicwire", deadline).await?;
                    Err(Reason::KafkaUnavailable.because(problem.message))
                }
                leaders => leaders,
            }
        };
        retry_until(deadline, attempt).await
    }
}
