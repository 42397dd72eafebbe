//! Accepts TCP connections, and closes those on which the client never speaks.
//!
//! Invariant: connections that have yet to speak take a bounded share of the file descriptors.

use std::{future::pending, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout while other connections wait to be accepted.
const CROWDED_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_HANDSHAKES: usize = 4096;
const RETRY_DELAY: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Connection {
    pub socket: TcpStream,
    pub peer: SocketAddr,
    /// Cancel it once the client has spoken the port's protocol.
    pub handshake: CancellationToken,
}

pub struct Acceptor {
    listener: TcpListener,
    port_name: &'static str,
    handshakes: Arc<Semaphore>,
    /// Notified while there is no room for another handshake.
    crowded: Arc<Notify>,
    last_accept_warning: Option<Instant>,
    last_timeout_warning: Option<Instant>,
}

impl Acceptor {
    pub fn new(listener: TcpListener, port_name: &'static str, descriptors: usize) -> Self {
        Self {
            listener,
            port_name,
            handshakes: Semaphore::new((descriptors / 8).clamp(1, MAX_HANDSHAKES)).into(),
            crowded: Arc::default(),
            last_accept_warning: None,
            last_timeout_warning: None,
        }
    }

    /// Closes the port at `stop`, and returns once every connection has ended.
    pub async fn run<F: Future<Output = ()> + Send + 'static>(
        mut self,
        stop: CancellationToken,
        serve: impl Fn(Connection) -> F,
    ) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                () = stop.cancelled() => break,
                Some(ended) = connections.join_next() => {
                    if let Ok(Err(peer)) = ended && is_due(&mut self.last_timeout_warning) {
                        let port = self.port_name;
                        tracing::warn!(port, %peer, "closing connections that send nothing");
                    }
                }
                (connection, permit) = self.accept() => {
                    let peer = connection.peer;
                    let handshake = connection.handshake.clone();
                    let timed_out = handshake_timeout(handshake, permit, self.crowded.clone());
                    // Unboxed, the task would hold it twice.
                    let served = Box::pin(serve(connection));
                    connections.spawn(async move {
                        tokio::select! {
                            biased;
                            () = served => Ok(()),
                            () = timed_out => Err(peer),
                        }
                    });
                }
            }
        }
        drop(self.listener);
        while connections.join_next().await.is_some() {}
    }

    /// Safe to cancel.
    async fn accept(&mut self) -> (Connection, OwnedSemaphorePermit) {
        loop {
            let permit = timeout(RETRY_DELAY, self.handshakes.clone().acquire_owned()).await;
            let Ok(Ok(permit)) = permit else {
                self.crowded.notify_waiters();
                continue;
            };
            match self.listener.accept().await {
                Ok((socket, peer)) => {
                    socket.set_nodelay(true).ok();
                    let handshake = CancellationToken::new();
                    return (
                        Connection {
                            socket,
                            peer,
                            handshake,
                        },
                        permit,
                    );
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                // Out of descriptors, most likely. The next attempt would fail at once.
                Err(error) => {
                    if is_due(&mut self.last_accept_warning) {
                        tracing::warn!(port = self.port_name, %error, "cannot accept connections");
                    }
                    self.crowded.notify_waiters();
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    }
}

/// Completes only if the handshake takes too long.
async fn handshake_timeout(
    handshake: CancellationToken,
    permit: OwnedSemaphorePermit,
    crowded: Arc<Notify>,
) {
    let timed_out = timeout(HANDSHAKE_TIMEOUT, async {
        sleep(CROWDED_HANDSHAKE_TIMEOUT).await;
        crowded.notified().await;
    });
    if handshake.run_until_cancelled(timed_out).await.is_none() {
        drop(permit);
        pending().await
    }
}

/// Keeps a warning to one a minute.
fn is_due(last_warning: &mut Option<Instant>) -> bool {
    last_warning.take_if(|last| last.elapsed() >= WARNING_INTERVAL);
    let is_due = last_warning.is_none();
    last_warning.get_or_insert_with(Instant::now);
    is_due
}
