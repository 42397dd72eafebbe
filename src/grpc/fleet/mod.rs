//! Reaches a session on whichever instance runs it. See `docs/operations.md`.
//!
//! This instance answers first. An instance may be among its own peers, so every command is safe to
//! get twice.

mod local;
mod peers;

use std::{pin::pin, sync::Arc};

use futures_util::{Stream, StreamExt};
pub use local::PeerApi;
pub(super) use local::{pause_change, skip_cause};
use peers::Client;
pub use peers::{PeerConfig, PeerTls};
use tokio::time::Instant;

use super::paging::Paging;
use crate::{
    access::Caller,
    api::{
        peer::{self, record_response::Outcome},
        v1,
    },
    model::Problem,
};

#[derive(Clone)]
pub struct Fleet {
    local: PeerApi,
    peers: Arc<PeerConfig>,
}

/// Or else the peers that did not answer.
pub type Found<T> = Result<T, Vec<Problem>>;

/// The record, or why it is not pending.
type OwnersAnswer = Result<Box<Pending>, String>;

/// A record that is not settled.
pub(super) struct Pending {
    pub shown: v1::PendingRecord,
    /// The last nack's reason, if the caller may not read it. It is for a dead letter alone.
    pub withheld_reason: String,
}

impl Fleet {
    pub fn new(local: PeerApi, peers: PeerConfig) -> Self {
        Self {
            local,
            peers: peers.into(),
        }
    }

    pub(super) async fn list_sessions(
        &self,
        caller: &Caller,
        request: &v1::ListSessionsRequest,
        deadline: Instant,
    ) -> Result<v1::ListSessionsResponse, Problem> {
        let mut merged = self.local.list(caller, request)?;
        if !request.all_replicas {
            return Ok(merged);
        }
        let call = |mut client: Client, request| async move { client.list_sessions(request).await };
        let pages = self
            .peers
            .ask((caller, "ListSessions"), request, deadline, call)
            .await;
        // The merged page ends where the first of the pages that go on ends.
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

    /// What the partition's owner says of the record. With `skips`, it has also settled it.
    pub(super) async fn record(
        &self,
        caller: &Caller,
        request: &peer::RecordRequest,
        skips: bool,
        deadline: Instant,
    ) -> Result<Found<OwnersAnswer>, Problem> {
        let pick = |response: peer::RecordResponse| {
            Some(match response.outcome? {
                Outcome::Pending(shown) => Ok(Box::new(Pending {
                    shown,
                    withheld_reason: response.withheld_reason,
                })),
                Outcome::NotPending(why) => Err(why),
            })
        };
        if let Some(answer) = pick(self.local.record(caller, request, skips).await?) {
            return Ok(Ok(answer));
        }
        let call = move |mut client: Client, request| async move {
            match skips {
                true => client.skip_record(request).await,
                false => client.find_record(request).await,
            }
        };
        let method = if skips { "SkipRecord" } else { "FindRecord" };
        let answers = self
            .peers
            .ask((caller, method), request, deadline, call)
            .await;
        Ok(first(answers, pick).await)
    }

    /// Returns the peers that did not answer.
    pub(super) async fn set_pause(
        &self,
        caller: &Caller,
        request: &peer::SetPauseRequest,
        deadline: Instant,
    ) -> Result<Vec<Problem>, Problem> {
        self.local.pause(caller, request).await?;
        let call = |mut client: Client, request| async move { client.set_pause(request).await };
        let answers = self
            .peers
            .ask((caller, "SetPause"), request, deadline, call)
            .await;
        Ok(first(answers, |_| None::<()>)
            .await
            .err()
            .unwrap_or_default())
    }

    pub(super) async fn end_session(
        &self,
        caller: &Caller,
        request: &v1::EndSessionRequest,
        deadline: Instant,
    ) -> Result<Found<v1::Session>, Problem> {
        if let Some(session) = self.local.end(caller, request).await?.session {
            return Ok(Ok(session));
        }
        let call = |mut client: Client, request| async move { client.end_session(request).await };
        let answers = self
            .peers
            .ask((caller, "EndSession"), request, deadline, call)
            .await;
        Ok(first(answers, |answer| answer.session).await)
    }
}

/// Waits for no other peer once one has it.
async fn first<R, T>(
    answers: impl Stream<Item = Result<R, Problem>>,
    pick: impl Fn(R) -> Option<T>,
) -> Found<T> {
    let mut answers = pin!(answers);
    let mut problems = Vec::new();
    while let Some(answer) = answers.next().await {
        match answer.map(&pick) {
            Ok(Some(found)) => return Ok(found),
            Ok(None) => {}
            Err(problem) => problems.push(problem),
        }
    }
    Err(problems)
}
