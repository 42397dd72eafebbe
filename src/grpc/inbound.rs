//! Reads the messages of a request stream: gRPC's framing, decompression, and their memory.
//!
//! tonic does the first two as well, but only on its way into the decoder. A message's memory must
//! be reserved before it is read, and its lists counted before it is decoded.

use std::{future::pending, io::Read, time::Duration};

use axum::{
    body::{Body, BodyDataStream},
    http::HeaderMap,
};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use flate2::read::{GzDecoder, ZlibDecoder};
use futures_util::StreamExt;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Status, metadata::MetadataValue};

use crate::{
    memory::{MemoryBudget, Reservation},
    model::{Problem, limits::MIB},
};

/// A flag for compression, and the length.
const HEADER_BYTES: usize = 5;
/// A message that takes no more memory than this is never refused. It could be an Ack.
const SMALL_BYTES: usize = 64 * 1024;
/// Room for one Ack for each record of the largest window.
const READ_AHEAD_BYTES: usize = 16 * MIB;
/// A message that stops arriving must not keep its reservation.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const MEMORY_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct MessageLimits {
    /// Before and after decompression.
    pub max_bytes: usize,
    /// How many copies of a message exist at once while it is handled.
    pub copies: usize,
    /// How long a message waits for memory before it is refused.
    pub memory_timeout: Duration,
}

#[derive(Clone, Copy)]
enum Encoding {
    Identity,
    Gzip,
    Deflate,
}

impl Encoding {
    fn of(headers: &HeaderMap) -> Option<Self> {
        match headers.get("grpc-encoding").map(|name| name.as_bytes()) {
            None | Some(b"identity") => Some(Self::Identity),
            Some(b"gzip") => Some(Self::Gzip),
            Some(b"deflate") => Some(Self::Deflate),
            Some(_) => None,
        }
    }
}

pub struct Inbound {
    body: BodyDataStream,
    /// How the body ended, once it has.
    end: Option<Result<(), Status>>,
    buffer: BytesMut,
    /// For what [`Inbound::read_ahead`] has put in the buffer.
    buffer_memory: Reservation,
    encoding: Option<Encoding>,
    limits: MessageLimits,
    budget: MemoryBudget,
}

pub struct Message {
    pub bytes: Bytes,
    pub memory: MessageMemory,
}

/// What one message has reserved.
pub struct MessageMemory {
    pub reservation: Reservation,
    timeout: Duration,
}

impl MessageMemory {
    pub async fn grow(&mut self, more: usize) -> Result<(), Problem> {
        let bytes = self.reservation.bytes() + more;
        if bytes <= SMALL_BYTES {
            self.reservation.set(bytes);
            return Ok(());
        }
        let deadline = Instant::now() + self.timeout;
        loop {
            match self.reservation.try_grow(more) {
                Err(_) if Instant::now() < deadline => sleep(MEMORY_POLL_INTERVAL).await,
                outcome => return outcome,
            }
        }
    }
}

impl Message {
    /// As an uncompressed frame.
    pub fn frame(bytes: Bytes) -> [Bytes; 2] {
        let mut header = BytesMut::with_capacity(HEADER_BYTES);
        header.put_u8(0);
        header.put_u32(bytes.len() as u32);
        [header.freeze(), bytes]
    }
}

impl Inbound {
    pub fn can_decode(headers: &HeaderMap) -> bool {
        Encoding::of(headers).is_some()
    }

    /// For a request that fails [`Inbound::can_decode`].
    pub fn unknown_encoding() -> Status {
        let mut status =
            Status::unimplemented("the request's grpc-encoding is not gzip or deflate");
        let accepted = MetadataValue::from_static("gzip,deflate,identity");
        status
            .metadata_mut()
            .insert("grpc-accept-encoding", accepted);
        status
    }

    pub fn new(
        headers: &HeaderMap,
        body: Body,
        limits: MessageLimits,
        budget: MemoryBudget,
    ) -> Self {
        Self {
            body: body.into_data_stream(),
            end: None,
            buffer: BytesMut::new(),
            buffer_memory: budget.empty_reservation(),
            encoding: Encoding::of(headers),
            limits,
            budget,
        }
    }

    pub fn budget(&self) -> &MemoryBudget {
        &self.budget
    }

