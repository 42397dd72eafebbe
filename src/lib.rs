//! A gRPC control plane for Kafka consumers.
//!
//! The library is the generated [`api`] and the binary's entry point. The rest is private.

mod access;
mod cli;
mod crypto;
mod files;
mod groups;
mod grpc;
mod kafka;
mod lag;
mod model;
mod server;
mod session;
mod sync;
mod telemetry;
mod topics;
mod web;

/// The gRPC API: messages, clients and server traits.
pub mod api {
    /// The package `topicwire.v1`.
    #[allow(clippy::all, clippy::unwrap_used)]
    pub mod v1 {
        tonic::include_proto!("topicwire.v1");
    }
}

pub use cli::main;
