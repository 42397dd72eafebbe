//! Calls the configured peers, each within a time limit.
//!
//! Invariant: it connects only to addresses of `--peer`. Operators' calls are rare, so each has its
//! own connections, and sees the present addresses and CAs.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use axum::http::uri::Authority;
use futures_util::{Stream, StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::{
    net::lookup_host,
    time::{Instant, timeout_at},
};
use tonic::{
    Request, Response, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use tonic_types::StatusExt;

use crate::{
    access::Caller,
    api::peer::peer_service_client::PeerServiceClient,
    files::Files,
    model::{Problem, Reason, limits},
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

impl PeerConfig {
    /// The answers as they come. A peer that gives none is a problem that names it.
    pub async fn ask<Q: Clone, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        (caller, method): (&Caller, &str),
        message: &Q,
        deadline: Instant,
        call: impl Fn(Client, Request<Q>) -> F + Copy,
    ) -> impl Stream<Item = Result<R, Problem>> {
        let deadline = deadline.min(Instant::now() + PEER_TIMEOUT);
        let (addresses, problems) = self.resolve(deadline).await;
        let token = caller.forwarding_token(method);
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
