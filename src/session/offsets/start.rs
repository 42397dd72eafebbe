//! Resolves the start offset of a newly assigned partition.
//!
//! Invariant: a stored offset is used only inside the log of the topic that it was read from.
//! Otherwise reading begins where the log was truncated, or else at its start, with a notice.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::range::end_offsets;
use crate::{
    backoff::Backoff,
    groups::{
        CommitMetadata, GroupFilter, group_pause,
        own_topics::{RetryTopics, marks_retry_topic},
        pauses_of, progress_map,
    },
    kafka::{self, Admin, Fault, Watermarks},
    model::{
        FetchPosition, Isolation, OffsetSpec, PauseChange, Pauses, Problem, ProgressMap, Reason,
        ResumeOffset, StoredOffset, TopicId, TopicIdPartition, TopicName, TopicPartition,
    },
    session::{
        api::{End, MissingOffset, Notice},
        state::{StartOffset, TargetAssignment},
        subscription::Reappeared,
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

#[derive(Clone)]
pub struct StartOffsetResolver {
    pub admin: Admin,
    /// The group whose commits say where to begin. A broadcast's do not.
    pub group: Option<String>,
    pub start: OffsetSpec,
    pub missing_offset: MissingOffset,
    pub start_offsets: BTreeMap<TopicPartition, ResumeOffset>,
    pub end: Option<End>,
    pub filter: GroupFilter,
    pub isolation: Isolation,
    /// They begin at their first record.
    pub retry_topics: BTreeSet<TopicName>,
    /// The cluster when the session opened. Other partitions begin at their first record.
    pub at_open: Arc<Catalog>,
}

/// What is known of one partition.
#[derive(Clone, Debug)]
struct Inputs {
    partition: TopicPartition,
    topic_id: Option<TopicId>,
    /// Its topic was missing under this session.
    reappeared: Option<Reappeared>,
    existed_at_open: bool,
    is_of_retry_topic: bool,
    /// The group's commit or the client's own offset, and the topic that it was read from.
    resume: Option<(FetchPosition, Option<TopicId>)>,
    progress: ProgressMap,
    pauses: Pauses,
    group_pause: Option<Arc<PauseChange>>,
    /// Where the leader epoch of `resume` ends in the log, if that epoch is over.
    epoch_end: Option<FetchPosition>,
    log: Watermarks,
    /// Where the session is caught up, or stops.
    end: i64,
    /// The group's commit was made under another filter, or under none.
    filter_conflict: Option<Problem>,
    /// Where the session's `start` is.
    start: i64,
}

impl StartOffsetResolver {
    /// Leaves out partitions that Kafka did not answer for in time.
    pub async fn resolve(
        &self,
        target: &TargetAssignment,
        reappeared: &BTreeMap<TopicPartition, Reappeared>,
    ) -> Result<Resolved, Problem> {
        let began = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(20), RESOLVE_TIMEOUT);
        let mut open = target.clone();
        let mut starts = Vec::new();
        let mut retry_topics = RetryTopics::new();
        loop {
            let (inputs, waits_for_transaction) = match self
                .fetch_inputs(&open, reappeared, began + RESOLVE_TIMEOUT)
                .await
            {
                Err(error) if error.is_permanent() => return Err(error.into()),
                Err(error) => (Vec::new(), error.fault == Fault::OpenTransaction),
                Ok(inputs) => (inputs, false),
            };
            for inputs in inputs {
                open.remove(&inputs.partition.with_id(inputs.topic_id));
                if inputs.is_of_retry_topic {
                    retry_topics.insert(inputs.partition.topic.clone(), inputs.topic_id);
                }
                let conflict = inputs.filter_conflict.clone();
                let mut start = decide(inputs, self.missing_offset, self.group.is_some())?;
                match conflict {
                    Some(conflict) if !self.filter.replaces => return Err(conflict),
                    // So that its own filter is stored at once.
                    Some(_) => start.is_committed = false,
                    None => {}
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

    pub async fn log_start_offset(&self, partition: TopicPartition) -> Option<FetchPosition> {
        let partitions = [partition];
        let deadline = Instant::now() + RESOLVE_TIMEOUT;
        let found =
            (self.admin).offsets_at(&partitions, OffsetSpec::Earliest, self.isolation, deadline);
        found.await.ok()?.into_values().next()
    }

    async fn fetch_inputs(
        &self,
        target: &TargetAssignment,
        reappeared: &BTreeMap<TopicPartition, Reappeared>,
        deadline: Instant,
    ) -> Result<Vec<Inputs>, kafka::Error> {
        let partitions: Vec<_> = target.iter().map(|id| id.name.clone()).collect();
        // Before the ends, so that a commit is beyond them only if the log was truncated.
        let (resumes, of_group) = tokio::try_join!(
            self.resumes(&partitions, deadline),
            self.group_pause(deadline)
        )?;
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
                .filter(|topic| !self.retry_topics.contains(&topic.name));
            let resume = resumes.get(partition);
            Some(Inputs {
                partition: partition.clone(),
                topic_id,
                reappeared: reappeared.get(partition).copied(),
                existed_at_open: at_open.is_some_and(|then| !TopicId::differ(then.id, topic_id)),
                is_of_retry_topic: resume.is_some_and(|stored| marks_retry_topic(stored, topic_id)),
                resume: resume.map(|stored| {
                    (
                        stored.position,
                        CommitMetadata::read(&stored.metadata).topic_id,
                    )
                }),
                progress: resume
                    .map(|stored| progress_map(stored, topic_id))
                    .unwrap_or_default(),
                pauses: pauses_of(resume, None),
                group_pause: of_group.clone(),
                epoch_end: match earlier_epochs.contains_key(partition) {
                    true => *epoch_ends.get(partition)?,
                    false => None,
                },
                log: *log,
                end: *ends.get(partition)?,
                filter_conflict: (self.group.as_ref().zip(resume))
                    .and_then(|(group, stored)| self.filter.conflict(group, partition, stored)),
                start: match self.start {
                    OffsetSpec::Earliest => log.log_start_offset,
                    OffsetSpec::Latest => log.end(self.isolation),
                    OffsetSpec::Time(_) => at_time.get(partition)?.offset,
                },
            })
        };
        Ok(target.iter().filter_map(inputs).collect())
    }

    /// A new partition has no commit of its own to say that the group is paused.
    async fn group_pause(
        &self,
        deadline: Instant,
    ) -> Result<Option<Arc<PauseChange>>, kafka::Error> {
        let Some(group) = &self.group else {
            return Ok(None);
        };
        Ok(group_pause(
            self.admin.committed_so_far(group, deadline).await?.values(),
        ))
    }

    async fn resumes(
        &self,
        partitions: &[TopicPartition],
        deadline: Instant,
    ) -> Result<BTreeMap<TopicPartition, StoredOffset>, kafka::Error> {
        let Some(group) = &self.group else {
            let given = |partition: &TopicPartition| {
                let resume = self.start_offsets.get(partition)?;
                let metadata = CommitMetadata::of_topic(resume.topic_id);
                Some((
                    partition.clone(),
                    metadata.into_stored_offset(resume.position),
                ))
            };
            return Ok(partitions.iter().filter_map(given).collect());
        };
        (self.admin.committed(group, Some(partitions), deadline)).await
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

fn decide(inputs: Inputs, missing: MissingOffset, in_group: bool) -> Result<StartOffset, Problem> {
    let partition = &inputs.partition;
    let log = inputs.log;
    let first = log.position(log.log_start_offset);
    let notice = |problem| Some(Notice::on_partition(partition, Some(first.offset), problem));
    let mut is_committed = false;
    let mut has_expired = false;
    let is_recreated = matches!(inputs.reappeared, Some(Reappeared::Recreated));
    let committed = inputs
        .resume
        .map(|(position, _)| position.offset)
        .filter(|_| in_group);
    let mut is_validated = true;
    let resume = match inputs.reappeared {
        // Unless somebody else has committed for the group meanwhile.
        Some(Reappeared::Same(last)) if !in_group || last.committed == committed => {
            is_validated = false;
            Some((last.position, inputs.topic_id))
        }
        _ => inputs.resume,
    };
    let truncation = resume
        .zip(inputs.epoch_end)
        .filter(|((position, _), end)| is_validated && end.offset < position.offset);
    let (start, notice) = match resume {
        Some((_, None)) if is_recreated => (first, None),
        Some((_, read_from)) if TopicId::differ(read_from, inputs.topic_id) => {
            (first, notice(Notice::recreated(&partition.topic).problem))
        }
        Some(_) if let Some(((was, _), end)) = truncation => {
            let start = log.position(end.offset.max(first.offset));
            let notice = Notice::truncated(partition, was.offset, end.offset, start.offset);
            (start, Some(notice))
        }
        Some((position, _)) if !(first.offset..=log.high_watermark).contains(&position.offset) => {
            has_expired = position.offset < first.offset;
            let notice = Notice::offset_reset(partition, position.offset, first.offset);
            (first, Some(notice))
        }
        Some((position, _)) => {
            is_committed = committed == Some(position.offset);
            match is_validated {
                true => (log.position(position.offset), None),
                // The first fetch checks a position that keeps its own epoch.
                false => (position, None),
            }
        }
        None if is_recreated || !inputs.existed_at_open => (first, None),
        None => match missing {
            MissingOffset::Start => (log.position(inputs.start), None),
            MissingOffset::Earliest if inputs.start <= first.offset => (first, None),
            MissingOffset::Earliest => {
                let problem = Reason::StartIgnored.because(format!(
                    "the group has no offset for {partition}, so it begins at its first record, \
                     with a backlog of {} before `start`; `missing_offset` changes that",
                    inputs.start - first.offset
                ));
                (first, notice(problem))
            }
            MissingOffset::Fail => {
                return Err(Reason::NoCommittedOffset.because(format!(
                    "the group has no offset for {partition}, and `missing_offset` is FAIL"
                )));
            }
        },
    };
    Ok(StartOffset {
        partition: inputs.partition.with_id(inputs.topic_id),
        position: start,
        end_offset: inputs.end,
        is_committed,
        // It names records by offset, so it counts only where the offset does.
        progress: match is_committed || has_expired {
            true => inputs.progress.within(start.offset..log.high_watermark),
            false => ProgressMap::default(),
        },
        pauses: inputs.pauses,
        group_pause: inputs.group_pause,
        notice,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A log of 10 to 100, whose last ten offsets are in an open transaction, with `start` at 50.
    fn inputs(resume: Option<(i64, u128)>) -> Inputs {
        Inputs {
            partition: TopicPartition::new("t", 0),
            topic_id: TopicId::new(1),
            reappeared: None,
            existed_at_open: true,
            is_of_retry_topic: false,
            resume: resume.map(|(offset, id)| (FetchPosition::at(offset), TopicId::new(id))),
            progress: ProgressMap::default(),
            pauses: Pauses::default(),
            group_pause: None,
            epoch_end: None,
            log: Watermarks {
                log_start_offset: 10,
                last_stable_offset: 90,
                high_watermark: 100,
                leader_epoch: Some(3),
            },
            end: 90,
            filter_conflict: None,
            start: 50,
        }
    }

    fn start_of(inputs: Inputs, missing: MissingOffset) -> (i64, Option<Reason>) {
        let resolved = decide(inputs, missing, true).unwrap();
        (
            resolved.position.offset,
            resolved.notice.map(|notice| notice.problem.reason),
        )
    }

    #[test]
    fn an_offset_is_trusted_only_inside_its_own_topics_log() {
        let from = |offset, id| start_of(inputs(Some((offset, id))), MissingOffset::Fail);
        assert_eq!(from(10, 1), (10, None));
        assert_eq!(from(100, 1), (100, None));
        assert_eq!(from(70, 0), (70, None));
        assert_eq!(from(70, 2), (10, Some(Reason::TopicRecreated)));
        assert_eq!(from(9, 1), (10, Some(Reason::RecordsExpired)));
        assert_eq!(from(101, 1), (10, Some(Reason::OffsetOutOfRange)));
    }

    #[test]
    fn an_offset_beyond_the_end_of_its_epoch_resumes_where_that_ends() {
        let from = |offset, epoch_end| {
            let epoch_end = Some(FetchPosition::at(epoch_end));
            start_of(
                Inputs {
                    epoch_end,
                    ..inputs(Some((offset, 1)))
                },
                MissingOffset::Fail,
            )
        };
        assert_eq!(from(70, 70), (70, None));
        assert_eq!(from(70, 60), (60, Some(Reason::OffsetOutOfRange)));
        assert_eq!(from(150, 60), (60, Some(Reason::OffsetOutOfRange)));
        assert_eq!(from(70, 5), (10, Some(Reason::OffsetOutOfRange)));
    }

    #[test]
    fn a_recreated_topic_trusts_only_its_own_id() {
        let recreated = |resume| Inputs {
            reappeared: Some(Reappeared::Recreated),
            ..inputs(resume)
        };
        assert_eq!(
            start_of(recreated(Some((70, 0))), MissingOffset::Start).0,
            10
        );
        assert_eq!(
            start_of(recreated(Some((70, 1))), MissingOffset::Start).0,
            70
        );
        assert_eq!(start_of(recreated(None), MissingOffset::Start).0, 10);
    }

    #[test]
    fn a_topic_that_was_only_hidden_goes_on_from_its_position_unless_the_group_has_moved() {
        let hidden = |resume| Inputs {
            reappeared: Some(Reappeared::Same(crate::session::state::LastProgress {
                position: FetchPosition::at(75),
                committed: Some(70),
            })),
            ..inputs(resume)
        };
        assert_eq!(
            start_of(hidden(Some((70, 1))), MissingOffset::Fail),
            (75, None)
        );
        assert_eq!(
            start_of(hidden(Some((20, 1))), MissingOffset::Fail),
            (20, None)
        );
        let groupless = decide(hidden(Some((20, 1))), MissingOffset::Start, false);
        assert_eq!(groupless.unwrap().position.offset, 75);
    }

    #[test]
    fn missing_offset_decides_only_for_partitions_that_existed() {
        let ignored = (10, Some(Reason::StartIgnored));
        assert_eq!(start_of(inputs(None), MissingOffset::Earliest), ignored);
        assert_eq!(start_of(inputs(None), MissingOffset::Start), (50, None));
        assert!(decide(inputs(None), MissingOffset::Fail, true).is_err());
        for missing in [MissingOffset::Start, MissingOffset::Fail] {
            let new = Inputs {
                existed_at_open: false,
                ..inputs(None)
            };
            assert_eq!(start_of(new, missing), (10, None));
        }
    }
}
