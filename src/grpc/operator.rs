//! OperatorService.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response};

use super::{
    auth::caller,
    deadline::deadline,
    events, fields,
    group::{change, group_id},
    lag::View,
    streams::{RpcResult, until},
};
use crate::{
    access::{Action::Administer, Caller, Kind},
    api::v1::{
        self, explain_lag_response::NextStep, operator_service_server::OperatorService,
        undo_offsets_response::Operation,
    },
    groups::{ADMIN_TIMEOUT, broadcast, log::OperationKind},
    model::{Problem, Reason, limits},
    operator::{EndCommand, Operator, PauseCommand, SkipCommand},
};

/// Long enough for a dead member's partitions to move.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// An undo takes long, because it reads the group's partition of the offsets log twice.
const UNDO_TIMEOUT: Duration = Duration::from_secs(300);

pub struct OperatorApi {
    pub operator: Operator,
    pub shutdown: CancellationToken,
}

impl OperatorApi {
    async fn set_pause(
        &self,
        request: &Request<impl std::fmt::Debug>,
        (group, partitions, dry_run): (&str, &[v1::TopicPartition], bool),
        mut command: PauseCommand,
    ) -> Result<Vec<v1::PauseChange>, Problem> {
        let (caller, deadline) = (caller(request)?, deadline(request, COMMAND_TIMEOUT));
        command.group = administered_group(&caller, group)?.to_owned();
        command.partitions = fields::partitions("partitions", partitions)?;
        command.check_rights(&caller)?;
        caller.audit_unless_dry(request.get_ref(), dry_run)?;
        let work = self.operator.set_pause(&caller, command, dry_run, deadline);
        let plan = until(&self.shutdown, work).await??;
        let changes = plan.before.iter().map(|(partition, old)| v1::PauseChange {
            partition: Some(events::partition(partition)),
            old_pause: old.as_deref().and_then(events::pause),
            new_pause: events::pause(&plan.change),
        });
        Ok(changes.collect())
    }
}

fn administered_group<'a>(caller: &Caller, id: &'a str) -> Result<&'a str, Problem> {
    caller.require(Administer, Kind::Group, group_id("group_id", id)?)?;
    let fault = "a broadcast keeps its progress in memory; its session can be ended";
    fields::ensure(!broadcast::is_generated(id), "group_id", fault).map(|()| id)
}

