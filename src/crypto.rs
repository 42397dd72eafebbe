//! Sets up the two TLS libraries: OpenSSL for Kafka, and rustls for gRPC and HTTP.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::CryptoProvider;

/// Call it before anything else.
pub fn init() {
    // Started this way, OpenSSL does not free itself at exit, under librdkafka's running threads.
    openssl::init();
    Arc::unwrap_or_clone(provider()).install_default().ok();
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but spares a third large C library"
)]
pub fn provider() -> Arc<CryptoProvider> {
    tokio_rustls::rustls::crypto::ring::default_provider().into()
}
