//! Copies dead letters into their group's retry topic.
//!
//! Each copy names its dead letter and its replay, so the retry topics are all the state that a
//! replay has: any instance can go on from it, and nothing is left to clean up.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use jiff::Timestamp;
use rangemap::RangeSet;
use tokio::time::{Instant, sleep_until};

use super::{DeadLetters, ISOLATION, Ranges, Route, Selected, Selection};
use crate::{
    kafka::FetchMode,
    model::{
        FailedRecord, NewRecord, OffsetSpec, Problem, Reason, Topic, TopicName, TopicPartition,
        dead_letter::DeadLetter,
        limits,
        retry_record::{self, ReplayMark},
    },
};

const BATCH_RECORDS: u32 = 500;
const BATCHES_PER_SECOND: u32 = 4;
/// Whatever a session's backoff, the first partition is among those of its shortest delay.
const RETRY_PARTITION: i32 = 0;

#[derive(Clone, Copy, Default)]
pub struct ReplayPlan {
    pub count: u64,
    pub already_replayed: u64,
    pub failed_again: u64,
    pub maybe_replayed: u64,
}

#[derive(Default)]
struct OffsetSet(HashMap<TopicPartition, RangeSet<i64>>);

/// What the group's retry topics show of earlier replays.
#[derive(Default)]
struct History {
    letters: OffsetSet,
    /// The id of the last replay, and whether that is complete.
    last: Option<(i64, bool)>,
    /// Where the records of the last replay were first read, unless it is complete.
    origins: OffsetSet,
    /// Retention may have removed the copies of older dead letters.
    known_from_ms: Option<i64>,
}

pub struct Replay {
    pub plan: ReplayPlan,
    service: DeadLetters,
    group: String,
    /// As the marks name the dead-letter topic.
    source: String,
    dead_letter_topic: TopicName,
    route: Route,
    id: i64,
    history: History,
    selected: Selected,
    queue: VecDeque<(TopicPartition, DeadLetter)>,
    sent: u64,
    next_batch: Instant,
}

impl OffsetSet {
    fn insert(&mut self, partition: TopicPartition, offset: i64) {
        if let Some(end) = offset.checked_add(1) {
            self.0.entry(partition).or_default().insert(offset..end);
        }
    }

    fn contains(&self, partition: &TopicPartition, offset: i64) -> bool {
        (self.0.get(partition)).is_some_and(|offsets| offsets.contains(&offset))
    }
}

impl History {
    fn has_letter(&self, partition: &TopicPartition, letter: &DeadLetter) -> bool {
        (self.letters).contains(partition, letter.failed.record.position.offset)
    }

    fn has_origin(&self, DeadLetter { failed, .. }: &DeadLetter) -> bool {
        self.origins.contains(&failed.partition.name, failed.offset)
    }

    fn may_have_forgotten(&self, letter: &DeadLetter) -> bool {
        (self.known_from_ms).is_some_and(|from| letter.time_ms < Some(from))
    }
}

impl DeadLetters {
    /// It writes nothing before [`Replay::send_batch`].
    pub async fn plan_replay(
        &self,
        group: &str,
        selection: Selection,
        route: Route,
    ) -> Result<Replay, Problem> {
        let topic = self.topic(&selection.topic).await?;
        let source = topic.id.map_or(topic.name.to_string(), |id| id.to_string());
        let ranges = self.ranges(&topic, selection.start, selection.end).await?;
        let mut history = History::default();
        for retry_topic in &route.retry_topics {
            (self.read_history(&mut history, group, (&topic.name, &source), retry_topic)).await?;
        }
        let mut plan = self.count(&selection, &ranges, &history).await?;
        let now_ms = Timestamp::now().as_millisecond();
        let id = match history.last {
            Some((id, false)) if plan.count > 0 => id,
            last => {
                if plan.failed_again > 0 {
                    history.origins = OffsetSet::default();
                    plan = self.count(&selection, &ranges, &history).await?;
                }
                last.map_or(now_ms, |(id, _)| now_ms.max(id.saturating_add(1)))
            }
        };
        Ok(Replay {
            plan,
            service: self.clone(),
            group: group.to_owned(),
            source,
            dead_letter_topic: topic.name,
            route,
            id,
            history,
            selected: self.read(selection, &ranges),
            queue: VecDeque::new(),
            sent: 0,
            next_batch: Instant::now(),
        })
    }