#[tonic::async_trait]
impl OperatorService for OperatorApi {
    async fn explain_lag(
        &self,
        request: Request<v1::ExplainLagRequest>,
    ) -> RpcResult<v1::ExplainLagResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, COMMAND_TIMEOUT));
        let id = group_id("group_id", &request.get_ref().group_id)?;
        let work = self.operator.explain(&caller, id, deadline);
        let (report, found) = until(&self.shutdown, work).await??;
        let mut lag = View::new(&caller, None, false)?
            .show(&report, true)
            .unwrap_or_default();
        lag.partitions.retain(|row| {
            (found.partition.as_ref())
                .is_some_and(|it| *it.topic == row.topic && it.index == row.partition())
        });
        let step = |(purpose, command): (&str, _)| NextStep {
            purpose: purpose.into(),
            command,
        };
        Ok(Response::new(v1::ExplainLagResponse {
            lag: Some(lag),
            pending: found.pending.map(Into::into),
            next_steps: found.next_steps.into_iter().map(step).collect(),
            problems: found.problems.into_iter().map(Into::into).collect(),
        }))
    }

    async fn skip_record(
        &self,
        request: Request<v1::SkipRecordRequest>,
    ) -> RpcResult<v1::SkipRecordResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, COMMAND_TIMEOUT));
        let asked = request.get_ref();
        let group = administered_group(&caller, &asked.group_id)?;
        let record = fields::offsets("record", asked.record.as_slice())?.pop_first();
        let (partition, at) = record.ok_or_else(|| Problem::invalid("record", "required"))?;
        fields::text("reason", &asked.reason, limits::NACK_REASON_BYTES)?;
        caller.require(Administer, Kind::Topic, &partition.topic)?;
        let named = asked.dead_letter_topic.as_str();
        let command = SkipCommand {
            group,
            partition,
            at,
            reason: &asked.reason,
            dead_letter_topic: (asked.dead_letter || !named.is_empty()).then_some(named),
            cause: caller.audit_unless_dry(asked, asked.dry_run)?,
        };
        let work = self.operator.skip(&caller, command, deadline);
        let (pending, topic) = until(&self.shutdown, work).await??;
        Ok(Response::new(v1::SkipRecordResponse {
            pending: Some(pending.into()),
            dead_letter_topic: topic.as_deref().unwrap_or_default().to_owned(),
        }))
    }

    async fn pause_group(
        &self,
        request: Request<v1::PauseGroupRequest>,
    ) -> RpcResult<v1::PauseGroupResponse> {
        let asked = request.get_ref();
        fields::text("reason", &asked.reason, limits::PAUSE_REASON_BYTES)?;
        let mut command = PauseCommand {
            reason: asked.reason.clone(),
            ..Default::default()
        };
        if let Some(given) = asked.duration {
            let span = fields::duration_up_to("duration", given, limits::PAUSE_DURATION)?;
            fields::ensure(!span.is_zero(), "duration", "cannot be zero")?;
            command.end_ms = Some(Timestamp::now().as_millisecond() + span.as_millis() as i64);
        }
        let scope = (&*asked.group_id, &*asked.partitions, asked.dry_run);
        let changes = self.set_pause(&request, scope, command).await?;
        Ok(Response::new(v1::PauseGroupResponse { changes }))
    }

    async fn resume_group(
        &self,
        request: Request<v1::ResumeGroupRequest>,
    ) -> RpcResult<v1::ResumeGroupResponse> {
        let asked = request.get_ref();
        let command = PauseCommand {
            is_resume: true,
            ..Default::default()
        };
        let scope = (&*asked.group_id, &*asked.partitions, asked.dry_run);
        let changes = self.set_pause(&request, scope, command).await?;
        Ok(Response::new(v1::ResumeGroupResponse { changes }))
    }

    async fn end_session(
        &self,
        request: Request<v1::EndSessionRequest>,
    ) -> RpcResult<v1::EndSessionResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, ADMIN_TIMEOUT));
        let asked = request.get_ref();
        fields::id("session_id", &asked.session_id)?;
        caller.audit_unless_dry(asked, asked.dry_run)?;
        let command = EndCommand::from(request.into_inner());
        let session = self
            .operator
            .end_session(&caller, &command, deadline)
            .await?;
        Ok(Response::new(v1::EndSessionResponse {
            session: Some(session.into()),
        }))
    }

    async fn undo_offsets(
        &self,
        request: Request<v1::UndoOffsetsRequest>,
    ) -> RpcResult<v1::UndoOffsetsResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, UNDO_TIMEOUT));
        let asked = request.get_ref();
        let id = administered_group(&caller, &asked.group_id)?;
        let cause = caller.audit_unless_dry(asked, asked.dry_run)?;
        let soon = || deadline.min(tokio::time::Instant::now() + ADMIN_TIMEOUT);
        let Operator {
            groups, readers, ..
        } = &self.operator;
        let search = timeout_at(deadline, groups.last_operation(readers, id, soon()));
        let too_long = |_| Reason::KafkaUnavailable.because("the offsets log was not read in time");
        let operation = until(&self.shutdown, search).await?.map_err(too_long)??;
        let topics = operation.before.keys().map(|partition| &partition.topic);
        caller.require_all_topics(Administer, topics, "the undo would change")?;
        let (kind, time_ms) = (operation.kind, operation.time_ms);
        let reset = groups.undo(id, operation, cause.as_deref(), soon()).await?;
        Ok(Response::new(v1::UndoOffsetsResponse {
            operation: i32::from(match kind {
                OperationKind::Reset(_) => Operation::Reset,
                OperationKind::OutsideCommit => Operation::OutsideCommit,
                OperationKind::Deletion => Operation::Deletion,
            }),
            operation_time: events::time(time_ms),
            changes: reset.changes.into_iter().map(change).collect(),
            blocker: reset.blocker.map(Into::into),
        }))
    }
}
