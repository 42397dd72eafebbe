//! Works out where a newly owned partition begins.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    MissingOffset, Notice,
    machine::{Placement, Wanted},
    subscription::Return,
};
use crate::{
    groups::{CommitMetadata, offsets_at},
    kafka::{self, Admin, Fault},
    model::{
        FetchPosition, Isolation, OffsetSpec, Problem, Reason, ResumeOffset, RetryState, TopicId,
        TopicPartition,
    },
    topics::Catalog,
};

/// After this long, the partitions that could be placed go ahead without the others.
const PATIENCE: Duration = Duration::from_secs(4);
/// Most transactions end sooner. The client hears of one that does not.
const TRANSACTION_PATIENCE: Duration = Duration::from_secs(1);

pub struct Placements {
    pub placed: Vec<Placement>,
    /// The others wait because the group has a commit in an open transaction.
    pub waits_for_transaction: bool,
}

pub struct Placer {
    pub admin: Admin,
    /// The group whose commits say where to begin. A broadcast's do not.
    pub group: Option<String>,
    pub start: OffsetSpec,
    pub missing_offset: MissingOffset,
    pub start_offsets: BTreeMap<TopicPartition, ResumeOffset>,
    pub isolation: Isolation,
    /// The cluster when the session opened. Other partitions begin at their first record.
    pub at_open: Arc<Catalog>,
}

/// What is known of one partition.
#[derive(Clone, Debug)]
struct Facts {
    partition: TopicPartition,
    topic_id: Option<TopicId>,
    /// Its topic was missing under this session.
    returned: Option<Return>,
    existed_at_open: bool,
    /// The group's commit or the client's own offset, and the topic that it was read from.
    resume: Option<(FetchPosition, Option<TopicId>)>,
    retry_state: RetryState,
    first: i64,
    readable_end: i64,
    high_watermark: i64,
    /// Where the session's `start` is.
    start: i64,
}

impl Placer {
    /// Leaves out partitions that Kafka did not answer for in time.
    pub async fn place(
        &self,
        wanted: &Wanted,
        returned: &BTreeMap<TopicPartition, Return>,
    ) -> Result<Placements, Problem> {
        let began = Instant::now();
        let mut pause = Duration::from_millis(20);
        let (mut open, mut placed) = (wanted.clone(), Vec::new());
        loop {
            let (facts, waits_for_transaction) =
                match self.gather(&open, returned, began + PATIENCE).await {
                    Err(error) if error.is_permanent() => return Err(error.into()),
                    Err(error) => (Vec::new(), error.fault == Fault::OpenTransaction),
                    Ok(facts) => (facts, false),
                };
            for facts in facts {
                open.remove(&facts.partition);
                placed.push(decide(facts, self.missing_offset, self.group.is_some())?);
            }
            let time_limit = if waits_for_transaction {
                TRANSACTION_PATIENCE
            } else {
                PATIENCE
            };
            if open.is_empty() || began.elapsed() + pause >= time_limit {
                return Ok(Placements {
                    placed,
                    waits_for_transaction,
                });
            }
            sleep(pause).await;
            pause *= 2;
        }
    }

    pub async fn first_offset(&self, partition: TopicPartition) -> Option<i64> {
        let (partitions, deadline) = ([partition], Instant::now() + PATIENCE);
        let (admin, isolation) = (&self.admin, self.isolation);
        let found = offsets_at(
            admin,
            &partitions,
            OffsetSpec::Earliest,
            isolation,
            deadline,
        )
        .await;
        found.ok()?.into_values().next()
    }

