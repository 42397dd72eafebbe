//! The server's certificate, and the names in clients' certificates.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use openssl::{nid::Nid, x509::X509};
use tokio_rustls::rustls::{
    Error, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{NoServerSessionStorage, WebPkiClientVerifier, danger::ClientCertVerifier},
};

use super::{Identity, peer::expiry};
use crate::{
    crypto::provider,
    files::{ConfigErrors, Files},
};

#[derive(Clone)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

pub struct Tls {
    pub config: Arc<ServerConfig>,
    pub clients: Option<ClientAuthority>,
}

pub struct ClientAuthority(Arc<dyn ClientCertVerifier>);

impl Tls {
    pub fn load(files: &mut Files, paths: &TlsFiles) -> Result<Self, ConfigErrors> {
        let chain = certificates(files, &paths.cert).map_err(|error| format!("--tls-cert {error}"));
        let key = key(files, &paths.key).map_err(|error| format!("--tls-key {error}"));
        let clients = paths
            .client_ca
            .as_ref()
            .map(|path| ClientAuthority::load(files, path));
        let clients = clients
            .transpose()
            .map_err(|error| format!("--tls-client-ca {error}"));
        let (chain, key, clients) = match (chain, key, clients) {
            (Ok(chain), Ok(key), Ok(clients)) => (chain, key, clients),
            (chain, key, clients) => {
                return Err([chain.err(), key.err(), clients.err()]
                    .into_iter()
                    .flatten()
                    .collect());
            }
        };
        let verifier = clients
            .as_ref()
            .map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
                authority.0.clone()
            });
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder
                    .with_client_cert_verifier(verifier)
                    .with_single_cert(chain, key)
            });
        let mut config = config.map_err(|error| {
            let key = paths.key.display();
            let cert = paths.cert.display();
            vec![match error {
                Error::InconsistentKeys(_) => {
                    format!("--tls-key {key}: it is not the key of {cert}")
                }
                error => format!("--tls-key {key} and --tls-cert {cert}: {error}"),
            }]
        })?;
        config.alpn_protocols = vec![b"h2".into()];
        if clients.is_some() {
            // A resumed TLS session would keep the certificate that the client has since renewed.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Ok(Self {
            config: config.into(),
            clients,
        })
    }
}

impl ClientAuthority {
    fn load(files: &mut Files, path: &Path) -> Result<Self, String> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(files, path)? {
            roots
                .add(certificate)
                .map_err(|error| format!("{}: {error}", path.display()))?;
        }
        // Health checks and callers with tokens have no certificate.
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
            .allow_unauthenticated();
        verifier
            .build()
            .map(Self)
            .map_err(|error| format!("{}: {error}", path.display()))
    }

    /// The handshake proved the key. This checks the chain against the current CAs.
    pub(super) fn identify(&self, chain: &[CertificateDer]) -> Result<Identity, String> {
        let (leaf, rest) = chain
            .split_first()
            .ok_or("there is no client certificate")?;
        (self.0.verify_client_cert(leaf, rest, UnixTime::now()))
            .map_err(|error| format!("the client certificate is not trusted: {error}"))?;
        identity(leaf)
            .ok_or_else(|| "the client certificate has no URI, common name or DNS name".into())
    }
}

fn identity(leaf: &CertificateDer) -> Option<Identity> {
    let leaf = X509::from_der(leaf).ok()?;
    let others = Vec::from_iter(leaf.subject_alt_names().into_iter().flatten());
    let common = leaf.subject_name().entries_by_nid(Nid::COMMONNAME);
    // As bytes, since OpenSSL's text would end at a NUL inside the name.
    let common = common.filter_map(|entry| str::from_utf8(entry.data().as_slice()).ok());
    let names = (others.iter().filter_map(|name| name.uri()))
        .chain(common)
        .chain(others.iter().filter_map(|name| name.dnsname()));
    let principals = Vec::from_iter(names.map(|name| format!("cert:{name}")));
    let expires = Some(expiry(&leaf)?);
    (!principals.is_empty()).then_some(Identity {
        principals,
        expires,
    })
}

fn certificates(files: &mut Files, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let text = files.text(path)?;
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    (found.ok().filter(|chain| !chain.is_empty()))
        .ok_or_else(|| format!("{}: it holds no whole certificate in PEM", path.display()))
}

fn key(files: &mut Files, path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(files.text(path)?.as_bytes()).map_err(|_| {
        format!(
            "{}: it holds no unencrypted private key in PEM",
            path.display()
        )
    })
}
