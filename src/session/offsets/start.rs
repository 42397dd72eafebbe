//! Resolves the start offset of a newly assigned partition.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    decision::{Inputs, decide},
    range::end_offsets,
    recalled::Recalled,
};
use crate::{
    backoff::Backoff,
    groups::{
        CommitMetadata, GroupFilter, group_pause,
        own_topics::{RetryTopics, marks_retry_topic},
        pauses_of, progress_map,
    },
    kafka::{self, Admin, Fault},
    model::{
        FetchPosition, Isolation, OffsetSpec, Problem, ProgressMap, Reason, ResumeOffset,
        StoredOffset, StoredOffsets, TopicId, TopicIdPartition, TopicPartition,
    },
    session::{
        api::{End, MissingOffset, Notice},
        state::{StartOffset, TargetAssignment},
    },
    topics::Catalog,
};

/// After this long, the partitions that are resolved go ahead without the others.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(4);
/// Most transactions end sooner. The client hears of one that does not.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Resolved {
    pub starts: Vec<StartOffset>,
    /// The others wait because the group has a commit in an open transaction.
    pub waits_for_transaction: bool,
    /// Those that the partitions' commits mark. A commit without the mark must not replace one.
    pub retry_topics: RetryTopics,
}

pub struct StartOffsetResolver {
    pub admin: Admin,
    /// The group whose commits say where to begin. A broadcast's do not.
    pub group: Option<String>,
    /// Without `group`: a group from whose commits the session only reads.
    pub peeked_group: Option<String>,
    pub start: OffsetSpec,
    pub missing_offset: MissingOffset,
    pub start_offsets: BTreeMap<TopicPartition, ResumeOffset>,
    pub end: Option<End>,
    pub filter: Arc<GroupFilter>,
    pub isolation: Isolation,
    /// The cluster when the session opened. Other partitions begin at their first record.
    pub at_open: Arc<Catalog>,
}