    async fn gather(
        &self,
        wanted: &Wanted,
        returned: &BTreeMap<TopicPartition, Return>,
        deadline: Instant,
    ) -> Result<Vec<Facts>, kafka::Error> {
        let partitions: Vec<_> = wanted.keys().cloned().collect();
        // Before the ends, so that a commit is beyond them only if the log was cut back.
        let resumes = self.resumes(&partitions, deadline).await?;
        let at = |offset_spec, isolation| {
            offsets_at(&self.admin, &partitions, offset_spec, isolation, deadline)
        };
        let timed = async {
            match self.start {
                OffsetSpec::Time(_) => at(self.start, self.isolation).await,
                _ => Ok(BTreeMap::new()),
            }
        };
        let (firsts, ends, watermarks, timed) = tokio::try_join!(
            at(OffsetSpec::Earliest, self.isolation),
            at(OffsetSpec::Latest, self.isolation),
            at(OffsetSpec::Latest, Isolation::ReadUncommitted),
            timed,
        )?;
        let starts = match self.start {
            OffsetSpec::Earliest => &firsts,
            OffsetSpec::Latest => &ends,
            OffsetSpec::Time(_) => &timed,
        };
        let facts = |(partition, &topic_id): (&TopicPartition, _)| {
            let (at_open, resume) = (self.at_open.topic_of(partition), resumes.get(partition));
            Some(Facts {
                partition: partition.clone(),
                topic_id,
                returned: returned.get(partition).copied(),
                existed_at_open: at_open.is_some_and(|then| !TopicId::differ(then.id, topic_id)),
                resume: resume.map(|(position, said)| (*position, said.topic_id)),
                retry_state: resume
                    .map(|(_, said)| said.retry_state.clone())
                    .unwrap_or_default(),
                first: *firsts.get(partition)?,
                readable_end: *ends.get(partition)?,
                high_watermark: *watermarks.get(partition)?,
                start: *starts.get(partition)?,
            })
        };
        Ok(wanted.iter().filter_map(facts).collect())
    }

