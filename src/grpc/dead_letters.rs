//! DeadLetterService.

use std::{cmp::Reverse, collections::HashMap};

use async_stream::try_stream;
use itertools::Itertools;
use tokio_util::sync::CancellationToken;
use tonic::Request;

use super::{
    auth::caller,
    events, fields,
    group::group_id,
    streams::{RpcResult, Streamed, until, watch_response},
};
use crate::{
    access::{
        Action::{Administer, Consume, Produce},
        Caller,
        Kind::{Group, Topic},
    },
    api::v1::{
        self,
        dead_letter_service_server::DeadLetterService,
        list_dead_letters_response::{Event as Listed, ReasonCount, Summary},
        replay_dead_letters_response::{Event as Replayed, Plan},
    },
    groups::dead_letters::{DeadLetters, Selection},
    model::{
        OffsetSpec, Problem, TopicName, TopicPartition, dead_letter::DeadLetter, limits,
        reserved_topic, topic_name,
    },
};

const DEFAULT_RECORDS_PER_SECOND: u32 = 500;
const COUNTED_REASON_BYTES: usize = 200;

pub struct DeadLetterApi {
    pub dead_letters: DeadLetters,
    pub shutdown: CancellationToken,
}

#[tonic::async_trait]
impl DeadLetterService for DeadLetterApi {
    type ListDeadLettersStream = Streamed<v1::ListDeadLettersResponse>;
    type ReplayDeadLettersStream = Streamed<v1::ReplayDeadLettersResponse>;

    async fn list_dead_letters(
        &self,
        request: Request<v1::ListDeadLettersRequest>,
    ) -> RpcResult<Self::ListDeadLettersStream> {
        let caller = caller(&request)?;
        let request = request.into_inner();
        let selection = selection(&caller, request.filter.as_ref())?;
        let permit = self.dead_letters.acquire_permit()?;
        let mut selected = self.dead_letters.list(selection).await?;
        let shutdown = self.shutdown.clone();
        let response = |event| v1::ListDeadLettersResponse { event: Some(event) };
        let stream = try_stream! {
            let _permit = permit;
            let mut counts = Counts::default();
            while let Some(letters) = until(&shutdown, selected.next()).await?? {
                for (partition, letter) in letters {
                    counts.add(&letter.failed.reason);
                    if request.limit.is_none_or(|limit| counts.total <= limit) {
                        yield response(Listed::DeadLetter(message(&partition, letter)));
                    }
                }
            }
            yield response(Listed::Summary(counts.summary(selected.foreign_records)));
        };
        watch_response(
            caller,
            stream,
            response(Listed::Heartbeat(v1::Heartbeat {})),
        )
    }

    async fn replay_dead_letters(
        &self,
        request: Request<v1::ReplayDeadLettersRequest>,
    ) -> RpcResult<Self::ReplayDeadLettersStream> {
        let caller = caller(&request)?;
        let request = request.into_inner();
        let selection = selection(&caller, request.filter.as_ref())?;
        let group = group_id(
            "filter.group_id",
            selection.group.as_deref().unwrap_or_default(),
        )?
        .to_owned();
        caller.require(Administer, Group, &group)?;
        // The text is part of a nack's reason, which may quote a record.
        let mut audited = request.clone();
        if let Some(filter) = &mut audited.filter
            && !filter.reason_contains.is_empty()
        {
            filter.reason_contains = "(hidden)".into();
        }
        caller.audit_unless_dry(&audited, request.dry_run)?;
        let named = optional_topic("retry_topic", &request.retry_topic)?;
        let route = self.dead_letters.route(&group, named).await?;
        let retry_topic = route.destination.clone();
        // To administer the group is enough for the topic with its reserved name.
        let named_by_sessions =
            Some(&retry_topic).filter(|&topic| *topic != reserved_topic::retry_topic(&group));
        caller.require_all_topics(
            Produce,
            named_by_sessions.into_iter(),
            "a replay writes to: the group's retry topic",
        )?;
        let per_second = Some(request.records_per_second).filter(|&rate| rate > 0);
        let per_second = per_second.unwrap_or(DEFAULT_RECORDS_PER_SECOND);
        let permit = self.dead_letters.acquire_permit()?;
        let (dead_letters, shutdown) = (self.dead_letters.clone(), self.shutdown.clone());
        let response = |event| v1::ReplayDeadLettersResponse { event: Some(event) };
        let stream = try_stream! {
            let _permit = permit;
            let planned = dead_letters.plan_replay(&group, selection, route);
            let mut replay = until(&shutdown, planned).await??;
            yield response(Replayed::Plan(Plan {
                retry_topic: retry_topic.to_string(),
                count: replay.plan.count,
                already_replayed: replay.plan.already_replayed,
                failed_again: replay.plan.failed_again,
                maybe_replayed: replay.plan.maybe_replayed,
            }));
            if !request.dry_run {
                while let Some(count) = until(&shutdown, replay.send_batch(per_second)).await?? {
                    yield response(Replayed::Replayed(count));
                }
            }
        };
        watch_response(
            caller,
            stream,
            response(Replayed::Heartbeat(v1::Heartbeat {})),
        )
    }
}

