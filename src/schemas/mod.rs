//! Turns keys and values in Schema Registry's formats into JSON.
//!
//! | Part | Job |
//! |---|---|
//! | [`registry`] | Caches schemas, and shares each lookup among sessions |
//! | [`client`] | Gets a schema and its references over HTTP |
//! | [`schema`] | A schema of any type, ready to decode. No I/O |
//! | [`avro`], [`protobuf`] | One type each |
//! | [`json`] | JSON output within limits |
//!
//! Invariant: a schema makes us open no file, and no URL outside its registry.

mod avro;
mod client;
mod json;
mod protobuf;
mod registry;
mod schema;

pub use client::check_registry;
pub use registry::{Lookup, Registry};
