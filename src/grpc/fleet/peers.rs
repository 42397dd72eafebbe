//! Calls the configured peers, each within a time limit.
//!
//! Invariant: only the addresses of `--peer` are called. Operators' calls are rare, so each opens its
//! own connections, and thereby uses the present addresses and CAs.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use axum::http::uri::Authority;
use futures_util::{
    FutureExt, Stream, StreamExt, TryStreamExt, future::join_all, stream::FuturesUnordered,
};
use tokio::{
    net::lookup_host,
    time::{Instant, timeout_at},
};
use tonic::{
    Request, Response, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use tonic_types::StatusExt;

use super::messages::{record_answer, record_request, relayed};
use crate::{
    access::Caller,
    api::{
        peer::{self, peer_service_client::PeerServiceClient},
        v1,
    },
    files::Files,
    grpc::events,
    model::{Problem, Reason, limits},
    operator::{Answers, EndCommand, FleetSession, PauseCommand, Peers, RecordAnswer, RecordQuery},
};

const PEER_TIMEOUT: Duration = Duration::from_secs(3);

pub type Client = PeerServiceClient<Channel>;

pub struct PeerConfig {
    pub names: Vec<Authority>,
    pub tls: Option<PeerTls>,
}

pub struct PeerTls {
    pub ca: Option<PathBuf>,
    pub name: Option<String>,
}

impl Peers for PeerConfig {
    fn session_ids(
        &self,
        caller: &Caller,
        group: &str,
        deadline: Instant,
    ) -> Answers<'_, Vec<String>> {
        let mut request = v1::ListSessionsRequest::default();
        request
            .groups
            .get_or_insert_default()
            .ids
            .push(group.into());
        let all_pages = |mut client: Client, request: Request<v1::ListSessionsRequest>| async move {
            let (metadata, extensions, mut asked) = request.into_parts();
            let mut ids = Vec::new();
            loop {
                let request =
                    Request::from_parts(metadata.clone(), extensions.clone(), asked.clone());
                let page = client.list_sessions(request).await?.into_inner();
                ids.extend(page.sessions.into_iter().map(|session| session.session_id));
                if page.next_page_token.is_empty() {
                    return Ok(Response::new(ids));
                }
                asked.page_token = page.next_page_token;
            }
        };
        self.ask((caller, "ListSessions"), request, deadline, all_pages)
    }

    fn record(
        &self,
        caller: &Caller,
        query: &RecordQuery,
        deadline: Instant,
    ) -> Answers<'_, Option<RecordAnswer>> {
        let (request, query) = (record_request(query), query.clone());
        let answers = if query.skip_reason.is_some() {
            let call =
                |mut client: Client, request| async move { client.skip_record(request).await };
            self.ask((caller, "SkipRecord"), request, deadline, call)
        } else {
            let call =
                |mut client: Client, request| async move { client.find_record(request).await };
            self.ask((caller, "FindRecord"), request, deadline, call)
        };
        answers.map_ok(move |it| record_answer(&query, it)).boxed()
    }

    fn set_pause(
        &self,
        caller: &Caller,
        command: &PauseCommand,
        deadline: Instant,
    ) -> Answers<'_, ()> {
        let request = peer::SetPauseRequest {
            group_id: command.group.clone(),
            partitions: command.partitions.iter().map(events::partition).collect(),
            change_ms: command.at_ms,
            resume: command.is_resume,
            end_ms: command.end_ms,
            reason: command.reason.clone(),
        };
        let call = |mut client: Client, request| async move { client.set_pause(request).await };
        let answers = self.ask((caller, "SetPause"), request, deadline, call);
        answers.map_ok(drop).boxed()
    }

    fn end(
        &self,
        caller: &Caller,
        command: &EndCommand,
        deadline: Instant,
    ) -> Answers<'_, Option<FleetSession>> {
        let request = v1::EndSessionRequest {
            session_id: command.session_id.clone(),
            dry_run: command.dry_run,
        };
        let call = |mut client: Client, request| async move { client.end_session(request).await };
        let answers = self.ask((caller, "EndSession"), request, deadline, call);
        answers.map_ok(|answer| answer.session.map(relayed)).boxed()
    }
}

impl PeerConfig {
    /// Calls `method` on every peer at once, on behalf of the caller.
    pub fn ask<Q: Clone + Send + 'static, R: Send + 'static, F>(
        &self,
        (caller, method): (&Caller, &str),
        message: Q,
        deadline: Instant,
        call: impl Fn(Client, Request<Q>) -> F + Copy + Send + 'static,
    ) -> Answers<'_, R>
    where
        F: Future<Output = Result<Response<R>, Status>> + Send + 'static,
    {
        let calls = self.call_all(caller.forwarding_token(method), message, deadline, call);
        calls.flatten_stream().boxed()
    }

