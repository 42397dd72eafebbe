//! The other end of a connection, as its handshake showed it.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use jiff::Timestamp;
use openssl::{asn1::Asn1Time, x509::X509};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub struct Peer {
    pub address: SocketAddr,
    pub certificate: Option<Arc<ClientCertificate>>,
    /// Cancel it to send GOAWAY: open streams go on, and new calls need a new connection.
    pub reconnect: CancellationToken,
}

/// A chain, in which the client's own certificate comes first.
pub struct ClientCertificate(pub Vec<CertificateDer<'static>>);

impl ClientCertificate {
    pub fn time_left(&self) -> Option<Duration> {
        let expires = expiry(&X509::from_der(self.0.first()?).ok()?)?;
        let millis = expires * 1000 - Timestamp::now().as_millisecond();
        Some(Duration::from_millis(millis.try_into().unwrap_or(0)))
    }
}

/// In seconds since 1970.
pub(super) fn expiry(certificate: &X509) -> Option<i64> {
    let epoch = Asn1Time::from_unix(0).ok()?;
    let since_epoch = epoch.diff(certificate.not_after()).ok()?;
    Some(i64::from(since_epoch.days) * 86_400 + i64::from(since_epoch.secs))
}
