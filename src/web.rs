//! The HTTP client that talks to identity providers. Its calls block.

use std::time::Duration;

use ureq::{
    Agent,
    tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Trusts the system's CAs, and those in `more_pem`. It follows no redirect, which could
/// lead a secret or a key off TLS.
pub fn client(more_pem: &str) -> Agent {
    let system = rustls_native_certs::load_native_certs().certs;
    let system = system
        .iter()
        .map(|der| Certificate::from_der(der).to_owned());
    let more = parse_pem(more_pem.as_bytes()).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let roots = RootCerts::Specific(Vec::from_iter(system.chain(more)).into());
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(roots).build())
        .timeout_global(Some(REQUEST_TIMEOUT))
        .http_status_as_error(false)
        .max_redirects(0);
    config.build().new_agent()
}

pub fn explain(error: ureq::Error) -> String {
    match error {
        // Its own text repeats the URL, which may hold a password.
        ureq::Error::BadUri(_) => "its URL is malformed".to_owned(),
        error => format!("it cannot be reached: {error}"),
    }
}