/// Origins and reasons are parts of the records, so they take the right to read those.
fn selection(caller: &Caller, filter: Option<&v1::DeadLetterFilter>) -> Result<Selection, Problem> {
    let filter = filter.ok_or_else(|| Problem::invalid("filter", "required"))?;
    let topic = topic_name("filter.topic", &filter.topic)?;
    caller.require(Consume, Topic, &topic)?;
    fields::text(
        "filter.reason_contains",
        &filter.reason_contains,
        limits::NACK_REASON_BYTES,
    )?;
    let position = |field, given: Option<v1::Position>, default| {
        given.map_or(Ok(default), |given| fields::position(field, given))
    };
    Ok(Selection {
        topic,
        group: Some(filter.group_id.clone()).filter(|id| !id.is_empty()),
        reason_contains: filter.reason_contains.clone(),
        origin_topic: optional_topic("filter.origin_topic", &filter.origin_topic)?,
        origin_partition: filter.origin_partition,
        origin_offset: filter.origin_offset,
        start: position("filter.start", filter.start, OffsetSpec::Earliest)?,
        end: position("filter.end", filter.end, OffsetSpec::Latest)?,
    })
}

fn optional_topic(field: &str, name: &str) -> Result<Option<TopicName>, Problem> {
    (!name.is_empty())
        .then(|| topic_name(field, name))
        .transpose()
}

fn message(
    partition: &TopicPartition,
    DeadLetter {
        failed,
        group,
        time_ms,
    }: DeadLetter,
) -> v1::DeadLetter {
    let origin = &failed.partition;
    v1::DeadLetter {
        position: Some(events::offset(partition, failed.record.position.offset)),
        time: time_ms.and_then(events::time),
        origin: Some(events::offset_with_topic_id(
            &origin.name,
            failed.offset,
            origin.topic_id,
        )),
        group_id: group,
        attempts: failed.attempts,
        reason: failed.reason.to_string(),
    }
}

#[derive(Default)]
struct Counts {
    total: u64,
    by_reason: HashMap<String, u64>,
}

impl Counts {
    fn add(&mut self, reason: &str) {
        self.total += 1;
        let line = reason.lines().next().unwrap_or_default();
        let line = &line[..line.floor_char_boundary(COUNTED_REASON_BYTES)];
        if self.by_reason.len() < limits::DEAD_LETTER_REASONS || self.by_reason.contains_key(line) {
            *self.by_reason.entry(line.to_owned()).or_default() += 1;
        }
    }

    fn summary(self, foreign_records: u64) -> Summary {
        let with_other_reasons = self.total - self.by_reason.values().sum::<u64>();
        let reasons = self
            .by_reason
            .into_iter()
            .map(|(reason, count)| (Reverse(count), reason))
            .sorted();
        Summary {
            count: self.total,
            reasons: reasons
                .map(|(Reverse(count), reason)| ReasonCount { reason, count })
                .collect(),
            with_other_reasons,
            foreign_records,
        }
    }
}
