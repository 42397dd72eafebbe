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
    methods::{self, Cost},
    schema::Schema,
};
use crate::{
    memory::{MemoryBudget, Reservation},
    model::{Problem, Reason, limits::COMMAND_BYTES},
};

/// A command waits this long for memory, because refusing it ends its session.
const COMMAND_MEMORY_TIMEOUT: Duration = Duration::from_secs(10);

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
    let path = request.uri().path();
    let known = Schema::of_request(path).zip(methods::find(path));
    let Some((schema, (.., cost))) = known.filter(|_| Inbound::can_decode(request.headers()))
    else {
        return next.run(request).await;
    };
    match prepare(request, schema, cost, budget).await {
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
    cost: Cost,
    budget: MemoryBudget,
) -> Result<Request, Status> {
    let (mut head, body) = request.into_parts();
    let Cost::Call(max_bytes, call_bytes) = cost else {
        let limits = MessageLimits {
            max_bytes: COMMAND_BYTES,
            copies: 2,
            memory_timeout: COMMAND_MEMORY_TIMEOUT,
        };
        let inbound = Inbound::new(&head.headers, body, limits, budget);
        let stream = Some(CommandStream { inbound, schema });
        head.extensions.insert(Commands(Arc::new(stream.into())));
        return Ok(Request::from_parts(head, Body::empty()));
    };
    let limits = MessageLimits {
        max_bytes,
        // One copy is here, one in tonic, and one is the decoded message or librdkafka's.
        copies: 3,
        memory_timeout: Duration::ZERO,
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
