//! PeerService: this instance's part of an operator's call, whether that came here or to a peer.
//!
//! Invariant: each method checks the caller's rights itself.

use std::{sync::Arc, time::Duration};

use tokio::{sync::oneshot, time::timeout};
use tonic::{Request, Response};

use crate::{
    access::{
        Action::{Administer, Consume, Describe},
        Caller,
        Kind::{Group, Topic},
    },
    api::{
        peer::{self, peer_service_server::PeerService, record_response::Outcome},
        v1,
    },
    grpc::{auth::caller, events, fields, paging::Paging, streams::RpcResult},
    model::{FetchPosition, LoggedRecord, Pause, PauseChange, Problem, limits},
    session::{
        NackReason, OperatorCommand, RecordCommand, RecordReport, RecordStage, Sessions, Summary,
    },
};

/// A session that takes longer is asked again.
const SESSION_TIMEOUT: Duration = Duration::from_secs(2);
/// The name goes into each commit of a paused partition.
const CALLER_BYTES: usize = 100;

#[derive(Clone)]
pub struct PeerApi {
    pub sessions: Sessions,
}

impl PeerApi {
    pub fn list(
        &self,
        caller: &Caller,
        request: &v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse, Problem> {
        let paging = Paging::new(request.page_size, &request.page_token)?;
        let groups = fields::visible_groups(caller, request.groups.as_ref())?;
        let wanted = self.sessions.list(|session| match &session.group_id {
            Some(id) => groups.matches(id),
            None => request.groups.is_none() && is_visible(caller, session),
        });
        let shown = wanted.into_iter().map(|session| self.show(caller, session));
        let (sessions, next_page_token) = paging.cut(shown, |session| &session.session_id);
        Ok(v1::ListSessionsResponse {
            sessions,
            next_page_token,
            replica: self.sessions.instance().to_owned(),
            problems: Vec::new(),
        })
    }

    pub async fn record(
        &self,
        caller: &Caller,
        request: &peer::RecordRequest,
        skips: bool,
    ) -> Result<peer::RecordResponse, Problem> {
        let asked = request.record.clone().unwrap_or_default();
        let partition = fields::partition("record", &asked.topic, asked.partition)?;
        let action = if skips { Administer } else { Describe };
        caller.require(action, Group, &request.group_id)?;
        caller.require(action, Topic, &partition.topic)?;
        let owners = self.sessions.list(|session| {
            session.group_id.as_ref() == Some(&request.group_id)
                && session.partitions.contains(&partition)
        });
        caller.audit_unless_dry(request, !skips || owners.is_empty())?;
        let logged = |(gap_start, offset)| LoggedRecord {
            position: FetchPosition {
                offset,
                leader_epoch: asked.leader_epoch,
            },
            gap_start,
        };
        let command = RecordCommand {
            partition: partition.with_id(asked.topic_id.parse().ok()),
            offset: asked.offset,
            logged: request.gap_start.zip(asked.offset).map(logged),
            skip: skips.then(|| skip_cause(caller, &request.reason)),
        };
        for session in owners {
            let (reply, answer) = oneshot::channel();
            send(&session, OperatorCommand::Record(command.clone(), reply)).await;
            let mut withheld = None;
            let outcome = match timeout(SESSION_TIMEOUT, answer).await {
                Ok(Ok(Some(Ok(mut report)))) => {
                    let readable = caller.acl_filter(Consume, Topic);
                    withheld = (report.last_nack_reason)
                        .take_if(|reason| !session.shows(reason, &readable));
                    Outcome::Pending(pending(&asked, report, self.show(caller, session)))
                }
                Ok(Ok(Some(Err(not_pending)))) => Outcome::NotPending(not_pending.to_string()),
                _ => continue,
            };
            return Ok(peer::RecordResponse {
                outcome: Some(outcome),
                withheld_reason: text(withheld),
            });
        }
        Ok(peer::RecordResponse::default())
    }

    pub async fn pause(
        &self,
        caller: &Caller,
        request: &peer::SetPauseRequest,
    ) -> Result<peer::SetPauseResponse, Problem> {
        let listed = fields::partitions("partitions", &request.partitions)?;
        fields::text("reason", &request.reason, limits::PAUSE_REASON_BYTES)?;
        caller.require(Administer, Group, &request.group_id)?;
        (listed.iter())
            .try_for_each(|partition| caller.require(Administer, Topic, &partition.topic))?;
        let sessions =
            (self.sessions).list(|session| session.group_id.as_ref() == Some(&request.group_id));
        caller.audit_unless_dry(request, sessions.is_empty())?;
        let change = pause_change(caller, request);
        for session in sessions {
            send(
                &session,
                OperatorCommand::SetPause(change.clone(), listed.clone()),
            )
            .await;
        }
        Ok(peer::SetPauseResponse {})
    }

    pub async fn end(
        &self,
        caller: &Caller,
        request: &v1::EndSessionRequest,
    ) -> Result<v1::EndSessionResponse, Problem> {
        let mut found = (self.sessions)
            .list(|session| session.id == request.session_id && is_visible(caller, session));
        let Some(session) = found.pop() else {
            return Ok(v1::EndSessionResponse::default());
        };
        if let Some(group) = &session.group_id {
            caller.require(Administer, Group, group)?;
        } else {
            caller.require_some(Administer, Topic)?;
            caller.require_all_topics(Administer, session.topic_names(), "the session reads")?;
        }
        if caller.audit_unless_dry(request, request.dry_run)?.is_some() {
            send(&session, OperatorCommand::End(caller.name().to_owned())).await;
        }
        Ok(v1::EndSessionResponse {
            session: Some(self.show(caller, session)),
        })
    }

    fn show(&self, caller: &Caller, session: Summary) -> v1::Session {
        let topics = caller.acl_filter(Describe, Topic);
        let session = session.restricted(&topics, &caller.acl_filter(Consume, Topic));
        events::session(session, self.sessions.instance())
    }
}

#[tonic::async_trait]
impl PeerService for PeerApi {
    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> RpcResult<v1::ListSessionsResponse> {
        Ok(Response::new(
            self.list(&caller(&request)?, request.get_ref())?,
        ))
    }