    async fn call_all<Q: Clone, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        token: Option<String>,
        message: Q,
        deadline: Instant,
        call: impl Fn(Client, Request<Q>) -> F + Copy,
    ) -> impl Stream<Item = Result<R, Problem>> {
        let deadline = deadline.min(Instant::now() + PEER_TIMEOUT);
        let (addresses, problems) = self.resolve(deadline).await;
        let bearer = token.and_then(|token| format!("Bearer {token}").parse().ok());
        let calls = FuturesUnordered::new();
        for (address, name) in addresses {
            let mut request = Request::new(message.clone());
            if let Some(bearer) = &bearer {
                request
                    .metadata_mut()
                    .insert("authorization", Clone::clone(bearer));
            }
            let endpoint = self.endpoint(address, name);
            let attempt = async move {
                let channel = endpoint
                    .map_err(silent)?
                    .connect()
                    .await
                    .map_err(root_cause)
                    .map_err(silent)?;
                let response = call(Client::new(channel), request).await;
                response.map(Response::into_inner).map_err(describe)
            };
            let shown = match name.as_str() == address.to_string() {
                true => name.to_string(),
                false => format!("{name} at {address}"),
            };
            calls.push(async move {
                let outcome = timeout_at(deadline, attempt).await;
                let outcome = outcome.unwrap_or_else(|_| Err(silent("it timed out".into())));
                outcome.map_err(|(reason, cause)| Problem {
                    reason,
                    ..unavailable(&shown, &cause)
                })
            });
        }
        futures_util::stream::iter(problems).map(Err).chain(calls)
    }

    async fn resolve(&self, deadline: Instant) -> (BTreeMap<SocketAddr, &Authority>, Vec<Problem>) {
        let mut lookups = Vec::new();
        for name in &self.names {
            lookups.push(timeout_at(deadline, lookup_host(name.to_string())));
        }
        let mut addresses = BTreeMap::new();
        let mut problems = Vec::new();
        for (name, found) in self.names.iter().zip(join_all(lookups).await) {
            match found.map(|found| found.map(Vec::from_iter)) {
                Ok(Ok(found)) if addresses.len() + found.len() <= limits::PEERS => {
                    addresses.extend(found.into_iter().map(|address| (address, name)));
                }
                Ok(Ok(_)) => problems.push(unavailable(
                    name.as_str(),
                    &format!("there are over {} addresses", limits::PEERS),
                )),
                Ok(Err(error)) => problems.push(unavailable(name.as_str(), &error.to_string())),
                Err(_) => problems.push(unavailable(
                    name.as_str(),
                    "its name was not resolved in time",
                )),
            }
        }
        (addresses, problems)
    }

    fn endpoint(&self, address: SocketAddr, name: &Authority) -> Result<Endpoint, String> {
        let Some(tls) = &self.tls else {
            return Endpoint::from_shared(format!("http://{address}")).map_err(root_cause);
        };
        let host = name.host().trim_matches(['[', ']']);
        let config = ClientTlsConfig::new().domain_name(tls.name.as_deref().unwrap_or(host));
        let config = match &tls.ca {
            Some(path) => {
                let pem = Files::default()
                    .text(path)
                    .map_err(|error| format!("--peer-tls-ca {error}"))?;
                config.ca_certificate(Certificate::from_pem(pem))
            }
            None => config.with_native_roots(),
        };
        let endpoint = Endpoint::from_shared(format!("https://{address}"));
        endpoint
            .and_then(|endpoint| endpoint.tls_config(config))
            .map_err(root_cause)
    }
}

fn unavailable(peer: &str, cause: &str) -> Problem {
    Reason::PeerUnavailable.because(format!("the peer {peer} did not answer: {cause}"))
}

fn root_cause(error: impl Into<anyhow::Error>) -> String {
    error.into().root_cause().to_string()
}

fn silent(cause: String) -> (Reason, String) {
    (Reason::PeerUnavailable, cause)
}

/// A denial by the peer's own policy or `--read-only` keeps its reason.
fn describe(status: Status) -> (Reason, String) {
    let given = status
        .get_details_error_info()
        .map(|info| info.reason)
        .unwrap_or_default();
    let denial = [Reason::AccessDenied, Reason::ReadOnly]
        .into_iter()
        .find(|reason| reason.name() == given);
    let cause = if std::error::Error::source(&status).is_some() {
        root_cause(status)
    } else {
        format!("it refused: {}", status.message())
    };
    (denial.unwrap_or(Reason::PeerUnavailable), cause)
}