    async fn resumes(
        &self,
        partitions: &[TopicPartition],
        deadline: Instant,
    ) -> Result<BTreeMap<TopicPartition, (FetchPosition, CommitMetadata)>, kafka::Error> {
        let Some(group) = &self.group else {
            let given = |partition: &TopicPartition| {
                let resume = self.start_offsets.get(partition)?;
                let said = CommitMetadata {
                    topic_id: resume.topic_id,
                    ..CommitMetadata::default()
                };
                Some((partition.clone(), (FetchPosition::at(resume.offset), said)))
            };
            return Ok(partitions.iter().filter_map(given).collect());
        };
        let committed = (self
            .admin
            .committed(group, Some(partitions.into()), deadline))
        .await?;
        let resumes = committed.into_iter().map(|(partition, stored)| {
            (
                partition,
                (stored.position, CommitMetadata::read(&stored.metadata)),
            )
        });
        Ok(resumes.collect())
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

fn decide(facts: Facts, missing: MissingOffset, in_group: bool) -> Result<Placement, Problem> {
    let (partition, first) = (&facts.partition, FetchPosition::at(facts.first));
    let notice = |problem| Some(Notice::on_partition(partition, Some(first.offset), problem));
    let mut is_committed = false;
    let is_recreated = matches!(facts.returned, Some(Return::Recreated));
    let committed = facts
        .resume
        .map(|(position, _)| position.offset)
        .filter(|_| in_group);
    let resume = match facts.returned {
        // Unless somebody else has committed for the group meanwhile.
        Some(Return::Same(last)) if !in_group || last.committed == committed => {
            Some((last.position, facts.topic_id))
        }
        _ => facts.resume,
    };
    let (start, notice) = match resume {
        Some((_, None)) if is_recreated => (first, None),
        Some((_, read_from)) if TopicId::differ(read_from, facts.topic_id) => {
            (first, notice(Notice::recreated(&partition.topic).problem))
        }
        Some((position, _))
            if !(first.offset..=facts.high_watermark).contains(&position.offset) =>
        {
            (
                first,
                Some(Notice::jump(partition, position.offset, first.offset)),
            )
        }
        Some((position, _)) => {
            is_committed = committed == Some(position.offset);
            (position, None)
        }
        None if is_recreated || !facts.existed_at_open => (first, None),
        None => match missing {
            MissingOffset::Start => (FetchPosition::at(facts.start), None),
            MissingOffset::Earliest if facts.start <= first.offset => (first, None),
            MissingOffset::Earliest => {
                let problem = Reason::StartIgnored.because(format!(
                    "the group has no offset for {partition}, so it begins at its first record, \
                     with a backlog of {} before `start`; `missing_offset` changes that",
                    facts.start - first.offset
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
    Ok(Placement {
        partition: facts.partition,
        start,
        end: facts.readable_end,
        is_committed,
        // They name records by offset, so they count only where the offset does.
        retry_state: if is_committed {
            facts.retry_state
        } else {
            RetryState::default()
        },
        notice,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A log of 10 to 100, whose last ten offsets are in an open transaction, with `start` at 50.
    fn facts(resume: Option<(i64, u128)>) -> Facts {
        Facts {
            partition: TopicPartition::new("t", 0),
            topic_id: TopicId::new(1),
            returned: None,
            existed_at_open: true,
            resume: resume.map(|(offset, id)| (FetchPosition::at(offset), TopicId::new(id))),
            retry_state: RetryState::default(),
            first: 10,
            readable_end: 90,
            high_watermark: 100,
            start: 50,
        }
    }

    fn begins(facts: Facts, missing: MissingOffset) -> (i64, Option<Reason>) {
        let placement = decide(facts, missing, true).unwrap();
        (
            placement.start.offset,
            placement.notice.map(|n| n.problem.reason),
        )
    }

    #[test]
    fn an_offset_is_trusted_only_inside_its_own_topics_log() {
        let from = |offset, id| begins(facts(Some((offset, id))), MissingOffset::Fail);
        assert_eq!(from(10, 1), (10, None));
        assert_eq!(from(100, 1), (100, None));
        assert_eq!(from(70, 0), (70, None));
        assert_eq!(from(70, 2), (10, Some(Reason::TopicRecreated)));
        assert_eq!(from(9, 1), (10, Some(Reason::RecordsExpired)));
        assert_eq!(from(101, 1), (10, Some(Reason::OffsetOutOfRange)));
    }

    #[test]
    fn a_topic_seen_to_be_reborn_trusts_only_its_own_id() {
        let reborn = |resume| Facts {
            returned: Some(Return::Recreated),
            ..facts(resume)
        };
        assert_eq!(begins(reborn(Some((70, 0))), MissingOffset::Start).0, 10);
        assert_eq!(begins(reborn(Some((70, 1))), MissingOffset::Start).0, 70);
        assert_eq!(begins(reborn(None), MissingOffset::Start).0, 10);
    }

    #[test]
    fn a_topic_that_was_only_hidden_goes_on_from_its_position_unless_the_group_has_moved() {
        let hidden = |resume| Facts {
            returned: Some(Return::Same(crate::session::machine::LastProgress {
                position: FetchPosition::at(75),
                committed: Some(70),
            })),
            ..facts(resume)
        };
        assert_eq!(
            begins(hidden(Some((70, 1))), MissingOffset::Fail),
            (75, None)
        );
        assert_eq!(
            begins(hidden(Some((20, 1))), MissingOffset::Fail),
            (20, None)
        );
        let groupless = decide(hidden(Some((20, 1))), MissingOffset::Start, false);
        assert_eq!(groupless.unwrap().start.offset, 75);
    }

    #[test]
    fn missing_offset_decides_only_for_partitions_that_existed() {
        let ignored = (10, Some(Reason::StartIgnored));
        assert_eq!(begins(facts(None), MissingOffset::Earliest), ignored);
        assert_eq!(begins(facts(None), MissingOffset::Start), (50, None));
        assert!(decide(facts(None), MissingOffset::Fail, true).is_err());
        for missing in [MissingOffset::Start, MissingOffset::Fail] {
            let new = Facts {
                existed_at_open: false,
                ..facts(None)
            };
            assert_eq!(begins(new, missing), (10, None));
        }
    }
}
