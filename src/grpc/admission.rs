//! The layer that admits a call only if the memory budget has room for it, and for its request.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures_util::stream;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tonic::Status;

use super::{
    commands::CommandStream,
    inbound::{Inbound, Message, MessageLimits},
    schema::Schema,
};
use crate::{
    memory::{MemoryBudget, Reservation},
    model::{
        Problem, Reason,
        limits::{COMMAND_BYTES, MIB, PRODUCE_REQUEST_BYTES, REQUEST_BYTES},
    },
};

/// Refusing a command ends its session, so it waits for memory first.
const COMMAND_MEMORY_TIMEOUT: Duration = Duration::from_secs(10);
const PRODUCE_CALL_BYTES: usize = 32 * 1024;
/// What gRPC buffers for a client that does not read.
const WATCH_BYTES: usize = 512 * 1024;
/// With the prefetch of its reader.
const LOG_WATCH_BYTES: usize = 8 * MIB;

/// Subscribe's request stream, which its handler reads without tonic.
#[derive(Clone)]
struct Commands(Arc<Mutex<Option<CommandStream>>>);

/// What a call has reserved, until its last clone is dropped.
#[derive(Clone)]
pub struct CallMemory {
    _reservations: Arc<[Reservation]>,
}

pub async fn admit(State(budget): State<MemoryBudget>, request: Request, next: Next) -> Response {
    // tonic refuses an encoding that it does not know, and lists those that it does.
    let schema = Schema::of_request(request.uri().path());
    let Some(schema) = schema.filter(|_| Inbound::can_decode(request.headers())) else {
        return next.run(request).await;
    };
    match prepare(request, schema, budget).await {
        Ok(request) => {
            let memory = request.extensions().get::<CallMemory>().cloned();
            let response = next.run(request).await;
            let keep_memory = move |_: &_| {
                let _until_the_call_ends = &memory;
            };
            response.map(|body| Body::new(body.inspect_frame(keep_memory)))
        }
        Err(status) => status.into_http(),
    }
}

/// Gives tonic the request's one message, uncompressed and known to fit.
async fn prepare(
    request: Request,
    schema: &'static Schema,
    budget: MemoryBudget,
) -> Result<Request, Status> {
    let (mut head, body) = request.into_parts();
    let (service, method) = head.uri.path().rsplit_once('/').unwrap_or_default();
    let mut limits = MessageLimits {
        max_bytes: match service.ends_with("GroupService") {
            true => COMMAND_BYTES,
            false => REQUEST_BYTES,
        },
        // Here, in tonic, and decoded or in librdkafka.
        copies: 3,
        memory_timeout: Duration::ZERO,
    };
    let call_bytes = match method {
        "Subscribe" => {
            limits.max_bytes = COMMAND_BYTES;
            limits.copies = 2;
            limits.memory_timeout = COMMAND_MEMORY_TIMEOUT;
            let inbound = Inbound::new(&head.headers, body, limits, budget);
            let commands = Commands(Arc::new(Mutex::new(Some(CommandStream {
                inbound,
                schema,
            }))));
            head.extensions.insert(commands);
            return Ok(Request::from_parts(head, Body::empty()));
        }
        "Produce" => {
            limits.max_bytes = PRODUCE_REQUEST_BYTES;
            Some(PRODUCE_CALL_BYTES)
        }
        "WatchOffsetsLog" | "ListDeadLetters" | "ReplayDeadLetters" | "UndoOffsets" => {
            Some(LOG_WATCH_BYTES)
        }
        _ if method.starts_with("Watch") => Some(WATCH_BYTES),
        // An operator needs these most when the instance is in trouble.
        _ => None,
    };
    let mut reservations =
        Vec::from_iter(call_bytes.map(|bytes| budget.reserve(bytes)).transpose()?);
    let mut inbound = Inbound::new(&head.headers, body, limits, budget);
    let mut frame = Vec::new();
    // tonic answers a request that has no message.
    if let Some(Message { bytes, mut memory }) = inbound.next().await? {
        memory.grow(schema.decoded_bytes(&bytes)?).await?;
        reservations.push(memory.reservation);
        frame.extend(Message::frame(bytes).map(Ok::<_, Infallible>));
        inbound.finish().await?;
    }
    let body = Body::from_stream(stream::iter(frame));
    head.extensions.insert(CallMemory {
        _reservations: reservations.into(),
    });
    Ok(Request::from_parts(head, body))
}

/// The request stream of a Subscribe call.
pub fn commands<T>(request: &tonic::Request<T>) -> Result<CommandStream, Problem> {
    let commands = request.extensions().get::<Commands>();
    let taken = commands.and_then(|commands| commands.0.lock().take());
    taken.ok_or_else(|| Reason::Internal.because("the call has not passed admission"))
}