    async fn read_history(
        &self,
        history: &mut History,
        group: &str,
        (topic, source): (&TopicName, &str),
        retry_topic: &Topic,
    ) -> Result<(), Problem> {
        let mut ranges = self
            .ranges(retry_topic, OffsetSpec::Earliest, OffsetSpec::Latest)
            .await?;
        ranges.retain(|partition, _| partition.index == RETRY_PARTITION);
        let is_trimmed = ranges.values().any(|range| range.start > 0);
        let mut known_from_ms = is_trimmed.then_some(i64::MAX);
        let mut scan = self.readers.scan(FetchMode::LongPoll, ISOLATION, &ranges);
        while let Some(records) = scan.next().await? {
            for (_, record) in records {
                known_from_ms = known_from_ms.min(record.timestamp_ms.or(Some(i64::MAX)));
                let mark = retry_record::replay_mark(&record).filter(|mark| mark.topic == source);
                let Some((mark, retry)) =
                    mark.and_then(|mark| Some((mark, retry_record::read(&record, group).ok()?)))
                else {
                    continue;
                };
                let partition = TopicPartition::new(topic.clone(), mark.partition);
                history.letters.insert(partition, mark.offset);
                let last = Some((mark.replay_id, mark.is_last));
                if last > history.last {
                    history.origins = OffsetSet::default();
                    history.last = last;
                }
                if history.last == Some((mark.replay_id, false)) {
                    history
                        .origins
                        .insert(retry.origin.partition.name, retry.origin.offset);
                }
            }
        }
        history.known_from_ms = history.known_from_ms.max(known_from_ms);
        Ok(())
    }

    async fn count(
        &self,
        selection: &Selection,
        ranges: &Ranges,
        history: &History,
    ) -> Result<ReplayPlan, Problem> {
        let mut plan = ReplayPlan::default();
        let mut selected = self.read(selection.clone(), ranges);
        while let Some(letters) = selected.next().await? {
            for (partition, letter) in letters {
                if history.has_letter(&partition, &letter) {
                    plan.already_replayed += 1;
                } else if history.has_origin(&letter) {
                    plan.failed_again += 1;
                } else {
                    plan.count += 1;
                    plan.maybe_replayed += u64::from(history.may_have_forgotten(&letter));
                }
            }
            if plan.count > limits::REPLAY_RECORDS {
                let fault = format!(
                    "it selects more than {} dead letters",
                    limits::REPLAY_RECORDS
                );
                return Err(Problem::invalid("filter", fault));
            }
        }
        Ok(plan)
    }
}

impl Replay {
    /// Returns how many are stored by now. Unset at the end.
    pub async fn send_batch(&mut self, per_second: u32) -> Result<Option<u64>, Problem> {
        // The last goes alone, so that it is stored only after all the others.
        let most = (per_second / BATCHES_PER_SECOND).clamp(1, BATCH_RECORDS);
        let left = self.plan.count - self.sent;
        let size = left.saturating_sub(1).clamp(1, most.into()) as usize;
        while self.queue.is_empty() && left > 0 {
            let letters = self.selected.next().await?.ok_or_else(|| {
                Reason::KafkaUnavailable
                    .because("the dead-letter topic lost records during the replay")
            })?;
            let history = &self.history;
            self.queue
                .extend(letters.into_iter().filter(|(partition, letter)| {
                    !history.has_letter(partition, letter) && !history.has_origin(letter)
                }));
        }
        if left == 0 {
            return Ok(None);
        }
        sleep_until(self.next_batch).await;
        let letters = Vec::from_iter(self.queue.drain(..size.min(self.queue.len())));
        let count = letters.len() as u32;
        self.next_batch = Instant::now() + Duration::from_secs(count.into()) / per_second;
        let copies = letters
            .into_iter()
            .map(|(partition, letter)| self.copy(&partition, letter, left == 1));
        let copies = copies.collect();
        let topic = (self.service).destination(&mut self.route, &self.dead_letter_topic);
        (self
            .service
            .write(topic.await?, copies, Reason::RetryTopicFailed))
        .await?;
        self.sent += u64::from(count);
        Ok(Some(self.sent))
    }

    /// It is due now, and has all its attempts again.
    fn copy(&self, partition: &TopicPartition, letter: DeadLetter, is_last: bool) -> NewRecord {
        let mark = ReplayMark {
            topic: self.source.clone(),
            partition: partition.index,
            offset: letter.failed.record.position.offset,
            replay_id: self.id,
            is_last,
        };
        let due_ms = Some(Timestamp::now().as_millisecond());
        let failed = FailedRecord {
            attempts: 0,
            due_ms,
            ..letter.failed
        };
        NewRecord {
            partition: Some(RETRY_PARTITION),
            ..retry_record::write_replayed(&failed, &self.group, &self.route.destination, &mark)
        }
    }
}
