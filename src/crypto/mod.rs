//! Sets up cryptography. gRPC and HTTP use rustls with ring. Kafka's TLS and JWTs use OpenSSL.

mod jwt;

use std::sync::Arc;

use tokio_rustls::rustls::crypto::CryptoProvider;

/// Must run before the first use of TLS or of a JWT.
pub fn init() {
    // When OpenSSL is started this way, it does not free itself at exit, while librdkafka's threads
    // may still be using it.
    openssl::init();
    Arc::unwrap_or_clone(provider()).install_default().ok();
    jwt::PROVIDER.install_default().ok();
}

/// The cryptography for rustls. The `rustls-openssl` crate could replace ring here, but it accepts
/// certificates whose RSA keys are shorter than 2,048 bits.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but spares a third large C library"
)]
pub fn provider() -> Arc<CryptoProvider> {
    tokio_rustls::rustls::crypto::ring::default_provider().into()
}
