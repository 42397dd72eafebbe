//! Reaching the server, and what to make of its errors.

use std::time::Duration;

use anyhow::{Context, anyhow};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};
use tonic_types::StatusExt;

use super::output::remark;

/// The largest message that a command takes.
pub const RECEIVE_BYTES: u32 = 256 << 20;

const PATIENCE: Duration = Duration::from_secs(10);

/// The channel connects again by itself if the server goes away later.
pub async fn connect(server: &str) -> anyhow::Result<Channel> {
    let address = format!("http://{}", server.trim_start_matches("http://"));
    let endpoint = Endpoint::from_shared(address)
        .map_err(|_| anyhow!("--server {server:?} is not HOST:PORT"))?
        .connect_timeout(PATIENCE)
        .http2_keep_alive_interval(PATIENCE)
        .keep_alive_timeout(PATIENCE);
    let connected = endpoint.connect().await;
    connected
        .map_err(|error| anyhow!("{}", anyhow::Error::from(error).root_cause()))
        .with_context(|| format!("cannot reach topicwire at {server}; start it, or set --server"))
}

pub fn failure(status: Status) -> anyhow::Error {
    anyhow!(describe(&status))
}

fn describe(status: &Status) -> String {
    match status.get_details_error_info() {
        Some(info) => format!("{} ({})", status.message(), info.reason),
        None => format!("{} ({:?})", status.message(), status.code()),
    }
}

/// Whether to open the stream again.
pub fn is_passing(status: &Status) -> bool {
    // A connection that breaks mid-stream has an I/O error as its source, under any code.
    std::error::Error::source(status).is_some()
        || matches!(
            status.code(),
            Code::Unavailable | Code::ResourceExhausted | Code::Aborted
        )
}

/// Waits between attempts to open a stream again.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Fails if the status needs a person.
    pub async fn wait(&mut self, status: Status) -> anyhow::Result<()> {
        if !is_passing(&status) {
            return Err(failure(status));
        }
        remark(&format!("{}; trying again", describe(&status)));
        let longest = Duration::from_millis(200) * (1 << self.failures.min(4));
        self.failures += 1;
        tokio::time::sleep(longest.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        Ok(())
    }
}
