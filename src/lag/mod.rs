//! How far behind each group is, whether it is in trouble, and why.
//!
//! | Part | Job |
//! |---|---|
//! | [`collect`], [`observations`] | Read offsets, and the other evidence |
//! | [`trend`], [`log_history`], [`dead_letters`] | Remember the samples |
//! | [`partition`], [`history`] | Judge a partition, and then its group |
//! | [`incident`], [`explanation`], [`demand`] | What alerts, people and autoscalers are told |
//! | [`monitor`] | Does all that periodically |
//!
//! Invariant: what could not be read is reported as unknown, and never as zero.

mod collect;
mod dead_letters;
mod demand;
mod evidence;
mod explanation;
mod history;
mod incident;
mod log_history;
mod monitor;
mod observations;
mod partition;
mod policy;
mod report;
#[cfg(test)]
mod scripted;
mod status;
mod timestamps;
mod totals;
mod trend;

pub use demand::{Scaling, demand};
pub use monitor::{Lag, MonitorConfig, Snapshot};
pub use policy::{Policy, Severity};
pub use report::{GroupReport, Incident, Row};
pub use status::{Cause, Status};
pub use totals::Totals;
