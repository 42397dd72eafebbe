//! The layer that every call passes: it authenticates the caller, and checks the right that the RPC
//! needs.
//!
//! Invariant: an RPC that `methods.rs` does not list is refused.

use std::time::Duration;

use axum::{
    extract::{Request, State},
    http::{
        Method, StatusCode,
        header::{AUTHORIZATION, CONTENT_TYPE, ORIGIN},
    },
    middleware::Next,
    response::Response,
};
use tokio::time::timeout;
use tonic::{Status, TimeoutExpired};

use super::{
    deadline::requested_timeout,
    methods::{self, Rule},
};
use crate::{
    access::{Authenticator, Caller, Credentials, Peer},
    model::{Problem, Reason},
};

pub async fn authorize(
    State(authenticator): State<Authenticator>,
    mut request: Request,
    next: Next,
) -> Response {
    let (method, rule) = match methods::find(request.uri().path()) {
        None => return Status::unimplemented("there is no such method").into_http(),
        Some((_, Rule::Public, _)) => return next.run(request).await,
        Some((method, rule, _)) => (method, rule),
    };
    let Some(peer) = request.extensions_mut().remove::<Peer>() else {
        return Status::internal("the call has no connection").into_http();
    };
    let credentials = credentials(&request, peer, method, rule);
    if let Err((code, fault)) = check_not_from_a_page(&request) {
        let problem = credentials.refuse(None, Reason::AccessDenied.because(fault));
        let mut response = Status::from(problem).into_http();
        *response.status_mut() = code;
        return response;
    }
    let admitted = authenticator.admit(credentials).await.and_then(|caller| {
        if let Rule::Needs(action, kind) = rule {
            caller.require_some(action, kind)?;
        }
        Ok(caller)
    });
    match admitted {
        Ok(caller) => request.extensions_mut().insert(caller),
        Err(problem) => return Status::from(problem).into_http(),
    };
    let allowed = requested_timeout(request.headers()).unwrap_or(Duration::MAX);
    let response = timeout(allowed, next.run(request)).await;
    response.unwrap_or_else(|_| Status::from_error(TimeoutExpired(()).into()).into_http())
}

/// A web page can make a browser send a request, with the browser's certificate and from its place
/// in the network. This port serves no page, so every Origin is foreign. That covers DNS rebinding
/// too, without a rule on the authority, which proxies choose freely.
fn check_not_from_a_page(request: &Request) -> Result<(), (StatusCode, &'static str)> {
    let content_type = request.headers().get(CONTENT_TYPE);
    let suffix = content_type.and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    if request.method() != Method::POST {
        Err((StatusCode::METHOD_NOT_ALLOWED, "a gRPC call is a POST"))
    } else if !matches!(suffix, Some([] | [b'+' | b';', ..])) {
        let fault = "a gRPC call has the content type application/grpc";
        Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, fault))
    } else if request.headers().contains_key(ORIGIN) {
        let fault = "the call has an Origin header, so it comes from a web page";
        Err((StatusCode::FORBIDDEN, fault))
    } else {
        Ok(())
    }
}

fn credentials(request: &Request, peer: Peer, method: &'static str, rule: Rule) -> Credentials {
    // A header of another scheme counts as a wrong token, and not as none.
    let bearer = request.headers().get(AUTHORIZATION).map(|header| {
        let parts = header.to_str().ok().and_then(|text| text.split_once(' '));
        let parts = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        parts.map_or("", |(_, token)| token.trim()).to_owned()
    });
    Credentials {
        bearer,
        peer,
        is_from_instance: matches!(rule, Rule::Instance),
        method: method.rsplit('/').next().unwrap_or(method),
    }
}

pub fn caller<T>(request: &tonic::Request<T>) -> Result<Caller, Problem> {
    let unguarded = || Reason::Internal.because("the call has not been authenticated");
    request.extensions().get().cloned().ok_or_else(unguarded)
}