impl StartOffsetResolver {
    /// Leaves out partitions that Kafka did not answer for in time. Without a commit, a retry topic
    /// begins at its first record.
    pub async fn resolve(
        &self,
        target: &TargetAssignment,
        recalled: &Recalled,
    ) -> Result<Resolved, Problem> {
        let began = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(20), RESOLVE_TIMEOUT);
        let mut open = target.clone();
        let mut starts = Vec::new();
        let mut retry_topics = RetryTopics::new();
        loop {
            let ((inputs, commits), waits_for_transaction) = match self
                .fetch_inputs(&open, recalled, began + RESOLVE_TIMEOUT)
                .await
            {
                Err(error) if error.is_permanent() => return Err(error.into()),
                Err(error) => (Default::default(), error.fault == Fault::OpenTransaction),
                Ok(inputs) => (inputs, false),
            };
            if let Some(group) = &self.group {
                let partitions = Vec::from_iter(inputs.iter().map(|it| it.partition.clone()));
                self.filter.check(group, &commits, &partitions).await?;
            }
            for inputs in inputs {
                let partition = inputs.partition.clone();
                let topic_id = inputs.topic_id;
                open.remove(&partition.with_id(topic_id));
                let mut start = decide(inputs, self.missing_offset, self.group.is_some())?;
                let commit = commits.get(&partition).filter(|_| self.group.is_some());
                if let Some(stored) = commit {
                    start.is_committed &= start.position.offset == stored.position.offset;
                    let tenure = recalled.tenure(&start.partition, stored);
                    // A notice says that the log is not what the last session read.
                    start.tenure = tenure.filter(|_| start.notice.is_none());
                }
                if commit.is_some_and(|stored| marks_retry_topic(stored, topic_id)) {
                    retry_topics.insert(partition.topic.clone(), topic_id);
                }
                if let Some(stored) = commit.filter(|stored| self.filter.is_missing_from(stored)) {
                    start.is_committed = false;
                    let offset = Some(stored.position.offset);
                    let problem = self.filter.notice(&partition, stored);
                    let notice = problem.map(|it| Notice::on_partition(&partition, offset, it));
                    start.notice = start.notice.or(notice);
                }
                starts.push(start);
            }
            let time_limit = if waits_for_transaction {
                TRANSACTION_TIMEOUT
            } else {
                RESOLVE_TIMEOUT
            };
            let pause = backoff.next_delay();
            if open.is_empty() || began.elapsed() + pause >= time_limit {
                return Ok(Resolved {
                    starts,
                    waits_for_transaction,
                    retry_topics,
                });
            }
            sleep(pause).await;
        }
    }

    /// Checks the offsets that a client has chosen in a Confirm, as it would check a commit. It leaves
    /// out those that Kafka did not answer for in time.
    pub async fn check_chosen(
        &self,
        chosen: BTreeMap<TopicIdPartition, ResumeOffset>,
    ) -> Result<Vec<StartOffset>, Problem> {
        let target = TargetAssignment::from_iter(chosen.keys().cloned());
        let offsets = chosen.into_iter().map(|(id, offset)| (id.name, offset));
        // Offset 0 is how a client says that it has stored nothing, so it raises no notice.
        let start_offsets = offsets.filter(|(_, it)| it.position.offset > 0).collect();
        let without_commits = Self {
            admin: self.admin.clone(),
            group: None,
            peeked_group: None,
            start: OffsetSpec::Earliest,
            missing_offset: MissingOffset::Start,
            start_offsets,
            end: None,
            filter: self.filter.clone(),
            isolation: self.isolation,
            at_open: self.at_open.clone(),
        };
        let resolved = without_commits
            .resolve(&target, &Recalled::default())
            .await?;
        Ok(resolved.starts)
    }

    pub async fn log_start_offset(&self, partition: TopicPartition) -> Option<FetchPosition> {
        let partitions = [partition];
        let deadline = Instant::now() + RESOLVE_TIMEOUT;
        let found =
            (self.admin).offsets_at(&partitions, OffsetSpec::Earliest, self.isolation, deadline);
        found.await.ok()?.into_values().next()
    }

    /// Also returns all commits of the group, or of the peeked one.
    async fn fetch_inputs(
        &self,
        target: &TargetAssignment,
        recalled: &Recalled,
        deadline: Instant,
    ) -> Result<(Vec<Inputs>, StoredOffsets), kafka::Error> {
        let partitions: Vec<_> = target.iter().map(|id| id.name.clone()).collect();
        // Before the ends, so that a commit is beyond them only if the log was truncated.
        let commits = self.commits(&partitions, deadline).await?;
        let resume = |id: &TopicIdPartition| {
            let mut stored = self.resume(&id.name, &commits)?;
            // It is then checked for a truncation as a commit would be.
            stored.position = recalled.position(id, &stored);
            Some((id.name.clone(), stored))
        };
        let resumes = StoredOffsets::from_iter(target.iter().filter_map(resume));
        // A new partition has no commit of its own to say that the group is paused.
        let of_group = group_pause(commits.values().filter(|_| self.group.is_some()));
        let admin = &self.admin;
        let at_time = async {
            let OffsetSpec::Time(_) = self.start else {
                return Ok(BTreeMap::new());
            };
            (admin.offsets_at(&partitions, self.start, self.isolation, deadline)).await
        };
        let (logs, at_time) = tokio::try_join!(admin.watermarks(&partitions, deadline), at_time)?;
        let earlier_epoch =
            |(partition, StoredOffset { position, .. }): (&TopicPartition, &StoredOffset)| {
                let current = logs.get(partition)?.leader_epoch?;
                let earlier = position.leader_epoch.filter(|&epoch| epoch < current)?;
                Some((partition.clone(), earlier))
            };
        let earlier_epochs = resumes.iter().filter_map(earlier_epoch).collect();
        let epoch_ends = admin.epoch_ends(&earlier_epochs, deadline).await?;
        let ends = end_offsets(admin, self.end.as_ref(), &logs, self.isolation, deadline).await?;
        let inputs = |&TopicIdPartition {
                          name: ref partition,
                          topic_id,
                      }| {
            let log = logs.get(partition)?;
            let at_open = (self.at_open.topic_of(partition))
                .filter(|topic| !recalled.retry_topics.contains(&topic.name));
            let resume = resumes.get(partition);
            Some(Inputs {
                partition: partition.clone(),
                topic_id,
                reappeared: recalled.reappeared.get(partition).copied(),
                existed_at_open: at_open.is_some_and(|then| !TopicId::differ(then.id, topic_id)),
                resume: resume.map(|stored| {
                    (
                        stored.position,
                        CommitMetadata::read(&stored.metadata).topic_id,
                    )
                }),
                progress: (commits.get(partition))
                    .map(|stored| self.progress(stored, topic_id))
                    .unwrap_or_default(),
                pauses: pauses_of(resume.filter(|_| self.group.is_some()), None),
                group_pause: of_group.clone(),
                was_in_outage: resume.is_some_and(|stored| {
                    (CommitMetadata::read(&stored.metadata).notes.circuit_open_ms).is_some()
                }),
                epoch_end: match earlier_epochs.contains_key(partition) {
                    true => *epoch_ends.get(partition)?,
                    false => None,
                },
                log: *log,
                end: *ends.get(partition)?,
                start: match self.start {
                    OffsetSpec::Earliest => log.log_start_offset,
                    OffsetSpec::Latest => log.end(self.isolation),
                    OffsetSpec::Time(_) => at_time.get(partition)?.offset,
                },
            })
        };
        let inputs = target.iter().filter_map(inputs).collect();
        Ok((inputs, commits))
    }

    /// In a group, it fails while one of `partitions` has a commit in an open transaction.
    async fn commits(
        &self,
        partitions: &[TopicPartition],
        deadline: Instant,
    ) -> Result<StoredOffsets, kafka::Error> {
        let admin = &self.admin;
        match (&self.group, &self.peeked_group) {
            (Some(group), _) => {
                let (mut all, stable) = tokio::try_join!(
                    admin.committed_so_far(group, deadline),
                    admin.committed(group, Some(partitions), deadline)
                )?;
                for partition in partitions {
                    all.remove(partition);
                }
                all.extend(stable);
                Ok(all)
            }
            (None, Some(peeked)) => admin.committed_so_far(peeked, deadline).await,
            (None, None) => Ok(StoredOffsets::new()),
        }
    }

    /// The client's own offset, or else the commit.
    fn resume(&self, partition: &TopicPartition, commits: &StoredOffsets) -> Option<StoredOffset> {
        let given = self.start_offsets.get(partition).map(|given| {
            CommitMetadata::of_topic(given.topic_id).into_stored_offset(given.position)
        });
        given.or_else(|| commits.get(partition).cloned())
    }

    fn progress(&self, commit: &StoredOffset, topic_id: Option<TopicId>) -> ProgressMap {
        let mut map = progress_map(commit, topic_id);
        // A peek shows a waiting record at once.
        if self.peeked_group.is_some() {
            map.retries.clear();
        }
        map
    }
}

pub fn delay_notice(partition: &TopicPartition, waits_for_transaction: bool) -> Notice {
    if waits_for_transaction {
        return Notice::general(Reason::TransactionOpen.because(
            "the group has a commit in a transaction that is still open; its new partitions \
             begin once the producer commits or aborts it, or it times out",
        ));
    }
    let message = format!("still waiting to learn where {partition} begins");
    Notice::on_partition(partition, None, Reason::KafkaUnavailable.because(message))
}
