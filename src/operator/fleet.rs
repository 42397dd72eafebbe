//! Reaches a session on whichever instance runs it. See `docs/operations.md`.
//!
//! This instance is asked first, and then its peers. An instance may be among its own peers, so every
//! command is safe to receive twice.

use futures_util::{StreamExt, stream::BoxStream};
use tokio::time::Instant;

use super::{Operator, messages::*, owners::because_of_peers};
use crate::{
    access::Caller,
    model::{Problem, Reason},
};

/// One item for each peer, in the order of their answers. A failure names its peer.
pub type Answers<'a, T> = BoxStream<'a, Result<T, Problem>>;

/// The other instances. Each peer answers from its own [`super::LocalSessions`].
#[rustfmt::skip]
pub trait Peers: Send + Sync {
    fn session_ids(&self, caller: &Caller, group: &str, deadline: Instant)
        -> Answers<'_, Vec<String>>;
    fn record(&self, caller: &Caller, query: &RecordQuery, deadline: Instant)
        -> Answers<'_, Option<RecordAnswer>>;
    fn set_pause(&self, caller: &Caller, command: &PauseCommand, deadline: Instant)
        -> Answers<'_, ()>;
    fn end(&self, caller: &Caller, command: &EndCommand, deadline: Instant)
        -> Answers<'_, Option<FleetSession>>;
}

/// What was looked for, or else the failures of the peers that did not answer.
type Found<T> = Result<T, Vec<Problem>>;

impl Operator {
    pub(super) async fn ask_owner(
        &self,
        caller: &Caller,
        query: &RecordQuery,
        deadline: Instant,
    ) -> Result<Found<RecordAnswer>, Problem> {
        Ok(match self.local.record(caller, query).await? {
            Some(answer) => Ok(answer),
            None => first(self.peers.record(caller, query, deadline)).await,
        })
    }

    /// Returns the failures of the peers that did not answer.
    pub(super) async fn tell_sessions(
        &self,
        caller: &Caller,
        command: &PauseCommand,
        deadline: Instant,
    ) -> Result<Vec<Problem>, Problem> {
        self.local.set_pause(caller, command).await?;
        let answers: Vec<_> = self
            .peers
            .set_pause(caller, command, deadline)
            .collect()
            .await;
        Ok(answers.into_iter().filter_map(Result::err).collect())
    }

    pub async fn end_session(
        &self,
        caller: &Caller,
        command: &EndCommand,
        deadline: Instant,
    ) -> Result<FleetSession, Problem> {
        if let Some(session) = self.local.end(caller, command).await? {
            return Ok(session);
        }
        let found = first(self.peers.end(caller, command, deadline)).await;
        let id = &command.session_id;
        let message = format!("no instance that answered has a session {id:?}");
        found.map_err(|peers| because_of_peers(peers, Reason::SessionNotFound.because(message)))
    }
}

/// Returns as soon as one peer has what was looked for.
async fn first<T>(mut answers: Answers<'_, Option<T>>) -> Found<T> {
    let mut problems = Vec::new();
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(Some(found)) => return Ok(found),
            Ok(None) => {}
            Err(problem) => problems.push(problem),
        }
    }
    Err(problems)
}
