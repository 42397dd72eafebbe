//! The HTTP client that talks to identity providers, schema registries and collectors. Its calls block.

use std::time::Duration;

use bytes::Bytes;
use openssl::{pkey::PKey, x509::X509};
use ureq::{
    Agent,
    http::{Request, Response},
    tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Trusts the system's CAs, and those in `more_pem`. It follows no redirect, which could
/// lead a secret or a key off TLS.
pub fn client(more_pem: &str) -> Agent {
    client_as(more_pem, None)
}

pub fn client_as(more_pem: &str, identity: Option<ClientCert>) -> Agent {
    let system = rustls_native_certs::load_native_certs().certs;
    let system = system
        .iter()
        .map(|der| Certificate::from_der(der).to_owned());
    let roots = RootCerts::Specific(Vec::from_iter(system.chain(certificates(more_pem))).into());
    let tls = TlsConfig::builder().root_certs(roots).client_cert(identity);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(REQUEST_TIMEOUT))
        .http_status_as_error(false)
        .max_redirects(0);
    config.build().new_agent()
}

/// For libraries that bring their own requests.
pub fn send(agent: &Agent, request: Request<Vec<u8>>) -> Result<Response<Bytes>, ureq::Error> {
    let (head, mut body) = agent.run(request)?.into_parts();
    Ok(Response::from_parts(head, body.read_to_vec()?.into()))
}

/// From PEM. The key may be encrypted.
pub fn identity(chain: &str, key: &str, password: &str) -> Result<ClientCert, &'static str> {
    let opened = PKey::private_key_from_pem_passphrase(key.as_bytes(), password.as_bytes())
        .map_err(|_| "it has no private key, or ssl.key.password does not open it")?;
    let leaf = X509::from_pem(chain.as_bytes()).and_then(|leaf| leaf.public_key());
    if !leaf.is_ok_and(|public| public.public_eq(&opened)) {
        return Err("its key is not that of its first certificate");
    }
    let plain = opened.private_key_to_pem_pkcs8().unwrap_or_default();
    let key = PrivateKey::from_pem(&plain).map_err(|_| "its key is of an unknown kind")?;
    Ok(ClientCert::new_with_certs(
        &Vec::from_iter(certificates(chain)),
        key,
    ))
}

fn certificates(pem: &str) -> impl Iterator<Item = Certificate<'static>> {
    parse_pem(pem.as_bytes()).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    })
}

pub fn explain(error: ureq::Error) -> String {
    match error {
        // Its own text repeats the URL, which may hold a password.
        ureq::Error::BadUri(_) => "its URL is malformed".to_owned(),
        error => format!("it cannot be reached: {error}"),
    }
}
