//! A gRPC control plane for Kafka consumers.
//!
//! The library is the generated [`api`]. With `default-features = false`, nothing else is built.

#[cfg(feature = "server")]
mod access;
#[cfg(feature = "server")]
mod background;
#[cfg(feature = "server")]
mod backoff;
#[cfg(feature = "server")]
mod cli;
#[cfg(feature = "server")]
mod crypto;
#[cfg(feature = "server")]
mod files;
#[cfg(feature = "server")]
mod groups;
#[cfg(feature = "server")]
mod grpc;
#[cfg(feature = "server")]
mod kafka;
#[cfg(feature = "server")]
mod lag;
#[cfg(feature = "server")]
mod memory;
#[cfg(feature = "server")]
mod model;
#[cfg(feature = "server")]
mod operator;
#[cfg(feature = "server")]
mod schemas;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "server")]
mod session;
#[cfg(feature = "server")]
mod single_flight;
#[cfg(feature = "server")]
mod telemetry;
#[cfg(feature = "server")]
mod topics;
#[cfg(feature = "server")]
mod web;

/// The gRPC API: messages, clients and server traits.
pub mod api {
    /// The package `topicwire.v1`.
    #[allow(clippy::all, clippy::unwrap_used)]
    pub mod v1 {
        tonic::include_proto!("topicwire.v1");
    }

    /// KEDA's interface, which the server implements too.
    #[allow(clippy::all, clippy::unwrap_used)]
    pub mod externalscaler {
        tonic::include_proto!("externalscaler");
    }

    /// Calls between instances.
    #[cfg(feature = "server")]
    #[allow(clippy::all, clippy::unwrap_used, dead_code)]
    pub(crate) mod peer {
        tonic::include_proto!("topicwire.peer");
    }
}

#[cfg(feature = "server")]
#[doc(hidden)]
pub use {cli::main, memory::configure_allocator};