    /// `None` is the end of the stream. Not safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Message>, Status> {
        while self.buffer.len() < HEADER_BYTES {
            match self.end.clone() {
                None => self.read_chunk().await,
                Some(end) if self.buffer.is_empty() => return end.map(|()| None),
                Some(end) => return Err(cut_off(end)),
            }
        }
        let is_compressed = self.buffer.get_u8() != 0;
        let length = self.buffer.get_u32() as usize;
        self.check_length(length)?;
        let mut memory = MessageMemory {
            reservation: self.budget.empty_reservation(),
            timeout: self.limits.memory_timeout,
        };
        memory.grow(length * self.limits.copies).await?;
        let mut bytes = self.take(length).await?;
        if is_compressed {
            bytes = self.decompress(&bytes, &mut memory).await?;
        }
        Ok(Some(Message { bytes, memory }))
    }

    /// Waits for the end of a unary request, and drops whatever follows its message. A stream that
    /// is dropped before its end is reset, and h2 allows a connection only so many resets.
    pub async fn finish(mut self) -> Result<(), Status> {
        let drained = async { while let Some(Ok(_)) = self.body.next().await {} };
        let stalled = |_| Status::deadline_exceeded("the request did not end after its message");
        timeout(STALL_TIMEOUT, drained).await.map_err(stalled)
    }

    /// Moves what arrives into the buffer, up to a bound, and never completes. Safe to cancel.
    ///
    /// h2 keeps 256 bytes for each unread frame, and ends the connection when there are too many.
    pub async fn read_ahead<T>(&mut self) -> T {
        while self.end.is_none()
            && self.buffer.len() < READ_AHEAD_BYTES
            && (self.buffer.len() < MIB || !self.budget.is_short())
        {
            self.read_chunk().await;
            self.buffer_memory.set(self.buffer.capacity());
        }
        pending().await
    }

    async fn read_chunk(&mut self) {
        match self.body.next().await {
            Some(Ok(chunk)) => self.buffer.put(chunk),
            Some(Err(error)) => self.end = Some(Err(Status::from_error(error.into()))),
            None => self.end = Some(Ok(())),
        }
    }

    async fn take(&mut self, length: usize) -> Result<Bytes, Status> {
        self.buffer
            .reserve(length.saturating_sub(self.buffer.len()));
        while self.buffer.len() < length {
            if let Some(end) = self.end.clone() {
                return Err(cut_off(end));
            }
            let stalled = |_| Status::deadline_exceeded("the rest of a message did not arrive");
            timeout(STALL_TIMEOUT, self.read_chunk())
                .await
                .map_err(stalled)?;
        }
        let bytes = self.buffer.split_to(length).freeze();
        if self.buffer.len() < HEADER_BYTES || length > SMALL_BYTES && self.buffer.len() < length {
            // The rest would keep the whole allocation alive.
            self.buffer = self.buffer[..].into();
            self.buffer_memory.set(self.buffer.len());
        }
        Ok(bytes)
    }

    async fn decompress(
        &mut self,
        bytes: &[u8],
        memory: &mut MessageMemory,
    ) -> Result<Bytes, Status> {
        let mut decoder: Box<dyn Read + Send> = match self.encoding {
            Some(Encoding::Gzip) => Box::new(GzDecoder::new(bytes)),
            Some(Encoding::Deflate) => Box::new(ZlibDecoder::new(bytes)),
            _ => {
                return Err(Status::internal(
                    "a compressed message needs a grpc-encoding",
                ));
            }
        };
        let mut plain = Vec::new();
        loop {
            let step = decoder.by_ref().take(MIB as u64).read_to_end(&mut plain);
            let corrupt = |error| Status::internal(format!("cannot decompress a message: {error}"));
            let added = step.map_err(corrupt)?;
            self.check_length(plain.len())?;
            memory.grow(added * self.limits.copies).await?;
            if added < MIB {
                return Ok(plain.into());
            }
            tokio::task::yield_now().await;
        }
    }

    fn check_length(&self, length: usize) -> Result<(), Status> {
        let limit = self.limits.max_bytes;
        match length <= limit {
            true => Ok(()),
            false => Err(Status::out_of_range(format!(
                "the message is too large: the limit is {limit} bytes, before compression"
            ))),
        }
    }
}

fn cut_off(end: Result<(), Status>) -> Status {
    (end.err()).unwrap_or_else(|| Status::internal("the request stream ended inside a message"))
}
