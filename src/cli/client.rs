//! What to make of the server's answers and errors.

use std::time::Duration;

use anyhow::anyhow;
use tonic::{Code, Response, Status};
use tonic_types::StatusExt;

use super::{
    connection::{self, Channel},
    output::remark,
};
use crate::{
    api::v1::operator_service_client::OperatorServiceClient, backoff::Backoff, model::Reason,
};

/// The largest message that a command takes.
pub const RECEIVE_BYTES: u32 = 256 << 20;

pub type Operator = OperatorServiceClient<Channel>;

pub fn operator(channel: Channel) -> Operator {
    Operator::new(channel).max_decoding_message_size(RECEIVE_BYTES as usize)
}

/// Every item of a list. `page` takes a token, and gives items and the next token.
pub async fn all_pages<T>(
    mut page: impl AsyncFnMut(String) -> Result<(Vec<T>, String), Status>,
) -> anyhow::Result<Vec<T>> {
    let mut all = Vec::new();
    let mut token = String::new();
    loop {
        let (items, next) = page(token).await.map_err(failure)?;
        all.extend(items);
        if next.is_empty() {
            return Ok(all);
        }
        token = next;
    }
}

/// The response of a call, or its status in words.
pub async fn answer<T>(
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> anyhow::Result<T> {
    Ok(call.await.map_err(failure)?.into_inner())
}

pub fn failure(status: Status) -> anyhow::Error {
    anyhow!(describe(&status))
}

fn describe(status: &Status) -> String {
    let advice = ". If it has never worked, that may be Kafka's port (topicwire's is 50051 by \
                  default), or the server wants other TLS settings";
    describe_with(status, advice)
}

/// `advice` is for a connection that has failed.
fn describe_with(status: &Status, advice: &str) -> String {
    match status.get_details_error_info() {
        Some(info) => format!("{} ({})", status.message(), info.reason),
        None if std::error::Error::source(status).is_some() => {
            let cause = anyhow::Error::from(status.clone());
            format!(
                "the connection to {} failed: {}{advice}",
                connection::address(),
                cause.root_cause()
            )
        }
        None => format!("{} ({:?})", status.message(), status.code()),
    }
}

/// Whether to open the stream again.
pub fn is_retriable(status: &Status) -> bool {
    // A connection that breaks mid-stream has an I/O error as its source, under any code.
    std::error::Error::source(status).is_some()
        || matches!(
            status.code(),
            Code::Unavailable | Code::ResourceExhausted | Code::Aborted
        )
}

/// Waits between attempts to open a stream again.
pub struct Reconnect {
    backoff: Backoff,
    has_failed: bool,
    has_worked: bool,
}

impl Reconnect {
    pub fn new() -> Self {
        Self {
            backoff: Backoff::new(Duration::from_millis(200), Duration::from_millis(3200)),
            has_failed: false,
            has_worked: false,
        }
    }

    /// For a stream that has worked, and must soon be open again.
    pub fn promptly() -> Self {
        Self {
            has_worked: true,
            ..Self::new()
        }
    }

    /// Fails if the status needs a person.
    pub async fn wait(&mut self, status: Status) -> anyhow::Result<()> {
        // The token's file may hold a newer one by now.
        let is_expired = status
            .get_details_error_info()
            .is_some_and(|info| info.reason == Reason::CredentialsExpired.name());
        if !(is_retriable(&status) || is_expired && !self.has_failed) {
            return Err(failure(status));
        }
        let cause = match self.has_worked {
            true => describe_with(&status, ""),
            false => describe(&status),
        };
        remark(&format!("{cause}; trying again"));
        self.has_failed = true;
        tokio::time::sleep(self.backoff.next_delay()).await;
        Ok(())
    }
}
