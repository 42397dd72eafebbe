//! PeerService, by which instances reach each other's sessions, and the pages of ListSessions.

mod messages;
mod peers;

use std::sync::Arc;

use futures_util::StreamExt;
use messages::{record_query, record_response};
use peers::Client;
pub use peers::{PeerConfig, PeerTls};
use tokio::time::Instant;
use tonic::{Request, Response};

use super::{auth::caller, events, fields, paging::Paging, streams::RpcResult};
use crate::{
    access::Caller,
    api::{
        peer::{self, peer_service_server::PeerService},
        v1,
    },
    model::{Problem, limits},
    operator::{LocalSessions, PauseCommand},
};

#[derive(Clone)]
pub struct Fleet {
    pub local: LocalSessions,
    pub peers: Arc<PeerConfig>,
}

impl Fleet {
    fn local_page(
        &self,
        caller: &Caller,
        request: &v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse, Problem> {
        let paging = Paging::new(request.page_size, &request.page_token)?;
        let groups = (request.groups.as_ref()).map(|groups| fields::group_filter("groups", groups));
        let listed = self.local.list(caller, groups.transpose()?)?;
        let instance = self.local.0.instance();
        let shown = listed.into_iter().map(|it| events::session(it, instance));
        let (sessions, next_page_token) = paging.cut(shown, |session| &session.session_id);
        Ok(v1::ListSessionsResponse {
            sessions,
            next_page_token,
            replica: instance.to_owned(),
            problems: Vec::new(),
        })
    }

    pub(super) async fn list_sessions(
        &self,
        caller: &Caller,
        request: &v1::ListSessionsRequest,
        deadline: Instant,
    ) -> Result<v1::ListSessionsResponse, Problem> {
        let mut merged = self.local_page(caller, request)?;
        if !request.all_replicas {
            return Ok(merged);
        }
        let call = |mut client: Client, request| async move { client.list_sessions(request).await };
        let pages = (self.peers).ask((caller, "ListSessions"), request.clone(), deadline, call);
        // An instance with a further page may have any later id, so the merged page ends at the lowest
        // last id of those instances.
        let end_of = |page: &v1::ListSessionsResponse| {
            let last = page
                .sessions
                .last()
                .filter(|_| !page.next_page_token.is_empty());
            last.map(|session| session.session_id.clone())
        };
        let mut end = end_of(&merged);
        for page in pages.collect::<Vec<_>>().await {
            match page {
                Ok(page) => {
                    end = end.into_iter().chain(end_of(&page)).min();
                    merged.sessions.extend(page.sessions);
                }
                Err(problem) => merged.problems.push(problem.into()),
            }
        }
        let mut sessions = merged.sessions;
        sessions.retain(|session| end.as_ref().is_none_or(|end| session.session_id <= *end));
        sessions.sort_by(|a, b| a.session_id.cmp(&b.session_id));
        sessions.dedup_by(|a, b| a.session_id == b.session_id);
        let paging = Paging::new(request.page_size, &request.page_token)?;
        let (sessions, mut next_page_token) =
            paging.cut(sessions.into_iter(), |session| &session.session_id);
        if let Some(end) = end.filter(|_| next_page_token.is_empty()) {
            next_page_token = Paging::token_after(&end);
        }
        Ok(v1::ListSessionsResponse {
            sessions,
            next_page_token,
            ..merged
        })
    }

    async fn record(
        &self,
        request: Request<peer::RecordRequest>,
        skips: bool,
    ) -> RpcResult<peer::RecordResponse> {
        let caller = caller(&request)?;
        let query = record_query(request.into_inner(), skips)?;
        let answer = self.local.record(&caller, &query).await?;
        Ok(Response::new(record_response(answer)))
    }
}

#[tonic::async_trait]
impl PeerService for Fleet {
    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> RpcResult<v1::ListSessionsResponse> {
        let page = self.local_page(&caller(&request)?, request.get_ref())?;
        Ok(Response::new(page))
    }

    async fn find_record(
        &self,
        request: Request<peer::RecordRequest>,
    ) -> RpcResult<peer::RecordResponse> {
        self.record(request, false).await
    }

    async fn skip_record(
        &self,
        request: Request<peer::RecordRequest>,
    ) -> RpcResult<peer::RecordResponse> {
        self.record(request, true).await
    }

    async fn set_pause(
        &self,
        request: Request<peer::SetPauseRequest>,
    ) -> RpcResult<peer::SetPauseResponse> {
        let (caller, asked) = (caller(&request)?, request.into_inner());
        fields::text("reason", &asked.reason, limits::PAUSE_REASON_BYTES)?;
        let command = PauseCommand {
            group: asked.group_id,
            partitions: fields::partitions("partitions", &asked.partitions)?,
            at_ms: asked.change_ms,
            is_resume: asked.resume,
            end_ms: asked.end_ms,
            reason: asked.reason,
        };
        self.local.set_pause(&caller, &command).await?;
        Ok(Response::new(peer::SetPauseResponse {}))
    }

    async fn end_session(
        &self,
        request: Request<v1::EndSessionRequest>,
    ) -> RpcResult<v1::EndSessionResponse> {
        let (caller, command) = (caller(&request)?, request.into_inner().into());
        let session = self.local.end(&caller, &command).await?.map(Into::into);
        Ok(Response::new(v1::EndSessionResponse { session }))
    }
}
