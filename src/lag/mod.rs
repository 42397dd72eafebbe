//! How far behind each group is, and its status.
//!
//! [`collect`] reads offsets, [`timestamps`] finds the oldest unread records, [`status`] judges a
//! partition's history, and [`monitor`] does all that periodically.
//!
//! Invariant: what could not be read is reported as unknown, and never as zero.

mod collect;
mod history;
mod monitor;
mod report;
mod status;
mod timestamps;
mod totals;

pub use monitor::{Lag, MonitorConfig, Snapshot};
pub use report::{GroupReport, Row};
pub use status::Status;
pub use totals::Totals;
