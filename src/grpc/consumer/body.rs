//! The body of Subscribe's response. tonic's would copy each message whole, into a buffer that
//! keeps its largest size and that nothing counts.
//!
//! Invariant: hyper never holds a large record, only copies of two chunks of it. So a client that
//! does not read cannot keep the record in memory once its stream is cut.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    http::{HeaderMap, header::CONTENT_TYPE},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream::poll_fn};
use http_body_util::StreamBody;
use hyper::body::Frame;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::PollSemaphore;
use tonic::{Status, metadata::GRPC_CONTENT_TYPE};

use crate::{
    grpc::{batch::Response, streams::Streamed},
    memory::{MemoryBudget, Reservation},
};

/// Messages that are ready share a frame, until it has this much.
const GATHERED_BYTES: usize = 32 * 1024;
/// A session's own reservation covers frames up to this size.
const UNCOUNTED_BYTES: usize = 8 * 1024;
const CHUNK_BYTES: usize = 64 * 1024;
const CHUNKS_UNDER_WAY: usize = 2;

pub struct ResponseBody(Arc<Mutex<State>>);

/// Watches and ends a body that hyper may never poll again.
pub struct Control(Weak<Mutex<State>>);

struct State {
    budget: MemoryBudget,
    /// Unset once they have ended.
    responses: Option<Streamed<Response>>,
    /// The rest of a message that has a large record.
    unsent: VecDeque<Bytes>,
    chunks: PollSemaphore,
    /// For the trailers, until they are sent.
    ending: Option<Status>,
    /// When hyper last took a frame. Unset while it waits for the session.
    taken_at: Option<Instant>,
    waker: Waker,
}

/// Bytes that count as used until their last user, which is usually h2, has dropped them.
struct Counted {
    bytes: Vec<u8>,
    _memory: Reservation,
    _chunk: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl ResponseBody {
    pub fn new(budget: MemoryBudget) -> Self {
        Self(Arc::new(Mutex::new(State {
            budget,
            responses: None,
            unsent: VecDeque::new(),
            chunks: PollSemaphore::new(Semaphore::new(CHUNKS_UNDER_WAY).into()),
            ending: None,
            taken_at: None,
            waker: Waker::noop().clone(),
        })))
    }

    pub fn control(&self) -> Control {
        Control(Arc::downgrade(&self.0))
    }

    pub fn respond(self, responses: Streamed<Response>) -> axum::response::Response {
        self.0.lock().responses = Some(responses);
        let frames = poll_fn(move |context| self.0.lock().poll_frame(context));
        let body = Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)));
        let mut response = axum::response::Response::new(body);
        response
            .headers_mut()
            .insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        response
    }
}

impl Control {
    /// For how long the client has had no room for what is ready.
    pub fn unread_for(&self) -> Duration {
        let taken_at = self.0.upgrade().and_then(|state| state.lock().taken_at);
        taken_at.map_or(Duration::ZERO, |taken_at| taken_at.elapsed())
    }

    /// Drops all that hyper has not taken, even within a message.
    pub fn cut(&self, status: Status) {
        if let Some(state) = self.0.upgrade() {
            let mut state = state.lock();
            state.unsent.clear();
            state.end(status);
            state.waker.wake_by_ref();
        }
    }
}

impl State {
    fn poll_frame(&mut self, context: &mut Context) -> Poll<Option<Frame<Bytes>>> {
        self.waker.clone_from(context.waker());
        let whole = self.unsent.is_empty().then(|| self.encode_ready(context));
        let data = if let Some(whole) = whole.flatten() {
            whole
        } else if !self.unsent.is_empty() {
            let permit = ready!(self.chunks.poll_acquire(context));
            self.next_chunk(permit)
        } else if self.responses.is_some() {
            self.taken_at = None;
            return Poll::Pending;
        } else {
            return Poll::Ready(self.ending.take().map(trailers));
        };
        self.taken_at = Some(Instant::now());
        Poll::Ready(Some(Frame::data(data)))
    }

    /// The messages that are ready. If one has a large record, they are left in `unsent` instead.
    fn encode_ready(&mut self, context: &mut Context) -> Option<Bytes> {
        let mut buffer = Vec::new();
        let mut splices = Vec::new();
        while buffer.len() < GATHERED_BYTES
            && splices.is_empty()
            && let Some(responses) = &mut self.responses
            && let Poll::Ready(next) = responses.poll_next_unpin(context)
        {
            match next {
                Some(Ok(response)) => splices = response.encode(&mut buffer),
                Some(Err(status)) => self.end(status),
                None => self.end(Status::ok("")),
            }
        }
        let encoded = self.counted(buffer, None);
        if splices.is_empty() {
            return Some(encoded).filter(|encoded| !encoded.is_empty());
        }
        let mut start = 0;
        for (at, part) in splices {
            self.unsent.extend([encoded.slice(start..at), part]);
            start = at;
        }
        self.unsent.push_back(encoded.slice(start..));
        self.unsent.retain(|part| !part.is_empty());
        None
    }

    fn next_chunk(&mut self, permit: Option<OwnedSemaphorePermit>) -> Bytes {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        while chunk.len() < CHUNK_BYTES
            && let Some(part) = self.unsent.front_mut()
        {
            chunk.extend_from_slice(&part.split_to(part.len().min(CHUNK_BYTES - chunk.len())));
            self.unsent.pop_front_if(|part| part.is_empty());
        }
        self.counted(chunk, permit)
    }

    fn counted(&self, bytes: Vec<u8>, chunk: Option<OwnedSemaphorePermit>) -> Bytes {
        if bytes.capacity() <= UNCOUNTED_BYTES {
            return bytes.into();
        }
        Bytes::from_owner(Counted {
            _memory: self.budget.count(bytes.capacity()),
            _chunk: chunk,
            bytes,
        })
    }

    fn end(&mut self, status: Status) {
        self.responses = None;
        self.ending = Some(status);
    }
}

fn trailers(status: Status) -> Frame<Bytes> {
    let mut trailers = HeaderMap::new();
    if let Err(unencodable) = status.add_header(&mut trailers) {
        unencodable.add_header(&mut trailers).ok();
    }
    Frame::trailers(trailers)
}
