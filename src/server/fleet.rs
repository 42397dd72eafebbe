//! The flags that name an instance's peers.

use std::path::PathBuf;

use axum::http::uri::Authority;

use super::security::Security;
use crate::{
    files::ConfigErrors,
    grpc::{PeerConfig, PeerTls},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Peers")]
pub struct FleetOptions {
    /// Another instance's --listen address; repeatable. A name stands for all its addresses, and may
    /// include this instance's
    #[arg(long, env = "TOPICWIRE_PEER", value_name = "HOST:PORT", value_delimiter = ',', value_parser = host_and_port)]
    peer: Vec<Authority>,

    /// The secret by which instances trust each other. Needed if callers are authenticated
    #[arg(long, env = "TOPICWIRE_PEER_SECRET", value_name = "FILE")]
    pub peer_secret: Option<PathBuf>,

    /// With --tls-cert, the CAs of the peers' certificates, in PEM [default: the system's]
    #[arg(long, env = "TOPICWIRE_PEER_TLS_CA", value_name = "FILE")]
    peer_tls_ca: Option<PathBuf>,

    /// With --tls-cert, the name in the peers' certificates [default: the host of --peer]
    #[arg(long, env = "TOPICWIRE_PEER_TLS_NAME", value_name = "NAME")]
    peer_tls_name: Option<String>,
}

impl FleetOptions {
    pub fn config(&self, security: &Security) -> PeerConfig {
        PeerConfig {
            names: self.peer.clone(),
            tls: security.tls().map(|_| PeerTls {
                ca: self.peer_tls_ca.clone(),
                name: self.peer_tls_name.clone(),
            }),
        }
    }

    pub fn errors(&self, security: &Security) -> ConfigErrors {
        let mut errors = Vec::new();
        if !self.peer.is_empty() && security.knows_callers() && self.peer_secret.is_none() {
            errors.push("--peer needs --peer-secret, since callers are authenticated".into());
        }
        if security.tls().is_none() && (self.peer_tls_ca.is_some() || self.peer_tls_name.is_some())
        {
            errors.push("--peer-tls-ca and --peer-tls-name need --tls-cert and --tls-key".into());
        }
        errors
    }
}

fn host_and_port(text: &str) -> Result<Authority, &'static str> {
    let authority = text.trim().parse::<Authority>().ok();
    let is_whole = |parsed: &Authority| {
        parsed.port().is_some() && !parsed.host().is_empty() && !text.contains('@')
    };
    authority.filter(is_whole).ok_or("expected HOST:PORT")
}
