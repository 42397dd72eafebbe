//! Decides where a partition begins. Does no I/O.
//!
//! Invariant: a stored offset is used only inside the log of the topic that it was read from.
//! Otherwise reading begins where the log was truncated, or else at its start, with a notice.

use std::sync::Arc;

use crate::{
    kafka::Watermarks,
    model::{
        FetchPosition, PauseChange, Pauses, Problem, ProgressMap, Reason, TopicId, TopicPartition,
    },
    session::{
        api::{MissingOffset, Notice},
        state::StartOffset,
        subscription::Reappeared,
    },
};

/// What is known of one partition.
#[derive(Clone, Debug)]
pub struct Inputs {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    /// Its topic was missing under this session.
    pub reappeared: Option<Reappeared>,
    pub existed_at_open: bool,
    /// The group's commit or the client's own offset, and the topic that it was read from.
    pub resume: Option<(FetchPosition, Option<TopicId>)>,
    pub progress: ProgressMap,
    pub pauses: Pauses,
    pub group_pause: Option<Arc<PauseChange>>,
    pub was_in_outage: bool,
    /// Where the leader epoch of `resume` ends in the log, if that epoch is over.
    pub epoch_end: Option<FetchPosition>,
    pub log: Watermarks,
    /// Where the session is caught up, or stops.
    pub end: i64,
    /// Where the session's `start` is.
    pub start: i64,
}

pub fn decide(
    inputs: Inputs,
    missing: MissingOffset,
    in_group: bool,
) -> Result<StartOffset, Problem> {
    let partition = &inputs.partition;
    let log = inputs.log;
    let first = log.position(log.log_start_offset);
    let notice = |problem| Some(Notice::on_partition(partition, Some(first.offset), problem));
    let mut is_committed = false;
    let mut keeps_progress = false;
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
            keeps_progress = position.offset < first.offset;
            let notice = Notice::offset_reset(partition, position.offset, first.offset);
            (first, Some(notice))
        }
        Some((position, _)) => {
            is_committed = committed == Some(position.offset);
            keeps_progress = is_committed || !in_group;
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
        high_watermark: inputs.log.high_watermark,
        is_committed,
        // It names records by offset, so it counts only where the offset does.
        progress: match keeps_progress {
            true => inputs.progress.within(start.offset..log.high_watermark),
            false => ProgressMap::default(),
        },
        pauses: inputs.pauses,
        group_pause: inputs.group_pause,
        was_in_outage: inputs.was_in_outage,
        tenure: None,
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
            resume: resume.map(|(offset, id)| (FetchPosition::at(offset), TopicId::new(id))),
            progress: ProgressMap::default(),
            pauses: Pauses::default(),
            group_pause: None,
            was_in_outage: false,
            epoch_end: None,
            log: Watermarks {
                log_start_offset: 10,
                last_stable_offset: 90,
                high_watermark: 100,
                leader_epoch: Some(3),
            },
            end: 90,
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
