//! Reaching the server, and authenticating.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use clap::builder::BoolishValueParser;
use tonic::{
    Request, Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{self, Certificate, ClientTlsConfig, Endpoint, Identity},
};

use crate::files::Files;

const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// With HTTP/2's default, a batch costs a system call for each 16 KiB.
const FRAME_BYTES: u32 = 1 << 20;

/// A command talks to one server, and tonic's errors do not name it.
static ADDRESS: OnceLock<String> = OnceLock::new();

pub type Channel = InterceptedService<transport::Channel, Bearer>;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Credentials")]
pub struct Credentials {
    /// Use TLS, and trust the system's CAs. So does --server https://HOST:PORT
    #[arg(long, global = true, env = "TOPICWIRE_TLS", value_parser = BoolishValueParser::new())]
    tls: bool,

    /// Use TLS, and trust these CAs, in PEM
    #[arg(long, global = true, env = "TOPICWIRE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// Use TLS, and present this certificate chain, in PEM
    #[arg(
        long,
        global = true,
        env = "TOPICWIRE_CLIENT_CERT",
        value_name = "FILE"
    )]
    client_cert: Option<PathBuf>,

    /// The private key of --client-cert [default: in the same file]
    #[arg(long, global = true, env = "TOPICWIRE_CLIENT_KEY", value_name = "FILE")]
    client_key: Option<PathBuf>,

    /// A static token or a JWT. Other users can see a flag, so prefer the variable
    #[arg(long, global = true, env = "TOPICWIRE_TOKEN", hide_env_values = true)]
    token: Option<String>,

    /// A file with the token, read again for each call. It wins over --token
    #[arg(long, global = true, env = "TOPICWIRE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Server {
    pub address: String,
    pub credentials: Credentials,
}

#[derive(Clone)]
pub struct Bearer {
    token: Option<String>,
    file: Option<PathBuf>,
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let saved = self
            .file
            .as_ref()
            .map(|file| Files::default().text(file))
            .transpose();
        if let Some(token) = saved
            .map_err(Status::unauthenticated)?
            .or(self.token.clone())
        {
            let header = format!("Bearer {}", token.trim()).parse();
            let header =
                header.map_err(|_| Status::unauthenticated("a token is one line of ASCII"))?;
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}

pub fn address() -> &'static str {
    ADDRESS.get().map_or("the server", String::as_str)
}

/// The channel connects again by itself if the server stops later.
pub async fn connect(
    Server {
        address,
        credentials,
    }: &Server,
) -> anyhow::Result<Channel> {
    ADDRESS.get_or_init(|| address.clone());
    let (scheme, host_and_port) = address.split_once("://").unwrap_or(("", address));
    let tls = credentials.tls(scheme.eq_ignore_ascii_case("https"))?;
    let malformed = || anyhow!("--server {address:?} is not HOST:PORT");
    let mut endpoint = Endpoint::from_shared(format!(
        "{}://{host_and_port}",
        if tls.is_some() { "https" } else { "http" }
    ))
    .map_err(|_| malformed())?
    .max_frame_size(FRAME_BYTES)
    .connect_timeout(CONNECTION_TIMEOUT)
    .http2_keep_alive_interval(CONNECTION_TIMEOUT)
    .keep_alive_timeout(CONNECTION_TIMEOUT);
    let bearer = Bearer {
        token: credentials.token.clone(),
        file: credentials.token_file.clone(),
    };
    let is_local = matches!(
        endpoint.uri().host(),
        Some("localhost" | "127.0.0.1" | "[::1]")
    );
    let cause = |error| anyhow!("{}", anyhow::Error::from(error).root_cause());
    match tls {
        Some(tls) => {
            endpoint = endpoint
                .tls_config(tls)
                .map_err(cause)
                .context("the TLS files")?
        }
        None if (bearer.token.is_some() || bearer.file.is_some())
            && !is_local
            && scheme != "http" =>
        {
            bail!(
                "the token would travel without TLS; set --tls or --tls-ca, or else --server http://{host_and_port}"
            );
        }
        None => {}
    }
    let channel = endpoint.connect().await.map_err(cause);
    let channel = channel.with_context(|| {
        format!("cannot reach topicwire at {address}; start it, or set --server")
    })?;
    Ok(InterceptedService::new(channel, bearer))
}

impl Credentials {
    fn tls(&self, is_asked_for: bool) -> anyhow::Result<Option<ClientTlsConfig>> {
        if !(is_asked_for || self.tls || self.tls_ca.is_some() || self.client_cert.is_some()) {
            return Ok(None);
        }
        let read = |path: &Path| Files::default().text(path).map_err(|error| anyhow!(error));
        let mut tls = match &self.tls_ca {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(cert) = &self.client_cert {
            let key = self.client_key.as_ref().unwrap_or(cert);
            tls = tls.identity(Identity::from_pem(read(cert)?, read(key)?));
        }
        Ok(Some(tls.timeout(CONNECTION_TIMEOUT)))
    }
}
