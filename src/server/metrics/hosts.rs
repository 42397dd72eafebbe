//! Keeps `/metrics` from a web page whose own name has been made to resolve to this machine, which
//! is DNS rebinding. The browser then sends that name as the Host.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{StatusCode, header::HOST, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};

/// Nobody can register a name under these in the public DNS.
const PRIVATE_SUFFIXES: [&str; 4] = [".localhost", ".internal", ".svc", ".cluster.local"];
const REFUSAL: &str = "/metrics is not served under this Host; name it with --metrics-host\n";

/// `allowed` has the names of `--metrics-host`.
pub async fn check_host(
    State(allowed): State<Arc<[String]>>,
    request: Request,
    next: Next,
) -> Response {
    // A browser always sends a Host.
    let host = request.headers().get(HOST);
    if host.is_none_or(|host| is_ours(host.as_bytes(), &allowed)) {
        next.run(request).await
    } else {
        (StatusCode::FORBIDDEN, REFUSAL).into_response()
    }
}

fn is_ours(header: &[u8], allowed: &[String]) -> bool {
    Authority::try_from(header).is_ok_and(|authority| {
        let name = canonical(&authority);
        // An IPv6 address has no dot either.
        !name.contains('.')
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || PRIVATE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
            || allowed.contains(&name)
    })
}

/// Reads one `--metrics-host`.
pub fn host_name(text: &str) -> Result<String, &'static str> {
    let authority = text.trim().parse::<Authority>().ok();
    let is_name = |parsed: &Authority| parsed.host() == parsed.as_str() && !text.contains('*');
    (authority.filter(is_name).as_ref().map(canonical))
        .ok_or("expected a host's name, without a scheme, a port or a wildcard")
}

fn canonical(authority: &Authority) -> String {
    authority.host().trim_end_matches('.').to_ascii_lowercase()
}
