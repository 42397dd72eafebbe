//! Turns keys and values in Schema Registry's formats into JSON, and JSON into those formats.
//!
//! | Part | Job |
//! |---|---|
//! | [`encoder`] | Encodes the records that a caller writes |
//! | [`registry`] | Caches schemas, and shares each lookup among sessions and calls |
//! | [`query`], [`client`] | What a registry is asked, and how it is asked over HTTP |
//! | [`schema`] | A schema of any type, ready for use. No I/O |
//! | [`avro`], [`protobuf`], [`json_schema`] | One type each |
//! | [`json`], [`input`] | JSON as it is written and read, within limits |
//!
//! Invariants: a schema makes us open no file, and no URL outside its registry. No schema is ever registered.

mod avro;
mod client;
mod encoder;
mod input;
mod json;
mod json_schema;
mod protobuf;
mod query;
mod registry;
mod schema;

pub use client::check_registry;
pub use encoder::Encoder;
pub use query::{Query, Tie};
pub use registry::{Lookup, Registry};
