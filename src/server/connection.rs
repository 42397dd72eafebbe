//! Serves one connection: gRPC over HTTP/2, with TLS if it is set, or the probes over HTTP/1.

use std::{future::pending, io, pin::pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::{
    Request,
    body::Incoming,
    server::conn::{http1, http2},
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{io::InspectReader, sync::CancellationToken};

use super::{accept::Connection, gather::Gathering};
use crate::access::{AUDIT, Authenticator, ClientCertificate, Peer};

/// A silent client is dropped after one interval and one timeout.
const KEEPALIVE: Duration = Duration::from_secs(10);
const STREAMS_PER_CONNECTION: u32 = 10_000;
/// h2 ends a connection whose unread small DATA frames, at 256 bytes each, pass half of this. A
/// client that acks each record sends one for each. Each stream's own window stays at 1 MiB, so
/// one stream that waits does not hold up the others.
const CONNECTION_WINDOW_BYTES: u32 = 256 << 20;
/// h2 ends a connection on which more calls than this are cancelled before they are accepted. Its
/// default of 20 is within reach of one client that cancels a batch of calls.
const CANCELLED_BEFORE_ACCEPT: usize = 1024;
/// hyper starts its keepalive pings only after the client's preface.
const PREFACE_BYTES: usize = 24;
/// For one request and its response, on the HTTP port.
const HTTP_TIMEOUT: Duration = Duration::from_secs(120);

/// At `shutdown` it sends GOAWAY, and lets the open streams finish.
pub async fn serve_grpc(
    connection: Connection,
    routes: Router,
    authenticator: Authenticator,
    shutdown: CancellationToken,
) {
    let Connection {
        socket, handshake, ..
    } = connection;
    let mut peer = Peer {
        address: connection.peer,
        certificate: None,
        reconnect: shutdown.child_token(),
    };
    let Some(tls) = authenticator.config().tls else {
        return serve_http2(socket, peer, handshake, routes).await;
    };
    // tonic's own TLS cannot take a new certificate. Plain connections need no room for its state.
    let acceptor = TlsAcceptor::from(tls.config.clone());
    let serve_tls = async move {
        match Box::pin(acceptor.accept(socket)).await {
            Ok(stream) => {
                let chain = stream.get_ref().1.peer_certificates();
                peer.certificate = chain.map(|chain| Arc::new(ClientCertificate(chain.into())));
                serve_http2(stream, peer, handshake, routes).await;
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                let cause = error.to_string();
                tracing::warn!(target: AUDIT, peer = %peer.address, cause, "TLS handshake failed");
            }
            // A port probe just hangs up, which is not worth a log line.
            Err(_) => {}
        }
    };
    Box::pin(serve_tls).await;
}

async fn serve_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    handshake: CancellationToken,
    routes: Router,
) {
    let mut awaited = PREFACE_BYTES;
    let stream = InspectReader::new(stream, move |bytes| {
        if awaited > 0 && bytes.len() >= awaited {
            handshake.cancel();
        }
        awaited = awaited.saturating_sub(bytes.len());
    });
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer.clone());
        routes.call(request)
    });
    let mut connection = pin!(
        http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_pending_accept_reset_streams(CANCELLED_BEFORE_ACCEPT)
            .serve_connection(TokioIo::new(Gathering::new(stream)), service)
    );
    // Only a new connection can show the client's next certificate.
    let certificate_expires = async {
        match peer
            .certificate
            .as_ref()
            .and_then(|certificate| certificate.time_left())
        {
            Some(time_left) => sleep(time_left).await,
            None => pending().await,
        }
    };
    let outcome = tokio::select! {
        outcome = &mut connection => outcome,
        _ = peer.reconnect.run_until_cancelled(certificate_expires) => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!(peer = %peer.address, ?error, "the connection failed");
    }
}

/// One request on each connection, so that none is left idle.
pub async fn serve_http(connection: Connection, routes: Router) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|request: Request<Incoming>| {
        connection.handshake.cancel();
        routes.call(request)
    });
    let served = http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(connection.socket), service);
    timeout(HTTP_TIMEOUT, served).await.ok();
}
