//! ConsumerService.

use std::{error::Error, time::Duration};

use async_stream::try_stream;
use futures_util::FutureExt;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Request, Response, Status, Streaming};

use super::{HEARTBEAT, Streamed, commands, events, fields, guard::caller, open, paging::Paging};
use crate::{
    access::{Action, Kind},
    api::v1::{
        self, consumer_service_server::ConsumerService, subscribe_request::Command as Sent,
        subscribe_response::Event as Message,
    },
    model::Reason,
    session::{self, Command, Sessions, Summary, shutting_down},
};

const OPEN_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct ConsumerApi {
    pub sessions: Sessions,
    pub longest_drain: Duration,
    pub shutdown: CancellationToken,
    pub tasks: TaskTracker,
}

type Inbound = Streaming<v1::SubscribeRequest>;

#[tonic::async_trait]
impl ConsumerService for ConsumerApi {
    type SubscribeStream = Streamed<v1::SubscribeResponse>;

    /// Answers at once, since some clients wait for the headers before they send Open.
    async fn subscribe(
        &self,
        request: Request<Inbound>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let caller = caller(&request)?;
        let (api, mut inbound) = (self.clone(), request.into_inner());
        let stream = try_stream! {
            let (open, command_id) = api.first_message(&mut inbound).await?;
            // The rules may have changed while Open was awaited.
            let caller = caller.clone().changed().now_or_never().unwrap_or(Ok(caller))?;
            let spec = open::spec(&open, api.longest_drain)?;
            let (requests, mut events) = api.sessions.open(spec, command_id, caller)?;
            // On its own task, so that acks are heard while the client is slow to read.
            api.tasks.spawn(forward(inbound, requests));
            let mut is_open = false;
            loop {
                let message = match timeout(HEARTBEAT, events.next()).await {
                    Ok(next) => match next? {
                        Some(event) => events::message(event, open.text),
                        None => break,
                    },
                    // Opened is always the first event.
                    Err(_) if !is_open => continue,
                    Err(_) => Message::Heartbeat(v1::Heartbeat {}),
                };
                is_open = true;
                yield v1::SubscribeResponse { event: Some(message) };
            }
        };
        Ok(Response::new(Box::pin(stream)))
    }

    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> Result<Response<v1::ListSessionsResponse>, Status> {
        let (caller, request) = (caller(&request)?, request.into_inner());
        let paging = Paging::new(request.page_size, &request.page_token)?;
        let groups = fields::visible_groups(&caller, request.groups.as_ref())?;
        let topics = caller.fence(Action::Describe, Kind::Topic);
        let is_wanted = |session: &Summary| match &session.group_id {
            Some(id) => groups.matches(id),
            None if request.groups.is_some() => false,
            None => session.caller == caller.name() || session.is_within(&topics),
        };
        let wanted = self.sessions.list().into_iter().filter(is_wanted);
        let wanted = wanted.map(|it| it.confined(&topics));
        let (sessions, next_page_token) =
            paging.cut(wanted.map(events::session), |session| &session.session_id);
        Ok(Response::new(v1::ListSessionsResponse {
            sessions,
            next_page_token,
            replica: self.sessions.replica().to_owned(),
        }))
    }
}

impl ConsumerApi {
    async fn first_message(&self, inbound: &mut Inbound) -> Result<(v1::Open, String), Status> {
        let not_open = |cause: &str| Reason::NotOpen.because(format!("send Open first: {cause}"));
        let first = timeout(OPEN_PATIENCE, inbound.message());
        let first = (self.shutdown.run_until_cancelled(first).await).ok_or_else(shutting_down)?;
        let first = first.map_err(|_| not_open("nothing came in 30 seconds"))?;
        let first = first.map_err(|status| not_open(status.message()))?;
        match first.ok_or_else(|| not_open("the request stream was empty"))? {
            v1::SubscribeRequest {
                command: Some(Sent::Open(open)),
                command_id,
            } => {
                fields::id("command_id", &command_id)?;
                Ok((open, command_id))
            }
            _ => Err(not_open("the stream began with another command").into()),
        }
    }
}

/// Ends with the request stream or with the session.
async fn forward(mut inbound: Inbound, session: mpsc::Sender<session::Request>) {
    let unasked = |command| session::Request {
        command_id: String::new(),
        command,
    };
    let pass_on = async {
        // A cancel looks like a half-close here. The session tells them apart by its outbox.
        let last = loop {
            match inbound.message().await {
                Ok(Some(message)) => session.send(commands::request(message)).await?,
                Ok(None) => break Command::HalfClose,
                // An I/O error is the source when the connection broke. The outbox shows that.
                Err(status) if status.source().is_some() => return Ok(()),
                Err(status) => break Command::Garbled(status.message().to_owned()),
            }
        };
        session.send(unasked(Ok(last))).await
    };
    tokio::select! {
        _ = pass_on => {}
        () = session.closed() => {}
    }
}
