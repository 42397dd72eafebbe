//! Sends requests to the coordinator of one group or transactional id, and follows it when it moves.

use std::time::Duration;

use kafka_protocol::{
    ResponseError,
    messages::{FindCoordinatorRequest, FindCoordinatorResponse},
};
use tokio::time::Instant;

use super::{Client, text};
use crate::{
    backoff::Backoff,
    kafka::{Error, codec::Api},
    model::Broker,
};

/// Each attempt is short, so that a lost response leaves time to ask again.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
/// From this version on, FindCoordinator takes several keys.
pub const FIRST_BATCHED_FIND_VERSION: i16 = 4;

#[derive(Clone, Copy)]
pub enum CoordinatorKind {
    Group,
    Transaction,
}

pub struct Coordinator {
    client: Client,
    kind: CoordinatorKind,
    pub key: String,
    /// Unset until the coordinator is found, and again after a request to it has failed.
    pub broker: Option<Broker>,
    /// A request has had no answer, and may still arrive. Only the owner clears this.
    pub has_unanswered: bool,
}

/// Whether the same request may succeed in a moment.
pub fn is_retriable(code: i16) -> bool {
    ResponseError::try_from_code(code)
        .is_some_and(|error| error.is_retriable() || error == ResponseError::ConcurrentTransactions)
}

/// The first delays are short, since a transaction's markers take only milliseconds.
pub fn quick_backoff() -> Backoff {
    Backoff::new(Duration::from_millis(2), Duration::from_millis(200))
}

impl Coordinator {
    pub fn new(client: Client, kind: CoordinatorKind, key: String) -> Self {
        Self {
            client,
            kind,
            key,
            broker: None,
            has_unanswered: false,
        }
    }

    /// Repeats the request while `code` finds a retriable error in its response, and returns the last
    /// response, which may still hold an error.
    pub async fn call<A: Api + Clone>(
        &mut self,
        request: &A,
        deadline: Instant,
        code: impl Fn(&A::Response) -> i16,
    ) -> Result<A::Response, Error> {
        let deadline = self.client.deadline(deadline);
        let (deadline, code) = (&deadline, &code);
        // `Err` holds an outcome that is worth another attempt.
        let attempts = quick_backoff().retry_with(
            self,
            || deadline.at(),
            |_| true,
            |this| async move {
                let soon = deadline.at().min(Instant::now() + ATTEMPT_TIMEOUT);
                let outcome = this.attempt(request, soon).await;
                match outcome.as_ref().map(code) {
                    Ok(code) if code == ResponseError::ConcurrentTransactions.code() => {}
                    Ok(code) if !is_retriable(code) => return (this, Ok(outcome)),
                    Err(error) if error.is_permanent() => return (this, Ok(outcome)),
                    _ => this.broker = None,
                }
                (this, Err(outcome))
            },
        );
        attempts.await.unwrap_or_else(|last| last)
    }

    async fn attempt<A: Api + Clone>(
        &mut self,
        request: &A,
        deadline: Instant,
    ) -> Result<A::Response, Error> {
        let deadline = self.client.deadline(deadline);
        if self.broker.is_none() {
            self.broker =
                Some(find_coordinator(&self.client, self.kind, &self.key, deadline.at()).await?);
        }
        let outcome = (self
            .client
            .send(self.broker.as_ref(), deadline.at(), |_| request.clone()))
        .await;
        self.has_unanswered |= outcome.is_err();
        outcome
    }
}

pub async fn find_coordinator(
    client: &Client,
    kind: CoordinatorKind,
    key: &str,
    deadline: Instant,
) -> Result<Broker, Error> {
    let build = |version| {
        let request = FindCoordinatorRequest::default().with_key_type(kind as i8);
        match version {
            FIRST_BATCHED_FIND_VERSION.. => request.with_coordinator_keys(vec![text(key)]),
            _ => request.with_key(text(key)),
        }
    };
    first_coordinator(&client.send(None, deadline, build).await?)
}

/// Reads the first coordinator from a response of any version.
pub fn first_coordinator(found: &FindCoordinatorResponse) -> Result<Broker, Error> {
    let (code, id, host, port) = match found.coordinators.first() {
        Some(found) => (found.error_code, found.node_id, &found.host, found.port),
        None => (found.error_code, found.node_id, &found.host, found.port),
    };
    Error::check(code).map(|()| Broker::new(*id, host, port))
}
