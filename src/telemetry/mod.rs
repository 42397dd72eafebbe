//! Metrics and traces. One set of instruments feeds `/metrics` and OTLP. See `docs/telemetry.md`.

mod export;
mod instruments;
mod names;
pub mod spans;

pub use export::{Otlp, Telemetry};
pub use instruments::*;
