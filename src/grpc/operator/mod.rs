//! OperatorService.
//!
//! A skip or a pause goes to the partition's owner, again and again, until the group's commits show
//! it. So it holds however partitions move meanwhile, or the caller hears that it does not.

mod explain;
mod owners;
mod pause;
mod skip;

use std::{sync::Arc, time::Duration};

use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response};

use super::{
    auth::caller,
    deadline::deadline,
    events, fields,
    fleet::Fleet,
    group::{change, group_id},
    streams::{RpcResult, until},
};
use crate::{
    access::Action::Administer,
    api::v1::{self, operator_service_server::OperatorService, undo_offsets_response::Operation},
    groups::{ADMIN_TIMEOUT, Groups, dead_letters::DeadLetters, log::OperationKind},
    kafka::Readers,
    lag::Lag,
    model::Reason,
};

/// Long enough for a dead member's partitions to move.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// The group's partition of the offsets log is read twice.
const UNDO_TIMEOUT: Duration = Duration::from_secs(300);

pub struct OperatorApi {
    pub fleet: Fleet,
    pub groups: Groups,
    pub dead_letters: DeadLetters,
    pub lag: Arc<Lag>,
    pub readers: Readers,
    pub shutdown: CancellationToken,
}

#[tonic::async_trait]
impl OperatorService for OperatorApi {
    async fn explain_lag(
        &self,
        request: Request<v1::ExplainLagRequest>,
    ) -> RpcResult<v1::ExplainLagResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, COMMAND_TIMEOUT));
        let id = group_id("group_id", &request.get_ref().group_id)?;
        Ok(Response::new(
            until(&self.shutdown, self.explain(&caller, id, deadline)).await??,
        ))
    }

    async fn skip_record(
        &self,
        request: Request<v1::SkipRecordRequest>,
    ) -> RpcResult<v1::SkipRecordResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, COMMAND_TIMEOUT));
        let skipped = until(
            &self.shutdown,
            self.skip(&caller, request.get_ref(), deadline),
        );
        Ok(Response::new(skipped.await??))
    }

    async fn pause_group(
        &self,
        request: Request<v1::PauseGroupRequest>,
    ) -> RpcResult<v1::PauseGroupResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, COMMAND_TIMEOUT));
        let asked = request.get_ref();
        let command = pause::Command::pause(&caller, asked)?;
        let changes = until(&self.shutdown, self.set_pause(&caller, command, deadline)).await??;
        Ok(Response::new(v1::PauseGroupResponse { changes }))
    }

    async fn resume_group(
        &self,
        request: Request<v1::ResumeGroupRequest>,
    ) -> RpcResult<v1::ResumeGroupResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, COMMAND_TIMEOUT));
        let command = pause::Command::resume(&caller, request.get_ref())?;
        let changes = until(&self.shutdown, self.set_pause(&caller, command, deadline)).await??;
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
        let session = self.fleet.end_session(&caller, asked, deadline).await?;
        let session = session.map_err(|problems| {
            let message = format!(
                "no instance that answered has a session {:?}",
                asked.session_id
            );
            owners::because_of_peers(problems, Reason::SessionNotFound.because(message))
        })?;
        Ok(Response::new(v1::EndSessionResponse {
            session: Some(session),
        }))
    }

    async fn undo_offsets(
        &self,
        request: Request<v1::UndoOffsetsRequest>,
    ) -> RpcResult<v1::UndoOffsetsResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, UNDO_TIMEOUT));
        let asked = request.get_ref();
        let id = owners::administered_group(&caller, &asked.group_id)?;
        let cause = caller.audit_unless_dry(asked, asked.dry_run)?;
        let soon = || deadline.min(tokio::time::Instant::now() + ADMIN_TIMEOUT);
        let search = timeout_at(
            deadline,
            self.groups.last_operation(&self.readers, id, soon()),
        );
        let too_long = |_| Reason::KafkaUnavailable.because("the offsets log was not read in time");
        let operation = until(&self.shutdown, search).await?.map_err(too_long)??;
        let topics = operation.before.keys().map(|partition| &partition.topic);
        caller.require_all_topics(Administer, topics, "the undo would change")?;
        let (kind, time_ms) = (operation.kind, operation.time_ms);
        let reset = self
            .groups
            .undo(id, operation, cause.as_deref(), soon())
            .await?;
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
