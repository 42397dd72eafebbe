//! Serves gRPC on a socket, with TLS if it is set.

use std::{future::ready, io, time::Duration};

use futures_util::{Stream, StreamExt};
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::{
    service::Routes,
    transport::{Error, Server, server::TcpIncoming},
};

use crate::access::{AUDIT, Gate};

/// A silent client is dropped after one interval and one timeout.
const KEEPALIVE: Duration = Duration::from_secs(10);
const STREAMS_PER_CONNECTION: u32 = 10_000;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const HANDSHAKES: usize = 4096;

pub async fn serve(
    socket: TcpListener,
    routes: Routes,
    gate: Gate,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let router = Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_keepalive_timeout(Some(KEEPALIVE))
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .add_routes(routes);
    let incoming = TcpIncoming::from(socket).with_nodelay(Some(true));
    match gate.rules().tls {
        Some(_) => {
            router
                .serve_with_incoming_shutdown(secured(incoming, gate), stop)
                .await
        }
        None => router.serve_with_incoming_shutdown(incoming, stop).await,
    }
}

/// tonic's own TLS cannot take a new certificate.
fn secured(
    incoming: TcpIncoming,
    gate: Gate,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
    let handshake = move |accepted: io::Result<TcpStream>| {
        let tls = gate.rules().tls;
        async move {
            let socket = match accepted {
                Ok(socket) => socket,
                Err(error) => return Some(Err(error)),
            };
            let (peer, acceptor) = (
                socket.peer_addr().ok()?,
                TlsAcceptor::from(tls?.config.clone()),
            );
            let secured = timeout(HANDSHAKE_PATIENCE, acceptor.accept(socket))
                .await
                .ok()?;
            // A port probe just hangs up, which is no news.
            if let Some(error) = secured
                .as_ref()
                .err()
                .filter(|it| it.kind() == io::ErrorKind::InvalidData)
            {
                tracing::warn!(target: AUDIT, %peer, cause = error.to_string(), "TLS handshake failed");
            }
            secured.ok().map(Ok)
        }
    };
    incoming
        .map(handshake)
        .buffer_unordered(HANDSHAKES)
        .filter_map(ready)
}
