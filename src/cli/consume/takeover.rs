//! Lets the next session of `consume` take the place of the last one in its group.
//!
//! Each batch is written out before the next event is read, so no record is ever held.

use std::{
    future::pending,
    ops::Range,
    time::{Duration, Instant},
};

use http_body_util::BodyExt;
use tokio::time::{sleep, timeout};
use tonic::{Status, body::Body, codegen::http};
use tonic_types::StatusExt;

use crate::{
    api::v1::{self, access_service_client::AccessServiceClient, subscribe_response::Event},
    cli::connection::{Channel, Server, connect},
};

const TICK: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const PROBES_APART: Duration = Duration::from_millis(200);

/// It stays empty unless a session has opened with a lease.
#[derive(Default)]
pub struct Place {
    /// What the server has sent since its last Checkpoint.
    receipts: Vec<u8>,
    /// The acks that no Checkpoint has counted.
    acked_ids: Vec<u64>,
    lease: Option<Duration>,
    /// How many streams in a row were left for their silence.
    silent_streams: u32,
    is_open: bool,
    /// When the last event came, and since when none has taken half of the lease.
    heard: Option<(Instant, Instant)>,
}

impl Place {
    pub fn takeover(&self) -> v1::Takeover {
        v1::Takeover {
            receipts: self.receipts.clone().into(),
            acked_ids: self.acked_ids.clone(),
            ..v1::Takeover::default()
        }
    }

    pub fn on_event(&mut self, event: &Event) {
        let (now, lease) = (Instant::now(), self.lease.unwrap_or_default());
        let is_calm = |&(last, _): &(Instant, _)| self.is_open && now - last < lease / 2;
        let calm_since = self.heard.filter(is_calm).map_or(now, |(_, since)| since);
        self.heard = Some((now, calm_since));
        if now - calm_since >= lease {
            self.silent_streams = 0;
        }
        match event {
            Event::Opened(opened) => {
                self.is_open = true;
                self.lease = opened.lease.and_then(|lease| lease.try_into().ok());
            }
            Event::Batch(batch) => self.receipts.extend_from_slice(&batch.receipt),
            Event::Checkpoint(checkpoint) => {
                self.receipts = checkpoint.receipt.to_vec();
                let acked = &mut self.acked_ids;
                acked.drain(..acked.len().min(checkpoint.acked_count as usize));
            }
            _ => {}
        }
    }

    /// The server counts acks by their ids, so `through` serves only a session without a lease.
    pub fn ack(&mut self, ids: Range<u64>) -> v1::Ack {
        let mut ack = v1::Ack::default();
        if self.lease.is_some() {
            ack.ids = ids.collect();
            self.acked_ids.extend(&ack.ids);
        } else {
            ack.through = ids.max().unwrap_or(0);
        }
        ack
    }

    fn is_kept(&self) -> bool {
        (self.heard.zip(self.lease)).is_some_and(|((last, _), lease)| last.elapsed() < lease)
    }

    /// A load balancer may send a new stream to the same frozen instance as the last.
    pub async fn no_headers(&self) {
        let is_hurried = self.silent_streams > 0 && self.is_kept();
        match self.lease.filter(|_| is_hurried) {
            Some(lease) => sleep(lease / 10).await,
            None => self.silence().await,
        }
    }

    /// Returns when a stream that has said nothing since the call should be left.
    pub async fn silence(&self) {
        let Some(lease) = self.lease else {
            return pending().await;
        };
        // A slow link or a slow Open must get through in the end.
        let patience = (lease / 2).saturating_mul(2u32.saturating_pow(self.silent_streams));
        // Ticks are counted, so that a pause of this process does not look like silence.
        for _ in 0..patience.as_millis().div_ceil(TICK.as_millis()) {
            sleep(TICK).await;
        }
    }

    /// Returns whether the place is kept for the next session, which must then hurry.
    pub fn on_end(&mut self, end: &End) -> bool {
        self.silent_streams = match end {
            End::Unanswered if self.is_kept() => self.silent_streams.max(1),
            End::Silent | End::Unanswered => self.silent_streams + 1,
            _ => 0,
        };
        let was_open = std::mem::take(&mut self.is_open);
        let has_reason =
            matches!(end, End::Failed(status) if status.get_details_error_info().is_some());
        if was_open && has_reason {
            *self = Self::default();
        }
        self.is_kept()
    }
}

/// How a stream has ended, unless it has ended well.
pub enum End {
    Failed(Status),
    Silent,
    /// Not even its headers have come.
    Unanswered,
    /// Its instance is stopping, and another has answered on this channel.
    Moved(Channel),
}

impl From<Status> for End {
    fn from(status: Status) -> Self {
        Self::Failed(status)
    }
}

/// Returns a new connection, once an instance has answered on it.
pub async fn another_instance(server: &Server) -> Channel {
    let probe = async || {
        let channel = connect(server).await.ok()?;
        let mut client = AccessServiceClient::new(channel.clone());
        client.get_caller(v1::GetCallerRequest {}).await.ok()?;
        Some(channel)
    };
    loop {
        if let Ok(Some(channel)) = timeout(PROBE_TIMEOUT, probe()).await {
            return channel;
        }
        sleep(PROBES_APART).await;
    }
}

/// Makes the end of the commands reset the stream. A half-close would give the place up.
pub fn without_half_close(request: http::Request<Body>) -> http::Request<Body> {
    let reset = async { Some(Err(Status::cancelled("the client has left the stream"))) };
    request.map(|body| Body::new(body.with_trailers(reset)))
}
