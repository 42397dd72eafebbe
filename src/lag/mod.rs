//! How far behind each group is, and whether that is trouble.
//!
//! [`survey`] reads offsets, [`ages`] finds the oldest unread records, [`status`] judges a
//! partition's history, and [`monitor`] does all that on a clock.

mod ages;
mod history;
mod monitor;
mod report;
mod status;
mod survey;
mod totals;

pub use monitor::{Lag, Monitoring, Snapshot};
pub use report::{GroupReport, Row};
pub use status::Status;
pub use totals::Totals;
