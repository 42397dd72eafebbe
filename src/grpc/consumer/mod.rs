//! ConsumerService. It has routes of its own, since Subscribe reads and writes its streams itself.

mod body;
mod eviction;

use std::time::Duration;

use async_stream::try_stream;
use axum::{Router, routing::any};
use body::ResponseBody;
use eviction::Eviction;
use futures_util::FutureExt;
use tokio::time::timeout;
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};
use tonic::{Code, Request, Response, Status, codec::CompressionEncoding, server::Grpc};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::{
    admission,
    auth::caller,
    batch,
    commands::CommandStream,
    deadline::deadline,
    events, fields,
    fleet::Fleet,
    inbound::Inbound,
    open,
    streams::{HEARTBEAT_INTERVAL, RpcResult, until},
};
use crate::{
    api::v1::{
        self, consumer_service_server::SERVICE_NAME, subscribe_request::Command as Sent,
        subscribe_response::Event as Message,
    },
    groups::ADMIN_TIMEOUT,
    model::Reason,
    session::{Event, Sessions},
};

const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
const RENEWALS_PER_LEASE: u32 = 5;

#[derive(Clone)]
pub struct ConsumerApi {
    pub sessions: Sessions,
    pub fleet: Fleet,
    pub longest_drain: Duration,
    pub shutdown: CancellationToken,
    pub tasks: TaskTracker,
}

impl ConsumerApi {
    pub fn into_router(self) -> Router {
        let api = self.clone();
        let subscribe = async move |request: axum::extract::Request| {
            api.subscribe(request).unwrap_or_else(Status::into_http)
        };
        let list_sessions = async move |request: axum::extract::Request| {
            let method = service_fn(|request| self.list_sessions(request));
            Grpc::new(ProstCodec::default())
                .accept_compressed(CompressionEncoding::Gzip)
                .accept_compressed(CompressionEncoding::Deflate)
                .unary(method, request)
                .await
        };
        Router::new()
            .route(&format!("/{SERVICE_NAME}/Subscribe"), any(subscribe))
            .route(&format!("/{SERVICE_NAME}/ListSessions"), any(list_sessions))
    }

    /// Answers at once, since some clients wait for the headers before they send Open.
    fn subscribe(
        &self,
        request: axum::extract::Request,
    ) -> Result<axum::response::Response, Status> {
        if !Inbound::can_decode(request.headers()) {
            return Err(Inbound::unknown_encoding());
        }
        let request = Request::from_http(request);
        let caller = caller(&request)?;
        let api = self.clone();
        let mut inbound = admission::commands(&request)?;
        let body = ResponseBody::new(inbound.inbound.budget().clone());
        let control = body.control();
        let stream = try_stream! {
            let (open, command_id) = api.first_message(&mut inbound).await?;
            // The rules may have changed while Open was awaited.
            let caller = caller.clone().changed().now_or_never().unwrap_or(Ok(caller))?;
            let spec = open::spec(&open, api.longest_drain)?;
            let takeover = open::takeover(&open, &spec)?;
            let form = batch::Form::of(&open);
            drop(open);
            let (requests, mut events) = api.sessions.open((spec, takeover), command_id, caller)?;
            // On its own task, so that acks are heard while the client is slow to read.
            let commands = api.tasks.spawn(inbound.forward(requests)).abort_handle();
            let eviction = Eviction { holder: events.holder(), body: control, commands };
            let mut eviction = Some(eviction);
            let mut _watch = None;
            // Opened is always the first event.
            let mut quiet = Duration::MAX;
            loop {
                let Ok(next) = timeout(quiet, events.next()).await else {
                    yield batch::Response::Other(Message::Heartbeat(v1::Heartbeat {}));
                    continue;
                };
                let Some(event) = next? else { break };
                if let Event::Opened { session_id, lease, .. } = &event {
                    quiet = lease.map_or(HEARTBEAT_INTERVAL, |lease| lease / RENEWALS_PER_LEASE);
                    let watch = eviction.take().map(|eviction| eviction.when_due(session_id.clone()));
                    _watch = watch.map(|watch| AbortOnDropHandle::new(tokio::spawn(watch)));
                }
                yield events::response(event, form);
            }
        };
        Ok(body.respond(Box::pin(stream)))
    }

    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> RpcResult<v1::ListSessionsResponse> {
        let deadline = deadline(&request, ADMIN_TIMEOUT);
        let listed = self
            .fleet
            .list_sessions(&caller(&request)?, request.get_ref(), deadline)
            .await;
        Ok(Response::new(listed?))
    }

    async fn first_message(
        &self,
        inbound: &mut CommandStream,
    ) -> Result<(v1::Open, String), Status> {
        let not_open = |cause: &str| Reason::NotOpen.because(format!("send Open first: {cause}"));
        let first = timeout(OPEN_TIMEOUT, inbound.next());
        let first = until(&self.shutdown, first).await?;
        let first = first.map_err(|_| not_open("nothing came in 30 seconds"))?;
        let first = first.map_err(|status| match status.code() {
            Code::ResourceExhausted => status,
            _ => not_open(status.message()).into(),
        })?;
        let first = first.ok_or_else(|| not_open("the request stream was empty"))?;
        let Some(Sent::Open(open)) = first.command? else {
            return Err(not_open("the stream began with another command").into());
        };
        fields::id("command_id", &first.command_id)?;
        Ok((open, first.command_id))
    }
}