    async fn find_record(
        &self,
        request: Request<peer::RecordRequest>,
    ) -> RpcResult<peer::RecordResponse> {
        Ok(Response::new(
            self.record(&caller(&request)?, request.get_ref(), false)
                .await?,
        ))
    }

    async fn skip_record(
        &self,
        request: Request<peer::RecordRequest>,
    ) -> RpcResult<peer::RecordResponse> {
        Ok(Response::new(
            self.record(&caller(&request)?, request.get_ref(), true)
                .await?,
        ))
    }

    async fn set_pause(
        &self,
        request: Request<peer::SetPauseRequest>,
    ) -> RpcResult<peer::SetPauseResponse> {
        Ok(Response::new(
            self.pause(&caller(&request)?, request.get_ref()).await?,
        ))
    }

    async fn end_session(
        &self,
        request: Request<v1::EndSessionRequest>,
    ) -> RpcResult<v1::EndSessionResponse> {
        Ok(Response::new(
            self.end(&caller(&request)?, request.get_ref()).await?,
        ))
    }
}

/// As in "skipped by ...".
pub fn skip_cause(caller: &Caller, reason: &str) -> String {
    match reason {
        "" => format!("by {}", caller.name()),
        _ => format!("by {}: {reason}", caller.name()),
    }
}

pub fn pause_change(caller: &Caller, request: &peer::SetPauseRequest) -> Arc<PauseChange> {
    let name = caller.name();
    Arc::new(PauseChange {
        at_ms: request.change_ms,
        is_for_group: request.partitions.is_empty(),
        pause: (!request.resume).then(|| Pause {
            caller: name[..name.floor_char_boundary(CALLER_BYTES)].to_owned(),
            reason: request.reason.clone(),
            end_ms: request.end_ms,
        }),
    })
}

fn is_visible(caller: &Caller, session: &Summary) -> bool {
    match &session.group_id {
        Some(id) => caller.may(Describe, Group, id),
        None => {
            session.caller == caller.name()
                || session.is_within(&caller.acl_filter(Describe, Topic))
        }
    }
}

/// A session that has ended needs no command.
async fn send(session: &Summary, command: OperatorCommand) {
    (session
        .operator
        .send_timeout(command.into(), SESSION_TIMEOUT)
        .await)
        .ok();
}

fn pending(
    asked: &v1::PartitionOffset,
    report: RecordReport,
    session: v1::Session,
) -> v1::PendingRecord {
    v1::PendingRecord {
        record: Some(v1::PartitionOffset {
            offset: Some(report.offset),
            ..asked.clone()
        }),
        state: i32::from(match report.stage {
            RecordStage::Unsent => v1::RecordState::Unsent,
            RecordStage::Waiting => v1::RecordState::Waiting,
            RecordStage::InFlight => v1::RecordState::InFlight,
            RecordStage::Backoff => v1::RecordState::Backoff,
            RecordStage::Forwarding => v1::RecordState::Forwarding,
            RecordStage::Blocked => v1::RecordState::Blocked,
        }),
        attempts: report.attempts,
        last_nack_reason: text(report.last_nack_reason),
        session: Some(session),
    }
}

fn text(reason: Option<NackReason>) -> String {
    reason.map_or(String::new(), |reason| reason.text.to_string())
}
