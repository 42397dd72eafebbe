//! ExplainLag: the lag monitor's verdict, what the partition's owner knows, and the next commands.

use tokio::time::Instant;

use super::{
    OperatorApi,
    owners::{FETCH_TIMEOUT, add_stored_reason},
};
use crate::{
    access::{Action::Describe, Caller, Kind::Group},
    api::{
        peer,
        v1::{self, LagCause, explain_lag_response::NextStep},
    },
    grpc::{fleet::Pending, lag::View},
    model::{Problem, Reason, TopicPartition, text::shell_word},
};

impl OperatorApi {
    pub(super) async fn explain(
        &self,
        caller: &Caller,
        id: &str,
        deadline: Instant,
    ) -> Result<v1::ExplainLagResponse, Problem> {
        caller.require(Describe, Group, id)?;
        let listing = self.lag.listing(deadline).await?;
        let report = self
            .lag
            .read_now(&listing, vec![id.to_owned()], true, deadline)
            .await
            .pop();
        if let Some(Err(problem)) = report.as_ref().map(|report| &report.outcome) {
            return Err(problem.clone());
        }
        let view = View::new(caller, None, false)?;
        let lag = report.and_then(|report| view.show(&report, true));
        let mut lag = lag.ok_or_else(|| Reason::Internal.because("the group has no report"))?;
        let is_worst = |row: &v1::PartitionLag| {
            (lag.worst_partition.as_ref())
                .is_some_and(|worst| worst.topic == row.topic && worst.partition == row.partition)
        };
        let rows = std::mem::take(&mut lag.partitions).into_iter().rev();
        let row = rows
            .filter(|row| is_worst(row) || !row.ignored && row.unread() > 0)
            .max_by_key(|row| {
                (
                    is_worst(row),
                    row.stuck_for.map(|span| span.seconds),
                    row.unread,
                )
            });
        let mut response = v1::ExplainLagResponse::default();
        if let Some(row) = &row {
            let request = peer::RecordRequest {
                group_id: id.to_owned(),
                record: Some(v1::PartitionOffset {
                    topic: row.topic.clone(),
                    partition: row.partition,
                    ..Default::default()
                }),
                ..Default::default()
            };
            match self.fleet.record(caller, &request, false, deadline).await? {
                Ok(Ok(mut pending)) => {
                    if pending.shown.attempts > 0 {
                        self.find_stored_reason(caller, id, &mut pending, deadline)
                            .await;
                    }
                    response.pending = Some(pending.shown);
                }
                Ok(Err(_not_pending)) => {}
                Err(peers) => response.problems = peers.into_iter().map(Into::into).collect(),
            }
            response.next_steps =
                next_steps(&lag, row, response.pending.as_ref()).unwrap_or_default();
        }
        lag.partitions.extend(row);
        Ok(v1::ExplainLagResponse {
            lag: Some(lag),
            ..response
        })
    }

    /// The explanation does without a reason that cannot be read in time.
    async fn find_stored_reason(
        &self,
        caller: &Caller,
        group: &str,
        pending: &mut Pending,
        deadline: Instant,
    ) {
        let Some(at) = &pending.shown.record else {
            return;
        };
        let (name, offset) = (TopicPartition::new(&*at.topic, at.partition()), at.offset());
        let deadline = deadline.min(Instant::now() + FETCH_TIMEOUT);
        let found = tokio::join!(
            self.readers.first_record(&name, offset, deadline),
            self.groups.snapshot(group, deadline)
        );
        if let (Ok(Some(record)), Ok(snapshot)) = found
            && record.position.offset == offset
        {
            add_stored_reason(
                pending,
                caller,
                (&name, &record),
                (group, &snapshot.commits),
            );
        }
    }
}

/// Unset for a partition that is fine, and for a group whose id cannot stand in a command.
fn next_steps(
    lag: &v1::GroupLag,
    row: &v1::PartitionLag,
    pending: Option<&v1::PendingRecord>,
) -> Option<Vec<NextStep>> {
    let is_fine = row.status() == v1::LagStatus::Ok && row.cause() == LagCause::Unspecified;
    let group = shell_word(&lag.group_id).filter(|_| !is_fine)?;
    // Flags can then be added at the end, unless the id looks like one.
    let group = if group.starts_with('-') {
        format!("--group={group}")
    } else {
        group
    };
    let partition = format!("--topic={} --partition={}", row.topic, row.partition());
    let session = pending.and_then(|pending| pending.session.as_ref());
    let offset = pending
        .and_then(|pending| pending.record.as_ref()?.offset)
        .or(row.committed_offset);
    let mut steps = Vec::new();
    let mut add = |purpose: &str, command: String| {
        steps.push(NextStep {
            purpose: purpose.into(),
            command,
        })
    };
    match row.cause() {
        LagCause::Paused => add("End the pause", format!("topicwire groups resume {group}")),
        LagCause::Rewind => add(
            "Undo the reset, once the group is stopped",
            format!("topicwire groups undo {group}"),
        ),
        LagCause::HangingTransaction
        | LagCause::UnreadTopic
        | LagCause::RebalanceLoop
        | LagCause::DeadLetters => {
            add("Look closer", lag.next_command.clone());
        }
        _ => {}
    }
    let can_be_skipped = !matches!(
        row.cause(),
        LagCause::HangingTransaction
            | LagCause::DeadLetters
            | LagCause::Retention
            | LagCause::TooSlow
    );
    if let Some(offset) = offset.filter(|_| can_be_skipped) {
        add(
            "Read the record",
            format!("topicwire consume {partition} --from={offset} --limit=1 --format=json"),
        );
        let skip = format!("topicwire groups skip {group} {partition} --offset={offset}");
        match session {
            Some(session) if !session.dead_letter_topic.is_empty() => {
                add("Dead-letter it", format!("{skip} --dead-letter"))
            }
            Some(_) => add("Skip it", skip),
            None if lag.member_count == Some(0) => add("Skip it", skip),
            None => add("Skip it, once the group is stopped", skip),
        }
    }
    if let Some(session) = session {
        if pending.is_some_and(|pending| pending.state() == v1::RecordState::InFlight) {
            add(
                "Move its partitions",
                format!("topicwire sessions end {}", session.session_id),
            );
        }
        if row.pause.is_none() {
            add(
                "Pause the group",
                format!("topicwire groups pause {group} --for=1h"),
            );
        }
    }
    steps.retain(|step| !step.command.is_empty());
    Some(steps)
}
